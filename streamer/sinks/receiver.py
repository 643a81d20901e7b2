"""The interface of the webhook and MQTT clients, and their errors."""

import ssl
from enum import Enum, auto
from typing import NamedTuple, Protocol

from streamer.errors import OutputError


class Message(NamedTuple):
    id: str
    """Identical in every attempt to deliver one event."""
    type: str
    source: str
    body: bytes


class FailureScope(Enum):
    RECEIVER = auto()
    """No event can be delivered now."""
    EVENT = auto()
    """The receiver has rejected this event."""
    UNKNOWN = auto()
    """Either of those, as for HTTP status 500."""


class DeliveryError(OutputError):
    """The message never contains a URL's path, a credential or text from the receiver, which could repeat those."""

    def __init__(self, message: str, scope: FailureScope, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.scope, self.retry_after_s = scope, retry_after_s


class Receiver(Protocol):
    """One thread at a time uses a receiver. It connects when necessary, and raises `DeliveryError`."""

    def send_message(self, message: Message) -> None:
        """Return when the receiver has acknowledged `message`."""

    def check_connection(self) -> str:
        """Connect without sending an event, and describe what was verified."""

    def disconnect(self) -> None: ...


def describe_network_error(error: BaseException, timeout_s: float) -> str:
    """Describe the `OSError` that caused `error`. A library's own message may contain the URL."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"TLS failed: {cause.verify_message.rstrip('.')}; check the URL's host and ca_file"
        if isinstance(cause, ssl.SSLError):
            return f"TLS failed: {cause.reason or 'the connection was closed'}; check the port, and any cert_file"
        if isinstance(cause, TimeoutError):
            return f"no response within {timeout_s:g} s"
        if isinstance(cause, OSError):
            return cause.strerror or "the connection was closed"
        cause = cause.__cause__ or cause.__context__
    return f"invalid response ({type(error).__name__})"
