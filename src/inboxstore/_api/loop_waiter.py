"""Lets the tasks of an event loop await calls that a writer thread completes."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._commit.calls import AnyCall
from .._commit.writer import Writer
from .fair_share import FairShare

_thread_local = threading.local()


class _CallFuture(asyncio.Future[None]):
    """A future that notifies `writer` of its cancellation immediately.

    The cancelled task receives `CancelledError` only in the next iteration of the event loop.
    """

    __slots__ = ("call", "waiter", "writer")
    call: AnyCall
    waiter: LoopWaiter
    writer: Writer[Any]

    def cancel(self, msg: object = None) -> bool:
        """Cancel this future, and abandon `call`. If `call` is a write, it still takes effect."""
        self.writer.abandon_call(self.call)
        self.waiter.discard_call(self.call)
        return super().cancel(msg)


class LoopWaiter:
    """The waiter shared by all tasks of one event loop, so that a batch wakes the loop only once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._futures_by_call: dict[AnyCall, _CallFuture] = {}
        self.fair_share = FairShare(loop, self._get_awaited_writers)

    @classmethod
    def get_current(cls) -> LoopWaiter:
        """Return the `LoopWaiter` of the running event loop, and create it on first use."""
        loop, waiter = asyncio.get_running_loop(), getattr(_thread_local, "waiter", None)
        if waiter is None or waiter._loop is not loop:
            waiter = _thread_local.waiter = cls(loop)
        return waiter

    def create_future(self, call: AnyCall, writer: Writer[Any]) -> asyncio.Future[None]:
        """Return a future that is resolved when `call`, just submitted to `writer`, is completed."""
        self._futures_by_call[call] = future = _CallFuture(loop=self._loop)
        future.call, future.waiter, future.writer = call, self, writer
        if self.fair_share.is_idle:
            self.fair_share.start_polling()
        return future

    def discard_call(self, call: AnyCall) -> None:
        """Remove the future of `call` from `_futures_by_call`, if present."""
        self._futures_by_call.pop(call, None)

    def on_completed(self, completed_calls: Sequence[AnyCall]) -> None:
        """Schedule the futures of `completed_calls` to be resolved. Runs on the writer thread."""
        with suppress(RuntimeError):  # Raised if `_loop` is closed, in which case no task is waiting.
            self._loop.call_soon_threadsafe(self._resolve_futures, completed_calls)

    def _resolve_futures(self, completed_calls: Sequence[AnyCall]) -> None:
        for call in completed_calls:
            if future := self._futures_by_call.pop(call, None):
                future.set_result(None)

    def _get_awaited_writers(self) -> set[Writer[Any]]:
        return {future.writer for future in self._futures_by_call.values()}
