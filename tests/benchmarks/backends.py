"""Three implementations of the same durable operations: inboxstore, sqlite3 and plain files.

`accept` rejects a used jti, records a new jti and stores the event. `update` closes the event.
"""

import asyncio
import json
import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

from workload import STORE_CLASSES_BY_INTERFACE, UNTIL_MS, make_entry


class SqliteBackend:
    """Uses sqlite3 with WAL and synchronous=FULL, and one transaction for both the jti and the event."""

    def __init__(self, directory):
        self._mutex = threading.Lock()
        self._db = sqlite3.connect(directory / "db", check_same_thread=False)
        self._db.executescript("""
            pragma journal_mode = wal;
            pragma synchronous = full;
            pragma fullfsync = on;
            create table if not exists tokens (jti text primary key, until_ms);
            create table if not exists events (id text primary key, seq, run, body, state, deliveries);
            create index if not exists queue on events (state, seq);
            create index if not exists runs on events (run);
        """)

    def accept(self, event):
        with self._mutex, self._db:
            self._db.execute("insert into tokens values (?, ?)", (event["jti"], UNTIL_MS))
            self._insert_event(event)

    def accept_many(self, events):
        with self._mutex, self._db:
            for event in events:
                self._insert_event(event)

    def update(self, event):
        with self._mutex, self._db:
            self._db.execute("update events set state = 'closed' where id = ?", (event["id"],))

    def start(self):
        with self._mutex, self._db:
            [(body,)] = self._db.execute(
                "update events set state = 'started' where rowid = "
                "(select rowid from events where state = 'accepted' order by seq limit 1) returning body"
            ).fetchall()
        return json.loads(body)

    def close(self):
        self._db.close()

    def _insert_event(self, event):
        self._db.execute(
            "insert into events values (?, ?, ?, ?, 'accepted', 1) "
            "on conflict do update set deliveries = deliveries + 1",
            (event["id"], event["seq"], event["run"], json.dumps(event)),
        )


class PlainFilesBackend:
    """Uses raw system calls, one write at a time, with no validation and no index."""

    def __init__(self, directory):
        self._mutex = threading.Lock()
        self._path = str(directory)
        self._bodies_by_id = {}
        self._directory_fd = os.open(directory, os.O_RDONLY)
        self._log_fd = os.open(directory / "log", os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def accept(self, event):
        self._bodies_by_id[event["id"]] = json.dumps(event).encode()
        with self._mutex:
            os.write(self._log_fd, event["jti"].encode())
            os.fsync(self._log_fd)
        self.update(event)

    def update(self, event):
        target_path = f"{self._path}/{event['id']}"
        with self._mutex:
            fd = os.open(f"{target_path}.new", os.O_CREAT | os.O_EXCL | os.O_WRONLY)
            os.write(fd, self._bodies_by_id[event["id"]])
            os.fsync(fd)
            os.close(fd)
            os.replace(f"{target_path}.new", target_path)
            os.fsync(self._directory_fd)

    def close(self):
        for fd in self._log_fd, self._directory_fd:
            os.close(fd)


class ExecutorAdapter:
    """Adapts a blocking `backend` to asyncio by running every call on one dedicated thread."""

    def __init__(self, backend):
        self._backend = backend
        self._executor = ThreadPoolExecutor(1)

    def accept(self, event):
        return asyncio.get_running_loop().run_in_executor(self._executor, self._backend.accept, event)

    def update(self, event):
        return asyncio.get_running_loop().run_in_executor(self._executor, self._backend.update, event)

    def start(self):
        return asyncio.get_running_loop().run_in_executor(self._executor, self._backend.start)

    def close(self):
        self._executor.shutdown()
        self._backend.close()


class InboxStoreBackend:
    def __init__(self, directory):
        self.inbox, self.jtis = (
            store_class(directory) for store_class in STORE_CLASSES_BY_INTERFACE["blocking"]
        )

    def accept(self, event):
        assert self.jtis.claim(event["jti"], UNTIL_MS, event_id=event["id"])
        self.inbox.accept(make_entry(event))

    def update(self, event):
        self.inbox.set_state(event["id"], "closed")

    def close(self):
        self.inbox.close()
        self.jtis.close()


class AsyncInboxStoreBackend:
    def __init__(self, directory):
        self.inbox, self.jtis = (
            store_class(directory) for store_class in STORE_CLASSES_BY_INTERFACE["asyncio"]
        )

    async def accept(self, event):
        assert await self.jtis.claim(event["jti"], UNTIL_MS, event_id=event["id"])
        await self.inbox.accept(make_entry(event))

    async def update(self, event):
        await self.inbox.set_state(event["id"], "closed")

    async def close(self):
        await self.inbox.close()
        await self.jtis.close()


BLOCKING_BACKENDS = {
    "inboxstore": InboxStoreBackend,
    "sqlite3": SqliteBackend,
    "plain files": PlainFilesBackend,
}
ASYNC_BACKENDS = {
    "inboxstore": AsyncInboxStoreBackend,
    "sqlite3": lambda directory: ExecutorAdapter(SqliteBackend(directory)),
    "plain files": lambda directory: ExecutorAdapter(PlainFilesBackend(directory)),
}
