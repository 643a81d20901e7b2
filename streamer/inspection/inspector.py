"""Turns one source's frames, in order, into crack events and coverage events. It does no I/O and calls no detector."""

from dataclasses import dataclass, replace

from streamer.config import SurveyConfig
from streamer.detection.regions import RegionSearch
from streamer.events import CoverageEvent, EndReason
from streamer.inspection.clock import MediaClock
from streamer.inspection.coverage import CoverageTracker
from streamer.inspection.event_builder import CrackEventBuilder, EventWithEvidence
from streamer.inspection.features import DetectedFrame, FrameFeatures
from streamer.inspection.geometry import SimilarityTransform
from streamer.inspection.keyframe import KeyframeImage
from streamer.inspection.keyframe_selector import KeyframeSelector
from streamer.inspection.odometry import MotionEstimate, Odometry
from streamer.inspection.propagation import FrameResult
from streamer.inspection.scale import PixelScale
from streamer.inspection.scale_tracker import ScaleTracker
from streamer.inspection.search_planner import SearchPlanner, SearchScope
from streamer.inspection.tracker import Tracker
from streamer.inspection.verification import VerificationRequest


@dataclass(frozen=True)
class FrameMotion:
    """The result of `Inspector.estimate_motion`, to be passed to `Inspector.update_tracks`."""

    estimate: MotionEstimate
    time_s: float
    scale: PixelScale | None
    plan: FrameResult | RegionSearch | None
    """An earlier frame's detections, warped into this frame, or the regions to search, or None to search all of it."""


class Inspector:
    """Holds all the ordered state of one source.

    For each frame, call `estimate_motion`, run the detector as the result's `plan` requires, and call `update_tracks`.
    Events accumulate until `pop_events` is called, so none is lost if the detector fails between the two calls.
    """

    def __init__(self, source: str, survey: SurveyConfig) -> None:
        self._clock = MediaClock()
        self._coverage = CoverageTracker(source)
        self._tracker = Tracker(CrackEventBuilder(source, survey))
        self._scale_tracker = ScaleTracker(source, survey)
        self._keyframe_selector = KeyframeSelector(survey)
        self._odometry: Odometry | None = None
        self._planner = SearchPlanner(survey.ignore or ())
        self._last_motion: FrameMotion | None = None
        self._events: list[EventWithEvidence] = []

    @property
    def unconfirmed_track_count(self) -> int:
        """The number of tracks that were deleted or ended without becoming a finding. It never decreases."""
        return self._tracker.unconfirmed_track_count

    def estimate_motion(self, features: FrameFeatures, scope: SearchScope) -> FrameMotion:
        """Estimate the camera's motion since the previous frame. At least `scope` is searched."""
        timing = self._clock.advance_to_frame(features.frame)
        if not self._odometry:
            estimate = MotionEstimate(SimilarityTransform())
        elif features.frame.is_photo:
            estimate = MotionEstimate(SimilarityTransform(), reset_reason="cut")
        else:
            estimate = self._odometry.estimate_motion(features, timing.time_s, is_time_jump=timing.is_jump)
        gaps = self._coverage.add_frame(
            features.frame, [*features.quality.problems], timing, is_pts_contradicted=estimate.contradicts_timestamp
        )
        self._events += map(EventWithEvidence, gaps)
        if estimate.reset_reason:
            self._end_tracks(estimate.reset_reason)
        self._odometry = self._odometry or Odometry(features, timing.time_s)
        scale = self._scale_tracker.add_frame(features.frame, estimate, timing.time_s)
        self._tracker.oblique_magnification = self._scale_tracker.magnification.oblique
        if self._keyframe_selector.add_frame(features, estimate, scale):
            self._tracker.set_keyframe(features)
        plan = self._planner.plan_frame(features, estimate, scale, scope, timing.time_s)
        self._last_motion = FrameMotion(estimate, timing.time_s, scale, plan)
        return self._last_motion

    def update_tracks(self, motion: FrameMotion, detected_frame: DetectedFrame | None) -> FrameResult:
        """Update the tracks, and return the frame's cracks. `detected_frame` is read only if `motion` needs it."""
        if isinstance(result := motion.plan, FrameResult):
            self._events += self._tracker.add_propagated_frame(result, motion.estimate, motion.time_s)
        elif detected_frame:
            events, crack_ids = self._tracker.add_detected_frame(
                detected_frame, motion.estimate, motion.time_s, motion.scale
            )
            self._events += events
            result = FrameResult(detected_frame, detected_frame, crack_ids, SimilarityTransform(), motion.scale)
        else:
            raise ValueError("detected_frame must not be None when motion.plan is a search")
        self._planner.record_result(result, self._tracker.doubts if motion.estimate.is_final else None)
        return result

    def plan_final_search(self) -> tuple[FrameFeatures, FrameMotion] | None:
        """Return the last frame if it was propagated, with the argument for passing it to `update_tracks` again."""
        motion, self._last_motion = self._last_motion, None
        if not motion or not isinstance(motion.plan, FrameResult):
            return None
        estimate = MotionEstimate(SimilarityTransform(), is_measured=motion.estimate.is_measured)
        return motion.plan.current_frame, replace(motion, estimate=estimate, plan=None)

    def handle_stall(self) -> None:
        """End all tracks, because frames after a reconnect cannot be registered to the earlier ones."""
        self._clock.reset_pts()
        self._events += map(EventWithEvidence, self._coverage.handle_stall())
        self._end_tracks("reconnect")

    def handle_end(self, reason: EndReason) -> None:
        self._events += map(EventWithEvidence, self._coverage.handle_end(failed=reason == "failed"))
        self._end_tracks(reason)

    def pop_events(self) -> list[EventWithEvidence]:
        """Return the events since the last call. Crack events have no `crack_type` yet."""
        events, self._events = self._events, []
        return events

    def pop_verification_requests(self) -> list[VerificationRequest]:
        """Return the tracks to examine before the next frame. A request that gets no answer counts as accepted."""
        requests, self._tracker.verification_requests = self._tracker.verification_requests, []
        return requests

    def pop_keyframes(self) -> list[KeyframeImage]:
        """Return the keyframes since the last call."""
        return self._keyframe_selector.pop_images()

    def list_open_gaps(self) -> list[CoverageEvent]:
        return self._coverage.list_open_gaps()

    def get_evidence_ids(self) -> set[str]:
        """Return the `evidence_id` values that later events may repeat."""
        return self._tracker.get_evidence_ids()

    def _end_tracks(self, reason: EndReason) -> None:
        self._odometry = self._last_motion = None
        self._planner.reset_motion()
        self._scale_tracker.reset_motion()
        self._events += self._tracker.end_all_tracks(reason)
        self._keyframe_selector.reset_motion()
