"""The command `set-state`."""

from ..._base.errors import StateConflictError
from ..._commit.calls import JobGenerator
from ..._entries import transitions
from ..._entries.record import ACCEPTED, CLOSED, STARTED, AnyRecord, Record
from ..._inbox.admin_interface import AdminInterface
from ..._inbox.jobs import SpoolBarrier
from ..._inbox.transaction import InboxBatch
from ..summaries import summarize_record
from .command import OnProgress, Response
from .entry_command import EntryCommand, reject_erased_entry


class SetStateCommand(EntryCommand):
    """Sets the state of the single entry in `request.event_ids` to `request.state`."""

    def check_entry(self, record: AnyRecord, now_us: int) -> None:
        if self.request.state != CLOSED:
            reject_erased_entry(record)

    def change_entry(self, batch: InboxBatch, stored_record: AnyRecord) -> Record:
        record = batch.replace_entry(
            stored_record,
            transitions.change_state(batch.load_envelope(stored_record), self.request.state, batch.now_us),
        )
        if record.state == STARTED != stored_record.state:
            batch.manual_starts[record.event_id] = "operator"
        return record

    def execute(
        self, inbox: AdminInterface, on_progress: OnProgress, barrier: SpoolBarrier
    ) -> JobGenerator[Response]:
        event_ids = yield from self.check_named_events(inbox, barrier.pending_files)
        for event_id in event_ids:
            self._reject_manually_started_entry(inbox, event_id)
        yield (writes := list(map(self.create_write, event_ids)))
        return {"summaries": [summarize_record(write.get_result()) for write in writes]}

    def _reject_manually_started_entry(self, inbox: AdminInterface, event_id: str) -> None:
        """Raise `StateConflictError` if the request would requeue an entry that the application started.

        Unlike an entry started by a worker, such an entry has no lease, so it could run twice concurrently.
        """
        if self.request.state == ACCEPTED and inbox.is_started_by_application(event_id):
            raise StateConflictError(
                f"the owner process may still be processing event {event_id!r}, so it could run twice "
                "concurrently. If its processing has finished, set its state to waiting and then retry it"
            )
