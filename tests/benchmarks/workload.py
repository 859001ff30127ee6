"""The event generator, directory setup, timing and output functions that all benchmark sections share."""

import asyncio
import inspect
import os
import random
import tempfile
import time
import uuid
from itertools import count
from pathlib import Path

from inboxstore import AsyncInboxStore, AsyncJtiStore, InboxEntry, InboxStore, JtiStore

STORE_CLASSES_BY_INTERFACE = {"blocking": (InboxStore, JtiStore), "asyncio": (AsyncInboxStore, AsyncJtiStore)}
UNTIL_MS = (int(time.time()) + 86_400) * 1000


def make_entry(event, **fields):
    return InboxEntry.from_event(
        event, run_id=event["run"], token_iat=event["at"], token_jti=event["jti"], **fields
    )


class BenchmarkContext:
    def __init__(self, scratch_directory, scale, may_drop_caches):
        self.may_drop_caches = may_drop_caches
        self.scratch_directory = scratch_directory
        self._scale = scale
        self._directories_by_entry_count = {}
        self._random = random.Random(1)
        self._seq_counter = count()

    def scale_count(self, base_count):
        return max(2, round(base_count * self._scale))

    def create_directory(self):
        os.sync()
        return Path(tempfile.mkdtemp(dir=self.scratch_directory))

    def generate_uuid(self):
        return str(uuid.UUID(bytes=self._random.randbytes(16)))

    def generate_event(self):
        """Return an order event whose entry file, including the token, is about 2 kB."""
        rng = self._random
        items = [
            {"sku": self.generate_uuid(), "count": rng.randrange(9), "price": rng.random()} for _ in range(4)
        ]
        return {
            **{name: self.generate_uuid() for name in ("id", "run", "jti")},
            "type": "order.placed",
            "seq": next(self._seq_counter),
            "at": UNTIL_MS // 1000,
            "order": {"items": items, "city": "Zürich", "note": rng.randbytes(180).hex()},
            "invocation_token": rng.randbytes(400).hex(),
        }

    def generate_events(self, event_count):
        return [self.generate_event() for _ in range(self.scale_count(event_count))]

    def get_populated_directory(self, entry_count):
        """Return the cached result of `create_populated_directory(entry_count)`, which sections share."""
        if entry_count not in self._directories_by_entry_count:
            self._directories_by_entry_count[entry_count] = self.create_populated_directory(entry_count)
        return self._directories_by_entry_count[entry_count]

    def create_populated_directory(self, entry_count):
        """Create an inbox directory with `scale_count(entry_count)` entries, half of them closed."""
        states = ("accepted", "closed")
        with InboxStore(directory := self.create_directory()) as inbox:
            inbox.accept_many(
                make_entry(self.generate_event(), state=states[index % 2])
                for index in range(self.scale_count(entry_count))
            )
        return directory


async def await_if_needed(result):
    """Return `result`, awaited if it is awaitable, so that one coroutine can call both interfaces."""
    return await result if inspect.isawaitable(result) else result


async def measure_seconds(method, *arguments):
    """Return the duration in seconds of `method(*arguments)`, which may be blocking or asynchronous."""
    is_async, start_s = inspect.iscoroutinefunction(method), time.perf_counter()
    await method(*arguments) if is_async else method(*arguments)
    return time.perf_counter() - start_s


async def run_in_tasks(task_count, action, items):
    item_iterator = iter(items)

    async def process_items():
        for item in item_iterator:
            await action(item)

    await asyncio.gather(*(process_items() for _ in range(task_count)))


def create_jti_directory(context, live_count, expired_count=0):
    """Create a jti store with `live_count` rows, plus `expired_count` rows that expire a minute earlier."""

    async def claim_jtis():
        async with AsyncJtiStore(directory) as jtis:
            expiry_times_ms = [UNTIL_MS] * live_count + [UNTIL_MS - 60_000] * expired_count
            await run_in_tasks(
                1000,
                lambda until_ms: jtis.claim(
                    context.generate_uuid(), until_ms, event_id=context.generate_uuid()
                ),
                expiry_times_ms,
            )

    directory = context.create_directory()
    asyncio.run(claim_jtis())
    return directory


def print_row(*cells):
    """Print a row of a Markdown table."""
    formatted_cells = (
        f"{cell:,.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}" if isinstance(cell, float) else str(cell)
        for cell in cells
    )
    print("|", " | ".join(formatted_cells), "|", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|")
