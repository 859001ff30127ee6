"""The blocking classes: submit and wait."""

import math
import threading
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Self

from .._admin.server import create_background_tasks
from .._base.clock import ClockFunction, read_system_clock
from .._base.real_time import monotonic
from .._base.secret import Secret
from .._base.threads import Wakeup
from .._base.validation import Id, StrPath
from .._commit.batch import Batch
from .._commit.calls import Barrier, Call, Read
from .._commit.writer import Writer
from .._entries.entry import InboxEntry
from .._entries.record import State
from .._fs import system
from .._inbox import jobs, queries
from .._inbox import operations as inbox_operations
from .._inbox.engine import InboxEngine
from .._inbox.transaction import InboxBatch
from .._jti import operations as jti_operations
from .._jti.engine import JtiEngine
from .._jti.operations import JtiBatch


class ThreadWaiter(Wakeup):
    """Blocks one thread for one answer."""

    __slots__ = ()

    def wait_for_completion(self, timeout: float | None = None) -> None:
        """Only the main thread runs signal handlers, so only it has to poll for them on Windows."""
        needs_to_poll = system.SIGNAL_POLL_S > 0 and threading.current_thread() is threading.main_thread()
        if timeout is None and not needs_to_poll:
            self.wait()
            return
        deadline = monotonic() + (math.inf if timeout is None else timeout)
        longest = system.SIGNAL_POLL_S if needs_to_poll else threading.TIMEOUT_MAX
        while not self.wait(max(0, min(longest, deadline - monotonic()))):
            if monotonic() >= deadline:
                raise TimeoutError

    def on_completed(self, answered: object) -> None:
        self.set()


class _Store[B: Batch[Any]]:
    _writer: Writer[B]

    def close(self) -> None:
        """Wait for pending writes, then free the directory. Later calls raise `StoreClosedError`."""
        waiter = ThreadWaiter()
        if self._writer.close(waiter):
            waiter.wait_for_completion()
            self._writer.join()

    def __enter__(self) -> Self:
        with self._writer.open_for_context() as opening:
            self._submit_and_wait(opening)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _catch_up(self) -> None:
        """Wait until memory may be read."""
        if not self._writer.can_read():
            self._submit_and_wait(Barrier())

    def _submit_and_wait[T](
        self, call: Call[B, T], all_calls: Sequence[Call[B, object]] = (), timeout: float | None = None
    ) -> T:
        """Submit a call, or several of which it is the last, and return its answer."""
        waiter = ThreadWaiter()
        try:
            self._writer.submit(all_calls or [call], waiter)
            waiter.wait_for_completion(timeout)
        except BaseException:
            self._writer.abandon(call)
            raise
        return call.get_result()


class InboxStore(_Store[InboxBatch]):
    """A durable inbox in `directory`, for any number of threads. A write that returns is on disk.

    With `retention`, closed entries of that age are deleted along with ordinary writes.
    `fix_permissions` tightens loose modes instead of refusing them. `clock` returns Unix seconds.
    Opening waits up to `lock_timeout` seconds for another owner to go. With `overtake_parked`, an entry that
    a failure has parked does not hold its run.

    The first call, or entering the context, opens the directory, and may raise `UnsafePathError`,
    `StoreLockedError`, `DamagedStoreError` or `OSError`. Any call may raise `InvalidInputError`,
    `StoreClosedError` or `StoreFailedError`. A write that raises `OSError` has changed nothing. A call that
    needs an entry's file raises `DamagedStoreError` or `OSError` if it cannot be read.
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        retention: timedelta | None = None,
        fix_permissions: bool = False,
        clock: ClockFunction = read_system_clock,
        lock_timeout: float = 0,
        overtake_parked: bool = False,
    ) -> None:
        self._engine = InboxEngine(
            directory, retention, fix_permissions, clock, lock_timeout, overtake_parked
        )
        self._writer = Writer(self._engine, self, create_background_tasks(self._engine))
        self._has_workers = threading.Lock()

    def add(self, entry: InboxEntry) -> InboxEntry:
        """Store a new entry and return it. Raises `DuplicateEventError` if its id is stored."""
        return self._submit_and_wait(inbox_operations.add(entry))

    def accept(self, entry: InboxEntry) -> InboxEntry:
        """`add` if the id is new, else `redelivered` with the entry's token. Returns the stored entry."""
        return self._submit_and_wait(inbox_operations.accept(entry))

    def accept_many(self, entries: Iterable[InboxEntry]) -> list[InboxEntry]:
        """`accept` each in order, sharing flushes, and return the stored entries.

        `InvalidInputError` stores none. After any other error some may be stored: repeat them all.
        """
        if calls := inbox_operations.accept_many(entries):
            self._submit_and_wait(calls[-1], calls)
        else:
            self._catch_up()
        return [call.get_result() for call in calls]

    def redelivered(
        self,
        event_id: Id,
        token: Secret | str | None = None,
        iat: float | None = None,
        jti: str | None = None,
    ) -> InboxEntry:
        """Count one more delivery and return the entry. Raises `UnknownEventError`.

        The token is taken if `iat` is not older than the stored one, and the entry is `accepted`, has
        failures or is with a worker.
        """
        return self._submit_and_wait(inbox_operations.redelivered(event_id, token, iat, jti))

    def replace_token(
        self,
        event_id: Id,
        token: Secret | str,
        iat: float | None = None,
        jti: str | None = None,
        *,
        replaces: Secret | str | None = None,
    ) -> InboxEntry:
        """Replace the token, whatever the state and `iat`, and return the entry. Raises `UnknownEventError`.

        With `replaces`, an entry that holds some other token keeps it. An erased entry takes none.
        """
        return self._submit_and_wait(inbox_operations.replace_token(event_id, token, iat, jti, replaces))

    def set_state(self, event_id: Id, state: State, *, expect: State | None = None) -> InboxEntry:
        """Set the state and return the entry. Raises `UnknownEventError`.

        With `expect`, raises `StateConflictError` unless the entry is in that state.
        """
        return self._submit_and_wait(inbox_operations.set_state(event_id, state, expect))

    def start_next(self, *, timeout: float | None = 0, one_per_run: bool = False) -> InboxEntry | None:
        """Move the first `accepted` entry that is due to `started`, and return it to this caller alone.

        Waits up to `timeout` seconds for one (`None`: for ever), then returns `None`. With `one_per_run`, an
        entry waits while another of its run is `started` or an earlier one is `accepted` or parked.
        """
        start = self._submit_and_wait(inbox_operations.start_next(timeout, one_per_run))
        return start.entry if start else None

    def fail(self, event_id: Id, error: str = "", *, retry_in: timedelta | None = None) -> InboxEntry:
        """Count a failure of a `started` entry, and return it: due after `retry_in`, or else parked.

        Raises `UnknownEventError` or `StateConflictError`.
        """
        return self._submit_and_wait(inbox_operations.fail(event_id, error, retry_in))

    def erase(self, event_id: Id) -> InboxEntry:
        """Close the entry, drop its envelope, token and failure; return it. Raises `UnknownEventError`."""
        return self._submit_and_wait(inbox_operations.erase(event_id))

    def pause(self) -> None:
        """Start nothing until `resume`, even after a restart. Running handlers and `accept` go on."""
        self._submit_and_wait(jobs.create_pause_job(self._engine))

    def resume(self) -> None:
        """Ingest the spooled events, and then end a pause, if there is one. A later `pause` wins."""
        self._submit_and_wait(jobs.create_resume_job(self._engine))

    def get(self, event_id: Id) -> InboxEntry | None:
        """Return the entry, or `None`."""
        self._catch_up()
        return self._result(queries.get_entry(self._engine, event_id))

    def for_run(self, run_id: Id) -> list[InboxEntry]:
        """Return the run's entries: by `seq`, ties by arrival, ephemeral ones last."""
        self._catch_up()
        return self._listed(queries.list_for_run(self._engine, run_id))

    def in_states(self, *states: State, limit: int | None = None) -> list[InboxEntry]:
        """Return up to `limit` entries in any of these states, in the order of `for_run`."""
        self._catch_up()
        return self._listed(queries.list_in_states(self._engine, states, limit))

    def counts(self) -> dict[State, int]:
        """Return the number of entries in each of the four states."""
        self._catch_up()
        return self._engine.index.count_by_state()

    def oldest(self, state: State) -> InboxEntry | None:
        """Return the entry that has been in this state longest, or `None`."""
        self._catch_up()
        return self._result(queries.get_oldest(self._engine, state))

    def prune(self, older_than: timedelta) -> int:
        """Delete the `closed` entries last written at least that long ago, and return how many.

        A pruned id counts as new again. After an `OSError` some may be deleted.
        """
        return self._submit_and_wait(jobs.create_prune_job(self._engine, older_than))

    def _result[T](self, answer: queries.QueryResult[T]) -> T:
        return self._submit_and_wait(answer) if isinstance(answer, Read) else answer

    def _listed(self, listing: queries.EntryListing) -> list[InboxEntry]:
        for _ in listing.collect_cached():
            pass
        return self._result(listing.get_query_result())


class JtiStore(_Store[JtiBatch]):
    """Remembers used token ids in `directory`, which an inbox may share. For any number of threads.

    `until_ms` is Unix milliseconds: the token's `exp` plus the verifier's leeway. The options, the
    opening and the errors of every call are as in `InboxStore`.
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        fix_permissions: bool = False,
        clock: ClockFunction = read_system_clock,
        lock_timeout: float = 0,
    ) -> None:
        self._engine = JtiEngine(directory, fix_permissions, clock, lock_timeout)
        self._writer = Writer(self._engine, self)

    def remember(self, jti: str, until_ms: float) -> None:
        """Remember the jti until then, or until its stored end if that is later."""
        self._submit_and_wait(jti_operations.remember(jti, until_ms))

    def seen(self, jti: str) -> bool:
        """Return whether the jti is remembered and has not expired."""
        self._catch_up()
        return self._engine.seen(jti)

    def claim(self, jti: str, until_ms: float, *, event_id: Id | None = None) -> bool:
        """Remember the jti and return True, on its first use or a repeat with the first `event_id`.

        Returns False, changing nothing, for any other repeat, and when `until_ms` has passed. Raises
        `ClockError` if the token's row may have been pruned while the clock was ahead.
        """
        return self._submit_and_wait(jti_operations.claim(jti, until_ms, event_id))

    def prune(self) -> int:
        """Drop the expired rows, and return how many. The store also does so by itself."""
        return self._submit_and_wait(self._engine.prune())
