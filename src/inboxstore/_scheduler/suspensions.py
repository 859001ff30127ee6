"""The reasons why a due entry may not start, other than its run, a lease or crash isolation."""

from collections.abc import Callable
from enum import Enum, auto

from .._entries.record import AnyRecord


class SuspensionReason(Enum):
    """The reason why one entry is suspended. A suspended entry still blocks the later entries of its run."""

    UNREADABLE = auto()  # The entry file cannot be read. `advance_clock` retries periodically.
    UNWRITABLE = auto()  # The entry's start could not be written. `Fetcher` retries periodically.
    BEING_ERASED = auto()  # A running `erase` selects the entry, and lifts the suspension when it ends.


class InboxReason(Enum):
    """The reason why all entries of the inbox are suspended."""

    PAUSED = auto()
    WORKERS_LOCK_UNAVAILABLE = auto()  # Another process's handlers may still be running.


class Suspensions:
    """The suspended entries, by reason.

    An entry is suspended only when it is selected to start, so it has at most one `SuspensionReason`.
    """

    def __init__(self) -> None:
        self.inbox_reasons: set[InboxReason] = set()
        self.reason_by_id: dict[str, SuspensionReason] = {}
        # The keys of each inner dict are event ids, with the oldest suspension first.
        self.ids_by_reason: dict[SuspensionReason, dict[str, None]] = {
            reason: {} for reason in SuspensionReason
        }
        self.erase_predicates: list[Callable[[AnyRecord], bool]] = []  # One per `erase` in progress.

    def set_inbox_reason(self, reason: InboxReason, is_active: bool) -> None:
        """Add `reason` to `inbox_reasons` if `is_active`, and otherwise remove it."""
        (self.inbox_reasons.add if is_active else self.inbox_reasons.discard)(reason)

    def add(self, event_id: str, reason: SuspensionReason) -> None:
        """Suspend `event_id` for `reason`. The entry must not be suspended already."""
        self.reason_by_id[event_id] = reason
        self.ids_by_reason[reason][event_id] = None

    def discard(self, event_id: str) -> None:
        """Lift the suspension of `event_id`, if there is one."""
        if reason := self.reason_by_id.pop(event_id, None):
            del self.ids_by_reason[reason][event_id]
