"""The intervals and timeouts of a store (`Timing`), and a timer for periodic tasks (`Interval`)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .real_time import monotonic


@dataclass(slots=True)
class Timing:
    """The intervals and timeouts of a store, in seconds.

    `Engine.timing` is passed to each component, so a test can inject other values.
    """

    # The commit loop
    background_poll_interval_s: float = 0.05
    outcome_linger_s: float = 0.002  # The maximum delay of an outcome's commit, so that it can share a batch.
    # The maximum interval between retries of failed writes, and between reruns of each `Wait`.
    wait_recheck_interval_s: float = 0.5
    # The minimum time slice of `CommitLoop.advance_jobs`, so that a job that only waits for another job
    # cannot consume the whole slice.
    min_job_slice_s: float = 0.002
    # The minimum time between two warnings of one persistent failure.
    repeated_warning_interval_s: float = 60

    # Storage
    hints_save_interval_s: float = 10
    hints_retry_delay_s: float = 30
    pruning_retry_delay_s: float = 60
    pruning_warning_interval_s: float = 3600

    # The spool
    # The minimum delay before ingestion retries a rejected spooled file or a failed listing of `incoming/`.
    ingestion_retry_delay_s: float = 0.5
    # The interval for retrying unreadable, uncounted and undeleted spooled files, and for deleting stale
    # temporary files.
    spool_rescan_interval_s: float = 5
    # During a long ingestion pass, the minimum interval between the listings of `incoming/` that count the
    # spooled files for the status.
    spool_recount_interval_s: float = 1
    # The delay between spool listings per listed name: about ten times the cost of listing one name.
    listing_backoff_per_name_s: float = 20e-6
    # The age at which a temporary file in the spool is stale. No `put` takes this long, so the process that
    # created the file has exited.
    stale_temporary_age_s: float = 600

    # The scheduler
    unreadable_retry_interval_s: float = 1
    unwritable_retry_interval_s: float = 0.5
    # The delay after a failed entry start. Without the delay, a full disk would make the writer thread
    # busy-loop over the due entries.
    failed_start_backoff_s: float = 0.02
    # The maximum time that other events wait for the suspects of a crash (see `_scheduler/fetcher.py`).
    # Including the subsequent write, the delay is at most 10 seconds.
    suspect_isolation_timeout_s: float = 9.5

    # Workers and their health
    heartbeat_interval_s: float = 0.4  # Slightly less than `wait_recheck_interval_s`.
    workers_lock_poll_interval_s: float = 0.05
    # The minimum delay before a hung or unstarted handler is reported as the status's `problem`.
    min_stall_timeout_s: float = 10
    # The duration after which consecutive process-wide failures are reported as the status's `problem`.
    persistent_failure_threshold_s: float = 30
    task_cleanup_timeout_s: float = 1  # The timeout for the `finally` blocks of a cancelled handler.
    request_progress_interval_s: float = 0.25


class Interval:
    """A timer for a periodic task. Each `restart` calls `get_period_s`. The timer is not thread-safe."""

    __slots__ = ("_get_period_s", "due_at")

    def __init__(self, get_period_s: Callable[[], float], *, is_due: bool = True) -> None:
        self._get_period_s = get_period_s
        self.due_at = -math.inf if is_due else monotonic() + get_period_s()  # A `monotonic` timestamp.

    def is_due(self) -> bool:
        """Return whether `due_at` has been reached."""
        return monotonic() >= self.due_at

    def restart(self, min_period_s: float = 0) -> None:
        """Set `due_at` to `get_period_s()` seconds from now, but at least `min_period_s` from now."""
        self.due_at = monotonic() + max(self._get_period_s(), min_period_s)

    def restart_if_due(self) -> bool:
        """If `due_at` has been reached, call `restart` and return True. Otherwise return False."""
        if is_due := monotonic() >= self.due_at:
            self.restart()
        return is_due
