"""`AdminInterface`, through which commands access an open inbox. Their `Write` callbacks use `InboxBatch`."""

from collections.abc import Callable, Collection, Iterator

from .._commit.calls import JobGenerator
from .._entries.record import AnyRecord, Record, as_record
from .._fs.directory import Directory
from .._layout.names import PAUSE_NAME
from .._spool.spool_directory import SpoolDirectory
from .._storage.index import IndexItem
from . import jobs
from .engine import InboxEngine
from .queries import load_current_version


class AdminInterface:
    """A facade over an open `InboxEngine` for the admin commands. Only the writer thread may use it."""

    def __init__(self, engine: InboxEngine) -> None:
        self._engine = engine
        self.path = engine.path

    @property
    def spool(self) -> SpoolDirectory:
        """The directory `incoming/`."""
        return self._engine.spool

    def read_now_us(self) -> int:
        """Return the time of the store's clock, in microseconds."""
        return self._engine.read_now_us()

    def run_after_barrier[T](
        self, callback: jobs.JobCallback[T], should_suspend: Callable[[AnyRecord], bool] | None
    ) -> JobGenerator[T]:
        """Run `callback` after the spool barrier. See `jobs.run_after_barrier`."""
        return jobs.run_after_barrier(self._engine, callback, should_suspend=should_suspend)

    def pause(self) -> None:
        """Pause the inbox, superseding each `resume` that is in progress."""
        self._engine.pause(next(self._engine.call_numbers))

    def resume(self, pause_version: int | None) -> bool:
        """Resume the inbox, unless `pause_version` is given and differs from `read_pause_version`.

        Returns whether the inbox is still paused.
        """
        if pause_version in (None, read_pause_version(self._engine.directory)):
            self._engine.resume()
        return self._engine.is_paused

    def prune(
        self, barrier: jobs.SpoolBarrier, age_us: int, on_progress: Callable[[int], None]
    ) -> JobGenerator[int]:
        """Delete the closed entries that are at least `age_us` old. See `jobs.prune_entries`."""
        return jobs.prune_entries(self._engine, barrier, age_us, on_progress)

    def locate_entry(self, event_id: str) -> IndexItem | None:
        """Return the index item of `event_id`, or `None`."""
        return self._engine.index.locate_entry(event_id)

    def iter_items(self, states: Collection[str]) -> Iterator[IndexItem]:
        """Return a snapshot of the index items in `states`, in sort key order."""
        return self._engine.index.iter_in_states(states)

    def load_record(self, item: IndexItem) -> Record | None:
        """Return the current record of `item` with its envelope, or `None` if the entry was pruned.

        Raises `DamagedStoreError` or `OSError` if the entry file cannot be read.
        """
        return load_current_version(self._engine, item)

    def get_file_name(self, item: IndexItem) -> str:
        """Return the name of the entry file of `item`."""
        files = self._engine.files
        return (
            files.get_name_for_row(item)
            if isinstance(item, bytes)
            else files.get_name_for_id(as_record(item).event_id)
        )

    def is_started_by_application(self, event_id: str) -> bool:
        """Return whether the application started `event_id` without a lease, such as with `start_next`."""
        return self._engine.manual_starts.get(event_id) == "application"


def read_pause_version(directory: Directory) -> int:
    """Return the pause file's modification time, which every `pause` sets, or 0 if the inbox is not paused.

    The file's fingerprint is unsuitable, because `fix_permissions` also changes the fingerprint.
    """
    try:
        return max(1, directory.handle.read_version(PAUSE_NAME).modified_us)
    except FileNotFoundError:
        return 0
