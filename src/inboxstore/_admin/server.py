"""The server side of the request channel, which runs in the owner process."""

from contextlib import suppress
from functools import partial
from logging import INFO, WARNING

from .._base import json_bytes
from .._base.errors import InboxError, StoreFailedError
from .._base.json_bytes import DecodeError
from .._base.log import MAX_LOGGED_IDS, log
from .._base.timing import Interval, Timing
from .._commit.background import BackgroundTask
from .._commit.calls import JobGenerator
from .._inbox.admin_interface import AdminInterface
from .._inbox.engine import InboxEngine
from .commands.command import Response
from .commands.registry import execute_request
from .request_channel import COMMAND_CHANNEL, PAUSE_CHANNEL, RequestChannel, encode_error
from .requests import Request


class _ProgressFile:
    """Publishes the progress of a long-running request, for the waiting command to display."""

    def __init__(self, request_channel: RequestChannel, timing: Timing) -> None:
        self._request_channel = request_channel
        self._interval = Interval(lambda: timing.request_progress_interval_s, is_due=False)

    def update_text(self, text: str) -> None:
        if self._interval.restart_if_due():
            with suppress(OSError):
                self._request_channel.write_file(self._request_channel.progress_name, text.encode())


def create_background_tasks(engine: InboxEngine) -> list[BackgroundTask]:
    """Return every background task of an open inbox."""
    command_task = BackgroundTask(partial(_poll_requests, engine, COMMAND_CHANNEL))
    return [create_pause_task(engine), command_task, *engine.create_background_tasks()]


def create_pause_task(engine: InboxEngine) -> BackgroundTask:
    """Return the task that polls `PAUSE_CHANNEL`, even during the initial ingestion of `incoming/`."""
    return BackgroundTask(partial(_poll_requests, engine, PAUSE_CHANNEL), runs_during_open=True)


def _poll_requests(engine: InboxEngine, channel: str) -> JobGenerator[None] | None:
    """Return the generator that serves the request on `channel`, or `None` if no request file exists."""
    request_channel = RequestChannel(engine.directory, channel)
    with suppress(OSError):
        if engine.directory.contains(request_channel.request_name) or engine.directory.contains(
            request_channel.claimed_name
        ):
            return _serve_request(engine, request_channel)
    return None


def _serve_request(engine: InboxEngine, request_channel: RequestChannel) -> JobGenerator[None]:
    if not request_channel.claim_request():
        return
    try:
        request = request_channel.directory.parse_file(request_channel.claimed_name, Request.decode)
        response = yield from execute_request(
            AdminInterface(engine), request, _ProgressFile(request_channel, engine.timing).update_text
        )
        event_ids_suffix = f" {list(request.event_ids[:MAX_LOGGED_IDS])}" if request.event_ids else ""
        log(INFO, "executed an operator's %s%s", request.command, event_ids_suffix)
        yield from _send_response(request_channel, response)
    except DecodeError as error:
        log(WARNING, "ignored the request in %s, which is %s", request_channel.claimed_name, str(error))
        yield from _send_response(
            request_channel,
            encode_error(InboxError(f"the owner process cannot read the request, which is {error}")),
        )
    except (InboxError, OSError) as error:
        yield from _send_response(request_channel, encode_error(error))
        if isinstance(error, StoreFailedError):
            raise
    finally:
        request_channel.delete_claimed_request()


def _send_response(request_channel: RequestChannel, response: Response) -> JobGenerator[None]:
    with suppress(OSError):  # Without a response, the command reports that the outcome is unknown.
        yield from request_channel.write_file_in_chunks(
            request_channel.response_name, json_bytes.dump_in_parts(response)
        )
