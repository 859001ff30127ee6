"""Escapes user-supplied strings, so that no raw control character is written to a log or a terminal."""

import os
import re
import shlex
import sys


def escape_unprintable(text: str) -> str:
    """Return `text` with each unprintable character replaced by its escape sequence."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote_for_shell(path: os.PathLike[str] | str) -> str:
    """Return `path` quoted as one printable shell argument that the shell parses back to `path`."""
    return (
        _quote_for_windows(os.fspath(path)) if sys.platform == "win32" else _quote_for_posix(os.fspath(path))
    )


def _quote_for_windows(text: str) -> str:
    """Quote `text` for both cmd and PowerShell if possible, and otherwise for PowerShell."""
    if re.fullmatch(r"[\w:\\/.~-]+", text, re.ASCII):
        return text
    if text.isprintable() and not re.search('[$`%!"\u201c-\u201e]|\\\\$', text):
        return f'"{text}"'
    if text.isprintable():  # PowerShell treats typographic quotes as ASCII quotes.
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"
    code_units = memoryview(text.encode("utf-16-le", "surrogatepass")).cast("H")
    return (
        '"'
        + "".join(
            chr(code_unit) if code_unit < 127 and chr(code_unit).isalnum() else f"$([char]{code_unit})"
            for code_unit in code_units
        )
        + '"'
    )


def _quote_for_posix(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    escaped_bytes = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\{byte:03o}"
        for byte in os.fsencode(text)
    )
    return f"$'{''.join(escaped_bytes)}'"
