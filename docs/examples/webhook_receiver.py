"""A webhook adapter on the blocking classes.

    WEBHOOK_SECRET=... python webhook_receiver.py DIRECTORY [--port 8080]

A sender POSTs a JSON event that has an "id", with three headers:

    X-Timestamp   Unix seconds
    X-Nonce       text that no other event's delivery uses
    X-Signature   hex HMAC-SHA256 of the timestamp, a newline, the nonce, a newline and the body
"""

import argparse
import hmac
import json
import logging
import os
import signal
import sys
import threading
from datetime import timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from inboxstore import InboxEntry, InboxError, InboxStore, JtiStore, StoreFailedError, Workers

MAX_BODY = 2**20
SIGNATURE_LIFE_S = 300
log = logging.getLogger("receiver")


def handle(entry):
    """Your work goes here. It runs again if it raises or the process dies, so it must bear repeating."""
    log.info("handled %r with %d items", entry.event_id, len(entry.envelope["items"]))


def receive(inbox, jtis, secret, headers, body):
    """Return the HTTP status for a delivery."""
    timestamp, nonce = headers.get("X-Timestamp", ""), headers.get("X-Nonce", "")
    expected = hmac.new(secret, f"{timestamp}\n{nonce}\n".encode() + body, "sha256").hexdigest()
    if not hmac.compare_digest(expected.encode(), headers.get("X-Signature", "").encode()):
        return 401
    try:
        entry = InboxEntry.from_event(json.loads(body))
        if not jtis.claim(nonce, (int(timestamp) + SIGNATURE_LIFE_S) * 1000, event_id=entry.event_id):
            return 401
        inbox.accept(entry)
    except ValueError, RecursionError:  # InvalidInputError is a ValueError
        return 400
    except (OSError, InboxError) as error:
        log.error("cannot store an event: %s", error)
        if isinstance(error, StoreFailedError):  # only a new process can go on
            signal.raise_signal(signal.SIGTERM)
        return 503  # the sender tries again
    return 204


class Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self):
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            status = 411
        elif len(length) > 9 or int(length) > MAX_BODY:
            status = 413
        else:
            status = self.server.receive(self.headers, self.rfile.read(int(length)))
        self.send_response(status)
        self.end_headers()


class Server(ThreadingHTTPServer):
    daemon_threads = False  # so that closing waits for the requests in flight
    request_queue_size = 128


def serve(directory, port, secret):
    """Serve until SIGINT or SIGTERM. Raises `StoreFailedError` if a store stops."""
    inbox = InboxStore(directory, retention=timedelta(days=30))
    workers = Workers(inbox, handle, retries=8)
    for number in signal.SIGINT, signal.SIGTERM:  # Before the open: PID 1 loses a signal that has no handler.
        signal.signal(number, lambda *_: workers.stop())
    with inbox, JtiStore(directory) as jtis, workers, Server(("127.0.0.1", port), Handler) as server:
        server.receive = partial(receive, inbox, jtis, secret)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        try:
            workers.wait()
        finally:
            server.shutdown()
        jtis.seen("health check")  # raises if it was this store that stopped


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    secret = os.environ.get("WEBHOOK_SECRET") or parser.error("set WEBHOOK_SECRET")
    logging.basicConfig(level=logging.INFO)
    try:
        serve(options.directory, options.port, os.fsencode(secret))
    except (OSError, InboxError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
