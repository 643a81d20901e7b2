"""Reports coverage gaps: intervals in which frames were absent, or too poor to inspect."""

from dataclasses import dataclass
from datetime import datetime

from streamer.events import CoverageEvent, CoverageReason, Position
from streamer.inspection.clock import FrameTiming
from streamer.inspection.georeference import get_camera_position
from streamer.inspection.missing_frames import MissingFrameDetector, TimestampOffset
from streamer.sources.source import Frame

_MIN_GAP_DURATION_S = 0.09
"""A shorter gap is not reported, because the frames on either side of it show the same surface."""
_GAP_IDLE_TIMEOUT_S = 0.5
"""A gap is closed after this long without an affected frame."""
_MAX_GAP_DURATION_S = 10.0
"""A longer gap is reported in parts, so that the pilot can still fly that section again."""


@dataclass(frozen=True)
class FrameReference:
    frame_index: int | None = None
    pts_s: float | None = None
    captured_at: datetime | None = None
    position: Position | None = None


@dataclass
class _CoverageGap:
    start: FrameReference
    start_s: float
    end: FrameReference = FrameReference()
    end_s: float = 0
    frame_count: int = 0
    affected_duration_s: float = 0

    def is_expired(self, now_s: float) -> bool:
        return now_s > min(self.end_s + _GAP_IDLE_TIMEOUT_S, self.start_s + _MAX_GAP_DURATION_S)


class CoverageTracker:
    """Holds at most one open gap for each reason, and emits its event when it closes."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._open_gaps: dict[CoverageReason, _CoverageGap] = {}
        self._missing_frames = MissingFrameDetector[FrameReference]()
        self._last_frame = FrameReference()
        self._is_stalled = False

    def add_frame(
        self, frame: Frame, problems: list[CoverageReason], timing: FrameTiming, *, is_pts_contradicted: bool
    ) -> list[CoverageEvent]:
        """`is_pts_contradicted` is true if the image has moved much less than its time stamp implies."""
        previous = self._last_frame
        current = FrameReference(frame.index, frame.pts_s, frame.captured_at, get_camera_position(frame.telemetry))
        events = [build_coverage_event(self._source, "stalled", previous, current)] if self._is_stalled else []
        self._last_frame, self._is_stalled = current, False
        for problem in problems:
            # A photo or a damaged frame is reported even if only one frame is affected.
            duration_s = _MIN_GAP_DURATION_S if frame.is_photo or problem == "damaged" else timing.frame_interval_s
            self._extend_gap(problem, current, current, timing.time_s, 1, duration_s)
        if dropped_count := timing.dropped_count:
            duration_s = dropped_count * timing.frame_interval_s
            self._extend_gap("dropped", previous, current, timing.time_s, dropped_count, duration_s)
        offsets = self._missing_frames.add_frame(previous, current, timing, is_pts_contradicted=is_pts_contradicted)
        events += self._add_missing_frames(offsets)
        for reason, gap in list(self._open_gaps.items()):
            pending_s = self._missing_frames.oldest_pending_s if reason == "missing" else None
            if gap.is_expired(timing.time_s if pending_s is None else pending_s):
                events += self._close_gap(reason)
        return events

    def handle_stall(self) -> list[CoverageEvent]:
        """Close all gaps. The stall is reported when it ends, unless it began before the first frame."""
        self._is_stalled = self._last_frame.frame_index is not None
        return self._close_all_gaps()

    def handle_end(self, *, failed: bool) -> list[CoverageEvent]:
        events = self._close_all_gaps()
        if self._is_stalled or (failed and self._last_frame.frame_index is not None):
            reason: CoverageReason = "stalled" if self._is_stalled else "failed"
            events.append(build_coverage_event(self._source, reason, self._last_frame, FrameReference()))
        self._is_stalled = False
        return events

    def list_open_gaps(self) -> list[CoverageEvent]:
        """Return the events that the open gaps would have if they were closed now."""
        return [event for reason, gap in self._open_gaps.items() for event in self._build_events(reason, gap)]

    def _add_missing_frames(self, offsets: list[TimestampOffset[FrameReference]]) -> list[CoverageEvent]:
        events = []
        for offset in offsets:
            if (gap := self._open_gaps.get("missing")) and gap.is_expired(offset.timing.time_s):
                events += self._close_gap("missing")
            duration_s = offset.missing_count * offset.timing.frame_interval_s
            self._extend_gap(
                "missing", offset.start, offset.end, offset.timing.time_s, offset.missing_count, duration_s
            )
        return events

    def _extend_gap(
        self,
        reason: CoverageReason,
        start: FrameReference,
        end: FrameReference,
        time_s: float,
        frame_count: int,
        duration_s: float,
    ) -> None:
        gap = self._open_gaps.setdefault(reason, _CoverageGap(start, time_s))
        gap.end, gap.end_s = end, time_s
        gap.frame_count += frame_count
        gap.affected_duration_s += duration_s

    def _close_all_gaps(self) -> list[CoverageEvent]:
        events = self._add_missing_frames(self._missing_frames.flush_gaps())
        return events + [event for reason in list(self._open_gaps) for event in self._close_gap(reason)]

    def _close_gap(self, reason: CoverageReason) -> list[CoverageEvent]:
        return self._build_events(reason, self._open_gaps.pop(reason))

    def _build_events(self, reason: CoverageReason, gap: _CoverageGap) -> list[CoverageEvent]:
        if gap.affected_duration_s >= _MIN_GAP_DURATION_S:
            return [build_coverage_event(self._source, reason, gap.start, gap.end, gap.frame_count)]
        return []


def build_coverage_event(
    source: str, reason: CoverageReason, start: FrameReference, end: FrameReference, frame_count: int | None = None
) -> CoverageEvent:
    return CoverageEvent(
        source=source,
        reason=reason,
        frames=frame_count,
        from_frame_index=start.frame_index,
        to_frame_index=end.frame_index,
        from_pts_s=start.pts_s,
        to_pts_s=end.pts_s,
        from_captured_at=start.captured_at,
        to_captured_at=end.captured_at,
        position=start.position,
        to_position=end.position,
    )
