"""The writes that share one commit, and the state of the store after that commit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Self

from .._base.errors import InboxError
from .calls import Write


class Batch[V](ABC):
    """An overlay of uncommitted changes on the stored values. Records each write's `keys_read`."""

    def __init__(self) -> None:
        self.changed: dict[str, V] = {}
        self.writes: dict[Write[Self, object], None] = {}  # The writes that have run, in execution order.
        self.failures: Mapping[str, Exception] = {}  # The error for each key that the commit failed to write.
        self.after_commit: list[Callable[[], None]] = []  # Callbacks that run before any write is completed.
        self.wake_at = math.inf  # The `monotonic` time by which a `Wait` needs another batch.
        self._keys_read: list[str] = []

    @abstractmethod
    def find(self, key: str) -> V | None:
        """Return the latest value of `key` or `None`, and add `key` to the running write's `keys_read`.

        `Write.callback` must call `find(key)` before changing `key`.
        """

    def mark_all_keys_read(self) -> None:
        """Record that the result of the running write depends on every key in `changed`."""
        self._keys_read.extend(self.changed)

    def run_write(self, write: Write[Self, object]) -> None:
        """Run `write.callback`, and set `write.result` or `write.error`.

        A callback that raises `InboxError` has changed nothing, and affects no other write. A callback that
        reads no keys itself may call `run_write` to add further writes to the batch.
        """
        self.writes[write] = None
        self._keys_read = write.keys_read = []
        write.error, write.is_unwritten = None, False
        try:
            write.result = write.callback(self, *write.arguments)
        except InboxError as error:
            write.error = error
        except OSError as error:
            write.error, write.is_unwritten = error, True

    def propagate_failures(self, failures: Mapping[str, Exception]) -> None:
        """Fail each write that read a key in `failures`, and run the `after_commit` callbacks.

        A write that raised `InboxError` fails too, since that error may depend on the unwritten key.
        """
        self.failures = failures
        for write in self.writes if failures else ():
            if error := next((failures[key] for key in write.keys_read if key in failures), None):
                write.error, write.is_unwritten = error, True
        while self.after_commit:
            self.after_commit.pop()()
