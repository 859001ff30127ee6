"""Ingests the spooled files: accepts their entries in name order, and deletes the files.

All callers share one queue. Each caller records a `SpoolPosition`, and ingests chunks from the head of the
queue until that position is reached. Concurrent callers therefore share their listings, and no file is
ingested twice or out of order.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import filterfalse
from typing import Any, NamedTuple

from .._base import chunks
from .._base.errors import UnsafePathError
from .._base.json_bytes import DecodeError, NewerFormatError
from .._base.real_time import monotonic
from .._base.timing import Interval, Timing
from .._commit.calls import JobGenerator, Write, copy_error
from .._entries.record import Record
from .._fs import system
from .._fs.writable_directory import WritableDirectory
from .._liveness.health import StorageHealth
from .._storage.codec import decode_spooled_file
from .._storage.entry_files import READ_ERRORS, create_memory_error
from .._storage.index import IndexItem, estimate_uncached_bytes
from .names import (
    NO_RUN_KEY,
    compute_event_key,
    compute_run_key,
    has_timestamp,
    parse_event_key,
    parse_run_key,
    select_gapless_names,
)
from .pending_file_table import PendingFileTable
from .pending_files import (
    AWAITING_DISK,
    Blockers,
    FileKeys,
    FileState,
    PendingFile,
    PendingFiles,
)
from .spool_directory import SpoolDirectory, SpoolListing

_FILES_PER_CHUNK = 128
_RUN_FILES_PER_CHUNK = 32  # Each new entry of a run needs its own directory flush.
_BACKOFF_FACTOR = 9  # After a retry, the delay is this multiple of the retry's duration.


class SpoolPosition(NamedTuple):
    """A position in the ingestion queue. A caller waits for the listed files up to `last_name`."""

    last_name: str
    refill_count: int  # `_refill_count` at the listing. Any later refill includes every listed file.
    is_private: bool
    is_listing_slow: bool


class SpoolConsumer:
    """Ingests the files in `incoming/`. Only the writer thread may use it."""

    def __init__(
        self,
        spool: SpoolDirectory,
        locate_entry: Callable[[str], IndexItem | None],
        create_write: Callable[[Record], Write[Any, object]],
        health: StorageHealth,
        timing: Timing,
    ) -> None:
        """Create a consumer for `spool`.

        `locate_entry` looks up an event id in the index. `create_write` returns the write that accepts a
        record.
        """
        self._spool = spool
        self._locate_entry = locate_entry
        self._create_write = create_write
        self._health = health
        self._timing = timing
        self._queue: list[str] = []  # File names in descending order, so that `pop` returns the next one.
        self._pending_table = PendingFileTable(spool.path, health, timing)
        self._caller_count = self._refill_count = 0
        # The greatest timestamped name in any listing passed to `_create_position` since the last refill.
        self._last_listed_name = "0"
        self._chunk_sizer: chunks.ChunkSizer | None = chunks.ChunkSizer()
        self._poll_interval = Interval(lambda: 0)  # Only failures and pending files delay a poll.
        self._retry_interval = Interval(lambda: timing.ingestion_retry_delay_s)
        self._rescan_interval = Interval(lambda: timing.spool_rescan_interval_s)
        self._recount_interval = Interval(lambda: timing.spool_recount_interval_s)

    def poll(self) -> JobGenerator[None] | None:
        """Return the generator that ingests the new files and `names_to_retry`, or `None` if none is due."""
        if self._caller_count or not self._poll_interval.is_due():
            return None
        pending_table = self._pending_table
        self._poll_interval.restart(len(pending_table.files) * self._timing.listing_backoff_per_name_s)
        if self._rescan_interval.restart_if_due():
            pending_table.mark_for_retry([FileState.UNREADABLE, FileState.UNCOUNTED, FileState.UNDELETED])
            # A `SpoolPosition` excludes pending files whose names have no timestamp. Retry those files here,
            # because their blockers may have been removed.
            pending_table.names_to_retry.update(filterfalse(has_timestamp, pending_table.files))
            self._spool.remove_stale_temporaries()
        if is_retrying := bool(pending_table.files) and self._retry_interval.is_due():
            pending_table.mark_for_retry([FileState.REJECTED], _FILES_PER_CHUNK)
        with suppress(OSError, UnsafePathError), self._record_directory_failures():
            listing = self._list_directory()
            if (
                pending_table.names_to_retry
                or not listing.is_private
                or pending_table.differs_from(listing.names)
            ):
                return self._ingest_in_background(self._create_position(listing), is_retrying)
            if pending_table.has_directory_failure():
                pending_table.publish_health()
        return None

    def has_files(self) -> bool:
        """Return whether `drain` must wait for the spool.

        Returns `True` if a file can be ingested without an operator's intervention, or if `incoming/` cannot
        be listed or is not private.
        """
        try:
            listing = self._spool.list_files()
        except OSError, UnsafePathError:
            return True
        is_awaiting_disk = any(self._pending_table.find_names(AWAITING_DISK))
        return is_awaiting_disk or not listing.is_private or self._pending_table.differs_from(listing.names)

    def ingest_at_open(self) -> JobGenerator[None]:
        """Ingest every spooled file, and delete the stale temporary files."""
        self._chunk_sizer = None  # Use the maximum chunk size: no other call runs until the inbox is open.
        yield from self.try_ingest_files()
        self._chunk_sizer = chunks.ChunkSizer()
        self._rescan_interval.restart()
        self._spool.remove_stale_temporaries()

    def try_ingest_files(self) -> JobGenerator[PendingFiles]:
        """Run `ingest_files`, but return `{}` instead of raising if `incoming/` cannot be listed."""
        with suppress(OSError, UnsafePathError):  # `ingest_files` records the error in the log and `_health`.
            return (yield from self.ingest_files())
        return {}

    def ingest_files(self, position: SpoolPosition | None = None) -> JobGenerator[PendingFiles]:
        """Ingest the files up to `position`, and return the files that remain pending.

        The default `position` covers every `put` that has returned. Raises `OSError` or `UnsafePathError` if
        `incoming/` cannot be listed.
        """
        with self._record_directory_failures():
            position = position or self.mark_position(self._list_directory())
        self._caller_count += 1
        try:
            if self._caller_count > 1:  # `_refill_queue` restarts `_queue`, and could starve earlier callers.
                # The second call of `_ingest_until_position` reports these errors.
                with suppress(OSError, UnsafePathError):
                    yield from self._ingest_until_position(position)
            if self._refill_count == position.refill_count:
                yield from _yield_if_listing_slow(position)
                with self._record_directory_failures():
                    self._refill_queue()
                yield from _yield_if_listing_slow(position)
            try:
                with self._record_directory_failures():
                    yield from self._ingest_until_position(position)
            except (OSError, UnsafePathError) as error:
                return self._pending_table.files | self._reject_queued_files(copy_error(error))
        finally:
            self._caller_count -= 1
        self._pending_table.publish_health()
        return self._pending_table.files.copy()

    def mark_position(self, listing: SpoolListing, run_keys: Collection[str] | None = None) -> SpoolPosition:
        """Mark the pending files of `run_keys` for retry, and return the position after all their files.

        If `run_keys` is `None`, every file in `listing` is included.
        """
        self._pending_table.mark_runs_for_retry(run_keys)
        return self._create_position(listing, run_keys)

    def find_run_keys(self, names: Iterable[str]) -> set[str | None]:
        """Return the run keys of the files `names`, including `None` if the run of any file is unknown."""
        return set(
            map(self._pending_table.get_run_key if self._pending_table.files else parse_run_key, names)
        )

    def _create_position(
        self, listing: SpoolListing, run_keys: Collection[str] | None = None
    ) -> SpoolPosition:
        put_names = list(filter(has_timestamp, listing.names))
        self._last_listed_name = max(self._last_listed_name, max(put_names, default=""))
        # A name without a timestamp sorts after every `put`. Such a name is excluded from `names` once its
        # file is pending, because the position would otherwise cover every later `put`.
        has_untimestamped_file = len(put_names) < len(listing.names)
        names = [
            *put_names,
            *(listing.names - self._pending_table.files.keys() if has_untimestamped_file else ()),
        ]
        if run_keys is not None:
            included_run_keys = {None, *run_keys}
            names = [name for name in names if self._pending_table.get_run_key(name) in included_run_keys]
        return SpoolPosition(
            max(names, default=""), self._refill_count, listing.is_private, bool(listing.backoff_s)
        )

    def _ingest_in_background(self, position: SpoolPosition, is_retrying: bool) -> JobGenerator[None]:
        started_at = monotonic()
        with suppress(OSError, UnsafePathError):
            yield from self.ingest_files(
                position._replace(last_name=max([position.last_name, *self._pending_table.names_to_retry]))
            )
        # `backoff_s` bounds the fraction of time spent on retries, for any number of rejected files.
        if is_retrying:
            backoff_s = _BACKOFF_FACTOR * (monotonic() - started_at)
            self._retry_interval.restart(min(backoff_s, self._timing.spool_rescan_interval_s))

    @contextmanager
    def _record_directory_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnsafePathError) as error:
            self._poll_interval.restart(self._timing.ingestion_retry_delay_s)
            self._pending_table.record_directory_failure(error)
            raise

    def _list_directory(self) -> SpoolListing:
        listing = self._spool.list_files()
        self._health.spooled_file_count = len(listing.names)
        self._recount_interval.restart(listing.backoff_s)
        return listing

    def _refill_queue(self) -> None:
        seen_names = [self._last_listed_name, *self._queue, *self._pending_table.files]
        names = select_gapless_names(seen_names, self._list_directory().names)
        self._pending_table.begin_pass(names)
        self._queue = names[::-1]
        self._refill_count += 1
        self._last_listed_name = "0"

    def _ingest_until_position(self, position: SpoolPosition) -> JobGenerator[None]:
        last_name = position.last_name
        if position.is_private and not (self._queue and self._queue[-1] <= last_name):
            return
        with self._spool.open_for_writing() as incoming_directory:
            while self._queue and self._queue[-1] <= last_name:
                started_at = monotonic()
                yield from self._accept_records(
                    incoming_directory, dict(self._read_chunk(incoming_directory))
                )
                if self._queue and self._chunk_sizer:
                    self._chunk_sizer.record_full_chunk(monotonic() - started_at)
                if self._queue and self._queue[-1] <= last_name:
                    yield None
                if self._recount_interval.is_due():
                    self._list_directory()
                    self._pending_table.publish_health()
                    yield None

    def _read_chunk(self, incoming_directory: WritableDirectory) -> Iterator[tuple[str, Record]]:
        """Dequeue names until the chunk is full, and yield `(name, record)` for each unblocked file."""
        read_count = 0
        new_entries_by_run = Counter[str]()
        max_bytes_read = incoming_directory.bytes_read + chunks.MAX_CHUNK_BYTES
        max_files = _FILES_PER_CHUNK
        max_files_per_run = _RUN_FILES_PER_CHUNK
        if sizer := self._chunk_sizer:
            max_files = sizer.scale_limit(max_files)
            max_files_per_run = sizer.scale_limit(max_files_per_run)
        dequeued_names: list[str] = []
        try:
            while self._queue and read_count < max_files and incoming_directory.bytes_read < max_bytes_read:
                dequeued_names.append(name := self._queue.pop())
                if self._pending_table.files and self._pending_table.should_skip(name):
                    continue
                read_count += 1
                if not (record := self._read_spooled_file(incoming_directory, name)):
                    continue
                if self._pending_table.files and self._pending_table.mark_file_if_blocked(
                    name, self._compute_keys(record)
                ):
                    continue
                yield name, record
                stored_item = self._locate_entry(record.event_id)
                # A redelivery also reads the file of `stored_item`, which counts towards `max_bytes_read`.
                max_bytes_read -= estimate_uncached_bytes(stored_item)
                if record.run_id is not None and not stored_item:
                    new_entries_by_run[record.run_id] += 1
                    if new_entries_by_run[record.run_id] >= max_files_per_run:
                        return
        except OSError:
            self._queue += reversed(dequeued_names)  # Requeue the chunk: none of its files is ingested.
            raise

    def _read_spooled_file(self, incoming_directory: WritableDirectory, name: str) -> Record | None:
        error: Exception
        try:
            if (file := self._pending_table.files.get(name)) and file.state is FileState.UNDELETED:
                self._delete_files(incoming_directory, {name: file.keys})
                return None
            return incoming_directory.parse_file(name, decode_spooled_file)
        except FileNotFoundError:  # `erase` or an operator deleted the file.
            self._pending_table.discard(name)
            return None
        except (DecodeError, NewerFormatError, UnsafePathError, OSError) as read_error:
            if system.is_out_of_descriptors(read_error):
                raise
            error = read_error
        except MemoryError:
            error = create_memory_error(incoming_directory, name)
        keys = FileKeys(parse_event_key(name), parse_run_key(name) or NO_RUN_KEY)
        self._pending_table.record_failure(name, FileState.UNREADABLE, error, keys)
        return None

    def _accept_records(
        self, incoming_directory: WritableDirectory, records: dict[str, Record]
    ) -> JobGenerator[None]:
        if not records:
            return
        writes = {name: self._create_write(record) for name, record in records.items()}
        yield list(writes.values())
        accepted_records = {name: records[name] for name, write in writes.items() if not write.error}
        if self._pending_table.files and any(
            name in accepted_records for name in self._pending_table.find_names([FileState.REJECTED])
        ):
            # A `REJECTED` file was ingested, so the disk has free space again: retry the other files.
            self._pending_table.mark_for_retry([FileState.REJECTED])
        self._delete_files(incoming_directory, accepted_records)
        # Use a separate `Blockers`, because `_pending_table` can contain unreadable files that come later in
        # this chunk.
        blockers_in_chunk = Blockers()
        for name, write in writes.items():
            if write.error:
                keys = self._compute_keys(records[name])
                if isinstance(write.error, READ_ERRORS):
                    self._pending_table.record_failure(name, FileState.UNCOUNTED, write.error, keys)
                elif not self._pending_table.mark_file_if_blocked(name, keys, blockers_in_chunk):
                    self._pending_table.record_failure(name, FileState.REJECTED, write.error, keys)
                blockers_in_chunk.add(self._pending_table.files[name])

    def _delete_files(
        self, incoming_directory: WritableDirectory, files: Mapping[str, Record | FileKeys]
    ) -> None:
        errors = incoming_directory.remove_files(files)
        for name, file in files.items() if errors or self._pending_table.files else ():
            if name in errors:
                keys = file if isinstance(file, FileKeys) else self._compute_keys(file)
                self._pending_table.record_failure(name, FileState.UNDELETED, errors[name], keys)
            else:
                self._pending_table.discard(name)
        if deleted_count := len(files) - len(errors):
            # Without `fsync`, a power failure could restore a deleted file. Ingesting that file again would
            # count a redelivery, and restore the file's token.
            incoming_directory.fsync()
            self._health.spooled_file_count = max(0, self._health.spooled_file_count - deleted_count)
            self._health.ingestion.record_success()

    def _reject_queued_files(self, error: Exception) -> dict[str, PendingFile]:
        """Return a `REJECTED` pending file with the directory-level `error` for each name in `_queue`."""
        event_keys = self._spool.event_keys.get_keys(self._queue)
        return {
            name: PendingFile(FileState.REJECTED, error, FileKeys(event_keys.get(name), parse_run_key(name)))
            for name in self._queue
        }

    def _compute_keys(self, record: Record) -> FileKeys:
        is_new = not self._locate_entry(record.event_id)
        return FileKeys(compute_event_key(record.event_id), compute_run_key(record.run_id), is_new)


def _yield_if_listing_slow(position: SpoolPosition) -> JobGenerator[None]:
    """Yield to other calls if `position.is_listing_slow`, because the listing took as long as a chunk."""
    if position.is_listing_slow:
        yield None
