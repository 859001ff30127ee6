"""A process whose main loop is `run()`. The process prints a line when each handler begins and ends.

The envelope's `gate_file` and `action` select the handler's behaviour.
Arguments: interface, directory, and the workers' options as JSON.
"""

import asyncio
import atexit
import json
import logging
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from inboxstore import AsyncInboxStore, AsyncWorkers, InboxStore, Workers
from inboxstore._commit.engine import Engine
from inboxstore._workers.supervisor import main_loop, process

interface, directory, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
process._EXIT_TIMEOUT_S = options.pop("exit_timeout_s", process._EXIT_TIMEOUT_S)
main_loop._SHUTDOWN_TIMEOUT_S = Engine.timing.min_stall_timeout_s = options.pop("stuck_timeout_s", 4)
executor = ThreadPoolExecutor(20)
logging.basicConfig()


def print_line(*values):
    os.write(1, f"{' '.join(map(str, values))}\n".encode())


def run_action(entry):
    print_line("begin", entry.event_id)
    if gate_file := entry.envelope.get("gate_file"):
        while not os.path.exists(gate_file):
            time.sleep(0.005)
    match entry.envelope.get("action"):
        case "stop":
            workers.stop()
        case "print":
            print("buffered")
        case "delete the lock file":
            os.unlink(f"{directory}/inbox.lock")
        case "use a process pool":
            with multiprocessing.get_context("fork").Pool(2) as process_pool:
                assert process_pool.map(abs, [-1, -2]) == [1, 2]
        case "signal a child":
            if not (child_pid := os.fork()):
                time.sleep(30)
                os._exit(0)
            os.kill(child_pid, signal.SIGTERM)
            print_line("child", os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
        case "fork":
            if not (child_pid := os.fork()):
                return {
                    "exit": lambda: sys.exit(7),
                    "exec": lambda: os.execv("/nonexistent", ["x"]),
                    "return": int,
                }[entry.type]()
            print_line("child", os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
        case "exit slowly":
            atexit.register(lambda: (print_line("exiting"), time.sleep(0.5)))
    print_line("end", entry.event_id)


def handle_entry(entry):
    return executor.submit(run_action, entry).result() if "gate_file" in entry.envelope else run_action(entry)


async def handle_entry_async(entry):
    if entry.type == "own executor":
        # On cancellation, `own_executor.__exit__` joins its thread, which blocks the event loop.
        with ThreadPoolExecutor() as own_executor:
            return await asyncio.wrap_future(own_executor.submit(run_action, entry))
    await asyncio.wrap_future(
        executor.submit(run_action, entry)
    ) if "gate_file" in entry.envelope else run_action(entry)


def on_error(entry, error):
    print_line("hook", entry.event_id)


async def main():
    global workers
    inbox = AsyncInboxStore(directory, lock_timeout=60)
    handler = handle_entry if interface == "plain" else handle_entry_async
    workers = AsyncWorkers(inbox, handler, on_error=on_error, **options)
    await workers.run()


if interface == "blocking":
    workers = Workers(InboxStore(directory, lock_timeout=60), handle_entry, on_error=on_error, **options)
    workers.run()
else:
    asyncio.run(main())
