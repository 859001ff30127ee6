"""`Record`, the internal form of an entry: validated, and with its envelope already encoded."""

import math
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeGuard, TypeVar, cast

from .._base.errors import InvalidInputError
from .._base.validation import (
    MAX_TOKEN_LENGTH,
    MAX_TYPE_LENGTH,
    check_id,
    check_integer,
    check_key,
    check_number,
    check_text,
    check_token,
)


class EntryState(StrEnum):
    """The processing state of an entry.

    Any state may follow any other. Every method that takes a state also accepts its lower-case string.
    """

    ACCEPTED = "accepted"
    """The entry is stored, and has not started."""
    STARTED = "started"
    """A worker or the application is processing the entry."""
    WAITING = "waiting"
    """The entry is parked after a failure, or the application has set the state to `waiting`."""
    CLOSED = "closed"
    """The entry needs no further processing."""


type State = EntryState | Literal["accepted", "started", "waiting", "closed"]

# Internally a state is a plain `str`, not an `EntryState`. See `RecordTuple` for the reason.
ACCEPTED, STARTED, WAITING, CLOSED = STATES = "accepted", "started", "waiting", "closed"

MAX_TIME_US = 253_370_764_800 * 10**6  # In the year 9999, which is `datetime.MAXYEAR`.
MAX_ERROR_LENGTH = 1024

_STATES = {state: state for state in STATES}


def check_state(name: str, value: object) -> str:
    if isinstance(value, str) and value in _STATES:
        return _STATES[value]
    raise InvalidInputError(f"{name} must be one of {', '.join(STATES)}")


def check_error(name: str, value: object) -> str:
    """Validate `value` as a `last_error` string, and truncate it to `MAX_ERROR_LENGTH`."""
    return check_text(name, value[:MAX_ERROR_LENGTH] if isinstance(value, str) else value)


# mypy infers the type parameter of a named tuple as invariant, because of `_replace`.
Envelope_co = TypeVar("Envelope_co", bound=bytes | int, default=bytes, covariant=True)


class Record(NamedTuple, Generic[Envelope_co]):
    """A validated entry.

    The fields up to `arrival` are the members of the entry file, and the last five fields are its `failure`
    member. For an uncached envelope, `envelope` is the length in bytes. Only a `Record[bytes]` can be
    written.
    """

    event_id: str
    seq: int | None
    type: str
    run_id: str | None
    envelope: Envelope_co
    token: str | None
    token_iat: float | None
    token_jti: str | None
    state: str
    deliveries: int
    arrival: int  # The arrival sequence number, from 1. It is 0 until the entry is stored.
    updated_us: int  # Times are in Unix microseconds.
    failures: int = 0
    last_error: str = ""
    due_us: int | None = None  # Only an `accepted` entry has a due time.
    interruptions: int = 0  # The number of consecutive process crashes among the latest `failures`.
    since_us: int | None = None  # The time of the first failure or deferral since `clear_failures`.

    def __repr__(self) -> str:
        return f"Record({self.event_id!r})"  # The default `repr` would show `envelope` and `token`.


_STATE_INDEX, _ARRIVAL_INDEX, _UPDATED_INDEX = map(Record._fields.index, ["state", "arrival", "updated_us"])

type AnyRecord = Record[bytes | int]

# A `Record` as a plain tuple of plain values. The garbage collector untracks such a tuple, but traverses
# every `Record`. With 100,000 `Record` objects in memory, each full collection would stall all threads.
type RecordTuple = tuple[Any, ...]

as_record: Callable[[RecordTuple], AnyRecord] = partial(tuple.__new__, Record)
# `as_record` for a tuple whose envelope is known to be `bytes`, such as the tuple of an `InboxEntry`.
as_loaded_record: Callable[[RecordTuple], Record] = partial(tuple.__new__, Record)


def is_loaded(record: AnyRecord) -> TypeGuard[Record]:
    """Return whether `record` has its envelope, and not only the envelope's length."""
    return type(record.envelope) is bytes


def replace_envelope[E: bytes | int](record: AnyRecord, envelope: E) -> Record[E]:
    """Return a copy of `record` with `envelope`, which is the encoded envelope or its length."""
    return cast("Record[E]", record._replace(envelope=envelope))


def replace_state_fields[E: bytes | int](
    record: Record[E], state: str, arrival: int, updated_us: int
) -> Record[E]:
    """Return a copy of `record` with `state`, `arrival` and `updated_us` replaced.

    This function runs three times per event, and `Record._replace` is twice as slow.
    """
    fields = list(record)
    fields[_STATE_INDEX], fields[_ARRIVAL_INDEX], fields[_UPDATED_INDEX] = state, arrival, updated_us
    return tuple.__new__(Record, fields)


def create_checked_record(
    fields: Mapping[str, object], envelope: bytes, arrival: int = 0, updated_us: int = 0
) -> Record:
    """Validate `fields`, from a caller or a file, and return a `Record`.

    The length limits of `type` and `token` apply only to new entries, whose `arrival` is 0.
    """
    max_type_length, max_token_length = (
        (math.inf, math.inf) if arrival else (MAX_TYPE_LENGTH, MAX_TOKEN_LENGTH)
    )
    return Record(
        check_id("event_id", fields["event_id"]),
        None if fields["seq"] is None else check_integer("seq", fields["seq"]),
        check_text("type", fields["type"], max_type_length),
        None if fields["run_id"] is None else check_id("run_id", fields["run_id"]),
        envelope,
        None if fields["token"] is None else check_token("token", fields["token"], max_token_length),
        None if fields["token_iat"] is None else check_number("token_iat", fields["token_iat"]),
        None if fields["token_jti"] is None else check_key("token_jti", fields["token_jti"]),
        ACCEPTED if fields["state"] is EntryState.ACCEPTED else check_state("state", fields["state"]),
        check_integer("deliveries", fields["deliveries"], minimum=1),
        arrival,
        updated_us,
    )


# A sort key is `(seq, arrival, event_id)`.
type SortKey = tuple[float, int, str]


def get_sort_key(record: AnyRecord) -> SortKey:
    """Return the key that sorts `record` by `seq`, then by `arrival`. An entry without a `seq` sorts last."""
    return math.inf if record.seq is None else record.seq, record.arrival, record.event_id
