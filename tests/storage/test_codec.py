"""For any input bytes, each decoder returns a valid value or reports damage."""

import io
import json
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inboxstore import InboxEntry, InvalidInputError
from inboxstore._base.json_bytes import DecodeError, NewerFormatError
from inboxstore._entries.entry import unwrap_entry, wrap_record
from inboxstore._jti import codec as jti_codec
from inboxstore._storage import codec as entry_codec
from inboxstore._storage.codec import decode_spooled_file, encode_entry_file
from inboxstore._storage.names import get_entry_file_name
from support import ROOT, UUID_A

ENTRY_NAME = f"entry-{UUID_A}.json"
ENTRY_DATA = (ROOT / "tests/data/format-1" / ENTRY_NAME).read_bytes()
FORMAT_1_LOG = (ROOT / "tests/data/format-1/jti.jsonl").read_bytes()
FORMAT_2_LOG = (ROOT / "tests/data/format-2/jti.jsonl").read_bytes()

texts = st.text(st.characters() | st.sampled_from('\ud83d\ude00\\"\0\n'), max_size=8)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda children: st.lists(children, max_size=4) | st.dictionaries(texts, children, max_size=4),
    max_leaves=8,
)
encoded_values = json_values.map(lambda value: json.dumps(value).encode())
byte_fragments = (
    st.binary(max_size=4) | encoded_values | st.sampled_from([b"\n", b"9" * 5000, b"[" * 5000, b"1e999"])
)


@st.composite
def mutate_bytes(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        offset = draw(st.integers(0, len(data)))
        data = data[:offset] + draw(byte_fragments) + data[offset + draw(st.integers(0, 8)) :]
    return data


entries_with_replaced_field = st.builds(
    lambda name, value: json.dumps(json.loads(ENTRY_DATA) | {name: value}).encode(),
    st.sampled_from(sorted(json.loads(ENTRY_DATA))),
    json_values,
)
logs_with_extra_row = st.lists(json_values, min_size=3, max_size=3).map(
    lambda row: FORMAT_1_LOG + json.dumps([row]).encode() + b"\n"
)


@settings(max_examples=600)
@given(st.binary() | encoded_values | mutate_bytes(ENTRY_DATA) | entries_with_replaced_field)
def test_entry_decoder_returns_a_valid_record_or_raises(data):
    try:
        record = entry_codec.decode_entry_file(ENTRY_NAME, data, 0)
    except DecodeError, NewerFormatError:
        return
    assert record.event_id == UUID_A
    assert json.loads(entry_codec.encode_entry_file(record))["envelope"] == json.loads(data)["envelope"]
    assert wrap_record(
        entry_codec.decode_entry_file(ENTRY_NAME, entry_codec.encode_entry_file(record), 0)
    ) == wrap_record(record)


@pytest.mark.slow
@settings(max_examples=600)
@given(
    st.binary()
    | encoded_values
    | mutate_bytes(FORMAT_1_LOG)
    | mutate_bytes(FORMAT_2_LOG)
    | logs_with_extra_row
)
def test_decoded_log_round_trips(data):
    try:
        log_contents = jti_codec.decode_log(io.BytesIO(data))
    except NewerFormatError:
        return
    reloaded_contents = jti_codec.decode_log(
        io.BytesIO(b"".join(jti_codec.encode_log(log_contents.rows, log_contents.pruned_until_ms)))
    )
    assert (reloaded_contents.rows, reloaded_contents.pruned_until_ms, reloaded_contents.damage_reason) == (
        log_contents.rows,
        log_contents.pruned_until_ms,
        None,
    )


@settings(max_examples=300)
@given(texts, st.dictionaries(texts, json_values), texts)
def test_entry_round_trips_or_is_rejected(event_id, envelope, text):
    try:
        entry = InboxEntry(event_id, envelope, type=text, token=text)
    except InvalidInputError:
        return
    data = entry_codec.encode_entry_file(unwrap_entry(entry)._replace(arrival=1))
    decoded_entry = wrap_record(entry_codec.decode_entry_file(get_entry_file_name(event_id), data, 0))
    assert (
        decoded_entry.event_id,
        decoded_entry.envelope,
        decoded_entry.type,
        decoded_entry.token.reveal(),
    ) == (
        event_id,
        envelope,
        text,
        text,
    )


@pytest.mark.parametrize(
    ("envelope", "expected_error"),
    [
        ('{"a":{"invocation_token":"t"},"é":[{}]}', None),
        ('{"a":{},"invocation_token":"t"}', "contains an invocation_token"),
        ("[]", "must be a dict"),
        ("false", "must be a dict"),
        ('{"a":{"b":1e999}}', "must be finite"),
    ],
)
def test_envelope_is_validated_although_its_decoded_objects_are_discarded(envelope, expected_error):
    record = unwrap_entry(InboxEntry("é", {}, token="ü"))._replace(envelope=envelope.encode(), arrival=1)
    with pytest.raises(DecodeError, match=expected_error) if expected_error else nullcontext():
        assert decode_spooled_file("name", encode_entry_file(record), 0) == record
