"""Argument validation.

Each check returns the value in its stored form, or raises `InvalidInputError`. A message names the argument
and the reason but never the value, which could be a token passed as the wrong argument.
"""

import math
import os
import re
import sys
from datetime import timedelta
from pathlib import Path
from uuid import UUID

from .errors import InvalidInputError
from .secret import Secret

type Id = str | UUID | int
type StrPath = str | os.PathLike[str]

MAX_ID_LENGTH = 1024
MAX_TYPE_LENGTH = 2**16
MAX_TOKEN_LENGTH = 2**20
MAX_UNTIL_MS = 10**14
UUID_PATTERN = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")

_CENTURY_S = 100 * 365 * 86_400
_MAX_DIGITS = 4300  # Python's default limit on the digits of an integer in string conversion.
_SAFE_INTEGER_LIMIT = 10**640  # `sys.set_int_max_str_digits` accepts no limit below 640 digits.
_SURROGATE_PAIR_PATTERN = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def create_type_error(name: str, expected_type: str, value: object) -> InvalidInputError:
    """Return the error for the argument `name`, whose `value` is not of `expected_type`."""
    return InvalidInputError(f"{name} must be {expected_type}, not {type(value).__name__}")


def describe_invalid_scalar(value: object) -> str | None:
    """Return the reason why `value` would not read back equal from JSON, or `None` if it is valid."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE_PAIR_PATTERN.search(value):
            return "has a high surrogate directly before a low one, which would read back as one character"
    elif isinstance(value, int):
        if abs(value) >= _SAFE_INTEGER_LIMIT:
            max_digits = min(sys.get_int_max_str_digits() or _MAX_DIGITS, _MAX_DIGITS)
            if abs(value) >= 10**max_digits:
                return f"is an integer of more than {max_digits:,} digits"
    elif isinstance(value, float):
        if not math.isfinite(value):
            return "is NaN or infinity, and must be finite"
    elif value is not None:
        type_name = type(value).__name__
        remedy = ": to keep every digit, parse the body with parse_float=str" * (type_name == "Decimal")
        return f"is of type {type_name}, which JSON cannot represent{remedy}"
    return None


def _check_scalar(name: str, value: object) -> None:
    if reason := describe_invalid_scalar(value):
        raise InvalidInputError(f"{name} {reason}")


def check_text(name: str, value: object, max_length: float = math.inf) -> str:
    if type(value) is str and value.isascii() and len(value) <= max_length:
        return value
    if not isinstance(value, str):
        raise create_type_error(name, "a string", value)
    if len(value) > max_length:
        raise InvalidInputError(f"{name} must have at most {max_length:,} characters, not {len(value):,}")
    _check_scalar(name, value)
    return str.__str__(value)  # A subclass of `str` might override formatting or comparison.


def check_key(name: str, value: object) -> str:
    """Check that `value` is a string identifier, such as a jti. `value` is not normalized."""
    if isinstance(value, str) and not 1 <= len(value) <= MAX_ID_LENGTH:
        raise InvalidInputError(f"{name} must have 1 to {MAX_ID_LENGTH:,} characters, not {len(value):,}")
    return value if type(value) is str and value.isascii() else check_text(name, value)


def check_id(name: str, value: object) -> str:
    if type(value) is str and value.isascii() and 1 <= len(value) <= MAX_ID_LENGTH:
        id_string = value
    elif isinstance(value, str):
        id_string = check_key(name, value)
    elif isinstance(value, UUID):
        return str(value)
    elif isinstance(value, int) and not isinstance(value, bool):
        id_string = check_key(name, str(check_integer(name, value)))
    else:
        raise create_type_error(name, "a string, a UUID or an integer", value)
    lowercase_id = id_string.lower()
    return lowercase_id if lowercase_id != id_string and UUID_PATTERN.fullmatch(id_string) else id_string


def check_integer(name: str, value: object, *, minimum: int | None = None) -> int:
    if type(value) is not int or abs(value) >= _SAFE_INTEGER_LIMIT:
        if not isinstance(value, int) or isinstance(value, bool):
            raise create_type_error(name, "an integer", value)
        value = int(value)
        _check_scalar(name, value)
    if minimum is not None and value < minimum:
        raise InvalidInputError(f"{name} must be at least {minimum}")
    return value


def check_number(name: str, value: object) -> float:
    if type(value) is int and abs(value) < _SAFE_INTEGER_LIMIT:
        return value
    if isinstance(value, float):
        _check_scalar(name, value)
        return float(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return check_integer(name, value)
    raise create_type_error(name, "a number", value)


def check_token(name: str, value: object, max_length: float = MAX_TOKEN_LENGTH) -> str:
    return check_text(name, value.reveal() if isinstance(value, Secret) else value, max_length)


def check_age(name: str, value: object) -> int:
    """Check that `value` is a non-negative `timedelta`, and return `value` in microseconds."""
    if not isinstance(value, timedelta):
        raise create_type_error(name, "a timedelta", value)
    if value < timedelta(0):
        raise InvalidInputError(f"{name} must not be negative")
    return value // timedelta(microseconds=1)


def check_until_ms(value: object) -> float:
    """Check that `value` is a jti's expiry time in Unix milliseconds.

    A `value` in another unit would silently disable replay protection.
    """
    if isinstance(value, (int, float)) and 10**11 <= value < MAX_UNTIL_MS:
        return value
    raise InvalidInputError(
        "until_ms must be a finite Unix time in milliseconds, from 10^11 to below 10^14, not seconds or a "
        "duration: pass (exp + leeway) * 1000"
    )


def check_directory(directory: StrPath) -> Path:
    """Check `directory`, and return it as an absolute path.

    A `..` component is kept, because normalizing it after a symbolic link would change the path's target.
    """
    path_string = os.fspath(directory) if isinstance(directory, os.PathLike) else directory
    if not isinstance(path_string, str):
        raise create_type_error("directory", "a string or a Path", path_string)
    if not path_string or "\0" in path_string:
        raise InvalidInputError("directory must not be empty or contain a NUL character")
    try:
        os.fsencode(path_string)
    except UnicodeEncodeError:
        raise InvalidInputError(
            "directory contains a character that the file system encoding cannot represent"
        ) from None
    return Path(path_string).absolute()


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise create_type_error(name, "True or False", value)
    return value


def check_seconds(name: str, value: object) -> float:
    """Check that `value` is a timeout in seconds, which may be infinite.

    The result is capped at `_CENTURY_S`, which acts as no timeout but, unlike infinity, is safe in
    arithmetic.
    """
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        raise create_type_error(name, "a number of seconds", value)
    if not value >= 0:
        raise InvalidInputError(f"{name} must be 0 or more seconds")
    return min(value, _CENTURY_S)
