"""Resolves the event keys of format 3 files in `incoming/`, whose names contain no event key."""

from collections.abc import Collection, Iterable
from contextlib import closing
from pathlib import Path

from .._base.errors import UnsafePathError
from .._base.json_bytes import DecodeError, NewerFormatError
from .._fs import system
from .._fs.directory import Directory
from .._layout.names import TEMPORARY_PREFIX
from .._storage.codec import decode_spooled_file, parse_leading_id
from .names import compute_event_key, parse_event_key


class EventKeyCache:
    """Resolves the event keys of spooled files. Caches the keys that must be read from file content."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._keys_by_name: dict[str, str] = {}

    def get_keys(self, names: Iterable[str]) -> dict[str, str]:
        """Map each of `names` to its event key, omitting the files whose event id cannot be read."""
        name_key_pairs = (
            (name, parse_event_key(name) or self._keys_by_name.get(name) or self._read_event_key(name))
            for name in names
        )
        return {name: key for name, key in name_key_pairs if key}

    def retain_keys(self, names: Collection[str]) -> None:
        """Evict the keys of all files except `names`."""
        if self._keys_by_name:
            self._keys_by_name = {
                name: self._keys_by_name[name] for name in names if name in self._keys_by_name
            }

    def _read_event_key(self, name: str) -> str | None:
        try:
            with closing(Directory(self._path, is_read_only=True)) as incoming_directory:
                event_id = incoming_directory.parse_file(name, _decode_event_id)
        except (DecodeError, NewerFormatError, UnsafePathError, OSError, MemoryError) as error:
            if system.is_out_of_descriptors(error):  # Descriptor exhaustion is not specific to the file.
                raise
            return None
        return self._keys_by_name.setdefault(name, compute_event_key(event_id)) if event_id else None


def _decode_event_id(name: str, data: bytes, modified_us: int) -> str | None:
    is_temporary = name.startswith(TEMPORARY_PREFIX)  # A temporary file may be truncated.
    return parse_leading_id(data) if is_temporary else decode_spooled_file(name, data, modified_us).event_id
