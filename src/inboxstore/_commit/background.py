"""Background tasks of an open store. `CommitLoop` runs them, and fails the store if one raises."""

from collections.abc import Callable
from dataclasses import dataclass

from .calls import Job, JobGenerator


class BackgroundJob(Job[None]):
    """A job with no caller to receive its error, so any exception from its `generator` fails the store."""


@dataclass
class BackgroundTask:
    """A recurring task. `poll` returns a job's generator or `None`, and is not called while `job` runs.

    A task must handle its expected errors. With `runs_during_open`, `poll` is also called between the chunks
    of `Engine.open`.
    """

    poll: Callable[[], JobGenerator[None] | None]
    runs_during_open: bool = False
    job: BackgroundJob | None = None

    def create_job(self) -> BackgroundJob | None:
        """Call `poll` unless the previous job is still running, and return the new job or `None`."""
        if (self.job and not self.job.is_completed) or not (generator := self.poll()):
            return None
        self.job = BackgroundJob(generator)
        return self.job
