"""`streamer.iter_events`, which runs the pipeline in the caller's process, without a store or a daemon."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from streamer.api.arguments import StrPath, build_survey_options, convert_numbers, rename_flags_in_errors
from streamer.api.array_files import validate_frames
from streamer.api.findings import CrackView, ViewOrigin
from streamer.arrays import Array
from streamer.config import Config, resolve_config, resolve_survey
from streamer.detection.detector import Detector
from streamer.detection.selection import BackendName
from streamer.errors import ConfigError, InputError
from streamer.events import EVENT_TYPES, CrackEvent, Event, FrameEvent, StatusEvent
from streamer.inspection.evidence import Evidence
from streamer.pipeline.monitor import OutputMonitor
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.pipeline import Pipeline
from streamer.pipeline.session import SourceSpec
from streamer.sources.discovery import create_named_sources, require_readable_source
from streamer.sources.frame_sequence import FrameSequence
from streamer.sources.source import Source

log = logging.getLogger(__name__)


class EventIterator:
    """An iterator of one source's events. If you leave it before its end, close it or use it in a `with` block."""

    def __init__(self, events: Generator[Event, None, None], stop_event: threading.Event) -> None:
        self._events, self._stop_event = events, stop_event
        # The garbage collection at exit is too late to join the pipeline's threads.
        weakref.finalize(self, _close_idle_generator, events)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        return next(self._events)

    def stop(self) -> None:
        """Stop reading, from any thread. The iterator then yields each open crack's `end` event, and ends."""
        self._stop_event.set()

    def close(self) -> None:
        """Stop reading, and discard the remaining events."""
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def iter_events(
    source: StrPath | Iterable[Array],
    *,
    types: Iterable[str] = EVENT_TYPES,
    timeout_s: float | None = None,
    mm_per_px: float | None = None,
    range_m: float | None = None,
    focal_length_mm: float | None = None,
    field_of_view_deg: float | None = None,
    utc_offset: str | None = None,
    every_frame: bool = False,
    fps: float | None = None,
    config: StrPath | None = None,
    backend: BackendName | None = None,
    models: StrPath | None = None,
) -> EventIterator:
    """Return the events of a video, a photo, a stream's URL, or arrays at `fps`, as they occur. Nothing is stored.

    `types` selects among "frame", "crack", "coverage" and "status". Crack events are instances of `CrackView`. A file
    is read no faster than its events are consumed. A stream drops frames instead, and reconnects until it has been
    without a frame for `timeout_s`, which raises `TimeoutError`. A source that fails raises `InputError` after its last
    event. The other parameters are those of `analyze`.
    """
    selected_types = {types} if isinstance(types, str) else set(types)
    if unknown_types := sorted(selected_types - set(EVENT_TYPES)):
        raise ConfigError(f"unknown event type {unknown_types[0]!r}; the types are {', '.join(EVENT_TYPES)}")
    survey_options = build_survey_options(
        utc_offset,
        every_frame,
        mm_per_px=mm_per_px,
        range_m=range_m,
        focal_length_mm=focal_length_mm,
        field_of_view_deg=field_of_view_deg,
    )
    numbers = convert_numbers(fps=fps, timeout_s=timeout_s)
    with rename_flags_in_errors():
        resolved_config = resolve_config(Path(config) if config else None, backend=backend, models=models)
        name, frame_source = _create_source(source, numbers.get("fps"), resolved_config)
        survey = resolve_survey(resolved_config, name, **survey_options)
    require_readable_source([frame_source])
    spec, monitor = SourceSpec(name, frame_source, survey, include_outlines=True), OutputMonitor()
    monitor.surveys[name] = survey
    events = _generate_events(spec, resolved_config, monitor, selected_types, numbers.get("timeout_s"))
    return EventIterator(events, monitor.stop_event)


def _close_idle_generator(events: Generator[Event, None, None]) -> None:
    with suppress(ValueError):  # A daemon thread is still iterating.
        events.close()


def _create_source(source: StrPath | Iterable[Array], fps: float | None, config: Config) -> tuple[str, Source]:
    """A configured source with the same name, URL or path supplies the name, the credentials and the survey."""
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Iterable):
            raise InputError(f"source must be a path, a URL or an iterable of arrays, not {type(source).__name__}")
        if fps is None:
            raise ConfigError("source is not a path or a URL, so it must be an iterable of frames, which requires fps")
        return "frames", FrameSequence(validate_frames(source, fps), fps)
    if fps is not None:
        raise ConfigError("fps applies only to arrays; a video or stream has its own frame rate")
    target = os.fspath(source)
    matches = [
        entry
        for entry in config.sources
        if target == entry.name or os.path.realpath(target) == os.path.realpath(entry.url)
    ]
    return create_named_sources(matches[:1], [] if matches else [target]).popitem()


def _generate_events(
    spec: SourceSpec, config: Config, monitor: OutputMonitor, types: set[str], timeout_s: float | None
) -> Generator[Event, None, None]:
    evidence_by_crack_id: dict[str, Evidence] = {}
    path = getattr(spec.source, "path", None)
    with Detector(config.models, config.backend) as detector:
        pipeline = Pipeline(detector, monitor.stop_event)
        pipeline.add_sources([spec])
        with closing(pipeline.iter_outputs()) as outputs:
            for output in _stop_on_timeout(outputs, monitor.stop_event, timeout_s if spec.source.live else None):
                monitor.observe_output(output)
                event = output.event
                if isinstance(event, CrackEvent):
                    # Only the first event of each best view carries its evidence.
                    evidence = evidence_by_crack_id.pop(event.id, None)
                    if (evidence := output.evidence or evidence) and event.state != "end":
                        evidence_by_crack_id[event.id] = evidence
                    event = CrackView.from_event(event, ViewOrigin({event.evidence_id: evidence}.get, path))
                elif isinstance(event, StatusEvent) and event.state == "stalled" and output.durable:
                    log.warning("%s: stalled (%s)", event.source, event.reason)
                if event.type in types:
                    yield event
                if isinstance(event, StatusEvent) and (event.state == "failed" or output.is_skipped):
                    raise InputError(f"{event.location}: {str(event.reason).removeprefix(f'{event.location}: ')}")


def _stop_on_timeout(
    outputs: Iterator[PipelineOutput], stop_event: threading.Event, timeout_s: float | None
) -> Iterator[PipelineOutput]:
    """Raise `TimeoutError` after the last output if no frame arrived in time. Heartbeats drive the check."""
    waited_s, wait_start_s, error = 0.0, time.monotonic(), None
    for output in outputs:
        event = output.event
        waited_s = 0 if isinstance(event, FrameEvent) else waited_s + time.monotonic() - wait_start_s
        if timeout_s is not None and waited_s > timeout_s and isinstance(event, StatusEvent) and not output.is_final:
            error = error or TimeoutError(
                f"{event.location}: no frame within {timeout_s} s ({event.reason or event.state})"
            )
            stop_event.set()
        yield output
        wait_start_s = time.monotonic()  # The consumer's own time does not count.
    if error:
        raise error
