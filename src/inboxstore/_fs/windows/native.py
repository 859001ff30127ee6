"""The system calls on Windows. Access lists, sharing modes and error codes are confined to this module.

This module defines the same names as `posix.py`. They are documented in `posix.py` and `handle.py`. Tests
replace this module's `os` and `win32` with a simulated disk.
"""

import sys
from typing import TYPE_CHECKING

# Type checkers that target other platforms skip the remainder of the module.
assert sys.platform == "win32" or not TYPE_CHECKING

import errno
import math
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..._base.errors import (
    UnsafePathError,
    create_file_system_error,
    create_file_type_error,
    create_unknown_outcome_error,
)
from ..._base.json_bytes import DecodeError
from ..._base.quoting import quote_for_shell
from ..._base.real_time import monotonic
from ..descriptors import FileInfo, FileVersion, close, compute_fingerprint, write
from ..handle import BaseDirectoryHandle, ErrorCodes
from . import access_lists, win32
from .access_lists import ADMINISTRATORS, SYSTEM

SIGNAL_POLL_S = 0.1  # Ctrl-C does not interrupt a blocking lock acquisition, so the main thread must poll.

_READ, _WRITE, _DELETE = 0x8000_0000, 0x4000_0000, 0x1_0000
_READ_ATTRIBUTES = 0x80
# Without FILE_SHARE_DELETE (0x4), an open file cannot be deleted or moved.
_SHARE_READ_WRITE, _SHARE_ALL = 0x3, 0x7
_CREATE_NEW, _OPEN_EXISTING = 1, 3
_NO_FOLLOW, _ALLOW_DIRECTORY, _DELETE_ON_CLOSE = 0x20_0000, 0x200_0000, 0x400_0000
_REPLACE_EXISTING, _WRITE_THROUGH = 0x1, 0x8
# This bit is set in the reparse tag of a link or a junction, but not of a cloud or deduplicated file.
_NAME_SURROGATE = 0x2000_0000

_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION, _USER_MAPPED_FILE = 5, 32, 33, 1224
_TOO_MANY_OPEN_FILES, _WRITE_PROTECTED = 4, 19
_NO_SPACE_CODES = {39, 112, 1295}
_NOT_SUPPORTED_CODES = {1, 50, 87}
# The error codes for a file that a virus scanner has blocked or removed. An event's sender controls the
# file's content, so these errors must fail the store only if a stored file may have been lost.
_VIRUS_INFECTED, _VIRUS_DELETED = 225, 226
# The error codes for a file that is open in a reader, a backup program or a virus scanner.
_IN_USE_CODES = {_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION, _USER_MAPPED_FILE}

_IN_USE_TIMEOUT_S = 3
# The retry timeout for `_ACCESS_DENIED`. The error is transient while a file is being replaced, but it can
# also be permanent, so the timeout is short.
_ACCESS_DENIED_TIMEOUT_S = 0.05
_RETRY_INTERVAL_S = 0.005

_BLOCKED_MESSAGE = "is blocked by a virus scanner: exclude the store's directory from scanning"
_REMOVED_MESSAGE = (
    "was removed by a virus scanner: exclude the store's directory, and check the scanner's quarantine"
)


class _BlockedByScannerError(DecodeError, OSError):
    """A virus scanner denies read access to the file. `repair` quarantines the file as damaged."""


class _RemovedByScannerError(DecodeError, OSError):
    """A virus scanner has removed the file.

    This class is not a `FileNotFoundError`, because callers may silently skip that error as a pruned file.
    """


class _PreviouslyRemovedError(_RemovedByScannerError, FileNotFoundError):
    """A virus scanner removed the file before the current attempt to open it.

    Windows returns `_VIRUS_DELETED` only for the first attempt, but a scan or a repair opens the file again.
    """


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """Ignore `hooks`, since Windows has no `fork`."""


def get_descriptor_limit() -> int:
    return 8192  # The descriptor limit of the C runtime.


def is_closed_pipe(error: OSError) -> bool:
    return error.errno in (errno.EPIPE, errno.EINVAL)


def make_directory(path: Path) -> None:
    try:
        win32.make_directory(
            win32.get_extended_path(path),
            access_lists.create_private_sddl(_read_current_user_sid(), is_directory=True),
        )
    except OSError as error:
        error.filename = str(path)
        raise


def move_directory(path: Path, new_path: Path) -> None:
    win32.move(win32.get_extended_path(path), win32.get_extended_path(new_path), _WRITE_THROUGH)


class DirectoryHandle(BaseDirectoryHandle):
    """An open directory on Windows. No process can move or delete the directory while it is open."""

    _error_codes = ErrorCodes(
        attribute="winerror",
        no_effect_codes={
            *_IN_USE_CODES,
            _VIRUS_INFECTED,
            _VIRUS_DELETED,  # `rename` and `_unlink` check which file the virus scanner removed.
            *_NO_SPACE_CODES,
            _TOO_MANY_OPEN_FILES,
            _WRITE_PROTECTED,
        },
        already_locked_codes={_LOCK_VIOLATION},
        lock_unsupported_codes=_NOT_SUPPORTED_CODES,
        directory_fsync_unsupported_codes=_NOT_SUPPORTED_CODES,
        permission_denied_codes={_ACCESS_DENIED},
    )

    def __init__(self, path: Path, *, is_read_only: bool) -> None:
        self.path = path
        self._extended_path = win32.get_extended_path(path)
        self._user_sid = _read_current_user_sid()
        self._accepts_any_owner = is_read_only and win32.is_administrator()
        self._timed_out_at: dict[str, float] = {}
        self._removed_by_scanner: set[str] = set()
        self._is_read_only = is_read_only
        self._is_refs = False
        self.fd, self.info = self._open_checked_file(
            "", _READ if is_read_only else _READ | _WRITE, _SHARE_READ_WRITE
        )
        self._file_sddl = access_lists.create_private_sddl(self._user_sid, is_directory=False)

    def iter_names(self) -> Iterator[str]:
        with os.scandir(self._extended_path) as directory_entries:
            yield from (directory_entry.name for directory_entry in directory_entries)

    def read_version(self, name: str) -> FileVersion:
        # The file is opened because `os.scandir` provides no change time, and may return stale metadata.
        fd = self._open_with_retries(name, _READ_ATTRIBUTES, _SHARE_ALL, _NO_FOLLOW)
        try:
            return _create_version(name, fd, os.fstat(fd))
        finally:
            close(fd)

    def open(self, name: str, *, writable: bool = False) -> tuple[int, FileInfo]:
        return (
            self._open_checked_file(name, _READ | _WRITE, _SHARE_READ_WRITE)
            if writable
            else self._open_checked_file(name, _READ, _SHARE_ALL)
        )

    def create(self, name: str) -> int:
        try:
            return win32.open_file(
                self._get_file_path(name),
                _READ | _WRITE,
                _SHARE_READ_WRITE,
                _CREATE_NEW,
                _NO_FOLLOW,
                self._file_sddl,
            )
        except PermissionError:
            if os.path.lexists(self._get_file_path(name)):  # `name` is an existing directory.
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), name) from None
            raise

    def make_private(self, name: str, fd: int) -> None:
        win32.set_access_list(
            self._get_file_path(name), access_lists.create_private_sddl(self._user_sid, is_directory=not name)
        )

    def check_removable(self, name: str) -> None:
        if stat.S_ISDIR(os.lstat(self._get_file_path(name)).st_mode):
            raise create_file_type_error(self.path, name, "move")

    def read_identity_by_path(self, name: str) -> tuple[int, int]:
        return self._retry_while_in_use(name, partial(self._read_identity, name), _ACCESS_DENIED_TIMEOUT_S)

    def rename(self, name: str, new_name: str) -> None:
        # Read the identity of `new_name` first: after a failed rename, a file that a virus scanner removed is
        # indistinguishable from a file that never existed.
        previous_identity = self._try_read_identity(new_name)
        try:
            super().rename(name, new_name)
        except OSError as error:
            if not self._may_have_lost_target(new_name, previous_identity, error):
                raise
            try:
                # If the source `name` still exists, it replaces the lost target `new_name`.
                self.move(name, new_name)
            except OSError:
                raise create_unknown_outcome_error(self.path, new_name, error) from error
        if self._is_refs:
            # ReFS may ignore the flush of a directory, so the renamed file `new_name` is flushed again.
            try:
                fd = self._open_with_retries(new_name, _WRITE, _SHARE_ALL, _NO_FOLLOW)
                try:
                    self.fsync(fd)
                finally:
                    close(fd)
            except OSError as error:
                raise create_unknown_outcome_error(self.path, new_name, error) from error

    def move(self, name: str, new_name: str) -> None:
        flags = _REPLACE_EXISTING | _WRITE_THROUGH
        self._retry_while_in_use(
            new_name, partial(win32.move, self._get_file_path(name), self._get_file_path(new_name), flags)
        )

    def link(self, name: str, target: DirectoryHandle, new_name: str) -> None:
        self._retry_while_in_use(
            name, partial(os.link, self._get_file_path(name), target._get_file_path(new_name))
        )

    def fsync(self, fd: int) -> None:
        win32.flush(fd)

    def full_fsync(self) -> None:
        pass  # Each `fsync` has already flushed the drive's write cache.

    def _unlink(self, name: str) -> None:
        # Sharing mode 0 requires exclusive access for the deletion. `DeleteFileW` is not used, because it can
        # report success while `name` still exists.
        flags = _NO_FOLLOW | _DELETE_ON_CLOSE
        open_for_deletion = partial(
            win32.open_file, self._get_file_path(name), _DELETE, 0, _OPEN_EXISTING, flags
        )
        try:
            close(self._retry_while_in_use(name, open_for_deletion))
        except OSError as error:
            if error.winerror != _VIRUS_DELETED or self._try_read_identity(name) is not None:
                raise

    def _read_identity(self, name: str) -> tuple[int, int]:
        flags = _NO_FOLLOW | _ALLOW_DIRECTORY
        return win32.read_identity_by_path(self._get_file_path(name), _SHARE_ALL, _OPEN_EXISTING, flags)

    def _try_read_identity(self, name: str) -> tuple[int, int] | OSError | None:
        """Return the identity of the file `name`, `None` if it does not exist, or any other `OSError`."""
        try:
            return self._read_identity(name)
        except FileNotFoundError:
            return None
        except OSError as error:
            return error

    def _may_have_lost_target(
        self, name: str, previous_identity: tuple[int, int] | OSError | None, error: OSError
    ) -> bool:
        """Return whether a virus scanner may have removed the target `name` of a failed rename.

        `error` does not specify whether the source or the target was removed.
        """
        if isinstance(previous_identity, OSError):
            return _VIRUS_DELETED in (previous_identity.winerror, error.winerror)
        return error.winerror == _VIRUS_DELETED and self._try_read_identity(name) != previous_identity

    def _acquire_lock(self, fd: int, shared: bool) -> None:
        win32.lock(fd, shared)

    def _list_ancestors(self) -> Iterable[Path]:
        return self.path.parents

    def _open_ancestor(self, path: Path) -> int:
        return win32.open_file(
            win32.get_extended_path(path), _WRITE, _SHARE_ALL, _OPEN_EXISTING, _ALLOW_DIRECTORY
        )

    def _get_file_path(self, name: str) -> str:
        return self._extended_path.rstrip("\\") + "\\" + name if name else self._extended_path

    def _retry_while_in_use[T](
        self, name: str, action: Callable[[], T], denied_timeout_s: float = _IN_USE_TIMEOUT_S
    ) -> T:
        """Call `action`, and retry while another process has the file `name` open, until a timeout expires.

        If `name` timed out within the last `_IN_USE_TIMEOUT_S`, `action` is not retried, because the retries
        would stall every subsequent batch.
        """
        started_at = monotonic()
        has_recently_timed_out = started_at < self._timed_out_at.pop(name, -math.inf) + _IN_USE_TIMEOUT_S
        while True:
            try:
                return action()
            except OSError as error:
                error.filename = str(self.path / name)
                if error.winerror not in _IN_USE_CODES:
                    raise
                timeout_s = denied_timeout_s if error.winerror == _ACCESS_DENIED else _IN_USE_TIMEOUT_S
                if has_recently_timed_out or monotonic() > started_at + timeout_s:
                    self._timed_out_at[name] = monotonic()
                    raise
            time.sleep(_RETRY_INTERVAL_S)

    def _open_with_retries(self, name: str, access: int, share_mode: int, flags: int) -> int:
        action = partial(
            win32.open_file,
            self._get_file_path(name),
            access,
            share_mode,
            _OPEN_EXISTING,
            flags | _ALLOW_DIRECTORY,
        )
        try:
            fd = self._retry_while_in_use(name, action, _ACCESS_DENIED_TIMEOUT_S)
        except OSError as error:
            if error.winerror == _VIRUS_INFECTED:
                raise _BlockedByScannerError(_BLOCKED_MESSAGE) from error
            if error.winerror == _VIRUS_DELETED:
                self._removed_by_scanner.add(name)
                raise _RemovedByScannerError(_REMOVED_MESSAGE) from error
            if isinstance(error, FileNotFoundError) and name in self._removed_by_scanner:
                raise _PreviouslyRemovedError(_REMOVED_MESSAGE) from error
            raise
        self._removed_by_scanner.discard(name)
        return fd

    def _open_checked_file(self, name: str, access: int, share_mode: int) -> tuple[int, FileInfo]:
        fd = self._open_with_retries(name, access, share_mode, _NO_FOLLOW)
        try:
            stat_result = os.fstat(fd)
            identity = win32.read_identity(fd)
            if stat_result.st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT:
                self._reject_link(name)
                # `_NO_FOLLOW` also disables the reparse processing that makes a deduplicated or cloud file
                # readable, so the file is reopened without that flag.
                fd, reparse_point_fd = self._open_with_retries(name, access, share_mode, 0), fd
                close(reparse_point_fd)
                if win32.read_identity(fd) != identity:
                    raise OSError(
                        f"{quote_for_shell(self.path / name)} was replaced while it was being opened"
                    )
            if not (stat.S_ISREG(stat_result.st_mode) if name else stat.S_ISDIR(stat_result.st_mode)):
                raise create_file_type_error(self.path, name, "move")
            if not (name or self._is_read_only):
                self._check_file_system(win32.read_file_system_name(fd))
            return fd, FileInfo(
                _create_version(name, fd, stat_result), identity, *self._describe_exposure(name, fd)
            )
        except BaseException:
            close(fd)
            raise

    def _check_file_system(self, file_system_name: str) -> None:
        """Raise `UnsafePathError` if `file_system_name` is a FAT variant, and set `_is_refs`.

        Only NTFS is documented to flush a directory. Other file systems may report success without flushing.
        """
        if "FAT" in file_system_name:
            raise create_file_system_error(
                self.path, f"silently ignores the flush of a directory ({file_system_name})"
            )
        self._is_refs = file_system_name == "ReFS"

    def _reject_link(self, name: str) -> None:
        if os.lstat(self._get_file_path(name)).st_reparse_tag & _NAME_SURROGATE:
            remedy = "Replace it with a copy of its target" if name else "Use the path of its target"
            raise UnsafePathError(
                f"{quote_for_shell(self.path / name)} is a symbolic link or a junction. {remedy}"
            )

    def _describe_exposure(self, name: str, fd: int) -> tuple[str | None, bool]:
        """Return the values of `FileInfo.exposure` and `FileInfo.has_other_owner` for `fd`.

        Windows lets any user traverse a private directory, so each file's own access list is checked too.
        """
        # Wine synthesizes a file's access list, and protects the file by its directory's mode.
        if name and win32.is_wine():
            return None, False
        owner_sid, granted_sids = access_lists.parse_descriptor(win32.read_security_descriptor(fd))
        if (
            not name
            and owner_sid in (SYSTEM, ADMINISTRATORS)
            and len(granted_sids) == 1
            and access_lists.is_account(granted_sids[0])
        ):
            # An administrator created the directory for a service that runs as `granted_sids[0]`.
            owner_sid = granted_sids[0]
        if not name and self._accepts_any_owner and owner_sid not in (SYSTEM, ADMINISTRATORS):
            self._user_sid = owner_sid
        elif not name and owner_sid in (SYSTEM, ADMINISTRATORS) and not granted_sids:
            # The store belongs to a service, which would reject files whose access list contains the
            # operator's SID. New files therefore use `ADMINISTRATORS` instead of that SID.
            self._user_sid = ADMINISTRATORS
        granted_sids = tuple(sid for sid in granted_sids if sid != self._user_sid)
        has_other_owner = owner_sid not in (self._user_sid, SYSTEM, ADMINISTRATORS)
        if not (has_other_owner or granted_sids):
            return None, False
        quoted_path = quote_for_shell(self.path / name)
        if has_other_owner:
            return (
                f"{quoted_path} belongs to another user ({owner_sid}, not {self._user_sid}). "
                "Run as that user. Only if the owner process is to run as the current user instead, "
                f"change the file ownership: `takeown {'' if name else '/r '}/f {quoted_path}`"
            ), True
        remove_arguments = " ".join(f'"*{sid}"' for sid in granted_sids)
        grant_argument = f'"*{self._user_sid}:{"" if name else "(OI)(CI)"}F"'
        return (
            f"{quoted_path} is accessible to other users ({', '.join(granted_sids)}). "
            f"Run `icacls {quoted_path} /inheritance:r /remove:g {remove_arguments} "
            f"/grant:r {grant_argument}`, "
            "or pass fix_permissions=True (on the command line, --fix-permissions)"
        ), False


def _create_version(name: str, fd: int, stat_result: os.stat_result) -> FileVersion:
    changed_ns = win32.read_changed_ns(fd)  # On Windows, `st_ctime` is the creation time.
    fingerprint = compute_fingerprint(
        name, stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns, changed_ns
    )
    return FileVersion(stat_result.st_size, stat_result.st_mtime_ns // 1000, changed_ns, fingerprint)


def _read_current_user_sid() -> str:
    return access_lists.parse_sid(win32.read_user_sid(), 0)


def set_time(fd: int, time_us: int) -> None:
    win32.set_time(fd, time_us)


def read_at(fd: int, size: int, offset: int) -> bytes:
    os.lseek(fd, offset, os.SEEK_SET)
    try:
        return os.read(fd, size)
    finally:
        os.lseek(fd, 0, os.SEEK_SET)


def write_at(fd: int, data: bytes, offset: int) -> None:
    os.lseek(fd, offset, os.SEEK_SET)
    write(fd, data)


def start_writeback(fds: Iterable[int]) -> None:
    """Ignore `fds`, since Windows has no equivalent of `posix_fadvise`."""


def fdatasync(fd: int) -> None:
    win32.flush(fd)


def unlock(fd: int) -> None:
    with suppress(OSError):  # The caller closes `fd` next, which also releases the lock eventually.
        win32.unlock(fd)
