"""Quarantines damaged files, and resets a `pruned_until_ms` that is in the future. Nothing is deleted."""

import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from .._base.json_bytes import DecodeError
from .._base.timing import Timing
from .._fs.directory import Directory, create_directory
from .._jti.codec import encode_log
from .._jti.loader import scan_jtis
from .._jti.log_contents import LogContents
from .._layout.names import INCOMING_NAME, LOG_NAME, QUARANTINE_NAME, TYPESCRIPT_NAME
from .._layout.store_directory import StoreDirectory, reject_unfinished_backup
from .._spool.reader import scan_spooled_files
from .._storage.codec import recover_event_id
from .._storage.loader import EntryLoader, ProgressTracker
from .._storage.names import FILE_NAME_PATTERN
from .read_only_store import describe_lockout

_MAX_SALVAGE_BYTES = 64 * 1024  # The event id is at the start of an entry file, which may be oversized.


class Repair(NamedTuple):
    """The result of repairing one file. `forgotten` describes the data that was lost."""

    file: str
    reason: str
    moved_to: str | None
    forgotten: str


def repair_store(path: Path, fix_permissions: bool = False, track: ProgressTracker = iter) -> list[Repair]:
    """Repair the store in `path`, and return one `Repair` per affected file.

    If the store is locked, or a file is unsafe or cannot be read, raise an error before changing any file.
    """
    with (
        closing(StoreDirectory(path, "inbox", fix_permissions=fix_permissions)) as inbox_directory,
        closing(StoreDirectory(path, "jti", fix_permissions=fix_permissions)) as jti_directory,
    ):
        loader = EntryLoader(inbox_directory, Timing(), track)
        for _ in loader.iter_records():
            pass
        log = scan_jtis(inbox_directory, non_entry_names := loader.non_entry_names)
        reasons_by_file = {
            problem.file: problem.reason for problem in sorted(inbox_directory.problems.collected)
        }
        reject_unfinished_backup(inbox_directory)
        for directory in inbox_directory, jti_directory:
            directory.clean_up_files(non_entry_names)
        repairs = _repair_incoming(inbox_directory) if INCOMING_NAME in non_entry_names else []
        quarantine_paths = _copy_to_quarantine(
            inbox_directory, inbox_directory, sorted(filter(inbox_directory.contains, reasons_by_file))
        )
        repairs += [
            Repair(
                name,
                reasons_by_file[name],
                quarantine_paths.get(name),
                _describe_data_loss(inbox_directory, name, log),
            )
            for name in reasons_by_file
        ]
        if reason := describe_lockout(log):
            log.pruned_until_ms = int(time.time() * 1000)
            replay_risk = "the jtis that were pruned early: their tokens can be replayed until they expire"
            repairs.append(Repair(LOG_NAME, reason, None, replay_risk))
        if any(repair.file == LOG_NAME for repair in repairs):
            jti_directory.save_file(LOG_NAME, encode_log(log.rows, log.pruned_until_ms))
        for error in inbox_directory.remove_files(reasons_by_file.keys() - {LOG_NAME}).values():
            raise error
        inbox_directory.fsync()
    return repairs


def _repair_incoming(inbox_directory: StoreDirectory) -> list[Repair]:
    with closing(inbox_directory.open_subdirectory(INCOMING_NAME)) as incoming:
        for _ in scan_spooled_files(incoming):
            pass
        reasons_by_file = {problem.file: problem.reason for problem in incoming.problems.collected}
        quarantine_paths = _copy_to_quarantine(
            inbox_directory, incoming, list(filter(incoming.contains, reasons_by_file))
        )
        for error in incoming.remove_files(reasons_by_file).values():
            raise error
        incoming.fsync()
    data_loss = "the event in this file: it runs only if it is redelivered"
    return [
        Repair(f"{INCOMING_NAME}/{name}", reasons_by_file[name], quarantine_paths.get(name), data_loss)
        for name in reasons_by_file
    ]


def _copy_to_quarantine(directory: StoreDirectory, source: Directory, names: list[str]) -> dict[str, str]:
    """Hard-link each of `names` from `source` into the quarantine directory, and return the new paths.

    Creating a hard link never overwrites a file, and the link can be made durable before the original name is
    deleted.
    """
    if not names:
        return {}
    create_directory(directory.path / QUARANTINE_NAME)
    with closing(Directory(directory.path / QUARANTINE_NAME)) as quarantine:
        quarantine_paths = {name: _link_with_unique_name(source, quarantine, name) for name in names}
        directory.fsync(quarantine.handle)
    directory.fsync()
    return quarantine_paths


def _link_with_unique_name(source: Directory, quarantine: Directory, name: str) -> str:
    suffixes = count(1)
    link_name = name
    while True:
        try:
            source.handle.link(name, quarantine.handle, link_name)
            return f"{QUARANTINE_NAME}/{link_name}"
        except FileExistsError:
            link_name = f"{name}.{next(suffixes)}"


def _describe_data_loss(directory: Directory, name: str, log: LogContents) -> str:
    if FILE_NAME_PATTERN.fullmatch(name):
        file_prefix = b""
        # `file_prefix` stays empty if the read is rejected, for example by a virus scanner.
        with suppress(DecodeError), directory.open_stream(name) as file:
            file_prefix = file.read(_MAX_SALVAGE_BYTES)
        event_id = recover_event_id(name, file_prefix)
        event_label = f"event {event_id!r}" if event_id else "the event in this file"
        consequence = "it runs only if it is redelivered, and then as a new event"
        return f"{event_label}, unless another file contains it: {consequence}"
    replay_risk = "their tokens can be replayed until they expire"
    if name == TYPESCRIPT_NAME:
        return f"every jti in this file: {replay_risk}"
    retained_summary = f"Rows kept: {len(log.rows)}"
    if not log.has_header:
        retained_summary += (
            ". The header is also lost, so setting the clock back would allow replays of pruned jtis"
        )
    return f"the jtis that are altered or missing: {replay_risk}. {retained_summary}"
