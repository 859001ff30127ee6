"""The closed index: one short byte string (a row) per closed entry, regardless of the entry's size.

A row contains only the fields that lookup, ordering, counting and pruning need. Instead of the event id, a
row contains the key that the file name encodes. Each of the four sort orders compares a suffix of the row:

    fingerprint, size    From the `FileVersion` of the entry file.
    is_erased, type      `type` is a one-byte hash, so that a filter can skip most files without reading them.
    time, arrival        Start of the suffix for `by_age`.
    run                  Start of the suffix for `_by_run`. A hash of `run_id`, or zeros.
    seq, arrival         Start of the suffix for `by_sort_key`. Both have a variable length.
    key                  The suffix for `by_key`, which is used for lookups.
"""

import hashlib
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, filterfalse, pairwise, starmap
from operator import eq, itemgetter, methodcaller

from .._base.sorted_set import SortedSet
from .._base.validation import UUID_PATTERN
from .._entries.record import Record
from .._entries.transitions import ERASED_ENVELOPE, is_erased
from .._fs.system import FileVersion
from .names import hash_event_id

_ROW_HEADER = struct.Struct(">qI?BQQ8s")
_SIZE_OFFSET = 8
_IS_ERASED_OFFSET = 12
_TYPE_OFFSET = 13
_TIME_OFFSET = 14
_ARRIVAL_OFFSET = 22
_RUN_OFFSET = 30
_SEQ_OFFSET = 38
_KEY_LENGTH = 32
_UUID_PADDING = bytes(16)
_NO_RUN_HASH = bytes(8)
_NO_FINGERPRINT = -1  # No file has this fingerprint, because `hash` never returns -1.
_NO_SEQ = b"\xff\xff"
_LENGTH_BIAS = 0x8000
_TIME_BIAS = 2**63
_MAX_FILE_SIZE = 2**32 - 1
_MAX_ARRIVAL = 2**64 - 1
_SORT_KEY_UPPER_BOUND = b"\xff" * 3  # Compares greater than every encoded `seq` and `arrival`.

MIN_ROW_LENGTH = _SEQ_OFFSET + 2 + 3 + _KEY_LENGTH

get_row_key = itemgetter(slice(-_KEY_LENGTH, None))
_get_age_suffix = itemgetter(slice(_TIME_OFFSET, None))
_get_run_suffix = itemgetter(slice(_RUN_OFFSET, None))
_get_sort_key_suffix = itemgetter(slice(_SEQ_OFFSET, None))


class ClosedIndex:
    """The rows of the closed entries, sorted by age, by sort key, by key and by run."""

    def __init__(self, rows: list[bytes]) -> None:
        self.by_age = SortedSet(
            _sort_rows(rows, _get_age_suffix, slice(_TIME_OFFSET, _RUN_OFFSET)), _get_age_suffix
        )
        self.by_sort_key = SortedSet(
            _sort_rows(rows, _get_sort_key_suffix, slice(_SEQ_OFFSET, -_KEY_LENGTH)), _get_sort_key_suffix
        )
        self.by_key = SortedSet(_sort_rows_by_hash(rows, get_row_key, -_KEY_LENGTH), get_row_key)
        rows_with_run = filterfalse(methodcaller("startswith", _NO_RUN_HASH, _RUN_OFFSET), rows)
        self._by_run = SortedSet(
            _sort_rows_by_hash(rows_with_run, _get_run_suffix, _RUN_OFFSET), _get_run_suffix
        )
        self.find = self.by_key.find

    def add(self, row: bytes) -> None:
        """Insert `row`, whose key must not be in the index."""
        self.by_sort_key.add(row)
        self.by_age.add(row)
        self.by_key.add(row)
        if row[_RUN_OFFSET:_SEQ_OFFSET] != _NO_RUN_HASH:
            self._by_run.add(row)

    def remove(self, row: bytes) -> None:
        """Remove `row`, which must be in the index."""
        self.by_sort_key.remove(row)
        self.by_age.remove(row)
        self.by_key.remove(row)
        if row[_RUN_OFFSET:_SEQ_OFFSET] != _NO_RUN_HASH:
            self._by_run.remove(row)

    def freeze(self) -> None:
        """Exclude the rows from garbage collection passes.

        Call `freeze` periodically. Otherwise each full collection traverses every row four times.
        """
        for sorted_rows in self.by_sort_key, self.by_age, self.by_key, self._by_run:
            sorted_rows.freeze()

    def iter_run_rows(self, run_id: str) -> Iterator[bytes]:
        """Yield the rows of `run_id` in sort key order, including those of any run with the same hash."""
        run_hash = hash_run_id(run_id)
        return self._by_run.iter_range(run_hash, run_hash + _SORT_KEY_UPPER_BOUND)

    def iter_rows_until(self, cutoff_us: int, after_row: bytes | None = None) -> Iterator[bytes]:
        """Yield the rows after `after_row` whose timestamp is at most `cutoff_us`, oldest first."""
        upper_bound = max(0, cutoff_us + 1 + _TIME_BIAS).to_bytes(8)
        return self.by_age.iter_range(_get_age_suffix(after_row) + b"\0" if after_row else b"", upper_bound)

    def get_last_arrival(self) -> int:
        """Return the highest `arrival`, or 0 if the index is empty."""
        last_arrival = int.from_bytes(
            max(map(itemgetter(slice(_ARRIVAL_OFFSET, _RUN_OFFSET)), self.by_sort_key), default=b"")
        )
        return (
            last_arrival
            if last_arrival < _MAX_ARRIVAL
            else max(get_seq_and_arrival(row)[1] for row in self.by_sort_key)
        )


def _sort_rows(rows: list[bytes], get_suffix: Callable[[bytes], bytes], prefix_slice: slice) -> list[bytes]:
    """Return `rows` sorted by `get_suffix`.

    Sorting allocates one key per row, which determines the peak memory use while the inbox opens. The shorter
    key `row[prefix_slice]` is therefore tried first, and `get_suffix` is used only if there are ties.
    """
    get_prefix = itemgetter(prefix_slice)
    sorted_rows = sorted(rows, key=get_prefix)
    if any(starmap(eq, pairwise(map(get_prefix, sorted_rows)))):
        sorted_rows.sort(key=get_suffix)
    return sorted_rows


def _sort_rows_by_hash(
    rows: Iterable[bytes], get_suffix: Callable[[bytes], bytes], offset: int
) -> Iterator[bytes]:
    """Yield `rows` sorted by `get_suffix`, whose result starts with the hash at `offset`.

    The rows are bucketed by the first byte of the hash, so that each sort fits in the CPU cache.
    """
    buckets: list[list[bytes]] = [[] for _ in range(256)]
    for row in rows:
        buckets[row[offset]].append(row)
    return chain.from_iterable(sorted(bucket, key=get_suffix) for bucket in buckets if bucket)


def pack_row(record: Record, name: str, file_version: FileVersion | None) -> bytes:
    """Return the row of a closed entry. If `file_version` is `None`, the row is never valid as a hint."""
    file_size, modified_us, _, fingerprint = file_version or (
        len(record.envelope),
        record.updated_us,
        0,
        _NO_FINGERPRINT,
    )
    header = _ROW_HEADER.pack(
        # A row does not store the case of `name`, so it is not a valid hint for an upper-case `name`.
        fingerprint if name.islower() else _NO_FINGERPRINT,
        file_size if file_size < _MAX_FILE_SIZE else _MAX_FILE_SIZE,
        record.envelope == ERASED_ENVELOPE and is_erased(record),
        hash_type(record.type),
        modified_us + _TIME_BIAS,
        record.arrival if record.arrival < _MAX_ARRIVAL else _MAX_ARRIVAL,
        _NO_RUN_HASH if record.run_id is None else hash_run_id(record.run_id),
    )
    encoded_seq = _NO_SEQ if record.seq is None else _encode_sortable_integer(record.seq)
    key = bytes.fromhex(name[6:-5].replace("-", "")).ljust(_KEY_LENGTH, b"\0")
    return b"".join((header, encoded_seq, _encode_sortable_integer(record.arrival), key))


def matches_record(row: bytes, record: Record, name: str) -> bool:
    """Return whether `record` has the run hash, the sort key and the key that are stored in `row`."""
    return row[_RUN_OFFSET:] == pack_row(record, name, None)[_RUN_OFFSET:]


def replace_timestamp(row: bytes, time_us: int) -> bytes:
    """Return a copy of `row` for a file whose modification time was set to `time_us`."""
    _, file_size, is_erased, type_hash, _, arrival, run_hash = _ROW_HEADER.unpack_from(row)
    return (
        _ROW_HEADER.pack(
            _NO_FINGERPRINT, file_size, is_erased, type_hash, time_us + _TIME_BIAS, arrival, run_hash
        )
        + row[_SEQ_OFFSET:]
    )


def compute_key(event_id: str) -> bytes:
    if UUID_PATTERN.fullmatch(event_id):
        return bytes.fromhex(event_id.replace("-", "")) + _UUID_PADDING
    return hash_event_id(event_id)


def split_rows(data: bytes, row_length: int) -> Iterator[tuple[int, bytes]]:
    """Split `data` into rows of `row_length` bytes, and yield `(fingerprint, row)` for each."""
    row_count = len(data) // row_length
    fingerprints = struct.unpack(">" + f"q{row_length - _SIZE_OFFSET}x" * row_count, data)
    return zip(fingerprints, struct.unpack(f"{row_length}s" * row_count, data), strict=True)


def get_file_name(row: bytes) -> str:
    """Return the canonical (lower-case) file name of the entry of `row`."""
    return f"entry-{_get_uuid(row) or get_row_key(row).hex()}.json"


def get_id_hash(row: bytes) -> bytes:
    """Return `hash_event_id(event_id)` for the entry of `row`."""
    uuid = _get_uuid(row)
    return hash_event_id(uuid) if uuid else row[-_KEY_LENGTH:]


def get_seq_and_arrival(row: bytes) -> tuple[float, int]:
    """Return `(seq, arrival)`. If the entry has no `seq`, the first value is `math.inf`."""
    if row.startswith(_NO_SEQ, _SEQ_OFFSET):
        return math.inf, _decode_sortable_integer(row, _SEQ_OFFSET + 2)[0]
    seq, arrival_offset = _decode_sortable_integer(row, _SEQ_OFFSET)
    return seq, _decode_sortable_integer(row, arrival_offset)[0]


def get_time_us(row: bytes) -> int:
    return int.from_bytes(row[_TIME_OFFSET:_ARRIVAL_OFFSET]) - _TIME_BIAS


def get_file_size(row: bytes) -> int:
    return int.from_bytes(row[_SIZE_OFFSET:_IS_ERASED_OFFSET])


def get_filter_fields(row: bytes) -> tuple[bool, int, bytes]:
    """Return `(is_erased, hash_type(type), hash_run_id(run_id))` for the entry of `row`."""
    return bool(row[_IS_ERASED_OFFSET]), row[_TYPE_OFFSET], row[_RUN_OFFSET:_SEQ_OFFSET]


def hash_type(event_type: str) -> int:
    return zlib.crc32(event_type.encode("utf-8", "surrogatepass")) & 0xFF


def hash_run_id(run_id: str) -> bytes:
    return hashlib.blake2s(run_id.encode("utf-8", "surrogatepass"), digest_size=8).digest()


def _get_uuid(row: bytes) -> str | None:
    if not row.endswith(_UUID_PADDING):
        return None
    hex_digits = row[-_KEY_LENGTH : -len(_UUID_PADDING)].hex()
    return f"{hex_digits[:8]}-{hex_digits[8:12]}-{hex_digits[12:16]}-{hex_digits[16:20]}-{hex_digits[20:]}"


def _encode_sortable_integer(number: int) -> bytes:
    """Encode `number` with a sign and length prefix, so that byte order equals numeric order."""
    byte_count = (number.bit_length() + 7) // 8
    if number >= 0:
        return (_LENGTH_BIAS + byte_count).to_bytes(2) + number.to_bytes(byte_count)
    return (_LENGTH_BIAS - byte_count).to_bytes(2) + (number + (1 << 8 * byte_count)).to_bytes(byte_count)


def _decode_sortable_integer(row: bytes, offset: int) -> tuple[int, int]:
    """Decode the result of `_encode_sortable_integer` at `offset`. Return `(number, end_offset)`."""
    signed_length = int.from_bytes(row[offset : offset + 2]) - _LENGTH_BIAS
    end_offset = offset + 2 + abs(signed_length)
    number = int.from_bytes(row[offset + 2 : end_offset])
    return number if signed_length >= 0 else number - (1 << 8 * -signed_length), end_offset
