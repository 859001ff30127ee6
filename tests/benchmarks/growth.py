"""Benchmarks how time and memory scale with the entry count and the envelope size."""

import asyncio
import os
import time
import tracemalloc
from collections import defaultdict
from datetime import timedelta
from functools import partial
from statistics import median

from inboxstore import AsyncInboxStore, AsyncJtiStore, InboxEntry
from workload import (
    STORE_CLASSES_BY_INTERFACE,
    UNTIL_MS,
    await_if_needed,
    create_jti_directory,
    make_entry,
    measure_seconds,
    print_header,
    print_row,
    run_in_tasks,
)

ENTRY_COUNTS = 10_000, 100_000


async def compare_stores(stores, call_factories, repeat_count):
    """Print the median microseconds of each call, alternating between the small and large `stores`."""
    for label, make_call in call_factories.items():
        durations_by_store = defaultdict(list)
        for index in range(repeat_count):
            for store in stores:
                durations_by_store[store].append(await measure_seconds(*make_call(store, index)) * 1e6)
        small_store_us, large_store_us = map(median, durations_by_store.values())
        print_row(label, small_store_us, large_store_us, large_store_us / small_store_us)
    for store in stores:
        await await_if_needed(store.close())


def benchmark_inbox_methods(context):
    """microseconds per call with a single caller"""

    async def measure_methods(interface, store_class):
        stores = [store_class(context.get_populated_directory(entry_count)) for entry_count in ENTRY_COUNTS]
        closed_entries = {store: await await_if_needed(store.in_states("closed")) for store in stores}

        started_ids = {}
        for store in stores:
            new_entries = (
                make_entry(context.generate_event(), state="started") for _ in range(context.scale_count(200))
            )
            started_ids[store] = [
                entry.event_id for entry in await await_if_needed(store.accept_many(new_entries))
            ]

        def pick_closed_entry(store, index):
            return closed_entries[store][index * 7919 % len(closed_entries[store])]

        call_factories = {
            "get": lambda store, index: (store.get, pick_closed_entry(store, index).event_id),
            "for_run": lambda store, index: (store.for_run, pick_closed_entry(store, index).run_id),
            "counts": lambda store, index: (store.counts,),
            "in_states(limit=10)": lambda store, index: (
                partial(store.in_states, limit=10),
                "accepted",
                "closed",
            ),
            "add": lambda store, index: (store.add, make_entry(context.generate_event())),
            "accept": lambda store, index: (store.accept, make_entry(context.generate_event())),
            "start_next": lambda store, index: (store.start_next,),
            "set_state": lambda store, index: (
                store.set_state,
                pick_closed_entry(store, index).event_id,
                "closed",
            ),
            "redelivered": lambda store, index: (store.redelivered, pick_closed_entry(store, index).event_id),
            "replace_token": lambda store, index: (
                store.replace_token,
                pick_closed_entry(store, index).event_id,
                "t" * 800,
                index,
                "jti",
            ),
            "oldest": lambda store, index: (store.oldest, "accepted"),
            "fail": lambda store, index: (
                partial(store.fail, retry_in=timedelta(days=1)),
                started_ids[store].pop(),
            ),
            # Erase other entries than `replace_token` uses, because it is a no-op on an erased entry.
            "erase": lambda store, index: (store.erase, pick_closed_entry(store, -1 - index).event_id),
            "prune, nothing due": lambda store, index: (store.prune, timedelta(days=1)),
        }
        await compare_stores(
            stores,
            {f"{name}, {interface}": make_call for name, make_call in call_factories.items()},
            context.scale_count(200),
        )

    print_header(
        "method", *(f"{context.scale_count(entry_count):,} entries" for entry_count in ENTRY_COUNTS), "ratio"
    )
    for interface, (store_class, _) in STORE_CLASSES_BY_INTERFACE.items():
        asyncio.run(measure_methods(interface, store_class))


def benchmark_jti_methods(context):
    """microseconds per call with a single caller"""
    row_counts = context.scale_count(1000), context.scale_count(1_000_000)
    directories = [create_jti_directory(context, row_count) for row_count in row_counts]
    print_header("method", *(f"{row_count:,} rows" for row_count in row_counts), "ratio")
    for interface, (_, store_class) in STORE_CLASSES_BY_INTERFACE.items():
        call_factories = {
            f"{name}, {interface}": lambda store, index, name=name: (
                getattr(store, name),
                context.generate_uuid(),
                UNTIL_MS,
            )
            for name in ("claim", "remember")
        }
        call_factories[f"seen, {interface}"] = lambda store, index: (store.seen, context.generate_uuid())
        asyncio.run(
            compare_stores(
                [store_class(directory) for directory in directories],
                call_factories,
                context.scale_count(200),
            )
        )


def benchmark_envelope_sizes(context):
    """milliseconds per entry, for an envelope that is a list of small objects"""

    async def measure_envelope(store_class, envelope, repeat_count):
        inbox, round_durations_s = store_class(context.create_directory()), []
        for index in range(repeat_count):
            start_s = time.perf_counter()
            entry = InboxEntry(index, envelope)
            construction_s = time.perf_counter() - start_s
            round_durations_s.append(
                [
                    construction_s,
                    await measure_seconds(inbox.accept, entry),
                    await measure_seconds(inbox.set_state, index, "closed"),
                ]
            )
        await await_if_needed(inbox.close())
        return [median(column) * 1000 for column in zip(*round_durations_s, strict=True)]

    print_header("bytes", "interface", "InboxEntry()", "accept", "set_state")
    for envelope_bytes, repeat_count in (100, 101), (64_000, 51), (context.scale_count(25_000_000), 3):
        envelope = {"items": [{"n": 1000, "text": "x" * 79} for _ in range(envelope_bytes // 100)]}
        for interface, (store_class, _) in STORE_CLASSES_BY_INTERFACE.items():
            print_row(
                f"{envelope_bytes:,}",
                interface,
                *asyncio.run(measure_envelope(store_class, envelope, repeat_count)),
            )


def benchmark_steady_state(context):
    """100 tasks claim, accept and close; entries and jtis both expire after 5,000 events"""
    directory = context.create_directory()
    retention_s = context.scale_count(5000)
    now = time.time()

    async def deliver_event(_):
        nonlocal now
        now += 1
        event = context.generate_event()
        await jtis.claim(event["jti"], (now + retention_s) * 1000, event_id=event["id"])
        await inbox.accept(make_entry(event))
        await inbox.set_state(event["id"], "closed")

    async def main():
        async with inbox, jtis:
            for round_number in range(1, 6):
                await run_in_tasks(100, deliver_event, range(4 * retention_s))
                memory_bytes = tracemalloc.get_traced_memory()[0]
                log_bytes = (directory / "jti.jsonl").stat().st_size
                hints_bytes = sum(path.stat().st_size for path in directory.glob("*.hints"))
                print_row(
                    f"{round_number * 4 * retention_s:,}",
                    memory_bytes / 1e6,
                    f"{len(os.listdir(directory)):,}",
                    log_bytes / 1e6,
                    hints_bytes / 1e6,
                )

    inbox = AsyncInboxStore(directory, retention=timedelta(seconds=retention_s), clock=lambda: now)
    jtis = AsyncJtiStore(directory, clock=lambda: now)
    print_header("events", "memory, MB", "files", "log, MB", "hints, MB")
    tracemalloc.start()
    asyncio.run(main())
    tracemalloc.stop()
