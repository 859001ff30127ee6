"""Model-based tests of the inbox engine, the jti engine and the workers.

The state machine covers batches, waits, spooled entries, retention, admin requests, pauses, crashes, and
forward and backward clock steps.
"""

import copy
import json
import math
import random
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from inboxstore import (
    ClockError,
    DuplicateEventError,
    EntryState,
    InboxClient,
    InboxEntry,
    InboxError,
    InboxSpool,
    InvalidInputError,
    StateConflictError,
    UnknownEventError,
)
from inboxstore._admin.commands.registry import COMMANDS, execute_request
from inboxstore._admin.requests import Request
from inboxstore._admin.selection import Selection
from inboxstore._base import sorted_set
from inboxstore._commit.calls import Job
from inboxstore._inbox import jobs, operations, queries
from inboxstore._inbox.admin_interface import AdminInterface
from inboxstore._jti import operations as jti_operations
from inboxstore._storage import index as index_module
from inboxstore._workers.policy import DeferredResult, RaisedResult, ReturnedResult
from simulated_disk import SimulatedDisk
from simulation import PATH, RETENTION, SimulatedPool, create_stores, mount_disk, set_durable_file
from support import NOW, FakeClock, describe_entry, list_entries

FIELDS = (
    "event_id",
    "envelope",
    "type",
    "seq",
    "run_id",
    "token",
    "token_iat",
    "token_jti",
    "state",
    "deliveries",
)

# A call that runs a batch but changes no entry.
NO_OP_CALL = "redelivered", "unknown", None, None, None
NO_FAILURE = 0, None, None, None

event_ids, states = st.sampled_from("abcde"), st.sampled_from(EntryState)
tokens, iats = st.sampled_from(["t1", "t2"]), st.integers(0, 2)
delays = st.sampled_from([timedelta(0), timedelta(seconds=50), timedelta(seconds=51)])
entries = st.builds(
    InboxEntry,
    event_ids,
    st.fixed_dictionaries({"n": iats}),
    type=st.sampled_from(["", "urgent"]),
    seq=st.none() | iats,
    run_id=st.sampled_from([None, "run", "run", "other"]),
    token=st.none() | tokens,
    token_iat=st.none() | iats,
    token_jti=tokens,
    state=st.just("accepted") | states,
)
inbox_calls = st.one_of(
    st.tuples(st.sampled_from(["add", "accept"]), entries),
    st.tuples(st.just("redelivered"), event_ids, st.none() | tokens, st.none() | iats, tokens),
    st.tuples(st.just("replace_token"), event_ids, tokens, iats, tokens, st.none() | tokens),
    st.tuples(st.just("set_state"), event_ids, states, st.none() | states),
    st.tuples(st.just("start_next"), st.just(0), st.booleans()),
    st.tuples(st.just("fail"), event_ids, tokens, st.none() | delays),
    st.tuples(st.just("erase"), event_ids),
)
waiting_calls = st.tuples(st.just("start_next"), st.none(), st.booleans())
handler_results = (
    st.builds(ReturnedResult)
    | st.builds(RaisedResult, st.just(ValueError()), tokens, st.sampled_from([None, 0, 50 * 10**6]))
    | st.builds(DeferredResult, st.sampled_from([0, 50 * 10**6]))
)
event_id_lists = st.lists(event_ids, min_size=1, max_size=2)
REQUESTS_BY_COMMAND = {
    "erase": event_id_lists.map(partial(Request, "erase"))
    | st.just(Request("erase", selection=Selection(run_ids=["run"]))),
    "retry": event_id_lists.map(partial(Request, "retry")) | st.just(Request("retry", selection=Selection())),
    "set-state": st.builds(
        lambda event_id, state: Request("set-state", [event_id], state=str(state)), event_ids, states
    ),
    "prune": st.sampled_from([Request("prune", age_us=seconds * 10**6) for seconds in (0, 50)]),
    **{command: st.just(Request(command)) for command in ("resume", "pause", "list-files")},
}
BARRIER_EXEMPT_COMMANDS = "pause", "list-files"
# A command that is missing from `REQUESTS_BY_COMMAND` raises KeyError here, so that it gets modelled.
requests = st.one_of(REQUESTS_BY_COMMAND[command] for command in COMMANDS)
jtis = st.sampled_from("jklm")
expiry_times_ms = st.integers(-1, 5).map(lambda index: (NOW + 50 * index) * 1000)
jti_calls = st.one_of(
    st.tuples(st.just("remember"), jtis, expiry_times_ms),
    st.tuples(st.just("claim"), jtis, expiry_times_ms, st.sampled_from([None, "a", "b"])),
)


class InboxModel:
    """A reference model of the inbox.

    `entries`, `updated_at` and `failure_fields` are keyed by event id. Each value of `failure_fields` is
    `(failures, last_error, due_at, retrying_since)`.
    """

    def __init__(self, clock, overtake_parked=False):
        self.clock, self.entries, self.updated_at, self.failure_fields = clock, {}, {}, {}
        self.overtake_parked, self.is_paused = overtake_parked, False
        self.spooled_entries, self.pending_erase = [], None
        self.restart()

    def restart(self):
        self.leased_run_ids = {}
        self.last_clock_s = self.clock()
        self.priorities = {}
        self.prefers_new_by_priority = {}
        self.manually_started_ids, self.operator_started_ids = set(), set()
        self.remaining_delays_s = {
            event_id: (due_at - self.get_now()).total_seconds()
            for event_id, (_, _, due_at, _) in self.failure_fields.items()
            if due_at and self.updated_at[event_id] <= self.get_now()
        }

    def update_delays(self):
        """Subtract the elapsed time from `remaining_delays_s`. A backward clock step subtracts nothing."""
        elapsed_s, self.last_clock_s = max(0, self.clock() - self.last_clock_s), self.clock()
        self.remaining_delays_s = {
            event_id: delay_s - elapsed_s for event_id, delay_s in self.remaining_delays_s.items()
        }

    def get_now(self):
        return datetime.fromtimestamp(self.clock(), UTC)

    def describe_entry(self, entry):
        return entry, self.updated_at[entry.event_id], *self.failure_fields[entry.event_id]

    def list_sorted(self):
        return sorted(self.entries.values(), key=lambda entry: math.inf if entry.seq is None else entry.seq)

    def get(self, event_id, expect=None):
        if event_id not in self.entries:
            raise UnknownEventError
        if expect not in (None, self.entries[event_id].state):
            raise StateConflictError
        return self.entries[event_id]

    def write_entry(self, entry, **changes):
        event_id = entry.event_id
        new_entry = InboxEntry(**{field_name: getattr(entry, field_name) for field_name in FIELDS} | changes)
        if event_id not in self.entries:
            self.failure_fields[event_id] = NO_FAILURE
        if event_id not in self.entries or new_entry.state != entry.state or new_entry.state == "closed":
            self.updated_at[event_id] = self.get_now()
        self.entries[event_id] = new_entry
        if new_entry.state != "started":
            self.manually_started_ids.discard(event_id)
            self.operator_started_ids.discard(event_id)
        return new_entry

    def record_manual_start(self, entry):
        if entry and entry.state == "started":
            self.manually_started_ids.add(entry.event_id)
        return entry

    def add(self, entry):
        if entry.event_id in self.entries:
            raise DuplicateEventError
        return self.record_manual_start(self.write_entry(entry))

    def accept(self, entry):
        if entry.event_id in self.entries:
            return self.redelivered(entry.event_id, entry.token, entry.token_iat, entry.token_jti)
        return self.add(entry)

    def redelivered(self, event_id, token, iat, jti):
        stored_entry = self.get(event_id)
        has_handler = stored_entry.state == "started" and (
            event_id in self.leased_run_ids or event_id not in self.manually_started_ids
        )
        if (
            token
            and (stored_entry.state == "accepted" or self.failure_fields[event_id][0] or has_handler)
            and (None in (stored_entry.token, stored_entry.token_iat, iat) or iat >= stored_entry.token_iat)
        ):
            stored_entry = self.write_entry(stored_entry, token=token, token_iat=iat, token_jti=jti)
        return self.write_entry(stored_entry, deliveries=stored_entry.deliveries + 1)

    def replace_token(self, event_id, token, iat, jti, replaces):
        stored_entry = self.get(event_id)
        if self.is_erased(stored_entry):
            return stored_entry
        if replaces is None or stored_entry.token is None or stored_entry.token.reveal() == replaces:
            return self.write_entry(stored_entry, token=token, token_iat=iat, token_jti=jti)
        return stored_entry

    def set_state(self, event_id, state, expect):
        return self.record_manual_start(self.change_state(event_id, state, expect))

    def change_state(self, event_id, state, expect=None):
        stored_entry = self.get(event_id, expect)
        clears_failures = state in ("accepted", "closed") or (stored_entry.state, state) == (
            "started",
            "waiting",
        )
        failure_count, last_error, _, retrying_since = self.failure_fields[event_id]
        self.failure_fields[event_id] = (
            NO_FAILURE if clears_failures else (failure_count, last_error, None, retrying_since)
        )
        return self.write_entry(stored_entry, state=state)

    def fail(self, event_id, error, retry_in):
        stored_entry = self.get(event_id, "started")
        due_at = None if retry_in is None else self.get_now() + retry_in
        self.failure_fields[event_id] = (
            self.failure_fields[event_id][0] + 1,
            error,
            due_at,
            self.failure_fields[event_id][3] or self.get_now(),
        )
        self.remaining_delays_s[event_id] = retry_in.total_seconds() if due_at else 0
        return self.write_entry(stored_entry, state="accepted" if due_at else "waiting")

    def erase(self, event_id):
        closed_entry = self.set_state(event_id, "closed", None)
        return self.write_entry(closed_entry, envelope={}, token=None, token_iat=None, token_jti=None)

    def iter_startable_entries(self, one_per_run):
        sorted_entries = self.list_sorted()
        for index, entry in enumerate(sorted_entries):
            event_id = entry.event_id
            blocked_run_ids = [
                other_entry.run_id for other_entry in sorted_entries if other_entry.state == "started"
            ]
            blocked_run_ids += self.leased_run_ids.values()
            blocked_run_ids += [
                other_entry.run_id for other_entry in sorted_entries[:index] if self.blocks_run(other_entry)
            ]
            is_held = one_per_run and entry.run_id and entry.run_id in blocked_run_ids
            is_held = is_held or (self.pending_erase and self.is_selected(self.pending_erase, entry))
            if (
                entry.state == "accepted"
                and self.is_due(event_id)
                and not is_held
                and event_id not in self.leased_run_ids
            ):
                yield entry

    def blocks_run(self, entry):
        is_parked = entry.state == "waiting" and self.failure_fields[entry.event_id][0]
        return entry.state == "accepted" or (is_parked and not self.overtake_parked)

    def start_next(self, timeout, one_per_run):
        next_entry = None if self.is_paused else next(self.iter_startable_entries(one_per_run), None)
        return next_entry and self.set_state(next_entry.event_id, "started", None)

    def start_for_worker(self):
        def get_rank(entry):
            priority = self.priorities.get(entry.type, 0)
            is_new = entry.event_id not in self.list_retried_ids()
            return -priority, is_new != self.prefers_new_by_priority.get(priority, False)

        next_entry = (
            None if self.is_paused else min(self.iter_startable_entries(True), key=get_rank, default=None)
        )
        if next_entry:
            self.prefers_new_by_priority[self.priorities.get(next_entry.type, 0)] = (
                next_entry.event_id in self.list_retried_ids()
            )
            self.leased_run_ids[next_entry.event_id] = next_entry.run_id
        return next_entry and self.change_state(next_entry.event_id, "started")

    def list_retried_ids(self):
        return [event_id for event_id, fields in self.failure_fields.items() if fields[:3] != NO_FAILURE[:3]]

    def count_backlog(self):
        accepted_ids = [entry.event_id for entry in self.list_sorted() if entry.state == "accepted"]
        delayed_count = sum(
            not self.is_due(event_id) and event_id not in self.leased_run_ids for event_id in accepted_ids
        )
        ready_count = len(list(self.iter_startable_entries(True)))
        parked_count = sum(
            entry.state == "waiting" and self.failure_fields[event_id][0] > 0
            for event_id, entry in self.entries.items()
        )
        return ready_count, delayed_count, len(accepted_ids) - ready_count - delayed_count, parked_count

    def get_oldest_ready_time(self):
        queue_heads, retried_ids = {}, self.list_retried_ids()
        for entry in self.iter_startable_entries(True):
            queue_heads.setdefault(
                (self.priorities.get(entry.type, 0), entry.event_id in retried_ids), entry.event_id
            )
        return min(
            (
                self.failure_fields[event_id][2] or self.updated_at[event_id]
                for event_id in queue_heads.values()
            ),
            default=None,
        )

    def count_required_puts(self, method_name, argument):
        """Return how many of `spooled_entries` must be ingested before `method_name(argument)` applies."""
        if method_name == "erase":
            return len(self.spooled_entries)
        if (
            method_name not in ("add", "accept")
            or argument.run_id is None
            or argument.event_id in self.entries
        ):
            return 0
        return max(
            (count for count, entry in enumerate(self.spooled_entries, 1) if entry.run_id == argument.run_id),
            default=0,
        )

    def find_deferred_indexes(self, batch):
        """Return the indexes in `batch` of the calls that are deferred.

        A call waits for the ingestion of a spooled entry, or for a deferred call with the same event id or
        run id.
        """
        indexes, deferred_keys = [], set()
        for index, (method_name, argument, *_) in enumerate(batch):
            is_entry = isinstance(argument, InboxEntry)
            keys = {argument.event_id, argument.run_id} - {None} if is_entry else {argument}
            if method_name != "start_next" and (
                keys & deferred_keys or self.count_required_puts(method_name, argument)
            ):
                indexes.append(index)
                deferred_keys |= keys
        return indexes

    def is_due(self, event_id):
        return not self.failure_fields[event_id][2] or self.remaining_delays_s.get(event_id, 0) <= 0

    def apply_handler_result(self, event_id, handler_result, retries, erase):
        if event_id not in self.entries or self.entries[event_id].state != "started":
            return
        can_retry = self.failure_fields[event_id][0] < retries
        if isinstance(handler_result, ReturnedResult):
            self.erase(event_id) if erase else self.set_state(event_id, "closed", None)
        elif isinstance(handler_result, DeferredResult):
            self.remaining_delays_s[event_id] = handler_result.delay_us / 10**6
            self.failure_fields[event_id] = (
                *self.failure_fields[event_id][:2],
                self.get_now() + timedelta(microseconds=handler_result.delay_us),
                self.failure_fields[event_id][3] or self.get_now(),
            )
            self.write_entry(self.entries[event_id], state="accepted")
        elif isinstance(handler_result, RaisedResult):
            has_delay = can_retry and handler_result.retry_in_us is not None
            self.fail(
                event_id,
                handler_result.last_error,
                timedelta(microseconds=handler_result.retry_in_us) if has_delay else None,
            )
        elif handler_result == "crashed" or not retries:
            self.fail(event_id, "interrupted", None)
            if can_retry:
                self.write_entry(self.entries[event_id], state="accepted")
        else:
            self.write_entry(self.entries[event_id], state="accepted")

    def get_oldest(self, state):
        matching_entries = [entry for entry in self.entries.values() if entry.state == state]
        return min(matching_entries, key=lambda entry: self.updated_at[entry.event_id], default=None)

    def find_closed_ids(self, min_age_s):
        closed_ids = (event_id for event_id, entry in self.entries.items() if entry.state == "closed")
        return {
            event_id
            for event_id in closed_ids
            if (self.get_now() - self.updated_at[event_id]).total_seconds() >= min_age_s
        }

    def ingest_spooled_entries(self, count=None):
        """Accept the first `count` of `spooled_entries`, or all of them if `count` is `None`."""
        self.update_delays()
        ingested_entries = self.spooled_entries[:count]
        self.spooled_entries = self.spooled_entries[len(self.spooled_entries[:count]) :]
        for entry in ingested_entries:
            self.accept(entry)
        if ingested_entries:
            self.apply_retention()

    def apply_retention(self):
        self.delete_entries(
            self.find_closed_ids(RETENTION.total_seconds())
            - {entry.event_id for entry in self.spooled_entries}
        )

    def is_erased(self, entry):
        return (entry.state, entry.envelope, entry.token) == ("closed", {}, None)

    def is_selected(self, request, entry):
        if not request.selection:
            return entry.event_id in request.event_ids
        if request.command == "erase":
            return entry.run_id == "run" and not self.is_erased(entry)
        return entry.state == "waiting" and self.failure_fields[entry.event_id][0] > 0

    def execute(self, request, elapsed_s):
        """Apply `request`, which started `elapsed_s` ago. Return its result, usually an entry count."""
        if request.command == "prune":
            return self.delete_entries(self.find_closed_ids(request.age_us / 10**6 + elapsed_s))
        if request.command == "list-files":
            return len(self.entries)
        if request.command in ("pause", "resume"):
            self.is_paused = request.command == "pause"
            return self.is_paused
        for entry in map(self.get, request.event_ids):
            if request.command == "retry" and entry.state not in ("waiting", "closed"):
                raise StateConflictError
            if (
                request.command != "erase"
                and request.state == "accepted"
                and entry.event_id in self.manually_started_ids
            ):
                raise StateConflictError
            if request.command != "erase" and request.state != "closed" and self.is_erased(entry):
                raise InvalidInputError
        selected_ids = [entry.event_id for entry in self.list_sorted() if self.is_selected(request, entry)]
        for event_id in selected_ids:
            if request.state == "started" != self.entries[event_id].state:
                self.operator_started_ids.add(event_id)
            self.erase(event_id) if request.command == "erase" else self.change_state(event_id, request.state)
        return len(selected_ids)

    def delete_entries(self, event_ids):
        self.entries = {
            event_id: entry for event_id, entry in self.entries.items() if event_id not in event_ids
        }
        return len(event_ids)


class JtiModel:
    def __init__(self, clock):
        self.clock, self.expiry_by_jti, self.event_id_by_jti, self.pruned_until_ms = clock, {}, {}, 0

    def seen(self, jti):
        return self.clock() * 1000 < self.expiry_by_jti.get(jti, 0)

    def remember(self, jti, until_ms):
        if not self.seen(jti) and until_ms > self.expiry_by_jti.get(jti, 0):
            self.event_id_by_jti[jti] = None
        self.expiry_by_jti[jti] = max(until_ms, self.expiry_by_jti.get(jti, 0))

    def claim(self, jti, until_ms, event_id):
        if until_ms <= self.clock() * 1000:
            return False
        if until_ms <= self.pruned_until_ms and not self.seen(jti):
            raise ClockError
        if self.seen(jti) and (event_id is None or self.event_id_by_jti[jti] != event_id):
            return False
        self.remember(jti, until_ms)
        self.event_id_by_jti[jti] = event_id
        return True

    def prune(self):
        expiry_times = [self.expiry_by_jti.pop(jti) for jti in list(self.expiry_by_jti) if not self.seen(jti)]
        self.pruned_until_ms = max([self.pruned_until_ms, *expiry_times])
        return len(expiry_times)


def get_outcome(function, *arguments):
    try:
        result = function(*arguments)
        return getattr(result, "entry", result)
    except InboxError as error:
        return type(error)


class StoreStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.clock, self.exit_stack = FakeClock(), ExitStack()
        self.inbox_model, self.jti_model = InboxModel(self.clock), JtiModel(self.clock)

    @initialize(
        overtake_parked=st.booleans(),
        backlog=st.lists(entries, max_size=5),
        max_cached_bytes=st.sampled_from([0, 15, 1000]),
    )
    def open_and_populate(self, overtake_parked, backlog, max_cached_bytes):
        self.max_cached_bytes = max_cached_bytes  # Each generated envelope has 7 bytes.
        self.inbox_model.overtake_parked = overtake_parked
        self.open_stores(SimulatedDisk())
        self.run_inbox_batch([("accept", entry) for entry in backlog])

    def open_stores(self, disk):
        self.disk = self.exit_stack.enter_context(mount_disk(disk))
        self.exit_stack.enter_context(
            mock.patch.object(index_module, "_MAX_CACHED_BYTES", self.max_cached_bytes)
        )
        self.inbox_store, self.jti_store = create_stores(
            self.clock, overtake_parked=self.inbox_model.overtake_parked
        )
        self.inbox_model.restart()
        # The waiting `start_next` calls, keyed by `one_per_run`. The key "workers" is the dispatcher's wait.
        self.wait_queues = {}
        self.workers, self.slot_event_ids, self.overdue_ids = None, [], set()
        self.pool_by_event_id = {}  # The `SimulatedPool` of each running handler, which may have shut down.
        for store in self.inbox_store, self.jti_store:
            store.open()
            self.exit_stack.callback(store.close)
        self.inbox_model.ingest_spooled_entries()

    def teardown(self):
        self.exit_stack.close()

    @rule(keeps_hints=st.booleans())
    def restart_after_power_cut(self, keeps_hints):
        image = self.disk.list_crash_images(random.Random(1))[-keeps_hints]
        self.teardown()
        recovered_disk = SimulatedDisk.from_image(image)
        recovered_disk.now_ns, recovered_disk.tick_ns = self.disk.now_ns, self.disk.tick_ns
        self.open_stores(recovered_disk)

    @rule()
    def save_hints(self):
        self.inbox_store.engine.prepare_close()

    @rule(tick_ns=st.sampled_from([0, 0, 1]))
    def set_file_system_clock_tick(self, tick_ns):
        self.disk.tick_ns = tick_ns

    @rule()
    def restart_from_format_1_log(self):
        self.run_inbox_batch([])
        table = self.jti_store.engine.table
        header = {"format": 1, "pruned_until_ms": table.pruned_until_ms}
        rows = [[jti, *row] for jti, row in table.rows.items()]
        self.teardown()
        set_durable_file(self.disk, "jti.used", None)
        set_durable_file(self.disk, "jti.jsonl", f"{json.dumps(header)}\n{json.dumps(rows)}\n".encode())
        self.open_stores(self.disk)

    @rule(offset_s=st.sampled_from([-100, -50, 1, 50, 100]))
    def advance_clock(self, offset_s):
        self.clock.now += offset_s

    def compare_batch(self, store, operations_module, model, batch):
        calls = store.run(
            *(getattr(operations_module, method_name)(*arguments) for method_name, *arguments in batch)
        )
        for call, (method_name, *arguments) in zip(calls, batch, strict=True):
            assert get_outcome(call.get_result) == get_outcome(getattr(model, method_name), *arguments)

    @rule(batch=st.lists(inbox_calls | waiting_calls, max_size=8))
    def run_inbox_batch(self, batch, apply_posted_writes=None):
        deferred_indexes = self.inbox_model.find_deferred_indexes(batch)
        required_count = max((self.inbox_model.count_required_puts(*call[:2]) for call in batch), default=0)
        max_remaining_count = len(self.inbox_model.spooled_entries) - required_count
        erased_ids = [batch[index][1] for index in deferred_indexes if batch[index][0] == "erase"]
        self.inbox_model.pending_erase = Request("erase", erased_ids)
        calls = self.inbox_store.run(
            *(getattr(operations, method_name)(*arguments) for method_name, *arguments in batch)
        )
        immediate_indexes = [index for index in range(len(batch)) if index not in deferred_indexes]
        self.advance_model(
            [calls[index] for index in immediate_indexes],
            [batch[index] for index in immediate_indexes],
            apply_posted_writes,
        )
        while deferred_indexes:
            assert not any(calls[index].is_completed for index in deferred_indexes)
            self.inbox_store.run()
            self.mirror_ingestion()
            if calls[deferred_indexes[0]].is_completed:
                assert len(self.inbox_model.spooled_entries) <= max_remaining_count
                for index in deferred_indexes:
                    method_name, *arguments = batch[index]
                    assert get_outcome(calls[index].get_result) == get_outcome(
                        getattr(self.inbox_model, method_name), *arguments
                    )
                deferred_indexes, self.inbox_model.pending_erase = [], None
                self.inbox_model.apply_retention()
            self.advance_model([], [])
        self.inbox_model.pending_erase = None

    def mirror_ingestion(self):
        self.inbox_model.ingest_spooled_entries(
            len(self.inbox_model.spooled_entries) - len(self.disk.get_node(f"{PATH}/incoming").entries)
        )

    @rule(
        new_entries=st.lists(entries, min_size=1, max_size=5),
        batch=st.lists(inbox_calls, min_size=1, max_size=4),
    )
    def run_batch_after_puts(self, new_entries, batch):
        self.put_entries(new_entries)
        self.run_inbox_batch(batch)

    @rule(new_entries=st.lists(entries, min_size=1, max_size=5))
    def put_entries(self, new_entries):
        for entry in new_entries:
            InboxSpool(PATH).put(entry)
        self.inbox_model.spooled_entries += new_entries

    @precondition(lambda self: self.inbox_model.entries)
    @rule(
        data=st.data(), preceding_entries=st.lists(entries, max_size=3), elapsed_s=st.sampled_from([0, 100])
    )
    def put_redelivery_with_newer_token(self, data, preceding_entries, elapsed_s):
        event_id = data.draw(st.sampled_from(sorted(self.inbox_model.entries)))
        self.put_entries([*preceding_entries, InboxEntry(event_id, {}, token="newer", token_iat=3)])
        self.clock.now += elapsed_s

    @precondition(lambda self: self.inbox_model.spooled_entries)
    @rule()
    def poll_spool(self):
        self.run_job(Job(self.inbox_store.engine.poll_spool()))

    @rule(request=requests, backlog=st.lists(entries, max_size=5), delay_s=st.sampled_from([0, 0, 50]))
    def run_admin_request(self, request, backlog, delay_s):
        def get_result():
            response = job.get_result()
            result = next(
                response[key]
                for key in ("pruned", "paused", "changed", "summaries", "files")
                if key in response
            )
            return result if isinstance(result, int) else len(list(result))

        def compare_results():
            self.inbox_model.pending_erase = None
            assert get_outcome(get_result) == get_outcome(
                self.inbox_model.execute, request, self.clock.now - started_at
            )

        def advance_clock():
            self.clock.now += delay_s

        self.put_entries(backlog)
        job = Job(execute_request(AdminInterface(self.inbox_store.engine), request, id))
        started_at = self.clock.now
        if request.command in BARRIER_EXEMPT_COMMANDS:
            self.run_inbox_batch([NO_OP_CALL])  # First run the waits that are due at the current time.
            self.inbox_store.run(job)
            compare_results()
            self.advance_model([], [])
        else:
            self.run_job(job, compare_results, request if request.command == "erase" else None, advance_clock)

    def run_job(self, job, on_completed=lambda: None, erase_request=None, between_chunks=lambda: None):
        """Run `job` to completion, and keep the model in sync.

        `job` may ingest the spool in chunks of any size, with waits running between the chunks, but must
        ingest every spooled entry before it takes effect.
        """
        self.run_inbox_batch([NO_OP_CALL])  # First apply retention at the current time.
        self.inbox_model.pending_erase, calls = erase_request, [job]
        while not job.is_completed:
            self.inbox_store.run(*calls)
            calls = []
            if job.is_completed:
                self.inbox_model.ingest_spooled_entries()
                on_completed()
            else:
                self.mirror_ingestion()
            self.advance_model([], [])
            if not job.is_completed:
                between_chunks()

    @precondition(lambda self: not self.workers)
    @rule(
        retries=st.integers(0, 1),
        count=st.integers(1, 3),
        erase=st.booleans(),
        urgent_priority=st.integers(-1, 1),
    )
    def start_workers(self, retries, count, erase, urgent_priority):
        def recover_interrupted():
            for event_id in interrupted_ids:
                self.inbox_model.apply_handler_result(event_id, "crashed", retries, erase)
            self.check_dispatch()
            self.wait_queues["workers"] = [None]

        def record_worker_start():
            exempt_ids = self.inbox_model.manually_started_ids | self.inbox_model.operator_started_ids
            started_ids = [
                entry.event_id for entry in self.inbox_model.list_sorted() if entry.state == "started"
            ]
            interrupted_ids.extend(event_id for event_id in started_ids if event_id not in exempt_ids)
            if priorities != self.inbox_model.priorities:
                self.inbox_model.priorities, self.inbox_model.prefers_new_by_priority = priorities, {}

        interrupted_ids, priorities = [], {"urgent": urgent_priority} if urgent_priority else {}
        self.workers = SimulatedPool(self.inbox_store, retries, count, erase, priorities)
        self.run_job(self.workers.pool.create_start_job(self.workers), record_worker_start)
        self.inbox_store.run(self.workers.pool.create_dispatch_wait())
        self.advance_model([], [], recover_interrupted)

    @precondition(lambda self: self.pool_by_event_id)
    @rule(data=st.data(), handler_result=handler_results, next_calls=st.lists(inbox_calls, max_size=2))
    def finish_handler(self, data, handler_result, next_calls):
        def apply_outcome():
            del self.inbox_model.leased_run_ids[event_id]
            if workers is self.workers:
                self.slot_event_ids.remove(event_id)
                self.overdue_ids.discard(event_id)
                self.inbox_model.apply_handler_result(
                    event_id,
                    handler_result,
                    workers.pool.options.retry_policy.retries,
                    workers.pool.options.erase,
                )

        event_id = data.draw(st.sampled_from(sorted(self.pool_by_event_id)))
        workers = self.pool_by_event_id.pop(event_id)
        workers.finish(event_id, handler_result)
        self.run_inbox_batch(next_calls or [NO_OP_CALL], apply_outcome)

    @precondition(lambda self: self.slot_event_ids)
    @rule(data=st.data())
    def expire_handler_timeout(self, data):
        self.overdue_ids.add(event_id := data.draw(st.sampled_from(self.slot_event_ids)))
        self.workers.expire_timeout(event_id)
        self.advance_model([], [])

    @precondition(lambda self: self.workers)
    @rule()
    def shut_down_with_running_handlers(self):
        def apply_shutdown_outcomes():
            for event_id in self.slot_event_ids:
                handler_result = timeout_result if event_id in self.overdue_ids else "stopped"
                self.inbox_model.apply_handler_result(
                    event_id, handler_result, self.workers.pool.options.retry_policy.retries, False
                )
            self.workers, self.slot_event_ids, self.overdue_ids = None, [], set()
            del self.wait_queues["workers"]

        timeout_result = RaisedResult(TimeoutError(), "TimeoutError", 50 * 10**6)
        self.workers.pool.shut_down(dict.fromkeys(self.workers.running.values(), timeout_result))
        self.run_inbox_batch([], apply_shutdown_outcomes)

    @rule(is_paused=st.sampled_from([False, False, True]))
    def pause_or_resume(self, is_paused):
        if is_paused:
            self.inbox_store.run(jobs.create_pause_job(self.inbox_store.engine))
            self.inbox_model.is_paused = True
            self.advance_model([], [])
        else:
            self.run_job(
                jobs.create_resume_job(self.inbox_store.engine),
                lambda: setattr(self.inbox_model, "is_paused", False),
            )

    @rule(backlog=st.lists(entries, min_size=3, max_size=5))
    def pause_during_resume(self, backlog):
        """Check that a pause overrides an earlier resume that is still ingesting `backlog` in chunks."""
        self.put_entries(backlog)
        self.run_inbox_batch([NO_OP_CALL])
        engine = self.inbox_store.engine
        resume_job, pause_job = self.inbox_store.run(
            jobs.create_resume_job(engine), jobs.create_pause_job(engine)
        )
        assert pause_job.is_completed and not resume_job.is_completed
        self.inbox_model.is_paused = True
        while not resume_job.is_completed:
            self.mirror_ingestion()
            self.inbox_store.run()
        self.inbox_model.ingest_spooled_entries()

    def check_dispatch(self):
        worker_count = self.workers.pool.options.count
        while len(self.slot_event_ids) < worker_count + min(len(self.overdue_ids), worker_count):
            if not (expected_entry := self.inbox_model.start_for_worker()):
                break
            assert self.workers.running[expected_entry.event_id].entry == expected_entry
            self.slot_event_ids.append(expected_entry.event_id)
            self.pool_by_event_id[expected_entry.event_id] = self.workers

    @rule(retry_in=st.none() | delays, next_calls=st.lists(inbox_calls | waiting_calls, max_size=2))
    def fail_started_entries(self, retry_in, next_calls):
        started_entries = [entry for entry in self.inbox_model.list_sorted() if entry.state == "started"]
        self.run_inbox_batch(
            [("fail", entry.event_id, "error", retry_in) for entry in started_entries] + next_calls
        )

    def advance_model(self, calls, batch, apply_posted_writes=None):
        """Apply `batch` to the model and compare the results of `calls`. Then process `wait_queues`."""
        if not (batch or self.wait_queues or apply_posted_writes):
            return
        self.inbox_model.update_delays()
        if apply_posted_writes:
            apply_posted_writes()
        for call, (method_name, *arguments) in zip(calls, batch, strict=True):
            expected = get_outcome(getattr(self.inbox_model, method_name), *arguments)
            if expected is None and arguments[0] is None:
                self.wait_queues.setdefault(arguments[1], []).append(call)
            else:
                assert get_outcome(call.get_result) == expected
        for one_per_run, wait_queue in self.wait_queues.items():
            if one_per_run == "workers":
                self.check_dispatch()
                continue
            while wait_queue and (expected := self.inbox_model.start_next(None, one_per_run)):
                assert wait_queue.pop(0).get_result().entry == expected
        self.wait_queues = {
            one_per_run: wait_queue for one_per_run, wait_queue in self.wait_queues.items() if wait_queue
        }
        self.inbox_model.apply_retention()

    @rule(min_age_s=st.sampled_from([0, 1, 50]))
    def prune_inbox(self, min_age_s):
        def compare_results():
            assert job.get_result() == self.inbox_model.delete_entries(
                self.inbox_model.find_closed_ids(min_age_s)
            )

        self.run_job(
            job := jobs.create_prune_job(self.inbox_store.engine, timedelta(seconds=min_age_s)),
            compare_results,
        )

    @rule(batch=st.lists(jti_calls, min_size=1, max_size=5))
    def run_jti_batch(self, batch):
        table = self.jti_store.engine.table
        self.compare_batch(self.jti_store, jti_operations, self.jti_model, batch)
        if self.jti_store.engine.table is not table:  # The batch triggered compaction.
            self.jti_model.prune()

    @rule()
    def prune_jtis(self):
        assert (
            self.jti_store.run(self.jti_store.engine.create_prune_job())[0].get_result()
            == self.jti_model.prune()
        )

    @rule(state=st.none() | states)
    def read_with_client(self, state):
        client = InboxClient(PATH)
        stored_entries = self.inbox_model.entries
        model_after_ingestion = copy.copy(self.inbox_model)
        for attribute_name in (
            "entries",
            "updated_at",
            "failure_fields",
            "manually_started_ids",
            "operator_started_ids",
        ):
            setattr(
                model_after_ingestion, attribute_name, getattr(model_after_ingestion, attribute_name).copy()
            )
        for entry in self.inbox_model.spooled_entries:
            if entry.event_id not in stored_entries:
                model_after_ingestion.accept(entry)
        assert client.find(state=state) == [
            entry for entry in model_after_ingestion.list_sorted() if state in (None, entry.state)
        ]
        assert [client.get(event_id) for event_id in "abcde"] == [
            model_after_ingestion.entries.get(event_id) for event_id in "abcde"
        ]
        status = client.status()
        assert status.paused == self.inbox_model.is_paused
        assert ("no workers" in (status.problem or "")) == (not self.workers)

    @invariant()
    def check_reads_match_model(self):
        inbox_store = self.inbox_store
        engine = self.inbox_store.engine
        expected_entries = self.inbox_model.list_sorted()
        actual_entries = inbox_store.in_states(*EntryState)
        assert list(map(describe_entry, actual_entries)) == list(
            map(self.inbox_model.describe_entry, expected_entries)
        )
        assert [inbox_store.resolve_query(queries.get_oldest(engine, state)) for state in EntryState] == list(
            map(self.inbox_model.get_oldest, EntryState)
        )
        assert all(
            call.get_result() is None
            for wait_queue in self.wait_queues.values()
            for call in wait_queue
            if call
        )
        assert (self.inbox_store.engine.backlog, self.inbox_store.engine.is_paused) == (
            self.inbox_model.count_backlog(),
            self.inbox_model.is_paused,
        )
        oldest_ready_time = self.inbox_model.get_oldest_ready_time()
        assert engine.oldest_ready_us == (oldest_ready_time and oldest_ready_time.timestamp() * 10**6)
        assert not self.workers or list(self.workers.running) == self.slot_event_ids
        assert inbox_store.collect_listing(queries.list_for_run(engine, "run")) == [
            entry for entry in expected_entries if entry.run_id == "run"
        ]
        assert engine.index.count_by_state() == {
            state: sum(entry.state is state for entry in expected_entries) for state in EntryState
        }
        assert [inbox_store.get(event_id) for event_id in "abcde"] == [
            self.inbox_model.entries.get(event_id) for event_id in "abcde"
        ]
        assert [self.jti_store.engine.is_seen(jti) for jti in "jklm"] == [
            self.jti_model.seen(jti) for jti in "jklm"
        ]


@pytest.mark.parametrize(
    "example_count", [50, pytest.param(1500, marks=[pytest.mark.sweep, pytest.mark.slow])]
)
def test_engines_and_workers_match_model(example_count):
    run_state_machine_as_test(
        StoreStateMachine, settings=settings(max_examples=example_count, stateful_step_count=40)
    )


KEYWORD_PARAMETERS = {
    "replace_token": ["replaces"],
    "set_state": ["expect"],
    "start_next": ["timeout", "one_per_run"],
    "fail": ["retry_in"],
}


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(inbox_calls | st.sampled_from([-50, 50, "restart"]), min_size=20, max_size=60))
def test_public_classes_match_model(open_inbox, clock, steps):
    clock.now, model = NOW, InboxModel(clock)
    with mount_disk(SimulatedDisk()):
        inbox = open_inbox(PATH).__enter__()
        for step in steps:
            if step == "restart":
                inbox.close()
                inbox = open_inbox(PATH)
                model.restart()
            elif isinstance(step, int):
                clock.now += step
            else:
                method_name, *arguments = step
                model.update_delays()
                keywords = KEYWORD_PARAMETERS.get(method_name, [])
                positional_count = len(arguments) - len(keywords)
                method = partial(
                    getattr(inbox, method_name),
                    **dict(zip(keywords, arguments[positional_count:], strict=True)),
                )
                assert get_outcome(method, *arguments[:positional_count]) == get_outcome(
                    getattr(model, method_name), *arguments
                )
            assert list(map(describe_entry, list_entries(inbox))) == list(
                map(model.describe_entry, model.list_sorted())
            )
        inbox.close()


@given(st.lists(st.integers(0, 20), max_size=200))
def test_sorted_set_matches_sorted_list(monkeypatch, toggled_values):
    monkeypatch.setattr(sorted_set, "_BUCKET_SIZE", 2)
    actual_set, model = sorted_set.SortedSet(), set()
    for key in zip(toggled_values):
        (actual_set.remove if key in model else actual_set.add)(key)
        model ^= {key}
        if key[0] % 2:
            actual_set.freeze()
        assert (list(actual_set), actual_set.size) == (sorted(model), len(model))
        assert list(actual_set.iter_range(key, (15,))) == [
            member for member in sorted(model) if key <= member < (15,)
        ]
