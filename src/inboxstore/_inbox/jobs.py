"""The inbox's jobs, and the spool barrier that precedes them.

A job or a command that changes or selects entries must observe every `put` that returned before it started.
Every job and command therefore uses `run_after_barrier`, except `pause` and the read-only `list-files`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from itertools import filterfalse, islice
from typing import NamedTuple

from .._base.validation import check_age
from .._commit.calls import Job, JobGenerator
from .._entries.record import AnyRecord
from .._spool.pending_files import PendingFiles
from .engine import InboxEngine
from .pruner import PruneRule

_PRUNE_CHUNK_SIZE = 128


class SpoolBarrier(NamedTuple):
    """The result of ingesting the spool, which `run_after_barrier` passes to a `JobCallback`."""

    started_us: int  # The time before ingestion started. The barrier covers every earlier `put`.
    pending_files: PendingFiles  # The files that could not be ingested.


type JobCallback[T] = Callable[[SpoolBarrier], JobGenerator[T]]


def run_after_barrier[T](
    engine: InboxEngine,
    callback: JobCallback[T],
    *,
    should_suspend: Callable[[AnyRecord], bool] | None = None,
    ignores_listing_errors: bool = False,
) -> JobGenerator[T]:
    """Wait for the deferred writes, ingest the spool, and run `callback`. Other calls run between chunks.

    No entry that matches the predicate `should_suspend` starts until `callback` has finished. Raises
    `OSError` or `UnsafePathError` if `incoming/` cannot be listed, unless `ignores_listing_errors` is true.
    """
    with engine.schedule.suspend_for_erase(should_suspend) if should_suspend else nullcontext():
        yield from engine.deferrals.wait_for_deferred_writes()
        started_us = engine.read_now_us()
        consumer = engine.spool_consumer
        pending_files = yield from (
            consumer.try_ingest_files() if ignores_listing_errors else consumer.ingest_files()
        )
        return (yield from callback(SpoolBarrier(started_us, pending_files)))


def create_job[T](
    engine: InboxEngine, callback: JobCallback[T], *, ignores_listing_errors: bool = False
) -> Job[T]:
    """Return the job that runs `callback` after the spool barrier."""
    return Job(run_after_barrier(engine, callback, ignores_listing_errors=ignores_listing_errors))


def create_pause_job(engine: InboxEngine) -> Job[None]:
    """Return the job that pauses the inbox.

    This is the only job without a spool barrier: a pause is urgent, and no spooled file can affect it.
    """
    call_number = next(engine.call_numbers)

    def pause_inbox() -> JobGenerator[None]:
        yield from ()
        engine.pause(call_number)

    return Job(pause_inbox())


def create_resume_job(engine: InboxEngine) -> Job[None]:
    """Return the job that resumes the inbox, unless a later `pause` call has already been applied."""
    call_number = next(engine.call_numbers)

    def resume_inbox(barrier: SpoolBarrier) -> JobGenerator[None]:
        yield from ()
        if call_number > engine.last_pause_number:
            engine.resume()

    return create_job(engine, resume_inbox)


def create_prune_job(engine: InboxEngine, older_than: timedelta) -> Job[int]:
    age_us = check_age("older_than", older_than)
    return create_job(engine, lambda barrier: prune_entries(engine, barrier, age_us))


def prune_entries(
    engine: InboxEngine, barrier: SpoolBarrier, age_us: int, on_progress: Callable[[int], None] | None = None
) -> JobGenerator[int]:
    """Delete the closed entries that were at least `age_us` old at `barrier.started_us`. Return their count.

    With a later cutoff, an entry could expire during the barrier while its redelivery is spooled but not
    ingested. If a file cannot be deleted, the other files are deleted, and then the first error is raised.
    """
    rule = PruneRule(
        barrier.started_us - age_us, {file.keys.event for file in barrier.pending_files.values()}
    )
    pruned_count = 0
    last_row = None
    first_error = None
    # Without `remaining_count`, entries that close concurrently could keep the loop running indefinitely.
    remaining_count = engine.index.closed.by_age.size
    while rows := list(islice(rule.iter_old_rows(engine.index.closed, last_row), _PRUNE_CHUNK_SIZE)):
        deleted_count, error = engine.delete_closed_entries(filterfalse(rule.must_retain_row, rows))
        pruned_count += deleted_count
        remaining_count -= len(rows)
        last_row = rows[-1]
        first_error = first_error or error
        if len(rows) < _PRUNE_CHUNK_SIZE or remaining_count <= 0:
            break
        if on_progress:
            on_progress(pruned_count)
        yield None
    if first_error:
        raise first_error
    return pruned_count
