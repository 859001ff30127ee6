"""The inbox engine: loads one file per entry at open, and commits changes in batches."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from itertools import count, islice
from logging import INFO, WARNING

from .._base.clock import ClockFunction
from .._base.errors import InvalidInputError
from .._base.log import log
from .._base.quoting import quote_for_shell
from .._base.real_time import time_ns
from .._base.validation import StrPath, check_age, check_flag
from .._commit.background import BackgroundTask
from .._commit.calls import DeferredWrites, JobGenerator, Write
from .._commit.engine import Engine
from .._entries import transitions
from .._entries.record import CLOSED
from .._fs.temporaries import NewFile
from .._layout.names import PAUSE_NAME, WORKERS_LOCK_NAME
from .._liveness.health import StorageHealth
from .._liveness.status_file import StatusFile
from .._liveness.workers_lock import WorkersLock
from .._scheduler.schedule import Backlog, Schedule
from .._scheduler.suspensions import InboxReason
from .._spool.consumer import SpoolConsumer
from .._spool.spool_directory import SpoolDirectory
from .._storage import closed_index
from .._storage.codec import create_integer_limit_error, encode_in_parts
from .._storage.entry_files import EntryFiles
from .._storage.index import UNFINISHED_STATES, Index, IndexItem, WrittenEntry
from .._storage.loader import EntryLoader, ProgressTracker
from .deferral import Deferrals
from .operations import accept_spooled_record
from .pruner import Retention
from .redeliveries import ConflictLogger, log_parked_redeliveries
from .transaction import InboxBatch, ManualStarts

_TIMESTAMP_RESET_CHUNK_SIZE = 128
_PAUSED_LOG_ARGUMENTS = WARNING, "the inbox in %s is paused, so no entry starts until it is resumed"
_RESUMED_LOG_ARGUMENTS = INFO, "the inbox in %s is resumed"
YEAR_2001_US = 978_307_200 * 10**6


class InboxEngine(Engine[InboxBatch]):
    """The storage engine of `InboxStore` and `AsyncInboxStore`."""

    owner = "inbox"
    index: Index
    files: EntryFiles
    schedule: Schedule
    spool: SpoolDirectory
    spool_consumer: SpoolConsumer
    workers_lock: WorkersLock
    status_file: StatusFile
    deferrals: Deferrals
    manual_starts: ManualStarts
    last_pause_number = 0  # The highest `call_number` that was passed to `pause`.
    # `backlog`, `oldest_ready_us` and `is_paused` reflect only durable state, unlike `schedule`. Any thread
    # may read these three attributes.
    backlog = Backlog(0, 0, 0, 0)
    oldest_ready_us: int | None = None  # The earliest due time among the heads of the ready queues.
    is_paused = False

    def __init__(
        self,
        directory: StrPath,
        retention: timedelta | None,
        fix_permissions: bool,
        clock: ClockFunction,
        lock_timeout: float = 0,
        overtake_parked: bool = False,
        track: ProgressTracker = iter,
        ingests_at_open: bool = True,
    ) -> None:
        super().__init__(directory, fix_permissions, clock, lock_timeout)
        self._retention_us = None if retention is None else check_age("retention", retention)
        self.overtake_parked = check_flag("overtake_parked", overtake_parked)
        self.health = StorageHealth(self.timing)
        self.call_numbers = count(1)  # Orders `pause` and `resume` calls. Any thread may call `next` on it.
        self._progress_tracker = track
        self._ingests_at_open = ingests_at_open
        self._conflict_logger = ConflictLogger()
        self._exit_stack = ExitStack()

    def begin_batch(self) -> InboxBatch:
        """Return an empty `InboxBatch` whose `now_us` is the current time."""
        now_us = self.read_now_us()
        batch = InboxBatch(self.index, self.files, self.schedule, self.manual_starts, now_us)
        if self.workers_lock.orphaned_calls or self.workers_lock.is_unavailable:
            batch.wake_at = self.workers_lock.poll()
        return batch

    def defer_writes(self, writes: Sequence[Write[InboxBatch, object]]) -> DeferredWrites | None:
        """Return the job for the `writes` that must be ordered after a `put`, or `None`."""
        return self.deferrals.defer_writes(writes)

    def commit(self, batch: InboxBatch) -> None:
        """Replace the files of the entries in `batch.changed`, and delete a chunk of expired entries."""
        written_entries, failures = self._replace_files(batch) if batch.changed else ([], {})
        removed_rows = self._remove_expired_entries(batch, self._retention) if self._retention else []
        for event_id in failures:
            batch.roll_back_entry(event_id)
        if batch.closed_rows:
            removed_rows += [row for event_id, row in batch.closed_rows.items() if event_id in batch.changed]
        self._publish_changes(written_entries, removed_rows)
        for stored_record, redelivered_record in batch.conflicting_redeliveries:
            self._conflict_logger.compare_envelopes(stored_record, redelivered_record)
        if self._conflict_logger.unlogged_count:
            self._conflict_logger.log_conflicts_if_due(batch.now_us)
        if batch.redelivered_parked_ids:
            log_parked_redeliveries(
                event_id for event_id in batch.redelivered_parked_ids if event_id not in failures
            )
        batch.propagate_failures(failures)
        self._publish_backlog()

    def create_background_tasks(self) -> list[BackgroundTask]:
        """Return the tasks that the commit loop polls while the inbox is open."""
        return [BackgroundTask(poll) for poll in (self.poll_spool, self.poll_hints, self.poll_warnings)]

    def poll_hints(self) -> JobGenerator[None] | None:
        """Return the generator that saves the hints, or `None` if no save is due."""
        return self._save_hints() if self._hints.is_due() else None

    def prepare_close(self) -> None:
        """Log the count of unlogged conflicting redeliveries, and save the hints."""
        self._conflict_logger.log_remaining_conflicts()
        self._hints.save_at_close(self.directory, self.index.closed)

    def record_failure(self, failure: str) -> None:
        """Write `failure` to the status file, for health checks."""
        self.status_file.record_failure(failure)

    def close(self) -> None:
        """Release `workers_lock`, and then close `directory`.

        In the opposite order, the next owner process could acquire the directory's lock while `workers_lock`
        is still held.
        """
        self._exit_stack.close()
        super().close()

    def has_backlog(self) -> bool:
        """Return whether `backlog` counts any `ready` or `held` entry."""
        return bool(self.backlog.ready or self.backlog.held)

    def get_oldest_ready_s(self) -> float:
        """Return the seconds since `oldest_ready_us`, or 0 if no entry is ready. Thread-safe."""
        if (due_us := self.oldest_ready_us) is not None:
            with suppress(InvalidInputError):  # `clock.error` records an invalid clock value.
                return max(0, self.clock.read_microseconds() - due_us) / 10**6
        return 0.0

    def poll_warnings(self) -> None:
        """Log the conflicting redeliveries since the last warning, at most once a minute."""
        if self._conflict_logger.unlogged_count:
            with suppress(InvalidInputError):  # `clock.error` records an invalid clock value.
                self._conflict_logger.log_conflicts_if_due(self.clock.read_microseconds())

    def poll_spool(self) -> JobGenerator[None] | None:
        """Return the generator that ingests the spooled files, or `None` if there are none."""
        return self.spool_consumer.poll()

    def pause(self, call_number: int) -> None:
        """Pause the inbox: create the file `PAUSE_NAME`, or update its modification time if it exists."""
        if self.is_paused:
            self.directory.set_time(PAUSE_NAME, time_ns() // 1000)
        else:
            self.directory.save_file(PAUSE_NAME, [], time_ns() // 1000)
        self.last_pause_number = max(self.last_pause_number, call_number)
        self._publish_pause(True)

    def resume(self) -> None:
        """Delete the file `PAUSE_NAME`, so that entries can start."""
        if self.is_paused:
            self.directory.handle.remove(PAUSE_NAME)
            self.directory.fsync()
        self._publish_pause(False)

    def delete_closed_entries(self, rows: Iterable[bytes]) -> tuple[int, OSError | None]:
        """Durably delete the entries of `rows`. Return the deleted count, and the first error or `None`."""
        removed_rows, error = self._remove_entry_files(rows)
        self._publish_changes([], removed_rows)
        return len(removed_rows), error

    def read_now_us(self) -> int:
        """Return the clock's time in microseconds, and reset the entry timestamps that are before 2001.

        Such a timestamp comes from an unset clock, or from a restore that did not preserve modification
        times. Retention would delete such an entry immediately, so its timestamp is set to `now_us`.
        """
        now_us = self.clock.read_microseconds()
        if now_us < YEAR_2001_US:
            self._may_have_invalid_timestamps = True
        elif self._may_have_invalid_timestamps:
            self._may_have_invalid_timestamps = False
            self._reset_invalid_timestamps(now_us)
        return now_us

    def _publish_pause(self, is_paused: bool) -> None:
        self.directory.verify_lock_file()
        if is_paused != self.is_paused:
            self._set_paused(is_paused)
            log(*(_PAUSED_LOG_ARGUMENTS if is_paused else _RESUMED_LOG_ARGUMENTS), quote_for_shell(self.path))

    def _set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self.schedule.suspensions.set_inbox_reason(InboxReason.PAUSED, is_paused)

    def _reset_invalid_timestamps(self, now_us: int) -> None:
        for record in self.index.list_old_unfinished_records(YEAR_2001_US - 1):
            self.directory.set_time(self.files.get_name_for_id(record.event_id), now_us)
            self.index = self.index.apply_changes([(transitions.replace_timestamp(record, now_us), None)], [])
        while rows := list(
            islice(self.index.closed.iter_rows_until(YEAR_2001_US - 1), _TIMESTAMP_RESET_CHUNK_SIZE)
        ):
            for row in rows:
                self.directory.set_time(self.files.get_name_for_row(row), now_us)
            self.index = self.index.apply_changes(
                [(None, closed_index.replace_timestamp(row, now_us)) for row in rows], rows
            )

    def _save_hints(self) -> JobGenerator[None]:
        self.index.closed.freeze()
        yield from self._hints.save(self.directory, self.index.closed)

    def _scan_directory(self) -> list[str]:
        loader = EntryLoader(self.directory, self.timing, self._progress_tracker)
        index = loader.build_index()
        self.directory.problems.raise_if_damaged()
        self.index = index
        self.files = EntryFiles(self.directory, loader.case_variants)
        self._hints = loader.hints
        return loader.non_entry_names

    def _load_state(self, names: list[str]) -> None:
        self._may_have_invalid_timestamps = True
        now_us = self.read_now_us()
        self.health = StorageHealth(self.timing)
        self.schedule = Schedule(
            self.index.iter_unfinished_records(*UNFINISHED_STATES),
            now_us,
            self.overtake_parked,
            self.health.starts,
            self.timing,
        )
        self._set_paused(PAUSE_NAME in names)
        if self.is_paused:
            self.directory.check_file(PAUSE_NAME)
        self.workers_lock = self._exit_stack.enter_context(
            closing(WorkersLock(self.directory, self.schedule, self.timing))
        )
        self.status_file = StatusFile(self.directory, self.timing)
        self._exit_stack.callback(self.status_file.release)
        if WORKERS_LOCK_NAME in names:  # Otherwise `attach_workers` creates the lock file.
            self.directory.check_file(WORKERS_LOCK_NAME)
            self.workers_lock.acquire()
        self._publish_backlog()
        self.manual_starts = {}
        self.spool = SpoolDirectory(self.directory, self.timing)
        # Opening `incoming/` raises `UnsafePathError` if it is not private.
        with suppress(OSError), self.spool.open_for_writing():
            pass
        # Use a weak proxy of `self`: a reference cycle would keep the tokens of a closed store in memory
        # until the next full garbage collection.
        engine: InboxEngine = weakref.proxy(self)

        def locate_entry(event_id: str) -> IndexItem | None:
            return engine.index.locate_entry(event_id)

        self.spool_consumer = SpoolConsumer(
            self.spool, locate_entry, accept_spooled_record, self.health, self.timing
        )
        self.deferrals = Deferrals(self.spool, self.spool_consumer, self.schedule, locate_entry)
        self._retention = (
            None if self._retention_us is None else Retention(self._retention_us, self.spool, self.timing)
        )

    def _publish_backlog(self) -> None:
        self.backlog = self.schedule.count_backlog()
        head_records = [
            self.index.get_unfinished_record(event_id) for _, _, event_id in self.schedule.ready.get_heads()
        ]
        self.oldest_ready_us = min(
            (record.due_us or record.updated_us for record in head_records if record), default=None
        )
        if self.health.starts.error:
            self.health.starts.publish_error()

    def _run_recovery(self) -> JobGenerator[None]:
        if self._ingests_at_open:
            yield from self.spool_consumer.ingest_at_open()
        # Save the hints immediately, so that the next open is fast even if the process is killed soon.
        if self._hints.is_stale(self.index.closed):
            yield from self._save_hints()
        counts_by_state = self.index.count_by_state()
        counts_text = ", ".join(f"{entry_count} {state}" for state, entry_count in counts_by_state.items())
        log(
            INFO,
            "opened the inbox in %s: %d entries (%s)",
            quote_for_shell(self.path),
            sum(counts_by_state.values()),
            counts_text,
        )

    def _replace_files(self, batch: InboxBatch) -> tuple[list[WrittenEntry], dict[str, Exception]]:
        """Write `batch.changed`. Return the written entries, and the write errors by event id."""
        get_file_name = self.files.get_name_for_id
        records_by_name = dict(zip(map(get_file_name, batch.changed), batch.changed.values(), strict=True))
        depends_on: dict[str, list[str]] = {}
        errors_by_name: dict[str, Exception] = {}
        for event_id, dependency_ids in batch.depends_on.items():
            depends_on[get_file_name(event_id)] = list(map(get_file_name, dependency_ids))
        for event_id, error in (
            self.spool.remove_event_temporaries(batch.erased_ids).items() if batch.erased_ids else ()
        ):
            errors_by_name[get_file_name(event_id)] = error

        def iter_new_files() -> Iterator[NewFile]:
            for name, record in records_by_name.items():
                if errors_by_name and (
                    failed_names := errors_by_name.keys() & {name, *depends_on.get(name, ())}
                ):
                    errors_by_name[name] = errors_by_name[failed_names.pop()]
                    continue
                try:
                    yield name, encode_in_parts(record), record.updated_us
                except ValueError:
                    errors_by_name[name] = create_integer_limit_error()

        errors_by_name.update(
            self.directory.replace_files(
                iter_new_files(), depends_on, flush_between=bool(batch.last_spooled_id_by_run)
            )
        )
        errors_by_id = (
            {records_by_name.pop(name).event_id: error for name, error in errors_by_name.items()}
            if errors_by_name
            else {}
        )
        closed_names = [name for name, record in records_by_name.items() if record.state == CLOSED]
        file_versions = self.directory.read_versions(closed_names) if closed_names else {}
        written_entries: list[WrittenEntry] = []
        for name, record in records_by_name.items():
            row = (
                closed_index.pack_row(record, name, file_versions.get(name))
                if record.state == CLOSED
                else None
            )
            if row and name in file_versions:
                self._hints.add(row, file_versions[name])
            written_entries.append((record, row))
        return written_entries, errors_by_id

    def _remove_expired_entries(self, batch: InboxBatch, retention: Retention) -> list[bytes]:
        if not self.clock.is_steady():
            return []
        if not (
            expired_rows := retention.select_expired_rows(self.index.closed, batch.now_us, batch.changed)
        ):
            return []
        removed_rows, error = self._remove_entry_files(expired_rows)
        if error:
            retention.record_failure(expired_rows[-1], error)
        return removed_rows

    def _remove_entry_files(self, rows: Iterable[bytes]) -> tuple[list[bytes], OSError | None]:
        """Delete the files of `rows`. Return the deleted rows, and the first error or `None`."""
        rows_by_name = {self.files.get_name_for_row(row): row for row in rows}
        errors_by_name = self.directory.remove_files(rows_by_name)
        return [row for name, row in rows_by_name.items() if name not in errors_by_name], next(
            iter(errors_by_name.values()), None
        )

    def _publish_changes(self, written_entries: list[WrittenEntry], removed_rows: list[bytes]) -> None:
        """Flush `directory`, and only then update `index`, so that readers see only durable changes."""
        if written_entries or removed_rows:
            self.directory.fsync()
        self.directory.verify_lock_file()
        self.index = self.index.apply_changes(written_entries, removed_rows)
