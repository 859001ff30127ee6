"""Clocks for timeouts, heartbeats and file names, which must keep running when a test freezes time.

freezegun replaces the functions of `time`, and every module attribute that refers to such a function,
possibly before this package is imported. `_unpatched_time` is a second instance of the `time` module, with
its own function objects.
"""

import importlib.util
from collections.abc import Callable

_spec = importlib.util.find_spec("time")
assert _spec
_unpatched_time = importlib.util.module_from_spec(_spec)

monotonic: Callable[[], float] = _unpatched_time.monotonic
perf_counter: Callable[[], float] = _unpatched_time.perf_counter
time_ns: Callable[[], int] = _unpatched_time.time_ns
