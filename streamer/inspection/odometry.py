"""Visual odometry over a flat surface, with loop closure.

Each frame is aligned to a keyframe rather than to the previous frame, so no drift accumulates during a hover.
All internal coordinates are pixels at the first frame's resolution.
"""

import cmath
from collections import deque
from dataclasses import dataclass, replace

from streamer.events import EndReason
from streamer.inspection.alignment import Alignment, Thumbnail, align_thumbnails
from streamer.inspection.features import FrameFeatures
from streamer.inspection.geometry import ResidualWarp, SimilarityTransform
from streamer.inspection.global_alignment import search_alignment
from streamer.inspection.parallax import ParallaxEstimator
from streamer.inspection.zoom_alignment import align_across_zoom

RETENTION_S = 62.0
"""How long a keyframe or a lost track is retained: one minute, plus time to re-identify it."""

_MIN_KEYFRAME_OVERLAP = 0.7
_MIN_KEYFRAME_INLIER_RATIO = 0.6
"""The keyframe is replaced when a frame's inlier count falls below this fraction of the keyframe's maximum."""
_MIN_OVERLAP = 0.15
_MAX_PAST_KEYFRAME_COUNT = 256
# A scene cut is assumed when alignment has failed for this long, and on this many frames without quality problems.
_CUT_TIMEOUT_S, _CUT_FAILURE_COUNT = 0.2, 3
_ALIGNMENT_TIMEOUT_S = 2.5
# A step of this duration or this fraction of the frame is too long for the motion model to be trusted.
_LONG_STEP_S, _LONG_STEP_DISPLACEMENT = 0.9, 0.15
_SLOW_SEARCH_INTERVAL = 4
"""Slow searches that rarely succeed run on one in this many consecutive unaligned frames."""
_MAX_CONTINUOUS_ZOOM = 1.25
"""A larger zoom in a short step is a switch between lenses, which says nothing about the zoom rate."""
_MAX_PREDICTION_ERROR = 0.05
"""As a fraction of the frame."""
_MAX_QUICK_ERROR = 0.005
"""Optical flow without a pyramid corrects a prediction error of this fraction of the frame."""
_LOOP_CLOSURE_INTERVAL_S = 0.25
# Search radii around the predicted position, as fractions of the frame's longer side.
_BASE_SEARCH_RADIUS = 0.08
_SEARCH_RADIUS_GROWTH_PER_S = 0.8
_LOOP_CLOSURE_SEARCH_RADIUS = 0.15


@dataclass(frozen=True)
class LoopClosure:
    """A drift correction, to be applied to every position that was last observed before `cutoff_s`."""

    correction: SimilarityTransform
    cutoff_s: float


@dataclass(frozen=True)
class MotionEstimate:
    transform: SimilarityTransform
    """From the previous frame's pixels to the current frame's."""
    is_final: bool = True
    """False if `transform` is a prediction that a later frame may correct."""
    is_measured: bool = False
    """True if `transform` comes from an alignment, and False if it is a prediction."""
    reset_reason: EndReason | None = None
    """Set if the frame cannot be registered to any earlier frame, so that all tracks must end."""
    loop_closure: LoopClosure | None = None
    contradicts_timestamp: bool = False
    """True if the image has moved much less than the step in the time stamps implies."""
    keyframe_alignment: Alignment | None = None
    """From the keyframe to the current frame, both at the first frame's resolution."""
    perspective_correction: ResidualWarp | None = None
    """Set after a long step in an oblique view, or with parallax. It is applied to positions after `transform`."""
    has_parallax: bool = False
    """True if `perspective_correction` is for parallax, which may affect only a part of the frame."""
    is_keyframe: bool = False
    """True if later frames are aligned to the current frame."""


@dataclass
class Keyframe:
    thumbnail: Thumbnail
    has_quality_problems: bool
    last_aligned_s: float
    to_current_frame: SimilarityTransform
    max_inlier_count: int = 0
    is_loop_candidate: bool = False
    """Set when the keyframe leaves the field of view, so that a later overlap is a revisit."""


class Odometry:
    """Predicts each frame's motion with a constant-velocity model, and refines it by alignment to the keyframe."""

    def __init__(self, first_frame: FrameFeatures, now_s: float) -> None:
        left, top, right, bottom = first_frame.content_box
        self._size_wh = first_frame.size_wh
        self._to_frame = SimilarityTransform()
        """From internal coordinates to the pixels of the latest frame."""
        self._centre = complex(left + right, top + bottom) / 2
        self._keyframe = _create_keyframe(first_frame, now_s)
        self._past_keyframes: deque[Keyframe] = deque(maxlen=_MAX_PAST_KEYFRAME_COUNT)
        self._parallax = ParallaxEstimator(first_frame.thumbnail, first_frame.size_wh)
        self._has_velocity = False
        self._is_predictable = False
        """Whether the previous frame was aligned close to its prediction."""
        self._velocity_px_per_s = 0j
        self._log_scale_rotation_per_s = 0j
        """The real part is the zoom rate, and the imaginary part is the roll rate in radians."""
        self._now_s = self._last_aligned_s = self._last_loop_check_s = now_s
        self._unaligned_count = 0
        """Frames since the last successful alignment."""
        self._failure_count = 0
        """Those of them that have no quality problems."""

    def estimate_motion(self, features: FrameFeatures, now_s: float, *, is_time_jump: bool = False) -> MotionEstimate:
        """With `is_time_jump`, much more time may have passed than `now_s` shows."""
        from_previous_frame, thumbnail = self._to_frame.inverse, features.thumbnail
        self._to_frame = to_frame = SimilarityTransform.from_resize(self._size_wh, features.size_wh)
        if features.size_wh != self._size_wh:
            features = replace(features, thumbnail=features.thumbnail.transform_frame(to_frame.inverse))
        estimate = self._estimate_internal_motion(features, now_s, is_time_jump=is_time_jump)
        if (alignment := estimate.keyframe_alignment) and alignment.homography is not None:
            correction = alignment.transform_points(to_frame, to_frame).correct_perspective
            estimate = replace(estimate, perspective_correction=ResidualWarp(warp_points=correction))
        transform = to_frame @ estimate.transform @ from_previous_frame
        parallax = self._parallax.add_frame(thumbnail, transform, alignment)
        if parallax and not estimate.perspective_correction:
            estimate = replace(estimate, perspective_correction=parallax, has_parallax=True)
        return replace(estimate, transform=transform)

    def _estimate_internal_motion(self, features: FrameFeatures, now_s: float, *, is_time_jump: bool) -> MotionEstimate:
        step_s, unaligned_s = now_s - self._now_s, now_s - self._last_aligned_s
        transform = prediction = self._predict_motion(step_s)
        is_long_step = is_time_jump or step_s >= _LONG_STEP_S or self._is_long_displacement(prediction)
        alignment = self._align_to_keyframe(features, prediction, unaligned_s, is_long_step=is_long_step)
        if alignment:
            transform = alignment.transform @ self._keyframe.to_current_frame.inverse
            is_continuous = (
                is_long_step
                or not self._has_velocity
                or 1 / _MAX_CONTINUOUS_ZOOM < abs(transform.scale_rotation) < _MAX_CONTINUOUS_ZOOM
            )
            # If the previous frame was not aligned, `transform` also contains the correction of its prediction.
            if self._last_aligned_s == self._now_s and is_continuous and not is_time_jump:
                self._update_velocity(transform, step_s)
        self._now_s = now_s
        for keyframe in (self._keyframe, *self._past_keyframes):
            keyframe.to_current_frame = transform @ keyframe.to_current_frame
        if alignment:
            is_contradicted = self._contradicts_timestamp(transform, prediction, is_time_jump=is_time_jump)
            return replace(
                self._handle_alignment(features, transform, alignment), contradicts_timestamp=is_contradicted
            )
        return self._handle_alignment_failure(features, prediction, unaligned_s, is_long_step=is_long_step)

    def _align_to_keyframe(
        self, features: FrameFeatures, prediction: SimilarityTransform, unaligned_s: float, *, is_long_step: bool
    ) -> Alignment | None:
        """Align near the prediction. Also search all offsets if that fails, or if the prediction is unreliable."""
        source, target = self._keyframe.thumbnail, features.thumbnail
        search_radius_px = (_BASE_SEARCH_RADIUS + _SEARCH_RADIUS_GROWTH_PER_S * unaligned_s) * max(self._size_wh)
        prior = prediction @ self._keyframe.to_current_frame
        alignment = align_thumbnails(source, target, prior, search_radius_px, is_prior_accurate=self._is_predictable)
        self._is_predictable = bool(
            alignment
            and alignment.has_few_outliers
            and (alignment.transform @ prior.inverse).measure_displacement(self._size_wh) < _MAX_QUICK_ERROR
        )
        if alignment and self._has_velocity:
            step = alignment.transform @ self._keyframe.to_current_frame.inverse
            if not self._is_long_displacement(step) and not self._is_long_displacement(prediction):
                return alignment
        is_search_due = self._unaligned_count % _SLOW_SEARCH_INTERVAL == 0
        if self._failure_count and not alignment and not is_long_step:
            # The frames after a cut are alike, so the searches are repeated only once a cut may be declared.
            if unaligned_s < _CUT_TIMEOUT_S:
                return None
            is_search_due |= not features.quality.problems
        if is_search_due or is_long_step or not features.quality.problems:
            alignment = search_alignment(source, target, prior, alignment)
        if not alignment and is_search_due and self._has_velocity:
            return align_across_zoom(source, target)
        return alignment

    def _is_long_displacement(self, transform: SimilarityTransform) -> bool:
        return transform.measure_displacement(self._size_wh) >= _LONG_STEP_DISPLACEMENT

    def _predict_motion(self, step_s: float) -> SimilarityTransform:
        scale_rotation = cmath.exp(self._log_scale_rotation_per_s * min(step_s, 1))
        translation = self._centre * (1 - scale_rotation) + self._velocity_px_per_s * step_s
        return SimilarityTransform(scale_rotation, translation)

    def _update_velocity(self, transform: SimilarityTransform, step_s: float) -> None:
        """Update both rates as exponential moving averages with weight 0.5."""
        weight, self._has_velocity = 0.5 if self._has_velocity else 1, True
        log_scale_rotation_per_s = cmath.log(transform.scale_rotation) / step_s
        velocity_px_per_s = (transform(self._centre) - self._centre) / step_s
        self._log_scale_rotation_per_s += weight * (log_scale_rotation_per_s - self._log_scale_rotation_per_s)
        self._velocity_px_per_s += weight * (velocity_px_per_s - self._velocity_px_per_s)

    def _contradicts_timestamp(
        self, transform: SimilarityTransform, prediction: SimilarityTransform, *, is_time_jump: bool
    ) -> bool:
        is_predicted = (transform @ prediction.inverse).measure_displacement(self._size_wh) < _MAX_PREDICTION_ERROR
        if is_time_jump:  # `prediction` is then for an ordinary frame interval.
            return is_predicted
        measured, predicted = (motion.measure_displacement(self._size_wh) for motion in (transform, prediction))
        return not is_predicted and measured < predicted / 2

    def _handle_alignment(
        self, features: FrameFeatures, transform: SimilarityTransform, alignment: Alignment
    ) -> MotionEstimate:
        keyframe = self._keyframe
        self._last_aligned_s = keyframe.last_aligned_s = self._now_s
        self._unaligned_count = self._failure_count = 0
        keyframe.max_inlier_count = max(keyframe.max_inlier_count, alignment.inlier_count)
        if (
            self._estimate_overlap(keyframe.to_current_frame) < _MIN_KEYFRAME_OVERLAP
            or alignment.inlier_count < _MIN_KEYFRAME_INLIER_RATIO * keyframe.max_inlier_count
            or self._is_long_displacement(transform)
            or alignment.homography is not None
        ):
            self._replace_keyframe(features)
        return MotionEstimate(
            transform,
            is_measured=True,
            loop_closure=self._close_loop(features),
            keyframe_alignment=alignment,
            is_keyframe=self._keyframe is not keyframe,
        )

    def _handle_alignment_failure(
        self, features: FrameFeatures, prediction: SimilarityTransform, unaligned_s: float, *, is_long_step: bool
    ) -> MotionEstimate:
        self._unaligned_count += 1
        is_timed_out = unaligned_s > _ALIGNMENT_TIMEOUT_S
        if is_timed_out and self._unaligned_count >= _CUT_FAILURE_COUNT:
            return MotionEstimate(prediction, reset_reason="motion_lost")
        keyframe = self._keyframe
        is_textureless = not (self._has_velocity or is_long_step or keyframe.max_inlier_count)
        has_overlap = self._estimate_overlap(keyframe.to_current_frame) >= _MIN_OVERLAP
        if is_long_step and features.quality.problems:
            has_overlap = self._estimate_overlap(prediction @ keyframe.to_current_frame) >= 2 * _MIN_OVERLAP
        if keyframe.has_quality_problems or is_textureless or not has_overlap:
            # No later frame would align to this keyframe either, so the prediction is final.
            self._replace_keyframe(features)
            return MotionEstimate(prediction, is_keyframe=True)
        if not features.quality.problems:
            self._failure_count += 1
            # After a long step, waiting for more failures would discard the only views of a part of the surface.
            if is_long_step or (self._failure_count >= _CUT_FAILURE_COUNT and unaligned_s >= _CUT_TIMEOUT_S):
                return MotionEstimate(prediction, reset_reason="motion_lost" if is_timed_out else "cut")
        # For the same reason, a poor frame after a long step is used at its predicted position.
        return MotionEstimate(prediction, is_final=is_long_step)

    def _replace_keyframe(self, features: FrameFeatures) -> None:
        past_keyframes, to_keyframe = self._past_keyframes, self._keyframe.to_current_frame.inverse
        if (
            not past_keyframes
            or self._estimate_overlap(to_keyframe @ past_keyframes[-1].to_current_frame) < _MIN_KEYFRAME_OVERLAP
        ):
            past_keyframes.append(self._keyframe)
        while past_keyframes and past_keyframes[0].last_aligned_s < self._now_s - RETENTION_S:
            past_keyframes.popleft()
        self._keyframe = _create_keyframe(features, self._now_s)

    def _close_loop(self, features: FrameFeatures) -> LoopClosure | None:
        """Align the frame to a revisited keyframe.

        The correction moves the older positions rather than the current ones, so that visible cracks do not jump.
        """
        if self._now_s < self._last_loop_check_s + _LOOP_CLOSURE_INTERVAL_S:
            return None
        self._last_loop_check_s = self._now_s
        candidate, candidate_overlap = None, _MIN_OVERLAP
        for keyframe in self._past_keyframes:
            overlap = self._estimate_overlap(keyframe.to_current_frame)
            keyframe.is_loop_candidate |= overlap < _MIN_OVERLAP
            if keyframe.is_loop_candidate and overlap > candidate_overlap:
                candidate, candidate_overlap = keyframe, overlap
        if candidate is None:
            return None
        prior, search_radius_px = candidate.to_current_frame, _LOOP_CLOSURE_SEARCH_RADIUS * max(self._size_wh)
        alignment = align_thumbnails(candidate.thumbnail, features.thumbnail, prior, search_radius_px)
        if alignment is None or alignment.inlier_count < candidate_overlap * len(candidate.thumbnail.corners) / 3:
            return None
        correction, cutoff_s = alignment.transform @ prior.inverse, (candidate.last_aligned_s + self._now_s) / 2
        # A small overlap constrains the rotation poorly, so that keyframe is aligned again later.
        candidate.is_loop_candidate = candidate_overlap < 0.5
        for keyframe in self._past_keyframes:
            if keyframe.last_aligned_s < cutoff_s:
                keyframe.to_current_frame = correction @ keyframe.to_current_frame
        return LoopClosure(self._to_frame @ correction @ self._to_frame.inverse, cutoff_s)

    def _estimate_overlap(self, transform: SimilarityTransform) -> float:
        """Return the approximate area fraction that two frames related by `transform` have in common."""
        offset, zoom = transform(self._centre) - self._centre, abs(transform.scale_rotation)
        width, height = self._size_wh
        overlap = 1.0
        for relative_offset in (abs(offset.real) / width, abs(offset.imag) / height):
            overlap *= max(min((1 + zoom) / 2 - relative_offset, 1, zoom), 0) / max(1, zoom)
        return overlap


def _create_keyframe(features: FrameFeatures, now_s: float) -> Keyframe:
    return Keyframe(features.thumbnail, bool(features.quality.problems), now_s, SimilarityTransform())
