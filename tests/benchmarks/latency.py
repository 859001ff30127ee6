"""Benchmarks call latency and event loop stalls."""

import asyncio
import time
from datetime import timedelta
from statistics import quantiles

from backends import ASYNC_BACKENDS
from inboxstore import AsyncInboxStore, AsyncJtiStore
from workload import UNTIL_MS, await_if_needed, create_jti_directory, print_header, print_row, run_in_tasks


async def compute_in_slices():
    while True:
        slice_end_s = time.perf_counter() + 0.001
        while time.perf_counter() < slice_end_s:
            pass
        await asyncio.sleep(0)


def benchmark_accept_latency(context):
    """milliseconds for claim and accept together; the busy loop computes in slices of 1 ms"""

    async def measure_percentiles(backend, task_count, is_loop_busy):
        async def time_accept(event):
            start_s = time.perf_counter()
            await backend.accept(event)
            latencies_ms.append((time.perf_counter() - start_s) * 1000)

        latencies_ms = []
        await backend.accept(context.generate_event())
        load_task = asyncio.create_task(run_in_tasks(task_count, time_accept, context.generate_events(2000)))
        background_task = asyncio.create_task(compute_in_slices() if is_loop_busy else asyncio.sleep(0))
        await asyncio.wait([load_task], timeout=context.scale_count(5))
        load_task.cancel()
        background_task.cancel()
        await await_if_needed(backend.close())
        if len(latencies_ms) < 2:
            return "starved", "starved"
        percentiles = quantiles(latencies_ms, n=100, method="inclusive")
        return percentiles[49], percentiles[98]

    print_header(
        "tasks",
        "loop",
        *(f"{name} {percentile}" for name in ASYNC_BACKENDS for percentile in ("p50", "p99")),
    )
    for is_loop_busy in False, True:
        for task_count in 1, 100:
            percentile_pairs = [
                asyncio.run(
                    measure_percentiles(create_backend(context.create_directory()), task_count, is_loop_busy)
                )
                for create_backend in ASYNC_BACKENDS.values()
            ]
            print_row(
                task_count,
                "busy" if is_loop_busy else "idle",
                *(latency_ms for pair in percentile_pairs for latency_ms in pair),
            )


async def measure_max_stall(coroutine):
    """Run `coroutine`, and return the maximum wake-up delay in milliseconds of a 1 ms sleep loop."""
    task = asyncio.create_task(coroutine)
    max_stall_s = 0.0
    while not task.done():
        sleep_start_s = time.perf_counter()
        await asyncio.sleep(0.001)
        max_stall_s = max(max_stall_s, time.perf_counter() - sleep_start_s - 0.001)
    await task
    return max_stall_s * 1000


def benchmark_loop_stalls(context):
    """maximum wake-up delay of a task that sleeps for 1 ms in a loop"""

    async def measure_operation(label, coroutine):
        start_s = time.perf_counter()
        max_stall_ms = await measure_max_stall(coroutine)
        print_row(label, time.perf_counter() - start_s, max_stall_ms)

    async def main():
        await measure_operation(f"open, {context.scale_count(100_000):,} entries", inbox.counts())
        await measure_operation("prune half of them", inbox.prune(timedelta(0)))
        await measure_operation(f"open, {2 * row_count:,} jti rows", jtis.seen("a"))
        await measure_operation("compact, dropping half of them", jtis.prune())
        await asyncio.gather(inbox.close(), jtis.close())

    row_count = context.scale_count(100_000)
    inbox = AsyncInboxStore(context.create_populated_directory(100_000))
    jtis = AsyncJtiStore(
        create_jti_directory(context, row_count, expired_count=row_count), clock=lambda: UNTIL_MS / 1000 - 30
    )
    print_header("operation", "duration, s", "max stall, ms")
    asyncio.run(main())
