"""`run()`, and handlers that fork or outlive their workers. Each test needs a separate process."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from inboxstore import InboxEntry, InboxStore, InvalidInputError, Workers
from support import (
    ROOT,
    WorkerProcess,
    build_python_command,
    make_entry,
    needs_posix,
    read_entry_files,
    read_states,
    run_python,
    wait_until,
    wait_until_idle,
)


@pytest.fixture(params=["blocking", "asyncio", "plain"])
def interface(request):
    return request.param


@pytest.fixture
def spawn_process():
    with ExitStack() as exit_stack:

        def spawn_process(command):
            process = exit_stack.enter_context(WorkerProcess(command))
            exit_stack.callback(process.kill)
            return process

        yield spawn_process


@pytest.fixture
def start_process(interface, directory, spawn_process):
    def start_process(retries=8, **options):
        script_path = ROOT / "tests/workers/running_process.py"
        options_json = json.dumps(options | {"retries": retries})
        return spawn_process(
            [
                sys.executable,
                "-W",
                "ignore::DeprecationWarning",
                script_path,
                interface,
                directory,
                options_json,
            ]
        )

    return start_process


@pytest.fixture
def gate_file(tmp_path):
    """The path of a file. Handlers block on an executor thread until the file exists."""
    return tmp_path / "gate"


def populate_inbox(directory, *entries):
    with InboxStore(directory) as inbox:
        inbox.accept_many(entries)


def make_action_entry(event_id, action, **fields):
    return InboxEntry(event_id, {"action": action}, **fields)


def make_blocking_entry(event_id, gate_file, **fields):
    return InboxEntry(event_id, {"gate_file": str(gate_file)}, **fields)


@pytest.mark.parametrize(
    ("action", "exit_code"), [("stop", 0), pytest.param("delete the lock file", 1, marks=needs_posix)]
)
def test_exit_code_distinguishes_stop_from_store_failure(start_process, directory, action, exit_code):
    populate_inbox(directory, make_action_entry("a", action))
    process = start_process()
    assert process.finish() == exit_code and "Traceback" not in process.errors
    assert process.errors.count("will exit with status 1") == exit_code


def test_run_requires_main_thread_and_restores_signal_handlers_after_failed_start(directory, thread_pool):
    original_handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with InboxStore(directory) as inbox, Workers(inbox, id, retries=0):
        second_workers = Workers(inbox, id, retries=0)
        assert "main thread" in str(thread_pool.submit(second_workers.run).exception())
        with pytest.raises(InvalidInputError, match="already has running workers"):
            second_workers.run()
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == original_handlers


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("first_signal", ["SIGTERM", "SIGINT"])
def test_repeated_sigterm_is_ignored_until_process_exits(start_process, directory, gate_file, first_signal):
    populate_inbox(directory, InboxEntry("a", {"gate_file": str(gate_file), "action": "exit slowly"}))
    process = start_process()
    process.read_until("begin a")
    process.send_signal(getattr(signal, first_signal))
    for _ in range(10):
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.02)
        process.terminate()
    gate_file.touch()
    wait_until(lambda: process.terminate() or process.poll() is not None)
    assert process.finish() == 0 and read_states(directory) == {"a": "closed"} and "exiting" in process.lines


@pytest.mark.slow
@needs_posix
def test_second_sigint_ends_grace_period_and_exit_is_forced(start_process, directory, gate_file):
    populate_inbox(
        directory,
        make_action_entry("first", "print", run_id="r"),
        make_blocking_entry("a", gate_file, run_id="r"),
    )
    process = start_process(grace=600, exit_timeout_s=0.2)
    process.read_until("begin a")
    process.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    process.send_signal(signal.SIGINT)
    assert process.finish() == 0 and "buffered" in process.lines
    assert (
        read_entry_files(directory)["a"]["state"] == "accepted"
        and "failure" not in read_entry_files(directory)["a"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["blocking", "plain"])
def test_restart_counts_hanging_events_as_failures_and_lets_healthy_event_run(
    start_process, directory, gate_file
):
    populate_inbox(
        directory,
        *(make_blocking_entry(index, gate_file) for index in range(8)),
        make_action_entry("healthy", "stop"),
    )
    process = start_process(timeout=0.1, grace=0, exit_timeout_s=0.2)
    assert (
        process.finish() == 1
        and "needs a restart and will exit with status 1: all workers are blocked" in process.errors
    )
    failures = [
        entry_fields.get("failure")
        for entry_fields in map(read_entry_files(directory).get, map(str, range(8)))
    ]
    assert {(failure["count"], failure["error"], failure["due_us"] > 0) for failure in failures} == {
        (1, "TimeoutError", True)
    }
    start_process(grace=0.5, exit_timeout_s=0.2).finish()
    assert read_states(directory)["healthy"] == "closed"


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["asyncio"])
@pytest.mark.parametrize("exit_cause", ["overdue", pytest.param("SIGTERM", marks=needs_posix)])
def test_run_exits_although_handler_blocks_event_loop(start_process, directory, gate_file, exit_cause):
    populate_inbox(
        directory, *(make_blocking_entry(index, gate_file, type="own executor") for index in range(2))
    )
    process = start_process(
        count=1, grace=0, stuck_timeout_s=0.3, timeout=0.1 if exit_cause == "overdue" else None
    )
    process.read_until("begin 0")
    if exit_cause == "SIGTERM":
        process.terminate()
    assert process.finish() == (exit_cause == "overdue") and "shutdown timed out" in process.errors
    assert read_states(directory) == {"0": "accepted", "1": "accepted"}
    assert ("failure" in read_entry_files(directory)["0"]) == (exit_cause == "overdue")


@pytest.mark.slow
@needs_posix
def test_sigterm_cancels_wait_for_lock(start_process, directory):
    with InboxStore(directory):
        process = start_process()
        assert "waiting up to 60 s" in process.stderr.readline()
        process.terminate()
        assert process.wait(30) == 0


@pytest.mark.slow
@needs_posix
def test_next_process_waits_for_orphaned_handler(start_process, directory, gate_file):
    populate_inbox(
        directory,
        make_blocking_entry("v1", gate_file, run_id="r"),
        make_action_entry("v2", "stop", run_id="r"),
    )
    old_process = start_process(grace=0, exit_timeout_s=600)
    old_process.read_until("begin v1")
    new_process = start_process()
    assert "waiting up to 60 s" in new_process.stderr.readline()
    old_process.terminate()
    assert f"process {old_process.pid} still runs orphaned handlers" in new_process.stderr.readline()
    with pytest.raises(subprocess.TimeoutExpired):
        new_process.wait(0.3)
    assert read_states(directory) == {"v1": "accepted", "v2": "accepted"}
    gate_file.touch()
    assert (old_process.finish(), new_process.finish()) == (0, 0)
    assert old_process.lines + new_process.lines == ["begin v1", "end v1"] * 2 + ["begin v2", "end v2"]


@pytest.mark.slow
def test_previous_process_blocks_starts_only_until_its_orphaned_handler_returns(
    spawn_process, directory, gate_file, open_inbox, make_workers, clock
):
    source = """
        import os, sys, threading, time
        from inboxstore import InboxStore, Workers

        def handle_entry(entry):
            handler_started.set()
            while not os.path.exists(sys.argv[2]):
                time.sleep(0.005)

        handler_started = threading.Event()
        with InboxStore(sys.argv[1]) as inbox, Workers(inbox, handle_entry, retries=1, grace=0):
            handler_started.wait()
        print("closed", flush=True)
        time.sleep(600)
    """
    populate_inbox(directory, make_entry("a"))
    old_process = spawn_process(build_python_command(source, directory, gate_file))
    old_process.read_until("closed")
    inbox = open_inbox()
    assert inbox.start_next() is None
    with make_workers(inbox, id, retries=1) as worker_pool:
        clock.now += 599
        with pytest.raises(TimeoutError, match="are due but cannot start"):
            worker_pool.drain(timeout=0.2)
        assert worker_pool.status().problem is None
        clock.now += 1
        wait_until(lambda: worker_pool.status().problem)
        assert "still runs orphaned handlers" in worker_pool.status().problem
        gate_file.touch()
        wait_until_idle(inbox)
        assert worker_pool.status().problem is None and old_process.poll() is None


@pytest.mark.slow
@needs_posix
def test_forked_child_restores_original_signal_handlers_immediately(start_process, directory):
    populate_inbox(
        directory,
        *(make_action_entry(index, "signal a child") for index in range(10)),
        *(make_action_entry(index, "use a process pool") for index in range(10, 20)),
    )
    process = start_process(count=1)
    wait_until(lambda: set(read_states(directory).values()) == {"closed"})
    process.terminate()
    assert process.finish() == 0 and process.count_calls("child") == {str(-signal.SIGTERM): 10}


@pytest.mark.slow
@needs_posix
def test_forked_child_exits_when_handler_returns_or_raises(start_process, directory):
    populate_inbox(
        directory,
        *(
            make_action_entry(exit_method, "fork", type=exit_method)
            for exit_method in ("exit", "exec", "return")
        ),
        *map(make_entry, range(30)),
    )
    process = start_process(retries=0, count=1)
    wait_until(lambda: set(read_states(directory).values()) == {"closed"})
    process.terminate()
    assert (
        process.finish() == 0
        and set(process.count_calls().values()) == {1}
        and not process.count_calls("hook")
    )
    assert process.count_calls("child") == {"7": 1, "1": 1, "0": 1}


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("class_prefix", ["", "Async"])
def test_run_closes_inbox_only_if_run_opened_it(directory, class_prefix, is_open):
    source = """
        import asyncio, sys, inboxstore
        directory, prefix, is_open = sys.argv[1:]
        get_result = asyncio.run if prefix else lambda result: result
        inbox = getattr(inboxstore, f"{prefix}InboxStore")(directory)
        workers = getattr(inboxstore, f"{prefix}Workers")(inbox, lambda entry: workers.stop(), retries=0)
        if is_open == "True":
            get_result(inbox.counts())
        try:
            get_result(workers.run())
        finally:
            print(inboxstore.InboxClient(directory).status().problem)
    """
    populate_inbox(directory, make_entry("a"))
    assert run_python(source, directory, class_prefix, is_open).startswith(
        "process" if is_open else "no process"
    )


@pytest.mark.slow
def test_run_exits_if_handler_blocks_event_loop_during_startup(directory):
    source = """
        import asyncio, sys, time
        from inboxstore import AsyncInboxStore, AsyncWorkers
        from inboxstore._workers.supervisor import main_loop

        async def handle_entry(entry):
            workers.stop()
            time.sleep(600)

        main_loop._SHUTDOWN_TIMEOUT_S = 0.1
        workers = AsyncWorkers(AsyncInboxStore(sys.argv[1]), handle_entry, retries=1, grace=0)
        asyncio.run(workers.run())
    """
    populate_inbox(directory, make_entry("a"))
    assert run_python(source, directory) == "" and read_states(directory) == {"a": "accepted"}
