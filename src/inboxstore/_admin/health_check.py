"""Reads the workers' status from another process, for `InboxClient.status` and the command `status`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .._base.errors import InboxError
from .._base.json_bytes import DecodeError
from .._base.quoting import quote_for_shell
from .._layout.names import INCOMING_NAME
from .._liveness.status_file import EMPTY_STATUS, WorkersStatus, read_status
from .read_only_store import ReadOnlyStore

_NUMERIC_MEMBERS = frozenset(
    name for name, value in vars(EMPTY_STATUS).items() if type(value) in (int, float)
)


class StatusReport(NamedTuple):
    """The workers' status, and the names of the `status` attributes whose values are placeholders."""

    status: WorkersStatus
    unknown_members: frozenset[str]


def read_status_report(path: Path) -> StatusReport:
    """Return the status of the owner's workers. A read error is reported in `status.problem`."""
    try:
        with closing(ReadOnlyStore(path)) as store:
            return _read_report(store)
    except (InboxError, OSError, DecodeError) as error:
        status = replace(EMPTY_STATUS, problem=f"the status cannot be read: {error}")
        return StatusReport(status, _NUMERIC_MEMBERS | {"paused"})


def _read_report(store: ReadOnlyStore) -> StatusReport:
    """Return the status of the owner's workers. If it is unavailable, `status.problem` gives the reason."""
    status_record = read_status(store.directory)
    if status_record and status_record.is_current:
        return StatusReport(
            replace(status_record.status, paused=store.is_paused()), unknown_members=frozenset()
        )
    status = (
        status_record.status
        if status_record
        else replace(EMPTY_STATUS, problem=_explain_missing_workers(store))
    )
    status = replace(status, paused=store.is_paused(), incoming=store.count_incoming())
    is_spool_counted = store.is_store() and not any(
        problem.file == INCOMING_NAME for problem in store.problems
    )
    return StatusReport(status, _NUMERIC_MEMBERS - {"incoming"} if is_spool_counted else _NUMERIC_MEMBERS)


def _explain_missing_workers(store: ReadOnlyStore) -> str:
    if not store.is_store():
        return store.describe_missing_store()
    if (owner_pid := store.read_owner_pid()) is None:
        return f"no process has the inbox in {quote_for_shell(store.directory.path)} open"
    return f"process {owner_pid or 'unknown'} has the inbox open, but no workers are running in it"
