"""The priority queue of the entries that are due and not blocked."""

from collections.abc import Mapping

from .._base.sorted_set import SortedSet
from .._entries.record import SortKey


class ReadyQueue:
    """Orders entries by priority, then round-robin between retries and new entries, then by sort key.

    Without the round-robin, events that fail repeatedly would starve the new entries.
    """

    def __init__(self, priorities: Mapping[str, int]) -> None:
        self.priorities = priorities  # By event type. Higher numbers start first, and the default is 0.
        self.size = 0
        priority_levels = sorted({0, *priorities.values()}, reverse=True)
        self._subqueues = {
            (priority, is_retry): SortedSet[SortKey]()
            for priority in priority_levels
            for is_retry in (True, False)
        }
        # priority -> its two subqueues, with the subqueue to serve next at index 0.
        self._round_robin_order = {
            priority: [self._subqueues[priority, True], self._subqueues[priority, False]]
            for priority in priority_levels
        }

    def add(self, sort_key: SortKey, event_type: str, is_retry: bool) -> None:
        """Insert the entry with `sort_key`, which must not be in the queue."""
        self._subqueues[self.priorities.get(event_type, 0), is_retry].add(sort_key)
        self.size += 1

    def remove(self, sort_key: SortKey, event_type: str, is_retry: bool) -> None:
        """Remove an entry. The arguments must equal those that were passed to `add`."""
        self._subqueues[self.priorities.get(event_type, 0), is_retry].remove(sort_key)
        self.size -= 1

    def peek(self) -> str | None:
        """Return the id of the entry that a worker should start next, or `None`."""
        for subqueues in self._round_robin_order.values():
            for subqueue in subqueues:
                if subqueue.size and (head := subqueue.get_min()):
                    return head[2]
        return None

    def rotate(self, event_type: str, is_retry: bool) -> None:
        """Move the subqueue for `event_type` and `is_retry` to the end of its `_round_robin_order`."""
        priority = self.priorities.get(event_type, 0)
        if (subqueues := self._round_robin_order[priority])[0] is self._subqueues[priority, is_retry]:
            subqueues.reverse()

    def get_heads(self) -> list[SortKey]:
        """Return the minimum sort key of each non-empty subqueue."""
        return [head for subqueue in self._subqueues.values() if (head := subqueue.get_min())]
