"""The operating system interface of the library, with the same names on every platform."""

import sys

from .descriptors import FileInfo, FileVersion, close, is_out_of_descriptors, read, truncate, write

if sys.platform == "win32":
    from .windows import native as _native
else:
    from . import posix as _native

DirectoryHandle = _native.DirectoryHandle
SIGNAL_POLL_S = _native.SIGNAL_POLL_S
register_at_fork = _native.register_at_fork
get_descriptor_limit = _native.get_descriptor_limit
fdatasync = _native.fdatasync
is_closed_pipe = _native.is_closed_pipe
make_directory = _native.make_directory
move_directory = _native.move_directory
read_at = _native.read_at
set_time = _native.set_time
start_writeback = _native.start_writeback
unlock = _native.unlock
write_at = _native.write_at

__all__ = ["FileInfo", "FileVersion", "close", "is_out_of_descriptors", "read", "truncate", "write"]
