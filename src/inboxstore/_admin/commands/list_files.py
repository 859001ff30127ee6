"""The request `list-files`, which gives `backup` a consistent listing while the inbox is being written."""

from ..._commit.calls import JobGenerator
from ..._entries.record import STATES
from ..._inbox.admin_interface import AdminInterface
from .command import Command, OnProgress, Response


class ListFilesCommand(Command):
    """Returns the name of every entry's file."""

    def run(self, inbox: AdminInterface, on_progress: OnProgress) -> JobGenerator[Response]:
        """Skip the spool barrier: a listing changes nothing, and `backup` has already copied the spool."""
        yield from ()
        # `iter_items` returns a snapshot. Each file name is computed lazily, while the response is written.
        return {"files": map(inbox.get_file_name, inbox.iter_items(STATES))}
