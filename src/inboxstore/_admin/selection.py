"""The filters of `list`, `retry` and `erase`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._base.errors import InvalidInputError
from .._base.validation import check_text
from .._entries.record import CLOSED, STATES, AnyRecord
from .._storage import closed_index


class Selection(NamedTuple):
    """A set of filters. An entry matches if it has one of the values of each non-empty filter."""

    states: Sequence[str] = ()
    types: Sequence[str] = ()
    errors: Sequence[str] = ()  # Substrings of `last_error`.
    run_ids: Sequence[str] = ()
    since_us: int | None = None  # The minimum `updated_us`, in Unix microseconds.

    def matches(self, record: AnyRecord) -> bool:
        """Return whether `record` matches every filter."""
        return (
            (not self.states or record.state in self.states)
            and (not self.types or record.type in self.types)
            and (not self.run_ids or record.run_id in self.run_ids)
            and (self.since_us is None or record.updated_us >= self.since_us)
            and (not self.errors or any(substring in record.last_error for substring in self.errors))
        )

    def create_row_filter(self, *, include_erased: bool) -> Callable[[bytes], bool]:
        """Return a predicate that approximates `matches` for a row of the closed index.

        The predicate compares hashes, so it has no false negatives and few false positives.
        """
        type_hashes = set(map(closed_index.hash_type, self.types))
        run_hashes = set(map(closed_index.hash_run_id, self.run_ids))

        def may_match(row: bytes) -> bool:
            is_erased, type_hash, run_hash = closed_index.get_filter_fields(row)
            return (
                (include_erased or not is_erased)
                and (not type_hashes or type_hash in type_hashes)
                and (not run_hashes or run_hash in run_hashes)
                and (self.since_us is None or closed_index.get_time_us(row) >= self.since_us)
            )

        return may_match

    def get_possible_states(self) -> list[str]:
        """Return the states in which an entry can match. A closed entry never matches `errors`."""
        return [state for state in self.states or STATES if not (state == CLOSED and self.errors)]


def check_error_substring(name: str, value: object) -> str:
    if text := check_text(name, value):
        return text
    raise InvalidInputError(f"{name} must not be empty, since an empty string would match every entry")
