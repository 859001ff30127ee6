"""Bindings for the Win32 functions that `os` lacks.

The bindings accept and return file descriptors, and raise `OSError` on failure.
"""

import sys

assert sys.platform == "win32"  # Type checkers that target other platforms skip the remainder of the module.

import ctypes
import functools
import msvcrt
import os
from collections.abc import Callable
from ctypes import POINTER, byref, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR
from pathlib import Path
from typing import Any

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)

_INVALID_HANDLE = HANDLE(-1).value
_OWNER_AND_DACL = 0x1 | 0x4
_PROTECTED_DACL = 0x4 | 0x8000_0000
_SE_FILE_OBJECT = 1
_FILE_BASIC_INFO = 0
_FAIL_IMMEDIATELY, _EXCLUSIVE = 0x1, 0x2
# The locked byte is far beyond the pid in the lock file, because `LockFileEx` also blocks reads of the locked
# range.
_LOCK_OFFSET = 2**40
_TOKEN_QUERY, _TOKEN_USER = 0x8, 1
_UNIX_EPOCH = 116_444_736 * 10**9  # The Unix epoch as a `FILETIME`, which counts units of 100 ns since 1601.
_MAX_DESCRIPTOR_BYTES = 2**16 + 512
_MAX_SID_BYTES = 68
_MAX_FILE_SYSTEM_NAME_LENGTH = 261


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (("length", DWORD), ("descriptor", c_void_p), ("inherit_handle", BOOL))


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", c_void_p), ("count", c_void_p), ("offset", c_uint64), ("event", HANDLE))


class _FileInformation(ctypes.Structure):
    _fields_ = (
        ("attributes_and_times", DWORD * 7),
        ("volume", DWORD),
        ("size_and_links", DWORD * 3),
        ("index_high", DWORD),
        ("index_low", DWORD),
    )


class _BasicInformation(ctypes.Structure):
    _fields_ = (("other_times", c_uint64 * 3), ("changed", c_uint64), ("attributes", DWORD))


def _bind_function(function: Any, *argument_types: Any) -> Callable[..., None]:
    """Return a wrapper for `function` that raises `OSError` if `function` returns zero."""
    function.argtypes, function.restype = argument_types, BOOL

    def call_checked_function(*arguments: object) -> None:
        if not function(*arguments):
            raise ctypes.WinError(ctypes.get_last_error())

    return call_checked_function


_close_handle = _bind_function(_kernel32.CloseHandle, HANDLE)
_create_directory = _bind_function(_kernel32.CreateDirectoryW, LPCWSTR, POINTER(_SecurityAttributes))
_flush = _bind_function(_kernel32.FlushFileBuffers, HANDLE)
_lock_file = _bind_function(_kernel32.LockFileEx, HANDLE, DWORD, DWORD, DWORD, DWORD, POINTER(_Overlapped))
_unlock_file = _bind_function(_kernel32.UnlockFileEx, HANDLE, DWORD, DWORD, DWORD, POINTER(_Overlapped))
_set_times = _bind_function(_kernel32.SetFileTime, HANDLE, c_void_p, c_void_p, POINTER(c_uint64))
_get_file_information = _bind_function(
    _kernel32.GetFileInformationByHandle, HANDLE, POINTER(_FileInformation)
)
_get_information_by_class = _bind_function(
    _kernel32.GetFileInformationByHandleEx, HANDLE, DWORD, c_void_p, DWORD
)
_get_volume_information = _bind_function(
    _kernel32.GetVolumeInformationByHandleW,
    HANDLE,
    c_void_p,
    DWORD,
    c_void_p,
    c_void_p,
    c_void_p,
    LPWSTR,
    DWORD,
)
move = _bind_function(_kernel32.MoveFileExW, LPCWSTR, LPCWSTR, DWORD)
_get_security = _bind_function(
    _advapi32.GetKernelObjectSecurity, HANDLE, DWORD, c_void_p, DWORD, POINTER(DWORD)
)
_get_dacl = _bind_function(
    _advapi32.GetSecurityDescriptorDacl, c_void_p, POINTER(BOOL), POINTER(c_void_p), POINTER(BOOL)
)
_open_token = _bind_function(_advapi32.OpenProcessToken, HANDLE, DWORD, POINTER(HANDLE))
_read_token = _bind_function(_advapi32.GetTokenInformation, HANDLE, DWORD, c_void_p, DWORD, POINTER(DWORD))
_parse_sddl = _bind_function(
    _advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW,
    LPCWSTR,
    DWORD,
    POINTER(c_void_p),
    c_void_p,
)
_kernel32.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, POINTER(_SecurityAttributes), DWORD, DWORD, HANDLE
_kernel32.CreateFileW.restype = HANDLE
_advapi32.SetNamedSecurityInfoW.argtypes = LPCWSTR, DWORD, DWORD, c_void_p, c_void_p, c_void_p, c_void_p
_advapi32.SetNamedSecurityInfoW.restype = DWORD


def get_extended_path(path: Path) -> str:
    """Return the extended-length form of `path`, to which the `MAX_PATH` limit does not apply."""
    absolute_path = os.path.abspath(path)
    if absolute_path.startswith(("\\\\?\\", "\\\\.\\")):
        return absolute_path
    return f"\\\\?\\UNC{absolute_path[1:]}" if absolute_path.startswith("\\\\") else f"\\\\?\\{absolute_path}"


def open_file(
    path: str, access: int, share_mode: int, disposition: int, flags: int, sddl: str | None = None
) -> int:
    """Call `CreateFileW` and return a descriptor. A new file gets the access list that `sddl` describes."""
    handle = _create_file(path, access, share_mode, disposition, flags, sddl)
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        _close_handle(handle)
        raise


def read_identity(fd: int) -> tuple[int, int]:
    return _read_handle_identity(msvcrt.get_osfhandle(fd))


def read_identity_by_path(path: str, share_mode: int, disposition: int, flags: int) -> tuple[int, int]:
    """Return the identity of `path`, using a Win32 handle, which works even if descriptors are exhausted."""
    handle = _create_file(path, 0, share_mode, disposition, flags, None)
    try:
        return _read_handle_identity(handle)
    finally:
        _close_handle(handle)


def read_changed_ns(fd: int) -> int:
    file_information = _BasicInformation()
    _get_information_by_class(
        msvcrt.get_osfhandle(fd), _FILE_BASIC_INFO, byref(file_information), ctypes.sizeof(file_information)
    )
    return int(file_information.changed - _UNIX_EPOCH) * 100


def read_file_system_name(fd: int) -> str:
    name = ctypes.create_unicode_buffer(_MAX_FILE_SYSTEM_NAME_LENGTH)
    _get_volume_information(msvcrt.get_osfhandle(fd), None, 0, None, None, None, name, len(name))
    return name.value


def make_directory(path: str, sddl: str) -> None:
    _create_directory(path, _get_security_attributes(sddl))


def flush(fd: int) -> None:
    """Call `FlushFileBuffers`. `os.fsync` makes the same call, but reports every failure as `EBADF`."""
    _flush(msvcrt.get_osfhandle(fd))


def set_time(fd: int, time_us: int) -> None:
    _set_times(msvcrt.get_osfhandle(fd), None, None, c_uint64(_UNIX_EPOCH + time_us * 10))


def lock(fd: int, shared: bool) -> None:
    flags = _FAIL_IMMEDIATELY if shared else _FAIL_IMMEDIATELY | _EXCLUSIVE
    _lock_file(msvcrt.get_osfhandle(fd), flags, 0, 1, 0, _Overlapped(offset=_LOCK_OFFSET))


def unlock(fd: int) -> None:
    _unlock_file(msvcrt.get_osfhandle(fd), 0, 1, 0, _Overlapped(offset=_LOCK_OFFSET))


def read_security_descriptor(fd: int) -> bytes:
    """Return the security descriptor (owner and access list) of `fd`, in self-relative binary form."""
    buffer = ctypes.create_string_buffer(_MAX_DESCRIPTOR_BYTES)
    _get_security(msvcrt.get_osfhandle(fd), _OWNER_AND_DACL, buffer, len(buffer), DWORD())
    return ctypes.string_at(buffer, _advapi32.GetSecurityDescriptorLength(buffer))


def set_access_list(path: str, sddl: str) -> None:
    """Replace the access list of `path` with `sddl`, and disable inheritance from its parent.

    The change propagates to the files that inherit from `path`.
    """
    dacl = c_void_p()
    _get_dacl(_get_security_attributes(sddl).descriptor, BOOL(), byref(dacl), BOOL())
    if error_code := _advapi32.SetNamedSecurityInfoW(
        path, _SE_FILE_OBJECT, _PROTECTED_DACL, None, None, dacl, None
    ):
        raise ctypes.WinError(error_code)


@functools.cache
def read_user_sid() -> bytes:
    """Return bytes that begin with the SID of this process's user."""
    token = HANDLE()
    buffer = ctypes.create_string_buffer(4 * _MAX_SID_BYTES)
    _open_token(HANDLE(-1), _TOKEN_QUERY, token)  # The pseudo handle -1 is the current process.
    try:
        _read_token(token, _TOKEN_USER, buffer, len(buffer), DWORD())
    finally:
        _close_handle(token)
    return ctypes.string_at(ctypes.c_size_t.from_buffer(buffer).value, _MAX_SID_BYTES)


def is_administrator() -> bool:
    return bool(ctypes.WinDLL("shell32").IsUserAnAdmin())


@functools.cache
def is_wine() -> bool:
    return hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")


def _create_file(
    path: str, access: int, share_mode: int, disposition: int, flags: int, sddl: str | None
) -> int:
    attributes = sddl and _get_security_attributes(sddl)
    handle: int = _kernel32.CreateFileW(path, access, share_mode, attributes, disposition, flags, None)
    if handle == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return handle


def _read_handle_identity(handle: int) -> tuple[int, int]:
    file_information = _FileInformation()
    _get_file_information(handle, file_information)
    return file_information.volume, file_information.index_high << 32 | file_information.index_low


# The cached descriptors are never freed, which is safe since `sddl` has few distinct values.
@functools.cache
def _get_security_attributes(sddl: str) -> _SecurityAttributes:
    descriptor = c_void_p()
    _parse_sddl(sddl, 1, byref(descriptor), None)
    return _SecurityAttributes(ctypes.sizeof(_SecurityAttributes), descriptor, False)
