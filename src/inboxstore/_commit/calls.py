"""The three kinds of call that `CommitLoop` executes: `Write`, `Wait` and `Job`."""

import copy
import math
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from .._base.real_time import monotonic

# The variance of `B` and `T` is explicit, because it cannot be inferred from the attributes of `Call`.
B = TypeVar("B", contravariant=True)  # The type of batch that a call requires.
T = TypeVar("T", covariant=True)

# The generator of a long-running job. A yielded sequence of writes is committed immediately as a separate
# batch. A yielded `None` ends a chunk, so that other calls can run.
type JobGenerator[T] = Generator[Sequence[Write[Any, object]] | None, None, T]


class Waiter(Protocol):
    """The recipient of a call's completion: a blocked thread, an event loop or a worker pool."""

    def on_completed(self, completed_calls: Sequence[AnyCall]) -> None:
        """Handle `completed_calls`: all of this waiter's calls from one batch. Runs on the writer thread."""


class Call(Generic[B, T]):  # noqa: UP046
    """The base class of calls, with their completion state and their result or error."""

    result: T
    error: Exception | None = None
    waiter: Waiter | None = None
    is_queued = is_completed = False
    is_cancelled = False  # True if the caller has stopped waiting, so the call may be skipped.
    # True for the library's internal calls, which complete operations in progress. If such a call cannot be
    # written, it is retried in each later batch. It never opens the store, and `Writer.submit` accepts it
    # even when `_MAX_ABANDONED_CALLS` is reached.
    retry_until_written = False

    def get_result(self) -> T:
        """Return `result`, or raise a copy of `error`."""
        if self.error:
            raise copy_error(self.error)
        return self.result


class Write(Call[B, T]):
    """A call that runs `callback(batch, *arguments)` in a batch, and completes once that batch is durable."""

    is_unwritten = False  # True if `error` comes from the disk or the clock, not from a check in `callback`.
    keys_read: Sequence[str] = ()

    def __init__[*Arguments](
        self,
        callback: Callable[[B, *Arguments], T],
        *arguments: *Arguments,
        retry_until_written: bool = False,
    ) -> None:
        self.callback: Callable[..., T] = callback
        self.arguments: tuple[Any, ...] = arguments
        self.retry_until_written = retry_until_written

    def on_retry(self, error: Exception) -> None:
        """Handle the `error` of a failed attempt, before this write is retried (`retry_until_written`)."""

    def __repr__(self) -> str:
        formatted_arguments = "".join(f", {argument!r}" for argument in self.arguments)
        return f"{type(self).__name__}({self.callback.__name__}{formatted_arguments})"


class Wait(Write[B, T | None]):
    """A write that is rerun at the end of each batch, until it has a result or `timeout` expires.

    Waits with the same `group` compete for the same results, so they run in FIFO order. `undo(batch, result)`
    reverts a result that was produced after the caller stopped waiting.
    """

    result = None

    def __init__[*Arguments](
        self,
        callback: Callable[[B, *Arguments], T | None],
        *arguments: *Arguments,
        group: Hashable,
        timeout: float | None = None,
        undo: Callable[[B, T], None] | None = None,
        retry_until_written: bool = False,
    ) -> None:
        super().__init__(callback, *arguments, retry_until_written=retry_until_written)
        self.group = group
        self.undo = undo
        self.deadline = math.inf if timeout is None else monotonic() + timeout


class Job(Call[object, T]):
    """A long-running call, such as a prune.

    The first chunk runs in queue order, and batches run between the later chunks.
    """

    def __init__(self, generator: JobGenerator[T], *, needs_open_store: bool = True) -> None:
        self.generator = generator
        self.needs_open_store = needs_open_store


class Read(Job[T]):
    """A job that only reads files, so adjacent writes in the queue can still share one batch.

    The job runs on the writer thread, so the files that it reads are never newer than the index.
    """


class DeferredWrites(Job[None]):
    """A job that commits `writes` once their preconditions hold. The writes complete when the job does."""

    def __init__(self, generator: JobGenerator[None], writes: Sequence[Write[Any, object]]) -> None:
        super().__init__(generator)
        self.writes = writes


type AnyCall = Call[Any, object]


class Barrier(Write[object, None]):
    """An empty write. When it completes, the store is open and all earlier writes have been attempted."""

    result = None

    def __init__(self, *, opens_store: bool = True) -> None:
        super().__init__(_do_nothing, retry_until_written=not opens_store)


def _do_nothing(batch: object) -> None:
    pass


def copy_error(error: Exception) -> Exception:
    """Return a copy of `error` for one caller to raise.

    Callers may share `error`, and raising the shared instance would attach one caller's traceback to it.
    """
    error_copy = copy.copy(error)
    error_copy.__cause__ = error.__cause__
    return error_copy
