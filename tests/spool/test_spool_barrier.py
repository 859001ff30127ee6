"""The spool barrier ingests in chunks, and preserves the order of calls on the same event or run."""

import ast
import asyncio
import errno
import os
import threading
from datetime import timedelta
from pathlib import Path

import pytest

import inboxstore
from inboxstore import (
    AsyncInboxStore,
    DuplicateEventError,
    InboxClient,
    InboxSpool,
    InboxStore,
    UnknownEventError,
)
from inboxstore._fs import system
from inboxstore._inbox import jobs, operations, queries
from inboxstore._spool.consumer import SpoolConsumer
from simulated_disk import SimulatedDisk, make_os_error
from simulation import PATH, create_stores, mount_disk
from support import (
    CANARY,
    get_ids,
    list_entries,
    make_canary_entry,
    make_entry,
    make_token_entry,
    put_and_get_path,
    read_states,
    remove_run_key,
    wait_until,
)


@pytest.fixture
def store(clock):
    """An open inbox on the simulated disk. Each call of `run` ingests two spooled files."""
    with mount_disk(SimulatedDisk()):
        store, _ = create_stores(clock)
        store.open()
        yield store
        store.close()


def put_entries(*entries):
    for new_entry in entries:
        InboxSpool(PATH).put(new_entry)


def run_until_completed(store, *calls):
    while not all(call.is_completed for call in calls):
        store.run()


def test_only_the_barrier_module_creates_jobs_for_an_inbox():
    package_directory = Path(inboxstore.__file__).parent
    modules = {
        path.relative_to(package_directory).as_posix()
        for path in package_directory.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Job"
    }
    # The jobs outside `_inbox/jobs.py` close a store, prune jtis, or wrap `execute_request`, which
    # includes the barrier.
    assert modules == {"_inbox/jobs.py", "_commit/loop.py", "_jti/engine.py", "_admin/client.py"}


def test_prune_computes_its_cutoff_before_the_barrier(store, clock):
    store.run(operations.add(make_entry("closed", state="closed")))
    put_entries(*map(make_entry, range(6)))
    clock.now += 59
    [prune_job] = store.run(jobs.create_prune_job(store.engine, timedelta(seconds=60)))
    put_entries(make_entry("closed"))
    clock.now += 2
    run_until_completed(store, prune_job)
    store.run(jobs.create_resume_job(store.engine))
    assert prune_job.get_result() == 0 and store.get("closed") == make_entry(
        "closed", state="closed", deliveries=2
    )


@pytest.mark.parametrize("interface", ["method", "command"])
def test_resume_first_ingests_newer_tokens_and_earlier_events(
    spool, disable_spool_polling, inbox, make_workers, cli, interface
):
    handled_entries = []
    inbox.pause()
    inbox.accept_many([make_token_entry("redelivered", "old", 1), make_entry("second", run_id="r", seq=2)])
    with make_workers(inbox, handled_entries.append, retries=0, count=1) as running_workers:
        for new_entry in (
            *map(make_entry, range(10)),
            make_token_entry("redelivered", "new", 2),
            make_entry("first", run_id="r", seq=1),
        ):
            spool.put(new_entry)
        inbox.resume() if interface == "method" else cli("resume")
        running_workers.drain()
    assert (
        get_ids(handled_entries)[:3] == ["first", "second", "redelivered"]
        and handled_entries[2].token.reveal() == "new"
    )


@pytest.mark.parametrize("method", ["accept", "add", "accept_many"])
@pytest.mark.parametrize("name_format", [4, 5])
def test_new_entry_is_ordered_after_the_puts_of_its_run(
    spool, disable_spool_polling, inbox, method, name_format
):
    for new_entry in *map(make_entry, range(5)), make_entry("created", run_id="r"):
        path = put_and_get_path(spool, new_entry)
    if name_format == 4:
        remove_run_key(path)
    if method == "accept_many":
        inbox.accept_many([make_entry("before"), make_entry("cancelled", run_id="r"), make_entry("after")])
        assert get_ids(list_entries(inbox))[-2:] == ["cancelled", "after"]
    else:
        getattr(inbox, method)(make_entry("cancelled", run_id="r"))
    assert get_ids(inbox.for_run("r")) == ["created", "cancelled"]
    assert get_ids(list_entries(inbox)).index("4") < get_ids(list_entries(inbox)).index("created")


def test_add_rejects_a_duplicate_of_a_spooled_event(spool, disable_spool_polling, inbox):
    spool.put(make_entry("a", run_id="r"))
    with pytest.raises(DuplicateEventError):
        inbox.add(make_entry("a", run_id="r"))


def test_accept_fails_while_the_disk_rejects_an_earlier_put_of_the_same_run(
    spool, disable_spool_polling, inbox, rejected_texts
):
    inbox.accept_many([make_entry("first"), make_entry("stored", run_id="r")])
    spool.put(make_canary_entry("large", run_id="r"))
    rejected_texts.append(CANARY)
    with pytest.raises(OSError, match="'later' must follow a spooled event") as exception_info:
        inbox.accept(make_entry("later", run_id="r"))
    assert exception_info.value.errno == errno.ENOSPC and inbox.get("later") is None
    assert inbox.accept(make_entry("stored", run_id="r")).deliveries == 2 and inbox.accept(
        make_entry("other", run_id="s")
    )
    rejected_texts.clear()
    inbox.accept(make_entry("later", run_id="r"))
    assert get_ids(inbox.for_run("r")) == ["stored", "large", "later"]


def test_spool_listing_error_fails_only_the_calls_that_depend_on_the_spool(
    spool, disable_spool_polling, inbox, monkeypatch
):
    def raise_io_error(handle):
        raise make_os_error(errno.EIO)

    inbox.accept(make_entry("stored", run_id="r"))
    spool.put(make_entry("spooled", run_id="r"))
    with monkeypatch.context() as patch:
        patch.setattr(system.DirectoryHandle, "iter_names", raise_io_error)
        for call in (
            lambda: inbox.accept(make_entry("new", run_id="r")),
            lambda: inbox.erase("stored"),
            inbox.resume,
        ):
            with pytest.raises(OSError, match="Input/output"):
                call()
        assert inbox.accept(make_entry("stored", run_id="r")).envelope and inbox.accept(make_entry("no run"))
    inbox.accept(make_entry("new", run_id="r"))
    assert get_ids(inbox.for_run("r")) == ["stored", "spooled", "new"]


def test_pending_erase_suspends_its_event_and_blocks_no_unrelated_call(store):
    store.run(operations.add(make_entry("stored")))
    put_entries(make_entry("spooled"), *(make_entry(index, run_id="backlog") for index in range(20)))
    *erase_calls, start_call = store.run(
        operations.erase("stored"), operations.erase("spooled"), operations.start_next(0, False)
    )
    assert start_call.get_result() is None
    for index in range(5):
        assert store.run(operations.accept(make_entry(f"direct-{index}", run_id="other")))[0].is_completed
        assert store.run(operations.start_next(0, False))[0].get_result().entry.event_id not in (
            "stored",
            "spooled",
        )
    assert not any(erase_call.is_completed for erase_call in erase_calls)
    run_until_completed(store, *erase_calls)
    assert [erase_call.get_result().state for erase_call in erase_calls] == ["closed"] * 2


def test_deferred_call_precedes_later_calls_on_the_same_event_or_run(store):
    store.run(operations.add(make_entry("a")))
    put_entries(make_entry("created", run_id="r"), *map(make_entry, range(12)))
    calls = [*store.run(operations.erase("a"), operations.accept(make_entry("b", run_id="r")))]
    store.run()
    store.run()
    assert store.get("created") and not calls[1].is_completed  # All files of run "r" are ingested.
    for call in (
        operations.set_state("a", "waiting", "closed"),
        operations.accept(make_entry("c", run_id="r")),
        operations.set_state("c", "closed", None),
        jobs.create_prune_job(store.engine, timedelta(0)),
    ):
        calls += store.run(call)
    run_until_completed(store, *calls)
    assert [call.error for call in calls] == [None] * 6 and calls[-1].get_result() == 1
    assert store.get("a").state == "waiting" and get_ids(store.in_states("accepted"))[-1] == "b"


def test_call_with_an_older_spool_position_does_not_end_a_later_barrier_early(store):
    put_entries(make_entry("created", run_id="r"))
    [accept_call] = store.run(operations.accept(make_entry("cancelled", run_id="r")))
    put_entries(*map(make_entry, range(8)))
    [resume_job] = store.run(jobs.create_resume_job(store.engine))
    run_until_completed(store, resume_job)
    assert accept_call.get_result() and len(store.in_states("accepted")) == 10


def test_deferred_writes_share_queue_refills(store, monkeypatch):
    def refill_queue(consumer, original_refill_queue=SpoolConsumer._refill_queue):
        refills.append(original_refill_queue(consumer))

    refills = []
    put_entries(*(make_entry(f"spooled-{index}", run_id=index % 10) for index in range(60)))
    monkeypatch.setattr(SpoolConsumer, "_refill_queue", refill_queue)
    calls = [
        store.run(operations.accept(make_entry(f"direct-{index}", run_id=index)))[0] for index in range(10)
    ]
    run_until_completed(store, *calls)
    last_ids = [
        get_ids(store.collect_listing(queries.list_for_run(store.engine, index)))[-1] for index in range(10)
    ]
    assert len(refills) <= 2 and last_ids == [f"direct-{index}" for index in range(10)]


def test_later_pause_overrides_a_resume_that_waits_for_the_open(
    spool, directory, thread_pool, stalled_ingestion
):
    has_started, is_finished = stalled_ingestion
    client = InboxClient(directory)
    inbox = InboxStore(directory)
    spool.put(make_entry("a"))
    client.pause()
    resume_futures = [thread_pool.submit(inbox.resume)]
    assert has_started.wait(30)
    resume_futures.append(thread_pool.submit(client.resume))
    wait_until((directory / "request.json").exists)
    client.pause()
    is_finished.set()
    assert [future.result() for future in resume_futures] == [None, None] and client.status().paused
    client.resume()
    assert not client.status().paused
    inbox.close()


def test_concurrent_barriers_ingest_one_chunk_between_two_batches(store):
    put_entries(*map(make_entry, range(20)))
    erase_calls = [store.run(operations.erase(index))[0] for index in range(3)]
    accepted_count = len(store.in_states("accepted"))
    store.run()
    assert len(store.in_states("accepted")) == accepted_count + 2
    run_until_completed(store, *erase_calls)


def test_read_reflects_an_erase_that_was_cancelled_during_a_spool_backlog(
    spool, disable_spool_polling, directory
):
    async def main():
        async with AsyncInboxStore(directory) as inbox:
            await inbox.accept(make_entry("a"))
            for index in range(20):
                spool.put(make_entry(index))
            erase_task = asyncio.create_task(inbox.erase("a"))
            await asyncio.sleep(0)
            erase_task.cancel()
            assert (await inbox.get("a")).state == "closed"
            with pytest.raises(UnknownEventError):
                await inbox.erase("never put")

    asyncio.run(main())


def test_closing_completes_the_deferred_writes(store):
    put_entries(*(make_entry(index, run_id="r") for index in range(9)))
    [accept_call] = store.run(operations.accept(make_entry("last", run_id="r")))
    store.close()
    assert accept_call.get_result() and get_ids(store.in_states("accepted"))[-1] == "last"


@pytest.fixture
def stalled_ingestion(monkeypatch):
    """Make each ingestion pass yield until `is_finished` is set, which simulates a very long backlog."""

    def ingest_until_position(
        consumer, position, original_ingest_until_position=SpoolConsumer._ingest_until_position
    ):
        if position.last_name:
            has_started.set()
        while position.last_name and not is_finished.wait(0.001):
            yield None
        yield from original_ingest_until_position(consumer, position)

    has_started, is_finished = threading.Event(), threading.Event()
    monkeypatch.setattr(SpoolConsumer, "_ingest_until_position", ingest_until_position)
    yield has_started, is_finished
    is_finished.set()


@pytest.mark.parametrize("owner_state", ["running", "opening", "another command", "none"])
def test_pause_command_does_not_wait_for_a_backlog_and_overrides_a_resume(
    spool, directory, thread_pool, stalled_ingestion, owner_state
):
    has_started, is_finished = stalled_ingestion
    client = InboxClient(directory)
    inbox = InboxStore(directory)
    if owner_state == "running":
        inbox.counts()
    spool.put(make_entry("a"))
    earlier_future = thread_pool.submit(
        {"opening": inbox.counts, "none": has_started.set}.get(owner_state, client.resume)
    )
    assert has_started.wait(30)
    if owner_state == "running":
        wait_until((directory / "request.taken").exists)
    client.pause()
    assert read_states(directory) == {}
    is_finished.set()
    earlier_future.result()
    inbox.close()
    assert client.status().paused


def test_close_aborts_an_open_that_no_call_waits_for(spool, directory, stalled_ingestion):
    async def main():
        inbox = AsyncInboxStore(directory)
        counts_task = asyncio.create_task(inbox.counts())
        await asyncio.to_thread(stalled_ingestion[0].wait)
        counts_task.cancel()
        await inbox.close()

    spool.put(make_entry("a"))
    asyncio.run(main())
    stalled_ingestion[1].set()
    with InboxStore(directory) as inbox:
        assert get_ids(list_entries(inbox)) == ["a"]


def test_a_backup_has_no_gap_if_a_listing_misses_an_earlier_put(spool, incoming, cli, tmp_path, monkeypatch):
    def iter_names(handle, original_iter_names=system.DirectoryHandle.iter_names):
        names = list(original_iter_names(handle))
        if handle.path == incoming:  # Two puts occur during each listing, which omits the first.
            for _ in range(2):
                paths.append(put_and_get_path(spool, make_entry(len(paths), run_id="r")))
            names.append(paths[-1].name)
        return names

    paths = [put_and_get_path(spool, make_entry(0, run_id="r"))]
    monkeypatch.setattr(system.DirectoryHandle, "iter_names", iter_names)
    cli("backup", str(tmp_path / "copy"))
    with InboxStore(tmp_path / "copy") as backup_inbox:
        assert get_ids(backup_inbox.for_run("r")) == ["0", "1", "2"]


@pytest.mark.parametrize("read_count", range(1, 12))
def test_find_keeps_the_order_of_a_run_that_is_being_ingested(spool, directory, monkeypatch, read_count):
    def open_file(directory_handle, name, original_open=system.DirectoryHandle.open, **options):
        opened_names.append(name)
        if len(opened_names) == read_count:
            spool.put(make_entry("last", run_id="r"))
            InboxStore(directory).__enter__().close()
        return original_open(directory_handle, name, **options)

    opened_names, expected_ids = [], [*map(str, range(5)), "last"]
    for event_id in expected_ids[:-1]:
        spool.put(make_entry(event_id, run_id="r"))
    monkeypatch.setattr(system.DirectoryHandle, "open", open_file)
    assert get_ids(InboxClient(directory).find(run_id="r")) in (expected_ids[:-1], expected_ids)


@pytest.mark.parametrize("mount_point", ["a parent", "the directory itself", "a public directory"])
def test_a_spool_never_recreates_its_directory(tmp_path, mount_point):
    volume, unmounted_path = tmp_path / "volume", tmp_path / "unmounted"
    directory = volume / "state" / "inbox" if mount_point == "a parent" else volume
    spool = InboxSpool(directory)
    spool.put(make_entry("before"))
    volume.rename(unmounted_path)
    volume.mkdir() if mount_point == "a public directory" else system.make_directory(volume)
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match="unmounted"):
            spool.put(make_entry("rejected"))
    volume.rmdir()  # `rmdir` fails if `put` has created anything in `volume`.
    unmounted_path.rename(volume)
    spool.put(make_entry("after"))
    with InboxStore(directory) as inbox:
        assert get_ids(list_entries(inbox)) == ["before", "after"]
    os.rmdir(directory / "incoming")
    spool.put(make_entry("inbox directory exists"))
