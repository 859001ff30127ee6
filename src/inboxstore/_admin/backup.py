"""Creates a durable copy of a store, which may be open in another process."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from .._base.chunks import split_into_chunks
from .._base.errors import InboxError, UnsafePathError
from .._base.json_bytes import DecodeError
from .._base.quoting import quote_for_shell
from .._entries.record import CLOSED, Record, SortKey, get_sort_key
from .._fs import system
from .._fs.directory import Directory, create_directory
from .._fs.temporaries import NewFile
from .._fs.writable_directory import WritableDirectory
from .._jti.codec import encode_log
from .._jti.loader import read_jti_files
from .._jti.log_contents import LogContents
from .._layout.names import (
    INBOX_LOCK_NAME,
    INCOMING_NAME,
    LOG_NAME,
    MARKER_NAME,
    PAUSE_NAME,
    TEMPORARY_PREFIX,
    UNFINISHED_BACKUP_NAME,
)
from .._layout.store_directory import StoreDirectory
from .._spool.names import NO_RUN_KEY, parse_run_key
from .._spool.reader import list_spooled_names
from .._storage.codec import decode_entry_file
from .._storage.loader import ProgressTracker
from .._storage.names import FILE_NAME_PATTERN
from .client import Observer, send_request
from .read_only_store import ReadOnlyStore
from .requests import Request

_FILES_PER_CHUNK = 1024
_MAX_ATTEMPTS = 3
# Marks a backup that is complete but not yet renamed to `target`. A store that opens the backup deletes the
# marker, because the name starts with `TEMPORARY_PREFIX`.
_COMPLETE_BACKUP_MARKER = ".tmp-whole-backup"
_CLOCK_TICK_S = 0.02  # The coarsest resolution of the clock that sets file times.


def create_backup(directory: Path, target: Path, observer: Observer) -> tuple[dict[str, int], list[str]]:
    """Copy the store in `directory` to `target`.

    Return the numbers of copied entries, spooled files and jtis, and the reason for each skipped spooled
    file. An incomplete backup has the suffix `.unfinished`, and contains the file `UNFINISHED_BACKUP_NAME`,
    which prevents any store from opening the backup.
    """
    with closing(ReadOnlyStore(directory)) as store:
        store.require_store()
        if _path_exists(target):
            raise InboxError(f"{quote_for_shell(target)} already exists: specify a new directory")
        staging_path = target.with_name(f"{target.name}.unfinished")
        if Path(os.path.realpath(staging_path)).is_relative_to(os.path.realpath(directory)):
            raise InboxError(
                f"the backup would be created in {quote_for_shell(staging_path)}, within the store itself: "
                "specify another directory"
            )
        create_directory(staging_path)
        with closing(StoreDirectory(staging_path, "inbox")) as destination:
            _prepare_destination(destination)
            try:
                skip_reasons: list[str] = []
                counts = _copy_store(store, destination, skip_reasons, observer)
            except BaseException:
                with suppress(OSError, InboxError):
                    _clear_destination(destination)
                raise
            destination.handle.rename(UNFINISHED_BACKUP_NAME, _COMPLETE_BACKUP_MARKER)
            destination.fsync()
    system.move_directory(staging_path, target)
    with closing(Directory(target)) as target_directory:
        target_directory.handle.fsync_with_ancestors()
        target_directory.handle.remove(_COMPLETE_BACKUP_MARKER)
    return counts, skip_reasons


def _prepare_destination(destination: StoreDirectory) -> None:
    """Mark `destination` as an unfinished backup, and delete any files that an interrupted backup wrote."""
    names = list(destination.handle.iter_names())
    has_backup_marker = UNFINISHED_BACKUP_NAME in names or _COMPLETE_BACKUP_MARKER in names
    if not has_backup_marker and any(
        not name.startswith((TEMPORARY_PREFIX, INBOX_LOCK_NAME)) for name in names
    ):
        raise InboxError(
            f"{quote_for_shell(destination.path)} exists and is not an unfinished backup: move it, or "
            "specify another directory"
        )
    destination.save_file(UNFINISHED_BACKUP_NAME, [])
    _clear_destination(destination)


def _clear_destination(destination: StoreDirectory) -> None:
    def remove_files(directory: WritableDirectory, retained_names: set[str]) -> None:
        for error in directory.remove_files(set(directory.handle.iter_names()) - retained_names).values():
            raise error

    remove_files(destination, {UNFINISHED_BACKUP_NAME, INBOX_LOCK_NAME, INCOMING_NAME})
    if destination.contains(INCOMING_NAME):
        with closing(destination.open_subdirectory(INCOMING_NAME)) as incoming:
            remove_files(incoming, set())


def _copy_store(
    store: ReadOnlyStore, destination: StoreDirectory, skip_reasons: list[str], observer: Observer
) -> dict[str, int]:
    # The owner process deletes a spooled file only after storing its entry. Copy `incoming/` before listing
    # the entries, or an event could be missing from both listings.
    source = store.directory
    with store.open_incoming() as spool:
        spooled_count = _copy_spooled_files(spool, destination, skip_reasons, observer.track) if spool else 0
    entry_count = _write_files(
        destination, _iter_entry_files(source, _list_entry_names(source.path, observer), observer.track)
    )
    log = _read_jti_log(source)
    if source.problems.collected:
        file, kind, reason = source.problems.collected[0]
        raise InboxError(
            f"nothing was copied, because {file} is {kind}: {reason}. `inboxstore check "
            f"{quote_for_shell(source.path)}` lists all problems"
        )
    destination.save_file(LOG_NAME, encode_log(log.rows, log.pruned_until_ms))
    for name in [MARKER_NAME, PAUSE_NAME] if source.contains(PAUSE_NAME) else [MARKER_NAME]:
        destination.save_file(name, [])
    return {"entries": entry_count, "incoming": spooled_count, "jtis": len(log.rows)}


def _write_files(directory: WritableDirectory, files: Iterable[NewFile]) -> int:
    file_count = 0
    for chunk in split_into_chunks(files, _FILES_PER_CHUNK, lambda file: sum(map(len, file[1]))):
        for error in directory.replace_files(chunk, {}).values():
            raise OSError(error.errno, f"cannot write the backup ({error.strerror})", str(directory.path))
        file_count += len(chunk)
    return file_count


def _copy_spooled_files(
    incoming: Directory, destination: StoreDirectory, skip_reasons: list[str], track: ProgressTracker
) -> int:
    """Copy the files in `incoming` without parsing: a store opens despite a damaged or unsafe spooled file.

    Return the number of files copied, and append the reason for each skipped file to `skip_reasons`.
    """

    def read_file(name: str) -> NewFile | None:
        problem_count = len(incoming.problems.collected)
        try:
            return incoming.parse_file(name, lambda name, data, time_us: (name, [data], time_us))
        except (UnsafePathError, DecodeError) as error:  # Ingestion skips the file too.
            skip_reasons.append(str(error) if isinstance(error, UnsafePathError) else f"{name} {error}")
            # If `name` has a run key, write an empty file, which blocks the ingestion of the run's later
            # files in the backup, as the unreadable file does in the source store.
            return None if parse_run_key(name) in (None, NO_RUN_KEY) else (name, [], None)
        finally:
            del incoming.problems.collected[problem_count:]

    files = (incoming.problems.try_read(read_file, name) for name in track(list_spooled_names(incoming)))
    create_directory(destination.path / INCOMING_NAME)
    with closing(destination.open_subdirectory(INCOMING_NAME)) as destination_spool:
        file_count = _write_files(destination_spool, filter(None, files))
        destination_spool.fsync()
    return file_count


def _list_entry_names(path: Path, observer: Observer) -> list[str]:
    """Return the file name of every entry.

    A directory listing can miss a file that is replaced concurrently, so a listing is valid only if the
    directory's modification time did not change. After `_MAX_ATTEMPTS` invalid listings, request the names
    from the owner process, which needs free disk space for the response.
    """
    for _ in range(_MAX_ATTEMPTS):
        with closing(Directory(path, is_read_only=True)) as listed_directory:
            modified_us = listed_directory.handle.info.version.modified_us
            # A change in the same clock tick as the previous change would not alter `modified_us`. Some file
            # systems store only whole seconds.
            time.sleep(_CLOCK_TICK_S if modified_us % 10**6 else 100 * _CLOCK_TICK_S)
            names = list(filter(FILE_NAME_PATTERN.fullmatch, listed_directory.handle.iter_names()))
        with closing(Directory(path, is_read_only=True)) as reopened_directory:
            if reopened_directory.handle.info.version.modified_us == modified_us:
                return names
        del names  # Two lists of all names may not fit in memory.
    return list(send_request(path, Request("list-files"), observer)["files"])


def _iter_entry_files(source: Directory, names: list[str], track: ProgressTracker) -> Iterator[NewFile]:
    """Yield the files of closed entries, and then those of unfinished entries in reverse sort order.

    In any other order, the backup could contain an unfinished event although a later event of its run is
    closed, and a restore would apply the two in the wrong order. A missing file was pruned, and is skipped.
    """

    def read_entry(name: str) -> tuple[Record, NewFile]:
        return source.parse_file(
            name, lambda _, data, time_us: (decode_entry_file(name, data, time_us), (name, [data], time_us))
        )

    unfinished_entries: list[tuple[SortKey, str]] = []
    for name in track(names):
        if record_and_file := source.problems.try_read(read_entry, name):
            if record_and_file[0].state == CLOSED:
                yield record_and_file[1]
            else:
                unfinished_entries.append((get_sort_key(record_and_file[0]), name))
    for name in track([name for _, name in sorted(unfinished_entries, reverse=True)]):
        if record_and_file := source.problems.try_read(read_entry, name):
            yield record_and_file[1]


def _read_jti_log(source: Directory) -> LogContents:
    """Read the jti log, and retry if it appears damaged.

    The header is overwritten in place, so a read that is concurrent with a `claim` can see a torn header.
    """
    problem_count = len(source.problems.collected)
    for _ in range(_MAX_ATTEMPTS):
        del source.problems.collected[problem_count:]
        log = read_jti_files(source)
        if not log.damage_reason:
            break
    return log


def _path_exists(path: Path) -> bool:
    try:
        Directory(path, is_read_only=True).close()
    except FileNotFoundError:
        return False
    except InboxError:  # `path` is a symbolic link or a file.
        pass
    return True
