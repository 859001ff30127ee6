"""Encodes and decodes the jti log. `legacy.py` reads the earlier formats.

The log is a header line, then one line of rows per batch. A row contains the full state of its jti, and the
last row for a jti takes precedence. In format 2 each line ends with its checksum, and the header counts the
batches that are known to be durable. Any data after those batches may be an unfinished write.
"""

import codecs
import math
import struct
from binascii import crc32
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

from .._base import json_bytes
from .._base.errors import InvalidInputError
from .._base.json_bytes import DecodeError, NewerFormatError
from .legacy import read_format_1
from .log_contents import LogContents, add_rows, clamp_until_ms, salvage_rows
from .table import JtiRows, NamedJtiRow

PADDING = b" "  # Preallocated space is filled with whitespace, because JSON tools skip it.

_FORMAT_VERSION = 2
_ROWS_PER_LINE = 1000  # Encoding or parsing a line holds the GIL, so lines are kept short.
_MAX_LINE_BYTES = 16 * 2**20  # A full batch of maximum-length ids is 13 MB.
_CHECKSUM_TEMPLATE = b',"crc":"%08x"}'
_CHECKSUM_LENGTH = len(_CHECKSUM_TEMPLATE % 0)


def encode_header(pruned_until_ms: float, batch_count: int) -> bytes:
    """Return the header line. `batch_count` is padded, so that the header can be overwritten in place."""
    encoded_time = json_bytes.dump(pruned_until_ms)
    return _append_checksum(
        b'{"format":%d,"pruned_until_ms":%b,"batches":%12d' % (_FORMAT_VERSION, encoded_time, batch_count)
    )


def encode_batch(batch_number: int, rows: list[NamedJtiRow]) -> bytes:
    return _append_checksum(b'{"batch":%d,"rows":%b' % (batch_number, json_bytes.dump(rows)))


def count_batches(rows: JtiRows) -> int:
    """Return the number of batches that `encode_log` produces for `rows`."""
    return math.ceil(len(rows) / _ROWS_PER_LINE)


def encode_log(rows: JtiRows, pruned_until_ms: float) -> Iterator[bytes]:
    """Yield the log's lines one at a time, so that a large log is never entirely in memory."""
    named_rows = rows.iter_named_rows()
    batch_count = count_batches(rows)
    yield encode_header(pruned_until_ms, batch_count)
    for batch_index in range(batch_count):
        yield encode_batch(batch_index + 1, list(islice(named_rows, _ROWS_PER_LINE)))


def decode_log(file: IO[bytes]) -> LogContents:
    """Return the readable contents of `file`.

    Raise `NewerFormatError` if the header's `format` is greater than `_FORMAT_VERSION`.
    """
    log = LogContents()
    lines = _iter_lines(file)
    try:
        first_line = next(lines, b"")
        try:
            log.pruned_until_ms, durable_batch_count = _decode_header(first_line)
        except (DecodeError, InvalidInputError) as error:
            log.damage_reason = f"line 1: {error}"
            salvage_rows(log, chain([first_line], lines))
            return log
        log.has_header = True
        if durable_batch_count is None:
            read_format_1(log, lines)
        else:
            _read_format_2(log, first_line, lines, durable_batch_count)
    except DecodeError as error:
        log.damage_reason = log.damage_reason or str(error)
    return log


def _append_checksum(text: bytes) -> bytes:
    return text + _CHECKSUM_TEMPLATE % crc32(text) + b"\n"


def _strip_line(line: bytes) -> bytes:
    """Return `line` without the byte order mark and the whitespace that an editor may add."""
    return line.removeprefix(codecs.BOM_UTF8).strip(b" \r\n")


def _iter_lines(file: IO[bytes]) -> Iterator[bytes]:
    while line := file.readline(_MAX_LINE_BYTES):
        if len(line) == _MAX_LINE_BYTES:
            raise DecodeError("has a line of 16 MiB or more, so the remaining lines were not read")
        yield line


def _decode_header(line: bytes) -> tuple[float, int | None]:
    """Return `pruned_until_ms` and the number of durable batches, which is `None` in format 1."""
    header = json_bytes.parse(line)
    match header:
        case {"format": 1, "pruned_until_ms": pruned_until_ms} if "crc" not in header:
            return clamp_until_ms(pruned_until_ms), None
        case {
            "pruned_until_ms": int(pruned_until_ms) | float(pruned_until_ms),
            "batches": int(batch_count),
            "crc": str(),
        }:
            expected_line, actual_line = (
                _strip_line(encode_header(clamp_until_ms(pruned_until_ms), batch_count)),
                _strip_line(line),
            )
            if actual_line == expected_line:
                return pruned_until_ms, batch_count
            # If the checksum is valid for format 2, a higher `format` value is corruption, not a newer
            # format.
            if header.get("format") == _FORMAT_VERSION or actual_line.endswith(
                expected_line[-_CHECKSUM_LENGTH:]
            ):
                raise DecodeError("the checksum does not match the line's content")
    match header:
        case {"format": int(version)} if version > _FORMAT_VERSION:
            raise NewerFormatError(
                f"has format {version}, but this release supports formats up to {_FORMAT_VERSION}"
            )
    raise DecodeError("not a valid jti log header")


def _read_format_2(log: LogContents, header: bytes, lines: Iterator[bytes], durable_batch_count: int) -> None:
    offset = len(header)
    last_line = header
    for line_number, line in enumerate(lines, 2):
        if content := _strip_line(line):
            try:
                _add_batch(log, content)
            except DecodeError as error:
                if log.batch_count >= durable_batch_count:
                    log.has_unfinished_write = True
                    break
                log.damage_reason = f"line {line_number}: {error}"
                salvage_rows(log, chain([line], lines))
                return
            log.batch_count += 1
            log.end_offset = offset + len(line)
            last_line = line
        offset += len(line)
    if log.batch_count < durable_batch_count:
        log.damage_reason = (
            f"is truncated: it has {log.batch_count} batches, but the header counts {durable_batch_count}"
        )
    # An editor may have changed the header's length or removed the final newline. The log must then be
    # rewritten before an append.
    expected_header = encode_header(log.pruned_until_ms, durable_batch_count)
    is_appendable = header == expected_header and last_line.endswith(b"\n")
    log.end_offset = (log.end_offset or len(header)) if is_appendable else None


def _add_batch(log: LogContents, content: bytes) -> None:
    """Verify the checksum and the batch number of `content`, and add its rows to `log`.

    The rows are not validated: the store validated them before writing, and the checksum shows that they are
    unchanged.
    """
    if content[-_CHECKSUM_LENGTH:] != _CHECKSUM_TEMPLATE % crc32(content[:-_CHECKSUM_LENGTH]):
        raise DecodeError("the checksum does not match the line's content")
    match json_bytes.parse(content):
        case {"batch": batch_number, "rows": rows} if batch_number == log.batch_count + 1:
            with suppress(TypeError, ValueError, AttributeError, struct.error):
                return add_rows(log, rows)
    raise DecodeError(f"expected a valid batch with number {log.batch_count + 1}")
