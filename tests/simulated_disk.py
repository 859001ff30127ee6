"""An in-memory file system that replaces `os` and `fcntl` in `inboxstore._fs`.

It tracks visible and durable state separately, both for file contents and for directory entries, and can list
the crash images: the disk states that are possible after a power cut.
"""

import copy
import errno
import functools
import itertools
import math
import os
import posixpath
import stat
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

MAX_SAMPLED_IMAGES = 24
SECTOR_BYTES = 512


SYSTEMS = ["windows"] if sys.platform == "win32" else ["linux", "macos", "windows"]
WINDOWS_ERROR_CODES = {
    "EINVAL": 1,
    "ENOENT": 2,
    "EMFILE": 4,
    "EPERM": 5,
    "EACCES": 5,
    "EAGAIN": 33,
    "EEXIST": 80,
    "ENOSPC": 112,
}
IO_DEVICE_ERROR = 1117


def make_os_error(code):
    error = OSError(code, os.strerror(code))
    error.winerror = WINDOWS_ERROR_CODES.get(
        "EAGAIN" if code == errno.EAGAIN else errno.errorcode.get(code), IO_DEVICE_ERROR
    )
    return error


def to_unix_path(path):
    return str(path).replace("\\", "/").rpartition(":")[2]


class FileNode:
    mode, reparse_tag = stat.S_IFREG | 0o600, 0

    def __init__(self, data=b"", mtime_ns=0, inode=None, ctime_ns=0):
        self.data, self.mtime_ns, self.inode, self.ctime_ns = data, mtime_ns, inode or id(self), ctime_ns
        self.durable, self.unsynced = (data, mtime_ns), []

    def write(self, data, offset):
        self.data = self._apply_write(self.data, data, offset)
        self.unsynced.append((data, offset))

    def truncate(self, length):
        self.data = self.data[:length]
        self.unsynced.append((None, length))

    def prepare_sync(self):
        state, change_count = (self.data, self.mtime_ns), len(self.unsynced)

        def complete_sync():
            self.durable = state
            del self.unsynced[:change_count]

        return complete_sync

    def list_crash_states(self):
        """Return the possible `(data, mtime_ns)` of this file after a power cut.

        Each change in `unsynced` may be lost or complete. A write may also be torn or zero-filled.
        """
        contents = [self.durable[0]]
        for change in self.unsynced:
            new_contents = [
                new_content
                for content in contents
                for new_content in self._list_change_results(content, *change)
            ]
            contents = list(dict.fromkeys(contents + new_contents))
            contents = contents[:: 1 + len(contents) // 200]
        contents.append(self.data)
        return list(dict.fromkeys([self.durable, *((data, self.mtime_ns) for data in contents)]))

    def _list_change_results(self, content, data, offset):
        if data is None:
            return [content[:offset]]
        complete_content, half_length = self._apply_write(content, data, offset), len(data) // 2
        if content and offset + len(data) <= min(len(content), SECTOR_BYTES) and offset == 0:
            return [complete_content]  # A drive overwrites a single sector atomically.
        torn_writes = [
            (data[:half_length], offset),
            (data[:-1], offset),
            (data[half_length:], offset + half_length),
        ]
        return [
            complete_content,
            content.ljust(len(complete_content), b"\0"),
            *(self._apply_write(content, *torn_write) for torn_write in torn_writes),
        ]

    @staticmethod
    def _apply_write(content, data, offset):
        return content[:offset].ljust(offset, b"\0") + data + content[offset + len(data) :]


class DirectoryNode:
    mode, data, mtime_ns, ctime_ns, reparse_tag = stat.S_IFDIR | 0o700, b"", 1000, 0, 0
    inode = property(id)

    def __init__(self, entries=()):
        self.entries = self.durable = dict(entries)
        self.unsynced = []

    def update_entries(self, nodes_by_name):
        """Atomically bind each name in `nodes_by_name` to its node, or remove it if the node is `None`."""
        self.entries = self.apply_changes(self.entries, [nodes_by_name])
        self.unsynced.append(nodes_by_name)

    def prepare_sync(self):
        prepared_changes = list(self.unsynced)

        def complete_sync():
            synced_changes = [
                change for change in self.unsynced if any(change is prepared for prepared in prepared_changes)
            ]
            self.durable = self.apply_changes(self.durable, synced_changes)
            del self.unsynced[: len(synced_changes)]

        return complete_sync

    def iter_nodes(self):
        yield self
        for node in self.entries.values():
            yield from [node] if isinstance(node, FileNode) else node.iter_nodes()

    @staticmethod
    def apply_changes(entries, changes):
        entries = functools.reduce(dict.__or__, changes, entries)
        return {name: node for name, node in entries.items() if node}


def hook_system_call(method):
    @functools.wraps(method)
    def call_with_hook(self, *arguments, **keywords):
        self.before_call(method.__name__, *arguments)
        return method(self, *arguments, **keywords)

    return call_with_hook


class SimulatedDisk:
    LOCK_SH, LOCK_EX, LOCK_NB, LOCK_UN, POSIX_FADV_DONTNEED = 1, 2, 4, 8, 4
    # All instances share the counter, so that a descriptor leaked on one disk is invalid on the next.
    _descriptor_counter = itertools.count(10**6)
    file_system = "NTFS"  # Only `SimulatedWin32` reads `file_system`.
    path = SimpleNamespace(realpath=posixpath.normpath, lexists=lambda path: False)

    def __init__(self, root=None, *, system=SYSTEMS[0]):
        self.root, self.system = root or DirectoryNode(), system
        self.descriptors, self.locks, self.drive_cache = {}, {}, []
        self.max_descriptors = self.max_transfer = math.inf
        self.before_call = lambda name, *arguments: None
        self.should_skip_flush = lambda: False
        # Each change advances `now_ns` by `tick_ns`. If `tick_ns` is 0, all changes get the same ctime.
        self.now_ns, self.tick_ns = max(node.ctime_ns for node in self.root.iter_nodes()) + 10**6, 1
        # `is_slow` simulates the latency of system calls while a CPU-bound thread holds the GIL.
        self.is_slow = False
        if system == "macos":
            self.F_FULLFSYNC = 51
        else:
            self.fdatasync = self.fsync

    def __getattr__(self, name):
        if name.startswith("O_") or name in ("geteuid", "sysconf", "SEEK_SET", "strerror"):
            return getattr(os, name)
        raise AttributeError(name)

    def get_node(self, path, dir_fd=None):
        node = self.root if dir_fd is None else self.descriptors[dir_fd].node
        for name in filter(None, to_unix_path(path).split("/")):
            if name not in node.entries:
                raise make_os_error(errno.ENOENT)
            node = node.entries[name]
        return node

    def copy_after_kill(self):
        """Return a copy of the disk after a process kill: unsynced changes are visible but not durable."""
        return SimulatedDisk(copy.deepcopy(self.root), system=self.system)

    def list_crash_images(self, rng):
        """Return the disk images that are possible after a power cut.

        If there are more than `MAX_SAMPLED_IMAGES`, return a random sample of that size, plus the images with
        none and with all of the unsynced changes.
        """
        choices = self._collect_choices(self.root, {})
        if math.prod(map(len, choices.values())) <= MAX_SAMPLED_IMAGES:
            selections = itertools.product(*choices.values())
        else:
            selections = [[options[index] for options in choices.values()] for index in (0, -1)]
            selections += [list(map(rng.choice, choices.values())) for _ in range(MAX_SAMPLED_IMAGES)]
        return list(
            dict.fromkeys(
                self._build_image(self.root, dict(zip(choices, selection, strict=True)))
                for selection in selections
            )
        )

    def get_visible_image(self, node=None):
        node = node or self.root
        if isinstance(node, FileNode):
            return node.data, node.mtime_ns, node.inode, node.ctime_ns
        return frozenset((name, self.get_visible_image(child)) for name, child in node.entries.items())

    @classmethod
    def from_image(cls, image, system=SYSTEMS[0]):
        def build_node(image):
            if isinstance(image, frozenset):
                return DirectoryNode((name, build_node(child)) for name, child in image)
            return FileNode(*image)

        return cls(build_node(image), system=system)

    def _collect_choices(self, node, choices):
        if isinstance(node, FileNode):
            if node.unsynced:
                choices[node] = node.list_crash_states()
            return choices
        for index in range(len(node.unsynced)):
            choices[node, index] = [False, True]
        for nodes_by_name in [node.durable, *node.unsynced]:
            for child in filter(None, nodes_by_name.values()):
                self._collect_choices(child, choices)
        return choices

    def _build_image(self, node, selection):
        if isinstance(node, FileNode):
            return *selection.get(node, node.durable), node.inode, node.ctime_ns
        durable_changes = [change for index, change in enumerate(node.unsynced) if selection[node, index]]
        return frozenset(
            (name, self._build_image(child, selection))
            for name, child in node.apply_changes(node.durable, durable_changes).items()
        )

    def create_node(self, path, dir_fd, node):
        parent, name = posixpath.split(to_unix_path(path))
        directory = self.get_node(parent, dir_fd)
        if name in directory.entries:
            raise make_os_error(errno.EEXIST)
        if isinstance(node, FileNode):  # As on ext4, a new file gets the lowest free inode number.
            used_inodes = {
                used_node.inode
                for used_node in [
                    *directory.entries.values(),
                    *(handle.node for handle in self.descriptors.values()),
                ]
            }
            node.inode = next(inode for inode in itertools.count(1) if inode not in used_inodes)
        directory.update_entries({name: self.update_ctime(node)})

    def update_ctime(self, node):
        self.now_ns += self.tick_ns
        node.ctime_ns = self.now_ns
        return node

    def _create_stat_result(self, node):
        fields = {"st_mode": node.mode, "st_size": len(node.data), "st_mtime_ns": node.mtime_ns}
        fields |= {"st_reparse_tag": node.reparse_tag, "st_ctime_ns": node.ctime_ns}
        fields |= {"st_file_attributes": stat.FILE_ATTRIBUTE_REPARSE_POINT if node.reparse_tag else 0}
        return SimpleNamespace(
            st_uid=self.system != "windows" and os.geteuid(), st_dev=1, st_ino=node.inode, **fields
        )

    @hook_system_call
    def open(self, path, flags, mode=None, *, dir_fd=None):
        if len(self.descriptors) >= self.max_descriptors:
            raise make_os_error(errno.EMFILE)
        if flags & os.O_CREAT:
            self.create_node(path, dir_fd, FileNode())
        return self.allocate_descriptor(self.get_node(path, dir_fd), str(path))

    def allocate_descriptor(self, node, name):
        handle = SimpleNamespace(node=node, name=name, offset=0, has_seeked=False)
        self.descriptors[fd := next(self._descriptor_counter)] = handle
        return fd

    def close(self, fd):
        if fd not in self.descriptors:
            raise make_os_error(errno.EBADF)
        try:
            self.before_call("close", fd)
        finally:  # A failed `close` also frees the descriptor.
            self._unlock(fd)
            del self.descriptors[fd]

    @hook_system_call
    def read(self, fd, size):
        handle = self.descriptors[fd]
        data = handle.node.data[handle.offset :][: min(size, self.max_transfer)]
        handle.offset += len(data)
        return data

    def pread(self, fd, size, offset):
        return self.descriptors[fd].node.data[offset : offset + size]

    def lseek(self, fd, offset, whence):
        self.descriptors[fd].offset, self.descriptors[fd].has_seeked = offset, True

    def write(self, fd, data):
        handle = self.descriptors[fd]
        if handle.has_seeked:  # The Windows backend emulates `pwrite` with `lseek` and `write`.
            handle.offset += (byte_count := self.pwrite(fd, data, handle.offset))
            return byte_count
        self.before_call("write", fd, data)
        node, written_data = self.descriptors[fd].node, bytes(data[: min(len(data), self.max_transfer)])
        self.update_ctime(node).write(written_data, len(node.data))
        return len(written_data)

    @hook_system_call
    def pwrite(self, fd, data, offset):
        written_data = bytes(data[: min(len(data), self.max_transfer if offset else SECTOR_BYTES)])
        self.update_ctime(self.descriptors[fd].node).write(written_data, offset)
        return len(written_data)

    @hook_system_call
    def ftruncate(self, fd, length):
        self.update_ctime(self.descriptors[fd].node).truncate(length)

    @hook_system_call
    def utime(self, fd, ns):
        self.update_ctime(self.descriptors[fd].node).mtime_ns = ns[1]

    @hook_system_call
    def fsync(self, fd):
        if not self.should_skip_flush():
            self.drive_cache.append(self.descriptors[fd].node.prepare_sync())
        if self.system != "macos":
            self._flush_drive_cache()

    @hook_system_call
    def fcntl(self, fd, command):
        assert command == self.F_FULLFSYNC
        if not self.should_skip_flush():
            self._flush_drive_cache()

    def _flush_drive_cache(self):
        while self.drive_cache:
            self.drive_cache.pop(0)()

    @hook_system_call
    def mkdir(self, path, mode):
        self.create_node(path, None, DirectoryNode())

    @hook_system_call
    def rename(self, name, new_name, *, src_dir_fd=None, dst_dir_fd=None):
        (parent, old_basename) = posixpath.split(to_unix_path(name))
        (_, new_basename) = posixpath.split(to_unix_path(new_name))
        self.get_node(parent, dst_dir_fd).update_entries(
            {old_basename: None, new_basename: self.update_ctime(self.get_node(name, src_dir_fd))}
        )

    @hook_system_call
    def link(self, name, new_name, *, src_dir_fd=None, dst_dir_fd=None):
        self.create_node(new_name, dst_dir_fd, self.get_node(name, src_dir_fd))

    @hook_system_call
    def unlink(self, name, *, dir_fd):
        self.get_node(name, dir_fd)
        self.get_node("", dir_fd).update_entries({name: None})

    @hook_system_call
    def scandir(self, path_or_fd):
        directory = (
            self.get_node("", path_or_fd) if isinstance(path_or_fd, int) else self.get_node(path_or_fd)
        )
        return nullcontext(
            [
                SimpleNamespace(name=name, stat=partial(self.stat, name, dir_fd=path_or_fd))
                for name in sorted(directory.entries)
            ]
        )

    @hook_system_call
    def stat(self, path, *, dir_fd, follow_symlinks):
        return self._create_stat_result(self.get_node(path, dir_fd))

    @hook_system_call
    def lstat(self, path):
        return self._create_stat_result(self.get_node(path))

    @hook_system_call
    def fstat(self, fd):
        return self._create_stat_result(self.descriptors[fd].node)

    @hook_system_call
    def flock(self, fd, operation):
        if operation == self.LOCK_UN:
            self._unlock(fd)
        elif self.locks.setdefault(self.descriptors[fd].node, fd) != fd:
            raise make_os_error(errno.EAGAIN)

    def _unlock(self, fd):
        self.locks = {node: holder_fd for node, holder_fd in self.locks.items() if holder_fd != fd}

    @hook_system_call
    def chmod(self, target, mode):
        """Do nothing: file modes are not simulated, but `before_call` can inject an error."""

    fchmod = chmod

    @hook_system_call
    def posix_fadvise(self, *arguments):
        """Do nothing: `posix_fadvise` does not make data durable."""
