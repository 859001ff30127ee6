"""Jumps of the system clock, and timestamps from an unset clock."""

import os
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

from inboxstore import ClockError, InboxStore, JtiStore
from inboxstore._base import clock as clock_module
from inboxstore._cli.main import main
from support import NOW, FakeClock, get_entry_path, make_entry

DAY, YEAR = 86_400, 365 * 86_400
WEEK = timedelta(days=7)


@pytest.fixture
def system_clock(monkeypatch):
    """Fake system clocks. `elapsed_s` advances both clocks, and `wall_offset_s` only the wall clock."""
    system_clock = SimpleNamespace(elapsed_s=0, wall_offset_s=0)
    fake_time_module = SimpleNamespace(
        time=lambda: NOW + system_clock.elapsed_s + system_clock.wall_offset_s,
        monotonic=lambda: system_clock.elapsed_s,
    )
    monkeypatch.setattr(clock_module, "time", fake_time_module)
    return system_clock


def claim_long_and_short_lived_jtis(jtis, now):
    assert jtis.claim("long", (now + 30 * DAY) * 1000)
    for index in range(600):
        assert jtis.claim(str(index), (now + 300) * 1000)


def test_one_clock_reading_a_year_ahead_prunes_no_jti(directory, system_clock):
    with JtiStore(directory) as jtis:
        claim_long_and_short_lived_jtis(jtis, NOW)
        system_clock.wall_offset_s = YEAR
        assert not jtis.claim("fresh", (NOW + 300) * 1000)
        system_clock.wall_offset_s = 0
        assert jtis.claim("fresh", (NOW + 300) * 1000)
        assert not jtis.claim("0", (NOW + 300) * 1000)


def test_retention_waits_an_hour_after_a_clock_jump_but_prune_does_not(directory, system_clock):
    with InboxStore(directory, retention=WEEK) as inbox:
        for trigger in "retention", "prune":
            inbox.add(make_entry("old", state="closed"))
            system_clock.wall_offset_s += YEAR
            for seconds in 0, 3599:
                system_clock.elapsed_s += seconds
                assert inbox.accept(make_entry("other")) and inbox.get("old")
            if trigger == "prune":
                assert inbox.prune(WEEK) == 1
            else:
                system_clock.elapsed_s += 1
                inbox.accept(make_entry("other"))
            assert inbox.get("old") is None


def test_lockout_raises_clock_error_that_check_reports_and_repair_clears(directory, capsys):
    now = time.time()
    clock, until_ms = FakeClock(now), (now + 300) * 1000
    with JtiStore(directory, clock=clock) as jtis:
        claim_long_and_short_lived_jtis(jtis, now)
        clock.now += YEAR  # Jump detection does not apply to a caller's `clock` argument.
        assert jtis.claim("kept", (now + 2 * YEAR) * 1000, event_id="a")
        clock.now = now
        with pytest.raises(ClockError, match=r"clock.*inboxstore repair"):
            jtis.claim("fresh", until_ms)
        assert jtis.claim("kept", until_ms, event_id="a") and not jtis.claim("kept", until_ms, event_id="b")
    assert main(["check", str(directory)]) == 1
    assert "jti.jsonl: clock: " in capsys.readouterr().out
    assert main(["repair", str(directory)]) == 0
    assert "pruned early: their tokens can be replayed" in capsys.readouterr().out
    assert main(["check", str(directory)]) == 0
    with JtiStore(directory) as jtis:
        assert jtis.claim("fresh", until_ms) and jtis.seen("kept")


@pytest.mark.parametrize("cause", ["unset clock", "unset clock and restart", 0, 315_532_800])
def test_timestamp_before_2001_is_replaced_with_the_time_of_detection(open_inbox, directory, clock, cause):
    clock.now = 100 if isinstance(cause, str) else NOW
    inbox = open_inbox(retention=WEEK)
    inbox.add(make_entry("a", state="closed"))
    if cause != "unset clock":
        inbox.close()
        if isinstance(cause, int):
            os.utime(get_entry_path(directory, "a"), (cause, cause))
        inbox = open_inbox(retention=WEEK)
    clock.now = NOW
    inbox.accept(make_entry("other"))
    assert inbox.prune(WEEK) == 0
    inbox.close()
    clock.now += 7 * DAY - 1
    inbox = open_inbox(retention=WEEK)
    assert inbox.accept(make_entry("other")) and inbox.get("a").updated_at.timestamp() == NOW
    clock.now += 1
    assert inbox.accept(make_entry("other")) and inbox.get("a") is None
