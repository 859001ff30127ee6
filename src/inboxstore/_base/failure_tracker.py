"""Tracks repeated failures of a background activity, such as spool ingestion, for the workers' status."""

import errno
import math

from .errors import OversizedFileError
from .quoting import escape_unprintable
from .real_time import monotonic
from .timing import Timing

# The maximum time between two failures of one `_failure_period`. Each retry interval is shorter.
_MAX_RETRY_GAP_S = 10
# The errno values that affect the whole process or volume. `ENOSPC` is excluded, because a restart frees no
# disk space.
_PROCESS_WIDE_ERRNOS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EROFS


class FailureTracker:
    """The items (event ids or file names) of one `activity` whose last attempt failed.

    Any thread may read `error` and call `get_problem`. Only the writer thread may use the other members.
    """

    def __init__(self, activity: str, timing: Timing) -> None:
        self._timing = timing
        self._activity = activity
        self.errors_by_item: dict[str, str] = {}
        self.error: str | None = None
        # The times of the first and the last process-wide failure since a success, and the last failure's
        # message.
        self._failure_period: tuple[float, float, str] | None = None

    def record_failure(self, item: str, context: str, error: Exception) -> None:
        """Record that `item`, such as an event id or a file name, must be retried because of `error`."""
        self.errors_by_item.pop(item, None)
        self.error = self.errors_by_item[item] = description = escape_unprintable(f"{context}: {error}")
        if _is_process_wide(error):
            now = monotonic()
            first_failure_at, last_failure_at, _ = self._failure_period or (now, -math.inf, "")
            self._failure_period = (
                first_failure_at if now - last_failure_at <= _MAX_RETRY_GAP_S else now,
                now,
                description,
            )

    def record_success(self) -> None:
        """Reset `_failure_period`, because the activity has succeeded for at least one item."""
        self._failure_period = None

    def discard(self, item: str) -> None:
        """Remove `item` from `errors_by_item`.

        `error` keeps its value until `publish_error` is called, since the retry of `item` may fail.
        """
        self.errors_by_item.pop(item, None)

    def publish_error(self) -> None:
        """Set `error` to the latest message in `errors_by_item`, or to `None` if there is no message."""
        self.error = next(reversed(self.errors_by_item.values()), None)

    def get_problem(self) -> str | None:
        """Return a message if `_failure_period` has reached `persistent_failure_threshold_s`, or `None`."""
        if not (failure_period := self._failure_period):
            return None
        first_failure_at, last_failure_at, description = failure_period
        if (
            last_failure_at - first_failure_at < self._timing.persistent_failure_threshold_s
            or monotonic() - last_failure_at > _MAX_RETRY_GAP_S
        ):
            return None
        return (
            f"{self._activity} has failed for {last_failure_at - first_failure_at:.0f} s "
            f"without one success: {description}"
        )


def _is_process_wide(error: Exception) -> bool:
    """Return whether `error` affects the whole process or volume.

    `OversizedFileError` is excluded, because a restarted process would fail on the same file again.
    """
    has_process_wide_errno = isinstance(error, OSError) and error.errno in _PROCESS_WIDE_ERRNOS
    return has_process_wide_errno and not isinstance(error, OversizedFileError)
