"""The base class of the synchronous engines of the inbox store and the jti store."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from .._base.clock import Clock, ClockFunction
from .._base.timing import Timing
from .._base.validation import StrPath, check_directory, check_flag, check_seconds
from .._fs.directory import create_directory
from .._layout.names import ENTRY_PREFIX
from .._layout.store_directory import Owner, StoreDirectory, reject_unfinished_backup
from .batch import Batch
from .calls import DeferredWrites, JobGenerator, Write


class Engine[B: Batch[Any]](ABC):
    """Loads a store and commits its batches. Not thread-safe. The constructor performs no I/O."""

    owner: ClassVar[Owner]
    directory: StoreDirectory
    timing = Timing()  # Tests replace `timing`.

    def __init__(
        self, directory: StrPath, fix_permissions: bool, clock: ClockFunction, lock_timeout: float = 0
    ) -> None:
        self.path = check_directory(directory)
        self._fix_permissions = check_flag("fix_permissions", fix_permissions)
        self.lock_timeout = check_seconds("lock_timeout", lock_timeout)
        self.clock = Clock(clock)

    def open(self) -> JobGenerator[None]:
        """Create, check, lock and load the directory. On failure, all resources are released."""
        self.clock.read_seconds()  # Rejects a `clock` with the wrong unit before any file is created.
        create_directory(self.path)
        self.directory = StoreDirectory(self.path, self.owner, fix_permissions=self._fix_permissions)
        try:
            reject_unfinished_backup(self.directory)
            names = self._scan_directory()
            self.directory.clean_up_files(names)
            self._load_state(names)
            yield from self._run_recovery()
        except BaseException:
            self.close()
            raise

    def defer_writes(self, writes: Sequence[Write[B, object]]) -> DeferredWrites | None:
        """Return a job for the `writes` that cannot run in the next batch, or `None` if all can run."""
        return None

    @abstractmethod
    def begin_batch(self) -> B:
        """Return an empty batch, or raise `InvalidInputError` if the clock cannot be read."""

    @abstractmethod
    def commit(self, batch: B) -> None:
        """Make `batch` durable, publish its changes to readers, and call `batch.propagate_failures`.

        Any exception from this method fails the store.
        """

    def has_backlog(self) -> bool:
        """Return whether due entries may depend on the next commit, which must then not be delayed."""
        return False

    def prepare_close(self) -> None:  # noqa: B027
        """Perform the final writes before `close`. Not called if the store has failed.

        No durability guarantee depends on the success of these writes.
        """

    def record_failure(self, failure: str) -> None:  # noqa: B027
        """Record that the open store has failed, with the error message `failure`."""

    def close(self) -> None:
        """Close the directory and release its lock."""
        self.directory.close()

    def _scan_directory(self) -> list[str]:
        """Return the directory's file names, except the entry files, of which there may be millions."""
        return [name for name in self.directory.handle.iter_names() if not name.startswith(ENTRY_PREFIX)]

    def _run_recovery(self) -> JobGenerator[None]:
        """Yield the recovery writes that must be committed before the first call completes."""
        yield from ()

    @abstractmethod
    def _load_state(self, names: list[str]) -> None: ...
