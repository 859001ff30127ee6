"""The handler results, and `decide_outcome`, the only function that maps a result to an outcome.

`decide_outcome` is a pure function.
"""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

from .._entries import transitions
from .._entries.crashes import INTERRUPTED
from .._entries.record import CLOSED, STARTED, AnyRecord, Record
from .retry_policy import RetryPolicy, default_backoff

_MICROSECOND = timedelta(microseconds=1)


@dataclass
class ReturnedResult:
    """The handler returned."""


@dataclass
class RaisedResult:
    """The handler raised `error`. If `retry_in_us` is `None`, the event is not retried."""

    error: BaseException = field(repr=False)
    last_error: str = field(repr=False)
    retry_in_us: int | None


@dataclass
class DeferredResult:
    """The handler raised `RetryLater`."""

    delay_us: int


@dataclass
class ShutdownResult:
    """The workers shut down while the handler was running."""


@dataclass
class NeverCalledResult:
    """The entry's start was written, but its handler was never called."""

    previous_record: AnyRecord


@dataclass
class CrashResult:
    """An earlier process exited while the handler was running, and left the entry in state `started`."""


type HandlerResult = (
    ReturnedResult | RaisedResult | DeferredResult | ShutdownResult | NeverCalledResult | CrashResult
)
type OutcomeKind = Literal["closed", "retrying", "deferred", "parked", "stopped", "overridden"]


def decide_outcome(
    record: Record, handler_result: HandlerResult, retry_policy: RetryPolicy, erase: bool, now_us: int
) -> tuple[OutcomeKind, Record]:
    """Return the outcome kind for `handler_result`, and the updated `record`."""
    match handler_result:
        # A state that a caller set while the handler ran takes precedence.
        case _ if record.state != STARTED:
            return "overridden", record
        case ReturnedResult() if erase:
            return "closed", transitions.erase_entry(record, now_us)
        case ReturnedResult():
            return "closed", transitions.change_state(record, CLOSED, now_us)
        case DeferredResult(delay_us):
            return "deferred", transitions.defer_entry(record, delay_us, now_us)
        case RaisedResult(last_error=error_text, retry_in_us=int(delay_us)) if retry_policy.can_retry(
            record.failures
        ):
            return "retrying", transitions.count_failure(record, error_text, delay_us, now_us)
        case RaisedResult(last_error=error_text):
            return "parked", transitions.count_failure(record, error_text, None, now_us)
        case NeverCalledResult(previous_record):
            return "stopped", transitions.undo_start(record, previous_record)
        case ShutdownResult() if (
            retry_policy.can_rerun_handler()
        ):  # A shutdown does not count against `retries`.
            return "stopped", transitions.requeue_entry(record, now_us)
        case ShutdownResult():  # With `retries=0`, a handler must never run twice for one event.
            return "parked", transitions.count_failure(record, INTERRUPTED, None, now_us)
        case CrashResult():
            crash_count = record.interruptions + 1
            parked_record = transitions.count_failure(record, INTERRUPTED, None, now_us)._replace(
                interruptions=crash_count
            )
            if retry_policy.can_retry_after_crash(record):
                return "retrying", transitions.requeue_entry(parked_record, now_us)
            return "parked", parked_record


def create_timeout_error() -> TimeoutError:
    return TimeoutError("the handler has passed its timeout")


def create_timeout_result(previous_failure_count: int) -> RaisedResult:
    """Return the result for a handler that is overdue at shutdown and not in `timeout_results`."""
    error = create_timeout_error()
    return RaisedResult(
        error, type(error).__name__, default_backoff(previous_failure_count + 1, error) // _MICROSECOND
    )
