"""Lists, reads and deletes the files in `incoming/`, which other processes write with `InboxSpool`."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from .._base.errors import StoreFailedError, UnsafePathError
from .._base.real_time import monotonic, time_ns
from .._base.timing import Timing
from .._entries.record import Record
from .._fs import system
from .._fs.directory import Directory
from .._fs.writable_directory import WritableDirectory
from .._layout.names import INCOMING_NAME, TEMPORARY_PREFIX
from .legacy import EventKeyCache
from .names import compute_event_key, is_spooled
from .reader import scan_spooled_files

_LARGE_LISTING_COUNT = 1000
_DIRECTORY_BYTES_PER_NAME = 100


class SpoolListing(NamedTuple):
    """A listing of `incoming/`. It includes every `put` that returned before the listing started."""

    names: list[str]  # Unsorted.
    is_private: bool
    backoff_s: float  # The minimum delay before the next listing, or 0 for a small directory.


class SpoolDirectory:
    """Lists, reads and deletes the files in `incoming/` for the owner process.

    The directory is listed even if it is not private, because direct writes must still be ordered after the
    spooled events.
    """

    def __init__(self, directory: WritableDirectory, timing: Timing) -> None:
        self._timing = timing
        self._directory = directory
        self.path = directory.path / INCOMING_NAME
        self._temporary_names: list[str] = []  # The temporary files in the last listing.
        self._next_listing_at = 0.0
        self.event_keys = EventKeyCache(self.path)

    def list_files(self) -> SpoolListing:
        """List the spooled files in `incoming/`. Raises `OSError` or `UnsafePathError`."""
        if not self._directory.contains(INCOMING_NAME):  # Only `put` creates `incoming/`.
            self._temporary_names = []
            return SpoolListing([], True, 0)
        with self._open_for_reading() as incoming_directory:
            names = list(incoming_directory.handle.iter_names())
            directory_info = incoming_directory.handle.info
        spooled_names = list(filter(is_spooled, names))
        candidate_temporary_names = names if len(names) > len(spooled_names) else []
        self._temporary_names = [
            name
            for name in candidate_temporary_names
            if name.startswith(TEMPORARY_PREFIX) and name[-1] != "~"
        ]
        self.event_keys.retain_keys(names)
        # ext4 never shrinks a directory, so a directory that once had many files remains slow to list.
        effective_name_count = max(len(names), directory_info.version.size // _DIRECTORY_BYTES_PER_NAME)
        backoff_s = (
            effective_name_count * self._timing.listing_backoff_per_name_s
            if effective_name_count >= _LARGE_LISTING_COUNT
            else 0
        )
        self._next_listing_at = monotonic() + backoff_s
        return SpoolListing(spooled_names, not directory_info.exposure, backoff_s)

    def list_event_keys(self) -> tuple[set[str], float]:
        """Return the event keys of the spooled files, and the listing's `backoff_s`."""
        listing = self.list_files()
        return set(self.event_keys.get_keys(listing.names).values()), listing.backoff_s

    def read_record(self, name: str) -> Record | None:
        """Return the record in the spooled file `name`, or `None` if the file is missing or unreadable."""
        with self._open_for_reading() as incoming_directory:
            return next((record for _, record in scan_spooled_files(incoming_directory, [name])), None)

    def remove_event_temporaries(self, event_ids: Collection[str]) -> dict[str, Exception]:
        """Durably delete the temporary files of `event_ids`, and return the errors by event id.

        A `put` that is still in progress rewrites its file. `incoming/` is not listed again before
        `_next_listing_at`, because `_temporary_names` is recent: it was set by `SpoolConsumer.poll`, or by
        the ingestion that preceded the erase.
        """
        if monotonic() >= self._next_listing_at:
            with suppress(OSError, UnsafePathError):
                self.list_files()
        if not self._temporary_names:
            return {}
        ids_by_key = {compute_event_key(event_id): event_id for event_id in event_ids}
        try:
            ids_by_temporary_name = {
                name: ids_by_key[key]
                for name, key in self.event_keys.get_keys(self._temporary_names).items()
                if key in ids_by_key
            }
            errors = self.remove(ids_by_temporary_name) if ids_by_temporary_name else {}
        except (OSError, UnsafePathError) as error:
            return dict.fromkeys(event_ids, error)
        return {ids_by_temporary_name[name]: error for name, error in errors.items()}

    def remove_all_temporaries(self) -> None:
        """Durably delete the files in `_temporary_names`. A `put` in progress rewrites its file."""
        if names := self._temporary_names:
            for error in self.remove(names).values():
                raise error

    def remove_stale_temporaries(self) -> None:
        """Delete the files in `_temporary_names` that are older than `Timing.stale_temporary_age_s`.

        The cleanup is best-effort, so all errors are ignored.
        """
        for name in self._temporary_names:
            with (
                suppress(OSError, UnsafePathError, StoreFailedError),
                self.open_for_writing() as incoming_directory,
            ):
                fd, file_info = incoming_directory.open(name)
                system.close(fd)
                # `modified_us` comes from the `clock` of `InboxSpool`, which may be far in the future.
                written_ns = min(file_info.version.modified_us * 1000, file_info.version.changed_ns)
                if time_ns() - written_ns > self._timing.stale_temporary_age_s * 10**9:
                    incoming_directory.handle.remove(name)

    @contextmanager
    def open_for_writing(self) -> Iterator[WritableDirectory]:
        """Open `incoming/`, and check or fix its permissions according to the store's `fix_permissions`."""
        with closing(self._directory.open_subdirectory(INCOMING_NAME)) as incoming_directory:
            yield incoming_directory

    def remove(self, names: Collection[str]) -> dict[str, OSError]:
        """Durably delete the files `names`, and return the errors by name."""
        with self.open_for_writing() as incoming_directory:
            errors = incoming_directory.remove_files(names)
            incoming_directory.fsync()
        return errors

    def _open_for_reading(self) -> closing[Directory]:
        return closing(Directory(self.path, is_read_only=True))
