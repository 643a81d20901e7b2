"""`crack-streamer dashboard`"""

import logging
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from streamer.cli.options import DaemonKeyOption, KeyOption
from streamer.config import Config
from streamer.errors import ConfigError, StoreInUseError
from streamer.events import DEFAULT_ENDPOINT

log = logging.getLogger(__name__)

DEFAULT_PORT = 8556
PortOption = Annotated[int, typer.Option("--port", min=1, max=65535, help="HTTP port of the dashboard.")]
TokenOption = Annotated[
    Path | None,
    typer.Option("--token-file", metavar="FILE", help="File with the access token for the dashboard and the metrics."),
]


def serve_dashboard(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ENDPOINT|DIR",
            help=f"Daemon endpoints, or output directories of finished runs.  [default: {DEFAULT_ENDPOINT}]",
        ),
    ] = None,
    port: PortOption = DEFAULT_PORT,
    host: Annotated[
        str, typer.Option("--host", help="Address to listen on. A non-loopback address requires --token-file.")
    ] = "127.0.0.1",
    token_path: Annotated[
        Path | None,
        typer.Option(
            "--token-file", metavar="FILE", help="File with the access token. Open /?token=TOKEN once in each browser."
        ),
    ] = None,
    key_path: KeyOption = None,
    daemon_key_path: DaemonKeyOption = None,
    until_stdin_closes: Annotated[bool, typer.Option("--until-stdin-closes", hidden=True)] = False,
) -> None:
    """Serve a web page for watching daemons and reviewing findings."""
    from streamer.config import read_secret
    from streamer.messaging.subscriber import load_client_keys
    from streamer.web.daemon_client import DaemonClient
    from streamer.web.routes import create_app
    from streamer.web.server import WebServer
    from streamer.web.view_state import ViewState

    stop_event, view_state, keys = threading.Event(), ViewState(), load_client_keys(key_path, daemon_key_path)
    token = read_secret(str(token_path)) if token_path else None
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    with ExitStack() as resources:
        clients = []
        for index, target in enumerate(dict.fromkeys(targets or [DEFAULT_ENDPOINT])):
            if "://" in target:
                client = DaemonClient(index, target, target, keys, view_state)
            else:
                endpoint = _serve_store(Path(target), stop_event, resources)
                client = DaemonClient(index, target, endpoint, None, view_state)
            clients.append(resources.enter_context(closing(client)))
        resources.enter_context(closing(WebServer(create_app(view_state, clients), address, token)))
        resources.callback(view_state.close)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        if until_stdin_closes:
            threading.Thread(target=_stop_when_stdin_closes, args=(stop_event,), daemon=True).start()
        else:
            log.info("the dashboard is at http://%s/", address)
        stop_event.wait()


def _stop_when_stdin_closes(stop_event: threading.Event) -> None:
    os.read(0, 1)
    stop_event.set()


def _serve_store(directory: Path, stop_event: threading.Event, resources: ExitStack) -> str:
    """Serve the store in `directory` from a daemon without sources, and return that daemon's endpoint.

    The endpoint is in-process, because a port would let other processes read and review without the token.
    """
    from streamer.daemon.service import Daemon
    from streamer.daemon.settings import DaemonSettings
    from streamer.messaging.sockets import create_in_process_endpoint
    from streamer.store.reader import StoreReader

    StoreReader(directory).close()
    settings = DaemonSettings(Config(out=str(directory), publish=create_in_process_endpoint()), {}, {})
    try:
        return resources.enter_context(closing(Daemon(settings, stop_event, paced=False))).publisher.endpoint
    except StoreInUseError:
        raise ConfigError(
            f"{directory} is in use by another crack-streamer process; to monitor a running daemon, pass its endpoint"
        ) from None


@contextmanager
def start_dashboard_process(config: Config, port: int) -> Iterator[None]:
    """Run the dashboard in a child process, so that it does not contend with the pipeline for the GIL."""
    from streamer.daemon.settings import read_web_token
    from streamer.web.server import create_listener

    create_listener(f"127.0.0.1:{port}", read_web_token(config)).close()
    endpoint = re.sub(r"//(\*|0\.0\.0\.0):", "//127.0.0.1:", config.publish).replace("[::]", "[::1]")
    command = [sys.executable, "-m", "streamer", "dashboard", endpoint, "--port", str(port), "--until-stdin-closes"]
    if config.curve:
        command += ["--key", config.curve.secret_key, "--daemon-key", config.curve.secret_key]
    if config.token_file:
        command += ["--token-file", config.token_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        log.info("the dashboard is at http://127.0.0.1:%d/", port)
        try:
            yield
        finally:
            process.kill()
