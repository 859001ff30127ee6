"""The status reports every stall and every failure of background work."""

import errno
import os
import sys
import time
from datetime import timedelta

import pytest

from inboxstore import InboxClient, InboxEntry, InboxSpool, InboxStore, StoreFailedError, Workers
from inboxstore._base import failure_tracker
from inboxstore._commit.loop import CommitLoop
from inboxstore._fs import system
from inboxstore._inbox import jobs, operations
from inboxstore._inbox.engine import InboxEngine
from inboxstore._storage.names import get_entry_file_name
from inboxstore._workers.policy import ReturnedResult
from simulated_disk import SimulatedDisk, make_os_error
from simulation import PATH, SimulatedPool, create_stores, mount_disk, set_durable_file
from support import FakeClock, make_entry, put_truncated, run_python, wait_until, write_private


@pytest.fixture
def disk():
    with mount_disk(SimulatedDisk()) as disk:
        yield disk


@pytest.fixture
def store(disk, clock):
    store, _ = create_stores(clock)
    store.open()
    yield store
    disk.before_call = lambda *call: None
    store.close()


@pytest.fixture
def advance_seconds(store, monkeypatch):
    """A function that advances the monotonic clock by `seconds`, and retries pending work once per second."""

    def advance_seconds(seconds):
        for _ in range(seconds):
            monotonic.now += 1
            store.run(jobs.create_job(store.engine, lambda barrier: iter(()), ignores_listing_errors=True))

    monotonic = FakeClock(0)
    monkeypatch.setattr(failure_tracker, "monotonic", monotonic)
    return advance_seconds


def fail_writes(disk, error_number, marker=b'"event_id"'):
    def inject_fault(call_name, *arguments):
        if call_name == "write" and marker in arguments[1]:
            raise make_os_error(error_number)

    disk.before_call = inject_fault


def start_workers(store, count=1):
    workers = SimulatedPool(store, retries=0, count=count)
    workers.start()
    return workers


@pytest.mark.parametrize("activity", ["starting events", "writing outcomes", "ingesting spooled files"])
@pytest.mark.parametrize("errno_name", ["EMFILE", "ENFILE", "ENOMEM", "EROFS", "ENOSPC", "EIO"])
def test_persistent_failure_sets_storage_error_and_sets_problem_if_restart_may_help(
    disk, store, advance_seconds, activity, errno_name
):
    workers = start_workers(store)
    error_number = getattr(errno, errno_name)
    if activity == "starting events":
        store.run(jobs.create_pause_job(store.engine), operations.accept(make_entry("a")))
        fail_writes(disk, error_number)
        store.run(jobs.create_resume_job(store.engine))
    elif activity == "writing outcomes":
        store.run(operations.accept(make_entry("a")))
        fail_writes(disk, error_number)
        workers.finish("a", ReturnedResult())
    else:
        InboxSpool(PATH).put(make_entry("a"))
        fail_writes(disk, error_number)
    advance_seconds(29)
    status = workers.pool.get_status()
    assert status.problem is None and os.strerror(error_number) in status.storage_error
    assert status.incoming == (activity == "ingesting spooled files")
    advance_seconds(2)
    problem = workers.pool.get_status().problem
    assert (
        problem is None
        if errno_name in ("ENOSPC", "EIO")
        else problem.startswith(f"{activity} has failed for 3")
    )
    disk.before_call = lambda *call: None
    advance_seconds(2)
    status = workers.pool.get_status()
    assert (status.problem, status.storage_error, status.incoming, workers.started_ids) == (
        None,
        None,
        0,
        ["a"],
    )


def test_one_success_resets_30_second_failure_streak(disk, store, advance_seconds):
    workers = start_workers(store)
    InboxSpool(PATH).put(make_entry("rejected"))
    for index in range(3):
        disk.before_call = lambda *call: None
        InboxSpool(PATH).put(make_entry(index))
        fail_writes(disk, errno.EMFILE, b"rejected")
        advance_seconds(20)
        assert workers.pool.get_status().storage_error and not workers.pool.get_status().problem


def test_erasing_entry_with_failed_start_clears_storage_error(disk, store, advance_seconds):
    workers = start_workers(store)
    fail_writes(disk, errno.EMFILE, b'"started"')
    store.run(
        jobs.create_pause_job(store.engine),
        operations.accept(make_entry("a")),
        jobs.create_resume_job(store.engine),
    )
    advance_seconds(20)
    assert "cannot start event 'a'" in workers.pool.get_status().storage_error
    store.run(operations.erase("a"))
    advance_seconds(20)
    assert (workers.pool.get_status().storage_error, workers.pool.get_status().problem) == (None, None)


@pytest.mark.parametrize("state", ["accepted", "started"])
def test_damaged_entry_file_sets_storage_error(disk, store, advance_seconds, monkeypatch, state):
    monkeypatch.setattr("inboxstore._storage.index._MAX_CACHED_BYTES", 0)
    store.run(operations.add(make_entry("a", state=state)))
    store.engine.manual_starts.clear()  # Simulate a restart.
    set_durable_file(disk, get_entry_file_name("a"), b"{")
    workers = start_workers(store)
    advance_seconds(40)
    assert "is damaged" in workers.pool.get_status().storage_error and not workers.pool.get_status().problem
    store.run(operations.erase("a"))
    assert workers.pool.get_status().storage_error is None


@pytest.mark.parametrize(("size_bytes", "is_problem"), [(100, True), (2**20, False)])
def test_memory_error_sets_problem_only_for_small_file(disk, store, advance_seconds, size_bytes, is_problem):
    def inject_fault(call_name, *arguments):
        if call_name == "read":
            raise MemoryError

    workers = start_workers(store)
    InboxSpool(PATH).put(InboxEntry("a", {"text": "x" * size_bytes}))
    disk.before_call = inject_fault
    advance_seconds(40)
    assert "out of memory" in workers.pool.get_status().storage_error
    assert bool(workers.pool.get_status().problem) == is_problem


def test_failed_start_sets_no_storage_error_during_pause(disk, store):
    workers = start_workers(store)
    fail_writes(disk, errno.ENOSPC, b'"started"')
    store.run(
        jobs.create_pause_job(store.engine),
        operations.accept(make_entry("a")),
        jobs.create_resume_job(store.engine),
    )
    assert workers.pool.get_status().storage_error
    store.run(jobs.create_pause_job(store.engine))
    assert workers.pool.get_status().storage_error is None


@pytest.mark.slow
def test_unresponsive_disk_sets_storage_error(inbox, make_workers, gate, thread_pool, monkeypatch):
    monkeypatch.setattr("inboxstore._liveness.status_file._HEARTBEAT_TIMEOUT_S", 0.1)
    with make_workers(inbox, id, retries=0) as worker_pool:
        gate.close()
        accept_future = thread_pool.submit(inbox.accept, make_entry("a"))
        wait_until(lambda: "has been blocked" in (worker_pool.status().storage_error or ""))
        gate.open()
        wait_until(lambda: accept_future.done() and not worker_pool.status().storage_error)


@pytest.mark.slow
def test_invalid_clock_value_sets_storage_error(inbox, make_workers, clock):
    with make_workers(inbox, id, retries=0) as worker_pool:
        original_time, clock.now = clock.now, -1
        wait_until(lambda: "clock must return" in (worker_pool.status().storage_error or ""))
        clock.now = original_time
        wait_until(lambda: worker_pool.status().storage_error is None)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_NOFILE")
def test_run_exits_after_handler_leaks_all_descriptors(directory):
    source = """
        import contextlib, os, resource, sys
        from inboxstore import InboxEntry, InboxSpool, InboxStore, Workers
        from inboxstore._commit.engine import Engine

        def leak_descriptors(entry):
            with contextlib.suppress(OSError):
                while True:
                    os.dup(0)

        Engine.timing.persistent_failure_threshold_s = 0.3
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        for index in range(5):
            InboxSpool(sys.argv[1]).put(InboxEntry(index, {}))
        sys.stderr = sys.stdout
        try:
            Workers(InboxStore(sys.argv[1]), leak_descriptors, retries=0, count=1, grace=0).run()
        except SystemExit as error:
            print("status", error.code, flush=True)
            os._exit(0)
    """
    output = run_python(source, directory)
    assert "without one success" in output and "Too many open files" in output and "status 1" in output


def test_handler_hanging_long_after_timeout_sets_problem(directory, release_event, timing):
    timing.min_stall_timeout_s = 0.2
    with InboxStore(directory) as inbox:
        inbox.accept_many(make_entry(index, run_id="r") for index in range(5))
        with Workers(
            inbox, lambda entry: release_event.wait(60), retries=1, timeout=0.05, grace=0
        ) as workers:
            wait_until(lambda: workers.status().problem)
            assert "handler of event '0' is still running" in workers.status().problem
            assert workers.status().longest_running_s >= 0.25 and workers.status().held == 4
        with Workers(inbox, id, retries=1) as next_workers:
            assert "handler of event '0'" in next_workers.status().problem
            release_event.set()
            wait_until(lambda: not next_workers.status().problem)


@pytest.mark.parametrize(("timeout_s", "threshold_s"), [(1, 11), (600, 1200)])
def test_stuck_threshold_is_twice_timeout_and_at_least_timeout_plus_10_seconds(
    store, monkeypatch, timeout_s, threshold_s
):
    monotonic = FakeClock(0)
    for module_name in "pool", "status":
        monkeypatch.setattr(f"inboxstore._workers.{module_name}.monotonic", monotonic)
    store.run(operations.accept(make_entry("a")))
    workers = SimulatedPool(store, retries=0, timeout=timeout_s)
    workers.start()
    monotonic.now = threshold_s - 0.1
    assert workers.pool.get_status().problem is None
    monotonic.now = threshold_s
    assert workers.pool.get_status().problem


@pytest.mark.parametrize("origin", ["a poll", "a polled job", "the writer"])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyError(), SystemExit()])
def test_unexpected_background_error_fails_store(directory, monkeypatch, origin, error):
    def raise_pending_error(*arguments):
        if pending_errors:
            raise pending_errors.pop()

    def iter_chunks():
        yield None
        raise_pending_error()

    pending_errors = []
    if origin == "the writer":
        monkeypatch.setattr(CommitLoop, "advance_jobs", raise_pending_error)
    else:
        monkeypatch.setattr(
            InboxEngine, "poll_hints", raise_pending_error if origin == "a poll" else lambda _: iter_chunks()
        )
    with (
        InboxStore(directory) as inbox,
        pytest.raises(StoreFailedError),
        Workers(inbox, id, retries=0) as workers,
    ):
        pending_errors.append(error)
        wait_until(lambda: workers.status().problem and InboxClient(directory).status().problem)
        problems = workers.status().problem, InboxClient(directory).status().problem
        workers.wait()
    assert all(f"unexpected {type(error).__name__}" in problem for problem in problems)
    InboxStore(directory).__enter__().close()  # The failed store has released its lock.


def test_store_continues_if_stale_temporary_file_cannot_be_deleted(
    spool, incoming, directory, monkeypatch, timing
):
    def unlink_or_fail(directory_handle, name, original_unlink=system.DirectoryHandle._unlink):
        if name == ".tmp-stale" and len(failed_unlinks) < 3:
            failed_unlinks.append(name)
            raise make_os_error(errno.EIO)
        original_unlink(directory_handle, name)

    failed_unlinks = []
    spool.put(make_entry("a"))
    write_private(incoming / ".tmp-stale", b"{")
    os.utime(incoming / ".tmp-stale", (time.time() - 3600,) * 2)
    timing.spool_rescan_interval_s = 0
    monkeypatch.setattr(system.DirectoryHandle, "_unlink", unlink_or_fail)
    with InboxStore(directory) as inbox:
        wait_until(lambda: not os.listdir(incoming))
        assert inbox.accept(make_entry("b")) and len(failed_unlinks) == 3


@pytest.mark.slow
def test_status_reports_parked_count_and_age_of_oldest_ready_event(inbox, make_workers, clock, directory):
    inbox.accept_many(
        [
            make_entry("parked", state="started"),
            make_entry("retried", state="started"),
            make_entry("manual-wait", state="waiting"),
        ]
    )
    inbox.fail("parked")
    inbox.fail("retried", retry_in=timedelta(seconds=100))
    inbox.pause()
    with make_workers(inbox, id, retries=1) as worker_pool:
        assert (worker_pool.status().parked, worker_pool.status().oldest_ready_s) == (1, 0)
        clock.now += 130
        inbox.accept(make_entry("new"))
        clock.now += 5
        assert worker_pool.status().oldest_ready_s == 35
        inbox.erase("retried")
        inbox.erase("parked")
        assert (worker_pool.status().parked, worker_pool.status().oldest_ready_s) == (0, 5)
        wait_until(lambda: InboxClient(directory).status() == worker_pool.status())


def test_status_command_without_workers_shows_only_spooled_file_count(spool, cli, tmp_path):
    def read_rows(**options):
        return dict(line.split(None, 1) for line in cli("status", status=1, **options).splitlines())

    spool.put(make_entry("a"))
    put_truncated(spool, make_entry("b"))
    rows = read_rows()
    assert {name for name, value in rows.items() if value != "-"} == {"problem", "paused", "incoming"}
    assert rows["incoming"] == "2" and cli("status", "--json", status=1)["ready"] == 0
    assert read_rows(path=tmp_path / "missing")["incoming"] == "-"


def test_status_record_needs_no_new_disk_space_after_first_start(disk, store):
    def reject_file_growth(call_name, *arguments):
        if call_name == "write" or (
            call_name == "pwrite" and len(arguments[1]) > len(disk.descriptors[arguments[0]].node.data)
        ):
            raise make_os_error(errno.ENOSPC)

    start_workers(store).pool.shut_down()
    store.run()
    for index in range(3):
        InboxSpool(PATH).put(make_entry(index))
    disk.before_call = reject_file_growth
    workers = SimulatedPool(store, retries=0)
    workers.start()
    status = InboxClient(PATH).status()
    assert (status.problem, status.incoming) == (None, 3) and "No space left" in status.storage_error


def test_unresponsive_disk_takes_precedence_over_damaged_spooled_file(
    spool, open_inbox, make_workers, gate, thread_pool, monkeypatch
):
    monkeypatch.setattr("inboxstore._liveness.status_file._HEARTBEAT_TIMEOUT_S", 0.1)
    put_truncated(spool, make_entry("damaged"))
    inbox = open_inbox()
    with make_workers(inbox, id, retries=0) as worker_pool:
        wait_until(lambda: "cannot be read" in (worker_pool.status().storage_error or ""))
        gate.close()
        thread_pool.submit(inbox.accept, make_entry("a"))
        wait_until(lambda: "has been blocked" in (worker_pool.status().storage_error or ""))
        gate.open()


def test_status_reports_the_current_clock_error(directory, clock):
    with InboxStore(directory, clock=clock) as inbox:
        inbox.accept(make_entry("a"))
        worker_pool = Workers(inbox, id, retries=0)
        original_time, clock.now = clock.now, -1
        assert "clock must return" in worker_pool.status().storage_error
        clock.now = original_time
        assert worker_pool.status().storage_error is None
