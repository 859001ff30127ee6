"""The commit loop, which executes calls in order, commits the writes in batches, and completes the calls.

This module starts no threads. `writer.py` runs `CommitLoop` on the writer thread, and the commands and the
simulated tests call `CommitLoop` directly. No other code begins or commits a batch: a job yields its writes
to `CommitLoop`.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing, suppress
from logging import ERROR, WARNING
from typing import Any

from .._base.errors import (
    InboxError,
    InvalidInputError,
    StoreClosedError,
    StoreFailedError,
    StoreLockedError,
    create_store_failed_error,
)
from .._base.log import log, wait_for_log
from .._base.quoting import quote_for_shell
from .._base.real_time import monotonic
from .._base.timing import Interval
from .background import BackgroundJob, BackgroundTask
from .batch import Batch
from .calls import AnyCall, Barrier, Call, DeferredWrites, Job, JobGenerator, Wait, Waiter, Write, copy_error
from .engine import Engine
from .waits import Waits

_MAX_BATCH_SIZE = 1024  # Bounds the number of temporary files, and the latency of a batch's first call.
# The time slice of `advance_jobs`, as a fraction of the duration of the last `serve_calls`, so that slow
# calls cannot starve jobs.
_JOB_TIME_FRACTION = 0.5
_LOCK_RETRY_INTERVAL_S = 0.02


class CommitLoop[B: Batch[Any]]:
    """Executes the calls of one `engine`.

    Only one thread may call the methods. Any thread may read the attributes, and set `is_closing`.
    """

    def __init__(self, engine: Engine[B], background_tasks: Sequence[BackgroundTask] = ()) -> None:
        self.engine = engine
        self._background_tasks = background_tasks
        self.is_open = self.is_closing = False
        self.failure: StoreFailedError | None = None
        # The `monotonic` time by which `serve_calls` must run, even if no call is queued.
        self.wake_at = math.inf
        self._is_closed = False
        self._warning_interval = Interval(lambda: engine.timing.repeated_warning_interval_s)
        # The failed writes that have `retry_until_written`.
        self._writes_to_retry: list[Write[B, object]] = []
        self._waits = Waits[B]()
        self._jobs: deque[Job[object]] = deque()  # The jobs in progress.
        self._current_calls: Sequence[Call[B, object]] = ()
        self._serve_duration_s = 0.0
        self._open_error: Exception | None = None

    def advance_jobs(self) -> None:
        """Run `_jobs` round-robin for one short time slice, so that a queued call waits for about one chunk.

        Call `serve_calls` next, to rerun the pending waits against the jobs' changes.
        """
        deadline = monotonic() + max(
            self.engine.timing.min_job_slice_s, _JOB_TIME_FRACTION * self._serve_duration_s
        )
        while self._jobs:
            self._run_job_chunk(self._jobs.popleft())
            self.wake_at = 0
            if monotonic() >= deadline:
                break

    def poll_background_tasks(self) -> None:
        """Start a job for each background task whose `poll` returns a generator.

        Call `serve_calls` next, as after `advance_jobs`.
        """
        for task in self._background_tasks:
            if not self.is_open or self.failure or self.is_closing:
                return
            try:
                job = task.create_job()
            except BaseException as error:
                self._fail_store(error)
                return
            if job:
                self._run_job_chunk(job)
                self.wake_at = 0

    def abort(self, error: BaseException) -> None:
        """Fail the store and `_current_calls`, because a method of this class has raised `error`."""
        calls, self._current_calls = self._current_calls, ()
        failure = self._fail_store(error)
        _complete_calls([call for call in calls if not call.is_completed], failure)

    def serve_calls(self, calls: Sequence[Call[B, object]]) -> None:
        """Run `calls` in order, with adjacent writes in one batch. Then rerun the pending waits."""
        # Resetting `_open_error` here retries a failed `Engine.open` once for all `calls`, not once per call.
        self._current_calls = calls
        self._open_error = None
        started_at = monotonic() if self.is_open else math.inf
        writes: list[Write[B, object]] = []
        for call in calls:
            if isinstance(call, Write):
                writes.append(call)
            if writes and (type(call) is Job or len(writes) == _MAX_BATCH_SIZE):
                self._serve_writes(writes)
                writes = []
            if isinstance(call, Job):
                job_started_at = monotonic()
                self._run_job_chunk(call)
                # Time spent in a job is excluded from `_serve_duration_s`, so that it does not extend the
                # time slice of `advance_jobs`.
                started_at += monotonic() - job_started_at
        self._serve_writes(writes)
        self._current_calls = ()
        self._serve_duration_s = max(0, monotonic() - started_at)
        if self._jobs:
            self.wake_at = 0

    def close(self, should_close: Callable[[], bool] | None = None) -> Job[None]:
        """Return the job that closes the store permanently and releases the directory's lock.

        With `should_close`, the job closes the store only if `should_close()` is true when the job runs, and
        the next call reopens the store.
        """
        return Job(self._close_store(should_close), needs_open_store=False)

    def cancel_wait(self, batch: B, wait: Wait[B, object]) -> None:
        """Remove the abandoned `wait`, and undo its result if it has one. Runs as a `Write` callback."""
        self._waits.remove(wait)
        if wait.undo and wait.result is not None and not wait.error:
            wait.undo(batch, wait.result)

    def create_closed_error(self, reason: str = "is closed") -> StoreClosedError:
        """Return the `StoreClosedError` for a store that rejects calls because of `reason`."""
        return StoreClosedError(f"the store in {quote_for_shell(self.engine.path)} {reason}")

    def _serve_writes(self, writes: list[Write[B, object]]) -> None:
        self.wake_at = math.inf
        # Fail the pending waits, since the caller could not finish an entry that starts while the store
        # closes.
        if self.is_closing:
            _complete_calls(self._waits.remove_expired_waits(math.inf), self.create_closed_error())
        if not self.is_open and all(
            write.retry_until_written and not isinstance(write, Wait) for write in writes
        ):
            # Writes with `retry_until_written` only complete earlier operations, so they never open the
            # store.
            _complete_calls(writes, self.failure or self.create_closed_error("is not open"))
        elif (self.failure or not self.is_open) and (error := self._ensure_open()):
            _complete_calls(writes, error)
        else:
            batch_writes, self._writes_to_retry = self._writes_to_retry, []
            try:
                # A `Barrier` is excluded from the batch, so that a read needs neither the clock nor a commit.
                barriers: list[Write[B, object]] = []
                for write in self._remove_deferred_writes(writes) if writes else ():
                    (barriers if isinstance(write, Barrier) else batch_writes).append(write)
                if self.failure:
                    raise self.failure
                finished_writes = (
                    self._commit_writes(batch_writes) if batch_writes or self._waits.groups else []
                )
                _complete_calls(finished_writes + barriers, None)
            except BaseException as fatal_error:
                # The outcome of a write is unknown, or `fatal_error` is a bug. In both cases every call
                # must be completed, so that no caller blocks indefinitely.
                failure = self.failure or self._fail_store(fatal_error)
                _complete_calls(
                    [write for write in dict.fromkeys(batch_writes + writes) if not write.is_completed],
                    failure,
                )

    def _remove_deferred_writes(self, writes: list[Write[B, object]]) -> list[Write[B, object]]:
        """Start the job that `Engine.defer_writes` returns, if any, and return the undeferred `writes`."""
        if not (job := self.engine.defer_writes(writes)):
            return writes
        self._run_job_chunk(job)
        deferred_writes = set(job.writes)
        return [write for write in writes if write not in deferred_writes]

    def _commit_writes(self, writes: list[Write[B, object]]) -> list[Write[B, object]]:
        """Run `writes` and then the pending waits as one batch, and return the calls to complete."""
        if not (batch := self._begin_batch(writes)):
            return self._requeue_unfinished_writes(writes, math.inf)
        for write in writes:
            batch.run_write(write)
            # A later write in this batch may produce the result for a new wait, so the wait is added to
            # `_waits` immediately.
            if isinstance(write, Wait) and write.result is None and not write.error:  # noqa: SIM102
                if write.retry_until_written or monotonic() < write.deadline:
                    self._waits.add(write)
        self._waits.run_waits(batch)
        self.engine.commit(batch)
        return self._requeue_unfinished_writes(batch.writes, batch.wake_at)

    def _begin_batch(self, writes: Iterable[Write[B, object]]) -> B | None:
        """Return an empty batch. If the clock cannot be read, fail `writes` and return `None`."""
        try:
            return self.engine.begin_batch()
        except InvalidInputError as clock_error:
            for write in writes:
                write.error, write.is_unwritten = clock_error, True
            if self._waits.groups:
                self._log_retry_warning(clock_error)
            return None

    def _requeue_unfinished_writes(
        self, writes: Collection[Write[B, object]], wake_at: float
    ) -> list[Write[B, object]]:
        """Requeue each of `writes` that is unwritten and must be retried, or is a `Wait` with no result.

        Return the other `writes`, and the waits that have timed out.
        """
        now = monotonic()
        finished_writes = list[Write[B, object]]()
        for write in writes:
            if isinstance(write, Wait):
                if write.is_unwritten and (
                    write.retry_until_written or _should_retry_wait(write, writes, now)
                ):
                    write.result = write.error = None
                if write.result is None and not write.error:
                    self._waits.add(write)
                    continue
                self._waits.remove(write)
            elif write.is_unwritten and write.retry_until_written and write.error:
                self._writes_to_retry.append(write)
                write.on_retry(write.error)
                self._log_retry_warning(write.error)
                continue
            finished_writes.append(write)
        if self._waits.next_deadline <= now:
            finished_writes += self._waits.remove_expired_waits(now)
        if self._writes_to_retry or self._waits.groups:
            self.wake_at = min(
                now + self.engine.timing.wait_recheck_interval_s, wake_at, self._waits.next_deadline
            )
        return finished_writes

    def _log_retry_warning(self, error: Exception | None) -> None:
        """Log `error`, which is raised to no caller, at most once per `repeated_warning_interval_s`."""
        if self._warning_interval.restart_if_due():
            quoted_path = quote_for_shell(self.engine.path)
            log(
                WARNING,
                "cannot commit writes in the store directory %s, and will retry: %s",
                quoted_path,
                str(error),
            )

    def _run_job_chunk(self, job: Job[object]) -> None:
        if job.is_cancelled:  # Only a `Read` job can be cancelled.
            _complete_calls([job], None)
            return
        try:
            if job.needs_open_store and (error := self._ensure_open()):
                job.generator.throw(copy_error(error))
            self._advance_generator(job.generator)
        except StopIteration as stop_iteration:
            job.result = stop_iteration.value
            _finish_job(job, None)
        except BaseException as job_error:
            convert_error = (
                self._fail_store if isinstance(job, BackgroundJob) else self._convert_error_for_callers
            )
            _finish_job(job, self.failure or convert_error(job_error))
        else:
            self._jobs.append(job)

    def _advance_generator(self, generator: JobGenerator[object]) -> None:
        """Commit the writes that `generator` yields, until it yields `None` or raises `StopIteration`."""
        while (writes := next(generator)) is not None:
            try:
                if batch := self._begin_batch(writes):
                    for write in writes:
                        batch.run_write(write)
                    self.engine.commit(batch)
            except BaseException as fatal_error:
                generator.throw(self._convert_to_failure(fatal_error))
                raise

    def _run_to_completion(
        self, generator: JobGenerator[None], on_chunk_end: Callable[[], None] | None = None
    ) -> None:
        with closing(generator), suppress(StopIteration):
            while True:
                self._advance_generator(generator)
                if on_chunk_end:
                    on_chunk_end()

    def _poll_during_open(self) -> None:
        """Run the background tasks with `runs_during_open`, between two chunks of `Engine.open`.

        Raises `StoreClosedError` if `is_closing` is true and all `_current_calls` are cancelled.
        """
        if self.is_closing and all(call.is_cancelled for call in self._current_calls):
            raise self.create_closed_error()
        for task in self._background_tasks:
            if task.runs_during_open and (generator := task.poll()):
                self._run_to_completion(generator)

    def _ensure_open(self) -> Exception | None:
        """Call `Engine.open` unless `is_open`. Return the error that makes the store unusable, or `None`."""
        if self._is_closed:
            return self.create_closed_error()
        if not (self.is_open or self.failure or self._open_error):
            try:
                self._open_with_lock_timeout()
                self.is_open = True
            except BaseException as error:
                self._open_error = self._convert_error_for_callers(error)
        return self.failure or self._open_error

    def _open_with_lock_timeout(self) -> None:
        deadline = monotonic() + self.engine.lock_timeout
        for retry_count in itertools.count():
            try:
                return self._run_to_completion(self.engine.open(), self._poll_during_open)
            except StoreLockedError as lock_error:
                if monotonic() >= deadline:
                    raise
                if not retry_count:
                    log(
                        WARNING,
                        "waiting up to %g s (lock_timeout) to open the store, because %s",
                        self.engine.lock_timeout,
                        str(lock_error),
                    )
                time.sleep(_LOCK_RETRY_INTERVAL_S)
                if self.is_closing or all(call.is_cancelled for call in self._current_calls):
                    raise

    def _close_store(self, should_close: Callable[[], bool] | None) -> JobGenerator[None]:
        yield from ()  # This generator yields nothing, so no write can run while the store closes.
        if self.is_open and (should_close is None or should_close()):
            while self._jobs:
                self._run_job_chunk(self._jobs.popleft())
            self.is_open = False
            self._fail_pending_calls(self.create_closed_error())
            try:
                if not self.failure:
                    self.engine.prepare_close()
            except BaseException as error:
                self._fail_store(error)
            self.engine.close()
            wait_for_log()
        self._is_closed |= should_close is None

    def _convert_error_for_callers(self, error: BaseException) -> Exception:
        """Return the exception that callers receive for `error`, and fail the store if necessary.

        The store remains usable only after a rejected call (`InboxError`) or a write that changed nothing
        (`OSError`).
        """
        if isinstance(error, (InboxError, OSError)) and not isinstance(error, StoreFailedError):
            return error
        return self._fail_store(error)

    def _convert_to_failure(self, error: BaseException) -> StoreFailedError:
        if isinstance(error, StoreFailedError):
            return error
        failure = create_store_failed_error(self.engine.path, f"of an unexpected {type(error).__name__}")
        failure.__cause__ = error
        return failure

    def _fail_store(self, error: BaseException) -> StoreFailedError:
        self.failure = failure = self._convert_to_failure(error)
        log(ERROR, "fatal store error: %s", str(failure))
        if self.is_open:
            self.engine.record_failure(str(failure))
        self._fail_pending_calls(failure)
        return failure

    def _fail_pending_calls(self, error: Exception) -> None:
        writes_to_retry, self._writes_to_retry = self._writes_to_retry, []
        _complete_calls([*writes_to_retry, *self._waits.remove_expired_waits(math.inf)], error)


def _should_retry_wait(wait: Wait[Any, object], writes: Iterable[Write[Any, object]], now: float) -> bool:
    """Return whether to rerun the failed `wait`.

    `wait` may have failed only because it read a key that another caller's write in `writes` could not
    commit.
    """
    return now < wait.deadline and any(
        not (isinstance(write, Wait) or write.retry_until_written) for write in writes
    )


def _finish_job(job: Job[object], error: Exception | None) -> None:
    # `abort` may already have completed a deferred write, whose caller has then returned.
    writes = (
        [write for write in job.writes if not write.is_completed] if isinstance(job, DeferredWrites) else []
    )
    _complete_calls([job, *writes], error)


def _complete_calls(calls: Iterable[AnyCall], error: Exception | None) -> None:
    calls_by_waiter: dict[Waiter, list[AnyCall]] = {}
    for call in calls:
        call.error = error or call.error
        # `Writer.abandon_call` sets `waiter` and then reads `is_completed`. This function sets `is_completed`
        # and then reads `waiter`, so at least one of the two threads observes the other's change.
        call.is_completed = True
        if waiter := call.waiter:
            calls_by_waiter.setdefault(waiter, []).append(call)
            call.waiter = None  # A retained exception references `call`, which must not keep the store alive.
    for waiter, completed_calls in calls_by_waiter.items():
        waiter.on_completed(completed_calls)
