"""Tests Windows-specific behaviour. Only the tests marked `needs_windows` require a real Windows system."""

import errno
import subprocess
import threading
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from inboxstore import (
    DamagedStoreError,
    InboxSpool,
    InboxStore,
    JtiStore,
    StoreFailedError,
    StoreLockedError,
    UnsafePathError,
)
from inboxstore._admin.repair import repair_store
from inboxstore._base import quoting
from inboxstore._cli.inspection import run_check
from inboxstore._fs.windows.access_lists import ADMINISTRATORS, EVERYONE, SYSTEM
from inboxstore._storage.names import get_entry_file_name
from simulated_disk import SimulatedDisk, make_os_error
from simulated_win32 import USER_SID, SimulatedWin32, encode_descriptor, encode_sid
from simulation import PATH, mount_disk, windows
from support import (
    IS_WINDOWS,
    UNTIL_MS,
    build_python_command,
    get_entry_path,
    make_entry,
    read_entry_files,
    wait_until,
)

needs_windows = pytest.mark.skipif(not IS_WINDOWS, reason="needs Windows")
OTHER_USER_SID, SERVICE_SID = "S-1-5-21-1-2-3-1001", "S-1-5-80-1-2-3-4-5"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"C:\state\inbox", r"C:\state\inbox"),
        (r"C:\it's my (state) & more", '"C:\\it\'s my (state) & more"'),
        ("C:\\$(x) it's %y% \u2019", "'C:\\$(x) it''s %y% \u2019\u2019'"),
        ("a\u202e", '"a$([char]8238)"'),
    ],
)
def test_path_is_quoted_as_one_windows_shell_argument(monkeypatch, text, expected):
    monkeypatch.setattr(quoting, "sys", SimpleNamespace(platform="win32"))
    assert quoting.quote_for_shell(text) == expected


@pytest.mark.parametrize(
    ("owner", "access_entries", "expected_error"),
    [
        (
            USER_SID,
            [(0, USER_SID), (0, SYSTEM), (0, ADMINISTRATORS), (0, "S-1-3-4"), (1, OTHER_USER_SID)],
            None,
        ),
        (ADMINISTRATORS, [(0, USER_SID)], None),
        (
            USER_SID,
            [(0, USER_SID), (0, OTHER_USER_SID)],
            f'accessible to other users .*icacls .* /remove:g "\\*{OTHER_USER_SID}"',
        ),
        (USER_SID, [(5, USER_SID)], f"accessible to other users \\({EVERYONE}"),
        (USER_SID, None, f"accessible to other users \\({EVERYONE}"),
        (OTHER_USER_SID, [(0, USER_SID)], "belongs to another user.*takeown"),
    ],
)
@pytest.mark.parametrize("name", [PATH, "inbox.lock"])
def test_only_the_user_the_system_and_administrators_may_have_access(
    monkeypatch, name, owner, access_entries, expected_error
):
    def read_security_descriptor(win32, fd):
        is_tested_path = disk.descriptors[fd].name == name
        return encode_descriptor(owner, access_entries) if is_tested_path else encode_descriptor(USER_SID, [])

    monkeypatch.setattr(SimulatedWin32, "read_security_descriptor", read_security_descriptor)
    with mount_disk(SimulatedDisk(system="windows")) as disk:
        if expected_error:
            with pytest.raises(UnsafePathError, match=expected_error):
                InboxStore(PATH).counts()
        else:
            with InboxStore(PATH) as inbox:
                assert inbox.add(make_entry("a"))
        assert not disk.descriptors


@pytest.mark.parametrize(("tag", "is_link"), [(0xA000_000C, True), (0xA000_0003, True), (0x9000_001A, False)])
def test_symlinks_and_junctions_are_rejected_but_other_reparse_points_are_accepted(tag, is_link):
    with mount_disk(SimulatedDisk(system="windows")) as disk:
        InboxStore(PATH).__enter__().close()
        for node in disk.get_node(PATH), disk.get_node(f"{PATH}/inbox.lock"):
            node.reparse_tag = tag
            if is_link:
                with pytest.raises(UnsafePathError, match="a symbolic link or a junction"):
                    InboxStore(PATH).counts()
            else:
                InboxStore(PATH).__enter__().close()
            node.reparse_tag = 0


@pytest.mark.parametrize(
    ("error_number", "expected_error"), [(errno.ENOSPC, OSError), (errno.EIO, StoreFailedError)]
)
def test_rename_error_fails_the_store_unless_the_rename_had_no_effect(error_number, expected_error):
    def fail_rename(call_name, *arguments):
        if call_name == "rename":
            raise make_os_error(error_number)

    with mount_disk(SimulatedDisk(system="windows")) as disk, InboxStore(PATH) as inbox:
        disk.before_call = fail_rename
        with pytest.raises(expected_error):
            inbox.add(make_entry("a"))


def test_a_deduplicated_file_is_read_through_its_reparse_point():
    with mount_disk(SimulatedDisk(system="windows")) as disk:
        with InboxStore(PATH) as inbox:
            inbox.add(make_entry("a"))
        disk.get_node(get_entry_path(Path(PATH), "a")).reparse_tag = 0x8000_0013
        with InboxStore(PATH) as inbox:
            assert inbox.get("a") == make_entry("a")
        assert not disk.descriptors


@pytest.mark.parametrize("file_system_name", ["FAT", "FAT32", "exFAT"])
def test_file_system_without_durable_directory_flush_is_rejected(file_system_name):
    with mount_disk(SimulatedDisk(system="windows")) as disk:
        disk.file_system = file_system_name
        for operation in InboxStore(PATH).counts, lambda: InboxSpool(PATH).put(make_entry("a")):
            with pytest.raises(
                UnsafePathError, match=rf"silently ignores the flush of a directory \({file_system_name}\)"
            ):
                operation()
        assert not disk.descriptors


def simulate_scanner_block(disk, winerror, should_block):
    def raise_if_blocked(call_name, *arguments):
        if should_block(call_name, *arguments):
            error = make_os_error(errno.EINVAL)
            error.winerror = winerror
            raise error

    disk.before_call = raise_if_blocked


def simulate_scanner_removal(disk, target_call, deleted_path_slice=slice(None)):
    """Make the next `target_call` on the entry "infected" fail with ERROR_VIRUS_DELETED (226).

    `deleted_path_slice` is the slice of that call's path arguments whose files the scanner deletes.
    """

    def remove_if_targeted(call_name, *arguments):
        if (
            call_name != target_call
            or not arguments[-1].endswith(get_entry_file_name("infected"))
            or removed_names
        ):
            return False
        removed_names.extend(Path(path).name for path in arguments[deleted_path_slice])
        disk.get_node(PATH).update_entries(dict.fromkeys(removed_names))
        return True

    removed_names = []
    simulate_scanner_block(disk, 226, remove_if_targeted)


NEW_VERSION_SLICE, OLD_VERSION_SLICE = slice(1), slice(1, 2)


def test_virus_scanner_block_fails_only_the_blocked_write():
    with mount_disk(SimulatedDisk(system="windows")) as disk, InboxStore(PATH) as inbox:
        simulate_scanner_block(
            disk,
            225,
            lambda call_name, *arguments: (
                call_name == "rename" and arguments[1] == get_entry_file_name("infected")
            ),
        )
        with pytest.raises(OSError):
            inbox.add(make_entry("infected"))
        assert inbox.add(make_entry("clean")) and not inbox.get("infected")


@pytest.mark.parametrize("is_stored", [False, True])
def test_scanner_removal_of_new_file_fails_only_that_write(is_stored):
    with mount_disk(SimulatedDisk(system="windows")) as disk:
        with InboxStore(PATH) as inbox:
            stored_entry = inbox.add(make_entry("infected")) if is_stored else None
            simulate_scanner_removal(disk, "rename", NEW_VERSION_SLICE)
            with pytest.raises(OSError):
                inbox.accept(make_entry("infected"))
            assert inbox.add(make_entry("clean"))
        with InboxStore(PATH) as inbox:
            assert inbox.get("infected") == stored_entry


def test_write_succeeds_if_scanner_removes_the_old_version():
    with mount_disk(SimulatedDisk(system="windows")) as disk:
        with InboxStore(PATH) as inbox:
            inbox.add(make_entry("infected"))
            simulate_scanner_removal(disk, "rename", OLD_VERSION_SLICE)
            inbox.redelivered("infected")
        with InboxStore(PATH) as inbox:
            assert inbox.get("infected").deliveries == 2


def test_scanner_removal_of_both_versions_fails_the_store():
    with mount_disk(SimulatedDisk(system="windows")) as disk, InboxStore(PATH) as inbox:
        inbox.add(make_entry("infected"))
        simulate_scanner_removal(disk, "rename")
        with pytest.raises(StoreFailedError, match=get_entry_file_name("infected")):
            inbox.redelivered("infected")


def test_scanner_removal_just_before_blocked_rename_fails_the_store():
    def dispatch_to_hook(call_name, *arguments):
        (block_hook if call_name == "rename" else removal_hook)(call_name, *arguments)

    with mount_disk(SimulatedDisk(system="windows")) as disk, InboxStore(PATH) as inbox:
        inbox.add(make_entry("infected"))
        simulate_scanner_removal(disk, "stat")
        removal_hook = disk.before_call
        simulate_scanner_block(disk, 225, lambda *call: True)
        block_hook, disk.before_call = disk.before_call, dispatch_to_hook
        with pytest.raises(StoreFailedError, match=get_entry_file_name("infected")):
            inbox.redelivered("infected")


def test_prune_succeeds_if_scanner_removes_the_file():
    with mount_disk(SimulatedDisk(system="windows")) as disk, InboxStore(PATH) as inbox:
        inbox.add(make_entry("infected", state="closed"))
        simulate_scanner_removal(disk, "unlink")
        assert inbox.prune(timedelta(0)) and not inbox.get("infected")


@pytest.mark.parametrize("operation", ["open", "check", "repair"])
def test_stored_file_removed_by_scanner_is_reported(operation):
    with mount_disk(SimulatedDisk(system="windows")) as disk:
        with InboxStore(PATH) as inbox:
            inbox.accept_many(map(make_entry, ["infected", "clean"]))
        simulate_scanner_removal(disk, "open")
        if operation == "open":
            with pytest.raises(DamagedStoreError, match="removed by a virus scanner"):
                InboxStore(PATH).counts()
        elif operation == "check":
            assert "removed by a virus scanner" in run_check(Path(PATH)).data["problems"][0]["reason"]
        else:
            (repair,) = repair_store(Path(PATH))
            assert "removed by a virus scanner" in repair.reason and repair.moved_to is None
        with InboxStore(PATH) as inbox:
            assert inbox.get("clean") and not inbox.get("infected")


def test_stored_file_blocked_by_scanner_is_reported_and_quarantined():
    with mount_disk(SimulatedDisk(system="windows")) as disk:
        with InboxStore(PATH) as inbox:
            inbox.accept_many(map(make_entry, ["infected", "clean"]))
        simulate_scanner_block(
            disk,
            225,
            lambda call_name, *arguments: (
                (call_name, arguments[0]) == ("open", get_entry_file_name("infected"))
            ),
        )
        with pytest.raises(DamagedStoreError, match="virus scanner"):
            InboxStore(PATH).counts()
        assert "virus scanner" in run_check(Path(PATH)).data["problems"][0]["reason"]
        assert [repair.moved_to for repair in repair_store(Path(PATH))] == [
            f"damaged/{get_entry_file_name('infected')}"
        ]
        assert run_check(Path(PATH)).data["problems"] == []
        with InboxStore(PATH) as inbox:
            assert inbox.get("clean")


def test_descriptor_exhaustion_does_not_fail_the_store():
    with mount_disk(SimulatedDisk(system="windows")) as disk, InboxStore(PATH) as inbox:
        disk.max_descriptors = len(disk.descriptors)
        with pytest.raises(OSError, match="open files"):
            inbox.add(make_entry("a"))
        disk.max_descriptors += 1
        assert inbox.add(make_entry("a"))


@pytest.mark.parametrize("service_sid", [OTHER_USER_SID, "S-1-5-20", SERVICE_SID])
def test_administrator_gets_no_advice_that_would_revoke_service_access(monkeypatch, service_sid):
    def read_security_descriptor(win32, fd):
        is_directory = disk.descriptors[fd].name == PATH
        return encode_descriptor(
            ADMINISTRATORS if is_directory else service_sid, [(0, service_sid), (0, SYSTEM)]
        )

    with mount_disk(SimulatedDisk(system="windows")) as disk:
        with InboxStore(PATH) as inbox:
            inbox.add(make_entry("a"))
        monkeypatch.setattr(SimulatedWin32, "read_security_descriptor", read_security_descriptor)
        monkeypatch.setattr(SimulatedWin32, "is_administrator", lambda win32: True)
        assert run_check(Path(PATH)).data == {"entries": 1, "problems": [], "notes": []}
        with pytest.raises(
            UnsafePathError, match=rf"another user \({service_sid}.*Run as that user. Only if"
        ):
            InboxStore(PATH, fix_permissions=True).counts()


@pytest.mark.parametrize("user", [SERVICE_SID, "S-1-5-19", SYSTEM])
def test_grant_to_service_sid_is_accepted_only_for_its_virtual_account(monkeypatch, user):
    """Under any other account, `SERVICE_SID` is only a group in the service's access token."""
    security_descriptor_bytes = encode_descriptor(ADMINISTRATORS, [(0, SERVICE_SID), (0, SYSTEM)])
    monkeypatch.setattr(SimulatedWin32, "read_security_descriptor", lambda *fd: security_descriptor_bytes)
    monkeypatch.setattr(SimulatedWin32, "read_user_sid", lambda win32: encode_sid(user))
    with mount_disk(SimulatedDisk(system="windows")):
        if user == SERVICE_SID:
            with InboxStore(PATH) as inbox:
                assert inbox.add(make_entry("a"))
        else:
            with pytest.raises(UnsafePathError, match=rf"\({SERVICE_SID}, not {user}\). Run as that user"):
                InboxStore(PATH, fix_permissions=True).counts()


def test_administrator_creates_no_file_that_a_service_would_reject(monkeypatch):
    def open_and_record_sddl(win32, *arguments, original_open_file=SimulatedWin32.open_file):
        sddl_strings.update(arguments[5:])
        return original_open_file(win32, *arguments)

    sddl_strings = set()
    monkeypatch.setattr(SimulatedWin32, "open_file", open_and_record_sddl)
    monkeypatch.setattr(
        SimulatedWin32, "read_security_descriptor", lambda *fd: encode_descriptor(SYSTEM, [(0, SYSTEM)])
    )
    with mount_disk(SimulatedDisk(system="windows")), InboxStore(PATH) as inbox:
        inbox.add(make_entry("a"))
    assert sddl_strings == {f"O:{ADMINISTRATORS}D:P(A;;FA;;;{ADMINISTRATORS})(A;;FA;;;{SYSTEM})"}


@needs_windows
def test_second_process_cannot_open_store_until_the_owner_is_killed(open_any_store, directory):
    script = """
        import os, sys, inboxstore
        with inboxstore.InboxStore(sys.argv[1]), inboxstore.JtiStore(sys.argv[1]):
            print(os.getpid(), flush=True)
            sys.stdin.read()
    """
    with subprocess.Popen(
        build_python_command(script, directory), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        with (
            pytest.raises(StoreLockedError, match=f"process {int(owner.stdout.readline())}"),
            open_any_store(),
        ):
            pass
        owner.kill()
    with open_any_store(lock_timeout=30):
        pass


@needs_windows
def test_open_store_cannot_be_deleted_or_renamed(inbox, jtis, directory):
    for delete_or_rename in (
        (directory / "inbox.lock").unlink,
        (directory / "jti.jsonl").unlink,
        lambda: directory.rename(f"{directory}~"),
    ):
        with pytest.raises(PermissionError):
            delete_or_rename()
    assert inbox.add(make_entry("a")) and jtis.claim("j", UNTIL_MS)


@needs_windows
def test_write_succeeds_if_file_is_briefly_in_use(inbox, jtis, directory):
    inbox.add(make_entry("a"))
    jtis.remember("expired", 10**11)
    for path, write_operation in [
        (get_entry_path(directory, "a"), lambda: inbox.set_state("a", "closed")),
        (get_entry_path(directory, "a"), lambda: inbox.prune(timedelta(0))),
        (directory / "jti.jsonl", jtis.prune),
    ]:
        with path.open("rb") as open_file:
            threading.Timer(0.3, open_file.close).start()
            assert write_operation()
            assert open_file.closed


@needs_windows
def test_write_fails_without_changes_if_file_stays_in_use(inbox, jtis, directory, monkeypatch):
    monkeypatch.setattr(windows, "_IN_USE_TIMEOUT_S", 0.1)
    stored_entry = inbox.add(make_entry("a", state="closed"))
    jtis.remember("expired", 10**11)
    with get_entry_path(directory, "a").open("rb"), (directory / "jti.jsonl").open("rb"):
        for write_operation in lambda: inbox.redelivered("a"), lambda: inbox.prune(timedelta(0)), jtis.prune:
            with pytest.raises(PermissionError):
                write_operation()
        assert inbox.get("a") == stored_entry and read_entry_files(directory)["a"]["deliveries"] == 1
        assert inbox.add(make_entry("b")) and jtis.claim("j", UNTIL_MS)
    assert inbox.redelivered("a").deliveries == 2 and jtis.prune() == 1


@needs_windows
def test_read_commands_do_not_make_concurrent_writes_fail(directory, cli, thread_pool):
    def write_until_stopped():
        while not stop_event.is_set():
            inbox.accept_many(make_entry(index) for index in range(3))
            jtis.remember("expired", 10**11)
            jtis.prune()

    stop_event = threading.Event()
    with InboxStore(directory) as inbox, JtiStore(directory) as jtis:
        write_future = thread_pool.submit(write_until_stopped)
        try:
            wait_until(lambda: inbox.get(2))
            for _ in range(20):
                assert cli("stats", "--json")["counts"]["accepted"] == 3
        finally:
            stop_event.set()
        write_future.result()


def grant_access_to_everyone(path):
    windows.win32.set_access_list(str(path), "D:P(A;;FA;;;WD)")


@needs_windows
@pytest.mark.parametrize("name", ["", "inbox.lock", get_entry_path(Path(), "a").name])
def test_permissive_access_list_is_rejected_or_restricted_on_request(
    open_inbox, directory, cli, monkeypatch, name
):
    # Enable the access list check under Wine too, which preserves the lists of store-created files.
    monkeypatch.setattr(windows.win32, "is_wine", lambda: False)
    with open_inbox() as inbox:
        inbox.add(make_entry("a"))
    grant_access_to_everyone(directory / name)
    with pytest.raises(UnsafePathError, match=f"accessible to other users \\({EVERYONE}\\). Run `icacls"):
        open_inbox().counts()
    assert [problem["file"] for problem in cli("check", "--json", status=1)["problems"]] == [name or "."]
    with open_inbox(fix_permissions=True):
        pass
    assert open_inbox().get("a")


@needs_windows
def test_store_supports_paths_longer_than_max_path(open_inbox, tmp_path):
    path = tmp_path / ("d" * 120) / ("e" * 120)
    with open_inbox(path) as inbox:
        inbox.add(make_entry("a"))
    assert open_inbox(path).set_state("a", "closed")


@needs_windows
def test_a_signal_handler_runs_while_the_main_thread_waits(directory):
    script = """
        import _thread, signal, sys, threading, inboxstore
        with inboxstore.InboxStore(sys.argv[1]) as inbox, inboxstore.Workers(inbox, id, retries=0) as workers:
            signal.signal(signal.SIGINT, lambda *arguments: workers.stop())
            threading.Timer(0.2, _thread.interrupt_main).start()
            workers.wait()
    """
    assert subprocess.run(build_python_command(script, directory), timeout=60).returncode == 0
