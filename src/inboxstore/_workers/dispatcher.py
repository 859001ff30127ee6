"""Starts entries in the free slots, and enforces the handlers' `timeout`, on the writer thread."""

from functools import partial
from logging import ERROR

from .._base.log import log
from .._base.real_time import monotonic
from .._inbox.transaction import InboxBatch
from .._scheduler.fetcher import Fetcher
from . import messages
from .attempt import Attempt
from .pool_state import Executor, PoolState


class Dispatcher:
    """Starts entries at the end of every batch, so an outcome and the next start can share one commit."""

    def __init__(self, state: PoolState, fetcher: Fetcher, executor: Executor) -> None:
        self._state = state
        self._fetcher = fetcher
        self._executor = executor

    def dispatch_entries(self, batch: InboxBatch) -> None:
        """Start and lease an entry for each free slot, and run the attempts once `batch` is durable."""
        state, slots = self._state, self._state.slots
        if monotonic() >= slots.next_timeout_check_at:
            self._interrupt_overdue_handlers()
        can_start = not (state.is_stopping or (state.options.waits_for_reports and state.unreported_attempts))
        attempts: list[Attempt] = []
        for _ in range(slots.get_capacity() - len(slots.running) if can_start else 0):
            if not (record := self._fetcher.fetch_next_record(batch)):
                break
            attempt = Attempt(record, batch.start_entry(record, one_per_run=True))
            batch.schedule.acquire_lease(record, attempt)
            slots.running[attempt] = None
            attempts.append(attempt)
        if slots.running:
            batch.wake_at = min(batch.wake_at, slots.next_timeout_check_at)
        if attempts:
            batch.after_commit.append(partial(self._submit_to_executor, batch, attempts))

    def _submit_to_executor(self, batch: InboxBatch, attempts: list[Attempt]) -> None:
        if batch.failures or self._fetcher.unwritable_ids:
            attempts = self._drop_unwritten_attempts(batch, attempts)
        now = monotonic()
        for attempt in attempts:
            attempt.queued_at = now
        if attempts:
            batch.schedule.start_failures.record_success()
            self._executor.run_attempts(attempts)

    def _drop_unwritten_attempts(self, batch: InboxBatch, attempts: list[Attempt]) -> list[Attempt]:
        """Release the slots and leases of the `attempts` whose starts failed, and return the others."""
        written_attempts: dict[str, Attempt] = {}
        unwritten_ids: list[str] = []
        for attempt in attempts:
            if (event_id := attempt.previous_record.event_id) in batch.failures:
                unwritten_ids.append(event_id)
                self._state.slots.release_slot(attempt)
                batch.schedule.release_lease(event_id, attempt)
            else:
                written_attempts[event_id] = attempt
        self._fetcher.record_commit(batch, list(written_attempts), unwritten_ids)
        return list(written_attempts.values())

    def _interrupt_overdue_handlers(self) -> None:
        state, slots = self._state, self._state.slots
        for attempt in slots.mark_overdue_attempts():
            messages.log_overdue_handler(attempt, state.options.timeout)
            self._fetcher.end_isolation(attempt.previous_record.event_id)
            self._executor.interrupt_attempt(attempt)
            state.has_interrupted_handlers = True
            if len(slots.overdue) >= slots.max_overdue_count:
                log(ERROR, messages.ALL_OVERDUE_TEMPLATE, len(slots.overdue))
