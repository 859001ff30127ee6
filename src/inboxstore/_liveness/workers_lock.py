"""Prevents an entry from starting while its orphaned handler, which outlived its workers or store, runs.

A thread cannot be cancelled, so a process holds a second lock, `workers.lock`, from the start of its workers
until its store is closed and its last handler has returned. Another process starts no entry while the lock is
held, because it cannot determine which events the handlers are processing. The process that holds the lock
tracks those events, and leases only their entries.
"""

import math
import os
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from logging import INFO, WARNING
from typing import Protocol

from .._base import threads
from .._base.errors import StoreLockedError, UnsafePathError
from .._base.log import log
from .._base.quoting import quote_for_shell
from .._base.real_time import monotonic
from .._base.timing import Interval, Timing
from .._entries.record import AnyRecord
from .._fs import system
from .._fs.directory import Directory
from .._fs.lock import Lock, read_holder_pid
from .._layout.names import WORKERS_LOCK_NAME
from .._scheduler.schedule import Schedule
from .._scheduler.suspensions import InboxReason

_LOCK_FAILURE_KEY = ""  # The `FailureTracker` item for the lock. No event id is empty.
_PROBLEM_THRESHOLD_US = 600 * 10**6


class HandlerCall(Protocol):
    """One call of the application's handler."""

    previous_record: AnyRecord
    hang_deadline: float  # The `monotonic` time after which the status reports a live handler as hung.

    def is_alive(self) -> bool:
        """Return whether the handler may still be running."""


class _SharedLockState:
    """The state shared by the stores that this process successively opens on one directory."""

    def __init__(self) -> None:
        self.running_calls: set[HandlerCall] = set()
        self.lock: Lock | None = None
        self.open_store_count = 0
        self.is_kept_until_exit = False


_shared_state_by_directory: dict[Hashable, _SharedLockState] = {}
_mutex = threading.Lock()


def _reset_after_fork() -> None:
    global _mutex
    _mutex = threading.Lock()
    _shared_state_by_directory.clear()


system.register_at_fork(after_in_child=_reset_after_fork)


class WorkersLock:
    """Acquires and releases `workers.lock` on behalf of one open store.

    Any thread may call `register_call`, `unregister_call` and `get_running_calls`. The other methods run on
    the writer thread.
    """

    def __init__(self, directory: Directory, schedule: Schedule, timing: Timing) -> None:
        self._timing = timing
        self._lock_retry_interval = Interval(lambda: timing.workers_lock_poll_interval_s)
        self.is_unavailable = False  # True while `workers.lock` cannot be acquired. No entry starts then.
        self._directory = directory
        self._schedule = schedule
        self._is_open = True
        path = str(directory.path)
        with suppress(OSError):  # Wine cannot resolve a long path.
            path = os.path.realpath(path)
        self._directory_key = path, directory.handle.info.identity
        with _mutex:
            self._shared_state = _shared_state_by_directory.setdefault(
                self._directory_key, _SharedLockState()
            )
            self._shared_state.open_store_count += 1
        self.orphaned_calls = self.get_running_calls()
        for call in self.orphaned_calls:
            schedule.acquire_lease(call.previous_record, call)
        self.problem: str | None = None  # Set once the lock has been unavailable for `_PROBLEM_THRESHOLD_US`.
        self._blocked_at_us = 0
        self._blocked_reason = ""

    def acquire(self) -> None:
        """Acquire `workers.lock`. On failure, suspend all entries until `poll` acquires the lock."""
        try:
            self._shared_state.lock = self._shared_state.lock or Lock(self._directory, WORKERS_LOCK_NAME)
        except (StoreLockedError, UnsafePathError, OSError) as error:
            self._lock_retry_interval.restart()
            if isinstance(error, StoreLockedError):
                self._schedule.start_failures.discard(_LOCK_FAILURE_KEY)
            else:
                self._schedule.start_failures.record_failure(
                    _LOCK_FAILURE_KEY, f"cannot lock {WORKERS_LOCK_NAME}", error
                )
            if not self.is_unavailable:
                self._set_unavailable(True)
                self._blocked_at_us = self._schedule.time_us
                self._blocked_reason = self._describe_lock_error(error)
                log(
                    WARNING,
                    "no event can start in %s, because %s",
                    quote_for_shell(self._directory.path),
                    self._blocked_reason,
                )
            elif self._schedule.time_us - self._blocked_at_us >= _PROBLEM_THRESHOLD_US:
                self.problem = f"no event has started for 10 minutes, because {self._blocked_reason}"
        else:
            if self.is_unavailable:
                self._set_unavailable(False)
                self.problem = None
                self._schedule.start_failures.discard(_LOCK_FAILURE_KEY)
                log(INFO, "events can start again in %s", quote_for_shell(self._directory.path))

    def poll(self) -> float:
        """Release the leases of orphaned handlers that have ended, and retry the lock if it is unavailable.

        Return the `monotonic` time of the next poll.
        """
        for call in [call for call in self.orphaned_calls if not call.is_alive()]:
            self.orphaned_calls.remove(call)
            self._schedule.release_lease(call.previous_record.event_id, call)
        if self.is_unavailable and self._lock_retry_interval.is_due():
            self.acquire()
        return (
            monotonic() + self._timing.workers_lock_poll_interval_s
            if self.orphaned_calls or self.is_unavailable
            else math.inf
        )

    def register_call(self, call: HandlerCall) -> bool:
        """Register `call` before its handler runs. Return False if the lock may have been released."""
        # `close` clears `_is_open` and then reads `running_calls`. `register_call` adds to `running_calls`
        # and then reads `_is_open`, so at least one of the two threads observes the other's write.
        self._shared_state.running_calls.add(call)
        return self._is_open

    def unregister_call(self, call: HandlerCall) -> None:
        """Unregister `call` after its handler has ended."""
        self._shared_state.running_calls.discard(call)

    def get_running_calls(self) -> list[HandlerCall]:
        """Return this process's handler calls that may still be running for the directory's entries."""
        return [call for call in self._shared_state.running_calls.copy() if call.is_alive()]

    def keep_until_exit(self) -> None:
        """Hold `workers.lock` until the process exits."""
        self._shared_state.is_kept_until_exit = True

    def close(self) -> None:
        """Release `workers.lock` immediately, or in a background thread once the last handler has ended."""
        self._is_open = False
        with _mutex:
            self._shared_state.open_store_count -= 1
        if not self._try_release_lock():
            with suppress(RuntimeError):  # If no thread can start, the process exit releases the lock.
                threads.start_daemon_thread("lock", self._poll_for_lock_release)

    def _set_unavailable(self, is_unavailable: bool) -> None:
        self.is_unavailable = is_unavailable
        self._schedule.suspensions.set_inbox_reason(InboxReason.WORKERS_LOCK_UNAVAILABLE, is_unavailable)

    def _poll_for_lock_release(self) -> None:
        """Poll until the lock is released, because a task gives no notification if its event loop closes."""
        while not self._try_release_lock():
            time.sleep(self._timing.workers_lock_poll_interval_s)

    def _try_release_lock(self) -> bool:
        """Release `workers.lock` if it is unused.

        Return False if only running handlers prevent the release, so that the caller must retry.
        """
        with _mutex:
            shared_state = self._shared_state
            if (
                _shared_state_by_directory.get(self._directory_key) is not shared_state
                or shared_state.open_store_count
                or shared_state.is_kept_until_exit
            ):
                return True
            if self.get_running_calls():
                return False
            del _shared_state_by_directory[self._directory_key]
            if shared_state.lock:
                shared_state.lock.release()
            return True

    def _describe_lock_error(self, error: Exception) -> str:
        if not isinstance(error, StoreLockedError):
            return f"{WORKERS_LOCK_NAME} cannot be locked: {error}"
        pid = None
        with suppress(OSError, UnsafePathError):
            pid = read_holder_pid(self._directory, WORKERS_LOCK_NAME)
        holder_name = f"process {pid}" if pid else "an earlier process"
        return f"{holder_name} still runs orphaned handlers. They must return, or that process must exit"
