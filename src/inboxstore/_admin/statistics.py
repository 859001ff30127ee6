"""Computes the output of `stats`: the owner process, entry counts, failure groups and blocked runs."""

import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from .._entries.crashes import is_poison
from .._entries.record import ACCEPTED, STARTED, WAITING, AnyRecord, SortKey, get_sort_key
from .._scheduler.run_order import Blocking, get_blocking
from .._storage.index import UNFINISHED_STATES
from .commands.retry import RetryCommand
from .read_only_store import ReadOnlyStore
from .requests import Request
from .selection import Selection
from .summaries import add_age, summarize_record

_RETRY_PENDING_COMMAND = RetryCommand(Request("retry", selection=Selection(), pending=True), Path())


@dataclass
class FailureGroup:
    """The failed entries that have the same `type`, `last_error` and `state`."""

    type: str
    error: str
    state: str
    first_us: int
    last_us: int
    count: int = 0
    retriable_count: int = 0


class _Aggregator:
    """Aggregates unfinished records into the oldest entries, failure groups and blocked runs."""

    def __init__(self) -> None:
        self._now_us = time.time_ns() // 1000
        self.oldest_by_state: dict[str, AnyRecord] = {}
        self._failure_groups: dict[tuple[str, str, str], FailureGroup] = {}
        self.oldest_unfinished: AnyRecord | None = None
        # run_id -> (`blocks_only_later`, sort key) of the entry that blocks the run. `blocks_only_later` is
        # False for a `started` entry, which also blocks earlier entries.
        self._blockers_by_run: dict[str, tuple[bool, SortKey]] = {}
        self._accepted_keys_by_run: dict[str, list[SortKey]] = defaultdict(list)

    def add_record(self, record: AnyRecord) -> None:
        self.oldest_by_state[record.state] = min(
            self.oldest_by_state.get(record.state, record), record, key=_get_age_sort_key
        )
        self.oldest_unfinished = min(self.oldest_unfinished or record, record, key=_get_unfinished_sort_key)
        if record.failures:
            key = record.type, record.last_error, record.state
            updated_us = record.updated_us
            group = self._failure_groups.get(key) or self._failure_groups.setdefault(
                key, FailureGroup(*key, updated_us, updated_us)
            )
            group.first_us, group.last_us = min(group.first_us, updated_us), max(group.last_us, updated_us)
            group.count += 1
            group.retriable_count += not is_poison(record) and _RETRY_PENDING_COMMAND.is_selected(
                record, self._now_us
            )
        if record.run_id is not None and record.state == ACCEPTED:
            self._accepted_keys_by_run[record.run_id].append(get_sort_key(record))
        blocking = get_blocking(record, overtake_parked=False)
        # `since_us` is set if the entry has failed or was deferred.
        if record.run_id is not None and blocking and record.since_us is not None:
            blocker = blocking is Blocking.LATER_ENTRIES, get_sort_key(record)
            self._blockers_by_run[record.run_id] = min(
                self._blockers_by_run.get(record.run_id, blocker), blocker
            )

    def get_failure_groups(self) -> list[FailureGroup]:
        return sorted(
            self._failure_groups.values(),
            key=lambda group: (-group.count, group.type, group.error, group.state),
        )

    def get_held_runs(self) -> list[dict[str, Any]]:
        blocked_runs = [
            (
                -sum(
                    sort_key > blocker_key or not blocks_only_later
                    for sort_key in self._accepted_keys_by_run.get(run_id, ())
                ),
                run_id,
                blocker_key[2],
            )
            for run_id, (blocks_only_later, blocker_key) in self._blockers_by_run.items()
        ]
        return [
            {"run_id": run_id, "event_id": blocker_id, "held": -negated_count}
            for negated_count, run_id, blocker_id in sorted(blocked_runs)
            if negated_count
        ]


def compute_statistics(store: ReadOnlyStore) -> tuple[dict[str, Any], list[FailureGroup]]:
    """Return the statistics as JSON values, and the failure groups, largest first."""
    aggregator = _Aggregator()
    for record in store.index.iter_unfinished_records(*UNFINISHED_STATES):
        aggregator.add_record(record)
    now_ms = time.time() * 1000
    live_jti_count = sum(now_ms < until_ms for until_ms in store.read_jti_log().rows.iter_expiry_times())
    oldest_summaries = {
        state: add_age(summarize_record(record)) for state, record in aggregator.oldest_by_state.items()
    }
    oldest_unfinished = aggregator.oldest_unfinished
    groups = aggregator.get_failure_groups()
    statistics = {
        "owner": store.read_owner_pid(),
        "paused": store.is_paused(),
        "incoming": store.count_incoming(),
        "counts": {str(state): count for state, count in store.index.count_by_state().items()},
        "oldest": {state: oldest_summaries.get(state) for state in (ACCEPTED, STARTED, WAITING)},
        "oldest_unfinished": oldest_unfinished
        and add_age(summarize_record(oldest_unfinished), counted_from="retrying_since"),
        "failures": [
            {
                "type": group.type,
                "error": group.error,
                "state": group.state,
                "count": group.count,
                "first_at": datetime.fromtimestamp(group.first_us / 1e6, UTC).isoformat(),
                "last_at": datetime.fromtimestamp(group.last_us / 1e6, UTC).isoformat(),
            }
            for group in groups
        ],
        "held_runs": aggregator.get_held_runs(),
        "bytes": store.count_bytes(),
        "live_jtis": live_jti_count,
        "problems": len(store.problems),
    }
    return statistics, groups


def _get_age_sort_key(record: AnyRecord) -> tuple[int, int]:
    return record.updated_us, record.arrival


def _get_unfinished_sort_key(record: AnyRecord) -> tuple[int, int]:
    """Return a sort key that prefers `since_us`, because each retry or deferral resets `updated_us`."""
    return record.updated_us if record.since_us is None else record.since_us, record.arrival
