"""An unreadable spooled file blocks only the later files of its run."""

import json
import logging
import os
import sys
import threading

import pytest

from inboxstore import DamagedStoreError, InboxClient, InboxEntry, InboxSpool, InboxStore, Workers
from inboxstore._base import log
from inboxstore._storage import codec
from support import (
    CANARY,
    find_canary_files,
    get_entry_path,
    get_ids,
    list_entries,
    make_canary_entry,
    make_entry,
    needs_posix,
    put_and_get_path,
    put_truncated,
    remove_run_key,
    run_python,
    wait_until,
)


@pytest.fixture
def repair_first_file(spool):
    """Spool three events of run "r" and one of run "s", and truncate the first file.

    Return a function that repairs the truncated file.
    """
    repair_file = put_truncated(spool, make_canary_entry("first", run_id="r"))
    for new_entry in (
        make_entry("second", run_id="r"),
        make_entry("third", run_id="r"),
        make_entry("other", run_id="s"),
    ):
        spool.put(new_entry)
    return repair_file


def test_run_is_held_and_reported_in_status_until_the_file_is_repaired(
    repair_first_file, open_inbox, make_workers, timing
):
    timing.spool_rescan_interval_s = 0.01
    inbox, handled_entries = open_inbox(), []
    assert get_ids(outcome.entry for outcome in make_workers(inbox, id, retries=0).run_inline()) == ["other"]
    with make_workers(inbox, handled_entries.append, retries=0) as running_workers:
        running_workers.drain(timeout=30)
        status = running_workers.status()
        assert (status.problem, status.held, status.incoming, handled_entries) == (None, 2, 3, [])
        assert "cannot be read: not valid JSON" in status.storage_error and CANARY not in status.storage_error
        repair_first_file()
        wait_until(lambda: len(handled_entries) == 3 and not running_workers.status().storage_error)
        assert get_ids(handled_entries) == ["first", "second", "third"]
        assert (running_workers.status().held, running_workers.status().incoming) == (0, 0)


@pytest.mark.parametrize("remedy", ["method", "command", "client", "repair"])
def test_removing_the_unreadable_file_unblocks_the_run(repair_first_file, open_inbox, directory, cli, remedy):
    inbox = open_inbox()
    if remedy == "method":
        assert inbox.erase("first") == InboxEntry("first", {}, state="closed")
    elif remedy == "command":
        assert cli("erase", "first", "--dry-run", "--json", error="incomplete")["erased"] == ["first"]
        assert cli("erase", "first", "--json") == {"erased": ["first"]}
    elif remedy == "client":
        inbox.counts()
        assert InboxClient(directory).erase("first") == ["first"]
    else:
        cli("repair")
    inbox.accept(make_entry("fourth", run_id="r"))
    assert get_ids(inbox.for_run("r")) == ["second", "third", "fourth"]
    if remedy != "repair":
        assert inbox.accept(make_entry("first")).state == "closed"
        inbox.close()
        assert not find_canary_files(directory)


def test_direct_accept_is_not_blocked_by_held_files(repair_first_file, inbox):
    inbox.accept(make_entry("direct", run_id="r"))
    assert get_ids(inbox.for_run("r")) == ["direct"]


@pytest.mark.parametrize("arguments", [["second", "third"], ["--run=r"]])
def test_erase_applies_to_held_files(repair_first_file, open_inbox, incoming, cli, arguments):
    assert cli("erase", *arguments, "--json", error="skipped unreadable")["erased"] == ["second", "third"]
    assert len(os.listdir(incoming)) == 1
    repair_first_file()
    assert [entry.state for entry in open_inbox().for_run("r")] == ["closed", "closed", "accepted"]


def test_erase_includes_held_events_that_are_unblocked_during_the_erase(
    repair_first_file, directory, monkeypatch, timing
):
    timing.background_poll_interval_s = 0
    timing.min_job_slice_s = 0
    monkeypatch.setattr("inboxstore._commit.loop._JOB_TIME_FRACTION", 0)
    handled_entries = []
    with InboxStore(directory) as inbox, Workers(inbox, handled_entries.append, retries=0) as workers:
        InboxClient(directory).erase("first", "second", "third")
        workers.drain()
        assert get_ids(handled_entries) == ["other"] and [entry.envelope for entry in inbox.for_run("r")] == [
            {},
            {},
        ]


@needs_posix
def test_backup_keeps_a_run_held_if_an_earlier_file_is_skipped(repair_first_file, incoming, cli, tmp_path):
    path = min(incoming.iterdir())
    path.unlink()
    path.symlink_to(tmp_path)
    cli("backup", str(tmp_path / "copy"), error="symbolic link")
    with InboxStore(tmp_path / "copy") as backup_inbox:
        assert get_ids(list_entries(backup_inbox)) == ["other"]


@needs_posix
def test_erase_and_its_dry_run_reject_a_non_private_file(spool, incoming, cli):
    spool.put(make_entry("a"))
    next(incoming.iterdir()).chmod(0o644)
    for options in [], ["--dry-run"]:
        cli("erase", "a", *options, status=1, error="chmod 600")


@pytest.mark.slow
def test_queued_log_records_are_emitted_at_exit():
    program = """
        import logging, time
        from inboxstore._base import log
        logging.getLogger().addHandler(handler := logging.Handler())
        handler.emit = lambda record: (time.sleep(0.02), print(record.getMessage()))
        log._EXIT_STALL_TIMEOUT_S = 0.5
        for _ in range(40):
            log.log(logging.WARNING, "warning")
        log.log(logging.ERROR, "error")
    """
    assert sorted(run_python(program).split()) == ["error", *["warning"] * 40]


def test_an_erase_with_an_unknown_id_deletes_no_file(repair_first_file, incoming, cli):
    cli("erase", "first", "second", "unknown", status=1, error="not stored")
    assert len(os.listdir(incoming)) == 3


def test_retry_reports_why_a_held_event_is_not_stored(repair_first_file, directory):
    for event_id, reason in (
        ("first", "not valid JSON"),
        ("second", "an earlier spooled file of the same run"),
    ):
        with pytest.raises(DamagedStoreError, match=reason):
            InboxClient(directory).retry(event_id)


def test_unreadable_file_without_a_run_key_in_its_name_blocks_no_file(
    repair_first_file, incoming, open_inbox
):
    path = min(incoming.iterdir())
    remove_run_key(path)
    assert get_ids(list_entries(open_inbox())) == ["second", "third", "other"]


def test_later_file_without_a_run_key_in_its_name_is_also_held(repair_first_file, incoming, open_inbox):
    path = sorted(incoming.iterdir())[1]
    remove_run_key(path)
    assert get_ids(list_entries(open_inbox())) == ["other"]


def test_a_blocked_log_handler_does_not_delay_the_writer(
    spool, disable_spool_polling, directory, monkeypatch
):
    class BlockedHandler(logging.Handler):
        def emit(self, record):
            is_released.wait(60)
            messages.append(record.getMessage())

    def record_join_timeout(timeout_s=None, original_join=log._queue.other_executor.join):
        join_timeouts_s.append(timeout_s)
        original_join(timeout_s)

    is_released, messages, join_timeouts_s = threading.Event(), [], []
    with InboxStore(directory) as inbox:
        for index in range(40):
            put_truncated(spool, make_entry(index))
        monkeypatch.setattr(log, "_MAX_WAIT_S", 0.05)
        monkeypatch.setattr(log, "_MAX_WAIT_FRACTION", 0)
        monkeypatch.setattr(log._queue.other_executor, "join", record_join_timeout)
        monkeypatch.setattr(log.logger, "handlers", [BlockedHandler()])
        inbox.resume()
        assert not messages and sum(join_timeouts_s) < 0.1
        is_released.set()
    wait_until(lambda: len(messages) == 40)


@pytest.mark.parametrize("location", ["spooled", "stored", "stored with indentation"])
def test_entry_is_kept_if_envelope_validation_raises_memory_error(directory, cli, monkeypatch, location):
    def check_value_at(text, start, original_check=codec._validate_json_value):
        if "large" in text:
            raise MemoryError
        return original_check(text, start)

    def parse_json(data, original_parse=codec.json_bytes.parse):
        if b"large" in data:
            raise MemoryError
        return original_parse(data)

    large_entry = InboxEntry("a", {"large": {}, "token": '},"token":'}, run_id="r", token='},"token":', seq=7)
    InboxSpool(directory).put(large_entry)
    if location != "spooled":
        InboxStore(directory).__enter__().close()
    if location == "stored with indentation":
        path = get_entry_path(directory, "a")
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=2))
    monkeypatch.setattr(codec, "_validate_json_value", check_value_at)
    monkeypatch.setattr(codec.json_bytes, "parse", parse_json)
    assert cli("repair", "--json") == {"repaired": []}
    with InboxStore(directory) as inbox:
        assert inbox.get("a") == large_entry


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize("location", ["spooled", "stored"])
def test_an_envelope_that_is_too_large_to_decode_fails_only_its_own_handler(spool, directory, location):
    program = """
        import resource, sys
        from inboxstore import InboxEntry, InboxStore, Workers
        resource.setrlimit(resource.RLIMIT_DATA, (128 * 2**20,) * 2)
        with InboxStore(sys.argv[1]) as inbox:
            inbox.accept_many([InboxEntry("small", {}), InboxEntry("large", {"differs": 1})])
            with Workers(inbox, lambda entry: entry.envelope, retries=0, count=1) as workers:
                workers.drain()
            print(inbox.get("small").state, inbox.get("large").last_error, inbox.erase("large").state)
    """
    spool.put(InboxEntry("large", {"pairs": [[1, 2]] * 1_500_000}))
    if location == "stored":
        InboxStore(directory).__enter__().close()
    assert run_python(program, directory) == "closed MemoryError closed\n"


def test_held_file_without_timestamp_is_ingested_after_its_blocker_is_erased(spool, open_inbox, timing):
    timing.spool_rescan_interval_s = 0.05
    put_truncated(spool, make_entry("damaged", run_id="r"))
    path = put_and_get_path(spool, make_entry("held", run_id="r"))
    path.rename(path.with_name("restored.json"))
    inbox = open_inbox()
    assert inbox.get("held") is None
    inbox.erase("damaged")
    wait_until(lambda: inbox.get("held"))
