"""Tests the commands that modify a store, with and without a running owner process."""

import errno
import itertools
import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from datetime import timedelta

import pytest

from inboxstore import InboxEntry, InboxError, InboxStore
from inboxstore._admin import client
from inboxstore._admin.commands import entry_command
from inboxstore._admin.commands.registry import execute_request
from inboxstore._admin.request_channel import decode_error
from inboxstore._admin.selection import Selection
from inboxstore._commit.calls import Job
from inboxstore._fs import system
from inboxstore._inbox import operations
from inboxstore._inbox.admin_interface import AdminInterface
from inboxstore._inbox.engine import InboxEngine
from simulated_disk import make_os_error
from simulation import SimulatedStore
from support import (
    build_python_command,
    get_entry_path,
    make_entry,
    needs_posix,
    read_entry_files,
    read_states,
    wait_until,
    write_private,
)

OWNER_SCRIPT = """
    import os, sys, time
    from inboxstore import InboxStore, Workers

    def wrap_with_stall(original_method):
        def call_after_stall(*arguments, **keywords):
            if os.path.exists(f"{sys.argv[1]}/{sys.argv[3]}") and not release_lines:
                print("stalled", flush=True)
                release_lines.append(sys.stdin.readline())
            return original_method(*arguments, **keywords)
        return call_after_stall

    release_lines = []
    if sys.argv[2:]:
        from inboxstore._inbox.engine import InboxEngine
        setattr(InboxEngine, sys.argv[2], wrap_with_stall(getattr(InboxEngine, sys.argv[2])))
    with InboxStore(sys.argv[1]) as inbox:
        with Workers(inbox, lambda entry: print("ran", entry.event_id, flush=True), retries=0) as workers:
            print("ready", flush=True)
            workers.wait()
"""
INITIAL_STATES = {
    "failed-1": "waiting",
    "failed-2": "waiting",
    "manually-parked": "waiting",
    "completed": "closed",
    "erased": "closed",
}


@pytest.fixture(autouse=True)
def populated_store(directory):
    with InboxStore(directory) as inbox:
        inbox.accept_many(make_entry(event_id, state="started") for event_id in INITIAL_STATES)
        for event_id in "failed-1", "failed-2":
            inbox.fail(event_id, "ValueError")
        inbox.set_state("manually-parked", "waiting")
        inbox.set_state("completed", "closed")
        inbox.erase("erased")


@pytest.fixture
def fast_polling(timing):
    timing.background_poll_interval_s = 0.01


@pytest.fixture(params=["stopped", "running"])
def optional_owner(request, directory, fast_polling):
    with ExitStack() as exit_stack:
        if request.param == "running":
            exit_stack.enter_context(InboxStore(directory))
        yield


@pytest.fixture
def spawn_process():
    with ExitStack() as exit_stack:

        def spawn_process(command):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = exit_stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            exit_stack.callback(process.kill)
            return process

        yield spawn_process


@pytest.fixture
def start_owner(spawn_process, directory):
    def start_process(*stall_arguments, expected_line="ready"):
        process = spawn_process(build_python_command(OWNER_SCRIPT, directory, *stall_arguments))
        assert process.stdout.readline().strip() == expected_line
        return process

    return start_process


@pytest.fixture
def start_command(spawn_process, directory):
    return lambda command_name, *arguments: spawn_process(
        [sys.executable, "-m", "inboxstore", command_name, directory, *arguments]
    )


def test_retry_requeues_named_entries_or_all_failed_entries(optional_owner, cli, directory):
    assert cli("retry", "failed-1", "completed", "completed", "--json") == {
        "retried": ["failed-1", "completed"]
    }
    assert "failure" not in read_entry_files(directory)["failed-1"]
    assert cli("retry", "--all") == "events retried: 1\n"
    assert read_states(directory) == INITIAL_STATES | dict.fromkeys(
        ["failed-1", "failed-2", "completed"], "accepted"
    )


@pytest.mark.parametrize(
    ("event_id", "expected_error"),
    [("erased", "empty envelope"), ("unknown", "not stored"), ("in-progress", "is started")],
)
def test_retry_changes_nothing_if_one_id_is_rejected(directory, fast_polling, cli, event_id, expected_error):
    with InboxStore(directory) as inbox:
        inbox.add(make_entry("in-progress", state="started"))
        cli("retry", "completed", event_id, status=1, error=expected_error)
    cli("retry", "completed", event_id, status=1, error=expected_error)
    assert read_states(directory) == INITIAL_STATES | {"in-progress": "started"}


def test_erase_set_state_and_prune_modify_the_entry_files(optional_owner, cli, directory):
    assert cli("erase", "failed-1", "--json") == {"erased": ["failed-1"]}
    assert read_entry_files(directory)["failed-1"]["envelope"] == {}
    assert cli("set-state", "failed-2", "closed", "--json")["failures"] == 0
    assert cli("prune", "--older-than", "0s", "--json") == {"pruned": 4}
    assert read_states(directory) == {"manually-parked": "waiting"}
    wait_until(lambda: {path.name for path in directory.glob("request*")} <= {"request.lock"})


def test_retry_all_runs_in_chunks_and_includes_entry_with_empty_envelope(
    directory, fast_polling, cli, monkeypatch
):
    monkeypatch.setattr(entry_command, "_WRITES_PER_CHUNK", 1)
    with InboxStore(directory) as inbox:
        inbox.add(InboxEntry("empty", {}, state="started"))
        inbox.fail("empty")
        assert cli("retry", "--all") == "events retried: 3\n"


@pytest.mark.parametrize("state", ["accepted", "started", "waiting"])
def test_set_state_cannot_reopen_an_erased_entry(optional_owner, cli, directory, state):
    cli("set-state", "erased", state, status=1, error="as after erase")
    assert read_states(directory) == INITIAL_STATES


@pytest.mark.parametrize("overtake_parked", [False, True])
@pytest.mark.parametrize("selection", ["--all", "ids"])
def test_entries_retried_in_chunks_are_handled_in_run_order(
    open_inbox, make_workers, fast_polling, cli, monkeypatch, overtake_parked, selection
):
    monkeypatch.setattr(entry_command, "_WRITES_PER_CHUNK", 2)
    event_ids = [f"{run_id}{seq}" for seq in (3, 0, 5, 1, 4, 2) for run_id in "ab"]
    seqs_by_run = {"a": [], "b": [], None: []}
    with open_inbox() as inbox:
        for event_id in event_ids:
            inbox.add(make_entry(event_id, run_id=event_id[0], seq=int(event_id[1]), state="started"))
            inbox.fail(event_id)
    inbox = open_inbox(overtake_parked=overtake_parked)
    with make_workers(inbox, lambda entry: seqs_by_run[entry.run_id].append(entry.seq), retries=0):
        cli("retry", *(event_ids if selection == "ids" else ["--all"]))
        wait_until(lambda: not inbox.in_states("accepted", "started"))
    assert seqs_by_run["a"] == seqs_by_run["b"] == list(range(6))


def test_retry_all_skips_entry_that_its_handler_set_to_waiting(open_inbox, make_workers, fast_polling, cli):
    def handle_entry(entry):
        if entry.event_id == "approval":
            assert entry.failures
            inbox.set_state("approval", "waiting")

    inbox = open_inbox()
    with make_workers(inbox, handle_entry, retries=1, backoff=lambda *failure: timedelta(0)):
        inbox.accept(make_entry("approval"))
        wait_until(lambda: inbox.get("approval").state == "waiting")
        assert cli("retry", "--all", "--json") == {"retried": ["failed-1", "failed-2"]}


def test_requeued_event_does_not_run_concurrently_with_its_handler(
    open_inbox, make_workers, fast_polling, cli
):
    inbox, handled_ids, release_event = open_inbox(), [], threading.Event()

    def handle_entry(entry):
        handled_ids.append(entry.event_id)
        release_event.wait(30)

    with make_workers(inbox, handle_entry, retries=0):
        cli("retry", "completed")
        wait_until(lambda: handled_ids)
        cli("set-state", "completed", "accepted")
        assert inbox.accept(make_entry("completed")).state == "accepted"
        release_event.set()
        wait_until(lambda: inbox.get("completed").state == "closed")
    assert handled_ids == ["completed", "completed"]


def test_set_state_rejects_requeue_of_manually_started_entry(directory, fast_polling, cli):
    with InboxStore(directory) as inbox:
        cli("retry", "completed")
        assert inbox.start_next().event_id == "completed"
        cli("set-state", "completed", "accepted", status=1, error="twice concurrently")
        cli("set-state", "completed", "waiting")
        cli("retry", "completed")
        assert inbox.start_next().event_id == "completed"


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff{",
        b"[]",
        b'{"command":"prune"}',
        *(pytest.param(kind, marks=needs_posix) for kind in ("symlink", "world-writable")),
    ],
)
def test_invalid_request_file_is_deleted_and_later_requests_succeed(directory, fast_polling, cli, content):
    request_path, temporary_path = directory / "request.json", directory / "temporary"
    with InboxStore(directory) as inbox:
        write_private(temporary_path, content if isinstance(content, bytes) else b"{}")
        if content == "world-writable":
            temporary_path.chmod(0o666)
        request_path.symlink_to(temporary_path) if content == "symlink" else temporary_path.rename(
            request_path
        )
        wait_until(lambda: not request_path.exists())
        cli("retry", "completed")
        assert inbox.get("completed").state == "accepted"


def test_owner_rejects_request_with_unknown_field(directory, fast_polling, cli, monkeypatch):
    request_fields = client.Request("erase", ["completed"])._asdict() | {"dry_run": True}
    monkeypatch.setattr(client.Request, "encode", lambda self: json.dumps(request_fields).encode())
    with InboxStore(directory):
        cli("erase", "completed", status=1, error="cannot read the request")
    assert read_entry_files(directory)["completed"]["envelope"]


def test_command_ignores_stale_response_of_killed_command(directory, fast_polling, cli):
    with InboxStore(directory):
        write_private(directory / "request.answer", b'{"changed":["stale"],"passed_over":[]}')
        assert cli("retry", "completed", "--json") == {"retried": ["completed"]}


@pytest.mark.slow
def test_concurrent_commands_wake_the_workers_of_the_owner_process(start_owner, start_command):
    owner, event_ids = start_owner(), ["failed-1", "failed-2", "completed"]
    assert [process.wait(60) for process in [start_command("retry", event_id) for event_id in event_ids]] == [
        0,
        0,
        0,
    ]
    assert sorted(owner.stdout.readline().split()[1] for _ in event_ids) == sorted(event_ids)


def test_concurrent_commands_succeed_without_an_owner_process(start_command, directory):
    event_ids = ["failed-1", "failed-2", "completed"]
    assert [process.wait(60) for process in [start_command("retry", event_id) for event_id in event_ids]] == [
        0,
        0,
        0,
    ]
    assert read_states(directory) == INITIAL_STATES | dict.fromkeys(event_ids, "accepted")


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("termination", ["timeout", "SIGINT", "SIGKILL"])
def test_abandoned_request_is_not_applied_when_suspended_owner_resumes(
    start_owner, start_command, cli, directory, monkeypatch, termination
):
    owner = start_owner()
    owner.send_signal(signal.SIGSTOP)
    if termination == "timeout":
        with monkeypatch.context() as patch:
            patch.setattr(client, "_CLAIM_TIMEOUT_S", 0.1)
            cli("retry", "completed", status=1, error="Nothing was changed")
    else:
        command_process = start_command("retry", "completed")
        wait_until((directory / "request.json").exists)
        command_process.send_signal(getattr(signal, termination))
        assert command_process.wait(60) != 0
    owner.send_signal(signal.SIGCONT)
    wait_until(lambda: not (directory / "request.json").exists())
    cli("retry", "failed-1")
    assert owner.stdout.readline() == "ran failed-1\n"


def test_command_executes_request_if_owner_dies_before_claiming_it(start_owner, start_command, directory):
    owner = start_owner("_load_state", "inbox.lock", expected_line="stalled")
    command_process = start_command("retry", "completed")
    wait_until((directory / "request.json").exists)
    owner.kill()
    assert command_process.wait(60) == 0
    assert read_states(directory) == INITIAL_STATES | {"completed": "accepted"}


def test_starting_owner_responds_once_its_store_is_open(start_owner, start_command, directory):
    owner = start_owner("_load_state", "inbox.lock", expected_line="stalled")
    command_process = start_command("erase", "completed")
    wait_until((directory / "request.json").exists)
    print(file=owner.stdin, flush=True)
    assert command_process.wait(60) == 0
    assert read_entry_files(directory)["completed"]["envelope"] == {}


@pytest.mark.slow
def test_request_claimed_by_killed_owner_is_not_applied_by_next_owner(start_owner, start_command, cli):
    owner = start_owner("commit", "request.taken")
    command_process = start_command("retry", "completed")
    assert owner.stdout.readline() == "stalled\n"
    owner.kill()
    [error_line] = command_process.stderr.read().splitlines()
    assert command_process.wait(60) == 1 and "will not be resumed" in error_line
    next_owner = start_owner()
    cli("retry", "failed-1")
    assert next_owner.stdout.readline() == "ran failed-1\n"


@pytest.mark.slow
def test_command_waits_beyond_claim_timeout_once_request_is_claimed(start_owner, cli, monkeypatch):
    owner = start_owner("commit", "request.taken")
    monkeypatch.setattr(client, "_CLAIM_TIMEOUT_S", 2)
    monkeypatch.setattr(
        "inboxstore._cli.changes.print_error", lambda message: print(file=owner.stdin, flush=True)
    )
    assert cli("retry", "completed") == "events retried: 1\n"


def test_retry_all_skips_entry_closed_between_chunks(directory, monkeypatch):
    monkeypatch.setattr(entry_command, "_WRITES_PER_CHUNK", 1)
    store = SimulatedStore(InboxEngine(directory, None, False, time.time))
    [retry_job] = store.run(
        Job(execute_request(AdminInterface(store.engine), client.Request("retry", selection=Selection()), id))
    )
    [remaining_id] = [
        event_id for event_id in ("failed-1", "failed-2") if read_states(directory)[event_id] == "waiting"
    ]
    batch = store.engine.begin_batch()
    batch.run_write(operations.set_state(remaining_id, "closed", None))
    store.engine.commit(batch)
    store.close()
    assert (
        read_states(directory)[remaining_id] == "closed" and len(retry_job.get_result()["passed_over"]) == 1
    )


def test_write_error_reports_the_count_of_changed_events(optional_owner, cli, directory, monkeypatch):
    def move_or_fail(handle, name, new_name, original_move=system.DirectoryHandle.move):
        if new_name == get_entry_path(directory, "completed").name:
            raise make_os_error(errno.ENOSPC)
        original_move(handle, name, new_name)

    monkeypatch.setattr(system.DirectoryHandle, "move", move_or_fail)
    cli("retry", "completed", "failed-1", status=1, error="1 of 2 events were changed")


def test_failed_deletion_of_claimed_request_does_not_block_later_requests(
    directory, fast_polling, cli, monkeypatch
):
    def fail_first_removal(handle, name, original_remove=system.DirectoryHandle.remove):
        if name == "request.taken" and next(attempt_counter) == 0:
            raise make_os_error(errno.EACCES)
        return original_remove(handle, name)

    attempt_counter = itertools.count()
    monkeypatch.setattr(system.DirectoryHandle, "remove", fail_first_removal)
    with InboxStore(directory):
        for event_id in "completed", "failed-1":
            assert cli("retry", event_id) == "events retried: 1\n"


@needs_posix
def test_resume_with_fix_permissions_ends_the_pause(directory, cli):
    with InboxStore(directory) as inbox:
        inbox.pause()
    (directory / "inbox.paused").chmod(0o660)
    cli("resume", "--fix-permissions")
    assert not (directory / "inbox.paused").exists()


def test_error_response_of_release_4_is_decoded():
    error = decode_error({"error": "unsupported"})
    assert (type(error), str(error)) == (InboxError, "unsupported")
