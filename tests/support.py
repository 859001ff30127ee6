"""Small helpers that several test files share."""

import asyncio
import importlib.util
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest

from inboxstore import InboxEntry
from inboxstore._fs import system
from inboxstore._storage.names import get_entry_file_name

IS_WINDOWS = sys.platform == "win32"
needs_posix = pytest.mark.skipif(IS_WINDOWS, reason="needs fork, signals, modes or other POSIX behaviour")
native = sys.modules[system.DirectoryHandle.__module__]
# The (module, name) pairs of the lowest-level flush and rename functions, for tests to patch.
FLUSHES = (
    [(native.win32, "flush")]
    if IS_WINDOWS
    else [(os, name) for name in ("fsync", "fdatasync") if hasattr(os, name)]
)
RENAME = (native.win32, "move") if IS_WINDOWS else (os, "rename")

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "docs" / "examples"
PUBLIC_DATA = ROOT.parent / "shared" / "data"
ARE_DEPENDENCIES_REQUIRED = (
    os.environ.get("CI") == "true" and sys.platform == "linux" and Path(sys.prefix) == ROOT / ".venv"
)

NOW = 1_800_000_000
UNTIL_MS = (NOW + 600) * 1000
CANARY = "c4n4ry"
UUID_A = "0b0e7a52-6d1c-4c0e-9a55-3f2f6f1d9aaa"


class FakeClock:
    def __init__(self, now=NOW):
        self.now = now

    def __call__(self):
        return self.now


class BlockingWrapper:
    """Gives an asyncio store the blocking interface, by running each call on another thread's `loop`."""

    def __init__(self, store, loop):
        self.wrapped_store, self._loop = store, loop

    def __getattr__(self, name):
        method = getattr(self.wrapped_store, name)
        if name in ("stop", "status"):
            return method
        return lambda *args, **kwargs: asyncio.run_coroutine_threadsafe(
            method(*args, **kwargs), self._loop
        ).result()

    def __enter__(self):
        assert self.__aenter__() is self.wrapped_store
        return self

    def __exit__(self, *exc_info):
        self.__aexit__(*exc_info)


def require_dependency(name, dependency):
    if not dependency:
        (pytest.fail if ARE_DEPENDENCIES_REQUIRED else pytest.skip)(f"this test needs {name}")
    return dependency


def require_modules(*names):
    for name in names:
        require_dependency(name, importlib.util.find_spec(name))


def get_writer(store):
    """Return the `Writer` of `store`, so that a test can check that another thread's call is queued."""
    return getattr(store, "wrapped_store", store)._writer


def mark_as_interrupted(store):
    """Make the `started` entries of `store` count as interrupted by a crash, as after a reopen."""
    get_writer(store)._loop.engine.manual_starts.clear()


def make_entry(event_id, **fields):
    return InboxEntry(event_id, {"n": 1}, **fields)


def make_token_entry(event_id, token, iat, **fields):
    return make_entry(event_id, token=token, token_iat=iat, token_jti=f"jti-{token}", **fields)


def make_canary_entry(event_id, **fields):
    return InboxEntry(event_id, {"card": CANARY}, token=CANARY, **fields)


def find_canary_files(directory):
    return [
        path.name for path in directory.rglob("*") if path.is_file() and CANARY.encode() in path.read_bytes()
    ]


def put_and_get_path(spool, new_entry):
    """Spool `new_entry`, and return the path of its file. No owner process may be ingesting."""
    spool.put(new_entry)
    return max(spool._incoming_path.glob("0*"))


def put_truncated(spool, new_entry):
    """Spool `new_entry`, and truncate its file. Return a function that repairs the file."""
    path = put_and_get_path(spool, new_entry)
    data = path.read_bytes()
    path.write_bytes(data[:-5])
    return lambda: path.write_bytes(data)


def get_outcome_kinds(outcomes):
    return [(outcome.entry.event_id, outcome.kind) for outcome in outcomes]


def remove_run_key(path):
    """Rename the spooled file `path` to the name format of 4.0.0, which has no run key."""
    path.rename(path.with_name(re.sub("-run[0-9a-f]+", "", path.name)))


def get_ids(entries):
    return [entry.event_id for entry in entries]


def describe_entry(entry):
    """Return a tuple of `entry` and the attributes that `InboxEntry.__eq__` ignores."""
    return entry, entry.updated_at, entry.failures, entry.last_error, entry.due_at, entry.retrying_since


def list_entries(inbox):
    return inbox.in_states("accepted", "started", "waiting", "closed")


def summarize_entries(inbox):
    return {entry.event_id: (entry.state, entry.failures, entry.last_error) for entry in list_entries(inbox)}


def wait_until_idle(inbox):
    wait_until(lambda: not inbox.in_states("accepted", "started"))


def retry_immediately(failures, error):
    return timedelta(0)


def get_entry_path(directory, event_id):
    return directory / get_entry_file_name(event_id)


def read_with_retries(path):
    for _ in range(100):
        with suppress(PermissionError):  # Windows raises this error while `path` is being replaced.
            return path.read_bytes()
        time.sleep(0.01)
    return path.read_bytes()


def read_entry_files(directory):
    """Return the parsed JSON of each entry file by event id, without using the library."""
    documents = (json.loads(read_with_retries(path)) for path in directory.glob("entry-*.json"))
    return {document["event_id"]: document for document in documents}


def read_states(directory):
    return {event_id: document["state"] for event_id, document in read_entry_files(directory).items()}


def snapshot_directory(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


def write_private(path, data):
    path.write_bytes(data)
    path.chmod(0o600)


make_private_directory = system.make_directory


def copy_store(source, target):
    make_private_directory(target)
    for path in source.iterdir():
        if path.is_dir():
            copy_store(path, target / path.name)
        else:
            write_private(target / path.name, path.read_bytes())
    return target


def invalidate_lock_file(directory, monkeypatch):
    """Make the lock file check of the inbox in `directory` fail, as if the file had been deleted."""
    if IS_WINDOWS:  # Windows cannot delete an open file.
        original_read_identity = system.DirectoryHandle.read_identity_by_path
        monkeypatch.setattr(
            system.DirectoryHandle,
            "read_identity_by_path",
            lambda self, name: original_read_identity(self, f"{name}~"),
        )
    else:
        (directory / "inbox.lock").unlink()


def build_python_command(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


def run_python(source, *arguments):
    """Run the Python code `source` in a subprocess, assert that it exits with 0, and return its stdout."""
    process = subprocess.run(
        build_python_command(source, *arguments), capture_output=True, text=True, timeout=60
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


class WorkerProcess(subprocess.Popen):
    """A subprocess that prints a line at the start and at the end of each handler call."""

    def __init__(self, command):
        super().__init__(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.lines = []

    def read_until(self, expected_line):
        while expected_line not in self.lines:
            self.lines.append(self.stdout.readline().strip())
            assert self.lines[-1], self.stderr.read()

    def finish(self):
        # `communicate` would miss the data that `readline` has buffered. The output fits in the pipe buffers,
        # so `wait` cannot deadlock.
        self.wait(60)
        self.lines += self.stdout.read().splitlines()
        self.errors = self.stderr.read()
        return self.returncode

    def stop(self):
        self.read_until("ready")
        self.terminate()
        return self.finish()

    def count_calls(self, prefix="begin"):
        return Counter(line.split()[1] for line in self.lines if line.startswith(prefix))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timed out after 60 s waiting for `condition` to be true"
        time.sleep(0.005)
