"""The platform-independent part of an open directory: shared operations and error classification."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from .._base.errors import (
    create_file_system_error,
    create_store_failed_error,
    create_sync_error,
    create_unknown_outcome_error,
)
from .descriptors import DESCRIPTOR_EXHAUSTION_ERRNOS, FileInfo, FileVersion, close


class ErrorCodes(NamedTuple):
    """A platform's error codes, grouped by how the store handles them."""

    attribute: str  # The `OSError` attribute that contains the error code: "errno" or "winerror".
    # After an error code that is not in `no_effect_codes`, a rename or a deletion may have taken effect.
    no_effect_codes: Container[int]
    already_locked_codes: Container[int]
    lock_unsupported_codes: Container[int]
    directory_fsync_unsupported_codes: Container[int]
    permission_denied_codes: Container[int]


class BaseDirectoryHandle(ABC):
    """An open directory. Symbolic links and files of an unexpected type are rejected.

    In every method, an empty `name` refers to the directory itself.
    """

    _error_codes: ClassVar[ErrorCodes]
    path: Path
    fd: int
    info: FileInfo

    def rename(self, name: str, new_name: str) -> None:
        """Rename the file `name` to `new_name`, replacing any existing file.

        Raises `OSError` if nothing changed, and `StoreFailedError` if the outcome is unknown.
        """
        try:
            self.move(name, new_name)
        except OSError as error:
            self._raise_if_outcome_unknown(new_name, error)
            raise

    def remove(self, name: str) -> bool:
        """Delete the file `name`, and return whether it existed. Raises the same errors as `rename`."""
        try:
            self._unlink(name)
        except FileNotFoundError:
            return False
        except OSError as error:
            self._raise_if_outcome_unknown(name, error)
            raise
        return True

    def try_lock(self, fd: int, *, shared: bool = False) -> bool:
        """Acquire a lock on `fd` and return True, or return False if a conflicting lock is held."""
        try:
            self._acquire_lock(fd, shared)
        except OSError as error:
            if self._has_error_code(error, self._error_codes.already_locked_codes):
                return False
            if self._has_error_code(error, self._error_codes.lock_unsupported_codes):
                raise create_file_system_error(self.path, f"cannot lock files ({error.strerror})") from error
            raise
        return True

    def fsync_with_ancestors(self) -> None:
        """Fsync the directory and its ancestors.

        Raises `UnsafePathError` if the file system cannot fsync a directory.
        """
        for parent in self._list_ancestors():
            # If opening `parent` is not permitted, the store did not create `parent`, so no fsync is needed.
            with suppress(PermissionError):
                self._fsync_ancestor(self._open_ancestor(parent))
        try:
            self.fsync(self.fd)
            self.full_fsync()
        except OSError as error:
            if self._has_error_code(error, self._error_codes.directory_fsync_unsupported_codes):
                raise create_file_system_error(
                    self.path, f"cannot fsync a directory ({error.strerror})"
                ) from error
            raise create_sync_error(self.path, error) from error

    def close(self) -> None:
        """Close the directory."""
        close(self.fd)

    def _fsync_ancestor(self, fd: int) -> None:
        try:
            self.fsync(fd)
        except OSError as error:
            codes = self._error_codes
            if not (
                self._has_error_code(error, codes.directory_fsync_unsupported_codes)
                or self._has_error_code(error, codes.permission_denied_codes)
            ):
                raise create_store_failed_error(
                    self.path, f"a flush failed in a parent directory ({error.strerror})"
                ) from error
        finally:
            close(fd)

    def _raise_if_outcome_unknown(self, name: str, error: OSError) -> None:
        if not (
            self._has_error_code(error, self._error_codes.no_effect_codes)
            or error.errno in DESCRIPTOR_EXHAUSTION_ERRNOS
        ):
            raise create_unknown_outcome_error(self.path, name, error) from error

    def _has_error_code(self, error: OSError, codes: Container[int]) -> bool:
        return getattr(error, self._error_codes.attribute) in codes

    # Each platform's subclass implements the abstract methods below.

    @abstractmethod
    def iter_names(self) -> Iterator[str]:
        """Yield the name of each directory entry. Two `iter_names` iterations must not overlap."""

    @abstractmethod
    def read_version(self, name: str) -> FileVersion:
        """Return the current version of the file `name`."""

    def iter_fingerprints(self) -> Iterator[tuple[str, int | None]]:
        """Yield each file name with its `FileVersion.fingerprint`, or with `None` after an `OSError`."""
        for name in self.iter_names():
            try:
                yield name, self.read_version(name).fingerprint
            except OSError:
                yield name, None

    @abstractmethod
    def open(self, name: str, *, writable: bool = False) -> tuple[int, FileInfo]:
        """Open the existing file `name`, and return its descriptor and `FileInfo`."""

    @abstractmethod
    def create(self, name: str) -> int:
        """Create the new file `name` with owner-only permissions, and return its descriptor."""

    @abstractmethod
    def make_private(self, name: str, fd: int) -> None:
        """Set owner-only permissions on the file `name`, which is open as `fd`."""

    @abstractmethod
    def check_removable(self, name: str) -> None:
        """Raise `UnsafePathError` if `name` is a directory. Any other file type is safe to delete."""

    @abstractmethod
    def read_identity_by_path(self, name: str) -> tuple[int, int]:
        """Return the identity of the file `name`, resolved through `path` as it would be after a restart."""

    @abstractmethod
    def move(self, name: str, new_name: str) -> None:
        """Rename the file `name` to `new_name`.

        Unlike `rename`, `move` never raises `StoreFailedError`, so no durability guarantee may depend on
        `move`.
        """

    @abstractmethod
    def link(self, name: str, target: Self, new_name: str) -> None:
        """Create a hard link to the file `name` as `new_name` in `target`. `new_name` must not exist."""

    @abstractmethod
    def fsync(self, fd: int) -> None:
        """Flush the file or directory `fd`. The flushed data is durable after the next `full_fsync`.

        Never retry a failed `fsync`: Linux marks the unwritten pages clean, so the retry would report
        success.
        """

    @abstractmethod
    def full_fsync(self) -> None:
        """Flush the drive's write cache for all files, on a platform whose `fsync` does not flush it."""

    @abstractmethod
    def _unlink(self, name: str) -> None: ...

    @abstractmethod
    def _acquire_lock(self, fd: int, shared: bool) -> None: ...

    @abstractmethod
    def _list_ancestors(self) -> Iterable[Path]: ...

    @abstractmethod
    def _open_ancestor(self, path: Path) -> int: ...
