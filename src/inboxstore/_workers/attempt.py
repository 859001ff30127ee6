"""`Attempt`, one call of the handler for one entry, and its state machine."""

import asyncio
import math
import threading
from typing import Literal

from .._base.real_time import monotonic
from .._entries.entry import wrap_record
from .._entries.record import AnyRecord

type Phase = Literal["queued", "running", "overdue", "orphaned", "ended"]
type Trigger = Literal["begin", "time out", "shut down", "end"]

# The handler's thread or task fires the triggers "begin" and "end", and the pool fires "time out" and "shut
# down". A `(phase, trigger)` pair that is not in `_NEXT_PHASE` is a late trigger, and has no effect. The
# caller that moves an attempt out of "queued", "running" and "overdue" writes the outcome, so the outcome is
# written exactly once. An attempt stays "running" while its failure hooks run.
_NEXT_PHASE: dict[tuple[Phase, Trigger], Phase] = {
    ("queued", "begin"): "running",
    ("queued", "shut down"): "ended",
    ("queued", "end"): "ended",
    ("running", "time out"): "overdue",
    ("running", "shut down"): "orphaned",
    ("running", "end"): "ended",
    ("overdue", "shut down"): "orphaned",
    ("overdue", "end"): "ended",
    ("orphaned", "end"): "ended",
}


class Attempt:
    """One handler call. The attempt holds its entry's lease from the start until the handler has ended."""

    # The thread or task that is currently executing the attempt.
    thread_or_task: threading.Thread | asyncio.Task[None] | None = None
    thread_id = 0
    queued_at = math.inf  # The `monotonic` time at which the executor received the attempt.
    began_at: float | None = None  # The `monotonic` time at which the handler was called.
    hang_deadline = math.inf  # The `monotonic` time after which the status reports a live handler as hung.
    ended_at: float | None = None  # The `monotonic` time at which the handler returned or raised.

    def __init__(
        self, previous_record: AnyRecord, started_record: AnyRecord, phase: Phase = "queued"
    ) -> None:
        self.previous_record = previous_record
        self.entry = wrap_record(started_record)
        self.phase = phase
        self._mutex = threading.Lock()

    def transition(self, trigger: Trigger) -> Phase | None:
        """Apply `trigger` and return the previous phase, or `None` if `trigger` has no effect."""
        with self._mutex:
            previous_phase = self.phase
            self.phase = _NEXT_PHASE.get((previous_phase, trigger), previous_phase)
            return None if self.phase == previous_phase else previous_phase

    def is_alive(self) -> bool:
        """Return whether the handler may still be running. A task on a closed event loop is not alive."""
        match self.thread_or_task:
            case _ if self.phase == "ended":
                return False
            case asyncio.Task() as task:
                return not task.get_loop().is_closed()
            case thread:
                return thread is not None and thread.is_alive()

    def get_duration_s(self) -> float:
        """Return the handler's duration in seconds, or its elapsed time if it is still running."""
        return 0.0 if self.began_at is None else (self.ended_at or monotonic()) - self.began_at
