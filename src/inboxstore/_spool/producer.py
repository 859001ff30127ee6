"""`InboxSpool`, which writes entries to `incoming/` for the owner process to ingest."""

import errno
import time
from contextlib import ExitStack, closing, suppress

from .._base.clock import Clock, ClockFunction, read_system_clock
from .._base.errors import StoreFailedError, UnsafePathError
from .._base.real_time import time_ns
from .._base.validation import StrPath, check_directory, check_flag
from .._commit.calls import copy_error
from .._entries.entry import InboxEntry, unwrap_entry
from .._fs import system
from .._fs.directory import Directory, create_directory
from .._fs.temporaries import NewFile
from .._fs.writable_directory import WritableDirectory
from .._layout.names import INBOX_LOCK_NAME, INCOMING_NAME, TEMPORARY_PREFIX
from .._layout.store_directory import reject_unfinished_backup
from .._storage.codec import encode_spooled_file
from .names import compute_event_key, compute_run_key, create_spooled_name

_MAX_TICK_MS = 20  # Without a high-resolution timer, the system clock advances in ticks of up to 16 ms.


class InboxSpool:
    """Stores events for an inbox from any process of the same user, whether or not the inbox is open.

    An `InboxSpool` acquires no lock, starts no thread and needs no `close`. It can be created before a fork,
    and shared between threads. The constructor does no I/O.

    Args:
        directory: The inbox's directory. The first `put` creates it if it is missing.
        fix_permissions: Whether to restrict permissions that are not private, instead of raising
            `UnsafePathError`.
        clock: A function that returns Unix time in seconds. It provides the timestamp of each `put`.

    Raises:
        InvalidInputError: An argument is invalid.
    """

    def __init__(
        self, directory: StrPath, *, fix_permissions: bool = False, clock: ClockFunction = read_system_clock
    ) -> None:
        self._path = check_directory(directory)
        self._incoming_path = self._path / INCOMING_NAME
        self._fix_permissions = check_flag("fix_permissions", fix_permissions)
        self._clock = Clock(clock)
        self._has_used_directory = False
        # The identities of the inbox directory and `incoming/`, once their paths are durable.
        self._durable_identities: object = None
        self._failure: StoreFailedError | None = None

    def put(self, entry: InboxEntry) -> None:
        """Write `entry` durably to `incoming/`. The owner process ingests it while the inbox is open.

        If one `put` returns before another starts, their entries are accepted in that order, unless the
        system clock is set back between the calls. `put` is blocking, so under asyncio use
        `asyncio.to_thread`. If an exception from a signal handler interrupts the call, the entry may or may
        not be stored.

        Args:
            entry: The entry to store. If `entry.event_id` is already stored, a redelivery is counted.

        Raises:
            InvalidInputError: `entry` is not an `InboxEntry` or cannot be encoded, or `clock` returned an
                invalid time.
            UnsafePathError: The directory or `incoming/` is a link, is not private, or belongs to another
                user.
            DamagedStoreError: The directory is an unfinished backup.
            OSError: The entry was not stored, for example because the disk is full, or because an inbox
                that this spool has used is missing.
            StoreFailedError: The entry may or may not be stored. If a disk error was the cause, every
                later `put` raises this error too.
        """
        record = unwrap_entry(entry)
        data = encode_spooled_file(record)
        event_key = compute_event_key(record.event_id)
        if self._failure:
            raise copy_error(self._failure)
        # `name` orders the `put` calls of all processes, so it uses `time_ns()` instead of `_clock`.
        put_us = self._clock.read_microseconds()
        started_ns = time_ns()
        name = create_spooled_name(started_ns, event_key, compute_run_key(record.run_id))
        try:
            while not self._try_write_file((name, [data], put_us), f"{TEMPORARY_PREFIX}id{event_key}-"):
                pass
        except StoreFailedError as failure:
            if interruption := _get_interruption(failure):
                raise interruption from None
            raise
        # Wait for the next clock tick, so that every subsequent `put` gets a greater `name`, even in another
        # process.
        for _ in range(_MAX_TICK_MS):
            if time_ns() != started_ns:
                break
            time.sleep(0.001)

    def _try_write_file(self, file: NewFile, temporary_prefix: str) -> bool:
        """Write `file` to `incoming/`. Return `False` if its temporary file was deleted concurrently.

        `erase` deletes the temporary files of its event, because their producer may have crashed.
        """
        with ExitStack() as exit_stack:
            inbox_directory, incoming_directory = self._open_or_create_directories(exit_stack)
            identities = inbox_directory.handle.info.identity, incoming_directory.handle.info.identity
            incoming_directory.temporary_prefix = temporary_prefix
            try:
                if identities != self._durable_identities:
                    self._prepare_directories(inbox_directory, incoming_directory)
                    self._durable_identities = identities
                    self._has_used_directory = True
                incoming_directory.save_file(*file)
            except StoreFailedError as failure:
                if isinstance(failure.__cause__, FileNotFoundError):
                    return False
                if not _get_interruption(failure):
                    # Store a copy, because the traceback of `failure` references the entry.
                    self._failure = StoreFailedError(*failure.args)
                raise
            # Raises if `incoming/` was unmounted or moved. That is not a disk error, so `_failure` stays
            # unset, and only this `put` fails.
            inbox_directory.verify_file(INCOMING_NAME, incoming_directory.handle.info.identity)
        return True

    def _open_or_create_directories(
        self, exit_stack: ExitStack
    ) -> tuple[WritableDirectory, WritableDirectory]:
        try:
            return self._open_directories(exit_stack)
        except (FileNotFoundError, UnsafePathError) as error:
            # Do not create an inbox on an empty mount point: a remount would hide the new inbox and its
            # events.
            if self._has_used_directory and not self._is_store_present():
                message = (
                    "the inbox directory that an earlier put() used is missing: "
                    "check whether its volume is unmounted"
                )
                raise FileNotFoundError(errno.ENOENT, message, str(self._path)) from None
            if isinstance(error, UnsafePathError):
                raise
        self._durable_identities = None
        self._create_directories()
        return self._open_directories(exit_stack)

    def _is_store_present(self) -> bool:
        with suppress(FileNotFoundError), closing(Directory(self._path, is_read_only=True)) as directory:
            return directory.contains(INBOX_LOCK_NAME) or directory.contains(INCOMING_NAME)
        return False

    def _open_directories(self, exit_stack: ExitStack) -> tuple[WritableDirectory, WritableDirectory]:
        inbox_directory = exit_stack.enter_context(closing(self._open_inbox_directory()))
        return inbox_directory, exit_stack.enter_context(
            closing(inbox_directory.open_subdirectory(INCOMING_NAME))
        )

    def _open_inbox_directory(self) -> WritableDirectory:
        inbox_directory = WritableDirectory(self._path, fix_permissions=self._fix_permissions)
        inbox_directory.restrict_permissions_if_allowed()
        return inbox_directory

    def _create_directories(self) -> None:
        if not self._has_used_directory:
            create_directory(self._path)
        with closing(self._open_inbox_directory()):  # Raises if the inbox directory is not private.
            create_directory(self._incoming_path)

    def _prepare_directories(
        self, inbox_directory: WritableDirectory, incoming_directory: WritableDirectory
    ) -> None:
        reject_unfinished_backup(inbox_directory)
        with suppress(FileExistsError):  # The commands identify a store by this lock file.
            system.close(inbox_directory.handle.create(INBOX_LOCK_NAME))
        incoming_directory.handle.fsync_with_ancestors()


def _get_interruption(failure: StoreFailedError) -> OSError | None:
    """Return `failure.__cause__` if it came from a signal handler (such as `TimeoutError`), or `None`."""
    cause = failure.__cause__
    return cause if isinstance(cause, OSError) and cause.errno is None else None
