"""Reads a store's files, and reports each file that other users can access."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from .._base.errors import UnsafePathError
from .._base.json_bytes import DecodeError
from . import system
from .problems import ProblemCollector

_OVERSIZED_FILE_BYTES = 64 * 2**20  # No entry within the current size limits is this large.
_MAX_PRELOAD_BYTES = 2**28
_LARGE_PART_BYTES = 2**14


def create_directory(path: Path) -> None:
    """Create the directory `path` and its missing parents, all with owner-only permissions."""
    with suppress(FileExistsError):
        try:
            system.make_directory(path)
        except FileNotFoundError:
            if path.parent == path:  # The drive does not exist.
                raise
            create_directory(path.parent)
            system.make_directory(path)


class _RawFile(io.RawIOBase):
    """Adapts a file descriptor to `io.RawIOBase`, so that `io.BufferedReader` can buffer its reads."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = system.read(self._fd, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def open_buffered_reader(fd: int) -> io.BufferedReader:
    """Return a buffered reader for `fd`. Closing the reader does not close `fd`."""
    return io.BufferedReader(_RawFile(fd), 2**18)


class Directory:
    """An open, unlocked directory whose files are checked for unsafe permissions.

    With `is_read_only`, a problem is recorded in `problems` instead of being raised.
    """

    def __init__(self, path: Path, *, fix_permissions: bool = False, is_read_only: bool = False) -> None:
        self.path = path
        self._fix_permissions = fix_permissions
        self._is_read_only = is_read_only
        self.problems = ProblemCollector(path, collects_all=is_read_only)
        self.bytes_read = 0
        # Only the owner process may change file modes. With `fix_permissions`, `_check_permissions` therefore
        # ignores unsafe modes until `restrict_permissions` sets `_may_restrict_permissions`.
        self._may_restrict_permissions = False
        self.handle = system.DirectoryHandle(path, is_read_only=is_read_only)
        self._check_permissions("", self.handle.fd, self.handle.info)

    def open(self, name: str, *, writable: bool = False) -> tuple[int, system.FileInfo]:
        """Open the file `name`, check its permissions, and return its descriptor and `FileInfo`."""
        fd, file_info = self.handle.open(name, writable=writable)
        self._check_permissions(name, fd, file_info)
        return fd, file_info

    def contains(self, name: str) -> bool:
        """Return whether the file `name` exists."""
        try:
            self.handle.read_identity_by_path(name)
        except FileNotFoundError:
            return False
        return True

    def check_file(self, name: str) -> None:
        """Check the type and the permissions of the file `name`, without reading it."""
        system.close(self.open(name)[0])

    def parse_file[T](self, name: str, decode: Callable[[str, bytes, int], T]) -> T:
        """Read the file `name`, which contains a JSON object; return `decode(name, data, modified_us)`."""
        return self.parse_and_close_file(*self.open(name), name, decode)

    def parse_and_close_file[T](
        self, fd: int, file_info: system.FileInfo, name: str, decode: Callable[[str, bytes, int], T]
    ) -> T:
        """Read and decode the open file `fd` as `parse_file` does, and close `fd`."""
        size = file_info.version.size
        try:
            self.bytes_read += size
            if size > _OVERSIZED_FILE_BYTES and not _has_closing_brace(fd, size):
                raise DecodeError(f"has {size:,} bytes, and lacks the closing brace of a JSON object")
            return decode(name, system.read(fd, size), file_info.version.modified_us)
        except MemoryError:
            if size > _OVERSIZED_FILE_BYTES:
                raise DecodeError(
                    f"has {size:,} bytes, which exceeds the memory available to this process"
                ) from None
            raise
        finally:
            system.close(fd)

    @contextmanager
    def open_stream(self, name: str) -> Iterator[IO[bytes]]:
        """Open the file `name` for incremental reading.

        With `is_read_only`, a file of up to `_MAX_PRELOAD_BYTES` is read into memory and closed before the
        stream is yielded, since an open descriptor can prevent the owner process from replacing the file.
        """
        fd, file_info = self.open(name)
        try:
            self.bytes_read += file_info.version.size
            file = open_buffered_reader(fd)
            if not self._is_read_only or file_info.version.size > _MAX_PRELOAD_BYTES:
                yield file
                return
            content = b"".join(iter(file.read1, b""))
        finally:
            system.close(fd)
        yield io.BytesIO(content)

    def write_in_chunks(self, name: str, temporary_name: str, parts: Iterable[bytes]) -> Iterator[None]:
        """Write `parts` to `temporary_name`, and rename that file to `name`.

        Yields after each element of `parts` that has at least `_LARGE_PART_BYTES`. The rename is atomic, but
        the file is not fsynced, so its content is undefined after a power failure.
        """
        self.handle.remove(temporary_name)
        try:
            fd = self.handle.create(temporary_name)
            try:
                for content_part in parts:
                    system.write(fd, content_part)
                    if len(content_part) >= _LARGE_PART_BYTES:
                        yield None
            finally:
                system.close(fd)
            self.handle.move(temporary_name, name)
        except OSError:
            self.handle.remove(temporary_name)
            raise

    def check_subdirectory(self, subdirectory: str) -> None:
        """Check the permissions of `subdirectory` and its files.

        If `_may_restrict_permissions` is true, unsafe permissions are set to owner-only.
        """
        child_directory = Directory(
            self.path / subdirectory, fix_permissions=self._fix_permissions, is_read_only=self._is_read_only
        )
        with closing(child_directory):
            if self._may_restrict_permissions:
                child_directory.restrict_permissions()
            names = list(child_directory.handle.iter_names())
            for name in names:
                # These errors are expected: `name` may be a link or a directory that an operator created
                # (`UnsafePathError`), or a file that a virus scanner blocks (`DecodeError`).
                with suppress(UnsafePathError, DecodeError):
                    child_directory.check_file(name)
        if names:
            self.problems.merge_problems(child_directory.problems, subdirectory)

    def restrict_permissions(self) -> None:
        """Set owner-only permissions on the directory, and on each file that is opened after this call."""
        self._may_restrict_permissions = True
        if self.handle.info.exposure:
            self.handle.make_private("", self.handle.fd)

    def close(self) -> None:
        """Close the directory."""
        self.handle.close()

    def _check_permissions(self, name: str, fd: int, file_info: system.FileInfo) -> None:
        """Report or restrict the permissions of `fd` if they are unsafe. Closes `fd` before raising."""
        try:
            if file_info.exposure and (file_info.has_other_owner or not self._fix_permissions):
                self.problems.report_problem(name, UnsafePathError(file_info.exposure))
            elif file_info.exposure and self._may_restrict_permissions:
                self.handle.make_private(name, fd)
        except BaseException:
            system.close(fd)
            raise


def _has_closing_brace(fd: int, size: int) -> bool:
    return system.read_at(fd, 64, size - 64).rstrip().endswith(b"}")
