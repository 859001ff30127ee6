"""The in-memory index of all entries. Contains only durable state, and a bounded cache of envelopes."""

import heapq
import threading
from collections.abc import Collection, Iterable, Iterator
from itertools import islice, takewhile
from operator import itemgetter

from .._base.sorted_set import SortedGroups, SortedSet
from .._entries.record import (
    ACCEPTED,
    CLOSED,
    STARTED,
    WAITING,
    AnyRecord,
    EntryState,
    Record,
    RecordTuple,
    SortKey,
    State,
    as_record,
    get_sort_key,
    replace_envelope,
)
from .._entries.transitions import ERASED_ENVELOPE
from . import closed_index
from .closed_index import ClosedIndex

# The row of a closed entry, or the record of an unfinished entry as a plain tuple. An uncached envelope is
# replaced by its length: an `int` cannot be written to a file by mistake.
type IndexItem = RecordTuple | bytes
type WrittenEntry = tuple[AnyRecord | None, bytes | None]  # (record, row). Only a closed entry has a row.
type _KeyedRecords = tuple[list[SortKey], list[RecordTuple]]

UNFINISHED_STATES = ACCEPTED, STARTED, WAITING

_MAX_CACHED_BYTES = 32 * 2**20
_MUTEX_TIMEOUT_S = 1
_ENVELOPE_INDEX = Record._fields.index("envelope")

_get_event_id = itemgetter(2)


def estimate_uncached_bytes(item: IndexItem | None) -> int:
    """Return the approximate number of bytes to read in order to load `item`, or 0 if it is cached."""
    if item is None:
        return 0
    if isinstance(item, bytes):
        return closed_index.get_file_size(item) or 1
    return item[_ENVELOPE_INDEX] if type(item[_ENVELOPE_INDEX]) is int else 0


class Index:
    """Indexes the entries by event id, state, age and run.

    Only the writer thread modifies the index, and that thread may call any method. Other threads may call
    only `get`, `list_for_run`, `iter_in_states`, `count_by_state` and `get_oldest`, which acquire `_mutex`.
    """

    def __init__(self) -> None:
        self._mutex = threading.RLock()  # Held for the duration of one batch update or one read.
        self.last_arrival = self._cached_bytes = 0
        self.closed = ClosedIndex([])
        self._unfinished_by_id: dict[str, RecordTuple] = {}
        self._by_state = {state: SortedSet[SortKey]() for state in UNFINISHED_STATES}
        self._by_age = {state: SortedSet[tuple[int, int, str]]() for state in UNFINISHED_STATES}
        self._by_run = SortedGroups[SortKey]()

    def get(self, event_id: str) -> IndexItem | None:
        """Return the item of `event_id`, or `None`."""
        with self._mutex:
            return self.locate_entry(event_id)

    def list_for_run(self, run_id: str) -> Iterator[IndexItem]:
        """Return a snapshot of the items of `run_id`, in sort key order.

        The snapshot can include closed entries of another run with the same hash: see
        `ClosedIndex.iter_run_rows`.
        """
        with self._mutex:
            unfinished_items = self._collect_keyed_records(self._by_run.get_members(run_id))
            closed_rows = list(self.closed.iter_run_rows(run_id))
        return _merge_items([unfinished_items], closed_rows)

    def iter_in_states(self, states: Collection[str], limit: int | None = None) -> Iterator[IndexItem]:
        """Return a snapshot of the first `limit` items in `states`, merged lazily in sort key order."""
        with self._mutex:
            unfinished_groups = [
                self._collect_keyed_records(islice(self._by_state[state], limit))
                for state in UNFINISHED_STATES
                if state in states
            ]
            closed_rows = list(islice(self.closed.by_sort_key, limit if CLOSED in states else 0))
        return islice(_merge_items(unfinished_groups, closed_rows), limit)

    def count_by_state(self) -> dict[State, int]:
        """Return the number of entries in each state."""
        with self._mutex:
            return {state: self._by_age.get(state, self.closed.by_age).size for state in EntryState}

    def get_oldest(self, state: str) -> IndexItem | None:
        """Return the item with the oldest timestamp in `state`, or `None`."""
        with self._mutex:
            if state == CLOSED:
                return self.closed.by_age.get_min()
            age_key = self._by_age[state].get_min()
            return self._unfinished_by_id[age_key[-1]] if age_key else None

    def locate_entry(self, event_id: str) -> IndexItem | None:
        """Return the item of `event_id`, or `None`, without acquiring `_mutex`. Writer thread only."""
        record_tuple = self._unfinished_by_id.get(event_id)
        return (
            record_tuple
            if record_tuple or not self.closed.by_age.size
            else self.closed.find(closed_index.compute_key(event_id))
        )

    def get_unfinished_record(self, event_id: str) -> AnyRecord | None:
        """Return the record of `event_id` if it is unfinished, or `None`. Its envelope may be uncached."""
        record_tuple = self._unfinished_by_id.get(event_id)
        return as_record(record_tuple) if record_tuple else None

    def iter_unfinished_records(self, *states: str) -> Iterator[AnyRecord]:
        """Yield the records in `states` in sort key order. The index must not change during the iteration."""
        sort_keys = heapq.merge(*(self._by_state[state] for state in states))
        return (as_record(self._unfinished_by_id[sort_key[2]]) for sort_key in sort_keys)

    def list_old_unfinished_records(self, cutoff_us: int) -> list[AnyRecord]:
        """Return the unfinished records whose `updated_us` is at most `cutoff_us`."""
        age_keys_by_state = (
            takewhile(lambda age_key: age_key[0] <= cutoff_us, age_keys) for age_keys in self._by_age.values()
        )
        return [
            as_record(self._unfinished_by_id[age_key[2]])
            for age_keys in age_keys_by_state
            for age_key in age_keys
        ]

    def load_unfinished_records(self, records: Iterable[AnyRecord]) -> None:
        """Insert `records` into an empty index, before any reader has a reference to the index."""
        tuples_by_id = {record.event_id: self._create_record_tuple(record) for record in records}
        for record_tuple in sorted(tuples_by_id.values(), key=itemgetter(Record._fields.index("arrival"))):
            self._add_unfinished_record(as_record(record_tuple), record_tuple)

    def load_closed_rows(self, rows: list[bytes]) -> None:
        """Replace `closed` with a `ClosedIndex` of `rows`, and update `last_arrival`."""
        self.closed = ClosedIndex(rows)
        self.last_arrival = max(self.last_arrival, self.closed.get_last_arrival())

    def apply_changes(self, written_entries: Iterable[WrittenEntry], removed_rows: Iterable[bytes]) -> Index:
        """Apply `written_entries` and `removed_rows` atomically. Return the index that replaces `self`.

        `removed_rows` contains the rows of the pruned entries, and the previous rows of `written_entries`.

        A reader that holds `_mutex` may have been interrupted by a signal handler that waits for the writer
        thread. Waiting for that reader would deadlock, so after `_MUTEX_TIMEOUT_S` the changes are applied to
        a copy of the index, and the copy is returned. Otherwise `self` is returned.
        """
        if not self._mutex.acquire(timeout=_MUTEX_TIMEOUT_S):
            index_copy = Index()
            index_copy.load_unfinished_records(self.iter_unfinished_records(*UNFINISHED_STATES))
            index_copy.closed, index_copy.last_arrival = (
                ClosedIndex(list(self.closed.by_sort_key)),
                self.last_arrival,
            )
            return index_copy.apply_changes(written_entries, removed_rows)
        try:
            for removed_row in removed_rows:
                self.closed.remove(removed_row)
            for record, row in written_entries:
                if record:
                    self._put_record(record)
                if row:
                    self.closed.add(row)
        finally:
            self._mutex.release()
        return self

    def _collect_keyed_records(self, sort_keys: Iterable[SortKey]) -> _KeyedRecords:
        """Return `sort_keys` as a list, and the corresponding record tuples.

        The caller holds `_mutex`, so this method avoids executing Python bytecode per entry.
        """
        sort_key_list = list(sort_keys)
        return sort_key_list, list(map(self._unfinished_by_id.__getitem__, map(_get_event_id, sort_key_list)))

    def _put_record(self, record: AnyRecord) -> None:
        if previous_tuple := self._unfinished_by_id.pop(record.event_id, None):
            self._remove_unfinished_record(as_record(previous_tuple), is_closing=record.state == CLOSED)
        if record.state != CLOSED:
            self._add_unfinished_record(record, self._create_record_tuple(record), is_new=not previous_tuple)
        elif record.arrival > self.last_arrival:
            self.last_arrival = record.arrival

    def _create_record_tuple(self, record: AnyRecord) -> RecordTuple:
        envelope = record.envelope
        if type(envelope) is bytes:
            if self._cached_bytes + len(envelope) > _MAX_CACHED_BYTES and envelope != ERASED_ENVELOPE:
                return tuple(replace_envelope(record, len(envelope)))
            self._cached_bytes += len(envelope)
        return tuple(record)

    def _add_unfinished_record(
        self, record: AnyRecord, record_tuple: RecordTuple, *, is_new: bool = True
    ) -> None:
        sort_key = get_sort_key(record)
        self._unfinished_by_id[record.event_id] = record_tuple
        self._by_state[record.state].add(sort_key)
        self._by_age[record.state].add((record.updated_us, record.arrival, record.event_id))
        if is_new:  # An entry's sort key and `run_id` never change.
            self.last_arrival = max(self.last_arrival, record.arrival)
            if record.run_id is not None:
                self._by_run.add(record.run_id, sort_key)

    def _remove_unfinished_record(self, record: AnyRecord, *, is_closing: bool) -> None:
        self._by_state[record.state].remove(sort_key := get_sort_key(record))
        self._by_age[record.state].remove((record.updated_us, record.arrival, record.event_id))
        if type(record.envelope) is bytes:
            self._cached_bytes -= len(record.envelope)
        if is_closing and record.run_id is not None:
            self._by_run.remove(record.run_id, sort_key)


def _merge_items(unfinished_groups: list[_KeyedRecords], closed_rows: list[bytes]) -> Iterator[IndexItem]:
    keyed_iterators = [
        zip(sort_keys, record_tuples, strict=True)
        for sort_keys, record_tuples in unfinished_groups
        if record_tuples
    ]
    if not keyed_iterators:
        return iter(closed_rows)
    return map(
        itemgetter(1),
        heapq.merge(*keyed_iterators, ((closed_index.get_seq_and_arrival(row), row) for row in closed_rows)),
    )
