"""Parses and builds Windows security descriptors (a file's owner and access list), with no I/O."""

import functools
import struct
from typing import NamedTuple

SYSTEM, ADMINISTRATORS, EVERYONE = "S-1-5-18", "S-1-5-32-544", "S-1-1-0"
_OWNER_PLACEHOLDER_SIDS = {"S-1-3-0", "S-1-3-4"}  # CREATOR OWNER and OWNER RIGHTS.
_SERVICE_ACCOUNT_SIDS = {"S-1-5-19", "S-1-5-20"}  # LOCAL SERVICE and NETWORK SERVICE.
_VIRTUAL_ACCOUNT_PREFIXES = "S-1-5-80-", "S-1-5-82-"
_ALL_SERVICES_SID = "S-1-5-80-0"
_FIRST_USER_RID = 1000

# The allow ACE types, plain (0) and conditional (9), which contain an access mask followed by a SID.
_ALLOW_ACE_TYPES = {0, 9}
_DENY_ACE_TYPES = {1, 6, 10, 12}


class Access(NamedTuple):
    """The owner of a file, and the SIDs that are granted any access to it.

    `granted_sids` excludes `SYSTEM`, `ADMINISTRATORS` and `_OWNER_PLACEHOLDER_SIDS`.
    """

    owner_sid: str
    granted_sids: tuple[str, ...]


def create_private_sddl(user_sid: str, *, is_directory: bool) -> str:
    """Return the SDDL for a file that `user_sid` owns and that inherits no permissions.

    Only `user_sid`, `SYSTEM` and `ADMINISTRATORS` are granted access.
    """
    inheritance_flags = "OICI" if is_directory else ""
    allowed_sids = dict.fromkeys((user_sid, SYSTEM, ADMINISTRATORS))
    return f"O:{user_sid}D:P" + "".join(f"(A;{inheritance_flags};FA;;;{sid})" for sid in allowed_sids)


def is_account(sid: str) -> bool:
    """Return whether `sid` is an account that a service can run as. Built-in Windows groups are excluded."""
    is_user = sid.startswith("S-1-5-21-") and int(sid.rpartition("-")[2]) >= _FIRST_USER_RID
    return (
        is_user
        or sid in _SERVICE_ACCOUNT_SIDS
        or (sid.startswith(_VIRTUAL_ACCOUNT_PREFIXES) and sid != _ALL_SERVICES_SID)
    )


def parse_sid(data: bytes, offset: int) -> str:
    revision, subauthority_count = data[offset], data[offset + 1]
    authority = int.from_bytes(data[offset + 2 : offset + 8], "big")
    return "-".join(
        map(str, ("S", revision, authority, *struct.unpack_from(f"<{subauthority_count}I", data, offset + 8)))
    )


# A small cache suffices, since a store's files have few distinct security descriptors.
@functools.lru_cache(64)
def parse_descriptor(descriptor: bytes) -> Access:
    """Parse the self-relative security descriptor `descriptor`.

    A missing owner, a missing DACL or an unknown ACE type is treated as the SID `EVERYONE`.
    """
    owner_offset, _, _, dacl_offset = struct.unpack_from("<4I", descriptor, 4)
    owner_sid = parse_sid(descriptor, owner_offset) if owner_offset else EVERYONE
    if not dacl_offset:
        return Access(owner_sid, (EVERYONE,))
    (ace_count,) = struct.unpack_from("<H", descriptor, dacl_offset + 4)
    ace_offset = dacl_offset + 8
    granted_sids = set()
    for _ in range(ace_count):
        ace_type, _, ace_size = struct.unpack_from("<BBH", descriptor, ace_offset)
        if ace_type not in _DENY_ACE_TYPES:
            granted_sids.add(
                parse_sid(descriptor, ace_offset + 8) if ace_type in _ALLOW_ACE_TYPES else EVERYONE
            )
        ace_offset += ace_size
    return Access(owner_sid, tuple(sorted(granted_sids - {SYSTEM, ADMINISTRATORS} - _OWNER_PLACEHOLDER_SIDS)))
