"""Converts between a `Record` and the JSON content of an entry file or a spooled file."""

import json
import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from json.encoder import encode_basestring as quote
from operator import methodcaller
from typing import Any

from .._base import json_bytes
from .._base.errors import InvalidInputError
from .._base.json_bytes import DecodeError, NewerFormatError
from .._base.validation import check_integer, check_text
from .._entries.envelope import TOKEN_MEMBER, encode_parsed_envelope
from .._entries.record import CLOSED, MAX_TIME_US, Record, create_checked_record
from .._entries.transitions import clear_failures
from . import legacy
from .names import get_entry_file_name

# An envelope above this size is written as a separate buffer, because copying it would double the memory use
# of a batch.
_MAX_COPIED_ENVELOPE_BYTES = 2**18

_REQUIRED_MEMBERS = frozenset(Record._fields[: Record._fields.index("arrival") + 1])
_FAILURE_MEMBERS = "count", "error", "due_us", "interruptions", "since_us"


def encode_entry_file(record: Record) -> bytes:
    return b"".join(encode_in_parts(record))


def encode_in_parts(record: Record) -> Sequence[bytes]:
    """Return the content of the entry file of `record`, as one or more buffers.

    `record.envelope` is already JSON and the other members are scalars, so no JSON encoder is needed.
    """
    event_id = record.event_id
    seq = record.seq
    event_type = record.type
    run_id = record.run_id
    envelope = record.envelope
    token = record.token
    iat = record.token_iat
    jti = record.token_jti
    state = record.state
    deliveries = record.deliveries
    arrival = record.arrival
    prefix = (
        f'{{"event_id":{quote(event_id)},"seq":{"null" if seq is None else seq},"type":{quote(event_type)},'
        f'"run_id":{"null" if run_id is None else quote(run_id)},"envelope":'
    )
    suffix = (
        f',"token":{"null" if token is None else quote(token)},"token_iat":{"null" if iat is None else iat},'
        f'"token_jti":{"null" if jti is None else quote(jti)},"state":"{state}","deliveries":{deliveries},'
        f'"arrival":{arrival}'
    )
    failure_json = b""
    if record.since_us is not None:
        failure_values = (
            record.failures,
            record.last_error,
            record.due_us,
            record.interruptions,
            record.since_us,
        )
        failure_json = b',"failure":' + json_bytes.dump(
            dict(zip(_FAILURE_MEMBERS, failure_values, strict=True))
        )
    parts = prefix.encode(*json_bytes.UTF_8), envelope, suffix.encode(*json_bytes.UTF_8) + failure_json + b"}"
    return parts if len(envelope) > _MAX_COPIED_ENVELOPE_BYTES else [b"".join(parts)]


def encode_spooled_file(record: Record) -> bytes:
    """Return the content of the spooled file of `record`. Ingestion assigns the final `arrival`."""
    try:
        return encode_entry_file(clear_failures(record)._replace(arrival=1))
    except ValueError:
        raise create_integer_limit_error() from None


def create_integer_limit_error() -> InvalidInputError:
    """Return the error that replaces a `ValueError` from `encode_in_parts`.

    `encode_in_parts` raises `ValueError` if the application called `sys.set_int_max_str_digits` with a lower
    limit after the entry was validated.
    """
    return InvalidInputError(
        "an integer in the entry has more digits than sys.get_int_max_str_digits() allows "
        f"({sys.get_int_max_str_digits()})"
    )


def decode_entry_file(name: str, data: bytes, updated_us: int) -> Record:
    """Decode the content of the entry file `name`. Raises `DecodeError` or `NewerFormatError`."""
    record = decode_spooled_file(name, data, updated_us)
    expected_name = get_entry_file_name(record.event_id)
    if name != expected_name and not legacy.is_case_variant(name, record.event_id):
        raise DecodeError(
            f"file name does not match event_id (unless the file is a copy, rename it to {expected_name})"
        )
    return record


def decode_spooled_file(name: str, data: bytes, updated_us: int) -> Record:
    """Decode `data` like `decode_entry_file`, without checking that `name` matches the event id."""
    members, envelope = _parse_members(data)
    if not isinstance(members, dict):
        raise DecodeError("not a JSON object")
    failure = members.pop("failure", None)
    if members.keys() != _REQUIRED_MEMBERS:
        if missing_names := ", ".join(sorted(_REQUIRED_MEMBERS - members.keys())):
            raise DecodeError(f"missing JSON members: {missing_names}")
        raise NewerFormatError("has a JSON member that this release does not support")
    try:
        arrival = check_integer("arrival", members["arrival"], minimum=1)
        record = create_checked_record(
            members, envelope or encode_parsed_envelope(members["envelope"]), arrival, updated_us
        )
        if failure is not None and record.state != CLOSED:
            record = _decode_failure(record, failure)
    except InvalidInputError as error:
        raise DecodeError(str(error)) from None
    return record


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


_parse_json_value = json.JSONDecoder(
    parse_float=_parse_finite_float, parse_constant=_parse_finite_float
).raw_decode
# These hooks discard each parsed value, and return only whether an object contains `TOKEN_MEMBER`, because
# decoded values can use 15 times the memory of their JSON text. The tests on Windows run on Python 3.14,
# which has no `array_hook`.
_DISCARDING_HOOKS: dict[str, Any] = {
    "parse_float": lambda text: bool(_parse_finite_float(text)),
    "object_hook": methodcaller("__contains__", TOKEN_MEMBER),
    **({"array_hook": bool} if sys.version_info.minor >= 15 else {}),
}
_validate_json_value = json.JSONDecoder(parse_constant=_parse_finite_float, **_DISCARDING_HOOKS).raw_decode

_ENVELOPE_KEY_PATTERN = re.compile(rb'"envelope"\s*:\s*(?=\{)')
_ENVELOPE_VALUE_PATTERN = re.compile(rb'.*\}(?=\s*,\s*"token"\s*:)', re.DOTALL)


def _parse_members(data: bytes) -> tuple[Any, bytes | None]:
    """Return `(members, envelope_bytes)`. `envelope_bytes` is `None` if the envelope must be re-encoded."""
    with suppress(MemoryError):
        return _parse_standard_layout(data) or (json_bytes.parse(data), None)
    # After a `MemoryError`, the envelope is extracted without validation. If the envelope cannot be decoded
    # later, only the entry's handler fails.
    if (key_match := _ENVELOPE_KEY_PATTERN.search(data)) and (
        envelope_match := _ENVELOPE_VALUE_PATTERN.match(data, key_match.end())
    ):
        with suppress(DecodeError):
            members = json_bytes.parse(
                b"%b0%b" % (data[: envelope_match.start()], data[envelope_match.end() :])
            )
            if isinstance(members, dict) and members.keys() >= _REQUIRED_MEMBERS and members["envelope"] == 0:
                return members, envelope_match[0]
    raise MemoryError


def _parse_standard_layout(data: bytes) -> tuple[Any, bytes] | None:
    """Return the members and the envelope as a slice of `data`, which avoids re-encoding the envelope.

    Returns `None` if `data` is damaged or does not have the layout that a store writes.
    """
    try:
        text = data.decode()
        start_offset = text.index(',"envelope":') + len(',"envelope":')
        has_token, end_offset = _validate_json_value(text, start_offset)
        prefix = text[:start_offset]
        suffix = text[end_offset:]
        is_object = text[start_offset] == "{"
        del text  # Free the memory of `text` before the envelope is copied.
        text_without_envelope = f"{prefix}0{suffix}"
        members, parsed_length = _parse_json_value(text_without_envelope)
        if (
            is_object
            and not has_token
            and parsed_length == len(text_without_envelope)
            and members["envelope"] == 0
        ):
            return members, data[len(prefix.encode()) : len(data) - len(suffix.encode())]
    except ValueError, RecursionError, LookupError, TypeError:
        pass
    return None


def _decode_failure(record: Record, members: object) -> Record:
    required_names = _FAILURE_MEMBERS[:-1]
    if not isinstance(members, dict) or not members.keys() >= set(required_names):
        raise DecodeError(f"failure must be a JSON object with the members {', '.join(required_names)}")
    if not members.keys() <= set(_FAILURE_MEMBERS):
        raise NewerFormatError("has a JSON member in 'failure' that this release does not support")
    due_us, since_us = (
        None
        if members.get(name) is None
        else min(check_integer(f"failure.{name}", members[name], minimum=0), MAX_TIME_US)
        for name in ("due_us", "since_us")
    )
    failed_record = record._replace(
        failures=check_integer("failure.count", members["count"], minimum=0),
        last_error=check_text("failure.error", members["error"]),
        due_us=due_us,
        interruptions=check_integer("failure.interruptions", members["interruptions"], minimum=0),
        since_us=since_us,
    )
    return legacy.upgrade_failure(failed_record)


def recover_event_id(name: str, data: bytes) -> str | None:
    """Return the event id of a damaged file, if it can be recovered from `name` or `data`."""
    candidate_ids = filter(None, [name.removeprefix("entry-").removesuffix(".json"), parse_leading_id(data)])
    return next(
        (event_id for event_id in candidate_ids if get_entry_file_name(event_id).lower() == name.lower()),
        None,
    )


def parse_leading_id(data: bytes) -> str | None:
    """Return the first `event_id` member in `data`, which may be truncated or damaged, or `None`."""
    if match := re.search(rb'"event_id"\s*:\s*("(?:[^"\\]|\\.){1,8192}")', data):
        with suppress(DecodeError):
            return str(json_bytes.parse(match[1]))
    return None
