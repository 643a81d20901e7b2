import logging
from contextlib import closing

import pytest
import zmq

from streamer.daemon.request_server import RequestServer
from streamer.errors import InputError
from streamer.exports.documents import DOCUMENTS
from streamer.messaging.client import create_client_socket, send_request
from streamer.messaging.requests import EvidenceRequest, ExportRequest, ReplayRequest
from streamer.messaging.sockets import find_free_endpoint, get_request_endpoint
from streamer.store.reader import StoreReader
from streamer.store.store import Store


@pytest.mark.parametrize(("error_type", "expects_traceback"), [(InputError, False), (ZeroDivisionError, True)])
def test_export_failure_is_logged_and_returned_to_client(tmp_path, monkeypatch, caplog, error_type, expects_traceback):
    def raise_error(*_):
        raise error_type("injected failure")

    monkeypatch.setitem(DOCUMENTS, "cracks.csv", raise_error)
    endpoint = find_free_endpoint()
    with closing(Store(tmp_path)), closing(RequestServer(endpoint)) as server:
        server.start_serving(tmp_path, lambda review: None)
        with pytest.raises(InputError, match="injected failure"):
            send_request(endpoint, None, ExportRequest("cracks.csv"), timeout_s=30)
        assert send_request(endpoint, None, ReplayRequest(), timeout_s=30)
    (record,) = caplog.records
    assert (record.levelno, record.getMessage()) == (logging.ERROR, "export of cracks.csv failed: injected failure")
    assert bool(record.exc_info) == expects_traceback


@pytest.mark.parametrize("size_bytes", [2**23 + 1, 20_000_000])
def test_oversized_request_gets_a_reply_that_states_the_limit(tmp_path, size_bytes):
    endpoint = find_free_endpoint()
    with (
        closing(Store(tmp_path)),
        closing(RequestServer(endpoint)) as server,
        create_client_socket(zmq.REQ, endpoint, None) as client,
    ):
        server.start_serving(tmp_path, lambda review: None)
        client.set(zmq.RCVTIMEO, 30_000)
        client.connect(get_request_endpoint(endpoint))
        client.send(b'{"type": "replay"}'.ljust(size_bytes))
        assert client.recv_json() == {
            "error": f"the request has {size_bytes} bytes, which exceeds the limit of 8388608 bytes"
        }
        client.send(b'{"type": "replay"}'.ljust(2**23))
        assert client.recv_json()["events"] == []


def test_unexpected_error_in_a_request_does_not_stop_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr(StoreReader, "read_evidence", lambda *_: 1 / 0)
    endpoint = find_free_endpoint()
    with closing(Store(tmp_path)), closing(RequestServer(endpoint)) as server:
        server.start_serving(tmp_path, lambda review: None)
        with pytest.raises(InputError, match="division by zero"):
            send_request(endpoint, None, EvidenceRequest("a"), timeout_s=30)
        assert send_request(endpoint, None, ReplayRequest(), timeout_s=30)
