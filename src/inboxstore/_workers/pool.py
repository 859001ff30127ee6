"""`WorkerPool`, the life cycle of one set of workers. Both `Workers` and `AsyncWorkers` use this class.

The pool's components run on the writer thread, so they need no mutex:

1. At the end of every batch, the `Dispatcher` starts an entry for each free slot.
2. Once those starts are durable, the `Executor` calls `begin_attempt`, the handler and `finish_attempt`.
3. The `Completer` writes each outcome and releases its slot, so the next entry can start in the same batch.
"""

import asyncio
import threading
from collections.abc import Callable, Mapping

from .._base.real_time import monotonic
from .._commit.calls import Job, JobGenerator, Wait, Write
from .._commit.writer import Writer
from .._inbox.jobs import SpoolBarrier
from .._inbox.transaction import InboxBatch
from .._inbox.worker_interface import WorkerInterface
from .._liveness.status_file import WorkersStatus
from .._liveness.workers_lock import WorkersLock
from .._scheduler.fetcher import Fetcher
from .._scheduler.suspensions import SuspensionReason
from . import messages
from .attempt import Attempt, Phase
from .completer import Completer
from .delay_warnings import DelayWarnings
from .dispatcher import Dispatcher
from .policy import HandlerResult, NeverCalledResult, ShutdownResult
from .pool_state import Executor, PoolState, WorkerOptions
from .recovery import Recovery
from .status import get_stall_timeout_s, get_status

_FINAL_OUTCOMES_TIMEOUT_S = 1


class WorkerPool:
    """Coordinates the dispatcher, the completer and the recovery. Any thread may call the public methods."""

    # These attributes are set once `state.has_started` is true.
    workers_lock: WorkersLock
    _dispatcher: Dispatcher
    _completer: Completer
    _recovery: Recovery

    def __init__(self, inbox: WorkerInterface, writer: Writer[InboxBatch], options: WorkerOptions) -> None:
        self.options = options
        self.state = PoolState(options)
        self.drain_wait_reason = ""
        self._inbox = inbox
        self._writer = writer
        self._delay_warnings = DelayWarnings(inbox)
        self._hang_timeout_s = options.timeout + get_stall_timeout_s(self.state, inbox)

    def create_start_job(self, executor: Executor) -> Job[None]:
        """Return the job that starts the pool and its recovery. Submit `create_dispatch_wait()` next.

        The job runs after the spool barrier, because a spooled redelivery may have a newer token for a retry.
        """
        return self._inbox.create_job(lambda barrier: self._start_components(executor, barrier.started_us))

    def create_dispatch_wait(self) -> Wait[InboxBatch, bool]:
        """Return the `Wait` that starts entries until the pool shuts down or the store closes or fails."""
        return Wait(self._dispatch_batch, group=(self, "dispatch"), retry_until_written=True)

    def begin_attempt(self, attempt: Attempt, thread_or_task: threading.Thread | asyncio.Task[None]) -> bool:
        """Assign `attempt` to `thread_or_task`. Return False if the handler must not be called."""
        attempt.thread_or_task = thread_or_task
        attempt.thread_id = threading.get_ident()
        if (
            not self.workers_lock.register_call(attempt)
            or self.state.has_shut_down
            or not attempt.transition("begin")
        ):
            self.finish_attempt(attempt, NeverCalledResult(attempt.previous_record))
            return False
        attempt.began_at = monotonic()
        attempt.hang_deadline = attempt.began_at + self._hang_timeout_s
        return True

    def finish_attempt(self, attempt: Attempt, handler_result: HandlerResult) -> None:
        """Submit `handler_result` without blocking. The writer retries until the outcome is written."""
        attempt.ended_at = attempt.ended_at or monotonic()
        previous_phase = attempt.transition("end")
        self.workers_lock.unregister_call(attempt)
        if previous_phase == "orphaned":
            if not isinstance(handler_result, ShutdownResult):
                messages.log_discarded_outcome(attempt.previous_record.event_id)
        elif previous_phase and not self._completer.submit_result(attempt, handler_result):
            messages.log_lost_outcome(attempt.previous_record.event_id)

    def mark_attempt_reported(self, attempt: Attempt) -> None:
        """Record that `on_outcome` has returned for `attempt`."""
        self.state.unreported_attempts.discard(attempt)
        # A `drain` call may be waiting for `unreported_attempts` to become empty.
        if not (self.state.unreported_attempts or self.state.slots.running):
            self._writer.run_waits()

    def get_status(self) -> WorkersStatus:
        """Return the pool's `WorkersStatus`, without waiting for the writer thread."""
        return get_status(self.state, self._inbox, self._writer)

    def stop(self, *, end_grace: bool = False) -> None:
        """Start no more entries. With `end_grace`, the shutdown does not wait for running handlers."""
        self.state.is_stopping = True
        if end_grace:
            self.state.is_grace_over = True
        self._writer.run_waits()

    def create_ingest_job(self) -> Job[None]:
        """Return the job that ingests the spool, without waiting for the next poll."""
        return self._inbox.create_job(_run_noop_job)

    def create_stop_wait(self) -> Wait[InboxBatch, bool]:
        """Return the `Wait` that completes once `stop` has set `state.is_stopping`."""
        return _create_wait(lambda: self.state.is_stopping)

    def create_drain_wait(
        self, timeout: float | None, should_return_early: Callable[[], bool] = lambda: False
    ) -> Wait[InboxBatch, bool]:
        """Return a `Wait` that completes once no handler runs or can start, and all outcomes are reported.

        The wait also completes once `should_return_early()` is true, or after `timeout` seconds.
        """
        return _create_wait(lambda: should_return_early() or self._is_drained(), timeout)

    def create_grace_wait(self) -> Wait[InboxBatch, bool]:
        """Return the `Wait` that gives the running handlers up to `grace` seconds to end after `stop`."""
        return _create_wait(lambda: self.state.is_grace_over or self._is_drained(), self.options.grace)

    def shut_down(self, timeout_results: Mapping[Attempt, HandlerResult] | None = None) -> None:
        """Shut the pool down, and write an outcome for each entry whose handler is still running.

        An overdue handler counts as failed. `timeout_results` maps overdue attempts to the results of
        `Hooks.create_failure_result`.
        """
        state = self.state
        if not state.has_shut_down:
            if state.has_started:
                self._completer.timeout_results = timeout_results or {}
            state.is_stopping = state.has_shut_down = True
            # Mark `running_attempts` as "orphaned" before any task is cancelled, so that one log record can
            # list all their event ids.
            running_attempts = [
                attempt for attempt in state.get_unfinished_attempts() if attempt.phase != "queued"
            ]
            state.has_interrupted_handlers |= bool(running_attempts)
            self._writer.post_write(
                Write(
                    self._shut_down_components,
                    {attempt: attempt.transition("shut down") for attempt in running_attempts},
                )
            )

    def create_shutdown_wait(self) -> Wait[InboxBatch, bool]:
        """Return the `Wait` that completes once the outcome writes of `shut_down` have been attempted."""
        return _create_wait(lambda: not self.state.slots.running, _FINAL_OUTCOMES_TIMEOUT_S)

    # The methods below run on the writer thread.

    def _start_components(self, executor: Executor, now_us: int) -> JobGenerator[None]:
        yield from ()
        if self.state.has_shut_down:  # The caller was interrupted while the spool barrier was pending.
            return
        inbox, retry_policy = self._inbox, self.options.retry_policy
        inbox.attach_workers(self.options.priorities, retry_policy.create_suspect_predicate())
        fetcher = Fetcher(inbox.schedule, inbox.timing)
        self.workers_lock = inbox.workers_lock
        self._dispatcher = Dispatcher(self.state, fetcher, executor)
        self._completer = Completer(self.state, inbox, self._writer, fetcher, executor, self._delay_warnings)
        self._recovery = Recovery(inbox, self._completer)
        self._recovery.recover_entries(retry_policy)
        for record in inbox.iter_retrying_records():
            self._delay_warnings.track_entry(record, now_us)
        self.state.has_started = True

    def _dispatch_batch(self, batch: InboxBatch) -> bool | None:
        if self.state.has_shut_down:
            return True
        status_file = self._inbox.status_file
        if status_file.heartbeat_interval.is_due() and not self.options.is_inline:
            status_file.write(self.get_status())
        self._recovery.retry_unreadable_entries()
        if self._delay_warnings.last_warning_by_id:
            self._delay_warnings.check_next_chunk(batch)
        self._dispatcher.dispatch_entries(batch)
        return None

    def _is_drained(self) -> bool:
        state = self.state
        if state.slots.running:
            self.drain_wait_reason = f"Running handlers: {len(state.slots.running)}"
        elif state.unreported_attempts:
            self.drain_wait_reason = (
                f"Outcomes that are not yet written or reported: {len(state.unreported_attempts)}"
            )
        elif not state.is_stopping and self._inbox.schedule.has_work():
            self.drain_wait_reason = "Events are due but cannot start: see the log for the reason"
        elif not state.is_stopping and self._inbox.has_spooled_files():
            self.drain_wait_reason = (
                "Spooled files remain in incoming/: see storage_error for any ingestion error"
            )
        else:
            return True
        state.has_waiting_drain = True
        return state.has_shut_down

    def _shut_down_components(self, batch: InboxBatch, previous_phases: dict[Attempt, Phase | None]) -> None:
        if self.state.has_started:
            self._inbox.status_file.release()
            batch.schedule.lift_suspensions(SuspensionReason.UNWRITABLE)
            self._completer.complete_at_shutdown(batch, previous_phases)


def _create_wait(is_done: Callable[[], bool], timeout: float | None = None) -> Wait[InboxBatch, bool]:
    def check_condition(batch: InboxBatch) -> bool | None:
        return is_done() or None

    return Wait(check_condition, group=check_condition, timeout=timeout, retry_until_written=True)


def _run_noop_job(barrier: SpoolBarrier) -> JobGenerator[None]:
    yield from ()
