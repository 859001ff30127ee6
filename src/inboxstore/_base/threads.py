"""The library's threads, and the primitives that wake and join them."""

import contextvars
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from .real_time import monotonic, perf_counter

_JOIN_TIMEOUT_S = 1

_writer_threads: dict[threading.Thread, int] = {}  # Maps each thread to its native thread id.


class Wakeup:
    """An auto-reset event for one waiting thread. `set` never blocks, so a signal handler may call `set`.

    The class uses a plain `threading.Lock`, which works whether or not gevent has patched `threading`.
    """

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        """Unblock the current `wait` call, or else the next `wait` call. Repeated `set` calls act as one."""
        if self._lock.locked():
            try:  # noqa: SIM105 (`suppress` would dominate the cost of this method)
                self._lock.release()
            except RuntimeError:
                pass

    def wait(self, timeout_s: float = -1) -> bool:
        """Wait for `set`, and return False if `timeout_s` elapses first. The default is no timeout."""
        return self._lock.acquire(True, timeout_s)


def start_daemon_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Start a daemon thread with an empty context, since an inherited context could keep a store alive."""
    thread = threading.Thread(target=target, name=f"inboxstore-{name}", context=contextvars.Context())
    with suppress(RuntimeError):  # A subinterpreter may forbid daemon threads.
        thread.daemon = True
    thread.start()
    return thread


def start_writer_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Start a thread that participates in commits: a store's writer, or one of its I/O threads."""

    def run_as_writer_thread() -> None:
        _writer_threads[threading.current_thread()] = threading.get_native_id()
        try:
            target()
        finally:
            del _writer_threads[threading.current_thread()]

    return start_daemon_thread(name, run_as_writer_thread)


def is_writer_thread() -> bool:
    return threading.current_thread() in _writer_threads


def join_threads(threads: list[threading.Thread], timeout_s: float | None = None) -> None:
    """Join `threads`, which must be about to exit, for up to `timeout_s` (default: `_JOIN_TIMEOUT_S`).

    The timeout is short, because a thread must acquire an internal lock of `threading` in order to exit. If a
    signal handler calls this function, the interrupted code may be holding that lock.
    """
    deadline = monotonic() + (_JOIN_TIMEOUT_S if timeout_s is None else timeout_s)
    for thread in threads:
        with suppress(RuntimeError):  # A thread cannot join itself.
            thread.join(deadline - monotonic())


def get_writer_cpu_seconds() -> float:
    """Return a CPU time counter that changes whenever a writer thread runs."""
    if sys.platform == "win32":
        # Windows counts CPU time in ticks of 16 ms, which is too coarse to measure a starved thread's
        # progress. `perf_counter()` is returned instead, so the writer thread always appears to be running.
        return perf_counter()
    elif sys.platform == "linux":
        total_s = 0.0
        for thread_id in _writer_threads.copy().values():
            # `~thread_id << 3 | 6` is the Linux clock id of a thread's CPU clock.
            # `time.pthread_getcpuclockid` returns the same id, but can crash the process if the thread has
            # just exited.
            with suppress(OSError):
                total_s += time.clock_gettime(~thread_id << 3 | 6)
        return total_s
    else:
        return time.process_time() - time.thread_time()


class SerialExecutor:
    """Runs functions in order, on a thread that exits when the queue is empty. Exceptions are discarded."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._queue: deque[Callable[[], object]] = deque()
        self._running_lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, function: Callable[[], object]) -> None:
        """Queue `function`, and start the thread if it is not running."""
        self._queue.append(function)
        if self._running_lock.acquire(blocking=False):
            try:
                self._thread = start_daemon_thread(self._name, self._drain_queue)
            except RuntimeError:  # No thread can be started, as at interpreter exit.
                self._drain_queue()

    def count_queued_functions(self) -> int:
        """Return the number of functions that have not been called yet."""
        return len(self._queue)

    def join(self, timeout_s: float | None = None) -> None:
        """Wait up to `timeout_s` (default: `_JOIN_TIMEOUT_S`) for the queued functions to finish."""
        if self._thread:
            join_threads([self._thread], timeout_s)

    def _drain_queue(self) -> None:
        while True:
            while self._queue:
                with suppress(Exception):
                    self._queue.popleft()()
            self._running_lock.release()
            # A `submit` call just before `_running_lock` was released may have queued a function without
            # starting a thread, so `_queue` is checked again.
            if not (self._queue and self._running_lock.acquire(blocking=False)):
                return
