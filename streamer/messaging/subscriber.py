"""Receives the events of daemons as typed objects."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Self

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from streamer.errors import ConfigError, InputError
from streamer.events import DEFAULT_ENDPOINT, DURABLE_TYPES, EVENT_TYPES, Event, decode
from streamer.messaging.client import connect_socket, create_client_socket, send_request
from streamer.messaging.keys import CurveKeys
from streamer.messaging.reorder_buffer import ReorderBuffer
from streamer.messaging.requests import ReplayReply, ReplayRequest
from streamer.messaging.sockets import get_request_endpoint

log = logging.getLogger(__name__)

_HANDSHAKE_REJECTED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class _DaemonConnection:
    """The SUB socket, handshake monitor and reorder buffer for one daemon."""

    def __init__(self, endpoint: str, keys: CurveKeys | None, position: dict[str, int], after_seq: int | None) -> None:
        get_request_endpoint(endpoint)  # Raises if the endpoint is invalid.
        self.endpoint, self._keys = endpoint, keys
        self.socket = create_client_socket(zmq.SUB, endpoint, keys)
        self.monitor = self.socket.get_monitor_socket(_HANDSHAKE_REJECTED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL)
        self._reorder_buffer = ReorderBuffer(self._fetch_replay, position, after_seq)
        self._has_logged_disconnect = False

    def receive_events(self) -> Iterator[tuple[str, bytes]]:
        """Receive one message, and return the type and body of each event that can now be delivered."""
        topic, body, *_ = self.socket.recv_multipart()
        event_type = topic.partition(b"/")[0].decode()
        return self._reorder_buffer.push_event(body) if event_type in DURABLE_TYPES else iter([(event_type, body)])

    def report_handshake_failure(self) -> None:
        advice = "check both keys, and the daemon's allowed_clients" if self._keys else "it may require a CURVE key"
        if recv_monitor_message(self.monitor)["event"] & _HANDSHAKE_REJECTED:
            raise ConfigError(f"{self.endpoint} refused this subscriber; {advice}")
        if not self._has_logged_disconnect:  # Not an error: a tunnel to a stopped daemon also does this.
            self._has_logged_disconnect = True
            log.warning("%s closed the connection during the handshake; %s", self.endpoint, advice)

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close()

    def _fetch_replay(self, after_seq: int) -> ReplayReply:
        reply = send_request(self.endpoint, self._keys, ReplayRequest(after_seq))
        return msgspec.json.decode(reply[0], type=ReplayReply)


class Subscription:
    """An infinite iterator of events. Close it, or use it in a `with` block."""

    def __init__(
        self,
        endpoints: Iterable[str],
        types: Iterable[str],
        timeout_s: float | None,
        after: int | Mapping[str, int] | None,
        keys: CurveKeys | None,
    ) -> None:
        self._types = {types} if isinstance(types, str) else set(types)
        if unknown_types := sorted(self._types - set(EVENT_TYPES)):
            raise ConfigError(f"unknown event type {unknown_types[0]!r}; the types are {', '.join(EVENT_TYPES)}")
        self.position: dict[str, int] = dict(after) if isinstance(after, Mapping) else {}
        """The last `seq` delivered from each store. Pass it as `after` to resume."""
        self._timeout_s, self._poller = timeout_s, zmq.Poller()
        self._ready_events: Iterator[tuple[str, bytes]] = iter(())
        self._connections: list[_DaemonConnection] = []
        # All durable types use one `seq` counter, so detecting a gap requires a subscription to all of them.
        topics = self._types if self._types.isdisjoint(DURABLE_TYPES) else self._types.union(DURABLE_TYPES)
        after_seq = after if isinstance(after, int) else None
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for endpoint in dict.fromkeys(endpoints):
                connection = _DaemonConnection(endpoint, keys, self.position, after_seq)
                self._connections.append(connection)
                for topic in topics:
                    connection.socket.subscribe(f"{topic}/")
                connect_socket(connection.socket, endpoint)
                self._poller.register(connection.socket, zmq.POLLIN)
                self._poller.register(connection.monitor, zmq.POLLIN)
            on_failure.pop_all()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        start_s = time.monotonic()
        try:
            while True:
                for event_type, body in self._ready_events:
                    if event_type in self._types:
                        return decode(body)
                readable = self._wait_for_readable(start_s)
                self._ready_events = chain.from_iterable(connection.receive_events() for connection in readable)
        except (msgspec.DecodeError, ValueError) as error:
            raise InputError(f"received an event that this version cannot read: {error}") from None

    def _wait_for_readable(self, start_s: float) -> list[_DaemonConnection]:
        remaining_ms = None
        if self._timeout_s is not None:
            remaining_ms = max(round(1000 * (start_s + self._timeout_s - time.monotonic())), 0)
        if not (ready := dict(self._poller.poll(remaining_ms))):
            raise TimeoutError(f"no event within {self._timeout_s} s")
        for connection in self._connections:
            if connection.monitor in ready:
                connection.report_handshake_failure()
        return [connection for connection in self._connections if connection.socket in ready]

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def subscribe(
    *endpoints: str,
    types: Iterable[str] = EVENT_TYPES,
    timeout_s: float | None = None,
    after: int | Mapping[str, int] | None = None,
    key: Path | str | None = None,
    daemon_key: Path | str | None = None,
) -> Subscription:
    """Subscribe to one or more daemons, by default the local daemon. They may start before or after this call.

    Stored events are delivered in order and without duplicates. They begin at the start of the daemon's run, or after
    `after`, which is a `seq` or the `position` of an earlier subscription. Iterating raises `TimeoutError` if no event
    arrives within `timeout_s`. If the daemon uses CURVE, `key` is the path of your secret key, and `daemon_key` is the
    path of the daemon's public key.
    """
    return Subscription(endpoints or (DEFAULT_ENDPOINT,), types, timeout_s, after, load_client_keys(key, daemon_key))


def load_client_keys(key: Path | str | None, daemon_key: Path | str | None) -> CurveKeys | None:
    if key and daemon_key:
        return CurveKeys.load(key, [daemon_key])
    if key or daemon_key:
        raise ConfigError("CURVE requires both your secret key and the daemon's public key")
    return None
