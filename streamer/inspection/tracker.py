"""Associates observations with tracks, so that each physical crack has one id.

A track starts as tentative, and its `ConfirmationState` confirms or deletes it. Only confirmed tracks have ids
and events. A confirmed track is lost after `_LOST_TIMEOUT_S` without an observation, and ends after `RETENTION_S`.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from streamer.detection.detections import Crack
from streamer.events import Box, EndReason
from streamer.inspection.confirmation import (
    FIRST_STEP,
    ConfirmationState,
    FrameStep,
    has_high_confidence,
    is_detected_again,
)
from streamer.inspection.crack_map import CrackMap
from streamer.inspection.doubts import Doubts
from streamer.inspection.event_builder import CrackEventBuilder, EventWithEvidence
from streamer.inspection.features import DetectedFrame, FrameFeatures
from streamer.inspection.geometry import Points, SimilarityTransform
from streamer.inspection.merge_votes import MergeVotes
from streamer.inspection.neighbours import TrackedCracks
from streamer.inspection.observations import Observation
from streamer.inspection.odometry import RETENTION_S, MotionEstimate
from streamer.inspection.propagation import FrameResult
from streamer.inspection.scale import PixelScale
from streamer.inspection.track import FrameStamp, Track
from streamer.inspection.verification import Verification, VerificationRequest

type _Associations = dict[Track, list[Observation]]

_MIN_OVERLAP_SAMPLE_COUNT = 2
_MIN_VOTE_SAMPLE_COUNT = 6
"""The minimum overlap for a merge vote. A frame that bridges a gap leaves nodes in it, which the tip of the other crack
may overlap in every later frame."""
_LOST_TIMEOUT_S = 2.0
_MAX_DRIFT_PX = 200
_REIDENTIFICATION_TIMEOUT_S = 1.5
_PRUNE_INTERVAL_S = 1.0


@dataclass
class _ReferenceFrame:
    """The last detected frame whose observations were associated."""

    time_s: float
    content_box: Box
    has_quality_problems: bool
    to_current_frame: SimilarityTransform


class Tracker:
    def __init__(self, event_builder: CrackEventBuilder) -> None:
        self._event_builder = event_builder
        self._map = CrackMap()
        self._tracks: dict[int, Track] = {}
        self._tentative: dict[Track, ConfirmationState] = {}
        self._merge_votes = MergeVotes()
        self._track_numbers = count()
        self._now_s = self._last_prune_s = 0.0
        self._last_associations: _Associations = {}
        self._propagated_frame_count = 0
        """Frames since the last detected frame."""
        self._reference: _ReferenceFrame | None = None
        self._step = FIRST_STEP
        """The step from `_reference` to the frame that is being associated."""
        self._unregistered_count = 0
        """The most observations in one of the frames since `_reference` that could not be aligned."""
        self._pending_transform = SimilarityTransform()
        self._pending_keyframe: FrameFeatures | None = None
        self.oblique_magnification = self._applied_oblique_magnification = 0.0
        """`Magnification.oblique` up to the next frame to be added, and up to the last call of `_apply_motion`."""
        self.verification_requests: list[VerificationRequest] = []
        """Those of the last detected frame, until the inspector takes them."""
        self.unconfirmed_track_count = 0
        self.doubts: Doubts | None = None
        """Those of the last detected frame."""

    def set_keyframe(self, features: FrameFeatures) -> None:
        """Declare that the next frame to be added is stored as a keyframe."""
        self._pending_keyframe = features

    def add_detected_frame(
        self, detected_frame: DetectedFrame, estimate: MotionEstimate, now_s: float, scale: PixelScale | None
    ) -> tuple[list[EventWithEvidence], dict[Crack, str]]:
        """Return the events that the frame causes, and the id of each of its cracks that has a confirmed track."""
        self._add_motion(estimate, now_s)
        self._apply_motion()
        self.verification_requests = []
        events: list[EventWithEvidence] = []
        associations: _Associations = {}
        if estimate.is_final and not detected_frame.frame.damaged:
            if not self._reference:  # Before a reset, unaligned frames may have shown cracks that this one does not.
                self.unconfirmed_track_count += max(self._unregistered_count - len(detected_frame.observations), 0)
            self._step, self._unregistered_count = self._measure_step(detected_frame), 0
            associations, events = self._associate_observations(detected_frame, scale)
            events += self._update_tentative_tracks(detected_frame, associations, is_registered=estimate.is_measured)
            has_quality_problems = bool(detected_frame.quality.problems)
            self._reference = _ReferenceFrame(
                now_s, detected_frame.content_box, has_quality_problems, SimilarityTransform()
            )
        else:
            self._unregistered_count = max(self._unregistered_count, len(detected_frame.observations))
        events += self._update_confirmed_tracks()
        self._last_associations, self._propagated_frame_count = associations, 0
        self.doubts = self._collect_doubts(detected_frame, associations)
        crack_ids = {
            crack: track.id
            for track, observations in associations.items()
            if track.id
            for observation in observations
            for crack in observation.cracks
        }
        return events, crack_ids

    def add_propagated_frame(
        self, result: FrameResult, estimate: MotionEstimate, now_s: float
    ) -> list[EventWithEvidence]:
        """Mark the tracks that are still in the frame as seen. Propagated cracks add no geometry to the map."""
        self._add_motion(estimate, now_s)
        self._propagated_frame_count += 1
        for track, observations in self._last_associations.items():
            if any(crack in result.cracks for observation in observations for crack in observation.cracks):
                track.mark_seen(result.current_frame.frame, now_s)
        return self._update_confirmed_tracks()

    def end_all_tracks(self, reason: EndReason) -> list[EventWithEvidence]:
        self._apply_motion()
        confirmable_tracks = [track for track, state in self._tentative.items() if state.is_confirmable_on_exit]
        events = [self._confirm_track(track) for track in confirmable_tracks]
        events += [self._report_end(track, reason) for track in self._tracks.values() if track.is_confirmed]
        self.unconfirmed_track_count += len(self._tentative)
        self._tracks, self._tentative, self._last_associations, self._reference = {}, {}, {}, None
        self.doubts, self._merge_votes = None, MergeVotes()
        self._map = CrackMap()
        return events

    def get_evidence_ids(self) -> set[str]:
        return {track.best_view.evidence_id for track in self._tracks.values() if track.best_view.evidence_id}

    def _add_motion(self, estimate: MotionEstimate, now_s: float) -> None:
        """Moving all nodes and tracks is slow after a long flight, so a plain motion waits for `_apply_motion`."""
        self._now_s, self._pending_transform = now_s, estimate.transform @ self._pending_transform
        if estimate.loop_closure or estimate.perspective_correction or self._pending_keyframe:
            self._apply_motion(estimate)

    def _apply_motion(self, estimate: MotionEstimate | None = None) -> None:
        """Apply the pending transform, and then the corrections of `estimate`."""
        transform, self._pending_transform = self._pending_transform, SimilarityTransform()
        if not estimate and transform == self._pending_transform:
            return
        estimate = replace(estimate, transform=transform) if estimate else MotionEstimate(transform)
        self._map.apply_motion(estimate.transform, estimate.loop_closure)
        oblique_zoom = math.exp(self.oblique_magnification - self._applied_oblique_magnification)
        self._applied_oblique_magnification = self.oblique_magnification
        self._map.add_oblique_zoom(oblique_zoom)
        if estimate.perspective_correction:
            self._map.apply_motion(estimate.perspective_correction, None)
        if self._pending_keyframe:
            self._map.anchor_nodes(self._pending_keyframe, self._now_s)
            self._pending_keyframe = None
        for track in self._tracks.values():
            track.apply_motion(estimate, abs(transform.scale_rotation) / oblique_zoom)
        for state in self._tentative.values():
            state.apply_motion(estimate.transform)
        if self._reference:
            self._reference.to_current_frame = estimate.transform @ self._reference.to_current_frame

    def _measure_step(self, detected_frame: DetectedFrame) -> FrameStep:
        if not (reference := self._reference):
            return FIRST_STEP
        displacement = reference.to_current_frame.measure_displacement(detected_frame.size_wh)
        return FrameStep(self._now_s - reference.time_s, displacement, self._propagated_frame_count)

    def _collect_doubts(self, detected_frame: DetectedFrame, associations: _Associations) -> Doubts:
        numbers = {item: track.number for track, observations in associations.items() for item in observations}
        uncertain_points, confident_tracks = [np.empty(0, complex)], list[Points]()
        for track, state in self._tentative.items():
            if not state.verification.is_rejected:
                is_confident = has_high_confidence(associations.get(track, []))
                (confident_tracks if is_confident else uncertain_points).append(state.points)
        visible_numbers = set(numbers.values())
        gaps = (self._map.find_gap(*pair) for pair in self._merge_votes.scores if visible_numbers.issuperset(pair))
        return Doubts(
            detected_frame,
            [numbers[observation] for observation in detected_frame.observations] if numbers else [],
            np.concatenate([*uncertain_points, *gaps]),
            confident_tracks,
        )

    def _associate_observations(
        self, detected_frame: DetectedFrame, scale: PixelScale | None
    ) -> tuple[_Associations, list[EventWithEvidence]]:
        """Assign each observation to the track that it overlaps most, or to a new track.

        Tracks that overlap the same observation may be merged. Return the associations and the events of those merges.
        """
        events: list[EventWithEvidence] = []
        merged_into: dict[int, int] = {}

        def resolve_track(number: int) -> Track:
            while number in merged_into:
                number = merged_into[number]
            return self._tracks[number]

        hit_count = max(1 + self._propagated_frame_count, self._step.observation_count)
        is_reliable = not detected_frame.quality.problems
        assigned_numbers = []
        for sample_tracks in self._map.find_overlapping_tracks(detected_frame):
            overlaps = Counter[Track]()
            for number, sample_count in Counter(sample_tracks.tolist()).most_common():
                if sample_count >= _MIN_OVERLAP_SAMPLE_COUNT:
                    overlaps[resolve_track(number)] += sample_count
            target, *other_tracks = overlaps or [self._create_track(detected_frame)]
            for other in other_tracks:
                if not (target.is_confirmed and other.is_confirmed) or (
                    overlaps[other] >= _MIN_VOTE_SAMPLE_COUNT
                    and self._merge_votes.add_vote(target.number, other.number, self._step, is_reliable=is_reliable)
                ):
                    # A confirmed track survives a tentative one. Otherwise, the older track survives.
                    target, source = sorted((target, other), key=lambda track: (not track.is_confirmed, track.number))
                    events += self._merge_tracks(source, target)
                    merged_into[source.number] = target.number
            assigned_numbers.append(target.number)
        tracks = [resolve_track(number) for number in assigned_numbers]
        numbers = [track.number for track in tracks]
        self._merge_votes.end_frame(self._tracks, numbers if is_reliable else (), self._step)
        self._map.add_observations(detected_frame, numbers, self._now_s, hit_count)
        associations = defaultdict(list)
        for track, observation in zip(tracks, detected_frame.observations, strict=True):
            associations[track].append(observation)
        tracked_cracks = TrackedCracks.from_frame(detected_frame, [track.reserved_id for track in tracks])
        # A photo is a track's only view, so the widest stretch cannot affect the choice of view.
        changed_widths_px = {} if detected_frame.frame.is_photo else self._map.measure_changed_widths(self._now_s)
        for track, observations in associations.items():
            if track.number in changed_widths_px:
                track.update_widest_stretch(
                    changed_widths_px[track.number],
                    partial(self._map.get_geometry, track.number),
                    may_decrease=detected_frame.is_searched is None,
                )
            has_scale = scale and all(scale.is_valid_at(observation.points) for observation in observations)
            track.add_observations(
                detected_frame, observations, scale if has_scale else None, self._now_s, tracked_cracks
            )
        return associations, events

    def _create_track(self, detected_frame: DetectedFrame) -> Track:
        frame = detected_frame.frame
        track = Track(next(self._track_numbers), self._now_s, FrameStamp(frame.index, frame.pts_s))
        self._tracks[track.number] = track
        return track

    def _merge_tracks(self, source: Track, target: Track) -> list[EventWithEvidence]:
        events = [self._report_end(source, "merged", target.id)] if source.is_confirmed else []
        target.merge_history(self._tracks.pop(source.number))
        self._tentative.pop(source, None)
        self._map.merge_tracks(source.number, target.number)
        return events

    def _update_tentative_tracks(
        self, detected_frame: DetectedFrame, associations: _Associations, *, is_registered: bool
    ) -> list[EventWithEvidence]:
        events = []
        is_reliable = is_registered and not detected_frame.quality.problems
        for track in [track for track in self._tracks.values() if not track.is_confirmed]:
            if not (state := self._tentative.get(track)):
                state = self._tentative[track] = self._create_confirmation_state(associations[track])
            elif track not in associations or is_detected_again(associations[track], detected_frame):
                state.add_step(self._step, is_hit=track in associations)
                if track in associations:
                    state.add_hit(associations[track], self._step)
                elif state.is_confirmable_on_exit and not (
                    is_reliable and state.is_visible_in(detected_frame.content_box)
                ):
                    events.append(self._confirm_track(track))
                    continue
                else:
                    state.add_miss(self._step)
            if detected_frame.frame.is_photo or (state.is_confirmable and not self._may_match_lost_track(track)):
                events.append(self._confirm_track(track))
            elif state.is_expired:
                del self._tracks[track.number], self._tentative[track]
                self.unconfirmed_track_count += 1
                self._map.prune_nodes(list(self._tracks), self._now_s)
            elif track in associations and state.is_nearly_confirmable(self._step):
                self._request_verification(state.verification, detected_frame, associations[track])
        return events

    def _request_verification(
        self, verification: Verification, detected_frame: DetectedFrame, observations: list[Observation]
    ) -> None:
        if sample := verification.request_attempt(detected_frame, observations, self._now_s):
            self.verification_requests.append((verification, sample))

    def _create_confirmation_state(self, observations: list[Observation]) -> ConfirmationState:
        state = ConfirmationState.from_first_hit(observations, self._step)
        if (reference := self._reference) and not reference.has_quality_problems:
            state.is_contradicted = state.is_visible_in(reference.content_box, reference.to_current_frame.inverse)
        return state

    def _confirm_track(self, track: Track) -> EventWithEvidence:
        del self._tentative[track]
        return track.report_state(self._event_builder, self._map.get_geometry(track.number), "new", self._now_s)

    def _may_match_lost_track(self, track: Track) -> bool:
        """Return whether to delay confirming `track`, because it may be a lost track that is displaced by drift.

        A loop closure corrects the drift only once enough of the revisited surface is in view.
        """
        if self._now_s - track.first_seen_s > _REIDENTIFICATION_TIMEOUT_S or track.last_seen_s < self._now_s:
            return False
        lost_numbers = [
            other.number
            for other in self._tracks.values()
            if other.is_confirmed and other.last_seen_s < self._now_s - _LOST_TIMEOUT_S
        ]
        return self._map.measure_distance_px(track.number, lost_numbers) < _MAX_DRIFT_PX

    def _update_confirmed_tracks(self) -> list[EventWithEvidence]:
        """End expired tracks, report changes in the others, and prune the map periodically."""
        events = []
        for track in [track for track in self._tracks.values() if track.is_confirmed]:
            if self._now_s - track.last_seen_s > RETENTION_S:
                self._apply_motion()
                events.append(self._report_end(self._tracks.pop(track.number), "not_seen"))
            elif track.is_update_due(self._now_s):
                self._apply_motion()
                events += track.report_changes(self._event_builder, self._map.get_geometry(track.number), self._now_s)
        if self._now_s > self._last_prune_s + _PRUNE_INTERVAL_S:
            self._last_prune_s = self._now_s
            self._map.prune_nodes(list(self._tracks), self._now_s)
        return events

    def _report_end(self, track: Track, reason: EndReason, merged_into: str | None = None) -> EventWithEvidence:
        geometry = self._map.get_geometry(track.number)
        return track.report_state(self._event_builder, geometry, "end", self._now_s, reason, merged_into)
