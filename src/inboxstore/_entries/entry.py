"""`InboxEntry`, the public immutable wrapper of a `Record`."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Self, TypedDict, Unpack

from .._base.errors import InvalidInputError
from .._base.secret import Secret
from .._base.validation import MAX_TYPE_LENGTH, Id, check_id, check_integer, create_type_error
from .envelope import TOKEN_MEMBER, copy_mapping, encode_envelope
from .record import EntryState, Record, RecordTuple, State, as_loaded_record, create_checked_record

_EPOCH = datetime.fromtimestamp(0, UTC)
_REPR_ATTRIBUTES = ("event_id", "type", "seq", "run_id", "state", "deliveries")
_ENTRY_STATES = {state.value: state for state in EntryState}


class _EntryKeywords(TypedDict, total=False):
    """The keyword arguments of `InboxEntry`, so that type checkers can check the `fields` of `from_event`."""

    event_id: Id
    envelope: Mapping[str, Any]
    type: str
    seq: int | None
    run_id: Id | None
    token: Secret | str | None
    token_iat: float | None
    token_jti: str | None
    state: State
    deliveries: int


class InboxEntry:
    """An immutable event, with its token and its processing state.

    Entries are compared by value. The attributes that the store sets (`updated_at`, `failures`, `last_error`,
    `due_at` and `retrying_since`) are not part of `==`. `repr` shows neither the token nor the envelope.

    Args:
        event_id: A string of 1 to 1,024 characters, a `uuid.UUID` or an `int`. It is stored as a `str`.
        envelope: A `dict` of JSON values, of at most 200 levels and 32 MiB, without a top-level
            `invocation_token`.
        type: The event type, of at most 65,536 characters.
        seq: The sender's sequence number. An entry without a `seq` sorts last.
        run_id: An id that related events share, in the same forms as `event_id`.
        token: A `Secret` or a string, of at most 1,048,576 characters.
        token_iat: The token's issue time, a finite number.
        token_jti: The token's id, of 1 to 1,024 characters.
        state: An `EntryState` or its string value.
        deliveries: The delivery count, at least 1.

    Raises:
        InvalidInputError: An argument is invalid, or would not be equal after a round trip through JSON. The
            message has the reason and, for `envelope`, the JSON path.
    """

    __slots__ = ("_record_tuple",)

    def __init__(
        self,
        event_id: Id,
        envelope: Mapping[str, Any],
        *,
        type: str = "",
        seq: int | None = None,
        run_id: Id | None = None,
        token: Secret | str | None = None,
        token_iat: float | None = None,
        token_jti: str | None = None,
        state: State = EntryState.ACCEPTED,
        deliveries: int = 1,
    ) -> None:
        self._record_tuple: RecordTuple = create_checked_record(locals(), encode_envelope(envelope))

    @classmethod
    def from_event(cls, event: Mapping[str, Any], **fields: Unpack[_EntryKeywords]) -> Self:
        """Create an entry from a received event.

        `event` becomes the envelope, except for its `invocation_token`, which becomes `token`. Its `id`,
        `type` and `seq` become `event_id`, `type` and `seq`. An integer `type` is converted to `str`. Any
        other invalid `type` or `seq` is kept in the envelope, and the attribute gets its default value.

        Args:
            event: The decoded event. It is not modified.
            **fields: Keyword arguments of the constructor, which override the values from `event`.

        Returns:
            The new entry.

        Raises:
            InvalidInputError: `event` is not a mapping, neither `event` nor `fields` has an id, or the
                constructor rejects a value.
        """
        if not isinstance(event, Mapping):
            raise create_type_error("event", "a dict", event)
        arguments: dict[str, Any] = {"token": event.get(TOKEN_MEMBER)}
        if "envelope" not in fields:
            arguments["envelope"] = copy_mapping("event", event)
            arguments["envelope"].pop(TOKEN_MEMBER, None)
        if _is_integer(seq := event.get("seq")):
            arguments["seq"] = seq
        event_type: Any = event.get("type")
        if _is_integer(event_type) and "type" not in fields:
            arguments["type"] = str(check_integer("type", event_type))
        elif isinstance(event_type, str) and len(event_type) <= MAX_TYPE_LENGTH:
            arguments["type"] = event_type
        arguments.update(fields)
        if arguments.setdefault("event_id", event.get("id")) is None:
            raise InvalidInputError("event has no 'id' key: pass event_id=... if the id is in another field")
        if "event_id" not in fields:
            try:
                check_id("event_id", arguments["event_id"])
            except InvalidInputError as error:
                hint = "event_id was read from the event's 'id': pass event_id=... to override it"
                raise InvalidInputError(f"{error}. {hint}") from None
        return cls(**arguments)

    @property
    def event_id(self) -> str:
        """The event id as a string, in lower case if it is a UUID."""
        return as_loaded_record(self._record_tuple).event_id

    @property
    def envelope(self) -> dict[str, Any]:
        """The event, decoded into a new `dict` at each access."""
        envelope: dict[str, Any] = json.loads(as_loaded_record(self._record_tuple).envelope)
        return envelope

    @property
    def type(self) -> str:
        """The event type, or `""`."""
        return as_loaded_record(self._record_tuple).type

    @property
    def seq(self) -> int | None:
        """The sender's sequence number, or `None` for an ephemeral event."""
        return as_loaded_record(self._record_tuple).seq

    @property
    def run_id(self) -> str | None:
        """The id of the run that the event belongs to, or `None`."""
        return as_loaded_record(self._record_tuple).run_id

    @property
    def token(self) -> Secret | None:
        """The event's token as a `Secret`, or `None`."""
        token = as_loaded_record(self._record_tuple).token
        return None if token is None else Secret(token)

    @property
    def token_iat(self) -> float | None:
        """The token's issue time (its `iat` claim), or `None`."""
        return as_loaded_record(self._record_tuple).token_iat

    @property
    def token_jti(self) -> str | None:
        """The token's id (its `jti` claim), or `None`."""
        return as_loaded_record(self._record_tuple).token_jti

    @property
    def state(self) -> EntryState:
        """The entry's state when this `InboxEntry` was created. Later changes are not reflected."""
        return _ENTRY_STATES[as_loaded_record(self._record_tuple).state]

    @property
    def deliveries(self) -> int:
        """The number of times that the event was delivered."""
        return as_loaded_record(self._record_tuple).deliveries

    @property
    def updated_at(self) -> datetime | None:
        """The time of the entry's last state change or, if the entry is closed, of its last write.

        The value is an aware `datetime`, or `None` if no store returned this object.
        """
        record = as_loaded_record(self._record_tuple)
        return _convert_to_datetime(record.updated_us if record.arrival else None)

    @property
    def failures(self) -> int:
        """The number of failures since `set_state` or a command last reset the count to 0."""
        return as_loaded_record(self._record_tuple).failures

    @property
    def last_error(self) -> str | None:
        """The error text of the last failure, or `None` if `failures` is 0."""
        return as_loaded_record(self._record_tuple).last_error if self.failures else None

    @property
    def due_at(self) -> datetime | None:
        """The time at which an `accepted` entry that has failed or was deferred may start, or `None`."""
        return _convert_to_datetime(as_loaded_record(self._record_tuple).due_us)

    @property
    def retrying_since(self) -> datetime | None:
        """The time of the first failure or deferral since `failures` was last cleared, or `None`."""
        return _convert_to_datetime(as_loaded_record(self._record_tuple).since_us)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, InboxEntry):
            return NotImplemented
        return self._get_comparison_key() == other._get_comparison_key() and (
            as_loaded_record(self._record_tuple).envelope == as_loaded_record(other._record_tuple).envelope
            or self.envelope == other.envelope
        )

    def __hash__(self) -> int:
        return hash(self._get_comparison_key())

    def __repr__(self) -> str:
        return f"InboxEntry({', '.join(f'{name}={getattr(self, name)!r}' for name in _REPR_ATTRIBUTES)})"

    def __reduce__(self) -> tuple[object, ...]:
        # The token is passed as a `Secret`, which supports `copy` but raises `TypeError` in `pickle`.
        return _restore_entry, (as_loaded_record(self._record_tuple)._replace(token=None), self.token)

    def _get_comparison_key(self) -> tuple[object, ...]:
        """Return the attributes for `==` and `hash`.

        The attributes that the store sets are omitted, and so is `envelope`, whose keys may be in any order.
        """
        return tuple(getattr(self, name) for name in (*_REPR_ATTRIBUTES, "token", "token_iat", "token_jti"))


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _convert_to_datetime(time_us: int | None) -> datetime | None:
    return None if time_us is None else _EPOCH + timedelta(microseconds=time_us)


def wrap_record(record_tuple: RecordTuple) -> InboxEntry:
    """Wrap `record_tuple`, a `Record` or a plain tuple, in an `InboxEntry` without validating it again."""
    entry = object.__new__(InboxEntry)
    entry._record_tuple = record_tuple
    return entry


def unwrap_entry(entry: object) -> Record:
    if not isinstance(entry, InboxEntry):
        raise create_type_error("entry", "an InboxEntry (see InboxEntry.from_event)", entry)
    return as_loaded_record(entry._record_tuple)


def _restore_entry(record: Record, token: Secret | None) -> InboxEntry:
    return wrap_record(record._replace(token=token.reveal()) if token else record)
