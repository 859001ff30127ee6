"""The one process that owns the inbox."""

import contextvars
import logging
from datetime import timedelta

from django.conf import settings
from django.core.cache import caches
from django.core.management.base import BaseCommand
from django.db import connections

from inboxstore import InboxStore, Workers

from ...models import PaidInvoice

RETENTION = timedelta(days=30)  # Stripe lets you resend an event for this long.
log = logging.getLogger(__name__)


def handle(entry):
    """Your work goes here. It runs again if it raises or is interrupted, so it must bear a repeat."""
    if entry.type == "invoice.paid":
        PaidInvoice.objects.get_or_create(stripe_id=entry.envelope["data"]["object"]["id"])
    log.info("handled %r (%r)", entry.event_id, entry.type)


def close_old_connections():
    """Unlike Django's function of this name, it spares the connection that has a test's transaction."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


def handle_like_a_request(entry):
    """Django replaces a broken database connection only around requests, so a worker would keep it."""
    close_old_connections()
    try:
        handle(entry)
    finally:
        close_old_connections()
        caches.close_all()


def workers_for(inbox):
    return Workers(inbox, handle_like_a_request, retries=40, grace=20)


class Command(BaseCommand):
    help = "Handle the stored events until SIGINT or SIGTERM."

    def handle(self, *arguments, **options):
        # `run` opens the inbox once it handles the signals, and closes it.
        inbox = InboxStore(settings.INBOX_DIRECTORY, retention=RETENTION, lock_timeout=60)
        # Django's checks have left a cache client in this context, which may not be safe to share between
        # threads. Handlers would inherit it, so they get an empty context instead.
        contextvars.Context().run(workers_for(inbox).run)
