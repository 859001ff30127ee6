"""The commands that write files. All except `repair` work while an owner process has the inbox open."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

from .._admin import client
from .._admin.backup import create_backup
from .._admin.commands import registry
from .._admin.commands.command import Response
from .._admin.read_only_store import ReadOnlyStore, require_store
from .._admin.repair import repair_store
from .._admin.requests import Request
from .._admin.selection import Selection
from .._admin.summaries import add_age
from .._base.quoting import quote_for_shell
from .._base.validation import check_age
from .._layout.names import INCOMING_NAME
from .report import Report
from .terminal import Progress, print_error, track_progress


def run_set_state(directory: Path, event_id: str, state: str, fix_permissions: bool) -> Report:
    [summary] = _submit_request(directory, Request("set-state", [event_id], state=state), fix_permissions)[
        "summaries"
    ]
    return Report(add_age(summary), [f"{event_id} is now {state}"])


def run_pause(directory: Path, fix_permissions: bool) -> Report:
    response = _submit_request(directory, Request("pause"), fix_permissions)
    return Report(response, ["paused: events are still accepted, and running handlers finish"])


def run_resume(directory: Path, fix_permissions: bool) -> Report:
    response = _submit_request(directory, Request("resume"), fix_permissions)
    return Report(
        response, ["still paused: a later pause request took precedence" if response["paused"] else "resumed"]
    )


def run_prune(directory: Path, older_than: timedelta, dry_run: bool, fix_permissions: bool) -> Report:
    response = _submit_request(
        directory, Request("prune", age_us=check_age("--older-than", older_than)), fix_permissions, dry_run
    )
    warning = response.pop("warning", None)
    if dry_run:
        lines = [f"closed entries that would be deleted: {response['pruned']}"]
        return Report(response | {"dry_run": True}, lines, warning)
    return Report(response, [f"closed entries deleted: {response['pruned']}"])


def run_retry(
    directory: Path,
    event_ids: list[str],
    selection: Selection,
    pending: bool,
    dry_run: bool,
    fix_permissions: bool,
) -> Report:
    request = Request("retry", event_ids, None if event_ids else selection, pending)
    return _change_entries(directory, request, "retried", dry_run, fix_permissions)


def run_erase(
    directory: Path, event_ids: list[str], selection: Selection, dry_run: bool, fix_permissions: bool
) -> Report:
    request = Request("erase", event_ids, None if event_ids else selection)
    return _change_entries(directory, request, "erased", dry_run, fix_permissions)


def run_repair(directory: Path, fix_permissions: bool) -> Report:
    require_store(directory)
    repairs = repair_store(directory, fix_permissions, track_progress)
    lines = []
    for file, reason, moved_to, forgotten in repairs:
        lines += [f"{file}: {reason}", *[f"  moved to {moved_to}"] * bool(moved_to)]
        lines.append(f"  forgotten: {forgotten}")
    return Report({"repaired": [repair._asdict() for repair in repairs]}, lines or ["no damaged files"])


def run_backup(directory: Path, target: Path) -> Report:
    with _open_observer() as observer:
        counts, skip_reasons = create_backup(directory, target, observer)
    summary_line = (
        f"copied {counts['entries']:,} entries, {counts['incoming']:,} spooled files and "
        f"{counts['jtis']:,} jtis to {quote_for_shell(target)}"
    )
    warning = skip_reasons and (
        f"skipped files in {INCOMING_NAME}/: {len(skip_reasons)}. First reason: {skip_reasons[0]}"
    )
    return Report({"directory": str(target), **counts}, [summary_line], warning or None)


@contextmanager
def _open_observer() -> Iterator[client.Observer]:
    with closing(Progress()) as progress:
        yield client.Observer(track_progress, progress.show, print_error)


def _submit_request(
    directory: Path, request: Request, fix_permissions: bool, dry_run: bool = False
) -> Response:
    if dry_run:
        with closing(ReadOnlyStore(directory, track_progress)) as store:
            return registry.preview_request(store, request) | {"warning": store.get_warning()}
    with _open_observer() as observer:
        return client.send_request(directory, request, observer, fix_permissions)


def _change_entries(
    directory: Path, request: Request, verb: str, dry_run: bool, fix_permissions: bool
) -> Report:
    response = _submit_request(directory, request, fix_permissions, dry_run)
    changed_ids = response["changed"]
    skip_reasons = response["passed_over"]
    data = {verb: changed_ids}
    lines = [f"events {verb}: {len(changed_ids)}"]
    warning = response.get("warning")
    if dry_run:
        data["dry_run"] = True
        lines = [*changed_ids, f"events that would be {verb}: {len(changed_ids)}"]
    if skipped_names := response.get("unreadable"):
        warning = (
            f"skipped unreadable files in {INCOMING_NAME}/: {len(skipped_names)}, such as "
            f"{skipped_names[0]}. `inboxstore check {quote_for_shell(directory)}` lists them"
        )
    if skip_reasons:
        data["passed_over"] = skip_reasons
        warning = "; ".join(
            filter(None, [f"skipped events: {len(skip_reasons)}. First reason: {skip_reasons[0]}", warning])
        )
    elif request.command == "retry" and not changed_ids and (parked_count := response.get("parked")):
        data["left_out"] = parked_count
        lines.append(f"parked events that the filters excluded: {parked_count}")
    return Report(data, lines, warning)
