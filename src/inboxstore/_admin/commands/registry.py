"""Maps `Request.command` to the `Command` subclass that executes the request."""

import time

from ..._base.json_bytes import DecodeError
from ..._commit.calls import JobGenerator
from ..._inbox.admin_interface import AdminInterface
from ..read_only_store import ReadOnlyStore
from ..requests import Request
from .command import Command, OnProgress, Response
from .erase import EraseCommand
from .list_files import ListFilesCommand
from .pause import PauseCommand, ResumeCommand
from .prune import PruneCommand
from .retry import RetryCommand
from .set_state import SetStateCommand

COMMANDS: dict[str, type[Command]] = {
    "retry": RetryCommand,
    "erase": EraseCommand,
    "set-state": SetStateCommand,
    "prune": PruneCommand,
    "pause": PauseCommand,
    "resume": ResumeCommand,
    "list-files": ListFilesCommand,
}


def execute_request(
    inbox: AdminInterface, request: Request, on_progress: OnProgress
) -> JobGenerator[Response]:
    """Return the generator that executes `request`. Raise `DecodeError` if `request.command` is unknown."""
    if request.command not in COMMANDS:
        raise DecodeError(f"for a command other than {', '.join(COMMANDS)}")
    return COMMANDS[request.command](request, inbox.path).run(inbox, on_progress)


def preview_request(store: ReadOnlyStore, request: Request) -> Response:
    """Return the response that executing `request` would produce, without changing anything."""
    store.require_store()
    return COMMANDS[request.command](request, store.directory.path).preview(store, time.time_ns() // 1000)
