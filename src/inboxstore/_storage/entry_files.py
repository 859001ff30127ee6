"""Resolves the names of the entry files of an open inbox, and reads closed and uncached entries."""

import errno
from collections.abc import Callable
from contextlib import suppress
from logging import ERROR

from .._base.errors import DamagedStoreError, OversizedFileError, ReadError, UnsafePathError
from .._base.json_bytes import DecodeError, NewerFormatError
from .._base.log import log
from .._base.quoting import quote_for_shell
from .._commit.calls import copy_error
from .._entries.record import CLOSED, Record, as_record, is_loaded, replace_envelope
from .._fs import system
from .._fs.directory import Directory
from . import closed_index
from .codec import decode_entry_file
from .index import IndexItem
from .names import get_entry_file_name

_LARGE_FILE_BYTES = 2**20

# The errors that are specific to one file, unlike file descriptor exhaustion.
READ_ERRORS = DamagedStoreError, ReadError


def create_memory_error(directory: Directory, name: str) -> ReadError:
    """Return the error for a `MemoryError` that was raised while the file `name` was read."""
    error_type = ReadError
    with suppress(OSError):
        if directory.handle.read_version(name).size >= _LARGE_FILE_BYTES:
            error_type = OversizedFileError
    return error_type(errno.ENOMEM, "out of memory", str(directory.path / name))


class EntryFiles:
    """Reads entry files on demand.

    Only the writer thread may use `EntryFiles`, and only between commits. Another thread could read a file
    that is not durable yet.
    """

    def __init__(self, directory: Directory, case_variants: dict[str, str]) -> None:
        self._directory = directory
        self._case_variants = case_variants
        # File name -> (fingerprint, error) for each failed read. A damaged file is not parsed again until its
        # fingerprint changes.
        self._read_failures: dict[str, tuple[int | None, Exception]] = {}

    def get_name_for_id(self, event_id: str) -> str:
        """Return the name of the entry file of `event_id`."""
        name = get_entry_file_name(event_id)
        return self._case_variants.get(name, name)

    def get_name_for_row(self, row: bytes) -> str:
        """Return the file name of the closed entry `row`."""
        name = closed_index.get_file_name(row)
        return self._case_variants.get(name, name)

    def load_record(self, item: IndexItem) -> Record:
        """Return the record of `item` with its envelope, reading its file if necessary.

        Raises `DamagedStoreError` or `OSError` if the file cannot be read. The error is logged once per file.
        """
        if isinstance(item, bytes):
            name = self.get_name_for_row(item)
            closed_record = self._read_record(
                name,
                lambda record: record.state == CLOSED and closed_index.matches_record(item, record, name),
            )
            return closed_record._replace(updated_us=closed_index.get_time_us(item))
        indexed_record = as_record(item)
        if is_loaded(indexed_record):
            return indexed_record
        name = self.get_name_for_id(indexed_record.event_id)
        expected_fields = (indexed_record.state, indexed_record.arrival)
        file_record = self._read_record(
            name, lambda record: (record.state, record.arrival) == expected_fields
        )
        return replace_envelope(indexed_record, file_record.envelope)

    def read_event_id(self, row: bytes) -> str | None:
        """Return the event id in the file of the outdated `row`, or `None` if the file does not exist."""
        name = self.get_name_for_row(row)
        return (
            self._read_record(name, lambda record: True).event_id if self._directory.contains(name) else None
        )

    def _read_record(self, name: str, is_expected: Callable[[Record], bool]) -> Record:
        error: Exception
        fingerprint = None
        directory_path = self._directory.path
        try:
            if (
                name in self._read_failures
                and self._read_failures[name][0] == self._directory.handle.read_version(name).fingerprint
            ):
                raise copy_error(self._read_failures[name][1])
            # The file mode is not checked: it was checked at open, and a permissive mode must not cause a
            # redelivery to be rejected.
            fd, file_info = self._directory.handle.open(name)
            fingerprint = file_info.version.fingerprint
            if is_expected(
                record := self._directory.parse_and_close_file(fd, file_info, name, decode_entry_file)
            ):
                self._read_failures.pop(name, None)
                return record
            error = self._create_damage_error(
                name, "was changed while the store was open", "restart the owner process"
            )
        except FileNotFoundError:
            error = self._create_damage_error(
                name, "is missing", "restart the owner process, which drops its event from the index"
            )
        except (DecodeError, NewerFormatError, UnsafePathError) as content_error:
            remedy = f"stop the owner process and run `inboxstore repair {quote_for_shell(directory_path)}`"
            error = self._create_damage_error(name, f"is damaged ({content_error})", remedy)
        except OSError as os_error:
            if system.is_out_of_descriptors(os_error):
                raise
            fingerprint = None
            error = ReadError(os_error.errno, os_error.strerror or str(os_error), str(directory_path / name))
        except MemoryError:
            fingerprint = None
            error = create_memory_error(self._directory, name)
        if name not in self._read_failures:
            log(ERROR, "an entry file cannot be read, so calls that access the entry fail: %s", str(error))
        self._read_failures[name] = fingerprint, error
        raise copy_error(error)  # Copied, because the original traceback references the file content.

    def _create_damage_error(self, name: str, problem: str, remedy: str) -> DamagedStoreError:
        return DamagedStoreError(
            f"{name} in {quote_for_shell(self._directory.path)} {problem}. Restore the file, or {remedy}"
        )
