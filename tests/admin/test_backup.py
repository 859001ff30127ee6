"""Tests the `backup` command on closed, open and damaged stores, and on a full disk."""

import errno
import itertools
import os
import subprocess
import threading
import time
from datetime import timedelta

import pytest

from inboxstore import DamagedStoreError, InboxSpool, InboxStore, JtiStore
from inboxstore._admin import backup
from inboxstore._cli.main import main
from inboxstore._fs import system
from simulated_disk import make_os_error
from support import (
    build_python_command,
    describe_entry,
    get_entry_path,
    list_entries,
    make_entry,
    make_token_entry,
    needs_posix,
    snapshot_directory,
)

UNTIL_MS = (int(time.time()) + 3600) * 1000


@pytest.fixture(autouse=True)
def stored_entries(directory):
    with InboxStore(directory) as inbox, JtiStore(directory) as jtis:
        inbox.accept_many(
            [make_token_entry("a", "secret", 1, state="started", run_id="r"), make_entry("b", run_id="r")]
        )
        inbox.accept_many(make_entry(index, state="closed") for index in range(5))
        inbox.fail("a", "TimeoutError", retry_in=timedelta(0))
        inbox.pause()
        jtis.claim("used", UNTIL_MS, event_id="a")
        return list(map(describe_entry, list_entries(inbox)))


@pytest.fixture
def backup_directory(tmp_path):
    return tmp_path / "backups" / "monday"


def test_backup_is_private_and_complete(cli, directory, backup_directory, stored_entries):
    original_snapshot = snapshot_directory(directory)
    assert cli("backup", str(backup_directory), "--json") == {
        "directory": str(backup_directory),
        "entries": 7,
        "incoming": 0,
        "jtis": 1,
    }
    assert snapshot_directory(directory) == original_snapshot and os.listdir(backup_directory.parent) == [
        "monday"
    ]
    cli("check", path=backup_directory)
    with InboxStore(backup_directory) as inbox, JtiStore(backup_directory) as jtis:
        assert list(map(describe_entry, list_entries(inbox))) == stored_entries and inbox.start_next() is None
        assert jtis.claim("used", UNTIL_MS, event_id="a") and not jtis.claim("used", UNTIL_MS, event_id="b")


def test_backup_overwrites_no_existing_path(cli, directory, backup_directory):
    cli("backup", str(directory), status=1, error="already exists")
    cli("backup", str(get_entry_path(directory, "a")), status=1, error="already exists")
    cli("backup", str(directory / "copy"), status=1, error="within the store itself")
    backup_directory.parent.mkdir()
    system.make_directory(staging_directory := backup_directory.with_name("monday.unfinished"))
    (staging_directory / "unrelated").write_text("")
    cli("backup", str(backup_directory), status=1, error="is not an unfinished backup")
    assert "unrelated" in os.listdir(staging_directory) and not backup_directory.exists()


@pytest.mark.parametrize("damaged_file", ["entry", "jti.jsonl"])
def test_backup_of_damaged_store_fails_without_a_copy(cli, directory, backup_directory, damaged_file):
    (get_entry_path(directory, "b") if damaged_file == "entry" else directory / damaged_file).write_text("{")
    cli("backup", str(backup_directory), status=1, error="is damaged")
    assert not backup_directory.exists() and not list(backup_directory.parent.glob("*/entry-*"))


def test_backup_to_full_disk_fails_and_deletes_the_partial_copy(cli, backup_directory, monkeypatch):
    def write_until_full(fd, data, original_write=os.write):
        if next(write_counter) >= allowed_write_count:
            raise make_os_error(errno.ENOSPC)
        return original_write(fd, data)

    for allowed_write_count in range(1, 9):
        write_counter = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", write_until_full)
            cli("backup", str(backup_directory), status=1, error=os.strerror(errno.ENOSPC))
        assert not backup_directory.exists() and not list(backup_directory.parent.glob("*/entry-*")), (
            allowed_write_count
        )
    cli("backup", str(backup_directory))


@pytest.mark.slow
def test_directory_of_killed_backup_is_rejected_as_unfinished(cli, directory, backup_directory):
    script = """
        import os, sys
        from inboxstore._admin import backup
        from inboxstore._cli import main
        backup._read_jti_log = lambda source: os._exit(9)
        main.main(["backup", *sys.argv[1:]])
    """
    assert subprocess.call(build_python_command(script, directory, backup_directory)) == 9
    [staging_directory] = backup_directory.parent.iterdir()
    assert staging_directory != backup_directory and list(staging_directory.glob("entry-*"))
    for store_class in InboxStore, JtiStore:
        with pytest.raises(DamagedStoreError, match="unfinished backup"), store_class(staging_directory):
            pass
    with pytest.raises(DamagedStoreError, match="unfinished backup"):
        InboxSpool(staging_directory).put(make_entry("lost"))
    assert "unfinished backup" in cli("check", path=staging_directory, status=1)
    cli("repair", path=staging_directory, status=1, error="unfinished backup")
    cli(
        "backup",
        str(backup_directory.with_name("second")),
        path=staging_directory,
        status=1,
        error="unfinished backup",
    )
    cli("backup", str(backup_directory), path=staging_directory, status=1, error="within the store itself")
    assert list(staging_directory.glob("entry-*"))
    with InboxStore(directory) as inbox:
        inbox.prune(timedelta(0))
    assert (
        cli("backup", str(backup_directory), "--json")["entries"]
        == len(list(backup_directory.glob("entry-*")))
        == 2
    )


def test_backup_killed_before_final_rename_does_not_block_the_next_backup(cli, directory, backup_directory):
    script = """
        import os, sys
        from inboxstore._cli import main
        from inboxstore._fs import system
        system.move_directory = lambda *paths: os._exit(9)
        main.main(["backup", *sys.argv[1:]])
    """
    assert subprocess.call(build_python_command(script, directory, backup_directory)) == 9
    assert cli("backup", str(backup_directory), "--json")["entries"] == 7
    assert os.listdir(backup_directory.parent) == [backup_directory.name] and not list(
        backup_directory.glob(".*")
    )


def test_backup_write_error_names_the_target_instead_of_the_source(
    cli, directory, backup_directory, capsys, monkeypatch
):
    def fail_spooled_write(fd, data, original_write=os.write):
        if b"spooled" in data:
            raise make_os_error(errno.ENOSPC)
        return original_write(fd, data)

    InboxSpool(directory).put(make_entry("spooled"))
    monkeypatch.setattr(os, "write", fail_spooled_write)
    assert main(["backup", str(directory), str(backup_directory)]) == 1
    stderr = capsys.readouterr().err
    assert (
        os.strerror(errno.ENOSPC) in stderr and backup_directory.name in stderr and "unreadable" not in stderr
    )


def test_backup_skips_the_spool_files_that_ingestion_skips(cli, directory, backup_directory):
    InboxSpool(directory).put(make_entry("spooled"))
    next(directory.glob("incoming/*")).chmod(0o644)
    (directory / "incoming/.DS_Store").write_bytes(b"\0")
    assert cli("backup", str(backup_directory), "--json")["incoming"] == 1
    (directory / "incoming/subdirectory").mkdir()
    assert (
        cli("backup", f"{backup_directory}-2", "--json", error="skipped files in incoming/: 1")["incoming"]
        == 1
    )


def test_backup_rereads_jti_header_torn_by_concurrent_claim(cli, backup_directory, monkeypatch):
    def read_torn_header(fd, size, original_read=system.read):
        data = original_read(fd, size)
        return (
            data.replace(b'"batches": ', b'"batches":9')
            if b'"batches"' in data and not next(read_counter)
            else data
        )

    read_counter = itertools.count()
    monkeypatch.setattr(system, "read", read_torn_header)
    assert cli("backup", str(backup_directory), "--json")["jtis"] == 1 and next(read_counter) == 2


def test_backup_copies_entry_that_a_directory_listing_omits(cli, directory, backup_directory, monkeypatch):
    def list_names_omitting_entry(handle, original_iter_names=system.DirectoryHandle.iter_names):
        if handle.path != directory:
            return original_iter_names(handle)
        inbox.redelivered("b")
        return [name for name in original_iter_names(handle) if name != get_entry_path(directory, "b").name]

    with InboxStore(directory) as inbox:
        monkeypatch.setattr(system.DirectoryHandle, "iter_names", list_names_omitting_entry)
        assert cli("backup", str(backup_directory), "--json")["entries"] == 7


@needs_posix
def test_backup_never_has_a_later_event_closed_before_an_earlier_one(
    cli, directory, backup_directory, monkeypatch
):
    def decode_and_close_run(name, data, time_us, original_decode=backup.decode_entry_file):
        if (
            name in (get_entry_path(directory, "a").name, get_entry_path(directory, "b").name)
            and next(read_counter) == trigger_index
        ):
            for event_id in "ab":
                inbox.set_state(event_id, "closed")
        return original_decode(name, data, time_us)

    monkeypatch.setattr(backup, "decode_entry_file", decode_and_close_run)
    for trigger_index in range(4):
        with InboxStore(directory) as inbox:
            read_counter = itertools.count()
            for event_id in "ab":
                inbox.set_state(event_id, "accepted")
            cli("backup", f"{backup_directory}-{trigger_index}")
        with InboxStore(f"{backup_directory}-{trigger_index}") as copied_inbox:
            assert [entry.state for entry in copied_inbox.for_run("r")] != ["accepted", "closed"]


@pytest.mark.slow
@needs_posix
def test_backup_during_writes_and_compaction_contains_all_acknowledged_data(
    cli, directory, backup_directory, thread_pool, timing
):
    def rewrite_entries():
        while not stop_event.is_set():
            inbox.accept_many(make_entry(f"hot-{index}", type=f"hot-{index}") for index in range(50))

    def receive_events():
        for index in itertools.takewhile(lambda _: not stop_event.is_set(), itertools.count()):
            assert jtis.claim(f"jti-{index}", UNTIL_MS)
            acknowledged_entries.append(inbox.accept(make_entry(f"new-{index}", type=f"new-{index}")))
            jtis.remember(f"jti-{index}", UNTIL_MS + 1)
            compaction_results.append(jtis.prune())

    timing.background_poll_interval_s = 0.01
    stop_event, acknowledged_entries, compaction_results = threading.Event(), [], []
    with InboxStore(directory) as inbox, JtiStore(directory) as jtis:
        inbox.accept_many(make_entry(f"hot-{index}", type=f"hot-{index}") for index in range(50))
        load_futures = [thread_pool.submit(rewrite_entries), thread_pool.submit(receive_events)]
        try:
            for backup_index in range(8):
                acknowledged_count = len(acknowledged_entries)
                cli("backup", f"{backup_directory}-{backup_index}")
                with (
                    InboxStore(f"{backup_directory}-{backup_index}") as copied_inbox,
                    JtiStore(f"{backup_directory}-{backup_index}") as copied_jtis,
                ):
                    expected_ids = [
                        *(f"hot-{index}" for index in range(50)),
                        *(f"new-{index}" for index in range(acknowledged_count)),
                    ]
                    assert [copied_inbox.get(event_id).type for event_id in expected_ids] == expected_ids
                    assert all(copied_jtis.seen(f"jti-{index}") for index in range(acknowledged_count))
        finally:
            stop_event.set()
        assert [future.result() for future in load_futures] == [None, None] and len(compaction_results) > 8
