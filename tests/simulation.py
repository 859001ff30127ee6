"""Runs the real commit loop, engines and worker pool, without threads, on a simulated disk."""

import functools
import importlib
import math
import sys
import threading
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import ModuleType

from inboxstore import DamagedStoreError
from inboxstore._admin.server import create_background_tasks
from inboxstore._base import chunks, sorted_set
from inboxstore._commit import loop
from inboxstore._commit.calls import Barrier, Read
from inboxstore._commit.engine import Engine
from inboxstore._commit.loop import CommitLoop
from inboxstore._entries.record import STATES
from inboxstore._fs import descriptors, system, temporaries, thread_pool
from inboxstore._inbox import queries
from inboxstore._inbox.engine import InboxEngine
from inboxstore._inbox.worker_interface import WorkerInterface
from inboxstore._jti import engine as jti_engine
from inboxstore._jti import log_file
from inboxstore._liveness import workers_lock
from inboxstore._scheduler import schedule
from inboxstore._spool import consumer
from inboxstore._storage import hints
from inboxstore._workers.pool import WorkerPool
from inboxstore._workers.pool_state import WorkerOptions
from inboxstore._workers.retry_policy import RetryPolicy
from simulated_disk import FileNode, SimulatedDisk
from simulated_win32 import SimulatedWin32
from support import IS_WINDOWS, FakeClock, describe_entry, native

if not IS_WINDOWS:
    # The real module loads only on Windows.
    sys.modules["inboxstore._fs.windows.win32"] = ModuleType("win32")
windows = importlib.import_module("inboxstore._fs.windows.native")
_NATIVE_NAMES = [name for name in dir(system) if name[0] != "_" and name not in ("sys", *system.__all__)]

PATH = "/srv/state/inbox"
PRUNED_UNTIL = ("log", "pruned_until_ms")
RETENTION = timedelta(seconds=100)


class SimulatedLatencyMonitor:
    is_slow = property(lambda self: descriptors.os.is_slow)

    def record_duration(self, seconds):
        """Ignore `seconds`: tests set `SimulatedDisk.is_slow` directly."""


# No I/O threads, and limits low enough that short workloads reach compaction, several `SortedSet` buckets and
# several groups of open files.
_SIMULATION_OVERRIDES = [
    (thread_pool, "MAX_IO_THREADS", 0),
    (sorted_set, "_BUCKET_SIZE", 2),
    (temporaries, "LatencyMonitor", SimulatedLatencyMonitor),
    (jti_engine, "MIN_OBSOLETE_ROWS", 2),
    (loop, "_JOB_TIME_FRACTION", 0),
    # `monotonic` is frozen, so no real time elapses while a test sets the wall clock back.
    (schedule, "monotonic", lambda: 0),
    (consumer, "_FILES_PER_CHUNK", 2),
    (chunks, "_MIN_SCALE", 1),
    (hints, "_TICK_WAIT_S", 0),
    (hints, "_ROWS_PER_BLOCK", 2),
    (log_file, "_MIN_PREALLOCATED_BYTES", 100),
    (log_file, "_PREALLOCATED_LINES", 2),
    (temporaries, "_MAX_OPEN_FILES", 3),
]
_SIMULATED_TIMING = {
    "wait_recheck_interval_s": 0.002,
    "min_job_slice_s": 0,
    # A background poll would make system calls at nondeterministic times.
    "background_poll_interval_s": 600,
    "heartbeat_interval_s": math.inf,
    "stale_temporary_age_s": math.inf,
    "unwritable_retry_interval_s": 0,
    "failed_start_backoff_s": 0,
}


@contextmanager
def mount_disk(disk):
    # The simulated process gets a separate registry of workers' locks, which is discarded on unmount.
    patches = [
        (descriptors, "os", disk),
        (workers_lock, "_shared_state_by_directory", {}),
        *_SIMULATION_OVERRIDES,
    ]
    patches += [(Engine.timing, name, value) for name, value in _SIMULATED_TIMING.items()]
    if disk.system == "windows":
        patches += [(windows, "os", disk), (windows, "win32", SimulatedWin32(disk))]
        patches += [(windows, "_IN_USE_TIMEOUT_S", -1), (windows, "_ACCESS_DENIED_TIMEOUT_S", -1)]
    else:
        patches += [(native, "os", disk), (native, "fcntl", disk)]
    module = windows if disk.system == "windows" else native
    patches += [(system, name, getattr(module, name)) for name in _NATIVE_NAMES]
    originals = [(module, name, getattr(module, name)) for module, name, _ in patches]
    for patch in patches:
        setattr(*patch)
    try:
        yield disk
    finally:
        for directory_lock in workers_lock._shared_state_by_directory.values():
            if directory_lock.lock and not directory_lock.open_store_count:
                directory_lock.lock.release()
        for patch in originals:
            setattr(*patch)


@contextmanager
def suspend_disk_hooks():
    """Disable `before_call` and `max_descriptors`, so that a test's own reads trigger no crash or fault."""
    disk = descriptors.os
    if not isinstance(disk, SimulatedDisk):
        yield
        return
    original_hooks = disk.before_call, disk.max_descriptors
    disk.before_call, disk.max_descriptors = lambda *call: None, math.inf
    try:
        yield
    finally:
        disk.before_call, disk.max_descriptors = original_hooks


class SimulatedStore:
    """A store without a writer thread. `run` processes calls as the writer thread processes its queue."""

    def __init__(self, engine, background_tasks=()):
        self.engine, self._loop, self._posted = engine, CommitLoop(engine, background_tasks), []

    def run_background_tasks(self):
        """Poll the background tasks, and run their jobs to completion."""
        self._loop.poll_background_tasks()
        while self._loop._jobs:
            self._loop.advance_jobs()
        self.run()

    def run(self, *calls):
        posted_writes, self._posted = self._posted, []
        self._loop.advance_jobs()
        self._loop.serve_calls([*posted_writes, *calls])
        if self._loop.failure:
            raise self._loop.failure
        return calls

    def post_write(self, write, waiter=None):
        write.retry_until_written, write.waiter = True, waiter
        self._posted.append(write)
        return True

    def get_terminal_error(self):
        return self._loop.failure

    def run_waits(self):
        """Do nothing: the next call of `run` processes the waits."""

    def get(self, event_id):
        return self.resolve_query(queries.get_entry(self.engine, event_id))

    def in_states(self, *states):
        return self.collect_listing(queries.list_in_states(self.engine, states, None))

    def collect_listing(self, listing):
        list(listing.collect_cached_entries())
        return self.resolve_query(listing.get_query_result())

    def resolve_query(self, query_result):
        """Return the value of `query_result`. A `Read` runs without the waits or the `before_call` hook."""
        if not isinstance(query_result, Read):
            return query_result
        with suspend_disk_hooks():
            try:
                while True:
                    next(query_result.generator)
            except StopIteration as stop_iteration:
                return stop_iteration.value

    def open(self):
        self.run(Barrier())[0].get_result()

    def close(self):
        self._loop.serve_calls([self._loop.close(should_close=lambda: True)])


class SimulatedPool:
    """A `WorkerPool` without threads.

    The test ends a handler call with `finish`, and the next `SimulatedStore.run` writes the outcome.
    """

    def __init__(self, store, retries, count=1, erase=False, priorities=(), timeout=3600):
        self._store, self.running, self.started_ids = store, {}, []
        self.pool = WorkerPool(
            WorkerInterface(store.engine),
            store,
            WorkerOptions(
                RetryPolicy(retries), count, erase, 0, timeout, dict(priorities), reports_outcomes=False
            ),
        )

    def start(self):
        [start_job] = self._store.run(self.pool.create_start_job(self))
        while not start_job.is_completed:
            self._store.run()
        start_job.get_result()
        self._store.run(self.pool.create_dispatch_wait())

    def run_attempts(self, attempts):
        for attempt in attempts:
            if self.pool.begin_attempt(attempt, threading.current_thread()):
                assert attempt.entry.event_id not in self.running
                self.running[attempt.entry.event_id] = attempt
                self.started_ids.append(attempt.entry.event_id)

    def interrupt_attempt(self, attempt):
        """Do nothing: as with a handler thread, `attempt` cannot be interrupted."""

    def expire_timeout(self, event_id):
        # The extra second covers rounding errors if a coarse clock has not advanced since `began_at`.
        self.running[event_id].began_at -= self.pool.options.timeout + 1
        self.pool.state.slots.next_timeout_check_at = 0
        self._store.run()

    def finish(self, event_id, handler_result):
        self.pool.finish_attempt(self.running.pop(event_id), handler_result)


def create_stores(clock, **options):
    inbox_engine = InboxEngine(PATH, RETENTION, False, clock, **options)
    return SimulatedStore(inbox_engine, create_background_tasks(inbox_engine)), SimulatedStore(
        jti_engine.JtiEngine(PATH, False, clock)
    )


def dump_state(inbox, jti_store):
    """Return the readable state of `inbox` and `jti_store` as one dict."""
    state = {}
    if hasattr(inbox.engine, "index"):
        state |= {("entry", entry.event_id): describe_entry(entry) for entry in inbox.in_states(*STATES)}
    if inbox.engine.is_paused:
        state["inbox", "paused"] = True
    if table := getattr(jti_store.engine, "table", None):
        state |= {("jti", jti): row for jti, row in table.rows.items()}
        if table.pruned_until_ms:
            state[PRUNED_UNTIL] = table.pruned_until_ms
    return state


@functools.cache
def recover_state(image):
    """Open both stores on the disk `image`, and return their state or the `DamagedStoreError` message."""
    state = _open_image(_normalize_image(image, with_hints=False))
    assert _open_image(_normalize_image(image, with_hints=True)) == state, (
        "the recovered state differs with and without inbox.hints"
    )
    return state


def _normalize_image(directory, with_hints):
    """Strip from `directory` the metadata that cannot affect an open, so that more images hit the cache."""
    nodes = dict(directory)
    has_hints = with_hints and "inbox.hints" in nodes

    def normalize_node(name, node):
        if isinstance(node, frozenset):
            return _normalize_image(node, with_hints)
        return (node if has_hints else node[:2]) if name.startswith("entry-") else node[:1]

    return frozenset(
        (name, normalize_node(name, node)) for name, node in directory if has_hints or name != "inbox.hints"
    )


@functools.cache
def _open_image(image):
    inbox, jti_store = create_stores(FakeClock())
    # Skip saving the hints, because the disk is discarded afterwards.
    inbox.engine.seal = inbox.engine.poll_hints = lambda: None
    with mount_disk(SimulatedDisk.from_image(image)) as disk, ExitStack() as exit_stack:
        try:
            for store in inbox, jti_store:
                store.open()
                exit_stack.callback(store.close)
        except DamagedStoreError as error:
            return str(error)
        assert list_temporaries(disk) == []
        return dump_state(inbox, jti_store)


def set_durable_file(disk, name, data, path=PATH):
    """Durably write the file `name` in `path`, bypassing the store. If `data` is `None`, delete it."""
    directory = disk.get_node(path)
    directory.update_entries({name: None if data is None else FileNode(data)})
    directory.prepare_sync()()


def list_temporaries(disk):
    try:
        return [name for name in disk.get_node(PATH).entries if name.startswith(".tmp-")]
    except FileNotFoundError:
        return []


def find_lost_keys(recovered, acknowledged, pending):
    """Return the keys whose value in `recovered` is neither that in `acknowledged` nor in `pending`.

    A missing jti also counts as lost if it expires after the recovered `PRUNED_UNTIL`.
    """
    keys = recovered.keys() | acknowledged.keys()
    mismatched_keys = [
        key for key in keys if recovered.get(key) not in (acknowledged.get(key), pending.get(key))
    ]
    missing_jti_keys = [key for key in acknowledged.keys() - recovered.keys() if key[0] == "jti"]
    return mismatched_keys + [
        key for key in missing_jti_keys if acknowledged[key][0] > recovered.get(PRUNED_UNTIL, 0)
    ]
