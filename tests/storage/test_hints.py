"""An open with hints must load the same state as an open without hints, after any change to the directory.

An incorrect hint could hide an unfinished entry.
"""

import errno
import fnmatch
import os
import subprocess
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inboxstore import DamagedStoreError, InboxEntry, InboxStore, UnsafePathError
from inboxstore._base.timing import Timing
from inboxstore._entries.record import STATES, Record
from inboxstore._fs import system
from inboxstore._inbox import operations
from inboxstore._storage import closed_index, hints
from inboxstore._storage.names import get_entry_file_name
from simulated_disk import SYSTEMS, SimulatedDisk, make_os_error
from simulation import PATH, create_stores, dump_state, mount_disk, recover_state, set_durable_file
from support import (
    NOW,
    UUID_A,
    FakeClock,
    build_python_command,
    describe_entry,
    get_entry_path,
    get_ids,
    list_entries,
    make_entry,
    make_token_entry,
    needs_posix,
    snapshot_directory,
    wait_until,
    write_private,
)

EVENT_IDS = [UUID_A, *"abcdefg"]


@pytest.fixture
def hints_file(directory):
    return directory / "inbox.hints"


@pytest.fixture
def populated_store(directory, clock):
    with InboxStore(directory, clock=clock) as inbox:
        inbox.accept_many(
            make_token_entry(event_id, "c4n4ry", 1, state="closed", run_id="r") for event_id in EVENT_IDS
        )
        inbox.add(make_entry("unfinished"))


@pytest.fixture
def opened_entry_files(monkeypatch):
    def open_file(handle, name, original_open=system.DirectoryHandle.open, **options):
        if name.startswith("entry-"):
            opened_names.append(name)
        return original_open(handle, name, **options)

    opened_names = []
    monkeypatch.setattr(system.DirectoryHandle, "open", open_file)
    return opened_names


def load_state(directory, **options):
    with InboxStore(directory, **options) as inbox:
        return inbox.counts(), list(map(describe_entry, list_entries(inbox))), get_ids(inbox.for_run("r"))


def assert_same_state_without_hints(directory):
    state_with_hints = load_state(directory)
    (directory / "inbox.hints").unlink(missing_ok=True)
    assert state_with_hints == load_state(directory)
    return state_with_hints[0]


def test_open_and_report_commands_read_no_closed_entry_file(
    populated_store, directory, opened_entry_files, cli, hints_file
):
    InboxStore(directory).__enter__().close()
    total_bytes = sum(path.stat().st_size for path in directory.glob("entry-*"))
    assert cli("stats", "--json")["bytes"] == total_bytes and cli(
        "list", "--state=accepted", "--state=waiting"
    )
    assert cli("list", "--run=other", "--json") == cli("list", "--error=x", "--json") == []
    assert cli("prune", "--older-than=0s", "--dry-run") and cli("prune", "--older-than=0s")
    assert set(opened_entry_files) == {get_entry_file_name("unfinished")}


def test_hints_are_private_contain_no_entry_data_and_are_not_backed_up(
    populated_store, hints_file, cli, tmp_path
):
    assert b"c4n4ry" not in hints_file.read_bytes() and b'"n"' not in hints_file.read_bytes()
    assert os.name != "posix" or hints_file.stat().st_mode & 0o777 == 0o600
    cli("backup", str(tmp_path / "copy"))
    assert not (tmp_path / "copy/inbox.hints").exists()


@pytest.mark.slow
@pytest.mark.parametrize("trigger", ["time", "count", "the open"])
def test_hints_are_saved_before_the_process_is_killed(directory, opened_entry_files, trigger):
    program = """
        import os, sys, time
        from inboxstore import InboxEntry, InboxStore
        from inboxstore._commit.engine import Engine
        from inboxstore._storage import hints
        limits = (0.05, 4096) if sys.argv[2] == "time" else (600, 1)
        Engine.timing.hints_save_interval_s, hints._MAX_UNSAVED_ROWS = limits
        with InboxStore(sys.argv[1]) as inbox:
            if sys.argv[2] != "the open":
                inbox.accept_many(InboxEntry(index, {}, state="closed") for index in range(20))
            path = f"{sys.argv[1]}/inbox.hints"
            while not (os.path.exists(path) and os.path.getsize(path) > 100):
                time.sleep(0.01)
            os._exit(9)
    """
    if trigger == "the open":
        with InboxStore(directory) as inbox:
            inbox.accept_many(make_entry(index, state="closed") for index in range(20))
        (directory / "inbox.hints").unlink()
    assert subprocess.call(build_python_command(program, directory, trigger), timeout=60) == 9
    with InboxStore(directory) as inbox:
        assert inbox.counts()["closed"] == 20 and len(opened_entry_files) < 20


def test_in_place_edit_that_preserves_size_and_mtime_is_detected(populated_store, directory):
    path = get_entry_path(directory, "a")
    original_stat = path.stat()
    with path.open("r+b") as file:
        edited_data = file.read().replace(b'"closed"', b'"waiting"').replace(b"c4n4ry", b"c4n4r", 1)
        file.seek(0)
        file.write(edited_data)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (original_stat.st_size, original_stat.st_ino)
    assert assert_same_state_without_hints(directory)["waiting"] == 1


def test_file_deleted_damaged_or_renamed_while_the_store_is_closed_is_detected(populated_store, directory):
    get_entry_path(directory, "a").unlink()
    get_entry_path(directory, "b").rename(directory / "renamed")
    with InboxStore(directory) as inbox:
        assert inbox.counts()["closed"] == len(EVENT_IDS) - 2
    write_private(get_entry_path(directory, "c"), b"{")
    with pytest.raises(DamagedStoreError, match=get_entry_file_name("c")):
        load_state(directory)


@needs_posix
def test_non_private_mode_is_detected_and_the_fixed_file_is_read_only_once(
    populated_store, directory, opened_entry_files
):
    get_entry_path(directory, "a").chmod(0o644)
    with pytest.raises(UnsafePathError, match="chmod 600"):
        load_state(directory)
    InboxStore(directory, fix_permissions=True).__enter__().close()
    opened_entry_files.clear()
    InboxStore(directory).__enter__().close()
    assert opened_entry_files == [get_entry_file_name("unfinished")]


@needs_posix
def test_world_writable_hints_are_ignored(populated_store, directory, hints_file, opened_entry_files):
    hints_file.chmod(0o666)
    InboxStore(directory).__enter__().close()
    assert len(opened_entry_files) == len(EVENT_IDS) + 1 and hints_file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("restored_part", ["the files", "the hints", "everything"])
def test_hints_do_not_change_the_state_of_a_restored_copy(populated_store, directory, clock, restored_part):
    with InboxStore(directory, clock=clock) as inbox:
        inbox.set_state("a", "waiting")
    snapshot = snapshot_directory(directory)
    with InboxStore(directory, clock=clock) as inbox:
        inbox.set_state("a", "closed")
        inbox.set_state("b", "waiting")
    pattern = {"the files": "entry-*", "the hints": "*.hints", "everything": "*.*"}[restored_part]
    for name in fnmatch.filter(snapshot, pattern):
        write_private(directory / name, snapshot[name][0])
        os.utime(directory / name, ns=(snapshot[name][1],) * 2)
    assert assert_same_state_without_hints(directory)["waiting"] == 1
    with InboxStore(directory) as inbox:
        assert get_ids(inbox.in_states("waiting")) == ["b" if restored_part == "the hints" else "a"]


def test_writes_by_a_release_that_ignores_hints_are_detected(populated_store, directory, clock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hints.Hints, "save", lambda *arguments: iter(()))
        with InboxStore(directory, clock=clock) as inbox:
            inbox.set_state("a", "accepted")
            inbox.prune(timedelta(0))
            inbox.accept_many([make_entry("b", state="closed"), make_entry("c", run_id="r")])
    assert assert_same_state_without_hints(directory) == dict(zip(STATES, [3, 0, 0, 1], strict=True))


@pytest.mark.parametrize("fault", ["a directory", "a full disk", "a deleted file"])
def test_unwritable_or_deleted_hints_cause_only_extra_reads(
    populated_store, directory, hints_file, monkeypatch, fault, opened_entry_files, caplog
):
    def raise_disk_full(fd, data, *offset):
        raise make_os_error(errno.ENOSPC)

    with monkeypatch.context() as patch, InboxStore(directory) as inbox:
        inbox.redelivered("a")
        if fault == "a full disk":
            patch.setattr(system, "write_at", raise_disk_full)
        else:
            hints_file.unlink()
        if fault == "a directory":
            hints_file.mkdir()
    opened_entry_files.clear()
    with InboxStore(directory) as inbox:
        assert len(opened_entry_files) == {"a directory": 9, "a full disk": 2, "a deleted file": 1}[fault]
        assert inbox.get("a").deliveries == 2
    assert not list(directory.glob(".tmp-*")) and not caplog.text


def test_idle_store_rewrites_a_deleted_hints_file(populated_store, directory, hints_file, timing):
    timing.hints_save_interval_s = 0.01
    with InboxStore(directory):
        hints_file.unlink()
        wait_until(hints_file.exists)


def test_hints_file_size_is_bounded_by_the_entry_count(directory, hints_file, clock):
    file_sizes = []
    for iteration in range(30):
        clock.now += 1
        with InboxStore(directory, clock=clock, retention=timedelta(seconds=10)) as inbox:
            inbox.accept_many(make_entry(f"{iteration}-{index}", state="closed") for index in range(2))
        file_sizes.append(hints_file.stat().st_size)
    assert max(file_sizes) < 1.5 * file_sizes[9]
    with InboxStore(directory, clock=clock) as inbox:
        inbox.prune(timedelta(0))
    assert not hints_file.exists()


def test_uppercase_file_name_is_found_at_every_open(populated_store, directory):
    canonical_path = get_entry_path(directory, UUID_A)
    canonical_path.rename(canonical_path.with_name(f"entry-{UUID_A.upper()}.json"))
    for deliveries in 2, 3:
        with InboxStore(directory) as inbox:
            assert inbox.redelivered(UUID_A).deliveries == deliveries
    assert len(list(directory.glob("entry-*"))) == len(EVENT_IDS) + 1


def test_check_and_repair_read_every_file_regardless_of_hints(populated_store, opened_entry_files, cli):
    cli("check")
    cli("repair")
    assert len(opened_entry_files) == 2 * (len(EVENT_IDS) + 1)


# The remaining tests use a simulated file system, which can freeze its clock and reuses inodes immediately.


@pytest.fixture(params=sorted(set(SYSTEMS) - {"macos"}))
def disk(request):
    with mount_disk(SimulatedDisk(system=request.param)) as disk:
        yield disk


@pytest.fixture
def store(disk, clock):
    store = create_stores(clock)[0]
    store.run(*operations.accept_many(make_entry(f"other-{index}", state="closed") for index in range(9)))
    store.engine.prepare_close()
    yield store
    store.close()


def load_state_after_kill(disk):
    """Simulate a process kill, reopen the inbox on the same file system, and return its state and counts."""
    disk_after_kill = disk.copy_after_kill()
    with mount_disk(disk_after_kill):
        store, jti_store = create_stores(FakeClock())
        store.open()
        state_and_counts = dump_state(store, jti_store), store.engine.index.count_by_state()
        store.close()
    return state_and_counts


def get_file_metadata(event_id, disk):
    node = disk.get_node(f"{PATH}/{get_entry_file_name(event_id)}")
    return node.inode, len(node.data), node.mtime_ns, node.ctime_ns


def replace_with_waiting_entry(store, disk):
    """Prune entry "a", and add it again as `waiting`, in a file with the same inode, size and timestamps."""
    original_metadata = get_file_metadata("a", disk)
    store.engine._publish_changes(
        [], store.engine._remove_entry_files([store.engine.index.locate_entry("a")])[0]
    )
    store.run(operations.add(InboxEntry("a", {"n": 1}, state="waiting")))
    assert get_file_metadata("a", disk) == original_metadata


@pytest.mark.parametrize("save_time", ["within the tick", "after the tick"])
def test_id_pruned_and_added_again_within_one_clock_tick_is_detected(disk, store, save_time):
    disk.now_ns, disk.tick_ns = disk.now_ns + 1, 0
    store.run(operations.add(InboxEntry("a", {"n": 10}, state="closed")))
    if save_time == "within the tick":
        store.engine.prepare_close()
    replace_with_waiting_entry(store, disk)
    if save_time == "after the tick":
        disk.tick_ns = 1
        store.engine.prepare_close()
    assert load_state_after_kill(disk)[1]["waiting"] == 1


def test_new_hints_file_omits_files_changed_within_the_current_tick(disk, store):
    disk.now_ns, disk.tick_ns = disk.now_ns + 1, 0
    store.run(operations.add(InboxEntry("a", {"n": 10}, state="closed")))
    set_durable_file(disk, "inbox.hints", b"")
    store.engine.prepare_close()
    replace_with_waiting_entry(store, disk)
    assert load_state_after_kill(disk)[1]["waiting"] == 1


def test_entry_retried_and_closed_again_on_the_same_inode_is_reloaded(disk, store):
    store.run(operations.add(make_entry("a", state="closed")))
    store.engine.prepare_close()
    original_metadata = get_file_metadata("a", disk)
    for write in operations.set_state("a", "accepted", None), operations.erase("a"):
        store.run(write)
    assert get_file_metadata("a", disk)[0] == original_metadata[0]
    assert load_state_after_kill(disk)[0] == dump_state(store, create_stores(FakeClock())[1])
    assert recover_state(disk.get_visible_image())["entry", "a"][0].envelope == {}


def test_rename_that_preserves_ctime_is_detected(disk, store):
    directory_node, name = disk.get_node(PATH), get_entry_file_name("other-0")
    directory_node.update_entries({name: None, f"{name}.old": directory_node.entries[name]})
    assert load_state_after_kill(disk)[1]["closed"] == 8


@pytest.mark.parametrize("changed_field", ["inode", "size", "time"])
def test_change_of_inode_size_or_mtime_is_detected_without_ctime(disk, store, changed_field):
    node = disk.get_node(f"{PATH}/{get_entry_file_name('other-0')}")
    node.data = node.data.replace(b'"closed"', b'"waiting"')
    if changed_field != "size":
        node.data = node.data.replace(b'"seq":null', b'"seq":100')
    node.inode += 100 * (changed_field == "inode")
    node.mtime_ns += 1000 * (changed_field == "time")
    assert load_state_after_kill(disk)[1]["waiting"] == 1


def count_hint_rows(store):
    return len(hints.Hints(Timing()).read(store.engine.directory))


@pytest.mark.parametrize("defect", ["another layout", "short rows", "no length"])
def test_invalid_hints_with_a_correct_checksum_are_ignored(disk, store, defect):
    data_by_defect = {
        "another layout": disk.get_node(f"{PATH}/inbox.hints").data.replace(b"hints 5", b"hints 4"),
        "short rows": hints._FILE_HEADER + hints._encode_block_header(4, 1, b"abcd") + b"abcd",
        "no length": hints._FILE_HEADER + hints._encode_block_header(0, 1, b""),
    }
    assert count_hint_rows(store) == 9
    set_durable_file(disk, "inbox.hints", data_by_defect[defect])
    assert count_hint_rows(store) == 0


def test_hints_truncated_while_the_store_is_open_are_rewritten(disk, store):
    set_durable_file(disk, "inbox.hints", disk.get_node(f"{PATH}/inbox.hints").data[:-1])
    store.engine.prepare_close()
    assert count_hint_rows(store) == 9


def test_files_with_future_timestamps_get_hints(disk, store):
    disk.now_ns += 10**12
    store.run(operations.add(make_entry("a", state="closed")))
    disk.now_ns -= 10**12
    store.engine.prepare_close()
    assert count_hint_rows(store) == 10


def test_timestamp_that_utime_failed_to_set_is_not_saved_in_a_hint(disk, store, clock):
    def reject_utime(name, *arguments):
        if name == "utime" and disk.descriptors[arguments[0]].name.startswith("entry-"):
            raise make_os_error(errno.EPERM)

    clock.now = 0
    store.run(operations.add(make_entry("undated", state="closed")))
    clock.now, disk.before_call = NOW - 50, reject_utime
    store.run(operations.add(make_entry("a")))
    set_durable_file(disk, "inbox.hints", None)
    store.engine.prepare_close()
    assert load_state_after_kill(disk)[0]["entry", "undated"][1].timestamp() == NOW


edit_lists = st.lists(
    st.tuples(st.integers(0, 2000), st.integers(0, 90), st.binary(max_size=4) | st.integers(0, 2000)),
    min_size=1,
    max_size=3,
)


@pytest.mark.slow
@settings(max_examples=150)
@given(edit_lists)
def test_corrupted_hints_do_not_change_the_loaded_state(edits):
    store, jti_store = create_stores(FakeClock())
    with mount_disk(SimulatedDisk()) as disk:
        for index, event_id in enumerate(EVENT_IDS):
            store.run(
                operations.add(make_entry(event_id, state="closed", seq=index * 99 or None, run_id=index % 2))
            )
            store.engine.prepare_close()
        store.run(operations.set_state("a", "accepted", None))
        expected = dump_state(store, jti_store), store.engine.index.count_by_state()
        data = disk.get_node(f"{PATH}/inbox.hints").data
        for start, length, bytes_or_offset in edits:
            start %= len(data) + 1
            replacement = (
                bytes_or_offset
                if isinstance(bytes_or_offset, bytes)
                else data[bytes_or_offset % (len(data) + 1) :][:length]
            )
            data = data[:start] + replacement + data[start + (len(replacement) if length % 4 else length) :]
        set_durable_file(disk, "inbox.hints", data)
        assert load_state_after_kill(disk) == expected
        store.close()


integers = (
    st.integers() | st.integers(-(2**70), 2**70) | st.sampled_from([255, 256, -255, -256, -257, 10**4000])
)


@given(st.lists(st.tuples(st.none() | integers, integers.map(abs).map((1).__add__)), min_size=1))
def test_rows_are_ordered_by_sort_key(sort_keys):
    rows = [
        closed_index.pack_row(
            Record(str(row_number), seq, "", None, b"{}", None, None, None, "closed", 1, arrival, 0),
            get_entry_file_name(str(row_number)),
            None,
        )
        for row_number, (seq, arrival) in enumerate(sort_keys)
    ]
    index = closed_index.ClosedIndex(rows)
    expected = sorted((float("inf") if seq is None else seq, arrival) for seq, arrival in sort_keys)
    assert list(map(closed_index.get_seq_and_arrival, index.by_sort_key)) == expected
    assert index.get_last_arrival() == max(arrival for _, arrival in sort_keys)
