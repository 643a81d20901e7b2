"""The state of one physical crack across frames: its time range, its best view and its last reported size."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streamer.events import CrackEvent, CrackState, EndReason
from streamer.inspection.event_builder import BestView, CrackEventBuilder, EventWithEvidence
from streamer.inspection.evidence import compute_union_bbox
from streamer.inspection.features import DetectedFrame
from streamer.inspection.geometry import Points
from streamer.inspection.neighbours import TrackedCracks
from streamer.inspection.observations import Observation
from streamer.inspection.odometry import MotionEstimate
from streamer.inspection.scale import PixelScale
from streamer.inspection.settling import GradeSettling
from streamer.inspection.sustained_width import find_widest_nodes
from streamer.inspection.track_geometry import TrackGeometry
from streamer.sources.source import Frame

_BEST_VIEW_SCORE_RATIO = 1.1
"""A view replaces the best view only if its score is higher by this factor."""
_KNOWN_SCALE_WEIGHT = 4
"""Multiplies the score of a view with a known scale, so that it outranks a slightly sharper view without one."""
_REUSED_WEIGHT = 0.75
"""Multiplies the length of a reused outline in the score of a view, since it may be displaced by a few pixels."""
_OUT_OF_VIEW_TIMEOUT_S = 1.0
_UPDATE_INTERVAL_S = 1.0
_MAX_REPORTED_PX_PER_S = 8000
"""An event's size and cost are proportional to the crack's length, so a very large mesh has a longer interval."""
_MIN_LENGTH_CHANGE, _MIN_WIDTH_GROWTH = 0.03, 0.1
"""The relative changes that cause an `update` event. The number of events is thus logarithmic in a crack's length."""
_MIN_LENGTH_GROWTH_PX = 16
_EVIDENCE_INTERVAL_S = 5.0
_MIN_LENGTH_CHANGE_FOR_EVIDENCE = 0.25


class FrameStamp(NamedTuple):
    frame_index: int
    pts_s: float | None


@dataclass(eq=False)
class Track:
    number: int
    """The track's key in `Tracker` and `CrackMap`."""
    first_seen_s: float
    first_frame: FrameStamp
    last_frame: FrameStamp = field(default=FrameStamp(0, None))
    last_seen_s: float = 0
    frames_seen: int = 0
    best_view: BestView = field(default_factory=lambda: BestView(-1, None, None))
    """The view in the track's latest event, or in its first event if there has been none."""
    id: str | None = None
    """The id in the track's events. None while the track is tentative."""
    reserved_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    """Becomes `id` when the track is confirmed."""
    _candidate_view: BestView | None = None
    """A better view than `best_view`. It replaces that only occasionally, because each replacement stores a JPEG."""
    _widest_points: Points = field(default_factory=lambda: np.empty(0, complex))
    """The nodes of the widest sustained stretch, in the current frame. Empty if no width is resolved."""
    # These sizes are in pixels of the current frame.
    _widest_px: float = 0
    _reported_widest_px: float = 0
    _reported_length_px: float = 0
    _evidence_length_px: float = 0
    _last_report_s: float = 0
    _last_evidence_s: float = 0
    _is_out_of_view: bool = False
    _settling: GradeSettling = field(default_factory=GradeSettling)

    @property
    def is_confirmed(self) -> bool:
        return self.id is not None

    def apply_motion(self, estimate: MotionEstimate, zoom: float) -> None:
        """`zoom` is the change of the frame's scale. In an oblique view, it is not the zoom of `estimate`."""
        for view in filter(None, (self.best_view, self._candidate_view)):
            view.apply_motion(estimate, zoom)
        self._widest_points = estimate.transform(self._widest_points)
        self._widest_px *= zoom
        self._reported_widest_px *= zoom
        self._reported_length_px *= zoom
        self._evidence_length_px *= zoom

    def add_observations(
        self,
        detected_frame: DetectedFrame,
        observations: list[Observation],
        scale: PixelScale | None,
        now_s: float,
        tracked_cracks: TrackedCracks | None,
    ) -> None:
        self.mark_seen(detected_frame.frame, now_s)
        score = detected_frame.quality_score * sum(
            float(item.lengths_px @ np.where(detected_frame.select_searched_points(item.points), 1, _REUSED_WEIGHT))
            for item in observations
        )
        if scale:
            score *= _KNOWN_SCALE_WEIGHT
        bbox_xyxy = compute_union_bbox([crack for observation in observations for crack in observation.cracks])
        self._offer_view(BestView(score, scale, (detected_frame, observations), now_s, bbox_xyxy, tracked_cracks))

    def update_widest_stretch(
        self, changed_width_px: float, get_geometry: Callable[[], TrackGeometry], *, may_decrease: bool
    ) -> None:
        """`changed_width_px` is the largest width among the nodes that have just been measured."""
        if may_decrease or changed_width_px > (1 + _MIN_WIDTH_GROWTH) * self._widest_px:
            self._widest_px, self._widest_points = find_widest_nodes(get_geometry(), self._widest_px)

    def mark_seen(self, frame: Frame, now_s: float) -> None:
        # The last frame of a source is propagated and then searched.
        self.frames_seen += not self.frames_seen or now_s != self.last_seen_s or frame.index != self.last_frame[0]
        self.last_frame, self.last_seen_s, self._is_out_of_view = FrameStamp(frame.index, frame.pts_s), now_s, False

    def merge_history(self, other: "Track") -> None:
        if (other.first_seen_s, other.first_frame) < (self.first_seen_s, self.first_frame):
            self.first_seen_s, self.first_frame = other.first_seen_s, other.first_frame
        self.frames_seen = max(self.frames_seen, other.frames_seen)
        if other._widest_px > self._widest_px:
            self._widest_px, self._widest_points = other._widest_px, other._widest_points
        self._offer_view(other._candidate_view or other.best_view)

    def is_update_due(self, now_s: float) -> bool:
        """Return True every `_UPDATE_INTERVAL_S` while the crack is in view, once it has left, and when it settles."""
        if self._settling.is_measurement_due(now_s):
            return True
        interval_s = max(_UPDATE_INTERVAL_S, self._reported_length_px / _MAX_REPORTED_PX_PER_S)
        return not self._is_out_of_view and (
            now_s - self.last_seen_s > _OUT_OF_VIEW_TIMEOUT_S or now_s - self._last_report_s > interval_s
        )

    def report_changes(
        self, event_builder: CrackEventBuilder, geometry: TrackGeometry, now_s: float
    ) -> list[EventWithEvidence]:
        """Return an `update` event if the crack has grown, has a better view worth storing, or may have settled."""
        self._is_out_of_view, self._last_report_s = now_s - self.last_seen_s > _OUT_OF_VIEW_TIMEOUT_S, now_s
        length_px = float(geometry.lengths_px.sum())
        growth_px = length_px - self._reported_length_px
        # In view, a small decrease is not reported, so that a flickering branch does not cause an event each second.
        is_changed = (
            growth_px > max(_MIN_LENGTH_CHANGE * self._reported_length_px, _MIN_LENGTH_GROWTH_PX)
            or abs(growth_px)
            > self._reported_length_px
            * (_MIN_LENGTH_CHANGE if self._is_out_of_view else _MIN_LENGTH_CHANGE_FOR_EVIDENCE)
            or self._widest_px > (1 + _MIN_WIDTH_GROWTH) * self._reported_widest_px
        )
        if is_changed:
            self._settling.record_size_change(now_s)
        if self._is_evidence_due(length_px, now_s):
            self._promote_candidate_view()
        elif not is_changed and not self._settling.is_measurement_due(now_s):
            return []
        return [self.report_state(event_builder, geometry, "update", now_s)]

    def report_state(
        self,
        event_builder: CrackEventBuilder,
        geometry: TrackGeometry,
        state: CrackState,
        now_s: float,
        end_reason: EndReason | None = None,
        merged_into: str | None = None,
    ) -> EventWithEvidence:
        """Return an event with `state`. The first call assigns `id`, which confirms the track."""
        self.id = self.reserved_id
        if state == "end":
            self._promote_candidate_view()
        self._last_report_s, self._reported_length_px = now_s, float(geometry.lengths_px.sum())
        self._reported_widest_px = self._widest_px
        if self.best_view.pending_frame:
            self._last_evidence_s, self._evidence_length_px = now_s, self._reported_length_px
        result = event_builder.build_event(
            self.best_view,
            geometry,
            id=self.id,
            state=state,
            end_reason=end_reason,
            merged_into=merged_into,
            first_frame_index=self.first_frame.frame_index,
            first_pts_s=self.first_frame.pts_s,
            last_frame_index=self.last_frame.frame_index,
            last_pts_s=self.last_frame.pts_s,
            frames_seen=self.frames_seen,
        )
        assert isinstance(result.event, CrackEvent)
        self._settling.record_grade(result.event.severity, now_s)
        result.event.is_settled = self._settling.is_settled or state == "end"
        return result

    def _offer_view(self, view: BestView) -> None:
        """Keep `view` if it is better than the others. Showing the widest stretch takes precedence over the score."""
        current_view = self._candidate_view or self.best_view
        if self._rank_view(view, 1) <= self._rank_view(current_view, _BEST_VIEW_SCORE_RATIO):
            return
        if self.best_view.evidence_id and not view.evidence_id:
            self._candidate_view = view
        else:
            self.best_view, self._candidate_view = view, None

    def _rank_view(self, view: BestView, score_ratio: float) -> tuple[bool, float]:
        # Without a scale there is no grade, so such a view never takes precedence over one that has a scale.
        has_best_scale = bool(view.scale) or not (self._candidate_view or self.best_view).scale
        return has_best_scale and view.shows_stretch(self._widest_points), score_ratio * view.score

    def _is_evidence_due(self, length_px: float, now_s: float) -> bool:
        if not (view := self._candidate_view):
            return False
        if self._is_out_of_view or (view.scale and not self.best_view.scale):
            return True
        return now_s - self._last_evidence_s > _EVIDENCE_INTERVAL_S and (
            abs(length_px - self._evidence_length_px) > _MIN_LENGTH_CHANGE_FOR_EVIDENCE * self._evidence_length_px
            or not self.best_view.shows_stretch(self._widest_points)
        )

    def _promote_candidate_view(self) -> None:
        self.best_view, self._candidate_view = self._candidate_view or self.best_view, None
