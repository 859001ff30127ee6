"""Collects or raises the problems that a directory scan detects."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .._base.errors import DamagedStoreError, UnsafePathError
from .._base.json_bytes import DecodeError, NewerFormatError
from .._base.quoting import quote_for_shell

_MAX_LISTED_PROBLEMS = 20


class Problem(NamedTuple):
    """A problem that was detected in one file."""

    file: str
    kind: str  # One of "unsafe", "damaged", "unreadable", "unfinished" or "clock".
    reason: str


class ProblemCollector:
    """Collects the problems of damaged files, so that one `DamagedStoreError` reports all the files.

    An error other than `DecodeError` is raised immediately, unless `collects_all` is true.
    """

    def __init__(self, path: Path, *, collects_all: bool = False) -> None:
        self.collected: list[Problem] = []
        self._path = path
        self._collects_all = collects_all

    def try_read[T](self, read_file: Callable[[str], T], name: str) -> T | None:
        """Return `read_file(name)`. If `read_file` fails, call `report_problem` and return `None`."""
        try:
            return read_file(name)
        except (DecodeError, UnsafePathError) as error:
            self.report_problem(name, error)
        except OSError as error:
            error.filename = str(self._path / name)
            self.report_problem(name, error)
        except NewerFormatError as error:
            self.report_problem(
                name, DamagedStoreError(f"{quote_for_shell(self._path / name)} {error}: upgrade inboxstore")
            )
        except MemoryError:
            self.report_problem(
                name, OSError(f"out of memory while reading {quote_for_shell(self._path / name)}")
            )
        return None

    def report_problem(self, name: str, error: Exception) -> None:
        """Record `error` as a problem of the file `name`.

        Unless `collects_all` is true, any `error` other than a `DecodeError` is raised instead.
        """
        if isinstance(error, DecodeError):
            self.collected.append(Problem(name, "damaged", str(error)))
        elif not self._collects_all:
            raise error
        elif not isinstance(error, FileNotFoundError):  # A running owner process may have pruned the file.
            kind = "unsafe" if isinstance(error, UnsafePathError) else "unreadable"
            self.collected.append(Problem(name or ".", kind, str(error)))

    def merge_problems(self, child_collector: ProblemCollector, subdirectory: str) -> None:
        """Add the problems of `child_collector`, with `subdirectory` prefixed to their file names."""
        self.collected += [
            problem._replace(file=Path(subdirectory, problem.file).as_posix())
            for problem in child_collector.collected
        ]

    def raise_if_damaged(self) -> None:
        """Raise `DamagedStoreError` if any problem was collected."""
        descriptions = [
            f"{file}: {reason}" for file, _, reason in sorted(self.collected)[:_MAX_LISTED_PROBLEMS]
        ]
        quoted_path = quote_for_shell(self._path)
        if len(self.collected) > len(descriptions):
            descriptions.append(
                f"and {len(self.collected) - len(descriptions)} more, "
                f"which `inboxstore check {quoted_path}` lists"
            )
        if descriptions:
            raise DamagedStoreError(
                f"damaged files in {quoted_path}: {'; '.join(descriptions)}. "
                f"Restore them, or quarantine them with `inboxstore repair {quoted_path}`"
            )
