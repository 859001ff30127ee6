"""Compares the ingestion order with a reference model, under damaged files and rejected writes."""

import errno
from contextlib import ExitStack
from datetime import timedelta

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from inboxstore import InboxSpool, UnknownEventError
from inboxstore._entries.record import STATES
from inboxstore._inbox import jobs, operations
from simulated_disk import SimulatedDisk, make_os_error
from simulation import PATH, create_stores, mount_disk, set_durable_file
from support import FakeClock, make_entry

INCOMING = f"{PATH}/incoming"
event_ids = st.sampled_from(["r1", "r2", "r3", "r4", "s1", "s2", "n1"])


def get_run_id(event_id):
    return None if event_id[0] == "n" else event_id[0]


class SpoolStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.exit_stack = ExitStack()
        self.disk = self.exit_stack.enter_context(mount_disk(SimulatedDisk()))
        self.disk.before_call = self.reject_writes
        self.rejected_ids = set()
        self.spooled_ids_by_name = {}  # File name -> event id, in put order.
        self.original_data = {}  # File name -> content before the file was damaged.
        self.stored_ids = []  # In arrival order.
        self.erased_ids = set()
        self.open_inbox()

    def open_inbox(self):
        self.store, _ = create_stores(FakeClock())
        self.store.open()

    def teardown(self):
        self.store.close()
        self.exit_stack.close()

    def reject_writes(self, name, *arguments):
        if name == "write" and self.disk.descriptors[arguments[0]].name.startswith(".tmp-"):
            is_put = self.disk.descriptors[arguments[0]].name.startswith(".tmp-id")
            if not is_put and any(
                b'"%b"' % event_id.encode() in arguments[1] for event_id in self.rejected_ids
            ):
                raise make_os_error(errno.ENOSPC)

    def run_to_completion(self, call):
        self.store.run(call)
        while not call.is_completed:
            self.store.run()
        return call

    def ingest_in_model(self):
        """Ingest `spooled_ids_by_name` into `stored_ids`.

        Return the ids of the events with rejected or blocked files, and the number of held files.
        """
        held_runs, blocked_runs, blocked_ids, held_count = set(), set(), set(), 0
        for name, event_id in list(self.spooled_ids_by_name.items()):
            run_id, is_new = get_run_id(event_id), event_id not in self.stored_ids
            if run_id in held_runs:
                held_count += 1
            elif name in self.original_data:
                held_runs |= {run_id} - {None}
            elif event_id in self.rejected_ids | blocked_ids or (is_new and run_id in blocked_runs):
                blocked_ids.add(event_id)
                blocked_runs |= {run_id} - {None} if is_new else set()
            else:
                del self.spooled_ids_by_name[name]
                self.stored_ids += [event_id] * is_new
        return blocked_ids, held_count

    @rule(event_id=event_ids, is_damaged=st.sampled_from([False, False, True]))
    def put(self, event_id, is_damaged):
        InboxSpool(PATH).put(make_entry(event_id, run_id=get_run_id(event_id)))
        name = max(self.disk.get_node(INCOMING).entries)
        self.spooled_ids_by_name[name] = event_id
        if is_damaged:
            self.original_data[name] = self.disk.get_node(f"{INCOMING}/{name}").data
            set_durable_file(self.disk, name, b"{", INCOMING)

    @rule(should_delete=st.booleans())
    def repair_first_damaged_file(self, should_delete):
        if name := min(self.original_data, default=None):
            data = self.original_data.pop(name)
            set_durable_file(self.disk, name, None if should_delete else data, INCOMING)
            if should_delete:
                del self.spooled_ids_by_name[name]

    @rule(rejected_ids=st.sets(event_ids, max_size=2))
    def set_rejected_ids(self, rejected_ids):
        self.rejected_ids = rejected_ids

    @rule(should_restart=st.booleans())
    def run_barrier(self, should_restart):
        if should_restart:
            self.store.close()
            self.open_inbox()
        else:
            self.run_to_completion(jobs.create_prune_job(self.store.engine, timedelta(days=1))).get_result()
        blocked_ids, held_count = self.ingest_in_model()
        health = self.store.engine.health
        assert (health.spooled_file_count, health.held_file_count) == (
            len(self.spooled_ids_by_name),
            held_count,
        )
        assert bool(health.get_error()) == bool(self.spooled_ids_by_name)
        assert self.store.engine.spool_consumer.has_files() == bool(blocked_ids)

    @rule(event_id=event_ids)
    def accept_directly(self, event_id):
        self.run_barrier(should_restart=False)
        new_blocked_ids = self.ingest_in_model()[0].difference(self.stored_ids)
        is_new, run_id = event_id not in self.stored_ids, get_run_id(event_id)
        must_fail = event_id in self.rejected_ids or (
            is_new and run_id and run_id in map(get_run_id, new_blocked_ids)
        )
        error = self.run_to_completion(operations.accept(make_entry(event_id, run_id=run_id))).error
        assert isinstance(error, OSError) if must_fail else error is None
        self.stored_ids += [event_id] * (is_new and not must_fail)

    @rule(event_id=event_ids)
    def erase(self, event_id):
        error = self.run_to_completion(operations.erase(event_id)).error
        blocked_ids, _ = self.ingest_in_model()
        names = [name for name, spooled_id in self.spooled_ids_by_name.items() if spooled_id == event_id]
        if not names and event_id not in self.stored_ids:
            assert isinstance(error, UnknownEventError)
            return
        assert isinstance(error, OSError) if event_id in blocked_ids | self.rejected_ids else error is None
        if not error:  # A failed erase deletes no file.
            for name in names:
                del self.spooled_ids_by_name[name]
                self.original_data.pop(name, None)
            self.stored_ids += [event_id] * (event_id not in self.stored_ids)
            self.erased_ids.add(event_id)

    @invariant()
    def check_inbox_and_spool(self):
        actual_entries = [
            (entry.event_id, entry.state == "closed") for entry in self.store.in_states(*STATES)
        ]
        assert actual_entries == [(event_id, event_id in self.erased_ids) for event_id in self.stored_ids]
        incoming = self.disk.get_node(PATH).entries.get("incoming")
        assert sorted(incoming.entries if incoming else ()) == list(self.spooled_ids_by_name)


@pytest.mark.parametrize(
    "example_count", [50, pytest.param(1500, marks=[pytest.mark.sweep, pytest.mark.slow])]
)
def test_ingestion_matches_the_model(example_count):
    run_state_machine_as_test(
        SpoolStateMachine, settings=settings(max_examples=example_count, stateful_step_count=30)
    )
