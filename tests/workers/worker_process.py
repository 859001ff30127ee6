"""Runs workers until SIGTERM, and prints a line when each handler begins and ends.

The envelope's `duration_s` and `action` select the handler's behaviour.
Arguments: interface, directory, retries, and the maximum file size in bytes (0 for no limit).
"""

import asyncio
import os
import signal
import sys
import time

from inboxstore import AsyncInboxStore, AsyncWorkers, InboxStore, Workers

interface, directory, retries, max_file_size = sys.argv[1:]
WORKER_OPTIONS = {"retries": int(retries), "grace": 0.2}


def limit_file_size(max_bytes):
    import resource  # `resource` is unavailable on Windows.

    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def begin_handler(entry):
    os.write(1, f"begin {entry.event_id}\n".encode())
    return entry.envelope.get("duration_s", 0)


def finish_handler(entry):
    match entry.envelope.get("action"):
        case "crash":
            os._exit(9)
        case "fill the disk":
            limit_file_size(1)
        case "delete the lock file":
            os.unlink(f"{directory}/inbox.lock")
    os.write(1, f"end {entry.event_id}\n".encode())


def handle_entry(entry):
    time.sleep(begin_handler(entry))
    finish_handler(entry)


async def handle_entry_async(entry):
    await asyncio.sleep(begin_handler(entry))
    finish_handler(entry)


def run_blocking():
    with InboxStore(directory) as inbox, Workers(inbox, handle_entry, **WORKER_OPTIONS) as workers:
        signal.signal(signal.SIGTERM, lambda *arguments: workers.stop())
        os.write(1, b"ready\n")
        workers.wait()


async def run_async():
    async with (
        AsyncInboxStore(directory) as inbox,
        AsyncWorkers(inbox, handle_entry_async, **WORKER_OPTIONS) as workers,
    ):
        signal.signal(signal.SIGTERM, lambda *arguments: workers.stop())
        os.write(1, b"ready\n")
        await workers.wait()


if int(max_file_size):
    limit_file_size(int(max_file_size))
run_blocking() if interface == "blocking" else asyncio.run(run_async())
