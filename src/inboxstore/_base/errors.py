"""The exception classes. No exception contains a token or a value from an envelope."""

from pathlib import Path

from .quoting import quote_for_shell


class InboxError(Exception):
    """The base class of every inboxstore error.

    A disk error that changed nothing, such as a full disk, is raised as `OSError` instead.
    """


# Errors caused by the caller. Nothing was written, and the store does not fail.


class InvalidInputError(InboxError, ValueError):
    """An argument has an invalid type or value, or would not read back equal from disk.

    Nothing was written, and a retry with the same argument fails again. Also raised if `clock` raises or
    returns a value that is not Unix seconds. This class is a `ValueError`.
    """


class DuplicateEventError(InboxError):
    """`add` was called with an event id that is already stored.

    Nothing was written. Use `accept` for an event that may be a redelivery.
    """


class UnknownEventError(InboxError, LookupError):
    """An update specified an event id that was never stored, or was pruned.

    Nothing was written. This class is a `LookupError`.
    """


class StateConflictError(InboxError):
    """The entry's current state does not permit the requested change.

    For example, the state differs from the `expect` argument of `set_state`, or `fail` was called for an
    entry that is not `started`. Nothing was written.
    """


class StoreClosedError(InboxError):
    """The store is closed, or cannot be used in this process.

    Raised by a call after `close()`, by a call in a child that was forked after the store opened, and by a
    first call when the store's thread cannot be started.
    """


# Errors caused by the directory. If opening the store failed, the next call tries to open it again.


class UnsafePathError(InboxError):
    """The directory or one of its files is not private, or the file system is unsupported.

    The path is a symbolic link, has an unexpected file type, is accessible to other users or belongs to
    another user, or its file system cannot lock files or fsync a directory. The message gives the remedy.
    """


class StoreLockedError(InboxError):
    """Another store of the same kind, in this process or another, owns the directory.

    Stop the process that the message names, or set `lock_timeout` to wait for it. The lock is released when
    its holder exits, so never delete the lock file.
    """


class DamagedStoreError(InboxError):
    """A stored file is corrupt, is missing or has a newer format, or the directory is an unfinished backup.

    The message gives the path and the remedy.
    """


# Errors caused by the clock. Nothing was written, and the store does not fail.


class ClockError(InboxError):
    """`claim` cannot determine whether a jti was used, because the clock has moved backward since a prune.

    The jti may already have been pruned. Nothing was written, and the store remains usable.
    """


# Errors caused by the disk.


class StoreFailedError(InboxError):
    """The store has failed and rejects all further calls. Close it, remove the cause and open a new one.

    A flush failed, the directory was moved or deleted, or an unexpected error occurred on the store's thread.
    The last writes may or may not be on disk.
    """


class ReadError(InboxError, OSError):
    """An entry's file cannot be read.

    This class is an `InboxError`, so the commit loop does not retry the call as it would after a write error.
    """


class OversizedFileError(ReadError):
    """Reading a large file exhausted the available memory. Smaller files may still be readable."""


def copy_with_message(error: Exception, message: str) -> Exception:
    """Return an exception with the class and the `errno` of `error`, and with the text `message`."""
    return (
        OSError(error.errno, message) if isinstance(error, OSError) and error.errno else type(error)(message)
    )


def get_error_reason(error: Exception) -> str:
    """Return `str(error)` without the `[Errno N]` prefix, which `copy_with_message` adds again."""
    return str(error).removeprefix(f"[Errno {getattr(error, 'errno', None)}] ")


def create_unknown_event_error(event_id: str) -> UnknownEventError:
    return UnknownEventError(f"event {event_id!r} is not stored")


def create_file_type_error(path: Path, name: str, move_command: str) -> UnsafePathError:
    quoted_path, quoted_new_path = quote_for_shell(path / name), quote_for_shell(f"{path / name}~")
    expected_type_and_remedy = (
        "a regular file. Rename" if name else "a directory. If the path is correct, rename"
    )
    return UnsafePathError(
        f"{quoted_path} is not {expected_type_and_remedy} it: "
        f"`{move_command} {quoted_path} {quoted_new_path}`"
    )


def create_unknown_outcome_error(path: Path, name: str, error: OSError) -> StoreFailedError:
    return create_store_failed_error(
        path,
        f"a change to the file {quote_for_shell(name)} failed with an unknown outcome ({error.strerror})",
    )


def create_file_system_error(path: Path, limitation: str) -> UnsafePathError:
    return UnsafePathError(f"{quote_for_shell(path)} is on a file system that {limitation}. Use a local disk")


def create_store_failed_error(path: Path, reason: str) -> StoreFailedError:
    return StoreFailedError(
        f"the store in {quote_for_shell(path)} has failed, because {reason}. "
        "The last writes may or may not be on disk: close the store, remove the cause, and open a new one"
    )


def create_sync_error(path: Path, error: OSError) -> StoreFailedError:
    """Return the error for a failed flush, after which the content of the disk is unknown."""
    return create_store_failed_error(path, f"a flush failed ({error.strerror})")
