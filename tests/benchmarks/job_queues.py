"""Benchmarks an event's life cycle against Oban and huey, which are not dependencies of the project.

This section requires `pip install huey oban 'psycopg[binary]'`, and `pg_ctl` on the PATH or in
/usr/lib/postgresql/*/bin.
"""

import asyncio
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from throughput import ROUND_COUNT, run_in_threads
from whole_job import run_inboxstore_in_tasks, run_inboxstore_in_threads
from workload import print_header, print_row, run_in_tasks


def find_pg_ctl():
    search_directories = [
        *os.get_exec_path(),
        *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)),
    ]
    return shutil.which("pg_ctl", path=os.pathsep.join(search_directories))


@contextmanager
def run_postgres(parent_directory):
    """Start PostgreSQL with default durability, listening only on a Unix socket, and yield its URL."""
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL cannot run as root.
    with tempfile.TemporaryDirectory(dir=parent_directory) as server_directory:
        if user:
            shutil.chown(server_directory, user)
        run_as_user = partial(
            subprocess.run, user=user, cwd=server_directory, check=True, stdout=subprocess.DEVNULL
        )
        pg_ctl = find_pg_ctl(), f"--pgdata={server_directory}/data"
        run_as_user([*pg_ctl, "init", "--options=--username=inboxstore --auth=trust"])
        run_as_user(
            [
                *pg_ctl,
                "start",
                f"--log={server_directory}/log",
                f"--options=-c listen_addresses= -k {server_directory}",
            ]
        )
        try:
            yield f"postgresql://inboxstore@/postgres?host={server_directory}"
        finally:
            run_as_user([*pg_ctl, "stop"])


async def measure_oban_seconds(database_url, events, concurrency):
    """Return the seconds until the last handler runs, excluding setup and the last acknowledgements."""
    import oban.schema

    @oban.worker(queue="events")
    class EventWorker:
        async def process(self, job):
            handled_semaphore.release()

    handled_semaphore = asyncio.Semaphore(0)
    pool = await oban.Oban.create_pool(database_url, min_size=10, max_size=10)
    await oban.schema.install(pool)
    async with oban.Oban(pool=pool, queues={"events": concurrency}):
        start_s = time.perf_counter()
        await run_in_tasks(concurrency, EventWorker.enqueue, events)
        for _ in events:
            await handled_semaphore.acquire()
        duration_s = time.perf_counter() - start_s
    await oban.schema.uninstall(pool)
    await pool.close()
    return duration_s


def run_huey_in_threads(directory, events, concurrency):
    """Process `events` with huey. Each job is submitted to a thread, because huey's consumer would poll."""
    import huey

    queue = huey.SqliteHuey(filename=str(directory / "db"), fsync=True, results=False, timeout=60)
    enqueue, futures = queue.task(name="work")(lambda event: None), []
    with ThreadPoolExecutor(concurrency) as workers:

        def send_event(event):
            enqueue(event)
            futures.append(workers.submit(lambda: queue.execute(queue.dequeue())))

        run_in_threads(concurrency, send_event, events)
        for future in futures:
            future.result()


def benchmark_job_queues(context):
    """events per second, compared with Oban on PostgreSQL and huey on SQLite (medians)"""
    if not (find_spec("huey") and find_spec("oban") and find_pg_ctl()):
        print("Not run.", __doc__.partition("\n\n")[2])
        return

    def measure_runner_seconds(runner, events, concurrency):
        if runner is measure_oban_seconds:
            return asyncio.run(runner(database_url, events, concurrency))
        directory, start_s = context.create_directory(), time.perf_counter()
        if coroutine := runner(directory, events, concurrency):
            asyncio.run(coroutine)
        return time.perf_counter() - start_s

    print_header("load", "peer", "inboxstore, events/s", "peer, events/s", "ratio")
    with run_postgres(context.scratch_directory.parent) as database_url:
        for load_label, peer, runners, concurrency in [
            ("100 tasks", "Oban", (run_inboxstore_in_tasks, measure_oban_seconds), 100),
            ("1 task", "Oban", (run_inboxstore_in_tasks, measure_oban_seconds), 1),
            ("16 threads", "huey", (run_inboxstore_in_threads, run_huey_in_threads), 16),
            ("1 thread", "huey", (run_inboxstore_in_threads, run_huey_in_threads), 1),
        ]:
            events_per_round = [
                context.generate_events(400 if concurrency == 1 else 2000) for _ in range(ROUND_COUNT)
            ]
            event_rates = [
                [len(events) / measure_runner_seconds(runner, events, concurrency) for runner in runners]
                for events in events_per_round
            ]
            inboxstore_rate, peer_rate = map(median, zip(*event_rates, strict=True))
            print_row(load_label, peer, inboxstore_rate, peer_rate, inboxstore_rate / peer_rate)
