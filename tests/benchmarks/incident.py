"""Benchmarks the commands on a large store after an outage, while the owner process runs."""

import asyncio
import subprocess
import sys
import time
from datetime import timedelta

from inboxstore import AsyncInboxStore
from workload import make_entry, measure_seconds, print_header, print_row, run_in_tasks

PLAIN_PARSE_SCRIPT = """
import json, os, sys
for name in os.listdir(sys.argv[1]):
    if name.startswith("entry-"):
        with open(f"{sys.argv[1]}/{name}", "rb") as file:
            json.loads(file.read())
"""


def time_python_process(*arguments):
    start_s = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_s


def benchmark_commands(context):
    """seconds per command process, with a third of the entries parked and a third delayed"""

    async def fail_entry(indexed_entry):
        entry_index, entry = indexed_entry
        await inbox.fail(
            entry.event_id, f"HTTP {500 + entry_index % 4}", retry_in=timedelta(hours=entry_index % 2) or None
        )

    async def measure_command_and_max_accept(*arguments):
        command_task = asyncio.create_task(
            asyncio.to_thread(time_python_process, "-m", "inboxstore", *arguments)
        )
        latencies_s = []
        while not command_task.done():
            latencies_s.append(await measure_seconds(inbox.accept, make_entry(context.generate_event())))
            await asyncio.sleep(0.01)
        return await command_task, max(latencies_s) * 1000

    async def main():
        states = "started", "started", "closed"
        await inbox.accept_many(
            make_entry(context.generate_event(), state=states[index % 3])
            for index in range(context.scale_count(100_000))
        )
        await run_in_tasks(1000, fail_entry, enumerate(await inbox.in_states("started")))
        event_id = (await inbox.oldest("waiting")).event_id
        plain_parse_s = time_python_process("-c", PLAIN_PARSE_SCRIPT, directory)
        print_header("read command", "seconds", "ratio to a plain parse")
        for command in (
            "stats",
            "list",
            "list --json",
            "list --error 503",
            "check",
            "retry --all --dry-run",
            f"show {event_id}",
        ):
            command_name, *arguments = command.split()
            duration_s = time_python_process("-m", "inboxstore", command_name, directory, *arguments)
            print_row(command.removesuffix(event_id), duration_s, duration_s / plain_parse_s)
        print()
        print_header("other command", "seconds", "max concurrent accept latency, ms")
        for label, *arguments in [
            ("backup", f"{directory}-copy"),
            ("retry of one", event_id),
            ("retry --all --pending", "--all", "--pending"),
            ("erase --since 1d", "--since=1d"),
            ("prune", "--older-than=0s"),
        ]:
            print_row(label, *await measure_command_and_max_accept(label.split()[0], directory, *arguments))
        await inbox.close()

    inbox = AsyncInboxStore(directory := context.create_directory())
    asyncio.run(main())
