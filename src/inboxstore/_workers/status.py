"""Computes the `WorkersStatus`. Any thread may call these functions, which never wait for the writer."""

from dataclasses import replace

from .._base.real_time import monotonic
from .._commit.writer import Writer
from .._inbox.transaction import InboxBatch
from .._inbox.worker_interface import WorkerInterface
from .._liveness.status_file import WorkersStatus
from . import messages
from .attempt import Attempt
from .pool_state import PoolState


def get_status(state: PoolState, inbox: WorkerInterface, writer: Writer[InboxBatch]) -> WorkersStatus:
    """Return the status of `inbox`, with the handler counts and the `problem` of the pool's `state`."""
    attempts = state.get_unfinished_attempts()
    overdue_count = sum(attempt.phase == "overdue" for attempt in attempts)
    stall_error = (
        inbox.status_file.describe_stall() if state.has_started and not writer.get_terminal_error() else None
    )
    return replace(
        inbox.get_status(stall_error),
        problem=_find_problem(state, inbox, writer, overdue_count),
        running=len(attempts),
        overdue=overdue_count,
        longest_running_s=max(map(Attempt.get_duration_s, attempts), default=0.0),
    )


def get_stall_timeout_s(state: PoolState, inbox: WorkerInterface) -> float:
    """Return the seconds for which an attempt may stay queued or overdue before it is a `problem`."""
    return max(state.options.timeout, inbox.timing.min_stall_timeout_s)


def _find_problem(
    state: PoolState, inbox: WorkerInterface, writer: Writer[InboxBatch], overdue_count: int
) -> str | None:
    """Return the reason why the process needs a restart, or `None`.

    `state.is_stopping` is checked last, so that the problem that caused the stop is still reported.
    """
    if terminal_error := writer.get_terminal_error():
        return str(terminal_error)
    if state.has_shut_down or not state.has_started:
        return "the workers have stopped" if state.is_stopping else "the workers have not been started"
    if overdue_count >= state.slots.max_overdue_count:
        return messages.ALL_OVERDUE_TEMPLATE % overdue_count
    now = monotonic()
    stall_cutoff = now - get_stall_timeout_s(state, inbox)
    if any(
        attempt.phase == "queued" and attempt.queued_at < stall_cutoff
        for attempt in state.get_unfinished_attempts()
    ):
        return messages.HANDLER_NOT_CALLED_MESSAGE
    # `get_running_calls` includes the orphaned handlers of earlier workers.
    for call in inbox.workers_lock.get_running_calls():
        if now >= call.hang_deadline:
            return messages.HUNG_HANDLER_TEMPLATE % call.previous_record.event_id
    return inbox.get_problem() or ("the workers have stopped" if state.is_stopping else None)
