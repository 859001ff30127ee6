"""Counts a failure for each entry that a crash has interrupted. This module runs on the writer thread."""

from .._base.timing import Interval
from .._entries.record import STARTED, AnyRecord
from .._inbox.worker_interface import WorkerInterface
from .._scheduler.schedule import MAX_ENTRIES_PER_RETRY
from . import messages
from .attempt import Attempt
from .completer import Completer
from .policy import CrashResult
from .retry_policy import RetryPolicy


class Recovery:
    """Recovers interrupted entries. An entry stays `started` for as long as its file is unreadable."""

    def __init__(self, inbox: WorkerInterface, completer: Completer) -> None:
        self._inbox = inbox
        self._completer = completer
        self._retry_interval = Interval(lambda: inbox.timing.unreadable_retry_interval_s)

    def recover_entries(self, retry_policy: RetryPolicy) -> None:
        """Submit an outcome for each interrupted entry, and log the entries that will run again."""
        interrupted_records = self._inbox.find_interrupted_records()
        for record in interrupted_records:
            self._recover_entry(record)
        if retried_ids := [
            record.event_id for record in interrupted_records if retry_policy.can_retry_after_crash(record)
        ]:
            messages.log_recovery(retried_ids)

    def retry_unreadable_entries(self) -> None:
        """Retry up to `MAX_ENTRIES_PER_RETRY` unreadable entries, if `_retry_interval` has elapsed."""
        unrecovered_records = self._completer.unrecovered_records
        if unrecovered_records and self._retry_interval.restart_if_due():
            for _ in range(min(len(unrecovered_records), MAX_ENTRIES_PER_RETRY)):
                record = unrecovered_records.popleft()
                stored_record = self._inbox.get_unfinished_record(record.event_id)
                if stored_record and (stored_record.state, stored_record.updated_us) == (
                    STARTED,
                    record.updated_us,
                ):
                    self._recover_entry(stored_record)

    def _recover_entry(self, record: AnyRecord) -> None:
        self._completer.submit_result(Attempt(record, record, "ended"), CrashResult())
