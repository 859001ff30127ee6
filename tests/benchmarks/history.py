"""Benchmarks the time and memory that closed entries and a backlog use.

The entry files are written directly, without a store. Peak memory is read from /proc, which requires Linux.
"""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from growth import compare_stores
from inboxstore import AsyncInboxStore, InboxEntry
from inboxstore._storage.names import get_entry_file_name
from latency import measure_max_stall
from workload import STORE_CLASSES_BY_INTERFACE, make_entry, measure_seconds, print_header, print_row

MEASUREMENT_TEMPLATE = """
import os, re, sys, time, inboxstore
from inboxstore._cli.main import main
get_peak_rss = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
directory, baseline_bytes, start_s = sys.argv[1], get_peak_rss(), time.perf_counter()
{snippet}
    print(time.perf_counter() - start_s, get_peak_rss() - baseline_bytes, get_peak_rss(), file=sys.stderr)
"""
OPEN_SNIPPET = "with inboxstore.InboxStore(directory):"
STAT_SNIPPET = "if sum(file.stat().st_size for file in os.scandir(os.open(directory, os.O_RDONLY))):"
COMMAND_SNIPPET = "if main([sys.argv[2], directory, *sys.argv[3:]]) == 0:"
DRAIN_SNIPPET = """
with inboxstore.InboxStore(directory) as inbox:
  with inboxstore.Workers(inbox, id, retries=0) as workers:
    workers.drain()"""
KILL_SNIPPET = """
entry_count = int(sys.argv[2])
with inboxstore.InboxStore(directory) as inbox:
    inbox.accept_many(inboxstore.InboxEntry(index, dict(), state="closed") for index in range(entry_count))
    print(0, 0, 0, file=sys.stderr, flush=True)
    os._exit(0)"""


def write_entry_files(context, entry_count, envelope_bytes=100, entries_per_run=3, state="closed"):
    directory = context.create_directory()
    envelope = json.dumps({"items": [{"id": 1, "name": "x" * 17}] * (envelope_bytes // 40)})
    for index in range(entry_count):
        json_members = (
            f'"event_id":"evt_{index}","seq":null,"type":"order.paid",'
            f'"run_id":"order-{index // entries_per_run}",'
            f'"envelope":{envelope},"token":null,"token_iat":null,"token_jti":null,"state":"{state}",'
            f'"deliveries":1,"arrival":{index + 1}'
        )
        with open(
            os.open(directory / get_entry_file_name(f"evt_{index}"), os.O_WRONLY | os.O_CREAT, 0o600), "w"
        ) as file:
            file.write(f"{{{json_members}}}")
    os.sync()
    return directory


def measure_process(snippet, directory, *arguments, is_cold=False):
    """Run `snippet` in a new process. Return its seconds, peak memory increase and peak memory in bytes."""
    if is_cold:
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("3")
    command = [
        sys.executable,
        "-c",
        MEASUREMENT_TEMPLATE.format(snippet=snippet),
        directory,
        *map(str, arguments),
    ]
    result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    return tuple(map(float, result.stderr.split()[-3:]))


def measure_open_round(context, directory, is_cold):
    """Measure a stat scan, an open and an open after a kill consecutively, because machine speed drifts."""
    stat_scan, hinted_open = (
        measure_process(snippet, directory, is_cold=is_cold) for snippet in (STAT_SNIPPET, OPEN_SNIPPET)
    )
    measure_process(KILL_SNIPPET, directory, context.scale_count(1000))
    return stat_scan, hinted_open, measure_process(OPEN_SNIPPET, directory, is_cold=is_cold)


def benchmark_open(context):
    """microseconds and bytes of peak memory per closed entry, compared with listing and stat of the files"""
    print_header(
        "envelope",
        "runs",
        "cache",
        "stat",
        "no hints",
        "bytes",
        "hints",
        "ratio to stat",
        "bytes",
        "ratio to stat after a kill",
    )
    entry_count = context.scale_count(100_000)
    for envelope_bytes, entries_per_run, is_cold in (
        (100, 1, False),
        (2000, 3, False),
        (8000, entry_count // 4, False),
        (2000, 3, True),
    ):
        if is_cold and not context.may_drop_caches:
            continue
        directory = write_entry_files(context, entry_count, envelope_bytes, entries_per_run)
        rounds = range(1 if is_cold else 7)
        unhinted_open_measurement = measure_process(OPEN_SNIPPET, directory, is_cold=is_cold)
        timings = [measure_open_round(context, directory, is_cold) for _ in rounds]
        stat_scan, hinted_open, open_after_kill = map(min, zip(*timings, strict=True))
        print_row(
            *(
                envelope_bytes,
                f"{entry_count // entries_per_run:,}",
                "cold" if is_cold else "warm",
                stat_scan[0] / entry_count * 1e6,
            ),
            *(
                unhinted_open_measurement[0] / entry_count * 1e6,
                unhinted_open_measurement[1] / entry_count,
                hinted_open[0] / entry_count * 1e6,
                hinted_open[0] / stat_scan[0],
            ),
            *(hinted_open[1] / entry_count, open_after_kill[0] / stat_scan[0]),
        )


def benchmark_backlog_memory(context):
    """peak memory of the process while 4 workers with a no-op handler drain 250 MB of events"""
    print_header("envelope", "events", "seconds", "MB")
    for envelope_bytes in 2000, 8000, 100_000, 5_000_000:
        entry_count = context.scale_count(250_000_000 // envelope_bytes)
        duration_s, _, peak_bytes = measure_process(
            DRAIN_SNIPPET, write_entry_files(context, entry_count, envelope_bytes, state="accepted")
        )
        print_row(f"{envelope_bytes:,}", f"{entry_count:,}", duration_s, peak_bytes / 1e6)


def benchmark_million_entries(context):
    """a million closed entries: calls in microseconds, latencies in milliseconds, commands in seconds"""
    entry_counts = context.scale_count(10_000), context.scale_count(1_000_000)
    small_directory, large_directory = (
        write_entry_files(context, entry_count) for entry_count in entry_counts
    )

    async def measure_calls(interface, store_class):
        def pick_entry_index(store, index):
            return index * 7919 % (entry_counts[stores.index(store)] - 1)

        stores = [store_class(small_directory), store_class(large_directory)]
        call_factories = {
            "accept": lambda store, index: (store.accept, make_entry(context.generate_event())),
            "a redelivery": lambda store, index: (store.redelivered, f"evt_{pick_entry_index(store, index)}"),
            "get": lambda store, index: (store.get, f"evt_{pick_entry_index(store, index + 999)}"),
            "get of an unknown id": lambda store, index: (store.get, f"unknown_{index}"),
            "for_run of three": lambda store, index: (
                store.for_run,
                f"order-{pick_entry_index(store, index) // 3}",
            ),
        }
        await compare_stores(
            stores,
            {f"{name}, {interface}": make_call for name, make_call in call_factories.items()},
            context.scale_count(500),
        )

    async def measure_latencies():
        async def measure_operation(label, coroutine):
            stall_task = asyncio.create_task(measure_max_stall(coroutine))
            latencies_s = [0.0]
            while not stall_task.done():
                latencies_s.append(
                    await measure_seconds(
                        inbox.accept, InboxEntry(context.generate_uuid(), {}, state="closed")
                    )
                )
                await asyncio.sleep(0.002)
            print_row(label, max(latencies_s) * 1000, await stall_task)

        async def wait_for_hints_rewrite():
            (large_directory / "inbox.hints").unlink()
            while not (large_directory / "inbox.hints").exists():
                await asyncio.sleep(0.05)

        async with AsyncInboxStore(large_directory) as inbox:
            listing_limit = context.scale_count(100_000)
            await measure_operation(
                f"a listing of {listing_limit:,}", inbox.in_states("closed", limit=listing_limit)
            )
            with suppress(TimeoutError):  # At a small `--scale`, the next hints write is not awaited.
                await measure_operation(
                    "writing all the hints",
                    asyncio.wait_for(wait_for_hints_rewrite(), context.scale_count(60)),
                )

    print_header("call", *(f"{entry_count:,} entries" for entry_count in entry_counts), "ratio")
    for interface, (store_class, _) in STORE_CLASSES_BY_INTERFACE.items():
        asyncio.run(measure_calls(interface, store_class))
    print_header("during", "max accept latency", "max event loop stall")
    asyncio.run(measure_latencies())
    print_header("command", "seconds", "MB")
    print_row(
        "an open",
        *(
            value / unit
            for value, unit in zip(measure_process(OPEN_SNIPPET, large_directory)[::2], (1, 1e6), strict=True)
        ),
    )
    for command in (
        ["stats"],
        ["list", "--state=waiting"],
        ["list", "--json"],
        ["check"],
        ["erase", "--run=order-0"],
        ["backup", f"{large_directory}-copy"],
        ["prune", "--older-than=0s"],
    ):
        duration_s, _, peak_bytes = measure_process(COMMAND_SNIPPET, large_directory, *command)
        print_row(" ".join(command[:1] if command[0] == "backup" else command), duration_s, peak_bytes / 1e6)
