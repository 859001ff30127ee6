"""A durable inbox and replay guard for events that arrive at least once."""

import sys as _sys

from ._api.asynchronous import AsyncInboxStore, AsyncJtiStore
from ._api.blocking import InboxStore, JtiStore
from ._api.client import InboxClient
from ._base.errors import (
    ClockError,
    DamagedStoreError,
    DuplicateEventError,
    InboxError,
    InvalidInputError,
    StateConflictError,
    StoreClosedError,
    StoreFailedError,
    StoreLockedError,
    UnknownEventError,
    UnsafePathError,
)
from ._base.secret import Secret
from ._entries.entry import InboxEntry
from ._entries.record import EntryState
from ._liveness.status_file import WorkersStatus
from ._spool.producer import InboxSpool
from ._workers.executors.asynchronous import AsyncWorkers
from ._workers.executors.blocking import Workers
from ._workers.hooks import RetryLater
from ._workers.outcome import Outcome

__version__ = "5.0.0.dev0"

__all__ = [
    "AsyncInboxStore",
    "AsyncJtiStore",
    "AsyncWorkers",
    "ClockError",
    "DamagedStoreError",
    "DuplicateEventError",
    "EntryState",
    "InboxClient",
    "InboxEntry",
    "InboxError",
    "InboxSpool",
    "InboxStore",
    "InvalidInputError",
    "JtiStore",
    "Outcome",
    "RetryLater",
    "Secret",
    "StateConflictError",
    "StoreClosedError",
    "StoreFailedError",
    "StoreLockedError",
    "UnknownEventError",
    "UnsafePathError",
    "Workers",
    "WorkersStatus",
]

# Set `__module__`, so that a traceback shows an exception's public import path. The other classes keep their
# defining modules, because `inspect.getsource` locates a class by its `__module__`.
for _name in __all__:
    _public_class = getattr(_sys.modules[__name__], _name)  # `globals()` would not resolve a lazy import.
    if issubclass(_public_class, Exception):
        _public_class.__module__ = __name__
