"""The conditions under which a busy event loop sleeps to yield the GIL to the writer thread."""

import asyncio
import gc
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from flush_gate import start_task
from inboxstore import AsyncInboxStore, AsyncWorkers
from inboxstore._inbox.engine import InboxEngine
from support import make_entry

has_gil = sys._is_gil_enabled()


@pytest.fixture
def sleep_durations(monkeypatch):
    """The durations, in seconds, of the `time.sleep` calls on the test's thread."""
    durations_s = []
    original_sleep = time.sleep
    test_thread = threading.current_thread()

    def record_sleep(seconds):
        if threading.current_thread() is test_thread:
            durations_s.append(seconds)
        original_sleep(seconds)

    monkeypatch.setattr(time, "sleep", record_sleep)
    return durations_s


async def compute_until(is_done):
    while not is_done():
        sum(range(20_000))
        await asyncio.sleep(0)


async def write_while_loop_is_busy(directory):
    async with AsyncInboxStore(directory) as inbox:
        for batch_index in range(5):
            write_task = await start_task(
                inbox.accept_many(make_entry(f"{batch_index}-{index}") for index in range(100))
            )
            await compute_until(write_task.done)


@pytest.mark.skipif(not has_gil, reason="the GIL is disabled")
def test_busy_loop_sleeps_while_writer_waits_for_gil(directory, sleep_durations):
    asyncio.run(write_while_loop_is_busy(directory))
    assert sleep_durations and max(sleep_durations) <= 0.002


def test_busy_loop_does_not_sleep_without_gil(directory, sleep_durations, monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False)

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            write_task = await start_task(inbox.accept_many(make_entry(index) for index in range(100)))
            deadline = time.monotonic() + 0.2
            await compute_until(lambda: time.monotonic() > deadline)
            await write_task

    asyncio.run(main())
    assert not sleep_durations


@pytest.fixture
def unrelated_thread():
    is_done = threading.Event()

    def poll_until_done():
        while not is_done.wait(0.001):
            pass

    if sys.platform == "linux":  # Other platforms count any thread's CPU time as the writer's.
        threading.Thread(target=poll_until_done).start()
    yield
    is_done.set()


@pytest.mark.skipif(sys.platform == "win32", reason="the resolution of Windows CPU clocks is too low")
@pytest.mark.usefixtures("unrelated_thread")
def test_busy_loop_does_not_sleep_while_writer_waits_for_disk(directory, gate, sleep_durations):
    async def main():
        async with AsyncInboxStore(directory) as inbox:
            gate.close()
            write_task = await start_task(inbox.add(make_entry("a")))
            await compute_until(gate.reached.is_set)
            sleep_durations.clear()
            deadline = time.monotonic() + 0.3
            await compute_until(lambda: time.monotonic() > deadline)
            sleep_count = len(sleep_durations)
            gate.open()
            await write_task
            return sleep_count

    assert asyncio.run(main()) <= 3


def test_idle_workers_do_not_make_busy_loop_sleep(directory, sleep_durations):
    async def main():
        async with (
            AsyncInboxStore(directory) as inbox,
            AsyncWorkers(inbox, asyncio.sleep, retries=0, count=100),
        ):
            await inbox.accept(make_entry("a", state="closed"))
            sleep_durations.clear()
            deadline = time.monotonic() + 0.3
            await compute_until(lambda: time.monotonic() > deadline)
            return len(sleep_durations)

    assert asyncio.run(main()) <= 5


def test_idle_workers_retain_no_reference_to_closed_store(directory, tmp_path):
    def is_engine_in_memory():
        gc.collect()
        return any(
            isinstance(tracked_object, InboxEngine) and tracked_object.path.name == "closed"
            for tracked_object in gc.get_objects()
        )

    async def main():
        async with AsyncInboxStore(directory) as inbox, AsyncWorkers(inbox, asyncio.sleep, retries=0):
            async with AsyncInboxStore(tmp_path / "closed") as other_inbox:
                await other_inbox.accept(make_entry("a", token="secret"))
            assert is_engine_in_memory()
            del other_inbox
            await inbox.accept(make_entry("a", state="closed"))
            assert not is_engine_in_memory()

    asyncio.run(main())


@pytest.mark.skipif(not has_gil, reason="the GIL is disabled")
def test_busy_loop_sleeps_so_that_outcomes_are_written(directory, sleep_durations, monkeypatch):
    # On a loaded machine the event loop gets too little CPU time to count as busy, so `thread_time` is
    # replaced with `monotonic`.
    fake_time_module = SimpleNamespace(monotonic=time.monotonic, thread_time=time.monotonic, sleep=time.sleep)
    monkeypatch.setattr("inboxstore._api.fair_share.time", fake_time_module)

    async def handle_entry(entry):
        handled_entries.append(entry)

    async def main():
        async with AsyncInboxStore(directory) as inbox:
            await inbox.accept_many(make_entry(index) for index in range(50))
            async with AsyncWorkers(inbox, handle_entry, retries=0):
                sleep_durations.clear()
                await compute_until(lambda: len(handled_entries) == 50)

    handled_entries = []
    asyncio.run(main())
    assert sleep_durations
