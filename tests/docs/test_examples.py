import hmac
import http.client
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import EXAMPLES, IS_WINDOWS, ROOT, needs_posix, read_entry_files, read_states, wait_until

SECRET = "a secret for tests"


class Receiver:
    def __init__(self, directory, log_path):
        self.log_path = log_path
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, EXAMPLES / "webhook_receiver.py", directory, "--port", "0"],
                env=os.environ | {"WEBHOOK_SECRET": SECRET},
                stdout=subprocess.PIPE,
                stderr=log,
            )
        with self.process.stdout:
            self.port = int(self.process.stdout.readline().rpartition(b":")[2])

    def send_event(self, event, *, secret=SECRET, nonce=None, age_s=0):
        """POST the signed `event`. Return the HTTP status, or `None` if there is no response."""
        body, timestamp, nonce = json.dumps(event), int(time.time()) - age_s, nonce or str(uuid.uuid4())
        signature = hmac.new(secret.encode(), f"{timestamp}\n{nonce}\n{body}".encode(), "sha256").hexdigest()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            headers = {"X-Timestamp": timestamp, "X-Nonce": nonce, "X-Signature": signature}
            connection.request("POST", "/", body, headers)
            return connection.getresponse().status
        except OSError, http.client.HTTPException:
            return None
        finally:
            connection.close()

    def count_handled_events(self):
        return Counter(re.findall(r"handled '(.*?)'", self.log_path.read_text()))

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0 or IS_WINDOWS  # On Windows, `terminate` kills the process.


@pytest.fixture
def start_receiver(directory, tmp_path):
    receivers = []

    def start_process():
        receivers.append(Receiver(directory, tmp_path / f"log-{len(receivers)}"))
        return receivers[-1]

    yield start_process
    for receiver in receivers:
        receiver.process.kill()
        receiver.process.wait()


def test_quickstart_prints_the_expected_output():
    assert subprocess.check_output([sys.executable, EXAMPLES / "quickstart.py"], text=True).splitlines() == [
        "new event: 204",
        "redelivery: 204",
        "replayed token: 401",
        "new event: 204",
        "restarting",
        "evt_1 failed with ConnectionError(), and will be retried",
        "handled evt_1 (order.paid), whose token prints as [redacted]",
        "handled evt_3 (order.shipped), whose token prints as [redacted]",
    ]


@pytest.mark.slow
def test_killed_receiver_loses_no_acknowledged_event_and_reruns_no_closed_event(start_receiver, directory):
    event_ids = [f"event-{index}" for index in range(300)]
    deliveries = [(event_id, str(uuid.uuid4())) for event_id in event_ids + event_ids[:100]]
    random.Random(1).shuffle(deliveries)
    first_receiver, acknowledged_deliveries, mutex = start_receiver(), [], threading.Lock()

    def send_delivery(receiver, delivery):
        return receiver.send_event({"id": delivery[0], "items": []}, nonce=delivery[1])

    def send_until_killed(delivery):
        if first_receiver.process.returncode is None and send_delivery(first_receiver, delivery) == 204:
            with mutex:
                acknowledged_deliveries.append(delivery)
                if len(acknowledged_deliveries) == 200:
                    first_receiver.process.kill()
                    first_receiver.process.wait()

    with ThreadPoolExecutor(8) as sender_pool:
        list(sender_pool.map(send_until_killed, deliveries))
        states_at_kill = read_states(directory)
        closed_ids = {event_id for event_id, state in states_at_kill.items() if state == "closed"}
        assert closed_ids and len(states_at_kill) < len(event_ids)
        assert {event_id for event_id, _ in acknowledged_deliveries} <= set(states_at_kill)
        second_receiver = start_receiver()
        unacknowledged_deliveries = set(deliveries) - set(acknowledged_deliveries)
        assert set(
            sender_pool.map(
                lambda delivery: send_delivery(second_receiver, delivery), unacknowledged_deliveries
            )
        ) == {204}
    wait_until(lambda: read_states(directory) == dict.fromkeys(event_ids, "closed"))
    second_receiver.stop()
    assert second_receiver.count_handled_events() == Counter(set(event_ids) - closed_ids)
    assert closed_ids <= set(first_receiver.count_handled_events())
    assert set(first_receiver.count_handled_events().values()) == {1}


@pytest.mark.slow
def test_receiver_rejects_invalid_requests_and_retries_failures(start_receiver, directory):
    receiver = start_receiver()
    assert receiver.send_event({"id": "no items"}, nonce="once") == 204
    assert receiver.send_event({"id": "replay"}, nonce="once") == 401
    assert receiver.send_event({"id": "forged"}, secret="wrong") == 401
    assert receiver.send_event({"id": "stale"}, age_s=1000) == 401
    assert receiver.send_event({"no": "id"}) == receiver.send_event([]) == 400
    wait_until(lambda: read_entry_files(directory)["no items"].get("failure", {}).get("count") == 2)
    assert set(read_entry_files(directory)) == {"no items"}
    receiver.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_receiver_responds_503_while_writes_fail(start_receiver):
    import resource

    receiver, event = start_receiver(), {"id": "a", "items": ["x" * 20_000]}
    original_limits = resource.prlimit(receiver.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(receiver.process.pid, resource.RLIMIT_FSIZE, (10_000, original_limits[1]))
    assert receiver.send_event(event, nonce="same") == 503
    resource.prlimit(receiver.process.pid, resource.RLIMIT_FSIZE, original_limits)
    assert receiver.send_event(event, nonce="same") == 204


@pytest.mark.slow
@needs_posix
def test_receiver_exits_when_its_store_fails(start_receiver, directory):
    receiver = start_receiver()
    shutil.rmtree(directory)
    assert receiver.send_event({"id": "a"}) in (503, None)  # An idle worker may detect the failure first.
    assert receiver.process.wait(30) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in /proc")
@pytest.mark.sweep
@pytest.mark.slow
def test_the_benchmarks_run(tmp_path):
    command = [sys.executable, ROOT / "tests/benchmarks/run.py", "--dir", tmp_path, "--scale", "0.002"]
    assert "| prune half of them |" in subprocess.check_output(command, text=True)
