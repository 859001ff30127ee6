"""Validates and calls the application's handler and hooks.

This module never runs on the writer thread, and a hook's exception does not propagate.
"""

import inspect
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from logging import ERROR
from typing import NoReturn, TypeGuard

from .._base.errors import InvalidInputError
from .._base.log import log_synchronously
from .._base.quoting import escape_unprintable
from .._base.validation import check_age, create_type_error
from .._entries.entry import InboxEntry
from .._entries.record import MAX_ERROR_LENGTH, check_error
from .outcome import Outcome
from .policy import DeferredResult, HandlerResult, RaisedResult
from .retry_policy import Backoff, RetryPolicy, default_backoff
from .tracebacks import format_error_frames, format_error_name, iter_leaf_errors

type OnError = Callable[[InboxEntry, BaseException], object]
type OnOutcome = Callable[[Outcome], object]
type DescribeError = Callable[[BaseException], str]


class RetryLater(Exception):
    """Raise this exception in a handler to run its event again after `delay`.

    A deferral is not a failure, and does not count against `retries`. The event continues to block the later
    events of its run, even across a restart.

    Args:
        delay: The time until the event is due again, which is stored in the `delay` attribute.

    Raises:
        InvalidInputError: `delay` is not a `timedelta`, or is negative.
    """

    def __init__(self, delay: timedelta) -> None:
        check_age("delay", delay)
        super().__init__(delay)
        self.delay = delay


class UnfinishedWorkError(TypeError):
    """A handler returned an awaitable, a future or a generator, so its work may never complete."""


@dataclass(frozen=True)
class Hooks:
    """The application's handler, and the hooks that are called after the handler."""

    handle: Callable[[InboxEntry], object]
    on_error: OnError | None
    on_outcome: OnOutcome | None
    describe_error: DescribeError | None
    # `run_inline` sets this callback, because a `KeyboardInterrupt` or a cancellation inside a hook must
    # propagate to the caller of `run_inline`.
    on_interrupt: Callable[[BaseException], None] | None = None

    def check_callables(self, *, can_await: bool) -> None:
        """Raise `InvalidInputError` for a handler or hook whose body would not run when it is called."""
        check_callable("handle", self.handle, is_awaitable=True, can_await=can_await)
        for hook_name, hook in ("on_error", self.on_error), ("on_outcome", self.on_outcome):
            if hook is not None:
                check_callable(hook_name, hook, is_awaitable=True, can_await=can_await)
        if self.describe_error is not None:
            check_callable("describe_error", self.describe_error)

    def is_asynchronous(self) -> bool:
        """Return whether `handle` is a coroutine function, so that calling it only creates a coroutine."""
        return any(map(inspect.iscoroutinefunction, [self.handle, type(self.handle).__call__]))

    def call_handler(self, entry: InboxEntry) -> tuple[object, BaseException | None]:
        """Call `handle(entry)`, and return its return value and its exception."""
        return _call_with_fork_guard(entry, self.handle, entry)

    def report_error(self, entry: InboxEntry, error: BaseException) -> object:
        """Pass `error` to `on_error`, or log it. Return the hook's return value, which may be awaitable."""
        if _has_only_deferrals(error):
            return None
        if self.on_error:
            return self._call_hook("on_error", entry, self.on_error, entry, error)
        template = "the handler raised %s for event %r (failure %d)%s"
        error_name = escape_unprintable(format_error_name(error))
        values = error_name, entry.event_id, entry.failures + 1, format_error_frames(error)
        log_synchronously(ERROR, template, *values, event_id=entry.event_id)
        return None

    def report_outcome(self, outcome: Outcome) -> object:
        """Pass `outcome` to `on_outcome`. Return the hook's return value, which may be awaitable."""
        return self.on_outcome and self._call_hook("on_outcome", outcome.entry, self.on_outcome, outcome)

    def create_failure_result(
        self, entry: InboxEntry, error: BaseException, retry_policy: RetryPolicy
    ) -> HandlerResult:
        """Return the `HandlerResult` for `error`, with the values from `backoff` and `describe_error`."""
        delays = [leaf.delay for leaf in iter_leaf_errors(error) if _is_deferral(leaf)]
        delay_us = check_age("delay", max(delays, default=timedelta(0)))
        if _has_only_deferrals(error):
            return DeferredResult(delay_us)
        # An `ExceptionGroup` may contain other errors besides a `RetryLater`. Such a group counts as a
        # failure, but `delay_us` is still the minimum retry delay.
        can_retry = retry_policy.can_retry(entry.failures)
        retry_in_us = self._compute_retry_delay_us(entry, error, retry_policy.backoff) if can_retry else None
        return RaisedResult(
            error,
            self._format_last_error(entry, error),
            None if retry_in_us is None else max(retry_in_us, delay_us),
        )

    def log_hook_error(self, hook_name: str, entry: InboxEntry, error: BaseException) -> None:
        """Log the `error` that the hook `hook_name` has raised.

        If `on_interrupt` is set and `error` is not an `Exception`, call `on_interrupt(error)` instead.
        """
        if self.on_interrupt and not isinstance(error, Exception):
            self.on_interrupt(error)
        else:
            _log_error(hook_name, entry, error)

    def _call_hook(
        self, hook_name: str, entry: InboxEntry, hook: Callable[..., object], *arguments: object
    ) -> object:
        result, error = _call_with_fork_guard(entry, hook, *arguments)
        if error is not None:
            self.log_hook_error(hook_name, entry, error)
        return result

    def _format_last_error(self, entry: InboxEntry, error: BaseException) -> str:
        if self.describe_error:
            try:
                return check_error("describe_error's result", self.describe_error(error))
            except BaseException as hook_error:
                self.log_hook_error("describe_error", entry, hook_error)
        return format_error_name(error)[:MAX_ERROR_LENGTH]

    def _compute_retry_delay_us(
        self, entry: InboxEntry, error: BaseException, backoff: Backoff
    ) -> int | None:
        try:
            delay = backoff(entry.failures + 1, error)
            return None if delay is None else check_age("backoff's result", delay)
        except BaseException as hook_error:
            self.log_hook_error("backoff", entry, hook_error)
            return check_age("backoff", default_backoff(entry.failures + 1, error))


def check_callable(
    name: str, function: object, *, is_awaitable: bool = False, can_await: bool = False
) -> None:
    """Raise `InvalidInputError` for the argument `name` unless calling `function` runs its body.

    `is_awaitable` is true if `AsyncWorkers` awaits the result of `function`. `can_await` is true if the
    workers are `AsyncWorkers`.
    """
    if not callable(function):
        raise create_type_error(name, "a function", function)
    for candidate in function, type(function).__call__:
        if inspect.isgeneratorfunction(candidate) or inspect.isasyncgenfunction(candidate):
            raise InvalidInputError(f"{name} must not be a generator function: its body would never run")
        if inspect.iscoroutinefunction(candidate) and not (can_await and is_awaitable):
            hint = ": use AsyncWorkers" if is_awaitable else ""
            raise InvalidInputError(f"{name} is a coroutine function, which would never be awaited{hint}")


def _has_only_deferrals(error: BaseException) -> bool:
    return all(map(_is_deferral, iter_leaf_errors(error)))


def _is_deferral(error: BaseException) -> TypeGuard[RetryLater]:
    """Return whether `error` is a `RetryLater` with a valid `delay`.

    A subclass may skip the validation in `__init__`. An invalid `delay` makes `error` an ordinary failure.
    """
    delay = getattr(error, "delay", None) if isinstance(error, RetryLater) else None
    return isinstance(delay, timedelta) and delay >= timedelta(0)


def _call_with_fork_guard(
    entry: InboxEntry, function: Callable[..., object], *arguments: object
) -> tuple[object, BaseException | None]:
    """Call `function`, and return its return value and its exception.

    If `function` forks, the child process exits here instead of returning.
    """
    pid = os.getpid()
    try:
        result, error = function(*arguments), None
    except BaseException as raised_error:
        result, error = None, raised_error
    if os.getpid() != pid:
        exit_forked_child(entry, error)
    return result, error


def detect_unfinished_work(result: object) -> UnfinishedWorkError | None:
    """Return an `UnfinishedWorkError` if `result` is an awaitable, a future or a generator."""
    if not (
        inspect.isawaitable(result)
        or inspect.isgenerator(result)
        or inspect.isasyncgen(result)
        or isinstance(result, Future)
    ):
        return None
    if inspect.iscoroutine(result):
        result.close()
    return UnfinishedWorkError(f"the handler returned a {type(result).__name__}, which is never awaited")


def exit_forked_child(entry: InboxEntry, error: BaseException | None) -> NoReturn:
    """Exit a child process that a handler or hook has forked, so that it does not continue as a worker."""
    exit_status = int(error is not None)
    try:
        if isinstance(error, SystemExit):
            exit_status = error.code if isinstance(error.code, int) else int(error.code is not None)
        elif error is not None:
            _log_error("a forked child", entry, error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(exit_status & 0xFF)


def _log_error(source: str, entry: InboxEntry, error: BaseException) -> None:
    """Log `error`. `source` is part of the template, so that each source has a distinct template."""
    values = escape_unprintable(format_error_name(error)), entry.event_id, format_error_frames(error)
    log_synchronously(ERROR, f"{source} raised %s for event %r%s", *values, event_id=entry.event_id)
