"""Formats exceptions and stack traces for the log.

Exception messages and source lines are omitted, because they may contain data from an envelope.
"""

import asyncio
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType

from .._base.quoting import escape_unprintable

_MAX_ERRORS = 4
_MAX_TYPE_NAMES = 8
_OUTER_FRAME_COUNT, _INNER_FRAME_COUNT = 3, 7


def iter_leaf_errors(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` or, if it is an exception group, its leaf exceptions at any depth."""
    pending_errors = [error]
    while pending_errors:
        error = pending_errors.pop()
        if isinstance(error, BaseExceptionGroup):
            pending_errors += reversed(error.exceptions)
        else:
            yield error


def format_error_name(error: BaseException) -> str:
    """Return the type name of `error`, with a group's leaf types: `ExceptionGroup(KeyError, OSError)`."""
    if not isinstance(error, BaseExceptionGroup):
        return type(error).__name__
    type_names = sorted({type(leaf).__name__ for leaf in iter_leaf_errors(error)})
    ellipsis = ", ..." * (len(type_names) > _MAX_TYPE_NAMES)
    return f"{type(error).__name__}({', '.join(type_names[:_MAX_TYPE_NAMES])}{ellipsis})"


def format_error_frames(error: BaseException) -> str:
    """Return the tracebacks of `error`, its leaf exceptions and its causes, up to `_MAX_ERRORS` in total."""
    related_errors = [("", error)]
    text = ""
    for relation, current_error in islice(related_errors, _MAX_ERRORS):
        text += relation and f"\n{relation} {escape_unprintable(format_error_name(current_error))}"
        text += _format_truncated_frames(traceback.walk_tb(current_error.__traceback__))
        related_errors += {
            type(leaf): ("containing", leaf)
            for leaf in iter_leaf_errors(current_error)
            if leaf is not current_error
        }.values()
        cause = current_error.__cause__ or (
            None if current_error.__suppress_context__ else current_error.__context__
        )
        if cause is not None and all(cause is not related_error for _, related_error in related_errors):
            related_errors.append(("caused by", cause))
    return text


def format_handler_frames(thread_or_task: threading.Thread | asyncio.Task[None], thread_id: int) -> str:
    """Return the current stack of a handler's `thread_or_task`. The caller runs on a different thread."""
    frames: list[FrameType] = []
    if isinstance(thread_or_task, threading.Thread) or getattr(
        thread_or_task.get_coro(), "cr_running", False
    ):
        # A task whose `cr_running` is true is blocking its event loop, so its frames are on the stack of
        # `thread_id`.
        if innermost_frame := sys._current_frames().get(thread_id):
            frames = [frame for frame, _ in traceback.walk_stack(innermost_frame)][::-1]
    else:
        # `asyncio.capture_call_graph` is unsuitable: it recurses without limit if two tasks await each other.
        awaitable: object = thread_or_task.get_coro()
        while frame := getattr(awaitable, "cr_frame", None):
            frames.append(frame)
            awaitable = getattr(awaitable, "cr_await", None)
    library_indexes = [index for index, frame in enumerate(frames) if _is_workers_frame(frame)]
    return _format_truncated_frames(
        (frame, frame.f_lineno) for frame in frames[library_indexes[-1] + 1 if library_indexes else 0 :]
    )


def _is_workers_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(f"{__package__}.")


def _format_truncated_frames(frames: Iterable[tuple[FrameType, int]]) -> str:
    lines = [
        escape_unprintable(
            f'  File "{frame.f_code.co_filename}", line {line_number}, in {frame.f_code.co_name}'
        )
        for frame, line_number in frames
    ]
    if (omitted_count := len(lines) - _OUTER_FRAME_COUNT - _INNER_FRAME_COUNT) > 1:
        lines[_OUTER_FRAME_COUNT:-_INNER_FRAME_COUNT] = [f"  ({omitted_count} more frames)"]
    return "".join(f"\n{line}" for line in lines)
