"""Runs the recipes of docs/recipes.md under their real servers, on the loopback interface."""

import asyncio
import hmac
import http.client
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

from inboxstore import InboxEntry, InboxSpool, InboxStore, JtiStore
from support import (
    EXAMPLES,
    ROOT,
    needs_posix,
    read_entry_files,
    read_states,
    require_dependency,
    require_modules,
    wait_until,
)

SIGNING_KEY = "a-key-for-tests-of-at-least-32-bytes"
ENVELOPE_CANARY = "text-from-an-envelope"


class LoggedProcess:
    def __init__(self, command, log_path, environment):
        self.log_path = log_path
        with log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                command,
                cwd=log_path.parent,
                env=environment,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    def read_log(self):
        return self.log_path.read_text("utf-8")

    def wait_until(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.read_log()

    def wait_until_listening(self):
        self.wait_until(lambda: re.search(r"127\.0\.0\.1:\d+[\s/]", self.read_log()))
        self.port = int(re.search(r"127\.0\.0\.1:(\d+)", self.read_log())[1])
        return self

    def send_request(self, path, body=None, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("GET" if body is None else "POST", path, body, dict(headers))
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def get_health_status(self):
        return self.send_request("/health")[0]

    def count_handled_events(self):
        return Counter(re.findall(r"handled '(.*?)'", self.read_log()))

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        if self.process.poll() is None and os.name == "posix":
            os.killpg(self.process.pid, signal.SIGKILL)  # Also kills the server's child processes.
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start_process(tmp_path, directory):
    """A function that starts a process, and writes its `patch` argument to the module `patched`.

    The teardown asserts that no process logged a key, a token or text from an envelope.
    """
    processes = []

    def start_process(*command, patch="", **environment_variables):
        if patch:
            (tmp_path / "patched.py").write_text(textwrap.dedent(patch), "utf-8")
        python_path = os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")]))
        default_variables = {
            "PYTHONPATH": python_path,
            "PYTHONDONTWRITEBYTECODE": "1",
            "INBOX_DIRECTORY": str(directory),
        }
        default_variables["PYTHONUNBUFFERED"] = "1"
        processes.append(
            LoggedProcess(
                command,
                tmp_path / f"log-{len(processes)}",
                os.environ | default_variables | environment_variables,
            )
        )
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
    for process in processes:
        assert not re.search(rf"{ENVELOPE_CANARY}|{SIGNING_KEY}|eyJ[\w-]+\.eyJ", process.read_log())


def limit_file_size(pid, max_bytes=None):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs prlimit")
    hard_limit = resource.prlimit(pid, resource.RLIMIT_FSIZE)[1]
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (max_bytes or hard_limit, hard_limit))


@contextmanager
def generate_load(pool, send_event):
    """Call `send_event(event_id, run_id)` repeatedly on three threads.

    Yield the HTTP statuses by event id, and a function that waits for 20 more responses.
    """
    event_counter = itertools.count()
    statuses = {}
    stop_event = threading.Event()

    def send_until_stopped():
        while not stop_event.wait(0.01):
            event_index = next(event_counter)
            statuses[f"evt_{event_index}"] = send_event(f"evt_{event_index}", event_index % 5 + 1)

    def wait_for_more_responses():
        target_count = len(statuses) + 20
        wait_until(lambda: len(statuses) >= target_count or any(sender.done() for sender in senders))

    senders = [pool.submit(send_until_stopped) for _ in range(3)]
    try:
        yield statuses, wait_for_more_responses
    finally:
        stop_event.set()
    for sender in senders:
        sender.result()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "variable"),
    [
        ("fastapi_app", "JWT_KEY"),
        ("flask_app", "WEBHOOK_SECRET"),
        ("django_app.settings", "STRIPE_WEBHOOK_SECRET"),
    ],
)
def test_recipe_fails_to_start_with_an_empty_secret(start_process, module, variable):
    require_modules("fastapi", "jwt", "prometheus_client", "flask", "django")
    process = start_process(sys.executable, "-c", f"import {module}", **{variable: ""})
    assert process.process.wait(60) == 1 and f"set {variable}" in process.read_log()


# FastAPI


@pytest.fixture
def start_uvicorn(start_process):
    require_modules("fastapi", "uvicorn", "jwt", "prometheus_client")

    def start_server(patch="", **environment_variables):
        app = "patched:app" if patch else "fastapi_app:app"
        command = sys.executable, "-m", "uvicorn", app, "--host", "127.0.0.1", "--port", "0"
        return start_process(
            *command, patch=patch, JWT_KEY=SIGNING_KEY, **environment_variables
        ).wait_until_listening()

    return start_server


def sign_token(key=SIGNING_KEY, **claims):
    import jwt

    claims = {"jti": str(uuid.uuid4()), "iat": int(time.time()), "exp": time.time() + 300} | claims
    payload = json.dumps({name: value for name, value in claims.items() if value is not None}).encode()
    return jwt.PyJWS().encode(payload, jwt.Key.load(key, "HS256"))


def post_event(server, event, *, scheme="Bearer", **claims):
    body = event if isinstance(event, bytes) else json.dumps({"note": ENVELOPE_CANARY} | event)
    return server.send_request("/events", body, {"Authorization": f"{scheme} {sign_token(**claims)}"})[0]


def test_fastapi_handles_each_event_once_and_rejects_invalid_requests(start_uvicorn, directory):
    server, event = start_uvicorn(), {"id": "a", "order": 7, "items": []}
    assert post_event(server, event, jti="once") == post_event(server, event, jti="once") == 204
    assert post_event(server, event, scheme="bearer") == 204
    for invalid_token_options in [
        {"jti": "once"},
        {"jti": None},
        {"jti": 5},
        {"key": SIGNING_KEY[::-1]},
        {"scheme": "Basic"},
        {"iat": "1"},
        {"aud": "another service"},
        *({"exp": exp} for exp in [None, 1, "soon", str(int(time.time()) + 300), [], float("inf")]),
    ]:
        assert post_event(server, {"id": "rejected"}, **invalid_token_options) == 401, invalid_token_options
    assert server.send_request("/events", "{}")[0] == 401
    for body in [{}, {"id": "b", "order": []}, b"[]", b"\xff", ENVELOPE_CANARY.encode(), b"[" * 100_000]:
        assert post_event(server, body) == 400
    server.wait_until(lambda: read_states(directory) == {"a": "closed"})
    assert read_entry_files(directory)["a"]["run_id"] == "7"
    server.stop()
    assert server.count_handled_events() == {"a": 1}
    assert "Traceback" not in server.read_log() and "set JWT_AUDIENCE" in server.read_log()


@pytest.mark.slow
@needs_posix
def test_fastapi_exits_with_two_worker_processes(start_process):
    require_modules("fastapi", "uvicorn", "jwt", "prometheus_client")
    server = start_process(
        sys.executable, "-m", "uvicorn", "fastapi_app:app", "--port=0", "--workers=2", JWT_KEY=SIGNING_KEY
    )
    server.process.wait(60)
    assert "StoreLockedError" in server.read_log()


@pytest.mark.slow
def test_fastapi_verifies_a_configured_audience(start_uvicorn):
    server = start_uvicorn(JWT_AUDIENCE="this-service")
    statuses = [
        post_event(server, {"id": "a"}, aud=aud)
        for aud in ["this-service", ["other-service", "this-service"], "other-service", None]
    ]
    assert statuses == [204, 204, 401, 401]


@contextmanager
def start_upload(server, **headers):
    """Send the headers of a POST, and yield the connection once the application waits for the body."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.putrequest("POST", "/events")
        for name, value in {
            "Authorization": f"Bearer {sign_token()}",
            "Expect": "100-continue",
            **headers,
        }.items():
            connection.putheader(name.replace("_", "-"), value)
        connection.endheaders()
        connection.sock.recv(1, socket.MSG_PEEK)
        yield connection


@pytest.mark.slow
def test_fastapi_limits_body_size_and_ignores_client_disconnect(start_uvicorn):
    server = start_uvicorn()
    with start_upload(server, Content_Length=32 * 2**20 + 1) as connection:
        assert connection.getresponse().status == 413
    with start_upload(server, Transfer_Encoding="chunked") as connection:
        connection.send((b"100000\r\n" + b" " * 2**20 + b"\r\n") * 32 + b"1\r\n \r\n")
        assert connection.getresponse().status == 413
    with start_upload(server, Content_Length=100) as connection:
        connection.send(b"{")
    assert post_event(server, b'{"id": "a", "items": []}'.ljust(32 * 2**20)) == 204
    assert [server.send_request(path)[0] for path in ("/docs", "/redoc", "/openapi.json")] == [404] * 3
    server.stop()
    assert "Traceback" not in server.read_log()


@pytest.mark.slow
@needs_posix
def test_fastapi_shuts_down_despite_a_stalled_upload(start_uvicorn):
    server = start_uvicorn("import fastapi_app; app, fastapi_app.UPLOAD_TIMEOUT_S = fastapi_app.app, 1")
    with start_upload(server, Content_Length=100) as connection:
        server.stop()
        assert connection.getresponse().status == 408
    assert "Application shutdown complete" in server.read_log() and "Traceback" not in server.read_log()


@needs_posix
@pytest.mark.sweep
@pytest.mark.slow
def test_fastapi_loses_no_acknowledged_event_on_restart_or_kill_under_load(
    start_uvicorn, directory, thread_pool
):
    servers = [start_uvicorn()]

    def send_event(event_id, run_id):
        # The only server process accepts no connections while it restarts.
        with suppress(OSError, http.client.HTTPException):
            return post_event(servers[-1], {"id": event_id, "order": run_id, "items": []})

    with generate_load(thread_pool, send_event) as (statuses, wait_for_more_responses):
        for terminate_server in LoggedProcess.stop, LoggedProcess.kill:
            wait_for_more_responses()
            terminate_server(servers[-1])
            servers.append(start_uvicorn())
        wait_for_more_responses()
    assert set(statuses.values()) == {204, None}
    expected_states = {event_id: "closed" for event_id, status in statuses.items() if status}
    servers[-1].wait_until(lambda: expected_states.items() <= read_states(directory).items())
    assert set(expected_states) <= {
        event_id for server in servers for event_id in server.count_handled_events()
    }


@pytest.mark.slow
def test_fastapi_reports_counts_ages_status_and_outcomes(start_uvicorn, directory):
    with InboxStore(directory, clock=lambda: time.time() - 5000) as inbox:
        inbox.add(InboxEntry("parked", {}, state="waiting"))
        inbox.add(InboxEntry("new", {"items": []}))
    server = start_uvicorn()

    def read_gauges():
        samples = re.findall(
            r'^inbox_(\w+)\{state="(\w+)"\} (\S+)$', server.send_request("/metrics")[1], re.M
        )
        return {(name, state): float(value) for name, state, value in samples}

    server.wait_until(lambda: read_gauges()["events", "closed"] == 1)
    assert read_gauges() == {
        ("events", "accepted"): 0,
        ("events", "started"): 0,
        ("events", "waiting"): 1,
        ("events", "closed"): 1,
        ("oldest_age_seconds", "accepted"): 0,
        ("oldest_age_seconds", "started"): 0,
        ("oldest_age_seconds", "waiting"): pytest.approx(5000, rel=0.2),
    }
    assert (
        post_event(server, {"id": "fails", "order": 7})
        == post_event(server, {"id": "held", "order": 7})
        == 204
    )
    expected_lines = {
        'inbox_outcomes_total{kind="closed"} 1.0',
        'inbox_outcomes_total{kind="parked"} 0.0',
        "inbox_delayed 1.0",
        "inbox_held 1.0",
        "inbox_running 0.0",
        "inbox_paused 0.0",
    }
    server.wait_until(lambda: expected_lines <= set(server.send_request("/metrics")[1].splitlines()))


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("lock_name", ["inbox.lock", "jti.lock"])
def test_fastapi_is_unhealthy_after_either_store_fails(start_uvicorn, directory, lock_name):
    server = start_uvicorn()
    assert server.get_health_status() == 200
    (directory / lock_name).unlink()
    assert post_event(server, {"id": "a"}) == 503
    assert server.get_health_status() == 503


@pytest.mark.slow
def test_fastapi_is_unhealthy_once_the_workers_stop(start_uvicorn):
    server = start_uvicorn("from fastapi_app import app; app.get('/stop')(lambda: app.state.workers.stop())")
    assert server.get_health_status() == server.send_request("/stop")[0] == 200
    server.wait_until(lambda: server.get_health_status() == 503)


@pytest.mark.slow
def test_fastapi_responds_503_while_writes_fail(start_uvicorn):
    server, event = start_uvicorn(), {"id": "a", "items": ["x" * 40_000]}
    limit_file_size(server.process.pid, 20_000)
    assert post_event(server, event, jti="same") == 503
    limit_file_size(server.process.pid)
    assert post_event(server, event, jti="same") == 204


@pytest.mark.slow
def test_fastapi_responds_503_after_a_backward_clock_jump(start_uvicorn, directory):
    now = time.time()
    with JtiStore(directory, clock=lambda: now) as jtis:
        jtis.remember("old", (now + 5000) * 1000)
        now += 10_000
        assert jtis.prune() == 1
    assert post_event(start_uvicorn(), {"id": "a"}) == 503


# Django and Flask

RECIPES_PAGE = (ROOT / "docs/recipes.md").read_text("utf-8")
OPERATOR_HEADERS = {"Authorization": "Bearer operator's token"}

# A `patch` passed to `run_workers` can access the recipe's module as `recipe`.
SLOW_HANDLER_PATCH = """
    import os, time

    def handle_after_release(entry, original_handle=recipe.handle):
        while entry.event_id == "slow" and not os.path.exists("release"):
            time.sleep(0.01)
        original_handle(entry)

    recipe.handle = handle_after_release
"""


class Django:
    modules = ("django", "stripe")
    setup_code = "import django; django.setup(); "
    application = "django.core.wsgi:get_wsgi_application()"
    command, module = ("django", "run_workers"), "django_app.management.commands.run_workers"

    @staticmethod
    def deliver_event(
        server, event_id, run_id=None, *, event=None, key=SIGNING_KEY, age_s=0, note=ENVELOPE_CANARY
    ):
        event = {"id": event_id, "data": {"object": {"id": run_id}}, "note": note} if event is None else event
        body, timestamp = json.dumps(event), int(time.time()) - age_s
        signature = hmac.new(key.encode(), f"{timestamp}.{body}".encode(), "sha256").hexdigest()
        return server.send_request("/stripe", body, {"Stripe-Signature": f"t={timestamp},v1={signature}"})[0]


class Flask:
    modules = ("flask",)
    setup_code = ""
    application = "flask_app:app"
    command, module = ("flask", "--app", "flask_app", "run-workers"), "flask_app"

    @staticmethod
    def deliver_event(
        server, event_id, run_id=None, *, event=None, key=SIGNING_KEY, is_form=False, note=ENVELOPE_CANARY
    ):
        body = json.dumps({"repository": {"id": run_id}, "note": note} if event is None else event)
        body = urlencode({"payload": body}) if is_form else body
        headers = {
            "Content-Type": "application/x-www-form-urlencoded" if is_form else "application/json",
            "X-GitHub-Event": "push",
            "X-Hub-Signature-256": "sha256=" + hmac.new(key.encode(), body.encode(), "sha256").hexdigest(),
        }
        return server.send_request(
            "/github", body, headers | ({"X-GitHub-Delivery": event_id} if event_id else {})
        )[0]


both_frameworks = pytest.mark.parametrize("framework", [Django, Flask])


@pytest.fixture
def start_framework_process(start_process, framework, tmp_path_factory):
    if os.name != "posix":
        pytest.skip("gunicorn and signals need POSIX")
    require_modules("gunicorn", *framework.modules)
    environment_variables = {
        "WEBHOOK_SECRET": SIGNING_KEY,
        "STRIPE_WEBHOOK_SECRET": f"{SIGNING_KEY}, whsec_thin,",
        "INBOX_OPERATOR_TOKEN": "operator's token",
        "DJANGO_SETTINGS_MODULE": "django_app.settings",
        "XDG_RUNTIME_DIR": str(tmp_path_factory.mktemp("run")),  # For gunicorn's control socket.
    }
    return lambda *command, **overrides: start_process(*command, **environment_variables | overrides)


@pytest.fixture
def start_gunicorn(start_framework_process, framework):
    """A function that runs the gunicorn command from docs/recipes.md on a free port."""
    [line] = re.findall(rf"^\.venv/bin/(gunicorn .*{re.escape(framework.application)}.*)", RECIPES_PAGE, re.M)
    arguments = [str(EXAMPLES) if argument == "docs/examples" else argument for argument in shlex.split(line)]
    command = sys.executable, "-m", *arguments, "-b", "127.0.0.1:0"
    return lambda *options, **environment_variables: start_framework_process(
        *command, *options, **environment_variables
    ).wait_until_listening()


@pytest.fixture
def run_workers(start_framework_process, framework):
    def run_workers(patch=""):
        main_module, *arguments = framework.command
        if not patch:
            return start_framework_process(sys.executable, "-m", main_module, *arguments)
        launch_code = f"import runpy; runpy.run_module({main_module!r}, run_name='__main__')"
        source = (
            f"{framework.setup_code}import {framework.module} as recipe\n"
            f"{textwrap.dedent(patch)}\n{launch_code}"
        )
        return start_framework_process(sys.executable, "-c", source, *arguments)

    return run_workers


def get_worker_pids(server):
    return list(map(int, re.findall(r"Booting worker with pid: (\d+)", server.read_log())))


@pytest.mark.slow
@pytest.mark.parametrize("framework", [Django])
def test_django_accepts_every_event_format_under_runserver(start_framework_process, run_workers, directory):
    server = start_framework_process(sys.executable, "-m", "django", "runserver", "127.0.0.1:0")
    workers, deliver_event = run_workers(), Django.deliver_event
    server.wait_until_listening()
    assert deliver_event(server, "snapshot", "cus_1") == deliver_event(server, "snapshot", "cus_1") == 204
    for event in [
        {"id": "thin", "object": "v2.core.event", "related_object": {"id": "mtr_1"}},
        {"id": "unrelated", "object": "v2.core.event", "related_object": None},
        {"id": "balance", "data": {"object": {"object": "balance"}}},
    ]:
        assert deliver_event(server, None, event=event, key="whsec_thin") == 204
    assert deliver_event(server, "forged", key="wrong") == deliver_event(server, "replayed", age_s=400) == 401
    assert deliver_event(server, "forged", key="") == 401
    for signature in ["", "nonsense", f"t={int(time.time())},v1=é"]:
        assert server.send_request("/stripe", "{}", {"Stripe-Signature": signature})[0] == 401
    for event in [[], {}, {"id": "a", "data": ENVELOPE_CANARY}, {"id": "a", ENVELOPE_CANARY: float("nan")}]:
        assert deliver_event(server, None, event=event) == 400
    assert server.send_request("/stripe", b"\xff")[0] == 400
    assert server.send_request("/stripe")[0] == 405
    expected_run_ids = {"snapshot": "cus_1", "thin": "mtr_1", "unrelated": None, "balance": None}
    workers.wait_until(lambda: read_states(directory) == dict.fromkeys(expected_run_ids, "closed"))
    assert workers.stop() == 0
    assert workers.count_handled_events() == Counter(list(expected_run_ids))
    with InboxStore(directory) as inbox:
        assert {entry.event_id: entry.run_id for entry in inbox.in_states("closed")} == expected_run_ids
    assert "Traceback" not in server.read_log()


@pytest.mark.slow
@pytest.mark.parametrize("framework", [Django])
def test_django_replaces_a_dropped_database_connection(run_workers, directory):
    patch = """
        def query_and_close_connection(entry):
            from django.db import connection
            connection.cursor().execute("select 1")
            connection.connection.close()

        recipe.handle = query_and_close_connection
    """
    with InboxStore(directory) as inbox:
        inbox.accept_many([InboxEntry(index, {}) for index in range(20)])
    workers = run_workers(patch)
    workers.wait_until(
        lambda: "Error" in workers.read_log() or set(read_states(directory).values()) == {"closed"}
    )
    assert "Error" not in workers.read_log()


@pytest.mark.slow
@pytest.mark.parametrize("framework", [Django])
def test_django_handlers_inherit_no_context_variables_from_the_command(run_workers, directory):
    patch = """
        import contextvars
        (client := contextvars.ContextVar("client")).set("inherited")
        recipe.handle = lambda entry: print("handled", repr(client.get("default")))
    """
    InboxSpool(directory).put(InboxEntry("a", {}))
    workers = run_workers(patch)
    workers.wait_until(workers.count_handled_events)
    assert workers.count_handled_events() == {"default": 1}


@pytest.mark.slow
@pytest.mark.parametrize("framework", [Django])
def test_django_test_case_passes_on_a_database_file_without_creating_the_real_inbox(
    start_framework_process, directory
):
    test_process = start_framework_process(sys.executable, "-m", "django", "test", "-v2", "django_app")
    assert test_process.process.wait(60) == 0, test_process.read_log()
    assert (
        "Ran 2 tests" in test_process.read_log()
        and "test_django_app.sqlite3" in test_process.read_log()
        and not directory.exists()
    )


@pytest.mark.slow
@both_frameworks
def test_health_and_parked_endpoints_require_the_operator_token(
    framework, start_gunicorn, run_workers, directory
):
    server = start_gunicorn()
    assert server.send_request("/inbox/parked", None, OPERATOR_HEADERS)[0] == 503
    with InboxStore(directory) as inbox:
        inbox.add(InboxEntry("parked", {"note": ENVELOPE_CANARY}, state="started"))
        inbox.fail("parked", "KeyError")
    assert server.send_request("/inbox/health", None, OPERATOR_HEADERS)[0] == 503
    workers = run_workers()
    workers.wait_until(lambda: server.send_request("/inbox/health", None, OPERATOR_HEADERS)[0] == 200)
    assert json.loads(server.send_request("/inbox/parked", None, OPERATOR_HEADERS)[1]) == {
        "parked": "KeyError"
    }
    assert workers.stop() == 0 and server.send_request("/inbox/health", None, OPERATOR_HEADERS)[0] == 503
    for target_server in server, start_gunicorn(INBOX_OPERATOR_TOKEN=""):
        for path, authorization in itertools.product(
            ["health", "parked"], ["", "Bearer ", "Bearer None", "é"]
        ):
            assert (
                target_server.send_request(f"/inbox/{path}", None, {"Authorization": authorization})[0] == 404
            )


@pytest.mark.slow
@pytest.mark.parametrize("framework", [Flask])
def test_flask_accepts_both_content_types_and_rejects_invalid_requests(
    start_gunicorn, run_workers, directory
):
    patch = """
        import flask

        def handle_in_isolated_context(entry, original_handle=recipe.handle):
            assert flask.g.setdefault("event_id", entry.event_id) == entry.event_id
            original_handle(entry)

        recipe.handle = handle_in_isolated_context
    """
    workers, server, deliver_event = run_workers(patch), start_gunicorn(), Flask.deliver_event
    event = {"repository": {"id": 7}, "note": f"{ENVELOPE_CANARY} é+&=%" * 30_000}
    assert deliver_event(server, "json", event=event) == deliver_event(server, "json", event=event) == 204
    assert (
        deliver_event(server, "form", event=event, is_form=True)
        == deliver_event(server, "bare", event={})
        == 204
    )
    assert deliver_event(server, "forged", key="wrong") == server.send_request("/github", "{}")[0] == 401
    assert server.send_request("/github", "{}", {"X-Hub-Signature-256": "é"})[0] == 401
    assert deliver_event(server, None) == deliver_event(server, "list", event=[]) == 400
    assert deliver_event(server, "nan", event={ENVELOPE_CANARY: float("nan")}) == 400
    workers.wait_until(lambda: read_states(directory) == dict.fromkeys(["json", "form", "bare"], "closed"))
    assert workers.stop() == 0
    assert workers.count_handled_events() == {"json": 1, "form": 1, "bare": 1}
    with InboxStore(directory) as inbox:
        assert [(entry.type, entry.envelope) for entry in inbox.for_run(7)] == [("push", event)] * 2


@both_frameworks
@pytest.mark.sweep
@pytest.mark.slow
def test_reload_kill_and_deploy_under_load_reject_and_lose_no_event(
    framework, start_gunicorn, run_workers, directory, tmp_path, thread_pool
):
    killed_workers, server = run_workers(SLOW_HANDLER_PATCH), start_gunicorn()
    assert framework.deliver_event(server, "slow") == 204
    killed_workers.wait_until(lambda: read_states(directory) == {"slow": "started"})
    with generate_load(
        thread_pool, lambda event_id, run_id: framework.deliver_event(server, event_id, run_id)
    ) as (
        statuses,
        wait_for_more_responses,
    ):
        wait_for_more_responses()
        server.wait_until(lambda: len(get_worker_pids(server)) == 3)
        server.process.send_signal(signal.SIGHUP)
        server.wait_until(lambda: server.read_log().count("Worker exiting") == 3)
        wait_for_more_responses()
        killed_workers.kill()
        wait_for_more_responses()
        replaced_workers = run_workers(SLOW_HANDLER_PATCH)
        replaced_workers.wait_until(
            lambda: replaced_workers.count_handled_events() and read_states(directory)["slow"] == "started"
        )
        final_workers = run_workers()  # Waits for the inbox lock, as in an overlapping deploy.
        replaced_workers.process.terminate()
        wait_for_more_responses()
        (tmp_path / "release").touch()
        assert replaced_workers.process.wait(60) == 0
        final_workers.wait_until(final_workers.count_handled_events)
    assert set(statuses.values()) == {204}
    final_workers.wait_until(lambda: read_states(directory) == dict.fromkeys([*statuses, "slow"], "closed"))
    assert final_workers.stop() == server.stop() == 0
    assert (
        "slow" in replaced_workers.count_handled_events()
        and not replaced_workers.count_handled_events() & final_workers.count_handled_events()
    )
    assert set(
        killed_workers.count_handled_events()
        + replaced_workers.count_handled_events()
        + final_workers.count_handled_events()
    ) == {*statuses, "slow"}
    assert len(get_worker_pids(server)) == 6


@pytest.mark.slow
@both_frameworks
def test_full_disk_returns_503_and_store_failure_exits_only_the_workers(
    framework, start_gunicorn, run_workers, directory
):
    workers, server = run_workers(), start_gunicorn("-w", "1")
    assert framework.deliver_event(server, "a") == 204
    limit_file_size(get_worker_pids(server)[0], 20_000)
    assert framework.deliver_event(server, "large", note=ENVELOPE_CANARY * 2000) == 503
    workers.wait_until(lambda: read_states(directory) == {"a": "closed"})
    (directory / "inbox.lock").unlink()
    assert framework.deliver_event(server, "b") == 204
    assert workers.process.wait(60) == 1
    run_workers().wait_until(lambda: read_states(directory) == {"a": "closed", "b": "closed"})


@pytest.mark.slow
@both_frameworks
def test_the_workers_command_exits_once_every_handler_hangs(run_workers, directory):
    patch = """
        import threading
        original_workers = recipe.Workers
        overrides = {"count": 1, "timeout": 0.05, "grace": 0}
        recipe.Workers = lambda *args, **kwargs: original_workers(*args, **kwargs | overrides)
        recipe.handle = lambda entry: threading.Event().wait()
    """
    with InboxStore(directory) as inbox:
        inbox.accept_many([InboxEntry(index, {}) for index in range(3)])
    assert run_workers(patch).process.wait(60) == 1
    assert set(read_states(directory).values()) == {"accepted"}


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("framework", [Django, Flask])
def test_workers_command_exits_with_0_on_sigterm_while_opening_the_store(run_workers, directory):
    """Without a signal handler, SIGTERM would kill the workers process, or be ignored if its PID is 1."""
    with InboxStore(directory):
        workers = run_workers()
        workers.wait_until(lambda: "(lock_timeout) to open the store" in workers.read_log())
        assert workers.stop() == 0


# NATS JetStream


class Broker:
    def __init__(self, url, loop):
        import nats

        self.url, self.loop = url, loop
        self.connection = self.run_coroutine(nats.connect(url))
        self.jetstream = self.connection.jetstream(timeout=60)
        self.run_coroutine(self.jetstream.add_stream(name="events", subjects=["events.*"]))

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def enable_fast_redelivery(self, partition):
        options = {"durable_name": f"inbox-{partition}", "filter_subject": f"events.{partition}"}
        self.run_coroutine(self.jetstream.add_consumer("events", ack_wait=0.5, **options))

    def publish(self, partition, event):
        data = event if isinstance(event, bytes) else json.dumps({"note": ENVELOPE_CANARY} | event).encode()
        self.run_coroutine(self.jetstream.publish(f"events.{partition}", data))

    def is_drained(self, partition):
        info = self.run_coroutine(self.jetstream.consumer_info("events", f"inbox-{partition}"))
        return info.num_pending == info.num_ack_pending == 0


@pytest.fixture
def broker(start_process, tmp_path, loop):
    require_modules("nats")
    search_path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent), "/usr/sbin"])
    executable = require_dependency("nats-server", shutil.which("nats-server", path=search_path))
    server = start_process(
        executable, "-a", "127.0.0.1", "-p", "-1", "-js", "-sd", tmp_path / "broker"
    ).wait_until_listening()
    broker = Broker(f"nats://127.0.0.1:{server.port}", loop)
    yield broker
    broker.run_coroutine(broker.connection.close())


@pytest.fixture
def start_consumer(start_process, broker, tmp_path):
    def start_partition_consumer(partition, patch=""):
        script_path = "patched.py" if patch else EXAMPLES / "nats_consumer.py"
        return start_process(
            sys.executable, script_path, broker.url, partition, tmp_path / partition, patch=patch
        )

    return start_partition_consumer


@pytest.mark.sweep
@pytest.mark.slow
def test_repeatedly_killed_nats_consumers_close_all_events_and_rerun_no_closed_event(
    broker, start_consumer, tmp_path
):
    ids_by_partition, closed_ids = {"0": [], "1": []}, set()
    for partition in ids_by_partition:
        broker.enable_fast_redelivery(partition)

    def publish_and_consume(generation):
        for partition, event_ids in ids_by_partition.items():
            event_ids += [f"{partition}-{generation}-{index}" for index in range(40)]
            for event_id in event_ids[-80:]:  # Includes the previous generation's events, as duplicates.
                broker.publish(partition, {"id": event_id, "order": f"order-{event_id[-1]}"})
        return {partition: start_consumer(partition) for partition in ids_by_partition}

    for generation in range(5):
        for partition, consumer in publish_and_consume(generation).items():
            consumer.wait_until(
                lambda process=consumer, min_count=1 + 5 * generation: (
                    len(process.count_handled_events()) >= min_count
                )
            )
            consumer.kill()
            assert not closed_ids & set(consumer.count_handled_events())
            with InboxStore(tmp_path / partition) as inbox:
                closed_ids |= {entry.event_id for entry in inbox.in_states("closed")}
                # Reset the failures, or an entry that three kills happen to interrupt would be parked.
                for entry in inbox.in_states("started"):
                    if entry.failures:
                        inbox.set_state(entry.event_id, "accepted")
    assert closed_ids
    for partition, consumer in publish_and_consume("last").items():
        expected_states = dict.fromkeys(ids_by_partition[partition], "closed")
        consumer.wait_until(
            lambda partition=partition, expected_states=expected_states: (
                broker.is_drained(partition) and read_states(tmp_path / partition) == expected_states
            )
        )
        consumer.stop()
        assert consumer.count_handled_events() == Counter(set(expected_states) - closed_ids)


@pytest.mark.slow
def test_nats_exits_if_its_consumer_is_deleted_and_replay_reruns_no_event(broker, start_consumer, tmp_path):
    broker.publish("0", {"id": "a"})
    consumer = start_consumer("0")
    consumer.wait_until(lambda: consumer.count_handled_events() and broker.is_drained("0"))
    broker.run_coroutine(broker.jetstream.delete_consumer("events", "inbox-0"))
    assert consumer.process.wait(60) == 1
    assert (
        "inbox-0 or its stream was deleted" in consumer.read_log() and "Traceback" not in consumer.read_log()
    )
    broker.publish("0", {"id": "b"})
    consumer = start_consumer("0")
    consumer.wait_until(lambda: read_states(tmp_path / "0") == {"a": "closed", "b": "closed"})
    assert (
        consumer.count_handled_events() == {"b": 1}
        and read_entry_files(tmp_path / "0")["a"]["deliveries"] == 2
    )


def test_nats_in_strict_order_fetches_one_message_at_a_time(broker, start_consumer, tmp_path):
    patch = """
        import asyncio, logging, sys, nats_consumer
        from nats.js import JetStreamContext

        def fetch_one(self, batch, original_fetch=JetStreamContext.PullSubscription.fetch, **options):
            assert batch == 1
            return original_fetch(self, batch, **options)

        JetStreamContext.PullSubscription.fetch = fetch_one
        logging.basicConfig(level=logging.INFO)
        asyncio.run(nats_consumer.main(*sys.argv[1:]))
    """
    options = {"durable_name": "inbox-0", "filter_subject": "events.0", "max_ack_pending": 1}
    broker.run_coroutine(broker.jetstream.add_consumer("events", **options))
    for event_id in "abcde":
        broker.publish("0", {"id": event_id, "order": 7})
    consumer = start_consumer("0", patch)
    consumer.wait_until(lambda: len(consumer.count_handled_events()) == 5)
    assert list(consumer.count_handled_events()) == list("abcde")


@pytest.mark.slow
def test_nats_does_not_acknowledge_an_unstored_message(broker, start_consumer, tmp_path):
    patch = """
        import asyncio, sys, nats_consumer

        async def raise_disk_full(*arguments):
            raise OSError("the disk is full")

        nats_consumer.AsyncInboxStore.accept_many = raise_disk_full
        asyncio.run(nats_consumer.main(*sys.argv[1:]))
    """
    broker.enable_fast_redelivery("0")
    broker.publish("0", {"id": "a"})
    failing_consumer = start_consumer("0", patch)
    assert failing_consumer.process.wait(60) == 1
    assert "the disk is full" in failing_consumer.read_log()
    assert not broker.is_drained("0")
    start_consumer("0").wait_until(lambda: read_states(tmp_path / "0") == {"a": "closed"})


@pytest.mark.slow
@needs_posix
def test_nats_skips_invalid_messages_and_exits_with_0_on_sigterm_and_1_on_store_failure(
    broker, start_consumer, tmp_path
):
    for event in [ENVELOPE_CANARY.encode(), b"[]", {}, {"id": "b", "order": 7}, {"id": "a", "order": 7}]:
        broker.publish("0", event)
    consumer = start_consumer("0")
    consumer.wait_until(lambda: len(consumer.count_handled_events()) == 2 and broker.is_drained("0"))
    assert consumer.stop() == 0
    assert list(consumer.count_handled_events()) == ["b", "a"]
    assert consumer.read_log().count("is not an event") == 3
    broker.publish("0", {"id": "c"})
    consumer = start_consumer("0")
    consumer.wait_until(consumer.count_handled_events)
    (tmp_path / "0" / "inbox.lock").unlink()
    broker.publish("0", {"id": "d"})
    assert consumer.process.wait(60) == 1
    assert "StoreFailedError" in consumer.read_log()
