"""Tracks the background work that is failing, for `storage_error` and `problem` in the workers' status."""

from .._base.failure_tracker import FailureTracker
from .._base.timing import Timing


class StorageHealth:
    """The failed outcome writes, starts and ingestions of an inbox. Any thread may read the attributes."""

    def __init__(self, timing: Timing) -> None:
        self.outcomes = FailureTracker("writing outcomes", timing)
        self.starts = FailureTracker("starting events", timing)
        self.ingestion = FailureTracker("ingesting spooled files", timing)
        self.spooled_file_count = 0
        self.held_file_count = 0  # Spooled files that are blocked by an unreadable file of the same run.

    def get_error(self, *, is_paused: bool = False) -> str | None:
        """Return the text for `storage_error`, or `None`.

        If `is_paused`, failed starts are ignored, because they are not retried during a pause.
        """
        return self.outcomes.error or (None if is_paused else self.starts.error) or self.ingestion.error

    def get_problem(self) -> str | None:
        """Return why the process needs a restart, or `None`."""
        return self.outcomes.get_problem() or self.starts.get_problem() or self.ingestion.get_problem()
