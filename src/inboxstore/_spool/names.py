"""Spooled file names. A name contains the start time of its `put`, a run key and an event key."""

import itertools
import re
import secrets
from collections.abc import Iterable

from .._layout.names import TEMPORARY_PREFIX
from .._storage.closed_index import get_id_hash
from .._storage.names import hash_event_id

_EVENT_KEY_PATTERN = re.compile(r"-id([0-9a-f]{32})[-.]")
NO_RUN_KEY = "0" * 16

_put_counter = itertools.count()  # Orders the `put` calls of one process within one clock tick.


def create_spooled_name(started_ns: int, event_key: str, run_key: str) -> str:
    """Return a unique name that sorts after the names from every `put` started before `started_ns`."""
    return (
        f"{started_ns:020d}-{next(_put_counter):012d}-{secrets.token_hex(8)}-run{run_key}-id{event_key}.json"
    )


def get_event_key_of_row(row: bytes) -> str:
    """Return the event key (see `compute_event_key`) of the closed entry `row`."""
    return get_id_hash(row)[:16].hex()


def compute_event_key(event_id: str) -> str:
    """Return the hash of `event_id` that follows `-id` in the name of a spooled file."""
    return hash_event_id(event_id)[:16].hex()


def parse_event_key(name: str) -> str | None:
    """Return the event key in `name`, or `None`. Names of format 3 have no event key."""
    match = _EVENT_KEY_PATTERN.search(name)
    return match[1] if match else None


def compute_run_key(run_id: str | None) -> str:
    """Return the hash of `run_id` that follows `-run` in the name of a spooled file."""
    return NO_RUN_KEY if run_id is None else hash_event_id(run_id)[:8].hex()


def parse_run_key(name: str) -> str | None:
    """Return the run key in `name`, or `None` for a name from before 5.0.0, which has no run key."""
    # The name ends in `-run<16 digits>-id<32 digits>.json`. A regex would double the cost of a listing.
    return name[-56:-40] if name[-60:-56] == "-run" else None


def has_timestamp(name: str) -> bool:
    """Return whether `name` starts with a timestamp, like every name from `create_spooled_name`."""
    return name[0].isdigit()


def is_spooled(name: str) -> bool:
    """Return whether `name` is the name of a spooled file.

    Returns `False` for temporary files, quarantined files (whose names end in `~`), and hidden files without
    an event key, such as `.DS_Store`.
    """
    if name[0] == "." and (name.startswith(TEMPORARY_PREFIX) or not parse_event_key(name)):
        return False
    return name[-1] != "~"


def select_gapless_names(first_listing: Iterable[str], second_listing: Iterable[str]) -> list[str]:
    """Return the sorted names of `second_listing` whose predecessors are guaranteed to be listed too.

    A listing can omit a file that is created concurrently, and still contain a later file. But
    `second_listing` contains every `put` that returned before any `put` in `first_listing` started. A name
    without a timestamp is not from a `put`, and is always returned.
    """
    last_name = max(filter(has_timestamp, first_listing), default="")
    return sorted(name for name in second_listing if name <= last_name or not has_timestamp(name))
