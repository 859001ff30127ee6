"""The executor of `run_inline`, which runs the handler and the hooks in the calling thread or task."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from ..._commit.calls import Call
from ..._commit.writer import Writer
from ..._inbox.transaction import InboxBatch
from ..attempt import Attempt
from ..hooks import Hooks
from ..outcome import Outcome
from ..policy import HandlerResult, RaisedResult, ShutdownResult
from ..pool import WorkerPool


class InlineExecutor:
    """Queues attempts and outcomes for the caller of `run_inline`. `pool` has one slot and no timeout."""

    def __init__(self, pool: WorkerPool, hooks: Hooks, writer: Writer[InboxBatch]) -> None:
        self.pool = pool
        self._writer = writer
        self.hooks = replace(hooks, on_interrupt=self.stop_with_error)
        self._attempts: deque[Attempt] = deque()
        self._unreported_outcomes: deque[tuple[Attempt, Outcome]] = deque()
        self._outcomes: list[Outcome] = []
        self._error: BaseException | None = None
        self._has_run_attempt = False  # The last result of `_has_work`, which runs on the writer thread.

    def iter_actions(self) -> Iterator[Call[InboxBatch, object] | Attempt | Outcome]:
        """Yield each `Call` to wait for, `Attempt` to pass to `finish_attempt`, and `Outcome` to report."""
        yield self.pool.create_start_job(self)
        self._writer.submit([self.pool.create_dispatch_wait()], None)
        while True:
            yield self.pool.create_drain_wait(None, should_return_early=self._has_work)
            if not self._has_run_attempt:
                break
            while self._unreported_outcomes:
                attempt, outcome = self._unreported_outcomes.popleft()
                self._outcomes.append(outcome)
                # Skip `on_outcome` if `_error` is a `KeyboardInterrupt` or a cancellation. These are raised
                # only once, so a hook that blocks afterwards could not be interrupted.
                if isinstance(self._error, Exception | None):
                    yield outcome
                self.pool.mark_attempt_reported(attempt)
            if self._attempts:
                yield self._attempts[0]
                self._attempts.popleft()
        self.pool.shut_down()
        yield self.pool.create_shutdown_wait()

    def finish_attempt(self, attempt: Attempt, handler_result: HandlerResult) -> None:
        """Submit `handler_result` for `attempt`. After a `RaisedResult` result, start no more entries."""
        if isinstance(handler_result, RaisedResult) and self._error is None:
            self.stop_with_error(handler_result.error)
        self.pool.finish_attempt(attempt, handler_result)

    def stop_with_error(self, error: BaseException) -> None:
        """Start no more entries, and store `error`, which `get_outcomes` raises after the last write."""
        self._error = error
        self.pool.stop()

    def abandon_attempt(self) -> None:
        """Finish the running attempt with `ShutdownResult`, so that an interruption does not orphan it."""
        if self._attempts and self._attempts[0].phase == "running":
            self.pool.finish_attempt(self._attempts[0], ShutdownResult())

    def get_outcomes(self) -> list[Outcome]:
        """Return the outcomes, or raise the error that was passed to `stop_with_error`."""
        if self._error is not None:
            raise self._error
        return self._outcomes

    def run_attempts(self, attempts: list[Attempt]) -> None:
        """Queue `attempts` for `iter_actions`."""
        self._attempts += attempts

    def interrupt_attempt(self, attempt: Attempt) -> None:
        """Do nothing: an inline attempt has no timeout, so it never becomes overdue."""

    def report_outcomes(self, outcomes: dict[Attempt, Outcome]) -> None:
        """Queue `outcomes` for `iter_actions`."""
        self._unreported_outcomes += outcomes.items()

    def _has_work(self) -> bool:
        """Return whether `_unreported_outcomes` or the pool's `slots.running` is non-empty.

        An attempt has a slot before it is in `_attempts`, because its start must be written first.
        """
        self._has_run_attempt = bool(self._unreported_outcomes or self.pool.state.slots.running)
        return self._has_run_attempt
