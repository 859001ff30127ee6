"""A fake of `inboxstore._fs.windows.win32`, backed by a `SimulatedDisk`.

As on Windows, an open file cannot be replaced or deleted. A write-through rename is not treated as durable,
so the library must still flush the directory.
"""

import errno
import posixpath
import struct

from simulated_disk import FileNode, make_os_error, to_unix_path

GENERIC_WRITE, CREATE_NEW, DELETE_ON_CLOSE, REPLACE_AND_WRITE_THROUGH = 0x4000_0000, 1, 0x400_0000, 0x9
WRITE_THROUGH, OPEN_REPARSE_POINT = 0x8, 0x20_0000
USER_SID = "S-1-5-21-1-2-3-1000"


def encode_sid(sid_string):
    _, revision, authority, *subauthorities = sid_string.split("-")
    header = bytes([int(revision), len(subauthorities)]) + int(authority).to_bytes(6, "big")
    return header + struct.pack(f"<{len(subauthorities)}I", *map(int, subauthorities))


def encode_descriptor(owner, entries):
    """Encode a security descriptor. `entries` is a list of (ACE type, SID), or `None` for a null DACL."""
    owner = encode_sid(owner)
    header = struct.pack("<BBH4I", 1, 0, 0x8004, 20, 0, 0, 0 if entries is None else 20 + len(owner))
    sids = [(ace_type, encode_sid(sid)) for ace_type, sid in entries or ()]
    body = b"".join(struct.pack("<BBHI", ace_type, 0, 8 + len(sid), 0x1F01FF) + sid for ace_type, sid in sids)
    return header + owner + struct.pack("<BBHHH", 2, 0, 8 + len(body), len(sids), 0) + body


PRIVATE_DESCRIPTOR = encode_descriptor(USER_SID, [(0, USER_SID)])


class SimulatedWin32:
    get_extended_path = staticmethod(to_unix_path)

    def __init__(self, disk):
        self.disk = disk
        self.make_directory = disk.mkdir

    def open_file(self, path, access, sharing, disposition, flags, sddl=None):
        directory, name = self._resolve_parent(path)
        if flags & DELETE_ON_CLOSE:
            self.disk.before_call("unlink", name)
            self._raise_if_open(self.disk.get_node(path))
            directory.update_entries({name: None})
            return self.disk.allocate_descriptor(FileNode(), name)
        is_directory = name in directory.entries and not isinstance(directory.entries[name], FileNode)
        reported_name = to_unix_path(path) if is_directory or not name else name
        self.disk.before_call("open", reported_name)
        if len(self.disk.descriptors) >= self.disk.max_descriptors:
            raise make_os_error(errno.EMFILE)
        if disposition == CREATE_NEW:
            assert "D:P" in sddl
            self.disk.create_node(path, None, FileNode())
        fd = self.disk.allocate_descriptor(self.disk.get_node(path), reported_name)
        self.disk.descriptors[fd].can_flush = access & GENERIC_WRITE
        # The content of a reparse point is stored elsewhere, so a read returns no data.
        if self.disk.get_node(path).reparse_tag and flags & OPEN_REPARSE_POINT:
            self.disk.descriptors[fd].offset = 10**9
        return fd

    def read_identity(self, fd):
        return 1, id(self.disk.descriptors[fd].node)

    def read_identity_by_path(self, path, sharing, disposition, flags):
        self.disk.before_call("stat", path)
        return 1, id(self.disk.get_node(path))

    def read_changed_ns(self, fd):
        return self.disk.descriptors[fd].node.ctime_ns

    def read_file_system_name(self, fd):
        return self.disk.file_system

    def move(self, path, new_path, flags):
        assert flags == (
            REPLACE_AND_WRITE_THROUGH if isinstance(self.disk.get_node(path), FileNode) else WRITE_THROUGH
        )
        (directory, name), (_, new_name) = self._resolve_parent(path), self._resolve_parent(new_path)
        self.disk.before_call("rename", name, new_name)
        self._raise_if_open(self.disk.get_node(path), directory.entries.get(new_name))
        directory.update_entries({name: None, new_name: self.disk.update_ctime(self.disk.get_node(path))})

    def flush(self, fd):
        assert self.disk.descriptors[fd].can_flush
        if self.disk.file_system == "NTFS":
            self.disk.fsync(fd)
        elif isinstance(self.disk.descriptors[fd].node, FileNode):
            # Assumption: flushing a file also flushes the volume's metadata log, with all directory entries.
            self.disk.fsync(fd)
            if not self.disk.should_skip_flush():
                self._flush_directory_tree(self.disk.root)

    def set_time(self, fd, time_us):
        self.disk.utime(fd, (0, time_us * 1000))

    def lock(self, fd, shared):
        self.disk.flock(fd, self.disk.LOCK_EX)

    def unlock(self, fd):
        self.disk.flock(fd, self.disk.LOCK_UN)

    def read_security_descriptor(self, fd):
        return PRIVATE_DESCRIPTOR

    def read_user_sid(self):
        return encode_sid(USER_SID)

    def is_administrator(self):
        return False

    def is_wine(self):
        return False

    def _flush_directory_tree(self, directory):
        directory.prepare_sync()()
        for node in directory.entries.values():
            if not isinstance(node, FileNode):
                self._flush_directory_tree(node)

    def _resolve_parent(self, path):
        parent, name = posixpath.split(to_unix_path(path))
        return self.disk.get_node(parent), name

    def _raise_if_open(self, *nodes):
        if any(handle.node in nodes for handle in self.disk.descriptors.values()):
            raise make_os_error(errno.EACCES)
