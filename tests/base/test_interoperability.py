"""Interoperability with third-party clocks and form objects, lazy imports and subinterpreters."""

import builtins
import os
import subprocess
import sys
from datetime import timedelta
from decimal import Decimal

import pytest

from inboxstore import InboxClient, InboxEntry, InboxSpool, InboxStore, InvalidInputError
from support import NOW, build_python_command, make_entry, require_modules, run_python

FROZEN_TIME_PROGRAM = """
    import asyncio, sys, threading
    from datetime import UTC, datetime, timedelta
    import freezegun, time_machine

    directory, package, import_time = sys.argv[1:]
    if import_time == "before":
        import inboxstore
    start_time = datetime(2020, 1, 1, tzinfo=UTC)
    freeze_time = freezegun.freeze_time if package == "freezegun" else time_machine.travel
    with freeze_time(start_time, tick=False) as frozen_clock:
        from inboxstore import *
        advance_time = frozen_clock.tick if package == "freezegun" else frozen_clock.shift
        with JtiStore(directory) as jtis:
            assert jtis.claim("j", (start_time.timestamp() + 60) * 1000) and jtis.seen("j")
            advance_time(timedelta(seconds=61))
            assert not jtis.seen("j")
        InboxSpool(directory).put(InboxEntry("a", {}))
        assert InboxClient(directory).get("a").updated_at == start_time + timedelta(seconds=61)
        is_released = threading.Event()

        def handle_entry(entry):
            is_released.wait()
            if not entry.failures:
                raise ValueError

        with InboxStore(directory) as inbox, Workers(inbox, handle_entry, retries=1) as workers:
            try:
                workers.drain(timeout=0.05)
            except TimeoutError:
                is_released.set()
            workers.drain()
            assert inbox.start_next(timeout=0.05) is None and inbox.get("a").failures == 1
            assert InboxClient(directory).status().problem is None
            advance_time(timedelta(hours=1))
            workers.drain()
            assert inbox.get("a").updated_at == start_time + timedelta(hours=1, seconds=61)

        async def main():
            async with AsyncInboxStore(directory) as inbox:
                await inbox.accept(InboxEntry("b", {}))
                wait_forever = lambda entry: asyncio.Event().wait()
                async with AsyncWorkers(inbox, wait_forever, retries=1, grace=0.05) as workers:
                    try:
                        await workers.drain(timeout=0.05)
                    except TimeoutError:
                        print("done")

        asyncio.run(main())
"""
LIFE_CYCLE_PROGRAM = """
from inboxstore import DamagedStoreError, InboxEntry, InboxSpool, InboxStore, Workers
InboxSpool(directory).put(InboxEntry("a", {}))
with InboxStore(directory) as inbox, Workers(inbox, id, retries=0) as workers:
    workers.drain()
    print(inbox.get("a").state, DamagedStoreError.__module__, flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("import_time", ["before", "while frozen"])
@pytest.mark.parametrize("package", ["freezegun", "time_machine"])
def test_stores_use_frozen_time_and_timeouts_still_expire(directory, package, import_time):
    require_modules("freezegun", "time_machine")
    assert run_python(FROZEN_TIME_PROGRAM, directory, package, import_time) == "done\n"


def test_spool_and_client_use_the_clock_argument(directory, clock):
    spool, client = InboxSpool(directory, clock=clock), InboxClient(directory, clock=clock)
    spool.put(make_entry("old", state="waiting"))
    clock.now += 100
    spool.put(make_entry("new"))
    assert client.get("old").updated_at.timestamp() == NOW
    assert client.find(since=timedelta(seconds=99)) == [make_entry("new")]
    client.retry("old")
    assert client.get("old").updated_at.timestamp() == NOW + 100
    clock.now = -1
    with pytest.raises(InvalidInputError, match="clock must return"):
        spool.put(make_entry("rejected"))


@pytest.mark.skipif(sys.version_info.minor < 15, reason="the tests on Windows run on Python 3.14")
def test_library_works_with_lazy_imports(directory):
    command = build_python_command(f"import sys; directory = sys.argv[1]{LIFE_CYCLE_PROGRAM}", directory)
    result = subprocess.run(
        command, env=os.environ | {"PYTHON_LAZY_IMPORTS": "all"}, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("closed inboxstore\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="the Windows bindings need ctypes")
def test_library_works_in_a_subinterpreter(directory):
    program = """
        import sys
        from concurrent import interpreters
        interpreter = interpreters.create()
        interpreter.prepare_main(directory=sys.argv[1])
        interpreter.exec(sys.argv[2])
        interpreter.close()
    """
    assert run_python(program, directory, LIFE_CYCLE_PROGRAM) == "closed inboxstore\n"


def test_hints_do_not_depend_on_the_width_of_hash(directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "hash", lambda value: 0)
        with InboxStore(directory) as inbox:
            inbox.accept_many([make_entry("closed", state="closed"), make_entry("a"), make_entry("b")])
        with InboxStore(directory) as inbox:
            assert inbox.counts() == {"accepted": 2, "started": 0, "waiting": 0, "closed": 1}


def parse_form(framework, query):
    require_modules(framework)
    pairs = [tuple(pair.split("=")) for pair in query.split("&")]
    if framework == "werkzeug":
        from werkzeug.datastructures import ImmutableMultiDict

        return ImmutableMultiDict(pairs)
    if framework == "starlette":
        from starlette.datastructures import FormData

        return FormData(pairs)
    from django.utils.datastructures import MultiValueDict

    return MultiValueDict({key: [value for pair_key, value in pairs if pair_key == key] for key, _ in pairs})


@pytest.mark.parametrize("framework", ["werkzeug", "django", "starlette"])
def test_form_is_accepted_with_single_fields_and_rejected_with_repeated_fields(framework):
    form = parse_form(framework, "id=a&tag=red")
    assert InboxEntry("a", form) == InboxEntry.from_event(form) == InboxEntry("a", {"id": "a", "tag": "red"})
    form = parse_form(framework, "id=a&tag=red&tag=blue")
    for create_entry in lambda: InboxEntry("a", form), lambda: InboxEntry.from_event(form):
        with pytest.raises(InvalidInputError, match=r"repeats the field 'tag'.*form\.getlist\(key\)"):
            create_entry()
    with pytest.raises(InvalidInputError, match=r"envelope\['form'\] (repeats|is of type FormData)"):
        InboxEntry("a", {"form": form})


def test_nested_mapping_that_json_would_store_as_empty_is_rejected():
    form = parse_form("werkzeug", "a=1")
    from werkzeug.datastructures import CombinedMultiDict

    assert InboxEntry("a", CombinedMultiDict([form])).envelope == {"a": "1"}
    with pytest.raises(InvalidInputError, match="would store as empty"):
        InboxEntry("a", {"values": CombinedMultiDict([form])})


@pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="the tests on Windows run on Python 3.14")
def test_a_frozendict_is_a_json_object_at_any_depth():
    envelope = builtins.frozendict(a=[builtins.frozendict(b=1)])
    assert InboxEntry("a", envelope).envelope == {"a": [{"b": 1}]}
    with pytest.raises(InvalidInputError, match=r"envelope\['a'\]\['b'\] is of type bytes"):
        InboxEntry("a", {"a": builtins.frozendict(b=b"")})


def test_error_for_a_decimal_recommends_parse_float():
    with pytest.raises(InvalidInputError, match=r"envelope\['total'\] is of type Decimal.*parse_float=str"):
        InboxEntry("a", {"total": Decimal("1.10")})
