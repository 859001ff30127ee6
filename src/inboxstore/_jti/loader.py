"""Reads the jti files, for `JtiEngine` and for the admin commands."""

from collections.abc import Container

from .._base.json_bytes import DecodeError
from .._fs.directory import Directory
from .._layout.names import LOG_NAME, MARKER_NAME, TYPESCRIPT_NAME
from .codec import decode_log
from .legacy import merge_typescript_rows
from .log_contents import LogContents

JTI_FILE_NAMES = MARKER_NAME, LOG_NAME, TYPESCRIPT_NAME
UNFINISHED_WRITE_NOTE = (
    "ends with an unfinished write, as it may after a crash or in a copy of a running store"
)


def scan_jtis(directory: Directory, names: Container[str]) -> LogContents:
    """Return the readable rows of the jti files in `names`. Report errors to `directory.problems`."""

    def read_log(name: str) -> LogContents:
        with directory.open_stream(name) as file:
            return decode_log(file)

    problems = directory.problems
    log = LogContents()
    if LOG_NAME in names:
        log = problems.try_read(read_log, LOG_NAME) or log
    elif MARKER_NAME in names:
        log.damage_reason = "is missing"
    if log.damage_reason:
        problems.report_problem(LOG_NAME, DecodeError(log.damage_reason))
    if TYPESCRIPT_NAME in names:
        merge_typescript_rows(directory, log)
    return log


def read_jti_files(directory: Directory) -> LogContents:
    """Call `scan_jtis` on the jti files that exist, without listing `directory`."""
    return scan_jtis(directory, list(filter(directory.contains, JTI_FILE_NAMES)))
