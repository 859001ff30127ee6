"""`Workers`, which runs the handler on threads."""

import contextvars
import inspect
import threading
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn, Self

from ..._api.blocking import InboxStore
from ..._base import threads
from ..._base.errors import InboxError, StoreClosedError
from ..._base.real_time import monotonic
from ..._commit.calls import Barrier
from ..._entries.entry import InboxEntry
from ..attempt import Attempt
from ..hooks import Hooks, UnfinishedWorkError, detect_unfinished_work
from ..outcome import Outcome
from ..policy import HandlerResult, ReturnedResult
from ..pool import WorkerPool
from ..supervisor.main_loop import POLL_INTERVAL_S
from .base_workers import BaseWorkers
from .handler_threads import HandlerThreads


class Workers(BaseWorkers[InboxStore]):
    """A context manager that calls `handle(entry)` for each event on threads, one event at a time per run.

    If the handler returns, its entry is closed. If it raises `RetryLater`, the event is deferred. If it
    raises any other exception, the event is retried up to `retries` times, and is then parked as `waiting`,
    which blocks its run.

    Entering the `with` block starts the workers, and counts a failure for each entry that a crash has
    interrupted. Exiting the block shuts the workers down.

    Args:
        inbox: The `InboxStore` to process. An inbox has at most one set of running workers.
        handle: The handler, which receives an `InboxEntry`. Coroutine functions and generator functions
            are rejected.
        retries: The number of times that an event may run again before it is parked.
        count: The maximum number of concurrent handlers.
        backoff: `backoff(failures, error)` returns the `timedelta` until the retry, or `None` to park the
            event. The default doubles from about one second up to one hour.
        on_error: `on_error(entry, error)` receives each exception of the handler, and replaces the library's
            log record, which omits the exception's message.
        erase: Whether to erase an entry whose handler returns, instead of only closing it.
        grace: The seconds that the shutdown waits for running handlers. A handler that is still running
            afterwards is orphaned, and its outcome is discarded.
        timeout: The seconds that a handler may run, or `None` for no limit. A handler that exceeds it is
            logged as overdue, and a new thread replaces its thread.
        priorities: Maps event types to integers. Higher values start first, and the default is 0. Priorities
            never reorder the events of one run.
        on_outcome: `on_outcome(outcome)` receives each `Outcome` in order, once the outcome is durable.
        describe_error: `describe_error(error)` returns the text for `last_error`. The default is the name of
            the exception's type.

    Raises:
        InvalidInputError: An argument is invalid. On entering the context: `inbox` already has running
            workers.
        StoreFailedError: On entering or exiting the context: the store has failed.
    """

    _can_await = False

    def run(self) -> NoReturn:
        """Run the workers as the main loop of the process, and raise `SystemExit` after their shutdown.

        Call this method on the main thread, on workers that are not running. An inbox that is not open yet is
        opened after the signal handlers are installed, and closed on exit. If the process has not exited five
        seconds after the shutdown, it is terminated.

        Raises:
            SystemExit: With status 0 after SIGTERM, SIGINT or `stop()`, and with status 1 once
                `status().problem` is set.
            InvalidInputError: The caller is not on the main thread, or the inbox already has running workers.
        """
        main_loop = self._create_main_loop()
        try:
            with main_loop.supervise_process(self.stop):
                while main_loop.is_opening():
                    time.sleep(POLL_INTERVAL_S)
                if main_loop.can_start():
                    with self:
                        while main_loop.should_continue():
                            time.sleep(POLL_INTERVAL_S)
        finally:
            if main_loop.should_close_store():
                self._inbox.close()
        raise AssertionError("unreachable: supervise_process() always raises on exit")

    def wait(self) -> None:
        """Wait until `stop()` is called.

        Raises:
            StoreClosedError: The store was closed before `stop()` was called.
            StoreFailedError: The store has failed.
        """
        with self._suppress_closed_error_if_stopping():
            self._inbox._submit_and_wait(self._pool.create_stop_wait())

    def drain(self, timeout: float | None = None) -> None:
        """Wait until no handler is running or can start, and all outcomes are written and reported.

        This method ingests the spool and reads the clock immediately. It does not wait for delayed, held or
        paused entries. Do not call `drain` from a handler or a hook, because the call would deadlock.

        Args:
            timeout: The maximum wait in seconds, or `None` for no limit.

        Raises:
            TimeoutError: The workers have not drained within `timeout`. The message gives the reason.
            InvalidInputError: `timeout` is invalid, or the workers are not running.
            StoreFailedError: The store has failed.
        """
        with self._guard_drain(timeout) as (drain_wait, writer_timeout_s):
            self._inbox._submit_and_wait(
                drain_wait, [self._pool.create_ingest_job(), drain_wait], writer_timeout_s
            )

    def run_inline(self) -> list[Outcome]:
        """Run the due events one at a time on the calling thread. This method is intended for tests.

        The spool is ingested first. `timeout` does not apply, and a deferred event waits for the next call.

        Returns:
            The outcomes in order, including those of the crash recovery.

        Raises:
            InvalidInputError: The inbox already has running workers.
            BaseException: Any exception of the handler other than `RetryLater`, after its outcome is written.
                No further event starts.
        """
        with self._open_inline_executor() as inline_executor:
            executor = _ThreadExecutor(inline_executor.pool, inline_executor.hooks)
            for action in inline_executor.iter_actions():
                if isinstance(action, Outcome):
                    executor.call_on_outcome(action)
                elif not isinstance(action, Attempt):
                    self._inbox._submit_and_wait(action)
                elif inline_executor.pool.begin_attempt(action, threading.current_thread()):
                    inline_executor.finish_attempt(action, executor.call_handler(action))
        return inline_executor.get_outcomes()

    def __enter__(self) -> Self:
        pool = self._acquire_pool()
        self._executor = executor = _ThreadExecutor(pool, self._hooks)
        try:
            executor.threads.ensure_thread_count(pool.options.count)
            self._inbox._submit_and_wait(pool.create_start_job(executor))
            self._inbox._writer.submit([pool.create_dispatch_wait()], executor)
            # Once this `Barrier` completes, the writes of `Recovery.recover_entries` have been attempted.
            self._inbox._submit_and_wait(Barrier())
        except BaseException:
            self._shut_down_pool()
            executor.threads.shutdown()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        pool = self._pool
        deadline = monotonic() + self._options.grace
        try:
            pool.stop()
            self._inbox._submit_and_wait(pool.create_grace_wait())
        except InboxError:
            while self._is_within_grace(deadline):
                time.sleep(POLL_INTERVAL_S)
        finally:
            self._shut_down_pool()
            self._executor.threads.shutdown()
            with suppress(StoreClosedError):
                self._inbox._submit_and_wait(pool.create_shutdown_wait())
            self._executor.outcome_executor.join()
            self._log_unreported_outcomes()


class _ThreadExecutor:
    """Calls the handler and the failure hooks on a worker thread, and `on_outcome` on a separate thread."""

    def __init__(self, pool: WorkerPool, hooks: Hooks) -> None:
        self._pool = pool
        self._hooks = hooks
        self._context = contextvars.copy_context()
        self.threads = HandlerThreads(self._run_attempt)
        self.outcome_executor = threads.SerialExecutor("outcomes")

    def run_attempts(self, attempts: list[Attempt]) -> None:
        self.threads.run_attempts(attempts)

    def interrupt_attempt(self, attempt: Attempt) -> None:
        self.threads.replace_overdue_threads(self._pool.state.slots.get_capacity())

    def report_outcomes(self, outcomes: dict[Attempt, Outcome]) -> None:
        for attempt, outcome in outcomes.items():
            self.outcome_executor.submit(
                partial(self._context.copy().run, self._report_outcome, attempt, outcome)
            )

    def on_completed(self, completed_calls: object) -> None:
        """Stop the handler threads, because the pool's dispatch wait has completed."""
        self.threads.stop_threads()

    def _report_outcome(self, attempt: Attempt, outcome: Outcome) -> None:
        self.call_on_outcome(outcome)
        self._pool.mark_attempt_reported(attempt)

    def _run_attempt(self, attempt: Attempt) -> None:
        if self._pool.begin_attempt(attempt, threading.current_thread()):
            self._pool.finish_attempt(attempt, self._context.copy().run(self.call_handler, attempt))

    def call_on_outcome(self, outcome: Outcome) -> None:
        self._reject_coroutine("on_outcome", outcome.entry, self._hooks.report_outcome(outcome))

    def call_handler(self, attempt: Attempt) -> HandlerResult:
        entry = attempt.entry
        result, error = self._hooks.call_handler(entry)
        if result is not None:
            error = detect_unfinished_work(result)
        if error is None:
            return ReturnedResult()
        attempt.ended_at = monotonic()
        self._reject_coroutine("on_error", entry, self._hooks.report_error(entry, error))
        return self._hooks.create_failure_result(entry, error, self._pool.options.retry_policy)

    def _reject_coroutine(self, hook_name: str, entry: InboxEntry, result: object) -> None:
        """Close and log `result` if it is a coroutine, which this executor cannot await.

        A future is allowed, because a hook may start work on another executor and return its future.
        """
        if inspect.iscoroutine(result):
            result.close()
            self._hooks.log_hook_error(hook_name, entry, UnfinishedWorkError())
