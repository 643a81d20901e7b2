"""Creates the sockets of a daemon's clients, and sends requests."""

import msgspec
import zmq

from streamer.errors import ConfigError, InputError, OutputError
from streamer.events import encode
from streamer.messaging.keys import CurveKeys
from streamer.messaging.requests import ErrorReply, Request, require_request_size
from streamer.messaging.sockets import get_request_endpoint

_REQUEST_TIMEOUT_S = 3.0


def create_client_socket(socket_type: int, endpoint: str, keys: CurveKeys | None) -> "zmq.Socket[bytes]":
    """Return a configured socket for `endpoint`, without connecting it."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(socket_type)
    socket.set(zmq.LINGER, 0)
    socket.set(zmq.IPV6, "[" in endpoint)
    # A daemon that loses power does not close its connections. Without keepalives, a client would never reconnect.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, 5, 2, 3
    if keys:
        socket.curve_publickey, socket.curve_secretkey = keys.public_key, keys.secret_key
        socket.curve_serverkey = keys.peer_keys[0]
    return socket


def connect_socket(socket: "zmq.Socket[bytes]", endpoint: str) -> None:
    try:
        socket.connect(endpoint)
    except zmq.ZMQError:
        raise ConfigError(f"cannot connect to {endpoint}; specify one host, as in tcp://192.0.2.7:5556") from None


def send_request(
    publish_endpoint: str, keys: CurveKeys | None, request: Request, timeout_s: float = _REQUEST_TIMEOUT_S
) -> list[bytes]:
    """Return the reply's parts.

    Raises `TimeoutError` after `timeout_s`, `OutputError` if the request may succeed later, and otherwise `InputError`.
    """
    endpoint, body = get_request_endpoint(publish_endpoint), encode(request)
    require_request_size(len(body))
    with create_client_socket(zmq.REQ, endpoint, keys) as socket:
        connect_socket(socket, endpoint)
        socket.send(body)
        if not socket.poll(round(1000 * timeout_s)):
            raise TimeoutError(f"{endpoint} did not reply within {timeout_s:g} s")
        reply = socket.recv_multipart()
    try:
        status = msgspec.json.decode(reply[0], type=ErrorReply)
    except msgspec.DecodeError:
        status = ErrorReply(f"{endpoint} is not a daemon's request socket")
    if status.error:
        raise (OutputError if status.can_retry else InputError)(status.error)
    return reply
