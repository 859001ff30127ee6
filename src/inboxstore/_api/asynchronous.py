"""The asyncio stores. Their methods submit calls to the writer thread and await the results."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Self

from .._admin.server import create_background_tasks
from .._base.clock import ClockFunction, read_system_clock
from .._base.secret import Secret
from .._base.validation import Id, StrPath
from .._commit.batch import Batch
from .._commit.calls import Barrier, Call, Read
from .._commit.writer import Writer
from .._entries.entry import InboxEntry
from .._entries.record import State
from .._inbox import jobs, queries
from .._inbox import operations as inbox_operations
from .._inbox.engine import InboxEngine
from .._inbox.transaction import InboxBatch
from .._jti import operations as jti_operations
from .._jti.engine import JtiEngine
from .._jti.operations import JtiBatch
from .loop_waiter import LoopWaiter


class _AsyncStore[B: Batch[Any]]:
    _writer: Writer[B]

    async def close(self) -> None:
        """Wait for pending writes, and then release the directory's lock.

        A second `close` has no effect. After `close`, every other method raises `StoreClosedError`.
        """
        waiter = LoopWaiter.get_current()
        if close_call := self._writer.close(waiter):
            await waiter.create_future(close_call, self._writer)
            self._writer.join()

    async def __aenter__(self) -> Self:
        with self._writer.open_for_context() as open_call:
            await self._submit_and_wait(open_call)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _wait_until_readable(self) -> None:
        """Wait until `_writer.can_read()` is true: the store is open, and its in-memory state is readable."""
        if not self._writer.can_read():
            await self._submit_and_wait(Barrier())

    async def _submit_and_wait[T](self, call: Call[B, T], all_calls: Sequence[Call[B, object]] = ()) -> T:
        """Submit `all_calls` (default: `[call]`), whose last item must be `call`. Return `call`'s result."""
        waiter = LoopWaiter.get_current()
        try:
            self._writer.submit(all_calls or [call], waiter)
            await waiter.create_future(call, self._writer)
        except BaseException:
            self._writer.abandon_call(call)
            raise
        return call.get_result()


class AsyncInboxStore(_AsyncStore[InboxBatch]):
    """A durable inbox, with coroutine methods for asyncio.

    The event loop never blocks on disk I/O. If a task is cancelled while it awaits a write, the write still
    takes effect, and later calls observe its result.

    The first method call, or entering the context manager, opens `directory`, and may raise
    `UnsafePathError`, `StoreLockedError`, `DamagedStoreError` or `OSError`. Any call may raise
    `InvalidInputError`, `StoreClosedError` or `StoreFailedError`. A write is durable when its method returns.
    If a single write raises `OSError`, the store is unchanged. A call that needs an entry's file raises
    `DamagedStoreError` or `OSError` if the file cannot be read.

    Args:
        directory: The inbox's directory, which is created if it is missing.
        retention: The age at which closed entries are deleted automatically. `None` keeps them.
        fix_permissions: Restrict permissions that allow access by other users, instead of raising
            `UnsafePathError`.
        clock: A function that returns the current Unix time in seconds. It may be called from any thread, and
            must not call the store.
        lock_timeout: The timeout, in seconds, for acquiring the lock while another owner process holds it.
        overtake_parked: Allow the later events of a run to start while an earlier event is parked.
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
        self._workers_guard = threading.Lock()

    async def add(self, entry: InboxEntry) -> InboxEntry:
        """Store a new entry.

        Args:
            entry: The entry to store. Its failure fields, if set by another store, are cleared.

        Returns:
            The stored entry.

        Raises:
            DuplicateEventError: `entry.event_id` is already stored.
        """
        return await self._submit_and_wait(inbox_operations.add(entry))

    async def accept(self, entry: InboxEntry) -> InboxEntry:
        """Store a new entry, or count a redelivery if `entry.event_id` is already stored.

        A redelivery keeps the stored envelope, and updates the token as `redelivered` does.

        Args:
            entry: The delivered entry.

        Returns:
            The stored entry.
        """
        return await self._submit_and_wait(inbox_operations.accept(entry))

    async def accept_many(self, entries: Iterable[InboxEntry]) -> list[InboxEntry]:
        """Accept `entries` in order. Their writes share disk flushes.

        After an error other than `InvalidInputError`, some entries may be stored, so repeat the whole call.

        Args:
            entries: The delivered entries.

        Returns:
            The stored entries, in the order of `entries`.

        Raises:
            InvalidInputError: `entries` is not an iterable of `InboxEntry`. No entry is stored.
        """
        if calls := inbox_operations.accept_many(entries):
            await self._submit_and_wait(calls[-1], calls)
        else:
            await self._wait_until_readable()
        return [call.get_result() for call in calls]

    async def redelivered(
        self,
        event_id: Id,
        token: Secret | str | None = None,
        iat: float | None = None,
        jti: str | None = None,
    ) -> InboxEntry:
        """Increment `deliveries` of the entry `event_id`, and update its token if it may run again.

        `token` replaces the stored token unless `iat` is older than the stored `token_iat`. An entry may run
        again if it is `accepted`, has failures, is leased to a worker, or was `started` when the store
        opened.

        Args:
            event_id: The id of a stored event.
            token: The token of this delivery, if any.
            iat: The token's issue time, in Unix seconds.
            jti: The token's unique id.

        Returns:
            The updated entry.

        Raises:
            UnknownEventError: `event_id` is not stored.
        """
        return await self._submit_and_wait(inbox_operations.redelivered(event_id, token, iat, jti))

    async def replace_token(
        self,
        event_id: Id,
        token: Secret | str,
        iat: float | None = None,
        jti: str | None = None,
        *,
        replaces: Secret | str | None = None,
    ) -> InboxEntry:
        """Replace an entry's token, regardless of its state and `token_iat`. An erased entry is unchanged.

        Args:
            event_id: The id of a stored event.
            token: The new token.
            iat: The token's issue time, in Unix seconds.
            jti: The token's unique id.
            replaces: The expected current token. If the stored token differs, the entry is unchanged.

        Returns:
            The stored entry, whether or not its token was replaced.

        Raises:
            UnknownEventError: `event_id` is not stored.
        """
        return await self._submit_and_wait(
            inbox_operations.replace_token(event_id, token, iat, jti, replaces)
        )

    async def set_state(self, event_id: Id, state: State, *, expect: State | None = None) -> InboxEntry:
        """Change the state of the entry `event_id` to `state`.

        A change to `accepted` or `closed`, or from `started` to `waiting`, clears the entry's failures.

        Args:
            event_id: The id of a stored event.
            state: The new state.
            expect: The expected current state, or `None` to skip the check.

        Returns:
            The updated entry.

        Raises:
            UnknownEventError: `event_id` is not stored.
            StateConflictError: `expect` is given and is not the entry's state.
        """
        return await self._submit_and_wait(inbox_operations.set_state(event_id, state, expect))

    async def start_next(self, *, timeout: float | None = 0, one_per_run: bool = False) -> InboxEntry | None:
        """Mark the first due `accepted` entry as `started`, and return it. No other caller receives it.

        If `start_next` is cancelled after it has started an entry, the entry reverts to `accepted`.

        Args:
            timeout: The maximum time to wait for an entry, in seconds, or `None` to wait indefinitely.
            one_per_run: Skip an entry while another entry of its run is `started`, or an earlier entry is
                `accepted` or parked.

        Returns:
            The started entry, or `None` if `timeout` expired.
        """
        start_result = await self._submit_and_wait(inbox_operations.start_next(timeout, one_per_run))
        return start_result.entry if start_result else None

    async def fail(self, event_id: Id, error: str = "", *, retry_in: timedelta | None = None) -> InboxEntry:
        """Record a failure of a `started` entry, and either schedule a retry or park the entry.

        Args:
            event_id: The id of a stored event.
            error: The text for `last_error`, which is truncated to 1,024 characters.
            retry_in: The delay until the entry is due again. `None` parks the entry.

        Returns:
            The updated entry: `accepted` if `retry_in` is given, and otherwise `waiting`.

        Raises:
            UnknownEventError: `event_id` is not stored.
            StateConflictError: The entry is not `started`.
        """
        return await self._submit_and_wait(inbox_operations.fail(event_id, error, retry_in))

    async def erase(self, event_id: Id) -> InboxEntry:
        """Close an entry, and delete its envelope, token and failures. `event_id` is kept until pruned.

        Args:
            event_id: The id of a stored event.

        Returns:
            The entry, `closed` and with the envelope `{}`.

        Raises:
            UnknownEventError: `event_id` is not stored.
        """
        return await self._submit_and_wait(inbox_operations.erase(event_id))

    async def pause(self) -> None:
        """Prevent workers and `start_next` from starting entries until `resume`, even after a restart.

        Running handlers finish, and all other calls are unaffected. Pausing a paused inbox has no effect.
        """
        await self._submit_and_wait(jobs.create_pause_job(self._engine))

    async def resume(self) -> None:
        """Ingest the spooled events, and then resume the inbox. A later `pause` call takes precedence."""
        await self._submit_and_wait(jobs.create_resume_job(self._engine))

    async def get(self, event_id: Id) -> InboxEntry | None:
        """Return the entry of `event_id`.

        Args:
            event_id: The event's id.

        Returns:
            The entry, or `None` if `event_id` is not stored.

        Raises:
            DamagedStoreError: The entry's file is missing or damaged.
            OSError: The entry's file cannot be read.
        """
        await self._wait_until_readable()
        return await self._resolve_query(queries.get_entry(self._engine, event_id))

    async def for_run(self, run_id: Id) -> list[InboxEntry]:
        """Return the entries of the run `run_id`, in any state.

        Args:
            run_id: The run's id.

        Returns:
            The entries, ordered by `seq` and then by arrival. Entries without a `seq` come last.

        Raises:
            DamagedStoreError: An entry's file is missing or damaged.
            OSError: An entry's file cannot be read.
        """
        await self._wait_until_readable()
        return await self._collect_listing(queries.list_for_run(self._engine, run_id))

    async def in_states(self, *states: State, limit: int | None = None) -> list[InboxEntry]:
        """Return the entries that are in any of `states`.

        Args:
            *states: The states to match. If `states` is empty, the result is empty.
            limit: The maximum number of entries to return, or `None` for all.

        Returns:
            The entries, ordered by `seq` and then by arrival. Entries without a `seq` come last.

        Raises:
            DamagedStoreError: An entry's file is missing or damaged.
            OSError: An entry's file cannot be read.
        """
        await self._wait_until_readable()
        return await self._collect_listing(queries.list_in_states(self._engine, states, limit))

    async def counts(self) -> dict[State, int]:
        """Count the entries by state, without reading any file.

        Returns:
            A `dict` from each of the four states to its number of entries.
        """
        await self._wait_until_readable()
        return self._engine.index.count_by_state()

    async def oldest(self, state: State) -> InboxEntry | None:
        """Return the entry in `state` with the earliest `updated_at`.

        Args:
            state: The state to match.

        Returns:
            The entry, or `None` if no entry is in `state`.

        Raises:
            DamagedStoreError: The entry's file is missing or damaged.
            OSError: The entry's file cannot be read.
        """
        await self._wait_until_readable()
        return await self._resolve_query(queries.get_oldest(self._engine, state))

    async def prune(self, older_than: timedelta) -> int:
        """Delete the `closed` entries older than `older_than`. A redelivered pruned id counts as new.

        Args:
            older_than: The minimum time since an entry was last written.

        Returns:
            The number of entries deleted.

        Raises:
            OSError: An entry file cannot be deleted. The other entries are still deleted.
        """
        return await self._submit_and_wait(jobs.create_prune_job(self._engine, older_than))

    async def _resolve_query[T](self, query_result: queries.QueryResult[T]) -> T:
        return await self._submit_and_wait(query_result) if isinstance(query_result, Read) else query_result

    async def _collect_listing(self, listing: queries.EntryListing) -> list[InboxEntry]:
        for _ in listing.collect_cached_entries():
            await asyncio.sleep(0)
        return await self._resolve_query(listing.get_query_result())


class AsyncJtiStore(_AsyncStore[JtiBatch]):
    """A durable set of used token ids (jtis), with coroutine methods for asyncio.

    The event loop never blocks on disk I/O. If a task is cancelled while it awaits a write, the write still
    takes effect, and later calls observe its result.

    The first method call, or entering the context manager, opens `directory`, and may raise
    `UnsafePathError`, `StoreLockedError`, `DamagedStoreError` or `OSError`. Any call may raise
    `InvalidInputError`, `StoreClosedError` or `StoreFailedError`. A write is durable when its method returns.
    If a single write raises `OSError`, the store is unchanged.

    Args:
        directory: The store's directory, which is created if it is missing. An inbox may share it.
        fix_permissions: Restrict permissions that allow access by other users, instead of raising
            `UnsafePathError`.
        clock: A function that returns the current Unix time in seconds. It may be called from any thread, and
            must not call the store.
        lock_timeout: The timeout, in seconds, for acquiring the lock while another owner process holds it.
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

    async def remember(self, jti: str, until_ms: float) -> None:
        """Record `jti` as used, even if it is already recorded. The later of the expiry times is kept.

        Args:
            jti: The token's unique id, of 1 to 1,024 characters.
            until_ms: The expiry time in Unix milliseconds, `(exp + leeway) * 1000`.

        Raises:
            InvalidInputError: `jti` is invalid, or `until_ms` is outside the range [10^11, 10^14).
        """
        await self._submit_and_wait(jti_operations.remember(jti, until_ms))

    async def seen(self, jti: str) -> bool:
        """Return whether `jti` has been used, without recording it.

        Args:
            jti: The token's unique id.

        Returns:
            True if `jti` is recorded and has not expired.
        """
        await self._wait_until_readable()
        return self._engine.is_seen(jti)

    async def claim(self, jti: str, until_ms: float, *, event_id: Id | None = None) -> bool:
        """Record `jti` as used, unless this use is a replay.

        Args:
            jti: The token's unique id, of 1 to 1,024 characters.
            until_ms: The expiry time in Unix milliseconds, `(exp + leeway) * 1000`.
            event_id: The event that uses the token. A repeated claim succeeds if it has the `event_id` of the
                first claim. `None` matches no claim.

        Returns:
            True for the first claim of `jti`, or a repeated claim with the same `event_id`. False for any
            other repeated claim, or if `until_ms` is in the past. In that case the store is unchanged.

        Raises:
            ClockError: The row of `jti` may have been pruned while the clock was ahead.
            InvalidInputError: `jti` is invalid, or `until_ms` is outside the range [10^11, 10^14).
        """
        return await self._submit_and_wait(jti_operations.claim(jti, until_ms, event_id))

    async def prune(self) -> int:
        """Delete the rows whose `until_ms` is in the past. The store also prunes automatically.

        Returns:
            The number of rows deleted.
        """
        return await self._submit_and_wait(self._engine.create_prune_job())
