"""The operations that implement the inbox's public methods. This module does no I/O.

Each public function validates its arguments immediately, on the caller's thread, and returns a call. The
corresponding `_apply_*` function is the call's callback, which the writer thread runs in a batch. A callback
that raises leaves the batch unchanged.
"""

import math
from collections.abc import Hashable, Iterable
from functools import partial
from typing import NamedTuple

from .._base.errors import DuplicateEventError, StateConflictError
from .._base.secret import Secret
from .._base.validation import (
    check_age,
    check_flag,
    check_id,
    check_key,
    check_number,
    check_seconds,
    check_token,
    create_type_error,
)
from .._commit.calls import Wait, Write
from .._entries import transitions
from .._entries.entry import InboxEntry, unwrap_entry, wrap_record
from .._entries.record import STARTED, Record, check_error, check_state
from .._entries.transitions import Token
from .transaction import InboxBatch


class StartResult(NamedTuple):
    """The result of `start_next`. `previous_record` is needed to undo the start."""

    previous_record: Record
    entry: InboxEntry


class EventWrite(Write[InboxBatch, InboxEntry]):
    """A write whose first argument is an event id. See `deferral.py` for its ordering keys."""

    def get_ordering_keys(self) -> list[Hashable]:
        """Return this write's ordering keys. Two writes that share a key take effect in call order."""
        return [("event", self.arguments[0])]


class Erasure(EventWrite):
    """The `Write` that `erase` submits. `Deferrals` orders it after all spooled files."""


class Insertion(EventWrite):
    """A write whose first argument is a record that may be new: `add` or `accept`."""

    sequence_key: Hashable = None  # Shared by the writes of one `accept_many` call.

    def get_ordering_keys(self) -> list[Hashable]:
        """Return the ordering keys for the record's `event_id` and `run_id`, and `sequence_key`."""
        record = self.arguments[0]
        keys = ("event", record.event_id), record.run_id and ("run", record.run_id), self.sequence_key
        return list(filter(None, keys))


def add(entry: object) -> Insertion:
    return Insertion(_apply_add, unwrap_entry(entry))


def _apply_add(batch: InboxBatch, new_record: Record) -> InboxEntry:
    if batch.contains(new_record.event_id):
        raise DuplicateEventError(f"event {new_record.event_id!r} is already stored")
    return _wrap_and_track_start(batch, batch.insert_entry(new_record))


def add_and_erase_entry(record: Record) -> Write[InboxBatch, None]:
    """Return the write that erases `record.event_id`, or stores it as an erased entry if it is new."""
    return Write(_add_and_erase_record, record)


def _add_and_erase_record(batch: InboxBatch, record: Record) -> None:
    if batch.contains(record.event_id):  # The event may have been ingested since the spool barrier.
        _apply_erase(batch, record.event_id)
    else:
        batch.insert_entry(transitions.erase_entry(record, batch.now_us))


def accept(entry: object) -> Insertion:
    return Insertion(_apply_accept, unwrap_entry(entry))


def accept_many(entries: object) -> list[Insertion]:
    if not isinstance(entries, Iterable):
        raise create_type_error("entries", "an iterable of InboxEntry", entries)
    writes = list(map(accept, entries))
    sequence_key = object()
    for write in writes:
        write.sequence_key = sequence_key
    return writes


def _apply_accept(batch: InboxBatch, new_record: Record) -> InboxEntry:
    stored_record = batch.find(new_record.event_id)
    if not stored_record:
        return _wrap_and_track_start(batch, batch.insert_entry(new_record))
    if stored_record.envelope != new_record.envelope and not transitions.is_erased(stored_record):
        batch.conflicting_redeliveries.append((stored_record, new_record))
    return _count_delivery(batch, stored_record, transitions.get_token(new_record))


def accept_spooled_record(record: Record) -> Write[InboxBatch, InboxEntry]:
    """Return the write that accepts a spooled `record`, preserving the `put` order within its run."""
    return Write(_apply_spooled_accept, record)


def _apply_spooled_accept(batch: InboxBatch, new_record: Record) -> InboxEntry:
    if new_record.run_id is not None and not batch.contains(new_record.event_id):
        if previous_id := batch.last_spooled_id_by_run.get(new_record.run_id):
            batch.depends_on[new_record.event_id] = [previous_id]
        batch.last_spooled_id_by_run[new_record.run_id] = new_record.event_id
    return _apply_accept(batch, new_record)


def redelivered(event_id: object, token: object, iat: object, jti: object) -> Write[InboxBatch, InboxEntry]:
    checked_id = check_id("event_id", event_id)
    new_token = _create_checked_token("" if token is None else token, iat, jti)
    return EventWrite(_apply_redelivery, checked_id, None if token is None else new_token)


def _apply_redelivery(batch: InboxBatch, event_id: str, token: Token | None) -> InboxEntry:
    return _count_delivery(batch, batch.require_record(event_id), token)


def _count_delivery(batch: InboxBatch, stored_record: Record, token: Token | None) -> InboxEntry:
    event_id = stored_record.event_id
    is_restartable = event_id in batch.schedule.leases or batch.manual_starts.get(event_id) != "application"
    updated_record = transitions.count_delivery(stored_record, token, is_restartable)
    if transitions.is_parked(stored_record):
        batch.redelivered_parked_ids.append(event_id)
    return wrap_record(batch.replace_entry(stored_record, updated_record))


def replace_token(
    event_id: object, token: object, iat: object, jti: object, replaces: object
) -> Write[InboxBatch, InboxEntry]:
    checked_id = check_id("event_id", event_id)
    new_token = _create_checked_token(token, iat, jti)
    expected_token = None if replaces is None else Secret(check_token("replaces", replaces, math.inf))
    return EventWrite(_apply_replace_token, checked_id, new_token, expected_token)


def _apply_replace_token(
    batch: InboxBatch, event_id: str, token: Token, expected_token: Secret | None
) -> InboxEntry:
    stored_record = batch.require_record(event_id)
    if transitions.is_erased(stored_record) or (
        expected_token and stored_record.token is not None and Secret(stored_record.token) != expected_token
    ):
        return wrap_record(stored_record)
    return wrap_record(batch.replace_entry(stored_record, transitions.replace_token(stored_record, token)))


def set_state(event_id: object, state: object, expect: object) -> Write[InboxBatch, InboxEntry]:
    checked_id = check_id("event_id", event_id)
    state = check_state("state", state)
    return EventWrite(
        _apply_set_state, checked_id, state, None if expect is None else check_state("expect", expect)
    )


def _apply_set_state(batch: InboxBatch, event_id: str, state: str, expected_state: str | None) -> InboxEntry:
    stored_record = _require_state(batch, event_id, expected_state)
    return _wrap_and_track_start(
        batch,
        batch.replace_entry(stored_record, transitions.change_state(stored_record, state, batch.now_us)),
    )


def start_next(timeout: object, one_per_run: object) -> Wait[InboxBatch, StartResult]:
    timeout_s = None if timeout is None else check_seconds("timeout", timeout)
    is_one_per_run = check_flag("one_per_run", one_per_run)
    return Wait(
        _apply_start_next, is_one_per_run, group=is_one_per_run, timeout=timeout_s, undo=_undo_start_next
    )


def _apply_start_next(batch: InboxBatch, one_per_run: bool) -> StartResult | None:
    if record := batch.find_next_startable(partial(batch.schedule.peek_by_sort_key, one_per_run=one_per_run)):
        return StartResult(
            record, _wrap_and_track_start(batch, batch.start_entry(record, one_per_run=one_per_run))
        )
    batch.mark_all_keys_read()
    return None


def _undo_start_next(batch: InboxBatch, start_result: StartResult) -> None:
    """Revert a `start_result` that no caller received, unless its entry has been started again since."""
    stored_record = batch.find_with_known_envelope(start_result.previous_record)
    if (
        stored_record
        and stored_record.state == STARTED
        and stored_record.updated_us == unwrap_entry(start_result.entry).updated_us
    ):
        batch.replace_entry(
            stored_record, transitions.undo_start(stored_record, start_result.previous_record)
        )


def fail(event_id: object, error: object, retry_in: object) -> Write[InboxBatch, InboxEntry]:
    checked_id = check_id("event_id", event_id)
    error_text = check_error("error", error)
    return EventWrite(
        _apply_fail, checked_id, error_text, None if retry_in is None else check_age("retry_in", retry_in)
    )


def _apply_fail(batch: InboxBatch, event_id: str, error: str, retry_in_us: int | None) -> InboxEntry:
    stored_record = _require_state(batch, event_id, STARTED)
    return wrap_record(
        batch.replace_entry(
            stored_record, transitions.count_failure(stored_record, error, retry_in_us, batch.now_us)
        )
    )


def erase(event_id: object) -> Write[InboxBatch, InboxEntry]:
    return Erasure(_apply_erase, check_id("event_id", event_id))


def _apply_erase(batch: InboxBatch, event_id: str) -> InboxEntry:
    return wrap_record(batch.erase_entry(batch.require_metadata(event_id)))


def _wrap_and_track_start(batch: InboxBatch, record: Record) -> InboxEntry:
    """Return `record` as an `InboxEntry`, and add it to `batch.manual_starts` if it is `started`.

    The application set `record.state`, so it may be processing the entry without a lease. Admin commands
    check `manual_starts` to detect such entries.
    """
    if record.state == STARTED:
        batch.manual_starts[record.event_id] = "application"
    return wrap_record(record)


def _require_state(batch: InboxBatch, event_id: str, expected_state: str | None) -> Record:
    stored_record = batch.require_record(event_id)
    if expected_state and stored_record.state != expected_state:
        raise StateConflictError(f"event {event_id!r} is {stored_record.state}, not {expected_state}")
    return stored_record


def _create_checked_token(token: object, iat: object, jti: object) -> Token:
    return Token(
        Secret(check_token("token", token)),
        None if iat is None else check_number("iat", iat),
        None if jti is None else check_key("jti", jti),
    )
