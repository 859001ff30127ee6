"""The base class of `Workers` and `AsyncWorkers`: option validation, startup, shutdown and `run`."""

import contextvars
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import ClassVar

from ..._api.asynchronous import AsyncInboxStore
from ..._api.blocking import InboxStore
from ..._base import threads
from ..._base.errors import InvalidInputError, StoreClosedError
from ..._base.real_time import monotonic
from ..._base.validation import check_flag, check_integer, check_seconds, check_text, create_type_error
from ..._commit.calls import Wait
from ..._entries.entry import InboxEntry
from ..._inbox.transaction import InboxBatch
from ..._inbox.worker_interface import WorkerInterface
from ..._liveness.status_file import WorkersStatus
from .. import messages
from ..attempt import Attempt
from ..hooks import DescribeError, Hooks, OnError, OnOutcome, check_callable
from ..policy import HandlerResult, create_timeout_error
from ..pool import WorkerPool
from ..pool_state import WorkerOptions
from ..retry_policy import Backoff, RetryPolicy, default_backoff
from ..supervisor.main_loop import MainLoop
from .inline import InlineExecutor

_WRITER_TIMEOUT_S = 0.5


class BaseWorkers[Inbox: (InboxStore, AsyncInboxStore)]:
    """The logic common to `Workers` and `AsyncWorkers`, which implement only waiting and handler calls."""

    _can_await: ClassVar[bool]

    def __init__(
        self,
        inbox: Inbox,
        handle: Callable[[InboxEntry], object],
        *,
        retries: int,
        count: int = 4,
        backoff: Backoff | None = None,
        on_error: OnError | None = None,
        erase: bool = False,
        grace: float = 30,
        timeout: float | None = 600,
        priorities: Mapping[str, int] | None = None,
        on_outcome: OnOutcome | None = None,
        describe_error: DescribeError | None = None,
    ) -> None:
        if self._can_await and not isinstance(inbox, AsyncInboxStore):
            raise create_type_error("inbox", "an AsyncInboxStore (use Workers for an InboxStore)", inbox)
        if not self._can_await and not isinstance(inbox, InboxStore):
            raise create_type_error("inbox", "an InboxStore (use AsyncWorkers for an AsyncInboxStore)", inbox)
        self._inbox: Inbox = inbox
        self._hooks = Hooks(handle, on_error, on_outcome, describe_error)
        self._hooks.check_callables(can_await=self._can_await)
        if backoff is not None:
            check_callable("backoff", backoff)
        self._options = WorkerOptions(
            retry_policy=RetryPolicy(
                check_integer("retries", retries, minimum=0), backoff or default_backoff
            ),
            count=check_integer("count", count, minimum=1),
            erase=check_flag("erase", erase),
            grace=check_seconds("grace", grace),
            timeout=math.inf if timeout is None else check_seconds("timeout", timeout),
            priorities=_check_priorities({} if priorities is None else priorities),
            reports_outcomes=on_outcome is not None,
        )
        if not self._options.timeout:
            raise InvalidInputError(
                f"timeout must be more than 0 seconds, or None for no limit, but is {timeout}"
            )
        self._pool = WorkerPool(WorkerInterface(inbox._engine), inbox._writer, self._options)
        self._is_stop_requested = False

    def stop(self) -> None:
        """Start no more entries. Running handlers continue.

        This method does not block, and is safe to call from any thread and from a signal handler. A call
        outside the `with` block applies to the next start of the workers.
        """
        self._is_stop_requested = True
        self._pool.stop()

    def status(self) -> WorkersStatus:
        """Return the current status of the workers.

        This method never blocks or raises, and its cost does not depend on the number of entries.

        Returns:
            A `WorkersStatus`. Its `problem` is set if the process needs a restart.
        """
        return self._pool.get_status()

    @contextmanager
    def _guard_drain(
        self, timeout: float | None, stall_reason: str | None = None
    ) -> Iterator[tuple[Wait[InboxBatch, bool], float | None]]:
        """Yield `drain_wait`, and the caller's timeout in seconds in case the writer thread is blocked.

        On exit, raise `TimeoutError` unless the workers have drained.
        """
        timeout_s = None if timeout is None else check_seconds("timeout", timeout)
        if not self._pool.state.has_started or self._pool.state.has_shut_down:
            raise InvalidInputError("drain() requires running workers: call it inside the `with` block")
        drain_wait = self._pool.create_drain_wait(timeout_s)
        with suppress(TimeoutError):
            yield drain_wait, None if timeout_s is None else timeout_s + _WRITER_TIMEOUT_S
        if not (drain_wait.is_completed and drain_wait.result):
            reason = (
                stall_reason
                or self._pool.drain_wait_reason
                or "The writer thread is blocked: the disk may be unresponsive"
            )
            raise TimeoutError(f"drain() timed out after {timeout_s} s: {self.status()}. {reason}")

    def _create_main_loop(self) -> MainLoop:
        return MainLoop(self._inbox._writer, self._prepare_pool(), lambda: self._is_stop_requested)

    def _is_within_grace(self, deadline: float) -> bool:
        """Return whether a handler is alive, `is_grace_over` is false, and `deadline` is in the future.

        The shutdown polls this method if the store has closed or failed.
        """
        is_running = any(attempt.is_alive() for attempt in self._pool.state.get_unfinished_attempts())
        return is_running and not self._pool.state.is_grace_over and monotonic() < deadline

    @contextmanager
    def _open_inline_executor(self) -> Iterator[InlineExecutor]:
        options = replace(self._options, count=1, timeout=math.inf, reports_outcomes=True, is_inline=True)
        # `on_outcome` must return before the next handler starts, because the hook may call `pause`, `erase`
        # or `stop`. Without `on_outcome`, an outcome and the next start can share a commit.
        options = replace(options, waits_for_reports=self._hooks.on_outcome is not None)
        inline_executor = InlineExecutor(self._acquire_pool(options), self._hooks, self._inbox._writer)
        try:
            yield inline_executor
        finally:
            inline_executor.abandon_attempt()
            self._shut_down_pool()

    def _acquire_pool(self, options: WorkerOptions | None = None) -> WorkerPool:
        if not self._inbox._workers_guard.acquire(blocking=False):
            raise InvalidInputError(
                "inbox already has running workers: shut them down first, or increase their `count` argument"
            )
        return self._prepare_pool(options)

    def _prepare_pool(self, options: WorkerOptions | None = None) -> WorkerPool:
        if self._pool.state.has_shut_down or options:
            self._pool = WorkerPool(
                WorkerInterface(self._inbox._engine), self._inbox._writer, options or self._options
            )
        if self._is_stop_requested:
            self._pool.stop()
        return self._pool

    def _shut_down_pool(self) -> None:
        overdue_attempts = [
            attempt for attempt in self._pool.state.get_unfinished_attempts() if attempt.phase == "overdue"
        ]
        timeout_results = dict[Attempt, HandlerResult]()
        context = contextvars.copy_context()

        def create_timeout_results() -> None:
            for attempt in overdue_attempts:
                timeout_results[attempt] = self._hooks.create_failure_result(
                    attempt.entry, create_timeout_error(), self._options.retry_policy
                )

        try:
            # `create_timeout_results` runs on a separate thread with a short join timeout, because it calls
            # `backoff` and `describe_error`, and a hung hook may be why an attempt is overdue.
            if overdue_attempts:
                with suppress(RuntimeError):
                    threads.join_threads(
                        [threads.start_daemon_thread("hooks", lambda: context.run(create_timeout_results))]
                    )
        finally:
            self._pool.shut_down(timeout_results)
            self._is_stop_requested = False
            self._inbox._workers_guard.release()

    def _log_unreported_outcomes(self) -> None:
        if self._options.reports_outcomes and (unreported_count := len(self._pool.state.unreported_attempts)):
            messages.log_unreported_outcomes(unreported_count)

    @contextmanager
    def _suppress_closed_error_if_stopping(self) -> Iterator[None]:
        try:
            yield
        except StoreClosedError:
            if not self._pool.state.is_stopping:
                raise


def _check_priorities(priorities: object) -> dict[str, int]:
    if not isinstance(priorities, Mapping):
        raise create_type_error("priorities", "a mapping from event types to integers", priorities)
    return {
        check_text("each key of priorities", key): check_integer("each value of priorities", value)
        for key, value in priorities.items()
    }
