"""`WorkersStatus`, and the file `inbox.status`, from which other processes read the status.

The workers lock the file while they are running, so readers ignore the record of a process that has exited.
The file's modification time is the heartbeat, because updating a timestamp needs no free disk space. The file
is never flushed.
"""

import json
import math
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from logging import WARNING
from typing import NamedTuple

from .._base import json_bytes
from .._base.errors import StoreLockedError, UnsafePathError
from .._base.log import log
from .._base.quoting import quote_for_shell
from .._base.real_time import monotonic, time_ns
from .._base.timing import Interval, Timing
from .._fs import system
from .._fs.directory import Directory
from .._fs.lock import Lock, is_held
from .._layout.names import STATUS_NAME

_HEARTBEAT_TIMEOUT_S = 15
_MAX_RECORD_LAG_S = 2  # If the record is this much older than the heartbeat, overwriting it has failed.
_LOCK_TIMEOUT_S = 0.02
_MAX_READ_ATTEMPTS = 5
_MAX_RECORD_BYTES = 2**16
# Each record is padded to `_RESERVED_BYTES`, so that an overwrite allocates no block on a full disk.
_RESERVED_BYTES = 4096


@dataclass(frozen=True)
class WorkersStatus:
    """A snapshot of the workers' state, for health checks and metrics.

    This is the return type of `Workers.status`, `AsyncWorkers.status` and `InboxClient.status`. Fail a health
    check on `problem`, and alert on `storage_error`.
    """

    problem: str | None
    """The reason why the process needs a restart, or `None`."""
    paused: bool
    """Whether the inbox is paused."""
    running: int
    """The number of handlers that are running, including overdue handlers."""
    overdue: int
    """The number of handlers that have exceeded `timeout` and are still running."""
    longest_running_s: float
    """The elapsed seconds of the oldest running handler, or 0."""
    ready: int
    """The number of `accepted` entries that are due and not blocked by their run.

    These entries wait only for a free worker, for `resume`, or for an earlier process to exit.
    """
    delayed: int
    """The number of `accepted` entries that are not due yet."""
    held: int
    """The number of `accepted` entries that are due but blocked, usually by another entry of their run.

    The count includes the spooled files that are blocked by an unreadable file of the same run.
    """
    storage_error: str | None = None
    """The disk error or stall that delays a start, an outcome write or a spool ingestion, or `None`."""
    incoming: int = 0
    """The number of files in `incoming/`."""
    parked: int = 0
    """The number of entries that are `waiting` because of a failure."""
    oldest_ready_s: float = 0.0
    """The seconds for which the first ready entry has been due, or 0."""


EMPTY_STATUS = WorkersStatus(None, False, 0, 0, 0.0, 0, 0, 0)


class StatusRecord(NamedTuple):
    """A `WorkersStatus` that was read from `inbox.status`."""

    status: WorkersStatus
    is_current: bool  # Whether the counts in `status` are up to date.


class StatusFile:
    """Writes `inbox.status` in the owner process, on the writer thread. No I/O error propagates."""

    def __init__(self, directory: Directory, timing: Timing) -> None:
        self._directory = directory
        self._lock: Lock | None = None
        self._has_warned = False
        self.heartbeat_interval = Interval(lambda: timing.heartbeat_interval_s)

    def write(self, status: WorkersStatus, *, is_final: bool = False) -> None:
        """Overwrite the record with `status`, and update the heartbeat even if that write fails.

        With `is_final`, the heartbeat is set to 0, so that readers treat it as expired.
        """
        with suppress(OSError):
            if self._lock and not self._directory.contains(STATUS_NAME):  # The file was deleted.
                self.release()
        self.heartbeat_interval.restart()
        now = time_ns() / 10**9
        payload = json_bytes.dump([now, *vars(status).values()])
        record = (b"%08x %b\n" % (zlib.crc32(payload), payload)).ljust(_RESERVED_BYTES)
        if not (lock := self._lock or self._try_acquire_lock(record)):
            return
        self._lock = lock
        try:
            system.write_at(lock.fd, record, 0)
        except OSError:
            is_final |= bool(status.problem)  # Only a stale heartbeat can then report `status.problem`.
        with suppress(OSError):
            system.set_time(lock.fd, 0 if is_final else int(now * 10**6))

    def describe_stall(self) -> str | None:
        """Return an error message if the heartbeat is over `_HEARTBEAT_TIMEOUT_S` late, or else `None`.

        Any thread may call this method.
        """
        if _HEARTBEAT_TIMEOUT_S < (delay_s := monotonic() - self.heartbeat_interval.due_at) < math.inf:
            return f"the writer thread has been blocked for {delay_s:.0f} s: the disk may be unresponsive"
        return None

    def record_failure(self, problem: str) -> None:
        """Write a final record with `problem` after the store has failed, if workers hold the lock."""
        if self._lock:
            self.write(replace(EMPTY_STATUS, problem=problem), is_final=True)

    def release(self) -> None:
        """Release the lock on `inbox.status`, so that readers report no workers."""
        lock, self._lock = self._lock, None
        self.heartbeat_interval.due_at = -math.inf
        if lock:
            lock.release()

    def _try_acquire_lock(self, record: bytes) -> Lock | None:
        try:
            with suppress(FileExistsError):
                system.close(self._directory.handle.create(STATUS_NAME))
            fd, _ = self._directory.open(STATUS_NAME, writable=True)
            try:  # Overwrite the stale record before locking, since readers treat a locked file as current.
                system.write_at(fd, record, 0)  # Truncating would free the reserved block.
            except OSError:
                system.truncate(fd, 0)
            finally:
                system.close(fd)
            return Lock(self._directory, STATUS_NAME, _LOCK_TIMEOUT_S, writes_pid=False)
        except StoreLockedError:  # Readers are probing the lock. The next `write` retries.
            pass
        except (OSError, UnsafePathError) as error:
            if not self._has_warned:
                self._has_warned = True
                path = quote_for_shell(self._directory.path / STATUS_NAME)
                log(WARNING, "cannot lock %s, so health checks report no workers: %s", path, str(error))
        return None


def read_status(directory: Directory) -> StatusRecord | None:
    """Return the status of the workers that are running in `directory`, or `None` if there are none."""
    if not directory.contains(STATUS_NAME):
        return None
    fd, _ = directory.open(STATUS_NAME)
    try:
        if not is_held(directory, fd):
            return None
        written_at, status = _read_record(fd)
    finally:
        system.close(fd)
    heartbeat_at = directory.handle.read_version(STATUS_NAME).modified_us / 10**6
    if abs(time_ns() / 10**9 - heartbeat_at) > _HEARTBEAT_TIMEOUT_S:
        hint = "the process may be suspended or hung, or its disk may be read-only"
        problem = f"the owner process has written no heartbeat for over {_HEARTBEAT_TIMEOUT_S} s: {hint}"
        return StatusRecord(replace(status, problem=status.problem or problem), is_current=False)
    if status.problem or abs(heartbeat_at - written_at) < _MAX_RECORD_LAG_S:
        return StatusRecord(status, is_current=True)
    storage_error = f"the workers cannot write {STATUS_NAME}: the disk may be full"
    return StatusRecord(replace(EMPTY_STATUS, storage_error=storage_error), is_current=False)


def _read_record(fd: int) -> tuple[float, WorkersStatus]:
    """Return the write time and the status in `fd`. A torn read fails the checksum and is retried."""
    for attempt_index in range(_MAX_READ_ATTEMPTS):
        if attempt_index:
            time.sleep(0.001)
        checksum, _, payload = system.read_at(fd, _MAX_RECORD_BYTES, 0).partition(b"\n")[0].partition(b" ")
        if payload and checksum == b"%08x" % zlib.crc32(payload):
            written_at, *values = json.loads(payload)
            # During a deploy, a newer release may write more fields.
            known_values = values[: len(vars(EMPTY_STATUS))]
            return written_at, WorkersStatus(*known_values)
    return 0, EMPTY_STATUS
