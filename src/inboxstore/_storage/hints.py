"""`inbox.hints`: a cache of the rows of the closed entries, so that opening skips reading their files.

A row is valid only while its entry file has the fingerprint that the row stores. The hints file is therefore
never flushed: its loss or corruption only slows down the next opening of the inbox. The hints file consists
of a header followed by blocks, each with rows of equal length.

An entry file that is modified twice within one tick of the file system clock can keep its fingerprint. A row
is therefore saved only after that clock has advanced, and only if the closed index still contains the row.
"""

import struct
import time
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain, groupby
from logging import INFO
from typing import IO

from .._base.errors import InboxError
from .._base.json_bytes import DecodeError
from .._base.log import log
from .._base.quoting import quote_for_shell
from .._base.real_time import monotonic
from .._base.timing import Interval, Timing
from .._fs import system
from .._fs.directory import Directory, open_buffered_reader
from .._fs.owned_directory import OwnedDirectory
from .._layout.names import HINTS_NAME
from .closed_index import MIN_ROW_LENGTH, ClosedIndex, get_row_key, split_rows

_FILE_HEADER = b"inboxstore hints 5\n"
_BLOCK_HEADER = struct.Struct(">HHI")  # Row length, row count and checksum.
_TEMPORARY_NAME = ".tmp-hints"
_ROWS_PER_BLOCK = 1024
_MAX_ROW_LENGTH = 4096

_MAX_UNSAVED_ROWS = 4096
# The file is rewritten once the obsolete or unsorted rows exceed this fraction of the closed index.
_REWRITE_FRACTION = 0.25
# A `changed_ns` that is more than `_MAX_TICK_NS` in the future means that the clock was set back after the
# change.
_MAX_TICK_NS = 3 * 10**9
_MAX_TICK_WAITS = 4
_TICK_WAIT_S = 0.005


class Hints:
    """Reads and writes the hints file, and buffers the unsaved rows."""

    def __init__(self, timing: Timing) -> None:
        self._valid_length = self._row_count = 0  # Size of the file's valid prefix, in bytes and in rows.
        self._unsaved_rows: list[bytes] = []
        self._changed_ns = array("q")  # The change time of the entry file of each unsaved row.
        self._save_interval = Interval(lambda: timing.hints_save_interval_s, is_due=False)
        self._retry_interval = Interval(lambda: timing.hints_retry_delay_s)

    def read(self, directory: Directory) -> dict[int, bytes]:
        """Return the rows in the valid prefix of the file, by fingerprint. `save` appends to that prefix."""
        rows_by_fingerprint: dict[int, bytes] = {}
        with suppress(OSError, InboxError, DecodeError):
            fd, file_info = directory.handle.open(HINTS_NAME)
            try:
                # Ignore a file that is not private: a forged row could hide an unfinished entry.
                for block in () if file_info.exposure else self._read_blocks(open_buffered_reader(fd)):
                    rows_by_fingerprint.update(block)
            finally:
                system.close(fd)
        return rows_by_fingerprint

    def add(self, row: bytes, file_version: system.FileVersion) -> None:
        """Buffer `row` until the next `save`."""
        self._unsaved_rows.append(row)
        self._changed_ns.append(file_version.changed_ns)

    def is_due(self) -> bool:
        """Return whether `_save_interval` is due, or `_unsaved_rows` is full and `_retry_interval` is due."""
        # A periodic save is due even without unsaved rows, because the file may have been deleted, or a write
        # may have failed.
        return self._save_interval.is_due() or (
            len(self._unsaved_rows) >= _MAX_UNSAVED_ROWS and self._retry_interval.is_due()
        )

    def is_stale(self, closed_index: ClosedIndex) -> bool:
        """Return whether `_unsaved_rows` is not empty, or the obsolete rows exceed `_REWRITE_FRACTION`."""
        return bool(self._unsaved_rows) or self._should_rewrite(closed_index)

    def save(self, directory: OwnedDirectory, closed_index: ClosedIndex) -> Iterator[None]:
        """Write `closed_index` to the hints file in chunks. Errors are logged, not raised."""
        try:
            yield from self._update_file(directory, closed_index)
        except (OSError, InboxError, MemoryError) as error:
            self._valid_length = 0
            self._row_count = 0
            self._retry_interval.restart()
            template = "cannot write %s, so the next open may be slower: %s"
            log(INFO, template, quote_for_shell(directory.path / HINTS_NAME), str(error))
        self._save_interval.restart(self._retry_interval.due_at - monotonic())

    def save_at_close(self, directory: OwnedDirectory, closed_index: ClosedIndex) -> None:
        """Call `save`, and retry up to `_MAX_TICK_WAITS` times while `_unsaved_rows` is not empty.

        A row remains unsaved until the file system clock has advanced past its `changed_ns`.
        """
        for attempt_index in range(_MAX_TICK_WAITS + 1):
            time.sleep(_TICK_WAIT_S if attempt_index else 0)
            for _ in self.save(directory, closed_index):
                pass
            if not self._unsaved_rows or not self._retry_interval.is_due():
                return

    def _read_blocks(self, file: IO[bytes]) -> Iterator[Iterator[tuple[int, bytes]]]:
        if file.read(len(_FILE_HEADER)) != _FILE_HEADER:
            return
        self._valid_length = len(_FILE_HEADER)
        while len(block_header := file.read(_BLOCK_HEADER.size)) == _BLOCK_HEADER.size:
            row_length, row_count, _ = _BLOCK_HEADER.unpack(block_header)
            if not (MIN_ROW_LENGTH <= row_length <= _MAX_ROW_LENGTH and row_count <= _ROWS_PER_BLOCK):
                return
            block_data = file.read(row_length * row_count)
            if len(block_data) != row_length * row_count or block_header != _encode_block_header(
                row_length, row_count, block_data
            ):
                return
            self._valid_length = self._valid_length + len(block_header) + len(block_data)
            self._row_count = self._row_count + row_count
            yield split_rows(block_data, row_length)

    def _update_file(self, directory: OwnedDirectory, closed_index: ClosedIndex) -> Iterator[None]:
        new_rows, recent_rows = self._dequeue_savable_rows(directory) if self._unsaved_rows else ([], set())
        file_size = directory.handle.read_version(HINTS_NAME).size if directory.contains(HINTS_NAME) else None
        if closed_index.by_sort_key.size == len(recent_rows) == 0:
            if file_size is not None:
                directory.handle.remove(HINTS_NAME)
            self._valid_length = self._row_count = 0
        elif (
            not file_size
            or file_size != self._valid_length
            or self._should_rewrite(closed_index, len(new_rows))
        ):
            # Rows that are saved in sort key order are fast to sort when the inbox is next opened.
            rows = (
                [row for row in closed_index.by_sort_key if row not in recent_rows]
                if recent_rows
                else list(closed_index.by_sort_key)
            )
            yield from directory.write_in_chunks(
                HINTS_NAME, _TEMPORARY_NAME, chain([_FILE_HEADER], _encode_blocks(rows))
            )
            self._valid_length = directory.handle.read_version(HINTS_NAME).size
            self._row_count = len(rows)
        elif new_rows:
            self._append_rows(
                directory, [row for row in new_rows if closed_index.find(get_row_key(row)) is row]
            )

    def _dequeue_savable_rows(self, directory: OwnedDirectory) -> tuple[list[bytes], Collection[bytes]]:
        """Return `(savable_rows, recent_rows)`. Only `recent_rows` remain in `_unsaved_rows`."""
        now_ns = directory.read_file_system_time_ns()
        rows = self._unsaved_rows
        rows_with_times = zip(rows, self._changed_ns, strict=True)
        recent_rows = {
            row: changed_ns
            for row, changed_ns in rows_with_times
            if now_ns <= changed_ns < now_ns + _MAX_TICK_NS
        }
        self._unsaved_rows = list(recent_rows)
        self._changed_ns = array("q", recent_rows.values())
        if len(recent_rows) >= _MAX_UNSAVED_ROWS:
            self._retry_interval.due_at = monotonic() + 1
        return [row for row in rows if row not in recent_rows] if recent_rows else rows, recent_rows

    def _should_rewrite(self, closed_index: ClosedIndex, new_row_count: int = 0) -> bool:
        obsolete_row_count = self._row_count + new_row_count - closed_index.by_sort_key.size
        return max(obsolete_row_count, new_row_count) > _REWRITE_FRACTION * closed_index.by_sort_key.size

    def _append_rows(self, directory: OwnedDirectory, rows: list[bytes]) -> None:
        data = b"".join(_encode_blocks(rows))
        fd, _ = directory.open(HINTS_NAME, writable=True)
        try:
            system.write_at(fd, data, self._valid_length)
        finally:
            system.close(fd)
        self._valid_length = self._valid_length + len(data)
        self._row_count = self._row_count + len(rows)


def _encode_blocks(rows: Iterable[bytes]) -> Iterator[bytes]:
    """Yield one buffer per `_ROWS_PER_BLOCK` rows. A buffer contains one block per distinct row length."""
    for chunk in batched(rows, _ROWS_PER_BLOCK, strict=False):
        blocks = ((row_length, b"".join(group)) for row_length, group in groupby(sorted(chunk, key=len), len))
        yield b"".join(
            _encode_block_header(row_length, len(data) // row_length, data) + data
            for row_length, data in blocks
        )


def _encode_block_header(row_length: int, row_count: int, block_data: bytes) -> bytes:
    return _BLOCK_HEADER.pack(
        row_length,
        row_count,
        zlib.crc32(block_data, zlib.crc32(_BLOCK_HEADER.pack(row_length, row_count, 0))),
    )
