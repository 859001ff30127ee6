"""Records the state of each pending file, and reports the failures in the log and the status."""

from collections.abc import Collection, Iterator
from itertools import islice
from logging import WARNING
from pathlib import Path

from .._base.errors import DamagedStoreError
from .._base.log import log
from .._base.quoting import escape_unprintable, quote_for_shell
from .._base.timing import Interval, Timing
from .._commit.calls import copy_error
from .._liveness.health import StorageHealth
from .names import parse_event_key, parse_run_key
from .pending_files import AWAITING_REPAIR, DERIVED_STATES, Blockers, FileKeys, FileState, PendingFile

_DIRECTORY_FAILURE_KEY = ""  # The `FailureTracker` item for a failure of `incoming/` itself.
_DESCRIPTIONS_BY_STATE = {
    FileState.REJECTED: "cannot be ingested",
    FileState.UNREADABLE: "cannot be read",
    FileState.UNCOUNTED: "is a redelivery that cannot be counted",
    FileState.UNDELETED: "was ingested, but cannot be deleted",
}
_HELD_REASON = "an earlier spooled file of the same run cannot be read: run `inboxstore check`"


class PendingFileTable:
    """A table of the `PendingFile` of each spooled file that remains after an ingestion attempt.

    An ingestion pass iterates over the files in name order, so each blocker precedes the files that it
    blocks.
    """

    def __init__(self, path: Path, health: StorageHealth, timing: Timing) -> None:
        self._path = path
        self._health = health
        self.files: dict[str, PendingFile] = {}  # Keyed by file name, least recently attempted first.
        self.names_to_retry: set[str] = set()
        self._blockers = Blockers()  # The pending files that the current pass has visited.
        self._warning_interval = Interval(lambda: timing.repeated_warning_interval_s)

    def begin_pass(self, names: Collection[str]) -> None:
        """Reset `_blockers` for a new pass, and discard the pending files that are not in `names`."""
        for name in self.files.keys() - names:
            self.discard(name)
        self._blockers = Blockers()

    def find_names(self, states: Collection[FileState]) -> Iterator[str]:
        """Yield the names of the files in any of `states`."""
        return (name for name, file in self.files.items() if file.state in states)

    def differs_from(self, names: Collection[str]) -> bool:
        """Return whether the directory listing `names` differs from the keys of `files`."""
        return len(names) != len(self.files) or self.files.keys() != set(names)

    def get_run_key(self, name: str) -> str | None:
        """Return the run key of the spooled file `name`, pending or not, or `None` if it is unknown."""
        file = self.files.get(name)
        return file.keys.run if file else parse_run_key(name)

    def mark_for_retry(self, states: Collection[FileState], max_count: int | None = None) -> None:
        """Add up to `max_count` files in `states` to `names_to_retry`, least recently attempted first."""
        self.names_to_retry.update(islice(self.find_names(states), max_count))

    def mark_runs_for_retry(self, run_keys: Collection[str] | None) -> None:
        """Add the files of `run_keys` to `names_to_retry`. If `run_keys` is `None`, add all files."""
        self.names_to_retry.update(
            name for name, file in self.files.items() if run_keys is None or file.keys.run in run_keys
        )

    def should_skip(self, name: str) -> bool:
        """Return whether this pass need not read the file `name`. A skipped file is added to `_blockers`."""
        if not (file := self.files.get(name)):
            keys = FileKeys(parse_event_key(name), parse_run_key(name))
        elif file.state in DERIVED_STATES:
            keys = file.keys
        else:
            if is_skipped := name not in self.names_to_retry:
                self._blockers.add(file)
            return is_skipped
        # A rejected file blocks only the new entries of its run, and `keys.is_new` is known only after the
        # file `name` has been read.
        was_read = bool(file and file.state is FileState.BLOCKED)
        if (blocker := self._blockers.find_blocker(keys)) and (was_read or blocker.state in AWAITING_REPAIR):
            return self.mark_file_if_blocked(name, keys)
        return False

    def mark_file_if_blocked(self, name: str, keys: FileKeys, blockers: Blockers | None = None) -> bool:
        """If an earlier file blocks `keys`, mark the file `name` as blocked or held and return `True`."""
        if not (blocker := (blockers or self._blockers).find_blocker(keys)):
            return False
        state = FileState.HELD if blocker.state in AWAITING_REPAIR else FileState.BLOCKED
        error = DamagedStoreError(_HELD_REASON) if blocker.state is FileState.UNREADABLE else blocker.error
        self._store_file(name, PendingFile(state, error, keys))
        return True

    def record_failure(self, name: str, state: FileState, error: Exception, keys: FileKeys) -> None:
        """Mark the file `name` as pending in `state` because of `error`, and report the failure."""
        previous_file = self.files.get(name)
        # `error` is copied because its traceback references the envelope.
        self._store_file(name, PendingFile(state, copy_error(error), keys))
        quoted_path = quote_for_shell(self._path / name)
        self._health.ingestion.record_failure(name, f"{quoted_path} {_DESCRIPTIONS_BY_STATE[state]}", error)
        if state is FileState.REJECTED:
            self._log_retry_warning(error)
        elif not previous_file or previous_file.state is not state:
            template = f"%s {_DESCRIPTIONS_BY_STATE[state]} (%s)"
            log_arguments = [quoted_path, escape_unprintable(str(error))]
            if state is FileState.UNREADABLE:
                template += ". The event is not accepted, and later spooled events of its run may be held. "
                template += "Run `inboxstore check %s`"
                log_arguments.append(quote_for_shell(self._path.parent))
            log(WARNING, template, *log_arguments)

    def record_directory_failure(self, error: Exception) -> None:
        """Report that `incoming/` cannot be listed or opened."""
        context = f"cannot ingest the spooled files in {quote_for_shell(self._path)}"
        self._health.ingestion.record_failure(_DIRECTORY_FAILURE_KEY, context, error)
        self._log_retry_warning(error)

    def has_directory_failure(self) -> bool:
        """Return whether `record_directory_failure` was called since the last `publish_health`."""
        return _DIRECTORY_FAILURE_KEY in self._health.ingestion.errors_by_item

    def discard(self, name: str) -> None:
        """Remove `name` from `files`, `names_to_retry` and `StorageHealth.ingestion`, if present."""
        self.files.pop(name, None)
        self.names_to_retry.discard(name)
        self._health.ingestion.discard(name)

    def publish_health(self) -> None:
        """Update `StorageHealth` after `incoming/` was listed successfully."""
        tracker = self._health.ingestion
        tracker.discard(_DIRECTORY_FAILURE_KEY)
        tracker.publish_error()
        if not tracker.error:
            tracker.record_success()
        self._health.held_file_count = sum(1 for _ in self.find_names([FileState.HELD]))

    def _store_file(self, name: str, file: PendingFile) -> None:
        self.discard(name)
        self.files[name] = file
        self._blockers.add(file)

    def _log_retry_warning(self, error: Exception) -> None:
        if self._warning_interval.restart_if_due():
            template = "cannot ingest the spooled files in %s, and will retry: %s"
            log(WARNING, template, quote_for_shell(self._path), str(error))
