"""The command `erase`."""

from collections.abc import Callable
from contextlib import suppress

from ..._base.chunks import apply_in_time_slices
from ..._base.errors import UnsafePathError, copy_with_message, get_error_reason
from ..._commit.calls import JobGenerator
from ..._entries.record import AnyRecord, Record, as_record
from ..._entries.transitions import is_erased
from ..._inbox.admin_interface import AdminInterface
from ..._inbox.jobs import SpoolBarrier
from ..._inbox.spool_erasure import (
    erase_pending_files,
    find_erase_errors,
    group_names_by_event,
    log_skipped_files,
)
from ..._inbox.transaction import InboxBatch
from ..._spool.names import compute_event_key, parse_event_key
from ..._spool.pending_files import PendingFiles
from ..._storage.entry_files import READ_ERRORS
from ..._storage.index import IndexItem
from ..read_only_store import ReadOnlyStore
from .command import OnProgress, Response
from .entry_command import EntryCommand


class EraseCommand(EntryCommand):
    """Closes entries, drops their envelopes and tokens, and deletes their files in `incoming/`."""

    def applies_to(self, record: AnyRecord, now_us: int) -> bool:
        return not is_erased(record)

    def check_entry(self, record: AnyRecord, now_us: int) -> None:
        """Accept every `record`: an entry in any state can be erased."""

    def change_entry(self, batch: InboxBatch, stored_record: AnyRecord) -> Record:
        return batch.erase_entry(stored_record)

    def create_suspension(self, inbox: AdminInterface) -> Callable[[AnyRecord], bool]:
        named_ids = set(self.request.event_ids)
        now_us = inbox.read_now_us()
        return lambda record: record.event_id in named_ids or self.is_selected(record, now_us)

    def load_named_entry(self, inbox: AdminInterface, item: IndexItem) -> AnyRecord | None:
        """Skip reading an unfinished entry's file, so that an entry with a damaged file can be erased."""
        return as_record(item) if isinstance(item, tuple) else inbox.load_record(item)

    def check_unstored_events(
        self, inbox: AdminInterface, pending_files: PendingFiles, ingestion_errors: dict[str, Exception]
    ) -> None:
        """Allow unstored events. Raise if a spooled file of `request.event_ids` cannot be deleted."""
        for error in find_erase_errors(inbox.spool, pending_files, self.request.event_ids).values():
            raise error

    def execute(
        self, inbox: AdminInterface, on_progress: OnProgress, barrier: SpoolBarrier
    ) -> JobGenerator[Response]:
        pending_files = barrier.pending_files
        spooled_ids = yield from self._select_pending_ids(inbox, pending_files)
        unstored_ids = [event_id for event_id in spooled_ids if not inbox.locate_entry(event_id)]
        response = yield from super().execute(inbox, on_progress, barrier)
        erased_ids = {*response["changed"], *spooled_ids}
        errors = yield from erase_pending_files(inbox.spool, pending_files, erased_ids)
        skipped_names = log_skipped_files(inbox.spool, pending_files, erased_ids)
        for error in errors.values():
            progress = f"Stored events that were erased: {len(response['changed'])}"
            raise copy_with_message(
                error, f"{get_error_reason(error)}. The spooled file was not deleted. {progress}"
            )
        if self.request.selection:
            # A temporary file may be truncated, so `request.selection` cannot be evaluated for it.
            inbox.spool.remove_all_temporaries()
            changed_ids = list(dict.fromkeys([*response["changed"], *unstored_ids]))
        else:
            changed_ids = self.sort_in_request_order(erased_ids)
        return response | {"changed": changed_ids, "unreadable": skipped_names}

    def preview_named_event(
        self, store: ReadOnlyStore, event_id: str, spooled: AnyRecord | None, now_us: int
    ) -> None:
        event_key = compute_event_key(event_id)
        spool_problems = [problem for problem in store.problems if parse_event_key(problem.file) == event_key]
        for problem in spool_problems:
            if problem.kind == "unsafe":
                raise UnsafePathError(problem.reason)
        if not spool_problems:  # Otherwise the event has an unreadable file, which `execute` deletes.
            super().preview_named_event(store, event_id, spooled, now_us)

    def _select_pending_ids(
        self, inbox: AdminInterface, pending_files: PendingFiles
    ) -> JobGenerator[list[str]]:
        """Return the event ids in `pending_files` that match `request.event_ids` or `request.selection`."""
        if not (selection := self.request.selection):
            return list(group_names_by_event(pending_files, self.request.event_ids))
        selected_ids: dict[str, None] = {}

        def select_file(name: str) -> None:
            if spooled_record := inbox.spool.read_record(name):
                record: AnyRecord = spooled_record._replace(updated_us=inbox.read_now_us())
                if item := inbox.locate_entry(spooled_record.event_id):
                    with suppress(*READ_ERRORS):
                        record = self.load_named_entry(inbox, item) or record
                if selection.matches(record):
                    selected_ids[record.event_id] = None

        yield from apply_in_time_slices(sorted(pending_files), select_file)
        return list(selected_ids)
