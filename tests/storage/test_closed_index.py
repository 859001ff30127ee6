"""Closed entries and uncached envelopes: memory usage, and behaviour when the entry files change."""

import asyncio
import errno
import gc
import threading
import tracemalloc
from datetime import timedelta

import pytest

from inboxstore import (
    AsyncInboxStore,
    DamagedStoreError,
    DuplicateEventError,
    InboxEntry,
    InboxSpool,
    InboxStore,
)
from inboxstore._fs import system
from inboxstore._inbox import jobs, operations, queries
from inboxstore._storage import entry_files
from inboxstore._storage.names import get_entry_file_name
from simulated_disk import SimulatedDisk, make_os_error
from simulation import SimulatedPool, create_stores, mount_disk
from support import (
    get_entry_path,
    get_ids,
    make_entry,
    mark_as_interrupted,
    needs_posix,
    read_entry_files,
    wait_until,
    write_private,
)


@pytest.fixture
def disable_envelope_cache(monkeypatch):
    monkeypatch.setattr("inboxstore._storage.index._MAX_CACHED_BYTES", 0)


@pytest.fixture(params=["deleted", "truncated", "replaced"])
def damage_file(request, directory):
    def damage_entry_file(event_id):
        path = get_entry_path(directory, event_id)
        data = path.read_bytes()
        if request.param == "deleted":
            path.unlink()
        else:
            path.write_bytes(
                data[:-1] if request.param == "truncated" else data.replace(b'"arrival":', b'"arrival":9')
            )
        return lambda: write_private(path, data)

    return damage_entry_file


def measure_memory(action):
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_memory_usage_of_a_closed_entry_is_independent_of_its_size(directory):
    def add_closed_entries():
        large_fields = {"type": "t" * 500, "token": "t" * 500, "state": "closed"}
        inbox.accept_many(
            InboxEntry(f"{index:500}", {"x": "x" * 2000}, run_id=f"{index:500}", **large_fields)
            for index in range(1000)
        )
        inbox.prune(timedelta(1))  # Makes the writer drop its references to the preceding calls.

    with InboxStore(directory) as inbox:
        assert measure_memory(add_closed_entries)[0] < 1000 * 350
    inbox = InboxStore(directory)
    assert measure_memory(inbox.counts)[0] < 1000 * 250
    inbox.close()


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["workers", "erase", "list", "redeliveries"])
def test_processing_a_backlog_uses_little_more_memory_than_the_cache_limit(
    directory, make_workers, cli, monkeypatch, operation
):
    def process_backlog():
        if operation in ("erase", "list"):
            assert cli(operation, "--state=accepted")
            return
        with (
            InboxStore(directory) as inbox,
            make_workers(inbox, lambda entry: len(entry.envelope), retries=0, count=1) as running_workers,
        ):
            running_workers.drain()

    monkeypatch.setattr("inboxstore._storage.index._MAX_CACHED_BYTES", 2**20)
    monkeypatch.setattr("inboxstore._base.chunks.MAX_CHUNK_BYTES", 2**20)
    with InboxStore(directory) as inbox:
        inbox.accept_many(InboxEntry(index, {"x": "x" * 2**18}) for index in range(80))
    for index in range(80 * (operation == "redeliveries")):
        InboxSpool(directory).put(InboxEntry(index, {}))
    assert measure_memory(process_backlog)[1] < 8 * 2**20
    assert {fields["state"] for fields in read_entry_files(directory).values()} == {
        "accepted" if operation == "list" else "closed"
    }


def test_closing_an_entry_frees_its_space_in_the_envelope_cache(inbox, directory, monkeypatch):
    monkeypatch.setattr("inboxstore._storage.index._MAX_CACHED_BYTES", 10)
    for event_id in "abc":
        inbox.add(make_entry(event_id))
        inbox.set_state(event_id, "started")
        get_entry_path(directory, event_id).unlink()
        inbox.set_state(event_id, "closed")
    assert [fields["envelope"] for fields in read_entry_files(directory).values()] == [{"n": 1}] * 3


@pytest.mark.parametrize("state", ["closed", "waiting"])
def test_damaged_file_fails_only_the_calls_that_read_the_file(
    disable_envelope_cache, open_inbox, damage_file, caplog, state
):
    inbox = open_inbox()
    inbox.accept_many(
        [make_entry("damaged", state=state, run_id="r"), make_entry("intact", state=state, run_id="s")]
    )
    repair_file = damage_file("damaged")
    for method, *arguments in [
        (inbox.get, "damaged"),
        (inbox.accept, make_entry("damaged")),
        (inbox.set_state, "damaged", "accepted"),
        (inbox.for_run, "r"),
        (inbox.in_states, state),
        (inbox.oldest, state),
    ]:
        with pytest.raises(DamagedStoreError, match=get_entry_file_name("damaged")):
            method(*arguments)
    with pytest.raises(DuplicateEventError):
        inbox.add(make_entry("damaged"))
    assert (
        get_ids(inbox.for_run("s")) == ["intact"]
        and inbox.counts()[state] == 2
        and inbox.accept(make_entry("new"))
    )
    assert caplog.text.count(get_entry_file_name("damaged")) == 1
    repair_file()
    assert inbox.accept(make_entry("damaged")).deliveries == 2


def test_prune_reads_no_file_and_erase_reads_no_unfinished_envelope(
    disable_envelope_cache, inbox, damage_file, cli
):
    inbox.accept_many(
        [make_entry("closed", state="closed"), make_entry("a"), make_entry("b"), make_entry("c", type="t")]
    )
    for event_id in "closed", "a", "b", "c":
        damage_file(event_id)
    assert inbox.prune(timedelta(0)) == 1 and inbox.erase("a").envelope == {}
    assert cli("erase", "b") == cli("erase", "--type=t") == "events erased: 1\n"


def test_selection_skips_and_reports_a_damaged_closed_entry(open_inbox, damage_file, cli):
    open_inbox().accept_many(make_entry(event_id, state="closed", run_id="r") for event_id in "ab")
    damage_file("a")
    assert cli("erase", "--run=r", "--json", error=get_entry_file_name("a"))["erased"] == ["b"]


@pytest.mark.slow
def test_damaged_entry_is_skipped_and_blocks_its_run_until_repaired(
    disable_envelope_cache, inbox, make_workers, damage_file, timing, directory
):
    timing.unreadable_retry_interval_s = 0.05
    inbox.accept_many(
        [
            make_entry("damaged", run_id="r"),
            make_entry("blocked", run_id="r"),
            make_entry("manual"),
            make_entry("other"),
        ]
    )
    repair_file, handled_ids = damage_file("damaged"), []
    assert inbox.start_next(one_per_run=True).event_id == "manual" and inbox.set_state("manual", "closed")
    with make_workers(inbox, lambda entry: handled_ids.append(entry.event_id), retries=0) as running_workers:
        running_workers.drain(timeout=30)
        assert handled_ids == ["other"]
        repair_file()
        wait_until(lambda: inbox.counts()["closed"] == 4)
    assert handled_ids == ["other", "damaged", "blocked"]


@pytest.mark.slow
def test_interrupted_entry_is_recovered_after_its_file_is_repaired(
    disable_envelope_cache, inbox, make_workers, damage_file, timing
):
    timing.unreadable_retry_interval_s = 0.05
    inbox.add(make_entry("a", state="started"))
    mark_as_interrupted(inbox)
    repair_file = damage_file("a")
    with make_workers(inbox, id, retries=1) as running_workers:
        running_workers.drain(timeout=30)
        assert inbox.counts()["started"] == 1
        repair_file()
        wait_until(lambda: inbox.counts()["closed"])


def test_many_damaged_entries_are_parsed_once_and_do_not_starve_other_entries(
    disable_envelope_cache, open_inbox, directory, monkeypatch, timing
):
    def decode(name, *arguments, original_decode=entry_files.decode_entry_file):
        parsed_names.append(name)
        return original_decode(name, *arguments)

    timing.unreadable_retry_interval_s = 0
    monkeypatch.setattr("inboxstore._scheduler.schedule.MAX_ENTRIES_PER_RETRY", 2)
    monkeypatch.setattr("inboxstore._inbox.transaction._MAX_SKIPPED_ENTRIES", 4)
    monkeypatch.setattr(entry_files, "decode_entry_file", decode)
    inbox, parsed_names = open_inbox(), []
    inbox.accept_many(map(make_entry, range(10)))
    for index in range(9):
        get_entry_path(directory, str(index)).write_bytes(b"{")
    assert get_ids(filter(None, [inbox.start_next() for _ in range(12)])) == ["9"] and len(parsed_names) == 10


def test_descriptor_exhaustion_suspends_no_entry(disable_envelope_cache, clock, caplog):
    with mount_disk(SimulatedDisk()) as disk:
        store, _ = create_stores(clock)
        store.run(*operations.accept_many(map(make_entry, range(3))))
        workers = SimulatedPool(store, retries=0, count=3)
        store.run(workers.pool.create_start_job(workers))
        disk.max_descriptors = len(disk.descriptors)
        store.run(workers.pool.create_dispatch_wait())
        disk.max_descriptors = 99
        store.run()
        assert workers.started_ids == ["0", "1", "2"] and "cannot be read" not in caplog.text
        store.close()


def test_memory_error_in_a_listing_does_not_fail_the_store(inbox, monkeypatch):
    def raise_memory_error(record):
        raise MemoryError

    inbox.add(make_entry("a", state="closed"))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="do not fit in memory"):
        patch.setattr(queries, "wrap_record", raise_memory_error)
        inbox.in_states("closed")
    assert inbox.accept(make_entry("b"))


def test_spooled_redelivery_of_a_damaged_entry_does_not_block_its_run(
    open_inbox, make_workers, damage_file, directory
):
    inbox, handled_ids = open_inbox(), []
    inbox.add(make_entry("damaged", run_id="r", state="closed"))
    damage_file("damaged")
    for event_id in "damaged", "next":
        InboxSpool(directory).put(make_entry(event_id, run_id="r"))
    with make_workers(inbox, lambda entry: handled_ids.append(entry.event_id), retries=0) as running_workers:
        running_workers.drain(timeout=30)
    assert handled_ids == ["next"] and len(list(directory.glob("incoming/*"))) == 1


def test_outcome_is_written_if_the_file_was_damaged_during_the_handler(
    disable_envelope_cache, inbox, make_workers, damage_file
):
    inbox.accept(make_entry("a"))
    with make_workers(inbox, lambda entry: damage_file("a") and None, retries=0) as running_workers:
        running_workers.drain()
    assert inbox.get("a") == make_entry("a", state="closed")


def test_outcome_does_not_overwrite_the_envelope_of_a_re_added_id(
    disable_envelope_cache, inbox, make_workers, release_event
):
    with make_workers(inbox, lambda entry: release_event.wait(), retries=0):
        inbox.accept(make_entry("a"))
        inbox.set_state("a", "closed")
        inbox.prune(timedelta(0))
        inbox.add(InboxEntry("a", {"n": 2}, state="started"))
        release_event.set()
    assert inbox.get("a").envelope == {"n": 2}


def test_failed_read_raises_os_error_and_recovery_is_retried(
    disable_envelope_cache, inbox, make_workers, monkeypatch
):
    def read(fd, size, original_read=system.read):
        if pending_errnos:
            raise make_os_error(pending_errnos.pop())
        return original_read(fd, size)

    pending_errnos = [errno.EIO] * 2
    inbox.add(make_entry("a", state="started"))
    mark_as_interrupted(inbox)
    monkeypatch.setattr(system, "read", read)
    with pytest.raises(OSError, match=get_entry_file_name("a")):
        inbox.get("a")
    with make_workers(inbox, id, retries=1):
        wait_until(lambda: inbox.counts()["closed"])


@needs_posix
def test_redelivery_succeeds_if_the_file_becomes_non_private_while_the_store_is_open(inbox, directory):
    inbox.add(make_entry("a", state="closed"))
    get_entry_path(directory, "a").chmod(0o644)
    assert inbox.accept(make_entry("a")).deliveries == 2


def test_file_read_does_not_return_an_unflushed_write(inbox, gate, thread_pool):
    inbox.add(make_entry("a", state="closed"))
    gate.close()
    write_future = thread_pool.submit(inbox.erase, "a")
    gate.reached.wait()
    read_future = thread_pool.submit(inbox.get, "a")
    assert inbox.counts()["closed"] == 1
    with pytest.raises(TimeoutError):
        read_future.result(0.05)
    gate.open()
    assert read_future.result() == write_future.result()


@pytest.mark.parametrize("state", ["closed", "waiting"])
def test_listing_returns_the_current_version_of_concurrently_changed_entries(
    disable_envelope_cache, clock, monkeypatch, state
):
    with mount_disk(SimulatedDisk()):
        store, _ = create_stores(clock)
        event_ids = ["added again", "pruned", "same", "redelivered", "moved"]
        store.run(
            *operations.accept_many(make_entry(event_id, state=state, run_id="r") for event_id in event_ids)
        )
        listings = (
            queries.list_in_states(store.engine, [state], None),
            queries.list_for_run(store.engine, "r"),
        )
        store.run(*(operations.set_state(event_id, "closed", None) for event_id in event_ids[:2]))
        clock.now += 1
        store.run(
            *(operations.set_state(event_id, state, None) for event_id in event_ids[2:] if state == "closed")
        )
        store.run(jobs.create_prune_job(store.engine, timedelta(seconds=1)))
        store.run(
            operations.add(make_entry("added again", state=state, run_id="r")),
            operations.accept(make_entry("redelivered")),
        )
        store.run(operations.set_state("moved", "accepted", None))
        entries_by_state, entries_by_run = map(store.collect_listing, listings)
        store.close()
    assert [(entry.event_id, entry.deliveries) for entry in entries_by_state] == [
        ("same", 1),
        ("redelivered", 2),
    ]
    assert entries_by_run == [*entries_by_state, make_entry("moved", run_id="r")]


def test_long_listing_does_not_block_an_accept_and_can_be_cancelled(directory, monkeypatch):
    def read(fd, size, original_read=system.read):
        reader_threads.append(threading.current_thread())
        return original_read(fd, size)

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            await inbox.accept_many(make_entry(index, state="closed") for index in range(2000))
            monkeypatch.setattr(system, "read", read)
            listing_task = asyncio.create_task(inbox.in_states("closed"))
            while not reader_threads:
                await asyncio.sleep(0)
            await inbox.accept(make_entry("new"))
            assert listing_task.cancel()

    reader_threads = []
    monkeypatch.setattr("inboxstore._base.chunks._TIME_SLICE_S", 0)
    asyncio.run(main())
    assert len(reader_threads) < 2000 and threading.current_thread() not in reader_threads


def test_file_reads_do_not_split_a_batch(clock):
    with mount_disk(SimulatedDisk()) as disk:
        store, flushes = create_stores(clock)[0], []
        store.run(operations.add(make_entry("closed", state="closed")))
        disk.before_call = lambda name, *arguments: name == "fsync" and flushes.append(name)
        store.run(
            operations.add(make_entry("a")),
            queries.get_entry(store.engine, "closed"),
            operations.add(make_entry("b")),
        )
        assert len(flushes) == 3
        store.close()


def test_runs_with_colliding_hashes_are_listed_separately(open_inbox, monkeypatch):
    monkeypatch.setattr("inboxstore._storage.closed_index.hash_run_id", lambda run_id: b"samehash")
    inbox = open_inbox()
    inbox.accept_many(make_entry(event_id, state="closed", run_id=event_id) for event_id in "ab")
    assert get_ids(inbox.for_run("b")) == ["b"]


def test_file_that_appears_twice_in_a_directory_listing_counts_once(directory, cli, monkeypatch):
    with InboxStore(directory) as inbox:
        inbox.accept_many([make_entry("a", state="closed"), make_entry("b")])
    original_iter_fingerprints = system.DirectoryHandle.iter_fingerprints
    monkeypatch.setattr(
        system.DirectoryHandle, "iter_fingerprints", lambda handle: [*original_iter_fingerprints(handle)] * 2
    )
    assert [summary["event_id"] for summary in cli("list", "--json")] == ["a", "b"]
