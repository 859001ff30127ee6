"""Pending files: spooled files that remain after an ingestion attempt, and can block later files."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from .._base.errors import UnsafePathError
from .names import NO_RUN_KEY


class FileState(Enum):
    """The reason why a spooled file is still in `incoming/`."""

    REJECTED = auto()  # Writing the entry failed, for example on a full disk.
    BLOCKED = auto()  # Follows a rejected file of the same event or, for a new entry, of the same run.
    UNREADABLE = auto()  # The file is damaged or not private, or reading it failed.
    HELD = auto()  # Follows an unreadable file of the same run.
    UNCOUNTED = auto()  # A redelivery whose stored entry file is unreadable.
    UNDELETED = auto()  # The entry was accepted, but deleting the spooled file failed.


# States that last until a write succeeds. `drain` waits for these files, and `accept` is ordered after them.
AWAITING_DISK = FileState.REJECTED, FileState.BLOCKED
# States that can last until an operator intervenes.
AWAITING_REPAIR = FileState.UNREADABLE, FileState.HELD
# States that are derived from an earlier file's state, and recomputed in each pass.
DERIVED_STATES = FileState.BLOCKED, FileState.HELD


class FileKeys(NamedTuple):
    """The hashes of a file's event id and run id, from its name or its content. `None` means unknown."""

    event: str | None
    run: str | None
    is_new: bool = True  # False if the event is known to be stored.


class PendingFile(NamedTuple):
    """A spooled file that remains in `incoming/`, with the error that caused its `state`."""

    state: FileState
    error: Exception
    keys: FileKeys

    def is_erasable(self) -> bool:
        """Return whether `erase` may delete this file without ingesting it. Otherwise `erase` fails."""
        return self.state in AWAITING_REPAIR and not isinstance(self.error, UnsafePathError)


type PendingFiles = Mapping[str, PendingFile]  # Keyed by file name.


class Blockers:
    """The pending files that a pass has visited, indexed by the event keys and run keys that they block."""

    def __init__(self) -> None:
        self._files_by_event_key: dict[str | None, PendingFile] = {}
        self._files_by_run_key: dict[str | None, PendingFile] = {}

    def add(self, file: PendingFile) -> None:
        """Register `file` as a blocker of the later files that must be ingested after it."""
        event_key, run_key, is_new = file.keys
        if event_key and (file.state in AWAITING_DISK or file.state is FileState.HELD):
            self._files_by_event_key.setdefault(event_key, file)
        if run_key and run_key != NO_RUN_KEY:
            if file.state in AWAITING_REPAIR:
                self._files_by_run_key[run_key] = file
            elif file.state in AWAITING_DISK and is_new:
                self._files_by_run_key.setdefault(run_key, file)

    def find_blocker(self, keys: FileKeys) -> PendingFile | None:
        """Return the earlier file that blocks a file with `keys`, or `None`."""
        blocker = self._files_by_run_key.get(keys.run)
        if blocker and (keys.is_new or blocker.state in AWAITING_REPAIR):
            return blocker
        return self._files_by_event_key.get(keys.event)
