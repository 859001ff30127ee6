"""Sorted sets whose insertions and deletions stay fast at large sizes."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain
from typing import Any

_BUCKET_SIZE = 128


class SortedSet[Key: tuple[Any, ...] | bytes]:
    """A sorted set of keys, stored in buckets of at most `_BUCKET_SIZE` keys.

    In a single list, each insertion or deletion would move all later keys. With `get_rank`, the keys are
    ordered by their rank, `get_rank(key)`, which must be unique.
    """

    __slots__ = ("_boundaries", "_buckets", "_get_rank", "size")

    def __init__(self, sorted_keys: Iterable[Key] = (), get_rank: Callable[[Key], Any] | None = None) -> None:
        # A bucket is a tuple until it is changed. See `freeze` for the reason.
        self._buckets: list[Any] = (
            list(batched(sorted_keys, _BUCKET_SIZE, strict=False)) if sorted_keys else []
        )
        self.size = sum(map(len, self._buckets))
        self._get_rank = get_rank
        # The lower bound of the ranks in each bucket except the first. A boundary remains after its key is
        # removed.
        self._boundaries: list[Any] = [
            get_rank(bucket[0]) if get_rank else bucket[0] for bucket in self._buckets[1:]
        ]
        self._buckets = self._buckets or [[]]

    def add(self, key: Key) -> None:
        """Insert `key`, which must not be in the set."""
        get_rank = self._get_rank
        bucket_index, bucket = len(self._boundaries), self._buckets[-1]
        rank: Any = get_rank(key) if get_rank else key
        # Keys are often added in ascending order, so appending is the fast path.
        is_last = not bucket or (get_rank(bucket[-1]) if get_rank else bucket[-1]) < rank
        if not is_last:
            bucket_index = bisect_right(self._boundaries, rank)
            bucket = self._buckets[bucket_index]
        if type(bucket) is tuple:
            bucket = self._buckets[bucket_index] = list(bucket)
        if is_last:
            bucket.append(key)
        else:
            bucket.insert(bisect_left(bucket, rank, key=get_rank), key)
        self.size += 1
        if len(bucket) > _BUCKET_SIZE:
            middle_index = len(bucket) // 2
            self._buckets[bucket_index : bucket_index + 1] = bucket[:middle_index], bucket[middle_index:]
            self._boundaries.insert(
                bucket_index, get_rank(bucket[middle_index]) if get_rank else bucket[middle_index]
            )

    def remove(self, key: Key) -> None:
        """Delete `key`, which must be in the set."""
        rank = self._get_rank(key) if self._get_rank else key
        bucket_index = bisect_right(self._boundaries, rank)
        bucket = self._buckets[bucket_index]
        if type(bucket) is tuple:
            bucket = self._buckets[bucket_index] = list(bucket)
        del bucket[bisect_left(bucket, rank, key=self._get_rank)]
        self.size -= 1
        if not bucket and self._boundaries:
            del self._buckets[bucket_index], self._boundaries[min(bucket_index, len(self._boundaries) - 1)]

    def freeze(self) -> None:
        """Convert the buckets to tuples, which the garbage collector stops tracking, unlike lists."""
        self._buckets = list(map(tuple, self._buckets))

    def get_min(self) -> Key | None:
        """Return the minimum key, or `None` if the set is empty."""
        return self._buckets[0][0] if self.size else None

    def find(self, rank: Any) -> Key | None:
        """Return the key whose rank is `rank`, or `None`. The set must have a `get_rank` function."""
        assert self._get_rank
        bucket = self._buckets[bisect_right(self._boundaries, rank)]
        key_index = bisect_left(bucket, rank, key=self._get_rank)
        return (
            bucket[key_index]
            if key_index < len(bucket) and self._get_rank(bucket[key_index]) == rank
            else None
        )

    def iter_range(self, min_rank: Any, end_rank: Any) -> Iterator[Key]:
        """Yield the keys whose ranks are at least `min_rank` and below `end_rank`, in order."""

        def slice_bucket(bucket_index: int) -> Any:
            bucket, get_rank = self._buckets[bucket_index], self._get_rank
            return bucket[
                bisect_left(bucket, min_rank, key=get_rank) : bisect_left(bucket, end_rank, key=get_rank)
            ]

        bucket_indexes = range(
            bisect_right(self._boundaries, min_rank), bisect_right(self._boundaries, end_rank) + 1
        )
        return chain.from_iterable(map(slice_bucket, bucket_indexes))

    def __iter__(self) -> Iterator[Key]:
        return chain.from_iterable(self._buckets)


class SortedGroups[Key: tuple[Any, ...] | bytes]:
    """A sorted set for each group name.

    Most groups have one key, which is stored without a `SortedSet` to save memory.
    """

    def __init__(self) -> None:
        self._groups: dict[str, Key | SortedSet[Key]] = {}

    def add(self, name: str, key: Key) -> None:
        """Insert `key`, which must not be in the group `name`."""
        group = self._groups.setdefault(name, key)
        if group is not key:
            if not isinstance(group, SortedSet):
                existing_key = group
                group = SortedSet()
                group.add(existing_key)
                self._groups[name] = group
            group.add(key)

    def remove(self, name: str, key: Key) -> None:
        """Delete `key`, which must be in the group `name`."""
        group = self._groups[name]
        if isinstance(group, SortedSet) and group.size > 1:
            group.remove(key)
        else:
            del self._groups[name]

    def get_min(self, name: str) -> Key | None:
        """Return the minimum key of the group `name`, or `None` if the group is empty."""
        group = self._groups.get(name)
        return group.get_min() if isinstance(group, SortedSet) else group

    def count_members(self, name: str) -> int:
        """Return the number of keys in the group `name`."""
        group = self._groups.get(name)
        return group.size if isinstance(group, SortedSet) else int(group is not None)

    def get_members(self, name: str) -> Iterable[Key]:
        """Return the keys of the group `name`, in order."""
        group = self._groups.get(name)
        return group if isinstance(group, SortedSet) else [group] if group else []
