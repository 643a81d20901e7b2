"""Builds crack events from a track's best view and geometry."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from streamer.config import SurveyConfig
from streamer.detection.detections import Crack
from streamer.events import Box, CoverageEvent, CrackEvent
from streamer.inspection.evidence import Evidence, compute_union_bbox
from streamer.inspection.features import DetectedFrame
from streamer.inspection.geometry import Points, SimilarityTransform, convert_to_polylines, is_inside_box
from streamer.inspection.georeference import compute_crack_position
from streamer.inspection.measurements import CrackMeasurer
from streamer.inspection.neighbours import TrackedCracks
from streamer.inspection.observations import Observation
from streamer.inspection.odometry import MotionEstimate
from streamer.inspection.scale import PixelScale
from streamer.inspection.size_fields import EventFields, build_size_fields
from streamer.inspection.sustained_width import find_widest_nodes
from streamer.inspection.track_geometry import TrackGeometry
from streamer.sources.source import FrameBuffer

_MIN_VISIBLE_NODE_COUNT = 4
_ZERO_SIZE_FIELDS: EventFields = {"orientation_deg": 0, "length_px": 0, "length_uncertainty_px": 0}
"""For a track without nodes, all of whose samples are counted by the nodes of another track."""


class ClassifierInput(NamedTuple):
    """The best view of a crack, from which the caller fills in the event's `crack_type`."""

    cracks: list[Crack]
    buffer: FrameBuffer
    context_box: Box
    """A square around the cracks, for classifiers that read pixels. It may extend beyond the frame."""


class EventWithEvidence(NamedTuple):
    event: CrackEvent | CoverageEvent
    evidence: Evidence | None = None
    """Set on the first event that has its `evidence_id`."""
    classifier_input: ClassifierInput | None = None
    """Set together with `evidence`."""
    nodes: bytes | None = None
    """The whole crack's geometry, as an array of `STORED_NODE_DTYPE`. It is empty for a merged crack."""


@dataclass(eq=False)
class BestView:
    """The frame that shows a track best so far.

    Most best views are soon replaced, so `evidence_id` and `event_fields` are set only when an event needs them.
    """

    score: float
    scale: PixelScale | None
    pending_frame: tuple[DetectedFrame, list[Observation]] | None
    """The frame and the track's observations in it. The first event sets this to None, which releases the frame."""
    time_s: float = 0
    bbox_xyxy: Box = (0, 0, 0, 0)
    """The bounding box of the track's cracks in this view, clipped to the evidence once that exists."""
    tracked_cracks: TrackedCracks | None = None
    """All cracks in `pending_frame`."""
    zoom: float = 1
    """Converts sizes from this view to the current frame."""
    to_current_frame: SimilarityTransform = field(default_factory=SimilarityTransform)
    """Converts positions. Unlike `zoom`, it includes loop closures and the zoom that is due to an oblique view."""
    evidence_id: str | None = None
    event_fields: EventFields = field(default_factory=dict)
    size_fields: EventFields = field(default_factory=dict)
    measured_revision: tuple[int, int] | None = None
    """The `TrackGeometry.revision` that `size_fields` describe."""

    def apply_motion(self, estimate: MotionEstimate, zoom: float) -> None:
        self.zoom *= zoom
        self.to_current_frame = estimate.transform @ self.to_current_frame
        if (loop_closure := estimate.loop_closure) and self.time_s < loop_closure.cutoff_s:
            self.to_current_frame = loop_closure.correction @ self.to_current_frame

    def shows_stretch(self, points: Points) -> bool:
        """Return whether the evidence contains enough of `points`, which are nodes in the current frame."""
        is_visible = is_inside_box(self.to_current_frame.inverse(points), self.bbox_xyxy)
        return bool(is_visible.sum() >= min(len(points), _MIN_VISIBLE_NODE_COUNT))


@dataclass(frozen=True)
class CrackEventBuilder:
    source: str
    survey: SurveyConfig

    def build_event(self, best_view: BestView, geometry: TrackGeometry, **track_fields: Any) -> EventWithEvidence:
        """Return the event, with evidence if it is the first event for `best_view`."""
        evidence = classifier_input = None
        if best_view.pending_frame:
            detected_frame, observations = best_view.pending_frame
            cracks = [crack for observation in observations for crack in observation.cracks]
            evidence = Evidence.from_frame(detected_frame.frame, cracks, lambda: find_widest_nodes(geometry)[1])
            if tracked_cracks := best_view.tracked_cracks:
                evidence = replace(evidence, neighbours=tracked_cracks.trace_neighbours(evidence.bbox_xyxy, cracks))
            best_view.bbox_xyxy = evidence.clip_box(best_view.bbox_xyxy)
            context_box = _expand_to_square(evidence.clip_box(compute_union_bbox(cracks)))
            classifier_input = ClassifierInput(cracks, detected_frame.frame.buffer, context_box)
            best_view.pending_frame, best_view.tracked_cracks, best_view.evidence_id = None, None, evidence.id
            best_view.event_fields = _build_view_fields(detected_frame, observations, cracks, best_view.scale)
        assert best_view.evidence_id is not None
        scale, size_wh = best_view.scale, best_view.event_fields["size_wh"]
        geometry = geometry.transform_nodes(best_view.to_current_frame.inverse, 1 / best_view.zoom)
        if len(geometry.points) and (not geometry.revision or geometry.revision != best_view.measured_revision):
            measurer = CrackMeasurer(geometry, scale, size_wh)
            best_view.size_fields = build_size_fields(measurer, self.survey.grade_table, best_view.bbox_xyxy)
            best_view.measured_revision = geometry.revision
        event = CrackEvent(
            source=self.source,
            evidence_id=best_view.evidence_id,
            **track_fields,
            **best_view.event_fields,
            **(best_view.size_fields if len(geometry.points) else _ZERO_SIZE_FIELDS),
        )
        nodes = b"" if event.merged_into else geometry.encode_nodes()
        return EventWithEvidence(event, evidence, classifier_input, nodes)


def _build_view_fields(
    detected_frame: DetectedFrame, observations: list[Observation], cracks: list[Crack], scale: PixelScale | None
) -> EventFields:
    frame, size_wh = detected_frame.frame, detected_frame.detections.size_wh
    points = np.concatenate([observation.points for observation in observations])
    central_point = complex(points[np.abs(points - points.mean()).argmin()])
    return {
        "best_frame_index": frame.index,
        "best_pts_s": frame.pts_s,
        "captured_at": frame.captured_at,
        "captured_local": frame.local_time.isoformat() if frame.local_time else None,
        "size_wh": size_wh,
        "bbox_xyxy": compute_union_bbox(cracks),
        "area_px": sum(len(crack.pixels_xy) for crack in cracks),
        "centreline": convert_to_polylines([line for crack in cracks for line in crack.centreline]),
        "quality": detected_frame.quality,
        "score": round(max(crack.score for crack in cracks), 3),
        "scale_source": scale.source if scale else None,
        "mm_per_px": float(f"{scale.mm_per_px:.6g}") if scale else None,
        "crack_type": None,
        "crack_type_score": None,
        "position": compute_crack_position(frame.telemetry, scale, (central_point.real, central_point.imag), size_wh),
    }


def _expand_to_square(box: Box) -> Box:
    left, top, right, bottom = box
    half_side = max(right - left, bottom - top) // 2 + 1
    x, y = (left + right) // 2, (top + bottom) // 2
    return x - half_side, y - half_side, x + half_side, y + half_side
