"""The checks of `doctor`. Each returns a description of its result, or raises an error that suggests a fix."""

import os
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from streamer.config import Config, SurveyConfig
from streamer.daemon.request_server import RequestServer
from streamer.daemon.settings import DaemonSettings, load_daemon_keys, read_web_token
from streamer.detection.detector import Detector
from streamer.errors import BackendError, ConfigError, InputError, StreamerError
from streamer.inspection.scale import estimate_scale
from streamer.inspection.width import MIN_WIDTH_PX
from streamer.messaging.publisher import Publisher
from streamer.pipeline.failures import describe_failure
from streamer.results.layout import STORE_FILE
from streamer.results.source_pass import SKIPPED_PREFIX
from streamer.sinks.cursor import CursorFile
from streamer.sinks.forwarder import create_receiver
from streamer.sinks.receiver import DeliveryError
from streamer.sinks.settings import SinkSettings
from streamer.sources.source import Frame, SkippedInput, Source, StreamStall
from streamer.store.reader import StoreReader
from streamer.store.store import Store
from streamer.web.server import create_listener

_MIN_FREE_BYTES = 1e9
_MAX_FRAMES_WITHOUT_TELEMETRY = 45


def run_checks(settings: DaemonSettings) -> dict[str, str | StreamerError]:
    """Return each check's result by label.

    They run concurrently, because an unreachable stream takes seconds. Files run sequentially, to bound the memory use.
    """
    config_checks = {"models": _check_models, "gpu": _check_gpu, "ports": _check_ports, "disk": _check_disk}
    thread_count = len(settings.sources) + len(settings.sinks) + len(config_checks)
    with ThreadPoolExecutor(thread_count) as pool, ThreadPoolExecutor(1) as file_pool:
        futures = {
            f"source {name}": (pool if source.live else file_pool).submit(
                _run_source_check, source, settings.surveys[name]
            )
            for name, source in settings.sources.items()
        }
        for sink in settings.sinks:
            futures[f"sink {sink.name}"] = pool.submit(_run_config_check, partial(_check_sink, sink), settings.config)
        for label, check in config_checks.items():
            futures[label] = pool.submit(_run_config_check, check, settings.config)
        return {label: future.result() for label, future in futures.items()}


def _run_config_check(check: Callable[[Config], str], config: Config) -> str | StreamerError:
    try:
        return check(config)
    except StreamerError as error:
        return error


def _run_source_check(source: Source, survey: SurveyConfig) -> str | StreamerError:
    try:
        return _check_source(source, survey)
    except SkippedInput as skipped:
        return SKIPPED_PREFIX + skipped.reason
    except Exception as error:  # noqa: BLE001 - The other checks must still be reported.
        return InputError(describe_failure(source.location, "reading", error))


def _check_source(source: Source, survey: SurveyConfig) -> str:
    frame, items = None, source.read(threading.Event())
    for item in items:
        if isinstance(item, StreamStall):
            if frame is None:
                advice = "check that the drone is sending, and the URL's host, port, path and password"
                raise InputError(f"{source.location}: {item.reason}; {advice}")
            break
        if isinstance(item, Frame):
            frame = item
            if frame.telemetry or frame.index >= _MAX_FRAMES_WITHOUT_TELEMETRY:
                break
    assert frame is not None
    width, height = frame.buffer.size_wh
    position_status = "with a position" if frame.telemetry and frame.telemetry.has_fix else "no position"
    summary = f"{width}×{height}, {position_status}"
    if not (scale := estimate_scale(survey, frame.telemetry, (width, height))):
        return f"{summary}, no scale, so no millimetres or grades (set a range and a focal length)"
    min_width_mm = MIN_WIDTH_PX * scale.mm_per_px
    return f"{summary}, {scale.mm_per_px:.2f} mm per pixel, minimum measurable width {min_width_mm:.2f} mm"


def _check_sink(sink: SinkSettings, config: Config) -> str:
    """Connect to the receiver without sending an event."""
    receiver, backlog_clause = create_receiver(sink), ""
    try:
        result = receiver.check_connection()
    except DeliveryError as error:
        raise ConfigError(f"{sink.location}: {error}; check that the receiver is running, and the sink's URL") from None
    finally:
        receiver.disconnect()
    if (cursor_file := CursorFile(Path(config.out), sink.name)).path.exists():
        with closing(StoreReader(Path(config.out))) as reader:
            last_seq = reader.read_last_seq() or 0
        if cursor := cursor_file.read_cursor(reader.id, last_seq):
            backlog_clause = f"; undelivered events: {cursor.count_backlog(last_seq) + len(cursor.rejected_seqs)}"
    return f"{sink.location}: {result}{backlog_clause}"


def _check_models(config: Config) -> str:
    with Detector(config.models, "cpu") as detector:
        return f"{config.models or 'the shipped models'}: loaded on {detector.backend.description}"


def _check_gpu(config: Config) -> str:
    if config.backend == "cpu":
        return 'not used, because backend is "cpu"'
    try:
        with Detector(config.models, "cuda") as detector:
            return f"{detector.backend.description} passed the parity check against the CPU"
    except BackendError as error:
        if config.backend == "cuda":
            raise
        return f"not used: {error}"


def _check_ports(config: Config) -> str:
    keys = load_daemon_keys(config)
    with closing(RequestServer(config.publish, keys)), closing(Publisher(config.publish, threading.Event(), keys=keys)):
        if config.metrics:
            create_listener(config.metrics, read_web_token(config)).close()
    metrics_clause = f", and {config.metrics}," if config.metrics else ""
    return f"{config.publish} and its request socket{metrics_clause} are free"


def _check_disk(config: Config) -> str:
    directory = Path(config.out).absolute()
    existing_ancestor = next(path for path in (directory, *directory.parents) if os.path.exists(path))  # noqa: PTH110
    try:
        TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        raise ConfigError(f"cannot write to {directory}: {error.strerror}; choose another --out") from None
    if (directory / STORE_FILE).exists():
        Store(directory).close()
    if (free_bytes := shutil.disk_usage(existing_ancestor).free) < _MIN_FREE_BYTES:
        raise ConfigError(f"{directory} has only {free_bytes / 1e6:.0f} MB free; free 1 GB, or choose another --out")
    return f"{directory} has {free_bytes / 1e9:.1f} GB free"
