"""Benchmarks the scheduling overhead of delayed entries and per-run ordering, and the workers' overhead."""

import asyncio
import threading
import time
from datetime import timedelta
from functools import partial
from itertools import pairwise
from statistics import median
from timeit import timeit

from growth import ENTRY_COUNTS, compare_stores
from inboxstore import AsyncInboxStore, AsyncWorkers, InboxEntry, InboxStore, Workers
from workload import STORE_CLASSES_BY_INTERFACE, make_entry, print_header, print_row, run_in_tasks


def benchmark_start_next(context):
    """microseconds per start_next(one_per_run=True), with a backlog that is startable, held or delayed"""
    repeat_count = context.scale_count(200)

    async def create_backlog(backlog_kind, entry_count):
        async with AsyncInboxStore(directory := context.create_directory()) as inbox:
            state = "started" if backlog_kind == "delayed" else "accepted"
            run_id = "one" if backlog_kind == "held" else None
            await inbox.accept_many(
                InboxEntry(index, {}, state=state, run_id=run_id or index) for index in range(entry_count)
            )
            if backlog_kind == "delayed":
                await run_in_tasks(1000, partial(inbox.fail, retry_in=timedelta(days=1)), range(entry_count))
            await inbox.accept_many(
                InboxEntry(f"startable-{index}", {}, run_id=f"startable-{index}")
                for index in range(2 * repeat_count)
            )
        return directory

    print_header(
        "backlog", *(f"{context.scale_count(entry_count):,} entries" for entry_count in ENTRY_COUNTS), "ratio"
    )
    for backlog_kind in "startable", "held", "delayed":
        directories = [
            asyncio.run(create_backlog(backlog_kind, context.scale_count(entry_count)))
            for entry_count in ENTRY_COUNTS
        ]
        for interface, (store_class, _) in STORE_CLASSES_BY_INTERFACE.items():
            call_factories = {
                f"{backlog_kind}, {interface}": lambda inbox, index: (
                    partial(inbox.start_next, one_per_run=True),
                )
            }
            asyncio.run(
                compare_stores(
                    [store_class(directory) for directory in directories], call_factories, repeat_count
                )
            )


def benchmark_dispatch(context):
    """microseconds for status(), and to accept, handle, close and drain one event despite a backlog"""
    repeat_count = context.scale_count(200)
    event_types = [f"type-{index}" for index in range(5)]

    async def create_backlog(backlog_kind, entry_count):
        async with AsyncInboxStore(directory := context.create_directory()) as inbox:
            state = "started" if backlog_kind == "delayed" else "accepted"
            run_id = "one" if backlog_kind == "held" else None
            await inbox.accept_many(
                InboxEntry(index, {}, type=event_types[index % 5], state=state, run_id=run_id)
                for index in range(entry_count)
            )
            if backlog_kind == "delayed":
                await run_in_tasks(1000, partial(inbox.fail, retry_in=timedelta(days=1)), range(entry_count))
            elif backlog_kind == "held":
                await inbox.fail((await inbox.start_next()).event_id)
            elif backlog_kind == "paused":
                await inbox.pause()
        return directory

    def measure_dispatch(backlog_kind, entry_count):
        """Return the microseconds per event and per `status` call.

        For the "five priorities" backlog, the time per event is the interval between handler calls.
        """
        handler_started, timestamps_s = threading.Semaphore(0), []

        def handle_entry(entry):
            timestamps_s.append(time.perf_counter())
            handler_started.release()

        options = {
            "retries": 0,
            "count": 1,
            "priorities": {event_type: priority for priority, event_type in enumerate(event_types)},
        }
        with (
            InboxStore(asyncio.run(create_backlog(backlog_kind, entry_count))) as inbox,
            Workers(inbox, handle_entry, **options) as workers,
        ):
            for index in range(repeat_count):
                if backlog_kind == "five priorities":
                    handler_started.acquire()
                else:
                    inbox.accept(InboxEntry(f"new-{index}", {}))
                    workers.drain()
                    timestamps_s[index:] = [time.perf_counter()]
            status_s = timeit(workers.status, number=1000) / 1000
        return median(
            current_s - previous_s for previous_s, current_s in pairwise(timestamps_s[:repeat_count])
        ) * 1e6, status_s * 1e6

    entry_counts = context.scale_count(1000), context.scale_count(100_000)
    print_header(
        "backlog",
        *(
            f"{metric}, {entry_count:,} entries"
            for metric in ("next event", "status")
            for entry_count in entry_counts
        ),
    )
    for backlog_kind in "paused", "delayed", "held", "five priorities":
        small_backlog_timings, large_backlog_timings = (
            measure_dispatch(backlog_kind, entry_count) for entry_count in entry_counts
        )
        print_row(
            backlog_kind,
            small_backlog_timings[0],
            large_backlog_timings[0],
            small_backlog_timings[1],
            large_backlog_timings[1],
        )


def benchmark_idle_workers(context):
    """CPU usage of 100 idle workers, and the latency from the return of accept to the handler's start"""
    idle_s = context.scale_count(3000) / 1000
    repeat_count = context.scale_count(200)

    def measure_blocking_workers():
        handler_started, latencies_s = threading.Semaphore(0), []

        def handle_entry(entry):
            latencies_s.append(time.perf_counter())
            handler_started.release()

        with (
            InboxStore(context.create_directory()) as inbox,
            Workers(inbox, handle_entry, retries=0, count=100),
        ):
            time.sleep(0.1)
            cpu_start_s = time.process_time()
            time.sleep(idle_s)
            cpu_time_s = time.process_time() - cpu_start_s
            for _ in range(repeat_count):
                inbox.accept(make_entry(context.generate_event()))
                accept_returned_s = time.perf_counter()
                handler_started.acquire()
                latencies_s[-1] -= accept_returned_s
                time.sleep(0.003)
        return cpu_time_s, latencies_s

    async def measure_async_workers():
        handler_started, latencies_s = asyncio.Semaphore(0), []

        async def handle_entry(entry):
            latencies_s.append(time.perf_counter())
            handler_started.release()

        async with (
            AsyncInboxStore(context.create_directory()) as inbox,
            AsyncWorkers(inbox, handle_entry, retries=0, count=100),
        ):
            await asyncio.sleep(0.1)
            cpu_start_s = time.process_time()
            await asyncio.sleep(idle_s)
            cpu_time_s = time.process_time() - cpu_start_s
            for _ in range(repeat_count):
                await inbox.accept(make_entry(context.generate_event()))
                accept_returned_s = time.perf_counter()
                await handler_started.acquire()
                latencies_s[-1] -= accept_returned_s
                await asyncio.sleep(0.003)
        return cpu_time_s, latencies_s

    print_header("interface", "% of a core", "median latency, ms", "max latency, ms")
    for interface, (cpu_time_s, latencies_s) in (
        ("blocking", measure_blocking_workers()),
        ("asyncio", asyncio.run(measure_async_workers())),
    ):
        print_row(interface, 100 * cpu_time_s / idle_s, median(latencies_s) * 1000, max(latencies_s) * 1000)
