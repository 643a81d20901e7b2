"""Selects the frames of a source that are stored as keyframes, and encodes their images."""

import cmath
import math
from dataclasses import dataclass

import cv2

from streamer.arrays import Array
from streamer.config import SurveyConfig
from streamer.inspection.features import FrameFeatures
from streamer.inspection.field_of_view import estimate_field_of_view
from streamer.inspection.geometry import SimilarityTransform
from streamer.inspection.keyframe import Keyframe, KeyframeImage, get_stored_size
from streamer.inspection.odometry import MotionEstimate
from streamer.inspection.quality import measure_fine_sharpness
from streamer.inspection.scale import PixelScale
from streamer.inspection.undistortion import undistort_image
from streamer.sources.telemetry.telemetry import Telemetry

_JPEG_QUALITY = 80
_MIN_SHARPNESS, _PROBLEM_WEIGHT = 0.05, 0.25
# The change of view since the last keyframe, as a fraction of the frame.
_MIN_VIEW_CHANGE, _MAX_VIEW_CHANGE, _MIN_FINAL_VIEW_CHANGE = 0.35, 0.55, 0.08
_MIN_QUALITY_RATIO = 0.85
"""Below `_MAX_VIEW_CHANGE`, a keyframe needs this fraction of the recent frames' mean quality score."""
_REPLACEMENT_QUALITY_RATIO = 2
_MOVING_AVERAGE_FRAMES = 8


@dataclass
class _Candidate:
    features: FrameFeatures
    scale: PixelScale | None
    from_keyframe: SimilarityTransform
    is_measured: bool


class KeyframeSelector:
    """Every photo is a keyframe. In a video, consecutive keyframes overlap by about 60%, so a hover adds none."""

    def __init__(self, survey: SurveyConfig) -> None:
        self._survey = survey
        self._images: list[KeyframeImage] = []
        self._keyframe: Keyframe | None = None
        self._to_current_frame, self._is_measured = SimilarityTransform(), True
        self._mean_quality_score = 0.0
        self._latest: _Candidate | None = None

    def add_frame(self, features: FrameFeatures, estimate: MotionEstimate, scale: PixelScale | None) -> bool:
        """Return whether the frame is a keyframe."""
        self._to_current_frame = estimate.transform @ self._to_current_frame
        self._is_measured &= estimate.is_measured or not estimate.is_final
        if features.frame.damaged or not estimate.is_final:
            return False
        self._mean_quality_score += (features.quality_score - self._mean_quality_score) / _MOVING_AVERAGE_FRAMES
        self._latest = _Candidate(features, scale, self._to_current_frame, self._is_measured)
        if self._keyframe and not self._is_due(self._latest, self._keyframe):
            return False
        self._store_keyframe(self._latest)
        return True

    def reset_motion(self) -> None:
        """Store the last frame if it shows new surface, since the next frame is not registered to the earlier ones."""
        if self._latest and _measure_view_change(self._latest) >= _MIN_FINAL_VIEW_CHANGE:
            self._store_keyframe(self._latest)
        self._keyframe = self._latest = None

    def pop_images(self) -> list[KeyframeImage]:
        images, self._images = self._images, []
        return images

    def _is_due(self, candidate: _Candidate, keyframe: Keyframe) -> bool:
        view_change, features = _measure_view_change(candidate), candidate.features
        if view_change >= _MAX_VIEW_CHANGE:
            return True
        if features.quality.problems:
            return False
        if view_change >= _MIN_VIEW_CHANGE:
            return features.quality_score >= _MIN_QUALITY_RATIO * self._mean_quality_score
        return features.quality_score > _REPLACEMENT_QUALITY_RATIO * keyframe.quality_score

    def _store_keyframe(self, candidate: _Candidate) -> None:
        features, scale, previous = candidate.features, candidate.scale, self._keyframe
        frame, size_wh = features.frame, features.size_wh
        self._latest, self._to_current_frame, self._is_measured = None, SimilarityTransform(), True
        field_of_view = estimate_field_of_view(
            self._survey, frame.telemetry or Telemetry(), size_wh, is_photo=frame.is_photo
        )
        self._keyframe = Keyframe(
            frame_index=frame.index,
            size_wh=size_wh,
            is_photo=frame.is_photo,
            quality=features.quality,
            quality_score=_score_photo(features) if frame.is_photo else float(features.quality_score),
            pts_s=frame.pts_s,
            captured_at=frame.captured_at,
            captured_local=frame.local_time.isoformat() if frame.local_time else None,
            telemetry=frame.telemetry,
            mm_per_px=scale.mm_per_px if scale else None,
            scale_uncertainty=scale.relative_uncertainty if scale else None,
            scale_source=scale.source if scale else None,
            range_m=scale.range_m if scale else None,
            focal_length_px=max(size_wh) / field_of_view.extent_per_range if field_of_view else None,
            previous_frame_index=previous.frame_index if previous else None,
            from_previous=tuple(candidate.from_keyframe.homography.ravel().tolist()) if previous else None,
            is_motion_measured=bool(previous) and candidate.is_measured,
            orientation=frame.orientation,
        )
        _, jpeg = cv2.imencode(".jpg", _read_image(features), (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))
        self._images.append(KeyframeImage(self._keyframe, jpeg.tobytes()))


def _measure_view_change(candidate: _Candidate) -> float:
    """Combine the pan with the zoom and the roll, which move the corners by about half as much as their logarithm."""
    transform = candidate.from_keyframe
    displacement = transform.measure_displacement(candidate.features.size_wh)
    return math.hypot(displacement, 0.7 * abs(cmath.log(transform.scale_rotation)))


def _score_photo(features: FrameFeatures) -> float:
    if (sharpness := measure_fine_sharpness(features.frame.buffer)) is None:
        return features.quality_score
    return max(sharpness, _MIN_SHARPNESS) ** 2 * (_PROBLEM_WEIGHT if features.quality.problems else 1)


def _read_image(features: FrameFeatures) -> Array:
    frame = features.frame
    image = frame.buffer.read_thumbnail(get_stored_size(features.size_wh))
    return undistort_image(image, frame.telemetry.lens) if frame.telemetry and frame.telemetry.lens else image
