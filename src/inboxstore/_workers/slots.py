"""Tracks the running and the overdue attempts. Only the writer thread modifies a `Slots` instance."""

from collections.abc import Iterator

from .._base.real_time import monotonic
from .attempt import Attempt


class Slots:
    """Limits concurrency to `count` attempts. An overdue attempt adds a slot, so other events can start."""

    def __init__(self, count: int, timeout_s: float) -> None:
        self.running: dict[Attempt, None] = {}  # Ordered by start time.
        self.overdue: set[Attempt] = set()
        self.next_timeout_check_at = 0.0  # No attempt becomes overdue before this `monotonic` time.
        self.max_overdue_count = 2 * count  # No entry starts while this many handlers are overdue.
        self._worker_count = count
        self._timeout_s = timeout_s

    def get_capacity(self) -> int:
        """Return the maximum number of concurrent attempts, including overdue attempts.

        Overdue attempts add at most `count` slots, so that the number of hung threads is bounded.
        """
        return self._worker_count + min(len(self.overdue), self._worker_count)

    def release_slot(self, attempt: Attempt) -> None:
        """Release the slot of `attempt`, if it has one."""
        self.running.pop(attempt, None)
        self.overdue.discard(attempt)

    def mark_overdue_attempts(self) -> Iterator[Attempt]:
        """Add each attempt that has newly exceeded `_timeout_s` to `overdue`, and yield the attempt."""
        now = monotonic()
        # A handler that begins after `now` cannot time out before `now + _timeout_s`.
        self.next_timeout_check_at = now + self._timeout_s
        for attempt in self.running:
            if attempt.began_at is None:
                continue
            if now < attempt.began_at + self._timeout_s:
                self.next_timeout_check_at = min(
                    self.next_timeout_check_at, attempt.began_at + self._timeout_s
                )
            elif attempt.transition("time out"):
                self.overdue.add(attempt)
                yield attempt
