import itertools
import re
import sys
from datetime import timedelta
from decimal import Decimal

import pytest

from inboxstore import InboxEntry, InvalidInputError, Secret
from support import IS_WINDOWS, NOW, UNTIL_MS, make_entry, snapshot_directory

NAN, INF = float("nan"), float("inf")
SURROGATE_PAIR = "\ud83d" + "\ude00"


def make_nested_envelope(depth):
    return {"k": make_nested_envelope(depth - 1)} if depth > 1 else {}


def make_cyclic_envelope():
    cyclic_list = []
    cyclic_list += [cyclic_list, cyclic_list]
    return {"k": cyclic_list}


def make_exponential_envelope(doubling_count):
    value = [0]
    for _ in range(doubling_count):
        value = [value, value]
    return {"k": value}


def parametrize_errors(*cases):
    return pytest.mark.parametrize(
        ("invalid_input", "expected_message"), cases, ids=[message for _, message in cases]
    )


@pytest.mark.slow
@parametrize_errors(
    ({"a": [1, {"b": NAN}]}, "envelope['a'][1]['b'] is NaN or infinity"),
    ({"a": [0.5] * 5000 + [NAN]}, "envelope['a'][5000] is NaN"),
    ({"a": [None] * 7_000_000}, "larger than 32 MiB"),
    ({"a": -INF}, "envelope['a'] is NaN or infinity"),
    ({"a": {1: 2}}, "envelope['a'] has a key of type int"),
    ({None: 2}, "envelope has a key of type NoneType"),
    ({"a": b"x"}, "envelope['a'] is of type bytes"),
    ({"a": {1}}, "is of type set"),
    ({"a": Decimal(1)}, "is of type Decimal"),
    ({"a": Secret("t")}, "is of type Secret"),
    (make_cyclic_envelope(), "envelope['k'][0] contains itself (a cycle)"),
    ({"a": 10**4300}, "envelope['a'] is an integer of more than 4,300 digits"),
    ({"a": ("x" + SURROGATE_PAIR,)}, "envelope['a'][0] has a high surrogate"),
    ({SURROGATE_PAIR: 1}, "envelope has a key that has a high surrogate"),
    (make_nested_envelope(201), "more than 200 levels"),
    ({"a": ["x" * 2**20] * 10**5}, "larger than 32 MiB"),
    ({"a": [["x" * 2**20]] * 10**5}, "larger than 32 MiB"),
    ({"a": "\0" * 6 * 2**20}, "larger than 32 MiB"),
    ({"a": [10**4000] * 10**6}, "larger than 32 MiB"),
    ({"invocation_token": None}, "from_event"),
    ([], "envelope must be a dict, not list"),
)
def test_invalid_envelope_is_rejected(invalid_input, expected_message):
    with pytest.raises(InvalidInputError, match=re.escape(expected_message)):
        InboxEntry("a", invalid_input)


@parametrize_errors(
    ({"event_id": ""}, "event_id must have 1 to 1,024 characters"),
    ({"event_id": "x" * 1025}, "not 1,025"),
    ({"event_id": 10**5000}, "event_id is an integer of more"),
    ({"event_id": True}, "event_id must be a string, a UUID or an integer, not bool"),
    ({"event_id": 1.0}, "not float"),
    ({"event_id": SURROGATE_PAIR}, "event_id has a high surrogate"),
    ({"run_id": b"r"}, "run_id must be a string"),
    ({"type": None}, "type must be a string"),
    ({"type": "x" * (2**16 + 1)}, "type must have at most 65,536 characters"),
    ({"token": "x" * (2**20 + 1)}, "token must have at most 1,048,576 characters"),
    ({"seq": True}, "seq must be an integer, not bool"),
    ({"seq": "1"}, "seq must be an integer, not str"),
    ({"seq": 1.5}, "seq must be an integer, not float"),
    ({"token": b"t"}, "token must be a string"),
    ({"token": Secret(SURROGATE_PAIR)}, "token has a high surrogate"),
    ({"token_iat": NAN}, "token_iat is NaN"),
    ({"token_iat": "1"}, "token_iat must be a number"),
    ({"token_jti": 5}, "token_jti must be a string"),
    ({"state": "done"}, "state must be one of accepted, started, waiting, closed"),
    ({"state": []}, "state must be one of"),
    ({"deliveries": 0}, "deliveries must be at least 1"),
)
def test_invalid_field_is_rejected(invalid_input, expected_message):
    with pytest.raises(InvalidInputError, match=re.escape(expected_message)):
        InboxEntry(**{"event_id": "a", "envelope": {}} | invalid_input)


@parametrize_errors(
    ({"id": 1.5}, "'id': pass event_id="),
    ({"type": "t"}, "no 'id'"),
    ({"id": None}, "no 'id'"),
    ("{}", "event must be a dict, not str"),
)
def test_from_event_rejects_an_invalid_event(invalid_input, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        InboxEntry.from_event(invalid_input)


def test_secret_accepts_only_text():
    with pytest.raises(InvalidInputError, match="not bytes"):
        Secret(b"t")


@parametrize_errors(
    (lambda inbox: inbox.add({"id": "b"}), "entry must be an InboxEntry"),
    (lambda inbox: inbox.accept_many([make_entry("b"), None]), "entry must be an InboxEntry"),
    (lambda inbox: inbox.accept_many(make_entry("b")), "entries must be an iterable"),
    (lambda inbox: inbox.redelivered("a", "t", INF, "j"), "iat is NaN or infinity"),
    (lambda inbox: inbox.redelivered("a", "t", 1, ""), "jti must have 1 to"),
    (lambda inbox: inbox.replace_token("a", None, 1, "j"), "token must be a string"),
    (lambda inbox: inbox.replace_token("a", "t", 1, "j", replaces=1), "replaces must be a string"),
    (lambda inbox: inbox.replace_token("a", "x" * 2**21, 1, "j"), "token must have at most"),
    (lambda inbox: inbox.set_state("a", "CLOSED"), "state must be one of"),
    (lambda inbox: inbox.set_state("a", "closed", expect=""), "expect must be one of"),
    (lambda inbox: inbox.start_next(timeout=-1), "timeout must be 0 or more"),
    (lambda inbox: inbox.start_next(timeout=NAN), "timeout must be 0 or more"),
    (lambda inbox: inbox.start_next(timeout=timedelta(1)), "timeout must be a number of seconds"),
    (lambda inbox: inbox.start_next(one_per_run="yes"), "one_per_run must be True or False"),
    (lambda inbox: inbox.fail("a", ValueError()), "error must be a string"),
    (lambda inbox: inbox.fail("a", retry_in=5), "retry_in must be a timedelta"),
    (lambda inbox: inbox.oldest("done"), "state must be one of"),
    (lambda inbox: inbox.get(None), "event_id must be"),
    (lambda inbox: inbox.for_run(None), "run_id must be"),
    (lambda inbox: inbox.in_states(["closed"]), "state must be one of"),
    (lambda inbox: inbox.in_states("closed", limit=-1), "limit must be at least 0"),
    (lambda inbox: inbox.in_states(limit=True), "limit must be an integer"),
    (lambda inbox: inbox.prune(timedelta(seconds=-1)), "older_than must not be negative"),
    (lambda inbox: inbox.prune(7), "older_than must be a timedelta"),
)
def test_invalid_inbox_calls_write_nothing(inbox, directory, invalid_input, expected_message):
    inbox.add(make_entry("a", state="closed"))
    original_snapshot = snapshot_directory(directory)
    with pytest.raises(InvalidInputError, match=expected_message):
        invalid_input(inbox)
    assert snapshot_directory(directory) == original_snapshot


def test_invalid_jti_calls_write_nothing(jtis, directory):
    original_snapshot = snapshot_directory(directory)
    for method in jtis.claim, jtis.remember:
        for until_ms in NOW, 300_000, 10**11 - 1, 10**14, 10**400, NAN, INF, True, str(UNTIL_MS), None:
            with pytest.raises(InvalidInputError, match="milliseconds"):
                method("j", until_ms)
        for jti in "", "x" * 1025, 5, None, SURROGATE_PAIR:
            with pytest.raises(InvalidInputError, match=r"^jti "):
                method(jti, UNTIL_MS)
            with pytest.raises(InvalidInputError, match=r"^jti "):
                jtis.seen(jti)
    with pytest.raises(InvalidInputError, match="event_id"):
        jtis.claim("j", UNTIL_MS, event_id="")
    assert snapshot_directory(directory) == original_snapshot


@parametrize_errors(
    ({"path": ""}, "directory must not be empty"),
    ({"path": "a\0"}, "NUL"),
    *(
        []
        if IS_WINDOWS
        else [({"path": "\ud800"}, "a character that the file system encoding cannot represent")]
    ),
    ({"path": None}, "directory must be a string or a Path"),
    ({"retention": 7}, "retention must be a timedelta"),
    ({"retention": timedelta(days=-1)}, "retention must not be negative"),
    ({"fix_permissions": "no"}, "fix_permissions must be True or False"),
    ({"lock_timeout": -1}, "lock_timeout must be 0 or more"),
    ({"clock": 5}, "clock must be a function"),
)
def test_invalid_store_option_is_rejected(open_inbox, invalid_input, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        open_inbox(**invalid_input)


def test_deliveries_overflow_rejects_the_call_without_failing_the_store(inbox):
    stored_entry = inbox.accept(make_entry("a", deliveries=10**4300 - 1))
    with pytest.raises(InvalidInputError, match="deliveries is an integer of more"):
        inbox.accept(make_entry("a"))
    assert inbox.get("a") == stored_entry


@pytest.mark.parametrize("clock_value", [NOW * 1000, -1, NAN, None, "now"])
def test_invalid_clock_value_rejects_calls_without_failing_the_store(
    open_inbox, open_jtis, directory, clock, clock_value
):
    inbox, jtis = open_inbox(), open_jtis()
    for phase in "before opening", "once open":
        clock.now = clock_value
        for call in (
            lambda: inbox.add(make_entry("x")),
            lambda: inbox.prune(timedelta(0)),
            lambda: jtis.seen("j"),
        ):
            with pytest.raises(InvalidInputError, match="clock must return Unix seconds"):
                call()
        clock.now = NOW
        assert inbox.add(make_entry(phase)) and jtis.claim(phase, UNTIL_MS)


def test_clock_exception_rejects_calls_without_failing_the_store(inbox, clock):
    del clock.now
    with pytest.raises(InvalidInputError, match="clock raised AttributeError"):
        inbox.add(make_entry("a"))
    clock.now = NOW
    assert inbox.add(make_entry("a"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_envelope",
    [lambda: {"a": [0] * 20_000_000}, lambda: make_exponential_envelope(100), lambda: {"a": [[0]] * 10**7}],
    ids=["long", "exponential", "repeated"],
)
def test_oversized_envelope_is_rejected_without_a_full_traversal(make_envelope):
    envelope, profile_event_counter = make_envelope(), itertools.count()
    sys.setprofile(lambda *event: next(profile_event_counter))
    try:
        with pytest.raises(InvalidInputError, match="larger than 32 MiB"):
            InboxEntry("a", envelope)
    finally:
        sys.setprofile(None)
    assert next(profile_event_counter) < 20_000
