"""Handlers that exceed `grace` or `timeout`, and events that were interrupted by a crash."""

import asyncio
import gc
import json
import threading
from datetime import timedelta

import pytest

from inboxstore import AsyncInboxStore, AsyncWorkers, InboxStore, Workers
from inboxstore._inbox import operations
from inboxstore._workers.policy import ReturnedResult
from simulated_disk import SimulatedDisk
from simulation import SimulatedPool, create_stores, mount_disk
from support import (
    get_entry_path,
    get_ids,
    make_entry,
    read_entry_files,
    retry_immediately,
    summarize_entries,
    wait_until,
    wait_until_idle,
)


class UncancellableHandler:
    """For event ids that start with "stuck", blocks until `release` is set and ignores cancellation."""

    def __init__(self, release):
        self.release = release
        self.started_ids = []

    def handle_on_thread(self, entry):
        self.started_ids.append(entry.event_id)
        if entry.event_id.startswith("stuck"):
            self.release.wait()

    async def handle_in_task(self, entry):
        self.started_ids.append(entry.event_id)
        while entry.event_id.startswith("stuck") and not self.release.is_set():
            try:
                await asyncio.sleep(0.005)
            except asyncio.CancelledError:
                continue


@pytest.fixture
def stuck_handler(release_event):
    return UncancellableHandler(release_event)


@pytest.fixture
def make_stuck_workers(make_workers, stuck_handler, timing):
    timing.task_cleanup_timeout_s = 0.01
    return lambda inbox, **options: make_workers(
        inbox, stuck_handler.handle_on_thread, stuck_handler.handle_in_task, **options
    )


@pytest.mark.parametrize(
    ("retries", "expected_summary"), [(0, ("waiting", 1, "interrupted")), (1, ("accepted", 0, None))]
)
def test_shutdown_requeues_or_parks_event_whose_handler_exceeds_grace(
    inbox, make_workers, release_event, caplog, retries, expected_summary
):
    handler_started = threading.Event()
    with make_workers(
        inbox, lambda entry: (handler_started.set(), release_event.wait()), retries=retries, grace=0
    ):
        inbox.accept(make_entry("a"))
        handler_started.wait()
    assert summarize_entries(inbox) == {"a": expected_summary} and inbox.get("a").due_at is None
    assert "['a']" in caplog.text and ("'a' is parked" in caplog.text) == (not retries)


def test_task_is_cancelled_after_grace_and_can_clean_up(directory):
    async def handle_entry(entry):
        try:
            handler_started.set()
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0)
            cleaned_up_ids.append(entry.event_id)

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            errors = {}
            async with AsyncWorkers(
                inbox,
                handle_entry,
                retries=1,
                grace=0,
                on_error=lambda entry, error: errors.update({entry.event_id: error}),
            ):
                await inbox.accept(make_entry("a"))
                await handler_started.wait()
            assert cleaned_up_ids == ["a"] and not errors

    handler_started = asyncio.Event()
    cleaned_up_ids = []
    asyncio.run(main())


@pytest.mark.parametrize("cause", ["shutdown", "task cancellation"])
def test_entry_whose_handler_was_never_called_is_not_parked(directory, cause):
    def create_cancelled_task(loop, coroutine, **options):
        loop.set_task_factory(None)
        task = asyncio.Task(coroutine, **options)
        task.cancel()
        return task

    async def handle_entry(entry):
        handled_ids.append(entry.event_id)
        handler_finished.set()

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            async with AsyncWorkers(inbox, handle_entry, retries=0, grace=0) as worker_pool:
                if cause == "shutdown":
                    worker_pool._executor.run_attempts = lambda attempts: None
                else:
                    asyncio.get_running_loop().set_task_factory(create_cancelled_task)
                await inbox.accept(make_entry("a"))
                if cause != "shutdown":
                    await handler_finished.wait()
            return await inbox.get("a")

    handled_ids = []
    handler_finished = asyncio.Event()
    stored_entry = asyncio.run(main())
    assert (stored_entry.state, stored_entry.failures, handled_ids) == (
        ("accepted", 0, []) if cause == "shutdown" else ("closed", 0, ["a"])
    )


@pytest.mark.parametrize("should_reopen", [False, True])
def test_orphaned_handler_blocks_its_event_and_run(
    open_inbox, make_stuck_workers, stuck_handler, should_reopen
):
    inbox = open_inbox()
    with make_stuck_workers(inbox, retries=1, grace=0):
        inbox.accept_many([make_entry("stuck", run_id="r"), make_entry("next", run_id="r")])
        wait_until(lambda: stuck_handler.started_ids)
    if should_reopen:
        inbox.close()
        inbox = open_inbox()
    with make_stuck_workers(inbox, retries=1):
        inbox.accept(make_entry("other"))
        wait_until(lambda: inbox.get("other").state == "closed")
        assert stuck_handler.started_ids == ["stuck", "other"]
        stuck_handler.release.set()
        wait_until_idle(inbox)
    assert stuck_handler.started_ids == ["stuck", "other", "stuck", "next"]


def test_overdue_handlers_are_logged_and_replaced_and_their_outcomes_are_recorded(
    inbox, make_stuck_workers, stuck_handler, caplog
):
    inbox.accept_many(
        [
            make_entry("stuck-1", run_id="r"),
            make_entry("stuck-2"),
            make_entry("next", run_id="r"),
            make_entry("other"),
        ]
    )
    with make_stuck_workers(inbox, retries=1, count=2, timeout=0.05):
        wait_until(
            lambda: inbox.get("other").state == "closed" and caplog.text.count("exceeded its timeout") >= 2
        )
        assert [inbox.get(event_id).state for event_id in ("stuck-1", "stuck-2", "next")] == [
            "started",
            "started",
            "accepted",
        ]
        stuck_handler.release.set()
        wait_until_idle(inbox)
    assert (
        set(summarize_entries(inbox).values()) == {("closed", 0, None)}
        and len(stuck_handler.started_ids) == 4
    )
    [message] = [message for message in caplog.messages if "'stuck-1'" in message]
    assert "in handle_on_thread" in message or "in handle_in_task" in message


def test_at_most_count_overdue_handlers_are_replaced(inbox, make_stuck_workers, stuck_handler, caplog):
    inbox.accept_many(make_entry(f"stuck-{index}") for index in range(6))
    with make_stuck_workers(inbox, retries=0, count=2, timeout=0.02) as worker_pool:
        wait_until(lambda: "all workers are blocked" in caplog.text)
        assert "all workers are blocked" in worker_pool.status().problem and worker_pool.status().overdue == 4
        inbox.accept(make_entry("later"))
        assert inbox.counts()["started"] == len(stuck_handler.started_ids) == 4
        stuck_handler.release.set()
        wait_until_idle(inbox)
    assert inbox.counts()["closed"] == 7


def test_task_that_exceeds_timeout_fails_with_timeout_error(directory, caplog):
    async def call_server():
        await asyncio.sleep(600)

    async def handle_entry(entry):
        if not entry.failures:
            await call_server()
        last_error_future.set_result(entry.last_error)

    async def on_error(entry, error):
        await asyncio.sleep(0)
        error_types.append(type(error))

    async def main():
        nonlocal last_error_future
        last_error_future = asyncio.Future()
        options = {"timeout": 0.05, "backoff": retry_immediately, "on_error": on_error}
        async with (
            AsyncInboxStore(directory) as inbox,
            AsyncWorkers(inbox, handle_entry, retries=1, **options),
        ):
            await inbox.accept(make_entry("a"))
            return await last_error_future

    last_error_future = None
    error_types = []
    assert (asyncio.run(main()), error_types) == ("TimeoutError", [TimeoutError])
    assert "event 'a' has exceeded its timeout" in caplog.text and "in call_server" in caplog.text


def test_stack_of_task_that_blocks_event_loop_is_logged(directory, caplog):
    async def handle_entry(entry):
        wait_until(lambda: "in wait_until" in caplog.text)

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            async with AsyncWorkers(inbox, handle_entry, retries=0, timeout=0.05):
                await inbox.accept(make_entry("a"))
            return (await inbox.get("a")).state

    assert asyncio.run(main()) == "closed"


@pytest.mark.parametrize(
    ("options", "expected_summary", "expected_delay_s"),
    [
        ({"retries": 1}, ("accepted", 1, "TimeoutError"), pytest.approx(1, abs=0.25)),
        ({"retries": 0}, ("waiting", 1, "TimeoutError"), None),
        (
            {"retries": 1, "backoff": lambda *failure: timedelta(seconds=77), "describe_error": str},
            ("accepted", 1, "the handler has passed its timeout"),
            77,
        ),
    ],
)
def test_handler_overdue_at_shutdown_counts_as_failure(
    inbox, make_stuck_workers, clock, caplog, options, expected_summary, expected_delay_s
):
    outcomes = []
    inbox.accept(make_entry("stuck"))
    with make_stuck_workers(
        inbox, timeout=0.02, grace=0, on_outcome=outcomes.append, **options
    ) as worker_pool:
        wait_until(lambda: worker_pool.status().overdue)
    due_at = inbox.get("stuck").due_at
    assert (
        summarize_entries(inbox) == {"stuck": expected_summary}
        and (due_at and due_at.timestamp() - clock.now) == expected_delay_s
    )
    wait_until(lambda: outcomes)
    assert [type(outcome.error) for outcome in outcomes] == [
        TimeoutError
    ] and "no failure counted" not in caplog.text


def test_hanging_hook_does_not_block_shutdown(directory, release_event, monkeypatch):
    monkeypatch.setattr("inboxstore._base.threads._JOIN_TIMEOUT_S", 0.1)
    options = {"timeout": 0.02, "grace": 0, "backoff": lambda *failure: release_event.wait() and None}
    with InboxStore(directory) as inbox:
        inbox.accept(make_entry("a"))
        with Workers(inbox, lambda entry: 1 / 0, retries=1, **options) as worker_pool:
            wait_until(lambda: worker_pool.status().overdue)
        assert summarize_entries(inbox) == {"a": ("accepted", 1, "TimeoutError")}


def test_replacement_slot_is_removed_when_overdue_handler_returns(clock):
    with mount_disk(SimulatedDisk()):
        store, _ = create_stores(clock)
        store.run(*operations.accept_many(map(make_entry, "abcd")))
        workers = SimulatedPool(store, retries=0)
        workers.start()
        workers.expire_timeout("a")
        assert list(workers.running) == ["a", "b"]
        workers.finish("a", ReturnedResult())
        store.run()
        assert list(workers.running) == ["b"]
        store.close()


def test_recovery_does_not_restart_entry_with_orphaned_handler(open_inbox, make_stuck_workers, stuck_handler):
    inbox = open_inbox()
    with make_stuck_workers(inbox, retries=1, grace=0):
        inbox.accept(make_entry("stuck"))
        wait_until(lambda: stuck_handler.started_ids)
        inbox.close()
    inbox = open_inbox()
    with make_stuck_workers(inbox, retries=1) as worker_pool:
        worker_pool.drain(timeout=5)
        assert summarize_entries(inbox) == {
            "stuck": ("accepted", 1, "interrupted")
        } and stuck_handler.started_ids == ["stuck"]
        stuck_handler.release.set()
        wait_until_idle(inbox)


def test_start_next_skips_entry_with_orphaned_handler(open_inbox, make_stuck_workers, stuck_handler):
    with open_inbox() as inbox, make_stuck_workers(inbox, retries=1, grace=0):
        inbox.accept(make_entry("stuck"))
        wait_until(lambda: stuck_handler.started_ids)
    inbox = open_inbox()
    assert inbox.start_next() is None
    stuck_handler.release.set()
    assert inbox.start_next(timeout=30).event_id == "stuck"


def test_outcome_after_store_close_is_logged_as_lost(open_inbox, make_stuck_workers, stuck_handler, caplog):
    inbox = open_inbox()
    with make_stuck_workers(inbox, retries=1):
        inbox.accept(make_entry("stuck"))
        wait_until(lambda: stuck_handler.started_ids)
        inbox.close()
        stuck_handler.release.set()
    assert "the outcome of event 'stuck' is lost" in caplog.text


def test_stop_before_start_applies_to_next_start_each_time(inbox, make_workers):
    worker_pool = make_workers(inbox, id, retries=0)
    inbox.accept(make_entry("a"))
    for _ in range(2):
        worker_pool.stop()
        with worker_pool:
            worker_pool.wait()
        assert inbox.get("a").state == "accepted"
    with worker_pool:
        wait_until_idle(inbox)


def create_crashed_entries(directory, event_ids, error="interrupted", **fields):
    with InboxStore(directory) as inbox:
        inbox.accept_many(make_entry(event_id, **fields) for event_id in event_ids)
    for event_id in event_ids:
        failure = {"count": 2, "error": error, "due_us": None, "interruptions": 2}
        get_entry_path(directory, event_id).write_text(
            json.dumps(read_entry_files(directory)[event_id] | {"failure": failure})
        )


def test_crash_suspects_run_first_and_sequentially(open_inbox, make_workers, directory, caplog):
    create_crashed_entries(directory, ["suspect-1", "suspect-2"], seq=9)
    inbox = open_inbox()
    started_counts = []
    inbox.accept_many(make_entry(index, seq=index) for index in range(3))
    with make_workers(
        inbox, lambda entry: started_counts.append((entry.event_id, inbox.counts()["started"])), retries=9
    ):
        wait_until_idle(inbox)
    assert started_counts[:2] == [("suspect-1", 1), ("suspect-2", 1)] and "10 seconds at most" in caplog.text


def test_slow_crash_suspect_runs_concurrently_with_other_events_but_not_other_suspects(
    open_inbox, make_stuck_workers, stuck_handler, directory, timing
):
    timing.suspect_isolation_timeout_s = 0.05
    create_crashed_entries(directory, ["stuck", "suspect"])
    inbox = open_inbox()
    with make_stuck_workers(inbox, retries=9):
        inbox.accept(make_entry("other"))
        wait_until(lambda: inbox.get("other").state == "closed")
        assert stuck_handler.started_ids == ["stuck", "other"]
        stuck_handler.release.set()
        wait_until_idle(inbox)


def test_overdue_crash_suspect_does_not_block_next_suspect(
    open_inbox, make_stuck_workers, stuck_handler, directory
):
    create_crashed_entries(directory, ["stuck", "suspect"])
    inbox = open_inbox()
    with make_stuck_workers(inbox, retries=9, timeout=0.05):
        wait_until(lambda: inbox.get("suspect").state == "closed")
        assert inbox.get("stuck").state == "started"
        stuck_handler.release.set()


def test_resetting_one_crash_suspect_during_pause_blocks_no_other_suspect(
    open_inbox, make_workers, directory
):
    create_crashed_entries(directory, ["a", "b", "c"])
    inbox = open_inbox()
    inbox.pause()
    with make_workers(inbox, id, retries=9) as worker_pool:
        inbox.set_state("a", "accepted")
        inbox.resume()
        worker_pool.drain()
        assert inbox.counts()["closed"] == 3


def test_crash_suspect_that_becomes_ready_later_does_not_wait_for_idle_pool(
    open_inbox, make_stuck_workers, stuck_handler, directory
):
    create_crashed_entries(directory, ["suspect"], run_id="r", seq=2)
    inbox = open_inbox()
    inbox.accept_many([make_entry("stuck", seq=0), make_entry("first", run_id="r", seq=1)])
    with make_stuck_workers(inbox, retries=9):
        wait_until(lambda: inbox.get("suspect").state == "closed")
        stuck_handler.release.set()


def test_handler_error_resets_interruption_count(open_inbox, make_workers, directory):
    create_crashed_entries(directory, ["a"])
    inbox = open_inbox()
    with make_workers(inbox, lambda entry: 1 / 0, retries=9):
        wait_until(lambda: inbox.get("a").failures == 3)
    assert read_entry_files(directory)["a"]["failure"]["interruptions"] == 0


def test_crashes_followed_by_handler_error_do_not_mark_entry_as_suspect(directory):
    # Release 2.0.0 did not reset `interruptions` after a handler's error.
    create_crashed_entries(directory, ["a", "b"], error="ValueError")
    barrier = threading.Barrier(2, timeout=5)
    with InboxStore(directory) as inbox, Workers(inbox, lambda entry: barrier.wait(), retries=2):
        wait_until_idle(inbox)
        assert inbox.counts()["closed"] == 2


def test_event_on_last_retry_runs_in_isolation_after_one_crash(open_inbox, make_workers, directory):
    with InboxStore(directory) as inbox:
        inbox.accept_many([make_entry("other"), make_entry("last retry", state="started")])
        inbox.fail("last retry", retry_in=timedelta(0))
        inbox.set_state("last retry", "started")
    inbox = open_inbox()
    started_counts = []
    with make_workers(
        inbox, lambda entry: started_counts.append((entry.event_id, inbox.counts()["started"])), retries=2
    ):
        wait_until_idle(inbox)
    assert started_counts[0] == ("last retry", 1)


@pytest.mark.slow
def test_immediate_shutdown_parks_no_event_whose_handler_never_ran(tmp_path):
    for iteration in range(30):
        with InboxStore(tmp_path / str(iteration)) as inbox:
            inbox.accept_many(map(make_entry, range(16)))
            handled_entries = []
            with Workers(inbox, handled_entries.append, retries=0, count=8, grace=0):
                pass
            wait_until(lambda: "inboxstore-worker" not in [thread.name for thread in threading.enumerate()])
            assert set(get_ids(inbox.in_states("waiting"))) <= set(get_ids(handled_entries))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_task_on_closed_event_loop_does_not_block_its_event(directory, stuck_handler, timing):
    async def orphan_handler():
        async with AsyncWorkers(inbox, stuck_handler.handle_in_task, retries=1, grace=0):
            await inbox.accept(make_entry("stuck"))
            while not stuck_handler.started_ids:
                await asyncio.sleep(0)

    async def rerun_event():
        async with inbox, AsyncWorkers(inbox, stuck_handler.handle_in_task, retries=1) as worker_pool:
            await worker_pool.drain()
            return (await inbox.get("stuck")).state

    timing.task_cleanup_timeout_s = 0.01
    inbox = AsyncInboxStore(directory)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(orphan_handler())
    loop.close()
    stuck_handler.release.set()
    assert asyncio.run(rerun_event()) == "closed"
    del loop
    gc.collect()


def test_timeout_cancels_handler_in_an_await_cycle(directory):
    async def handle_entry(entry):
        await asyncio.create_task(asyncio.wait([asyncio.current_task()]))

    async def main():
        async with (
            AsyncInboxStore(directory) as inbox,
            AsyncWorkers(inbox, handle_entry, retries=0, timeout=0.05) as worker_pool,
        ):
            await inbox.accept(make_entry("a"))
            await worker_pool.drain(30)
            return (await inbox.get("a")).last_error

    assert asyncio.run(main()) == "TimeoutError"


def test_suspect_counts_as_held_before_workers_start(directory):
    create_crashed_entries(directory, ["a"])
    with InboxStore(directory) as inbox:
        status = Workers(inbox, id, retries=5).status()
    assert (status.ready, status.held) == (0, 1)
