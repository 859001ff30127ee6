import asyncio
import errno
import functools
import gc
import os
import random
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter, defaultdict
from concurrent.futures import Future
from datetime import timedelta

import pytest

from inboxstore import (
    AsyncInboxStore,
    AsyncWorkers,
    InboxStore,
    InvalidInputError,
    StoreClosedError,
    StoreFailedError,
    Workers,
)
from inboxstore._entries.record import Record
from inboxstore._workers.retry_policy import default_backoff
from simulated_disk import make_os_error
from support import (
    RENAME,
    ROOT,
    invalidate_lock_file,
    make_entry,
    mark_as_interrupted,
    retry_immediately,
    summarize_entries,
    wait_until,
    wait_until_idle,
)


def is_shutting_down(workers):
    return getattr(workers, "wrapped_store", workers)._pool.state.has_waiting_drain


def test_events_are_sequential_within_run_and_concurrent_across_runs(inbox, make_workers):
    seqs_by_run = defaultdict(list)
    active_run_ids = set()
    overlaps = []
    barrier = threading.Barrier(4, timeout=30)

    def handle_entry(entry):
        overlaps.append(entry.run_id in active_run_ids)
        active_run_ids.add(entry.run_id)
        seqs_by_run[entry.run_id].append(entry.seq)
        if len(seqs_by_run[entry.run_id]) == 1:
            barrier.wait()
        time.sleep(0)  # Yield to the other threads.
        active_run_ids.remove(entry.run_id)
        if entry.seq % 3 == 0 and not entry.failures:
            raise ValueError

    with make_workers(inbox, handle_entry, retries=1, count=8, backoff=retry_immediately):
        inbox.accept_many(
            make_entry(f"{run_id}{seq}", run_id=run_id, seq=seq) for run_id in "abcd" for seq in range(7)
        )
        wait_until_idle(inbox)
    assert seqs_by_run == {run_id: [0, 0, 1, 2, 3, 3, 4, 5, 6, 6] for run_id in "abcd"}
    assert not any(overlaps) and set(summarize_entries(inbox).values()) == {("closed", 0, None)}


@pytest.mark.parametrize("retries", [0, 2])
def test_failing_event_is_parked_after_retries_and_blocks_no_other_run(inbox, make_workers, retries):
    reported_ids = []
    backoff_calls = []

    def record_backoff_call(failures, error):
        backoff_calls.append((failures, type(error)))
        return timedelta(0)

    inbox.accept_many([make_entry(0, run_id="r"), make_entry(1, run_id="s")])
    options = {
        "backoff": record_backoff_call,
        "on_error": lambda entry, error: reported_ids.append(entry.event_id),
    }
    with make_workers(
        inbox, lambda entry: 1 / int(entry.event_id), retries=retries, count=1, erase=True, **options
    ):
        wait_until_idle(inbox)
    assert summarize_entries(inbox) == {
        "0": ("waiting", retries + 1, "ZeroDivisionError"),
        "1": ("closed", 0, None),
    }
    assert (inbox.get(0).envelope, inbox.get(1).envelope) == ({"n": 1}, {})
    assert (reported_ids, backoff_calls) == (
        ["0"] * (retries + 1),
        [(index + 1, ZeroDivisionError) for index in range(retries)],
    )


@pytest.mark.parametrize(
    ("backoff", "expected_state"),
    [(lambda *failure: None, "waiting"), (lambda *failure: 5, "accepted"), (sys.exit, "accepted")],
)
def test_backoff_can_park_event_and_invalid_backoff_falls_back_to_default(
    inbox, make_workers, backoff, expected_state
):
    inbox.accept(make_entry("a"))
    with make_workers(inbox, lambda entry: 1 / 0, retries=5, backoff=backoff):
        wait_until(lambda: inbox.get("a").failures)
    assert summarize_entries(inbox) == {"a": (expected_state, 1, "ZeroDivisionError")}


def test_retry_runs_when_due(inbox, make_workers, clock):
    inbox.accept(make_entry("a"))
    with make_workers(inbox, lambda entry: 1 / entry.failures, retries=1):
        wait_until(lambda: inbox.get("a").failures)
        clock.now += 2
        wait_until_idle(inbox)
    assert inbox.get("a").state == "closed"


def test_default_backoff_doubles_up_to_one_hour_and_preserves_global_random_state():
    random_state = random.getstate()
    for failures, nominal_delay_s in (1, 1), (2, 2), (5, 16), (13, 2900), (10**6, 2900):
        delays_s = {default_backoff(failures, ValueError()).total_seconds() for _ in range(20)}
        assert len(delays_s) > 1 and nominal_delay_s * 0.7 <= min(delays_s) <= max(delays_s) <= min(
            nominal_delay_s * 1.25, 3600
        )
    assert random.getstate() == random_state


@pytest.mark.parametrize(
    "error_class", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, StoreClosedError]
)
def test_worker_survives_any_exception_from_handler_or_hook(inbox, make_workers, error_class):
    def handle_entry(entry, *arguments):
        if entry.event_id == "bad":
            raise error_class

    inbox.accept_many([make_entry("bad"), make_entry("good")])
    with make_workers(inbox, handle_entry, retries=0, count=1, on_error=handle_entry):
        wait_until_idle(inbox)
    assert summarize_entries(inbox) == {
        "bad": ("waiting", 1, error_class.__name__),
        "good": ("closed", 0, None),
    }


def test_worker_survives_cancellation_within_handler(directory):
    async def handle_entry(entry):
        if entry.event_id == "other":
            task = asyncio.create_task(asyncio.sleep(60))
            task.cancel()
            await task
        elif entry.event_id == "self-cancel":
            asyncio.current_task().cancel()
            await asyncio.sleep(0)
        elif entry.event_id == "unawaited":
            return asyncio.sleep(0)

    async def on_error(entry, error):
        await asyncio.sleep(0)
        error_names.append(type(error).__name__)

    async def main():
        async with (
            AsyncInboxStore(directory) as inbox,
            AsyncWorkers(inbox, handle_entry, retries=0, count=1, on_error=on_error),
        ):
            await inbox.accept_many(map(make_entry, ["other", "self-cancel", "unawaited", "good"]))
            while (await inbox.get("good")).state != "closed":
                await asyncio.sleep(0.005)
            return (await inbox.counts())["waiting"]

    error_names = []
    assert asyncio.run(main()) == 3
    assert error_names == ["CancelledError", "CancelledError", "UnfinishedWorkError"]


@pytest.mark.parametrize(
    "handler",
    [lambda entry: asyncio.sleep(0), lambda entry: (item for item in [entry]), lambda entry: Future()],
)
def test_handler_that_returns_coroutine_generator_or_future_fails(inbox, make_workers, handler):
    inbox.accept(make_entry("a"))
    with make_workers(inbox, handler, retries=0):
        wait_until_idle(inbox)
    assert summarize_entries(inbox) == {"a": ("waiting", 1, "UnfinishedWorkError")}


async def coroutine_function(*arguments):
    pass


def generator_function(entry):
    yield


class AsyncCallable:
    __call__ = coroutine_function


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"handle": coroutine_function}, "use AsyncWorkers"),
        ({"handle": functools.partial(coroutine_function, 1)}, "use AsyncWorkers"),
        ({"handle": AsyncCallable()}, "use AsyncWorkers"),
        ({"handle": generator_function}, "generator function"),
        ({"handle": None}, "handle must be a function"),
        ({"on_error": coroutine_function}, "on_error is a coroutine function"),
        ({"backoff": coroutine_function}, "backoff is a coroutine function"),
        ({"inbox": AsyncInboxStore("unused")}, "inbox must be an InboxStore"),
        ({"retries": -1}, "retries must be at least 0"),
        ({"retries": None}, "retries must be an integer"),
        ({"count": 0}, "count must be at least 1"),
        ({"grace": timedelta(1)}, "grace must be a number of seconds"),
        ({"timeout": 0}, "timeout must be more than 0"),
        ({"timeout": timedelta(1)}, "timeout must be a number of seconds"),
        ({"priorities": ["a"]}, "priorities must be a mapping"),
        ({"priorities": {1: 1}}, "each key of priorities must be a string"),
        ({"priorities": {"a": "high"}}, "each value of priorities must be an integer"),
        ({"on_outcome": coroutine_function}, "on_outcome is a coroutine function"),
        ({"on_outcome": []}, "on_outcome must be a function"),
        ({"describe_error": "%s"}, "describe_error must be a function"),
        ({"erase": "no"}, "erase must be True or False"),
    ],
)
def test_invalid_options_are_rejected(directory, options, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        Workers(**{"inbox": InboxStore(directory), "handle": print, "retries": 0} | options)


@pytest.mark.parametrize("should_raise", [False, True])
def test_state_set_during_handler_overrides_outcome(inbox, make_workers, should_raise):
    def handle_entry(entry):
        inbox.set_state(entry.event_id, "waiting")
        assert not should_raise

    inbox.accept(make_entry("a"))
    with make_workers(inbox, handle_entry, retries=3):
        wait_until_idle(inbox)
    assert summarize_entries(inbox) == {"a": ("waiting", 0, None)}


@pytest.mark.parametrize("state", ["accepted", "closed"])
def test_set_state_starts_no_event_of_run_while_handler_is_running(inbox, make_workers, release_event, state):
    handled_ids = []

    def handle_entry(entry):
        handled_ids.append(entry.event_id)
        release_event.wait()

    with make_workers(inbox, handle_entry, retries=0):
        inbox.accept_many([make_entry("a", run_id="r"), make_entry("b", run_id="r")])
        inbox.set_state("a", state)
        assert inbox.counts()["started"] == 0
        release_event.set()
        wait_until_idle(inbox)
    assert handled_ids == (["a", "a", "b"] if state == "accepted" else ["a", "b"])


def test_startup_counts_interruptions_and_reruns_events_concurrently(inbox, make_workers, caplog):
    inbox.accept_many(make_entry(event_id, state="started") for event_id in ["a", "b", "exhausted"])
    inbox.fail("exhausted", retry_in=timedelta(0))
    inbox.start_next()
    mark_as_interrupted(inbox)
    barrier = threading.Barrier(2, timeout=30)
    failure_summaries = []

    def handle_entry(entry):
        failure_summaries.append((entry.failures, entry.last_error))
        barrier.wait()

    with make_workers(inbox, handle_entry, retries=1):
        wait_until_idle(inbox)
    assert failure_summaries == [(1, "interrupted")] * 2
    assert summarize_entries(inbox)["exhausted"] == ("waiting", 2, "interrupted")
    assert caplog.messages == [
        "interrupted events that will run again: 2. First event ids: ['a', 'b']",
        "event 'exhausted' is parked, because it was interrupted by a crash and no retries are left. "
        "Blocked events in its run: 0",
    ]


def test_second_worker_pool_is_rejected_and_first_continues(inbox, make_workers):
    first_workers = make_workers(inbox, id, retries=0)
    for iteration in range(2):
        with first_workers:
            for second_workers in first_workers, make_workers(inbox, id, retries=0):
                with pytest.raises(InvalidInputError, match="already"), second_workers:
                    pass
            inbox.accept(make_entry(iteration))
            wait_until_idle(inbox)
    assert inbox.counts()["closed"] == 2


def test_stop_ends_wait_and_shutdown_lets_handlers_finish(inbox, make_workers, thread_pool, release_event):
    with make_workers(inbox, lambda entry: release_event.wait(), retries=0) as worker_pool:
        wait_future = thread_pool.submit(worker_pool.wait)
        inbox.accept(make_entry("running"))
        wait_until(lambda: inbox.counts()["started"])
        assert not wait_future.done()
        worker_pool.stop()
        wait_future.result(30)
        inbox.accept(make_entry("late"))
        thread_pool.submit(lambda: (wait_until(lambda: is_shutting_down(worker_pool)), release_event.set()))
    assert summarize_entries(inbox) == {"running": ("closed", 0, None), "late": ("accepted", 0, None)}


@pytest.mark.parametrize(
    ("retries", "expected_summary"), [(0, ("waiting", 1, "interrupted")), (1, ("accepted", 0, None))]
)
def test_cancelling_all_tasks_shuts_down_workers(directory, retries, expected_summary):
    async def main():
        async def handle_entry(entry):
            handler_started.set()
            await asyncio.sleep(600)

        handler_started = asyncio.Event()
        await AsyncWorkers(inbox, handle_entry, retries=retries).__aenter__()
        await inbox.accept(make_entry("a"))
        await handler_started.wait()

    inbox = AsyncInboxStore(directory)
    asyncio.run(main())
    asyncio.run(inbox.close())
    with InboxStore(directory) as reopened_inbox:
        assert summarize_entries(reopened_inbox) == {"a": expected_summary}


@pytest.mark.slow
def test_full_disk_retries_outcome_write_but_not_handler(inbox, make_workers, monkeypatch, caplog):
    call_counts = Counter()
    failed_renames = []
    original_rename = getattr(*RENAME)

    def rename_or_fail(*paths, **keywords):
        if call_counts and len(failed_renames) < 2:
            failed_renames.append(paths)
            raise make_os_error(errno.ENOSPC)
        original_rename(*paths, **keywords)

    monkeypatch.setattr(*RENAME, rename_or_fail)
    with make_workers(inbox, lambda entry: call_counts.update([entry.event_id]), retries=5):
        inbox.accept(make_entry("a"))
        wait_until(lambda: failed_renames)
    assert (call_counts, inbox.get("a").state) == ({"a": 1}, "closed")
    assert caplog.text.count("and will retry") == 1


def test_workers_stop_when_store_fails(open_inbox, make_workers, directory, monkeypatch):
    inbox = open_inbox()
    with pytest.raises(StoreFailedError), make_workers(inbox, id, retries=0) as worker_pool:
        invalidate_lock_file(directory, monkeypatch)
        with pytest.raises(StoreFailedError):
            worker_pool.wait()
    assert "inboxstore-worker" not in [thread.name for thread in threading.enumerate()]


def test_closing_store_stops_running_workers(open_inbox, make_workers):
    inbox = open_inbox()
    with make_workers(inbox, id, retries=0) as worker_pool:
        inbox.close()
        with pytest.raises(StoreClosedError):
            worker_pool.wait()


@pytest.mark.slow
def test_mypy_accepts_typed_application_and_reports_each_misspelling():
    pytest.importorskip("mypy")
    application_path = ROOT / "tests/api/typed_application.py"
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, application_path]
    completed_process = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"MYPYPATH": str(ROOT / "src")}
    )
    assert completed_process.returncode == 0, completed_process.stdout


@pytest.fixture
def frozen_heap():
    """Excludes the objects of earlier tests from garbage collection, because scanning them takes seconds."""
    gc.freeze()
    yield
    gc.unfreeze()


def test_idle_workers_retain_no_reference_to_erased_event(frozen_heap, inbox, make_workers):
    def is_token_in_memory():
        gc.collect()
        # `gc.get_objects` omits untracked tuples, so search the referents of the tracked objects.
        referents = gc.get_referents(*gc.get_objects())
        tuples = [
            referent
            for referent in (*referents, *gc.get_referents(*referents))
            if isinstance(referent, tuple)
        ]
        return any(len(fields) == len(Record._fields) and fields[5] == "to be erased" for fields in tuples)

    with make_workers(inbox, id, retries=0, erase=True):
        added_entry = inbox.add(make_entry("kept", token="to be erased", state="closed"))
        assert is_token_in_memory()
        del added_entry
        inbox.erase("kept")
        inbox.accept_many(make_entry(index, token="to be erased") for index in range(3))
        wait_until_idle(inbox)
        inbox.accept(make_entry("parked", state="waiting"))
        wait_until(lambda: not is_token_in_memory())


def test_wait_returns_if_application_cancels_worker_tasks(directory):
    async def main():
        async with (
            AsyncInboxStore(directory) as inbox,
            AsyncWorkers(inbox, asyncio.sleep, retries=0) as worker_pool,
        ):
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.wait_for(worker_pool.wait(), 30)
            return True

    assert asyncio.run(main())


def test_async_workers_are_dispatching_when_aenter_returns(directory):
    async def handle_entry(entry):
        handled_ids.append(entry.event_id)

    async def main():
        async with AsyncInboxStore(directory) as inbox, AsyncWorkers(inbox, handle_entry, retries=0):
            await inbox.accept(make_entry("a"))

    handled_ids = []
    asyncio.run(main())
    assert handled_ids == ["a"]


def test_startup_does_not_recover_manually_started_entries(open_inbox, make_workers, cli):
    with open_inbox() as inbox:
        inbox.accept_many(
            [make_entry("interrupted", state="started"), *map(make_entry, ["next", "set", "command"])]
        )
    inbox = open_inbox()
    handled_entries = []
    assert inbox.start_next().event_id == "next" and inbox.set_state("set", "started")
    cli("set-state", "command", "started")
    with make_workers(inbox, handled_entries.append, retries=1) as worker_pool:
        worker_pool.drain()
    assert [entry.event_id for entry in handled_entries] == ["interrupted"] and inbox.counts()["started"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("timeout", [0, None])
def test_drain_reports_that_workers_event_loop_is_not_running(directory, timeout):
    async def handle_entry(entry):
        pass

    async def accept_and_drain():
        await inbox.accept(make_entry("a"))
        await workers.drain(timeout)

    inbox = AsyncInboxStore(directory)
    workers = AsyncWorkers(inbox, handle_entry, retries=0)
    with asyncio.Runner() as runner:
        runner.run(workers.__aenter__())
        with pytest.raises(TimeoutError, match="another event loop, which is not running"):
            asyncio.run(accept_and_drain())
        runner.run(workers.drain())
        runner.run(workers.__aexit__())
        runner.run(inbox.close())


def test_dropped_store_closes_although_backoff_refers_to_it(directory):
    def run_workers():
        inbox = InboxStore(directory)
        inbox.accept(make_entry("a"))
        Workers(inbox, id, retries=1, backoff=lambda *failure: inbox and None).run_inline()
        return weakref.ref(inbox)

    get_inbox = run_workers()
    wait_until(lambda: gc.collect() >= 0 and get_inbox() is None)
    with InboxStore(directory, lock_timeout=30) as inbox:
        assert inbox.get("a").state == "closed"
