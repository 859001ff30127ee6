"""A string wrapper that prevents a token from being printed accidentally."""

import hmac
from typing import NoReturn, Self

from .errors import InvalidInputError


class Secret:
    """A token that is redacted when it is printed or logged.

    `str`, `repr` and `format` return `[redacted]`, and `reveal()` returns the token. Two secrets are compared
    in constant time, and a secret never equals a `str`. Pickling raises `TypeError`.

    Args:
        text: The token.

    Raises:
        InvalidInputError: `text` is not a `str`.
    """

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise InvalidInputError(f"a token must be a string, not {type(text).__name__}")
        self._text = text

    def reveal(self) -> str:
        """Return the unredacted token.

        Returns:
            The `text` that was passed to the constructor.
        """
        return self._text

    def __repr__(self) -> str:
        return "[redacted]"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Secret):
            return NotImplemented
        return hmac.compare_digest(
            *(secret._text.encode("utf-8", "surrogatepass") for secret in (self, other))
        )

    def __hash__(self) -> int:
        return hash(self._text)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a Secret cannot be pickled")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self
