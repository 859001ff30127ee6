"""Concurrency tests with real threads, event loops and files."""

import asyncio
import gc
import logging
import os
import threading
import time
import weakref
from contextlib import suppress
from datetime import timedelta

import pytest

from flush_gate import FlushGate, cancel_at_gate, start_task
from inboxstore import (
    AsyncInboxStore,
    AsyncJtiStore,
    DuplicateEventError,
    InboxStore,
    StateConflictError,
    StoreClosedError,
    StoreFailedError,
    StoreLockedError,
)
from inboxstore._commit.calls import Barrier
from inboxstore._inbox.engine import InboxEngine
from inboxstore._storage.index import Index
from support import FLUSHES, RENAME, UNTIL_MS, get_ids, get_writer, make_entry, read_entry_files, wait_until


def is_unlocked(directory):
    with suppress(StoreLockedError), InboxStore(directory):
        return True


def run_concurrently(pool, action):
    start_barrier = threading.Barrier(50)

    def run_after_barrier(index):
        start_barrier.wait()
        return action(index)

    return [pool.submit(run_after_barrier, index) for index in range(50)]


def test_exactly_one_concurrent_claim_succeeds(jtis, thread_pool):
    claims = run_concurrently(thread_pool, lambda index: jtis.claim("j", UNTIL_MS, event_id=index))
    assert sorted(claim.result() for claim in claims) == [False] * 49 + [True]


def test_concurrent_start_next_calls_return_distinct_entries(inbox, thread_pool):
    inbox.accept_many(make_entry(index) for index in range(40))
    started_entries = [
        future.result() for future in run_concurrently(thread_pool, lambda index: inbox.start_next())
    ]
    assert sorted(map(int, get_ids(filter(None, started_entries)))) == list(range(40))


def test_exactly_one_concurrent_conditional_update_succeeds(inbox, thread_pool):
    inbox.add(make_entry("a"))
    updates = run_concurrently(thread_pool, lambda index: inbox.set_state("a", "started", expect="accepted"))
    error_types = [type(update.exception()) for update in updates]
    assert (error_types.count(type(None)), error_types.count(StateConflictError)) == (1, 49)


def test_concurrent_first_calls_open_store_once_and_count_every_delivery(open_inbox, thread_pool):
    inbox = open_inbox()
    futures = run_concurrently(thread_pool, lambda index: inbox.accept(make_entry("a")))
    assert sorted(future.result().deliveries for future in futures) == list(range(1, 51))


class RecordingMutex:
    def __init__(self):
        self._mutex, self.entering_threads = threading.RLock(), []
        self.acquire, self.release = self._mutex.acquire, self._mutex.release

    def __enter__(self):
        self.entering_threads.append(threading.current_thread())
        self.acquire()

    def __exit__(self, *exc_info):
        self.release()


def test_reads_never_see_partially_applied_batch(open_inbox, thread_pool, monkeypatch):
    inbox, put_gate, original_put = open_inbox(), FlushGate(), Index._put_record
    inbox.counts()
    # Under asyncio, the first read that waits for the mutex blocks the event loop and the other reads.
    is_blocking = isinstance(inbox, InboxStore)
    mutex = getattr(inbox, "wrapped_store", inbox)._engine.index._mutex = RecordingMutex()
    monkeypatch.setattr(Index, "_put_record", lambda *arguments: put_gate(original_put(*arguments)))
    put_gate.close()
    write_future = thread_pool.submit(
        inbox.accept_many, [make_entry(event_id, run_id="run") for event_id in "ab"]
    )
    put_gate.reached.wait()
    read_futures = [
        thread_pool.submit(lambda: inbox.counts()["accepted"] == 2),
        thread_pool.submit(inbox.get, "b"),
        thread_pool.submit(lambda: len(inbox.for_run("run")) == 2),
        thread_pool.submit(lambda: len(inbox.in_states("accepted")) == 2),
    ]
    wait_until(
        lambda: (
            len(mutex.entering_threads) + sum(future.done() for future in read_futures)
            >= (4 if is_blocking else 1)
        )
    )
    put_gate.open()
    assert write_future.result() and all(future.result() for future in read_futures)


def test_no_call_completes_before_its_flush(inbox, jtis, gate, thread_pool):
    gate.close()
    first_calls = [thread_pool.submit(inbox.add, make_entry("a"))]
    gate.reached.wait()
    gate.reached.clear()
    first_calls.append(thread_pool.submit(jtis.claim, "j", UNTIL_MS))
    gate.reached.wait()
    duplicate_calls = [
        thread_pool.submit(inbox.add, make_entry("a")),
        thread_pool.submit(jtis.claim, "j", UNTIL_MS),
    ]
    assert (inbox.get("a"), inbox.in_states("accepted"), jtis.seen("j")) == (None, [], False)
    assert not any(future.done() for future in first_calls + duplicate_calls)
    gate.open()
    assert [future.result() for future in first_calls] == [inbox.get("a"), True]
    assert isinstance(duplicate_calls[0].exception(), DuplicateEventError)
    assert duplicate_calls[1].result() is False


def test_close_during_concurrent_writes_keeps_exactly_the_acknowledged_entries(
    open_inbox, directory, thread_pool
):
    inbox, acknowledged_entries = open_inbox(), []

    def add_until_closed(thread_index):
        with pytest.raises(StoreClosedError):
            for entry_index in range(10**6):
                acknowledged_entries.append(inbox.add(make_entry(f"{thread_index}-{entry_index}")))

    writers = [thread_pool.submit(add_until_closed, thread_index) for thread_index in range(16)]
    wait_until(lambda: len(acknowledged_entries) > 100)
    for future in [thread_pool.submit(inbox.close) for _ in range(4)] + writers:
        future.result()
    assert set(read_entry_files(directory)) == set(get_ids(acknowledged_entries))


def test_close_leaks_no_thread_or_descriptor(open_inbox, open_jtis):
    gc.collect()
    initial_threads, initial_descriptors = set(threading.enumerate()), set(os.listdir("/dev/fd"))
    with open_inbox() as inbox, open_jtis() as jtis:
        inbox.accept_many(make_entry(index) for index in range(20))
        jtis.claim("j", UNTIL_MS)
    assert set(threading.enumerate()) <= initial_threads
    assert len(os.listdir("/dev/fd")) <= len(initial_descriptors)


def test_unexpected_error_fails_store_and_every_pending_call(open_inbox, thread_pool, monkeypatch):
    inbox = open_inbox()
    inbox.add(make_entry("before"))
    with monkeypatch.context() as patch:
        patch.setattr(*FLUSHES[0], lambda fd: 1 / 0)
        errors = [
            future.exception()
            for future in run_concurrently(thread_pool, lambda index: inbox.add(make_entry(index)))
        ]
    assert {(type(error), type(error.__cause__)) for error in errors} == {
        (StoreFailedError, ZeroDivisionError)
    }
    with pytest.raises(StoreFailedError, match="unexpected ZeroDivisionError"):
        inbox.get("before")
    with pytest.raises(StoreLockedError):
        open_inbox().counts()
    inbox.close()
    assert get_ids(open_inbox().in_states("accepted")) == ["before"]


def test_exception_in_log_handler_does_not_fail_write(open_inbox, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "inboxstore")
    monkeypatch.setattr(logging.getLogger("inboxstore"), "handle", lambda record: 1 / 0)
    assert open_inbox().add(make_entry("a")) == make_entry("a")


def test_writer_thread_flushes_serially_if_io_threads_cannot_start(inbox, monkeypatch):
    def fail_start(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", fail_start)
        assert len(inbox.accept_many(make_entry(index) for index in range(5))) == 5


def test_first_call_raises_if_writer_thread_cannot_start(directory, monkeypatch):
    def fail_start(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    inbox = InboxStore(directory)
    monkeypatch.setattr(threading.Thread, "start", fail_start)
    with pytest.raises(StoreClosedError, match="cannot start its thread"):
        inbox.add(make_entry("a"))
    inbox.close()


def test_interrupt_during_writer_thread_start_leaves_store_usable(directory, monkeypatch):
    def start_then_interrupt(thread, original_start=threading.Thread.start):
        original_start(thread)
        raise KeyboardInterrupt

    inbox = InboxStore(directory)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", start_then_interrupt)
        inbox.add(make_entry("a"))
    with inbox:
        deliveries = 2 if inbox.get("a") else 1
        assert inbox.accept(make_entry("a")) == make_entry("a", deliveries=deliveries)


@pytest.mark.parametrize("store_class", [InboxStore, AsyncInboxStore])
def test_unreferenced_store_releases_lock_immediately(directory, store_class):
    async def add_twice(store):
        for _ in range(2):
            with suppress(DuplicateEventError):
                if asyncio.iscoroutine(result := store.add(make_entry("a"))):
                    await result

    asyncio.run(add_twice(store_class(directory)))
    with InboxStore(directory) as inbox:
        assert inbox.get("a")


def test_writes_apply_in_submission_order_and_share_flushes(directory, gate, monkeypatch):
    renames, original_rename = [], getattr(*RENAME)
    monkeypatch.setattr(*RENAME, lambda *args, **kwargs: renames.append(original_rename(*args, **kwargs)))

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            gate.close()
            first_task = await start_task(inbox.add(make_entry("first")))
            await asyncio.to_thread(gate.reached.wait)
            calls = [
                inbox.accept(make_entry("a")),
                inbox.accept(make_entry("a")),
                inbox.set_state("a", "closed"),
            ]
            tasks = [
                await start_task(call)
                for call in [*calls, inbox.prune(timedelta(0)), inbox.add(make_entry("a"))]
            ]
            gate.open()
            return await asyncio.gather(first_task, *tasks)

    closed_entry = make_entry("a", deliveries=2, state="closed")
    assert asyncio.run(main())[1:] == [
        make_entry("a"),
        make_entry("a", deliveries=2),
        closed_entry,
        1,
        make_entry("a"),
    ]
    assert len(renames) == 3


@pytest.mark.parametrize(
    ("store_class", "write", "read"),
    [
        (AsyncInboxStore, lambda store, key: store.add(make_entry(key)), lambda store: store.get("a")),
        (AsyncJtiStore, lambda store, key: store.claim(key, UNTIL_MS), lambda store: store.seen("a")),
    ],
)
def test_read_after_cancelled_write_sees_its_outcome(directory, clock, gate, store_class, write, read):
    async def main():
        async with store_class(directory, clock=clock) as store:
            gate.close()
            await cancel_at_gate(gate, write(store, "a"))
            read_task, write_task = await start_task(read(store)), await start_task(write(store, "b"))
            assert not read_task.done()
            gate.open()
            assert await read_task and await write_task

    asyncio.run(main())


def test_read_sees_cancelled_write_before_cancelled_task_resumes(directory):
    async def main():
        async with AsyncInboxStore(directory) as inbox:
            (await start_task(inbox.add(make_entry("a")))).cancel()
            return await inbox.get("a")

    assert asyncio.run(main()) == make_entry("a")


def test_cancelled_open_releases_lock_and_leaves_store_usable(directory, gate):
    async def main():
        inbox = AsyncInboxStore(directory)
        gate.close()
        await cancel_at_gate(gate, inbox.__aenter__())
        gate.open()
        wait_until(lambda: is_unlocked(directory))
        async with inbox:
            assert await inbox.add(make_entry("a")) == await inbox.get("a")

    asyncio.run(main())


@pytest.mark.parametrize("pending_operation", ["write", "open"])
def test_store_finalizer_does_not_wait_for_pending_io(directory, gate, monkeypatch, pending_operation):
    gc.collect()
    joined_thread_names, original_join = [], threading.Thread.join

    def record_join(thread, *timeout):
        joined_thread_names.append(thread.name)
        original_join(thread, *timeout)

    async def main():
        inbox = AsyncInboxStore(directory)
        if pending_operation == "write":
            await inbox.counts()
        gate.close()
        await cancel_at_gate(
            gate, inbox.add(make_entry("a")) if pending_operation == "write" else inbox.counts()
        )
        return weakref.ref(inbox)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "join", record_join)
        store_ref = asyncio.run(main())
        gc.collect()
    assert store_ref() is None and "inboxstore-writer" not in joined_thread_names
    gate.open()
    wait_until(lambda: is_unlocked(directory))
    assert set(read_entry_files(directory)) == ({"a"} if pending_operation == "write" else set())


def test_cancelled_close_completes_pending_writes_and_closes_store(directory, gate):
    async def main():
        async with AsyncInboxStore(directory) as inbox:
            gate.close()
            write_task = await start_task(inbox.add(make_entry("a")))
            await cancel_at_gate(gate, inbox.close())
            with pytest.raises(StoreClosedError):
                await inbox.get("a")
            gate.open()
        async with AsyncInboxStore(directory) as inbox:
            assert await inbox.get("a") == await write_task

    asyncio.run(main())


def test_closing_event_loop_during_write_does_not_affect_other_callers(directory, gate):
    inbox, first_loop = AsyncInboxStore(directory), asyncio.new_event_loop()
    first_loop.run_until_complete(inbox.counts())
    gate.close()
    first_loop.run_until_complete(start_task(inbox.add(make_entry("a"))))
    first_loop.close()
    gate.open()

    async def main():
        async with inbox:
            assert (await inbox.accept(make_entry("a"))).deliveries == 2

    asyncio.run(main())
    gc.collect()


def test_reads_after_cancelled_call_do_not_split_batch(directory, gate):
    async def main():
        async with AsyncInboxStore(directory) as inbox:
            gate.close()
            await cancel_at_gate(gate, inbox.add(make_entry("cancelled")))
            tasks = [
                await start_task(call)
                for index in range(80)
                for call in (inbox.accept(make_entry(index)), inbox.counts())
            ]
            initial_flush_count = gate.flush_count
            gate.open()
            await asyncio.gather(*tasks)
            return gate.flush_count - initial_flush_count

    assert asyncio.run(main()) == 2


@pytest.mark.parametrize("method_name", ["add", "get", "__aenter__"])
def test_cancelled_open_keeps_lock_needed_by_another_task(directory, gate, method_name, monkeypatch):
    load_calls, original_load = [], InboxEngine._load_state
    monkeypatch.setattr(
        InboxEngine, "_load_state", lambda *arguments: load_calls.append(original_load(*arguments))
    )

    async def main():
        inbox = AsyncInboxStore(directory)
        gate.close()
        open_task = await start_task(inbox.__aenter__())
        arguments = {"add": [make_entry("a")], "get": ["a"], "__aenter__": []}[method_name]
        dependent_task = await start_task(getattr(inbox, method_name)(*arguments))
        open_task.cancel()
        await asyncio.sleep(0)
        gate.open()
        await dependent_task
        # A lock release would be queued before this `Barrier`.
        await inbox._submit_and_wait(Barrier())
        assert not is_unlocked(directory) and len(load_calls) == 1
        await inbox.close()

    asyncio.run(main())


def test_abandoned_writes_are_bounded_while_disk_is_stalled(directory, gate, monkeypatch):
    monkeypatch.setattr("inboxstore._commit.writer._MAX_ABANDONED_CALLS", 50)

    async def start_and_cancel(coroutine):
        task = await start_task(coroutine)
        task.cancel()
        await asyncio.wait([task])
        return None if task.cancelled() else task.exception()

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            gate.close()
            errors = [await start_and_cancel(inbox.add(make_entry(index))) for index in range(60)]
            assert errors[:50] == [None] * 50
            assert all(type(error) is OSError and "is not responding" in str(error) for error in errors[50:])
            gc.collect()
            initial_object_count = len(gc.get_objects())
            for _ in range(2000):
                assert await start_and_cancel(inbox.counts()) is None
            gc.collect()
            # The event loop may retain 100 cancelled timers.
            assert len(gc.get_objects()) < initial_object_count + 1500
            gate.open()
            assert (await inbox.counts())["accepted"] == 50
            assert await inbox.add(make_entry("later"))

    asyncio.run(main())


def test_other_calls_run_between_prune_chunks(inbox, gate, thread_pool, monkeypatch, clock, timing):
    monkeypatch.setattr("inboxstore._inbox.jobs._PRUNE_CHUNK_SIZE", 1)
    timing.min_job_slice_s = 0
    inbox.accept_many(make_entry(index, state="closed") for index in range(5))
    gate.close()
    prune_future = thread_pool.submit(inbox.prune, timedelta(0))
    gate.reached.wait()
    redelivery_future = thread_pool.submit(inbox.redelivered, 4)
    clock.now += 1
    wait_until(lambda: get_writer(inbox)._queue)
    gate.open()
    assert redelivery_future.result().deliveries == 2 and prune_future.result() == 4


@pytest.mark.slow
def test_io_threads_write_files_only_while_system_calls_are_slow(inbox, monkeypatch):
    thread_names, original_write = [], os.write

    def write_with_delay(fd, data):
        thread_names.append(threading.current_thread().name)
        time.sleep(delays_s[0])
        return original_write(fd, data)

    monkeypatch.setattr("inboxstore._fs.temporaries._SLOW_CALL_S", 0.1)
    monkeypatch.setattr(os, "write", write_with_delay)
    delays_s = [0]
    for delays_s[0], expected_names in (
        (0.1, {"inboxstore-writer", "inboxstore-io"}),
        (0, None),
        (0, {"inboxstore-writer"}),
    ):
        thread_names.clear()
        assert len(inbox.accept_many(make_entry(index) for index in range(12))) == 12
        assert expected_names in (None, set(thread_names))


def test_outcome_write_lingers_for_a_batch_only_while_no_entry_is_ready(
    open_inbox, make_workers, timing, gate
):
    def handle_entry(entry):
        if entry.event_id == "0":
            timing.outcome_linger_s = 600
        handled_entries.append(entry)

    handled_entries = []
    timing.wait_recheck_interval_s = 600
    timing.background_poll_interval_s = 600
    inbox = open_inbox()
    inbox.accept_many(make_entry(index, run_id="r") for index in range(3))
    with make_workers(inbox, handle_entry, retries=0, count=1):
        wait_until(lambda: len(handled_entries) == 3 and get_writer(inbox)._queue)
        flush_count, initial_state = gate.flush_count, inbox.get(2).state
        timing.outcome_linger_s = 0
        inbox.accept(make_entry("next", state="waiting"))
        assert (initial_state, inbox.get(2).state, gate.flush_count) == ("started", "closed", flush_count + 1)


def test_long_cached_listing_yields_to_event_loop_and_is_a_consistent_snapshot(directory, monkeypatch):
    monkeypatch.setattr("inboxstore._inbox.queries._ENTRIES_PER_CHUNK", 2)

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            stored_entries = await inbox.accept_many(
                make_entry(index, state=["accepted", "waiting"][index % 2]) for index in range(9)
            )
            listing_task = await start_task(inbox.in_states("accepted", "waiting"))
            assert not listing_task.done()
            erase_task = await start_task(inbox.erase(8))
            wait_until(lambda: read_entry_files(directory)["8"]["envelope"] == {})
            assert await listing_task == stored_entries and await erase_task

    asyncio.run(main())
