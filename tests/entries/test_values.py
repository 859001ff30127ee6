import copy
import enum
import inspect
import pickle
import traceback
import uuid
from collections import OrderedDict
from types import MappingProxyType

import pytest

import inboxstore
from inboxstore import EntryState, InboxEntry, Secret
from support import UUID_A, make_entry, make_token_entry


def test_secret_is_redacted_except_through_reveal():
    secret = Secret("hunter2")
    assert {str(secret), repr(secret), f"{secret}", f"{secret:>12}".strip()} == {"[redacted]"}
    assert secret.reveal() == "hunter2"
    assert not hasattr(secret, "__dict__")


def test_secrets_compare_by_text():
    assert Secret("é\ud800") == Secret("é\ud800") != Secret("é\ud801")
    assert len({Secret("a"), Secret("a")}) == 1
    assert Secret("a") != "a"


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_secret_cannot_be_pickled_even_inside_an_entry(protocol):
    for value in Secret("t"), make_token_entry("a", "t", 1):
        with pytest.raises(TypeError):
            pickle.dumps(value, protocol)


def test_an_entry_can_be_copied():
    original = make_token_entry("a", "t", 1)
    assert copy.deepcopy(original) == copy.copy(original) == original
    assert copy.copy(original.token) == original.token


def test_entry_has_a_read_only_attribute_per_argument():
    fields = {"type": "t", "seq": 2, "run_id": "r", "token": Secret("s"), "token_iat": 1.5, "token_jti": "j"}
    fields |= {"event_id": "a", "envelope": {"k": 1}, "state": EntryState.WAITING, "deliveries": 3}
    entry = InboxEntry(**fields)
    assert {name: getattr(entry, name) for name in fields} == fields
    assert entry.updated_at is None
    for name in [*fields, "updated_at", "other"]:
        with pytest.raises(AttributeError):
            setattr(entry, name, None)


def test_an_envelope_is_isolated_from_the_caller():
    caller_envelope = {"list": [1]}
    entry = InboxEntry("a", caller_envelope)
    caller_envelope["list"].append(2)
    entry.envelope["list"].append(3)
    assert entry.envelope == {"list": [1]}
    assert type(entry.envelope) is dict


def test_entries_compare_by_value():
    entry, equal_entry = InboxEntry("a", {"x": 1, "y": (2,)}), InboxEntry("a", {"y": [2], "x": 1})
    assert entry == equal_entry
    assert hash(entry) == hash(equal_entry)
    assert entry not in (InboxEntry("a", {"x": 2, "y": [2]}), "a")
    assert make_token_entry("a", "t", 1) != make_entry("a", token="u", token_iat=1, token_jti="jti-t")


def test_repr_includes_the_escaped_event_id_type_and_seq():
    assert repr(make_entry("a\x1b", seq=4)).startswith("InboxEntry(event_id='a\\x1b', type='', seq=4")


@pytest.mark.parametrize(
    ("input_id", "expected_id"),
    [
        (UUID_A.upper(), UUID_A),
        (uuid.UUID(UUID_A), UUID_A),
        (-42, "-42"),
        ("evt_1Ab", "evt_1Ab"),
        (UUID_A.upper() + "\n", UUID_A.upper() + "\n"),
        (enum.Enum("Ids", {"ONE": "one"}, type=str).ONE, "one"),
    ],
)
def test_ids_are_normalized_to_text(input_id, expected_id):
    entry = make_entry(input_id, run_id=input_id)
    assert (entry.event_id, entry.run_id) == (expected_id, expected_id)
    assert type(entry.event_id) is str


def test_subclasses_of_json_types_are_accepted():
    envelope = MappingProxyType({"a": OrderedDict(b=enum.IntEnum("N", "ONE").ONE), "s": EntryState.CLOSED})
    assert InboxEntry("a", envelope).envelope == {"a": {"b": 1}, "s": "closed"}


def test_envelope_may_reference_a_container_twice():
    shared_list = [1]
    assert InboxEntry("a", {"x": shared_list, "y": shared_list}).envelope == {"x": [1], "y": [1]}


def test_from_event_extracts_the_token_without_mutating_the_event():
    event = {"id": 7, "type": "t", "seq": 3, "invocation_token": "s"}
    entry = InboxEntry.from_event(event, run_id="r")
    assert entry == InboxEntry("7", {"id": 7, "type": "t", "seq": 3}, type="t", seq=3, run_id="r", token="s")
    assert event["invocation_token"] == "s"


def test_from_event_keyword_arguments_override_event_fields():
    event = {"id": "a", "type": 5, "seq": "x", "invocation_token": "s"}
    entry = InboxEntry.from_event(event, event_id="b", type="t", seq=None, token=None)
    assert (entry.event_id, entry.type, entry.seq, entry.token) == ("b", "t", None, None)
    assert "invocation_token" not in entry.envelope
    assert InboxEntry.from_event({"type": None}, event_id="c").type == ""


@pytest.mark.parametrize(
    "value", ["12", 1.5, True, [1], {"a": 1}, "x" * 70_000], ids=lambda value: repr(value)[:9]
)
def test_from_event_keeps_an_invalid_seq_or_type_only_in_the_envelope(value):
    event = {"id": "a", "seq": value, "type": value}
    assert InboxEntry.from_event(event) == InboxEntry("a", event, type="12" if value == "12" else "")


def test_from_event_converts_an_integer_type_to_text():
    assert InboxEntry.from_event({"id": "a", "type": 0}).type == "0"


def test_every_public_name_is_documented():
    for name in inboxstore.__all__:
        public_object = getattr(inboxstore, name)
        members = [member for key, member in vars(public_object).items() if not key.startswith("_")]
        assert all(member.__doc__ for member in [public_object, *members]), name
        assert name.endswith("Error") == issubclass(public_object, inboxstore.InboxError)
    assert issubclass(inboxstore.InvalidInputError, ValueError)
    assert issubclass(inboxstore.UnknownEventError, LookupError)


def test_tracebacks_show_the_public_names_and_inspect_finds_the_sources():
    assert traceback.format_exception_only(inboxstore.StoreClosedError("x")) == [
        "inboxstore.StoreClosedError: x\n"
    ]
    for public_class in inboxstore.InboxStore, inboxstore.InboxEntry, inboxstore.AsyncWorkers:
        assert inspect.getsource(public_class).startswith(f"class {public_class.__name__}")
