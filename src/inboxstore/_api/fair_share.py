"""Prevents a busy event loop from starving the writer thread of the GIL.

A waiting thread requests the GIL only after 5 ms in which the GIL was never released. A busy event loop
releases the GIL at every I/O poll and reacquires it before the writer thread wakes, so the writer thread may
never run. `FairShare` therefore blocks the loop for `_SLEEP_FRACTION` of the loop's CPU time, but only while
a writer thread is waiting for the GIL.
"""

import asyncio
import contextvars
import sys
import time
from collections.abc import Callable, Collection
from typing import Any

from .._base import threads
from .._base.real_time import monotonic
from .._commit.writer import Writer

_BUSY_INTERVAL_S = 0.001
_NORMAL_INTERVAL_S = 0.005
_IDLE_INTERVAL_S = 0.1  # The poll interval while `Writer.has_work` is false for every awaited writer.
_SLEEP_FRACTION = 0.25
_MAX_SLEEP_S = 0.002
_MIN_CPU_DELTA_S = 20e-6  # Well above the measurement noise in the difference of two CPU clocks.


class FairShare:
    """Polls the CPU usage of `loop` while it awaits a writer, and calls `time.sleep` if `loop` is busy."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, get_awaited_writers: Callable[[], Collection[Writer[Any]]]
    ) -> None:
        self._loop = loop
        self._get_awaited_writers = get_awaited_writers
        self._timer: asyncio.TimerHandle | None = None
        self.is_idle = True
        self._writer_cpu_s = 0.0  # The writers' total CPU time before the last sleep.

    def start_polling(self) -> None:
        """Start polling every `_NORMAL_INTERVAL_S`. Must be called after each submission to a writer."""
        if self.is_idle and sys._is_gil_enabled():
            if self._timer:
                self._timer.cancel()
            self.is_idle = False
            self._schedule_poll(_NORMAL_INTERVAL_S)

    def _schedule_poll(self, delay_s: float) -> None:
        now = monotonic()
        thread_cpu_s = time.thread_time()
        self._timer = self._loop.call_later(
            delay_s, self._poll_cpu_usage, now, thread_cpu_s, context=contextvars.Context()
        )

    def _poll_cpu_usage(self, scheduled_at: float, previous_cpu_s: float) -> None:
        writers = self._get_awaited_writers()
        self.is_idle = not any(map(Writer.has_work, writers))
        used_cpu_s = time.thread_time() - previous_cpu_s
        if not writers:
            return
        if self.is_idle:
            self._schedule_poll(_IDLE_INTERVAL_S)
        elif used_cpu_s > (monotonic() - scheduled_at) / 2:
            if self._is_writer_waiting_for_gil():
                time.sleep(min(used_cpu_s * _SLEEP_FRACTION, _MAX_SLEEP_S))
            self._schedule_poll(_BUSY_INTERVAL_S)
        else:
            self._schedule_poll(_NORMAL_INTERVAL_S)

    def _is_writer_waiting_for_gil(self) -> bool:
        """Return whether the writer threads' CPU time differs from `_writer_cpu_s`, and update that value.

        A thread that waits for the GIL wakes repeatedly to acquire it. A thread that waits for the disk uses
        no CPU time.
        """
        writer_cpu_s = threads.get_writer_cpu_seconds()
        if abs(writer_cpu_s - self._writer_cpu_s) < _MIN_CPU_DELTA_S:
            return False
        self._writer_cpu_s = writer_cpu_s
        return True
