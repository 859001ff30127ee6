"""The commands `pause` and `resume`."""

from ..._commit.calls import JobGenerator
from ..._inbox.admin_interface import AdminInterface
from ..._inbox.jobs import SpoolBarrier
from .command import Command, OnProgress, Response


class PauseCommand(Command):
    """Prevents all entries from starting until `resume`."""

    def run(self, inbox: AdminInterface, on_progress: OnProgress) -> JobGenerator[Response]:
        """Skip the spool barrier: a pause is urgent, and no spooled file can affect it."""
        yield from ()
        inbox.pause()
        return {"paused": True}


class ResumeCommand(Command):
    """Resumes the inbox, unless it was paused again after `request.pause_version` was read."""

    def execute(
        self, inbox: AdminInterface, on_progress: OnProgress, barrier: SpoolBarrier
    ) -> JobGenerator[Response]:
        yield from ()
        return {"paused": inbox.resume(self.request.pause_version)}
