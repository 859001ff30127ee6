"""The log messages of the worker pool. These include every reason why a due event does not run."""

from logging import ERROR, WARNING

from .._base.log import MAX_LOGGED_IDS, log
from .._base.quoting import escape_unprintable
from .._entries.crashes import is_poison
from .._entries.entry import wrap_record
from .._entries.record import AnyRecord, Record
from .attempt import Attempt
from .policy import CrashResult, HandlerResult, RaisedResult
from .retry_policy import RetryPolicy
from .tracebacks import format_error_name, format_handler_frames

ALL_OVERDUE_TEMPLATE = (
    "all workers are blocked: %d handlers are overdue, so no event starts until a handler returns or the "
    "process restarts"
)
HANDLER_NOT_CALLED_MESSAGE = (
    "the handler of a started event was not called, because the event loop is blocked or no thread can start"
)
HUNG_HANDLER_TEMPLATE = (
    "the handler of event %r is still running after at least twice its timeout, and blocks its run until the "
    "process restarts"
)


def log_recovery(event_ids: list[str]) -> None:
    log(
        WARNING,
        "interrupted events that will run again: %d. First event ids: %r",
        len(event_ids),
        event_ids[:MAX_LOGGED_IDS],
    )


def log_parked_event(
    record: Record, handler_result: HandlerResult, retry_policy: RetryPolicy, blocked_count: int
) -> None:
    match handler_result:
        case RaisedResult(error=error) if not retry_policy.can_retry(record.failures - 1):
            reason = (
                f"its handler raised {escape_unprintable(format_error_name(error))} and no retries are left"
            )
        case RaisedResult(error=error):
            reason = (
                f"its handler raised {escape_unprintable(format_error_name(error))} and backoff returned None"
            )
        case CrashResult() if is_poison(record):
            reason = (
                f"it was interrupted by {record.interruptions} consecutive crashes, and may have caused them"
            )
        case CrashResult():
            reason = "it was interrupted by a crash and no retries are left"
        case _:
            reason = "it was interrupted by the workers' shutdown, and retries=0 forbids running it again"
    template = "event %r is parked, because %s. Blocked events in its run: %d"
    _log_for_event(ERROR, template, record.event_id, reason, blocked_count)


def log_long_delay(record: AnyRecord, blocked_count: int) -> None:
    template = "event %r is delayed by over a day, until %s. Blocked events in its run: %d"
    _log_for_event(
        WARNING, template, record.event_id, f"{wrap_record(record).due_at:%Y-%m-%d %H:%M} UTC", blocked_count
    )


def log_long_retry_period(record: AnyRecord, blocked_count: int) -> None:
    template = "event %r has been retried or deferred since %s. Blocked events in its run: %d"
    retrying_since = f"{wrap_record(record).retrying_since:%Y-%m-%d %H:%M} UTC"
    _log_for_event(WARNING, template, record.event_id, retrying_since, blocked_count)


def log_overdue_handler(attempt: Attempt, timeout_s: float) -> None:
    assert attempt.thread_or_task
    if attempt.ended_at:
        template = "a hook after the failure of event %r has exceeded the handler's timeout of %g s%s"
    else:
        template = "the handler of event %r has exceeded its timeout of %g s%s"
    frames = format_handler_frames(attempt.thread_or_task, attempt.thread_id)
    _log_for_event(ERROR, template, attempt.previous_record.event_id, timeout_s, frames)


def log_report_backlog(outcome_count: int) -> None:
    log(WARNING, "on_outcome is slower than the workers: %d outcomes are queued in memory", outcome_count)


def log_unreported_outcomes(outcome_count: int) -> None:
    template = (
        "the workers shut down with %d outcomes not yet passed to on_outcome. They are reported only if the "
        "process keeps running"
    )
    log(WARNING, template, outcome_count)


def log_interrupted_events(event_ids: list[str], retry_policy: RetryPolicy) -> None:
    consequence = (
        "will run again, with no failure counted"
        if retry_policy.can_rerun_handler()
        else "are parked, because retries=0"
    )
    template = "the workers shut down while handlers were running. The interrupted events %s: %r"
    log(WARNING, template, consequence, event_ids, event_id=event_ids[0] if len(event_ids) == 1 else None)


def log_timeout_at_shutdown(event_id: str) -> None:
    template = (
        "the workers shut down while the handler of event %r was overdue, so the event failed with "
        "TimeoutError"
    )
    _log_for_event(ERROR, template, event_id)


def log_discarded_outcome(event_id: str) -> None:
    template = "the handler of event %r ended after its workers had shut down, so its outcome is discarded"
    _log_for_event(WARNING, template, event_id)


def log_lost_outcome(event_id: str) -> None:
    _log_for_event(
        ERROR,
        "the outcome of event %r is lost, because the store closed or failed before the write",
        event_id,
    )


def _log_for_event(level: int, template: str, event_id: str, *values: object) -> None:
    log(level, template, event_id, *values, event_id=event_id)
