"""Entries that other processes spool for the owner process of an inbox."""

import errno
import os
import subprocess
import threading
import time

import pytest

from inboxstore import InboxSpool, InboxStore, InvalidInputError, StoreFailedError, UnsafePathError
from inboxstore._admin import backup
from inboxstore._fs import system
from simulated_disk import make_os_error
from support import (
    RENAME,
    build_python_command,
    get_entry_path,
    get_ids,
    list_entries,
    make_entry,
    make_token_entry,
    needs_posix,
    read_entry_files,
    run_python,
    wait_until,
    write_private,
)


def test_inbox_ingests_spooled_files_before_completing_any_call(spool, open_inbox, directory, incoming, cli):
    assert not directory.exists()
    thread_count = threading.active_count()
    for entry in make_token_entry("a", "old", 1), make_entry("b"), make_token_entry("a", "new", 2):
        assert spool.put(entry) is None
    assert threading.active_count() <= thread_count and cli("stats", "--json")["incoming"] == 3
    assert list_entries(open_inbox()) == [make_token_entry("a", "new", 2, deliveries=2), make_entry("b")]
    assert not os.listdir(incoming)


def test_open_inbox_ingests_a_put_in_the_background_and_wakes_its_workers(spool, inbox, make_workers):
    with make_workers(inbox, id, retries=0):
        spool.put(make_entry("a"))
        wait_until(lambda: inbox.counts()["closed"])


def test_drain_ingests_puts_from_the_caller_and_from_handlers(spool, open_inbox, make_workers):
    inbox = open_inbox()
    with make_workers(
        inbox, lambda event: event.event_id == "a" and spool.put(make_entry("b")), retries=0
    ) as running_workers:
        spool.put(make_entry("a"))
        running_workers.drain()
        assert inbox.counts()["closed"] == 2


def test_drain_does_not_wait_for_a_poll(spool, open_inbox, make_workers, timing):
    timing.background_poll_interval_s = 600
    inbox = open_inbox()
    with make_workers(inbox, id, retries=0) as running_workers:
        spool.put(make_entry("a"))
        running_workers.drain(timeout=30)
        assert inbox.get("a").state == "closed"


def test_puts_keep_their_order_if_the_clock_does_not_advance(spool, open_inbox, monkeypatch):
    monkeypatch.setattr("inboxstore._spool.consumer._FILES_PER_CHUNK", 3)
    with monkeypatch.context() as patch:
        patch.setattr("inboxstore._spool.producer.time_ns", lambda: 10**18)
        patch.setattr("inboxstore._spool.producer._MAX_TICK_MS", 1)
        for index in range(20):
            spool.put(make_entry(index))
    assert get_ids(list_entries(open_inbox())) == list(map(str, range(20)))


def test_listing_that_misses_an_earlier_put_preserves_the_order(spool, incoming, monkeypatch):
    def iter_names(handle, original_iter_names=system.DirectoryHandle.iter_names):
        if handle.path != incoming or len(put_results) >= 8:
            return original_iter_names(handle)
        earlier_names = list(original_iter_names(handle))
        for _ in range(2):  # Two puts occur during the listing, which includes only the second file.
            put_results.append(spool.put(make_entry(len(put_results))))
        return [*earlier_names, max(original_iter_names(handle))]

    put_results = [spool.put(make_entry(0)), spool.put(make_entry(1))]
    monkeypatch.setattr(system.DirectoryHandle, "iter_names", iter_names)
    with InboxStore(incoming.parent) as inbox:
        wait_until(lambda: inbox.counts()["accepted"] == 8)
        assert get_ids(list_entries(inbox)) == list(map(str, range(8)))


@needs_posix
def test_forked_processes_share_one_spool_while_an_owner_process_runs(inbox, directory):
    program = """
        import os, sys
        from inboxstore import InboxEntry, InboxSpool
        spool = InboxSpool(sys.argv[1])
        spool.put(InboxEntry("shared", {}))
        for child_index in range(3):
            if os.fork() == 0:
                for index in range(30):
                    spool.put(InboxEntry(f"{child_index}-{index}", {}, run_id=child_index))
                spool.put(InboxEntry("shared", {}))
                os._exit(0)
        assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
    """
    run_python(program, directory)
    wait_until(lambda: (shared_entry := inbox.get("shared")) and shared_entry.deliveries == 4)
    assert [get_ids(inbox.for_run(child_index)) for child_index in range(3)] == [
        [f"{child_index}-{index}" for index in range(30)] for child_index in range(3)
    ]


def test_unreadable_file_is_logged_once_and_kept_for_check_and_repair(
    spool, incoming, directory, cli, caplog, timing
):
    timing.spool_rescan_interval_s = 0
    spool.put(make_token_entry("damaged", "c4n4ry", 1))
    [damaged_path] = incoming.iterdir()
    damaged_path.write_bytes(damaged_path.read_bytes()[:-1])
    with InboxStore(directory) as inbox:
        for index in range(3):
            spool.put(make_entry(index))
            wait_until(lambda index=index: inbox.get(index))
    assert caplog.text.count("cannot be read") == 1 and "c4n4ry" not in caplog.text
    [problem] = cli("check", "--json", status=1)["problems"]
    assert (problem["file"], problem["kind"]) == (f"incoming/{damaged_path.name}", "damaged")
    assert cli("repair", "--json")["repaired"][0]["moved_to"] == f"damaged/{damaged_path.name}"
    assert not os.listdir(incoming) and cli("check")


def test_only_stale_temporary_files_are_removed(spool, incoming, open_inbox, caplog):
    spool.put(make_entry("a"))
    for name in ".tmp-stale", ".tmp-recent":
        write_private(incoming / name, b"{")
    os.utime(incoming / ".tmp-stale", (time.time() - 3600,) * 2)
    assert (
        get_ids(list_entries(open_inbox())) == ["a"]
        and os.listdir(incoming) == [".tmp-recent"]
        and not caplog.text
    )


@pytest.mark.parametrize("files_per_chunk", [1, 3])
def test_unwritable_entry_stays_spooled_and_blocks_only_its_run(
    files_per_chunk, spool, directory, incoming, monkeypatch, caplog
):
    def rename(name, new_name, *arguments, **options):
        if is_disk_full and new_name.endswith(get_entry_path(directory, "first").name):
            raise make_os_error(errno.ENOSPC)
        original_rename(name, new_name, *arguments, **options)

    original_rename = getattr(*RENAME)
    monkeypatch.setattr("inboxstore._spool.consumer._FILES_PER_CHUNK", files_per_chunk)
    monkeypatch.setattr(*RENAME, rename)
    is_disk_full, event_ids = True, ["other-1", "first", "second", "third", "other-2"]
    for event_id in event_ids:
        spool.put(make_entry(event_id, run_id=None if event_id.startswith("other") else "r"))
    with InboxStore(directory) as inbox:
        assert get_ids(list_entries(inbox)) == ["other-1", "other-2"] and len(os.listdir(incoming)) == 3
        is_disk_full = False
        wait_until(lambda: not os.listdir(incoming))
        assert get_ids(inbox.for_run("r")) == event_ids[1:4] and {
            entry.deliveries for entry in list_entries(inbox)
        } == {1}
    assert caplog.text.count("and will retry") == 1


def test_undeletable_file_counts_as_one_delivery(spool, directory, incoming, monkeypatch, caplog, timing):
    def remove(handle, name, original_remove=system.DirectoryHandle.remove):
        if handle.path == incoming and len(failed_removals) < 3:
            failed_removals.append(name)
            raise make_os_error(errno.EACCES)
        return original_remove(handle, name)

    failed_removals = []
    timing.spool_rescan_interval_s = 0
    monkeypatch.setattr(system.DirectoryHandle, "remove", remove)
    spool.put(make_entry("a"))
    with InboxStore(directory) as inbox:
        wait_until(lambda: not os.listdir(incoming))
        assert inbox.get("a").deliveries == 1 and caplog.text.count("cannot be deleted") == 1


@needs_posix
@pytest.mark.parametrize("non_private_path", [".", "incoming"])
def test_non_private_directory_is_rejected_unless_fix_permissions_is_set(spool, directory, non_private_path):
    spool.put(make_entry("a"))
    for open_directory in (
        lambda **options: InboxSpool(directory, **options).put(make_entry("b")),
        lambda **options: InboxStore(directory, **options).__enter__().close(),
    ):
        (directory / non_private_path).chmod(0o770)
        with pytest.raises(UnsafePathError, match="chmod 700"):
            open_directory()
        open_directory(fix_permissions=True)
        assert {path.stat().st_mode & 0o077 for path in (directory, *directory.rglob("*"))} == {0}
    assert set(read_entry_files(directory)) == {"a", "b"}


@needs_posix
def test_put_fails_if_the_directory_is_moved_during_the_put(spool, directory, monkeypatch):
    def rename(*names, original_rename=os.rename, **options):
        original_rename(*names, **options)
        original_rename(directory, f"{directory}~")

    with monkeypatch.context() as patch, pytest.raises(StoreFailedError, match="is missing"):
        patch.setattr(os, "rename", rename)
        spool.put(make_entry("a"))
    with pytest.raises(FileNotFoundError, match="is missing"):
        spool.put(make_entry("b"))
    os.rename(f"{directory}~", directory)
    spool.put(make_entry("c"))
    with InboxStore(directory) as inbox:
        assert get_ids(list_entries(inbox)) == ["a", "c"]


def test_invalid_arguments_create_no_directory(spool, directory):
    with pytest.raises(InvalidInputError, match="must be an InboxEntry"):
        spool.put({"id": "a"})
    with pytest.raises(InvalidInputError, match="fix_permissions"):
        InboxSpool(directory, fix_permissions="yes")
    assert not directory.exists()


def test_backup_includes_spooled_files(spool, cli, tmp_path):
    spool.put(make_entry("a"))
    assert cli("backup", str(tmp_path / "copy"), "--json")["incoming"] == 1
    with InboxStore(tmp_path / "copy") as backup_inbox:
        assert list_entries(backup_inbox) == [make_entry("a")]


def test_backup_includes_a_file_that_is_ingested_concurrently(spool, cli, directory, tmp_path, monkeypatch):
    def list_names_then_ingest(path, observer, original_list_names=backup._list_entry_names):
        names = original_list_names(path, observer)
        InboxStore(directory).__enter__().close()
        return names

    spool.put(make_entry("a"))
    monkeypatch.setattr(backup, "_list_entry_names", list_names_then_ingest)
    cli("backup", str(tmp_path / "copy"))
    with InboxStore(tmp_path / "copy") as backup_inbox:
        assert backup_inbox.get("a")


@pytest.mark.slow
def test_killed_producer_loses_no_acknowledged_put(inbox, directory):
    program = """
        import itertools, sys
        from inboxstore import InboxEntry, InboxSpool
        for index in itertools.count():
            InboxSpool(sys.argv[1]).put(InboxEntry(index, {}))
            print(index, flush=True)
    """
    with subprocess.Popen(build_python_command(program, directory), stdout=subprocess.PIPE) as producer:
        acknowledged_ids = [int(producer.stdout.readline()) for _ in range(50)]
        producer.kill()
    wait_until(lambda: not list(directory.glob("incoming/*.json")))
    assert all(map(inbox.get, acknowledged_ids))


def test_dry_run_counts_spooled_files(spool, cli, directory):
    with InboxStore(directory, clock=lambda: time.time() - 7200) as inbox:
        inbox.accept_many([make_entry("stored", run_id="r"), make_entry("redelivered", state="closed")])
    for entry in make_entry("spooled", run_id="r"), make_entry("redelivered"):
        spool.put(entry)
    assert cli("show", "spooled", "--json")["file"].startswith("incoming/")
    commands = ["prune", "--older-than=1h", "--json"], ["erase", "--run=r", "--json"]
    dry_run_reports = [cli(*command, "--dry-run") for command in commands]
    assert dry_run_reports == [cli(*command) | {"dry_run": True} for command in commands]
    assert dry_run_reports[1]["erased"] == ["stored", "spooled"]


@needs_posix
def test_drain_timeout_error_reports_spooled_files(spool, open_inbox, make_workers, incoming):
    spool.put(make_entry("a"))
    with make_workers(open_inbox(), id, retries=0) as running_workers:
        running_workers.drain()
        incoming.chmod(0o750)
        with pytest.raises(TimeoutError, match="remain in incoming/"):
            running_workers.drain(timeout=0)


def test_subdirectory_renamed_as_check_recommends_is_ignored(spool, incoming, cli):
    spool.put(make_entry("a"))
    (incoming / "subdirectory").mkdir()
    assert "subdirectory~" in cli("check", status=1)
    (incoming / "subdirectory").rename(incoming / "subdirectory~")
    assert cli("check") and cli("stats", "--json")["incoming"] == 1
