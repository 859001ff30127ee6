"""A store's directory, locked by either the inbox store or the jti store, which can share one path."""

from collections.abc import Collection
from contextlib import suppress
from logging import INFO
from pathlib import Path
from typing import Literal

from .._base.errors import DamagedStoreError, UnsafePathError
from .._base.log import log
from .._base.quoting import quote_for_shell
from .._fs.directory import Directory
from .._fs.owned_directory import OwnedDirectory
from .names import (
    INBOX_LOCK_NAME,
    JTI_LOCK_NAME,
    JTI_TEMPORARY_PREFIX,
    METADATA_PREFIXES,
    QUARANTINE_NAME,
    TEMPORARY_PREFIX,
    UNFINISHED_BACKUP_NAME,
)

type Owner = Literal["inbox", "jti"]

UNFINISHED_BACKUP_REASON = "is an unfinished backup, which lacks events: delete it, and create a new backup"


class StoreDirectory(OwnedDirectory):
    """A directory that holds the lock of `owner`.

    Each `owner` has its own `temporary_prefix`, so `clean_up_files` skips the other store's temporary files.
    """

    def __init__(self, path: Path, owner: Owner, *, fix_permissions: bool = False) -> None:
        self._owns_jtis = owner == "jti"
        lock_name = JTI_LOCK_NAME if self._owns_jtis else INBOX_LOCK_NAME
        super().__init__(path, lock_name, fix_permissions=fix_permissions)
        self.temporary_prefix = JTI_TEMPORARY_PREFIX if self._owns_jtis else TEMPORARY_PREFIX

    def clean_up_files(self, names: Collection[str]) -> None:
        """Delete this store's temporary files among `names`.

        With `fix_permissions`, also set owner-only permissions on the metadata files and the quarantined
        files, which `Engine._load_state` does not necessarily open.
        """
        if self._fix_permissions:
            for name in names:
                if name.startswith(METADATA_PREFIXES):
                    # An error is ignored here, because it is raised again when `name` is opened for use.
                    with suppress(UnsafePathError, OSError):
                        self.check_file(name)
            if QUARANTINE_NAME in names:  # Quarantined entry files contain tokens, so they must be private.
                self.check_subdirectory(QUARANTINE_NAME)
        temporary_names = [
            name
            for name in names
            if name.startswith(TEMPORARY_PREFIX) and name.startswith(JTI_TEMPORARY_PREFIX) == self._owns_jtis
        ]
        for name in temporary_names:
            self.handle.check_removable(name)
            self.handle.remove(name)
        if temporary_names:
            log(
                INFO,
                "deleted %d temporary files of unfinished writes in %s",
                len(temporary_names),
                quote_for_shell(self.path),
            )


def reject_unfinished_backup(directory: Directory) -> None:
    """Raise `DamagedStoreError` if `directory` is a copy that `backup` has not completed."""
    if directory.contains(UNFINISHED_BACKUP_NAME):
        raise DamagedStoreError(f"{quote_for_shell(directory.path)} {UNFINISHED_BACKUP_REASON}")
