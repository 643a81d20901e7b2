"""Serves the request socket on threads of its own, so that no request blocks the pipeline."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import zmq

from streamer.daemon.export_service import SNAPSHOT_NAME, ExportService, UnknownExportError, read_report_units
from streamer.daemon.frame_service import FrameService
from streamer.errors import InputError, OutputError, StreamerError
from streamer.events import encode
from streamer.messaging.keys import CurveKeys
from streamer.messaging.requests import (
    ActionRequest,
    ErrorReply,
    EvidenceReply,
    EvidenceRequest,
    ExportRequest,
    FindingsRequest,
    FrameRequest,
    KeyframeRequest,
    ReplayReply,
    ReplayRequest,
    ReviewRequest,
    UnitsReply,
    UnitsRequest,
    decode_request,
)
from streamer.messaging.sockets import ServerSocket, get_request_endpoint
from streamer.review.service import ReviewService
from streamer.review.transaction import RecordWriter
from streamer.store.reader import StoreReader

log = logging.getLogger(__name__)

_POLL_INTERVAL_MS, _PENDING_POLL_INTERVAL_MS = 100, 5
_CLOSE_LINGER_MS = 100
_REPLAY_PAGE_SIZE = 500
_MAX_QUEUED_REPLIES = 8
"""The limit for each client. ZeroMQ discards further replies."""
_MAX_QUEUED_REQUESTS = 4
"""The limit for each client, which bounds its memory. With a limit of 1, CURVE clients get no reply."""
_MAX_PENDING_EXPORTS, _MAX_PENDING_FRAMES, _MAX_PENDING_REVIEWS = 8, 64, 64
_MAX_RECEIVED_BYTES = 1 << 26
"""ZeroMQ disconnects the sender of a larger message without a reply, so this is far above `MAX_REQUEST_BYTES`."""

type _Message = list[bytes]


@dataclass
class _Worker:
    """Answers one kind of slow request, in order, so that it delays no other kind."""

    name: str
    max_pending_count: int
    envelopes: dict[Future[_Message], _Message] = field(default_factory=dict)
    """The routing envelope of each pending request's client."""

    def __post_init__(self) -> None:
        self.executor = ThreadPoolExecutor(1, self.name)

    def submit_request(self, build_reply: Callable[[], _Message], envelope: _Message) -> None:
        if len(self.envelopes) >= self.max_pending_count:
            raise OutputError(f"{self.max_pending_count} {self.name} are already pending; try again later")
        self.envelopes[self.executor.submit(_catch_errors, build_reply)] = envelope

    def pop_replies(self) -> list[_Message]:
        futures = [future for future in self.envelopes if future.done() and not future.cancelled()]
        return [self.envelopes.pop(future) + future.result() for future in futures]


class RequestServer:
    """The constructor binds the socket, so that a port conflict is reported before anything else starts."""

    def __init__(self, publish_endpoint: str, keys: CurveKeys | None = None) -> None:
        endpoint = get_request_endpoint(publish_endpoint)
        self._server_socket = ServerSocket(zmq.ROUTER, endpoint, keys)
        self._server_socket.socket.set(zmq.SNDHWM, _MAX_QUEUED_REPLIES)
        self._server_socket.socket.set(zmq.RCVHWM, _MAX_QUEUED_REQUESTS)
        self._server_socket.socket.set(zmq.MAXMSGSIZE, _MAX_RECEIVED_BYTES)
        self._server_socket.bind_endpoint("serve requests")
        self._stop_event, self._readers = threading.Event(), ExitStack()
        self._thread: threading.Thread | None = None
        # The snapshot worker submits to the review worker, so it must stop first.
        self._workers = self._snapshot_worker, self._export_worker, self._frame_worker, self._review_worker = (
            _Worker("snapshots", _MAX_PENDING_EXPORTS),
            _Worker("exports", _MAX_PENDING_EXPORTS),
            _Worker("frames", _MAX_PENDING_FRAMES),
            _Worker("reviews", _MAX_PENDING_REVIEWS),
        )

    def start_serving(self, directory: Path, write_records: RecordWriter) -> None:
        """Serve the store in `directory`. `write_records` is called from one of the server's threads."""
        self._reader, review_reader = (self._readers.enter_context(closing(StoreReader(directory))) for _ in range(2))
        self._review_service = ReviewService(review_reader, write_records, self._stop_event.is_set)
        executor, cache = self._review_worker.executor, self._review_service.cache
        self._export_service = ExportService(
            directory, self._stop_event, lambda state: executor.submit(cache.adopt_state, state)
        )
        self._frame_service = FrameService(directory, self._stop_event)
        self._thread = threading.Thread(target=self._serve_requests, name="requests", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        if self._thread:
            self._thread.join()
        for worker in self._workers:
            worker.executor.shutdown(cancel_futures=True)
        self._send_finished_replies()
        self._readers.close()
        self._server_socket.close(_CLOSE_LINGER_MS)
        self._server_socket.wait_until_flushed()

    def _serve_requests(self) -> None:
        socket = self._server_socket.socket
        while not self._stop_event.is_set():
            self._send_finished_replies()
            has_pending = any(worker.envelopes for worker in self._workers)
            if socket.poll(_PENDING_POLL_INTERVAL_MS if has_pending else _POLL_INTERVAL_MS):
                *envelope, body = socket.recv_multipart()
                if reply := _catch_errors(partial(self._handle_request, body, envelope)):
                    socket.send_multipart(envelope + reply)

    def _send_finished_replies(self) -> None:
        for worker in self._workers:
            for message in worker.pop_replies():
                self._server_socket.socket.send_multipart(message)

    def _handle_request(self, body: bytes, envelope: _Message) -> _Message:
        """Return the reply's message parts. There are none if a worker will reply."""
        reader = self._reader
        match request := decode_request(body):
            case ReplayRequest():
                events = [msgspec.Raw(text) for text in reader.read_event_json(request.after_seq, _REPLAY_PAGE_SIZE)]
                return [encode(ReplayReply(reader.id, reader.read_last_seq(), events))]
            case EvidenceRequest():
                if (evidence := reader.read_evidence(request.id)) is None:
                    raise InputError("no evidence has this id; it may have been deleted to stay within disk_budget_mb")
                return [encode(EvidenceReply(evidence.id, evidence.bbox_xyxy, evidence.outline)), evidence.jpeg]
            case KeyframeRequest():
                if (jpeg := reader.read_keyframe_jpeg(request.id)) is None:
                    raise InputError("no keyframe has this id; it may have been deleted to stay within disk_budget_mb")
                return [encode({"id": request.id}), jpeg]
            case UnitsRequest():
                return [encode(UnitsReply(read_report_units(reader)))]
            case FrameRequest():
                self._frame_worker.submit_request(partial(self._frame_service.build_reply, request), envelope)
            case ExportRequest():
                worker = self._snapshot_worker if request.name == SNAPSHOT_NAME else self._export_worker
                worker.submit_request(partial(self._build_export_reply, request.name), envelope)
            case _:
                self._review_worker.submit_request(partial(self._build_review_reply, request), envelope)
        return []

    def _build_review_reply(self, request: ReviewRequest | FindingsRequest | ActionRequest) -> _Message:
        if isinstance(request, ReviewRequest):
            return [encode(self._review_service.replace_review(request))]
        if isinstance(request, FindingsRequest):
            return [encode(self._review_service.list_changes(request.after_seq))]
        return [encode(self._review_service.perform_action(request))]

    def _build_export_reply(self, name: str) -> _Message:
        try:
            return [encode({"name": name}), self._export_service.render_file(name)]
        except Exception as error:
            if not (isinstance(error, UnknownExportError) or self._stop_event.is_set()):
                log.error("export of %s failed: %s", name, error, exc_info=not isinstance(error, StreamerError))
            return _build_error_reply(error)


def _catch_errors(build_reply: Callable[[], _Message]) -> _Message:
    try:
        return build_reply()
    except Exception as error:  # The client must get a reply, and so must later ones.
        if not isinstance(error, StreamerError):
            log.error("a request failed with %s: %s", type(error).__name__, error)
            log.debug("its traceback:", exc_info=True)
        return _build_error_reply(error)


def _build_error_reply(error: Exception) -> _Message:
    return [encode(ErrorReply(str(error) or type(error).__name__, can_retry=isinstance(error, OutputError)))]
