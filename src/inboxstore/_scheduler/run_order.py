"""Keeps the entries of each run in order. No other module defines what blocks a run."""

from collections.abc import Sequence
from enum import Enum, auto

from .._base.sorted_set import SortedGroups
from .._entries.record import ACCEPTED, STARTED, AnyRecord, SortKey, get_sort_key
from .._entries.transitions import is_parked


class Blocking(Enum):
    """The entries of the same run that an entry prevents from starting."""

    LATER_ENTRIES = auto()
    ALL_ENTRIES = auto()


def get_blocking(record: AnyRecord, overtake_parked: bool) -> Blocking | None:
    """Return which entries of its run `record` blocks, or `None` if it blocks none."""
    if record.state == STARTED:
        return Blocking.ALL_ENTRIES
    if record.state == ACCEPTED or (not overtake_parked and is_parked(record)):
        return Blocking.LATER_ENTRIES
    return None


class RunOrder:
    """Tracks the next entry to start in each run: the head of the run's queue, if its busy count is 0.

    A method that changes a run returns the previous and the new value of `next_id_by_run[run_id]`, or an
    empty sequence if the value is unchanged.
    """

    def __init__(self, overtake_parked: bool) -> None:
        self._overtake_parked = overtake_parked
        self._queues = SortedGroups[SortKey]()  # run_id -> sort keys of the entries that block later entries.
        self._busy_counts: dict[str, int] = {}  # run_id -> number of `started` entries plus leases.
        self.next_id_by_run: dict[str, str] = {}

    def update_entry(
        self, run_id: str, old_record: AnyRecord | None, new_record: AnyRecord | None
    ) -> Sequence[str | None]:
        """Replace `old_record` with `new_record`. `None` means that the entry is not stored."""
        busy_delta = 0
        for record, delta in (old_record, -1), (new_record, +1):
            if record and (blocking := get_blocking(record, self._overtake_parked)):
                if blocking is Blocking.ALL_ENTRIES:
                    busy_delta += delta
                else:
                    (self._queues.add if delta > 0 else self._queues.remove)(run_id, get_sort_key(record))
        return self.adjust_busy_count(run_id, busy_delta)

    def adjust_busy_count(self, run_id: str, delta: int) -> Sequence[str | None]:
        """Add `delta` to the busy count of `run_id`. No entry of a run starts while its count is not 0."""
        if busy_count := self._busy_counts.pop(run_id, 0) + delta:
            self._busy_counts[run_id] = busy_count
        previous_id = self.next_id_by_run.pop(run_id, None)
        head = None if busy_count else self._queues.get_min(run_id)
        next_id = head[2] if head else None
        if next_id is not None:
            self.next_id_by_run[run_id] = next_id
        return () if next_id == previous_id else (previous_id, next_id)

    def count_blocked_entries(self, record: AnyRecord) -> int:
        """Return the number of entries that `record` blocks, or 0 if an earlier entry blocks `record`."""
        if record.run_id is None or not (blocking := get_blocking(record, self._overtake_parked)):
            return 0
        if blocking is Blocking.ALL_ENTRIES:
            return self._queues.count_members(record.run_id)
        is_head = self._queues.get_min(record.run_id) == get_sort_key(record)
        return self._queues.count_members(record.run_id) - 1 if is_head else 0
