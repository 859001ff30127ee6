"""`AsyncWorkers`, which runs the handler in asyncio tasks."""

import asyncio
import contextvars
import inspect
import math
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn, Self

from ..._api.asynchronous import AsyncInboxStore
from ..._api.loop_waiter import LoopWaiter
from ..._base.errors import InboxError, StoreClosedError
from ..._base.real_time import monotonic
from ..._commit.calls import Barrier
from ..._entries.entry import InboxEntry
from ..attempt import Attempt
from ..hooks import Hooks, detect_unfinished_work, exit_forked_child
from ..outcome import Outcome
from ..policy import HandlerResult, NeverCalledResult, ReturnedResult, ShutdownResult, create_timeout_error
from ..pool import WorkerPool
from ..supervisor.main_loop import POLL_INTERVAL_S
from .base_workers import BaseWorkers
from .handler_threads import HandlerThreads
from .inline import InlineExecutor

_STOPPED_LOOP_TIMEOUT_S = 1  # The timeout of `drain(None)` if the workers' event loop is not running.


class AsyncWorkers(BaseWorkers[AsyncInboxStore]):
    """An async context manager that awaits `handle(entry)` for each event, one event at a time per run.

    If the handler returns, its entry is closed. If it raises `RetryLater`, the event is deferred. If it
    raises any other exception, the event is retried up to `retries` times, and is then parked as `waiting`,
    which blocks its run.

    Entering the `async with` block starts the workers, and counts a failure for each entry that a crash has
    interrupted. Exiting the block shuts the workers down.

    Cancelling a task does not stop a call in `asyncio.to_thread`, so use a synchronous handler for blocking
    work. Synchronous hooks run on the event loop.

    Args:
        inbox: The `AsyncInboxStore` to process. An inbox has at most one set of running workers.
        handle: The handler, which receives an `InboxEntry`. A coroutine function runs in a task. Any other
            function runs on a thread, and an awaitable that it returns is awaited in a task.
        retries: The number of times that an event may run again before it is parked.
        count: The maximum number of concurrent handlers.
        backoff: `backoff(failures, error)` returns the `timedelta` until the retry, or `None` to park the
            event. The default doubles from about one second up to one hour.
        on_error: `on_error(entry, error)` receives each exception of the handler, and replaces the library's
            log record, which omits the exception's message. The hook may be a coroutine function.
        erase: Whether to erase an entry whose handler returns, instead of only closing it.
        grace: The seconds that the shutdown waits for running handlers. Tasks are then cancelled, and threads
            are orphaned.
        timeout: The seconds that a handler may run, or `None` for no limit. A task that exceeds it is
            cancelled, and fails with `TimeoutError`. A thread that exceeds it is logged as overdue, and is
            replaced.
        priorities: Maps event types to integers. Higher values start first, and the default is 0. Priorities
            never reorder the events of one run.
        on_outcome: `on_outcome(outcome)` receives each `Outcome` in order, once the outcome is
            durable. The hook may be a coroutine function.
        describe_error: `describe_error(error)` returns the text for `last_error`. The default is the name of
            the exception's type.

    Raises:
        InvalidInputError: An argument is invalid. On entering the context: `inbox` already has running
            workers.
        StoreFailedError: On entering or exiting the context: the store has failed.
    """

    _can_await = True
    _executor: _TaskExecutor

    async def run(self) -> NoReturn:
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
                    await asyncio.sleep(POLL_INTERVAL_S)
                if main_loop.can_start():
                    async with self:
                        while main_loop.should_continue():
                            await asyncio.sleep(POLL_INTERVAL_S)
        finally:
            if main_loop.should_close_store():
                await self._inbox.close()
        raise AssertionError("unreachable: supervise_process() always raises on exit")

    async def wait(self) -> None:
        """Wait until `stop()` is called.

        Raises:
            StoreClosedError: The store was closed before `stop()` was called.
            StoreFailedError: The store has failed.
        """
        with self._suppress_closed_error_if_stopping():
            await self._inbox._submit_and_wait(self._pool.create_stop_wait())

    async def drain(self, timeout: float | None = None) -> None:
        """Wait until no handler is running or can start, and all outcomes are written and reported.

        This method ingests the spool and reads the clock immediately. It does not wait for delayed, held or
        paused entries. Do not call `drain` from a handler or a hook, because the call would deadlock.

        Args:
            timeout: The maximum wait in seconds, or `None` for no limit. If the workers' event loop is not
                running, `None` counts as one second.

        Raises:
            TimeoutError: The workers have not drained within `timeout`. The message gives the reason.
            InvalidInputError: `timeout` is invalid, or the workers are not running.
            StoreFailedError: The store has failed.
        """
        stall_reason = None
        if (
            self._pool.state.has_started
            and not self._pool.options.is_inline
            and not self._executor.is_loop_running()
        ):
            stall_reason = (
                "The workers were started on another event loop, which is not running: "
                "start the workers and call drain() on the same event loop"
            )
            timeout = _STOPPED_LOOP_TIMEOUT_S if timeout is None else timeout
        with self._guard_drain(timeout, stall_reason) as (drain_wait, writer_timeout_s):
            async with asyncio.timeout(writer_timeout_s):
                await self._inbox._submit_and_wait(drain_wait, [self._pool.create_ingest_job(), drain_wait])

    async def run_inline(self) -> list[Outcome]:
        """Run the due events one at a time in the calling task. This method is intended for tests.

        The spool is ingested first. `timeout` does not apply, and a deferred event waits for the next call.
        Even a synchronous handler runs on the event loop's thread.

        Returns:
            The outcomes in order, including those of the crash recovery.

        Raises:
            InvalidInputError: The inbox already has running workers.
            BaseException: Any exception of the handler other than `RetryLater`, after its outcome is written.
                No further event starts.
        """
        with self._open_inline_executor() as inline_executor:
            executor = _CallingTaskExecutor(inline_executor)
            task = asyncio.current_task()
            assert task
            for action in inline_executor.iter_actions():
                if isinstance(action, Outcome):
                    await executor.call_on_outcome(action)
                elif not isinstance(action, Attempt):
                    await self._inbox._submit_and_wait(action)
                elif inline_executor.pool.begin_attempt(action, task):
                    inline_executor.finish_attempt(action, await executor.call_handler(action, task))
        return inline_executor.get_outcomes()

    async def __aenter__(self) -> Self:
        pool = self._acquire_pool()
        executor_class = _TaskExecutor if self._hooks.is_asynchronous() else _ThreadThenTaskExecutor
        self._executor = executor = executor_class(pool, self._hooks)
        try:
            executor.start()
            await self._inbox._submit_and_wait(pool.create_start_job(executor))
            executor.supervisor = asyncio.create_task(
                self._supervise_pool(pool, executor), name="inboxstore-workers"
            )
            await asyncio.sleep(0)  # Yield, so that `_supervise_pool` submits its wait before `Barrier`.
            # Once this `Barrier` completes, the writes of `Recovery.recover_entries` have been attempted.
            await self._inbox._submit_and_wait(Barrier())
        except BaseException:
            self._shut_down_pool()
            executor.cancel_tasks()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pool = self._pool
        deadline = monotonic() + self._options.grace
        try:
            pool.stop()
            await self._inbox._submit_and_wait(pool.create_grace_wait())
        except InboxError:
            while self._is_within_grace(deadline):
                await asyncio.sleep(POLL_INTERVAL_S)
        finally:
            self._shut_down_pool()
            self._executor.cancel_tasks()
            try:
                with suppress(StoreClosedError):
                    await self._inbox._submit_and_wait(pool.create_shutdown_wait())
            finally:
                await self._executor.join(self._inbox._engine.timing.task_cleanup_timeout_s)
                self._log_unreported_outcomes()

    async def _supervise_pool(self, pool: WorkerPool, executor: _TaskExecutor) -> None:
        """Await the dispatch wait of `pool`, and shut `pool` down if this task is cancelled.

        This task is cancelled when the application cancels all tasks, as `asyncio.run` does on exit.
        """
        try:
            with suppress(InboxError):
                await self._inbox._submit_and_wait(pool.create_dispatch_wait())
        except asyncio.CancelledError:
            pool.shut_down()
            raise
        finally:
            executor.stop_threads()


class _TaskExecutor:
    """Runs each attempt in a new task, so that no handler can cancel another or change its context."""

    supervisor: asyncio.Task[None] | None = None

    def __init__(self, pool: WorkerPool, hooks: Hooks) -> None:
        self._pool = pool
        self._hooks = hooks
        self._context = contextvars.copy_context()
        self._loop = asyncio.get_running_loop()
        self._waiter = LoopWaiter.get_current()
        self._tasks: dict[Attempt, asyncio.Task[None]] = {}
        self._outcomes: deque[tuple[Attempt, Outcome]] = deque()
        self._reporter_task: asyncio.Task[None] | None = None
        self._pid = os.getpid()

    def start(self) -> None:
        """Do nothing: this executor has no threads to start."""

    def stop_threads(self) -> None:
        """Do nothing: this executor has no threads to stop."""

    def run_attempts(self, attempts: list[Attempt]) -> None:
        self._schedule_on_loop(self._create_tasks, attempts)

    def interrupt_attempt(self, attempt: Attempt) -> None:
        self._schedule_on_loop(self._cancel_overdue_task, attempt)

    def report_outcomes(self, outcomes: dict[Attempt, Outcome]) -> None:
        self._schedule_on_loop(self._queue_outcomes, outcomes)

    def is_loop_running(self) -> bool:
        return self._loop.is_running()

    def cancel_tasks(self) -> None:
        for task in list(self._tasks.values()):
            task.cancel()
        if self.supervisor:
            self.supervisor.cancel()

    async def join(self, timeout: float) -> None:
        if tasks := [*self._tasks.values(), *filter(None, [self.supervisor, self._reporter_task])]:
            await asyncio.wait(tasks, timeout=timeout)

    def call_handler(self, attempt: Attempt, task: asyncio.Task[None]) -> Awaitable[HandlerResult]:
        return self._await_handler_result(attempt, task, *self._hooks.call_handler(attempt.entry))

    async def call_on_outcome(self, outcome: Outcome) -> None:
        await self._await_hook_result("on_outcome", outcome.entry, self._hooks.report_outcome(outcome))

    def _schedule_on_loop(self, function: Callable[..., object], *arguments: object) -> bool:
        try:
            self._loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:  # The event loop was closed while the workers were running.
            self._pool.shut_down()
            return False
        return True

    def _create_tasks(self, attempts: list[Attempt]) -> None:
        self._waiter.fair_share.start_polling()
        for attempt in attempts:
            task = self._loop.create_task(self._run_attempt(attempt), context=self._context.copy())
            if not task.done():  # An eager task factory may have completed the task already.
                self._tasks[attempt] = task
        self._loop.call_soon(self._requeue_cancelled_attempts, attempts)

    def _requeue_cancelled_attempts(self, attempts: list[Attempt]) -> None:
        """Finish the `attempts` whose tasks were cancelled before they started.

        Such a task never enters `_run_attempt`, so the attempt's slot would otherwise never be released.
        """
        for attempt in attempts:
            if not attempt.thread_or_task:
                self._tasks.pop(attempt, None)
                self._pool.finish_attempt(attempt, NeverCalledResult(attempt.previous_record))

    def _cancel_overdue_task(self, attempt: Attempt) -> None:
        if task := self._tasks.get(attempt):
            task.cancel()

    def _queue_outcomes(self, outcomes: dict[Attempt, Outcome]) -> None:
        self._outcomes += outcomes.items()
        if not self._reporter_task or self._reporter_task.done():
            self._reporter_task = self._loop.create_task(
                self._report_outcomes(), context=self._context.copy()
            )

    async def _report_outcomes(self) -> None:
        while self._outcomes:
            attempt, outcome = self._outcomes.popleft()
            await self.call_on_outcome(outcome)
            self._pool.mark_attempt_reported(attempt)
            if self._reporter_task and self._reporter_task.cancelling() and self._is_shutting_down():
                return

    async def _run_attempt(self, attempt: Attempt) -> None:
        task = asyncio.current_task()
        assert task
        try:
            if self._pool.begin_attempt(attempt, task):
                self._pool.finish_attempt(attempt, await self.call_handler(attempt, task))
        finally:
            self._tasks.pop(attempt, None)

    async def _await_handler_result(
        self, attempt: Attempt, task: asyncio.Task[None], result: object, error: BaseException | None
    ) -> HandlerResult:
        """Await the handler's `result`, call the hooks if it failed, and return the `HandlerResult`."""
        entry = attempt.entry
        try:
            if inspect.isawaitable(result):
                result = await result
        except GeneratorExit:  # The event loop is closed, and this coroutine is being finalized.
            raise
        except BaseException as raised_error:
            result, error = None, raised_error
        if os.getpid() != self._pid:
            exit_forked_child(entry, error)
        if result is not None:
            error = detect_unfinished_work(result)
        if self._is_stopped(task, error):
            return ShutdownResult()
        if error is None:
            return ReturnedResult()
        if attempt.phase == "overdue" and isinstance(error, asyncio.CancelledError):
            task.uncancel()
            error = create_timeout_error().with_traceback(error.__traceback__)
        attempt.ended_at = monotonic()
        # The handler's `timeout` cancels a task only once, so a hook that runs after the cancellation needs
        # `hook_timeout_s`.
        hook_timeout_s = self._pool.options.timeout if attempt.phase == "overdue" else math.inf
        await self._await_hook_result(
            "on_error", entry, self._hooks.report_error(entry, error), hook_timeout_s
        )
        return self._hooks.create_failure_result(entry, error, self._pool.options.retry_policy)

    async def _await_hook_result(
        self, hook_name: str, entry: InboxEntry, result: object, timeout: float = math.inf
    ) -> None:
        if inspect.isawaitable(result):
            try:
                async with asyncio.timeout(None if timeout == math.inf else timeout):
                    await result
            except BaseException as hook_error:
                self._hooks.log_hook_error(hook_name, entry, hook_error)

    def _is_stopped(self, task: asyncio.Task[None], error: BaseException | None) -> bool:
        return bool(error is not None or task.cancelling()) and self._is_shutting_down()

    def _is_shutting_down(self) -> bool:
        """Return whether a cancellation comes from the workers' shutdown, not from a handler or a hook."""
        return self._pool.state.has_shut_down or bool(self.supervisor and self.supervisor.cancelling())


class _ThreadThenTaskExecutor(_TaskExecutor):
    """Calls a synchronous handler on a thread.

    If the handler raises an exception or returns an awaitable, the attempt continues in a task.
    """

    def start(self) -> None:
        self._threads = HandlerThreads(self._run_attempt_on_thread)
        self._threads.ensure_thread_count(self._pool.options.count)

    def run_attempts(self, attempts: list[Attempt]) -> None:
        self._threads.run_attempts(attempts)

    def interrupt_attempt(self, attempt: Attempt) -> None:
        self._threads.replace_overdue_threads(self._pool.state.slots.get_capacity())
        super().interrupt_attempt(attempt)

    def stop_threads(self) -> None:
        self._threads.stop_threads()

    def cancel_tasks(self) -> None:
        super().cancel_tasks()
        self._threads.shutdown()

    def _run_attempt_on_thread(self, attempt: Attempt) -> None:
        if not self._pool.begin_attempt(attempt, threading.current_thread()):
            return
        context = self._context.copy()
        result, error = context.run(self._hooks.call_handler, attempt.entry)
        if result is None and error is None:
            self._pool.finish_attempt(attempt, ReturnedResult())
        elif self._pool.state.has_shut_down or not self._schedule_on_loop(
            self._continue_in_task, attempt, context, result, error
        ):
            self._abandon_attempt(attempt, result, error)

    def _continue_in_task(
        self, attempt: Attempt, context: contextvars.Context, result: object, error: BaseException | None
    ) -> None:
        if self._pool.state.has_shut_down:
            self._abandon_attempt(attempt, result, error)
            return
        if attempt.phase == "overdue" and inspect.isawaitable(result):
            self._cancel_awaitable(result)
            result, error = None, create_timeout_error()

        async def finish_attempt() -> None:
            attempt.thread_or_task = asyncio.current_task()
            attempt.thread_id = threading.get_ident()
            assert attempt.thread_or_task
            self._pool.finish_attempt(
                attempt, await self._await_handler_result(attempt, attempt.thread_or_task, result, error)
            )

        def unregister_task(task: object) -> None:
            del self._tasks[attempt]
            if attempt.phase != "ended":  # The task was cancelled before it started.
                self._abandon_attempt(attempt, result, error)

        self._waiter.fair_share.start_polling()
        self._tasks[attempt] = task = self._loop.create_task(finish_attempt(), context=context)
        task.add_done_callback(unregister_task)

    def _abandon_attempt(self, attempt: Attempt, result: object, error: BaseException | None) -> None:
        """Finish `attempt` without awaiting `result` or calling hooks, during the workers' shutdown."""
        self._cancel_awaitable(result)
        has_succeeded = error is None and not detect_unfinished_work(result)
        self._pool.finish_attempt(attempt, ReturnedResult() if has_succeeded else ShutdownResult())

    def _cancel_awaitable(self, result: object) -> None:
        if inspect.iscoroutine(result):
            result.close()
        elif asyncio.isfuture(result):
            self._schedule_on_loop(result.cancel)


class _CallingTaskExecutor(_TaskExecutor):
    """Calls the handler and the hooks for `run_inline` in the calling task, without creating a task."""

    def __init__(self, inline_executor: InlineExecutor) -> None:
        super().__init__(inline_executor.pool, inline_executor.hooks)
        self._inline_executor = inline_executor

    def call_handler(self, attempt: Attempt, task: asyncio.Task[None]) -> Awaitable[HandlerResult]:
        self._initial_cancel_count = task.cancelling()
        return super().call_handler(attempt, task)

    def _is_stopped(self, task: asyncio.Task[None], error: BaseException | None) -> bool:
        """Return whether the calling `task` was cancelled, and the handler propagated `error`."""
        if isinstance(error, asyncio.CancelledError) and task.cancelling() > self._initial_cancel_count:
            self._inline_executor.stop_with_error(error)
            return True
        return False
