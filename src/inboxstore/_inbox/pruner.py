"""Selects the closed entries to delete, for `prune`, for its dry run, and for `retention` in each commit."""

from collections.abc import Collection, Iterator
from logging import WARNING
from typing import NamedTuple

from .._base.errors import UnsafePathError
from .._base.log import log
from .._base.quoting import quote_for_shell
from .._base.timing import Interval, Timing
from .._spool.names import get_event_key_of_row
from .._spool.spool_directory import SpoolDirectory
from .._storage.closed_index import ClosedIndex, compute_key, get_row_key

# These limits let a commit delete more entries than it closes, so that the backlog of expired entries
# shrinks.
_DELETIONS_PER_WRITE = 2
_DELETIONS_PER_BATCH = 14
_MAX_RETAINED_ROWS = 256


class PruneRule(NamedTuple):
    """Selects the closed entries with a timestamp of at most `cutoff_us`, except `spooled_event_keys`.

    A spooled file of a closed entry is a redelivery. If the entry were deleted, the file would be ingested as
    a new event, and handled again.
    """

    cutoff_us: int
    spooled_event_keys: Collection[str | None]

    def iter_old_rows(self, closed_index: ClosedIndex, after_row: bytes | None = None) -> Iterator[bytes]:
        """Yield the rows up to `cutoff_us`, oldest first, even if `must_retain_row` is true for them."""
        return closed_index.iter_rows_until(self.cutoff_us, after_row)

    def must_retain_row(self, row: bytes) -> bool:
        """Return whether `row` must be retained regardless of its age, because its event is spooled."""
        return bool(self.spooled_event_keys) and get_event_key_of_row(row) in self.spooled_event_keys


class Retention:
    """Selects a limited number of expired entries for each commit to delete.

    Files that cannot be deleted are skipped for `Timing.pruning_retry_delay_s`, because retrying them would
    slow down every commit.
    """

    def __init__(self, age_us: int, spool: SpoolDirectory, timing: Timing) -> None:
        self._retention_us = age_us
        self._spool = spool
        self._last_skipped_row: bytes | None = None
        self._retry_interval = Interval(lambda: timing.pruning_retry_delay_s)
        self._warning_interval = Interval(lambda: timing.pruning_warning_interval_s)
        # The base interval is 0: only `SpoolListing.backoff_s` delays the next listing.
        self._listing_interval = Interval(lambda: 0)
        self._spooled_event_keys: Collection[str] = ()
        # Each redelivery that was spooled before `_listed_us` is ingested, or is in `_spooled_event_keys`.
        self._listed_us = 0

    def select_expired_rows(
        self, closed_index: ClosedIndex, now_us: int, changed_ids: Collection[str]
    ) -> list[bytes]:
        """Return the next rows to delete, excluding `changed_ids`, which this commit writes."""
        if self._last_skipped_row and self._retry_interval.is_due():
            self._last_skipped_row = None
        if not any(closed_index.iter_rows_until(now_us - self._retention_us, self._last_skipped_row)):
            return []
        if self._listing_interval.is_due():
            try:
                self._spooled_event_keys, backoff_s = self._spool.list_event_keys()
            except OSError, UnsafePathError:  # `SpoolConsumer.poll` reports this error.
                return []
            self._listed_us = now_us
            self._listing_interval.restart(backoff_s)
        rule = PruneRule(min(now_us, self._listed_us) - self._retention_us, self._spooled_event_keys)
        max_count = _DELETIONS_PER_BATCH + _DELETIONS_PER_WRITE * len(changed_ids)
        changed_keys = set(map(compute_key, changed_ids))
        expired_rows = list[bytes]()
        retained_count = 0
        for row in rule.iter_old_rows(closed_index, self._last_skipped_row):
            if get_row_key(row) in changed_keys:
                continue
            if not rule.must_retain_row(row):
                expired_rows.append(row)
            elif (retained_count := retained_count + 1) == _MAX_RETAINED_ROWS:
                self._skip_rows_through(row)
            if len(expired_rows) == max_count or retained_count == _MAX_RETAINED_ROWS:
                break
        return expired_rows

    def record_failure(self, last_row: bytes, error: OSError) -> None:
        """Skip the rows up to `last_row` temporarily. Log `error` once per `pruning_warning_interval_s`."""
        self._skip_rows_through(last_row)
        if self._warning_interval.restart_if_due():
            log(
                WARNING,
                "could not prune expired entries in %s: %s",
                quote_for_shell(self._spool.path.parent),
                str(error),
            )

    def _skip_rows_through(self, last_row: bytes) -> None:
        if not self._last_skipped_row:
            self._retry_interval.restart()
        self._last_skipped_row = last_row
