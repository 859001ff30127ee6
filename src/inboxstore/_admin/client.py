"""The client side of the request channel. Without an owner process, the client executes the request."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from .._base import json_bytes
from .._base.clock import ClockFunction, read_system_clock
from .._base.errors import InboxError, StoreLockedError, copy_with_message, get_error_reason
from .._base.real_time import monotonic
from .._commit.calls import Barrier, Job
from .._commit.loop import CommitLoop
from .._fs.directory import Directory
from .._fs.lock import Lock
from .._inbox.admin_interface import AdminInterface, read_pause_version
from .._inbox.engine import InboxEngine
from .._storage.loader import ProgressTracker
from .commands.command import OnProgress, Response
from .commands.registry import execute_request
from .read_only_store import require_store
from .request_channel import COMMAND_CHANNEL, PAUSE_CHANNEL, RequestChannel, decode_error
from .requests import Request
from .server import create_pause_task

_POLL_INTERVAL_S = 0.02
_CLAIM_TIMEOUT_S = 10  # The timeout for the owner process to claim the request.
_LOCK_TIMEOUT_S = 60  # The timeout for acquiring the channel's lock, which another command may hold.


class Observer(NamedTuple):
    """The callbacks that report progress and warnings to the operator. The defaults do nothing."""

    track: ProgressTracker = iter
    on_progress: OnProgress = lambda text: None
    warn: Callable[[str], None] = lambda text: None


def send_request(
    path: Path,
    request: Request,
    observer: Observer,
    fix_permissions: bool = False,
    clock: ClockFunction = read_system_clock,
) -> Response:
    """Execute `request` in the owner process, or locally if there is none, and return the response."""
    require_store(path)
    # Read `pause_version` before sending: a later `pause` may be executed first, and must stay in effect.
    if request.command == "resume":
        with closing(Directory(path, is_read_only=True)) as directory:
            request = request._replace(pause_version=read_pause_version(directory))
    # `ingests_at_open` is False: each command that depends on spooled events waits for a `SpoolBarrier`,
    # and `pause` must not wait for ingestion.
    engine = InboxEngine(path, None, fix_permissions, clock, track=observer.track, ingests_at_open=False)
    loop = CommitLoop(engine, [create_pause_task(engine)])
    channel_name = PAUSE_CHANNEL if request.command == "pause" else COMMAND_CHANNEL

    def try_open_inbox() -> bool:
        """Open the inbox and return True, or return False if another process owns it."""
        loop.serve_calls([open_barrier := Barrier()])
        if not isinstance(open_barrier.error, StoreLockedError):
            open_barrier.get_result()
        return loop.is_open

    try:
        if not try_open_inbox():
            with closing(Directory(path, fix_permissions=fix_permissions)) as directory:
                response = _send_to_owner(
                    RequestChannel(directory, channel_name), request, try_open_inbox, observer
                )
            if response and "error" in response:
                raise decode_error(response)
            if response:
                return response
        loop.serve_calls([job := Job(execute_request(AdminInterface(engine), request, observer.on_progress))])
        while not job.is_completed:
            loop.poll_background_tasks()
            loop.advance_jobs()
        return job.get_result()
    finally:
        loop.serve_calls([loop.close()])


def _send_to_owner(
    channel: RequestChannel, request: Request, try_open_inbox: Callable[[], bool], observer: Observer
) -> Response | None:
    """Return the owner's response, or `None` if the owner closed the inbox without claiming `request`."""
    deadline = monotonic() + _LOCK_TIMEOUT_S
    while not (channel_lock := _try_acquire_channel(channel)):
        if try_open_inbox():
            return None
        if monotonic() > deadline:
            raise InboxError(
                f"request {request.command!r} timed out after {_LOCK_TIMEOUT_S} s: the owner process is busy "
                "with another command. Nothing was changed"
            )
        time.sleep(_POLL_INTERVAL_S)
    try:
        try:
            channel.write_file(channel.request_name, request.encode())
        except OSError as error:
            raise copy_with_message(
                error,
                f"cannot write the request file for the owner process: {get_error_reason(error)}. If the "
                "disk is full, stop the owner process and run the command again",
            ) from error
        return _wait_for_response(channel, try_open_inbox, observer)
    except BaseException as error:
        is_claimed = not channel.delete_file(channel.request_name) and any(
            map(channel.directory.contains, [channel.claimed_name, channel.response_name])
        )
        # The message of an `InboxError` already states the outcome of the request.
        if is_claimed and not isinstance(error, InboxError):
            observer.warn("the owner process has already claimed the request, and will still execute it")
        raise
    finally:
        channel_lock.release()


def _try_acquire_channel(channel: RequestChannel) -> Lock | None:
    """Acquire the lock of `channel` and delete the files of earlier commands, which may have been killed.

    Return `None` if another command holds the lock, or if an earlier request is still claimed.
    """
    try:
        channel_lock = Lock(channel.directory, channel.lock_name)
    except StoreLockedError:
        return None
    channel.delete_file(channel.request_name)
    if channel.directory.contains(channel.claimed_name):
        channel_lock.release()
        return None
    channel.delete_file(channel.response_name)
    channel.delete_file(channel.progress_name)
    return channel_lock


def _wait_for_response(
    channel: RequestChannel, try_open_inbox: Callable[[], bool], observer: Observer
) -> Response | None:
    """Poll `channel` for the response. Return `None` if `try_open_inbox` succeeds before a claim."""
    deadline = monotonic() + _CLAIM_TIMEOUT_S
    has_warned = False
    file_exists = channel.directory.contains
    # Check `request_name`, `claimed_name` and `response_name` in the order in which the files are created, so
    # that no concurrent rename is missed.
    while (file_exists(channel.request_name) or file_exists(channel.claimed_name)) and not file_exists(
        channel.response_name
    ):
        if try_open_inbox():
            if channel.delete_file(channel.request_name):
                return None
            break
        if monotonic() > deadline and not (has_warned or file_exists(channel.progress_name)):
            if channel.delete_file(channel.request_name):
                raise InboxError(
                    f"the request timed out after {_CLAIM_TIMEOUT_S} s: the owner process did not respond, "
                    "and may be starting, suspended or hung. Nothing was changed"
                )
            observer.warn("the owner process has claimed the request, and has not completed it yet")
            has_warned = True
        with suppress(OSError):  # Only a long-running request has a progress file.
            observer.on_progress(
                channel.directory.parse_file(channel.progress_name, lambda name, data, _: data.decode())
            )
        time.sleep(_POLL_INTERVAL_S)
    if not file_exists(channel.response_name):
        raise InboxError(
            "the owner process claimed the request but wrote no response, and may have been killed. The "
            "request will not be resumed: run `inboxstore list` to see which entries were changed"
        )
    response: Response = channel.directory.parse_file(
        channel.response_name, lambda name, data, modified_us: json_bytes.parse(data)
    )
    with suppress(OSError):  # On failure, the next `_try_acquire_channel` deletes the response file.
        channel.delete_file(channel.response_name)
    return response
