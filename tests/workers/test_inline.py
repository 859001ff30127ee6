"""`Workers.run_inline` and `AsyncWorkers.run_inline`."""

import asyncio
import contextvars
import threading
import time
from contextlib import nullcontext, suppress
from datetime import timedelta

import pytest

from inboxstore import (
    AsyncInboxStore,
    AsyncWorkers,
    InboxClient,
    InboxStore,
    InvalidInputError,
    RetryLater,
    StoreClosedError,
    Workers,
)
from support import (
    get_outcome_kinds,
    make_entry,
    mark_as_interrupted,
    read_states,
    retry_immediately,
    summarize_entries,
)

CONTEXT_VARIABLE = contextvars.ContextVar("variable")


@pytest.fixture
def make_inline_workers(make_workers):
    """A factory of workers that call the synchronous `handler` directly, also under asyncio."""
    return lambda inbox, handler, retries=1, **options: make_workers(
        inbox, handler, handler, retries=retries, **options
    )


def test_events_and_hooks_run_sequentially_in_order(inbox, make_inline_workers, spool, directory):
    def handle_entry(entry):
        calls.append((entry.event_id, list(read_states(directory).values()).count("started")))
        if entry.event_id == "a":
            spool.put(later_entry)

    calls = []
    later_entry = make_entry("later")
    inbox.accept_many([make_entry("b", seq=2, run_id=1), make_entry("a", seq=1, run_id=1)])
    spool.put(make_entry("urgent", type="urgent"))
    worker_pool = make_inline_workers(
        inbox, handle_entry, count=4, erase=True, priorities={"urgent": 1}, on_outcome=calls.append
    )
    outcomes = worker_pool.run_inline()
    assert get_outcome_kinds(outcomes) == [(event_id, "closed") for event_id in ("urgent", "a", "b", "later")]
    assert calls == [call for outcome in outcomes for call in ((outcome.entry.event_id, 1), outcome)]
    assert inbox.get("a").envelope == {} and worker_pool.run_inline() == []


def test_handler_shares_callers_thread_and_context(directory):
    def handle_entry(entry):
        CONTEXT_VARIABLE.set((CONTEXT_VARIABLE.get(), threading.current_thread()))

    async def run_async_workers(handler):
        async with AsyncInboxStore(directory) as inbox:
            await inbox.accept(make_entry(handler.__name__))
            CONTEXT_VARIABLE.set("caller value")
            await AsyncWorkers(inbox, handler, retries=0).run_inline()
            return CONTEXT_VARIABLE.get()

    async def handle_entry_async(entry):
        await asyncio.sleep(0)
        handle_entry(entry)

    with InboxStore(directory) as inbox:
        inbox.accept(make_entry("a"))
        CONTEXT_VARIABLE.set("caller value")
        Workers(inbox, handle_entry, retries=0).run_inline()
    context_values = [
        CONTEXT_VARIABLE.get(),
        asyncio.run(run_async_workers(handle_entry)),
        asyncio.run(run_async_workers(handle_entry_async)),
    ]
    assert context_values == [("caller value", threading.current_thread())] * 3


def test_handler_error_is_committed_and_then_raised(inbox, make_inline_workers, clock):
    def handle_entry(entry):
        if entry.event_id == "a":
            raise error

    error = KeyError("total")
    reported_errors = []
    outcomes = []
    inbox.accept_many([make_entry("a"), make_entry("b")])
    worker_pool = make_inline_workers(
        inbox,
        handle_entry,
        on_error=lambda entry, error: reported_errors.append(error),
        on_outcome=outcomes.append,
    )
    with pytest.raises(KeyError) as exc_info:
        worker_pool.run_inline()
    assert [exc_info.value] == reported_errors == [error] and get_outcome_kinds(outcomes) == [
        ("a", "retrying")
    ]
    assert summarize_entries(inbox) == {"a": ("accepted", 1, "KeyError"), "b": ("accepted", 0, None)}
    assert get_outcome_kinds(worker_pool.run_inline()) == [("b", "closed")]
    clock.now += 3600
    with pytest.raises(KeyError):
        worker_pool.run_inline()
    assert inbox.get("a").state == "waiting"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), StopIteration(), SystemExit(3)], ids=repr)
def test_any_exception_propagates_to_caller(directory, error):
    def handle_entry(entry):
        raise error

    with InboxStore(directory) as inbox:
        inbox.accept(make_entry("a"))
        with pytest.raises(type(error)):
            Workers(inbox, handle_entry, retries=1, backoff=retry_immediately).run_inline()
        assert inbox.get("a").failures == 1
        assert get_outcome_kinds(Workers(inbox, id, retries=1).run_inline()) == [("a", "closed")]


def test_deferred_event_and_its_run_wait_for_next_run_inline_call(inbox, make_inline_workers, make_workers):
    def handle_entry(entry):
        if entry.event_id == "a":
            raise RetryLater(timedelta(0))

    inbox.accept_many([make_entry("a", run_id=1), make_entry("b", run_id=1), make_entry("c")])
    worker_pool = make_inline_workers(inbox, handle_entry)
    assert get_outcome_kinds(worker_pool.run_inline()) == [("a", "deferred"), ("c", "closed")]
    assert (
        get_outcome_kinds(worker_pool.run_inline()) == [("a", "deferred")] and worker_pool.status().ready == 1
    )
    with make_workers(inbox, id, retries=0) as background_workers:
        background_workers.drain(30)
    assert inbox.counts()["closed"] == 3


@pytest.mark.slow
def test_run_inline_applies_recovery_and_pause_but_no_timeout(inbox, make_inline_workers, caplog):
    inbox.add(make_entry("a", state="started"))
    mark_as_interrupted(inbox)
    inbox.pause()
    worker_pool = make_inline_workers(inbox, lambda entry: time.sleep(0.6), timeout=0.001)
    assert get_outcome_kinds(worker_pool.run_inline()) == [("a", "retrying")]
    inbox.resume()
    assert get_outcome_kinds(worker_pool.run_inline()) == [("a", "closed")] and "timeout" not in caplog.text


def test_run_inline_is_rejected_inside_with_block_and_allowed_outside(inbox, make_inline_workers):
    threads = []
    worker_pool = make_inline_workers(
        inbox, lambda entry: threads.append(threading.current_thread()), count=2
    )
    for event_id in "ab":
        with worker_pool:
            with pytest.raises(InvalidInputError, match="already has running workers"):
                worker_pool.run_inline()
            inbox.accept(make_entry(event_id))
            worker_pool.drain(30)
        assert worker_pool.run_inline() == []
    assert [thread.name for thread in threads] == ["inboxstore-worker"] * 2


def test_stop_ends_run_inline_and_client_status_reports_no_workers(inbox, make_inline_workers, directory):
    def handle_entry(entry):
        assert "no workers" in InboxClient(directory).status().problem
        worker_pool.stop()

    inbox.accept_many([make_entry("a"), make_entry("b")])
    worker_pool = make_inline_workers(inbox, handle_entry)
    assert [get_outcome_kinds(worker_pool.run_inline()) for _ in "ab"] == [
        [("a", "closed")],
        [("b", "closed")],
    ]


def test_run_inline_raises_on_closed_store(open_inbox, make_inline_workers):
    (inbox := open_inbox()).close()
    with pytest.raises(StoreClosedError):
        make_inline_workers(inbox, id).run_inline()


def test_cancelled_run_inline_consumes_no_retry(directory):
    async def main():
        async def handle_entry(entry):
            asyncio.current_task().cancel()
            await asyncio.sleep(60)

        async with AsyncInboxStore(directory) as inbox:
            await inbox.accept_many([make_entry("a"), make_entry("b")])
            await asyncio.wait(
                [task := asyncio.create_task(AsyncWorkers(inbox, handle_entry, retries=1).run_inline())]
            )
            assert task.cancelled() and read_states(directory) == {"a": "accepted", "b": "accepted"}
            return await AsyncWorkers(inbox, lambda entry: None, retries=0).run_inline()

    assert get_outcome_kinds(asyncio.run(main())) == [("a", "closed"), ("b", "closed")]


@pytest.mark.parametrize("is_caught", [False, True])
def test_task_group_failure_is_not_treated_as_cancellation(directory, is_caught):
    async def raise_value_error():
        raise ValueError

    async def handle_entry(entry):
        with suppress(*[ExceptionGroup] * is_caught):
            async with asyncio.TaskGroup() as group:
                group.create_task(raise_value_error())

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            for event_id in "ab":
                await inbox.accept(make_entry(event_id))
                with nullcontext() if is_caught else pytest.raises(ExceptionGroup):
                    await AsyncWorkers(inbox, handle_entry, retries=0).run_inline()
            return [(await inbox.get(event_id)).last_error for event_id in "ab"]

    assert asyncio.run(main()) == [None if is_caught else "ExceptionGroup(ValueError)"] * 2


@pytest.mark.parametrize("hook_name", ["on_error", "on_outcome", "backoff", "describe_error"])
def test_keyboard_interrupt_in_hook_propagates_to_caller(directory, hook_name):
    def raise_keyboard_interrupt(*arguments):
        raise KeyboardInterrupt

    with InboxStore(directory) as inbox:
        inbox.accept_many([make_entry("a"), make_entry("b")])
        with pytest.raises(KeyboardInterrupt):
            Workers(
                inbox, lambda entry: 1 / 0, retries=1, **{hook_name: raise_keyboard_interrupt}
            ).run_inline()
        assert [inbox.get(event_id).failures for event_id in "ab"] == [1, 0]


def test_keyboard_interrupt_in_on_outcome_prevents_next_handler(directory):
    def raise_keyboard_interrupt(outcome):
        raise KeyboardInterrupt

    handled_entries = []
    with InboxStore(directory) as inbox:
        inbox.accept_many([make_entry("a"), make_entry("b")])
        with pytest.raises(KeyboardInterrupt):
            Workers(
                inbox, handled_entries.append, retries=0, on_outcome=raise_keyboard_interrupt
            ).run_inline()
        assert [entry.event_id for entry in handled_entries] == ["a"]
        assert summarize_entries(inbox) == {"a": ("closed", 0, None), "b": ("accepted", 0, None)}


def test_cancellation_in_on_outcome_prevents_next_handler(directory):
    async def cancel_current_task(outcome):
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            await inbox.accept_many([make_entry("a"), make_entry("b")])
            worker_pool = AsyncWorkers(inbox, lambda entry: None, retries=0, on_outcome=cancel_current_task)
            await asyncio.wait([task := asyncio.create_task(worker_pool.run_inline())])
            return task.cancelled()

    assert asyncio.run(main()) and read_states(directory) == {"a": "closed", "b": "accepted"}


def test_no_outcome_is_reported_after_keyboard_interrupt(directory):
    def raise_keyboard_interrupt(outcome):
        reported_outcomes.append(outcome)
        raise KeyboardInterrupt

    reported_outcomes = []
    with InboxStore(directory) as inbox:
        for event_id in "ab":
            inbox.add(make_entry(event_id, state="started"))
        mark_as_interrupted(inbox)
        with pytest.raises(KeyboardInterrupt):
            Workers(inbox, id, retries=1, on_outcome=raise_keyboard_interrupt).run_inline()
        assert len(reported_outcomes) == 1 and read_states(directory) == {"a": "accepted", "b": "accepted"}


@pytest.mark.parametrize("action", ["erase", "pause", "stop"])
def test_action_in_on_outcome_takes_effect_before_next_event(directory, action):
    def run_action(outcome):
        {"erase": lambda: inbox.erase("b"), "pause": inbox.pause, "stop": worker_pool.stop}[action]()

    with InboxStore(directory) as inbox:
        inbox.accept_many([make_entry("a"), make_entry("b")])
        worker_pool = Workers(inbox, id, retries=0, on_outcome=run_action)
        assert get_outcome_kinds(worker_pool.run_inline()) == [("a", "closed")]


def test_keyboard_interrupt_in_executor_leaves_no_orphaned_handler(directory, monkeypatch):
    def raise_keyboard_interrupt(*arguments):
        raise KeyboardInterrupt

    with InboxStore(directory) as inbox:
        inbox.accept(make_entry("a"))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                "inboxstore._workers.executors.inline.InlineExecutor.finish_attempt", raise_keyboard_interrupt
            )
            Workers(inbox, id, retries=1).run_inline()
        assert get_outcome_kinds(Workers(inbox, id, retries=1).run_inline()) == [("a", "closed")]
