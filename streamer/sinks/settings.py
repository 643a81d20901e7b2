"""Validates a sink's URL, and loads its credentials and certificates.

Error messages never contain the URL, because its path and query may also hold credentials.
"""

import base64
import hashlib
import os
import re
import ssl
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import SplitResult, unquote, urlsplit

from streamer.addresses import is_loopback
from streamer.config import SinkConfig, insert_password, read_secret
from streamer.errors import ConfigError, InputError
from streamer.files import compute_sha256

type SinkKind = Literal["webhook", "mqtt"]

_SCHEMES: dict[SinkKind, tuple[str, str]] = {"webhook": ("http", "https"), "mqtt": ("mqtt", "mqtts")}
"""The plain and the TLS scheme of each kind."""
_SIGNING_KEY_PREFIX = "whsec_"
_MIN_SIGNING_KEY_BYTES = 16
_DEFAULT_TOPIC_PREFIX = "crack-streamer"
_MAX_URL_CHARACTERS = 16_000


@dataclass(frozen=True)
class SinkSettings:
    """Two instances are equal if a sink need not restart to change from one to the other."""

    name: str
    kind: SinkKind
    location: str
    """Only the scheme, host and port, which are safe to log."""
    config: SinkConfig = field(repr=False)
    url: SplitResult = field(repr=False)
    """Includes the password."""
    token: str | None = field(repr=False)
    signing_key: bytes | None = field(repr=False)
    certificate_digests: tuple[str, ...] = field(repr=False)
    """These change when a certificate is renewed under the same path."""
    tls_context: ssl.SSLContext | None = field(repr=False, compare=False)

    @property
    def label(self) -> str:
        return f"sink {self.name} ({self.location})"

    @property
    def topic_prefix(self) -> str:
        return _get_topic_prefix(self.url)

    @property
    def exposes_credentials(self) -> bool:
        """True if a password or token crosses a network without TLS."""
        return bool(self.url.password or self.token) and not self.tls_context and not is_loopback(self.host)

    @property
    def host(self) -> str:
        return self.url.hostname or ""


def load_sink_settings(configs: Iterable[SinkConfig]) -> tuple[SinkSettings, ...]:
    sinks = tuple(map(_load_sink, configs))
    for name, count in Counter(sink.name for sink in sinks).items():
        if count > 1:
            raise ConfigError(f"two sinks are named {name!r}; sinks with the same URL each require a `name`")
    return sinks


def _load_sink(config: SinkConfig) -> SinkSettings:
    template = _parse_url(config.url)
    kind = next(kind for kind, schemes in _SCHEMES.items() if template.scheme in schemes)
    server = template.netloc.rpartition("@")[2]
    # The name excludes the user and password, so that changing those keeps the cursor.
    digest = hashlib.sha256(template._replace(netloc=server).geturl().encode()).hexdigest()
    name, location = config.name or f"{kind}-{digest[:8]}", f"{template.scheme}://{server}"
    try:
        variable = f"CRACK_STREAMER_{kind.upper()}_PASSWORD"
        url = _parse_url(insert_password(config.url, config.password_file, config.password_env, variable))
        token = _read_credential("token", config.token_file, config.token_env)
        signing_key = _read_credential("signing_key", config.signing_key_file, config.signing_key_env)
        if kind == "mqtt":
            _validate_mqtt_sink(url, has_webhook_credentials=bool(token or signing_key))
        elif token and ("@" in url.netloc or not re.fullmatch(r"[!-~]+", token)):
            raise ConfigError("a token must be ASCII without spaces, and cannot be combined with a user in the URL")
        paths = filter(None, (config.ca_file, config.cert_file, config.key_file))
        digests = tuple(compute_sha256(Path(path)) for path in paths)
        is_encrypted = url.scheme == _SCHEMES[kind][1]
        if digests and not is_encrypted:
            raise ConfigError(f"ca_file and cert_file require a URL that starts with {_SCHEMES[kind][1]}://")
        tls_context = _create_tls_context(config) if is_encrypted else None
        key_bytes = _decode_signing_key(signing_key) if signing_key else None
    except (ConfigError, InputError) as error:
        raise ConfigError(f"sink {name} ({location}): {error}") from None
    return SinkSettings(name, kind, location, config, url, token, key_bytes, digests, tls_context)


def _parse_url(text: str) -> SplitResult:
    scheme, valid_schemes = text.partition("://")[0].lower(), [name for pair in _SCHEMES.values() for name in pair]
    if scheme not in valid_schemes:
        raise ConfigError(f"a sink's URL must start with {', '.join(f'{name}://' for name in valid_schemes)}")
    if len(text) > _MAX_URL_CHARACTERS:
        raise ConfigError(f"a sink's URL has {len(text)} characters; the limit is {_MAX_URL_CHARACTERS}")
    try:
        url = urlsplit(text)
        # In user:123/456@host, an unencoded password would be read as a port and a path.
        has_split_password = url.port is not None and text.count("@") > url.netloc.count("@")
        is_well_formed = url.port != 0 and not has_split_password and text.isprintable() and not url.fragment
        if is_well_formed and re.fullmatch(r"[a-z0-9_.:%-]+", (url.hostname or "").encode("idna").decode()):
            return url
    except ValueError:
        pass
    raise ConfigError(
        f"a sink's URL must have the form {scheme}://[user:password@]host[:port]/path,"
        " with / ? # and @ percent-encoded in the password and # and @ in the path"
    )


def _get_topic_prefix(url: SplitResult) -> str:
    return unquote(url.path.strip("/")) or _DEFAULT_TOPIC_PREFIX


def _validate_mqtt_sink(url: SplitResult, *, has_webhook_credentials: bool) -> None:
    if has_webhook_credentials:
        raise ConfigError("a token and a signing key are valid only for a webhook")
    prefix = _get_topic_prefix(url)
    if url.query or re.search(r"[+#]", prefix) or not prefix.isprintable():
        raise ConfigError("the path of an MQTT URL is a topic prefix, so it cannot contain +, # or a query")


def _read_credential(name: str, path: str | None, variable: str | None) -> str | None:
    if path:
        return read_secret(path)
    if variable and not os.environ.get(variable, "").strip():
        shown_name = f" {variable}" if re.fullmatch(r"[A-Z_]+\d*", variable) else ""  # It may be the secret itself.
        raise ConfigError(f"the environment variable{shown_name} in {name}_env is not set or is empty")
    return os.environ[variable].strip() if variable else None


def _decode_signing_key(text: str) -> bytes:
    """A key in the Standard Webhooks format is base64. Any other text is itself the key."""
    key = os.fsencode(text)
    if text.startswith(_SIGNING_KEY_PREFIX):
        encoded_key = text.removeprefix(_SIGNING_KEY_PREFIX).rstrip("=")
        try:
            key = base64.b64decode(encoded_key + "=" * (-len(encoded_key) % 4), validate=True)
        except ValueError:
            raise ConfigError(
                f"the signing key starts with {_SIGNING_KEY_PREFIX}, so the rest must be base64"
            ) from None
    if len(key) < _MIN_SIGNING_KEY_BYTES:
        raise ConfigError(f"the signing key must have at least {_MIN_SIGNING_KEY_BYTES} bytes")
    return key


def _create_tls_context(config: SinkConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
    except OSError:
        raise ConfigError(f"ca_file {config.ca_file} contains no certificate in PEM format") from None
    # Strict mode rejects a private CA without the keyUsage extension, which `openssl req -x509` omits by default.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    try:
        if config.cert_file:
            # Without a password argument, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(config.cert_file, config.key_file, password=b"")
    except OSError:
        raise ConfigError("cert_file and key_file must be a PEM certificate and its unencrypted key") from None
    return context
