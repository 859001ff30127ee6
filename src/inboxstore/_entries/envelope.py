"""Validates an envelope and encodes it as JSON. A value that would not survive a round trip is rejected."""

import builtins
import math
from collections.abc import Mapping
from typing import Any

from .._base import json_bytes
from .._base.errors import InvalidInputError
from .._base.validation import create_type_error, describe_invalid_scalar

TOKEN_MEMBER = "invocation_token"

_MAX_DEPTH = 200
_MAX_BYTES = 32 * 2**20
_MIN_MEMOIZED_BYTES = 4096
_SHORT_INTEGER_DIGITS = 100
_SENTINEL = object()
_SIZE_LIMIT_MESSAGE = "envelope is larger than 32 MiB as JSON"
# The tests on Windows run on Python 3.14, which has no `frozendict`.
_OBJECT_TYPES: tuple[type[dict[Any, Any]], ...] = dict, getattr(builtins, "frozendict", dict)
_CONTAINER_TYPES: tuple[type, ...] = list, tuple, *_OBJECT_TYPES


class _ValidationError(Exception):
    """An invalid value in an envelope.

    As the exception propagates, each enclosing container appends itself and the value's key to `path`.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[tuple[object, str | int]] = []


def encode_envelope(envelope: object) -> bytes:
    """Validate a caller's `envelope` and return it as JSON bytes, or raise `InvalidInputError`."""
    envelope = check_envelope(envelope)
    try:
        if (
            _validate_and_estimate_size(envelope, 1, {}) <= _MAX_BYTES
            and len(encoded_envelope := json_bytes.dump(envelope)) <= _MAX_BYTES
        ):
            return encoded_envelope
        message = _SIZE_LIMIT_MESSAGE
    except _ValidationError as error:
        message = _format_validation_error(error)
    # Raising outside the `except` block omits `__context__`, whose `path` references the envelope.
    raise InvalidInputError(message)


def encode_parsed_envelope(envelope: object) -> bytes:
    """Return an `envelope` that was parsed from a file as JSON bytes.

    The parser has validated most values, and the size and depth limits apply only to new envelopes.
    """
    members = check_envelope(envelope)
    try:
        return json_bytes.dump(members)
    except ValueError, RecursionError:
        pass
    return encode_envelope(members)  # Raises an error with the reason and the JSON path.


def check_envelope(envelope: object) -> dict[Any, Any]:
    if not isinstance(envelope, (dict, Mapping)):
        raise create_type_error("envelope", "a dict", envelope)
    if TOKEN_MEMBER in envelope:
        raise InvalidInputError(
            f"envelope contains an {TOKEN_MEMBER}, which could leak: use InboxEntry.from_event to extract it"
        )
    return envelope if type(envelope) is dict else copy_mapping("envelope", envelope)


def copy_mapping(name: str, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copy `mapping`, the argument `name`, to a `dict`. A repeated form field raises `InvalidInputError`."""
    if type(mapping) is dict:
        return mapping.copy()
    if reason := _describe_repeated_field(mapping):
        raise InvalidInputError(f"{name} {reason}")
    return dict(mapping.items())  # `dict(mapping)` would copy the internal lists of Django's `QueryDict`.


def _describe_lossy_mapping(mapping: Mapping[Any, Any]) -> str | None:
    """Return the error text if `json` would drop values of the nested `mapping`."""
    # A `dict` subclass such as Flask's `request.values` stores its items outside the underlying `dict`.
    if isinstance(mapping, dict) and len(mapping) and not dict.__len__(mapping):
        return f"is a {type(mapping).__name__}, which JSON would store as empty: pass dict(value.items())"
    return _describe_repeated_field(mapping)


def _describe_repeated_field(mapping: Mapping[Any, Any]) -> str | None:
    """Return the error text if `mapping` is a web framework's form that has several values for one key."""
    for method_name in "getlist", "getall":
        if callable(get_values := getattr(type(mapping), method_name, None)):
            for key in mapping:
                if len(get_values(mapping, key)) > 1:
                    return (
                        f"repeats the field {str(key)[:40]!r}, and a dict keeps only one value: "
                        f"pass {{key: form.{method_name}(key) for key in form}}"
                    )
            break
    return None


def _validate_and_estimate_size(container: Any, depth: int, size_cache: dict[tuple[int, int], int]) -> int:
    """Validate `container`, and return a lower bound on its JSON size.

    The traversal stops when `size` exceeds `_MAX_BYTES`. A few containers that are referenced repeatedly can
    expand to a very large document, so `size_cache` memoizes the sizes of large containers, and a value that
    is `previous_container` is not traversed again.
    """
    if depth > _MAX_DEPTH:
        raise _ValidationError(f"is nested more than {_MAX_DEPTH} levels deep")
    if size_cache and (cached_size := size_cache.get((id(container), depth))):
        return cached_size
    size, values = 2 * len(container), container  # An array item needs at least `0,`.
    if isinstance(container, _OBJECT_TYPES):
        if type(container) is not dict and (reason := _describe_lossy_mapping(container)):
            raise _ValidationError(reason)
        try:
            joined_keys = " ".join(container)
        except TypeError:
            invalid_key = next(key for key in container if not isinstance(key, str))
            raise _ValidationError(
                f"has a key of type {type(invalid_key).__name__}, but keys must be strings"
            ) from None
        if (
            not joined_keys.isascii()
            and len(joined_keys) <= _MAX_BYTES
            and (reason := describe_invalid_scalar(joined_keys))
        ):
            raise _ValidationError(f"has a key that {reason}")
        size = 2 * size + len(joined_keys)  # An object member needs at least `"":0,`.
        values = container.values()
    previous_container, previous_size = _SENTINEL, 0
    try:
        for value in values:
            if size > _MAX_BYTES:
                break
            if value is previous_container:
                size += previous_size
                continue
            if isinstance(value, str):
                size += len(value) + 1
                if value.isascii() or size > _MAX_BYTES:
                    continue
            elif isinstance(value, int):
                size += (extra_digit_count := value.bit_length() // 4)
                if extra_digit_count < _SHORT_INTEGER_DIGITS:
                    continue
            elif isinstance(value, _CONTAINER_TYPES):
                previous_container, previous_size = (
                    value,
                    _validate_and_estimate_size(value, depth + 1, size_cache),
                )
                size += previous_size
                continue
            elif value is None or (isinstance(value, float) and math.isfinite(value)):
                size += 2
                continue
            if reason := describe_invalid_scalar(value):
                raise _ValidationError(reason)
    except _ValidationError as error:
        members = container.items() if isinstance(container, _OBJECT_TYPES) else enumerate(container)
        error.path.append((container, next(key for key, member in members if member is value)))
        raise
    if size > _MIN_MEMOIZED_BYTES:
        size_cache[id(container), depth] = size
    return size


def _format_validation_error(error: _ValidationError) -> str:
    """Return the message for `error`, with the JSON path of the invalid value.

    A cycle exceeds `_MAX_DEPTH`, and is recognized by a container that occurs twice in `error.path`.
    """
    reason, path_segments, visited_ids = error.reason, list[str](), set[int]()
    for container, key in reversed(error.path):
        if id(container) in visited_ids:
            reason = "contains itself (a cycle)"
            break
        visited_ids.add(id(container))
        path_segments.append(f"[{key[:40]!r}]" if isinstance(key, str) else f"[{key}]")
    if len(path_segments) > 12:
        path_segments[6:-6] = ["..."]
    return f"envelope{''.join(path_segments)} {reason}"
