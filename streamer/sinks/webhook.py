"""Posts events to an HTTP server, with the headers of the Standard Webhooks specification."""

import hmac
import time
from base64 import b64encode
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException, responses
from urllib.parse import SplitResult, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, ProxyError, SSLError

from streamer.addresses import is_loopback
from streamer.errors import ConfigError
from streamer.sinks.receiver import DeliveryError, FailureScope, Message, describe_network_error
from streamer.sinks.settings import SinkSettings

_REQUEST_ERRORS = (HTTPError, HTTPException, OSError, ValueError)
_MAX_REDIRECTS = 3
_MAX_RESPONSE_BYTES = 1 << 16
_SCOPES_BY_STATUS = {
    **dict.fromkeys((400, 409, 413, 422), FailureScope.EVENT),
    **dict.fromkeys((401, 407, 429, 503), FailureScope.RECEIVER),
}


class WebhookReceiver:
    def __init__(self, settings: SinkSettings) -> None:
        self._settings = settings
        self._url = _remove_credentials(settings.url)
        self._headers = {"Content-Type": "application/json", "User-Agent": "crack-streamer"}
        if settings.token:
            self._headers["Authorization"] = f"Bearer {settings.token}"
        elif settings.url.username is not None:
            self._headers["Authorization"] = _build_basic_credentials(settings.url)
        self._pool = _create_pool(settings)

    def send_message(self, message: Message) -> None:
        url, headers = self._url, self._headers | _build_message_headers(message, self._settings.signing_key)
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._send_request("POST", url, headers, message.body)
            if 200 <= response.status < 300:
                return
            if not (redirect_url := _find_same_origin_redirect(url, response)):
                break
            url = redirect_url
        raise _make_status_error(response)

    def check_connection(self) -> str:
        """A request for the webhook's own path could trigger its action, so this requests the server's root."""
        self._send_request("OPTIONS", f"{self._settings.location}/", {}, None)
        return "the server responds; only an event can test the path and the credentials"

    def disconnect(self) -> None:
        self._pool.clear()

    def _send_request(
        self, method: str, url: str, headers: dict[str, str], body: bytes | None
    ) -> urllib3.BaseHTTPResponse:
        timeout_s = self._settings.config.timeout_s
        try:
            response = self._pool.urlopen(
                method, url, body=body, headers=headers, redirect=False, preload_content=False, timeout=timeout_s
            )
        except _REQUEST_ERRORS as error:
            is_connection_error = isinstance(error, ConnectTimeoutError | ProxyError | SSLError)
            prefix = "the proxy failed: " if isinstance(error, ProxyError) else ""
            scope = FailureScope.RECEIVER if is_connection_error else FailureScope.UNKNOWN
            raise DeliveryError(prefix + describe_network_error(error, timeout_s), scope) from None
        _discard_body(response)
        return response


def _create_pool(settings: SinkSettings) -> urllib3.PoolManager:
    proxy_url = getproxies().get(settings.url.scheme)
    if not proxy_url or is_loopback(settings.host) or proxy_bypass(settings.host):
        return urllib3.PoolManager(ssl_context=settings.tls_context, retries=False)
    try:
        proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        headers = {"Proxy-Authorization": _build_basic_credentials(proxy)} if proxy.username else {}
        return urllib3.ProxyManager(
            _remove_credentials(proxy), proxy_headers=headers, ssl_context=settings.tls_context, retries=False
        )
    except _REQUEST_ERRORS:
        variable = f"{settings.url.scheme}_proxy"
        raise ConfigError(f"{settings.label}: {variable} must be an http:// or https:// URL") from None


def _remove_credentials(url: SplitResult) -> str:
    return url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()


def _build_basic_credentials(url: SplitResult) -> str:
    credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
    return f"Basic {b64encode(credentials).decode()}"


def _build_message_headers(message: Message, signing_key: bytes | None) -> dict[str, str]:
    timestamp = str(int(time.time()))
    headers = {"webhook-id": message.id, "webhook-timestamp": timestamp}
    if signing_key:
        digest = hmac.digest(signing_key, f"{message.id}.{timestamp}.".encode() + message.body, "sha256")
        headers["webhook-signature"] = f"v1,{b64encode(digest).decode()}"
    return headers


def _discard_body(response: urllib3.BaseHTTPResponse) -> None:
    """Keep the connection if two reads reach the end of the body, so that an endless body cannot block the sink."""
    with suppress(*_REQUEST_ERRORS):
        for _ in range(2):
            response.read1(_MAX_RESPONSE_BYTES, decode_content=False)
    response.close()
    response.release_conn()


def _find_same_origin_redirect(url: str, response: urllib3.BaseHTTPResponse) -> str | None:
    """Other statuses would turn the POST into a GET, and another origin must not receive the credentials."""
    if response.status in (HTTPStatus.TEMPORARY_REDIRECT, HTTPStatus.PERMANENT_REDIRECT):
        with suppress(ValueError):
            target = urljoin(url, response.headers.get("Location", ""))
            if urlsplit(target)[:2] == urlsplit(url)[:2]:
                return target
    return None


def _make_status_error(response: urllib3.BaseHTTPResponse) -> DeliveryError:
    status = response.status
    description = f"HTTP {status} {responses.get(status, '')}".rstrip()
    if 300 <= status < 400:
        return DeliveryError(f"{description}; set the sink's URL to the redirect's target", FailureScope.RECEIVER)
    retry_after_s = 0.0
    with suppress(HTTPError, OverflowError, ValueError):
        retry_after_s = urllib3.Retry().get_retry_after(response) or 0
    scope = FailureScope.RECEIVER if retry_after_s else _SCOPES_BY_STATUS.get(status, FailureScope.UNKNOWN)
    return DeliveryError(description, scope, retry_after_s)
