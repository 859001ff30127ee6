"""The fixed names in a store's directory. docs/format.md describes each file."""

INBOX_LOCK_NAME = "inbox.lock"
JTI_LOCK_NAME = "jti.lock"
# A process holds a lock on this file while any of its handlers may be running.
WORKERS_LOCK_NAME = "workers.lock"

ENTRY_PREFIX = "entry-"
HINTS_NAME = "inbox.hints"
PAUSE_NAME = "inbox.paused"  # While this empty file exists, no entry starts.
STATUS_NAME = "inbox.status"
INCOMING_NAME = "incoming"  # The spool: other processes write entries into this subdirectory.

LOG_NAME = "jti.jsonl"
MARKER_NAME = "jti.used"  # This empty file records that the jti log must exist.
TYPESCRIPT_NAME = "jti.json"

QUARANTINE_NAME = "damaged"  # `repair` moves damaged files into this subdirectory.
UNFINISHED_BACKUP_NAME = "backup.unfinished"  # This empty file marks an incomplete backup.

TEMPORARY_PREFIX = ".tmp-"
JTI_TEMPORARY_PREFIX = ".tmp-jti-"
# The prefixes of the files that are neither entries nor temporary files.
METADATA_PREFIXES = ("inbox.", "jti.", "request.", "workers.")
