"""Derives the store's records from the pipeline's outputs, and finds the time that a stream was not being read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import starmap

from streamer.events import CoverageEvent, CrackEvent, FrameEvent, StatusEvent
from streamer.inspection.coverage import FrameReference, build_coverage_event
from streamer.pipeline.output import PipelineOutput
from streamer.results.flight_path import FlightPathSampler, Waypoint
from streamer.results.sightings import SightingSampler
from streamer.store.store import (
    EventRecord,
    KeyframeRecord,
    LastFrameRecord,
    OpenGapRecord,
    StoreRecord,
    WaypointRecord,
)


@dataclass
class _PassState:
    is_stream: bool
    sighting_sampler: SightingSampler | None = None
    """Set for a video file, which is the only source whose frames a later pass can read again."""
    frame_before_downtime: Waypoint | None = None
    """For a stream, the last frame of its previous pass, until this pass has a frame."""
    flight_path_sampler: FlightPathSampler = field(default_factory=FlightPathSampler)
    open_gaps: list[CoverageEvent] = field(default_factory=list)


class PassRecorder:
    def __init__(self, read_last_stream_frame: Callable[[str], Waypoint | None]) -> None:
        self._read_last_stream_frame = read_last_stream_frame
        self._states: dict[str, _PassState] = {}
        self._unrecorded_frames: dict[str, Waypoint] = {}
        self._last_stream_frames: dict[str, Waypoint] = {}
        """The store may not have these yet when a reload restarts the source."""

    def find_unreported_gaps(self, output: PipelineOutput) -> list[CoverageEvent]:
        """Return the gaps that end before `output`, and that no inspector reports.

        A gap is still open at a change of state if its worker has died. A stream's first frame ends its downtime.
        """
        event, state = output.event, self._states.get(output.event.source)
        if not state:
            return []
        if isinstance(event, StatusEvent) and output.durable:
            gaps, state.open_gaps = state.open_gaps, []
            return gaps
        if not isinstance(event, FrameEvent) or not (start := state.frame_before_downtime):
            return []
        state.frame_before_downtime = None
        return [build_coverage_event(event.source, "stalled", _build_reference(start), _build_reference(event))]

    def build_records(self, output: PipelineOutput) -> Iterator[StoreRecord]:
        event = output.event
        if output.provenance:
            self._start_pass(output)
        if state := self._states.get(event.source):
            yield from (KeyframeRecord(event.source, image.keyframe, image.jpeg) for image in output.keyframes)
            if isinstance(event, FrameEvent):
                state.open_gaps = output.open_gaps
                yield from self._record_frame(event, state)
            elif isinstance(event, CoverageEvent):
                state.open_gaps = [gap for gap in state.open_gaps if gap.reason != event.reason]
            elif isinstance(event, StatusEvent) and output.durable:
                yield from self._record_state_change(event, state)
            elif isinstance(event, CrackEvent) and event.state == "end" and state.sighting_sampler:
                state.sighting_sampler.remove_crack(event.id)
        if output.is_final:
            self._states.pop(event.source, None)
        if output.durable:
            yield EventRecord(event, output.evidence, output.provenance, output.nodes)

    def pop_checkpoints(self) -> list[StoreRecord]:
        """Return the last frame and the open gaps of each source that has had a frame since the previous call."""
        frames, self._unrecorded_frames = self._unrecorded_frames, {}
        gap_records = [OpenGapRecord(gap) for source in frames for gap in self._states[source].open_gaps]
        return [*starmap(LastFrameRecord, frames.items()), *gap_records]

    def _start_pass(self, output: PipelineOutput) -> None:
        status, file = output.event, output.provenance and output.provenance.file
        is_stream = isinstance(status, StatusEvent) and status.is_stream
        sighting_sampler = SightingSampler() if file and not file.is_photo else None
        state = self._states[status.source] = _PassState(is_stream, sighting_sampler)
        if is_stream:
            last_frame = self._last_stream_frames.get(status.source)
            state.frame_before_downtime = last_frame or self._read_last_stream_frame(status.source)

    def _record_frame(self, frame: FrameEvent, state: _PassState) -> Iterator[StoreRecord]:
        self._unrecorded_frames[frame.source] = Waypoint.from_frame(frame)
        if state.is_stream:
            self._last_stream_frames[frame.source] = self._unrecorded_frames[frame.source]
        if waypoint := state.flight_path_sampler.observe_frame(frame):
            yield WaypointRecord(frame.source, waypoint)
        if state.sighting_sampler:
            yield from state.sighting_sampler.sample_frame(frame)

    def _record_state_change(self, status: StatusEvent, state: _PassState) -> Iterator[StoreRecord]:
        if waypoint := state.flight_path_sampler.pop_pending_waypoint():
            yield WaypointRecord(status.source, waypoint)
        state.flight_path_sampler = FlightPathSampler()
        if frame := self._unrecorded_frames.pop(status.source, None):
            yield LastFrameRecord(status.source, frame)


def _build_reference(frame: FrameEvent | Waypoint) -> FrameReference:
    return FrameReference(frame.frame_index, frame.pts_s, frame.captured_at, frame.position)
