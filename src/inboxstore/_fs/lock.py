"""The file lock that gives one store exclusive ownership of a directory."""

import os
import threading
import time
from contextlib import suppress

from .._base.errors import StoreLockedError, create_file_system_error
from .._base.quoting import quote_for_shell
from .._base.real_time import monotonic, time_ns
from . import system
from .directory import Directory

_PROBE_RETRY_INTERVAL_S = 0.001

# The descriptors of the lock files that are open in this process. `_registry_mutex` prevents a fork between
# opening a descriptor and adding it to `_lock_fds`, since the child process would then retain the file lock.
_lock_fds: set[int] = set()
_registry_mutex = threading.Lock()


def _close_locks_in_child() -> None:
    # A forked child shares its parent's file locks. If the child kept `_lock_fds` open, the locks would stay
    # held after the parent exits. If the child unlocked `_lock_fds`, the parent would lose the locks. Closing
    # the child's descriptors avoids both faults.
    while _lock_fds:
        system.close(_lock_fds.pop())
    _registry_mutex.release()


system.register_at_fork(
    before=_registry_mutex.acquire,
    after_in_parent=_registry_mutex.release,
    after_in_child=_close_locks_in_child,
)


class Lock:
    """An exclusive file lock, held from construction until `release` or until the process exits."""

    def __init__(
        self, directory: Directory, name: str, probe_timeout_s: float = 30, *, writes_pid: bool = True
    ) -> None:
        self.name = name
        with suppress(FileExistsError):
            system.close(directory.handle.create(name))
        with _registry_mutex:
            self.fd, file_info = directory.open(name, writable=True)
            _lock_fds.add(self.fd)
        self.identity = file_info.identity
        try:
            if not _acquire_exclusive_lock(directory, self.fd, probe_timeout_s):
                holder = f"a store in process {pid}" if (pid := _read_pid(self.fd)) else "another store"
                quoted_path = quote_for_shell(directory.path / name)
                raise StoreLockedError(
                    f"{quoted_path} is locked by {holder}. Close that store or stop its process first"
                )
            _check_lock_is_exclusive(directory, name)
        except BaseException:
            self.release()
            raise
        if writes_pid:
            # The pid is used only in messages, so an `OSError` such as `ENOSPC` is ignored.
            with suppress(OSError):
                system.truncate(self.fd, 0)
                system.write(self.fd, b"%d\n" % os.getpid())

    def touch(self) -> None:
        """Set the lock file's modification time to the current time."""
        system.set_time(self.fd, time_ns() // 1000)

    def release(self) -> None:
        """Release the lock and close `fd`.

        The lock file is not deleted, since two processes could then lock different files with the same name.
        """
        system.unlock(self.fd)
        _lock_fds.discard(self.fd)
        system.close(self.fd)


def read_holder_pid(directory: Directory, name: str) -> int | None:
    """Return the pid of the process that holds the lock file `name`.

    The result is 0 if the file contains no pid, and `None` if the lock is not held.
    """
    fd, _ = directory.handle.open(name)
    try:
        return _read_pid(fd) if is_held(directory, fd) else None
    finally:
        system.close(fd)


def is_held(directory: Directory, fd: int) -> bool:
    """Return whether a `Lock` is held on the file that is open as `fd`."""
    if is_free := directory.handle.try_lock(fd, shared=True):
        system.unlock(fd)
    return not is_free


def _acquire_exclusive_lock(directory: Directory, fd: int, timeout_s: float) -> bool:
    """Acquire an exclusive lock on `fd` within `timeout_s`, and return whether the lock was acquired.

    `is_held` briefly holds a shared lock. The acquisition is retried after a conflict with a shared lock, so
    that an `is_held` call is not mistaken for an owner process.
    """
    deadline = monotonic() + timeout_s
    while not directory.handle.try_lock(fd):
        if is_held(directory, fd) or monotonic() > deadline:
            return False
        time.sleep(_PROBE_RETRY_INTERVAL_S)
    return True


def _read_pid(fd: int) -> int:
    pid_digits = system.read(fd, 20).strip()
    return int(pid_digits) if pid_digits.isdigit() else 0


def _check_lock_is_exclusive(directory: Directory, name: str) -> None:
    """Raise `UnsafePathError` if a second exclusive lock on the file `name` succeeds.

    Some directories that are shared with a virtual machine report success for every lock.
    """
    fd, _ = directory.open(name, writable=True)
    try:
        if directory.handle.try_lock(fd):
            raise create_file_system_error(directory.path, "grants an exclusive lock twice")
    finally:
        system.close(fd)
