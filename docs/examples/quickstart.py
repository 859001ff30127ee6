"""An asyncio adapter in miniature. It takes no arguments, and works in a temporary directory."""

import asyncio
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from inboxstore import AsyncInboxStore, AsyncJtiStore, AsyncWorkers, InboxEntry

LEEWAY_S = 60


async def on_delivery(inbox, jtis, event, claims):
    """The route. Returns the HTTP status for a delivery whose token was already verified."""
    until_ms = (claims["exp"] + LEEWAY_S) * 1000
    if not await jtis.claim(claims["jti"], until_ms, event_id=event["id"]):
        return 401  # another event used this token
    await inbox.accept(InboxEntry.from_event(event, run_id=event["order"]))
    return 204  # on disk, so it is safe to acknowledge


async def handle(entry):
    """The work. It runs again if it raises, and later events of the same order wait for that."""
    if entry.type == "order.paid" and entry.failures == 0:
        raise ConnectionError
    print(f"handled {entry.event_id} ({entry.type}), whose token prints as {entry.token}")


def on_error(entry, error):
    print(f"{entry.event_id} failed with {error!r}, and will be retried")


async def main(directory):
    async with AsyncInboxStore(directory) as inbox, AsyncJtiStore(directory) as jtis:
        for label, event_id, kind, jti in [
            ("new event", "evt_1", "order.paid", "jti-1"),
            ("redelivery", "evt_1", "order.paid", "jti-2"),
            ("replayed token", "evt_2", "order.refunded", "jti-1"),
            ("new event", "evt_3", "order.shipped", "jti-3"),
        ]:
            event = {"id": event_id, "type": kind, "order": 7, "invocation_token": f"token-for-{jti}"}
            print(f"{label}: {await on_delivery(inbox, jtis, event, {'jti': jti, 'exp': time.time() + 300})}")

    print("restarting")
    options = {"retries": 8, "on_error": on_error, "backoff": lambda failures, error: timedelta(0)}
    async with AsyncInboxStore(directory) as inbox, AsyncWorkers(inbox, handle, **options) as workers:
        await workers.drain()  # A real adapter serves requests here, and keeps the default backoff.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch) / "inbox"))
