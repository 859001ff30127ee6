"""The command `retry`."""

from collections.abc import Collection
from pathlib import Path

from ..._base.errors import StateConflictError
from ..._base.quoting import quote_for_shell
from ..._entries import transitions
from ..._entries.crashes import MAX_CRASHES, is_poison
from ..._entries.record import ACCEPTED, CLOSED, WAITING, AnyRecord, Record
from ..._inbox.transaction import InboxBatch
from ..selection import Selection
from .entry_command import EntryCommand, reject_erased_entry


class RetryCommand(EntryCommand):
    """Makes waiting or closed entries `accepted`. With `request.pending`, also makes delayed entries due."""

    def get_candidate_states(self, selection: Selection) -> Collection[str]:
        return WAITING, ACCEPTED

    def applies_to(self, record: AnyRecord, now_us: int) -> bool:
        return transitions.is_parked(record) or (self.request.pending and _is_delayed(record, now_us))

    def check_entry(self, record: AnyRecord, now_us: int) -> None:
        if self.request.pending and record.state == ACCEPTED:
            return
        event_label = f"event {record.event_id!r}"
        if record.state not in (WAITING, CLOSED):
            hint = _suggest_pending_retry(record, self.path) if _is_delayed(record, now_us) else ""
            raise StateConflictError(
                f"{event_label} is {record.state}, and only a waiting or closed event can be retried{hint}"
            )
        if self.request.selection and is_poison(record):
            raise StateConflictError(
                f"{event_label} was parked after {MAX_CRASHES} consecutive crashes, and may crash the "
                "process again. Specify its id to retry it"
            )
        reject_erased_entry(record)

    def change_entry(self, batch: InboxBatch, stored_record: AnyRecord) -> Record:
        record = batch.load_envelope(stored_record)
        if record.state == ACCEPTED:  # For a delayed entry, clear `due_us` and keep `failures`.
            return batch.replace_entry(stored_record, record._replace(due_us=None))
        return batch.replace_entry(stored_record, transitions.change_state(record, ACCEPTED, batch.now_us))


def _is_delayed(record: AnyRecord, now_us: int) -> bool:
    return record.state == ACCEPTED and (record.due_us or 0) > now_us


def _suggest_pending_retry(record: AnyRecord, path: Path) -> str:
    """Return a hint on how to make the delayed `record` due.

    The hint must include `record.event_id`: without an id, `retry --pending` retries every parked event.
    """
    if not record.event_id.isprintable():  # A command line may be unable to represent the id.
        return ". To make it due now, repeat the command with this id and --pending"
    command = f"inboxstore retry {quote_for_shell(path)} --pending -- {quote_for_shell(record.event_id)}"
    return f". To make it due now, run `{command}`"
