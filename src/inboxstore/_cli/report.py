"""`Report`, the result of a CLI command."""

from collections.abc import Callable, Iterable
from typing import NamedTuple


class Report(NamedTuple):
    """A command's result in two forms: `data` for `--json`, and `lines` for human-readable output."""

    data: object  # If `data` is an iterator, it is printed as a JSON array.
    lines: Iterable[str]
    # If `warning` is a callable, it is called after `data` or `lines` has been printed.
    warning: str | Callable[[], str | None] | None = None
    status: int = 0
