"""Reads `incoming/` for the admin commands, without ingesting the files."""

from collections.abc import Iterable, Iterator
from functools import partial

from .._entries.record import Record
from .._fs.directory import Directory
from .._storage.codec import decode_spooled_file
from .names import is_spooled, select_gapless_names


def list_spooled_names(incoming_directory: Directory) -> list[str]:
    """Return the sorted names of the spooled files.

    The result includes the file of every `put` that has returned. The file of a concurrent `put` is included
    only if the files of all earlier `put` calls are: see `select_gapless_names`.
    """
    first_listing = list(filter(is_spooled, incoming_directory.handle.iter_names()))
    if not first_listing:
        return []
    return select_gapless_names(first_listing, filter(is_spooled, incoming_directory.handle.iter_names()))


def scan_spooled_files(
    incoming_directory: Directory, names: Iterable[str] | None = None
) -> Iterator[tuple[str, Record]]:
    """Yield `(name, record)` for `names`, by default for all spooled files in order.

    Unreadable files are reported to `incoming_directory.problems`.
    """
    read_record = partial(incoming_directory.parse_file, decode=decode_spooled_file)
    for name in list_spooled_names(incoming_directory) if names is None else names:
        if record := incoming_directory.problems.try_read(read_record, name):
            yield name, record
