"""`Schedule`, the queues that determine which entry starts next.

Each `accepted` entry is in one of four queues, so finding the next entry needs no scan:

    ready     The entry is due, and is the next entry of its run.
    suspect   The entry would be ready, but one more crash would park it, so workers run it in isolation.
    held      The entry is due, but its run blocks it. See `run_order.py`.
    delayed   The entry is not due yet.

A leased or suspended entry is in no queue, and counts as held. A lease prevents its entry from starting and
blocks the whole run, regardless of the entry's state. The workers hold a lease for as long as a handler runs.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from .._base.failure_tracker import FailureTracker
from .._base.real_time import monotonic
from .._base.sorted_set import SortedSet
from .._base.timing import Interval, Timing
from .._entries import crashes
from .._entries.record import ACCEPTED, AnyRecord, SortKey, get_sort_key
from .._entries.transitions import is_parked
from .ready_queue import ReadyQueue
from .run_order import RunOrder
from .suspensions import InboxReason, SuspensionReason, Suspensions

# `(sort_key, run_id, event_type, is_retry, due_at_us, crash_count, failure_count)` of an `accepted` entry.
# `due_at_us` is comparable to `Schedule.time_us`. The type is a plain tuple, because the garbage collector
# untracks plain tuples.
type _AcceptedEntry = tuple[SortKey, str | None, str, bool, int, int, int]
# The parameters are an entry's `crash_count` (consecutive crashes) and `failure_count`.
type SuspectPredicate = Callable[[int, int], bool]

# The maximum number of unreadable entries per retry. The entries are retried round-robin, so that they never
# fill a batch.
MAX_ENTRIES_PER_RETRY = 64


class _Queue(Enum):
    READY = auto()
    SUSPECT = auto()
    HELD = auto()
    DELAYED = auto()


class Backlog(NamedTuple):
    """The number of accepted entries in each queue, and of parked entries. A suspect counts as held."""

    ready: int
    delayed: int
    held: int
    parked: int


class Schedule:
    """The queues, leases and suspensions of an inbox. Only the writer thread uses a `Schedule`.

    The schedule includes the changes of the current transaction, which may not be durable yet.
    """

    def __init__(
        self,
        records: Iterable[AnyRecord],
        now_us: int,
        overtake_parked: bool,
        start_failures: FailureTracker,
        timing: Timing,
    ) -> None:
        self.start_failures = start_failures  # An entry's failure is discarded when the entry changes.
        # Delays are measured by `time_us`, which follows the store's clock but never decreases.
        self._clock_us = self.time_us = now_us
        self._clock_read_at = monotonic()

        self._accepted_entries: dict[str, _AcceptedEntry] = {}
        self._queue_by_id: dict[str, _Queue] = {}
        self.ready = ReadyQueue({})
        self.suspects = SortedSet[SortKey]()
        self._held_keys = SortedSet[SortKey]()
        self._delayed_keys = SortedSet[SortKey]()  # Each key starts with `due_at_us` instead of `seq`.
        self._is_suspect: SuspectPredicate = crashes.is_suspect
        self._parked_count = 0

        self.run_order = RunOrder(overtake_parked)
        self.suspensions = Suspensions()
        self.leases: dict[str, tuple[object, str | None]] = {}  # event_id -> (lease owner, run_id).
        self._unreadable_retry_interval = Interval(lambda: timing.unreadable_retry_interval_s)
        for record in records:
            self.update_entry(None, record)

    def advance_clock(self, now_us: int) -> None:
        """Advance `time_us` by the clock reading `now_us`, and requeue the delayed entries that are due.

        Up to `MAX_ENTRIES_PER_RETRY` unreadable entries are requeued too, if their retry interval has
        elapsed.
        """
        read_at = monotonic()
        if now_us >= self._clock_us:
            self.time_us += now_us - self._clock_us
        else:  # The clock was set back. Using `now_us` would add the whole difference to every delay.
            self.time_us += int((read_at - self._clock_read_at) * 1e6)
        self._clock_us, self._clock_read_at = now_us, read_at
        if self.suspensions.reason_by_id and self._unreadable_retry_interval.restart_if_due():
            self.lift_suspensions(SuspensionReason.UNREADABLE, MAX_ENTRIES_PER_RETRY)
        while self._delayed_keys.size and (head := self._delayed_keys.get_min()) and head[0] <= self.time_us:
            self._requeue_entry(head[2])

    def get_seconds_until_due(self) -> float | None:
        """Return the seconds until the next delayed entry is due, or `None` if no entry is delayed."""
        head = self._delayed_keys.get_min()
        return (head[0] - self.time_us) / 1e6 if head else None

    def count_backlog(self) -> Backlog:
        """Count the accepted and the parked entries."""
        held_count = len(self._accepted_entries) - self.ready.size - self._delayed_keys.size
        return Backlog(self.ready.size, self._delayed_keys.size, held_count, self._parked_count)

    def apply_options(self, priorities: Mapping[str, int], is_suspect: SuspectPredicate) -> None:
        """Apply the workers' `priorities` and `is_suspect` predicate, and requeue the affected entries."""
        has_new_priorities = priorities != self.ready.priorities
        affected_ids = [
            event_id
            for event_id, (_, _, _, _, _, crash_count, _) in self._accepted_entries.items()
            if crash_count or has_new_priorities
        ]
        for event_id in affected_ids:
            self._dequeue_entry(event_id)
        self._is_suspect = is_suspect
        if has_new_priorities:
            self.ready = ReadyQueue(priorities)
        for event_id in affected_ids:
            self._requeue_entry(event_id)

    def is_ready(self, event_id: str) -> bool:
        """Return whether `event_id` is in the ready queue or the suspect queue."""
        return self._queue_by_id.get(event_id) in (_Queue.READY, _Queue.SUSPECT)

    def has_work(self) -> bool:
        """Return whether an entry is due, and not blocked by its run, a pause or an unreadable file."""
        suspensions = self.suspensions
        suspended_count = len(suspensions.reason_by_id) - len(
            suspensions.ids_by_reason[SuspensionReason.UNREADABLE]
        )
        has_work = bool(self.ready.size or self.suspects.size or suspended_count)
        return has_work and InboxReason.PAUSED not in suspensions.inbox_reasons

    def peek_by_sort_key(self, *, one_per_run: bool) -> str | None:
        """Return the id of the ready or suspect entry with the minimum sort key, or `None`.

        If `one_per_run` is false, held entries are candidates too.
        """
        heads = [
            *self.ready.get_heads(),
            self.suspects.get_min(),
            None if one_per_run else self._held_keys.get_min(),
        ]
        min_sort_key = min(filter(None, heads), default=None)
        return min_sort_key[2] if min_sort_key else None

    def peek_suspect(self) -> str | None:
        """Return the id of the first suspect, or `None`."""
        head = self.suspects.get_min()
        return head[2] if head else None

    def rotate_ready_queue(self, event_id: str) -> None:
        """Record that a worker starts the ready entry `event_id`. See `ReadyQueue.rotate`."""
        _, _, event_type, is_retry, _, _, _ = self._accepted_entries[event_id]
        self.ready.rotate(event_type, is_retry)

    def record_start_failure(self, event_id: str, error: Exception) -> None:
        """Record that `error` prevented `event_id` from starting."""
        self.start_failures.record_failure(event_id, f"cannot start event {event_id!r}", error)

    def suspend_entry(self, event_id: str, reason: SuspensionReason) -> None:
        """Suspend the queued entry `event_id` until it changes or `lift_suspensions(reason)` requeues it."""
        if reason is SuspensionReason.UNREADABLE and not self.suspensions.ids_by_reason[reason]:
            self._unreadable_retry_interval.restart()
        self.suspensions.add(event_id, reason)
        self._dequeue_entry(event_id)

    def lift_suspensions(self, reason: SuspensionReason, max_count: int | None = None) -> list[str]:
        """Requeue up to `max_count` entries suspended for `reason`, oldest first, and return their ids."""
        event_ids = list(islice(self.suspensions.ids_by_reason[reason], max_count))
        for event_id in event_ids:
            self.suspensions.discard(event_id)
            self._requeue_entry(event_id)
        return event_ids

    @contextmanager
    def suspend_for_erase(self, is_selected: Callable[[AnyRecord], bool]) -> Iterator[None]:
        """Within this context, an entry that matches `is_selected` is suspended instead of started."""
        self.suspensions.erase_predicates.append(is_selected)
        try:
            yield
        finally:
            self.suspensions.erase_predicates.remove(is_selected)
            # The entries that match a concurrent `erase` are suspended again when they are selected to start.
            self.lift_suspensions(SuspensionReason.BEING_ERASED)

    def update_entry(self, old_record: AnyRecord | None, new_record: AnyRecord | None) -> None:
        """Replace `old_record` with `new_record`. `None` means that the entry is not stored."""
        record = new_record or old_record
        assert record
        if (
            old_record
            and new_record
            and (old_record.state, old_record.failures, old_record.due_us)
            == (new_record.state, new_record.failures, new_record.due_us)
        ):
            return
        event_id, run_id = record.event_id, record.run_id
        if self.start_failures.errors_by_item:
            self.start_failures.discard(event_id)
        if old_record and old_record.failures and is_parked(old_record):
            self._parked_count -= 1
        if new_record and new_record.failures and is_parked(new_record):
            self._parked_count += 1
        if old_record and old_record.state == ACCEPTED:
            self._dequeue_entry(event_id)
            self.suspensions.discard(event_id)
            del self._accepted_entries[event_id]
        if run_id is not None and (
            affected_ids := self.run_order.update_entry(run_id, old_record, new_record)
        ):
            self._requeue_accepted_entries(affected_ids)
        if new_record and new_record.state == ACCEPTED:
            # If `updated_us` is in the future, the clock was set back after the failure. The elapsed part of
            # the delay is then unknown, so the entry is due immediately.
            is_delayed = new_record.due_us is not None and new_record.updated_us <= self._clock_us
            due_at_us = self.time_us + (new_record.due_us or 0) - self._clock_us if is_delayed else 0
            is_retry = new_record.failures > 0 or new_record.due_us is not None
            accepted_entry = (
                get_sort_key(new_record),
                run_id,
                new_record.type,
                is_retry,
                due_at_us,
                new_record.interruptions,
                new_record.failures,
            )
            self._accepted_entries[event_id] = accepted_entry
            self._requeue_entry(event_id)

    def acquire_lease(self, record: AnyRecord, owner: object) -> None:
        """Lease the entry of `record` to `owner`, unless the entry is already leased."""
        if record.event_id not in self.leases:
            self.leases[record.event_id] = owner, record.run_id
            self._apply_lease_change(record.event_id, record.run_id, +1)

    def release_lease(self, event_id: str, owner: object) -> bool:
        """If `owner` holds the lease on `event_id`, release the lease and return True."""
        lease = self.leases.get(event_id)
        if not lease or lease[0] is not owner:
            return False
        del self.leases[event_id]
        self._apply_lease_change(event_id, lease[1], -1)
        return True

    def _apply_lease_change(self, event_id: str, run_id: str | None, delta: int) -> None:
        affected_ids = () if run_id is None else self.run_order.adjust_busy_count(run_id, delta)
        if affected_ids or event_id in self._accepted_entries:
            self._requeue_accepted_entries([*affected_ids, event_id])

    def _requeue_accepted_entries(self, event_ids: Iterable[str | None]) -> None:
        for event_id in event_ids:
            if event_id in self._accepted_entries:
                self._requeue_entry(event_id)

    def _requeue_entry(self, event_id: str) -> None:
        """Move the `accepted` entry `event_id` to the queue that matches its due time, run and crashes."""
        if event_id in self._queue_by_id:
            self._dequeue_entry(event_id)
        if event_id in self.leases or event_id in self.suspensions.reason_by_id:
            return
        sort_key, run_id, event_type, is_retry, due_at_us, crash_count, failure_count = (
            self._accepted_entries[event_id]
        )
        if due_at_us > self.time_us:
            queue = _Queue.DELAYED
            self._delayed_keys.add((due_at_us, sort_key[1], event_id))
        elif run_id is not None and self.run_order.next_id_by_run.get(run_id) != event_id:
            queue = _Queue.HELD
            self._held_keys.add(sort_key)
        elif crash_count and self._is_suspect(crash_count, failure_count):
            queue = _Queue.SUSPECT
            self.suspects.add(sort_key)
        else:
            queue = _Queue.READY
            self.ready.add(sort_key, event_type, is_retry)
        self._queue_by_id[event_id] = queue

    def _dequeue_entry(self, event_id: str) -> None:
        if not (queue := self._queue_by_id.pop(event_id, None)):
            return
        sort_key, _, event_type, is_retry, due_at_us, _, _ = self._accepted_entries[event_id]
        if queue is _Queue.READY:
            self.ready.remove(sort_key, event_type, is_retry)
        elif queue is _Queue.DELAYED:
            self._delayed_keys.remove((due_at_us, sort_key[1], event_id))
        else:
            (self._held_keys if queue is _Queue.HELD else self.suspects).remove(sort_key)
