"""The state transitions of an entry, as pure functions from `Record` to `Record`."""

from typing import NamedTuple

from .._base.secret import Secret
from .._base.validation import check_integer
from .record import (
    ACCEPTED,
    CLOSED,
    MAX_TIME_US,
    STARTED,
    WAITING,
    AnyRecord,
    Record,
    replace_envelope,
    replace_state_fields,
)

ERASED_ENVELOPE = b"{}"


class Token(NamedTuple):
    """A token that a caller or a redelivery supplies for an entry, with its `iat` and `jti` claims."""

    secret: Secret
    iat: float | None
    jti: str | None


def change_state[E: bytes | int](record: Record[E], state: str, now_us: int) -> Record[E]:
    """Return `record` with its state set to `state`.

    `clear_failures` is applied on a change to `accepted` or `closed`, and on a change from `started` to
    `waiting`. The application requests the latter, so `is_parked` must be False for the entry.
    """
    if record.since_us is not None:
        if state in (ACCEPTED, CLOSED) or (record.state, state) == (STARTED, WAITING):
            record = clear_failures(record)
        record = record._replace(due_us=None)
    return record if state == record.state else replace_state_fields(record, state, record.arrival, now_us)


def clear_failures[E: bytes | int](record: Record[E]) -> Record[E]:
    return record._replace(failures=0, last_error="", due_us=None, interruptions=0, since_us=None)


def count_failure(record: Record, error: str, retry_in_us: int | None, now_us: int) -> Record:
    """Increment `failures`. The entry is due after `retry_in_us`, or parked if `retry_in_us` is `None`."""
    return record._replace(
        state=WAITING if retry_in_us is None else ACCEPTED,
        updated_us=now_us,
        failures=record.failures + 1,
        last_error=error,
        due_us=None if retry_in_us is None else min(now_us + retry_in_us, MAX_TIME_US),
        interruptions=0,
        since_us=_get_retrying_since_us(record, now_us),
    )


def defer_entry(record: Record, delay_us: int, now_us: int) -> Record:
    """Return `record` as `accepted` and due after `delay_us`, without counting a failure."""
    due_us = min(now_us + delay_us, MAX_TIME_US)
    since_us = _get_retrying_since_us(record, now_us)
    return record._replace(
        state=ACCEPTED, updated_us=now_us, due_us=due_us, interruptions=0, since_us=since_us
    )


def _get_retrying_since_us(record: Record, now_us: int) -> int:
    return now_us if record.since_us is None else record.since_us


def replace_timestamp[E: bytes | int](record: Record[E], now_us: int) -> Record[E]:
    """Replace an implausible `updated_us` with `now_us`.

    `since_us` is replaced too if it equals `updated_us`, because format 3 has one timestamp for both.
    """
    since_us = now_us if record.since_us == record.updated_us else record.since_us
    return record._replace(updated_us=now_us, since_us=since_us)


def requeue_entry(record: Record, now_us: int) -> Record:
    """Return `record` as `accepted` and due immediately, with its failures unchanged."""
    return record._replace(state=ACCEPTED, updated_us=now_us, due_us=None)


def undo_start(record: Record, previous_record: AnyRecord) -> Record:
    """Revert the start of an unprocessed entry: restore `updated_us` and `due_us` from `previous_record`.

    `record.deliveries` and the token are preserved, since a redelivery may have changed them.
    """
    return record._replace(
        state=ACCEPTED, updated_us=previous_record.updated_us, due_us=previous_record.due_us
    )


def erase_entry(record: AnyRecord, now_us: int) -> Record:
    """Return `record` as `closed`, without its envelope and token.

    The envelope need not be loaded, or even readable.
    """
    closed_record = replace_envelope(change_state(record, CLOSED, now_us), ERASED_ENVELOPE)
    return closed_record._replace(token=None, token_iat=None, token_jti=None)


def count_delivery[E: bytes | int](record: Record[E], token: Token | None, is_restartable: bool) -> Record[E]:
    """Increment `deliveries`, and store `token` if the entry may run again and `token` is not older.

    `is_restartable` is true if a `started` entry is leased to a worker or was interrupted. An entry that the
    application has started, or has set to `waiting`, keeps its stored token.
    """
    updated_record = record._replace(deliveries=check_integer("deliveries", record.deliveries + 1))
    can_run_again = (
        record.state == ACCEPTED or record.failures or (record.state == STARTED and is_restartable)
    )
    if not (token and can_run_again):
        return updated_record
    if record.token is not None and record.token_iat is not None and token.iat is not None:  # noqa: SIM102
        if token.iat < record.token_iat:
            return updated_record
    return replace_token(updated_record, token)


def replace_token[E: bytes | int](record: Record[E], token: Token) -> Record[E]:
    return record._replace(token=token.secret.reveal(), token_iat=token.iat, token_jti=token.jti)


def get_token(record: AnyRecord) -> Token | None:
    return None if record.token is None else Token(Secret(record.token), record.token_iat, record.token_jti)


def is_erased(record: AnyRecord) -> bool:
    """Return whether `record` is `closed` with an empty envelope and no token.

    The file format has no member that marks an entry as erased.
    """
    return record.state == CLOSED and record.envelope == ERASED_ENVELOPE and record.token is None


def is_parked(record: AnyRecord) -> bool:
    """Return whether `record` is `waiting` because of a failure, and not at the application's request."""
    return record.state == WAITING and record.failures > 0
