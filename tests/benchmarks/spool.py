"""Benchmarks `InboxSpool.put`, and the ingestion of spooled files by the owner process."""

import json
import os
import time
from statistics import median

from inboxstore import InboxSpool, InboxStore
from workload import make_entry, print_header, print_row


def benchmark_put(context):
    """microseconds per put, compared with raw system calls on pre-encoded bytes (medians)"""

    def write_raw_file(file_index):
        fd = os.open("temporary", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory_fd)
        os.write(fd, data)
        os.fsync(fd)
        os.close(fd)
        os.rename("temporary", str(file_index), src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
        os.fsync(directory_fd)

    event = context.generate_event()
    spool, entry, data = InboxSpool(context.create_directory()), make_entry(event), json.dumps(event).encode()
    directory_fd = os.open(context.create_directory(), os.O_RDONLY)
    put_durations_s, raw_durations_s = [], []
    for file_index in range(context.scale_count(2000)):
        for durations_s, write_file, argument in (
            (put_durations_s, spool.put, entry),
            (raw_durations_s, write_raw_file, file_index),
        ):
            start_s = time.perf_counter()
            write_file(argument)
            durations_s.append(time.perf_counter() - start_s)
    os.close(directory_fd)
    print_header("put", "raw system calls", "ratio of times")
    print_row(
        median(put_durations_s) * 1e6,
        median(raw_durations_s) * 1e6,
        median(put_durations_s) / median(raw_durations_s),
    )


def benchmark_ingestion(context):
    """ingestion by the owner process: time per file at open, delay of a single file, and idle CPU usage"""
    print_header("backlog", "per file, µs", "max delay, ms", "idle, % of a core")
    for file_count in context.scale_count(10_000), context.scale_count(100_000):
        spool = InboxSpool(directory := context.create_directory())
        for _ in range(file_count):
            spool.put(make_entry(context.generate_event()))
        start_s = time.perf_counter()
        with InboxStore(directory) as inbox:
            per_file_s = (time.perf_counter() - start_s) / file_count
            delays_s = []
            for _ in range(context.scale_count(50)):
                spool.put(entry := make_entry(context.generate_event()))
                start_s = time.perf_counter()
                while not inbox.get(entry.event_id):
                    time.sleep(0.001)
                delays_s.append(time.perf_counter() - start_s)
            cpu_start_s = time.process_time()
            idle_s = context.scale_count(3000) / 1000
            time.sleep(idle_s)
            print_row(
                f"{file_count:,}",
                per_file_s * 1e6,
                max(delays_s) * 1000,
                100 * (time.process_time() - cpu_start_s) / idle_s,
            )
