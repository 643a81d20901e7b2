"""The dashboard's client for one daemon. It uses only the daemon's published events and its request socket."""

import logging
import math
import threading
import time

import msgspec
import zmq

from streamer.config import Units
from streamer.errors import StreamerError
from streamer.events import EVENT_TYPES, PreviewEvent, StatusEvent
from streamer.messaging.client import connect_socket, create_client_socket, send_request
from streamer.messaging.keys import CurveKeys
from streamer.messaging.requests import (
    ExportRequest,
    FindingsRequest,
    ReplayReply,
    ReplayRequest,
    Request,
    UnitsReply,
    UnitsRequest,
)
from streamer.messaging.sockets import get_request_endpoint
from streamer.messaging.subscriber import Subscription
from streamer.results.replies import FindingsReply
from streamer.results.snapshot import InspectionSnapshot
from streamer.web.replica import SnapshotReplica
from streamer.web.view_models import build_preview_model
from streamer.web.view_state import ViewState

log = logging.getLogger(__name__)

_IDLE_TIMEOUT_S, _REQUEST_TIMEOUT_S, _SNAPSHOT_TIMEOUT_S = 1.5, 3.0, 600.0
_RECONNECT_DELAY_S = 0.2
_MIN_REFRESH_INTERVAL_S, _MAX_REFRESH_DUTY_CYCLE = 3.0, 0.05
"""While cracks change, the snapshot is loaded again to merge their views."""
_DETAILS_INTERVAL_S = 3.0
"""A change of the report's details has no event, so they are polled while a browser is connected."""
_REVIEWS_TIMEOUT_S = 30.0
_POLL_TIMEOUT_MS = 200
_PREVIEW_TOPIC = "preview/"
_MAX_CLOCK_DRIFT = 0.05
"""In seconds per second. It exceeds real drift, so that preview ages recover soon after a clock is set back."""
_MAX_SEQ = 2**53


class DaemonClient:
    """Keeps `view_state` up to date from two threads: one for events and one for previews."""

    def __init__(
        self, daemon_index: int, name: str, endpoint: str, keys: CurveKeys | None, view_state: ViewState
    ) -> None:
        get_request_endpoint(endpoint)  # Raises `ConfigError` for an invalid endpoint.
        self.replica = SnapshotReplica(daemon_index, view_state)
        self._daemon_index, self._name = daemon_index, name
        self._endpoint, self._keys = endpoint, keys
        self._view_state = view_state
        self._stop_event = threading.Event()
        self._min_delay_s, self._last_preview_s = math.inf, 0.0
        self._next_refresh_s = self._next_details_s = 0.0
        self._has_logged_invalid_preview = False
        self._set_connection_error("connecting")
        preview_socket = create_client_socket(zmq.SUB, endpoint, keys)
        connect_socket(preview_socket, endpoint)
        threading.Thread(target=self._receive_events, name="events", daemon=True).start()
        threading.Thread(target=self._receive_previews, args=(preview_socket,), name="previews", daemon=True).start()

    def send_request(self, request: Request, timeout_s: float) -> list[bytes]:
        """Raises `TimeoutError` after `timeout_s`, or at once if the daemon is known to be unreachable."""
        if not self.is_connected:
            raise TimeoutError(f"{self._name} does not answer")
        return self._send_request(request, timeout_s)

    def close(self) -> None:
        self._stop_event.set()

    def _send_request(self, request: Request, timeout_s: float) -> list[bytes]:
        return send_request(self._endpoint, self._keys, request, timeout_s)

    def _receive_events(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._fetch_event_cursor()  # Its short timeout detects an unreachable daemon quickly.
                self._reload_snapshot()
                self._set_connection_error(None)
                store_id, last_seq = self.replica.event_cursor
                position = {store_id: last_seq}
                with Subscription([self._endpoint], EVENT_TYPES, _IDLE_TIMEOUT_S, position, self._keys) as events:
                    while not self._stop_event.is_set():
                        self._apply_next_event(events)
            except (TimeoutError, StreamerError, msgspec.DecodeError) as error:
                self._set_connection_error("no answer" if isinstance(error, TimeoutError) else str(error))
                self._stop_event.wait(_RECONNECT_DELAY_S)

    def _apply_next_event(self, events: Subscription) -> None:
        try:
            is_in_sync = self.replica.apply_event(event := next(events))
            if isinstance(event, StatusEvent) and event.sources_left == 0:
                self._next_refresh_s = 0  # The reload no longer competes with the pipeline.
        except TimeoutError:  # A running daemon also publishes nothing once all its sources have ended.
            is_in_sync = self._fetch_event_cursor() == self.replica.event_cursor
        is_details_poll_due = self._view_state.has_clients and time.monotonic() >= self._next_details_s
        if is_in_sync and (self.replica.has_unapplied_reviews or is_details_poll_due):
            is_in_sync = self._fetch_reviews()
        if not is_in_sync or (self.replica.is_stale and time.monotonic() >= self._next_refresh_s):
            self._reload_snapshot()

    def _fetch_reviews(self) -> bool:
        body = self._send_request(FindingsRequest(self.replica.review_seq), _REVIEWS_TIMEOUT_S)[0]
        self._next_details_s = time.monotonic() + _DETAILS_INTERVAL_S
        reply = msgspec.json.decode(body, type=FindingsReply)
        return self.replica.apply_reviews(reply) and self._fetch_units() == self.replica.units

    def _fetch_units(self) -> Units:
        return msgspec.json.decode(self._send_request(UnitsRequest(), _REQUEST_TIMEOUT_S)[0], type=UnitsReply).units

    def _fetch_event_cursor(self) -> tuple[str, int]:
        """Return the daemon's (store_id, last_seq), from a replay request that matches no event."""
        body = self._send_request(ReplayRequest(_MAX_SEQ), _REQUEST_TIMEOUT_S)[0]
        reply = msgspec.json.decode(body, type=ReplayReply)
        return reply.store_id, reply.last_seq or 0

    def _reload_snapshot(self) -> None:
        start_s = time.monotonic()
        _, content = self._send_request(ExportRequest("inspection.json"), _SNAPSHOT_TIMEOUT_S)
        self.replica.load_snapshot(msgspec.json.decode(content, type=InspectionSnapshot), self._fetch_units())
        self._next_refresh_s = start_s + max(
            _MIN_REFRESH_INTERVAL_S, (time.monotonic() - start_s) / _MAX_REFRESH_DUTY_CYCLE
        )

    def _set_connection_error(self, message: str | None) -> None:
        self.is_connected = message is None
        self._view_state.update_entry("daemon", str(self._daemon_index), {"name": self._name, "error": message})

    def _receive_previews(self, socket: "zmq.Socket[bytes]") -> None:
        """Subscribe only while a browser is polling, since the daemon encodes previews only for subscribers."""
        is_subscribed = False
        with socket:
            while not self._stop_event.is_set():
                has_clients = self._view_state.has_clients
                if has_clients and not is_subscribed:
                    socket.subscribe(_PREVIEW_TOPIC)
                elif is_subscribed and not has_clients:
                    socket.unsubscribe(_PREVIEW_TOPIC)
                is_subscribed = has_clients
                if socket.poll(_POLL_TIMEOUT_MS):
                    self._handle_preview(socket.recv_multipart())

    def _handle_preview(self, message_parts: list[bytes]) -> None:
        try:
            _, body, jpeg = message_parts
            preview = msgspec.json.decode(body, type=PreviewEvent)
            key, age_s = f"{self._daemon_index}/{preview.source}", self._estimate_age_s(preview)
            self._view_state.set_entry("preview", key, build_preview_model(preview, jpeg), age_s)
        except (msgspec.DecodeError, ValueError) as error:
            if not self._has_logged_invalid_preview:
                self._has_logged_invalid_preview = True
                log.warning("%s: dropped an invalid preview (%s); further ones are not logged", self._name, error)

    def _estimate_age_s(self, preview: PreviewEvent) -> float:
        """The daemon's clock has an unknown offset, so the delay is measured relative to its recent minimum."""
        now_s = time.monotonic()
        delay_s = now_s - preview.time.timestamp()
        self._min_delay_s = min(self._min_delay_s + _MAX_CLOCK_DRIFT * (now_s - self._last_preview_s), delay_s)
        self._last_preview_s = now_s
        return delay_s - self._min_delay_s + preview.latency_ms / 1000
