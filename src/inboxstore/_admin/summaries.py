"""The summary of an entry that the commands print."""

import time
from datetime import datetime
from typing import Any

from .._entries.entry import wrap_record
from .._entries.record import AnyRecord


def summarize_record(record: AnyRecord) -> dict[str, Any]:
    """Return the metadata of `record` as JSON values, without its envelope or token."""
    entry = wrap_record(record)
    due_at, retrying_since, updated_at = entry.due_at, entry.retrying_since, entry.updated_at
    return {
        "event_id": record.event_id,
        "state": record.state,
        "seq": record.seq,
        "type": record.type,
        "run_id": record.run_id,
        "deliveries": record.deliveries,
        "failures": record.failures,
        "last_error": entry.last_error,
        "due_at": due_at and due_at.isoformat(),
        "retrying_since": retrying_since and retrying_since.isoformat(),
        "updated_at": updated_at and updated_at.isoformat(),
    }


def add_age(summary: dict[str, Any], counted_from: str = "updated_at") -> dict[str, Any]:
    """Return `summary` with `age_s`: the seconds since `summary[counted_from]`, or else `updated_at`."""
    start_time_s = datetime.fromisoformat(summary[counted_from] or summary["updated_at"]).timestamp()
    return summary | {"age_s": max(0, int(time.time() - start_time_s))}
