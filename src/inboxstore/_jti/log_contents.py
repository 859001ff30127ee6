"""The decoded contents of a jti log, and functions that validate and salvage its rows."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from .._base import json_bytes
from .._base.errors import InvalidInputError
from .._base.json_bytes import DecodeError
from .._base.validation import MAX_UNTIL_MS, check_key, check_number
from .table import JtiRows, NamedJtiRow

_STRING_PATTERN = rb'"(?:[^"\\]|\\.){1,6144}"'
_ROW_PATTERN = re.compile(rb"\[%b,[0-9.e+]+,(?:null|%b)\]" % (_STRING_PATTERN, _STRING_PATTERN))


@dataclass
class LogContents:
    """The rows and metadata that could be read from a jti log."""

    rows: JtiRows = field(default_factory=JtiRows)
    pruned_until_ms: float = 0
    row_count: int = 0  # The number of rows read, including superseded rows.
    batch_count: int = 0
    end_offset: int | None = None  # The offset of the next batch, or `None` if the log needs a rewrite.
    has_header: bool = False
    has_unfinished_write: bool = False
    damage_reason: str | None = None  # A description of the first corruption found.


def add_rows(log: LogContents, rows: list[NamedJtiRow]) -> None:
    log.rows.add(rows)
    log.row_count += len(rows)


def salvage_rows(log: LogContents, lines: Iterable[bytes]) -> None:
    """Add every substring of `lines` that parses as a row to `log`.

    A salvaged row may be corrupt, so it never lowers the `until_ms` of an existing row.
    """
    for line in lines:
        for encoded_row in _ROW_PATTERN.findall(line):
            with suppress(DecodeError):
                for jti, until_ms, event_id in check_rows([json_bytes.parse(encoded_row)]):
                    if jti not in log.rows or until_ms >= log.rows[jti][0]:
                        add_rows(log, [(jti, until_ms, event_id)])


def check_rows(rows: object) -> list[NamedJtiRow]:
    if not isinstance(rows, list) or not all(isinstance(row, list) and len(row) == 3 for row in rows):
        raise DecodeError("not a list of [jti, until_ms, event_id] rows")
    try:
        return [
            (jti, clamp_until_ms(until_ms), None if event_id is None else check_key("event_id", event_id))
            for jti, until_ms, event_id in rows
            if _can_be_claimed(jti)
        ]
    except InvalidInputError as error:
        raise DecodeError(str(error)) from None


def _can_be_claimed(jti: object) -> bool:
    """Return whether `claim` accepts `jti`.

    The TypeScript store allows any string as a jti. A jti that `claim` rejects needs no row.
    """
    try:
        check_key("jti", jti)
    except InvalidInputError:
        if not isinstance(jti, str):
            raise
        return False
    return True


def clamp_until_ms(until_ms: object) -> float:
    """Clamp `until_ms` to [0, `MAX_UNTIL_MS`].

    Every clock reading is in that range, so clamping does not change whether a row is live.
    """
    return max(0, min(check_number("until_ms", until_ms), MAX_UNTIL_MS))
