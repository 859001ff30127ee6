"""A Flask adapter for GitHub's webhooks. See docs/recipes.md.

Any number of web processes receive the events, and the command `run-workers` handles them.
"""

import hmac
import json
import logging
import os
from datetime import timedelta
from urllib.parse import parse_qsl

from flask import Blueprint, Flask, abort, request

from inboxstore import InboxClient, InboxEntry, InboxError, InboxSpool, InboxStore, Workers

DIRECTORY, SECRET = os.environ["INBOX_DIRECTORY"], os.fsencode(os.environ.get("WEBHOOK_SECRET", ""))
if not SECRET:
    raise RuntimeError("set WEBHOOK_SECRET: with an empty secret, anyone could forge a signature")
OPERATOR_TOKEN = os.environ.get("INBOX_OPERATOR_TOKEN")  # Without it, the private routes answer nobody.
spool, client = InboxSpool(DIRECTORY), InboxClient(DIRECTORY)
app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 32 * 2**20


def handle(entry):
    """Your work goes here. It runs again if it raises or is interrupted."""
    app.logger.info("handled %r (%r)", entry.event_id, entry.type)


def handle_in_a_context(entry):
    """Otherwise all handlers would share the command's context, and with it `g` and any database session."""
    with app.app_context():
        handle(entry)


@app.cli.command("run-workers")
def run_workers():
    """Handle the stored events until SIGINT or SIGTERM."""
    logging.basicConfig(level=logging.INFO)
    inbox = InboxStore(DIRECTORY, retention=timedelta(days=30), lock_timeout=60)
    Workers(inbox, handle_in_a_context, retries=40, grace=20).run()  # This opens and closes the inbox.


@app.post("/github")
def receive():
    body, headers = request.get_data(), request.headers
    signature = "sha256=" + hmac.new(SECRET, body, "sha256").hexdigest()
    if not hmac.compare_digest(signature.encode(), headers.get("X-Hub-Signature-256", "").encode()):
        return "", 401
    try:
        if request.mimetype == "application/x-www-form-urlencoded":
            body = dict(parse_qsl(body.decode()))["payload"]
        event = json.loads(body)
        repository = (event.get("repository") or {}).get("id")  # Some events have none.
        entry = InboxEntry(
            headers["X-GitHub-Delivery"], event, type=headers["X-GitHub-Event"], run_id=repository
        )
        spool.put(entry)
    except ValueError, KeyError, AttributeError, RecursionError:  # InvalidInputError is a ValueError.
        return "", 400
    except (OSError, InboxError) as error:
        app.logger.error("cannot store %r, so redeliver it: %s", entry.event_id, error)
        return "", 503
    return "", 204


private = Blueprint("inbox", __name__, url_prefix="/inbox")


@private.before_request
def require_the_operator():
    """Behind a proxy every request comes from loopback, so its address proves nothing."""
    given = request.headers.get("Authorization", "")
    if not (OPERATOR_TOKEN and hmac.compare_digest(given.encode(), f"Bearer {OPERATOR_TOKEN}".encode())):
        abort(404)


@private.get("/health")
def health():
    status = client.status()
    return vars(status), 503 if status.problem else 200


@private.get("/parked")
def parked():
    try:
        return {entry.event_id: entry.last_error for entry in client.find(state="waiting", limit=100)}
    except (OSError, InboxError) as error:  # It may not exist yet.
        return str(error), 503, {"Content-Type": "text/plain"}


app.register_blueprint(private)
