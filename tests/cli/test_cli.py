import errno
import os
import re
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

import inboxstore
from inboxstore import InboxEntry, InboxStore, JtiStore
from inboxstore._cli import terminal
from inboxstore._cli.main import main
from inboxstore._fs import system
from support import (
    UUID_A,
    FakeClock,
    get_entry_path,
    make_entry,
    make_private_directory,
    make_token_entry,
    needs_posix,
    read_entry_files,
    snapshot_directory,
    write_private,
)

ENTRY_FILE = f"entry-{UUID_A}.json"
READ_COMMANDS = [["stats"], ["list"], ["show", "parked"], ["check"]]
WRITE_COMMANDS = [
    ["repair"],
    ["set-state", "parked", "closed"],
    ["prune", "--older-than", "1d"],
    ["retry", "parked"],
    ["erase", "parked"],
    ["pause"],
    ["resume"],
]
MODULE_COMMAND = [sys.executable, "-m", "inboxstore"]


@pytest.fixture(autouse=True)
def populated_store(directory):
    clock = FakeClock(time.time() - 8.5 * 86_400)
    with InboxStore(directory, clock=clock) as inbox, JtiStore(directory, clock=clock) as jtis:
        inbox.add(make_entry("done", seq=2, state="closed", type="注文"))
        jtis.remember("expired", (clock.now + 1) * 1000)
        clock.now = time.time() - 3.5 * 3600
        inbox.add(make_token_entry("parked", "t", 1, seq=3, state="waiting", run_id="r"))
        clock.now = time.time() - 90
        inbox.add(make_entry(UUID_A, seq=1, type="order.placed", run_id="r"))
        for jti in "abc":
            jtis.remember(jti, (time.time() + 3600) * 1000)


def test_stats_reports_counts_size_and_oldest_entries(cli, directory):
    stats = cli("stats", "--json")
    assert stats["counts"] == {"accepted": 1, "started": 0, "waiting": 1, "closed": 1}
    assert stats["bytes"] == sum(path.stat().st_size for path in directory.glob("*.json*"))
    assert (stats["oldest_unfinished"]["event_id"], stats["live_jtis"], stats["problems"]) == ("parked", 3, 0)
    assert "oldest started   -\noldest waiting   parked (3h)\n" in cli("stats")


def test_list_prints_a_table(cli):
    assert cli("list", "--state", "closed", "--state", "waiting").splitlines() == [
        "ID      STATE    SEQ  TYPE  RUN  DELIVERIES  AGE  FAILURES  DUE  ERROR",
        "done    closed   2    注文  -    1           8d   0         -    -",
        "parked  waiting  3    -     r    1           3h   0         -    -",
    ]
    assert cli("list").splitlines()[1].split()[:7] == [
        UUID_A,
        "accepted",
        "1",
        "order.placed",
        "r",
        "1",
        "1m",
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--state waiting --state closed", ["done", "parked"]),
        ("--run r", [UUID_A, "parked"]),
        ("--run r --limit 1", [UUID_A]),
        ("--limit 0", []),
    ],
)
def test_list_filters_by_state_run_and_limit(cli, options, expected):
    assert [summary["event_id"] for summary in cli("list", "--json", *options.split())] == expected


def test_show_prints_the_envelope_only_on_request(cli):
    assert "envelope" not in cli("show", "parked", "--json")
    summary = cli("show", UUID_A.upper(), "--envelope", "--json")
    assert (summary["envelope"], summary["has_token"], summary["file"]) == ({"n": 1}, False, ENTRY_FILE)
    assert '"n": 1' in cli("show", "parked", "--envelope")
    cli("show", "unknown", status=1, error="'unknown' is not stored")


def test_set_state_closes_entry_and_prune_deletes_by_age(cli, directory):
    assert cli("set-state", UUID_A, "closed") == f"{UUID_A} is now closed\n"
    cli("set-state", "unknown", "closed", status=1, error="not stored")
    assert cli("prune", "--older-than", "9d", "--json") == {"pruned": 0}
    assert cli("prune", "--older-than", "199.5h", "--json") == {"pruned": 1}
    assert set(read_entry_files(directory)) == {UUID_A, "parked"}


def test_control_characters_are_escaped_in_output(cli, directory):
    unprintable_text = "\x1b[2J\r\n\x9b\u202e\ud800"
    with InboxStore(directory, clock=FakeClock(0)) as inbox:
        inbox.add(
            InboxEntry(
                unprintable_text,
                {unprintable_text: unprintable_text},
                type=unprintable_text,
                run_id=unprintable_text,
                token_jti=unprintable_text,
            )
        )
    for command in (
        ["stats"],
        ["list"],
        ["show", unprintable_text, "--envelope"],
        ["set-state", unprintable_text, "closed"],
    ):
        assert "\\x1b[2J\\r\\n" in cli(*command)
    assert cli("show", unprintable_text, "--json")["type"] == unprintable_text
    cli("stats", unprintable_text, status=2, error="unrecognized")
    cli("stats", path=directory / "\x9b2J\u202e", status=1, error="does not exist")


@pytest.mark.parametrize("command", READ_COMMANDS)
def test_read_command_changes_nothing_and_works_while_the_store_is_open(cli, directory, command, monkeypatch):
    original_iter_names = system.DirectoryHandle.iter_names
    deleted_names = [get_entry_path(directory, "deleted").name, ".tmp-2"]
    with InboxStore(directory), JtiStore(directory):
        (directory / ".tmp-1").write_text("partial")
        write_private(directory / "jti.jsonl", (directory / "jti.jsonl").read_bytes() + b'[["partial')
        original_snapshot = snapshot_directory(directory)
        with monkeypatch.context() as patch:
            patch.setattr(
                system.DirectoryHandle,
                "iter_names",
                lambda handle: [*original_iter_names(handle), *deleted_names],
            )
            assert cli(*command)
        assert snapshot_directory(directory) == original_snapshot


@pytest.mark.parametrize("store_class", [InboxStore, JtiStore])
def test_repair_fails_while_a_store_is_open(cli, directory, store_class):
    with store_class(directory):
        cli("repair", status=1, error="is locked by")


@needs_posix
def test_root_can_read_but_not_modify_another_users_store(cli, directory, monkeypatch):
    if os.geteuid() == 0:
        for path in directory, *directory.iterdir():
            os.chown(path, 12345, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    for command in READ_COMMANDS:
        assert cli(*command)
    for command in WRITE_COMMANDS:
        cli(*command, status=1, error="belongs to another user")


@pytest.mark.parametrize("command", READ_COMMANDS + WRITE_COMMANDS)
def test_no_command_creates_the_directory(cli, tmp_path, command):
    cli(*command, path=tmp_path / "typo", status=1, error="typo does not exist")
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        (["list", "--state", "done"], "must be one of accepted"),
        (["list", "--limit", "-1"], "non-negative integer"),
        (["show", ""], "1 to 1,024"),
        (["prune"], "--older-than"),
        (["prune", "--older-than", "7"], "units"),
        (["prune", "--older-than", "9" * 30 + "d"], "units"),
        (["retry"], "either ID arguments, or --all"),
        (["retry", "a", "--all"], "either ID arguments, or --all"),
        (["retry", "a", "--type", "t"], "either ID arguments, or --all"),
        (["retry", "--state", "closed"], "specify other events by id"),
        (["erase"], "ID"),
        (["erase", "--dry-run"], "ID arguments or filters"),
        (["erase", "a", "--run", "r"], "ID arguments or filters"),
        (["erase", "--error", ""], "every entry"),
        (["list", "--since", "yesterday"], "units"),
        (["backup"], "NEW_DIR"),
        (["frobnicate"], "invalid choice"),
    ],
)
def test_usage_error_exits_with_status_2(cli, command, expected_error):
    cli(*command, status=2, error=expected_error)


@needs_posix
def test_check_reports_every_problem_and_list_and_stats_skip_damaged_files(cli, directory):
    assert cli("check", "--json") == {"entries": 3, "problems": [], "notes": []}
    directory.chmod(0o755)
    (directory / "jti.lock").chmod(0o644)
    (directory / ".tmp-1").mkdir()
    (directory / "jti.json").symlink_to("nowhere")
    (directory / ENTRY_FILE).write_text("{")
    (directory / "jti.jsonl").write_text("")
    kinds_by_file = {
        problem["file"]: problem["kind"] for problem in cli("check", "--json", status=1)["problems"]
    }
    assert kinds_by_file == dict.fromkeys([".", "jti.lock", ".tmp-1", "jti.json"], "unsafe") | dict.fromkeys(
        [ENTRY_FILE, "jti.jsonl"], "damaged"
    )
    assert "inboxstore repair" in cli("check", status=1)
    assert len(cli("list", "--json", error="inboxstore check")) == 2
    assert cli("stats", "--json", error="inboxstore check")["counts"]["accepted"] == 0
    cli("show", UUID_A, status=1, error="is damaged: not valid JSON")
    cli("repair", status=1, error="chmod 700")


def test_check_lists_notes_for_files_that_open_tolerates(cli, directory, tmp_path):
    (directory / ENTRY_FILE).rename(directory / "entry-renamed.json")
    (directory / "damaged").mkdir()
    write_private(directory / "jti.jsonl", (directory / "jti.jsonl").read_bytes() + b"{")
    noted_files = [note.partition(":")[0] for note in cli("check", "--json")["notes"]]
    assert noted_files == ["jti.jsonl", "damaged", "entry-renamed.json"]
    make_private_directory(tmp_path / "empty")
    assert "note: no store has used" in cli("check", path=tmp_path / "empty")
    for command, status in ("stats", 1), ("list", 0):
        cli(command, path=tmp_path / "empty", status=status, error="no store has used")


@needs_posix
def test_check_reports_symlinked_directory_as_a_problem(cli, directory, tmp_path):
    (tmp_path / "link").symlink_to(directory)
    [problem] = cli("check", "--json", path=tmp_path / "link", status=1)["problems"]
    assert (problem["file"], problem["kind"]) == (".", "unsafe")


def test_repair_quarantines_damaged_files(cli, directory):
    assert cli("repair") == "no damaged files\n"
    assert not (directory / "damaged").exists()
    damaged_log = (directory / "jti.jsonl").read_bytes().replace(b'[["b"', b"junk")
    damaged_files = {
        ENTRY_FILE: b"{",
        get_entry_path(directory, "done").name: b'{"event_id": "done", "se',
        "jti.json": b"?",
        "jti.jsonl": damaged_log,
    }
    for name, data in damaged_files.items():
        write_private(directory / name, data)
    output = cli("repair")
    assert f"event '{UUID_A}'" in output and "event 'done'" in output and "Rows kept: 3" in output
    write_private(directory / ENTRY_FILE, b"again")
    assert [repair["moved_to"] for repair in cli("repair", "--json")["repaired"]] == [
        f"damaged/{ENTRY_FILE}.1"
    ]
    quarantined_files = {path.name: path.read_bytes() for path in (directory / "damaged").iterdir()}
    assert quarantined_files == damaged_files | {f"{ENTRY_FILE}.1": b"again"}
    with InboxStore(directory) as inbox, JtiStore(directory) as jtis:
        assert sum(inbox.counts().values()) == 1
        assert list(filter(jtis.seen, "abc")) == ["a", "c"]


def test_repair_keeps_the_rows_of_a_log_without_a_header(cli, directory):
    log_path = directory / "jti.jsonl"
    log_path.write_bytes(log_path.read_bytes().partition(b"\n")[2])
    assert "Rows kept: 4. The header is also lost" in cli("repair")


def test_repair_does_not_quarantine_unreadable_or_newer_format_files(cli, directory, monkeypatch):
    def raise_io_error(fd, size):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(os, "read", raise_io_error)
        cli("repair", status=1, error="Input/output error")
        assert {problem["kind"] for problem in cli("check", "--json", status=1)["problems"]} == {"unreadable"}
    write_private(directory / "jti.jsonl", b'{"format":3}\n')
    cli("repair", status=1, error="upgrade inboxstore")
    assert not (directory / "damaged").exists()


@needs_posix
def test_repair_rejects_symlinked_quarantine_directory(cli, directory, tmp_path):
    (directory / "damaged").symlink_to(tmp_path)
    (directory / ENTRY_FILE).write_text("{")
    cli("repair", status=1, error="symbolic link")
    assert (directory / ENTRY_FILE).exists()


@pytest.mark.parametrize(
    ("error", "expected_error"), [(KeyboardInterrupt, "interrupted"), (MemoryError, "MemoryError")]
)
def test_unexpected_error_prints_no_traceback(cli, monkeypatch, error, expected_error):
    def raise_error(handle, name):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(system.DirectoryHandle, "open", raise_error)
        cli("list", status=1, error=expected_error)


@pytest.mark.parametrize("command", [["stats"], ["list"], ["check"], *WRITE_COMMANDS[:3]])
def test_a_long_scan_shows_progress_only_on_a_terminal(cli, directory, command, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_PROGRESS_INTERVAL_S", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main([command[0], str(directory), *command[1:]]) == 0
    assert re.search(r"\rscanned 2 files\r.*files\r {15}\r$", capsys.readouterr().err)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: False)
    cli(*command)


@pytest.mark.parametrize("command", ["list", "--help"])
def test_closed_stdout_pipe_exits_with_0_and_no_error(directory, command):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    result = subprocess.run([*MODULE_COMMAND, command, directory], stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    assert (result.returncode, result.stderr) == (0, b"")


def test_non_ascii_text_is_escaped_on_ascii_stdout(directory):
    ascii_environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"\\u6ce8" in subprocess.check_output([*MODULE_COMMAND, "list", directory], env=ascii_environment)


@pytest.mark.parametrize(
    "launcher",
    [MODULE_COMMAND, pytest.param([Path(sys.executable).with_name("inboxstore")], marks=needs_posix)],
)
def test_help_and_version_options_print_their_text(launcher):
    assert (
        subprocess.check_output([*launcher, "--version"], text=True)
        == f"inboxstore {inboxstore.__version__}\n"
    )
    assert "example" in subprocess.check_output([*launcher, "--help"], text=True)


@pytest.mark.parametrize("command", WRITE_COMMANDS)
def test_write_command_does_not_modify_a_directory_without_a_store(cli, tmp_path, command):
    (home_directory := tmp_path / "home").mkdir(0o750)
    write_private(home_directory / ".tmp-notes", b"unrelated")
    original_snapshot = snapshot_directory(home_directory), home_directory.stat().st_mode
    cli(*command, "--fix-permissions", path=home_directory, status=1, error="no store has used")
    home_directory.chmod(0o700)
    cli(*command, path=home_directory, status=1, error="no store has used")
    home_directory.chmod(0o750)
    assert (snapshot_directory(home_directory), home_directory.stat().st_mode) == original_snapshot


@needs_posix
@pytest.mark.parametrize("command_or_class", [*WRITE_COMMANDS, InboxStore])
def test_fix_permissions_restricts_every_path_that_check_reports(cli, directory, command_or_class):
    (directory / ENTRY_FILE).write_text("{")
    cli("repair")
    for path in directory, *directory.rglob("*"):
        path.chmod(0o2770 if path.is_dir() else 0o660)
    reported_files = {problem["file"] for problem in cli("check", "--json", status=1)["problems"]}
    assert {".", "damaged", f"damaged/{ENTRY_FILE}", "jti.jsonl"} <= reported_files
    if command_or_class is InboxStore:
        with InboxStore(directory, fix_permissions=True):
            pass
    else:
        cli(*command_or_class, status=1, error="--fix-permissions")
        cli(*command_or_class, "--fix-permissions")
    assert {path.stat().st_mode & 0o077 for path in (directory, *directory.rglob("*"))} == {0}
    cli("check")


@needs_posix
def test_check_lists_each_file_of_another_user_once(cli, directory, monkeypatch):
    other_uid = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_uid)
    reported_files = [problem["file"] for problem in cli("check", "--json", status=1)["problems"]]
    assert "." in reported_files and len(reported_files) == len(set(reported_files))


@pytest.mark.parametrize("command", [[], ["list"]])
def test_help_has_no_escape_codes_where_colour_is_forced(command):
    help_text = subprocess.check_output(
        [*MODULE_COMMAND, *command, "--help"], env=os.environ | {"FORCE_COLOR": "1"}
    )
    assert b"usage: inboxstore" in help_text and b"x1b" not in help_text


def test_show_list_and_stats_report_failed_entry(cli, directory):
    with InboxStore(directory) as inbox:
        due_at = inbox.fail(inbox.start_next().event_id, "Time\x1bout", retry_in=timedelta(hours=1)).due_at
    show_summary = cli("show", UUID_A, "--json")
    assert (show_summary["failures"], show_summary["last_error"], show_summary["due_at"]) == (
        1,
        "Time\x1bout",
        due_at.isoformat(),
    )
    list_summary = cli("list", "--json")[0]
    assert (
        list_summary["due_at"] == show_summary["due_at"]
        and list_summary["last_error"] == show_summary["last_error"]
    )
    assert f"1         {due_at.isoformat(timespec='seconds')}" in cli("list")
    oldest_by_state = cli("stats", "--json")["oldest"]
    assert {state: summary and summary["event_id"] for state, summary in oldest_by_state.items()} == {
        "accepted": UUID_A,
        "started": None,
        "waiting": "parked",
    }
