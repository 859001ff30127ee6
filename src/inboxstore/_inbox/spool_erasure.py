"""Erases the events whose spooled files are still pending after the spool barrier."""

from collections.abc import Collection
from logging import WARNING

from .._base.errors import DamagedStoreError, InboxError, copy_with_message, get_error_reason
from .._base.log import MAX_LOGGED_IDS, log
from .._base.quoting import quote_for_shell
from .._commit.calls import JobGenerator
from .._entries.entry import InboxEntry, unwrap_entry
from .._spool.names import compute_event_key
from .._spool.pending_files import FileState, PendingFiles
from .._spool.spool_directory import SpoolDirectory
from . import operations


def group_names_by_event(pending_files: PendingFiles, event_ids: Collection[str]) -> dict[str, list[str]]:
    """Map each of `event_ids` to the sorted names of its files in `pending_files`, if it has any."""
    ids_by_key = {compute_event_key(event_id): event_id for event_id in event_ids} if pending_files else {}
    names_by_event: dict[str, list[str]] = {}
    for name in sorted(pending_files):
        if event_id := ids_by_key.get(pending_files[name].keys.event or ""):
            names_by_event.setdefault(event_id, []).append(name)
    return names_by_event


def create_pending_error(spool: SpoolDirectory, event_id: str, cause: Exception) -> Exception:
    """Return the error for a call that fails because `cause` prevents the ingestion of `event_id`."""
    message = f"event {event_id!r} has a file in {quote_for_shell(spool.path)} that cannot be ingested"
    message = f"{message}: {get_error_reason(cause)}"
    return (
        copy_with_message(cause, message)
        if isinstance(cause, (OSError, InboxError))
        else DamagedStoreError(message)
    )


def find_erase_errors(
    spool: SpoolDirectory, pending_files: PendingFiles, event_ids: Collection[str]
) -> dict[str, Exception]:
    """Return an error for each of `event_ids` that has a pending file which `erase` cannot delete."""
    return {
        event_id: create_pending_error(spool, event_id, pending_files[name].error)
        for event_id, names in group_names_by_event(pending_files, event_ids).items()
        for name in names
        if not pending_files[name].is_erasable()
    }


def erase_pending_files(
    spool: SpoolDirectory, pending_files: PendingFiles, event_ids: Collection[str]
) -> JobGenerator[dict[str, Exception]]:
    """Delete the `UNREADABLE` and `HELD` files of `event_ids`, and return the errors by event id.

    An unknown event is first stored as an erased entry, so that a redelivery cannot start it. An erased entry
    is closed, so it cannot violate the order of its run.
    """
    errors = find_erase_errors(spool, pending_files, event_ids)
    for event_id, names in group_names_by_event(pending_files, event_ids).items():
        if event_id in errors:
            continue
        record = next(filter(None, map(spool.read_record, names)), None) or unwrap_entry(
            InboxEntry(event_id, {})
        )
        yield [write := operations.add_and_erase_entry(record._replace(deliveries=len(names)))]
        if error := write.error or next(iter(spool.remove(names).values()), None):
            errors[event_id] = create_pending_error(spool, event_id, error)
        yield None
    return errors


def log_skipped_files(
    spool: SpoolDirectory, pending_files: PendingFiles, erased_ids: Collection[str]
) -> list[str]:
    """Log and return the names of `UNREADABLE` files that `erase` skips. They may contain erased data."""
    erased_keys = set(map(compute_event_key, erased_ids)) if pending_files else set()
    names = sorted(
        name
        for name, file in pending_files.items()
        if file.state is FileState.UNREADABLE and file.keys.event not in erased_keys
    )
    if names:
        template = "erase skips unreadable spooled files in %s (count: %d), including %r"
        log(WARNING, template, quote_for_shell(spool.path), len(names), names[:MAX_LOGGED_IDS])
    return names
