"""`InboxClient`: the Python API of the admin commands, for processes other than the owner process."""

import sys
from concurrent.futures import Future
from contextlib import closing
from datetime import timedelta
from itertools import islice
from logging import WARNING

from .._admin.client import Observer, send_request
from .._admin.commands.command import Response
from .._admin.health_check import read_status_report
from .._admin.read_only_store import ReadOnlyStore, require_store
from .._admin.requests import Request
from .._admin.selection import Selection, check_error_substring
from .._base import threads
from .._base.clock import Clock, ClockFunction, read_system_clock
from .._base.log import log_synchronously
from .._base.validation import Id, StrPath, check_age, check_directory, check_id, check_integer, check_text
from .._entries.entry import InboxEntry, wrap_record
from .._entries.record import State, check_state
from .._liveness.status_file import WorkersStatus
from .blocking import ThreadWaiter


class InboxClient:
    """Inspects and operates an inbox from any process of the same user, with or without an owner process.

    An `InboxClient` holds no lock and needs no `close`. It may be created before a fork and shared between
    threads. Its methods are blocking. Every method except `status` raises `InboxError` if no store or spool
    has used `directory`.

    `retry`, `erase`, `pause` and `resume` send a request to the owner process, and raise `InboxError` if the
    request times out. Without an owner process, these methods open the inbox for the duration of the call, so
    set `lock_timeout` in the worker process. An interrupted call may still take effect.

    Args:
        directory: The inbox's directory.
        clock: A function that returns the current Unix time in seconds. It is used for `since`, and for the
            timestamps of changes made without an owner process.

    Raises:
        InvalidInputError: An argument of the constructor or of a method is invalid.
    """

    def __init__(self, directory: StrPath, *, clock: ClockFunction = read_system_clock) -> None:
        self._path = check_directory(directory)
        self._clock = Clock(clock)

    def get(self, event_id: Id) -> InboxEntry | None:
        """Return the entry of `event_id`, even if it is still spooled in `incoming/`.

        Args:
            event_id: The event's id.

        Returns:
            The entry, or `None` if `event_id` is neither stored nor spooled.

        Raises:
            DamagedStoreError: The entry's file is damaged.
            UnsafePathError: The entry's file is not a private regular file.
            OSError: The entry's file cannot be read.
        """
        checked_id = check_id("event_id", event_id)
        with closing(ReadOnlyStore(self._path)) as store:
            if name_and_record := store.get_entry(checked_id):
                return wrap_record(name_and_record[1])
            store.require_store()
        return None

    def find(
        self,
        *,
        state: State | None = None,
        type: str | None = None,
        error: str | None = None,
        run_id: Id | None = None,
        since: timedelta | None = None,
        limit: int | None = None,
    ) -> list[InboxEntry]:
        """Return the entries that match every filter, including new events still spooled in `incoming/`.

        `find` takes about as long as opening the inbox, so do not use it for polling. Unreadable files are
        skipped, and a warning is logged.

        Args:
            state: The state that an entry must have.
            type: The type that an entry must have.
            error: A non-empty substring that `last_error` must contain.
            run_id: The run that an entry must belong to.
            since: The maximum age of `updated_at`.
            limit: The maximum number of entries to return.

        Returns:
            The entries, ordered by `seq` and then by arrival. Entries without a `seq` come last.
        """
        selection = Selection(
            [] if state is None else [check_state("state", state)],
            [] if type is None else [check_text("type", type)],
            [] if error is None else [check_error_substring("error", error)],
            [] if run_id is None else [check_id("run_id", run_id)],
            None if since is None else self._clock.read_microseconds() - check_age("since", since),
        )
        max_count = None if limit is None else min(check_integer("limit", limit, minimum=0), sys.maxsize)
        with closing(ReadOnlyStore(self._path)) as store:
            store.require_store()
            # Apply `selection.matches` again: an entry may have changed before its envelope was read.
            loaded_records = filter(None, map(store.load_with_envelope, store.find_records(selection)))
            entries = list(map(wrap_record, islice(filter(selection.matches, loaded_records), max_count)))
            if warning := store.get_warning():
                log_synchronously(WARNING, "find() skipped unreadable files, so %s", warning)
        return entries

    def retry(self, *event_ids: Id) -> list[str]:
        """Change `event_ids` from `waiting` or `closed` to `accepted`. If any id is rejected, none changes.

        Args:
            *event_ids: The ids of the events to retry.

        Returns:
            The ids of the retried events.

        Raises:
            UnknownEventError: An id in `event_ids` is not stored.
            StateConflictError: An event is neither `waiting` nor `closed`.
            InvalidInputError: An event is erased.
        """
        return self._change_entries("retry", event_ids)

    def erase(self, *event_ids: Id) -> list[str]:
        """Close the events `event_ids`, in any state, and delete their envelopes and tokens.

        Args:
            *event_ids: The ids of the events to erase.

        Returns:
            The ids of the erased events.

        Raises:
            UnknownEventError: An id in `event_ids` is unknown. No event is changed.
        """
        return self._change_entries("erase", event_ids)

    def pause(self) -> None:
        """Prevent entries from starting until `resume`, even after a restart.

        Running handlers finish, and events are still accepted. Pausing a paused inbox has no effect.
        """
        self._send_in_thread(Request("pause"))

    def resume(self) -> None:
        """Ingest the spooled events, and then resume the inbox. A later `pause` call takes precedence."""
        self._send_in_thread(Request("resume"))

    def status(self) -> WorkersStatus:
        """Return the status of the owner process's workers. Never raises, and reads no entry file.

        Returns:
            A `WorkersStatus`, normally at most two seconds old. Its `problem` attribute is also set if the
            store does not exist, has no owner process or no workers, or has had no heartbeat for 15 seconds.
        """
        return read_status_report(self._path).status

    def _change_entries(self, command: str, event_ids: tuple[Id, ...]) -> list[str]:
        if checked_ids := [check_id("event_id", event_id) for event_id in event_ids]:
            return list(self._send_in_thread(Request(command, checked_ids))["changed"])
        require_store(self._path)
        return []

    def _send_in_thread(self, request: Request) -> Response:
        """Send `request` from a separate thread, and return the response.

        On the caller's thread, an exception from a signal handler could interrupt a commit or leak the lock.
        """
        response_future = Future[Response]()
        waiter = ThreadWaiter()

        def run_request() -> None:
            try:
                response_future.set_result(
                    send_request(self._path, request, Observer(), clock=self._clock.read_seconds)
                )
            except BaseException as error:
                response_future.set_exception(error)
            waiter.set()

        threads.start_daemon_thread("client", run_request)
        waiter.wait_for_completion()
        return response_future.result()
