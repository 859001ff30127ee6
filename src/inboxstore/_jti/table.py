"""The jti rows in memory."""

import heapq
import math
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

# A row is `until_ms` and the id of the event that first used the token. A named row, as stored in the log,
# has the jti as its first element.
type JtiRow = tuple[float, str | None]
type NamedJtiRow = tuple[str, float, str | None]

_UNTIL_MS_STRUCT = struct.Struct("d")


class JtiRows(Mapping[str, JtiRow]):
    """A mapping from jti to row.

    Each row is packed into one `bytes`, which needs 40% of the memory of a tuple and is not tracked by the
    garbage collector.
    """

    def __init__(self) -> None:
        self._packed_rows: dict[str, bytes] = {}

    def add(self, rows: Iterable[NamedJtiRow]) -> None:
        """Add or replace `rows` atomically."""
        self._packed_rows |= {
            jti: _UNTIL_MS_STRUCT.pack(until_ms) + (event_id or "").encode("utf-8", "surrogatepass")
            for jti, until_ms, event_id in rows
        }

    def iter_named_rows(self) -> Iterator[NamedJtiRow]:
        """Yield every row as `(jti, until_ms, event_id)`."""
        return ((jti, *_unpack_row(packed_row)) for jti, packed_row in self._packed_rows.items())

    def iter_expiry_times(self) -> Iterator[float]:
        """Yield the `until_ms` of every row."""
        return (until_ms for (until_ms,) in map(_UNTIL_MS_STRUCT.unpack_from, self._packed_rows.values()))

    def select_live_rows(self, now_ms: float) -> JtiRows:
        """Return the rows that have not expired at `now_ms`."""
        live_rows = JtiRows()
        live_rows._packed_rows = {
            jti: packed_row
            for jti, packed_row in self._packed_rows.items()
            if now_ms < _UNTIL_MS_STRUCT.unpack_from(packed_row)[0]
        }
        return live_rows

    def get(self, jti: str, default: None = None) -> JtiRow | None:  # type: ignore[override]
        """Return the row of `jti`, or `None`."""
        packed_row = self._packed_rows.get(jti)
        return _unpack_row(packed_row) if packed_row else None

    def __getitem__(self, jti: str) -> JtiRow:
        return _unpack_row(self._packed_rows[jti])

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed_rows)

    def __len__(self) -> int:
        return len(self._packed_rows)


def _unpack_row(packed_row: bytes) -> JtiRow:
    (until_ms,) = _UNTIL_MS_STRUCT.unpack_from(packed_row)
    return _normalize_until_ms(until_ms), packed_row[_UNTIL_MS_STRUCT.size :].decode(
        "utf-8", "surrogatepass"
    ) or None


def _normalize_until_ms(until_ms: float) -> float:
    """Return `until_ms` as an `int` if it is integral, so that it is encoded without a decimal point."""
    return until_ms if until_ms % 1 else int(until_ms)


class JtiTable:
    """The committed jti rows.

    Only one thread modifies `rows`. Any thread may call `is_live`, which is a single dict lookup.
    """

    def __init__(self, rows: JtiRows, pruned_until_ms: float) -> None:
        self.rows = rows
        self.pruned_until_ms = pruned_until_ms
        # The next three attributes let `estimate_live_count` avoid a scan of `rows`.
        self._row_counts_by_second: Counter[int] = Counter()
        self._expiry_seconds: list[int] = []  # A heap of the keys of `_row_counts_by_second`.
        self._live_count = 0
        self._record_expiry_times(rows.iter_expiry_times())

    def is_live(self, jti: str, now_ms: float) -> bool:
        """Return whether `jti` has a row that has not expired at `now_ms`."""
        row = self.rows.get(jti)
        return row is not None and now_ms < row[0]

    def publish_rows(self, rows: list[NamedJtiRow]) -> None:
        """Add or replace `rows` atomically, which makes them visible to `is_live`."""
        self.rows.add(rows)
        self._record_expiry_times([until_ms for _, until_ms, _ in rows])

    def estimate_live_count(self, now_ms: float) -> int:
        """Return the approximate number of live rows at `now_ms`. An extended row may be counted twice."""
        while self._expiry_seconds and self._expiry_seconds[0] <= now_ms // 1000:
            self._live_count -= self._row_counts_by_second.pop(heapq.heappop(self._expiry_seconds))
        return min(self._live_count, len(self.rows))

    def copy_with_live_rows(self, now_ms: float) -> JtiTable:
        """Return a new table with only the rows that are live at `now_ms`."""
        max_expired_ms = max(
            (until_ms for until_ms in self.rows.iter_expiry_times() if until_ms <= now_ms), default=0
        )
        return JtiTable(
            self.rows.select_live_rows(now_ms), max(self.pruned_until_ms, _normalize_until_ms(max_expired_ms))
        )

    def _record_expiry_times(self, expiry_times_ms: Iterable[float]) -> None:
        for until_ms in expiry_times_ms:
            expiry_second = math.ceil(until_ms / 1000)
            if expiry_second not in self._row_counts_by_second:
                heapq.heappush(self._expiry_seconds, expiry_second)
            self._row_counts_by_second[expiry_second] += 1
            self._live_count += 1
