"""Injects a fault into each system call of a workload, and checks the results of the public API."""

import errno
import itertools
import os
import random
import threading
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest

from inboxstore import (
    DuplicateEventError,
    InboxSpool,
    InboxStore,
    JtiStore,
    RetryLater,
    StateConflictError,
    StoreFailedError,
    UnknownEventError,
    UnsafePathError,
)
from inboxstore._admin.repair import repair_store
from inboxstore._admin.requests import Request
from inboxstore._fs.lock import Lock
from inboxstore._inbox import jobs, operations
from inboxstore._jti import operations as jti_operations
from inboxstore._spool.names import is_spooled
from inboxstore._storage.names import get_entry_file_name
from inboxstore._workers.policy import CrashResult, ReturnedResult
from simulated_disk import SYSTEMS, FileNode, SimulatedDisk, make_os_error
from simulation import (
    PATH,
    PRUNED_UNTIL,
    RETENTION,
    SimulatedPool,
    create_stores,
    find_lost_keys,
    list_temporaries,
    mount_disk,
    recover_state,
    set_durable_file,
    suspend_disk_hooks,
)
from support import (
    FLUSHES,
    UNTIL_MS,
    FakeClock,
    describe_entry,
    get_ids,
    list_entries,
    make_entry,
    mark_as_interrupted,
    needs_posix,
    wait_until,
)

SHORT_TRANSFER = "short reads and writes"

# Each step is (seconds to advance the clock, method name, *arguments). "reopen" restarts the store.
INBOX_STEPS = [
    (0, "add", make_entry("a", state="closed")),
    (0, "accept_many", [make_entry(event_id, state="closed") for event_id in "bcde"]),
    (0, "reopen"),
    (0, "in_states", "closed"),
    (60, "set_state", "b", "accepted"),
    (60, "start_next"),  # Retention prunes the other entries.
    (0, "fail", "b"),
    (0, "pause"),
    (0, "erase", "b"),
    (0, "resume"),
    (0, "prune", timedelta(0)),
    (0, "accept", make_entry("a")),
]
JTI_STEPS = [
    *((0, "claim", jti, UNTIL_MS) for jti in "abc"),
    (0, "reopen"),
    (1000, "claim", "d", UNTIL_MS * 2),  # This claim triggers compaction.
    (0, "remember", "e", UNTIL_MS + 1),
    (0, "prune"),
    (0, "claim", "f", UNTIL_MS * 2),
]
SLOW_STEPS = INBOX_STEPS[:4]  # `SLOW_STEPS` run with `SimulatedDisk.is_slow` set.
MIGRATION_STEPS = [(0, "claim", "b", UNTIL_MS), (0, "reopen"), (0, "claim", "c", UNTIL_MS)]
FORMAT_1_LOG = b'{"format":1,"pruned_until_ms":0}\n[["a",%d,null]]\n' % UNTIL_MS


class FaultInjector:
    """A `before_call` hook that injects a fault into system call number `call_number`.

    If `is_persistent` is true, every later call gets the fault too.
    """

    def __init__(self, disk, call_number, fault_kind, is_persistent):
        self.disk = disk
        self.remaining_call_count = call_number
        self.fault_kind = fault_kind
        self.is_persistent = is_persistent
        self.has_triggered, self.may_fail_store, self.failed_fsync_fds = False, False, set()
        self.failed_calls = []
        self.unconfirmed_image = None  # The disk image that the last failed fsync may have made durable.

    def __call__(self, name, *arguments):
        assert not (name == "fsync" and arguments[0] in self.failed_fsync_fds), "a failed fsync was retried"
        self.remaining_call_count -= 1
        should_trigger = self.remaining_call_count == 0 or (
            self.is_persistent and self.remaining_call_count < 0
        )
        self.has_triggered |= should_trigger
        self.disk.max_transfer = 7 if should_trigger and self.fault_kind == SHORT_TRANSFER else 10**9
        if should_trigger and self.fault_kind != SHORT_TRANSFER:
            if name == "fsync":
                self.failed_fsync_fds.add(arguments[0])
                self.unconfirmed_image = self.disk.get_visible_image()
            self.failed_calls.append(name)
            self.may_fail_store |= self.has_unknown_outcome(name, arguments[0])
            raise make_os_error(self.fault_kind)

    def has_unknown_outcome(self, name, target):
        if name == "fsync":
            return not self.disk.descriptors[target].name.startswith(".tmp-")
        return name in ("stat", "ftruncate") or (
            name in ("rename", "unlink") and self.fault_kind == errno.EIO
        )


def create_store(steps, clock):
    return (
        InboxStore(PATH, retention=RETENTION, clock=clock)
        if steps in (INBOX_STEPS, SLOW_STEPS)
        else JtiStore(PATH, clock=clock)
    )


def assert_reads_match(store, durable_state, clock):
    if isinstance(store, InboxStore):
        pause_state = {("inbox", "paused"): True} if store._engine.is_paused else {}
        assert {
            ("entry", entry.event_id): describe_entry(entry) for entry in list_entries(store)
        } | pause_state == durable_state
    else:
        live_jtis = [jti for jti in "abcdef" if durable_state.get(("jti", jti), [0])[0] > clock.now * 1000]
        assert list(filter(store.seen, "abcdef")) == live_jtis


def recover_crash_states(disk):
    return [recover_state(image) for image in disk.list_crash_images(random.Random(1))]


def run_with_fault(steps, disk, fault):
    clock, acknowledged_state, has_store_failed = FakeClock(), recover_state(disk.get_visible_image()), False
    store = create_store(steps, clock)
    for elapsed_s, method_name, *arguments in steps:
        clock.now += elapsed_s
        if method_name == "reopen":
            if not has_store_failed:
                store.close()
                store = create_store(steps, clock)
            continue
        error = None
        try:
            getattr(store, method_name)(*arguments)
        except (OSError, StoreFailedError, StateConflictError, UnknownEventError) as caught_error:
            error = caught_error
        assert not (error and fault.fault_kind == SHORT_TRANSFER)
        if has_store_failed or isinstance(error, StoreFailedError):
            assert isinstance(error, StoreFailedError) and fault.may_fail_store
            has_store_failed = True
        elif disk.locks:  # The store is open.
            durable_state, *other_states = recover_crash_states(disk)
            assert all(recovered == durable_state for recovered in other_states)
            with suspend_disk_hooks():
                assert_reads_match(store, durable_state, clock)
            # A failed call changes nothing, except by pruning.
            if error and method_name != "accept_many":
                assert {key for key, _ in durable_state.items() - acknowledged_state.items()} <= {
                    PRUNED_UNTIL
                }
            acknowledged_state = durable_state
        assert has_store_failed or fault.is_persistent or not list_temporaries(disk)
    store.close()
    return acknowledged_state


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("system", sorted(set(SYSTEMS) - {"macos"}))
@pytest.mark.parametrize("is_persistent", [False, True], ids=["once", "persistent"])
@pytest.mark.parametrize(
    "fault_kind",
    [errno.ENOSPC, errno.EIO, errno.EMFILE, SHORT_TRANSFER],
    ids=lambda code: errno.errorcode.get(code),
)
@pytest.mark.parametrize(
    "steps", [INBOX_STEPS, JTI_STEPS, MIGRATION_STEPS, SLOW_STEPS], ids=["inbox", "jti", "migration", "slow"]
)
def test_fault_in_any_system_call_loses_no_acknowledged_write(
    steps, fault_kind, is_persistent, system, add_to_summary
):
    initial_threads = set(threading.enumerate())
    for call_number in itertools.count(1):
        with mount_disk(SimulatedDisk(system=system)) as disk:
            disk.is_slow = steps is SLOW_STEPS
            if steps is MIGRATION_STEPS:
                InboxStore(PATH).__enter__().close()
                set_durable_file(disk, "jti.jsonl", FORMAT_1_LOG)
            disk.before_call = fault = FaultInjector(disk, call_number, fault_kind, is_persistent)
            acknowledged_state = run_with_fault(steps, disk, fault)
            assert not disk.descriptors and not disk.locks
            for recovered in recover_crash_states(disk):
                assert not find_lost_keys(
                    recovered,
                    acknowledged_state,
                    recover_state(fault.unconfirmed_image or disk.get_visible_image()),
                )
        if not fault.has_triggered:
            break
    for thread in set(threading.enumerate()) - initial_threads:
        thread.join(10)
        assert not thread.is_alive()
    assert call_number > 50
    add_to_summary("faults injected", call_number - 1)


@pytest.mark.sweep
@pytest.mark.parametrize("system", sorted(set(SYSTEMS) - {"macos"}))
@pytest.mark.parametrize("is_persistent", [False, True], ids=["once", "persistent"])
@pytest.mark.parametrize(
    "fault_kind", [errno.ENOSPC, errno.EIO, errno.EMFILE, SHORT_TRANSFER], ids=errno.errorcode.get
)
def test_fault_in_any_system_call_of_put_or_ingestion_loses_no_entry(
    fault_kind, is_persistent, system, add_to_summary
):
    for call_number in itertools.count(1):
        with mount_disk(SimulatedDisk(system=system)) as disk:
            disk.before_call = fault = FaultInjector(disk, call_number, fault_kind, is_persistent)
            spool, (inbox, _), outcomes = InboxSpool(PATH), create_stores(FakeClock()), {}
            for event_id in "abc":
                try:
                    outcomes[event_id] = spool.put(make_entry(event_id, run_id="r"))
                except (OSError, StoreFailedError) as error:
                    outcomes[event_id] = error
            with suppress(OSError, StoreFailedError):
                inbox.open()
            inbox.close()
            assert not disk.descriptors
        unknown_outcome_flags = [isinstance(outcome, StoreFailedError) for outcome in outcomes.values()]
        assert fault.may_fail_store or not any(unknown_outcome_flags)
        # A failed `stat` of the spool path fails only that `put`. After any other unknown outcome, every
        # later `put` fails.
        assert unknown_outcome_flags == sorted(unknown_outcome_flags) or (
            fault.failed_calls[0] == "stat" and sum(unknown_outcome_flags) == 1
        )
        stored_ids = {event_id for event_id, outcome in outcomes.items() if outcome is None}
        rejected_ids = {event_id for event_id, outcome in outcomes.items() if isinstance(outcome, OSError)}
        for recovered in recover_crash_states(disk):
            recovered_ids = {event_id for _, event_id in recovered}
            assert recovered_ids >= stored_ids and recovered_ids.isdisjoint(rejected_ids)
        if not fault.has_triggered:
            break
    assert call_number > 50
    add_to_summary("faults injected", call_number - 1)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("system", sorted(set(SYSTEMS) - {"macos"}))
@pytest.mark.parametrize("is_persistent", [False, True], ids=["once", "persistent"])
@pytest.mark.parametrize(
    "fault_kind", [errno.ENOSPC, errno.EIO, errno.EMFILE, SHORT_TRANSFER], ids=errno.errorcode.get
)
def test_background_tasks_recover_from_fault_in_any_system_call(
    fault_kind, is_persistent, system, add_to_summary, timing
):
    """The store fails only if an outcome is unknown. Otherwise it reports the error and retries."""
    timing.spool_rescan_interval_s = timing.ingestion_retry_delay_s = timing.listing_backoff_per_name_s = 0
    timing.hints_save_interval_s = 0
    for call_number in itertools.count(1):
        with mount_disk(SimulatedDisk(system=system)) as disk:
            timing.stale_temporary_age_s = 0  # `mount_disk` restores the value on exit.
            inbox, _ = create_stores(FakeClock())
            inbox.run(operations.add(make_entry("closed", state="closed")))
            for event_id in "abc":
                InboxSpool(PATH).put(make_entry(event_id, run_id="r"))
            set_durable_file(disk, ".tmp-stale", b"{", f"{PATH}/incoming")
            request_lock = Lock(inbox.engine.directory, "request.lock")
            set_durable_file(disk, "request.json", Request("erase", ["b"]).encode())
            disk.before_call = fault = FaultInjector(disk, call_number, fault_kind, is_persistent)
            try:
                for _ in range(3):
                    inbox.run_background_tasks()
                is_ingested = not list(filter(is_spooled, disk.get_node(f"{PATH}/incoming").entries))
                assert is_ingested or (is_persistent and inbox.engine.health.get_error())
                disk.before_call, disk.max_transfer = lambda *call: None, 10**9
                inbox.run_background_tasks()
                assert inbox.get("c") and not inbox.engine.health.get_error()
            except StoreFailedError:
                assert fault.may_fail_store
            disk.before_call = lambda *call: None
            request_lock.release()
            inbox.close()
            assert not disk.descriptors
        for recovered in recover_crash_states(disk):
            event_ids = [event_id for _, event_id in recovered]
            # "b" was erased while the unreadable spooled file of "a" blocked its ingestion.
            if event_ids != ["closed", "a", "b", "c"]:
                assert event_ids == ["closed", "b", "a", "c"] and recovered["entry", "b"][0].state == "closed"
        if not fault.has_triggered:
            break
    assert call_number > 50
    add_to_summary("faults injected", call_number - 1)


@pytest.fixture
def disk():
    with mount_disk(SimulatedDisk()) as disk:
        yield disk


def inject_error(disk, error_code, should_fail):
    def before_call(name, *arguments):
        if should_fail(name, *arguments):
            raise make_os_error(error_code)

    disk.before_call = before_call


@pytest.fixture
def stores(disk, clock):
    simulated_stores = create_stores(clock)
    for store in simulated_stores:
        store.open()
    yield simulated_stores
    for store in simulated_stores:
        store.close()


def test_write_error_fails_only_calls_that_depend_on_that_file(disk, stores):
    inbox, _ = stores
    inbox.run(operations.add(make_entry("stored")))
    inject_error(
        disk, errno.ENOSPC, lambda name, *args: name == "write" and b'"event_id":"good"' not in args[1]
    )
    *failed_calls, successful_call, duplicate_call = inbox.run(
        operations.add(make_entry("bad")),
        operations.add(make_entry("bad")),
        operations.set_state("bad", "closed", None),
        operations.start_next(0, False),  # This call starts "stored".
        # This call finds no entry, but only because the previous call started "stored".
        operations.start_next(0, False),
        operations.add(make_entry("good")),
        operations.add(make_entry("good")),
    )
    assert [call.error.errno for call in failed_calls] == [errno.ENOSPC] * 5
    assert successful_call.get_result() == inbox.get("good")
    assert isinstance(duplicate_call.error, DuplicateEventError)
    assert get_ids(inbox.in_states("accepted")) == ["stored", "good"]


def test_start_next_on_empty_inbox_is_unaffected_by_failed_write_in_batch(disk, stores):
    inject_error(disk, errno.ENOSPC, lambda name, *args: name == "write")
    start_call, add_call = stores[0].run(operations.start_next(0, False), operations.add(make_entry("a")))
    assert (start_call.get_result(), add_call.error.errno) == (None, errno.ENOSPC)


def test_claim_is_never_rejected_on_the_basis_of_a_failed_append(disk, stores):
    _, jti_store = stores
    jti_store.run(jti_operations.claim("old", UNTIL_MS, None))
    inject_error(disk, errno.ENOSPC, lambda name, *args: name == "pwrite")
    first_claim, second_claim, old_claim = jti_store.run(
        *(jti_operations.claim(jti, UNTIL_MS, None) for jti in ("new", "new", "old"))
    )
    assert (first_claim.error.errno, second_claim.error.errno, old_claim.get_result()) == (
        errno.ENOSPC,
        errno.ENOSPC,
        False,
    )


def test_jti_line_is_absent_after_reopen_if_its_flush_failed(disk, clock):
    with JtiStore(PATH, clock=clock) as jtis:
        inject_error(disk, errno.EIO, lambda name, *args: name == "fsync")
        with pytest.raises(StoreFailedError):
            jtis.claim("j", UNTIL_MS)
    inject_error(disk, errno.EIO, lambda *call: False)
    with JtiStore(PATH, clock=clock) as jtis:
        assert not jtis.seen("j")


def test_store_opens_reads_and_prunes_on_full_disk(disk, clock):
    with InboxStore(PATH, clock=clock) as inbox, JtiStore(PATH, clock=clock) as jtis:
        inbox.add(make_entry("old", state="closed"))
        clock.now += 60
        inbox.add(make_entry("new", state="closed"))
        jtis.claim("j", UNTIL_MS)
    clock.now += 60
    inject_error(
        disk,
        errno.ENOSPC,
        lambda name, *args: name in ("write", "pwrite") or str(args[0]).startswith(".tmp-"),
    )
    with InboxStore(PATH, retention=RETENTION, clock=clock) as inbox, JtiStore(PATH, clock=clock) as jtis:
        assert jtis.seen("j")
        with pytest.raises(OSError, match="No space"):
            inbox.add(make_entry("more"))
        assert get_ids(list_entries(inbox)) == ["new"]
        assert inbox.prune(timedelta(0)) == 1


def test_failed_pruning_or_compaction_is_logged_and_fails_no_call(disk, stores, clock, caplog):
    inbox, jti_store = stores
    inbox.run(operations.add(make_entry("old", state="closed")))
    jti_store.run(*(jti_operations.claim(jti, UNTIL_MS, None) for jti in "abc"))
    clock.now += 1000
    inject_error(
        disk, errno.EPERM, lambda name, *args: name == "unlink" or (name == "open" and "-jti-" in args[0])
    )
    assert inbox.run(operations.add(make_entry("new")))[0].get_result() == make_entry("new")
    for jti in "de":
        assert jti_store.run(jti_operations.claim(jti, UNTIL_MS * 2, None))[0].get_result()
    assert (caplog.text.count("could not prune"), caplog.text.count("could not compact")) == (1, 1)
    assert inbox.get("old")


@needs_posix
@pytest.mark.parametrize("store_class", [InboxStore, JtiStore])
@pytest.mark.parametrize(
    ("call_name", "error_code", "expected_reason"),
    [
        *(
            ("fsync", error_code, "cannot fsync a directory")
            for error_code in (errno.EINVAL, errno.EBADF, 524)
        ),
        *(("flock", error_code, "cannot lock") for error_code in (errno.ENOLCK, 524)),
    ],
)
def test_file_system_without_directory_fsync_or_locks_is_rejected(
    disk, store_class, call_name, error_code, expected_reason
):
    inject_error(disk, error_code, lambda name, *args: name == call_name)
    with (
        pytest.raises(UnsafePathError, match=f"{PATH} is on a file system that {expected_reason}"),
        store_class(PATH),
    ):
        pass
    assert not disk.descriptors


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        (".tmp-1", lambda: InboxStore(PATH).counts()),
        (get_entry_file_name("damaged"), lambda: repair_store(Path(PATH))),
    ],
)
def test_failure_of_required_unlink_raises(disk, name, operation):
    with InboxStore(PATH):
        disk.get_node(PATH).update_entries({name: FileNode()})
    inject_error(disk, errno.EPERM, lambda name, *args: name == "unlink")
    with pytest.raises(PermissionError):
        operation()


def test_unreadable_ancestor_directory_is_skipped(disk):
    inject_error(disk, errno.EACCES, lambda name, *args: name == "open" and str(args[0]) == "/srv")
    with InboxStore(PATH) as inbox:
        assert inbox.add(make_entry("a")) == make_entry("a")


@needs_posix
def test_macos_uses_two_full_flushes_per_batch():
    with mount_disk(SimulatedDisk(system="macos")) as disk, InboxStore(PATH) as inbox:
        call_names = []
        disk.before_call = lambda name, *args: (
            name in ("fsync", "fcntl", "rename") and call_names.append(name)
        )
        inbox.accept_many([make_entry("a"), make_entry("b")])
    assert call_names == ["fsync", "fsync", "fcntl", "rename", "rename", "fsync", "fcntl"]


@needs_posix
def test_macos_rejects_file_system_without_full_flush():
    with mount_disk(SimulatedDisk(system="macos")) as disk:
        inject_error(disk, errno.ENOTSUP, lambda name, *args: name == "fcntl")
        with pytest.raises(UnsafePathError, match="cannot fsync a directory"), InboxStore(PATH):
            pass


@needs_posix
def test_failed_full_flush_on_macos_fails_write_or_store():
    with mount_disk(SimulatedDisk(system="macos")) as disk, InboxStore(PATH) as inbox:
        inbox.add(make_entry("a"))
        inject_error(disk, errno.EIO, lambda name, *args: name == "fcntl")
        with pytest.raises(OSError, match="Input/output"):
            inbox.add(make_entry("b"))
        assert (get_ids(list_entries(inbox)), list_temporaries(disk)) == (["a"], [])
        inject_error(disk, errno.EIO, lambda name, *args: name == "fcntl" and not list_temporaries(disk))
        with pytest.raises(StoreFailedError):
            inbox.add(make_entry("b"))


@pytest.mark.parametrize("flushed_path", ["jti.jsonl", PATH, "/srv"])
def test_failed_flush_at_open_fails_store(disk, clock, flushed_path):
    with JtiStore(PATH, clock=clock) as jtis:
        jtis.claim("j", UNTIL_MS)
    jtis = JtiStore(PATH, clock=clock)
    inject_error(
        disk,
        errno.EIO,
        lambda name, *args: name == "fsync" and disk.descriptors[args[0]].name == flushed_path,
    )
    for _ in range(2):
        with pytest.raises(StoreFailedError, match="flush failed"):
            jtis.seen("j")
        inject_error(disk, errno.EIO, lambda *call: False)
    assert not disk.descriptors


@needs_posix
@pytest.mark.parametrize("call_name", ["rename", "unlink"])
@pytest.mark.parametrize(
    "errno_name", ["ETIMEDOUT", "ESTALE", "ENOTCONN", "EINTR", "ENOMEM", "ENOSPC", "EACCES"]
)
def test_store_survives_only_rename_and_unlink_errors_with_known_outcome(disk, clock, call_name, errno_name):
    with InboxStore(PATH, clock=clock) as inbox:
        inbox.add(make_entry("a", state="closed"))
        inject_error(disk, getattr(errno, errno_name), lambda name, *args: name == call_name)
        with pytest.raises(OSError if errno_name in ("ENOSPC", "EACCES") else StoreFailedError):
            inbox.redelivered("a")
            inbox.prune(timedelta(0))


@pytest.mark.parametrize("store_class", [InboxStore, JtiStore])
def test_file_system_that_grants_exclusive_lock_twice_is_rejected(disk, store_class):
    disk.flock = lambda fd, operation: None
    with pytest.raises(UnsafePathError, match="grants an exclusive lock twice"), store_class(PATH):
        pass
    assert not disk.descriptors


def test_format_1_log_opens_on_full_disk_and_migrates_once_space_is_free(disk, clock):
    InboxStore(PATH).__enter__().close()
    set_durable_file(disk, "jti.jsonl", FORMAT_1_LOG)
    inject_error(disk, errno.ENOSPC, lambda name, *args: name in ("write", "pwrite"))
    with JtiStore(PATH, clock=clock) as jtis:
        assert not jtis.claim("a", UNTIL_MS)
        with pytest.raises(OSError, match="No space"):
            jtis.claim("b", UNTIL_MS)
        assert disk.get_node(f"{PATH}/jti.jsonl").data == FORMAT_1_LOG
        inject_error(disk, errno.ENOSPC, lambda *call: False)
        assert jtis.claim("b", UNTIL_MS)
    assert recover_state(disk.get_visible_image()).keys() == {("jti", "a"), ("jti", "b")}


def test_claim_uses_one_flush_and_rarely_resizes_log(directory, clock, monkeypatch):
    log_sizes = []
    with JtiStore(directory, clock=clock) as jtis, monkeypatch.context() as patch:
        for flush_target in FLUSHES:
            patch.setattr(*flush_target, lambda fd: log_sizes.append(os.fstat(fd).st_size))
        for index in range(100):
            jtis.claim(str(index), UNTIL_MS)
    assert (len(log_sizes), len(set(log_sizes))) == (100, 1)


@pytest.mark.slow
@pytest.mark.parametrize("fault_kind", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
def test_workers_count_every_failure_and_close_only_handled_entries_under_faults(
    open_inbox, make_workers, fault_kind, add_to_summary
):
    def handle_entry(entry):
        handled_ids.append(entry.event_id)
        if entry.event_id == "bad":
            raise ValueError
        if handled_ids[-2:] == ["bad", "good"]:
            raise RetryLater(timedelta(0))

    def is_finished():
        return inbox.counts()["closed"] == 2 and inbox.get("bad").state == "waiting"

    for call_number in itertools.count(1):
        handled_ids, has_store_failed = [], False
        with mount_disk(SimulatedDisk()) as disk, open_inbox(PATH, overtake_parked=True) as inbox:
            inbox.accept_many(
                [
                    make_entry("interrupted", state="started", run_id=1),
                    make_entry("bad", run_id=1),
                    make_entry("good", run_id=1),
                ]
            )
            mark_as_interrupted(inbox)
            disk.before_call = fault = FaultInjector(disk, call_number, fault_kind, is_persistent=False)
            try:
                with make_workers(
                    inbox,
                    handle_entry,
                    retries=1,
                    backoff=lambda *failure: timedelta(0),
                    on_error=lambda *failure: None,
                ):
                    wait_until(is_finished)
            except StoreFailedError:
                assert fault.may_fail_store
                has_store_failed = True
            disk.before_call = lambda *call: None
        assert (
            handled_ids
            == ["interrupted", "bad", "bad", "good", "good"][: len(handled_ids) if has_store_failed else 5]
        )
        for recovered in recover_crash_states(disk):
            for (_, event_id), (stored_entry, _, failures, *_) in recovered.items():
                assert stored_entry.state != "closed" or (event_id in handled_ids and event_id != "bad")
                if event_id == "bad":  # The next recovery counts a `started` entry as one failure.
                    assert failures + (stored_entry.state == "started") >= handled_ids.count("bad")
        if not fault.has_triggered:
            break
    assert call_number > 50
    add_to_summary("faults injected", call_number - 1)


def test_start_next_does_not_advance_run_if_closing_previous_entry_fails(disk, stores):
    inbox, _ = stores
    inbox.run(
        operations.add(make_entry("a", run_id="r", state="started")),
        operations.add(make_entry("b", run_id="r")),
    )
    for call_name, marker in ("write", b'"event_id":"a"'), ("rename", get_entry_file_name("a")):
        inject_error(
            disk,
            errno.ENOSPC,
            lambda name, *args, call_name=call_name, marker=marker: name == call_name and marker in args[1],
        )
        calls = inbox.run(operations.set_state("a", "closed", None), operations.start_next(0, True))
        assert [call.error.errno for call in calls] == [errno.ENOSPC] * 2
        assert recover_state(disk.get_visible_image())["entry", "b"][0].state == "accepted"
        assert inbox.run(operations.start_next(0, True))[0].get_result() is None


def test_waiting_start_next_is_unaffected_by_failed_accept(disk, stores):
    inbox, _ = stores
    [waiting_call] = inbox.run(operations.start_next(None, False))
    inject_error(disk, errno.ENOSPC, lambda name, *args: name == "write" and b'"bad"' in args[1])
    assert inbox.run(operations.accept(make_entry("bad")))[0].error.errno == errno.ENOSPC
    inbox.run(operations.accept(make_entry("good")))
    assert waiting_call.get_result().entry == make_entry("good", state="started")


def test_next_crash_suspect_starts_only_after_previous_outcome_is_durable(disk, stores):
    inbox = stores[0]
    inbox.run(*operations.accept_many(map(make_entry, ["first", "second"])))
    for _ in range(3):
        workers = SimulatedPool(inbox, retries=5, count=2)
        workers.start()
        if len(workers.running) == 2:
            for event_id in "first", "second":
                workers.finish(event_id, CrashResult())
            workers.pool.shut_down()
            inbox.run()
    assert workers.started_ids == ["first"]
    inject_error(disk, errno.ENOSPC, lambda name, *args: name == "write" and b'"first"' in args[1])
    workers.finish("first", ReturnedResult())
    for _ in range(3):
        inbox.run()
    assert workers.started_ids == ["first"] and inbox.get("second").state == "accepted"
    inject_error(disk, errno.ENOSPC, lambda *call: False)
    inbox.run()
    assert workers.started_ids == ["first"] and inbox.get("first").state == "closed"
    inbox.run()
    assert workers.started_ids == ["first", "second"]


def test_workers_do_not_advance_run_until_previous_outcome_is_written(disk, stores):
    inbox = stores[0]
    inbox.run(*operations.accept_many(make_entry(event_id, run_id="r") for event_id in "ab"))
    workers = SimulatedPool(inbox, retries=0)
    workers.start()
    inject_error(
        disk, errno.ENOSPC, lambda name, *args: name == "rename" and args[1] == get_entry_file_name("a")
    )
    workers.finish("a", ReturnedResult())
    inbox.run()
    assert (
        workers.started_ids == ["a"]
        and recover_state(disk.get_visible_image())["entry", "b"][0].state == "accepted"
    )
    inject_error(disk, errno.ENOSPC, lambda *call: False)
    for _ in range(2):
        inbox.run()
    assert workers.started_ids == ["a", "b"]


def test_unwritable_outcome_releases_its_slot_to_other_runs(disk, stores, caplog):
    inbox = stores[0]
    inbox.run(
        *operations.accept_many(
            [make_entry("a", run_id="r"), make_entry("b", run_id="r"), make_entry("other")]
        )
    )
    workers = SimulatedPool(inbox, retries=0)
    workers.start()
    inject_error(disk, errno.EFBIG, lambda name, *args: name == "write" and b'"event_id":"a"' in args[1])
    workers.finish("a", ReturnedResult())
    for _ in range(5):
        inbox.run()
    assert workers.started_ids == ["a", "other"] and caplog.text.count("and will retry") == 1


def test_all_unwritable_entries_start_after_one_successful_probe(disk, stores, timing):
    inbox = stores[0]
    inbox.run(*operations.accept_many(map(make_entry, range(8))))
    inject_error(disk, errno.ENOSPC, lambda name, *args: name == "write")
    workers = SimulatedPool(inbox, retries=0, count=8)
    workers.start()
    inject_error(disk, errno.ENOSPC, lambda *call: False)
    # Allow only one more probe. `mount_disk` restores the value on exit.
    timing.unwritable_retry_interval_s = 600
    inbox.run()
    assert workers.started_ids == ["0"]
    inbox.run()
    assert workers.started_ids == list("01234567")


def test_workers_log_error_and_start_nothing_if_lock_cannot_be_acquired(disk, stores, caplog, timing):
    timing.workers_lock_poll_interval_s = 0
    inbox = stores[0]
    inbox.run(operations.accept(make_entry("a")))
    inject_error(disk, errno.ENOSPC, lambda name, *args: (name, *args[:1]) == ("open", "workers.lock"))
    workers = SimulatedPool(inbox, retries=0)
    workers.start()
    assert not workers.started_ids and "workers.lock cannot be locked" in caplog.text
    inject_error(disk, errno.ENOSPC, lambda *call: False)
    inbox.run()
    assert workers.started_ids == ["a"]


def test_undeletable_file_is_logged_once_and_does_not_block_pruning(disk, stores, clock, caplog):
    def is_failing_unlink(name, *args):
        if (name, args[0]) == ("unlink", get_entry_file_name("stuck")):
            unlink_attempts.append(name)
            return True

    inbox, unlink_attempts = stores[0], []
    inbox.run(
        *operations.accept_many(make_entry(event_id, state="closed") for event_id in ["stuck", *range(60)])
    )
    clock.now += 1000
    inject_error(disk, errno.ENOSPC, is_failing_unlink)
    for index in range(10):
        inbox.run(operations.accept(make_entry(f"new-{index}")))
    assert get_ids(inbox.in_states("closed")) == ["stuck"]
    assert (len(unlink_attempts), caplog.text.count("could not prune")) == (1, 1)


def test_prune_deletes_all_deletable_files_before_raising(disk, stores, monkeypatch):
    monkeypatch.setattr("inboxstore._inbox.jobs._PRUNE_CHUNK_SIZE", 2)
    inbox = stores[0]
    inbox.run(
        *operations.accept_many(make_entry(event_id, state="closed") for event_id in ["stuck", *range(9)])
    )
    inject_error(
        disk, errno.ENOSPC, lambda name, *args: (name, args[0]) == ("unlink", get_entry_file_name("stuck"))
    )
    [prune_job] = inbox.run(jobs.create_prune_job(inbox.engine, timedelta(0)))
    while not prune_job.is_completed:
        inbox.run()
    assert prune_job.error.errno == errno.ENOSPC
    assert get_ids(inbox.in_states("closed")) == ["stuck"]
