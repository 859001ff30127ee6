"""The request that a command sends to the owner of an inbox, and its file format."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from .._base import json_bytes
from .._base.json_bytes import DecodeError
from .._base.validation import check_flag, check_id, check_integer, check_text
from .._entries.record import ACCEPTED, check_state
from .selection import Selection


class Request(NamedTuple):
    """A command that the inbox's owner executes. `retry` and `erase` have `event_ids` or a `selection`."""

    command: str
    event_ids: Sequence[str] = ()
    selection: Selection | None = None
    pending: bool = False  # If True, `retry` also makes delayed entries due immediately.
    state: str = ACCEPTED  # The target state of `set-state`.
    age_us: int = 0  # The minimum age of the entries that `prune` deletes.
    pause_version: int | None = None  # `resume` ends the pause only if it still has this version.

    def encode(self) -> bytes:
        """Return the content of a request file."""
        return json_bytes.dump(
            {
                name: value
                for name, value in self._asdict().items()
                if value is not None or name != "pause_version"
            }
        )

    @classmethod
    def decode(cls, name: str, data: bytes, modified_us: int) -> Self:
        """Return the request encoded in `data`, or raise `DecodeError` or `InvalidInputError`.

        An unknown member is rejected: ignoring it could change entries that the operator did not select.
        """
        match members := json_bytes.parse(data):
            case {"command": str(command), "event_ids": list(event_ids)} if members.keys() | {
                "pause_version"
            } == set(cls._fields):
                return cls(
                    command,
                    [check_id("event_id", event_id) for event_id in event_ids],
                    _decode_selection(members["selection"]),
                    check_flag("pending", members["pending"]),
                    check_state("state", members["state"]),
                    check_integer("age_us", members["age_us"], minimum=0),
                    check_integer("pause_version", members["pause_version"])
                    if "pause_version" in members
                    else None,
                )
        raise DecodeError(f"not a JSON object with the members {', '.join(cls._fields)}")


def _decode_selection(values: object) -> Selection | None:
    match values:
        case None:
            return None
        case [list(states), list(types), list(errors), list(run_ids), since_us]:
            return Selection(
                [check_state("state", state) for state in states],
                [check_text("type", type) for type in types],
                [check_text("error", error) for error in errors],
                [check_id("run_id", run_id) for run_id in run_ids],
                None if since_us is None else check_integer("since_us", since_us),
            )
    raise DecodeError(f"malformed: selection must be null or [{', '.join(Selection._fields)}]")
