"""A directory that one store has locked."""

from contextlib import ExitStack, suppress
from pathlib import Path

from .._base.errors import create_sync_error
from . import system
from .lock import Lock
from .writable_directory import WritableDirectory


class OwnedDirectory(WritableDirectory):
    """A writable directory that holds the lock `lock_name` from construction until `close`."""

    def __init__(self, path: Path, lock_name: str, *, fix_permissions: bool = False) -> None:
        super().__init__(path, fix_permissions=fix_permissions)
        with ExitStack() as cleanup_stack:
            cleanup_stack.callback(super().close)
            self._lock = Lock(self, lock_name)
            cleanup_stack.callback(self._lock.release)
            if fix_permissions:
                self.restrict_permissions()
            # A killed owner process, or the other store in `path` (inbox or jti), may have created directory
            # entries that are visible but not durable.
            self.handle.fsync_with_ancestors()
            cleanup_stack.pop_all()

    def fdatasync(self, fd: int) -> None:
        """Make the content of `fd` durable. The file must already be visible in the directory."""
        try:
            system.fdatasync(fd)
            self.handle.full_fsync()
        except OSError as error:
            raise create_sync_error(self.path, error) from error

    def fsync_file(self, name: str) -> None:
        """Open the file `name` and make its content durable with `fdatasync`."""
        fd, _ = self.open(name, writable=True)
        try:
            self.fdatasync(fd)
        finally:
            system.close(fd)

    def set_time(self, name: str, modified_us: int) -> None:
        """Set the modification time of the file `name`, without a flush. An `OSError` is ignored."""
        with suppress(OSError):
            fd, _ = self.open(name, writable=True)
            try:
                system.set_time(fd, modified_us)
            finally:
                system.close(fd)

    def read_file_system_time_ns(self) -> int:
        """Return the file system's current time, which may differ from the system clock.

        The result is the `FileVersion.changed_ns` of the lock file after `Lock.touch`.
        """
        self._lock.touch()
        return self.handle.read_version(self._lock.name).changed_ns

    def verify_lock_file(self) -> None:
        """Raise `StoreFailedError` unless `path` still resolves to this directory and its lock file.

        A restarted store finds its files only through `path`.
        """
        self.verify_file(self._lock.name, self._lock.identity)

    def close(self) -> None:
        """Release the lock and close the directory."""
        self._lock.release()
        super().close()
