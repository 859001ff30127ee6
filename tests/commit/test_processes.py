"""Tests with real processes: the owner lock, fork, exit, SIGINT and descriptor limits."""

import subprocess
import textwrap

import pytest

from inboxstore import InboxStore, StoreLockedError
from support import build_python_command, needs_posix, read_entry_files, run_python

pytestmark = needs_posix

PRELUDE = """
import asyncio, atexit, os, resource, signal, sys, threading, time, warnings
from inboxstore import *
warnings.simplefilter("ignore", DeprecationWarning)  # `fork` warns in a multithreaded process.
path = sys.argv[1]

def get_outcome(call, *arguments):
    try:
        call(*arguments)
        return "ok"
    except InboxError as error:
        return type(error).__name__
"""


def run_program(program, directory):
    return run_python(PRELUDE + textwrap.dedent(program), directory).split()


def start_program(program, directory):
    command = build_python_command(PRELUDE + textwrap.dedent(program), directory)
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_second_process_cannot_open_store_until_owner_is_killed(open_any_store, directory):
    program = """
        with InboxStore(path), JtiStore(path):
            print(flush=True)
            sys.stdin.read()
    """
    store = open_any_store()
    with start_program(program, directory) as owner:
        owner.stdout.readline()
        with pytest.raises(StoreLockedError, match=f"process {owner.pid}"), store:
            pass
        owner.kill()
    with store:
        pass


def test_forked_child_cannot_use_or_unlock_parent_store(directory):
    program = """
        inbox, unopened_jtis = InboxStore(path), JtiStore(path)
        inbox.add(InboxEntry("a", {}))
        if os.fork() == 0:
            print(get_outcome(inbox.get, "a"), get_outcome(inbox.add, InboxEntry("child", {})))
            print(get_outcome(inbox.close), get_outcome(unopened_jtis.seen, "j"))
            del inbox
            sys.exit()
        os.wait()
        print(get_outcome(InboxStore(path).counts), get_outcome(inbox.add, InboxEntry("b", {})))
    """
    assert run_program(program, directory) == ["StoreClosedError"] * 2 + [
        "ok",
        "ok",
        "StoreLockedError",
        "ok",
    ]
    assert set(read_entry_files(directory)) == {"a", "b"}


def test_forked_child_does_not_retain_lock_of_killed_parent(directory):
    program = """
        inbox = InboxStore(path)
        inbox.add(InboxEntry("a", {}))
        if os.fork() == 0:
            print(flush=True)
        sys.stdin.read()
    """
    with start_program(program, directory) as parent:
        parent.stdout.readline()
        parent.kill()
        parent.wait()
        with InboxStore(directory) as inbox:
            assert inbox.get("a")


def test_unclosed_store_works_in_atexit_and_does_not_block_exit(directory):
    program = """
        class Finalizer:
            def __del__(self, get_outcome=get_outcome, write=os.write):
                write(1, f"{get_outcome(self.inbox.start_next)} {get_outcome(self.inbox.close)}".encode())

        finalizer = Finalizer()
        finalizer.inbox = inbox = InboxStore(path)
        inbox.counts()
        atexit.register(inbox.accept_many, [InboxEntry(event_id, {}) for event_id in "ab"])
    """
    assert run_program(program, directory) == ["StoreClosedError", "ok"]
    assert set(read_entry_files(directory)) == {"a", "b"}


def test_writer_thread_does_not_retain_context_of_first_caller(directory, monkeypatch):
    # Free-threaded Python sets `thread_inherit_context` by default.
    monkeypatch.setenv("PYTHON_THREAD_INHERIT_CONTEXT", "1")
    program = """
        import contextvars, gc

        def use_store():
            current_store.set(InboxStore(path))
            current_store.get().add(InboxEntry("a", {}))

        current_store = contextvars.ContextVar("current")
        contextvars.Context().run(use_store)
        gc.collect()
        with InboxStore(path) as inbox:
            print(get_outcome(inbox.counts))
    """
    assert run_program(program, directory) == ["ok"]


def test_sigint_during_write_leaves_it_atomic_and_visible(directory):
    program = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted, original_rename = threading.Event(), os.rename

        def rename(*names, **dir_fds):
            while not interrupted.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                interrupted.wait(5)
            time.sleep(0.1)
            original_rename(*names, **dir_fds)

        with InboxStore(path) as inbox:
            os.rename = rename
            try:
                inbox.add(InboxEntry("a", {}))
            except KeyboardInterrupt:
                interrupted.set()
                print(inbox.get("a").state, inbox.start_next().state)
    """
    assert run_program(program, directory) == ["accepted", "started"]


@pytest.mark.slow
@pytest.mark.parametrize("descriptor_limit", [64, 16])
def test_1000_concurrent_writes_succeed_under_low_descriptor_limit(directory, descriptor_limit):
    program = f"""
        async def main():
            async with AsyncInboxStore(path) as inbox, AsyncJtiStore(path) as jtis:
                async def deliver_event(index):
                    assert await jtis.claim(str(index), time.time() * 2000)
                    return await inbox.accept(InboxEntry(index, {{}}))
                print(len(await asyncio.gather(*map(deliver_event, range(1000)))))

        resource.setrlimit(resource.RLIMIT_NOFILE, ({descriptor_limit}, {descriptor_limit}))
        asyncio.run(main())
    """
    assert run_program(program, directory) == ["1000"]
    assert len(read_entry_files(directory)) == 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    "interrupted_call", ["inbox.accept(entry)", "inbox.in_states('accepted')", "logging.info('')"]
)
def test_close_works_in_signal_handler_at_every_line(directory, interrupted_call):
    """SIGTERM is raised before each line of `interrupted_call`, concurrently with a write that logs."""
    program = f"""
        import itertools, logging
        logging.basicConfig(level="INFO", filename=os.devnull)
        from inboxstore._base import threads
        from inboxstore._storage import index
        threads._JOIN_TIMEOUT_S = index._MUTEX_TIMEOUT_S = 0.005
        entry = InboxEntry("a", {{}})

        def handle_signal(*arguments):
            writer = threading.Thread(target=get_outcome, args=[inbox.accept, entry])
            writer.start()
            writer.join(0.003)
            with InboxStore(path + "2"):
                inbox.close()
            InboxStore(path).counts()  # The lock has been released.

        def trace_line(frame, event, argument):
            if next(line_counter) == signal_line_index:
                signal.raise_signal(signal.SIGTERM)
            return trace_line

        signal.signal(signal.SIGTERM, handle_signal)
        for signal_line_index in itertools.count():
            # The store that the signal handler dropped may still be closing.
            inbox, line_counter = InboxStore(path, lock_timeout=30), itertools.count()
            inbox.accept(entry)
            sys.settrace(trace_line)
            get_outcome(lambda: {interrupted_call})
            sys.settrace(None)
            inbox.close()
            if next(line_counter) <= signal_line_index:
                break
        print(signal_line_index)
    """
    assert int(run_program(program, directory)[0]) > 20


@pytest.mark.slow
@pytest.mark.parametrize("patch_threads", [True, False])
def test_stores_work_when_gevent_patches_after_import(directory, patch_threads):
    pytest.importorskip("gevent")
    program = f"""
        inbox, jtis = InboxStore(path), JtiStore(path)
        import gevent.monkey
        gevent.monkey.patch_all(thread={patch_threads})

        def deliver_event(index):
            is_claimed = jtis.claim(str(index), time.time() * 2000)
            return is_claimed and inbox.accept_many([InboxEntry(index, {{}})] * 2)

        greenlets = gevent.joinall([gevent.spawn(deliver_event, index) for index in range(20)])
        print(sum(bool(greenlet.value) for greenlet in greenlets))
        inbox.close()
    """
    assert run_program(program, directory) == ["20"]


def test_lowered_int_digit_limit_rejects_call_without_failing_store(directory):
    program = """
        with InboxStore(path) as inbox:
            oversized_entry = InboxEntry("oversized", {}, seq=10**700)
            sys.set_int_max_str_digits(640)
            print(get_outcome(inbox.accept, oversized_entry), get_outcome(inbox.get, 10**700))
            print(get_outcome(lambda: InboxEntry("a", {}, seq=10**700)))
            print(get_outcome(InboxEntry, "a", {"n": 10**700}))
            print(get_outcome(inbox.accept, InboxEntry("b", {}, seq=10**639)))
    """
    assert run_program(program, directory) == ["InvalidInputError"] * 4 + ["ok"]
    assert set(read_entry_files(directory)) == {"b"}


def test_sigint_during_start_next_leaves_entry_accepted(directory):
    program = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        original_rename = os.rename

        def rename(*names, **dir_fds):
            os.rename = original_rename
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
            original_rename(*names, **dir_fds)

        with InboxStore(path) as inbox:
            inbox.add(InboxEntry("a", {}))
            os.rename = rename
            try:
                inbox.start_next(timeout=None)
            except KeyboardInterrupt:
                print(inbox.get("a").state, inbox.get("a").failures)
    """
    assert run_program(program, directory) == ["accepted", "0"]
