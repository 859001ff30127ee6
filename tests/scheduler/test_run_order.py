"""The dispatch order of events, the token and context that a handler receives, and failure logging."""

import asyncio
import contextvars
import errno
import threading
import time
from datetime import timedelta

import pytest

from inboxstore import AsyncInboxStore, AsyncWorkers
from simulated_disk import make_os_error
from support import RENAME, make_entry, make_token_entry, retry_immediately, wait_until, wait_until_idle


def test_parked_event_is_not_overtaken(inbox, make_workers, caplog):
    def handle_entry(entry):
        assert not is_outage or entry.event_id != "active"
        applied_ids.append(entry.event_id)

    is_outage = True
    applied_ids = []
    inbox.accept_many(
        [make_entry("active", run_id="sub"), make_entry("cancelled", run_id="sub"), make_entry("other")]
    )
    with make_workers(inbox, handle_entry, retries=0, count=1):
        wait_until(lambda: inbox.get("other").state == "closed")
    assert "'active' is parked" in caplog.text and "Blocked events in its run: 1" in caplog.text
    with make_workers(inbox, handle_entry, retries=0):
        assert "is retried or closed: 1. The parked events include ['active']" in caplog.text
        is_outage = False
        inbox.set_state("active", "accepted")
        wait_until_idle(inbox)
    assert applied_ids == ["other", "active", "cancelled"]


def test_retries_and_new_events_alternate(inbox, make_workers):
    def handle_entry(entry):
        handled_ids.append(entry.event_id)
        assert entry.event_id == "healthy"

    handled_ids = []
    inbox.accept_many(map(make_entry, [*range(20), "healthy"]))
    with make_workers(
        inbox, handle_entry, retries=30, count=1, backoff=retry_immediately, on_error=lambda *failure: None
    ):
        wait_until(lambda: "healthy" in handled_ids)
    assert handled_ids.index("healthy") == 40


@pytest.mark.slow
def test_retry_runs_on_time_after_clock_jumps_backwards(open_inbox, make_workers):
    clock_offset_s = 0
    inbox = open_inbox(clock=lambda: time.time() + clock_offset_s)
    with make_workers(
        inbox, lambda entry: 1 / entry.failures, retries=1, backoff=lambda *_: timedelta(seconds=0.3)
    ):
        inbox.accept(make_entry("a"))
        wait_until(lambda: inbox.get("a").failures or inbox.get("a").state == "closed")
        clock_offset_s = -3600
        wait_until_idle(inbox)


def test_retry_uses_token_redelivered_while_handler_ran(inbox, make_workers):
    def handle_entry(entry):
        tokens.append(entry.token.reveal())
        if not entry.failures:
            inbox.accept(make_token_entry("a", "fresh", 2))
            raise PermissionError

    tokens = []
    with make_workers(inbox, handle_entry, retries=1, backoff=retry_immediately):
        inbox.accept(make_token_entry("a", "expired", 1))
        wait_until_idle(inbox)
    assert tokens == ["expired", "fresh"]


def test_each_handler_receives_own_copy_of_startup_context(inbox, make_workers):
    def handle_entry(entry):
        observed_tenants.append(tenant.get())
        tenant.set(entry.event_id)

    async def handle_entry_async(entry):
        handle_entry(entry)

    tenant = contextvars.ContextVar("tenant", default="unset")
    observed_tenants = []
    worker_pool = make_workers(inbox, handle_entry, handle_entry_async, retries=0, count=1)
    tenant.set("at startup")
    with worker_pool:
        tenant.set("later")
        inbox.accept_many(map(make_entry, range(5)))
        wait_until_idle(inbox)
    assert observed_tenants == ["at startup"] * 5


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"retries": 1, "backoff": retry_immediately}, "no retries are left"),
        ({"retries": 0, "on_error": lambda *failure: None}, "no retries are left"),
        ({"retries": 5, "backoff": lambda *failure: None}, "backoff returned None"),
    ],
)
def test_parking_is_logged_with_reason(inbox, make_workers, caplog, options, reason):
    inbox.accept_many(make_entry(event_id, run_id="r") for event_id in "abc")
    with make_workers(inbox, lambda entry: 1 / 0, **options):
        wait_until(lambda: inbox.get("a").state == "waiting")
    assert [message for message in caplog.messages if "parked" in message] == [
        f"event 'a' is parked, because its handler raised ZeroDivisionError and {reason}. "
        "Blocked events in its run: 2"
    ]


def test_errors_inside_task_group_are_logged_with_type_and_frames(directory, caplog):
    async def charge_card():
        try:
            {}["card"]
        except KeyError as error:
            raise ValueError from error

    async def handle_entry(entry):
        async with asyncio.TaskGroup() as group:
            group.create_task(charge_card())

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            async with AsyncWorkers(inbox, handle_entry, retries=0):
                await inbox.accept(make_entry("a"))
            return await inbox.get("a")

    assert asyncio.run(main()).last_error == "ExceptionGroup(ValueError)"
    assert all(
        fragment in caplog.messages[0]
        for fragment in ["containing ValueError", "in charge_card", "by KeyError"]
    )


def test_log_message_length_is_bounded_for_any_exception(inbox, make_workers, caplog):
    def handle_entry(entry):
        if entry.event_id == "recursion":
            handle_entry(entry)
        errors = [type(f"Error{index}", (Exception,), {})() for index in range(1000)]
        for error, cause in zip(errors, errors[1:] + errors[:1], strict=True):
            error.__cause__ = cause
        raise ExceptionGroup("", errors) if entry.event_id == "group" else errors[0]

    inbox.accept_many(map(make_entry, ["recursion", "group", "cycle"]))
    with make_workers(inbox, handle_entry, retries=0):
        wait_until_idle(inbox)
    assert "RecursionError" in caplog.text and max(map(len, caplog.messages)) < 3000


def test_outcome_not_written_before_close_is_logged_as_lost(open_inbox, make_workers, monkeypatch, caplog):
    def raise_disk_full(*arguments, **keywords):
        rename_failed.set()
        raise make_os_error(errno.ENOSPC)

    rename_failed = threading.Event()
    with (
        open_inbox() as inbox,
        make_workers(inbox, lambda entry: monkeypatch.setattr(*RENAME, raise_disk_full), retries=0, grace=0),
    ):
        inbox.accept(make_entry("a"))
        rename_failed.wait()
    assert "the outcome of event 'a' is lost" in caplog.text


@pytest.mark.slow
def test_workers_log_invalid_clock_value_and_recover(open_inbox, make_workers, clock, caplog):
    inbox = open_inbox()
    original_time = clock.now
    with make_workers(inbox, id, retries=0):
        clock.now *= 1000
        wait_until(lambda: "clock must return" in caplog.text)
        clock.now = original_time
        inbox.accept(make_entry("a"))
        wait_until_idle(inbox)
