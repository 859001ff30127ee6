"""No error message, log record or command output contains `CANARY`, which is in a token and an envelope."""

import errno
import logging
import pickle
import traceback
from datetime import timedelta

import pytest

from inboxstore import InboxEntry, InboxError, InboxSpool, Secret
from inboxstore._cli.main import main
from simulated_disk import SimulatedDisk, make_os_error
from simulation import PATH, mount_disk
from support import CANARY, UNTIL_MS, get_entry_path, wait_until, write_private


def make_secret_entry(event_id="a", envelope=None, **fields):
    claims = {"token": CANARY, "token_iat": 1, "token_jti": "j"}
    return InboxEntry(event_id, envelope or {"secret": CANARY}, **claims | fields)


def collect_error_text(error):
    """Return all text that an error report could show for `error`, with suppressed context and attributes."""
    if error is None:
        return ""
    text_parts = [
        *traceback.format_exception(error),
        repr(error),
        repr(vars(error)),
        repr(getattr(error, "object", "")),
    ]
    return "".join(text_parts) + collect_error_text(error.__cause__) + collect_error_text(error.__context__)


def assert_raises_without_leak(action, *arguments, **keywords):
    with pytest.raises((InboxError, OSError, TypeError)) as exc_info:
        action(*arguments, **keywords)
    assert CANARY not in collect_error_text(exc_info.value)


@pytest.fixture(autouse=True)
def check_logs_for_canary(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    for record in caplog.get_records("call"):
        assert CANARY not in repr(vars(record)) + collect_error_text(record.exc_info and record.exc_info[1])


def test_collect_error_text_includes_suppressed_context():
    with pytest.raises(InboxError) as exc_info:
        try:
            (CANARY + "\ud800").encode()
        except UnicodeError:
            raise InboxError from None
    assert CANARY in collect_error_text(exc_info.value)


def test_str_repr_and_pickle_do_not_leak_secrets(inbox):
    stored_entry = inbox.add(make_secret_entry())
    assert CANARY not in f"{stored_entry} {stored_entry!r} {[stored_entry.token]} {inbox!r}"
    assert_raises_without_leak(pickle.dumps, stored_entry)


def test_validation_errors_do_not_leak_secrets():
    surrogate_text = CANARY + "\ud83d" + "\ude00"
    for invalid_value in (
        surrogate_text,
        CANARY.encode(),
        {CANARY},
        {CANARY.encode(): 1},
        {surrogate_text: 1},
        Secret(CANARY),
        CANARY * 2**23,
    ):
        assert_raises_without_leak(make_secret_entry, envelope={"fine": CANARY, "bad": invalid_value})
    assert_raises_without_leak(make_secret_entry, envelope={"invocation_token": CANARY})
    assert_raises_without_leak(InboxEntry.from_event, {"invocation_token": CANARY})
    for field_name in "seq", "token_iat", "state", "deliveries":
        assert_raises_without_leak(make_secret_entry, **{field_name: CANARY})
    for field_name in "event_id", "type", "run_id", "token", "token_jti":
        assert_raises_without_leak(make_secret_entry, **{field_name: surrogate_text})


def test_rejected_calls_do_not_leak_secrets(inbox, jtis):
    inbox.add(make_secret_entry())
    assert_raises_without_leak(inbox.add, make_secret_entry())
    assert_raises_without_leak(inbox.add, {"invocation_token": CANARY})
    assert_raises_without_leak(inbox.redelivered, "unknown", CANARY, 1, "j")
    assert_raises_without_leak(inbox.replace_token, "a", "j", CANARY, 1)
    assert_raises_without_leak(inbox.set_state, "a", "closed", expect="waiting")
    assert_raises_without_leak(jtis.claim, CANARY * 1000, UNTIL_MS)
    assert_raises_without_leak(jtis.claim, "j", CANARY)


@pytest.mark.parametrize("failing_call", ["open", "write", "fsync", "rename", "unlink", "stat", "read"])
@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EIO, None])
def test_disk_errors_do_not_leak_secrets(open_inbox, failing_call, error_number):
    def inject_fault(call_name, *arguments):
        if call_name == failing_call:
            raise make_os_error(error_number) if error_number else MemoryError

    def write_prune_and_reopen():
        with inbox:
            inbox.accept(make_secret_entry(state="closed"))
            inbox.accept(make_secret_entry("b"))
            inbox.prune(timedelta(0))
        with open_inbox(PATH):
            pass

    with mount_disk(SimulatedDisk()) as disk:
        inbox = open_inbox(PATH)
        inbox.counts()
        disk.before_call = inject_fault
        assert_raises_without_leak(write_prune_and_reopen)
        assert_raises_without_leak(inbox.accept, make_secret_entry())
        if error_number and failing_call not in ("unlink", "read"):
            assert_raises_without_leak(InboxSpool(PATH).put, make_secret_entry())


def run_every_command(directory, capsys):
    read_only_commands = [["stats"], ["list"], ["show", "a"], ["check"]]
    for command, *arguments in [
        *read_only_commands,
        ["set-state", "a", "waiting"],
        ["prune", "--older-than=9d"],
        ["retry", "a"],
        ["erase", "--since=1d", "--dry-run"],
        ["backup", f"{directory}-copy"],
        ["repair"],
    ]:
        for format_flags in [], ["--json"]:
            main([command, str(directory), *arguments, *format_flags])
    output = "".join(capsys.readouterr())
    assert output and CANARY not in output


def test_commands_do_not_leak_secrets(open_inbox, directory, capsys):
    with open_inbox() as inbox:
        inbox.add(make_secret_entry())
        inbox.add(make_secret_entry("b", {"shown": "on request"}))
    assert main(["show", str(directory), "b", "--envelope"]) == 0
    run_every_command(directory, capsys)


@pytest.mark.slow
def test_damaged_files_do_not_leak_secrets(open_inbox, open_jtis, directory, capsys):
    with open_inbox() as inbox:
        inbox.add(make_secret_entry())
    valid_data = get_entry_path(directory, "a").read_bytes()
    quoted_canary = f'"{CANARY}"'.encode()
    for damaged_data in [
        valid_data[:-1],
        valid_data + b"\xff",
        quoted_canary,
        valid_data.replace(b'"accepted"', quoted_canary),
        valid_data.replace(b'"seq"', quoted_canary),
        valid_data.replace(b'"seq"', quoted_canary + b':1,"seq"'),
        valid_data.replace(b'"a"', quoted_canary),
        valid_data.replace(b'"secret"', b'"invocation_token"'),
        valid_data.replace(b":1,", b":" + b"1" * 5000 + b","),
    ]:
        write_private(get_entry_path(directory, "a"), damaged_data)
        assert_raises_without_leak(open_inbox().counts)
        run_every_command(directory, capsys)
    for file_name in "jti.jsonl", "jti.json":
        write_private(directory / file_name, valid_data)
        assert_raises_without_leak(open_jtis().prune)
        run_every_command(directory, capsys)


@pytest.mark.parametrize("hook_name", [None, "on_error", "backoff"])
def test_handler_error_containing_event_data_does_not_leak_secrets(inbox, make_workers, caplog, hook_name):
    def handle_entry(entry):
        raise ValueError("c4n4ry", entry.envelope, entry.token.reveal())

    def reraise_with_args(_, error):
        raise RuntimeError(error.args) from error

    inbox.accept(make_secret_entry())
    inbox.accept(make_secret_entry(envelope={"secret": CANARY * 2}))
    with make_workers(
        inbox, handle_entry, retries=1, **({hook_name: reraise_with_args} if hook_name else {})
    ):
        wait_until(lambda: inbox.get("a").failures)
    assert inbox.get("a").last_error == "ValueError"
    assert (
        "for event 'a'" in caplog.text
        and f"in {'reraise_with_args' if hook_name else 'handle_entry'}" in caplog.text
    )


def test_entry_repr_omits_last_error(inbox):
    inbox.add(make_secret_entry(state="started"))
    assert CANARY not in repr(inbox.fail("a", CANARY))


def test_exception_group_members_and_causes_are_logged_by_type_without_message(inbox, make_workers, caplog):
    def handle_entry(entry):
        try:
            raise KeyError(entry.envelope)
        except KeyError as cause:
            raise ExceptionGroup(entry.token.reveal(), [ValueError(entry.envelope)]) from cause

    inbox.accept(make_secret_entry())
    with make_workers(inbox, handle_entry, retries=0):
        wait_until(lambda: inbox.get("a").failures)
    assert inbox.get("a").last_error == "ExceptionGroup(ValueError)" and "caused by KeyError" in caplog.text


def test_outcome_repr_omits_error_message_and_entry_secrets(inbox, make_workers):
    def handle_entry(entry):
        raise ValueError(entry.envelope)

    outcomes = []
    with make_workers(
        inbox, handle_entry, retries=0, on_outcome=outcomes.append, describe_error=str
    ) as worker_pool:
        inbox.accept(make_secret_entry())
        worker_pool.drain()
    assert "error=ValueError" in repr(outcomes) and CANARY not in repr(outcomes)
