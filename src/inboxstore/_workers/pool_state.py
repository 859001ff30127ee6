"""The options and the state that the components of one worker pool share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from .attempt import Attempt
from .outcome import Outcome
from .retry_policy import RetryPolicy
from .slots import Slots


@dataclass(frozen=True)
class WorkerOptions:
    """The workers' options, already validated."""

    retry_policy: RetryPolicy
    count: int
    erase: bool
    grace: float
    timeout: float
    priorities: Mapping[str, int]
    reports_outcomes: bool
    is_inline: bool = False
    waits_for_reports: bool = False


class Executor(Protocol):
    """Runs handlers on threads or in tasks. The writer thread calls these methods, so they must not block."""

    def run_attempts(self, attempts: list[Attempt]) -> None:
        """For each of `attempts`, call `pool.begin_attempt`, the handler and `pool.finish_attempt`."""

    def interrupt_attempt(self, attempt: Attempt) -> None:
        """Cancel the task of the overdue `attempt`, or start a replacement for its thread."""

    def report_outcomes(self, outcomes: dict[Attempt, Outcome]) -> None:
        """For each of `outcomes` in order, call `on_outcome` and then `pool.mark_attempt_reported`.

        `on_outcome` must not delay any handler.
        """


class PoolState:
    """The mutable state of a `WorkerPool`, which any thread may read.

    Each life cycle flag, such as `is_stopping`, changes only from False to True, so a signal handler may set
    the flag.
    """

    def __init__(self, options: WorkerOptions) -> None:
        self.options = options
        self.slots = Slots(options.count, options.timeout)
        self.unreported_attempts: set[Attempt] = set()  # Their outcomes are unwritten or unreported.
        self.has_started = False
        self.is_stopping = False
        self.is_grace_over = False
        self.has_shut_down = False
        self.has_interrupted_handlers = False
        # Unlike the life cycle flags, `has_waiting_drain` is reset, when `Completer.on_completed` calls
        # `run_waits`.
        self.has_waiting_drain = False

    def get_unfinished_attempts(self) -> list[Attempt]:
        """Return the attempts whose handlers are running or queued."""
        return [attempt for attempt in self.slots.running.copy() if attempt.phase != "ended"]
