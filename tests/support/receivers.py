"""A webhook server and a Mosquitto broker on the loopback interface, and a store with events for them."""

import getpass
import json
import os
import shutil
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from paho.mqtt.client import CallbackAPIVersion, Client

from streamer.store.store import EventRecord, Store
from tests.support.commands import find_free_port
from tests.support.http_server import serve_requests
from tests.support.requirements import skip_unless

SECRET = "s3cret-in-the-url"


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition was not met"
        time.sleep(0.02)
    return result


def store_events(directory, *events):
    with closing(Store(directory)) as store:
        store.commit_records([EventRecord(event) for event in events])
        return store.id


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes
    client_port: int

    @property
    def event(self):
        return json.loads(self.body)


class WebhookServer:
    """`respond` returns a status, or a status and headers, for a request. None makes the request hang."""

    def __init__(self):
        self.respond = lambda request: 200
        self.requests, self.accepted_events = [], []
        self.base_url = self.url = None

    @property
    def accepted_seqs(self):
        return [event["seq"] for event in self.accepted_events]


@contextmanager
def serve_webhook(certificate=None):
    server, stop_event = WebhookServer(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.requests.append(request := Request(self.path, dict(self.headers), body, self.client_address[1]))
            if (response := server.respond(request)) is None:
                stop_event.wait()
                self.close_connection = True
                return
            status, headers = response if isinstance(response, tuple) else (response, {})
            if status < 300:
                server.accepted_events.append(request.event)
            self.send_response(status, self.path)  # Real servers also repeat the path in error responses.
            for name, value in {"Content-Length": len(self.path), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(self.path.encode())

        def log_message(self, *arguments):
            pass

    with serve_requests(Handler, certificate) as server.base_url:
        server.url = f"{server.base_url}/hook/{SECRET}?key={SECRET}"
        try:
            yield server
        finally:
            stop_event.set()


class Broker:
    def __init__(self, directory):
        self._program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        skip_unless(self._program, "mosquitto must be installed")
        self._directory, self._process = directory, None
        self.port, self._subscriber_port = find_free_port(), find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"

    def start(self, *listener_lines):
        """`listener_lines` configure `port`. The subscriber has its own port, without access control."""
        lines = [
            f"user {getpass.getuser()}",
            "per_listener_settings true",
            "set_tcp_nodelay true",
            f"listener {self._subscriber_port} 127.0.0.1",
            "allow_anonymous true",
            f"listener {self.port} 127.0.0.1",
            *(listener_lines or ["allow_anonymous true"]),
        ]
        (config_path := self._directory / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        with (log_path := self._directory / "mosquitto.log").open("w") as log:
            self._process = subprocess.Popen([self._program, "-c", config_path], stdout=log, stderr=log)
        wait_until(lambda: " running" in log_path.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log_path.read_text()

    def write_password_file(self, user, password):
        subprocess.run(["mosquitto_passwd", "-b", "-c", path := self._directory / "users", user, password], check=True)
        return path

    @contextmanager
    def subscribe(self):
        """Yield a list that receives the (topic, event) of every message."""
        messages, subscribed_event = [], threading.Event()
        client = Client(CallbackAPIVersion.VERSION2)
        client.on_subscribe = lambda *arguments: subscribed_event.set()
        client.on_message = lambda client, data, message: messages.append((message.topic, json.loads(message.payload)))
        client.connect("127.0.0.1", self._subscriber_port)
        client.subscribe("#", qos=1)
        client.loop_start()
        try:
            assert subscribed_event.wait(20)
            yield messages
        finally:
            client.disconnect()
            client.loop_stop()

    def send_signal(self, signal_number):
        self._process.send_signal(signal_number)

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()
