"""A FastAPI adapter for events that come with a JWT. See docs/recipes.md."""

import asyncio
import json
import logging
import os
import time
from contextlib import asynccontextmanager
from datetime import timedelta

import jwt
from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Gauge, Histogram, generate_latest
from starlette.requests import ClientDisconnect

from inboxstore import AsyncInboxStore, AsyncJtiStore, AsyncWorkers, InboxEntry, InboxError

DIRECTORY, SECRET = os.environ["INBOX_DIRECTORY"], os.environ.get("JWT_KEY")
if not SECRET:
    raise RuntimeError("set JWT_KEY: with an empty key, anyone could forge a token")
KEY, AUDIENCE, LEEWAY_S = jwt.Key.load(SECRET, "HS256"), os.environ.get("JWT_AUDIENCE") or None, 60
MAX_BODY, UPLOAD_TIMEOUT_S = 32 * 2**20, 10
inbox, jtis = AsyncInboxStore(DIRECTORY, retention=timedelta(days=30)), AsyncJtiStore(DIRECTORY)
log = logging.getLogger("uvicorn.error")

EVENTS = Gauge("inbox_events", "Stored events.", ["state"])
OLDEST = Gauge("inbox_oldest_age_seconds", "The longest time that an event has been in its state.", ["state"])
STATUS_NAMES = "paused", "running", "overdue", "longest_running_s", "ready", "delayed", "held", "incoming"
STATUS = {
    name: Gauge(f"inbox_{name}", f"The member {name} of workers.status().")
    for name in (*STATUS_NAMES, "parked", "oldest_ready_s")
}
STORAGE_ERROR = Gauge("inbox_storage_error", "1 while work is waiting for the disk.")
OUTCOMES = Counter("inbox_outcomes", "Outcomes that are on disk.", ["kind"])
DURATIONS = Histogram("inbox_handler_seconds", "The time that handlers took.")
for kind in "closed", "retrying", "deferred", "parked", "stopped", "overridden":
    OUTCOMES.labels(kind)  # An alert on an increase would miss the first one if the series began at 1.


async def handle(entry):
    """Your work goes here. It runs again if it raises or the process dies."""
    log.info("handled %r with %d items", entry.event_id, len(entry.envelope["items"]))


def record(outcome):
    OUTCOMES.labels(outcome.kind).inc()
    DURATIONS.observe(outcome.seconds)


@asynccontextmanager
async def lifespan(app):
    workers = AsyncWorkers(inbox, handle, retries=40, grace=15, on_outcome=record)
    async with inbox, jtis, workers as app.state.workers:
        yield


app = FastAPI(lifespan=lifespan, openapi_url=None)  # This also turns off /docs and /redoc.


def verify(authorization):
    """Return the token and its claims, or raise `jwt.InvalidTokenError`."""
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() != "bearer":
        raise jwt.InvalidTokenError
    options = {"require": ["exp", "iat", "jti"]}
    try:
        claims = jwt.decode(token, KEY, ["HS256"], options, audience=AUDIENCE, leeway=LEEWAY_S)
    except jwt.InvalidAudienceError:  # Without an audience of our own, any that a token names is refused.
        log.warning(
            "refused a token for another audience. If it is meant for us, set JWT_AUDIENCE to its aud"
        )
        raise
    if not all(type(claims[name]) in (int, float) for name in ("exp", "iat")):  # PyJWT lets "123" pass.
        raise jwt.InvalidTokenError
    return token, claims


async def read_body(request):
    """Without these limits, one upload could fill the memory or keep the server from stopping."""
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY:
        raise HTTPException(413)
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY:  # A chunked upload declares no length.
                    raise HTTPException(413)
    except TimeoutError, ClientDisconnect:
        raise HTTPException(408, headers={"Connection": "close"}) from None
    return body


@app.post("/events")
async def receive(request: Request):
    try:
        token, claims = verify(request.headers.get("Authorization", ""))
        event = json.loads(await read_body(request))
        order = event.get("order") if isinstance(event, dict) else None
        entry = InboxEntry.from_event(
            event, run_id=order, token=token, token_iat=claims["iat"], token_jti=claims["jti"]
        )
        if not await jtis.claim(claims["jti"], (claims["exp"] + LEEWAY_S) * 1000, event_id=entry.event_id):
            return Response(status_code=401)
        await inbox.accept(entry)
    except jwt.InvalidTokenError:
        return Response(status_code=401)
    except ValueError, RecursionError:  # InvalidInputError is a ValueError.
        return Response(status_code=400)
    except (OSError, InboxError) as error:
        log.error("cannot store an event: %s", error)
        return Response(status_code=503)
    return Response(status_code=204)


@app.exception_handler(InboxError)
async def unavailable(request, error):
    log.error("%s", error)
    return Response(status_code=503)


@app.get("/health")
async def health():
    await jtis.seen("health")  # This raises if that store has stopped, which the workers cannot know.
    problem = app.state.workers.status().problem
    return Response(problem, status_code=503 if problem else 200, media_type="text/plain")


@app.get("/metrics")
async def metrics():
    for state, count in (await inbox.counts()).items():
        EVENTS.labels(state).set(count)
    for state in "accepted", "started", "waiting":
        oldest = await inbox.oldest(state)
        OLDEST.labels(state).set(time.time() - oldest.updated_at.timestamp() if oldest else 0)
    status = app.state.workers.status()
    for name, gauge in STATUS.items():
        gauge.set(getattr(status, name))
    STORAGE_ERROR.set(status.storage_error is not None)
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
