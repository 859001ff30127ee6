"""Tests the commands that list, retry and erase the events that failed during an outage."""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from datetime import timedelta

import pytest

from inboxstore import InboxStore, StoreLockedError
from inboxstore._cli import terminal
from inboxstore._cli.main import main
from inboxstore._fs.directory import Directory
from inboxstore._inbox.engine import InboxEngine
from support import (
    FakeClock,
    get_entry_path,
    make_entry,
    needs_posix,
    read_entry_files,
    read_states,
    snapshot_directory,
    wait_until,
)

# event_id -> (event_type, run_id, error, age_hours, is_delayed). An event that is not delayed is parked.
FAILED_EVENTS = {
    "old": ("invoice.paid", "r1", "HTTP 503", 30, False),
    "paid-1": ("invoice.paid", "r2", "HTTP 503", 1.5, False),
    "paid-2": ("invoice.paid", "r3", "HTTP 503", 1.2, False),
    "invalid": ("invoice.paid", None, "HTTP 422", 1, False),
    "shipped": ("order.shipped", "r4", "TimeoutError", 1, False),
    "delayed": ("invoice.paid", "r5", "HTTP 503", 0, True),
}
INITIAL_STATES = dict.fromkeys([*FAILED_EVENTS, "poison", "manually-parked"], "waiting") | {
    "completed": "closed"
}
INITIAL_STATES |= dict.fromkeys(["delayed", "held-1", "held-2"], "accepted")


@pytest.fixture(autouse=True)
def store_after_outage(directory):
    clock = FakeClock()
    with InboxStore(directory, clock=clock) as inbox:
        for event_id, (event_type, run_id, error, age_hours, is_delayed) in FAILED_EVENTS.items():
            clock.now = time.time() - age_hours * 3600
            inbox.add(make_entry(event_id, type=event_type, run_id=run_id, state="started"))
            inbox.fail(event_id, error, retry_in=timedelta(hours=1) if is_delayed else None)
        inbox.accept_many([make_entry("held-1", run_id="r2"), make_entry("held-2", run_id="r2")])
        inbox.accept_many(
            [make_entry("poison", state="waiting"), make_entry("manually-parked", state="waiting")]
        )
        inbox.add(make_entry("completed", type="invoice.paid", state="closed"))
    failure = {"count": 3, "error": "interrupted", "due_us": None, "interruptions": 3}
    get_entry_path(directory, "poison").write_text(
        json.dumps(read_entry_files(directory)["poison"] | {"failure": failure})
    )


@pytest.fixture(params=["stopped", "running"])
def optional_owner(request, directory, monkeypatch, timing):
    timing.background_poll_interval_s = 0.01
    monkeypatch.setattr("inboxstore._base.chunks._TIME_SLICE_S", 0)
    monkeypatch.setattr("inboxstore._admin.commands.entry_command._WRITES_PER_CHUNK", 2)
    with ExitStack() as exit_stack:
        yield exit_stack.enter_context(InboxStore(directory)) if request.param == "running" else None


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("--error 503", ["old", "paid-1", "paid-2", "delayed"]),
        ("--error 422 --error Timeout", ["invalid", "shipped"]),
        ("--type invoice.paid --error HTTP --since 2h --state waiting", ["paid-1", "paid-2", "invalid"]),
        ("--run r2", ["paid-1", "held-1", "held-2"]),
        ("--type invoice", []),
    ],
)
def test_list_and_erase_select_the_same_entries(optional_owner, cli, directory, filters, expected):
    assert [summary["event_id"] for summary in cli("list", "--json", *filters.split())] == expected
    assert cli("erase", "--json", "--dry-run", *filters.split()) == {"erased": expected, "dry_run": True}
    assert cli("erase", "--json", *filters.split()) == {"erased": expected}
    assert {
        event_id for event_id, fields in read_entry_files(directory).items() if not fields["envelope"]
    } == set(expected)
    assert cli("erase", "--json", *filters.split()) == {"erased": []}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--error 503 --since 2h", ["paid-1", "paid-2"]),
        ("--error 503 --since 2h --pending", ["paid-1", "paid-2", "delayed"]),
        ("--all --type invoice.paid", ["old", "paid-1", "paid-2", "invalid"]),
        ("--pending --state accepted", ["delayed"]),
        ("--pending delayed poison", ["delayed", "poison"]),
    ],
)
def test_retry_and_its_dry_run_select_only_matching_failed_entries(
    optional_owner, cli, directory, arguments, expected
):
    original_snapshot = snapshot_directory(directory)
    assert cli("retry", "--json", "--dry-run", *arguments.split()) == {"retried": expected, "dry_run": True}
    assert cli("retry", "--dry-run", *arguments.split()).splitlines()[:-1] == expected
    assert snapshot_directory(directory) == original_snapshot
    assert cli("retry", "--json", *arguments.split()) == {"retried": expected}
    assert read_states(directory) == INITIAL_STATES | dict.fromkeys(expected, "accepted")
    failure = read_entry_files(directory)["delayed"]["failure"]
    assert (failure["count"], failure["due_us"] is None) == (1, "delayed" in expected)


@pytest.mark.parametrize("arguments", ["--all", "--pending", "--error interrupted", "--all --dry-run"])
def test_retry_by_filter_skips_and_reports_poison_event(optional_owner, cli, directory, arguments):
    result = cli(
        "retry", "--json", *arguments.split(), error="'poison' was parked after 3 consecutive crashes"
    )
    assert len(result["passed_over"]) == 1 and "poison" not in result["retried"]
    assert read_states(directory)["poison"] == read_states(directory)["manually-parked"] == "waiting"


@pytest.mark.parametrize("extra_options", [[], ["--dry-run"]])
def test_retry_without_matches_reports_count_of_excluded_parked_events(optional_owner, cli, extra_options):
    assert cli("retry", "--error=504", *extra_options).endswith(
        ": 0\nparked events that the filters excluded: 6\n"
    )
    assert cli("retry", "--error=504", "--json", *extra_options)["left_out"] == 6


def test_command_suggested_by_rejected_retry_changes_only_that_event(cli, directory, capsys):
    parked_entries = cli("list", "--state=waiting", "--json")
    assert main(["retry", str(directory), "delayed"]) == 1
    suggested_command = shlex.split(capsys.readouterr().err.split("`")[1], posix=sys.platform != "win32")
    assert main(suggested_command[1:]) == 0 and capsys.readouterr().out == "events retried: 1\n"
    assert len(cli("list", "--state=waiting", "--json")) == len(parked_entries) > 0


def test_dry_run_rejects_the_same_requests_as_the_command(cli):
    cli("retry", "--dry-run", "old", "delayed", status=1, error="--pending -- delayed`")
    cli("erase", "--dry-run", "unknown", status=1, error="not stored")


def test_prune_dry_run_counts_entries_without_deleting_them(optional_owner, cli, directory):
    assert cli("prune", "--older-than=1h", "--dry-run", "--json")["pruned"] == 0
    assert cli("prune", "--older-than=0s", "--dry-run") == "closed entries that would be deleted: 1\n"
    assert read_states(directory) == INITIAL_STATES


def test_stats_reports_failure_groups_and_held_runs(optional_owner, cli, directory):
    stats = cli("stats", "--json")
    assert (stats["owner"], stats["paused"]) == (os.getpid() if optional_owner else None, False)
    assert stats["held_runs"] == [{"run_id": "r2", "event_id": "paid-1", "held": 2}]
    largest_group, summaries = stats["failures"][0], cli("list", "--json")
    expected_times = {"first_at": summaries[0]["updated_at"], "last_at": summaries[2]["updated_at"]}
    assert (
        largest_group
        == {"type": "invoice.paid", "error": "HTTP 503", "state": "waiting", "count": 3} | expected_times
    )
    assert [group["count"] for group in stats["failures"]] == [3, 1, 1, 1, 1]
    assert re.search(r"^3 +waiting +1d ago +1h ago +invoice.paid +HTTP 503$", cli("stats"), re.M)


def test_stats_suggestion_counts_additional_matches_and_omits_due_entries(cli, directory):
    with InboxStore(directory) as inbox:
        for event_id in ["longer-error", *range(9)]:
            inbox.add(make_entry(event_id, type="invoice.paid", state="started"))
            inbox.fail(
                event_id, "HTTP 503 twice", retry_in=None if event_id == "longer-error" else timedelta(0)
            )
    advice, command = cli("stats").splitlines()[-2:]
    assert "and 1 more events" in advice and "--pending" not in command


def test_pause_blocks_starts_until_resume(optional_owner, cli, directory):
    assert cli("pause", "--json") == {"paused": True} and cli("stats", "--json")["paused"]
    assert "paused           yes" in cli("stats") and (
        not optional_owner or optional_owner.start_next() is None
    )
    assert cli("resume", "--json") == {"paused": False} and not cli("stats", "--json")["paused"]
    assert not optional_owner or optional_owner.start_next()


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("retry_in", [None, timedelta(hours=1)])
@pytest.mark.parametrize(
    "text", ['it\'s $(touch injected); `x` "*"', "--all", "\x1b[2J\n\u202e", "a\0b\ud800", ""]
)
def test_suggested_command_retries_largest_group_despite_special_characters(
    cli, directory, tmp_path, text, retry_in
):
    event_ids = [f"unsafe-{index}" for index in range(5)]
    with InboxStore(directory) as inbox:
        for event_id in event_ids:
            inbox.add(make_entry(event_id, type=text, state="started"))
            inbox.fail(event_id, f"-{text}", retry_in=retry_in)
    command = (
        cli("stats").splitlines()[-1].replace("inboxstore", f"{shlex.quote(sys.executable)} -m inboxstore", 1)
    )
    assert json.loads(subprocess.check_output(["bash", "-c", f"{command} --json"], cwd=tmp_path)) == {
        "retried": event_ids
    }
    assert not (tmp_path / "injected").exists()


def test_owner_probe_does_not_make_a_concurrent_open_fail(directory, thread_pool):
    with closing(Directory(directory, is_read_only=True)) as probe_directory:
        fd, _ = probe_directory.open("inbox.lock")
        assert probe_directory.handle.try_lock(fd, shared=True)  # Simulates a `stats` suspended in its probe.
        inbox = InboxStore(directory)
        open_future = thread_pool.submit(inbox.counts)
        wait_until(lambda: open_future.done() or "_acquire_exclusive_lock" in str(sys._current_frames()))
        os.close(fd)
    with inbox:
        assert open_future.result()
        with pytest.raises(StoreLockedError):
            InboxStore(directory).counts()


def test_long_retry_shows_progress_on_a_terminal(optional_owner, directory, capsys, monkeypatch, timing):
    def commit_once_progress_is_shown(engine, batch, original_commit=InboxEngine.commit):
        if batch.changed and read_states(directory) != INITIAL_STATES:
            assert progress_shown.wait(30)
        original_commit(engine, batch)

    def show_and_notify(progress, text, original_show=terminal.Progress.show):
        original_show(progress, text)
        if text.startswith("changed"):
            progress_shown.set()

    progress_shown = threading.Event()
    timing.request_progress_interval_s = 0
    monkeypatch.setattr(terminal, "_PROGRESS_INTERVAL_S", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(InboxEngine, "commit", commit_once_progress_is_shown)
    monkeypatch.setattr(terminal.Progress, "show", show_and_notify)
    assert main(["retry", str(directory), "--type", "invoice.paid"]) == 0
    assert "\rchanged 2 of 4 entries" in capsys.readouterr().err
