"""Reads the jti files of earlier formats: the log of format 1, and the TypeScript store's `jti.json`."""

from collections.abc import Iterator

from .._base import json_bytes
from .._base.json_bytes import DecodeError
from .._fs.directory import Directory
from .._layout.names import TYPESCRIPT_NAME
from .log_contents import LogContents, add_rows, check_rows, salvage_rows
from .table import NamedJtiRow


def read_format_1(log: LogContents, lines: Iterator[bytes]) -> None:
    """Add the rows of a format 1 log to `log`.

    Only the last line can be an unfinished write. An invalid last line may instead be a durable line that was
    truncated, so `salvage_rows` keeps its complete rows.
    """
    line_error = None
    for line_number, line in enumerate(lines, 2):
        log.damage_reason, line_error = log.damage_reason or line_error, None
        try:
            add_rows(log, [] if line.isspace() else check_rows(json_bytes.parse(line)))
        except DecodeError as error:
            line_error = f"line {line_number}: {error}"
            salvage_rows(log, [line])
    log.has_unfinished_write = line_error is not None


def merge_typescript_rows(directory: Directory, log: LogContents) -> None:
    """Add the rows of `jti.json` to `log`, except rows that were later extended or pruned in `log`."""
    rows = directory.problems.try_read(
        lambda name: directory.parse_file(name, _decode_typescript_rows), TYPESCRIPT_NAME
    )
    for jti, until_ms, _ in rows or ():
        if until_ms > (log.rows[jti][0] if jti in log.rows else log.pruned_until_ms):
            add_rows(log, [(jti, until_ms, None)])


def _decode_typescript_rows(name: str, data: bytes, modified_us: int) -> list[NamedJtiRow]:
    """Return the rows of `jti.json`, or raise `DecodeError`."""
    until_ms_by_jti = json_bytes.parse(data)
    if not isinstance(until_ms_by_jti, dict):
        raise DecodeError("not a JSON object")
    return check_rows([[jti, until_ms, None] for jti, until_ms in until_ms_by_jti.items()])
