"""Platform-independent operations on file descriptors."""

import errno
import os
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple
from zlib import crc32

DESCRIPTOR_EXHAUSTION_ERRNOS = {errno.EMFILE, errno.ENFILE}


class FileVersion(NamedTuple):
    """The metadata that identify one version of a file."""

    size: int
    modified_us: int
    # Every change to the file sets `changed_ns` to the file system's time, even a change that restores
    # `modified_us`.
    changed_ns: int
    fingerprint: int  # See `compute_fingerprint`.


class FileInfo(NamedTuple):
    """The version, identity and permission status of an open file."""

    version: FileVersion
    identity: tuple[int, int]
    # If other users can access the file, the `UnsafePathError` message with a remedy. Otherwise `None`.
    exposure: str | None
    has_other_owner: bool  # True if another user owns the file.


def compute_fingerprint(name: str, inode: int, size: int, modified_ns: int, changed_ns: int) -> int:
    """Return a 63-bit hash of one file version. Unlike `hash`, the result is equal on every Python build.

    The multipliers are arbitrary odd numbers. `st_dev` is not hashed, since it may change after a reboot.
    """
    return (
        crc32(name.encode("utf-8", "replace")) * 0x6A09E667F3BCC909
        + inode * 0x3B67AE8584CAA73B
        + size * 0x3C6EF372FE94F82B
        + modified_ns * 0x254FF53A5F1D36F1
        + changed_ns * 0x510E527FADE682D1
    ) & 0x7FFFFFFFFFFFFFFF


class _Descriptor(int):
    """A file descriptor that is closed when it is garbage-collected.

    The finalizer prevents a leak if a signal handler raises before the descriptor is assigned to a variable.
    An exception from a signal handler is discarded if it is raised inside `__del__`, so `close` replaces
    `finalize` with a built-in, and collecting a closed descriptor runs no Python code.
    """

    def finalize(self) -> None:
        close(self)

    __del__ = property(attrgetter("finalize"))


def open_with_finalizer(opener: Callable[[], int]) -> int:
    """Call the built-in function `opener`, and return its descriptor as a `_Descriptor`, which cannot leak.

    Python runs signal handlers between bytecode instructions. `map` calls `opener` and `_Descriptor` with no
    instruction between the two calls.
    """
    return next(map(_Descriptor, iter(opener, None)))


def is_out_of_descriptors(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in DESCRIPTOR_EXHAUSTION_ERRNOS


def read(fd: int, size: int) -> bytes:
    """Read `size` bytes from `fd`, or fewer if the end of the file is reached."""
    data = os.read(fd, size)
    while len(data) < size and (chunk := os.read(fd, size - len(data))):
        data += chunk
    return data


def write(fd: int, data: bytes) -> None:
    written_bytes = os.write(fd, data)
    while written_bytes < len(data):
        written_bytes += os.write(fd, memoryview(data)[written_bytes:])


def truncate(fd: int, length: int) -> None:
    os.ftruncate(fd, length)


def close(fd: int) -> None:
    try:
        if type(fd) is _Descriptor:
            fd.finalize = int  # type: ignore[assignment, method-assign]
        os.close(fd)
    except OSError:
        pass  # Data that must be durable is already fsynced, and `fd` is released despite the error.
