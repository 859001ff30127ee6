"""Loads the entry files, both for opening an inbox and for the commands."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any

from .._base.timing import Timing
from .._entries.record import CLOSED, Record
from .._fs.directory import Directory
from .._fs.system import FileVersion
from . import closed_index, legacy
from .codec import decode_entry_file
from .hints import Hints
from .index import UNFINISHED_STATES, Index
from .names import CANONICAL_FILE_NAME_PATTERN, FILE_NAME_PATTERN

# A function that wraps an iterable with one item per file, yields every item, and may display progress.
type ProgressTracker = Callable[[Iterable[Any]], Iterable[Any]]


class EntryLoader:
    """Scans a directory once for entry files.

    The names of the entry files are not retained. Problems are reported to `directory.problems`.
    """

    def __init__(
        self, directory: Directory, timing: Timing, progress_tracker: ProgressTracker = iter
    ) -> None:
        self._directory = directory
        self._progress_tracker = progress_tracker
        self.non_entry_names: list[str] = []
        self.case_variants: dict[str, str] = {}  # Canonical file name -> the case variant that exists.
        self.hints = Hints(timing)
        self.hinted_rows: list[bytes] = []  # The rows that came from hints, whose files were not read.

    def _filter_entry_names(self, names: Iterable[str]) -> Iterator[str]:
        case_variant_names: list[str] = []
        for name in names:
            if CANONICAL_FILE_NAME_PATTERN.fullmatch(name):
                yield name
            else:
                (case_variant_names if FILE_NAME_PATTERN.fullmatch(name) else self.non_entry_names).append(
                    name
                )
        if case_variant_names:
            self.case_variants = legacy.find_case_variants(self._directory)
            yield from legacy.drop_shadowed_names(self._directory, case_variant_names, self.case_variants)

    def iter_records(self) -> Iterator[Record]:
        """Yield the record of every entry file, ignoring the hints."""
        read_record = partial(self._directory.parse_file, decode=decode_entry_file)
        return filter(
            None,
            (
                self._directory.problems.try_read(read_record, name)
                for name in self._filter_entry_names(
                    self._progress_tracker(self._directory.handle.iter_names())
                )
            ),
        )

    def build_index(self, *, has_concurrent_writer: bool = False, includes_closed: bool = True) -> Index:
        """Build the index from the hints, and from the files that have no valid hint.

        `has_concurrent_writer` means that an owner process may be writing concurrently. If `includes_closed`
        is false, the closed index stays empty.
        """
        index = Index()
        closed_rows = list[bytes]()

        def iter_unfinished_records() -> Iterator[Record]:
            for name in self._filter_entry_names(self._iter_unhinted_names()):
                if not (read_result := self._directory.problems.try_read(self._read_entry_file, name)):
                    continue
                record, file_version = read_result
                if record.state == CLOSED:
                    closed_rows.append(row := closed_index.pack_row(record, name, file_version))
                    self.hints.add(row, file_version)
                else:
                    yield record

        index.load_unfinished_records(iter_unfinished_records())
        if includes_closed:
            index.load_closed_rows(self.hinted_rows + closed_rows if closed_rows else self.hinted_rows)
        if includes_closed and has_concurrent_writer:
            _remove_duplicate_rows(index)
        return index

    def _iter_unhinted_names(self) -> Iterator[str]:
        rows_by_fingerprint = self.hints.read(self._directory)
        handle = self._directory.handle
        if not rows_by_fingerprint:
            yield from self._progress_tracker(handle.iter_names())
            return
        ordered_rows = list(rows_by_fingerprint.values())
        for name, fingerprint in self._progress_tracker(handle.iter_fingerprints()):
            if not rows_by_fingerprint.pop(fingerprint, None):
                yield name
        outdated_rows = set(rows_by_fingerprint.values())
        self.hinted_rows = (
            [row for row in ordered_rows if row not in outdated_rows] if outdated_rows else ordered_rows
        )

    def _read_entry_file(self, name: str) -> tuple[Record, FileVersion]:
        fd, file_info = self._directory.open(name)
        record = self._directory.parse_and_close_file(fd, file_info, name, decode_entry_file)
        file_version = file_info.version
        if file_info.exposure:  # `open` has restricted the file mode, which changes the file version.
            with suppress(OSError):
                file_version = self._directory.handle.read_version(name)
        return record, file_version


def _remove_duplicate_rows(index: Index) -> None:
    """Remove each closed row whose event occurs in `index` more than once.

    A directory listing can contain a file twice if the file is replaced concurrently, and the two versions
    can differ in `state`.
    """
    unfinished_keys = {
        closed_index.compute_key(record.event_id)
        for record in index.iter_unfinished_records(*UNFINISHED_STATES)
    }
    closed_keys = map(closed_index.get_row_key, index.closed.by_key)
    if any(
        key in unfinished_keys or key == previous_key
        for previous_key, key in pairwise(chain([b""], closed_keys))
    ):
        rows_by_key = groupby(index.closed.by_key, closed_index.get_row_key)
        index.load_closed_rows([next(rows) for key, rows in rows_by_key if key not in unfinished_keys])
