"""Manual processing without workers: `start_next`, `fail` and `erase`."""

import asyncio
import errno
import json
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from flush_gate import start_task
from inboxstore import (
    AsyncInboxStore,
    DamagedStoreError,
    InboxEntry,
    StateConflictError,
    StoreClosedError,
    StoreFailedError,
    StoreLockedError,
)
from simulated_disk import make_os_error
from support import (
    NOW,
    RENAME,
    describe_entry,
    get_entry_path,
    get_ids,
    get_writer,
    invalidate_lock_file,
    make_entry,
    make_token_entry,
    read_entry_files,
    wait_until,
)

MINUTE = timedelta(minutes=1)


def wait_until_start_next_blocks(inbox):
    """Wait until a `start_next` call on another thread is blocked because no entry is ready."""
    wait_until(lambda: get_writer(inbox)._loop._waits.groups)


def test_blocked_start_next_starts_accepted_entry_in_one_write_and_delays_no_call(
    inbox, thread_pool, monkeypatch
):
    start_future = thread_pool.submit(inbox.start_next, timeout=None)
    wait_until_start_next_blocks(inbox)
    assert inbox.add(make_entry("parked", state="waiting")) == inbox.get("parked")
    renames = []
    original_rename = getattr(*RENAME)
    monkeypatch.setattr(*RENAME, lambda *args, **kwargs: renames.append(original_rename(*args, **kwargs)))
    assert inbox.accept(make_entry("a")).state == "accepted"
    assert start_future.result() == inbox.get("a") == make_entry("a", state="started")
    assert len(renames) == 1


def test_each_start_next_call_has_own_timeout(inbox, thread_pool):
    unbounded_future = thread_pool.submit(inbox.start_next, timeout=float("inf"))
    start_time = time.monotonic()
    wait_until_start_next_blocks(inbox)
    assert inbox.start_next(timeout=0.1) is None
    assert time.monotonic() - start_time >= 0.1
    inbox.accept(make_entry("a"))
    assert unbounded_future.result().event_id == "a"


def test_start_next_returns_when_retry_is_due(open_inbox):
    inbox = open_inbox(clock=time.time)
    inbox.add(make_entry("a", state="started"))
    due_at = inbox.fail("a", retry_in=timedelta(seconds=0.1)).due_at
    assert inbox.start_next(timeout=30).updated_at >= due_at


@pytest.mark.slow
def test_blocked_start_next_raises_when_store_closes_or_fails(
    open_inbox, thread_pool, directory, monkeypatch
):
    for error_class in StoreClosedError, StoreFailedError:
        inbox = open_inbox()
        inbox.counts()
        start_future = thread_pool.submit(inbox.start_next, timeout=None)
        wait_until_start_next_blocks(inbox)
        inbox.close() if error_class is StoreClosedError else invalidate_lock_file(directory, monkeypatch)
        assert isinstance(start_future.exception(30), error_class)


def test_retry_is_never_overtaken_within_its_run(inbox, clock):
    inbox.accept_many(
        [make_entry("a", run_id="r"), make_entry("b", run_id="r"), make_entry("c"), make_entry("d")]
    )
    assert get_ids(iter(lambda: inbox.start_next(one_per_run=True), None)) == ["a", "c", "d"]
    inbox.fail("a", retry_in=MINUTE)
    assert inbox.start_next(one_per_run=True) is None
    clock.now += 60
    assert inbox.start_next(one_per_run=True).event_id == "a"


@pytest.mark.parametrize("resolution", ["retried", "closed", "erased"])
def test_parked_entry_blocks_its_run_after_restart(open_inbox, resolution):
    with open_inbox() as inbox:
        inbox.accept_many([make_entry("a", run_id="r", state="started"), make_entry("b", run_id="r")])
        inbox.fail("a")
        assert inbox.start_next(one_per_run=True) is None
    inbox = open_inbox()
    assert inbox.start_next(one_per_run=True) is None
    inbox.erase("a") if resolution == "erased" else inbox.set_state(
        "a", "closed" if resolution == "closed" else "accepted"
    )
    assert inbox.start_next(one_per_run=True).event_id == ("a" if resolution == "retried" else "b")


def test_overtake_parked_option_unblocks_run(open_inbox):
    inbox = open_inbox(overtake_parked=True)
    inbox.accept_many([make_entry("a", run_id="r", state="started"), make_entry("b", run_id="r")])
    inbox.fail("a")
    assert inbox.start_next(one_per_run=True).event_id == "b"


def test_manual_waiting_state_clears_failures_and_does_not_block_run(inbox):
    inbox.accept_many([make_entry("a", run_id="r", state="started"), make_entry("b", run_id="r")])
    inbox.fail("a", "first attempt", retry_in=timedelta(0))
    inbox.start_next()
    waiting_entry = inbox.set_state("a", "waiting")
    assert (waiting_entry.failures, waiting_entry.last_error) == (0, None)
    assert inbox.start_next(one_per_run=True).event_id == "b"


def test_adding_entry_from_another_store_clears_its_failures(inbox, open_inbox, tmp_path):
    other_inbox = open_inbox(tmp_path / "other")
    other_inbox.add(make_entry("a", state="started"))
    added_entry = inbox.add(other_inbox.fail("a", "error in other store", retry_in=MINUTE))
    assert (added_entry.failures, added_entry.last_error, added_entry.due_at) == (0, None, None)
    assert inbox.start_next().event_id == "a"


def test_redelivery_replaces_token_of_failed_entry_but_not_of_manually_managed_entry(inbox):
    inbox.accept_many(
        make_token_entry(event_id, "old", 1, state="started")
        for event_id in ["parked", "manual-wait", "manual-start"]
    )
    inbox.fail("parked")
    inbox.set_state("manual-wait", "waiting")
    redelivered_entries = inbox.accept_many(
        make_token_entry(event_id, "new", 2) for event_id in ["parked", "manual-wait", "manual-start"]
    )
    assert [entry.token.reveal() for entry in redelivered_entries] == ["new", "old", "old"]
    assert inbox.accept(make_token_entry("parked", "late", 1)).token.reveal() == "new"


@pytest.mark.parametrize("replaces", [None, "old"])
def test_replace_token_ignores_erased_entry(inbox, directory, replaces):
    inbox.accept(make_token_entry("a", "old", 1))
    erased_entry = inbox.erase("a")
    assert inbox.replace_token("a", "renewed", 2, "j", replaces=replaces) == erased_entry
    assert b"renewed" not in get_entry_path(directory, "a").read_bytes()


def test_cancelled_start_next_does_not_undo_later_start(directory, clock):
    async def main():
        async with AsyncInboxStore(directory, clock=clock) as inbox:
            await inbox.add(make_entry("a"))
            task = await start_task(inbox.start_next())
            wait_until(lambda: read_entry_files(directory)["a"]["state"] == "started")
            clock.now += 1

            async def restart_entry():
                await inbox.set_state("a", "accepted")
                await inbox.start_next()

            other_thread = threading.Thread(target=asyncio.run, args=[restart_entry()])
            other_thread.start()
            other_thread.join()  # `join` blocks the event loop, so `task` has not received its entry yet.
            task.cancel()
            return (await inbox.get("a")).state

    assert asyncio.run(main()) == "started"


def test_entry_file_has_failure_key_only_while_failed_and_unfinished(inbox, directory):
    inbox.add(make_entry("a", state="started"))
    base_keys = set(read_entry_files(directory)["a"])
    failed_entry = inbox.fail("a", "x" * 2000, retry_in=MINUTE)
    assert (failed_entry, failed_entry.failures, failed_entry.last_error) == (make_entry("a"), 1, "x" * 1024)
    assert failed_entry.due_at == datetime.fromtimestamp(NOW + 60, UTC)
    failure = {"count": 1, "error": "x" * 1024, "due_us": (NOW + 60) * 10**6, "interruptions": 0}
    assert read_entry_files(directory)["a"]["failure"] == failure | {"since_us": NOW * 10**6}
    with pytest.raises(StateConflictError, match="is accepted, not started"):
        inbox.fail("a")
    inbox.set_state("a", "closed")
    assert set(read_entry_files(directory)["a"]) == base_keys and len(base_keys) == 11


def test_maximum_retry_delay_round_trips(inbox):
    inbox.add(make_entry("a", state="started"))
    assert inbox.fail("a", retry_in=timedelta.max).due_at.year == 9999
    assert inbox.start_next(timeout=0.01) is None


def test_erase_keeps_only_event_id_and_redelivery_restores_no_data(inbox, directory, caplog):
    entry = InboxEntry(
        "a", {"name": "private"}, token="private", token_iat=1, token_jti="private", state="started"
    )
    inbox.add(entry)
    inbox.fail("a", "private")
    assert inbox.erase("a") == InboxEntry("a", {}, state="closed")
    assert inbox.accept(entry) == InboxEntry("a", {}, state="closed", deliveries=2)
    assert b"private" not in get_entry_path(directory, "a").read_bytes()
    assert not caplog.text


def test_redelivery_preserves_age_of_oldest_entry(inbox, clock):
    first_entry = inbox.accept(make_entry("a", seq=2))
    clock.now += 60
    inbox.accept_many([make_entry("b", seq=1), make_token_entry("a", "t", 1)])
    inbox.replace_token("a", "opaque")
    assert (inbox.oldest("accepted").event_id, inbox.oldest("accepted").updated_at) == (
        "a",
        first_entry.updated_at,
    )
    assert inbox.oldest("started") is None


def test_conflicting_redeliveries_are_logged_once_per_minute_with_count(inbox, clock, caplog):
    inbox.accept(InboxEntry("order", {"status": "new", "total": 1}))
    inbox.accept(InboxEntry("order", {"total": 1, "status": "new"}))
    inbox.accept_many(InboxEntry("order", {"status": index, "total": 1}) for index in range(50))
    for _ in range(3):
        clock.now += 15
        inbox.accept(InboxEntry("order", {"status": "new", "x\n": 1}))
    assert len(caplog.messages) == 1
    for _ in range(2):
        clock.now += 60
        inbox.accept(make_entry("unrelated"))
    assert [(message.partition(". ")[0], message.rpartition(": ")[2]) for message in caplog.messages] == [
        ("event 'order' was redelivered with an envelope that differs in 'status'", "50"),
        ("event 'order' was redelivered with an envelope that differs in 'total', 'x\\n'", "3"),
    ]
    assert "lost" not in caplog.text


def test_idle_store_logs_remaining_conflict_count_after_one_minute_and_at_close(open_inbox, clock, caplog):
    caplog.set_level("INFO")
    with open_inbox() as inbox:
        for index in range(5):
            inbox.accept(InboxEntry("order", {"n": index}))
        clock.now += 60
        wait_until(lambda: caplog.messages[-1].endswith("last warning: 3"))
        inbox.accept_many(InboxEntry("order", {"n": index}) for index in (1, 2))
    assert caplog.messages[-1].endswith("last warning: 2")


def test_large_conflicting_envelopes_are_logged_without_decoding(inbox, caplog):
    inbox.accept_many(InboxEntry("large", {"text": letter * 2**20}) for letter in "ab")
    assert "differs in its bytes" in caplog.text


@pytest.mark.parametrize("phase", ["queued", "waiting", "being written", "completed", "disk full"])
def test_cancelled_start_next_restores_entry_in_every_phase(directory, clock, gate, phase, monkeypatch):
    def raise_disk_full(*arguments, **keywords):
        raise make_os_error(errno.ENOSPC)

    async def main():
        async with AsyncInboxStore(directory, clock=clock) as inbox:
            await inbox.add(make_entry("a", state="started"))
            original_entry = await inbox.fail("a", retry_in=MINUTE)
            clock.now += 0 if phase == "waiting" else 60
            if phase in ("queued", "being written"):
                gate.close()
            if phase == "queued":
                await start_task(inbox.add(make_entry("other", state="closed")))
                await asyncio.to_thread(gate.reached.wait)
            task = await start_task(inbox.start_next(timeout=None))
            if phase == "being written":
                gate.reached.wait()
            elif phase in ("completed", "disk full"):
                wait_until(lambda: read_entry_files(directory)["a"]["state"] == "started")
            elif phase == "waiting":
                await inbox.add(make_entry("other", state="closed"))
            with monkeypatch.context() as patch:
                if phase == "disk full":
                    patch.setattr(*RENAME, raise_disk_full)
                task.cancel()
                gate.open()
                assert (await inbox.get("a")).state == ("started" if phase == "disk full" else "accepted")
            wait_until(lambda: read_entry_files(directory)["a"]["state"] == "accepted")
            await inbox.accept(make_entry("other", state="closed"))
            assert describe_entry(await inbox.get("a")) == describe_entry(original_entry)
            clock.now += 60
            assert (await inbox.start_next()).failures == 1

    asyncio.run(main())


def test_open_waits_for_other_owner_to_release_lock(open_any_store, thread_pool):
    def open_and_close(store):
        with store:
            return True

    with open_any_store():
        with pytest.raises(StoreLockedError):
            open_and_close(open_any_store(lock_timeout=0.05))
        open_future = thread_pool.submit(open_and_close, waiting_store := open_any_store(lock_timeout=60))
        closing_store = open_any_store(lock_timeout=600)
        aborted_future = thread_pool.submit(open_and_close, closing_store)
        wait_until(
            lambda: all(get_writer(store)._loop._current_calls for store in (waiting_store, closing_store))
        )
        assert not open_future.done()
        closing_store.close()
        assert isinstance(aborted_future.exception(30), (StoreLockedError, StoreClosedError))
    assert open_future.result()


@pytest.mark.parametrize("method_name", ["__aenter__", "counts", "start_next"])
def test_wait_for_lock_can_be_cancelled(directory, method_name):
    async def main():
        async with AsyncInboxStore(directory):
            initial_threads = set(threading.enumerate())
            second_inbox = AsyncInboxStore(directory, lock_timeout=600)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(getattr(second_inbox, method_name)(), 0.05)
            wait_until(lambda: set(threading.enumerate()) <= initial_threads)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("failure", "expected_message"),
    [
        ({"count": 1}, "failure must be a JSON object"),
        ({"count": -1, "error": "", "due_us": 1, "interruptions": 0}, "at least 0"),
        ({"count": 1, "error": "", "due_us": 1, "interruptions": 0, "new": 1}, "upgrade inboxstore"),
    ],
)
def test_invalid_failure_field_is_rejected_at_open(open_inbox, directory, failure, expected_message):
    with open_inbox() as inbox:
        inbox.add(make_entry("a"))
    get_entry_path(directory, "a").write_text(
        json.dumps(read_entry_files(directory)["a"] | {"failure": failure})
    )
    with pytest.raises(DamagedStoreError, match=expected_message):
        open_inbox().counts()


@pytest.mark.parametrize("jump_s", [30, 3600, 365 * 86_400])
def test_backward_clock_jump_does_not_extend_retry_delay(inbox, clock, jump_s):
    inbox.add(make_entry("a", state="started"))
    inbox.fail("a", retry_in=MINUTE)
    for delta_s in 20, -jump_s, 10:
        clock.now += delta_s
        assert inbox.start_next() is None
    clock.now += 30
    assert inbox.start_next().event_id == "a"


def test_retry_with_future_mtime_at_open_is_due(open_inbox, clock):
    with open_inbox() as inbox:
        inbox.add(make_entry("a", state="started"))
        inbox.fail("a", retry_in=MINUTE)
    with open_inbox() as inbox:
        assert inbox.start_next() is None
    clock.now -= 3600
    assert open_inbox().start_next().event_id == "a"
