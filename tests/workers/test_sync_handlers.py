"""`AsyncWorkers` with a synchronous handler."""

import asyncio
import contextvars
import threading
from datetime import timedelta

import pytest

from inboxstore import AsyncInboxStore, AsyncWorkers, RetryLater
from support import BlockingWrapper, make_entry, summarize_entries, wait_until, wait_until_idle


@pytest.fixture
def inbox(directory, loop, clock):
    with BlockingWrapper(AsyncInboxStore(directory, clock=clock), loop) as store:
        yield store


@pytest.fixture
def make_workers(inbox, loop, timing):
    timing.task_cleanup_timeout_s = 0.01
    return lambda handler, **options: BlockingWrapper(
        AsyncWorkers(inbox.wrapped_store, handler, **options), loop
    )


def list_worker_threads():
    return [thread for thread in threading.enumerate() if thread.name == "inboxstore-worker"]


def test_sync_handlers_run_concurrently_on_threads_that_exit_at_shutdown(inbox, make_workers):
    def handle_entry(entry):
        barrier.wait()
        assert inbox.get(entry.event_id).state == "started"  # `get` blocks unless the event loop is running.

    initial_threads = list_worker_threads()
    barrier = threading.Barrier(3, timeout=30)
    inbox.accept_many(map(make_entry, range(6)))
    with make_workers(handle_entry, retries=0, count=3) as worker_pool:
        worker_pool.drain()
    assert inbox.counts()["closed"] == 6 and set(list_worker_threads()) <= set(initial_threads)


def test_on_error_runs_on_event_loop_in_handlers_context(inbox, make_workers):
    def handle_entry(entry):
        tenant.set(entry.event_id)
        raise RetryLater(timedelta(1)) if entry.event_id == "deferred" else KeyError

    async def on_error(entry, error):
        await asyncio.sleep(0)
        reported_errors.append((tenant.get(), type(error)))

    tenant = contextvars.ContextVar("tenant")
    reported_errors = []
    inbox.accept_many(map(make_entry, ["deferred", "failed"]))
    with make_workers(handle_entry, retries=0, on_error=on_error) as worker_pool:
        worker_pool.drain()
    assert summarize_entries(inbox) == {
        "deferred": ("accepted", 0, None),
        "failed": ("waiting", 1, "KeyError"),
    }
    assert reported_errors == [("failed", KeyError)]


def test_overdue_thread_is_replaced_and_its_outcome_is_recorded(inbox, make_workers, release_event):
    inbox.accept_many(map(make_entry, ["stuck", "other"]))
    with make_workers(
        lambda entry: entry.event_id == "stuck" and release_event.wait(), retries=0, count=1, timeout=0.2
    ) as worker_pool:
        wait_until(lambda: inbox.get("other").state == "closed")
        assert worker_pool.status().overdue == 1
        release_event.set()
        worker_pool.drain()
    assert summarize_entries(inbox)["stuck"] == ("closed", 0, None)


@pytest.mark.parametrize("create_result", [lambda: None, lambda: asyncio.sleep(0), lambda: 1 / 0])
def test_orphaned_handler_thread_blocks_its_event_until_exit(
    inbox, make_workers, release_event, create_result
):
    def handle_entry(entry):
        handled_ids.append(entry.event_id)
        return release_event.wait() and create_result() if len(handled_ids) == 1 else None

    handled_ids = []
    inbox.accept(make_entry("a"))
    with make_workers(handle_entry, retries=1, grace=0):
        wait_until(lambda: handled_ids)
    with make_workers(handle_entry, retries=1) as worker_pool:
        worker_pool.drain()
        assert handled_ids == ["a"] and summarize_entries(inbox) == {"a": ("accepted", 0, None)}
        release_event.set()
        wait_until_idle(inbox)
    assert handled_ids == ["a", "a"] and summarize_entries(inbox) == {"a": ("closed", 0, None)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option_name", "expected_summary"),
    [("timeout", ("waiting", 1, "TimeoutError")), ("grace", ("waiting", 1, "interrupted"))],
)
def test_awaitable_returned_by_sync_handler_is_cancelled_after_timeout_or_grace(
    inbox, make_workers, loop, option_name, expected_summary
):
    async def sleep_until_cancelled():
        try:
            observations.append(asyncio.get_running_loop())
            await asyncio.sleep(600)
        finally:
            observations.append("cancelled")

    observations = []
    inbox.accept(make_entry("a"))
    with make_workers(lambda entry: sleep_until_cancelled(), retries=0, **{option_name: 0.3}):
        wait_until(lambda: observations)
    wait_until(lambda: len(observations) == 2)
    assert summarize_entries(inbox) == {"a": expected_summary} and observations == [loop, "cancelled"]


def test_awaitable_returned_after_timeout_is_not_awaited(inbox, make_workers, release_event):
    inbox.accept(make_entry("a"))
    with make_workers(
        lambda entry: release_event.wait() and asyncio.sleep(600), retries=0, timeout=0.02
    ) as worker_pool:
        wait_until(lambda: worker_pool.status().overdue)
        release_event.set()
        worker_pool.drain()
    assert summarize_entries(inbox) == {"a": ("waiting", 1, "TimeoutError")}
