"""The control logic of `run()`: when to shut down, the exit status, and the watchdog for a hung shutdown."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging import ERROR

from ..._base import threads
from ..._base.errors import StoreFailedError
from ..._base.log import log
from ..._base.real_time import monotonic
from ..._commit.calls import Barrier
from ..._commit.writer import Writer
from ..._inbox.transaction import InboxBatch
from ..pool import WorkerPool
from . import process

POLL_INTERVAL_S = 0.05
_SHUTDOWN_TIMEOUT_S = 4  # Covers the shutdown's one-second timeouts, which start after `grace`.
_FINAL_WRITES_TIMEOUT_S = 1


class MainLoop:
    """The state of one `run()` call.

    `Workers.run` and `AsyncWorkers.run` only sleep between polls, and enter the workers' context.
    """

    def __init__(
        self, writer: Writer[InboxBatch], pool: WorkerPool, is_stop_requested: Callable[[], bool]
    ) -> None:
        self._writer = writer
        self._pool = pool
        self._open_barrier = Barrier()
        self._is_stop_requested = is_stop_requested
        self._problems: list[str] = []
        self._is_stopped = False
        self._owns_store = not writer.is_open()

    @contextmanager
    def supervise_process(self, stop: Callable[[], None]) -> Iterator[None]:
        """Open the store and install the signal handlers. On exit, raise `SystemExit`.

        An exception other than `StoreFailedError` propagates instead.
        """
        with process.handle_signals(stop, lambda: self._pool.stop(end_grace=True)):
            forced_exit = process.ForcedExit()
            try:
                threads.start_daemon_thread("watchdog", lambda: self._run_watchdog(forced_exit))
                self._writer.submit([self._open_barrier], None)
                yield
            except StoreFailedError as error:
                self._record_problem(str(error))
            except BaseException:
                forced_exit.cancel()
                raise
            finally:
                if not self._open_barrier.is_completed:
                    self._writer.abandon_call(self._open_barrier)
        # Cancelling a task does not stop a thread that the task awaited.
        if self._pool.state.has_interrupted_handlers:
            self._pool.workers_lock.keep_until_exit()
        forced_exit.schedule(exit_status := 1 if self._problems else 0)
        process.ignore_signals_at_exit()
        raise SystemExit(exit_status)

    def is_opening(self) -> bool:
        """Return whether to keep waiting for the store to open, which may take up to `lock_timeout`."""
        return not (self._open_barrier.is_completed or self._pool.state.is_stopping)

    def can_start(self) -> bool:
        """Return whether the store is open. If opening the store has failed, raise that error."""
        if self._open_barrier.is_completed:
            self._open_barrier.get_result()
        return self._open_barrier.is_completed

    def should_close_store(self) -> bool:
        """Return whether `run()` has opened the store, or has stopped waiting while the store is opening."""
        has_failed = (
            self._open_barrier.is_completed
            and self._open_barrier.error
            and not self._open_barrier.is_cancelled
        )
        return self._owns_store and self._open_barrier.is_queued and not has_failed

    def should_continue(self) -> bool:
        """Return False once a stop is requested or the status has a `problem`. Callable from any thread."""
        # Read `problem` before calling `_is_stop_requested`, because `stop()` also sets `problem`.
        problem = self._pool.get_status().problem
        if self._is_stop_requested():  # Latch the flag, because `_shut_down_pool` clears it.
            self._is_stopped = True
        if problem and not self._is_stopped:
            self._record_problem(problem)
        return not (self._problems or self._is_stopped)

    def _record_problem(self, problem: str) -> None:
        self._problems.append(problem)
        if len(self._problems) == 1:  # A handler may hold the logging lock, but `log` has a bounded wait.
            log(ERROR, "the process needs a restart and will exit with status 1: %s", problem)

    def _run_watchdog(self, forced_exit: process.ForcedExit) -> None:
        """Force the process to exit if the shutdown hangs.

        This method needs its own thread, because a handler may be blocking the main thread's event loop.
        """

        def wait_until(timeout_s: float, is_done: Callable[[], bool] = lambda: False) -> None:
            deadline = monotonic() + timeout_s
            while not (forced_exit.is_decided() or is_done()) and monotonic() < deadline:
                time.sleep(POLL_INTERVAL_S)

        wait_until(math.inf, lambda: self._pool.state.has_started and not self.should_continue())
        if not forced_exit.is_decided():
            self._pool.stop()
        wait_until(self._pool.options.grace, lambda: self._pool.state.is_grace_over)
        wait_until(_SHUTDOWN_TIMEOUT_S)
        if not forced_exit.is_decided():
            self._pool.shut_down()
            forced_exit.schedule(1 if self._problems else 0, _FINAL_WRITES_TIMEOUT_S)
            template = (
                "the workers' shutdown timed out %g s after the grace period, so the process is terminated: "
                "the event loop may be blocked"
            )
            log(ERROR, template, _SHUTDOWN_TIMEOUT_S)
