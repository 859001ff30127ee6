"""Formats tables, ages and progress for the terminal."""

import math
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import batched, zip_longest

from .._base.quoting import escape_unprintable
from .._base.real_time import monotonic

SECONDS_PER_UNIT = {"d": 86_400, "h": 3600, "m": 60, "s": 1}

_MAX_PADDED_WIDTH = 64  # Limits the padding, so that one long id does not widen every row.
_ROWS_PER_CHUNK = 2000
_PROGRESS_INTERVAL_S = 0.25


def format_age(seconds: float) -> str:
    """Return `seconds` in the largest whole unit, such as `3h`."""
    return next(
        (
            f"{seconds // unit_seconds:.0f}{unit}"
            for unit, unit_seconds in SECONDS_PER_UNIT.items()
            if seconds >= unit_seconds
        ),
        "0s",
    )


def format_table(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield `rows` as printable lines with aligned columns. A column may widen with each chunk of rows."""
    widths: list[int] = []
    for chunk in batched(rows, _ROWS_PER_CHUNK, strict=False):
        cells = [
            ["-" if cell in (None, "") else escape_unprintable(str(cell)) for cell in row] for row in chunk
        ]
        required_widths = (
            min(max(map(_get_display_width, column)), _MAX_PADDED_WIDTH)
            for column in zip(*cells, strict=True)
        )
        widths = list(map(max, zip_longest(required_widths, widths, fillvalue=0)))
        for row in cells:
            padded_cells = (
                cell + " " * (width - _get_display_width(cell))
                for cell, width in zip(row[:-1], widths, strict=False)
            )
            yield "  ".join([*padded_cells, row[-1]])


def _get_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible_chars = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible_chars)


def truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_PADDED_WIDTH else f"{text[: _MAX_PADDED_WIDTH - 3]}..."


class Progress:
    """A progress line on stderr, shown if stderr is a terminal and `_PROGRESS_INTERVAL_S` has elapsed."""

    def __init__(self) -> None:
        self.is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._next_update_at = monotonic() + _PROGRESS_INTERVAL_S if self.is_terminal else math.inf
        self._line_width = 0

    def is_due(self) -> bool:
        """Return whether the time `_next_update_at` has been reached, so that `show` would print."""
        return monotonic() >= self._next_update_at

    def show(self, text: str) -> None:
        """Overwrite the progress line with `text`, if an update is due."""
        if self.is_due():
            self._next_update_at = monotonic() + _PROGRESS_INTERVAL_S
            self._line_width = max(self._line_width, len(text))
            print(f"\r{escape_unprintable(text):{self._line_width}}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Clear the progress line."""
        if self._line_width:
            print(f"\r{' ' * self._line_width}\r", end="", file=sys.stderr, flush=True)


def track_progress(names: Iterable[str]) -> Iterator[str]:
    """Return an iterator over `names` that prints the count of consumed names if stderr is a terminal."""

    def iter_with_progress() -> Iterator[str]:
        with closing(progress):
            for scanned_count, name in enumerate(names):
                if progress.is_due():
                    progress.show(f"scanned {scanned_count:,} files")
                yield name

    progress = Progress()
    return iter_with_progress() if progress.is_terminal else iter(names)


def print_error(message: str) -> None:
    print(f"inboxstore: {escape_unprintable(message)}", file=sys.stderr)
