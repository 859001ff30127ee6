"""Selects the entry that a worker starts next. This module runs on the writer thread.

The next entry is the head of the ready queue, with two exceptions.

A suspect is an entry that was running during the last process crashes, and that one more crash would park. If
two suspects ran concurrently, a harmless event could be parked together with the poison event. Suspects
therefore start first, one at a time. When the workers start, other events wait for the suspects, for at most
`Timing.suspect_isolation_timeout_s`.

An unwritable entry is an entry whose start could not be written, perhaps because it is larger than the free
disk space. Such an entry is suspended, because it would otherwise stay at the head of the queue and block all
other entries.
"""

from collections.abc import Callable, Mapping
from logging import WARNING
from typing import Protocol

from .._base.log import log
from .._base.timing import Interval, Timing
from .._entries.record import Record
from .schedule import Schedule
from .suspensions import SuspensionReason


class Transaction(Protocol):
    """The members of the inbox's current transaction that `Fetcher` uses."""

    wake_at: float
    failures: Mapping[str, Exception]

    def find_next_startable(self, peek: Callable[[], str | None]) -> Record | None:
        """Return the loaded record of the first startable entry whose id `peek` returns, or `None`."""


class Fetcher:
    """Fetches entries from a `Schedule` for one `WorkerPool`."""

    def __init__(self, schedule: Schedule, timing: Timing) -> None:
        self._schedule = schedule
        self._running_suspect_id: str | None = None
        self._is_isolating: bool | None = None  # `None` until the first call of `_continue_isolation`.
        self._isolation_interval = Interval(lambda: timing.suspect_isolation_timeout_s)

        self.unwritable_ids = schedule.suspensions.ids_by_reason[SuspensionReason.UNWRITABLE]
        # The id of the unwritable entry that was last requeued to probe the disk.
        self._probe_id: str | None = None
        self._probe_interval = Interval(lambda: timing.unwritable_retry_interval_s)
        self._backoff_interval = Interval(lambda: timing.failed_start_backoff_s)
        self._is_backing_off = False
        self._warning_interval = Interval(lambda: timing.repeated_warning_interval_s)

    def fetch_next_record(self, transaction: Transaction) -> Record | None:
        """Return the record to start next, or `None`."""
        schedule = self._schedule
        if schedule.suspensions.inbox_reasons:
            return None
        if self._is_backing_off:
            if not self._backoff_interval.is_due():
                _schedule_wakeup(transaction, self._backoff_interval)
                return None
            self._is_backing_off = False
        if self.unwritable_ids:
            if self._probe_interval.restart_if_due():
                [self._probe_id] = schedule.lift_suspensions(SuspensionReason.UNWRITABLE, 1)
            _schedule_wakeup(transaction, self._probe_interval)
        try:
            return self._select_record(transaction)
        except OSError as error:  # No file descriptor is available to read the envelope.
            self._start_backoff(transaction)
            if event_id := schedule.peek_suspect() or schedule.ready.peek():
                self._report_start_failure(event_id, error)
            return None

    def end_isolation(self, event_id: str) -> bool:
        """If `event_id` is `_running_suspect_id`, allow the next suspect to start and return True."""
        if event_id != self._running_suspect_id:
            return False
        self._running_suspect_id = None
        return True

    def record_commit(
        self, transaction: Transaction, written_ids: list[str], unwritten_ids: list[str]
    ) -> None:
        """Record that `transaction` wrote the starts of `written_ids`, and failed for `unwritten_ids`."""
        if self._probe_id in written_ids:  # The disk has free space again.
            self._schedule.lift_suspensions(SuspensionReason.UNWRITABLE)
            transaction.wake_at = 0
        for event_id in unwritten_ids:
            self.end_isolation(event_id)
            if not self._schedule.is_ready(event_id):  # The start failed only because another write failed.
                continue
            if not self.unwritable_ids:
                self._probe_interval.restart()
            self._schedule.suspend_entry(event_id, SuspensionReason.UNWRITABLE)
            self._report_start_failure(event_id, transaction.failures[event_id])
        if unwritten_ids and written_ids:  # Other entries can use the free slots immediately.
            transaction.wake_at = 0
        elif unwritten_ids:
            self._start_backoff(transaction)

    def _select_record(self, transaction: Transaction) -> Record | None:
        schedule = self._schedule
        is_isolating = self._is_isolating is not False and self._continue_isolation(transaction)
        if schedule.suspects.size and self._running_suspect_id is None:  # noqa: SIM102
            if suspect := transaction.find_next_startable(schedule.peek_suspect):
                self._running_suspect_id = suspect.event_id
                return suspect
        if is_isolating or not (record := transaction.find_next_startable(schedule.ready.peek)):
            return None
        schedule.rotate_ready_queue(record.event_id)
        return record

    def _continue_isolation(self, transaction: Transaction) -> bool:
        """Return whether other entries wait for `Schedule.suspects`. The first call starts the timeout."""
        first_suspect_id = self._schedule.peek_suspect()
        if self._is_isolating is None:
            self._isolation_interval.restart()
            if first_suspect_id:
                template = (
                    "events that one more crash would park: %d. First event id: %r. These events run first "
                    "and serially, to identify the event that crashes the process. Other events wait "
                    "10 seconds at most"
                )
                log(WARNING, template, self._schedule.suspects.size, first_suspect_id)
        has_suspects = bool(first_suspect_id or self._running_suspect_id)
        self._is_isolating = has_suspects and not self._isolation_interval.is_due()
        if self._is_isolating:
            _schedule_wakeup(transaction, self._isolation_interval)
        return self._is_isolating

    def _start_backoff(self, transaction: Transaction) -> None:
        self._is_backing_off = True
        self._backoff_interval.restart()
        _schedule_wakeup(transaction, self._backoff_interval)

    def _report_start_failure(self, event_id: str, error: Exception) -> None:
        self._schedule.record_start_failure(event_id, error)
        if self._warning_interval.restart_if_due():
            template = "cannot start event %r, and will retry: %s"
            log(WARNING, template, event_id, str(error), event_id=event_id)


def _schedule_wakeup(transaction: Transaction, interval: Interval) -> None:
    transaction.wake_at = min(transaction.wake_at, interval.due_at)
