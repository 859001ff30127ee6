"""Reads a store's directory without locking it, and collects problems instead of raising errors."""

import heapq
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path

from .._base.errors import DamagedStoreError, InboxError, UnsafePathError, create_unknown_event_error
from .._base.quoting import quote_for_shell
from .._base.timing import Timing
from .._base.validation import UUID_PATTERN
from .._entries.record import (
    CLOSED,
    AnyRecord,
    Record,
    as_record,
    get_sort_key,
    is_loaded,
    replace_envelope,
    replace_state_fields,
)
from .._entries.transitions import count_delivery, get_token, is_erased
from .._fs import lock
from .._fs.directory import Directory
from .._fs.problems import Problem
from .._jti.loader import JTI_FILE_NAMES, UNFINISHED_WRITE_NOTE, read_jti_files
from .._jti.log_contents import LogContents
from .._layout.names import (
    ENTRY_PREFIX,
    INBOX_LOCK_NAME,
    INCOMING_NAME,
    JTI_LOCK_NAME,
    LOG_NAME,
    PAUSE_NAME,
    QUARANTINE_NAME,
    STATUS_NAME,
    TEMPORARY_PREFIX,
    UNFINISHED_BACKUP_NAME,
    WORKERS_LOCK_NAME,
)
from .._layout.store_directory import UNFINISHED_BACKUP_REASON
from .._spool.names import compute_event_key, is_spooled, parse_event_key
from .._spool.reader import list_spooled_names, scan_spooled_files
from .._storage import closed_index
from .._storage.codec import decode_entry_file
from .._storage.entry_files import EntryFiles
from .._storage.index import Index, IndexItem
from .._storage.legacy import find_case_variants
from .._storage.loader import EntryLoader, ProgressTracker
from .._storage.names import FILE_NAME_PATTERN, get_entry_file_name
from .request_channel import LOCK_NAMES
from .selection import Selection

_STORE_LOCK_NAMES = INBOX_LOCK_NAME, JTI_LOCK_NAME
_MAX_STORED_ARRIVAL = sys.maxsize  # Spooled events sort after all stored entries.
_ERROR_CLASSES_BY_KIND: dict[str, type[Exception]] = {"damaged": DamagedStoreError, "unsafe": UnsafePathError}


class ReadOnlyStore:
    """A read-only view of a store. It is not a snapshot: the owner process may write concurrently."""

    def __init__(self, path: Path, track: ProgressTracker = iter) -> None:
        try:
            self.directory = Directory(path, is_read_only=True)
        except FileNotFoundError:
            raise InboxError(f"{quote_for_shell(path)} does not exist, so no store has used it") from None
        self.problems = self.directory.problems.collected
        self._loader = EntryLoader(self.directory, Timing(), track)
        # event_id -> the name and the modification time of the event's first spooled file.
        self._first_spooled_files: dict[str, tuple[str, int]] = {}
        if self.directory.contains(UNFINISHED_BACKUP_NAME):
            self.problems.append(Problem(".", "unfinished", f"this {UNFINISHED_BACKUP_REASON}"))

    @cached_property
    def index(self) -> Index:
        """The `Index` of the stored entries. The files of closed entries that have hints are not read."""
        return self._loader.build_index(has_concurrent_writer=True)

    def is_store(self) -> bool:
        """Return whether the directory contains any file that only a store creates."""
        if any(map(self.directory.contains, [*_STORE_LOCK_NAMES, *JTI_FILE_NAMES])):
            return True
        return any(map(FILE_NAME_PATTERN.fullmatch, self.directory.handle.iter_names()))

    def require_store(self) -> None:
        """Raise `InboxError` if no store has used the directory."""
        if not self.is_store():
            raise InboxError(self.describe_missing_store())

    def get_warning(self, *, checks_store_exists: bool = True) -> str | None:
        """Return a warning if `problems` is not empty or the directory is not a store, or else `None`.

        `is_store` is checked only if `checks_store_exists` is True, because an empty listing would not reveal
        that the path is wrong.
        """
        if checks_store_exists and not self.is_store():
            return self.describe_missing_store()
        quoted_path = quote_for_shell(self.directory.path)
        return (
            f"the result may be incomplete: `inboxstore check {quoted_path}` lists the problems"
            if self.problems
            else None
        )

    def read_owner_pid(self) -> int | None:
        """Return the pid of the owner process, 0 if its pid is unknown, or `None` if there is no owner."""
        return self.directory.problems.try_read(
            partial(lock.read_holder_pid, self.directory), INBOX_LOCK_NAME
        )

    def is_paused(self) -> bool:
        """Return whether the inbox is paused, which is the case while the file `PAUSE_NAME` exists."""
        return self.directory.contains(PAUSE_NAME)

    def count_incoming(self) -> int:
        """Return the number of spooled files in `incoming/`."""
        with self.open_incoming() as incoming:
            return sum(map(is_spooled, incoming.handle.iter_names())) if incoming else 0

    @contextmanager
    def open_incoming(self) -> Iterator[Directory | None]:
        """Yield the `Directory` for `incoming/`, or `None` if it is missing or cannot be opened.

        On exit, the problems found in `incoming/` are added to `self.problems`.
        """
        collector = self.directory.problems
        incoming = collector.try_read(
            lambda name: Directory(self.directory.path / name, is_read_only=True), INCOMING_NAME
        )
        if not incoming:
            yield None
            return
        with closing(incoming):
            yield incoming
        collector.merge_problems(incoming.problems, INCOMING_NAME)

    def get_entry(self, event_id: str) -> tuple[str, Record] | None:
        """Return the file name and full record of `event_id`, or `None`. Raise if the file is unreadable."""
        if record := self._read_record(name := get_entry_file_name(event_id)):
            return name, record
        if not self._find_problem(name):
            # The owner process may be ingesting the spooled file concurrently, so call `_read_stored_entry`
            # after reading `incoming/`.
            spooled_record = self._apply_spooled_records(
                list(self._iter_spooled_records(event_id)), {}, 0
            ).get(event_id)
            if spooled_record and (record := self._load_from_spool(spooled_record)):
                name = f"{INCOMING_NAME}/{self._first_spooled_files[event_id][0]}"
            if name_and_record := self._read_stored_entry(event_id) or (record and (name, record)):
                return name_and_record
        event_key = compute_event_key(event_id)
        spool_problems = (
            problem
            for problem in self.problems
            if problem.file == INCOMING_NAME or parse_event_key(problem.file) == event_key
        )
        if problem := self._find_problem(get_entry_file_name(event_id)) or next(spool_problems, None):
            raise _ERROR_CLASSES_BY_KIND.get(problem.kind, OSError)(
                f"{problem.file} is {problem.kind}: {problem.reason}"
            )
        return None

    def require_entry(self, event_id: str) -> tuple[str, Record]:
        """Return the result of `get_entry`, but raise `UnknownEventError` instead of returning `None`."""
        if name_and_record := self.get_entry(event_id):
            return name_and_record
        raise create_unknown_event_error(event_id)

    def find_records(self, selection: Selection) -> Iterator[AnyRecord]:
        """Yield the records that match `selection` in order, including spooled events.

        The records may lack their envelopes: see `load_with_envelope`.
        """
        spooled_records, states = list(self._iter_spooled_records()), selection.get_possible_states()
        items = self._loader.build_index(
            has_concurrent_writer=True, includes_closed=CLOSED in states
        ).iter_in_states(states)
        stored_records = self._find_stored_records(spooled_records)
        new_records = {
            event_id: record._replace(updated_us=self._first_spooled_files[event_id][1])
            for event_id, record in self._apply_spooled_records(spooled_records, stored_records, 0).items()
            if event_id not in stored_records
        }
        records = self.merge_records(
            items, selection.create_row_filter(include_erased=True), stored_records | new_records
        )
        return filter(selection.matches, records)

    def load_with_envelope(self, record: AnyRecord) -> Record | None:
        """Return `record`, a result of `find_records`, with its envelope.

        If the entry has changed, return its current record. If its file cannot be read, return `None`.
        """
        if is_loaded(record):
            return record
        if record.arrival > _MAX_STORED_ARRIVAL and (spooled_record := self._load_from_spool(record)):
            return spooled_record
        name_and_record = self._read_stored_entry(record.event_id)
        return name_and_record[1] if name_and_record else None

    def merge_records(
        self, items: Iterable[IndexItem], may_match: Callable[[bytes], bool], spooled: dict[str, AnyRecord]
    ) -> Iterator[AnyRecord]:
        """Merge the index's `items` with the `spooled` records, which replace items of the same id.

        The file of a closed row is read only if `may_match` returns True for the row.
        """
        entry_files = EntryFiles(self.directory, self._loader.case_variants)
        records = (
            as_record(item)
            if isinstance(item, tuple)
            else may_match(item) and self._read_record(entry_files.get_name_for_row(item))
            for item in items
        )
        stored_records = (record for record in records if record and record.event_id not in spooled)
        return heapq.merge(stored_records, sorted(spooled.values(), key=get_sort_key), key=get_sort_key)

    def simulate_ingestion(self, now_us: int) -> dict[str, AnyRecord]:
        """Return the records that ingesting `incoming/` would produce, by id and without envelopes.

        Call this method before the first access to `index`: the owner process deletes a spooled file only
        after storing its entry, so each event is then found in `incoming/`, in `index`, or in both.
        """
        spooled = list(self._iter_spooled_records())
        _ = self.index
        return self._apply_spooled_records(spooled, self._find_stored_records(spooled), now_us)

    def _find_stored_records(self, spooled: list[AnyRecord]) -> dict[str, AnyRecord]:
        """Return the stored records of the `spooled` events, by id. Call this method after `build_index`.

        The owner process may be ingesting the events concurrently, in order. Reading their entry files last,
        and in reverse order, ensures that no event is reported as spooled while a later event of its run is
        reported as stored.
        """
        event_ids = dict.fromkeys(record.event_id for record in spooled)
        names_and_records = filter(None, map(self._read_stored_entry, reversed(event_ids)))
        return {record.event_id: _strip_envelope(record) for _, record in names_and_records}

    def count_bytes(self) -> int:
        """Return `directory.bytes_read` plus the file sizes in `hinted_rows`, whose files were not read."""
        return self.directory.bytes_read + sum(map(closed_index.get_file_size, self._loader.hinted_rows))

    def read_jti_log(self) -> LogContents:
        """Return the `LogContents` of the jti files. Read errors are added to `problems`."""
        return read_jti_files(self.directory)

    def check_files(self) -> tuple[int, list[str]]:
        """Read every file. Return the number of readable entries, and notes on non-fatal conditions."""
        return sum(1 for _ in self._loader.iter_records()), self._check_other_files()

    def close(self) -> None:
        """Close `self.directory`."""
        self.directory.close()

    def _check_other_files(self) -> list[str]:
        for _ in self._iter_spooled_records():
            pass
        log = self.read_jti_log()
        notes = [f"{LOG_NAME}: {UNFINISHED_WRITE_NOTE}"] if log.has_unfinished_write else []
        if reason := describe_lockout(log):
            self.problems.append(Problem(LOG_NAME, "clock", reason))
        for name in sorted(set(self._loader.non_entry_names)):
            if name in (*_STORE_LOCK_NAMES, *LOCK_NAMES, PAUSE_NAME, STATUS_NAME, WORKERS_LOCK_NAME):
                self.directory.problems.try_read(self.directory.check_file, name)
            elif name.startswith(TEMPORARY_PREFIX):
                self.directory.problems.try_read(self.directory.handle.check_removable, name)
            elif name.startswith(ENTRY_PREFIX):
                notes.append(f"{name}: not a valid entry file name, so the store ignores the file")
            elif name == QUARANTINE_NAME:
                self.directory.problems.try_read(self.directory.check_subdirectory, name)
                notes.append(f"{name}: quarantined files may contain tokens, and stay until you delete them")
        if not self.is_store():
            notes.append(self.describe_missing_store())
        return notes

    def _apply_spooled_records(
        self, spooled: list[AnyRecord], stored: dict[str, AnyRecord], now_us: int
    ) -> dict[str, AnyRecord]:
        """Return the records, by id, that result from applying the `spooled` deliveries to `stored`."""
        unreadable_names = {problem.file.lower() for problem in self.problems}
        records = stored.copy()
        for arrival, record in enumerate(spooled, _MAX_STORED_ARRIVAL + 1):
            event_id = record.event_id
            if previous_record := records.get(event_id):
                redelivered_record = count_delivery(
                    previous_record, get_token(record), is_restartable=event_id in stored
                )
                records[event_id] = (
                    redelivered_record._replace(updated_us=now_us)
                    if previous_record.state == CLOSED
                    else redelivered_record
                )
            # A redelivery of an entry whose file is unreadable is not a new event.
            elif not (unreadable_names and get_entry_file_name(event_id) in unreadable_names):
                records[event_id] = replace_state_fields(record, record.state, arrival, now_us)
        return records

    def _read_stored_entry(self, event_id: str) -> tuple[str, Record] | None:
        record = self._read_record(name := get_entry_file_name(event_id))
        if not record and UUID_PATTERN.fullmatch(event_id) and name in self._case_variants:
            record = self._read_record(name := self._case_variants[name])
        return (name, record) if record else None

    def _find_problem(self, name: str) -> Problem | None:
        return next((problem for problem in reversed(self.problems) if problem.file.lower() == name), None)

    def _read_record(self, name: str) -> Record | None:
        return self.directory.problems.try_read(
            partial(self.directory.parse_file, decode=decode_entry_file), name
        )

    def _iter_spooled_records(self, event_id: str | None = None) -> Iterator[AnyRecord]:
        """Yield the spooled records without envelopes. With `event_id`, skip the files of other events."""
        with self.open_incoming() as incoming:
            names = list_spooled_names(incoming) if incoming else []
            if event_id is not None:
                event_keys = None, compute_event_key(event_id)
                names = [name for name in names if parse_event_key(name) in event_keys]
            for name, record in scan_spooled_files(incoming, names) if incoming else ():
                self._first_spooled_files.setdefault(record.event_id, (name, record.updated_us))
                yield _strip_envelope(record)

    def _load_from_spool(self, record: AnyRecord) -> Record | None:
        """Return `record` with the envelope and modification time of the event's first spooled file.

        Return `None` if the file has been deleted or cannot be read.
        """
        name, put_at_us = self._first_spooled_files[record.event_id]
        with self.open_incoming() as incoming:
            records_by_name = dict(scan_spooled_files(incoming, [name])) if incoming else {}
        return (
            replace_envelope(record._replace(updated_us=put_at_us), records_by_name[name].envelope)
            if records_by_name
            else None
        )

    @cached_property
    def _case_variants(self) -> dict[str, str]:
        return find_case_variants(self.directory)

    def describe_missing_store(self) -> str:
        return f"no store has used {quote_for_shell(self.directory.path)}: check the path"


def require_store(path: Path) -> None:
    """Raise `InboxError` if no store has used `path`.

    Opening an unrelated directory would delete files named like temporary files, and create lock files.
    """
    with closing(ReadOnlyStore(path)) as store:
        store.require_store()


def describe_lockout(log: LogContents) -> str | None:
    """Return why new tokens may be rejected if `log.pruned_until_ms` is in the future, or else `None`."""
    if log.pruned_until_ms <= time.time() * 1000:
        return None
    pruned_until = datetime.fromtimestamp(log.pruned_until_ms / 1000, UTC).isoformat(timespec="seconds")
    return (
        f"pruned_until_ms ({pruned_until}) is in the future, so no token that expires by that time can be "
        "claimed. The clock was ahead during a prune, or is behind now"
    )


def _strip_envelope(record: Record) -> AnyRecord:
    """Replace the envelope of `record` with its length, since a backlog's envelopes may not fit in memory.

    An erased record is returned unchanged, because its empty envelope marks it as erased.
    """
    return record if is_erased(record) else replace_envelope(record, len(record.envelope))
