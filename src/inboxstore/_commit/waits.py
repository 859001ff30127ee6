"""The `Wait` calls that have no result yet."""

import math
from collections.abc import Hashable
from typing import Any

from .batch import Batch
from .calls import Wait


class Waits[B: Batch[Any]]:
    """The pending waits, by `Wait.group`. Only the writer thread uses this class."""

    def __init__(self) -> None:
        self.groups: dict[Hashable, dict[Wait[B, object], None]] = {}  # Each group is in FIFO order.
        self.next_deadline = math.inf  # A lower bound on the `deadline` of every pending wait.

    def add(self, wait: Wait[B, object]) -> None:
        """Add `wait` to `groups[wait.group]`, unless `wait` is already pending."""
        self.groups.setdefault(wait.group, {})[wait] = None
        self.next_deadline = min(self.next_deadline, wait.deadline)

    def run_waits(self, batch: B) -> None:
        """Run each group's waits in `batch`, in order, up to the first wait that has no result or error.

        The waits of a group compete for the same results, so the later waits would have no result either.
        """
        for group in self.groups.values():
            for wait in group:
                batch.run_write(wait)
                if wait.result is None and not wait.error:
                    break

    def remove(self, wait: Wait[B, object]) -> None:
        """Remove `wait`, if it is pending."""
        if group := self.groups.get(wait.group):
            group.pop(wait, None)
            if not group:
                del self.groups[wait.group]

    def remove_expired_waits(self, deadline: float) -> list[Wait[B, object]]:
        """Remove and return the waits that time out at or before `deadline`."""
        waits = [wait for group in self.groups.values() for wait in group]
        self.next_deadline = min(
            (wait.deadline for wait in waits if wait.deadline > deadline), default=math.inf
        )
        expired_waits = [wait for wait in waits if wait.deadline <= deadline]
        for wait in expired_waits:
            self.remove(wait)
        return expired_waits
