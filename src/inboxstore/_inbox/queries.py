"""The inbox's queries. Cached entries are returned on the caller's thread, and a `Read` loads the rest."""

import errno
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain

from .._base.chunks import apply_in_time_slices
from .._base.validation import check_id, check_integer
from .._commit.calls import JobGenerator, Read
from .._entries.entry import InboxEntry, wrap_record
from .._entries.record import Record, as_record, check_state, get_sort_key
from .._storage import closed_index
from .._storage.index import Index, IndexItem, estimate_uncached_bytes
from .engine import InboxEngine

type QueryResult[T] = T | Read[T]  # The caller must submit a `Read` to get its result.

_ENTRIES_PER_CHUNK = 2000


def get_entry(engine: InboxEngine, event_id: object) -> QueryResult[InboxEntry | None]:
    return _query_single_entry(engine, Index.get, check_id("event_id", event_id))


def get_oldest(engine: InboxEngine, state: object) -> QueryResult[InboxEntry | None]:
    return _query_single_entry(engine, Index.get_oldest, check_state("state", state))


def _query_single_entry(
    engine: InboxEngine, find_item: Callable[[Index, str], IndexItem | None], key: str
) -> QueryResult[InboxEntry | None]:
    item = find_item(engine.index, key)
    if item is None:
        return None
    if isinstance(item, tuple) and not estimate_uncached_bytes(item):
        return wrap_record(item)

    def read_entry() -> JobGenerator[InboxEntry | None]:
        yield from ()  # Makes this function a generator with a single chunk.
        item = find_item(engine.index, key)
        return None if item is None else wrap_record(engine.files.load_record(item))

    return Read(read_entry())


class EntryListing:
    """A snapshot of the entries that match a query.

    An uncached entry reflects its file at the time of the read, which can be newer than the snapshot.
    """

    def __init__(
        self, engine: InboxEngine, items: Iterator[IndexItem], predicate: Callable[[Record], bool]
    ) -> None:
        self._engine = engine
        self._items = items
        self._predicate = predicate
        self._entries: list[InboxEntry] = []
        self._has_uncached_items = False

    def collect_cached_entries(self) -> Iterator[None]:
        """Append `_items` to `_entries`, stopping before the first chunk that contains an uncached entry.

        Yields between chunks, so that an event loop can run other tasks.
        """
        for chunk_index, items in enumerate(batched(self._items, _ENTRIES_PER_CHUNK, strict=False)):
            if chunk_index:
                yield None
            if any(map(estimate_uncached_bytes, items)):
                self._items = chain(items, self._items)
                self._has_uncached_items = True
                return
            self._entries += map(wrap_record, items)  # type: ignore[arg-type]

    def get_query_result(self) -> QueryResult[list[InboxEntry]]:
        """Return `_entries`, or a `Read` if any item is uncached. Call `collect_cached_entries` first."""
        return Read(self._read_remaining_entries()) if self._has_uncached_items else self._entries

    def _read_remaining_entries(self) -> JobGenerator[list[InboxEntry]]:
        try:
            yield from apply_in_time_slices(self._items, self._collect_item)
            return self._entries.copy()
        # Propagating `MemoryError` on the writer thread would fail the store, although no write is affected.
        except MemoryError:
            pass
        finally:
            # Free `_entries` for the caller: an exception's traceback would keep the list alive via `self`.
            self._entries.clear()
        raise OSError(errno.ENOMEM, "the matching entries do not fit in memory: pass the `limit` argument")

    def _collect_item(self, item: IndexItem) -> None:
        if (record := load_current_version(self._engine, item)) and self._predicate(record):
            self._entries.append(wrap_record(tuple(record)))


def list_for_run(engine: InboxEngine, run_id: object) -> EntryListing:
    checked_run_id = check_id("run_id", run_id)
    return EntryListing(
        engine, engine.index.list_for_run(checked_run_id), lambda record: record.run_id == checked_run_id
    )


def list_in_states(engine: InboxEngine, states: Iterable[object], limit: object) -> EntryListing:
    checked_states = {check_state("state", state) for state in states}
    max_count = None if limit is None else min(check_integer("limit", limit, minimum=0), sys.maxsize)
    return EntryListing(
        engine,
        engine.index.iter_in_states(checked_states, max_count),
        lambda record: record.state in checked_states,
    )


def load_current_version(engine: InboxEngine, item: IndexItem) -> Record | None:
    """Load the current record of the possibly outdated `item`. Return `None` if it was pruned."""
    index = engine.index
    files = engine.files
    if isinstance(item, tuple):
        current_item = index.locate_entry(as_record(item).event_id)
        sort_key = get_sort_key(as_record(item))[:2]
    elif (current_item := index.closed.find(closed_index.get_row_key(item))) is item:
        return files.load_record(item)
    else:
        event_id = None if current_item else files.read_event_id(item)
        sort_key = closed_index.get_seq_and_arrival(item)
        current_item = index.locate_entry(event_id) if event_id else current_item
    record = files.load_record(current_item) if current_item else None
    # A different sort key means that the entry was pruned, and its event id was added again.
    return record if record and get_sort_key(record)[:2] == sort_key else None
