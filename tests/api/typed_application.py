"""Input for `mypy --strict`, which also fails if a line with `type: ignore` has no type error."""

from datetime import timedelta
from typing import Any

from inboxstore import AsyncInboxStore, AsyncWorkers, EntryState, InboxEntry, InboxStore, Workers


def compute_backoff(failures: int, error: BaseException) -> timedelta | None:
    return None if isinstance(error, KeyError) else timedelta(seconds=failures)


def handle_entry(entry: InboxEntry) -> None:
    print(entry.envelope["items"], entry.failures + 1, entry.due_at and entry.due_at.year)


async def handle_entry_async(entry: InboxEntry) -> None:
    handle_entry(entry)


def run_blocking(event: dict[str, Any]) -> int:
    with (
        InboxStore("inbox", lock_timeout=5) as inbox,
        Workers(inbox, handle_entry, retries=8, backoff=compute_backoff) as workers,
    ):
        entry = inbox.accept(InboxEntry.from_event(event, run_id=1, token="opaque"))
        inbox.set_state(entry.event_id, "closed", expect=EntryState.STARTED)
        inbox.set_state(entry.event_id, "colsed")  # type: ignore[arg-type]
        InboxEntry.from_event(event, runid=1)  # type: ignore[call-arg]
        Workers(inbox, handle_entry)  # type: ignore[call-arg]
        workers.wait()
        return inbox.counts()["accepted"] + inbox.counts()[EntryState.WAITING]


async def run_async() -> int:
    async with (
        AsyncInboxStore("inbox") as inbox,
        AsyncWorkers(inbox, handle_entry_async, retries=0) as workers,
    ):
        await inbox.in_states("wiating")  # type: ignore[arg-type]
        AsyncWorkers(inbox, handle_entry, retries=0)
        AsyncWorkers(inbox, compute_backoff, retries=0)  # type: ignore[arg-type]
        await workers.drain(timeout=workers.status().longest_running_s)
        AsyncWorkers(inbox, handle_entry_async, retries=0, on_outcome=lambda outcome: outcome.knid)  # type: ignore[attr-defined]
        await workers.wait()
        return (await inbox.counts())["accepted"]
