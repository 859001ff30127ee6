"""`InboxClient`, and the output of the `list` and `show` commands for spooled events."""

import errno
import os
import signal
import threading
import time
import traceback
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from inboxstore import (
    DamagedStoreError,
    InboxClient,
    InboxEntry,
    InboxError,
    InboxStore,
    InvalidInputError,
    StateConflictError,
    UnknownEventError,
    Workers,
)
from inboxstore._admin import read_only_store
from inboxstore._fs import system
from inboxstore._inbox.engine import InboxEngine
from inboxstore._storage import index
from simulated_disk import make_os_error
from support import (
    UUID_A,
    WorkerProcess,
    build_python_command,
    describe_entry,
    get_entry_path,
    get_ids,
    list_entries,
    make_entry,
    make_private_directory,
    needs_posix,
    read_states,
    run_python,
    wait_until,
)

CLIENT_CALLS = {
    "get": lambda client: client.get("a"),
    "find": lambda client: client.find(),
    "retry": lambda client: client.retry("a"),
    "erase": lambda client: client.erase(),
    "pause": InboxClient.pause,
    "resume": InboxClient.resume,
}


@pytest.fixture
def client(directory):
    return InboxClient(directory)


@pytest.fixture
def stored_entries(directory):
    with InboxStore(directory) as inbox:
        inbox.add(make_entry("done", seq=1, type="paid", run_id=7, state="closed", token="canary"))
        inbox.add(make_entry("parked", seq=2, type="paid", run_id=7, state="started", token="canary"))
        inbox.fail("parked", "HTTP 503")
        inbox.add(make_entry("new", seq=4, type="shipped", run_id=8))
        inbox.add(make_entry("erased"))
        inbox.erase("erased")
        return list_entries(inbox)


@pytest.fixture(params=["no owner", "an owner"])
def optional_owner(request, stored_entries, directory):
    with ExitStack() as exit_stack:
        if request.param == "an owner":
            exit_stack.enter_context(InboxStore(directory))
        yield


@pytest.mark.parametrize("max_cached_bytes", [0, 1000])
def test_get_and_find_return_same_entries_as_store(
    optional_owner, stored_entries, client, monkeypatch, max_cached_bytes
):
    monkeypatch.setattr(index, "_MAX_CACHED_BYTES", max_cached_bytes)
    assert list(map(describe_entry, client.find())) == list(map(describe_entry, stored_entries))
    assert [describe_entry(client.get(entry.event_id)) for entry in stored_entries] == list(
        map(describe_entry, stored_entries)
    )
    assert client.get("unknown") is None and client.get(UUID_A) is None


@pytest.mark.parametrize(
    ("filters", "expected_ids"),
    [
        ({}, ["done", "parked", "put", "new", "erased"]),
        ({"state": "waiting"}, ["parked"]),
        ({"state": "accepted"}, ["put", "new"]),
        ({"state": "closed", "type": "paid"}, ["done"]),
        ({"type": ""}, ["erased"]),
        ({"error": "503"}, ["parked"]),
        ({"run_id": 7}, ["done", "parked", "put"]),
        ({"since": timedelta(hours=1), "limit": 3}, ["parked", "put", "new"]),
        ({"limit": 0}, []),
    ],
)
def test_find_applies_filters(stored_entries, client, spool, directory, filters, expected_ids):
    os.utime(get_entry_path(directory, "done"), (time.time() - 7200,) * 2)
    spool.put(make_entry("put", seq=3, type="paid", run_id=7))
    spool.put(make_entry("done"))
    assert get_ids(client.find(**filters)) == expected_ids


def test_spooled_event_equals_entry_after_ingestion(client, spool, cli, directory):
    spool.put(InboxEntry("a", {"n": "first"}, token="old", token_iat=1))
    spool.put(InboxEntry("a", {"n": "second"}, token="new", token_iat=2))
    [spooled_entry] = client.find(state="accepted")
    assert describe_entry(spooled_entry) == describe_entry(client.get("a"))
    assert abs(datetime.now(UTC) - spooled_entry.updated_at) < timedelta(minutes=1)
    assert [row["deliveries"] for row in cli("list", "--json")] == [2]
    show_output = cli("show", "a", "--envelope", "--json")
    assert show_output["envelope"] == {"n": "first"} and (directory / show_output["file"]).exists()
    with InboxStore(directory) as inbox:
        assert inbox.get("a") == spooled_entry and spooled_entry.token.reveal() == "new"


@pytest.mark.parametrize("client_method", ["get", "find"])
@pytest.mark.parametrize(
    "patched_method", ["_iter_spooled_records", "_apply_spooled_records", "_load_from_spool"]
)
def test_spooled_event_is_found_despite_concurrent_ingestion(
    client, spool, directory, monkeypatch, client_method, patched_method
):
    original_method = getattr(read_only_store.ReadOnlyStore, patched_method)

    def ingest_then_call(*arguments):
        with InboxStore(directory):
            pass
        return original_method(*arguments)

    spool.put(make_entry("a"))
    monkeypatch.setattr(read_only_store.ReadOnlyStore, patched_method, ingest_then_call)
    assert (client.find() if client_method == "find" else [client.get("a")]) == [make_entry("a")]


def test_find_omits_entry_that_stops_matching_before_envelope_is_loaded(stored_entries, client, monkeypatch):
    def retry_then_load(self, record, original_load=read_only_store.ReadOnlyStore.load_with_envelope):
        client.retry("parked")
        return original_load(self, record)

    monkeypatch.setattr(index, "_MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(read_only_store.ReadOnlyStore, "load_with_envelope", retry_then_load)
    assert client.find(state="waiting") == [] and client.get("parked").state == "accepted"


@needs_posix
def test_entry_file_with_uppercase_name_is_found(client, directory):
    with InboxStore(directory) as inbox:
        inbox.add(make_entry(UUID_A))
    get_entry_path(directory, UUID_A).rename(directory / f"entry-{UUID_A.upper()}.json")
    assert [client.get(UUID_A)] == client.find() == [make_entry(UUID_A)]


def test_get_and_status_list_no_directory(stored_entries, client, monkeypatch):
    monkeypatch.delattr(system.DirectoryHandle, "iter_names")
    assert client.get("done") == stored_entries[0] and "no process" in client.status().problem


def test_damaged_entry_file_raises_in_get_and_is_logged_by_find(stored_entries, client, directory, caplog):
    get_entry_path(directory, "parked").write_bytes(b'{"token":"canary"')
    with pytest.raises(DamagedStoreError, match="is damaged") as exc_info:
        client.get("parked")
    assert get_ids(client.find(type="paid")) == ["done"] and "inboxstore check" in caplog.text
    assert "canary" not in caplog.text + "".join(traceback.format_exception(exc_info.value))


def test_get_raises_for_spooled_event_with_damaged_file_instead_of_returning_none(
    stored_entries, client, spool, directory
):
    spool.put(make_entry("put"))
    [spooled_path] = directory.glob("incoming/*")
    spool.put(make_entry("done"))
    for damaged_path in spooled_path, get_entry_path(directory, "done"):
        damaged_path.write_bytes(b"{")
    for event_id in "put", "done":
        with pytest.raises(DamagedStoreError):
            client.get(event_id)
    assert get_ids(client.find(state="accepted")) == ["new"] and client.get("unknown") is None


def test_retry_erase_pause_and_resume_modify_store(optional_owner, client, spool, directory):
    spool.put(make_entry("put"))
    assert client.retry() == client.erase() == []
    assert client.retry("parked", "done", "parked") == ["parked", "done"]
    assert client.erase("put", "new") == ["put", "new"]
    assert get_ids(client.find(state="accepted")) == ["done", "parked"] and client.get("put").envelope == {}
    for method, is_paused in (client.pause, True), (client.pause, True), (client.resume, False):
        assert method() is None and client.status().paused == is_paused


@pytest.mark.parametrize(
    ("event_id", "error_class"),
    [("unknown", UnknownEventError), ("new", StateConflictError), ("erased", InvalidInputError)],
)
def test_rejected_retry_preserves_error_class_and_changes_no_state(
    optional_owner, client, directory, event_id, error_class
):
    original_states = read_states(directory)
    with pytest.raises(error_class, match=event_id) as exc_info:
        client.retry("parked", event_id)
    assert read_states(directory) == original_states
    captured_traceback = traceback.TracebackException.from_exception(exc_info.value, capture_locals=True)
    assert "canary" not in "".join(captured_traceback.format())


def test_full_disk_raises_os_error(optional_owner, client, directory, monkeypatch):
    def move_or_fail(directory_handle, name, new_name, original_move=system.DirectoryHandle.move):
        if new_name.startswith("entry-"):
            raise make_os_error(errno.ENOSPC)
        original_move(directory_handle, name, new_name)

    monkeypatch.setattr(system.DirectoryHandle, "move", move_or_fail)
    with pytest.raises(OSError, match="0 of 1 events were changed") as exc_info:
        client.retry("parked")
    assert exc_info.value.errno == errno.ENOSPC and str(exc_info.value).count("Errno") == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda client: InboxClient(None),
        lambda client: client.get(""),
        lambda client: client.retry("parked", ["done"]),
        lambda client: client.erase(None),
        *(
            lambda client, filters=filters: client.find(**filters)
            for filters in [
                *({"state": "parked"}, {"type": 1}, {"error": ""}, {"run_id": 1.5}, {"limit": -1}),
                *({"limit": True}, {"since": 60}, {"since": timedelta(-1)}),
            ]
        ),
    ],
)
def test_invalid_arguments_are_rejected(stored_entries, client, call):
    with pytest.raises(InvalidInputError):
        call(client)
    assert client.find(since=timedelta.max, limit=10**30) == stored_entries


@pytest.mark.parametrize("directory_exists", [False, True])
@pytest.mark.parametrize("method_name", CLIENT_CALLS)
def test_client_does_not_modify_uninitialized_directory(client, directory, method_name, directory_exists):
    if directory_exists:
        make_private_directory(directory)
    with pytest.raises(InboxError, match="no store has used"):
        CLIENT_CALLS[method_name](client)
    assert "no store has used" in client.status().problem
    assert not os.listdir(directory) if directory_exists else not directory.exists()


@pytest.fixture
def default_sigint_handler():
    """Installs the default SIGINT handler, because a shell's background job ignores SIGINT."""
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original_handler)


@needs_posix
def test_interrupted_retry_completes_and_releases_lock(
    stored_entries, client, directory, monkeypatch, default_sigint_handler
):
    def interrupt_then_commit(engine, batch, original_commit=InboxEngine.commit):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        was_interrupted.wait(60)
        original_commit(engine, batch)

    was_interrupted = threading.Event()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(InboxEngine, "commit", interrupt_then_commit)
        client.retry("parked")
    was_interrupted.set()
    with InboxStore(directory, lock_timeout=60) as inbox:
        assert inbox.get("parked").state == "accepted"


@needs_posix
def test_client_works_after_fork(stored_entries, directory):
    source = """
        import os, sys, inboxstore
        client = inboxstore.InboxClient(sys.argv[1])
        client.pause()
        if not os.fork():
            print(client.retry("parked"), client.status().paused, flush=True)
            os._exit(0)
        os.wait()
        print(client.get("parked").state)
    """
    assert run_python(source, directory).split() == ["['parked']", "True", "accepted"]


READER_SOURCE = """
    import sys, threading, inboxstore
    client, is_done = inboxstore.InboxClient(sys.argv[1]), threading.Event()

    def read_until_done():
        while not is_done.is_set():
            for _ in range(20):
                assert "cannot be read" not in (client.status().problem or "")
            assert client.get("done").seq == client.find(state="closed")[0].seq == 1

    readers = [threading.Thread(target=read_until_done) for _ in range(4)]
    for reader in readers:
        reader.start()
    print("ready", flush=True)
    while not client.status().paused:
        pass
    is_done.set()
"""


@pytest.mark.slow
def test_concurrent_readers_never_cause_store_startup_to_fail(stored_entries, client, directory):
    with ExitStack() as exit_stack:
        readers = [
            exit_stack.enter_context(WorkerProcess(build_python_command(READER_SOURCE, directory)))
            for _ in range(2)
        ]
        for reader in readers:
            exit_stack.callback(reader.kill)
            reader.read_until("ready")
        for _ in range(15):
            with InboxStore(directory) as inbox, Workers(inbox, id, retries=0):
                wait_until(lambda: not client.status().problem)
        client.pause()
        assert [(reader.finish(), reader.errors) for reader in readers] == [(0, "")] * 2


OWNER_SOURCE = """
    import sys, time, inboxstore
    with inboxstore.InboxStore(sys.argv[1], lock_timeout=60):
        print("ready", flush=True)
        time.sleep(float(sys.argv[2]))
"""
ERASER_SOURCE = """
    import sys, inboxstore
    for event_id in sys.argv[2:]:
        while True:
            try:
                assert inboxstore.InboxClient(sys.argv[1]).erase(event_id) == [event_id]
                break
            except inboxstore.InboxError as error:
                assert "wrote no response" in str(error), error
"""


@pytest.mark.slow
def test_concurrent_clients_erase_while_owner_processes_start_exit_and_are_killed(
    client, directory, thread_pool
):
    partitions = [
        [f"{partition_index}-{event_index}" for event_index in range(6)] for partition_index in range(4)
    ]
    with InboxStore(directory) as inbox:
        inbox.accept_many(make_entry(event_id) for partition in partitions for event_id in partition)

    def erase_events(partition):
        for event_id in partition:
            try:
                assert client.erase(event_id) == [event_id]
            except InboxError as error:
                assert "wrote no response" in str(error)
                erase_events([event_id])

    futures = [
        thread_pool.submit(run_python, ERASER_SOURCE, directory, *partition) for partition in partitions[:2]
    ]
    futures += [thread_pool.submit(erase_events, partition) for partition in partitions[2:]]
    for is_killed in True, False, True, False:
        with WorkerProcess(build_python_command(OWNER_SOURCE, directory, 60 if is_killed else 0.1)) as owner:
            owner.read_until("ready")
            if is_killed:
                time.sleep(0.1)
                owner.kill()
            assert (owner.finish() != 0) == is_killed
    for future in futures:
        future.result(120)
    with InboxStore(directory) as inbox:
        assert [entry.envelope for entry in list_entries(inbox)] == [{}] * 24
