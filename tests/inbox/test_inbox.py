import hashlib
import inspect
import json
from datetime import UTC, datetime, timedelta

import pytest

import inboxstore
from inboxstore import (
    DuplicateEventError,
    EntryState,
    InboxEntry,
    Secret,
    StateConflictError,
    StoreClosedError,
    UnknownEventError,
)
from support import (
    NOW,
    UUID_A,
    get_entry_path,
    get_ids,
    list_entries,
    make_entry,
    make_token_entry,
    read_entry_files,
)

DAY = timedelta(days=1)


def test_add_stores_an_entry_and_rejects_a_duplicate(inbox):
    stored_entry = inbox.add(make_entry("a", type="t"))
    assert stored_entry == make_entry("a", type="t") == inbox.get("a")
    assert stored_entry.updated_at == datetime.fromtimestamp(NOW, UTC)
    with pytest.raises(DuplicateEventError, match="'a'"):
        inbox.add(make_entry("a", type="other"))
    assert list_entries(inbox) == [stored_entry]
    assert inbox.get("b") is None


def test_a_redelivery_is_counted_and_not_started_again(inbox):
    inbox.accept(InboxEntry("a", {"first": True}))
    inbox.set_state("a", "closed")
    redelivered_entry = inbox.accept(InboxEntry("a", {"first": False}, seq=9))
    assert redelivered_entry == InboxEntry("a", {"first": True}, state="closed", deliveries=2)
    assert inbox.start_next() is None


@pytest.mark.parametrize("method", ["accept", "redelivered"])
@pytest.mark.parametrize(
    ("state", "iat", "expected_token"),
    [
        ("accepted", 11, "new"),
        ("accepted", 10, "new"),
        ("accepted", 9.5, "old"),
        ("started", 11, "old"),
        ("waiting", 11, "old"),
        ("closed", 11, "old"),
    ],
)
def test_redelivery_replaces_the_token_only_if_unstarted_and_not_older(
    inbox, method, state, iat, expected_token
):
    inbox.add(make_token_entry("a", "old", 10, state=state))
    if method == "accept":
        stored_entry = inbox.accept(make_token_entry("a", "new", iat))
    else:
        stored_entry = inbox.redelivered("a", Secret("new"), iat, "jti-new")
    assert stored_entry == make_token_entry(
        "a", expected_token, iat if expected_token == "new" else 10, state=state, deliveries=2
    )


def test_redelivery_stores_a_first_token_and_keeps_it_if_no_token_is_passed(inbox):
    inbox.add(make_entry("a"))
    assert inbox.redelivered("a", "t", 0, "jti-t") == make_token_entry("a", "t", 0, deliveries=2)
    assert inbox.redelivered("a") == make_token_entry("a", "t", 0, deliveries=3)
    assert inbox.accept(make_entry("a", token_iat=5, token_jti="x")) == make_token_entry(
        "a", "t", 0, deliveries=4
    )


def test_replace_token_is_conditional_only_if_replaces_is_passed(inbox):
    inbox.add(make_entry("a", state="closed"))
    assert inbox.replace_token("a", "one", 9, "jti-one", replaces="none yet").token == Secret("one")
    assert inbox.replace_token("a", "two", 1, "jti-two") == make_token_entry("a", "two", 1, state="closed")
    assert inbox.replace_token("a", "late", 5, "j", replaces="one") == make_token_entry(
        "a", "two", 1, state="closed"
    )
    assert inbox.replace_token("a", "three", 5, "j", replaces=Secret("two")).token == Secret("three")


def test_set_state_allows_every_transition(inbox):
    inbox.add(make_entry("a"))
    for old_state in EntryState:
        for new_state in EntryState:
            inbox.set_state("a", old_state)
            assert inbox.set_state("a", new_state.value, expect=old_state.value).state is new_state
            assert inbox.counts() == {state: int(state is new_state) for state in EntryState}


def test_set_state_raises_if_the_state_differs_from_expect(inbox):
    inbox.add(make_entry("a", state="waiting"))
    with pytest.raises(StateConflictError, match="is waiting, not accepted"):
        inbox.set_state("a", "started", expect="accepted")
    assert inbox.get("a").state == "waiting"


def test_updating_an_unknown_id_raises(inbox):
    for method, *arguments in [("redelivered",), ("set_state", "closed"), ("replace_token", "t", 1, "j")]:
        with pytest.raises(UnknownEventError, match="'unknown'"):
            getattr(inbox, method)("unknown", *arguments)
    assert list_entries(inbox) == []


def test_order_is_by_seq_then_arrival_with_null_seq_last_across_restarts(open_inbox):
    arrivals = [("z", None), ("y", 5), ("x", -1), ("w", 10**400), ("v", 5), ("u", None), ("t", 0)]
    for event_id, seq in arrivals:
        with open_inbox() as inbox:
            inbox.add(make_entry(event_id, seq=seq, run_id="run"))
    inbox = open_inbox()
    inbox.set_state("y", "waiting")
    assert get_ids(list_entries(inbox)) == get_ids(inbox.for_run("run")) == list("xtyvwzu")
    assert get_ids(iter(inbox.start_next, None)) == list("xtvwzu")
    assert inbox.counts()["started"] == 6


def test_in_states_and_for_run_filter_entries(inbox):
    for index, state in enumerate(["closed", "waiting", "accepted", "waiting"]):
        inbox.add(make_entry(index, state=state, run_id=UUID_A if index % 2 else None))
    assert get_ids(inbox.in_states("waiting", EntryState.CLOSED, "waiting")) == ["0", "1", "3"]
    assert get_ids(inbox.in_states("accepted", "waiting", limit=2)) == ["1", "2"]
    assert get_ids(inbox.in_states("accepted", limit=10**400)) == ["2"]
    assert inbox.in_states() == inbox.in_states("waiting", limit=0) == inbox.for_run("other") == []
    assert get_ids(inbox.for_run(UUID_A.upper())) == ["1", "3"]


def test_accept_many_returns_the_stored_entry_for_each_input(inbox):
    stored_entries = inbox.accept_many(make_entry(event_id) for event_id in "aba")
    assert stored_entries == [make_entry("a"), make_entry("b"), make_entry("a", deliveries=2)]
    assert inbox.accept_many([]) == []


@pytest.mark.slow
def test_accept_many_and_prune_span_several_batches_and_chunks(inbox):
    stored_entries = inbox.accept_many(
        make_entry(index, seq=-index, state="closed", run_id=index % 2) for index in range(1100)
    )
    assert list_entries(inbox) == stored_entries[::-1]
    assert inbox.prune(timedelta(0)) == 1100
    assert inbox.for_run(0) == []


@pytest.mark.parametrize(
    "event_id", ["../../x", "/", ".", "a\0b", "\ud800", "🙂" * 1024, "evt_1Ab", "A" * 64]
)
def test_any_text_is_a_valid_event_id(inbox, directory, event_id):
    inbox.add(make_entry(event_id))
    inbox.add(make_entry("evt_1aB"))
    digest = hashlib.sha256(event_id.encode("utf-8", "surrogatepass")).hexdigest()
    assert json.loads((directory / f"entry-{digest}.json").read_bytes().decode())["event_id"] == event_id
    assert list(directory.parent.iterdir()) == [directory]


def test_entry_file_has_the_expected_name_content_and_mtime(inbox, directory):
    inbox.add(
        InboxEntry(UUID_A.upper(), {"a": "é"}, type=',"envelope":0', token="t", token_iat=1, token_jti="j")
    )
    path = directory / f"entry-{UUID_A}.json"
    assert path.read_text("utf-8") == (
        f'{{"event_id":"{UUID_A}","seq":null,"type":",\\"envelope\\":0","run_id":null,"envelope":{{"a":"é"}},'
        '"token":"t","token_iat":1,"token_jti":"j","state":"accepted","deliveries":1,"arrival":1}'
    )
    assert path.stat().st_mtime == NOW


def test_unusual_values_round_trip(inbox):
    nested_list = []
    for _ in range(198):
        nested_list = [nested_list]
    envelope = {
        "\udc00\ud800": "\\\ud83d",
        "nul": "\0",
        "big": -(10**4300 - 1),
        "tiny": 5e-324,
        "deep": nested_list,
    }
    assert (
        inbox.add(InboxEntry("a", envelope, token="\ud800", token_iat=0.1, token_jti="\0")).envelope
        == envelope
    )


@pytest.mark.slow
def test_envelope_of_maximum_size_round_trips(inbox):
    text = "x" * (32 * 2**20 - len('{"k":""}'))
    assert inbox.add(InboxEntry("a", {"k": text})).envelope["k"] == text


def test_prune_deletes_only_closed_entries_that_reach_older_than(inbox, directory, clock):
    for state in EntryState:
        inbox.add(make_entry(state, state=state))
    inbox.add(make_entry("redelivered", state="closed"))
    clock.now += DAY.total_seconds() - 0.001
    inbox.redelivered("redelivered")
    assert inbox.prune(DAY) == inbox.prune(timedelta.max) == 0
    clock.now = NOW + DAY.total_seconds()
    assert inbox.prune(DAY) == 1
    assert set(read_entry_files(directory)) == {"accepted", "started", "waiting", "redelivered"}
    assert inbox.accept(make_entry("closed")) == make_entry("closed")


def test_age_persists_across_a_restart_and_nothing_is_pruned_without_retention(open_inbox, clock):
    with open_inbox() as inbox:
        inbox.add(make_entry("a", state="closed"))
    clock.now += 1000 * DAY.total_seconds()
    inbox = open_inbox()
    inbox.add(make_entry("b"))
    assert inbox.prune(1001 * DAY) == 0
    assert inbox.prune(1000 * DAY) == 1


def test_prune_tolerates_an_already_deleted_file(inbox, directory):
    inbox.add(make_entry("a", state="closed"))
    get_entry_path(directory, "a").unlink()
    assert inbox.prune(timedelta(0)) == 1


def test_retention_prunes_in_chunks_and_skips_entries_being_written(open_inbox, directory, clock):
    inbox = open_inbox(retention=DAY)
    inbox.accept_many([make_entry(index, state="closed") for index in range(60)] + [make_entry("open")])
    clock.now += DAY.total_seconds()
    assert inbox.counts()["closed"] == 60
    assert inbox.accept(make_entry(0)).deliveries == 2
    assert 30 < inbox.counts()["closed"] < 60
    for _ in range(5):
        inbox.redelivered("open")
    assert set(read_entry_files(directory)) == set(get_ids(list_entries(inbox))) == {"0", "open"}


def test_closed_store_rejects_every_call(open_inbox):
    used_inbox, unused_inbox = open_inbox(), open_inbox()
    used_inbox.add(make_entry("a"))
    for inbox in used_inbox, unused_inbox:
        inbox.close()
        inbox.close()
        for method, *arguments in [("get", "a"), ("counts",), ("start_next",), ("accept_many", [])]:
            with pytest.raises(StoreClosedError):
                getattr(inbox, method)(*arguments)


@pytest.mark.parametrize("class_name", ["InboxStore", "JtiStore"])
def test_both_interfaces_have_the_same_signatures(class_name):
    blocking_class, async_class = getattr(inboxstore, class_name), getattr(inboxstore, f"Async{class_name}")
    blocking_methods, async_methods = (
        [name for name in dir(store_class) if name[0] != "_"] for store_class in (blocking_class, async_class)
    )
    assert blocking_methods == async_methods
    assert inspect.signature(blocking_class) == inspect.signature(async_class)
    for method_name in blocking_methods:
        assert inspect.iscoroutinefunction(getattr(async_class, method_name))
        assert inspect.signature(getattr(blocking_class, method_name)) == inspect.signature(
            getattr(async_class, method_name)
        )


@pytest.mark.slow
def test_many_entries_can_be_updated_without_a_state_change(inbox):
    inbox.accept_many(make_entry(index) for index in range(1100))
    redelivered_entries = inbox.accept_many(make_entry(index) for index in range(1100))
    assert (
        list_entries(inbox)
        == redelivered_entries
        == [make_entry(index, deliveries=2) for index in range(1100)]
    )
