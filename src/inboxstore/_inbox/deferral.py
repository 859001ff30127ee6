"""Defers the direct writes that must be ordered after a `put`, without delaying unrelated calls.

An `Erasure` is deferred until every spooled file is ingested, and the `Insertion` of a new entry until the
spooled files of its run are ingested. A later write that shares an ordering key with a deferred write is also
deferred, so calls on the same event or run keep their order.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import nullcontext

from .._base.errors import UnsafePathError, copy_with_message, get_error_reason
from .._commit.calls import Barrier, DeferredWrites, JobGenerator, Write, copy_error
from .._scheduler.schedule import Schedule
from .._spool.consumer import SpoolConsumer, SpoolPosition
from .._spool.names import compute_run_key
from .._spool.pending_files import AWAITING_DISK, PendingFiles
from .._spool.spool_directory import SpoolDirectory
from .._storage.index import IndexItem
from .operations import Erasure, EventWrite, Insertion
from .spool_erasure import erase_pending_files, log_skipped_files
from .transaction import InboxBatch

type _AnyWrite = Write[InboxBatch, object]
type _ErrorsByWrite = dict[_AnyWrite, Exception]


class Deferrals:
    """Tracks the groups of deferred writes. Only the writer thread may use it."""

    def __init__(
        self,
        spool: SpoolDirectory,
        spool_consumer: SpoolConsumer,
        schedule: Schedule,
        locate_entry: Callable[[str], IndexItem | None],
    ) -> None:
        self._spool = spool
        self._spool_consumer = spool_consumer
        self._schedule = schedule
        self._locate_entry = locate_entry
        # `_group_count` is also the number of the most recent group of deferred writes.
        self._group_count = 0
        self._unfinished_groups: set[int] = set()
        self._last_group_by_key: dict[Hashable, int] = {}

    def defer_writes(self, writes: Sequence[_AnyWrite]) -> DeferredWrites | None:
        """Return the job for the `writes` that must be deferred, or `None` if all can run immediately."""
        spool_dependent_writes, position = self._find_spool_dependent_writes(writes)
        if not (spool_dependent_writes or self._unfinished_groups):
            return None
        deferred_writes: list[_AnyWrite] = []
        deferred_keys: set[Hashable] = set()
        predecessor_groups: set[int] = set()
        for write in writes:
            if isinstance(write, EventWrite):
                write_keys = write.get_ordering_keys()
                conflicting_groups = {
                    self._last_group_by_key[key] for key in write_keys if key in self._last_group_by_key
                }
                if (
                    write in spool_dependent_writes
                    or conflicting_groups
                    or not deferred_keys.isdisjoint(write_keys)
                ):
                    deferred_writes.append(write)
                    deferred_keys.update(write_keys)
                    predecessor_groups |= conflicting_groups
            # A read that follows a cancelled write submits a `Barrier`, and must observe the write's result.
            elif (
                isinstance(write, Barrier)
                and not write.retry_until_written
                and (deferred_writes or self._unfinished_groups)
            ):
                deferred_writes.append(write)
                predecessor_groups |= self._unfinished_groups
        if not deferred_writes:
            return None
        return DeferredWrites(
            self._run_group(
                deferred_writes, spool_dependent_writes, position, deferred_keys, predecessor_groups
            ),
            deferred_writes,
        )

    def wait_for_deferred_writes(self) -> JobGenerator[None]:
        """Yield until every group that is currently in `_unfinished_groups` has finished."""
        return self._wait_for_groups(self._unfinished_groups.copy())

    def _wait_for_groups(self, group_numbers: Iterable[int]) -> JobGenerator[None]:
        for group_number in group_numbers:
            while group_number in self._unfinished_groups:
                yield None

    def _find_spool_dependent_writes(
        self, writes: Sequence[_AnyWrite]
    ) -> tuple[set[_AnyWrite], SpoolPosition | None]:
        """Return the `writes` that must wait for ingestion, and the `SpoolPosition` to ingest up to.

        No system call is made unless `writes` contains an `Erasure`, or an `Insertion` with a `run_id`.
        """
        candidate_writes = [
            write
            for write in writes
            if type(write) is Erasure or (type(write) is Insertion and write.arguments[0].run_id is not None)
        ]
        try:
            listing = self._spool.list_files() if candidate_writes else None
        except OSError, UnsafePathError:
            # `_run_group` lists `incoming/` again, and fails the deferred writes if that listing fails too.
            return {
                write for write in candidate_writes if type(write) is Erasure or self._is_new_entry(write)
            }, None
        if not (listing and listing.names):
            return set(), None
        run_keys = self._spool_consumer.find_run_keys(listing.names)
        spool_dependent_writes: set[_AnyWrite] = {
            write
            for write in candidate_writes
            if type(write) is Erasure
            or ((None in run_keys or _get_run_key(write) in run_keys) and self._is_new_entry(write))
        }
        if not spool_dependent_writes:
            return set(), None
        has_erasure = any(type(write) is Erasure for write in spool_dependent_writes)
        required_run_keys = None if has_erasure else set(map(_get_run_key, spool_dependent_writes))
        return spool_dependent_writes, self._spool_consumer.mark_position(listing, required_run_keys)

    def _run_group(
        self,
        writes: list[_AnyWrite],
        spool_dependent_writes: set[_AnyWrite],
        position: SpoolPosition | None,
        ordering_keys: set[Hashable],
        predecessor_groups: set[int],
    ) -> JobGenerator[None]:
        self._group_count = group_number = self._group_count + 1
        self._unfinished_groups.add(group_number)
        self._last_group_by_key |= dict.fromkeys(ordering_keys, group_number)
        erased_ids = {write.arguments[0] for write in writes if type(write) is Erasure}
        try:
            with (
                self._schedule.suspend_for_erase(lambda record: record.event_id in erased_ids)
                if erased_ids
                else nullcontext()
            ):
                yield None  # Run the non-deferred writes first: some were submitted before `writes`.
                yield from self._wait_for_groups(predecessor_groups)
                errors = (
                    (yield from self._ingest_preceding_files(spool_dependent_writes, position))
                    if spool_dependent_writes
                    else {}
                )
                for write, error in errors.items():
                    write.error = error
                if runnable_writes := [
                    write for write in writes if write not in errors and not isinstance(write, Barrier)
                ]:
                    yield runnable_writes
        finally:
            self._unfinished_groups.remove(group_number)
            for key in ordering_keys:
                if self._last_group_by_key.get(key) == group_number:
                    del self._last_group_by_key[key]

    def _ingest_preceding_files(
        self, writes: set[_AnyWrite], position: SpoolPosition | None
    ) -> JobGenerator[_ErrorsByWrite]:
        """Ingest the spooled files up to `position`. Return an error for each of `writes` that must fail."""
        erasures = [write for write in writes if type(write) is Erasure]
        insertions = [write for write in writes if type(write) is Insertion]
        erased_ids = {write.arguments[0] for write in erasures}
        try:
            pending_files = yield from self._spool_consumer.ingest_files(position)
            errors_by_id = yield from erase_pending_files(self._spool, pending_files, erased_ids)
        except (OSError, UnsafePathError) as error:
            return dict.fromkeys(writes, copy_error(error))
        if erasures:
            log_skipped_files(self._spool, pending_files, erased_ids)
        errors = {
            write: errors_by_id[write.arguments[0]]
            for write in erasures
            if write.arguments[0] in errors_by_id
        }
        return self._find_insertion_errors(insertions, pending_files) | errors

    def _find_insertion_errors(
        self, insertions: Collection[_AnyWrite], pending_files: PendingFiles
    ) -> _ErrorsByWrite:
        """Return an error for each new entry in `insertions` that must follow one of `pending_files`.

        Only a `REJECTED` or `BLOCKED` file of a new entry in the same run blocks an insertion. `UNREADABLE`
        and `HELD` files do not.
        """
        errors_by_run = {
            file.keys.run: file.error
            for file in pending_files.values()
            if file.state in AWAITING_DISK and file.keys.is_new
        }
        errors: _ErrorsByWrite = {}
        for write in insertions:
            if (cause := errors_by_run.get(_get_run_key(write)) or errors_by_run.get(None)) and (
                self._is_new_entry(write)
            ):
                event_id = write.arguments[0].event_id
                context = f"event {event_id!r} must follow a spooled event of its run that cannot be ingested"
                errors[write] = copy_with_message(cause, f"{context}: {get_error_reason(cause)}")
        return errors

    def _is_new_entry(self, insertion: _AnyWrite) -> bool:
        return not self._locate_entry(insertion.arguments[0].event_id)


def _get_run_key(insertion: _AnyWrite) -> str:
    return compute_run_key(insertion.arguments[0].run_id)
