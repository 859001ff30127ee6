import asyncio
import errno
import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

from flush_gate import FlushGate
from inboxstore import AsyncInboxStore, AsyncJtiStore, AsyncWorkers, InboxSpool, InboxStore, JtiStore, Workers
from inboxstore._base import log
from inboxstore._base.timing import Timing
from inboxstore._cli.main import main
from inboxstore._commit.engine import Engine
from inboxstore._fs import system
from simulated_disk import make_os_error
from support import FLUSHES, IS_WINDOWS, BlockingWrapper, FakeClock, describe_entry, list_entries, native

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def bytecode_cache(tmp_path_factory):
    """Give child processes a shared bytecode cache.

    Under PYTHONDONTWRITEBYTECODE, each process would otherwise compile the whole library.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture(autouse=True)
def synchronous_log(monkeypatch):
    """Raise the time budget of `log`, so that `caplog` is complete after each call even under load."""
    monkeypatch.setattr(log, "_MAX_WAIT_S", 1)
    monkeypatch.setattr(log, "_MAX_WAIT_FRACTION", 10**9)


@pytest.fixture(autouse=True)
def timing(monkeypatch):
    """The `Timing` of this test's stores. A changed interval applies when its timer next restarts."""
    monkeypatch.setattr(Engine, "timing", Timing())
    return Engine.timing


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def spool(directory):
    return InboxSpool(directory)


@pytest.fixture
def incoming(directory):
    return directory / "incoming"


@pytest.fixture
def disable_spool_polling(monkeypatch, timing):
    """Disable the periodic ingestion of the spool. The owner process still polls for requests."""
    monkeypatch.setattr("inboxstore._inbox.engine.InboxEngine.poll_spool", lambda engine: None)
    timing.background_poll_interval_s = 0.01
    monkeypatch.setattr("inboxstore._spool.consumer._FILES_PER_CHUNK", 3)


@pytest.fixture
def rejected_texts(monkeypatch):
    """A list of strings. The owner's write of an entry file that contains one fails with ENOSPC."""

    def write(fd, data, original_write=system.write):
        if b'"arrival":1}' not in data and any(text.encode() in data for text in texts):
            raise make_os_error(errno.ENOSPC)
        original_write(fd, data)

    texts = []
    monkeypatch.setattr(system, "write", write)
    return texts


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture(scope="session", autouse=IS_WINDOWS and native.win32.is_wine())
def serialize_loop_wakeups():
    """Serialize asyncio's wakeups: Wine may fail one of two concurrent socket sends, losing a wakeup."""
    lock, original_wakeup = threading.RLock(), asyncio.ProactorEventLoop._write_to_self

    def wake_under_lock(loop):
        with lock:
            original_wakeup(loop)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio.ProactorEventLoop, "_write_to_self", wake_under_lock)
        yield


@pytest.fixture(scope="session")
def loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["blocking", "asyncio"])
def make_store(request, loop, directory, clock):
    """A factory of stores with the blocking interface, parametrized over blocking and asyncio classes."""
    stores = []

    def create_store(blocking_class, async_class, path=directory, **options):
        options.setdefault("clock", clock)
        if request.param == "blocking":
            stores.append(blocking_class(path, **options))
        else:
            stores.append(BlockingWrapper(async_class(path, **options), loop))
        return stores[-1]

    yield create_store
    for store in stores:
        store.close()


@pytest.fixture
def open_inbox(make_store):
    return lambda *path, **options: make_store(InboxStore, AsyncInboxStore, *path, **options)


@pytest.fixture
def open_jtis(make_store):
    return lambda *path, **options: make_store(JtiStore, AsyncJtiStore, *path, **options)


@pytest.fixture(params=["inbox", "jti"])
def open_any_store(request, open_inbox, open_jtis):
    return open_inbox if request.param == "inbox" else open_jtis


@pytest.fixture
def inbox(open_inbox, directory):
    """An open inbox. After the test, the reopened store must contain exactly the same entries."""
    with open_inbox() as store:
        yield store
        expected_entries = list(map(describe_entry, list_entries(store)))
    assert not list(directory.glob(".tmp-*"))
    assert list(map(describe_entry, list_entries(open_inbox()))) == expected_entries


@pytest.fixture
def make_workers(loop, thread_pool):
    """A factory of `Workers` or `AsyncWorkers`, to match the class of `inbox`.

    `AsyncWorkers` get the handler `async_handler`, which defaults to running `handle` in a thread pool.
    """

    def create_workers(inbox, handle, async_handler=None, **options):
        if isinstance(inbox, InboxStore):
            return Workers(inbox, handle, **options)
        handler = async_handler or (lambda entry: loop.run_in_executor(thread_pool, handle, entry))
        return BlockingWrapper(AsyncWorkers(inbox.wrapped_store, handler, **options), loop)

    return create_workers


@pytest.fixture
def jtis(open_jtis):
    with open_jtis() as store:
        yield store


@pytest.fixture
def gate(monkeypatch, directory):
    gate, original_flush = FlushGate(), getattr(*FLUSHES[0])

    def flush_through_gate(fd):
        temporary_inodes = set()
        for path in directory.glob(".tmp-*"):
            with suppress(FileNotFoundError, PermissionError):
                temporary_inodes.add(path.stat().st_ino)
        if os.fstat(fd).st_ino not in temporary_inodes:
            gate(fd)
        original_flush(fd)

    for target in FLUSHES:
        monkeypatch.setattr(*target, flush_through_gate)
    yield gate
    gate.open()


@pytest.fixture
def thread_pool():
    with ThreadPoolExecutor(50) as pool:
        yield pool


@pytest.fixture
def release_event(thread_pool):
    """A `threading.Event` for handlers to block on, which is set at teardown."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def cli(directory, capsys):
    """A function that runs a CLI command, checks its exit status and stderr, and returns its stdout.

    With `--json` in `arguments`, the function returns the parsed output.
    """

    def run_command(command, *arguments, status=0, error=None, path=directory):
        try:
            exit_status = main([command, str(path), *arguments])
        except SystemExit as system_exit:
            exit_status = system_exit.code
        stdout, stderr = capsys.readouterr()
        assert exit_status == status, stderr
        assert (error in stderr and stderr.count("\n") == 1) if error else not stderr
        assert (stdout + stderr).replace("\n", "").isprintable()
        return json.loads(stdout) if "--json" in arguments else stdout

    return run_command


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="run only the tests marked `sweep` or `slow`")


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep: exhaustive, so the default run has only its first case")
    config.addinivalue_line("markers", "slow: takes over about half a second, so the default run omits it")


def pytest_collection_modifyitems(config, items):
    """Divide the tests between the default run and `--sweeps`. An explicit `-m` selects from all tests."""
    if config.getoption("markexpr"):
        return
    selected, deselected, sampled_functions = [], [], set()
    for item in items:
        is_slow, is_sweep = item.get_closest_marker("slow"), item.get_closest_marker("sweep")
        if config.getoption("--sweeps"):
            is_selected = is_slow or is_sweep
        else:
            is_selected = not is_slow and not (is_sweep and item.function in sampled_functions)
            sampled_functions.add(item.function)
        (selected if is_selected else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


SUMMARY_COUNTS = Counter()


@pytest.fixture
def add_to_summary():
    """A function that adds `count` to the total `name`, which is printed in pytest's terminal summary."""
    return lambda name, count: SUMMARY_COUNTS.update({name: count})


def pytest_terminal_summary(terminalreporter):
    for name, count in SUMMARY_COUNTS.items():
        terminalreporter.write_line(f"{name}: {count:,}")
