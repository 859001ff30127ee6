"""`WorkerInterface`, through which the workers access an inbox. Their `Write` callbacks use `InboxBatch`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from logging import WARNING

from .._base.failure_tracker import FailureTracker
from .._base.log import MAX_LOGGED_IDS, log
from .._base.quoting import quote_for_shell
from .._commit.calls import Job
from .._entries.record import ACCEPTED, STARTED, WAITING, AnyRecord
from .._liveness.status_file import EMPTY_STATUS, StatusFile, WorkersStatus
from .._liveness.workers_lock import WorkersLock
from .._scheduler.schedule import Schedule, SuspectPredicate
from .engine import InboxEngine
from .jobs import JobCallback, create_job


class WorkerInterface:
    """A facade over `InboxEngine` for the workers.

    Any thread may call `create_job`, `get_status` and `get_problem`. Only the writer thread may use the other
    members.
    """

    def __init__(self, engine: InboxEngine) -> None:
        self._engine = engine
        self.timing = engine.timing

    @property
    def schedule(self) -> Schedule:
        """The schedule of the open inbox."""
        return self._engine.schedule

    @property
    def workers_lock(self) -> WorkersLock:
        """The lock that is held while this process's handlers run."""
        return self._engine.workers_lock

    @property
    def status_file(self) -> StatusFile:
        """The file through which other processes read the workers' status."""
        return self._engine.status_file

    @property
    def outcome_failures(self) -> FailureTracker:
        """The `FailureTracker` for handler outcomes that could not be written."""
        return self._engine.health.outcomes

    def create_job(self, callback: JobCallback[None]) -> Job[None]:
        """Return the job that runs `callback` after the spool barrier, even if listing `incoming/` fails."""
        return create_job(self._engine, callback, ignores_listing_errors=True)

    def attach_workers(self, priorities: Mapping[str, int], is_suspect: SuspectPredicate) -> None:
        """Acquire the workers' lock, configure the schedule, and log each condition that blocks entries."""
        engine = self._engine
        engine.workers_lock.acquire()
        engine.workers_lock.poll()
        engine.schedule.apply_options(priorities, is_suspect)
        if engine.is_paused:
            template = "the inbox is paused, so no entry starts: run `inboxstore resume %s` or call resume()"
            log(WARNING, template, quote_for_shell(engine.path))
        for handler_call in engine.workers_lock.orphaned_calls:
            event_id = handler_call.previous_record.event_id
            template = (
                "an orphaned handler of event %r from earlier workers is still running. The event and its "
                "run are blocked until the handler returns"
            )
            log(WARNING, template, event_id, event_id=event_id)
        count_blocked_entries = engine.schedule.run_order.count_blocked_entries
        if blocking_ids := [
            record.event_id
            for record in engine.index.iter_unfinished_records(WAITING)
            if count_blocked_entries(record)
        ]:
            template = (
                "runs blocked until a parked event is retried or closed: %d. The parked events include %r"
            )
            log(WARNING, template, len(blocking_ids), blocking_ids[:MAX_LOGGED_IDS])

    def find_interrupted_records(self) -> list[AnyRecord]:
        """Return the `started` entries, except those in `manual_starts`, which no crash has interrupted."""
        manual_starts = self._engine.manual_starts
        return [
            record
            for record in self._engine.index.iter_unfinished_records(STARTED)
            if record.event_id not in manual_starts
        ]

    def iter_retrying_records(self) -> Iterator[AnyRecord]:
        """Yield the `accepted` records whose `since_us` is set, because they failed or were deferred."""
        return (
            record
            for record in self._engine.index.iter_unfinished_records(ACCEPTED)
            if record.since_us is not None
        )

    def get_unfinished_record(self, event_id: str) -> AnyRecord | None:
        """Return the durable record of `event_id` if it is unfinished, or `None`."""
        return self._engine.index.get_unfinished_record(event_id)

    def has_spooled_files(self) -> bool:
        """Return whether `incoming/` has a file that can be ingested without an operator's intervention."""
        return self._engine.spool_consumer.has_files()

    def get_status(self, stall_error: str | None) -> WorkersStatus:
        """Return a `WorkersStatus` with the inbox's fields set. The handler fields have their defaults.

        `stall_error` takes precedence over the errors in `health`, which a stalled writer cannot update.
        """
        engine = self._engine
        oldest_ready_s = engine.get_oldest_ready_s()  # Reads the clock, which updates `clock.error`.
        backlog, health = engine.backlog, engine.health
        return replace(
            EMPTY_STATUS,
            paused=engine.is_paused,
            ready=backlog.ready,
            delayed=backlog.delayed,
            held=backlog.held + health.held_file_count,
            storage_error=engine.clock.error or stall_error or health.get_error(is_paused=engine.is_paused),
            incoming=health.spooled_file_count,
            parked=backlog.parked,
            oldest_ready_s=oldest_ready_s,
        )

    def get_problem(self) -> str | None:
        """Return the reason why the owner process must be restarted, or `None`."""
        return self._engine.workers_lock.problem or self._engine.health.get_problem()
