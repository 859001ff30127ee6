"""The base class of the commands that the owner of an inbox executes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..._commit.calls import JobGenerator
from ..._entries.record import AnyRecord
from ..._inbox.admin_interface import AdminInterface
from ..._inbox.jobs import SpoolBarrier
from ..read_only_store import ReadOnlyStore
from ..requests import Request

type Response = dict[str, Any]  # The values are JSON, but a list may be an iterator.
type OnProgress = Callable[[str], None]


class Command:
    """A command that the owner of an inbox executes.

    A subclass implements `execute`, which runs after the spool barrier, and `preview` for a dry run. Only a
    command that must not wait for the spool overrides `run`.
    """

    def __init__(self, request: Request, path: Path) -> None:
        self.request = request
        self.path = path  # The inbox's directory, for messages.

    def run(self, inbox: AdminInterface, on_progress: OnProgress) -> JobGenerator[Response]:
        """Wait for a `SpoolBarrier`, and then call `execute`."""
        create_generator = partial(self.execute, inbox, on_progress)
        return (yield from inbox.run_after_barrier(create_generator, self.create_suspension(inbox)))

    def create_suspension(self, inbox: AdminInterface) -> Callable[[AnyRecord], bool] | None:
        """Return a predicate for the entries that must not start while this command runs, or `None`."""
        return None

    def execute(
        self, inbox: AdminInterface, on_progress: OnProgress, barrier: SpoolBarrier
    ) -> JobGenerator[Response]:
        """Change `inbox` and return the response. Yield between chunks, so that other calls are served."""
        raise NotImplementedError

    def preview(self, store: ReadOnlyStore, now_us: int) -> Response:
        """Return the response that `execute` would return. A preview only reads, so it needs no lock."""
        raise NotImplementedError
