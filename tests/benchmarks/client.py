"""Benchmarks `InboxClient` calls, and `drain` and `run_inline` as an application's tests use them."""

import asyncio
import statistics
import time

from history import write_entry_files
from inboxstore import AsyncInboxStore, AsyncWorkers, InboxClient, InboxStore, Workers
from workload import make_entry, print_header, print_row


def print_ratio_row(label, round_count, baseline, candidate):
    """Time `baseline` and `candidate` alternately, and print their medians in milliseconds and the ratio."""

    def measure_ms(function):
        start_s = time.perf_counter()
        function()
        return (time.perf_counter() - start_s) * 1000

    medians_ms = list(
        map(
            statistics.median,
            zip(*((measure_ms(baseline), measure_ms(candidate)) for _ in range(round_count)), strict=True),
        )
    )
    print_row(label, f"{medians_ms[0]:,.3f}", f"{medians_ms[1]:,.3f}", medians_ms[1] / medians_ms[0])


def benchmark_client(context):
    """milliseconds for InboxClient's calls, and for ten events in a test"""
    entry_count = context.scale_count(100_000)
    small_directory = write_entry_files(context, context.scale_count(100), 2000)
    large_directory = write_entry_files(context, entry_count, 2000)
    print_header("call", "100 entries", f"{entry_count:,} entries", "ratio")
    with (
        InboxStore(small_directory) as small_inbox,
        InboxStore(large_directory) as large_inbox,
        Workers(small_inbox, id, retries=0),
        Workers(large_inbox, id, retries=0),
    ):
        clients = InboxClient(small_directory), InboxClient(large_directory)
        for label, round_count, call in [
            ("status", 1000, InboxClient.status),
            ("get", 1000, lambda client: client.get("evt_1")),
            ("get of an unknown id", 1000, lambda client: client.get("unknown")),
            ("get of an unknown UUID", 10, lambda client: client.get(context.generate_uuid())),
            ("resume", 10, InboxClient.resume),
        ]:
            print_ratio_row(
                label,
                context.scale_count(round_count),
                *(lambda client=client, call=call: call(client) for client in clients),
            )
    print_header("call", "an open", "the call", "ratio")
    print_ratio_row(
        "find of waiting",
        5,
        lambda: InboxStore(large_directory).__enter__().close(),
        lambda: clients[1].find(state="waiting"),
    )

    def run_blocking_workers(is_inline):
        with InboxStore(next(directories)) as inbox:
            inbox.accept_many(entries)
            workers = Workers(inbox, id, retries=0)
            if is_inline:
                workers.run_inline()
            else:
                with workers:
                    workers.drain()

    async def run_async_workers(is_inline):
        async def handle_entry(entry):
            pass

        async with AsyncInboxStore(next(directories)) as inbox:
            await inbox.accept_many(entries)
            workers = AsyncWorkers(inbox, handle_entry, retries=0)
            if is_inline:
                await workers.run_inline()
            else:
                async with workers:
                    await workers.drain()

    round_count, entries = context.scale_count(30), [make_entry(context.generate_event()) for _ in range(10)]
    directories = iter([context.create_directory() for _ in range(4 * round_count)])
    print_header("ten events", "drain", "run_inline", "ratio")
    print_ratio_row(
        "blocking", round_count, lambda: run_blocking_workers(False), lambda: run_blocking_workers(True)
    )
    print_ratio_row(
        "asyncio",
        round_count,
        lambda: asyncio.run(run_async_workers(False)),
        lambda: asyncio.run(run_async_workers(True)),
    )
