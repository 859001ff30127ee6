import json

import pytest

from inboxstore import ClockError, DamagedStoreError
from inboxstore._jti import engine as jti_engine
from support import NOW, UNTIL_MS, UUID_A, make_private_directory, write_private


@pytest.fixture
def log_path(directory):
    return directory / "jti.jsonl"


def test_jti_can_be_claimed_for_only_one_event(jtis, log_path):
    assert jtis.claim("j", UNTIL_MS, event_id=UUID_A.upper())
    original_data = log_path.read_bytes()
    assert jtis.claim("j", UNTIL_MS, event_id=UUID_A)
    assert not jtis.claim("j", UNTIL_MS + 1, event_id="other")
    assert not jtis.claim("j", UNTIL_MS + 1)
    assert log_path.read_bytes() == original_data
    assert jtis.claim("J", UNTIL_MS, event_id="other")


def test_jti_stored_without_an_event_id_cannot_be_claimed_again(jtis):
    assert jtis.claim("claimed", UNTIL_MS)
    assert jtis.remember("remembered", UNTIL_MS) is None
    for jti in "claimed", "remembered":
        assert not jtis.claim(jti, UNTIL_MS)
        assert not jtis.claim(jti, UNTIL_MS, event_id="a")


def test_row_expires_exactly_at_until_ms_and_is_then_treated_as_absent(jtis, clock):
    jtis.claim("j", UNTIL_MS, event_id="a")
    clock.now = UNTIL_MS / 1000 - 0.001
    assert jtis.seen("j")
    clock.now = UNTIL_MS / 1000
    assert not jtis.seen("j")
    assert not jtis.claim("fresh", UNTIL_MS)
    assert jtis.claim("j", UNTIL_MS + 1000, event_id="b")
    assert not jtis.claim("j", UNTIL_MS + 1000, event_id="a")


def test_a_live_row_is_extended_never_shortened_and_keeps_its_event(open_jtis, clock):
    with open_jtis() as jtis:
        jtis.claim("j", UNTIL_MS, event_id="a")
        jtis.remember("j", UNTIL_MS + 1000)
        assert jtis.claim("j", UNTIL_MS + 2000, event_id="a")
        jtis.remember("j", UNTIL_MS)
        assert jtis.claim("j", UNTIL_MS, event_id="a")
    clock.now = UNTIL_MS / 1000 + 1.5
    jtis = open_jtis()
    assert jtis.seen("j")
    assert jtis.claim("j", UNTIL_MS + 2000, event_id="a")


def test_remembering_an_expired_row_drops_its_event(jtis, clock):
    jtis.claim("j", UNTIL_MS, event_id="a")
    clock.now = UNTIL_MS / 1000
    jtis.remember("j", UNTIL_MS + 1000)
    assert not jtis.claim("j", UNTIL_MS + 1000, event_id="a")


def test_clock_jump_forward_and_back_allows_no_replay(open_jtis, clock, log_path):
    with open_jtis() as jtis:
        jtis.claim("pruned", UNTIL_MS, event_id="a")
        jtis.claim("kept", UNTIL_MS * 2)
        clock.now += 10**6
        assert (jtis.prune(), jtis.prune()) == (1, 0)
        clock.now = NOW
        with pytest.raises(ClockError, match=r"clock.*inboxstore repair"):
            jtis.claim("pruned", UNTIL_MS, event_id="b")
    assert b'"pruned"' not in log_path.read_bytes()
    jtis = open_jtis()
    assert jtis.seen("kept")
    with pytest.raises(ClockError):
        jtis.claim("pruned", UNTIL_MS, event_id="b")
    assert jtis.claim("later", UNTIL_MS + 1)


@pytest.mark.parametrize("make_jti", [str, lambda index: "same"], ids=["expiring", "superseded"])
def test_log_is_compacted_automatically(jtis, clock, log_path, monkeypatch, make_jti):
    monkeypatch.setattr(jti_engine, "MIN_OBSOLETE_ROWS", 10)
    for index in range(200):
        clock.now += 1
        jtis.remember(make_jti(index), (clock.now + 5) * 1000)
        assert len(log_path.read_bytes().splitlines()) < 20
    assert jtis.seen(make_jti(196))


def test_newer_format_error_recommends_an_upgrade(open_jtis, directory, log_path):
    make_private_directory(directory)
    write_private(log_path, b'{"format":3}\n')
    with pytest.raises(DamagedStoreError, match="upgrade inboxstore"):
        open_jtis().seen("a")


@pytest.mark.parametrize(
    "reformat_log",
    [lambda data: data.decode("utf-8-sig").replace("\n", "\r\n\r\n").encode("utf-8-sig"), bytes.rstrip],
    ids=["windows", "no final newline"],
)
def test_log_saved_by_an_editor_stays_readable_and_appendable(open_jtis, log_path, reformat_log):
    for jti in "abc":
        with open_jtis() as jtis:
            jtis.claim(jti, UNTIL_MS)
        log_path.write_bytes(reformat_log(log_path.read_bytes()))
    assert all(map(open_jtis().seen, "abc"))


def test_typescript_rows_apply_until_pruned_and_their_file_is_never_written(open_jtis, directory, clock):
    make_private_directory(directory)
    original_data = json.dumps({"short": UNTIL_MS, "long": UNTIL_MS + 5000}).encode()
    write_private(directory / "jti.json", original_data)
    with open_jtis() as jtis:
        assert not jtis.claim("short", UNTIL_MS, event_id="a")
        clock.now = UNTIL_MS / 1000
        assert jtis.prune() == 1
    jtis = open_jtis()
    assert jtis.prune() == 0
    assert jtis.seen("long")
    assert (directory / "jti.json").read_bytes() == original_data


@pytest.mark.parametrize("content", [b"", b"[]", b'{"a":"soon"}'])
def test_unreadable_typescript_file_raises_damaged_store_error(open_jtis, directory, content):
    make_private_directory(directory)
    write_private(directory / "jti.json", content)
    with pytest.raises(DamagedStoreError, match=r"jti\.json: "):
        open_jtis().seen("a")


def test_invalid_typescript_keys_do_not_affect_valid_rows(open_jtis, directory, clock):
    make_private_directory(directory)
    expiry_ms_by_jti = {
        "": UNTIL_MS,
        "x" * 2000: UNTIL_MS,
        "valid": UNTIL_MS,
        "far future": 10**400,
        "old": -1,
        "short": NOW * 1000 + 1,
    }
    write_private(directory / "jti.json", json.dumps(expiry_ms_by_jti).encode())
    clock.now += 1
    with open_jtis() as jtis:
        assert jtis.prune() == 1
    (directory / "jti.json").unlink()
    assert all(map(open_jtis().seen, ["valid", "far future"]))


def test_later_prune_never_lowers_pruned_until_ms(jtis, clock):
    assert jtis.claim("used", UNTIL_MS)
    clock.now += 1000
    assert jtis.prune() == 1
    clock.now -= 1000
    jtis.remember("short", (clock.now + 1) * 1000)
    clock.now += 2
    assert jtis.prune() == 1
    with pytest.raises(ClockError):
        jtis.claim("used", UNTIL_MS)
