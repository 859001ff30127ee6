"""Runs the procedures in docs/operations.md verbatim."""

import re
import shlex
import shutil
import subprocess
import sys
import time
from datetime import timedelta

import pytest

from inboxstore import InboxSpool, InboxStore, JtiStore, Workers
from inboxstore._cli.main import main
from support import (
    EXAMPLES,
    ROOT,
    describe_entry,
    get_entry_path,
    get_ids,
    list_entries,
    make_entry,
    needs_posix,
    put_truncated,
)

OPERATIONS_PAGE = (ROOT / "docs/operations.md").read_text("utf-8")


def test_documented_outage_commands_rerun_every_event(tmp_path, monkeypatch, clock):
    def handle_entry(entry):
        if is_service_down:
            raise ConnectionError

    monkeypatch.chdir(tmp_path)
    shell_block = re.search(r"## After an outage.*?```sh\n(.*?)```", OPERATIONS_PAGE, re.S)[1]
    commands = re.findall("^inboxstore .*", shell_block, re.M)
    clock.now, is_service_down = 10**9, True  # The outage starts in 2001, long before the commands run.
    with InboxStore("state/inbox", clock=clock) as inbox, Workers(inbox, handle_entry, retries=2) as workers:
        for hour in range(4):
            clock.now += 3600
            inbox.accept_many(make_entry(f"{hour}-{index}", run_id=index or None) for index in range(3))
            workers.drain()
        assert inbox.counts()["waiting"] and workers.status().delayed and workers.status().held
        is_service_down = False
        assert [main(shlex.split(command, comments=True)[1:]) for command in commands] == [0] * len(commands)
        workers.drain()
        assert inbox.counts()["closed"] == 12


def create_backup(old_directory):
    assert main(["backup", str(old_directory), str(old_directory.with_name("backup"))]) == 0


def run_restore(old_directory, restored_directory):
    options = ["--backup", restored_directory.with_name("backup"), "--old", old_directory, restored_directory]
    return subprocess.run([sys.executable, EXAMPLES / "restore.py", *options], capture_output=True, text=True)


@pytest.mark.slow
@needs_posix
def test_restore_merges_changes_made_after_the_backup(tmp_path):
    old_directory, restored_directory = tmp_path / "old", tmp_path / "restored"
    with InboxStore(old_directory) as inbox:
        inbox.accept_many(
            map(make_entry, ["closed after backup", "erased after backup", "parked after backup", "damaged"])
        )
        create_backup(old_directory)
        inbox.accept_many(
            [make_entry("new and parked", state="started", run_id=7), make_entry("new", run_id=7)]
        )
        inbox.set_state("closed after backup", "closed")
        inbox.erase("erased after backup")
        inbox.set_state("parked after backup", "started")
        for event_id in "parked after backup", "new and parked":
            inbox.fail(event_id, "KeyError")
        expected_entries = list(map(describe_entry, list_entries(inbox)))
    InboxSpool(old_directory).put(make_entry("spooled", run_id=7))
    get_entry_path(old_directory, "damaged").write_bytes(b"{")
    result = run_restore(old_directory, restored_directory)
    assert result.returncode == 0 and result.stdout.count("skipped") == 1
    with InboxStore(restored_directory) as inbox:
        assert list(map(describe_entry, list_entries(inbox)))[:-1] == expected_entries
        assert get_ids(inbox.for_run(7)) == ["new and parked", "new", "spooled"]


@pytest.mark.slow
@needs_posix
def test_restore_reports_and_parks_events_pruned_after_the_backup(tmp_path, capsys):
    old_directory, restored_directory = tmp_path / "old", tmp_path / "restored"
    with InboxStore(old_directory) as inbox:
        inbox.accept_many([make_entry("accepted"), make_entry("parked", state="started"), make_entry("kept")])
        inbox.fail("parked")
    InboxSpool(old_directory).put(make_entry("spooled"))
    create_backup(old_directory)
    with InboxStore(old_directory) as inbox:
        for event_id in "accepted", "parked", "spooled":
            inbox.erase(event_id)
        assert inbox.prune(timedelta(0)) == 3
    result = run_restore(old_directory, restored_directory)
    assert re.findall("set '(.*)' to waiting", result.stdout) == ["accepted", "parked", "spooled"]
    assert main(["retry", str(restored_directory), "--all"]) == 0
    with InboxStore(restored_directory) as inbox:
        assert get_ids(outcome.entry for outcome in Workers(inbox, id, retries=0).run_inline()) == ["kept"]


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("old_log_state", ["intact", "recreated", "damaged"])
def test_restore_keeps_every_readable_jti(tmp_path, old_log_state):
    old_directory = tmp_path / "old"
    restored_directory = tmp_path / "restored"
    until_ms = (time.time() + 600) * 1000
    with InboxStore(old_directory), JtiStore(old_directory) as jtis:
        jtis.claim("before", until_ms, event_id="a")
        create_backup(old_directory)
    for name in ["jti.jsonl", "jti.used"] * (old_log_state == "recreated"):
        (old_directory / name).unlink()
    with JtiStore(old_directory) as jtis:
        jtis.claim("after", until_ms, event_id="b")
    if old_log_state == "damaged":
        (old_directory / "jti.jsonl").write_bytes(b"{")
    assert ("skipped 'jti.jsonl'" in run_restore(old_directory, restored_directory).stdout) == (
        old_log_state == "damaged"
    )
    with JtiStore(restored_directory) as jtis:
        assert not jtis.claim("before", until_ms, event_id="b") and jtis.claim(
            "before", until_ms, event_id="a"
        )
        assert jtis.seen("after") == (old_log_state != "damaged")


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("change", ["none", "erased", "erased and pruned", "damaged after the backup"])
def test_a_restore_keeps_a_run_held_and_restores_no_erased_spooled_file(tmp_path, change):
    old_directory, restored_directory = tmp_path / "old", tmp_path / "restored"
    InboxStore(old_directory).__enter__().close()
    if change == "damaged after the backup":
        create_backup(old_directory)
    put_truncated(InboxSpool(old_directory), make_entry("first", run_id="r"))
    InboxSpool(old_directory).put(make_entry("second", run_id="r"))
    if change != "damaged after the backup":
        create_backup(old_directory)
    if "erased" in change:
        assert main(["erase", str(old_directory), "first", "second"]) == 0
    if "pruned" in change:
        assert main(["prune", str(old_directory), "--older-than=0s"]) == 0
    result = run_restore(old_directory, restored_directory)
    assert result.returncode == 0 and result.stdout.count("renamed") == 2 * ("pruned" in change)
    with InboxStore(restored_directory) as inbox:
        assert inbox.start_next() is None
    assert len(list(restored_directory.glob("incoming/*.json"))) == (0 if "erased" in change else 2)


@pytest.mark.slow
@needs_posix
def test_restore_orders_spooled_files_of_backup_before_merged_entries(tmp_path):
    old_directory, restored_directory = tmp_path / "old", tmp_path / "restored"
    spool = InboxSpool(old_directory)
    spool.put(make_entry("first", run_id=7))
    spool.put(make_entry("renewed", token="old"))
    create_backup(old_directory)
    spool.put(make_entry("second", run_id=7))
    with InboxStore(old_directory) as inbox:
        inbox.replace_token("renewed", "new")
    get_entry_path(old_directory, "first").write_bytes(b"{")
    assert run_restore(old_directory, restored_directory).returncode == 0
    with InboxStore(restored_directory) as inbox:
        assert get_ids(inbox.for_run(7)) == ["first", "second"]
        assert inbox.get("renewed").token.reveal() == "new"


@pytest.mark.slow
@needs_posix
def test_restore_skips_symlink_and_copies_pause_and_renamed_spooled_file(tmp_path):
    old_directory, restored_directory = tmp_path / "old", tmp_path / "restored"
    with InboxStore(old_directory) as inbox:
        create_backup(old_directory)
        inbox.pause()
    get_entry_path(old_directory, "link").symlink_to(tmp_path / "nothing")
    InboxSpool(old_directory).put(make_entry("repaired"))
    next(old_directory.glob("incoming/*")).rename(old_directory / "incoming/repaired.json")
    result = run_restore(old_directory, restored_directory)
    assert result.stdout.count("skipped") == 1 and "files carried over: 2" in result.stdout
    assert (restored_directory / "inbox.paused").exists()
    with InboxStore(restored_directory) as inbox:
        assert get_ids(list_entries(inbox)) == ["repaired"]


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("invalid_source", ["parent directory", "symlink", "symlinked spool"])
def test_restore_rejects_old_directory_that_cannot_be_checked(tmp_path, invalid_source):
    old_directory, restored_directory = tmp_path / "old", tmp_path / "restored"
    with InboxStore(old_directory) as inbox:
        inbox.accept(make_entry("a"))
        create_backup(old_directory)
    get_entry_path(old_directory, "a").write_bytes(b"{")
    (tmp_path / "link").symlink_to(old_directory)
    if invalid_source == "symlinked spool":
        (old_directory / "incoming").symlink_to(tmp_path)
    result = run_restore(
        {"parent directory": tmp_path, "symlink": tmp_path / "link"}.get(invalid_source, old_directory),
        restored_directory,
    )
    assert result.returncode == 1 and re.match("no store has used|nothing was copied", result.stderr)
    assert not restored_directory.exists()


@pytest.mark.slow
@needs_posix
def test_restore_merges_old_inbox_without_a_lock_file(tmp_path):
    old_directory, restored_directory = tmp_path / "old", tmp_path / "restored"
    with InboxStore(old_directory) as inbox:
        create_backup(old_directory)
        inbox.accept(make_entry("a"))
    (old_directory / "inbox.lock").unlink()
    assert run_restore(old_directory, restored_directory).returncode == 0
    with InboxStore(restored_directory) as inbox:
        assert get_ids(list_entries(inbox)) == ["a"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="mv -T is GNU's")
@pytest.mark.parametrize("repeated_lines", [slice(0, None), slice(1, None)], ids=["all", "script only"])
def test_repeating_documented_restore_fails_and_leaves_inbox_unchanged(tmp_path, monkeypatch, repeated_lines):
    def run_shell_lines(lines):
        script = "\n".join(lines).replace("python ", f"{shlex.quote(sys.executable)} ")
        return subprocess.run(["sh", "-c", script], capture_output=True).returncode

    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "restore.py", tmp_path)
    lines = re.search(r"To restore.*?```sh\n(.*?)```", OPERATIONS_PAGE, re.S)[1].splitlines()
    with InboxStore("state/inbox") as inbox:
        inbox.accept(make_entry("closed"))
        assert main(["backup", "state/inbox", "backups/monday"]) == 0
        inbox.accept(make_entry("erased", token="secret"))
    assert run_shell_lines(lines) == 0
    with InboxStore("state/inbox") as inbox:
        inbox.set_state("closed", "closed")
        inbox.erase("erased")
        expected_entries = list(map(describe_entry, list_entries(inbox)))
    assert run_shell_lines(lines[repeated_lines]) == 1
    with InboxStore("state/inbox") as inbox:
        assert list(map(describe_entry, list_entries(inbox))) == expected_entries


@pytest.mark.slow
@needs_posix
def test_restore_keeps_and_names_held_spooled_event_whose_old_file_is_damaged(tmp_path):
    old_directory, restored_directory = tmp_path / "old", tmp_path / "restored"
    spool = InboxSpool(old_directory)
    repair_file = put_truncated(spool, make_entry("a", run_id="r"))
    for event_id in "bc":
        spool.put(make_entry(event_id, run_id="r"))
    create_backup(old_directory)
    repair_file()
    InboxStore(old_directory).__enter__().close()
    get_entry_path(old_directory, "b").write_bytes(b"{")
    result = run_restore(old_directory, restored_directory)
    assert result.returncode == 0 and result.stdout.count("may change its position") == 1
    with InboxStore(restored_directory) as inbox:
        assert sorted(get_ids(inbox.for_run("r"))) == ["a", "b", "c"]
