"""Benchmarks the operations that could become slow only in a very large store."""

import asyncio
import subprocess
import sys
import time
from datetime import timedelta

from inboxstore import AsyncInboxStore, AsyncWorkers, InboxEntry, InboxStore, Workers
from latency import measure_max_stall
from workload import create_jti_directory, measure_seconds, print_header, print_row

OPEN_JTIS_SCRIPT = """
import resource, sys, time, inboxstore
baseline_kb, start_s = resource.getrusage(0).ru_maxrss, time.perf_counter()
inboxstore.JtiStore(sys.argv[1]).seen("a")
print(time.perf_counter() - start_s, resource.getrusage(0).ru_maxrss - baseline_kb)
"""


def benchmark_large_jti_log(context):
    """seconds to open the jti store in a new process, and the increase in its peak memory (on Linux)"""
    print_header("rows", "seconds", "MB")
    for row_count in context.scale_count(200_000), context.scale_count(2_000_000):
        # The intermediate shell resets `ru_maxrss`, which a child would inherit from this process.
        command = [
            "sh",
            "-c",
            '"$@"; true',
            "sh",
            sys.executable,
            "-c",
            OPEN_JTIS_SCRIPT,
            create_jti_directory(context, row_count),
        ]
        duration_s, peak_increase_kb = map(float, subprocess.check_output(command).split())
        print_row(f"{row_count:,}", duration_s, peak_increase_kb * 1024 / 1e6)


def benchmark_large_inbox(context):
    """milliseconds for which a large operation delays the event loop or a concurrent accept"""
    entry_count = context.scale_count(100_000)

    async def main():
        async with AsyncInboxStore(context.create_directory()) as inbox:
            await inbox.accept_many(
                InboxEntry(index, {}, state="closed" if index % 50 else "waiting", run_id="one")
                for index in range(entry_count)
            )
            print_row(
                f"event loop, during in_states of {entry_count:,}",
                await measure_max_stall(inbox.in_states("closed", "waiting")),
            )
            print_row(
                f"event loop, during for_run of {entry_count:,}",
                await measure_max_stall(inbox.for_run("one")),
            )
            prune_task = asyncio.create_task(inbox.prune(timedelta(0)))
            latencies_s = []
            while not prune_task.done():
                latencies_s.append(
                    await measure_seconds(inbox.accept, InboxEntry(f"new-{len(latencies_s)}", {}))
                )
            print_row(f"accept, during a prune of {await prune_task:,}", max(latencies_s) * 1000)

    print_header("delayed operation", "max delay")
    asyncio.run(main())


def benchmark_backlog_throughput(context):
    """events per second for 16 workers on a stored backlog, including the open"""

    def measure_drain_rate(interface, directory, entry_count):
        def handle_entry(entry):
            handled_ids.append(entry.event_id)

        async def handle_entry_async(entry):
            handle_entry(entry)

        async def drain_async():
            async with (
                AsyncInboxStore(directory) as inbox,
                AsyncWorkers(inbox, handle_entry_async, retries=1, count=16),
            ):
                while len(handled_ids) < entry_count:
                    await asyncio.sleep(0.01)

        handled_ids, start_s = [], time.perf_counter()
        if interface == "asyncio":
            asyncio.run(drain_async())
        else:
            with InboxStore(directory) as inbox, Workers(inbox, handle_entry, retries=1, count=16):
                while len(handled_ids) < entry_count:
                    time.sleep(0.01)
        return entry_count / (time.perf_counter() - start_s)

    def create_backlog(entry_count, **fields):
        with InboxStore(directory := context.create_directory()) as inbox:
            inbox.accept_many(InboxEntry(index, {"n": index}, **fields) for index in range(entry_count))
        return directory

    entry_counts = context.scale_count(1000), context.scale_count(10_000)
    print_header("backlog", *(f"{entry_count:,} entries" for entry_count in entry_counts))
    for backlog_kind, fields in (
        ("independent", {}),
        ("interrupted", {"state": "started"}),
        ("one run", {"run_id": 1}),
    ):
        for interface in "blocking", "asyncio":
            print_row(
                f"{backlog_kind}, {interface}",
                *(
                    measure_drain_rate(interface, create_backlog(entry_count, **fields), entry_count)
                    for entry_count in entry_counts
                ),
            )
