"""Consumes one partition of a NATS JetStream stream. See docs/recipes.md.

python nats_consumer.py URL PARTITION DIRECTORY
"""

import asyncio
import json
import logging
import signal
import sys
from datetime import timedelta

import nats
from nats.js.errors import NotFoundError, ServiceUnavailableError

from inboxstore import AsyncInboxStore, AsyncWorkers, InboxEntry

log = logging.getLogger("consumer")


async def handle(entry):
    """Your work goes here. It runs again if it raises or the process dies."""
    log.info("handled %r", entry.event_id)


async def receive(inbox, messages):
    entries, valid = [], []
    for message in messages:
        seq = message.metadata.sequence.stream
        try:
            event = json.loads(message.data)
            entries.append(InboxEntry.from_event(event, run_id=event.get("order"), seq=seq))
            valid.append(message)
        except ValueError, AttributeError, RecursionError:  # InvalidInputError is a ValueError.
            log.error("message %d is not an event", seq)
            await message.term()  # A redelivery would fail the same way.
    await inbox.accept_many(entries)  # An error ends the process, and the broker delivers these again.
    for message in valid:
        await message.ack()


async def is_deleted(subscription):
    """To `fetch`, a deleted consumer looks like one that has no messages."""
    try:
        await subscription.consumer_info()
    except NotFoundError:
        return True
    except TimeoutError, ServiceUnavailableError:  # The broker is away, and the client will reconnect.
        pass
    return False


async def main(url, partition, directory):
    inbox = AsyncInboxStore(directory, retention=timedelta(days=30))
    workers = AsyncWorkers(inbox, handle, retries=40)
    for number in signal.SIGINT, signal.SIGTERM:  # Before the open: PID 1 loses a signal that has no handler.
        signal.signal(number, lambda *_: workers.stop())
    async with inbox, await nats.connect(url) as broker, workers:
        stopped = asyncio.create_task(workers.wait())
        subscription = await broker.jetstream().pull_subscribe(f"events.{partition}", f"inbox-{partition}")
        # A fetch of more than the consumer may have outstanding would wait out its timeout each time.
        limit = (await subscription.consumer_info()).config.max_ack_pending
        batch = limit if 0 < limit < 100 else 100
        while not stopped.done():
            try:
                messages = await subscription.fetch(batch, timeout=1)
            except TimeoutError:
                if await is_deleted(subscription):
                    return f"the durable consumer inbox-{partition} or its stream was deleted"
                continue
            await receive(inbox, messages)
        await stopped  # This raises if the store has stopped.


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    sys.exit(asyncio.run(main(*sys.argv[1:])))
