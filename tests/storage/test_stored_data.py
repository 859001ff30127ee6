"""Compatibility with stored data: earlier formats, the TypeScript store and the JSON test suite."""

import json
import os

import pytest

from inboxstore import ClockError, InboxEntry
from support import (
    NOW,
    PUBLIC_DATA,
    ROOT,
    UNTIL_MS,
    UUID_A,
    copy_store,
    list_entries,
    make_entry,
    summarize_entries,
)

needs_public_data = pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public test files are absent")

# The entries in tests/data/format-1 and format-2. The directories in tests/data must never change, because
# every later release must open them.
STORED_ENTRIES = [
    InboxEntry("../evt_1Ab\ud800", {"nul": "\0", "big": 2**80, "half": "\udc00"}, seq=-1, state="waiting"),
    InboxEntry(
        UUID_A,
        {"text": "Grüße 🙂", "list": [0.1, None, True, {}]},
        type="order.placed",
        seq=7,
        run_id="run-1",
        token="not-a-real-token",
        token_iat=NOW + 0.5,
        token_jti="jti-1",
        state="started",
        deliveries=2,
    ),
    InboxEntry(42, {}, seq=7, run_id="run-1", state="closed"),
    InboxEntry("ephemeral", {"a": 1}),
]


@pytest.mark.parametrize("version", [1, 2])
def test_formats_1_and_2_open_without_data_loss(open_inbox, open_jtis, directory, version):
    copy_store(ROOT / f"tests/data/format-{version}", directory)
    inbox, jtis = open_inbox(), open_jtis()
    assert list_entries(inbox) == STORED_ENTRIES
    assert [inbox.add(make_entry("new"))] == list_entries(inbox)[4:]
    assert jtis.seen("remembered")
    assert not jtis.claim("jti-1", UNTIL_MS, event_id="other")
    assert jtis.claim("jti-1", UNTIL_MS, event_id=UUID_A)
    with pytest.raises(ClockError):
        jtis.claim("pruned", (NOW + 10) * 1000)


def test_format_2_preserves_failure_fields(open_inbox, directory):
    copy_store(ROOT / "tests/data/format-2", directory)
    failed_entries = [entry for entry in list_entries(open_inbox()) if entry.failures]
    assert [
        (entry.failures, entry.last_error, entry.due_at and entry.due_at.timestamp())
        for entry in failed_entries
    ] == [
        (3, "interrupted", None),
        (1, "TimeoutError", NOW + 60),
    ]


def copy_with_timestamps(name, directory):
    """Copy tests/data/`name` to `directory`, and restore the original mtime, `NOW`, which Git omits."""
    for path in copy_store(ROOT / "tests/data" / name, directory).iterdir():
        os.utime(path, (NOW, NOW))


def test_workers_resume_processing_a_format_2_directory(open_inbox, make_workers, directory, clock):
    copy_with_timestamps("format-2-workers", directory)
    inbox, handled_ids = open_inbox(), []
    assert summarize_entries(inbox) == {
        "twice interrupted": ("accepted", 2, "interrupted"),
        "parked": ("waiting", 1, "ConnectionError"),
        "behind parked": ("accepted", 0, None),
        "delayed": ("accepted", 1, "TimeoutError"),
        "erased": ("closed", 0, None),
    }
    assert inbox.replace_token("erased", "new") == InboxEntry("erased", {}, state="closed")
    with make_workers(inbox, lambda entry: handled_ids.append(entry.event_id), retries=8) as running_workers:
        running_workers.drain()
        assert handled_ids == ["twice interrupted"]
        clock.now += 60
        running_workers.drain()
        inbox.set_state("parked", "accepted")
        running_workers.drain()
    assert handled_ids == ["twice interrupted", "delayed", "parked", "behind parked"]


@pytest.mark.parametrize(("version", "expected_retrying_since"), [(3, NOW), (4, NOW - 30)])
def test_workers_resume_processing_a_format_3_or_4_directory(
    open_inbox, make_workers, directory, clock, version, expected_retrying_since
):
    copy_with_timestamps(f"format-{version}", directory)
    inbox, handled_ids = open_inbox(), []
    assert summarize_entries(inbox) == {
        "done": ("closed", 0, None),
        "deferred": ("accepted", 0, None),
        "behind deferred": ("accepted", 0, None),
        "parked": ("waiting", 1, "ConnectionError"),
        "spooled": ("accepted", 0, None),
        "spooled too": ("accepted", 0, None),
    }
    assert inbox.get("deferred").retrying_since.timestamp() == expected_retrying_since
    assert inbox.get("done").deliveries == 2 and inbox.get("spooled").token.reveal() == "not-a-real-token"
    with make_workers(inbox, lambda entry: handled_ids.append(entry.event_id), retries=8) as running_workers:
        assert running_workers.status().paused
        inbox.resume()
        running_workers.drain()
        assert not handled_ids
        clock.now += 60
        running_workers.drain()
    assert handled_ids == ["deferred", "behind deferred", "spooled", "spooled too"]


def test_spooled_files_and_interrupted_entries_of_format_4_are_loaded(open_inbox, open_jtis, directory):
    copy_with_timestamps("format-4-spool", directory)
    inbox = open_inbox()
    token_fields = {"token": "not-a-real-token", "token_iat": NOW + 0.5, "token_jti": "jti-1"}
    assert list_entries(inbox) == [
        InboxEntry(UUID_A, {"text": "Grüße 🙂"}, type="order.placed", seq=7, run_id="r", **token_fields),
        InboxEntry("../evt\ud800", {"half": "\udc00"}, seq=7, run_id="r"),
        make_entry("interrupted"),
        make_entry("started", state="started", token="new", token_iat=2, deliveries=2),
        InboxEntry("erased", {}, state="closed"),
        make_entry("spooled as waiting", state="waiting", deliveries=2),
    ]
    assert summarize_entries(inbox)["interrupted"] == ("accepted", 1, "interrupted")
    assert not open_jtis().claim("jti-1", UNTIL_MS, event_id="other")
    inbox.accept(make_entry("never acknowledged"))
    inbox.erase("never acknowledged")
    assert not os.listdir(directory / "incoming")


@needs_public_data
def test_the_typescript_store_opens(open_inbox, open_jtis, directory):
    copy_store(PUBLIC_DATA / "typescript-store/inbox", directory)
    expected = json.loads((PUBLIC_DATA / "typescript-store/expected.json").read_bytes())
    assert list_entries(open_inbox()) == [InboxEntry(**fields) for fields in expected["entries"]]
    jtis = open_jtis()
    assert list(filter(jtis.seen, expected["live_jtis"] + expected["expired_jtis"])) == expected["live_jtis"]
    assert not list(directory.glob(".tmp-*"))


@needs_public_data
def test_every_value_of_the_json_test_suite_round_trips(open_inbox):
    values_by_name = {
        path.name: json.loads(path.read_bytes()) for path in PUBLIC_DATA.glob("json-test-suite/y_*")
    }
    assert len(values_by_name) > 90
    with open_inbox() as inbox:
        inbox.accept_many(InboxEntry(name, {"value": value}) for name, value in values_by_name.items())
    assert repr({entry.event_id: entry.envelope["value"] for entry in list_entries(open_inbox())}) == repr(
        values_by_name
    )
