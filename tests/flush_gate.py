"""Blocks a store's flushes until the test releases them."""

import asyncio
import threading

import pytest


class FlushGate:
    """While closed, blocks every flush of a directory or of the jti log.

    Such a flush is the last system call before a write is completed.
    """

    def __init__(self):
        self.reached, self._is_open = threading.Event(), threading.Event()
        self.open, self.close = self._is_open.set, self._is_open.clear
        self.open()
        self.flush_count = 0

    def __call__(self, fd):
        if not self._is_open.is_set():
            self.reached.set()
            assert self._is_open.wait(30)
        self.flush_count += 1


async def start_task(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def cancel_at_gate(gate, coroutine):
    task = await start_task(coroutine)
    await asyncio.to_thread(gate.reached.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
