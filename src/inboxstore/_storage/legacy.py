"""Reads the entry files of earlier formats, so that the other modules can assume the current format.

This module rewrites no file, so old data can also be opened on a full disk and without an owner process.
"""

from collections.abc import Iterable, Iterator
from itertools import filterfalse

from .._base.json_bytes import DecodeError
from .._base.validation import UUID_PATTERN
from .._entries.crashes import INTERRUPTED
from .._entries.record import Record
from .._fs.directory import Directory
from .names import FILE_NAME_PATTERN, get_entry_file_name


def upgrade_failure(record: Record) -> Record:
    """Convert the failure fields of a `record` from format 2 or 3 to the current format.

    Neither format has `since_us`. Format 2 also did not reset `interruptions` after a failure other than a
    crash.
    """
    if record.since_us is None:
        record = record._replace(since_us=record.updated_us)
    return (
        record._replace(interruptions=0)
        if record.interruptions and record.last_error != INTERRUPTED
        else record
    )


def is_case_variant(name: str, event_id: str) -> bool:
    """Return whether `name` is the file name of `event_id`, ignoring case.

    The TypeScript store can write a UUID in upper case.
    """
    return name.lower() == get_entry_file_name(event_id) and bool(UUID_PATTERN.fullmatch(event_id))


def find_case_variants(directory: Directory) -> dict[str, str]:
    """Map the lower-case form of each entry file name that has upper-case letters to the preferred name.

    The lower-case name is preferred if a file with that name also exists.
    """
    list_names = directory.handle.iter_names
    variant_names = sorted(filter(FILE_NAME_PATTERN.fullmatch, filterfalse(str.islower, list_names())))
    variants = {name.lower(): name for name in variant_names}
    return variants | {name: name for name in list_names() if name in variants} if variants else {}


def drop_shadowed_names(
    directory: Directory, names: Iterable[str], variants: dict[str, str]
) -> Iterator[str]:
    """Yield the `names` that have precedence according to `variants`.

    Every other name is reported as damaged, because its event has two files.
    """
    for name in names:
        if (preferred_name := variants.get(name.lower(), name)) == name:
            yield name
        else:
            directory.problems.report_problem(name, DecodeError(f"has the same event id as {preferred_name}"))
