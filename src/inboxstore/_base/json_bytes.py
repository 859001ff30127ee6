"""The JSON encoding and decoding that all stored files share."""

import json
from collections.abc import Iterator, Mapping
from itertools import batched
from typing import Any

# UTF-8 cannot encode a lone surrogate. `backslashreplace` escapes it as \udXXX, which is valid JSON.
UTF_8 = "utf-8", "backslashreplace"

_ITEMS_PER_PART = 4096
_encode_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":")
).encode


class DecodeError(Exception):
    """Stored data is invalid. The message gives the reason without quoting the data."""


class NewerFormatError(Exception):
    """Stored data has a newer format, which only a later release can validate.

    The message states how the newer format was detected.
    """


def dump(value: object) -> bytes:
    """Encode `value`, which must already be validated, as compact UTF-8 JSON."""
    return _encode_json(value).encode(*UTF_8)


def dump_in_parts(members: Mapping[str, object]) -> Iterator[bytes]:
    """Encode `members` as a JSON object, and yield the bytes in parts.

    A list in `members` may be too long for one `dump` call, so it is encoded `_ITEMS_PER_PART` items at a
    time. An iterator is encoded as a list.
    """
    yield b"{"
    for member_index, (name, value) in enumerate(members.items()):
        yield b"%b%b:" % (b"," if member_index else b"", dump(name))
        if isinstance(value, (list, Iterator)):
            encoded_chunks = (dump(chunk)[1:-1] for chunk in batched(value, _ITEMS_PER_PART, strict=False))
            yield b"[" + next(encoded_chunks, b"")
            yield from (b"," + encoded_chunk for encoded_chunk in encoded_chunks)
            yield b"]"
        else:
            yield dump(value)
    yield b"}"


def parse(data: bytes) -> Any:
    """Decode the JSON in `data`, or raise `DecodeError`."""
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        reason = f"not valid JSON (syntax error at character {error.pos + 1})" if data else "empty"
    except UnicodeDecodeError as error:
        reason = f"not valid Unicode (decoding error at byte {error.start + 1})"
    except ValueError, RecursionError:
        reason = "contains an integer with too many digits or is nested too deeply"
    # `DecodeError` is raised outside the `except` blocks, because the caught exceptions reference the whole
    # file and would be retained in `__context__`.
    raise DecodeError(reason)
