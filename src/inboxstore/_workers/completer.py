"""Writes the outcome of each attempt, and passes each durable outcome to `Executor.report_outcomes`."""

from collections import deque
from collections.abc import Mapping, Sequence

from .._commit.calls import AnyCall, Write
from .._commit.writer import Writer
from .._entries import transitions
from .._entries.entry import unwrap_entry, wrap_record
from .._entries.record import CLOSED, STARTED, AnyRecord, Record
from .._inbox.transaction import InboxBatch
from .._inbox.worker_interface import WorkerInterface
from .._scheduler.fetcher import Fetcher
from .._storage.entry_files import READ_ERRORS
from . import messages, policy
from .attempt import Attempt, Phase
from .delay_warnings import DelayWarnings
from .outcome import Outcome
from .policy import CrashResult, HandlerResult, NeverCalledResult, OutcomeKind, RaisedResult, ShutdownResult
from .pool_state import Executor, PoolState

_UNREPORTED_WARNING_COUNT = 10_000


class _OutcomeWrite(Write[InboxBatch, tuple[OutcomeKind, Record] | None]):
    """Writes the outcome of `attempt`. A failed write is retried, without calling the handler again."""

    def __init__(self, completer: Completer, attempt: Attempt, handler_result: HandlerResult) -> None:
        super().__init__(completer.write_outcome, attempt, handler_result, retry_until_written=True)
        self.attempt = attempt
        self.handler_result = handler_result
        self.waiter = self._completer = completer

    def on_retry(self, error: Exception) -> None:
        """Record `error` for the `storage_error` field of `WorkersStatus`."""
        self._completer.record_failure(self.attempt.previous_record.event_id, error)


class Completer:
    """Writes and reports outcomes.

    Any thread may call `submit_result`. The other methods run on the writer thread.
    """

    def __init__(
        self,
        state: PoolState,
        inbox: WorkerInterface,
        writer: Writer[InboxBatch],
        fetcher: Fetcher,
        executor: Executor,
        delay_warnings: DelayWarnings,
    ) -> None:
        self._state = state
        self._inbox = inbox
        self._writer = writer
        self._fetcher = fetcher
        self._executor = executor
        self._delay_warnings = delay_warnings
        # The handler results that the hooks returned for the attempts that were overdue at shutdown.
        self.timeout_results: Mapping[Attempt, HandlerResult] = {}
        self.unrecovered_records: deque[AnyRecord] = deque()  # Interrupted entries with unreadable files.
        self._ids_deferred_inline: list[str] = []
        self._has_logged_report_backlog = False

    def submit_result(self, attempt: Attempt, handler_result: HandlerResult) -> bool:
        """Queue an `_OutcomeWrite` for `attempt`. Return False if the store accepts no more writes."""
        return self._writer.post_write(self._create_write(attempt, handler_result), self)

    def write_outcome(
        self, batch: InboxBatch, attempt: Attempt, handler_result: HandlerResult
    ) -> tuple[OutcomeKind, Record] | None:
        """Release the slot of `attempt`, and apply `decide_outcome` to its entry.

        This callback runs again if the write fails.
        """
        state = self._state
        options = state.options
        event_id = attempt.previous_record.event_id
        is_first_write = attempt not in state.unreported_attempts
        if is_first_write:
            state.slots.release_slot(attempt)
            state.unreported_attempts.add(attempt)
            if attempt.phase == "ended":
                batch.schedule.release_lease(event_id, attempt)
        else:
            # Lease the entry again. Otherwise the run's next entry would start in this batch, fail together
            # with this write on each retry, and occupy a slot that other events could use.
            batch.schedule.acquire_lease(attempt.previous_record, attempt)
        try:
            stored_record = batch.find_with_known_envelope(attempt.previous_record)
        except READ_ERRORS as error:
            # For any result other than `CrashResult`, a read error implies that a caller has closed the entry
            # since its start, so there is no outcome to write.
            if isinstance(handler_result, CrashResult):
                batch.schedule.record_start_failure(event_id, error)
                self.unrecovered_records.append(attempt.previous_record)
            return None
        if isinstance(handler_result, CrashResult) and (
            not stored_record or stored_record.state != STARTED or event_id in batch.manual_starts
        ):
            # Since the recovery began, an earlier outcome was written or a caller changed the entry.
            return None
        if not stored_record:  # The entry was closed and pruned while its handler ran.
            return "overridden", transitions.change_state(unwrap_entry(attempt.entry), CLOSED, batch.now_us)
        kind, record = policy.decide_outcome(
            stored_record, handler_result, options.retry_policy, options.erase, batch.now_us
        )
        if record is not stored_record:
            record = batch.replace_entry(stored_record, record)
        # Lease a deferred entry. Otherwise `run_inline` would never return if `RetryLater.delay` is 0.
        if kind == "deferred" and options.is_inline:
            batch.schedule.acquire_lease(record, self)
            self._ids_deferred_inline.append(event_id)
        if kind == "parked" and is_first_write:
            messages.log_parked_event(
                record,
                handler_result,
                options.retry_policy,
                batch.schedule.run_order.count_blocked_entries(record),
            )
        elif record.since_us is not None:
            self._delay_warnings.track_entry(record, batch.now_us)
        return kind, record

    def record_failure(self, event_id: str, error: Exception) -> None:
        """Record that `error` prevented the outcome of `event_id` from being written."""
        self._inbox.outcome_failures.record_failure(
            event_id, f"cannot write the outcome of event {event_id!r}", error
        )

    def on_completed(self, completed_calls: Sequence[AnyCall]) -> None:
        """Report the outcomes of `completed_calls` that are durable, and log the outcomes that are lost."""
        state = self._state
        schedule = self._inbox.schedule
        failure_tracker = self._inbox.outcome_failures
        outcomes = {}
        must_run_batch = state.has_waiting_drain and not state.slots.running
        failure_tracker.record_success()
        for write in completed_calls:
            assert isinstance(write, _OutcomeWrite)
            attempt = write.attempt
            handler_result = write.handler_result
            event_id = attempt.previous_record.event_id
            if failure_tracker.error:
                failure_tracker.discard(event_id)
                failure_tracker.publish_error()
            if write.error:
                messages.log_lost_outcome(event_id)
            if state.options.reports_outcomes and not write.error and write.result:
                kind, record = write.result
                error = handler_result.error if isinstance(handler_result, RaisedResult) else None
                outcomes[attempt] = Outcome(wrap_record(record), kind, error, attempt.get_duration_s())
            else:
                state.unreported_attempts.discard(attempt)
            # `write_outcome` acquires the lease again on a retry, so release that lease.
            if event_id in schedule.leases and attempt.phase == "ended":
                must_run_batch |= schedule.release_lease(event_id, attempt)
            # Call `end_isolation` only once the outcome of `event_id` is durable. If the next suspect crashed
            # the process before that write, both events would be parked.
            if attempt.previous_record.interruptions and not isinstance(handler_result, CrashResult):
                must_run_batch |= self._fetcher.end_isolation(event_id)
        if outcomes:
            self._report_outcomes(outcomes)
        if must_run_batch:
            state.has_waiting_drain = False
            self._writer.run_waits()

    def complete_at_shutdown(self, batch: InboxBatch, previous_phases: dict[Attempt, Phase | None]) -> None:
        """Write an outcome for each attempt that still has a slot.

        `previous_phases` maps each attempt that `WorkerPool.shut_down` has orphaned to its previous phase.
        """
        for event_id in self._ids_deferred_inline:
            batch.schedule.release_lease(event_id, self)
        stopped_ids = []
        for attempt in list(self._state.slots.running):
            match previous_phases.get(attempt) or attempt.transition("shut down"):
                case "queued":
                    batch.run_write(self._create_write(attempt, NeverCalledResult(attempt.previous_record)))
                case "running" | "overdue" as phase:
                    self._inbox.workers_lock.orphaned_calls.append(attempt)
                    if phase == "running":
                        stopped_ids.append(attempt.previous_record.event_id)
                    else:
                        messages.log_timeout_at_shutdown(attempt.previous_record.event_id)
                    batch.run_write(self._create_write(attempt, ShutdownResult()))
        if stopped_ids:
            messages.log_interrupted_events(stopped_ids, self._state.options.retry_policy)

    def _create_write(self, attempt: Attempt, handler_result: HandlerResult) -> _OutcomeWrite:
        """Return an `_OutcomeWrite` for `handler_result`.

        `ShutdownResult` is a failure only if `attempt` is overdue.
        """
        if isinstance(handler_result, ShutdownResult) and attempt in self._state.slots.overdue:
            handler_result = self.timeout_results.get(attempt) or policy.create_timeout_result(
                attempt.previous_record.failures
            )
        return _OutcomeWrite(self, attempt, handler_result)

    def _report_outcomes(self, outcomes: dict[Attempt, Outcome]) -> None:
        unreported_count = len(self._state.unreported_attempts)
        if unreported_count >= _UNREPORTED_WARNING_COUNT and not self._has_logged_report_backlog:
            self._has_logged_report_backlog = True
            messages.log_report_backlog(unreported_count)
        self._executor.report_outcomes(outcomes)
