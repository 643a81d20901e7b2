"""Publishes events to an MQTT broker with QoS 1."""

import secrets
import time
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from streamer.sinks.receiver import DeliveryError, FailureScope, Message, describe_network_error
from streamer.sinks.settings import SinkSettings

_PLAIN_PORT, _TLS_PORT = 1883, 8883
_KEEPALIVE_S = 120
"""The client sends no pings while it is idle, so this must exceed the time after which the forwarder disconnects."""
_POLL_INTERVAL_S = 0.5


class MqttReceiver:
    """Runs the network loop on the caller's thread, with one message in flight.

    It prefers MQTT 5, because a 3.1.1 broker acknowledges a message that its access rules discard.
    """

    def __init__(self, settings: SinkSettings) -> None:
        self._settings = settings
        self._client: Client | None = None
        self._reply: ReasonCode | None = None
        """The reason code of the broker's CONNACK, PUBACK or DISCONNECT packet."""

    def send_message(self, message: Message) -> None:
        client, self._reply = self._client or self._connect(), None
        client.publish(f"{self._settings.topic_prefix}/{message.type}/{message.source}", message.body, qos=1)
        if (reply := self._wait_for_reply(client, FailureScope.UNKNOWN)).is_failure:
            self.disconnect()
            is_event_error = reply in ("Not authorized", "Packet too large", "Payload format invalid")
            scope = FailureScope.EVENT if is_event_error else FailureScope.UNKNOWN
            raise DeliveryError(f"the broker refused the message: {reply}", scope)

    def check_connection(self) -> str:
        self._connect()
        return "the broker accepts the connection"

    def disconnect(self) -> None:
        client, self._client = self._client, None
        if client:
            client.disconnect()
            if socket := client.socket():  # It remains open if the DISCONNECT packet could not be written.
                with suppress(OSError):
                    socket.close()

    def _connect(self, protocol: MQTTProtocolVersion = MQTTProtocolVersion.MQTTv5) -> Client:
        settings, url = self._settings, self._settings.url
        client_id = f"crackstreamer{secrets.token_hex(5)}"  # Every broker accepts up to 23 letters and digits.
        client = Client(CallbackAPIVersion.VERSION2, client_id, protocol=protocol, reconnect_on_failure=False)
        client.connect_timeout = settings.config.timeout_s
        client.on_connect = client.on_publish = self._record_reply
        client.on_disconnect = self._record_disconnect_reply
        if url.username is not None:
            client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
        if settings.tls_context:
            client.tls_set_context(settings.tls_context)
        self._client, self._reply = client, None
        try:
            client.connect(
                settings.host, url.port or (_TLS_PORT if settings.tls_context else _PLAIN_PORT), _KEEPALIVE_S
            )
        except OSError as error:
            self.disconnect()
            raise DeliveryError(describe_network_error(error, client.connect_timeout), FailureScope.RECEIVER) from None
        if not (reply := self._wait_for_reply(client, FailureScope.RECEIVER)).is_failure:
            return client
        self.disconnect()
        if reply == "Unsupported protocol version" and protocol == MQTTProtocolVersion.MQTTv5:
            return self._connect(MQTTProtocolVersion.MQTTv311)
        raise DeliveryError(f"the broker refused the connection: {reply}", FailureScope.RECEIVER)

    def _wait_for_reply(self, client: Client, failure_scope: FailureScope) -> ReasonCode:
        timeout_s = self._settings.config.timeout_s
        deadline_s, status = time.monotonic() + timeout_s, MQTTErrorCode.MQTT_ERR_SUCCESS
        while self._reply is None and not status and time.monotonic() < deadline_s:
            status = client.loop(_POLL_INTERVAL_S)
        if self._reply is not None:
            return self._reply
        self.disconnect()
        cause = "the connection was closed" if status else f"no response within {timeout_s:g} s"
        if status and failure_scope is FailureScope.RECEIVER:
            cause += "; check the port, and whether the broker requires mqtts:// or a cert_file"
        raise DeliveryError(cause, failure_scope)

    def _record_reply(
        self, client: Client, userdata: Any, flags_or_id: Any, reason: ReasonCode, properties: Any
    ) -> None:
        self._reply = reason

    def _record_disconnect_reply(
        self, client: Client, userdata: Any, flags: Any, reason: ReasonCode, properties: Any
    ) -> None:
        if self._reply is None and flags.is_disconnect_packet_from_server and reason.is_failure:
            self._reply = reason
