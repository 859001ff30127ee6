"""Logs a warning for an event that is delayed or retried for a long time.

A deferral is not a failure, so no other log record would report a deferred event.
"""

from collections import OrderedDict

from .._entries.record import WAITING, AnyRecord
from .._inbox.transaction import InboxBatch
from .._inbox.worker_interface import WorkerInterface
from . import messages

_LONG_DELAY_US = 86_400 * 10**6
_LONG_RETRYING_US = 3600 * 10**6
_CHECKS_PER_BATCH = 16


class DelayWarnings:
    """Logs one warning per event until its failures are cleared.

    An event that was logged for exceeding `_LONG_RETRYING_US` gets a second warning if a later delay exceeds
    `_LONG_DELAY_US`.
    """

    def __init__(self, inbox: WorkerInterface) -> None:
        self._inbox = inbox
        # event_id -> `(since_us, is_long_delay)` of the last warning, for each event that is being retried or
        # deferred.
        self.last_warning_by_id: OrderedDict[str, tuple[int | None, bool]] = OrderedDict()

    def track_entry(self, record: AnyRecord, now_us: int) -> None:
        """Log a warning if `record` needs one, and register a retrying entry for `check_next_chunk`."""
        event_id, since_us = record.event_id, record.since_us
        if since_us is None or record.state == WAITING:
            self.last_warning_by_id.pop(event_id, None)
            return
        is_long_delay = (record.due_us or 0) - record.updated_us > _LONG_DELAY_US
        if self.last_warning_by_id.setdefault(event_id, (None, False)) in (
            (since_us, True),
            (since_us, is_long_delay),
        ):
            return
        if not (is_long_delay or now_us - since_us >= _LONG_RETRYING_US):
            return
        blocked_count = self._inbox.schedule.run_order.count_blocked_entries(record)
        if is_long_delay:
            messages.log_long_delay(record, blocked_count)
        elif blocked_count:
            messages.log_long_retry_period(record, blocked_count)
        else:
            return
        self.last_warning_by_id[event_id] = since_us, is_long_delay

    def check_next_chunk(self, batch: InboxBatch) -> None:
        """Check up to `_CHECKS_PER_BATCH` events round-robin, so that the cost per batch is constant."""
        for _ in range(min(len(self.last_warning_by_id), _CHECKS_PER_BATCH)):
            self.last_warning_by_id.move_to_end(event_id := next(iter(self.last_warning_by_id)))
            if record := batch.changed.get(event_id) or self._inbox.get_unfinished_record(event_id):
                self.track_entry(record, batch.now_us)
            else:
                del self.last_warning_by_id[event_id]
