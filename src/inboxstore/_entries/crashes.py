"""Predicates on `Record.interruptions`, the number of consecutive crashes during an entry's handler."""

from .record import WAITING, AnyRecord

INTERRUPTED = "interrupted"
MAX_CRASHES = 3  # An event is parked after this many consecutive process crashes during its handler.


def is_poison(record: AnyRecord) -> bool:
    """Return whether `record` is parked after at least `MAX_CRASHES` consecutive process crashes."""
    return record.state == WAITING and record.interruptions >= MAX_CRASHES


def is_suspect(crash_count: int, failure_count: int, retries: int = 0) -> bool:
    """Return whether an event was running during the last crash, and one more crash would park it.

    With `retries` below 2, one more crash would park every interrupted event. Running all interrupted events
    in isolation would slow down each restart, so `failure_count` is ignored in that case.
    """
    return crash_count >= MAX_CRASHES - 1 or (crash_count > 0 and 2 <= retries <= failure_count)
