"""Fetches HLS playlists and segments over HTTPS. FFmpeg applies its certificate options only to the first request."""

import io
import ssl
from base64 import b64encode
from http.client import HTTPException, HTTPResponse, responses
from http.cookiejar import CookieJar
from typing import cast
from urllib.parse import unquote_to_bytes, urljoin, urlsplit
from urllib.request import Request

import urllib3

from streamer.errors import InputError
from streamer.library_logs import discard_library_logs
from streamer.sources.stream_url import TLS_ERROR_MESSAGE

_MAX_SEGMENT_BYTES = 500_000_000
_MAX_REDIRECTS = 10

# urllib3's log records, up to WARNING, contain URLs, whose path and query may hold credentials.
discard_library_logs("urllib3", __name__)


class HlsSegmentFetcher:
    """An `io_open` callback for PyAV. It keeps cookies between requests, and ignores proxy environment variables."""

    def __init__(self, ca_file: str | None, timeout_s: float) -> None:
        self._ssl_context = ssl.create_default_context(cafile=ca_file)
        self._timeout_s = timeout_s
        self._cookies = CookieJar()

    def __call__(self, url: str, flags: int, options: dict[str, str]) -> io.BytesIO:
        """Return the response body. On failure, raise `InputError` with a message that does not contain `url`."""
        try:
            return io.BytesIO(self._fetch_body(url, options))
        except (urllib3.exceptions.HTTPError, HTTPException, OSError, ValueError) as error:
            raise InputError(_describe_error(error)) from None

    def _fetch_body(self, url: str, options: dict[str, str]) -> bytes:
        url, authorisation_header = _split_credentials(url)
        range_header = _build_range_header(options)
        with urllib3.PoolManager(ssl_context=self._ssl_context, timeout=self._timeout_s, retries=False) as pool:
            # urllib3 would follow a redirect to plain HTTP, and would not store the cookies that a redirect sets.
            for _ in range(_MAX_REDIRECTS + 1):
                with self._send_request(pool, url, authorisation_header | range_header) as response:
                    if not (location := response.get_redirect_location()):
                        return _read_body(response)
                url, authorisation_header = urljoin(url, location), {}
        raise InputError(f"an HLS request exceeds the limit of {_MAX_REDIRECTS} redirects")

    def _send_request(self, pool: urllib3.PoolManager, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        if urlsplit(url).scheme != "https":
            raise InputError("the HLS playlist or a redirect refers to a URL that is not HTTPS")
        request = Request(url, headers=headers)  # `CookieJar` requires this type.
        self._cookies.add_cookie_header(request)
        response = pool.request("GET", url, headers=dict(request.header_items()), redirect=False, preload_content=False)
        self._cookies.extract_cookies(cast(HTTPResponse, response), request)
        return response


def _split_credentials(url: str) -> tuple[str, dict[str, str]]:
    """Return `url` without its user and password, and the `Authorization` header for them, if any."""
    parts = urlsplit(url)
    credentials, _, server = parts.netloc.rpartition("@")
    header = {"Authorization": f"Basic {b64encode(unquote_to_bytes(credentials)).decode()}"} if credentials else {}
    return parts._replace(netloc=server).geturl(), header


def _build_range_header(options: dict[str, str]) -> dict[str, str]:
    if "end_offset" not in options:
        return {}
    return {"Range": f"bytes={options['offset']}-{int(options['end_offset']) - 1}"}


def _read_body(response: urllib3.BaseHTTPResponse) -> bytes:
    if not 200 <= response.status < 300:
        # The server's own reason phrase could repeat the URL.
        raise InputError(f"Server returned {response.status} {responses.get(response.status, '')}".rstrip())
    body = response.read(_MAX_SEGMENT_BYTES + 1, decode_content=False)
    if len(body) > _MAX_SEGMENT_BYTES:
        raise InputError(f"an HLS playlist or segment exceeds the limit of {_MAX_SEGMENT_BYTES // 10**6} MB")
    return body


def _describe_error(error: BaseException) -> str:
    """Describe the `OSError` that caused `error`. urllib3's own messages may contain the URL."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLError):
            return TLS_ERROR_MESSAGE
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    return "cannot fetch an HLS playlist or segment over HTTPS"
