"""Workers in subprocesses that crash, are killed, or have disk write errors."""

import sys
from collections import Counter

import pytest

from inboxstore import InboxEntry, InboxStore
from support import ROOT, WorkerProcess, needs_posix, read_entry_files, read_states, wait_until


@pytest.fixture(params=["blocking", "asyncio"])
def start_process(request, directory):
    processes = []

    def start_process(retries, max_file_size=None):
        command = [
            sys.executable,
            ROOT / "tests/workers/worker_process.py",
            request.param,
            directory,
            str(retries),
            str(max_file_size or 0),
        ]
        processes.append(WorkerProcess(command))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


def populate_inbox(directory, envelopes_by_id):
    with InboxStore(directory) as inbox:
        inbox.accept_many(InboxEntry(event_id, envelope) for event_id, envelope in envelopes_by_id.items())


def is_idle(directory):
    return set(read_states(directory).values()) <= {"closed", "waiting"}


@pytest.mark.parametrize("retries", [2, 100])
@pytest.mark.sweep
@pytest.mark.slow
def test_only_poison_event_is_parked_after_three_crashes(start_process, directory, retries):
    slow_envelope = {"duration_s": 0.3}
    populate_inbox(
        directory,
        {
            "slow-1": slow_envelope,
            "poison": {"duration_s": 0.05, "action": "crash"},
            "slow-2": slow_envelope,
            "quick": {},
        },
    )
    assert [start_process(retries).finish() for _ in range(3)] == [9, 9, 9]
    final_process = start_process(retries)
    wait_until(lambda: is_idle(directory))
    final_process.stop()
    assert read_states(directory) == {
        "slow-1": "closed",
        "poison": "waiting",
        "slow-2": "closed",
        "quick": "closed",
    }
    assert read_entry_files(directory)["poison"]["failure"]["count"] == 3


@pytest.mark.parametrize("retries", [0, 5])
@pytest.mark.sweep
@pytest.mark.slow
def test_sigkill_loses_no_event_and_repeats_none_without_retries(start_process, directory, retries):
    populate_inbox(directory, {index: {"duration_s": 0.005} for index in range(300)})
    begin_counts = Counter()
    end_counts = Counter()
    closed_ids = set()
    for kill_after_id in "40", "120", None:
        process = start_process(retries)
        if kill_after_id:
            process.read_until(f"begin {kill_after_id}")
            process.kill()
            process.lines += process.stdout.read().splitlines()
            process.wait()
        else:
            wait_until(lambda: is_idle(directory))
            process.terminate()
            process.finish()
        assert closed_ids.isdisjoint(process.count_calls())
        begin_counts, end_counts = (
            begin_counts + process.count_calls(),
            end_counts + process.count_calls("end"),
        )
        closed_ids = {event_id for event_id, state in read_states(directory).items() if state == "closed"}
        assert closed_ids <= set(end_counts)
    assert (
        len(closed_ids) == 300
        if retries
        else set(begin_counts.values()) == {1} and 280 < len(closed_ids) < 300
    )


@pytest.mark.slow
@needs_posix
def test_handler_interrupted_by_three_deploys_counts_no_failure_and_blocks_no_event(start_process, directory):
    populate_inbox(directory, {"stuck": {"duration_s": 600}})
    for deploy_index in range(3):
        populate_inbox(directory, {f"{deploy_index}-{index}": {} for index in range(20)})
        process = start_process(40)
        process.read_until("begin stuck")
        expected_counts = {"started": 1, "closed": 20 * (deploy_index + 1)}
        wait_until(lambda: Counter(read_states(directory).values()) == expected_counts)  # noqa: B023
        assert process.stop() == 0 and "no failure counted: ['stuck']" in process.errors
        assert (
            read_entry_files(directory)["stuck"]["state"] == "accepted"
            and "failure" not in read_entry_files(directory)["stuck"]
        )


@pytest.mark.slow
def test_consecutive_poison_events_park_no_healthy_event(start_process, directory):
    poison_envelope = {"duration_s": 0.02, "action": "crash"}
    healthy_envelope = {"duration_s": 0.1}
    populate_inbox(
        directory,
        {
            f"{id_prefix}-{index}": envelope
            for index in range(3)
            for id_prefix, envelope in [("good", healthy_envelope), ("bad", poison_envelope)]
        },
    )
    call_counts = Counter()
    while not is_idle(directory):
        process = start_process(100)
        wait_until(lambda: process.poll() is not None or is_idle(directory))  # noqa: B023
        process.kill()
        process.finish()
        call_counts += process.count_calls()
    assert read_states(directory) == {
        f"{id_prefix}-{index}": state
        for index in range(3)
        for id_prefix, state in [("good", "closed"), ("bad", "waiting")]
    }
    assert max(call_counts[f"bad-{index}"] for index in range(3)) == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_entries_whose_start_cannot_be_written_block_no_other_entries(start_process, directory):
    import resource

    large_envelopes = {f"large-{index}": {"padding": "x" * 5000} for index in range(12)}
    populate_inbox(directory, large_envelopes | {f"small-{index}": {} for index in range(12)})
    process = start_process(5, max_file_size=2000)
    wait_until(lambda: Counter(read_states(directory).values()) == {"accepted": 12, "closed": 12})
    assert "cannot start event 'large-0'" in process.stderr.readline()
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE))
    wait_until(lambda: set(read_states(directory).values()) == {"closed"})
    process.terminate()
    assert process.finish() == 0 and set(process.count_calls().values()) == {1}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_outcome_write_is_retried_after_disk_full_error(start_process, directory):
    import resource

    populate_inbox(directory, {"a": {"action": "fill the disk"}})
    process = start_process(5)
    assert "and will retry" in process.stderr.readline()
    assert read_states(directory) == {"a": "started"}
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE))
    wait_until(lambda: read_states(directory) == {"a": "closed"})
    process.terminate()
    process.finish()
    assert process.count_calls() == {"a": 1}


@needs_posix
def test_failed_store_terminates_process_with_store_failed_error(start_process, directory):
    populate_inbox(directory, {"a": {"action": "delete the lock file"}})
    process = start_process(5)
    assert process.finish() == 1
    assert "inboxstore.StoreFailedError" in process.errors
