import os
import stat
import string
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from starlette.responses import PlainTextResponse

import streamer
from streamer.errors import ConfigError
from streamer.messaging.client import send_request
from streamer.messaging.keys import CurveKeys
from streamer.messaging.requests import ReplayRequest
from streamer.messaging.sockets import find_free_endpoint
from streamer.store.store import Store
from streamer.web.server import WebServer
from tests.support.commands import find_free_port, run_command, start_command
from tests.support.daemon_process import fetch_url, make_unreachable_url, start_daemon
from tests.support.receivers import wait_until
from tests.support.requirements import skip_unless

TOKEN = "sixteen-or-more-characters"


@pytest.fixture(scope="module")
def key_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    for name in ("daemon", "allowed", "unknown"):
        assert run_command("keys", directory / name).returncode == 0
    (directory / "site.toml").write_text(
        "curve = {secret_key = 'daemon.key_secret', allowed_clients = ['allowed.key']}"
    )
    return directory


def test_secret_key_is_private_and_never_overwritten(key_directory):
    secret = (key_directory / "daemon.key_secret").read_bytes()
    assert stat.S_IMODE((key_directory / "daemon.key_secret").stat().st_mode) == 0o600
    assert "already exists" in run_command("keys", key_directory / "daemon").stderr
    assert (key_directory / "daemon.key_secret").read_bytes() == secret


def test_only_allowed_key_can_subscribe_or_send_requests(key_directory, tmp_path):
    allowed, unknown = (
        {"key": key_directory / f"{name}.key_secret", "daemon_key": key_directory / "daemon.key"}
        for name in ("allowed", "unknown")
    )
    with start_daemon(tmp_path, make_unreachable_url(), "--config", key_directory / "site.toml", **allowed) as daemon:
        daemon.wait_for_event("status", state="stalled")
        with streamer.subscribe(daemon.endpoint, timeout_s=10, **allowed) as late_subscription:
            assert next(late_subscription).seq == 1
        with (
            streamer.subscribe(daemon.endpoint, timeout_s=10, **unknown) as events,
            pytest.raises(ConfigError, match="refused"),
        ):
            next(events)
        with streamer.subscribe(daemon.endpoint, timeout_s=2) as events, pytest.raises((ConfigError, TimeoutError)):
            next(events)
        for rejected_keys in (None, CurveKeys.load(unknown["key"], [unknown["daemon_key"]])):
            with pytest.raises(TimeoutError):
                send_request(daemon.endpoint, rejected_keys, ReplayRequest(), timeout_s=1)


@pytest.mark.parametrize(
    ("option", "address", "requirement"),
    [
        *(("--publish", f"tcp://{host}:25556", "CURVE") for host in ("*", "0.0.0.0", "[::]", "eth0")),
        *(("--metrics", f"{host}:25556", "token") for host in ("0.0.0.0", "[::]")),
    ],
)
def test_non_loopback_address_requires_authentication(tmp_path, option, address, requirement):
    loopback_options = "--publish", f"tcp://127.0.0.1:{find_free_port()}"
    result = run_command("run", make_unreachable_url(), "--out", tmp_path, *loopback_options, option, address)
    assert result.returncode == 2
    assert requirement in result.stderr


@pytest.mark.parametrize(
    ("token", "headers", "expected_status"),
    [
        (None, {}, 200),
        (None, {"Host": "other.example"}, 403),
        (TOKEN, {}, 401),
        (TOKEN, {"Authorization": "Bearer é"}, 401),
        (TOKEN, {"Authorization": f"Bearer {TOKEN}", "Host": "station.example"}, 200),
    ],
)
def test_http_requires_token_or_loopback_host_header(token, headers, expected_status):
    address = f"127.0.0.1:{find_free_port()}"
    with closing(WebServer(PlainTextResponse("page"), address, token)):
        assert fetch_url(f"http://{address}/", **headers)[0] == expected_status


@pytest.mark.parametrize(
    "token", ["q+Zx/9a+b0c1d2e3f4g5hQ==", "50%25&more&token=characters", "three wörds with spaces"]
)
def test_token_is_accepted_as_pasted_and_as_encoded(token):
    port = find_free_port()
    as_pasted = quote(token, safe=string.punctuation)  # A browser encodes only spaces and non-ASCII characters.
    with (
        closing(WebServer(PlainTextResponse("page"), f"127.0.0.1:{port}", token)),
        closing(HTTPConnection("127.0.0.1", port)) as connection,
    ):

        def get_status(url, **headers):
            connection.request("GET", url, headers=headers)
            (response := connection.getresponse()).read()
            return response.status

        for value in (as_pasted, quote(token, safe=""), quote_plus(token), quote(f"{token} ", safe="") + "&a=b"):
            assert get_status(f"/?token={value}") == 303
        for scheme in ("Bearer ", "bearer  "):
            assert get_status("/", Authorization=f"{scheme}{token}".encode()) == 200
        for query in (
            f"token={as_pasted[:-1]}",
            f"token={as_pasted}x",
            "token=",
            f"other_token={quote(token, safe='')}",
        ):
            assert get_status(f"/?{query}") == 401


def test_unauthorised_response_names_the_cause():
    url = f"http://127.0.0.1:{(port := find_free_port())}/"
    with closing(WebServer(PlainTextResponse("page"), f"127.0.0.1:{port}", TOKEN)):
        responses = {
            "has no token": fetch_url(url),
            "token in the URL does not match": fetch_url(f"{url}?token=wrong"),
            "header does not match": fetch_url(url, Authorization="Bearer wrong"),
            "token has changed": fetch_url(url, Cookie=f"crack-streamer-{port}=stale"),
        }
    for cause, (status, text) in responses.items():
        assert (status, cause in text, TOKEN in text) == (401, True, False)


def test_dashboard_for_a_directory_listens_only_on_its_http_port(tmp_path):
    skip_unless(Path("/proc/net/tcp").exists(), "/proc must list the sockets")
    Store(tmp_path).close()
    (tmp_path / "token").write_text(f"{TOKEN} \r\n")
    port = find_free_port()
    with start_command("dashboard", tmp_path, "--token-file", tmp_path / "token", "--port", port) as process:
        assert "the dashboard is at" in process.stderr.readline()
        url = f"http://127.0.0.1:{port}/daemons/0/exports/inspection.json"
        assert (fetch_url(url)[0], fetch_url(url, Authorization=f"Bearer {TOKEN}")[0]) == (401, 200)
        assert list_listening_addresses(process.pid) == [f"0100007F:{port:04X}"]
        process.terminate()
        assert (process.communicate(timeout=20)[1], process.returncode) == ("", 0)


def list_listening_addresses(pid):
    """Return the local address of each listening TCP or Unix socket of a process, as /proc formats it."""
    inodes = {os.path.realpath(fd).rpartition("socket:")[2].strip("[]") for fd in Path(f"/proc/{pid}/fd").iterdir()}

    def read_rows(pattern):
        return [line.split() for path in Path("/proc/net").glob(pattern) for line in path.read_text().splitlines()[1:]]

    tcp_addresses = [row[1] for row in read_rows("tcp*") if row[3] == "0A" and row[9] in inodes]
    return tcp_addresses + [row[-1] for row in read_rows("unix") if row[3] == "00010000" and row[6] in inodes]


def test_token_file_of_run_keeps_local_subscribers_working_and_warns_about_them(tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    address = f"127.0.0.1:{find_free_port()}"
    (config := tmp_path / "site.toml").write_text(f"token_file = 'token'\nmetrics = '{address}'")
    with start_daemon(tmp_path, make_unreachable_url(), "--config", config) as daemon:
        daemon.wait_for_event("status", state="stalled")
        assert fetch_url(f"http://{address}/healthz")[0] == 401
        assert f"read and review findings through {daemon.endpoint}" in daemon.stop()


def test_token_for_the_dashboard_alone_also_restricts_zeromq(tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    (config := tmp_path / "site.toml").write_text("token_file = 'token'")
    endpoint, port, key_path = find_free_endpoint(), find_free_port(), tmp_path / "keys/daemon.key_secret"
    arguments = "--config", config, "--out", tmp_path, "--publish", endpoint, "--dashboard", "--port", port
    with start_command("run", make_unreachable_url(), *arguments) as process:
        assert f"--key {key_path} --daemon-key {key_path}" in process.stderr.readline()
        assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
        with streamer.subscribe(endpoint, timeout_s=30, key=key_path, daemon_key=key_path) as events:
            assert next(events).seq == 1
        with streamer.subscribe(endpoint, timeout_s=1) as events, pytest.raises((ConfigError, TimeoutError)):
            next(events)
        with pytest.raises(TimeoutError):
            send_request(endpoint, None, ReplayRequest(), timeout_s=1)

        def is_snapshot_served():
            with suppress(OSError):
                url = f"http://127.0.0.1:{port}/daemons/0/exports/inspection.json"
                return fetch_url(url, Authorization=f"Bearer {TOKEN}")[0] == 200

        wait_until(is_snapshot_served)
