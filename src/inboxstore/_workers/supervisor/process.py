"""Signal handling and the forced exit of a process whose main loop is `run()`."""

import atexit
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ..._base import threads
from ..._base.errors import InvalidInputError
from ..._base.log import wait_for_log
from ..._base.real_time import monotonic
from ..._fs import system

_EXIT_TIMEOUT_S = 5
_FLUSH_TIMEOUT_S = 0.5
_SIGNALS = signal.SIGTERM, signal.SIGINT

_original_handlers: dict[signal.Signals, Any] = {}  # Empty unless `run()` has installed its signal handlers.
_fork_state = threading.local()


@contextmanager
def handle_signals(stop: Callable[[], None], end_grace: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGTERM or SIGINT, and also `end_grace` on a repeated SIGINT.

    The signal handlers stay installed after a normal exit from the context, because a wrapper process may
    forward a signal at any time until this process exits.
    """
    if threading.current_thread() is not threading.main_thread():
        raise InvalidInputError(
            "run() must be called on the main thread to handle signals: on other threads, use a `with` block"
        )
    received_sigints = []

    def handle_signal(signal_number: int, frame: object) -> None:
        stop()
        if signal_number == signal.SIGINT:
            received_sigints.append(signal_number)
            if len(received_sigints) > 1:
                end_grace()

    try:
        for signal_number in _SIGNALS:
            _original_handlers.setdefault(signal_number, signal.getsignal(signal_number))
            signal.signal(signal_number, handle_signal)
        yield
    except BaseException:
        _restore_handlers()
        raise


class ForcedExit:
    """Terminates the process after a delay.

    At exit, Python waits indefinitely for non-daemon threads, such as those of a handler's executor. The
    threads that force the exit start in `__init__`, because starting a thread may fail later.
    """

    def __init__(self) -> None:
        import faulthandler  # A subinterpreter cannot import this module, and cannot call `run()` either.

        self._dump_traceback_later = faulthandler.dump_traceback_later
        self._decision_event = threading.Event()
        self._scheduled_exit: tuple[float, int] | None = None  # The `monotonic` deadline and the exit status.
        threads.start_daemon_thread("exit", partial(self._exit_after_delay, 0, _flush_output))
        # A second thread exits without flushing, because `_flush_output` can block.
        threads.start_daemon_thread("exit", partial(self._exit_after_delay, _FLUSH_TIMEOUT_S, None))

    def is_decided(self) -> bool:
        """Return whether the forced exit is scheduled or cancelled."""
        return self._decision_event.is_set()

    def cancel(self) -> None:
        """Cancel the forced exit, unless `schedule` has already been called."""
        self._decision_event.set()

    def schedule(self, exit_status: int, delay_s: float | None = None) -> None:
        """Force an exit with `exit_status` after `delay_s`, which defaults to `_EXIT_TIMEOUT_S`."""
        delay_s = _EXIT_TIMEOUT_S if delay_s is None else delay_s
        self._scheduled_exit = self._scheduled_exit or (monotonic() + delay_s, exit_status)
        self._decision_event.set()
        # `faulthandler` is the fallback: the exit threads cannot run while another thread holds the GIL, or
        # during interpreter finalization.
        with suppress(RuntimeError, OSError):
            self._dump_traceback_later(delay_s + 3 * _FLUSH_TIMEOUT_S, exit=True, file=2)

    def _exit_after_delay(self, extra_delay_s: float, before_exit: Callable[[], None] | None) -> None:
        self._decision_event.wait()
        if scheduled_exit := self._scheduled_exit:
            time.sleep(max(0, scheduled_exit[0] - monotonic()) + extra_delay_s)
            if before_exit:
                before_exit()
            os._exit(scheduled_exit[1])


def ignore_signals_at_exit() -> None:
    """Ignore `_SIGNALS` at exit, since finalization restores the default action of any handled signal."""
    for signal_number in _SIGNALS:
        atexit.register(signal.signal, signal_number, signal.SIG_IGN)


def _flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()
    with suppress(Exception):
        wait_for_log(_FLUSH_TIMEOUT_S / 4)
        logging.shutdown()


def _restore_handlers() -> None:
    while _original_handlers:
        signal_number, handler = _original_handlers.popitem()
        signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)


if sys.platform != "win32":
    # A forked child discards the signals that it receives before its first instruction. `_SIGNALS` are
    # therefore blocked during the fork, because a blocked signal stays pending.

    def _block_signals() -> None:
        _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _original_handlers else None

    def _unblock_signals() -> None:
        if (mask := vars(_fork_state).pop("mask", None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _restore_signals_in_child() -> None:
        _restore_handlers()
        _unblock_signals()

    system.register_at_fork(
        before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_restore_signals_in_child
    )
