"""The base class of the commands that change entries, specified either by id or by a selection."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from ..._base.chunks import apply_in_time_slices, split_into_chunks
from ..._base.errors import (
    InboxError,
    InvalidInputError,
    StateConflictError,
    copy_with_message,
    create_unknown_event_error,
    get_error_reason,
)
from ..._commit.calls import JobGenerator, Write
from ..._entries.record import AnyRecord, Record, SortKey, as_record, get_sort_key
from ..._entries.transitions import is_erased, is_parked
from ..._inbox.admin_interface import AdminInterface
from ..._inbox.jobs import SpoolBarrier
from ..._inbox.spool_erasure import create_pending_error, group_names_by_event
from ..._inbox.transaction import InboxBatch
from ..._spool.pending_files import PendingFiles
from ..._storage.entry_files import READ_ERRORS
from ..._storage.index import IndexItem, estimate_uncached_bytes
from ..read_only_store import ReadOnlyStore
from ..selection import Selection
from .command import Command, OnProgress, Response

_WRITES_PER_CHUNK = 96  # An `accept` call may wait for one chunk, so a chunk must take under 100 ms.


class EntryCommand(Command, ABC):
    """A command that changes entries.

    If one entry in `request.event_ids` is rejected, none is changed. A selection skips rejected entries.
    """

    @abstractmethod
    def check_entry(self, record: AnyRecord, now_us: int) -> None:
        """Raise an `InboxError` if this command must reject `record`."""

    @abstractmethod
    def change_entry(self, batch: InboxBatch, stored_record: AnyRecord) -> Record:
        """Change `stored_record`, which has passed `check_entry`, in `batch`, and return the new record."""

    def applies_to(self, record: AnyRecord, now_us: int) -> bool:
        """Return whether this command would change `record`, given that it matches the filters."""
        return True

    def get_candidate_states(self, selection: Selection) -> Collection[str]:
        """Return the states in which `is_selected` can return True."""
        return selection.get_possible_states()

    def is_selected(self, record: AnyRecord, now_us: int) -> bool:
        """Return whether the request has a selection that matches `record`, and the command applies to it."""
        selection = self.request.selection
        return selection is not None and selection.matches(record) and self.applies_to(record, now_us)

    def load_named_entry(self, inbox: AdminInterface, item: IndexItem) -> AnyRecord | None:
        """Load the record of `item`, so that an unreadable entry file is detected before `change_entry`."""
        return inbox.load_record(item)

    def check_unstored_events(
        self, inbox: AdminInterface, pending_files: PendingFiles, ingestion_errors: dict[str, Exception]
    ) -> None:
        """Raise if `request.event_ids` includes events that are spooled but not stored.

        `ingestion_errors` maps the id of each such event to the error that prevents its ingestion.
        """
        for event_id, error in ingestion_errors.items():
            raise create_pending_error(inbox.spool, event_id, error)

    def execute(
        self, inbox: AdminInterface, on_progress: OnProgress, barrier: SpoolBarrier
    ) -> JobGenerator[Response]:
        changed_ids, skip_reasons = list[str](), list[str]()
        if selection := self.request.selection:
            event_ids, parked_count = yield from self._select_event_ids(inbox, selection, skip_reasons)
        else:
            event_ids, parked_count = (yield from self.check_named_events(inbox, barrier.pending_files)), 0
        # Workers may start a chunk's entries before the next chunk is written, so `event_ids` must be ordered
        # by sort key.
        id_chunks = split_into_chunks(
            event_ids,
            _WRITES_PER_CHUNK,
            lambda event_id: estimate_uncached_bytes(inbox.locate_entry(event_id)),
        )
        for chunk_index, chunk in enumerate(id_chunks):
            if chunk_index:
                on_progress(f"changed {len(changed_ids):,} of {len(event_ids):,} entries")
                yield None
            writes = {event_id: self.create_write(event_id) for event_id in chunk}
            yield list(writes.values())
            changed_ids += [event_id for event_id, write in writes.items() if not write.error]
            skip_reasons += [str(write.error) for write in writes.values() if write.error]
            if error := next((write.error for write in writes.values() if write.is_unwritten), None):
                progress = f"{len(changed_ids)} of {len(event_ids)} events were changed"
                raise copy_with_message(error, f"{get_error_reason(error)}. {progress}")
        if not selection:
            changed_ids = self.sort_in_request_order(set(changed_ids))
        return {"changed": changed_ids, "passed_over": skip_reasons, "parked": parked_count}

    def preview(self, store: ReadOnlyStore, now_us: int) -> Response:
        spooled_records = store.simulate_ingestion(now_us)
        if not (selection := self.request.selection):
            for event_id in self.request.event_ids:
                self.preview_named_event(store, event_id, spooled_records.get(event_id), now_us)
            return {"changed": list(dict.fromkeys(self.request.event_ids)), "passed_over": []}
        changed_ids, skip_reasons, parked_count = list[str](), list[str](), 0
        items = store.index.iter_in_states(self.get_candidate_states(selection))
        for record in store.merge_records(
            items, selection.create_row_filter(include_erased=False), spooled_records
        ):
            parked_count += is_parked(record)
            if self.is_selected(record, now_us):
                try:
                    self.check_entry(record, now_us)
                    changed_ids.append(record.event_id)
                except InboxError as error:
                    skip_reasons.append(str(error))
        return {"changed": changed_ids, "passed_over": skip_reasons, "parked": parked_count}

    def preview_named_event(
        self, store: ReadOnlyStore, event_id: str, spooled: AnyRecord | None, now_us: int
    ) -> None:
        """Raise if `execute` would reject `event_id`. `spooled` is its readable spooled record, if any."""
        self.check_entry(spooled or store.require_entry(event_id)[1], now_us)

    def sort_in_request_order(self, event_ids: Collection[str]) -> list[str]:
        """Return `event_ids` in the order of `request.event_ids`."""
        return [event_id for event_id in dict.fromkeys(self.request.event_ids) if event_id in event_ids]

    def create_write(self, event_id: str) -> Write[InboxBatch, Record]:
        """Return a `Write` that calls `check_entry` and then `change_entry`.

        The check is repeated because the entry may change before the write runs.
        """
        return Write(self._check_and_change_entry, event_id)

    def check_named_events(
        self, inbox: AdminInterface, pending_files: PendingFiles
    ) -> JobGenerator[list[str]]:
        """Return the stored ids in `request.event_ids`, ordered by sort key. Raise if any id is rejected."""
        ingestion_errors = {
            event_id: pending_files[names[0]].error
            for event_id, names in group_names_by_event(pending_files, self.request.event_ids).items()
            if not inbox.locate_entry(event_id)
        }
        self.check_unstored_events(inbox, pending_files, ingestion_errors)
        sort_keys = list[SortKey]()
        now_us = inbox.read_now_us()

        def check_event(event_id: str) -> None:
            if not (
                (item := inbox.locate_entry(event_id)) and (record := self.load_named_entry(inbox, item))
            ):
                raise create_unknown_event_error(event_id)
            self.check_entry(record, now_us)
            sort_keys.append(get_sort_key(record))

        stored_ids = [
            event_id for event_id in dict.fromkeys(self.request.event_ids) if event_id not in ingestion_errors
        ]
        yield from apply_in_time_slices(stored_ids, check_event)
        return [event_id for _, _, event_id in sorted(sort_keys)]

    def _select_event_ids(
        self, inbox: AdminInterface, selection: Selection, skip_reasons: list[str]
    ) -> JobGenerator[tuple[list[str], int]]:
        """Return the ids that match `selection`, ordered by sort key, and the total parked entry count."""
        may_match = selection.create_row_filter(include_erased=False)
        now_us = inbox.read_now_us()
        selected_ids, parked_count = list[str](), 0

        def select_item(item: IndexItem) -> None:
            nonlocal parked_count
            try:
                record = (
                    as_record(item)
                    if isinstance(item, tuple)
                    else may_match(item) and inbox.load_record(item)
                )
            except READ_ERRORS as error:
                skip_reasons.append(str(error))
                return
            if record:
                parked_count += is_parked(record)
                if self.is_selected(record, now_us):
                    selected_ids.append(record.event_id)

        yield from apply_in_time_slices(inbox.iter_items(self.get_candidate_states(selection)), select_item)
        return selected_ids, parked_count

    def _check_and_change_entry(self, batch: InboxBatch, event_id: str) -> Record:
        stored_record = batch.require_metadata(event_id)
        if self.request.selection and not self.is_selected(stored_record, batch.now_us):
            raise StateConflictError(f"event {event_id!r} has changed since it was selected")
        self.check_entry(stored_record, batch.now_us)
        return self.change_entry(batch, stored_record)


def reject_erased_entry(record: AnyRecord) -> None:
    """Raise `InvalidInputError` if `record` is erased, and so has no envelope to pass to a handler."""
    if is_erased(record):
        raise InvalidInputError(
            f"event {record.event_id!r} is closed with an empty envelope, as after erase, so it cannot be run"
        )
