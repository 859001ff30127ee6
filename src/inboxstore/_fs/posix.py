"""The system calls on Linux and macOS. Uids, modes and errno values are confined to this module.

Tests replace this module's `os` and `fcntl` with a simulated disk.
"""

import sys

assert sys.platform != "win32"  # Type checkers that target Windows skip the remainder of the module.

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path

from .._base.errors import UnsafePathError, create_file_type_error
from .._base.quoting import quote_for_shell
from .descriptors import FileInfo, FileVersion, close, compute_fingerprint, open_with_finalizer
from .handle import BaseDirectoryHandle, ErrorCodes

SIGNAL_POLL_S = -1  # A signal interrupts a blocking lock acquisition, so no polling is needed.

_ENOTSUPP = 524  # `ENOTSUPP` is internal to the Linux kernel, but some file systems return it.
_NOT_SUPPORTED_ERRNOS = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.ENOSYS, _ENOTSUPP}
_NOT_ALLOWED_ERRNOS = {errno.EACCES, errno.EPERM, errno.EROFS}


def register_at_fork(**hooks: Callable[[], object]) -> None:
    os.register_at_fork(**hooks)


def get_descriptor_limit() -> int:
    return os.sysconf("SC_OPEN_MAX")


def is_closed_pipe(error: OSError) -> bool:
    return error.errno == errno.EPIPE


def make_directory(path: Path) -> None:
    os.mkdir(path, 0o700)
    os.chmod(path, 0o700)  # The umask may have cleared the owner's bits of the `os.mkdir` mode.


def move_directory(path: Path, new_path: Path) -> None:
    os.rename(path, new_path)


class DirectoryHandle(BaseDirectoryHandle):
    """Resolves file names relative to `fd`, so a change to `path` cannot redirect an operation."""

    _error_codes = ErrorCodes(
        attribute="errno",
        no_effect_codes={*_NOT_ALLOWED_ERRNOS, errno.ENOSPC, errno.EDQUOT, errno.EISDIR, errno.EBUSY},
        already_locked_codes={errno.EWOULDBLOCK},
        lock_unsupported_codes={*_NOT_SUPPORTED_ERRNOS, errno.ENOLCK},
        directory_fsync_unsupported_codes={
            *_NOT_SUPPORTED_ERRNOS,
            errno.EBADF,
        },  # virtiofs returns `EBADF` for the fsync of a directory.
        permission_denied_codes=_NOT_ALLOWED_ERRNOS,
    )

    def __init__(self, path: Path, *, is_read_only: bool) -> None:
        self.path = path
        self._path_string = str(path)
        self._owner_uid = os.geteuid()
        self._umask_preserves_mode = False
        if is_read_only and self._owner_uid == 0:  # Root may read any user's store.
            self._owner_uid = self._read_stat("").st_uid
        self.fd, self.info = self._open_checked_file("", os.O_RDONLY | os.O_DIRECTORY)

    def iter_names(self) -> Iterator[str]:
        with os.scandir(self.fd) as directory_entries:
            yield from map(attrgetter("name"), directory_entries)

    def read_version(self, name: str) -> FileVersion:
        return _create_version(name, os.stat(name, dir_fd=self.fd, follow_symlinks=False))

    def iter_fingerprints(self) -> Iterator[tuple[str, int | None]]:
        with os.scandir(self.fd) as directory_entries:
            for directory_entry in directory_entries:
                try:
                    name, stat_result = directory_entry.name, directory_entry.stat(follow_symlinks=False)
                    # Opening a store runs this loop once per entry, so `compute_fingerprint` is called
                    # directly, without the cost of `_create_version`.
                    yield (
                        name,
                        compute_fingerprint(
                            name,
                            stat_result.st_ino,
                            stat_result.st_size,
                            stat_result.st_mtime_ns,
                            stat_result.st_ctime_ns,
                        ),
                    )
                except OSError:
                    yield directory_entry.name, None

    def open(self, name: str, *, writable: bool = False) -> tuple[int, FileInfo]:
        # Without `O_NONBLOCK`, `os.open` would block indefinitely if `name` is a FIFO.
        return self._open_checked_file(name, os.O_NONBLOCK | (os.O_RDWR if writable else os.O_RDONLY))

    def create(self, name: str) -> int:
        fd = open_with_finalizer(
            partial(os.open, name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.fd)
        )
        try:
            if not self._umask_preserves_mode:  # The umask may clear the owner's bits of mode 0o600.
                self._umask_preserves_mode = stat.S_IMODE(os.fstat(fd).st_mode) == 0o600
                os.fchmod(fd, 0o600)
        except OSError:
            close(fd)
            raise
        return fd

    def make_private(self, name: str, fd: int) -> None:
        os.fchmod(fd, 0o600 if name else 0o700)

    def check_removable(self, name: str) -> None:
        if stat.S_ISDIR((stat_result := self._read_stat(name)).st_mode):
            self._check_file_type(name, stat_result)

    def read_identity_by_path(self, name: str) -> tuple[int, int]:
        stat_result = os.stat(f"{self._path_string}/{name}", dir_fd=None, follow_symlinks=False)
        return stat_result.st_dev, stat_result.st_ino

    def move(self, name: str, new_name: str) -> None:
        os.rename(name, new_name, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    def link(self, name: str, target: DirectoryHandle, new_name: str) -> None:
        os.link(name, new_name, src_dir_fd=self.fd, dst_dir_fd=target.fd)

    def fsync(self, fd: int) -> None:
        os.fsync(fd)

    def full_fsync(self) -> None:
        if command := vars(fcntl).get("F_FULLFSYNC"):  # F_FULLFSYNC exists, and is needed, only on macOS.
            fcntl.fcntl(self.fd, command)

    def _unlink(self, name: str) -> None:
        os.unlink(name, dir_fd=self.fd)

    def _acquire_lock(self, fd: int, shared: bool) -> None:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def _list_ancestors(self) -> Iterable[Path]:
        return Path(os.path.realpath(self.path)).parents

    def _open_ancestor(self, path: Path) -> int:
        return open_with_finalizer(partial(os.open, path, os.O_RDONLY | os.O_DIRECTORY))

    def _read_stat(self, name: str) -> os.stat_result:
        return os.stat(name or self.path, dir_fd=self.fd if name else None, follow_symlinks=False)

    def _open_checked_file(self, name: str, flags: int) -> tuple[int, FileInfo]:
        dir_fd = self.fd if name else None
        try:
            fd = open_with_finalizer(
                partial(os.open, name or self.path, flags | os.O_NOFOLLOW, dir_fd=dir_fd)
            )
        except FileNotFoundError:
            raise
        except OSError as error:
            # `os.open` probably failed because `name` is a symbolic link or belongs to another user. In those
            # two cases, raise an `UnsafePathError`, which is more specific than `error`.
            stat_result = self._read_stat(name)
            self._check_file_type(name, stat_result)
            if stat_result.st_uid != self._owner_uid:
                raise UnsafePathError(self._describe_exposure(name, stat_result)) from error
            raise
        try:
            stat_result = os.fstat(fd)
            self._check_file_type(name, stat_result)
        except BaseException:
            close(fd)
            raise
        identity = stat_result.st_dev, stat_result.st_ino
        has_other_owner = stat_result.st_uid != self._owner_uid
        return fd, FileInfo(
            _create_version(name, stat_result),
            identity,
            self._describe_exposure(name, stat_result),
            has_other_owner,
        )

    def _check_file_type(self, name: str, stat_result: os.stat_result) -> None:
        if stat.S_ISREG(stat_result.st_mode) if name else stat.S_ISDIR(stat_result.st_mode):
            return
        if not stat.S_ISLNK(stat_result.st_mode):
            raise create_file_type_error(self.path, name, "mv")
        quoted_path, quoted_temporary_path = (
            quote_for_shell(self.path / name),
            quote_for_shell(f"{self.path / name}~"),
        )
        if name:
            remedy = f"Replace it with a copy: `cp -p {quoted_path} {quoted_temporary_path} && "
            remedy += f"mv {quoted_temporary_path} {quoted_path}`, or delete it if its target does not exist"
        else:
            remedy = f"Use the resolved path, which this command prints: `realpath {quoted_path}`"
        raise UnsafePathError(f"{quoted_path} is a symbolic link. {remedy}")

    def _describe_exposure(self, name: str, stat_result: os.stat_result) -> str | None:
        if stat_result.st_uid == self._owner_uid and not stat_result.st_mode & 0o077:
            return None
        quoted_path = quote_for_shell(self.path / name)
        if stat_result.st_uid != self._owner_uid:
            return (
                f"{quoted_path} belongs to another user (uid {stat_result.st_uid}, not {self._owner_uid}). "
                f"Run as that user (sudo -u '#{stat_result.st_uid}'), or, if the owner process is to run as "
                f"uid {self._owner_uid}, change the file ownership: "
                f"`sudo chown -R {self._owner_uid} {quoted_path}`"
            )
        return (
            f"{quoted_path} has mode {stat.S_IMODE(stat_result.st_mode):04o}, "
            "with permissions for other users. "
            f"Run `chmod {600 if name else 700} {quoted_path}` (for the whole store: "
            f"`chmod -R go= {quote_for_shell(self.path)}`), or pass fix_permissions=True "
            "(on the command line, --fix-permissions)"
        )


def _create_version(name: str, stat_result: os.stat_result) -> FileVersion:
    size, modified_ns, changed_ns = stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns
    fingerprint = compute_fingerprint(name, stat_result.st_ino, size, modified_ns, changed_ns)
    return FileVersion(size, modified_ns // 1000, changed_ns, fingerprint)


def set_time(fd: int, time_us: int) -> None:
    os.utime(fd, ns=(time_us * 1000, time_us * 1000))


def read_at(fd: int, size: int, offset: int) -> bytes:
    return os.pread(fd, size, offset)


def write_at(fd: int, data: bytes, offset: int) -> None:
    written_bytes = os.pwrite(fd, data, offset)
    while written_bytes < len(data):
        written_bytes += os.pwrite(fd, memoryview(data)[written_bytes:], offset + written_bytes)


def start_writeback(fds: Iterable[int]) -> None:
    """Advise the kernel to start writing the data of `fds`, so that the subsequent fsyncs finish sooner."""
    if sys.platform == "linux":
        with suppress(OSError):
            for fd in fds:
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def fdatasync(fd: int) -> None:
    """Flush `fd` as `DirectoryHandle.fsync` does, except that the file's timestamps may stay unflushed."""
    if hasattr(os, "fdatasync"):
        os.fdatasync(fd)
    else:
        os.fsync(fd)


def unlock(fd: int) -> None:
    with suppress(OSError):  # The caller closes `fd` next, which also releases the lock.
        fcntl.flock(fd, fcntl.LOCK_UN)
