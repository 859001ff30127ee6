"""Creates, fsyncs and renames the temporary files of a batch."""

import itertools
import secrets
from collections.abc import Iterable

from .._base.real_time import perf_counter
from . import system
from .thread_pool import DISK_IO_THREADS, MAX_IO_THREADS, ThreadPool

# A file's name, its content as byte strings, and its modification time in Unix microseconds or `None`.
type NewFile = tuple[str, Iterable[bytes], int | None]

_MAX_OPEN_FILES = 128
# Waking an I/O thread costs about one system call, so each thread should process several files.
_FILES_PER_IO_THREAD = 5
# The duration of one wait for the GIL. Without GIL contention, writing a file takes 1% of `_SLOW_CALL_S`.
_SLOW_CALL_S = 0.005


class LatencyMonitor:
    """Detects high system call latency, which occurs while a CPU-bound thread competes for the GIL."""

    def __init__(self) -> None:
        self.is_slow = False
        self._slow_call_ratio = 0.0

    def record_duration(self, duration_s: float) -> None:
        """Record that writing one file took `duration_s`.

        Two consecutive durations of at least `_SLOW_CALL_S` set `is_slow`. Two shorter durations clear
        `is_slow`.
        """
        self._slow_call_ratio = 0.7 * self._slow_call_ratio + 0.3 * (duration_s >= _SLOW_CALL_S)
        self.is_slow = self._slow_call_ratio > 0.5


class TemporaryFiles:
    """Writes temporary files in groups, and then fsyncs each group, to share file system journal commits.

    Every `name` parameter in this class is a file's final name, not its temporary name.
    """

    def __init__(self, handle: system.DirectoryHandle, prefix: str, pool: ThreadPool) -> None:
        self._handle = handle
        self._pool = pool
        self._latency_monitor = LatencyMonitor()
        self._available_temporary_names = map(
            f"{prefix}{secrets.token_hex(4)}-{{}}".format, itertools.count()
        )
        # Use at most 1/8 of the descriptor limit, to reserve most descriptors for the application.
        self._group_size = min(_MAX_OPEN_FILES, system.get_descriptor_limit() // 8)
        self._temporary_names: dict[str, str] = {}
        self._open_fds: dict[str, int] = {}
        self._failures: dict[str, OSError] = {}

    def write_and_fsync_files(self, files: Iterable[NewFile]) -> tuple[list[str], dict[str, OSError]]:
        """Write and fsync `files` under temporary names. Return the names that succeeded, and errors by name.

        Writing all files on one thread is fastest, unless `LatencyMonitor.is_slow` is true. In that case I/O
        threads write the files concurrently, so that their waits for the GIL overlap.
        """
        self._failures = {}
        remaining_files = iter(files)
        for file in remaining_files:
            if self._latency_monitor.is_slow:
                self._fsync_group()
                self._write_files_concurrently(
                    [file, *itertools.islice(remaining_files, self._group_size - 1)]
                )
            else:
                self._add_to_group(file)
        self._fsync_group()
        return [name for name in self._temporary_names if name not in self._failures], self._failures

    def rename_files(self, names: list[str]) -> dict[str, OSError]:
        """Rename the fsynced temporary files to their final `names`, and return the errors by name."""
        thread_count = (
            MAX_IO_THREADS
            if self._latency_monitor.is_slow
            else min(len(names) // _FILES_PER_IO_THREAD, DISK_IO_THREADS)
        )
        return self._pool.apply_to_names(self._rename_file, names, thread_count)

    def read_versions(self, names: list[str]) -> dict[str, system.FileVersion]:
        """Return the version of each renamed file in `names`, omitting a file whose version cannot be read.

        I/O threads are used only if `LatencyMonitor.is_slow` is true, since they would otherwise only compete
        for the GIL.
        """
        versions: dict[str, system.FileVersion] = {}

        def store_version(name: str) -> None:
            versions[name] = self._handle.read_version(name)

        self._pool.apply_to_names(
            store_version, names, MAX_IO_THREADS if self._latency_monitor.is_slow else 0
        )
        return versions

    def discard_remaining_files(self) -> None:
        """Close and delete the temporary files that were not renamed.

        If a deletion fails, `StoreDirectory.clean_up_files` retries it when the store is next opened.
        """
        while self._open_fds:
            system.close(self._open_fds.popitem()[1])
        if self._temporary_names:
            remaining_names = self._temporary_names.values()
            self._temporary_names = {}
            self._failures = {}
            self._pool.apply_to_names(self._handle.remove, remaining_names, DISK_IO_THREADS)

    def _add_to_group(self, file: NewFile) -> None:
        if len(self._open_fds) >= self._group_size:
            self._fsync_group()
        name = file[0]
        self._temporary_names.setdefault(name, next(self._available_temporary_names))
        try:
            self._write_file(*file)
        except OSError as error:
            # `_fsync_group` closes `_open_fds`, which frees descriptors for a retry.
            if system.is_out_of_descriptors(error) and self._open_fds:
                self._fsync_group()
                self._add_to_group(file)
            else:
                self._failures[name] = error

    def _fsync_group(self) -> None:
        if len(self._open_fds) > 1:
            system.start_writeback(self._open_fds.values())
        # An fsync blocks long enough that an I/O thread is worthwhile even for two files.
        thread_count = min(1 + len(self._open_fds) // _FILES_PER_IO_THREAD, DISK_IO_THREADS)
        self._failures |= self._pool.apply_to_names(self._fsync_and_close_file, self._open_fds, thread_count)

    def _write_files_concurrently(self, files: list[NewFile]) -> None:
        files_by_name = {file[0]: file for file in files}
        self._temporary_names |= zip(files_by_name, self._available_temporary_names, strict=False)

        def write_durable_file(name: str) -> None:
            self._write_file(*files_by_name[name])
            self._fsync_and_close_file(name)

        for name, error in self._pool.apply_to_names(
            write_durable_file, files_by_name, MAX_IO_THREADS
        ).items():
            if system.is_out_of_descriptors(error):
                self._add_to_group(files_by_name[name])
            else:
                self._failures[name] = error

    def _write_file(self, name: str, parts: Iterable[bytes], modified_us: int | None) -> None:
        started_at = perf_counter()
        self._open_fds[name] = fd = self._handle.create(self._temporary_names[name])
        try:
            for content_part in parts:
                system.write(fd, content_part)
            if modified_us is not None:
                system.set_time(fd, modified_us)
        except OSError:
            system.close(self._open_fds.pop(name))
            raise
        self._latency_monitor.record_duration(perf_counter() - started_at)

    def _fsync_and_close_file(self, name: str) -> None:
        fd = self._open_fds.pop(name)
        try:
            self._handle.fsync(fd)
        finally:
            system.close(fd)

    def _rename_file(self, name: str) -> None:
        self._handle.rename(self._temporary_names[name], name)
        del self._temporary_names[name]
