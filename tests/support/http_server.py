"""HTTP and HTTPS servers on the loopback interface."""

import ssl
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def serve_directory(directory, certificate=None):
    return serve_requests(partial(SimpleHTTPRequestHandler, directory=directory), certificate)


@contextmanager
def serve_requests(handler_class, certificate=None):
    """Yield the server's base URL. With `certificate`, serve HTTPS; its key must be in the `.key` file beside it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, Path(certificate).with_suffix(".key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://localhost:{server.server_port}"
        finally:
            server.shutdown()
