"""Simulates a power cut before every system call, and checks that omitting any flush fails a test."""

import ast
import errno
import math
import random
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import inboxstore
from inboxstore import InboxSpool
from inboxstore._admin.repair import repair_store
from inboxstore._cli.changes import run_backup
from inboxstore._inbox import jobs, operations
from inboxstore._jti import operations as jti_operations
from inboxstore._storage.names import get_entry_file_name
from inboxstore._workers.policy import DeferredResult, RaisedResult, ReturnedResult
from simulated_disk import SYSTEMS, DirectoryNode, SimulatedDisk, make_os_error
from simulation import (
    PATH,
    SimulatedPool,
    create_stores,
    dump_state,
    find_lost_keys,
    mount_disk,
    recover_state,
    set_durable_file,
)
from support import UNTIL_MS, FakeClock, make_entry, make_token_entry, needs_posix

# A workload is a generator that yields after each step, which then counts as acknowledged. A failed step
# yields a dict of the state that it tried to write, which may survive a power cut during that step.


def run_inbox_writes(inbox, jti_store, clock, disk):
    yield inbox.open()
    yield inbox.run(operations.add(make_token_entry("a", "one", 1)))
    yield inbox.run(operations.accept(make_token_entry("a", "two", 2)))
    yield inbox.run(operations.redelivered("a", None, None, None))
    yield inbox.run(operations.replace_token("a", "three", 3, "j", None))
    yield inbox.run(operations.start_next(0, False))
    yield inbox.run(operations.set_state("a", "closed", "started"))
    yield jti_store.open()


def run_mixed_batches_and_pruning(inbox, jti_store, clock, disk):
    yield inbox.open()
    yield inbox.run(*operations.accept_many([make_entry(event_id, state="closed") for event_id in "abcd"]))
    clock.now += 60
    yield inbox.run(
        operations.add(make_entry("e")),
        operations.add(make_entry("e")),
        operations.start_next(0, False),
        operations.accept(make_entry("a")),
    )
    clock.now += 60
    # Retention prunes "c" and "d" in this batch.
    yield inbox.run(operations.accept(make_entry("b")), operations.set_state("e", "closed", None))
    yield inbox.run(jobs.create_prune_job(inbox.engine, timedelta(0)))
    yield inbox.run(operations.accept(make_entry("a")))


def save_and_invalidate_hints(inbox, jti_store, clock, disk):
    yield inbox.open()
    yield inbox.run(*operations.accept_many([make_entry(event_id, state="closed") for event_id in "abcde"]))
    yield inbox.engine.prepare_close()
    yield inbox.run(operations.set_state("a", "accepted", None))
    yield inbox.run(operations.set_state("a", "closed", None))
    yield inbox.engine.prepare_close()
    yield inbox.run(operations.set_state("a", "waiting", None), operations.erase("b"))
    yield inbox.engine.prepare_close()


def run_workers(inbox, jti_store, clock, disk):
    yield inbox.open()
    yield inbox.run(operations.add(make_entry("interrupted", state="started", run_id="r")))
    inbox.engine.manual_starts.clear()  # A restart would also clear `manual_starts`.
    workers = SimulatedPool(inbox, retries=2, erase=True)
    yield workers.start()
    workers.finish("interrupted", RaisedResult(ValueError(), "ValueError", 0))
    yield inbox.run(operations.accept(make_entry("next", run_id="r")))
    assert workers.running["interrupted"].entry.failures == 2
    workers.finish("interrupted", ReturnedResult())
    yield inbox.run()
    assert list(workers.running) == ["next"]
    workers.pool.shut_down()
    yield inbox.run()
    yield inbox.run(operations.set_state("next", "started", None), operations.fail("next", "manual", None))


def pause_and_defer_workers(inbox, jti_store, clock, disk):
    yield inbox.open()
    workers = SimulatedPool(inbox, retries=0)
    yield workers.start()
    yield inbox.run(operations.accept(make_entry("a")))
    yield inbox.run(jobs.create_pause_job(inbox.engine))
    workers.finish("a", DeferredResult(0))
    yield inbox.run()
    assert workers.started_ids == ["a"]
    yield inbox.run(jobs.create_resume_job(inbox.engine))
    assert workers.started_ids == ["a", "a"]
    workers.pool.shut_down()
    yield inbox.run()
    yield inbox.run(jobs.create_pause_job(inbox.engine))
    yield inbox.run(jobs.create_resume_job(inbox.engine))


def write_under_descriptor_limit(inbox, jti_store, clock, disk):
    yield inbox.open()
    disk.max_descriptors = len(disk.descriptors) + 1
    yield inbox.run(*operations.accept_many([make_entry("a"), make_entry("b")]))


def increase_latency_within_batch(inbox, jti_store, clock, disk):
    yield inbox.open()
    original_hook, call_names = disk.before_call, []

    def set_slow_on_write(name, *arguments):
        original_hook(name, *arguments)
        disk.is_slow |= name == "write"
        call_names.append(name)

    disk.before_call = set_slow_on_write
    yield inbox.run(*operations.accept_many([make_entry(event_id) for event_id in "abc"]))
    assert [name for name in call_names if name in ("write", "fsync")] == ["write", "fsync"] * 3 + ["fsync"]


def append_and_compact_log(inbox, jti_store, clock, disk):
    yield jti_store.open()
    yield jti_store.run(jti_operations.claim("a", UNTIL_MS, "event"))
    yield jti_store.run(
        jti_operations.remember("a", UNTIL_MS + 1),
        *(jti_operations.claim(jti, UNTIL_MS, None) for jti in "bcd"),
    )
    clock.now += 1000
    yield jti_store.run(jti_operations.claim("e", UNTIL_MS * 2, None))
    assert list(jti_store.engine.table.rows) == ["e"], "the claim did not trigger compaction of jti.jsonl"
    yield jti_store.run(jti_operations.remember("f", UNTIL_MS + 2))
    yield jti_store.run(jti_store.engine.create_prune_job())
    yield jti_store.run(jti_operations.claim("g", UNTIL_MS * 2, None))
    yield inbox.open()


def fail_append_after_partial_write(inbox, jti_store, clock, disk):
    yield jti_store.open()
    original_hook = disk.before_call

    def fail_last_byte(name, *arguments):
        """Write all of the line except its newline, so that it would be valid if it survived a crash."""
        original_hook(name, *arguments)
        if name == "pwrite" and b"long" in bytes(arguments[1]):
            disk.max_transfer = len(arguments[1]) - 1
        elif name == "pwrite" and arguments[1] == b"\n":
            disk.before_call = original_hook
            raise make_os_error(errno.ENOSPC)

    disk.before_call = fail_last_byte
    calls = jti_store.run(jti_operations.claim("long", UNTIL_MS, None))
    yield {("jti", "long"): (UNTIL_MS, None)}
    assert calls[0].error.errno == errno.ENOSPC
    disk.max_transfer = math.inf
    yield jti_store.run(jti_operations.claim("a", UNTIL_MS, None))
    yield jti_store.close()
    yield jti_store.open()


def open_log_without_final_newline(inbox, jti_store, clock, disk):
    yield jti_store.open()
    yield jti_store.run(jti_operations.claim("a", UNTIL_MS, None))
    jti_store.close()
    set_durable_file(disk, "jti.jsonl", disk.get_node(f"{PATH}/jti.jsonl").data.rstrip())
    yield jti_store.open()
    yield jti_store.run(jti_operations.claim("b", UNTIL_MS, None))


def create_format_1_log(jti_store, disk):
    yield jti_store.open()
    yield jti_store.run(jti_operations.claim("a", UNTIL_MS, None))
    jti_store.close()
    set_durable_file(disk, "jti.used", None)
    set_durable_file(disk, "jti.jsonl", b'{"format":1,"pruned_until_ms":0}\n[["a",%d,null]]\n' % UNTIL_MS)
    log_node = disk.get_node(f"{PATH}/jti.jsonl")
    # Simulate a process that was killed before it flushed this line.
    log_node.write(b'[["unflushed",%d,null]]\n' % UNTIL_MS, len(log_node.data))


def migrate_log(inbox, jti_store, clock, disk):
    yield from create_format_1_log(jti_store, disk)
    yield jti_store.open()
    assert disk.get_node(f"{PATH}/jti.jsonl").data.startswith(b'{"format":2')
    yield jti_store.run(jti_operations.claim("b", UNTIL_MS, None))
    yield jti_store.close()


def migrate_log_on_full_disk(inbox, jti_store, clock, disk):
    yield from create_format_1_log(jti_store, disk)
    original_hook = disk.before_call

    def fail_writes(name, *arguments):
        original_hook(name, *arguments)
        if name == "write":
            raise make_os_error(errno.ENOSPC)

    disk.before_call = fail_writes
    yield jti_store.open()
    disk.before_call = original_hook
    yield jti_store.run(jti_operations.claim("b", UNTIL_MS, None))


def recover_inbox(inbox, jti_store, clock, disk):
    yield inbox.open()
    yield inbox.run(operations.accept(make_entry("a")))


def recover_log(inbox, jti_store, clock, disk):
    yield jti_store.open()
    yield jti_store.run(jti_operations.claim("after", UNTIL_MS * 2, None))


RECOVERY_BY_WORKLOAD = {
    fail_append_after_partial_write: recover_log,
    save_and_invalidate_hints: recover_inbox,
    run_workers: recover_inbox,
    pause_and_defer_workers: recover_inbox,
    increase_latency_within_batch: recover_inbox,
    write_under_descriptor_limit: recover_inbox,
    append_and_compact_log: recover_log,
    migrate_log: recover_log,
    migrate_log_on_full_disk: recover_log,
    open_log_without_final_newline: recover_log,
    run_mixed_batches_and_pruning: recover_inbox,
    run_inbox_writes: recover_inbox,
}
MUTATING_CALLS = {"open", "write", "pwrite", "ftruncate", "fsync", "fcntl", "mkdir", "rename", "unlink"}


def collect_crashes(workload, disk, initial_states=({}, {})):
    """Run `workload` on `disk`, and return its power cut cases and its process kill cases.

    A power cut case is `(image, acknowledged_state, pending)`, and a kill case is `(disk, acknowledged_state,
    pending)`. The last two items are the store states before and after the interrupted step.
    """
    rng = random.Random(1)
    clock = FakeClock()
    crash_cases = []
    kill_cases = []
    images = set()
    crashed_disks = []
    inbox, jti_store = create_stores(clock)

    def record_crashes(name, *arguments):
        images.update(disk.list_crash_images(rng))
        if name in MUTATING_CALLS and workload in RECOVERY_BY_WORKLOAD:
            crashed_disks.append(disk.copy_after_kill())

    disk.before_call, acknowledged_state = record_crashes, None
    with mount_disk(disk):
        for step_result in workload(inbox, jti_store, clock, disk):
            current_state = dump_state(inbox, jti_store)
            allowed_states = (
                initial_states
                if acknowledged_state is None
                else (
                    acknowledged_state,
                    current_state | step_result if isinstance(step_result, dict) else current_state,
                )
            )
            crash_cases += [(image, *allowed_states) for image in images]
            crash_cases += [(image, current_state, current_state) for image in disk.list_crash_images(rng)]
            kill_cases += [(crashed_disk, *allowed_states) for crashed_disk in crashed_disks]
            images.clear()
            crashed_disks.clear()
            acknowledged_state = current_state
        disk.before_call = lambda *call: None
        inbox.close()
        jti_store.close()
    return crash_cases, kill_cases


def iter_crash_cases(workload, system, should_skip_flush=lambda: False):
    """Yield the power cut cases of `workload`, then those of its recovery after each process kill."""
    disk = SimulatedDisk(system=system)
    disk.should_skip_flush = should_skip_flush
    crash_cases, kill_cases = collect_crashes(workload, disk)
    yield from crash_cases
    for crashed_disk, *allowed_states in kill_cases:
        crashed_disk.should_skip_flush = should_skip_flush
        yield from collect_crashes(RECOVERY_BY_WORKLOAD[workload], crashed_disk, allowed_states)[0]


def find_data_loss(image, acknowledged_state, pending):
    recovered = recover_state(image)
    return recovered if isinstance(recovered, str) else find_lost_keys(recovered, acknowledged_state, pending)


@pytest.mark.sweep
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("workload", RECOVERY_BY_WORKLOAD)
def test_power_cut_loses_no_acknowledged_write(workload, system, add_to_summary):
    crash_cases = list(iter_crash_cases(workload, system))
    assert not next(filter(None, (find_data_loss(*crash_case) for crash_case in crash_cases)), None)
    add_to_summary("crash images opened", len({image for image, _, _ in crash_cases}))


def iter_repair_violations(system, should_skip_flush=lambda: False):
    """Yield, for each crash image during or after a repair, whether data is lost or damage remains."""
    disk, rng, images = SimulatedDisk(system=system), random.Random(1), set()
    inbox, jti_store = create_stores(FakeClock())
    with mount_disk(disk):
        inbox.open()
        inbox.run(operations.add(make_entry("good")))
        jti_store.open()
        jti_store.run(jti_operations.claim("good", UNTIL_MS, None))
        expected_state, log_data = dump_state(inbox, jti_store), disk.get_node(f"{PATH}/jti.jsonl").data
        damaged_files = {
            get_entry_file_name("bad"): b"{",
            "jti.json": b"[",
            "jti.jsonl": log_data.replace(b"crc", b"cr?"),
        }
        for name, data in damaged_files.items():
            set_durable_file(disk, name, data)
        inbox.close()
        jti_store.close()
        InboxSpool(PATH).put(make_entry("truncated"))
        [spooled_node] = disk.get_node(f"{PATH}/incoming").entries.values()
        spooled_node.truncate(5)
        spooled_node.prepare_sync()()
        damaged_files["spooled"] = spooled_node.data
        disk.should_skip_flush = should_skip_flush
        disk.before_call = lambda *call: images.update(disk.list_crash_images(rng))
        repair_store(Path(PATH))
    for image in disk.list_crash_images(rng):
        yield recover_state(image) != expected_state or bool(
            SimulatedDisk.from_image(image).get_node(f"{PATH}/incoming").entries
        )
    for image in images:
        with mount_disk(SimulatedDisk.from_image(image, system)) as crashed_disk:
            repair_store(Path(PATH))
        quarantine_directory = crashed_disk.get_node(PATH).entries.get("damaged")
        quarantined_contents = (
            {file.data for file in quarantine_directory.entries.values()} if quarantine_directory else set()
        )
        yield recover_state(
            crashed_disk.get_visible_image()
        ) != expected_state or quarantined_contents != set(damaged_files.values())


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
def test_interrupted_repair_loses_nothing_and_can_be_repeated(system, add_to_summary):
    violations = list(iter_repair_violations(system))
    assert not any(violations)
    add_to_summary("crash images opened", len(violations))


def iter_spool_violations(system, should_skip_flush=lambda: False):
    """Yield, for each crash image during `put` or ingestion, whether the recovered entries are wrong."""
    disk, rng, crash_cases, acknowledged_ids = SimulatedDisk(system=system), random.Random(1), set(), []
    inbox, _ = create_stores(FakeClock())

    def record_crashes(*call):
        crash_cases.update((image, tuple(acknowledged_ids)) for image in disk.list_crash_images(rng))

    with mount_disk(disk):
        disk.should_skip_flush, disk.before_call, spool = should_skip_flush, record_crashes, InboxSpool(PATH)
        for event_id in "abc":
            spool.put(make_entry(event_id, run_id="r"))
            acknowledged_ids.append(event_id)
            record_crashes()
        inbox.open()
        expected_state = dump_state(inbox, create_stores(FakeClock())[1])
        yield from (recover_state(image) != expected_state for image in disk.list_crash_images(rng))
        disk.before_call = lambda *call: None
        inbox.close()
    for image, expected_ids in crash_cases:
        recovered = recover_state(image)
        recovered_ids = [] if isinstance(recovered, str) else [event_id for _, event_id in recovered]
        yield recovered_ids[: len(expected_ids)] != list(expected_ids)


@pytest.mark.parametrize("system", SYSTEMS)
def test_power_cut_never_loses_reorders_or_reingests_spooled_entry(system, add_to_summary):
    violations = list(iter_spool_violations(system))
    assert not any(violations)
    add_to_summary("crash images opened", len(violations))


def iter_erase_violations(system, should_skip_flush=lambda: False):
    """Yield, for each crash image after `erase`, whether a killed producer's temporary file reappears."""
    inbox, _ = create_stores(FakeClock())
    with mount_disk(SimulatedDisk(system=system)) as disk:
        InboxSpool(PATH).put(make_entry("a"))
        inbox.open()
        set_durable_file(disk, ".tmp-stale", b'{"event_id":"a","envelope":{"n"', f"{PATH}/incoming")
        disk.should_skip_flush = should_skip_flush
        inbox.run(operations.erase("a"))[0].get_result()
        inbox.close()
    for image in disk.list_crash_images(random.Random(1)):
        yield bool(SimulatedDisk.from_image(image).get_node(f"{PATH}/incoming").entries)


@pytest.mark.parametrize("system", SYSTEMS)
def test_power_cut_does_not_restore_erased_files(system):
    assert set(iter_erase_violations(system)) == {False}


def iter_backup_violations(system, should_skip_flush=lambda: False):
    """Yield, for each crash image during or after a backup, whether the backup is invalid.

    A completed backup must have the source's state. An interrupted backup must have that state or fail to
    open.
    """
    disk, rng, images = SimulatedDisk(system=system), random.Random(1), set()
    inbox, jti_store = create_stores(FakeClock())

    def open_backup(image, name):
        parent_directory = SimulatedDisk.from_image(image).get_node("/srv/state")
        backup_directory = parent_directory.entries.get(name)
        if not backup_directory or (
            name != "copy"
            and not any(file_name.startswith("entry-") for file_name in backup_directory.entries)
        ):
            return None
        restored_disk = SimulatedDisk(
            DirectoryNode({"srv": DirectoryNode({"state": DirectoryNode({"inbox": backup_directory})})})
        )
        recovered = recover_state(restored_disk.get_visible_image())
        return None if name != "copy" and "unfinished backup" in recovered else recovered

    with mount_disk(disk):
        inbox.run(*operations.accept_many([make_entry("a", state="closed"), make_entry("b")]))
        jti_store.run(jti_operations.claim("a", UNTIL_MS, None))
        inbox.close()
        jti_store.close()
        InboxSpool(PATH).put(make_entry("c"))
        expected_state = recover_state(disk.get_visible_image())
        assert len(expected_state) == 4
        disk.should_skip_flush = should_skip_flush
        disk.before_call = lambda *call: images.update(disk.list_crash_images(rng))
        run_backup(Path(PATH), Path(PATH).with_name("copy"))
    yield from (open_backup(image, "copy") != expected_state for image in disk.list_crash_images(rng))
    for image in images:
        yield any(
            open_backup(image, name) not in (None, expected_state) for name in ("copy", "copy.unfinished")
        )


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
def test_backup_is_complete_and_durable_or_fails_to_open(system, add_to_summary):
    violations = list(iter_backup_violations(system))
    assert not any(violations)
    add_to_summary("crash images opened", len(violations))


def iter_refs_violations(should_skip_flush=lambda: False):
    """Yield the data loss of each power cut case on ReFS, which ignores directory flushes."""
    disk = SimulatedDisk(system="windows")
    disk.file_system, disk.should_skip_flush = "ReFS", should_skip_flush
    return (find_data_loss(*crash_case) for crash_case in collect_crashes(run_inbox_writes, disk)[0])


@pytest.mark.slow
def test_durability_on_refs_does_not_depend_on_directory_flush():
    assert not any(iter_refs_violations())


def iter_violations_after_close(system, should_skip_flush=lambda: False):
    """Yield, for each crash image after a clean close, whether the loss of jti rows is undetected."""
    _, jti_store = create_stores(FakeClock())
    with mount_disk(SimulatedDisk(system=system)) as disk:
        disk.should_skip_flush = should_skip_flush
        jti_store.run(jti_operations.claim("a", UNTIL_MS, None))
        jti_store.close()
    for image in disk.list_crash_images(random.Random(1)):
        for keeps_header in True, False:
            crashed_disk = SimulatedDisk.from_image(image)
            if "jti.jsonl" in crashed_disk.get_node(PATH).entries:
                header = crashed_disk.get_node(f"{PATH}/jti.jsonl").data.partition(b"\n")[0] + b"\n"
                set_durable_file(crashed_disk, "jti.jsonl", header if keeps_header else None)
            yield "damaged" not in recover_state(crashed_disk.get_visible_image())


@pytest.mark.parametrize("system", SYSTEMS)
def test_loss_of_last_jti_batch_is_detected_after_clean_close(system):
    assert set(iter_violations_after_close(system)) == {False}


def iter_flush_call_sites():
    for path in sorted(Path(inboxstore.__file__).parent.rglob("*.py")):
        if path.name == "win32.py":  # `SimulatedWin32` replaces these bindings.
            continue
        if "_workers" in path.parts:  # `_workers` flushes only the standard streams.
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            if re.search("flush|fsync|fdatasync|fcntl", name.rpartition(".")[2]):
                yield pytest.param(str(path), node.lineno, id=f"{path.name}:{node.lineno}:{name}")


@pytest.mark.slow
@needs_posix
@pytest.mark.sweep
@pytest.mark.parametrize(("path", "line_number"), list(iter_flush_call_sites()))
def test_omitting_any_flush_is_detected(path, line_number, add_to_summary):
    def is_called_from_flush_site():
        frame = sys._getframe()
        while frame and (frame.f_code.co_filename, frame.f_lineno) != (path, line_number):
            frame = frame.f_back
        return frame is not None

    def is_detected(system):
        def reaches_flush_site(workload):
            disk, site_matches = SimulatedDisk(system=system), []
            disk.should_skip_flush = lambda: site_matches.append(is_called_from_flush_site())
            collect_crashes(workload, disk)
            return any(site_matches)

        workloads = filter(reaches_flush_site, RECOVERY_BY_WORKLOAD)
        crash_cases = (
            crash_case
            for workload in workloads
            for crash_case in iter_crash_cases(workload, system, is_called_from_flush_site)
        )
        return (
            any(find_data_loss(*crash_case) for crash_case in crash_cases)
            or any(iter_repair_violations(system, is_called_from_flush_site))
            or any(iter_backup_violations(system, is_called_from_flush_site))
            or any(iter_spool_violations(system, is_called_from_flush_site))
            or any(iter_erase_violations(system, is_called_from_flush_site))
            or (system == "windows" and any(iter_refs_violations(is_called_from_flush_site)))
            or any(iter_violations_after_close(system, is_called_from_flush_site))
        )

    assert any(map(is_detected, ["windows"] if path.endswith("native.py") else ["macos", "linux"]))
    add_to_summary("omitted flushes detected", 1)
