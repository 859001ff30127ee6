"""The threads that call a synchronous handler, for both `Workers` and `AsyncWorkers`."""

import queue
import threading
from collections.abc import Callable
from logging import ERROR

from ..._base import threads
from ..._base.log import log
from ..attempt import Attempt


class HandlerThreads:
    """A thread pool that runs queued attempts.

    The threads are long-lived, because a handler may keep a thread-local connection.
    """

    def __init__(self, run_attempt: Callable[[Attempt], None]) -> None:
        self._run_attempt = run_attempt
        self._queue: queue.SimpleQueue[Attempt | None] = queue.SimpleQueue()  # `None` stops the threads.
        self._threads: list[threading.Thread] = []
        self._attempt_by_thread: dict[threading.Thread, Attempt] = {}

    def ensure_thread_count(self, thread_count: int) -> None:
        """Start threads until the pool has `thread_count` threads."""
        while len(self._threads) < thread_count:
            self._threads.append(threads.start_daemon_thread("worker", self._process_queue))

    def replace_overdue_threads(self, capacity: int) -> None:
        """Grow the pool to `capacity` threads, because an overdue handler's thread cannot be cancelled."""
        try:
            self.ensure_thread_count(capacity)
        except RuntimeError as error:
            log(
                ERROR,
                "cannot grow the pool to %d threads to replace an overdue handler's thread: %s",
                capacity,
                str(error),
            )

    def run_attempts(self, attempts: list[Attempt]) -> None:
        """Add `attempts` to the queue."""
        for attempt in attempts:
            self._queue.put(attempt)

    def stop_threads(self) -> None:
        """Signal each thread to exit once the queue is empty."""
        self._queue.put(None)

    def shutdown(self) -> None:
        """Call `stop_threads`, and join each thread that is not running a handler, with a short timeout."""
        self.stop_threads()
        busy_threads = {
            thread for thread, attempt in self._attempt_by_thread.copy().items() if attempt.phase != "ended"
        }
        threads.join_threads([thread for thread in self._threads if thread not in busy_threads])

    def _process_queue(self) -> None:
        thread = threading.current_thread()
        while attempt := self._queue.get():
            self._attempt_by_thread[thread] = attempt
            self._run_attempt(attempt)
            # An idle thread's reference to `attempt` would keep an erased event in memory.
            del self._attempt_by_thread[thread], attempt
        self.stop_threads()
