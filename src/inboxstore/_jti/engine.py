"""The jti rows on disk: loading, migrating, committing and compacting the log."""

from contextlib import suppress
from logging import INFO, WARNING

from .._base.log import log
from .._base.quoting import quote_for_shell
from .._base.validation import check_key
from .._commit.calls import Job, JobGenerator
from .._commit.engine import Engine
from .._layout.names import LOG_NAME, MARKER_NAME
from .codec import count_batches, encode_log
from .loader import UNFINISHED_WRITE_NOTE, scan_jtis
from .log_file import LogFile
from .operations import JtiBatch
from .table import JtiTable

MIN_OBSOLETE_ROWS = 500  # Fewer dead (expired or superseded) rows do not justify a compaction.


class JtiEngine(Engine[JtiBatch]):
    """The core of `JtiStore` and `AsyncJtiStore`."""

    owner = "jti"
    table: JtiTable
    _log_file: LogFile | None = None  # If `None`, the log must be rewritten before the next append.
    _has_marker = False
    _row_count = 0  # The number of rows in the log, including dead rows.
    _rows_until_retry = 0  # The number of new rows before a failed compaction is retried.

    def is_seen(self, jti: object) -> bool:
        """Return whether `jti` has an unexpired row. Safe to call from any thread."""
        return self.table.is_live(check_key("jti", jti), self.clock.read_seconds() * 1000)

    def create_prune_job(self) -> Job[int]:
        """Return a `Job` that deletes the expired rows. Its result is the number of deleted rows."""

        def prune_rows() -> JobGenerator[int]:
            yield from ()  # The job runs in a single chunk.
            live_table = self.table.copy_with_live_rows(self.clock.read_seconds() * 1000)
            pruned_count = len(self.table.rows) - len(live_table.rows)
            if self._row_count > len(live_table.rows):
                self._rewrite_log(live_table)
            return pruned_count

        return Job(prune_rows())

    def begin_batch(self) -> JtiBatch:
        """Return an empty `JtiBatch` for `table` at the current time."""
        return JtiBatch(self.table, self.clock.read_seconds() * 1000, self.path)

    def commit(self, batch: JtiBatch) -> None:
        """Append `batch` to the log as one line."""
        written_rows = [(jti, *row) for jti, row in batch.changed.items()]
        failures = {}
        try:
            if written_rows:
                self._ensure_log_file().append_rows(written_rows)
        except OSError as error:
            written_rows, failures = [], dict.fromkeys(batch.changed, error)
        self.directory.verify_lock_file()
        if self._log_file:
            self._log_file.verify_path()
        self.table.publish_rows(written_rows)
        self._row_count += len(written_rows)
        if self.clock.is_steady():
            self._compact_log_if_due(batch.now_ms, len(batch.changed))
        batch.propagate_failures(failures)

    def prepare_close(self) -> None:
        """Truncate the log's preallocated space, and make its batch count durable."""
        if self._log_file:
            self._log_file.seal()

    def close(self) -> None:
        """Close the log and release the directory's lock."""
        self._close_log()
        super().close()

    def _load_state(self, names: list[str]) -> None:
        contents = scan_jtis(self.directory, names)
        self.directory.problems.raise_if_damaged()
        if contents.has_unfinished_write:
            log(WARNING, f"%s {UNFINISHED_WRITE_NOTE}", quote_for_shell(self.path / LOG_NAME))
        self.table = JtiTable(contents.rows, contents.pruned_until_ms)
        self._row_count = contents.row_count
        self._has_marker = MARKER_NAME in names
        if contents.end_offset is not None:
            self._log_file = LogFile(
                self.directory, contents.pruned_until_ms, contents.batch_count, contents.end_offset
            )
            self._log_file.recover()
        try:
            self._ensure_log_file()
        except OSError:  # The store must open on a full disk. `commit` calls `_ensure_log_file` again.
            if LOG_NAME in names and not self._log_file:
                self.directory.fsync_file(LOG_NAME)  # The last line may be visible but not durable.
        log(INFO, "opened the jti store in %s: %d rows", quote_for_shell(self.path), len(contents.rows))

    def _ensure_log_file(self) -> LogFile:
        """Return the log file, after creating or migrating it if necessary.

        The marker file is written after the log, so that a marker never exists without a log.
        """
        if not self._log_file:
            self._log_file = LogFile(self.directory, *self._save_table(self.table))
        if not self._has_marker:
            self.directory.save_file(MARKER_NAME, [])
            self._has_marker = True
        return self._log_file

    def _compact_log_if_due(self, now_ms: float, new_row_count: int) -> None:
        self._rows_until_retry -= new_row_count
        live_row_count = self.table.estimate_live_count(now_ms)
        obsolete_row_threshold = max(live_row_count, MIN_OBSOLETE_ROWS)
        if self._row_count - live_row_count > obsolete_row_threshold and self._rows_until_retry <= 0:
            try:
                self._rewrite_log(self.table.copy_with_live_rows(now_ms))
            except OSError as error:
                self._rows_until_retry = obsolete_row_threshold
                log(WARNING, "could not compact %s: %s", quote_for_shell(self.path / LOG_NAME), str(error))

    def _rewrite_log(self, table: JtiTable) -> None:
        """Replace the log with the rows of `table`.

        The old log is closed first, since some platforms cannot replace an open file.
        """
        old_layout = self._log_file and self._log_file.get_layout()
        self._close_log()
        try:
            new_layout = self._save_table(table)
        except OSError:
            if old_layout:
                self._reopen_log(*old_layout)
            raise
        self._reopen_log(*new_layout)

    def _reopen_log(self, pruned_until_ms: float, batch_count: int, end_offset: int | None = None) -> None:
        with suppress(OSError):  # If `_log_file` stays `None`, the next write rewrites the log.
            self._log_file = LogFile(self.directory, pruned_until_ms, batch_count, end_offset)

    def _save_table(self, table: JtiTable) -> tuple[float, int]:
        """Write `table` as the new log, and return the `pruned_until_ms` and `batch_count` for `LogFile`."""
        self.directory.save_file(LOG_NAME, encode_log(table.rows, table.pruned_until_ms))
        self.directory.verify_lock_file()
        self.table = table
        self._row_count = len(table.rows)
        return table.pruned_until_ms, count_batches(table.rows)

    def _close_log(self) -> None:
        if self._log_file:
            self._log_file.close()
            self._log_file = None
