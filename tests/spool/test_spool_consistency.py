"""Deletion, selection and recovery are ordered after every `put` that has returned."""

import errno
import os
import subprocess
import sys
import time
import tracemalloc
from datetime import timedelta

import pytest

from inboxstore import InboxEntry, InboxSpool, InboxStore, UnknownEventError, UnsafePathError
from inboxstore._admin.commands.registry import execute_request
from inboxstore._admin.requests import Request
from inboxstore._admin.selection import Selection
from inboxstore._commit.calls import Job
from inboxstore._fs import system
from inboxstore._inbox import operations
from inboxstore._inbox.admin_interface import AdminInterface
from simulated_disk import SimulatedDisk, make_os_error
from simulation import PATH, SimulatedPool, create_stores, mount_disk
from support import (
    CANARY,
    build_python_command,
    find_canary_files,
    get_ids,
    list_entries,
    make_canary_entry,
    make_entry,
    make_token_entry,
    needs_posix,
    read_entry_files,
    run_python,
    wait_until,
    write_private,
)

DAY = timedelta(days=1)


def remove_keys_from_names(incoming):
    """Rename the files in `incoming` to the format of release 3.0.0, which has no run key or event key."""
    for path in list(incoming.iterdir()):
        path.rename(path.with_name(f"{path.name.partition('-run')[0]}.json"))


@pytest.mark.parametrize("has_keys", [True, False])
@pytest.mark.parametrize("is_open", [False, True])
def test_retention_skips_an_entry_with_a_spooled_redelivery(
    spool, open_inbox, clock, disable_spool_polling, incoming, is_open, has_keys
):
    inbox = open_inbox(retention=DAY)
    inbox.accept_many([make_entry("redelivered", state="closed"), make_entry("other", state="closed")])
    if not is_open:
        inbox.close()
        inbox = open_inbox(retention=DAY)
    for event_id in [*range(7), "redelivered"]:
        spool.put(make_entry(event_id))
    if not has_keys:
        remove_keys_from_names(incoming)
    clock.now += 2 * 86_400
    inbox.accept(make_entry("new"))
    assert inbox.get("other") is None
    inbox.prune(DAY)
    assert inbox.get("redelivered") == make_entry("redelivered", state="closed", deliveries=2)


def test_retention_skips_a_spooled_redelivery_during_the_listing_backoff(
    spool, open_inbox, clock, disable_spool_polling, monkeypatch, timing
):
    monkeypatch.setattr("inboxstore._spool.spool_directory._LARGE_LISTING_COUNT", 1)
    timing.listing_backoff_per_name_s = 600
    inbox = open_inbox(retention=DAY)
    for event_id in "first", "second":
        inbox.add(make_entry(event_id, state="closed"))
        clock.now += 3600
    spool.put(make_entry("unrelated"))
    clock.now += 86_400 - 7200
    inbox.accept(make_entry("lists the spool"))
    spool.put(make_entry("second"))
    clock.now += 3600
    inbox.accept(make_entry("skips the listing"))
    assert get_ids(inbox.in_states("closed")) == ["second"]


def test_many_retained_entries_do_not_prevent_pruning_of_other_entries(
    spool, open_inbox, clock, disable_spool_polling, monkeypatch
):
    monkeypatch.setattr("inboxstore._inbox.pruner._MAX_RETAINED_ROWS", 2)
    inbox = open_inbox(retention=DAY)
    inbox.accept_many(make_entry(event_id, state="closed") for event_id in "abcde")
    for event_id in "abcd":
        spool.put(make_entry(event_id))
    clock.now += 2 * 86_400
    for index in range(3):
        inbox.accept(make_entry(index))
    assert get_ids(inbox.in_states("closed")) == list("abcd")


def test_prune_command_on_an_open_inbox_ingests_a_redelivery_first(
    spool, open_inbox, clock, disable_spool_polling, cli
):
    inbox = open_inbox()
    inbox.accept_many([make_entry("redelivered", state="closed"), make_entry("other", state="closed")])
    for event_id in [*range(7), "redelivered"]:
        spool.put(make_entry(event_id))
    clock.now += 2 * 86_400
    assert cli("prune", "--older-than=1d", "--json") == {"pruned": 1}
    assert inbox.get("redelivered") == make_entry("redelivered", state="closed", deliveries=2)


@pytest.mark.parametrize("trigger", ["retention", "prune"])
@pytest.mark.parametrize("fault", ["a full disk", pytest.param("a non-private mode", marks=needs_posix)])
def test_file_that_cannot_be_ingested_protects_only_its_own_entry_from_pruning(
    spool, open_inbox, clock, disable_spool_polling, rejected_texts, incoming, trigger, fault
):
    inbox = open_inbox(retention=DAY if trigger == "retention" else None)
    inbox.accept_many([make_entry("other", state="closed"), make_entry("redelivered", state="closed")])
    spool.put(make_entry("redelivered"))
    rejected_texts.append("redelivered") if fault == "a full disk" else incoming.chmod(0o750)
    clock.now += 2 * 86_400
    inbox.prune(DAY) if trigger == "prune" else inbox.start_next()
    assert get_ids(list_entries(inbox)) == ["redelivered"]


def test_erase_selects_spooled_events_and_prevents_their_start(
    spool, disable_spool_polling, inbox, make_workers, cli, directory
):
    handled_ids = []
    with make_workers(inbox, lambda entry: handled_ids.append(entry.event_id), retries=0) as running_workers:
        for index in range(20):
            spool.put(make_canary_entry(index, run_id="r"))
        spool.put(make_entry("other"))
        dry_run_ids = cli("erase", "--run=r", "--dry-run", "--json")["erased"]
        assert cli("erase", "--run=r", "--json")["erased"] == dry_run_ids == list(map(str, range(20)))
        running_workers.drain()
    assert handled_ids == ["other"] and not find_canary_files(directory)


def test_other_events_start_while_an_erase_suspends_earlier_events(clock, monkeypatch):
    monkeypatch.setattr("inboxstore._admin.commands.entry_command._WRITES_PER_CHUNK", 1)
    monkeypatch.setattr("inboxstore._inbox.transaction._MAX_SKIPPED_ENTRIES", 2)
    with mount_disk(SimulatedDisk()):
        store, _ = create_stores(clock)
        store.run(
            *operations.accept_many(
                [*(make_entry(index, type="selected") for index in range(9)), make_entry("other")]
            )
        )
        workers = SimulatedPool(store, retries=0)
        store.run(workers.pool.create_start_job(workers))
        request = Request("erase", selection=Selection(types=["selected"]))
        erase_job, _ = store.run(
            Job(execute_request(AdminInterface(store.engine), request, id)),
            workers.pool.create_dispatch_wait(),
        )
        for _ in range(4):
            store.run()
        assert workers.started_ids == ["other"] and not erase_job.is_completed
        store.close()


@pytest.mark.parametrize("command", [["erase"], ["retry"], ["set-state", "waiting"]])
def test_command_finds_a_spooled_event_by_id(spool, disable_spool_polling, inbox, cli, command):
    spool.put(make_entry("a", state="closed"))
    if len(command) == 1:
        assert cli(command[0], "a", "--dry-run").startswith("a\n")
    cli(command[0], "a", *command[1:])
    assert inbox.get("a") not in (None, make_entry("a", state="closed"))


def test_erase_method_erases_a_spooled_event_and_preserves_the_order(
    spool, disable_spool_polling, inbox, directory
):
    for event_id in "abcd":
        spool.put(make_entry(event_id, run_id="r"))
    for _ in range(2):
        spool.put(make_canary_entry("e", run_id="r"))
    assert inbox.erase("e") == InboxEntry("e", {}, run_id="r", state="closed", deliveries=2)
    assert get_ids(inbox.for_run("r")) == list("abcde") and not find_canary_files(directory)
    with pytest.raises(UnknownEventError):
        inbox.erase("never put")


def test_erase_fails_only_for_an_event_whose_file_cannot_be_ingested(
    spool, disable_spool_polling, inbox, rejected_texts, cli
):
    inbox.accept_many([make_entry("first"), make_entry("second"), make_entry("stored", run_id="r")])
    spool.put(make_canary_entry("large", run_id="r"))
    rejected_texts.append(CANARY)
    assert inbox.erase("first").state == "closed" and cli("erase", "second")
    with pytest.raises(OSError, match=r"'large' has a file in .* that cannot be ingested"):
        inbox.erase("large")
    cli("erase", "stored", "large", status=1, error="cannot be ingested")
    cli("retry", "large", status=1, error="cannot be ingested")
    assert inbox.get("stored").envelope
    cli(
        "erase",
        "--run=r",
        status=1,
        error="The spooled file was not deleted. Stored events that were erased: 1",
    )
    rejected_texts.clear()
    assert cli("erase", "--run=r", "--json") == {"erased": ["large"]}


@needs_posix
@pytest.mark.parametrize("non_private_target", ["the directory", "the file"])
def test_erase_fails_for_an_event_whose_file_is_not_private(
    spool, disable_spool_polling, inbox, incoming, non_private_target
):
    inbox.accept_many([make_entry("a"), make_entry("b")])
    spool.put(make_entry("a"))
    path = incoming if non_private_target == "the directory" else next(incoming.iterdir())
    path.chmod(0o750)
    with pytest.raises(UnsafePathError, match="cannot be ingested"):
        inbox.erase("a")
    assert inbox.erase("b").state == "closed" and inbox.get("a").envelope
    path.chmod(0o700)
    assert inbox.erase("a").deliveries == 2


def test_erase_fails_while_an_ingested_file_cannot_be_deleted(
    spool, disable_spool_polling, inbox, incoming, monkeypatch
):
    def remove(handle, name, original_remove=system.DirectoryHandle.remove):
        if handle.path == incoming:
            raise make_os_error(errno.EACCES)
        return original_remove(handle, name)

    spool.put(make_canary_entry("a"))
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="cannot be ingested"):
        patch.setattr(system.DirectoryHandle, "remove", remove)
        inbox.erase("a")
    assert inbox.erase("a").deliveries == 1 and not os.listdir(incoming)


def test_erase_reports_the_unreadable_files_that_it_skips(
    spool, disable_spool_polling, inbox, incoming, cli, caplog
):
    inbox.accept_many([make_entry("a"), make_entry("b")])
    spool.put(make_entry("other"))
    [damaged_path] = incoming.iterdir()
    damaged_path.write_bytes(b"{")
    inbox.erase("a")
    assert "erase skips" in caplog.messages[-1] and damaged_path.name in caplog.messages[-1]
    cli("erase", "b", error=damaged_path.name)


@pytest.mark.parametrize("put_time", ["before the open", "before the workers start"])
def test_retry_after_a_crash_uses_the_spooled_token(
    spool, open_inbox, make_workers, disable_spool_polling, put_time
):
    with open_inbox() as inbox:
        inbox.add(make_token_entry("a", "old", 1, state="started"))
    inbox, tokens = open_inbox(), []
    if put_time == "before the workers start":
        inbox.counts()
    spool.put(make_token_entry("a", "new", 2))
    with make_workers(inbox, lambda entry: tokens.append(entry.token.reveal()), retries=1):
        wait_until(lambda: tokens)
    assert tokens == ["new"]


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["method", "command", "workers"])
def test_erase_deletes_temporary_files_of_a_killed_producer(
    directory, incoming, open_inbox, make_workers, cli, interface
):
    program = """
        import os, sys
        from inboxstore import InboxEntry, InboxSpool
        from inboxstore._fs import system
        system.DirectoryHandle.move = lambda *names: os._exit(9)
        InboxSpool(sys.argv[1]).put(InboxEntry(sys.argv[2], dict(card=sys.argv[3])))
    """
    for arguments in ("a", CANARY), ("other", "kept"):
        assert subprocess.call(build_python_command(program, directory, *arguments)) == 9
    write_private(incoming / ".tmp-0a1b2c3d-0", b'{"event_id":"a","envelope":{"card":"%b' % CANARY.encode())
    inbox = open_inbox()
    inbox.accept(make_canary_entry("a"))
    assert len(find_canary_files(directory)) == 3
    if interface == "workers":
        with make_workers(inbox, id, retries=0, erase=True) as running_workers:
            running_workers.drain()
    else:
        inbox.erase("a") if interface == "method" else cli("erase", "a")
    inbox.close()
    assert not find_canary_files(directory) and len(os.listdir(incoming)) == 1


@pytest.mark.parametrize("stored_entries", [[], [InboxEntry("a", {}, run_id="r", state="closed")]])
def test_erase_by_filter_deletes_temporary_files_and_hidden_copies_with_or_without_entries(
    spool, disable_spool_polling, inbox, incoming, directory, cli, stored_entries
):
    inbox.accept_many(stored_entries)
    for event_id, name_template in ("a", ".tmp-{}"), ("b", ".{}.Ab12cd"):
        spool.put(make_canary_entry(event_id, run_id="r"))
        [path] = incoming.glob("0*")
        path.rename(path.with_name(name_template.format(path.name)))
    cli("erase", "--run=r")
    assert not find_canary_files(directory)


def test_workers_erase_a_temporary_file_that_no_poll_has_listed(
    spool, disable_spool_polling, inbox, make_workers, incoming, directory
):
    def handle_entry(entry):
        spool.put(entry)
        [path] = incoming.iterdir()
        path.rename(path.with_name(f".tmp-{path.name}"))

    inbox.accept(make_canary_entry("a"))
    with make_workers(inbox, handle_entry, retries=0, erase=True):
        wait_until(lambda: inbox.get("a").state == "closed")
    assert not find_canary_files(directory)


def test_rejected_file_is_retried_during_continuous_puts(spool, open_inbox, rejected_texts, caplog):
    def put_and_get_large_entry():
        spool.put(make_entry(time.time_ns()))
        return inbox.get("large")

    inbox = open_inbox()
    inbox.add(make_entry("first"))
    rejected_texts.append(CANARY)
    spool.put(make_canary_entry("large"))
    wait_until(lambda: "and will retry" in caplog.text)
    rejected_texts.clear()
    wait_until(put_and_get_large_entry)


def test_workers_that_shut_down_during_ingestion_recover_no_entry(clock):
    with mount_disk(SimulatedDisk()):
        store, _ = create_stores(clock)
        store.open()
        for index in range(5):
            InboxSpool(PATH).put(make_entry(index))
        workers = SimulatedPool(store, retries=1)
        [start_job] = store.run(workers.pool.create_start_job(workers))
        workers.pool.shut_down()
        store.run(operations.start_next(0, False))
        for _ in range(3):
            store.run()
        assert start_job.is_completed and store.get(0).state == "started"
        store.close()


def test_prune_and_its_dry_run_skip_an_entry_whose_redelivery_is_damaged(spool, directory, incoming, cli):
    with InboxStore(directory) as inbox:
        inbox.accept_many(make_entry(event_id, state="closed") for event_id in "ab")
    spool.put(make_entry("a"))
    next(incoming.iterdir()).write_bytes(b"{")
    assert cli("prune", "--older-than=0s", "--json", "--dry-run", error="incomplete")["pruned"] == 1
    assert cli("prune", "--older-than=0s", "--json")["pruned"] == 1


def test_put_rewrites_its_temporary_file_after_a_concurrent_erase(spool, inbox, monkeypatch):
    def move(handle, name, new_name, original_move=system.DirectoryHandle.move):
        if handle.path.name == "incoming":
            move_attempts.append(name)
            if len(move_attempts) == 1:
                inbox.erase("a")
        original_move(handle, name, new_name)

    move_attempts = []
    inbox.add(make_entry("a"))
    monkeypatch.setattr(system.DirectoryHandle, "move", move)
    spool.put(make_entry("a"))
    wait_until(lambda: inbox.get("a").deliveries == 2)
    assert len(move_attempts) == 2


@pytest.mark.slow
@pytest.mark.parametrize("run_count", [2, 40])
def test_any_number_of_rejected_entries_block_only_their_own_runs(
    spool, directory, incoming, rejected_texts, monkeypatch, run_count, timing
):
    monkeypatch.setattr("inboxstore._spool.consumer._FILES_PER_CHUNK", 16)
    timing.ingestion_retry_delay_s = 0.01
    with InboxStore(directory) as inbox:
        inbox.add(make_entry("first"))
    for index in range(run_count):
        spool.put(InboxEntry(f"large-{index}", {"size": f"large-{index}."}, run_id=index))
    for index in range(run_count):
        spool.put(make_entry(f"blocked-{index}", run_id=index))
    spool.put(make_entry("small"))
    rejected_texts += [f"large-{index}." for index in range(run_count)]
    with InboxStore(directory) as inbox:
        assert get_ids(list_entries(inbox)) == ["first", "small"]
        spool.put(make_entry("later"))
        wait_until(lambda: inbox.get("later"))
        rejected_texts.pop()
        wait_until(lambda: inbox.get(f"blocked-{run_count - 1}"))
        assert inbox.counts()["accepted"] == 5
        rejected_texts.clear()
        wait_until(lambda: not os.listdir(incoming))
        assert all(
            get_ids(inbox.for_run(index)) == [f"large-{index}", f"blocked-{index}"]
            for index in range(run_count)
        )


def test_rejected_redelivery_blocks_no_run_and_rejected_event_blocks_its_redelivery(
    spool, directory, rejected_texts
):
    with InboxStore(directory) as inbox:
        inbox.accept_many([make_entry("first"), make_canary_entry("stored", run_id="r")])
    for entry in make_entry("stored", run_id="r"), make_entry("next", run_id="r"), make_canary_entry("new"):
        spool.put(entry)
    for entry in [*map(make_entry, range(128)), make_entry("new")]:
        spool.put(entry)
    rejected_texts.append(CANARY)
    with InboxStore(directory) as inbox:
        assert inbox.get("next") and inbox.get(127) and not inbox.get("new")


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["open", "backup"])
def test_backlog_of_large_files_is_read_with_bounded_memory(spool, directory, cli, monkeypatch, reader):
    monkeypatch.setattr("inboxstore._base.chunks.MAX_CHUNK_BYTES", 2**20)
    large_entry = InboxEntry("large", {"text": "x" * 2**20})
    for _ in range(30):
        spool.put(large_entry)
    tracemalloc.start()
    try:
        InboxStore(directory).__enter__().close() if reader == "open" else cli("backup", f"{directory}-copy")
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()
    assert reader == "backup" or read_entry_files(directory)["large"]["deliveries"] == 30


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
@pytest.mark.parametrize("error_name", ["KeyboardInterrupt", "TimeoutError"])
def test_put_interrupted_by_a_signal_leaks_no_descriptor_and_later_puts_succeed(directory, error_name):
    program = f"""
        import gc, os, random, signal, sys, time
        from inboxstore import InboxEntry, InboxSpool

        def raise_error(*arguments):
            raise {error_name}

        spool = InboxSpool(sys.argv[1])
        entry = InboxEntry("a", dict())
        rng = random.Random(1)
        interruption_count = 0
        signal.signal(signal.SIGALRM, raise_error)
        gc.disable()  # Otherwise a signal could interrupt the finalizers of an earlier interrupted `put`.
        spool.put(entry)
        initial_fd_count = len(os.listdir("/proc/self/fd"))
        start_time = time.monotonic()
        spool.put(entry)
        put_duration_s = time.monotonic() - start_time
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, put_duration_s))
                spool.put(entry)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except {error_name}:
                interruption_count += 1
        spool.put(entry)
        gc.collect()
        print(interruption_count > 0, len(os.listdir("/proc/self/fd")) - initial_fd_count)
    """
    assert run_python(program, directory) == "True 0\n"


def test_dry_run_includes_a_file_that_is_ingested_concurrently(spool, directory, cli, monkeypatch):
    def iter_names(handle, original_iter_names=system.DirectoryHandle.iter_names):
        if handle.path.name == "incoming" and not listed_handles:
            listed_handles.append(handle)
            InboxStore(directory).__enter__().close()
        return original_iter_names(handle)

    listed_handles = []
    spool.put(make_entry("a", run_id="r"))
    monkeypatch.setattr(system.DirectoryHandle, "iter_names", iter_names)
    assert cli("erase", "--run=r", "--dry-run", "--json")["erased"] == ["a"]
