"""The jti store's operations, `remember` and `claim`. This module does no I/O.

A row is live while `now < until_ms`. Pruning a row raises `pruned_until_ms` to the row's `until_ms`. If the
clock then moves back, a jti that has no row and expires by `pruned_until_ms` may have been used and pruned,
so it cannot be claimed.
"""

import math
from pathlib import Path

from .._base.errors import ClockError
from .._base.quoting import quote_for_shell
from .._base.validation import check_id, check_key, check_until_ms
from .._commit.batch import Batch
from .._commit.calls import Write
from .table import JtiRow, JtiTable

_ABSENT_ROW: JtiRow = -math.inf, None


class JtiBatch(Batch[JtiRow]):
    """A view of the table that includes this batch's uncommitted changes."""

    def __init__(self, table: JtiTable, now_ms: float, path: Path) -> None:
        super().__init__()
        self._get_stored_row = table.rows.get
        self.now_ms = now_ms
        self._pruned_until_ms = table.pruned_until_ms
        self._path = path

    def find(self, key: str) -> JtiRow | None:
        """Return the latest row for the jti `key`, or `None`."""
        self._keys_read.append(key)
        return self.changed.get(key) or self._get_stored_row(key)

    def remember(self, jti: str, until_ms: float) -> None:
        """Store `jti` with the later of `until_ms` and its stored expiry. A live row keeps its event id."""
        stored_until_ms, first_event_id = self.find(jti) or _ABSENT_ROW
        if until_ms > stored_until_ms:
            self.changed[jti] = until_ms, first_event_id if self.now_ms < stored_until_ms else None

    def claim(self, jti: str, until_ms: float, event_id: str | None) -> bool:
        """Store `jti` and return True, or return False for a replay or an expired `until_ms`."""
        if until_ms <= self.now_ms:
            return False
        stored_until_ms, first_event_id = self.find(jti) or _ABSENT_ROW
        if self.now_ms < stored_until_ms:
            if event_id is None or event_id != first_event_id:
                return False
        elif until_ms <= self._pruned_until_ms:
            raise ClockError(
                f"cannot determine whether this token was used: until_ms ({until_ms}) is not later than "
                f"pruned_until_ms ({self._pruned_until_ms}), so the clock was ahead during a prune or is "
                "behind now. Check the clock. If it is correct, stop the owner process and run "
                f"`inboxstore repair {quote_for_shell(self._path)}`"
            )
        if until_ms > stored_until_ms:
            self.changed[jti] = until_ms, event_id
        return True


def remember(jti: object, until_ms: object) -> Write[JtiBatch, None]:
    return Write(JtiBatch.remember, check_key("jti", jti), check_until_ms(until_ms))


def claim(jti: object, until_ms: object, event_id: object) -> Write[JtiBatch, bool]:
    checked_jti = check_key("jti", jti)
    checked_until_ms = check_until_ms(until_ms)
    event_id = None if event_id is None else check_id("event_id", event_id)
    return Write(JtiBatch.claim, checked_jti, checked_until_ms, event_id)
