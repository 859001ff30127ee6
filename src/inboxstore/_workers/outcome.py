"""`Outcome`, the public result of one handler call."""

from dataclasses import dataclass

from .._entries.entry import InboxEntry
from .policy import OutcomeKind


@dataclass(frozen=True)
class Outcome:
    """The result of one handler call, which is passed to `on_outcome` once the result is durable.

    `run_inline` returns a list of outcomes. `repr` shows only the type of `error`.
    """

    entry: InboxEntry
    """The entry after this outcome was applied."""
    kind: OutcomeKind
    """One of "closed", "retrying", "deferred", "parked", "stopped" and "overridden".

    "stopped" means that the workers shut down before the handler ended. "overridden" means that a caller
    changed the entry's state while the handler ran.
    """
    error: BaseException | None
    """The exception of a failed handler, and otherwise `None`, including for `RetryLater` and a crash."""
    seconds: float
    """The handler's duration in seconds, or 0 if it ran in an earlier process or was never called."""

    def __repr__(self) -> str:
        # `str(self.error)` may contain data from the envelope.
        error_name = None if self.error is None else type(self.error).__name__
        return (
            f"Outcome(entry={self.entry!r}, kind={self.kind!r}, error={error_name}, seconds={self.seconds!r})"
        )
