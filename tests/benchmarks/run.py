"""Benchmarks the blocking and asyncio interfaces of inboxstore against sqlite3 and plain file writes.

    PYTHONPATH=src python3 tests/benchmarks/run.py [--dir DIR] [SECTION ...]

DIR needs 15 GB and 3 million inodes, on a real disk: on tmpfs, flushes are no-ops,
so the results are invalid.
"""

import argparse
import logging
import os
import platform
import tempfile
from pathlib import Path

import client
import cliffs
import growth
import history
import incident
import job_queues
import latency
import spool
import throughput
import whole_job
import work
from workload import BenchmarkContext

SECTIONS = {
    "whole": whole_job.benchmark_life_cycle,
    "queues": job_queues.benchmark_job_queues,
    "throughput": throughput.benchmark_throughput,
    "batches": throughput.benchmark_batches,
    "latency": latency.benchmark_accept_latency,
    "methods": growth.benchmark_inbox_methods,
    "claims": growth.benchmark_jti_methods,
    "open": history.benchmark_open,
    "backlog": history.benchmark_backlog_memory,
    "million": history.benchmark_million_entries,
    "sizes": growth.benchmark_envelope_sizes,
    "commands": incident.benchmark_commands,
    "starts": work.benchmark_start_next,
    "control": work.benchmark_dispatch,
    "idle": work.benchmark_idle_workers,
    "client": client.benchmark_client,
    "put": spool.benchmark_put,
    "incoming": spool.benchmark_ingestion,
    "stalls": latency.benchmark_loop_stalls,
    "backlogs": cliffs.benchmark_backlog_throughput,
    "large-log": cliffs.benchmark_large_jti_log,
    "large-inbox": cliffs.benchmark_large_inbox,
    "steady": growth.benchmark_steady_state,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"one of: {', '.join(SECTIONS)}")
    parser.add_argument("--dir", default="/var/tmp")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every count")
    parser.add_argument(
        "--cold", action="store_true", help="also measure after dropping the page cache (requires root)"
    )
    options = parser.parse_args()
    if unknown_sections := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section: {', '.join(unknown_sections)}")
    logging.disable(logging.WARNING)  # Warnings about pauses and recoveries would interrupt the tables.
    print(f"Python {platform.python_version()} on {platform.system()}, {os.cpu_count()} cores")
    # Files are deleted only after the last section, because deletions slow down later file creation on ext4.
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch_directory:
        context = BenchmarkContext(Path(scratch_directory), options.scale, options.cold)
        for section_name in options.sections or SECTIONS:
            print(f"\n{section_name}: {SECTIONS[section_name].__doc__}\n", flush=True)
            SECTIONS[section_name](context)


if __name__ == "__main__":
    main()
