"""Benchmarks the events per second of inboxstore against sqlite3 and plain files."""

import asyncio
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import median

from backends import ASYNC_BACKENDS, BLOCKING_BACKENDS, SqliteBackend
from workload import (
    STORE_CLASSES_BY_INTERFACE,
    await_if_needed,
    make_entry,
    measure_seconds,
    print_header,
    print_row,
    run_in_tasks,
)

ROUND_COUNT = 5


def run_in_threads(thread_count, action, items):
    with ThreadPoolExecutor(thread_count) as pool:
        list(
            pool.map(
                lambda start_index: list(map(action, items[start_index::thread_count])), range(thread_count)
            )
        )


async def measure_rates(backend, run_load, events):
    await await_if_needed(backend.accept(events[0]))
    rates_by_operation = {
        operation: len(events[1:]) / await measure_seconds(run_load, getattr(backend, operation), events[1:])
        for operation in ("accept", "update")
    }
    await await_if_needed(backend.close())
    return rates_by_operation


def benchmark_throughput(context):
    """events per second, and the ratio to each backend (medians of alternating rounds)"""
    print_header("load", "operation", "inboxstore", "sqlite3", "ratio", "plain files", "ratio")
    for load_label, run_load, backends in [
        ("100 tasks", partial(run_in_tasks, 100), ASYNC_BACKENDS),
        ("16 threads", partial(run_in_threads, 16), BLOCKING_BACKENDS),
        ("1 task", partial(run_in_tasks, 1), ASYNC_BACKENDS),
        ("1 thread", partial(run_in_threads, 1), BLOCKING_BACKENDS),
    ]:
        rounds_by_backend = defaultdict(list)
        for _ in range(ROUND_COUNT):
            events = context.generate_events(1500)
            for name, create_backend in backends.items():
                rounds_by_backend[name].append(
                    asyncio.run(measure_rates(create_backend(context.create_directory()), run_load, events))
                )
        for operation in "accept", "update":
            inboxstore_rate, sqlite_rate, plain_files_rate = (
                median(rates_by_operation[operation] for rates_by_operation in backend_rounds)
                for backend_rounds in rounds_by_backend.values()
            )
            print_row(
                load_label,
                operation,
                inboxstore_rate,
                sqlite_rate,
                inboxstore_rate / sqlite_rate,
                plain_files_rate,
                inboxstore_rate / plain_files_rate,
            )


def benchmark_batches(context):
    """events per second into the inbox alone, without a jti"""

    async def measure_accept_many(store_class, events):
        inbox = store_class(context.create_directory())
        await await_if_needed(inbox.counts())

        async def store_events():
            for start_index in range(0, len(events), 500):
                await await_if_needed(
                    inbox.accept_many(map(make_entry, events[start_index : start_index + 500]))
                )

        duration_s = await measure_seconds(store_events)
        await await_if_needed(inbox.close())
        return duration_s

    async def measure_concurrent_accepts(events):
        async with STORE_CLASSES_BY_INTERFACE["asyncio"][0](context.create_directory()) as inbox:
            return await measure_seconds(
                run_in_tasks, 100, lambda event: inbox.accept(make_entry(event)), events
            )

    async def measure_sqlite_transactions(events):
        with closing(SqliteBackend(context.create_directory())) as db:
            return sum(
                [
                    await measure_seconds(db.accept_many, events[index : index + 500])
                    for index in range(0, len(events), 500)
                ]
            )

    measurements = {
        f"accept_many of 500, {name}": partial(measure_accept_many, store_classes[0])
        for name, store_classes in STORE_CLASSES_BY_INTERFACE.items()
    }
    measurements |= {
        "accept from 100 tasks": measure_concurrent_accepts,
        "sqlite3, 500 per transaction": measure_sqlite_transactions,
    }
    rates_by_method = defaultdict(list)
    for _ in range(ROUND_COUNT):
        events = context.generate_events(2000)
        for name, measure_duration in measurements.items():
            rates_by_method[name].append(len(events) / asyncio.run(measure_duration(events)))
    print_header("method", "events/s")
    for name, event_rates in rates_by_method.items():
        print_row(name, median(event_rates))
