"""The status file, through which other processes read the workers' status."""

import errno
import os
import signal
import time
from dataclasses import replace

import pytest

from inboxstore import InboxClient, InboxStore, StoreFailedError, Workers, WorkersStatus
from inboxstore._fs import system
from inboxstore._liveness import status_file
from simulated_disk import make_os_error
from support import (
    FLUSHES,
    WorkerProcess,
    build_python_command,
    invalidate_lock_file,
    make_entry,
    needs_posix,
    wait_until,
)

IDLE_STATUS = WorkersStatus(None, False, 0, 0, 0, 0, 0, 0)
UNWRITABLE_STATUS = replace(
    IDLE_STATUS, storage_error="the workers cannot write inbox.status: the disk may be full"
)
OWNER_SOURCE = """
    import sys, time, inboxstore
    with inboxstore.InboxStore(sys.argv[1]) as inbox:
        inbox.accept(inboxstore.InboxEntry("a", {}))
        with inboxstore.Workers(inbox, lambda entry: time.sleep(60), retries=0):
            print("ready", flush=True)
            time.sleep(60)
"""


@pytest.fixture
def client(directory):
    return InboxClient(directory)


@pytest.fixture
def owner_process(directory, client):
    with WorkerProcess(build_python_command(OWNER_SOURCE, directory)) as process:
        try:
            process.read_until("ready")
            wait_until(lambda: client.status().running)
            yield process
        finally:
            process.kill()


@pytest.fixture
def simulate_full_disk(monkeypatch):
    def raise_disk_full(*arguments):
        raise make_os_error(errno.ENOSPC)

    return lambda: monkeypatch.setattr(system, "write_at", raise_disk_full)


@pytest.mark.slow
def test_client_status_tracks_owner_and_workers_from_open_to_close(
    open_inbox, make_workers, client, cli, release_event
):
    with open_inbox() as inbox:
        assert f"process {os.getpid()} has the inbox open, but no workers" in client.status().problem
        with make_workers(inbox, lambda entry: release_event.wait(60), retries=0, count=1) as worker_pool:
            assert client.status() == IDLE_STATUS and cli("status", "--json") == vars(IDLE_STATUS)
            inbox.accept_many([make_entry("a", run_id=1), make_entry("b", run_id=1), make_entry("c")])
            wait_until(lambda: client.status().longest_running_s)
            assert replace(client.status(), longest_running_s=0) == replace(
                IDLE_STATUS, running=1, ready=1, held=1
            )
            inbox.pause()
            assert client.status().paused and "yes" in cli("status")
            worker_pool.stop()
            wait_until(lambda: client.status().problem == "the workers have stopped")
            release_event.set()
        assert "no workers" in cli("status", status=1)
    assert "no process" in cli("status", "--json", status=1)["problem"] and client.status().paused


def test_missing_directory_sets_problem(cli):
    assert "does not exist" in cli("status", "--json", status=1)["problem"]


def test_problem_is_set_when_all_handlers_are_overdue(directory, client, release_event):
    with InboxStore(directory) as inbox:
        inbox.accept_many(map(make_entry, "ab"))
        with Workers(inbox, lambda entry: release_event.wait(60), retries=0, count=1, timeout=0.01):
            wait_until(lambda: "all workers are blocked" in (client.status().problem or ""))
            release_event.set()


def test_store_failure_is_reported_immediately(directory, client, monkeypatch):
    with InboxStore(directory) as inbox, pytest.raises(StoreFailedError), Workers(inbox, id, retries=0):
        with monkeypatch.context() as patch, pytest.raises(StoreFailedError):
            invalidate_lock_file(directory, patch)
            inbox.accept(make_entry("a"))
        problem = client.status().problem
    assert "has failed, because" in problem


def test_closing_store_with_running_workers_reports_no_owner_process(directory, client):
    with InboxStore(directory) as inbox, Workers(inbox, id, retries=0):
        inbox.close()
        assert "no process" in client.status().problem


@pytest.mark.slow
def test_status_record_of_previous_owner_process_is_ignored(
    owner_process, directory, client, monkeypatch, simulate_full_disk
):
    def record_status_after_lock(directory, file_name):
        if file_name == "inbox.status":
            observed_statuses.append(client.status())

    owner_process.kill()
    owner_process.finish()
    wait_until(lambda: "no process" in client.status().problem)
    observed_statuses = []
    monkeypatch.setattr("inboxstore._fs.lock._check_lock_is_exclusive", record_status_after_lock)
    with InboxStore(directory) as inbox:
        assert "no workers" in client.status().problem
        simulate_full_disk()
        with Workers(inbox, id, retries=0):
            assert [*observed_statuses, client.status()] == [UNWRITABLE_STATUS] * 2


@pytest.mark.slow
@needs_posix
def test_suspended_owner_process_sets_problem_until_resumed(owner_process, client, monkeypatch):
    monkeypatch.setattr(status_file, "_HEARTBEAT_TIMEOUT_S", 1.5)
    owner_process.send_signal(signal.SIGSTOP)
    wait_until(lambda: "no heartbeat" in (client.status().problem or ""))
    owner_process.send_signal(signal.SIGCONT)
    wait_until(lambda: not client.status().problem)


@pytest.mark.slow
def test_unwritable_status_record_sets_storage_error_and_masks_no_problem(
    directory, client, simulate_full_disk, monkeypatch, release_event
):
    monkeypatch.setattr(status_file, "_MAX_RECORD_LAG_S", 0.2)
    with (
        InboxStore(directory) as inbox,
        Workers(inbox, lambda entry: release_event.wait(60), retries=0) as workers,
    ):
        inbox.accept(make_entry("a"))
        wait_until(lambda: client.status().running)
        simulate_full_disk()
        wait_until(lambda: client.status() == UNWRITABLE_STATUS)
        workers.stop()
        wait_until(lambda: client.status().problem)
        release_event.set()


@pytest.mark.slow
def test_torn_status_record_is_reread(owner_process, client, monkeypatch):
    def read_torn_once(fd, size, offset, original_read_at=system.read_at):
        read_results.append(original_read_at(fd, size, offset))
        return (
            read_results[-1].replace(b"false,1,", b"false,7,") if len(read_results) == 1 else read_results[-1]
        )

    read_results = []
    monkeypatch.setattr(system, "read_at", read_torn_once)
    assert client.status().running == 1 and len(read_results) >= 2


@pytest.mark.slow
def test_idle_workers_write_heartbeats_with_system_clock_and_no_flush(
    inbox, make_workers, directory, monkeypatch
):
    status_path = directory / "inbox.status"
    flush_calls = []
    with make_workers(inbox, id, retries=0), monkeypatch.context() as patch:
        for target in FLUSHES:
            patch.setattr(*target, flush_calls.append)
        initial_mtime = status_path.stat().st_mtime
        wait_until(lambda: status_path.stat().st_mtime > initial_mtime)
        assert abs(status_path.stat().st_mtime - time.time()) < 60 and not flush_calls


def test_workers_run_and_log_reason_if_status_file_is_unusable(
    inbox, make_workers, directory, client, caplog
):
    (directory / "inbox.status").mkdir()
    with make_workers(inbox, id, retries=0) as worker_pool:
        inbox.accept(make_entry("a"))
        worker_pool.drain()
        assert inbox.get("a").state == "closed" and "cannot be read" in client.status().problem
    assert caplog.text.count("health checks report no workers") == 1


@pytest.mark.slow
@needs_posix
def test_deleted_status_file_is_recreated(inbox, make_workers, directory, client):
    with make_workers(inbox, id, retries=0):
        (directory / "inbox.status").unlink()
        wait_until(lambda: client.status() == IDLE_STATUS)
