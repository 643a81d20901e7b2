"""The daemon behind `run`: a pipeline, an event writer, the ZeroMQ sockets, sinks, health checks and reloading."""

import logging
import shutil
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from streamer.config import ReportConfig
from streamer.cpu_count import get_cpu_count
from streamer.daemon.health import HealthMonitor
from streamer.daemon.pipelines import open_pipeline
from streamer.daemon.request_server import RequestServer
from streamer.daemon.settings import DaemonSettings, load_daemon_keys, read_web_token
from streamer.errors import StreamerError
from streamer.events import StatusEvent
from streamer.messaging.publisher import Publisher
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.pipeline import Pipeline
from streamer.pipeline.returning_cracks import ReturningCrackMatcher
from streamer.pipeline.session import SourceSpec
from streamer.pipeline.worker_pool import WorkerPool
from streamer.pipeline.writer import EventWriter
from streamer.sinks.group import SinkGroup
from streamer.sources.decoder_options import DecoderOptions
from streamer.sources.discovery import apply_decoder_options
from streamer.store.store import Store

log = logging.getLogger(__name__)

_RELOADABLE_KEYS = ("sources", "survey", "sinks", "log_format", "hardware_decoding", "report")
_QUEUED_OUTPUTS_PER_STREAM = 16
"""A slow commit then blocks no stream for half a second."""
_RELOAD_POLL_INTERVAL_S = 0.2
_MAX_KEYFRAME_BUDGET_MB, _MAX_KEYFRAME_DISK_FRACTION = 10_000, 0.25

type OutputObserver = Callable[[PipelineOutput], None]


class Daemon:
    """The constructor binds the ports and locks the store, so that a conflict is reported before the models load."""

    def __init__(
        self, settings: DaemonSettings, stop_event: threading.Event, *, paced: bool, real_time: bool = False
    ) -> None:
        self.reload_event = threading.Event()
        self._settings, self._stop_event, self._health = settings, stop_event, HealthMonitor()
        self._is_real_time = real_time
        self._observers: list[OutputObserver] = []
        config, keys = settings.config, load_daemon_keys(settings.config)
        with ExitStack() as resources:
            # The request server closes last, because the final events may make a subscriber request a replay.
            request_server = resources.enter_context(closing(RequestServer(config.publish, keys)))
            self.publisher = resources.enter_context(
                closing(Publisher(config.publish, stop_event, keys=keys, paced=paced))
            )
            if config.metrics:
                from streamer.daemon.metrics import Metrics  # These two imports take 0.2 s.
                from streamer.web.server import WebServer

                metrics = Metrics(self._health)
                self._observers.append(metrics.observe_output)
                resources.enter_context(closing(WebServer(metrics.app, config.metrics, read_web_token(config))))
            directory = Path(config.out)
            store = resources.enter_context(closing(Store(directory, budget_mb=config.disk_budget_mb, fsync=True)))
            if not config.disk_budget_mb:
                store.stream_keyframe_budget_mb = _choose_keyframe_budget_mb(store.path)
            _save_report_settings(config.report, directory)
            self._store_id, self._store_directory = store.id, directory
            self.sinks = resources.enter_context(closing(SinkGroup(directory, store.id, store.last_seq or 0)))
            self.sinks.apply_settings(settings.sinks)
            self._health.get_sink_statuses = self.sinks.get_statuses
            self._crack_matcher = resources.enter_context(closing(ReturningCrackMatcher(directory)))
            queue_size = _QUEUED_OUTPUTS_PER_STREAM * max(settings.stream_count, 1)
            self._writer = resources.enter_context(
                closing(EventWriter(store, retry_failed_commits=True, queue_size=queue_size))
            )
            self._health.get_store_error = lambda: self._writer.store_error
            self._writer.add_sink(self._publish_output)
            self._writer.add_sink(self._crack_matcher.observe_output)
            request_server.start_serving(directory, self._writer.write_records)
            self._resources = resources.pop_all()

    def wait_for_subscribers(self, count: int) -> None:
        self._writer.run_on_writer_thread(partial(self.publisher.wait_for_subscribers, count))

    def open_pipeline(self) -> AbstractContextManager[Pipeline | WorkerPool]:
        """Load the models, in this process or in the workers."""
        return open_pipeline(self._settings, self._store_id, self._stop_event)

    def run_pipeline(
        self,
        pipeline: Pipeline | WorkerPool,
        read_settings: Callable[[], DaemonSettings],
        observe_output: OutputObserver,
    ) -> None:
        """Run until every source has ended or `stop_event` is set. `read_settings` is called for each reload."""
        if isinstance(pipeline, WorkerPool):
            self._health.worker_pool = pipeline
        self.sinks.warn_about_unused_cursors()
        self._writer.end_interrupted_run()
        self._start_sources(pipeline, self._settings.sources)
        with closing(pipeline.iter_outputs(self._health.observe_heartbeat)) as outputs:
            for output in chain.from_iterable(map(self._crack_matcher.mark_output, outputs)):
                self._writer.submit_output(output)
                if isinstance(output.event, StatusEvent):
                    self._health.observe_status(output.event)
                for observe in (observe_output, *self._observers):
                    observe(output)
                pipeline.previews.is_enabled = self.publisher.has_preview_subscribers
                if self.reload_event.is_set() and not self._stop_event.is_set():
                    self._reload_settings(pipeline, read_settings)
        self._writer.finish_run()
        self._health.observe_pipeline_end()

    def wait_until_stopped(self, read_settings: Callable[[], DaemonSettings]) -> None:
        """Call this after `run_pipeline`. A reload then applies to all settings except the sources."""
        while not self._stop_event.wait(_RELOAD_POLL_INTERVAL_S):
            if self.reload_event.is_set() and self._reload_outputs(read_settings):
                log.info("reloaded; no source is started, because all have ended")

    def build_systemd_report(self) -> list[str]:
        """Return a STATUS assignment, and a watchdog ping unless something hangs. Any thread may call this."""
        live_count = sum(source.status.state == "live" for source in self._health.sources.values())
        summary = "; ".join(self._health.find_problems())
        status = f"STATUS={summary or f'{live_count} of {len(self._settings.sources)} sources live'}"
        return [status] if self._health.find_hangs() else [status, "WATCHDOG=1"]

    def close(self) -> None:
        self._resources.close()

    def _start_sources(self, pipeline: Pipeline | WorkerPool, names: Iterable[str]) -> None:
        settings, stream_count = self._settings, self._settings.stream_count
        file_count = len(settings.sources) - stream_count
        max_file_count = pipeline.get_file_worker_count(stream_count) if isinstance(pipeline, WorkerPool) else 1
        pipeline.previews.source_count = max(stream_count + min(file_count, max_file_count), 1)
        cpu_count, specs = get_cpu_count() / pipeline.previews.source_count, []
        for name in names:
            options = DecoderOptions(settings.uses_hardware_decoding(name), cpu_count)
            source = apply_decoder_options(settings.sources[name], options)
            specs.append(SourceSpec(name, source, settings.surveys[name], is_real_time=self._is_real_time))
        pipeline.add_sources([spec for spec in specs if spec.source.live])
        if file_specs := [spec for spec in specs if not spec.source.live]:
            identify = self._writer.register_files(file_specs)
            pipeline.add_sources([replace(spec, identify=identify) for spec in file_specs])

    def _publish_output(self, output: PipelineOutput) -> None:
        if output.event.seq:
            self.sinks.observe_seq(output.event.seq)
        attachments = [output.preview_jpeg] if output.preview_jpeg else []
        self.publisher.publish_event(output.event, *attachments, encoded_event=output.encoded_event)

    def _reload_outputs(self, read_settings: Callable[[], DaemonSettings]) -> DaemonSettings | None:
        """Apply the new settings of the report and the sinks. Return None, and change nothing, if any is invalid."""
        self.reload_event.clear()
        try:
            settings = read_settings()
            _save_report_settings(settings.config.report, self._store_directory)
        except StreamerError as error:
            log.error("nothing was reloaded: %s", error)
            return None
        try:
            self.sinks.apply_settings(settings.sinks)
        except StreamerError as error:
            log.error("not every sink was started: %s", error)
        return settings

    def _reload_settings(self, pipeline: Pipeline | WorkerPool, read_settings: Callable[[], DaemonSettings]) -> None:
        old, new = self._settings, self._reload_outputs(read_settings)
        if not new:
            return
        ended_names, started_names = old.find_changed_sources(new), new.find_changed_sources(old)
        started_names += sorted((self._health.pop_failed_streams() & new.sources.keys()).difference(started_names))
        pipeline.remove_sources(set(ended_names))
        self._settings = new
        self._start_sources(pipeline, started_names)
        log.info("reloaded: ended %s; started %s", ", ".join(ended_names) or "none", ", ".join(started_names) or "none")
        for key in old.config.__struct_fields__:
            if key not in _RELOADABLE_KEYS and getattr(old.config, key) != getattr(new.config, key):
                log.warning("the new %s takes effect only after a restart", key)


def _choose_keyframe_budget_mb(store_path: Path) -> float:
    """The store's own size counts as available, so that the budget does not shrink with each restart."""
    available_mb = (shutil.disk_usage(store_path).free + store_path.stat().st_size) / 1e6
    return min(_MAX_KEYFRAME_BUDGET_MB, _MAX_KEYFRAME_DISK_FRACTION * available_mb)


def _save_report_settings(config: ReportConfig, directory: Path) -> None:
    if config != ReportConfig():
        from streamer.exports.report_settings import ReportSettings

        ReportSettings.from_config(config).save(directory)
