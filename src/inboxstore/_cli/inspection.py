"""The commands `list`, `show`, `status` and `check`, which are read-only."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from .._admin.health_check import read_status_report
from .._admin.read_only_store import ReadOnlyStore
from .._admin.selection import Selection
from .._admin.summaries import add_age, summarize_record
from .._base.errors import UnsafePathError
from .._base.quoting import quote_for_shell
from .._entries.entry import wrap_record
from .._fs.problems import Problem
from .report import Report
from .terminal import format_age, format_table, track_progress


def run_list(directory: Path, selection: Selection, limit: int | None) -> Report:
    """Return a `Report` that reads entries lazily during printing, as the entries may not fit in memory."""
    warnings: list[str | None] = []

    def iter_summaries() -> Iterator[dict[str, Any]]:
        with closing(ReadOnlyStore(directory, track_progress)) as store:
            for record in islice(
                store.find_records(selection), None if limit is None else min(limit, sys.maxsize)
            ):
                yield add_age(summarize_record(record))
            warnings.append(store.get_warning())

    get_leading_columns = itemgetter("event_id", "state", "seq", "type", "run_id", "deliveries")
    rows = (
        (
            *get_leading_columns(summary),
            format_age(summary["age_s"]),
            summary["failures"],
            _format_due_time(summary["due_at"]),
            summary["last_error"],
        )
        for summary in iter_summaries()
    )
    column_titles = "ID", "STATE", "SEQ", "TYPE", "RUN", "DELIVERIES", "AGE", "FAILURES", "DUE", "ERROR"
    return Report(
        iter_summaries(),
        format_table(chain([column_titles], rows)),
        lambda: warnings[0] if warnings else None,
    )


def run_show(directory: Path, event_id: str, envelope: bool) -> Report:
    with closing(ReadOnlyStore(directory)) as store:
        name, record = store.require_entry(event_id)
    entry = wrap_record(record)
    data = add_age(summarize_record(record))
    data.update(file=name, has_token=bool(entry.token), token_iat=entry.token_iat, token_jti=entry.token_jti)
    lines = list(
        format_table(
            [("age", format_age(value)) if key == "age_s" else (key, value) for key, value in data.items()]
        )
    )
    if envelope:
        data["envelope"] = entry.envelope
        lines += f"envelope    {json.dumps(data['envelope'], indent=2, ensure_ascii=False)}".split("\n")
    return Report(data, lines, store.get_warning(checks_store_exists=False))


def run_status(directory: Path) -> Report:
    workers_status, unknown_members = read_status_report(directory)
    data = vars(workers_status)
    display_values = {
        name: round(value, 1) if isinstance(value, float) else value for name, value in data.items()
    }
    display_values |= {"paused": "yes" if data["paused"] else "no"} | dict.fromkeys(unknown_members)
    return Report(data, format_table(display_values.items()), status=1 if data["problem"] else 0)


def run_check(directory: Path) -> Report:
    try:
        with closing(ReadOnlyStore(directory, track_progress)) as store:
            entry_count, notes = store.check_files()
        problems = sorted(store.problems)
    except UnsafePathError as error:
        entry_count, problems, notes = 0, [Problem(".", "unsafe", str(error))], []
    lines = [f"{file}: {kind}: {reason}" for file, kind, reason in problems]
    lines += [f"note: {note}" for note in notes]
    lines.append(f"readable entries: {entry_count}, problems: {len(problems)}")
    if any(problem.kind == "damaged" for problem in problems):
        lines.append(
            "Restore the damaged files, or quarantine them with "
            f"`inboxstore repair {quote_for_shell(directory)}`"
        )
    if any(problem.kind == "clock" for problem in problems):
        lines.append(
            "If the clock is correct, clear the lockout with "
            f"`inboxstore repair {quote_for_shell(directory)}`. "
            "Tokens that were pruned early can then be replayed until they expire"
        )
    data = {"entries": entry_count, "problems": [problem._asdict() for problem in problems], "notes": notes}
    return Report(data, lines, status=1 if problems else 0)


def _format_due_time(due_at: str | None) -> str | None:
    return due_at and datetime.fromisoformat(due_at).isoformat(timespec="seconds")
