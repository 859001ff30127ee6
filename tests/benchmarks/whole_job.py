"""Benchmarks an event's life cycle: claim, accept, start and close, each with a durable write."""

import asyncio
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from statistics import median

from backends import AsyncInboxStoreBackend, ExecutorAdapter, InboxStoreBackend, SqliteBackend
from inboxstore import AsyncWorkers, Workers
from throughput import ROUND_COUNT, run_in_threads
from workload import print_header, print_row, run_in_tasks


def run_inboxstore_in_threads(directory, events, concurrency):
    handled_semaphore = threading.Semaphore(0)
    with closing(InboxStoreBackend(directory)) as backend:
        with Workers(
            backend.inbox,
            lambda entry: entry.envelope and handled_semaphore.release(),
            retries=0,
            count=concurrency,
        ):
            run_in_threads(concurrency, backend.accept, events)
            for _ in events:
                handled_semaphore.acquire()
        assert backend.inbox.counts()["closed"] == len(events)


def run_sqlite_in_threads(directory, events, concurrency):
    """Process `events` with sqlite3. Each event is submitted to a worker thread, so no worker polls."""
    with closing(SqliteBackend(directory)) as db, ThreadPoolExecutor(concurrency) as workers:

        def send_event(event):
            db.accept(event)
            futures.append(workers.submit(lambda: db.update(db.start())))

        futures = []
        run_in_threads(concurrency, send_event, events)
        for future in futures:
            future.result()


async def run_inboxstore_in_tasks(directory, events, concurrency):
    async def handle_entry(entry):
        assert entry.envelope
        handled_semaphore.release()

    backend, handled_semaphore = AsyncInboxStoreBackend(directory), asyncio.Semaphore(0)
    async with AsyncWorkers(backend.inbox, handle_entry, retries=0, count=concurrency):
        await run_in_tasks(concurrency, backend.accept, events)
        for _ in events:
            await handled_semaphore.acquire()
    assert (await backend.inbox.counts())["closed"] == len(events)
    await backend.close()


async def run_sqlite_in_tasks(directory, events, concurrency):
    async def send_event(event):
        await db.accept(event)
        stored_semaphore.release()

    async def process_event(_):
        await stored_semaphore.acquire()
        await db.update(await db.start())

    stored_semaphore = asyncio.Semaphore(0)
    with closing(ExecutorAdapter(SqliteBackend(directory))) as db:
        await asyncio.gather(
            run_in_tasks(concurrency, send_event, events), run_in_tasks(concurrency, process_event, events)
        )


@contextmanager
def run_busy_thread(is_enabled):
    def consume_cpu():
        while is_enabled:
            sum(range(100))

    thread = threading.Thread(target=consume_cpu)
    thread.start()
    try:
        yield
    finally:
        is_enabled = False
        thread.join()


def benchmark_life_cycle(context):
    """events per second, with as many senders as workers, including open and close (medians)"""
    thread_runners = (run_inboxstore_in_threads, run_sqlite_in_threads)
    task_runners = (run_inboxstore_in_tasks, run_sqlite_in_tasks)
    print_header("load", "inboxstore", "sqlite3", "ratio")
    for load_label, runners, concurrency, event_count in [
        ("100 tasks", task_runners, 100, 2000),
        ("16 threads", thread_runners, 16, 2000),
        ("1 task", task_runners, 1, 400),
        ("1 thread", thread_runners, 1, 400),
        ("16 threads and a busy thread", thread_runners, 16, 80),
    ]:
        rates_by_runner = defaultdict(list)
        for _ in range(ROUND_COUNT):
            events = context.generate_events(event_count)
            for runner in runners:
                directory = context.create_directory()
                with run_busy_thread("busy" in load_label):
                    start_s = time.perf_counter()
                    if coroutine := runner(directory, events, min(concurrency, len(events))):
                        asyncio.run(coroutine)
                    rates_by_runner[runner].append(len(events) / (time.perf_counter() - start_s))
        inboxstore_rate, sqlite_rate = map(median, rates_by_runner.values())
        print_row(load_label, inboxstore_rate, sqlite_rate, inboxstore_rate / sqlite_rate)
