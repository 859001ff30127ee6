"""Logs redeliveries with a conflicting envelope or of a parked event, which a sender may expect to run."""

import json
from collections.abc import Iterable
from contextlib import suppress
from logging import INFO, WARNING

from .._base.log import log
from .._entries.record import Record

_WARNING_INTERVAL_US = 60 * 10**6
_MAX_LISTED_KEYS = 10
_MAX_KEY_LENGTH = 40
_MAX_DECODED_BYTES = 2**20  # Decoding a larger envelope could stall the writer or exhaust memory.


class ConflictLogger:
    """Counts the redeliveries whose envelopes differ from the stored ones, and logs them once a minute."""

    def __init__(self) -> None:
        self.unlogged_count = 0
        self._last_event_id = ""
        self._differing_keys: set[str] = set()
        self._last_logged_us = -_WARNING_INTERVAL_US

    def compare_envelopes(self, stored_record: Record, redelivered_record: Record) -> None:
        """Count `redelivered_record` as a conflict, unless both envelopes decode to equal values."""
        differing_keys = _find_differing_keys(stored_record.envelope, redelivered_record.envelope)
        if differing_keys is None or differing_keys:
            self.unlogged_count += 1
            self._last_event_id = stored_record.event_id
            if differing_keys and len(self._differing_keys) <= _MAX_LISTED_KEYS:
                self._differing_keys.update(key[:_MAX_KEY_LENGTH] for key in differing_keys)

    def log_conflicts_if_due(self, now_us: int) -> None:
        """Log `unlogged_count` and the differing top-level keys, but never their values."""
        if abs(now_us - self._last_logged_us) < _WARNING_INTERVAL_US:
            return
        keys = sorted(self._differing_keys)
        keys_text = ", ".join(map(repr, keys[:_MAX_LISTED_KEYS])) + ", ..." * (len(keys) > _MAX_LISTED_KEYS)
        log(
            WARNING,
            "event %r was redelivered with an envelope that differs in %s. The stored envelope is kept. A "
            "difference is expected in delivery metadata, such as a trace header. Otherwise check that "
            "distinct events have distinct ids. Conflicting redeliveries since the last warning: %d",
            self._last_event_id,
            keys_text or "its bytes",
            self.unlogged_count,
            event_id=self._last_event_id,
        )
        self.unlogged_count = 0
        self._differing_keys = set()
        self._last_logged_us = now_us

    def log_remaining_conflicts(self) -> None:
        """Log `unlogged_count` at close. The level is INFO, because warnings are limited to one a minute."""
        if self.unlogged_count:
            log(INFO, "conflicting redeliveries since the last warning: %d", self.unlogged_count)


def _find_differing_keys(stored_envelope: bytes, new_envelope: bytes) -> set[str] | None:
    """Return the top-level keys that differ, or `None` if an envelope is too large or undecodable."""
    if max(len(stored_envelope), len(new_envelope)) <= _MAX_DECODED_BYTES:
        with suppress(ValueError, RecursionError, MemoryError):  # Python's limits may have been lowered.
            stored_members = json.loads(stored_envelope)
            new_members = json.loads(new_envelope)
            return {
                key
                for key in stored_members | new_members
                if key not in stored_members
                or key not in new_members
                or stored_members[key] != new_members[key]
            }
    return None


def log_parked_redeliveries(event_ids: Iterable[str]) -> None:
    """Log a warning for each of `event_ids`: an operator who resends a parked event expects it to run."""
    for event_id in event_ids:
        template = (
            "event %r was redelivered, which only increments `deliveries`. "
            "The event stays parked until it is retried"
        )
        log(WARNING, template, event_id, event_id=event_id)
