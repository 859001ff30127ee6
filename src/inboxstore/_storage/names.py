"""The names of entry files."""

import hashlib
import re

from .._base.validation import UUID_PATTERN

# The TypeScript store preserves the case of a UUID in a file name.
FILE_NAME_PATTERN = re.compile(rf"entry-({UUID_PATTERN.pattern}|[0-9a-fA-F]{{64}})\.json")
CANONICAL_FILE_NAME_PATTERN = re.compile(FILE_NAME_PATTERN.pattern.replace("A-F", ""))


def get_entry_file_name(event_id: str) -> str:
    if UUID_PATTERN.fullmatch(event_id):
        return f"entry-{event_id}.json"
    return f"entry-{hash_event_id(event_id).hex()}.json"


def hash_event_id(event_id: str) -> bytes:
    return hashlib.sha256(event_id.encode("utf-8", "surrogatepass")).digest()
