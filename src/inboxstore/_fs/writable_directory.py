"""A directory with owner-only permissions, and its protocol for atomic, durable writes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from .._base.errors import create_store_failed_error, create_sync_error
from . import system
from .directory import Directory
from .temporaries import NewFile, TemporaryFiles
from .thread_pool import DISK_IO_THREADS, ThreadPool


class WritableDirectory(Directory):
    """A directory with durable writes.

    This class acquires no lock, and starts I/O threads only for multi-file operations. Methods raise
    `StoreFailedError` if the outcome of a write is unknown, and `OSError` if nothing changed.
    """

    temporary_prefix = ".tmp-"  # `temporary_prefix` may be reassigned until the first write.

    def __init__(self, path: Path, *, fix_permissions: bool = False) -> None:
        super().__init__(path, fix_permissions=fix_permissions)
        self._pool = ThreadPool()

    def open_subdirectory(self, name: str) -> WritableDirectory:
        """Open the subdirectory `name`, with the same `fix_permissions` setting as this directory."""
        subdirectory = WritableDirectory(self.path / name, fix_permissions=self._fix_permissions)
        subdirectory.restrict_permissions_if_allowed()
        return subdirectory

    def restrict_permissions_if_allowed(self) -> None:
        """Call `restrict_permissions` if `fix_permissions` is true. Closes the directory on an error."""
        if self._fix_permissions:
            try:
                self.restrict_permissions()
            except BaseException:
                self.close()
                raise

    def replace_files(
        self,
        files: Iterable[NewFile],
        depends_on: Mapping[str, list[str]],
        *,
        flush_between: bool = False,
    ) -> dict[str, OSError]:
        """Replace each of `files` atomically, and return the errors of the unchanged files by name.

        A file is renamed only after all its dependencies in `depends_on` were renamed successfully. With
        `flush_between`, the renames of the dependencies are fsynced first, so a power failure cannot preserve
        a file without its dependencies. The files are durable after the next `fsync`.
        """
        temporaries = self._open_temporary_files
        try:
            names, failures = temporaries.write_and_fsync_files(files)
            if names:
                try:
                    self.handle.full_fsync()
                except OSError as error:
                    return failures | dict.fromkeys(names, error)
            groups = _group_by_dependencies(names, depends_on) if depends_on else [names]
            for group_index, group in enumerate(groups):
                if failures:
                    group = _drop_dependents(group, depends_on, failures)
                if flush_between and group_index and group:
                    self.fsync()
                failures |= temporaries.rename_files(group)
            return failures
        finally:
            temporaries.discard_remaining_files()

    def read_versions(self, names: list[str]) -> dict[str, system.FileVersion]:
        """Return the versions of the replaced files `names`, omitting a file whose version cannot be read."""
        return self._open_temporary_files.read_versions(names)

    def save_file(self, name: str, parts: Iterable[bytes], modified_us: int | None = None) -> None:
        """Replace the file `name` with the content `parts`, atomically and durably."""
        if failures := self.replace_files([(name, parts, modified_us)], {}):
            raise failures[name]
        self.fsync()

    def remove_files(self, names: Collection[str]) -> dict[str, OSError]:
        """Delete the files `names`, and return the errors by name.

        The deletions are durable after the next `fsync`.
        """
        return self._pool.apply_to_names(self.handle.remove, names, DISK_IO_THREADS)

    def fsync(self, handle: system.DirectoryHandle | None = None) -> None:
        """Make the directory entries of `handle` durable. `handle` defaults to `self.handle`."""
        try:
            self.handle.fsync((handle or self.handle).fd)
            self.handle.full_fsync()
        except OSError as error:
            raise create_sync_error(self.path, error) from error

    def verify_file(self, name: str, identity: tuple[int, int]) -> None:
        """Raise `StoreFailedError` unless the path of `name` still resolves to the file with `identity`."""
        try:
            actual_identity = self.handle.read_identity_by_path(name)
        except OSError as error:
            raise create_store_failed_error(
                self.path, f"{name} or its parent directory is missing ({error.strerror})"
            ) from error
        if actual_identity != identity:
            raise create_store_failed_error(self.path, f"{name} or its parent directory was replaced")

    def close(self) -> None:
        """Close the directory."""
        super().close()
        self._pool.shutdown()

    @cached_property
    def _open_temporary_files(self) -> TemporaryFiles:
        return TemporaryFiles(self.handle, self.temporary_prefix, self._pool)


def _group_by_dependencies(names: list[str], depends_on: Mapping[str, list[str]]) -> Iterator[list[str]]:
    """Yield `names` in groups, each after the groups that it depends on. A cycle is yielded as one group."""
    while names:
        remaining_names = set(names)
        group = [name for name in names if remaining_names.isdisjoint(depends_on.get(name, ()))] or names
        yield group
        remaining_names.difference_update(group)
        names = [name for name in names if name in remaining_names]


def _drop_dependents(
    names: list[str], depends_on: Mapping[str, list[str]], failures: dict[str, OSError]
) -> list[str]:
    """Add to `failures` each of `names` that depends on a failed file, and return the other names."""
    for name in names:
        for dependency in depends_on.get(name, ()):
            if dependency in failures:
                failures[name] = failures[dependency]
    return [name for name in names if name not in failures]
