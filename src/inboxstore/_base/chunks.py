"""Splits long-running work into chunks."""

import math
from collections.abc import Callable, Iterable, Iterator

from .real_time import monotonic

MAX_CHUNK_BYTES = 8 * 2**20
_TIME_SLICE_S = 0.01
_TARGET_CHUNK_S = 0.02
_MIN_SCALE = 1 / 8  # Each chunk has its own fsyncs, so a smaller scale would reduce throughput too much.


def split_into_chunks[T](
    items: Iterable[T], max_count: int, get_size: Callable[[T], int]
) -> Iterator[list[T]]:
    """Yield `items` in lists of at most `max_count`, like `itertools.batched`.

    A chunk also ends with the item at which the sum of `get_size` reaches `MAX_CHUNK_BYTES`.
    """
    chunk: list[T] = []
    byte_count = 0
    for item in items:
        chunk.append(item)
        byte_count += get_size(item)
        if len(chunk) >= max_count or byte_count >= MAX_CHUNK_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    if chunk:
        yield chunk


def apply_in_time_slices[T](items: Iterable[T], action: Callable[[T], object]) -> Iterator[None]:
    """Apply `action` to each of `items`, yielding every `_TIME_SLICE_S`.

    Use this function when the duration of `action` is unknown.
    """
    deadline = monotonic() + _TIME_SLICE_S
    for item in items:
        if monotonic() >= deadline:
            yield None
            deadline = monotonic() + _TIME_SLICE_S
        action(item)


class ChunkSizer:
    """Scales the size limits of a job's chunks, so that each chunk takes about `_TARGET_CHUNK_S`."""

    def __init__(self) -> None:
        self._scale = _MIN_SCALE

    def scale_limit(self, max_count: int) -> int:
        """Return the limit for the next chunk, which is at most `max_count`."""
        return math.ceil(max_count * self._scale)

    def record_full_chunk(self, duration_s: float) -> None:
        """Adjust `_scale` to the `duration_s` of a chunk that reached a size limit.

        Do not call this method for a smaller chunk, whose duration does not depend on the limits.
        """
        scale_factor = _TARGET_CHUNK_S / max(duration_s, _TARGET_CHUNK_S / 2)
        self._scale = min(max(self._scale * scale_factor, _MIN_SCALE), 1)
