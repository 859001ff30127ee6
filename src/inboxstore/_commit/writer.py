"""The writer thread, which runs a store's commit loop, and its call queue.

Only the writer thread accesses the disk, so neither Ctrl-C nor a cancellation can interrupt a commit. The
thread starts with the first call, and runs while the store is open or calls are queued.

Callers hold no mutex in this module, because a signal handler or the garbage collector may close the store
between any two statements. Instead, each shared attribute is changed by one atomic operation.
"""

import math
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from .._base import threads
from .._base.errors import StoreClosedError, StoreFailedError
from .._base.quoting import quote_for_shell
from .._base.real_time import monotonic
from .._base.threads import Wakeup
from .._base.timing import Interval
from .background import BackgroundTask
from .batch import Batch
from .calls import AnyCall, Barrier, Call, Job, Read, Wait, Waiter, Write, copy_error
from .engine import Engine
from .loop import CommitLoop

_MAX_ABANDONED_CALLS = 10_000
_STARVATION_THRESHOLD_S = 0.25  # A thread that wakes this late is probably waiting for the GIL.


class Writer[B: Batch[Any]]:
    """Owns the writer thread and the call queue of one store.

    `Writer` has no strong reference to the public `store`, so that `store` can be garbage-collected, which
    closes it. While the store is open, `background_tasks` are polled every
    `Timing.background_poll_interval_s`.
    """

    def __init__(
        self, engine: Engine[B], store: object, background_tasks: Sequence[BackgroundTask] = ()
    ) -> None:
        self._loop = CommitLoop(engine, background_tasks)
        # Each submitted list of calls is keyed by its last call. The thread that pops the key owns the list:
        # the writer thread pops the key to execute the calls, and the caller pops the key to cancel them.
        self._queue: dict[AnyCall, Sequence[Call[B, object]]] = {}
        # The pending writes whose callers have stopped waiting.
        self._abandoned_calls: set[AnyCall] = set()
        # The writer thread holds `_running_lock` while running. Every acquisition is non-blocking.
        self._running_lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._wakeup: Wakeup | None = None  # Set only while the writer thread may be sleeping.
        self._closed_error: StoreClosedError | None = None
        self._pid = os.getpid()  # The pid of the process in which the writer thread runs.
        # True after any read, or any submitted call that is not in `_context_open_calls`.
        self._is_used = False
        self._context_open_calls: set[AnyCall] = set()
        self._poll_interval = Interval(
            lambda: engine.timing.background_poll_interval_s if background_tasks else math.inf
        )
        self._idle_until = 0.0
        weakref.finalize(store, self._close_collected_store).atexit = False

    # The public methods may be called on any thread.

    def submit(self, calls: Sequence[Call[B, object]], waiter: Waiter | None) -> None:
        """Queue `calls`, and notify `waiter` when the last call is completed."""
        if self._closed_error or self._loop.failure or self._pid != os.getpid():
            self._raise_if_unusable()
        last_call = calls[-1]
        if len(self._abandoned_calls) >= _MAX_ABANDONED_CALLS and not (
            last_call.retry_until_written or isinstance(last_call, Barrier)
        ):
            raise OSError(
                f"the disk that contains {quote_for_shell(self._loop.engine.path)} is not responding: "
                f"{_MAX_ABANDONED_CALLS:,} writes are still pending after a timeout or a cancellation"
            )
        if last_call not in self._context_open_calls:
            self._is_used = True
        last_call.waiter = waiter
        self._enqueue_calls(calls)

    def post_write(self, write: Write[B, object], waiter: Waiter | None = None) -> bool:
        """Queue `write` with `retry_until_written`. Return False if the store is closed or has failed."""
        write.retry_until_written = True
        try:
            self.submit([write], waiter)
        except StoreClosedError, StoreFailedError:
            return False
        return True

    def run_waits(self) -> None:
        """Rerun the pending waits immediately, because state that their callbacks read has changed."""
        self._enqueue_if_running(Barrier(opens_store=False))

    def abandon_call(self, last_call: Call[B, object]) -> None:
        """Record that the caller stopped waiting for `last_call`.

        The caller's queued writes are still executed, and later reads wait for those writes.
        """
        if last_call.is_cancelled:
            return
        if isinstance(last_call, (Wait, Barrier, Read)):
            last_call.is_cancelled = True
            if self._queue.pop(last_call, None):
                return
        if isinstance(last_call, Wait):
            # On a full disk, `cancel_wait` may be retried for a long time. Reads therefore wait for the
            # `Barrier`, which completes after the first attempt of `cancel_wait`.
            self._enqueue_if_running(Write(self._loop.cancel_wait, last_call, retry_until_written=True))
            self._enqueue_if_running(last_call := Barrier(opens_store=False))
        if last_call.is_queued and not last_call.is_completed:
            self._abandoned_calls.add(last_call)
            last_call.waiter = self
            # The writer thread may have completed `last_call` before `waiter` was set, in which case
            # `on_completed` is not called.
            if last_call.is_completed:
                self._abandoned_calls.discard(last_call)
            if wakeup := self._wakeup:  # `_enqueue_calls` may have been interrupted before `wakeup.set()`.
                wakeup.set()

    def on_completed(self, completed_calls: Sequence[AnyCall]) -> None:
        """Remove `completed_calls` from `_abandoned_calls`. `Writer` is the `waiter` of abandoned calls."""
        self._abandoned_calls.difference_update(completed_calls)

    def can_read(self) -> bool:
        """Return whether the store is open and `_abandoned_calls` is empty.

        If not, the in-memory state may be stale, and a read must first wait for a `Barrier`.
        """
        self._raise_if_unusable()
        self._is_used = True
        return self._loop.is_open and not self._abandoned_calls

    def get_terminal_error(self) -> Exception | None:
        """Return the error with which the store rejects all further calls, or `None`."""
        if terminal_error := self._closed_error or self._loop.failure:
            return terminal_error
        if self._is_inherited():
            return self._loop.create_closed_error("belongs to the parent process: open stores after forking")
        return None

    def is_open(self) -> bool:
        """Return whether a call has opened the store."""
        return self._loop.is_open

    def has_work(self) -> bool:
        """Return whether `_queue` contains calls, or the current time is later than `_idle_until`."""
        return bool(self._queue) or monotonic() > self._idle_until

    @contextmanager
    def open_for_context(self) -> Iterator[Barrier]:
        """Yield the `Barrier` that opens the store for a `with` statement.

        If `__enter__` is interrupted, `__exit__` is never called, but the writer thread still opens the
        store. The store is then closed again, unless another call or `with` statement uses it.
        """
        call = Barrier()
        self._context_open_calls.add(call)
        try:
            yield call
        except BaseException:
            self._context_open_calls.discard(call)
            self._enqueue_if_running(
                self._loop.close(should_close=lambda: not (self._is_used or self._context_open_calls))
            )
            raise

    def close(self, waiter: Waiter) -> Job[None] | None:
        """Reject new calls. Return the job that closes the store, or `None` if the caller must not wait."""
        self._closed_error = self._closed_error or self._loop.create_closed_error()
        self._loop.is_closing = True
        if self._is_inherited() or sys.is_finalizing():
            return None
        job = self._loop.close()
        job.waiter = waiter
        # `StoreClosedError` means that no writer thread is running and none can start, so the store is not
        # open.
        with suppress(StoreClosedError):
            self._enqueue_calls([job])
            # The garbage collector may run a `__del__` that closes a store on a writer thread. Waiting for
            # the job on that thread would deadlock.
            if not threads.is_writer_thread():
                return job
        return None

    def join(self) -> None:
        """Wait for the writer thread to exit, after `close`."""
        if thread := self._thread:
            threads.join_threads([thread])

    def _raise_if_unusable(self) -> None:
        if terminal_error := self.get_terminal_error():
            raise copy_error(terminal_error)

    def _enqueue_calls(self, calls: Sequence[Call[B, object]]) -> None:
        if sys.is_finalizing():  # Daemon threads do not run during finalization.
            raise self._loop.create_closed_error("cannot be used while the interpreter exits")
        last_call = calls[-1]
        if not self._running_lock.locked():
            self._pid = os.getpid()
        last_call.is_queued = True
        self._queue[last_call] = calls
        if self._running_lock.locked():
            if wakeup := self._wakeup:
                wakeup.set()
            return
        try:
            threads.start_writer_thread("writer", self._run_thread)
        except BaseException as error:
            if self._queue.pop(last_call, None):
                last_call.is_queued = False
            if isinstance(error, RuntimeError):  # The thread limit is reached, or Python is shutting down.
                raise self._loop.create_closed_error(f"cannot start its thread ({error})") from error
            raise

    def _enqueue_if_running(self, call: Call[B, object]) -> None:
        """Queue `call` only if the writer thread is running, since `call` applies only to an open store.

        This method starts no thread, so a signal handler may call it.
        """
        if self._is_running() and not self._is_inherited():
            call.is_queued = True
            self._queue[call] = [call]
            if wakeup := self._wakeup:
                wakeup.set()

    def _close_collected_store(self) -> None:
        """Close a store that was garbage-collected.

        This finalizer may run on any thread, so it joins the writer thread only if `_abandoned_calls` is
        empty.
        """
        if not self._is_inherited():
            self._loop.is_closing = True
            self._enqueue_if_running(self._loop.close())
            if not self._abandoned_calls:
                self.join()

    def _is_inherited(self) -> bool:
        """Return whether this process is a forked child, in which the writer thread does not exist."""
        return self._pid != os.getpid() and self._is_running()

    def _is_running(self) -> bool:
        # A starting writer thread acquires `_running_lock` and then empties `_queue`, so `_queue` is read
        # first. In the opposite order, this method could observe a free lock and then an empty queue.
        return bool(self._queue) or self._running_lock.locked()

    # The methods below run on the writer thread.

    def _run_thread(self) -> None:
        """Run the commit loop if this thread acquires `_running_lock`. Otherwise exit."""
        while self._queue and self._running_lock.acquire(blocking=False):
            try:
                self._thread = threading.current_thread()
                self._run_commit_loop()
            except BaseException as error:
                self._loop.abort(error)
                self._run_commit_loop()  # A failed store still rejects its queued calls, and can be closed.
            finally:
                self._running_lock.release()

    def _run_commit_loop(self) -> None:
        # `wakeup` is created here, since gevent may have patched `threading` after `__init__`.
        wakeup = Wakeup()
        while self._queue or self._loop.is_open:
            self._wait_for_work(wakeup)
            self._loop.advance_jobs()
            if self._poll_interval.restart_if_due():
                self._loop.poll_background_tasks()
            if (calls := self._dequeue_calls()) or monotonic() >= self._loop.wake_at:
                self._loop.serve_calls(calls)

    def _wait_for_work(self, wakeup: Wakeup) -> None:
        # A caller adds to `_queue` and then reads `_wakeup`. This thread sets `_wakeup` and then reads
        # `_queue`, so no call is missed.
        self._wakeup = wakeup
        wake_at = min(self._loop.wake_at, self._poll_interval.due_at)
        while not self._queue and (timeout_s := wake_at - monotonic()) > 0:
            self._idle_until = wake_at + _STARVATION_THRESHOLD_S
            wakeup.wait(-1 if timeout_s == math.inf else timeout_s)
        self._idle_until = 0
        # No caller is blocked on the write of a worker's outcome. While `has_backlog()` is false, the commit
        # of the outcome is delayed by up to `outcome_linger_s`, so that later writes can share its batch. At
        # a low event rate, each event then needs one commit instead of two.
        wake_at = min(wake_at, monotonic() + self._loop.engine.timing.outcome_linger_s)
        while self._has_only_posted_writes() and (timeout_s := wake_at - monotonic()) > 0:
            wakeup.wait(timeout_s)
        self._wakeup = None

    def _has_only_posted_writes(self) -> bool:
        for call in self._queue.copy():
            if not call.retry_until_written or isinstance(call, Wait):
                return False
        return self._loop.is_open and not self._loop.engine.has_backlog()

    def _dequeue_calls(self) -> list[Call[B, object]]:
        calls: list[Call[B, object]] = []
        for last_call in self._queue.copy():
            calls += self._queue.pop(last_call, ())
        return calls
