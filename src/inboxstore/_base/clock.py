"""The validated wall clock of a store."""

import math
import time
from collections.abc import Callable

from .errors import InvalidInputError
from .validation import create_type_error

type ClockFunction = Callable[[], float]

# Separates the units: 10**11 Unix seconds is in the year 5138, and 10**11 Unix milliseconds is in 1973.
_UNIX_SECONDS_LIMIT = 10**11
_MIN_CLOCK_JUMP_S = 2
_UNSTEADY_PERIOD_S = 3600


def read_system_clock() -> float:
    """Return `time.time()`. This function is the default `clock`.

    `time.time` is looked up at each call, so that a test can patch `time.time`.
    """
    return time.time()


class Clock:
    """Validates each clock reading, so that an invalid reading fails only the calls that need the time."""

    def __init__(self, clock_function: ClockFunction) -> None:
        if not callable(clock_function):
            raise create_type_error("clock", "a function that returns Unix seconds", clock_function)
        self._clock_function = clock_function
        self._is_system_clock = clock_function is read_system_clock or clock_function is time.time
        # The offset between the wall clock and the monotonic clock changes only when the system clock is
        # stepped. freezegun moves both clocks together, so this module does not use `real_time`.
        self._offset_s = time.time() - time.monotonic()
        self._unsteady_until = -math.inf
        self.error: str | None = None  # The error message if the last reading failed.

    def read_seconds(self) -> float:
        """Return the current time in Unix seconds. Raises `InvalidInputError` if the reading is invalid."""
        unix_time_s = self._read_system_clock() if self._is_system_clock else self._read_custom_clock()
        if isinstance(unix_time_s, (int, float)) and 0 <= unix_time_s < _UNIX_SECONDS_LIMIT:
            self.error = None
            return unix_time_s
        self.error = message = "clock must return Unix seconds, from 0 to below 10^11, not milliseconds"
        raise InvalidInputError(message)

    def read_microseconds(self) -> int:
        """Return the current time in Unix microseconds."""
        return round(self.read_seconds() * 1_000_000)

    def is_steady(self) -> bool:
        """Return whether the last reading may be used to delete expired data.

        The result is False for `_UNSTEADY_PERIOD_S` after the system clock has jumped forward.
        """
        return time.monotonic() >= self._unsteady_until

    def _read_custom_clock(self) -> float:
        """Call `_clock_function`, and convert its exceptions to `InvalidInputError`.

        `_read_system_clock` converts no exceptions, because an exception there comes from a signal handler.
        """
        try:
            return self._clock_function()
        except Exception as error:
            self.error = message = f"clock raised {type(error).__name__}"
            raise InvalidInputError(message) from error

    def _read_system_clock(self) -> float:
        unix_time_s = time.time()
        monotonic_time_s = time.monotonic()
        if unix_time_s - monotonic_time_s > self._offset_s + _MIN_CLOCK_JUMP_S:
            self._unsteady_until = monotonic_time_s + _UNSTEADY_PERIOD_S
        self._offset_s = unix_time_s - monotonic_time_s
        return unix_time_s
