"""The library's logger.

Each kind of log record has its own `template`, because error trackers group records by template. The `values`
must be strings or numbers: an exception would reference its stack frames, which may contain an entry's token.
"""

import atexit
import logging
import os
import sys
from contextlib import suppress
from functools import partial

from .real_time import monotonic
from .threads import SerialExecutor

_MAX_WAIT_S = 0.05
_MAX_WAIT_FRACTION = 0.05  # `log` blocks its callers for at most this fraction of the elapsed time.
_EXIT_STALL_TIMEOUT_S = 4

logger = logging.getLogger("inboxstore")

MAX_LOGGED_IDS = 10  # The maximum number of event ids or file names in one log record.


def log_synchronously(level: int, template: str, *values: object, event_id: str | None = None) -> None:
    """Emit a log record on the calling thread, which must not be a writer thread."""
    with suppress(Exception):  # An exception from a log handler must not terminate a worker.
        if logger.isEnabledFor(level):
            file_name, line_number, function_name, _ = logger.findCaller()
            record = logger.makeRecord(
                logger.name, level, file_name, line_number, template, values, None, function_name
            )
            # Passing `event_id` in `extra` would lose the record if the application's record factory also
            # sets that attribute.
            if event_id is not None:
                record.event_id = event_id
            logger.handle(record)


class _LogQueue:
    """Calls the log handlers on background threads, and limits how long `log` waits for the handlers."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # `error_executor` has its own thread, so that a fatal error's record is not queued behind many
        # warnings.
        self.error_executor, self.other_executor = SerialExecutor("log"), SerialExecutor("log")
        self._budget_s = _MAX_WAIT_S
        self._budget_updated_at = monotonic()

    def wait_within_budget(self, executor: SerialExecutor) -> None:
        started_at = monotonic()
        accrued_budget_s = (started_at - self._budget_updated_at) * _MAX_WAIT_FRACTION
        budget_s = min(self._budget_s + accrued_budget_s, _MAX_WAIT_S)
        if budget_s > 0:
            executor.join(budget_s)
        self._budget_updated_at = monotonic()
        self._budget_s = max(budget_s - (self._budget_updated_at - started_at), -_MAX_WAIT_S)


_queue = _LogQueue()


def log(level: int, template: str, *values: object, event_id: str | None = None) -> None:
    """Queue a log record from any thread, including a writer thread. Log handlers run on a log thread.

    A log handler may be slow, or its lock may be held by a thread that is waiting for the writer thread. This
    function therefore waits at most `_MAX_WAIT_S`. The record is normally emitted within that time, before
    the store method that caused it returns.
    """
    if logger.isEnabledFor(level):
        executor = _queue.error_executor if level >= logging.ERROR else _queue.other_executor
        executor.submit(partial(log_synchronously, level, template, *values, event_id=event_id))
        _queue.wait_within_budget(executor)


def wait_for_log(timeout_s: float | None = None) -> None:
    """Wait for the queued error records, and then for the other records.

    Each of the two waits lasts up to `timeout_s`, by default one second.
    """
    _queue.error_executor.join(timeout_s)
    _queue.other_executor.join(timeout_s)


def _wait_at_exit() -> None:
    """Wait for the queued log records, until none is handled within `_EXIT_STALL_TIMEOUT_S`."""
    for executor in _queue.error_executor, _queue.other_executor:
        while queued_count := executor.count_queued_functions():
            executor.join(_EXIT_STALL_TIMEOUT_S)
            if executor.count_queued_functions() >= queued_count:
                return
        executor.join(_EXIT_STALL_TIMEOUT_S)


atexit.register(_wait_at_exit)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_queue.reset)  # A forked child has no log thread.
