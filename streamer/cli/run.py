"""`crack-streamer run`"""

import logging
import shlex
import signal
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from msgspec.structs import replace

from streamer.cli.dashboard import DEFAULT_PORT, PortOption, TokenOption, start_dashboard_process
from streamer.cli.logs import set_log_format
from streamer.cli.option_groups import expand_option_groups
from streamer.cli.options import (
    EXIT_INPUT_FAILED,
    BackendOption,
    ConfigOption,
    MetricsOption,
    ModelsOption,
    PublishOption,
    SourcesArgument,
    StoreDirectoryOption,
    SurveyOptions,
)
from streamer.cli.sink_options import RuleOptions, SinkOptions
from streamer.config import Config, resolve_config
from streamer.errors import ConfigError
from streamer.events import StatusEvent
from streamer.plurals import format_count

if TYPE_CHECKING:
    from streamer.pipeline.output import PipelineOutput

log = logging.getLogger(__name__)

_DASHBOARD_SUBSCRIBER_COUNT = 2
"""The dashboard has one socket for events and one for previews. Neither counts towards --wait-for-subscribers."""


@expand_option_groups
def run_daemon(
    targets: SourcesArgument = None,
    *,
    config_path: ConfigOption = None,
    output_directory: StoreDirectoryOption = None,
    publish_endpoint: PublishOption = None,
    subscriber_count: Annotated[
        int,
        typer.Option(
            "--wait-for-subscribers",
            metavar="N",
            min=0,
            help="Wait for N subscribers before starting."
            " If all sources are files, they are then read no faster than the slowest subscriber.",
        ),
    ] = 0,
    is_real_time: Annotated[
        bool, typer.Option("--real-time", help="Read video files no faster than their recorded frame rate.")
    ] = False,
    show_dashboard: Annotated[
        bool,
        typer.Option(
            "--dashboard", help="Also serve the dashboard. It keeps running after the last file, until Ctrl-C."
        ),
    ] = False,
    port: PortOption = DEFAULT_PORT,
    metrics_address: MetricsOption = None,
    token_path: TokenOption = None,
    log_format: Annotated[
        Literal["plain", "json"] | None,
        typer.Option("--log-format", help="Format of the log on stderr.  [default: plain]"),
    ] = None,
    survey_options: SurveyOptions,
    backend: BackendOption = None,
    model_directory: ModelsOption = None,
    worker_count: Annotated[
        int | None,
        typer.Option(
            "--workers",
            metavar="N",
            min=0,
            max=1024,
            help="Spread the sources over N worker processes. With 0, analyse them in this process."
            "  [default: the number of cores minus 1, or 0 on two cores]",
        ),
    ] = None,
    sink_options: SinkOptions,
    rule_options: RuleOptions,
) -> None:
    """Start the daemon, which publishes cracks as events.

    It detects cracks in any number of streams and files, and publishes the events over ZeroMQ.
    """
    from streamer.cli.run_monitor import RunMonitor
    from streamer.daemon.service import Daemon
    from streamer.daemon.settings import DaemonSettings, add_dashboard_keys
    from streamer.daemon.systemd import report_to_systemd
    from streamer.sources.discovery import require_readable_source

    monitor = RunMonitor()
    rules = rule_options.build_rules()

    def read_settings() -> DaemonSettings:
        config = resolve_config(
            config_path,
            out=output_directory,
            publish=publish_endpoint,
            metrics=metrics_address,
            log_format=log_format,
            backend=backend,
            models=model_directory,
            token_file=token_path,
        )
        if worker_count is not None:
            config = replace(config, workers=worker_count)
        if not monitor.surveys:  # At the start, even an error in the other settings is logged in this format.
            set_log_format(config.log_format)
        config = sink_options.add_sinks(config, rules)
        settings = DaemonSettings.from_config(
            add_dashboard_keys(config) if show_dashboard else config,
            targets or [],
            **asdict(survey_options),
        )
        if not settings.sources:
            raise ConfigError("no source: pass a file, a stream's URL, or a --config that lists sources")
        set_log_format(config.log_format)
        monitor.surveys |= settings.surveys
        return settings

    def observe_output(output: "PipelineOutput") -> None:
        monitor.observe_output(output)
        if output.durable and isinstance(output.event, StatusEvent) and not output.is_skipped:
            _log_state_change(output.event)

    set_log_format(log_format)
    settings = read_settings()
    require_readable_source(settings.sources.values())
    has_streams = settings.stream_count > 0
    is_paced = subscriber_count > 0 and not has_streams
    with (
        closing(Daemon(settings, monitor.stop_event, paced=is_paced, real_time=is_real_time)) as daemon,
        ExitStack() as resources,
    ):
        _log_zeromq_access(settings.config, daemon.publisher.endpoint)
        if show_dashboard:
            resources.enter_context(start_dashboard_process(settings.config, port))
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: daemon.reload_event.set())
        with daemon.open_pipeline() as pipeline:
            monitor.install_signal_handlers()
            wait_clause = f"; waiting for {format_count(subscriber_count, 'subscriber')}" if subscriber_count else ""
            log.info("publishing on %s%s", daemon.publisher.endpoint, wait_clause)
            resources.enter_context(report_to_systemd(daemon.build_systemd_report))
            dashboard_subscriber_count = _DASHBOARD_SUBSCRIBER_COUNT if show_dashboard and subscriber_count else 0
            daemon.wait_for_subscribers(subscriber_count + dashboard_subscriber_count)
            daemon.run_pipeline(pipeline, read_settings, observe_output)
        if show_dashboard and not monitor.stop_event.is_set():
            log.info("done; the dashboard stays open for review until Ctrl-C")
            daemon.wait_until_stopped(read_settings)
        # A signal is the normal end of a stream, whose next run delivers the backlog.
        expects_restart = monitor.stop_event.is_set() and has_streams
        daemon.sinks.flush_events(monitor.stop_event)
        log_level = logging.WARNING if expects_restart else logging.ERROR
        has_backlog = daemon.sinks.report_undelivered_events(log_level, ignore_earlier_rejections=True)
    if monitor.failure_count or (has_backlog and not expects_restart):
        raise typer.Exit(EXIT_INPUT_FAILED)


def _log_zeromq_access(config: Config, endpoint: str) -> None:
    if config.curve and not config.curve.allowed_clients:
        key_path = shlex.quote(config.curve.secret_key)
        log.info("the dashboard has a token, so subscribers require --key %s --daemon-key %s", key_path, key_path)
    elif config.token_file and not config.curve:
        log.warning(
            "token_file protects only HTTP; any local process can read and review findings through %s and its"
            " request socket; set [curve] in the config to restrict those",
            endpoint,
        )


def _log_state_change(status: StatusEvent) -> None:
    if status.state == "ended":
        frame_count = format_count(status.frames_analysed, "frame")
        log.info("%s: ended; %s analysed, %d dropped", status.source, frame_count, status.frames_dropped)
    elif status.state == "stalled":
        log.warning("%s: stalled (%s)", status.source, status.reason)
    elif status.state == "live":
        log.info("%s: live", status.source)
