"""The retry limit and the backoff that apply after a failure."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from .._entries.crashes import MAX_CRASHES, is_suspect
from .._entries.record import AnyRecord
from .._scheduler.schedule import SuspectPredicate

type Backoff = Callable[[int, BaseException], timedelta | None]

_MAX_BACKOFF_S = 3600
_jitter_random = random.SystemRandom()  # Does not change the state of the application's `random` generator.


def default_backoff(failures: int, error: BaseException) -> timedelta:
    """Return an exponential retry delay, which doubles from about one second up to one hour.

    Random jitter spreads the retries of events that failed at the same time.

    Args:
        failures: The event's failure count, including the current failure.
        error: The handler's exception, which does not affect the delay.

    Returns:
        Between 60% and 100% of `min(1.25 * 2 ** (failures - 1), 3600)` seconds.
    """
    max_delay_s = min(1.25 * 2 ** min(failures - 1, 20), _MAX_BACKOFF_S)
    return timedelta(seconds=max_delay_s * _jitter_random.uniform(0.6, 1))


@dataclass(frozen=True)
class RetryPolicy:
    """The workers' options `retries` and `backoff`, and every decision that depends on `retries`."""

    retries: int
    backoff: Backoff = default_backoff

    def can_rerun_handler(self) -> bool:
        """Return whether a handler may run twice for one event, for example after a shutdown."""
        return self.retries > 0

    def can_retry(self, previous_failure_count: int) -> bool:
        """Return whether an event that fails after `previous_failure_count` failures is retried."""
        return previous_failure_count < self.retries

    def can_retry_after_crash(self, record: AnyRecord) -> bool:
        """Return whether `record`, which a crash has interrupted, is retried."""
        return self.can_retry(record.failures) and record.interruptions + 1 < MAX_CRASHES

    def create_suspect_predicate(self) -> SuspectPredicate:
        """Return `is_suspect` with its `retries` argument bound to `self.retries`.

        The predicate must not refer to `backoff`, because `Schedule` retains the predicate. `backoff` may
        refer to the store, which could then never be garbage-collected.
        """
        return partial(is_suspect, retries=self.retries)
