"""The command `stats` and its human-readable output."""

import re
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from .._admin.read_only_store import ReadOnlyStore
from .._admin.statistics import FailureGroup, compute_statistics
from .._base.quoting import quote_for_shell
from .._entries.record import ACCEPTED
from .report import Report
from .terminal import format_age, format_table, track_progress, truncate_text

_MAX_ROWS = 10
_INVALID_ARGUMENT_PATTERN = re.compile("[\0\ud800-\udfff]")


def run_stats(directory: Path) -> Report:
    with closing(ReadOnlyStore(directory, track_progress)) as store:
        store.require_store()
        data, groups = compute_statistics(store)
        return Report(data, _format_statistics(directory, data, groups), store.get_warning())


def _format_statistics(directory: Path, data: dict[str, Any], groups: list[FailureGroup]) -> Iterator[str]:
    owner_pid = data["owner"]
    held_runs = data["held_runs"]
    rows: list[tuple[str, object]] = [
        (
            "owner process",
            "not running" if owner_pid is None else f"running with pid {owner_pid or 'unknown'}",
        ),
        (
            "paused",
            f"yes, until `inboxstore resume {quote_for_shell(directory)}`" if data["paused"] else "no",
        ),
        ("incoming", data["incoming"]),
        *data["counts"].items(),
    ]
    oldest_by_label = {f"oldest {state}": summary for state, summary in data["oldest"].items()}
    for label, summary in (oldest_by_label | {"oldest overall": data["oldest_unfinished"]}).items():
        rows.append((label, summary and f"{summary['event_id']} ({format_age(summary['age_s'])})"))
    yield from format_table([*rows, ("bytes", f"{data['bytes']:,}"), ("live jtis", data["live_jtis"])])
    yield from _format_section(
        "Most frequent failures",
        ("COUNT", "STATE", "FIRST", "LAST", "TYPE", "ERROR"),
        [
            (
                group.count,
                group.state,
                _format_time_ago(group.first_us),
                _format_time_ago(group.last_us),
                truncate_text(group.type),
                truncate_text(group.error),
            )
            for group in groups
        ],
    )
    yield from _format_section(
        "Runs blocked by a parked, retrying or deferred event",
        ("HELD", "RUN", "BLOCKED BY"),
        [(run["held"], truncate_text(run["run_id"]), run["event_id"]) for run in held_runs],
    )
    if (
        largest_group := max(groups, key=lambda group: group.retriable_count, default=None)
    ) and largest_group.retriable_count:
        yield from ("", *_format_retry_hint(directory, largest_group, groups))


def _format_section(title: str, columns: tuple[str, ...], rows: list[tuple[object, ...]]) -> Iterator[str]:
    if rows:
        yield from ("", f"{title}:", *format_table([columns, *rows[:_MAX_ROWS]]))
    if len(rows) > _MAX_ROWS:
        yield f"and {len(rows) - _MAX_ROWS:,} more, which --json lists"


def _format_retry_hint(directory: Path, group: FailureGroup, groups: list[FailureGroup]) -> Iterator[str]:
    """Yield a heading, and the `retry` command line for `group`.

    The heading includes the number of events in other `groups` that the command's filters also match.
    """
    types = [] if _INVALID_ARGUMENT_PATTERN.search(group.type) else [group.type]
    error_substring = max(_INVALID_ARGUMENT_PATTERN.split(group.error), key=len)
    other_event_count = sum(
        other_group.retriable_count
        for other_group in groups
        if other_group is not group
        and other_group.state == group.state
        and error_substring in other_group.error
        and types in ([], [other_group.type])
    )
    other_events_clause = (
        f", and {other_event_count:,} more events that its filters match" if other_event_count else ""
    )
    yield f"After the cause is fixed, this command retries the largest group{other_events_clause}:"
    # Join each option and its value with `=`, or a value that starts with a dash would be parsed as an
    # option.
    options = [f"--type={quote_for_shell(event_type)}" for event_type in types] + [
        f"--error={quote_for_shell(error_substring)}"
    ] * bool(error_substring)
    options += ["--state=accepted", "--pending"] * (group.state == ACCEPTED)
    yield " ".join(["inboxstore", "retry", quote_for_shell(directory), *(options or ["--all"])])


def _format_time_ago(time_us: int) -> str:
    return f"{format_age(time.time() - time_us / 1e6)} ago"
