"""I/O threads, on which the writer thread runs blocking system calls for many files concurrently."""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from .._base import threads
from .._base.threads import Wakeup

# The thread count under GIL contention. It is high because waits for the GIL can overlap without limit.
MAX_IO_THREADS = 31
DISK_IO_THREADS = 7  # The thread count for fsyncs, renames and deletions.


class _Task:
    """One `action` to apply to each of `names`. Any number of threads may process the names concurrently."""

    def __init__(self, action: Callable[[str], object], names: Collection[str]) -> None:
        self._action = action
        self._pending_names = list(names)
        self._name_count = len(names)
        self._processed_names: list[str] = []
        self.errors: dict[str, BaseException] = {}
        self.completion_event = Wakeup()

    def process_names(self) -> None:
        while self._pending_names:
            try:
                name = self._pending_names.pop()
            except IndexError:  # Another thread dequeued the last name.
                return
            try:
                self._action(name)
            except BaseException as error:
                self.errors[name] = error
            self._processed_names.append(name)
            if len(self._processed_names) == self._name_count:
                self.completion_event.set()


class ThreadPool:
    """A pool of I/O threads.

    `ThreadPoolExecutor` is unsuitable, because its `submit` raises `RuntimeError` after the main thread
    exits.
    """

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._wakeups: list[Wakeup] = []
        self._task: _Task | None = None
        self._is_shut_down = False

    def apply_to_names(
        self, action: Callable[[str], object], names: Collection[str], thread_count: int
    ) -> dict[str, OSError]:
        """Apply `action` to each of `names`, in any order, on the calling thread and on I/O threads.

        Use at most `thread_count` I/O threads, and return each `OSError` by name. Any other exception is
        raised after all `names` have been processed.
        """
        failures: dict[str, OSError] = {}
        thread_count = min(len(names) - 1, thread_count, MAX_IO_THREADS)
        if thread_count <= 0:
            for name in list(names):
                try:
                    action(name)
                except OSError as error:
                    failures[name] = error
            return failures
        self._task = task = _Task(action, names)
        if len(self._wakeups) < thread_count:
            self._start_threads(thread_count)
        for wakeup in self._wakeups[:thread_count]:
            wakeup.set()
        task.process_names()
        task.completion_event.wait()
        self._task = None
        for name, exception in task.errors.items():
            if not isinstance(exception, OSError):
                raise exception
            failures[name] = exception
        return failures

    def shutdown(self) -> None:
        """Shut down the I/O threads and join them."""
        self._is_shut_down = True
        for wakeup in self._wakeups:
            wakeup.set()
        if self._threads:
            threads.join_threads(self._threads)

    def _start_threads(self, thread_count: int) -> None:
        # If no thread can be started, as at interpreter exit, `apply_to_names` runs on the calling thread.
        with suppress(RuntimeError):
            while len(self._wakeups) < thread_count:
                wakeup = Wakeup()
                self._threads.append(threads.start_writer_thread("io", partial(self._process_tasks, wakeup)))
                self._wakeups.append(wakeup)

    def _process_tasks(self, wakeup: Wakeup) -> None:
        while wakeup.wait() and not self._is_shut_down:
            if task := self._task:
                task.process_names()
                del task  # A reference to `task` would retain the batch's entries after they are erased.
