"""`LogFile`, which appends to the jti log with one line and one flush per batch."""

from contextlib import suppress

from .._base.errors import StoreFailedError, create_store_failed_error
from .._fs import system
from .._fs.owned_directory import OwnedDirectory
from .._layout.names import LOG_NAME
from .codec import PADDING, encode_batch, encode_header
from .table import NamedJtiRow

# Space is preallocated, because a flush that does not change the file size needs no journal commit.
_PREALLOCATED_LINES = 16
_MIN_PREALLOCATED_BYTES = 32 * 1024
_MAX_PREALLOCATED_BYTES = 2**20


class LogFile:
    """The open jti log.

    A method raises `StoreFailedError` if its outcome is unknown, and `OSError` if nothing was changed.
    """

    def __init__(
        self,
        directory: OwnedDirectory,
        pruned_until_ms: float,
        batch_count: int,
        end_offset: int | None = None,
    ) -> None:
        self._directory = directory
        self._pruned_until_ms = pruned_until_ms
        try:
            self._fd, file_info = directory.open(LOG_NAME, writable=True)
        except FileNotFoundError as error:
            raise create_store_failed_error(directory.path, f"{LOG_NAME} is missing") from error
        self._identity = file_info.identity
        self._file_size = file_info.version.size
        self._batch_count = batch_count
        self._end_offset = end_offset or self._file_size  # The end of the last complete line.

    def recover(self) -> None:
        """Truncate the log after its last complete line, and flush it.

        The flush is needed because the previous owner process may have been killed before `fdatasync`.
        """
        if self._file_size > self._end_offset:
            self._truncate_tail()
        self._directory.fdatasync(self._fd)
        self._write_header()

    def append_rows(self, rows: list[NamedJtiRow]) -> None:
        """Append `rows` as one batch, and flush it."""
        line = encode_batch(self._batch_count + 1, rows)
        self._preallocate_space(len(line))
        try:
            system.write_at(self._fd, line, self._end_offset)
        except OSError:
            self._truncate_tail()
            self._directory.fdatasync(self._fd)
            raise
        try:
            self._directory.fdatasync(self._fd)
        except StoreFailedError:
            # Truncate `line`, or the next owner process would read a batch that may never become durable.
            self._truncate_tail()
            raise
        self._batch_count += 1
        self._end_offset += len(line)
        self._write_header()

    def verify_path(self) -> None:
        """Raise `StoreFailedError` unless the log's path still refers to the open file."""
        self._directory.verify_file(LOG_NAME, self._identity)

    def seal(self) -> None:
        """Remove the preallocated space and flush the batch count, so that any truncation is detectable."""
        self._write_header()
        if self._file_size > self._end_offset:
            self._truncate_tail()
        self._directory.fdatasync(self._fd)

    def get_layout(self) -> tuple[float, int, int]:
        """Return the `pruned_until_ms`, `batch_count` and `end_offset` with which to reopen this file."""
        return self._pruned_until_ms, self._batch_count, self._end_offset

    def close(self) -> None:
        """Close the file descriptor `_fd`."""
        system.close(self._fd)

    def _write_header(self) -> None:
        """Write `_batch_count` to the header.

        Call this method only after all `_batch_count` batches are flushed. The header becomes durable with
        the next flush.
        """
        with suppress(OSError):  # The batches are durable, and the next append rewrites the header.
            system.write_at(self._fd, encode_header(self._pruned_until_ms, self._batch_count), 0)

    def _preallocate_space(self, line_length: int) -> None:
        # Extend the file when less than a quarter of `preallocated_bytes` remains, so that a copy tool that
        # reads the file size before the data still copies every batch that the header counts.
        preallocated_bytes = min(
            max(_PREALLOCATED_LINES * line_length, _MIN_PREALLOCATED_BYTES), _MAX_PREALLOCATED_BYTES
        )
        line_end_offset = self._end_offset + line_length
        if self._file_size < line_end_offset + preallocated_bytes // 4:
            padding_offset = max(self._file_size, line_end_offset)
            self._file_size = line_end_offset + preallocated_bytes
            with suppress(OSError):  # On a nearly full disk, the line may still fit without `PADDING`.
                system.write_at(self._fd, PADDING * (self._file_size - padding_offset), padding_offset)

    def _truncate_tail(self) -> None:
        try:
            system.truncate(self._fd, self._end_offset)
        except OSError as error:
            raise create_store_failed_error(
                self._directory.path, f"{LOG_NAME} could not be truncated to {self._end_offset} bytes"
            ) from error
        self._file_size = self._end_offset
