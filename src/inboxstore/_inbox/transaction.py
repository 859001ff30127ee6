"""The transaction of a batch: the inbox's state including the batch's uncommitted changes."""

import math
from collections.abc import Callable
from typing import Literal

from .._base.errors import create_unknown_event_error
from .._base.real_time import monotonic
from .._commit.batch import Batch
from .._entries import transitions
from .._entries.record import (
    CLOSED,
    STARTED,
    AnyRecord,
    Record,
    as_record,
    is_loaded,
    replace_envelope,
    replace_state_fields,
)
from .._scheduler.schedule import Schedule
from .._scheduler.suspensions import SuspensionReason
from .._storage.entry_files import READ_ERRORS, EntryFiles
from .._storage.index import Index

_MIN_SLEEP_S = 0.002  # Prevents a busy loop in the writer thread if the clock stops just before a due time.
# Limits on skipping entries that cannot start, so that `find_next_startable` does not delay the batch.
_MAX_SKIPPED_ENTRIES = 256
_MAX_SKIP_DURATION_S = 0.05

# event_id -> the actor that set the entry to `started` since the inbox was opened, excluding the workers.
# Recovery must not treat these entries as interrupted by a crash.
type ManualStarts = dict[str, Literal["application", "operator"]]


class InboxBatch(Batch[Record]):
    """The transaction that the callbacks in `operations.py` read and modify."""

    def __init__(
        self, index: Index, files: EntryFiles, schedule: Schedule, manual_starts: ManualStarts, now_us: int
    ) -> None:
        super().__init__()
        self._index = index
        self._files = files
        # event_id -> row, for the closed entries that callbacks have read.
        self.closed_rows: dict[str, bytes] = {}
        self.schedule = schedule
        self.manual_starts = manual_starts
        self.now_us = now_us
        # event_id -> the ids of the entries that must be written successfully before `event_id`.
        self.depends_on: dict[str, list[str]] = {}
        # run_id -> the event id of the run's last new entry from `incoming/`.
        self.last_spooled_id_by_run: dict[str, str] = {}
        self.erased_ids: set[str] = set()
        self.redelivered_parked_ids: list[str] = []
        # (stored record, redelivered record) pairs whose envelopes differ.
        self.conflicting_redeliveries: list[tuple[Record, Record]] = []
        self._last_arrival = index.last_arrival
        self._removed_manual_starts: ManualStarts = {}
        # run_id -> event ids whose change in this batch may unblock the run.
        self._unblocking_ids_by_run: dict[str, list[str]] = {}
        schedule.advance_clock(now_us)

    def find(self, key: str) -> Record | None:
        """Return the latest record of the event id `key` with its envelope, or `None`.

        Raises one of `READ_ERRORS` if the entry file is needed and cannot be read.
        """
        record = self.find_metadata(key)
        return record and self.load_envelope(record)

    def find_metadata(self, event_id: str) -> AnyRecord | None:
        """Return the latest record of `event_id`, or `None`.

        The file of an unfinished entry is never read, so the envelope may be uncached.
        """
        self._keys_read.append(event_id)
        if record := self.changed.get(event_id):
            return record
        if (item := self._index.locate_entry(event_id)) is None:
            return None
        if isinstance(item, tuple):
            return as_record(item)
        self.closed_rows[event_id] = item
        return self._files.load_record(item)

    def load_envelope(self, record: AnyRecord) -> Record:
        """Return `record`, a result of `find_metadata`, with its envelope loaded."""
        return record if is_loaded(record) else self._files.load_record(record)

    def find_with_known_envelope(self, known_record: AnyRecord) -> Record | None:
        """Return the latest version of `known_record`, reusing its envelope to avoid reading the file.

        `known_record.envelope` is still valid, because only `erase` changes an envelope, and `erase` also
        closes the entry.
        """
        record = self.find_metadata(known_record.event_id)
        if record is None or is_loaded(record):
            return record
        if is_loaded(known_record) and known_record.arrival == record.arrival:
            return replace_envelope(record, known_record.envelope)
        return self._files.load_record(record)

    def contains(self, event_id: str) -> bool:
        """Return whether `event_id` is stored, without reading a file."""
        self._keys_read.append(event_id)
        return event_id in self.changed or self._index.locate_entry(event_id) is not None

    def require_record(self, event_id: str) -> Record:
        """Return `find(event_id)`, or raise `UnknownEventError` if the event is not stored."""
        return self.load_envelope(self.require_metadata(event_id))

    def require_metadata(self, event_id: str) -> AnyRecord:
        """Return `find_metadata(event_id)`, or raise `UnknownEventError` if the event is not stored."""
        if record := self.find_metadata(event_id):
            return record
        raise create_unknown_event_error(event_id)

    def erase_entry(self, stored_record: AnyRecord) -> Record:
        """Erase the entry whose latest version is `stored_record`.

        The commit also deletes the event's temporary files in `incoming/`.
        """
        return self.replace_entry(stored_record, transitions.erase_entry(stored_record, self.now_us))

    def insert_entry(self, record: Record) -> Record:
        """Add `record` as a new entry with the next `arrival`. Failures from another store are cleared."""
        self._last_arrival += 1
        new_record = replace_state_fields(record, record.state, self._last_arrival, self.now_us)
        return self.replace_entry(
            None, new_record if new_record.since_us is None else transitions.clear_failures(new_record)
        )

    def replace_entry(self, previous_record: AnyRecord | None, new_record: Record) -> Record:
        """Replace `previous_record`, the latest version, with `new_record`. Return the stored record."""
        # Retention measures the age of a closed entry from its last write.
        if new_record.state == CLOSED and new_record.updated_us != self.now_us:
            new_record = new_record._replace(updated_us=self.now_us)
        if new_record.state != STARTED:
            if new_record.event_id in self.manual_starts:
                self._removed_manual_starts[new_record.event_id] = self.manual_starts.pop(new_record.event_id)
            if new_record.envelope == transitions.ERASED_ENVELOPE and transitions.is_erased(new_record):
                self.erased_ids.add(new_record.event_id)
            if (
                previous_record
                and new_record.run_id is not None
                and (
                    previous_record.state != new_record.state
                    or previous_record.failures != new_record.failures
                )
            ):
                self._unblocking_ids_by_run.setdefault(new_record.run_id, []).append(new_record.event_id)
        self.changed[new_record.event_id] = new_record
        self.schedule.update_entry(previous_record, new_record)
        return new_record

    def find_next_startable(self, peek_next_id: Callable[[], str | None]) -> Record | None:
        """Return the record of the first event id from `peek_next_id` that can start, or `None`.

        If no entry can start, `wake_at` is set to the time of the next attempt.
        """
        if self.schedule.suspensions.inbox_reasons:
            return None
        deadline = math.inf
        for _ in range(_MAX_SKIPPED_ENTRIES):
            if not (event_id := peek_next_id()):
                self._schedule_wakeup()
                return None
            if self.schedule.suspensions.erase_predicates and self._is_being_erased(event_id):
                self.schedule.suspend_entry(event_id, SuspensionReason.BEING_ERASED)
                continue
            try:
                return self.require_record(event_id)
            except READ_ERRORS as error:  # `EntryFiles` logs the error. Other entries must still start.
                self.schedule.record_start_failure(event_id, error)
                self.schedule.suspend_entry(event_id, SuspensionReason.UNREADABLE)
            if monotonic() >= (deadline := min(deadline, monotonic() + _MAX_SKIP_DURATION_S)):
                break
        self.wake_at = 0
        return None

    def start_entry(self, record: Record, *, one_per_run: bool) -> Record:
        """Change the state of `record` from `accepted` to `started`."""
        # If the change that unblocked the run cannot be written, `record` must not start either.
        if one_per_run and record.run_id in self._unblocking_ids_by_run:
            dependency_ids = [
                event_id
                for event_id in self._unblocking_ids_by_run[record.run_id]
                if event_id != record.event_id
            ]
            self.depends_on.setdefault(record.event_id, []).extend(dependency_ids)
        return self.replace_entry(record, transitions.change_state(record, STARTED, self.now_us))

    def _is_being_erased(self, event_id: str) -> bool:
        record = self.changed.get(event_id) or self._index.get_unfinished_record(event_id)
        return record is not None and any(
            predicate(record) for predicate in self.schedule.suspensions.erase_predicates
        )

    def _schedule_wakeup(self) -> None:
        if (delay_s := self.schedule.get_seconds_until_due()) is not None:
            self.wake_at = min(self.wake_at, monotonic() + max(delay_s, _MIN_SLEEP_S))

    def roll_back_entry(self, event_id: str) -> None:
        """Revert the change of `event_id` in `schedule` and `manual_starts` after its write failed."""
        # `durable_record` is `None` for a closed entry, which `schedule` treats as absent.
        durable_record = self._index.get_unfinished_record(event_id)
        self.schedule.update_entry(self.changed.pop(event_id), durable_record)
        if not durable_record or durable_record.state != STARTED:
            self.manual_starts.pop(event_id, None)
        elif event_id in self._removed_manual_starts:
            self.manual_starts[event_id] = self._removed_manual_starts[event_id]
