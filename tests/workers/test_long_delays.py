"""Events that are deferred repeatedly or with a long delay, and the format of log records."""

import logging
import os
import time
from datetime import timedelta

import pytest

from inboxstore import InboxSpool, InboxStore, RetryLater, StoreLockedError
from support import NOW, get_entry_path, make_entry, read_entry_files, wait_until

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


def make_deferring_handler(delay):
    def handle_entry(entry):
        if entry.event_id == "updated":
            raise RetryLater(delay)

    return handle_entry


def test_retrying_since_is_set_at_first_deferral_and_reset_by_set_state(
    inbox, make_workers, clock, directory
):
    def handle_entry(entry):
        since_offsets_s.append(entry.retrying_since and entry.retrying_since.timestamp() - NOW)
        assert ("failure" in read_entry_files(directory)["a"]) == (since_offsets_s[-1] is not None)
        raise RetryLater(MINUTE) if len(since_offsets_s) != 2 else ValueError

    since_offsets_s = []
    with make_workers(inbox, handle_entry, retries=5) as worker_pool:
        inbox.accept(make_entry("a"))
        for attempt_index in range(5):
            worker_pool.drain()
            if attempt_index == 2:
                inbox.set_state("a", "accepted")
            else:
                clock.now += 60
    assert since_offsets_s == [None, 0, 0, None, 120]
    assert (
        inbox.set_state("a", "closed").retrying_since is None
        and "failure" not in read_entry_files(directory)["a"]
    )


@pytest.mark.parametrize("mtime_s", [NOW - 500, 0])
def test_retrying_since_defaults_to_mtime_for_file_without_since_us(open_inbox, directory, mtime_s):
    with open_inbox() as inbox:
        inbox.add(make_entry("a", state="started"))
        inbox.fail("a")
    path = get_entry_path(directory, "a")
    path.write_bytes(path.read_bytes().replace(b',"since_us":%d' % (NOW * 10**6), b""))
    os.utime(path, (mtime_s, mtime_s))
    assert open_inbox().get("a").retrying_since.timestamp() == (mtime_s or NOW)


def test_one_hour_of_deferrals_with_held_events_logs_one_warning(inbox, make_workers, clock, caplog):
    inbox.accept_many([make_entry("updated", run_id="r"), make_entry("created", run_id="r")])
    delays = [20 * MINUTE]
    with make_workers(
        inbox, lambda entry: make_deferring_handler(delays[0])(entry), retries=0
    ) as worker_pool:
        for elapsed_minutes in range(0, 200, 20):
            worker_pool.drain()
            assert len(caplog.records) == (elapsed_minutes >= 60)
            clock.now += 20 * 60
        delays[:] = [48 * HOUR]
        worker_pool.drain()
    first_record, second_record = caplog.records
    assert "over a day" in second_record.message
    assert (first_record.event_id, first_record.levelname) == (
        "updated",
        "WARNING",
    ) and "Blocked events in its run: 1" in first_record.message


def test_deferral_warning_is_logged_once_event_is_held_and_again_after_restart(
    inbox, make_workers, clock, caplog, directory
):
    inbox.accept(make_entry("updated", run_id="r"))
    with make_workers(inbox, make_deferring_handler(20 * HOUR), retries=0) as worker_pool:
        worker_pool.drain()
        clock.now += 7200
        worker_pool.drain()
        assert not caplog.records
        InboxSpool(directory).put(make_entry("created", run_id="r"))
        worker_pool.drain()
        assert len(caplog.records) == 1
    with make_workers(inbox, id, retries=0):
        assert len(caplog.records) == 2


def test_unix_timestamp_used_as_delay_logs_warning_and_holds_run(inbox, make_workers, clock, caplog, cli):
    inbox.accept_many(make_entry(event_id, run_id="r") for event_id in ["updated", *range(50)])
    with make_workers(inbox, make_deferring_handler(timedelta(seconds=NOW)), retries=0) as worker_pool:
        worker_pool.drain()
        assert "until 2084" in caplog.text and "Blocked events in its run: 50" in caplog.text
        clock.now += 7200
        worker_pool.drain()
    assert len(caplog.records) == 1
    assert cli("stats", "--json")["held_runs"] == [{"run_id": "r", "event_id": "updated", "held": 50}]


@pytest.mark.parametrize("state", ["delayed", "due", "started"])
def test_stats_report_held_run_and_age_since_first_deferral(open_inbox, make_workers, clock, cli, state):
    clock.now = time.time() - 30 * 86_400
    inbox = open_inbox()
    inbox.accept(make_entry("updated", run_id="r"))
    with make_workers(inbox, make_deferring_handler(HOUR), retries=0) as worker_pool:
        worker_pool.drain()
        clock.now = time.time() - (7200 if state == "due" else 60)
        inbox.accept_many([make_entry("created", run_id="r"), make_entry("manual-wait", state="waiting")])
        worker_pool.drain()
    if state == "started":
        inbox.set_state("updated", "started")
    stats = cli("stats", "--json")
    assert stats["held_runs"] == [{"run_id": "r", "event_id": "updated", "held": 1}]
    oldest_unfinished = stats["oldest_unfinished"]
    retrying_since = inbox.get("updated").retrying_since.isoformat()
    assert (
        oldest_unfinished["event_id"],
        oldest_unfinished["age_s"] // 86_400,
        oldest_unfinished["retrying_since"],
    ) == ("updated", 30, retrying_since)
    assert "updated (30d)" in cli("stats") and retrying_since in cli("show", "updated")


def test_redelivery_of_parked_event_is_logged(inbox, caplog):
    inbox.accept_many([make_entry("parked", state="started"), make_entry("manual-wait", state="waiting")])
    inbox.fail("parked")
    inbox.accept_many(map(make_entry, ["parked", "manual-wait"]))
    assert [(record.event_id, "stays parked" in record.message) for record in caplog.records] == [
        ("parked", True)
    ]


def test_open_logs_immediately_when_waiting_for_lock(directory, open_inbox, caplog, thread_pool):
    with InboxStore(directory):
        with pytest.raises(StoreLockedError):
            open_inbox().counts()
        assert not caplog.text
        open_future = thread_pool.submit(open_inbox(lock_timeout=600).counts)
        wait_until(lambda: "waiting up to 600 s" in caplog.text)
    assert open_future.result(30) and len(caplog.records) == 1


def test_log_record_factory_that_sets_event_id_drops_no_record(inbox, make_workers, caplog, monkeypatch):
    def create_record(*arguments, original_factory=logging.LogRecord):
        record = original_factory(*arguments)
        record.event_id = None
        return record

    monkeypatch.setattr(logging, "_logRecordFactory", create_record)
    inbox.accept(make_entry("a"))
    with make_workers(inbox, lambda entry: 1 / 0, retries=0) as worker_pool:
        worker_pool.drain()
    assert [record.event_id for record in caplog.records] == ["a", "a"]


def test_each_log_message_kind_has_own_template_and_only_str_or_int_arguments(inbox, make_workers, caplog):
    caplog.set_level(logging.INFO)
    inbox.accept_many(map(make_entry, ["100%", "%s"]))
    with make_workers(inbox, lambda entry: 1 / 0, retries=0, on_outcome=lambda outcome: 1 / 0) as worker_pool:
        worker_pool.drain()
    event_ids_by_template = {}
    for record in caplog.records:
        event_ids_by_template.setdefault(record.msg, []).append(record.event_id)
        assert {type(value) for value in record.args} <= {str, int} and not record.exc_info
    assert [sorted(event_ids) for event_ids in event_ids_by_template.values()] == [["%s", "100%"]] * 3
