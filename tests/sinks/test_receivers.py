"""Tests the webhook and MQTT clients against real servers, and the validation of their settings."""

import signal
import socket
import threading
from base64 import b64encode
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from standardwebhooks import Webhook, WebhookVerificationError

from streamer.config import SinkConfig
from streamer.errors import ConfigError
from streamer.sinks.forwarder import create_receiver
from streamer.sinks.receiver import DeliveryError, FailureScope, Message
from streamer.sinks.settings import load_sink_settings
from tests.support.commands import find_free_port
from tests.support.receivers import SECRET, serve_webhook, wait_until
from tests.support.rtsp import generate_certificate

MESSAGE = Message("store_7", "crack", "drone", '{"seq":7,"note":"Riß"}'.encode())


def load_sink(url, **keys):
    [sink] = load_sink_settings([SinkConfig(url=url, **keys)])
    return sink


def send_message(url, message=MESSAGE, count=1, **keys):
    receiver = create_receiver(load_sink(url, **keys))
    try:
        for _ in range(count):
            receiver.send_message(message)
    finally:
        receiver.disconnect()


def get_delivery_error(url, **keys):
    with pytest.raises(DeliveryError) as raised:
        send_message(url, **keys)
    assert SECRET not in str(raised.value)
    return raised.value


@contextmanager
def serve_raw_replies(*replies):
    """Yield the port of a server that, on each connection, answers each read with the next item of one reply list."""

    def serve_connections():
        for packets in replies:
            with closing(listener.accept()[0]) as connection:
                for packet in packets:
                    connection.recv(1 << 16)
                    connection.sendall(packet)
                while connection.recv(1 << 16):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_connections, daemon=True).start()
        yield listener.getsockname()[1]


def test_webhook_posts_the_exact_body_over_one_connection(webhook):
    send_message(webhook.url, count=3)
    assert {(request.path, request.body) for request in webhook.requests} == {
        (f"/hook/{SECRET}?key={SECRET}", MESSAGE.body)
    }
    assert len({request.client_port for request in webhook.requests}) == 1
    assert {"Content-Type": "application/json", "webhook-id": "store_7"}.items() <= webhook.requests[0].headers.items()


@pytest.mark.parametrize("is_base64", [True, False])
def test_signature_is_verified_by_the_standard_webhooks_library(webhook, tmp_path, is_base64):
    key = b"a key of 22 characters"
    (tmp_path / "key").write_bytes(b"whsec_" + b64encode(key) + b"\r\n" if is_base64 else key)
    send_message(webhook.url, signing_key_file=str(tmp_path / "key"))
    [request] = webhook.requests
    assert Webhook(key).verify(request.body, request.headers)["seq"] == 7
    with pytest.raises(WebhookVerificationError):
        Webhook(key).verify(request.body.replace(b"7", b"8"), request.headers)


def test_credentials_become_the_authorization_header(webhook, monkeypatch):
    monkeypatch.setenv("CRACK_STREAMER_WEBHOOK_PASSWORD", "p@ss/wörd#")
    monkeypatch.setenv("HOOK_TOKEN", f"{SECRET}\n")
    send_message(webhook.url.replace("//", "//pilot:{password}@"))
    send_message(webhook.url, token_env="HOOK_TOKEN")
    assert [request.headers["Authorization"] for request in webhook.requests] == [
        f"Basic {b64encode('pilot:p@ss/wörd#'.encode()).decode()}",
        f"Bearer {SECRET}",
    ]


@pytest.mark.parametrize(
    ("response", "scope", "retry_after_s"),
    [
        (413, FailureScope.EVENT, 0),
        (401, FailureScope.RECEIVER, 0),
        (500, FailureScope.UNKNOWN, 0),
        ((429, {"Retry-After": "7"}), FailureScope.RECEIVER, 7),
        ((503, {"Retry-After": "soon"}), FailureScope.RECEIVER, 0),
    ],
)
def test_http_status_determines_the_failure_scope(webhook, response, scope, retry_after_s):
    webhook.respond = lambda request: response
    error = get_delivery_error(webhook.url)
    assert (error.scope, error.retry_after_s) == (scope, retry_after_s)


def test_only_a_redirect_that_keeps_the_origin_and_the_method_is_followed(webhook):
    webhook.respond = lambda request: 200 if request.path == "/moved" else (307, {"Location": "/moved"})
    send_message(webhook.url)
    assert webhook.accepted_seqs == [7]
    with serve_webhook() as other_server:
        for status, location in ((302, "/moved"), (308, other_server.url), (307, "/loop")):
            webhook.respond = lambda request, response=(status, {"Location": location}): response
            assert "redirect's target" in str(get_delivery_error(webhook.url))
    assert other_server.requests == []


def test_webhook_that_hangs_or_is_down_gives_an_error(webhook):
    webhook.respond = lambda request: None
    assert str(get_delivery_error(webhook.url, timeout_s=0.2)) == "no response within 0.2 s"
    error = get_delivery_error(f"http://127.0.0.1:{find_free_port()}/{SECRET}")
    assert (str(error), error.scope) == ("Connection refused", FailureScope.RECEIVER)


def test_unfinished_response_body_does_not_fail_the_delivery():
    with serve_raw_replies([b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\nok"], [b"no status line\r\n"]) as port:
        send_message(f"http://127.0.0.1:{port}/{SECRET}", timeout_s=1)
        assert "invalid response" in str(get_delivery_error(f"http://127.0.0.1:{port}/{SECRET}"))


def test_webhook_uses_the_proxy_except_for_loopback(webhook, monkeypatch):
    monkeypatch.setenv("http_proxy", webhook.base_url.replace("//", "//user:word@"))
    monkeypatch.setenv("no_proxy", "unrelated.invalid")
    send_message("http://receiver.invalid/hook")
    send_message(f"{webhook.base_url}/hook")
    assert [(request.path, "Proxy-Authorization" in request.headers) for request in webhook.requests] == [
        ("http://receiver.invalid/hook", True),
        ("/hook", False),
    ]


def test_https_verifies_the_certificate_and_the_host(tmp_path):
    certificate = generate_certificate(tmp_path / "server")
    with serve_webhook(certificate) as server:
        assert "self-signed certificate" in str(get_delivery_error(server.url))
        assert "mismatch" in str(get_delivery_error(server.url.replace("localhost", "127.0.0.1"), ca_file=certificate))
        assert server.requests == []
        send_message(server.url, ca_file=certificate)
    assert server.accepted_seqs == [7]


def test_mqtt_topic_is_prefix_type_and_source(broker):
    broker.start()
    with broker.subscribe() as messages:
        send_message(broker.url)
        send_message(f"{broker.url}/site%207/pier/")
        wait_until(lambda: len(messages) == 2)
    assert messages == [
        (f"{prefix}/crack/drone", {"seq": 7, "note": "Riß"}) for prefix in ("crack-streamer", "site 7/pier")
    ]


def test_mqtt_reports_a_wrong_password_a_forbidden_topic_and_a_size_limit(broker, tmp_path):
    (tmp_path / "acl").write_text("user pilot\ntopic write site/#\n")
    (tmp_path / "password").write_text(password := "p@ss/wörd#")
    password_path = broker.write_password_file("pilot", password)
    broker.start(f"password_file {password_path}", f"acl_file {tmp_path / 'acl'}", "max_packet_size 500")
    url, keys = broker.url.replace("//", "//pilot:{password}@"), {"password_file": str(tmp_path / "password")}
    send_message(f"{url}/site", **keys)
    errors = [
        get_delivery_error(url.replace("{password}", SECRET)),
        get_delivery_error(f"{url}/other", **keys),
        get_delivery_error(f"{url}/site", message=MESSAGE._replace(body=bytes(600)), **keys),
    ]
    assert [(str(error), error.scope) for error in errors] == [
        ("the broker refused the connection: Not authorized", FailureScope.RECEIVER),
        ("the broker refused the message: Not authorized", FailureScope.EVENT),
        ("the broker refused the message: Packet too large", FailureScope.EVENT),
    ]


def test_mqtts_verifies_both_certificates(broker, tmp_path):
    server_path, client_path = (Path(generate_certificate(tmp_path / name)) for name in ("server", "client"))
    broker.start(
        "allow_anonymous true",
        "require_certificate true",
        f"cafile {client_path}",
        f"certfile {server_path}",
        f"keyfile {server_path.with_suffix('.key')}",
    )
    url = f"mqtts://localhost:{broker.port}"
    client_keys = {"cert_file": str(client_path), "key_file": str(client_path.with_suffix(".key"))}
    with broker.subscribe() as messages:
        assert "self-signed certificate" in str(get_delivery_error(url, **client_keys))
        assert "cert_file" in str(get_delivery_error(url, ca_file=str(server_path)))
        assert "mqtts://" in str(get_delivery_error(broker.url))
        send_message(url, ca_file=str(server_path), **client_keys)
        assert len(wait_until(lambda: messages)) == 1


def test_mqtt_recovers_from_a_broker_that_hangs_or_restarts(broker):
    broker.start()
    receiver = create_receiver(load_sink(broker.url, timeout_s=1))
    receiver.send_message(MESSAGE)
    broker.send_signal(signal.SIGSTOP)
    with pytest.raises(DeliveryError, match="no response within 1 s"):
        receiver.send_message(MESSAGE)
    broker.close()
    with pytest.raises(DeliveryError, match="Connection refused"):
        receiver.send_message(MESSAGE)
    broker.start()
    with broker.subscribe() as messages:
        receiver.send_message(MESSAGE)
        receiver.disconnect()
        assert len(wait_until(lambda: messages)) == 1


def test_mqtt_uses_version_3_if_the_broker_refuses_version_5():
    connack_wrong_version, connack, puback = b"\x20\x02\x00\x01", b"\x20\x02\x00\x00", b"\x40\x02\x00\x01"
    with serve_raw_replies([connack_wrong_version], [connack, puback], [b"HTTP/1.1 400 Bad Request\r\n\r\n"]) as port:
        send_message(f"mqtt://127.0.0.1:{port}")
        assert get_delivery_error(f"mqtt://127.0.0.1:{port}", timeout_s=1).scope is FailureScope.RECEIVER


@pytest.mark.parametrize(
    ("url", "keys", "cause"),
    [
        (f"ftp://host/{SECRET}", {}, "must start with http://"),
        (f"host/{SECRET}", {}, "must start with http://"),
        (f"https://pilot:{SECRET}/more@host", {}, "percent-encoded"),
        (f"https://pilot:123/{SECRET}@host", {}, "percent-encoded"),
        (f"https://host/{SECRET}\n", {}, "must have the form"),
        ("https://{password}/hook", {}, "must have the form"),
        (f"mqtt://host/{SECRET}/%23", {}, "topic prefix"),
        ("mqtt://pilot:{password}@host", {}, "CRACK_STREAMER_MQTT_PASSWORD is not set"),
        ("mqtt://host", {"token_env": "SHORT_KEY"}, "only for a webhook"),
        (f"https://host/{SECRET}", {"token_env": "UNSET_TOKEN"}, "UNSET_TOKEN in token_env is not set"),
        (f"https://host/{SECRET}", {"token_env": SECRET}, "variable in token_env is not set"),
        (f"https://host/{SECRET}", {"signing_key_env": "SHORT_KEY"}, "at least 16 bytes"),
        (f"https://host/{SECRET}", {"ca_file": "/missing.pem"}, "/missing.pem: No such file"),
        (f"https://host/{SECRET}", {"ca_file": __file__}, "no certificate in PEM format"),
        (f"https://host/{SECRET}", {"cert_file": __file__}, "PEM certificate and its unencrypted key"),
        (f"http://host/{SECRET}", {"ca_file": __file__}, "starts with https://"),
    ],
)
def test_invalid_sink_is_refused_without_its_secret(monkeypatch, url, keys, cause):
    monkeypatch.setenv("SHORT_KEY", "short")
    with pytest.raises(ConfigError, match=cause) as raised:
        load_sink(url, **keys)
    assert SECRET not in str(raised.value)


@given(st.sampled_from(["https://host", "http://host:8080", "mqtt://host"]), st.text("/?#@:[]%\\ .a1é", max_size=6))
def test_secret_with_any_delimiters_is_not_in_the_label_or_the_error(server, delimiters):
    for url in (f"{server}/{delimiters}{SECRET}", server.replace("//", f"//pilot:{delimiters}{SECRET}@")):
        try:
            sink = load_sink(url)
            text = f"{sink.label} {sink!r}"
        except ConfigError as error:
            text = str(error)
        assert SECRET not in text


def test_default_name_depends_on_the_path_but_not_on_the_password():
    names = [load_sink(url).name for url in ("http://a:1@host/x", "http://a:2@host/x", "http://a:1@host/y")]
    assert names[0] == names[1] != names[2]
    with pytest.raises(ConfigError, match="each require a `name`"):
        load_sink_settings([SinkConfig(url="http://host/x")] * 2)
