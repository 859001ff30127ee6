"""The command-line entry point: parses the arguments, prints the report and returns the exit status."""

import argparse
import io
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from datetime import timedelta
from functools import partial
from itertools import chain, repeat
from typing import Any, NoReturn

from .. import __version__
from .._admin.selection import Selection, check_error_substring
from .._base.errors import InboxError, InvalidInputError
from .._base.log import logger
from .._base.quoting import escape_unprintable
from .._base.validation import check_directory, check_id, check_text
from .._entries.record import EntryState, check_state
from .._fs import system
from . import changes, inspection
from .report import Report
from .stats import run_stats
from .terminal import SECONDS_PER_UNIT, print_error

_EPILOG = """\
All commands except repair work while another process has the inbox open.
Commands that write must run as the user who owns the directory. Every command
accepts --json after its name.

example: show the failures, and retry the events with one kind of error
  inboxstore stats state/inbox
  inboxstore retry state/inbox --error TimeoutError

exit status: 0 for success, 1 for a problem or a failure, 2 for a usage error"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.color = False  # `escape_unprintable` would print the color codes as text.

    def error(self, message: str) -> NoReturn:
        print_error(f"{message} (see `{self.prog} --help`)")
        sys.exit(2)


def _create_argument_type[T](convert: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap `convert`, so that its `InvalidInputError` becomes a usage error with the same message."""

    def convert_argument(text: str) -> T:
        try:
            return convert(text)
        except InvalidInputError as error:
            raise argparse.ArgumentTypeError(error) from None

    return convert_argument


def _parse_duration(text: str) -> timedelta:
    if match := re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?)([dhms])", text):
        return timedelta(seconds=float(match[1]) * SECONDS_PER_UNIT[match[2]])
    raise argparse.ArgumentTypeError(
        "expected a number of up to 8 digits and one of the units s, m, h or d, such as 7d"
    )


def _parse_since_us(text: str) -> int:
    return time.time_ns() // 1000 - _parse_duration(text) // timedelta(microseconds=1)


def _parse_limit(text: str) -> int:
    if text.isdecimal():
        return int(text)
    raise argparse.ArgumentTypeError("expected a non-negative integer")


def _create_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="inboxstore",
        description="Inspect and repair an inboxstore directory.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"inboxstore {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    parse_id = _create_argument_type(partial(check_id, "the id"))
    parse_state = _create_argument_type(partial(check_state, "the state"))
    state_names = ", ".join(EntryState)

    def add_command(
        name: str,
        run_command: Callable[..., Report],
        summary: str,
        example: str = "",
        *,
        is_write_command: bool = False,
    ) -> argparse.ArgumentParser:
        epilog = f"example: inboxstore {name} state/inbox {example}"
        subparser = subparsers.add_parser(name, help=summary, description=summary, epilog=epilog)
        subparser.set_defaults(run=run_command)
        subparser.add_argument(
            "directory",
            metavar="DIR",
            type=_create_argument_type(check_directory),
            help="the store's directory",
        )
        subparser.add_argument("--json", action="store_true", help="print JSON, for scripts")
        if is_write_command:
            subparser.add_argument(
                "--fix-permissions",
                action="store_true",
                help="remove other users' access to the store's files before running the command",
            )
        return subparser

    def add_filters(parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group(
            "filters", "An entry must match every filter. Repeat a filter to allow several values."
        )
        add_argument = partial(group.add_argument, action="append", default=[])
        add_argument("--state", dest="states", metavar="S", type=parse_state, help=state_names)
        add_argument(
            "--type",
            dest="types",
            metavar="T",
            type=_create_argument_type(partial(check_text, "the type")),
            help="the event type",
        )
        add_argument(
            "--error",
            dest="errors",
            metavar="TEXT",
            type=_create_argument_type(partial(check_error_substring, "the error text")),
            help="a substring of the last error",
        )
        add_argument("--run", dest="run_ids", metavar="R", type=parse_id, help="the run id")
        group.add_argument(
            "--since",
            dest="since_us",
            metavar="AGE",
            type=_parse_since_us,
            help="the maximum time since the last update, such as 2h",
        )

    def add_bulk_command(
        name: str, run_command: Callable[..., Report], summary: str, example: str
    ) -> argparse.ArgumentParser:
        subparser = add_command(name, run_command, summary, example, is_write_command=True)
        subparser.add_argument(
            "--dry-run", action="store_true", help="print what would change, without changing it"
        )
        if name != "prune":
            subparser.add_argument(
                "event_ids", metavar="ID", type=parse_id, nargs="*", help="the event ids, instead of filters"
            )
            add_filters(subparser)
        return subparser

    add_command("status", inspection.run_status, "print the workers' status, and exit with 1 if unhealthy")
    add_command("stats", run_stats, "print the owner process, entry counts and failures")
    list_parser = add_command("list", inspection.run_list, "list entries in order", "--state waiting")
    list_parser.add_argument("--limit", metavar="N", type=_parse_limit, help="list at most N entries")
    add_filters(list_parser)
    add_argument = add_command(
        "show", inspection.run_show, "show one entry, without its token", "evt_42"
    ).add_argument
    add_argument("event_id", metavar="ID", type=parse_id, help="the event's id")
    add_argument("--envelope", action="store_true", help="also show the envelope")
    add_argument = add_bulk_command(
        "retry", changes.run_retry, "retry parked or closed events", "--error TimeoutError"
    ).add_argument
    add_argument(
        "--all",
        dest="select_all",
        action="store_true",
        help="select every event that was parked after a failure",
    )
    add_argument("--pending", action="store_true", help="also make delayed events due immediately")
    add_bulk_command(
        "erase", changes.run_erase, "close events, and delete their envelopes and tokens", "evt_42"
    )
    add_argument = add_command(
        "set-state",
        changes.run_set_state,
        "change an entry's state",
        "evt_42 accepted",
        is_write_command=True,
    ).add_argument
    add_argument("event_id", metavar="ID", type=parse_id, help="the event's id")
    add_argument("state", metavar="STATE", type=parse_state, help=state_names)
    add_argument = add_bulk_command(
        "prune", changes.run_prune, "delete old closed entries", "--older-than 7d"
    ).add_argument
    add_argument(
        "--older-than",
        metavar="AGE",
        type=_parse_duration,
        required=True,
        help="the minimum age, such as 7d, 12h, 30m or 0s",
    )
    add_command(
        "pause",
        changes.run_pause,
        "prevent events from starting until resume, even after a restart",
        is_write_command=True,
    )
    add_command(
        "resume", changes.run_resume, "allow events to start again after pause", is_write_command=True
    )
    add_argument = add_command(
        "backup", changes.run_backup, "copy a store, even while it is open", "backups/monday"
    ).add_argument
    add_argument(
        "target",
        metavar="NEW_DIR",
        type=_create_argument_type(check_directory),
        help="a directory that does not exist yet",
    )
    add_command("check", inspection.run_check, "list every unsafe or damaged file")
    add_command(
        "repair",
        changes.run_repair,
        "move damaged files to damaged/, and report the lost data",
        is_write_command=True,
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    logger.addHandler(logging.NullHandler())  # Discard log records: the command prints each error once.
    try:
        return _run_command_line(arguments)
    except (InboxError, OSError) as error:
        print_error("interrupted" if isinstance(error.__cause__, KeyboardInterrupt) else str(error))
    except KeyboardInterrupt:
        print_error("interrupted")
    except Exception as error:  # `str(error)` could contain file contents, so print only the type.
        print_error(f"failed with an unexpected {type(error).__name__}")
    return 1


def _run_command_line(arguments: Sequence[str] | None) -> int:
    help_text = io.StringIO()
    try:
        with redirect_stdout(help_text):
            options = vars(_create_parser().parse_args(arguments))
    finally:
        _print_output(_format_lines(help_text.getvalue().splitlines()))
    if "since_us" in options:
        _build_selection(options)
    run_command = options.pop("run")
    as_json = options.pop("json")
    report: Report = run_command(**options)
    _print_output(_iter_json_chunks(report.data) if as_json else _format_lines(report.lines))
    if warning := report.warning() if callable(report.warning) else report.warning:
        print_error(warning)
    return report.status


def _build_selection(options: dict[str, Any]) -> None:
    """Replace the filters in `options` with one `Selection`, and reject an ambiguous `retry` or `erase`."""
    filter_values = [options.pop(name) for name in Selection._fields]
    options["selection"] = Selection(*filter_values)
    has_selection = options.pop("select_all", False) or any(
        value not in ([], None) for value in filter_values
    )
    if (
        options["run"] is changes.run_retry
        and has_selection == bool(options["event_ids"])
        and (has_selection or not options["pending"])
    ):
        _Parser(prog="inboxstore retry").error("specify either ID arguments, or --all or filters")
    if options["run"] is changes.run_retry and not set(options["selection"].states) <= {
        "waiting",
        "accepted",
    }:
        _Parser(prog="inboxstore retry").error(
            "--state must be waiting or accepted: filters select only parked and delayed events, so "
            "specify other events by id"
        )
    if options["run"] is changes.run_erase and has_selection == bool(options["event_ids"]):
        _Parser(prog="inboxstore erase").error("specify either ID arguments or filters")


def _format_lines(lines: Iterable[str]) -> Iterator[str]:
    return (f"{escape_unprintable(line)}\n" for line in lines)


def _iter_json_chunks(data: object) -> Iterator[str]:
    if isinstance(data, Iterator):
        encoded_items = map(json.dumps, data)
        yield f"[{next(encoded_items, '')}"
        yield from (f", {encoded_item}" for encoded_item in encoded_items)
        yield "]\n"
    else:
        yield from _format_lines([json.dumps(data)])


def _print_output(text_chunks: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for text, is_last in chain(zip(text_chunks, repeat(False)), [("", True)]):
        try:
            print(text, end="", flush=is_last)
        except OSError as error:
            # Redirect stdout to the null device, or the flush at exit would also fail.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            # A reader such as `head` may close the pipe early, which is not an error.
            if system.is_closed_pipe(error):
                return
            raise
