"""Deferral, pause, drain, priorities, and the workers' status and outcome reports."""

import asyncio
import logging
import threading
from datetime import timedelta

import pytest

from inboxstore import (
    AsyncInboxStore,
    AsyncWorkers,
    InboxStore,
    InvalidInputError,
    RetryLater,
    StoreClosedError,
    Workers,
    WorkersStatus,
)
from support import (
    NOW,
    get_outcome_kinds,
    invalidate_lock_file,
    make_entry,
    mark_as_interrupted,
    read_entry_files,
    read_states,
    retry_immediately,
    summarize_entries,
    wait_until,
    wait_until_idle,
)

MINUTE = timedelta(minutes=1)


def test_deferral_counts_no_failure_preserves_run_order_and_survives_restart(
    open_inbox, make_workers, clock, caplog, directory
):
    def handle_entry(entry):
        handled_ids.append(entry.event_id)
        if clock.now < NOW + 120:
            raise RetryLater(MINUTE)

    handled_ids = []
    with (
        open_inbox() as inbox,
        make_workers(inbox, handle_entry, retries=0, on_error=handled_ids.insert) as worker_pool,
    ):
        inbox.accept_many([make_entry("a", run_id="r"), make_entry("b", run_id="r")])
        worker_pool.drain()
    failure = {"count": 0, "error": "", "due_us": (NOW + 60) * 10**6, "interruptions": 0}
    assert read_entry_files(directory)["a"]["failure"] == failure | {"since_us": NOW * 10**6}
    inbox = open_inbox()
    assert (
        summarize_entries(inbox)["a"] == ("accepted", 0, None)
        and inbox.get("a").due_at.timestamp() == NOW + 60
    )
    with make_workers(inbox, handle_entry, retries=0) as worker_pool:
        for elapsed_s, expected_ids in (59, ["a"]), (1, ["a", "a"]), (60, ["a", "a", "a", "b"]):
            clock.now += elapsed_s
            worker_pool.drain()
            assert handled_ids == expected_ids
    assert not caplog.text


def test_deferral_preserves_earlier_failures(inbox, make_workers):
    def handle_entry(entry):
        raise RetryLater(MINUTE) if entry.failures else ValueError

    with make_workers(inbox, handle_entry, retries=1, backoff=retry_immediately) as worker_pool:
        inbox.accept(make_entry("a"))
        worker_pool.drain()
    assert summarize_entries(inbox) == {"a": ("accepted", 1, "ValueError")}


@pytest.mark.parametrize(
    ("other_error", "expected_failures"), [(RetryLater(timedelta(0)), 0), (ValueError(), 1)]
)
def test_deferral_works_inside_task_group(directory, clock, other_error, expected_failures):
    async def raise_error(error):
        raise error

    async def handle_entry(entry):
        async with asyncio.TaskGroup() as group:
            group.create_task(raise_error(other_error))
            group.create_task(raise_error(RetryLater(MINUTE)))

    async def main():
        async with (
            AsyncInboxStore(directory, clock=clock) as inbox,
            AsyncWorkers(inbox, handle_entry, retries=1) as worker_pool,
        ):
            await inbox.accept(make_entry("a"))
            await worker_pool.drain()
            return await inbox.get("a")

    stored_entry = asyncio.run(main())
    assert (stored_entry.failures, stored_entry.due_at.timestamp()) == (expected_failures, NOW + 60)


@pytest.mark.parametrize("delay", [30, None, -MINUTE])
def test_retry_later_rejects_invalid_delay(delay):
    with pytest.raises(InvalidInputError, match="delay must"):
        RetryLater(delay)


def test_pause_prevents_starts_lets_handlers_finish_and_survives_restart(
    open_inbox, make_workers, release_event, caplog, thread_pool
):
    with (
        open_inbox() as inbox,
        make_workers(inbox, lambda entry: release_event.wait(), retries=0) as worker_pool,
    ):
        inbox.accept(make_entry("running"))
        inbox.pause()
        inbox.pause()
        inbox.accept(make_entry("later"))
        release_event.set()
        worker_pool.drain()
        assert inbox.start_next() is None and worker_pool.status().paused
        assert summarize_entries(inbox) == {"running": ("closed", 0, None), "later": ("accepted", 0, None)}
    caplog.clear()
    inbox = open_inbox()
    with make_workers(inbox, id, retries=0) as worker_pool:
        worker_pool.drain()
        assert "is paused" in caplog.text and worker_pool.status().ready == 1
        inbox.resume()
        worker_pool.drain()
        assert inbox.get("later").state == "closed" and not worker_pool.status().paused
    inbox.pause()
    inbox.accept(make_entry("manual"))
    start_future = thread_pool.submit(inbox.start_next, timeout=None)
    inbox.resume()
    inbox.resume()
    assert start_future.result(30).event_id == "manual"


def test_pause_called_by_handler_parks_no_event(inbox, make_workers):
    def handle_entry(entry):
        inbox.pause()
        raise RetryLater(timedelta(0))

    inbox.accept_many(map(make_entry, "ab"))
    with make_workers(inbox, handle_entry, retries=0, count=1) as worker_pool:
        worker_pool.drain()
    assert set(summarize_entries(inbox).values()) == {("accepted", 0, None)}


def test_eight_retries_run_on_fake_clock_without_sleeping(inbox, make_workers, clock):
    with make_workers(inbox, lambda entry: 1 / 0, retries=8) as worker_pool:
        inbox.accept(make_entry("a"))
        for failure_count in range(1, 10):
            worker_pool.drain()
            assert inbox.get("a").failures == failure_count
            clock.now += 3600
    assert inbox.get("a").state == "waiting"


@pytest.mark.slow
def test_drain_times_out_while_handler_runs_or_outcome_is_not_durable(
    inbox, make_workers, release_event, gate
):
    with make_workers(inbox, lambda entry: release_event.wait(), retries=0) as worker_pool:
        worker_pool.drain(timeout=0)
        inbox.accept(make_entry("a"))
        with pytest.raises(TimeoutError, match="running=1"):
            worker_pool.drain(timeout=0.01)
        gate.close()
        release_event.set()
        with pytest.raises(TimeoutError):
            worker_pool.drain(timeout=0.01)
        gate.open()
        worker_pool.drain()
        assert inbox.get("a").state == "closed"


def test_drain_waits_for_events_added_by_handlers_and_hooks(inbox, make_workers):
    def handle_entry(entry):
        if int(entry.event_id) < 5:
            inbox.accept(make_entry(int(entry.event_id) + 1))

    def on_outcome(outcome):
        if 5 <= int(outcome.entry.event_id) < 10:
            return getattr(inbox, "wrapped_store", inbox).accept(make_entry(int(outcome.entry.event_id) + 1))

    with make_workers(inbox, handle_entry, retries=0, on_outcome=on_outcome) as worker_pool:
        inbox.accept(make_entry(0))
        worker_pool.drain()
        assert inbox.counts()["closed"] == 11


def test_drain_raises_outside_with_block_and_after_store_closes(open_inbox, make_workers):
    worker_pool = make_workers(inbox := open_inbox(), id, retries=0)
    with pytest.raises(InvalidInputError, match="inside the `with`"):
        worker_pool.drain()
    with worker_pool:
        with pytest.raises(InvalidInputError, match="timeout must"):
            worker_pool.drain(MINUTE)
        inbox.close()
        with pytest.raises(StoreClosedError):
            worker_pool.drain()


def test_status_counts_running_ready_delayed_and_held_events(
    inbox, make_workers, release_event, gate, thread_pool
):
    inbox.add(make_entry("delayed", state="started"))
    inbox.fail("delayed", retry_in=MINUTE)
    inbox.accept_many(
        [make_entry("running", run_id="r"), *(make_entry(f"held-{index}", run_id="r") for index in range(3))]
    )
    inbox.accept_many(map(make_entry, ["ready-1", "ready-2"]))
    worker_pool = make_workers(inbox, lambda entry: release_event.wait(), retries=0, count=1)
    assert "not been started" in worker_pool.status().problem
    with worker_pool:
        wait_until(lambda: worker_pool.status().longest_running_s)
        gate.close()
        accept_future = thread_pool.submit(inbox.accept, make_entry("not durable yet"))
        gate.reached.wait()
        status = worker_pool.status()
        gate.open()
        assert status == WorkersStatus(
            None, False, 1, 0, status.longest_running_s, ready=2, delayed=1, held=3
        )
        assert accept_future.result() and worker_pool.status().ready == 3
        release_event.set()
        worker_pool.drain()
        assert worker_pool.status() == WorkersStatus(None, False, 0, 0, 0, ready=0, delayed=1, held=0)
        worker_pool.stop()
        assert worker_pool.status().problem == "the workers have stopped"


@pytest.mark.slow
def test_status_reports_problem_after_store_fails(open_inbox, make_workers, directory, monkeypatch):
    with make_workers(inbox := open_inbox(), id, retries=0) as worker_pool:
        invalidate_lock_file(directory, monkeypatch)
        wait_until(lambda: worker_pool.status().problem)
        assert "has failed, because" in worker_pool.status().problem
        inbox.close()
        assert "is closed" in worker_pool.status().problem


def test_priorities_apply_between_runs_and_preserve_order_within_run(inbox, make_workers, directory):
    inbox.accept_many(
        [
            make_entry("cleanup", type="low"),
            make_entry("bulk"),
            make_entry("before", run_id="r"),
            make_entry("urgent in its run", run_id="r", type="high"),
            make_entry("bulk 2"),
            make_entry("urgent", type="high"),
        ]
    )
    handled_ids = []
    with make_workers(
        inbox,
        lambda entry: handled_ids.append(entry.event_id),
        retries=0,
        count=1,
        priorities={"high": 1, "low": -1},
    ) as worker_pool:
        worker_pool.drain()
    assert handled_ids == ["urgent", "bulk", "before", "urgent in its run", "bulk 2", "cleanup"]


def test_every_outcome_kind_is_reported_after_commit(inbox, make_workers, release_event, directory):
    def handle_entry(entry):
        match entry.event_id:
            case "deferred":
                raise RetryLater(MINUTE)
            case "retrying" | "parked":
                raise errors_by_id[entry.event_id]
            case "overridden":
                inbox.set_state("overridden", "waiting")
            case "stopped":
                handler_started.set()
                release_event.wait()

    def on_outcome(outcome):
        outcomes.append(outcome)
        stored_states.append(read_states(directory)[outcome.entry.event_id])

    errors_by_id = {"retrying": ValueError(), "parked": KeyError()}
    outcomes = []
    stored_states = []
    handler_started = threading.Event()
    event_ids = ["closed", "deferred", "retrying", "parked", "overridden"]
    inbox.accept_many(map(make_entry, event_ids))
    options = {
        "on_outcome": on_outcome,
        "backoff": lambda _, error: None if error is errors_by_id["parked"] else MINUTE,
    }
    with make_workers(inbox, handle_entry, retries=1, count=1, grace=0, **options) as worker_pool:
        worker_pool.drain()
        assert len(outcomes) == 5
        inbox.accept(make_entry("stopped"))
        handler_started.wait()
    assert get_outcome_kinds(outcomes) == [(event_id, event_id) for event_id in [*event_ids, "stopped"]]
    assert stored_states == [outcome.entry.state for outcome in outcomes]
    assert [outcome.error for outcome in outcomes] == [None, None, *errors_by_id.values(), None, None]
    assert all(outcome.seconds >= 0 for outcome in outcomes) and any(outcome.seconds for outcome in outcomes)


@pytest.mark.parametrize(("retries", "expected_kinds"), [(0, ["parked"]), (1, ["retrying", "closed"])])
def test_recovery_outcomes_are_reported(inbox, make_workers, retries, expected_kinds):
    outcomes = []
    inbox.add(make_entry("a", state="started"))
    mark_as_interrupted(inbox)
    with make_workers(inbox, id, retries=retries, on_outcome=outcomes.append) as worker_pool:
        worker_pool.drain()
    assert [outcome.kind for outcome in outcomes] == expected_kinds
    assert (outcomes[0].entry.last_error, outcomes[0].error, outcomes[0].seconds) == ("interrupted", None, 0)


@pytest.mark.parametrize("error_class", [ValueError, SystemExit, asyncio.CancelledError])
def test_slow_or_raising_on_outcome_delays_no_event(inbox, make_workers, release_event, caplog, error_class):
    def record_outcome(outcome):
        release_event.wait()
        reported_ids.append(outcome.entry.event_id)
        raise error_class

    async def record_outcome_async(outcome):
        await asyncio.to_thread(release_event.wait)
        record_outcome(outcome)

    reported_ids = []
    hook = record_outcome_async if hasattr(inbox, "wrapped_store") else record_outcome
    inbox.accept_many(map(make_entry, "abc"))
    with make_workers(inbox, id, retries=0, count=1, on_outcome=hook) as worker_pool:
        wait_until(lambda: inbox.counts()["closed"] == 3)
        with pytest.raises(TimeoutError):
            worker_pool.drain(timeout=0)
        release_event.set()
        worker_pool.drain()
        assert (
            reported_ids == ["a", "b", "c"]
            and caplog.text.count(f"on_outcome raised {error_class.__name__}") == 3
        )


def test_backlog_of_unreported_outcomes_is_logged(inbox, make_workers, release_event, caplog, monkeypatch):
    monkeypatch.setattr("inboxstore._workers.completer._UNREPORTED_WARNING_COUNT", 3)
    blocking_hook = (
        (lambda _: asyncio.to_thread(release_event.wait))
        if hasattr(inbox, "wrapped_store")
        else lambda _: release_event.wait()
    )
    inbox.accept_many(map(make_entry, range(6)))
    with make_workers(inbox, id, retries=0, on_outcome=blocking_hook):
        wait_until(lambda: inbox.counts()["closed"] == 6)
        release_event.set()
    assert caplog.text.count("on_outcome is slower") == 1


@pytest.mark.parametrize(
    ("describe_error", "expected_text"),
    [
        (str, "HTTP 503"),
        (lambda error: "x" * 5000, "x" * 1024),
        (lambda error: 503, "OSError"),
        (lambda error: 1 / 0, "OSError"),
    ],
)
def test_describe_error_result_sets_last_error_and_is_never_logged(
    inbox, make_workers, caplog, describe_error, expected_text
):
    def handle_entry(entry):
        raise OSError("HTTP 503")

    caplog.set_level(logging.DEBUG)
    with make_workers(inbox, handle_entry, retries=0, describe_error=describe_error) as worker_pool:
        inbox.accept(make_entry("a"))
        worker_pool.drain()
    assert inbox.get("a").last_error == expected_text and "HTTP 503" not in caplog.text
    assert ("describe_error raised" in caplog.text) == (expected_text == "OSError")


@pytest.mark.slow
def test_slow_hook_within_timeout_causes_no_status_problem(inbox, make_workers, release_event):
    def on_error(entry, error):
        reported_ids.append(entry.event_id)
        return (
            asyncio.to_thread(release_event.wait) if hasattr(inbox, "wrapped_store") else release_event.wait()
        )

    reported_ids = []
    inbox.accept_many(map(make_entry, range(3)))
    with make_workers(inbox, lambda entry: 1 / 0, retries=0, count=1, on_error=on_error) as worker_pool:
        wait_until(lambda: reported_ids)
        with pytest.raises(TimeoutError):
            worker_pool.drain(timeout=0.6)
        status = worker_pool.status()
        release_event.set()
        assert (status.problem, status.running, status.overdue, status.ready) == (None, 1, 0, 2)


@pytest.mark.slow
@pytest.mark.parametrize("hook_name", ["on_error", "describe_error"])
def test_hook_duration_counts_towards_timeout_and_original_failure_is_recorded(
    open_inbox, make_workers, release_event, caplog, hook_name
):
    def wait_for_release(*arguments):
        return release_event.wait() and "ZeroDivisionError"

    inbox = open_inbox()
    if hasattr(inbox, "wrapped_store") and hook_name == "describe_error":
        pytest.skip("a slow synchronous describe_error would block the event loop")
    hook = (
        (lambda *arguments: asyncio.to_thread(wait_for_release))
        if hasattr(inbox, "wrapped_store")
        else wait_for_release
    )
    inbox.accept_many(map(make_entry, [0, 1]))
    options = {"retries": 0, "count": 1, "timeout": 0.3, hook_name: hook}
    with make_workers(inbox, lambda entry: 1 / int(entry.event_id), **options) as worker_pool:
        wait_until(lambda: inbox.get(1).state == "closed")
        release_event.set()
        worker_pool.drain()
    assert summarize_entries(inbox)["0"] == ("waiting", 1, "ZeroDivisionError")
    assert caplog.text.count("a hook after the failure of event '0'") == 1


@pytest.mark.slow
def test_shutdown_logs_count_of_unreported_outcomes(inbox, make_workers, release_event, caplog, timing):
    timing.task_cleanup_timeout_s = 0.01
    blocking_hook = (
        (lambda _: asyncio.to_thread(release_event.wait))
        if hasattr(inbox, "wrapped_store")
        else lambda _: release_event.wait()
    )
    inbox.accept_many(map(make_entry, range(3)))
    with make_workers(inbox, id, retries=0, grace=0, on_outcome=blocking_hook):
        wait_until(lambda: inbox.counts()["closed"] == 3)
    release_event.set()
    assert "shut down with 3 outcomes" in caplog.text


def test_retry_later_with_invalid_delay_counts_as_failure(inbox, make_workers):
    class Throttled(RetryLater):
        def __init__(self):
            self.delay = 30

    def handle_entry(entry):
        raise Throttled

    with make_workers(inbox, handle_entry, retries=0) as worker_pool:
        inbox.accept(make_entry("a"))
        worker_pool.drain()
    assert summarize_entries(inbox) == {"a": ("waiting", 1, "Throttled")}


def test_hook_that_returns_coroutine_on_thread_is_logged(directory, caplog):
    options = dict.fromkeys(["on_error", "on_outcome"], lambda *arguments: asyncio.sleep(0))
    with InboxStore(directory) as inbox, Workers(inbox, lambda entry: 1 / 0, retries=0, **options):
        inbox.accept(make_entry("a"))
        wait_until_idle(inbox)
    assert all(f"{hook_name} raised UnfinishedWorkError" in caplog.text for hook_name in options)
