"""Updates a stated scale, range or lens, which describe a video's first frame, as the camera zooms or approaches.

Zooms and magnifications are natural logarithms, relative to the first frame.
"""

import logging
import math
from collections import deque
from dataclasses import replace

from streamer.config import SurveyConfig
from streamer.inspection.field_of_view import estimate_field_of_view, read_recorded_field_of_view
from streamer.inspection.magnification import Magnification, MagnificationEstimator
from streamer.inspection.odometry import MotionEstimate
from streamer.inspection.scale import PixelScale, compute_georeferenced_scale, estimate_scale
from streamer.sources.source import Frame
from streamer.sources.telemetry.telemetry import Telemetry

log = logging.getLogger(__name__)

_MAX_TELEMETRY_OFFSET_S = 1.5
"""How long before or after the image the telemetry may show a zoom."""
_MIN_APPLIED_MAGNIFICATION = 0.02
"""A smaller change only widens the interval, so that a steady flight has exactly the stated scale."""
_MAX_APPROACH_AT_RESET = math.log(1.25)
"""After a larger change of range, a stated scale cannot be assumed to apply beyond a cut."""
_MAX_TRACKING_UNCERTAINTY = 0.5
_MAX_ASPECT_RATIO_CHANGE = 0.02


class _LensZoom:
    """Follows the telemetry's zoom, and determines the part of it that odometry has not measured."""

    def __init__(self) -> None:
        self.zoom = 0.0
        self.has_field_of_view = False
        self._last_reading: float | None = None
        self._history: deque[tuple[float, float]] = deque()
        """Recent pairs of (time_s, measured magnification)."""
        self._start: tuple[float, float] | None = None
        """The zoom and the measured magnification before the zoom movement that is in progress, if any."""
        self._last_change_s = 0.0
        self._past_unmeasured = 0.0

    def read_telemetry(self, telemetry: Telemetry, size_wh: tuple[int, int], time_s: float) -> None:
        if field_of_view := read_recorded_field_of_view(telemetry, size_wh, is_photo=False):
            reading = -math.log(field_of_view.extent_per_range)
            if not self.has_field_of_view:
                self.has_field_of_view, self._last_reading = True, None
        elif telemetry.digital_zoom and not self.has_field_of_view:
            reading = math.log(telemetry.digital_zoom)
        else:
            return
        if self._last_reading is not None and reading != self._last_reading:
            self._start = self._start or (self.zoom, self._history[0][1])
            self.zoom, self._last_change_s = self.zoom + reading - self._last_reading, time_s
        self._last_reading = reading

    def add_unmeasured_zoom(self, measured: float, time_s: float) -> float:
        """Return `measured` plus the zoom that only the telemetry shows, so that no zoom is counted twice."""
        self._history.append((time_s, measured))
        while self._history[0][0] < time_s - _MAX_TELEMETRY_OFFSET_S:
            self._history.popleft()
        total = measured + self._past_unmeasured
        if self._start:
            zoom_change, measured_change = self.zoom - self._start[0], measured - self._start[1]
            total += zoom_change - min(max(measured_change, min(zoom_change, 0)), max(zoom_change, 0))
            if time_s > self._last_change_s + _MAX_TELEMETRY_OFFSET_S:
                self._start, self._past_unmeasured = None, total - measured
        return total


class ScaleTracker:
    def __init__(self, source: str, survey: SurveyConfig) -> None:
        self._source, self._survey = source, survey
        self._has_stated_scale = bool(survey.mm_per_px or survey.range_m)
        self._has_stated_lens = bool(survey.focal_length_35mm_mm or survey.field_of_view_deg)
        self._first_size_wh: tuple[int, int] | None = None
        self._last_size_wh: tuple[int, int] | None = None
        self._first_extent_per_range: float | None = None
        self._lens = _LensZoom()
        self._estimator: MagnificationEstimator | None = None
        self._before_reset = self.magnification = Magnification()
        self._approach = 0.0
        """The magnification that the telemetry's zoom does not explain."""
        self._reset_uncertainty = 0.0
        self._is_valid = True

    def reset_motion(self) -> None:
        """Record that the next frame is not registered to the earlier ones."""
        if self._estimator:
            self._before_reset += self._estimator.magnification
        self._estimator = None

    def add_frame(self, frame: Frame, estimate: MotionEstimate, time_s: float) -> PixelScale | None:
        """Return the scale of `frame`, or None if it is unknown."""
        size_wh, telemetry = frame.buffer.size_wh, frame.telemetry or Telemetry()
        scale = estimate_scale(self._survey, telemetry, size_wh, is_photo=frame.is_photo)
        if telemetry.georeference and scale:
            self._warn_if_overridden(compute_georeferenced_scale(telemetry.georeference), scale)
        if scale and scale.range_m and self._has_stated_lens and not self._first_size_wh:
            self._warn_if_lens_overridden(frame, telemetry)
        if telemetry.non_pinhole_projection and self._has_stated_scale:
            self._invalidate_scale(frame, f"a {telemetry.non_pinhole_projection} image has no uniform scale")
        if frame.is_photo:
            return scale
        self.magnification = self._update_magnification(frame, estimate)
        if not (self._has_stated_scale or self._has_stated_lens):
            return scale
        self._first_size_wh = self._first_size_wh or size_wh
        frame_factor = self._update_lens(telemetry, self._first_size_wh, time_s)
        if self._survey.mm_per_px:
            frame_factor = max(self._first_size_wh) / max(size_wh)
        measured = self.magnification if self._has_stated_scale else Magnification()
        total = self._lens.add_unmeasured_zoom(measured.value, time_s)
        self._approach = total - self._lens.zoom
        if measured.uncertainty > _MAX_TRACKING_UNCERTAINTY:
            self._invalidate_scale(frame, "the change of range can no longer be distinguished from drift")
        if not scale or not self._is_valid:
            return None
        approach = self._approach if abs(self._approach) >= _MIN_APPLIED_MAGNIFICATION else 0
        return replace(
            scale,
            mm_per_px=scale.mm_per_px * frame_factor * math.exp(-self._lens.zoom - approach),
            relative_uncertainty=math.hypot(
                scale.relative_uncertainty, measured.uncertainty, self._reset_uncertainty, self._approach - approach
            ),
            range_m=self._survey.range_m * math.exp(-approach) if self._survey.range_m else scale.range_m,
        )

    def _warn_if_overridden(self, file_scale: PixelScale | None, scale: PixelScale) -> None:
        if file_scale and abs(scale.mm_per_px / file_scale.mm_per_px - 1) > file_scale.relative_uncertainty:
            message = "%s: using the stated mm_per_px=%g, although its georeferencing gives %.4g"
            log.warning(message, self._source, scale.mm_per_px, file_scale.mm_per_px)

    def _warn_if_lens_overridden(self, frame: Frame, telemetry: Telemetry) -> None:
        lens = estimate_field_of_view(self._survey, telemetry, frame.buffer.size_wh, is_photo=frame.is_photo)
        if lens and lens.overrides_survey:
            log.warning(
                "%s: ignoring the stated lens, because the telemetry shows another, with a field of view of %.0f°; "
                "if the telemetry is wrong, pass --mm-per-px",
                self._source,
                lens.angle_deg,
            )

    def _update_lens(self, telemetry: Telemetry, size_wh: tuple[int, int], time_s: float) -> float:
        """Return the factor that removes from `estimate_scale` any zoom since the first frame with lens telemetry."""
        if not self._lens.has_field_of_view:
            self._first_extent_per_range = None
        self._lens.read_telemetry(telemetry, size_wh, time_s)
        if not (field_of_view := estimate_field_of_view(self._survey, telemetry, size_wh, is_photo=False)):
            return 1
        if self._first_extent_per_range is None:
            self._first_extent_per_range = field_of_view.extent_per_range * math.exp(self._lens.zoom)
        return self._first_extent_per_range / field_of_view.extent_per_range

    def _update_magnification(self, frame: Frame, estimate: MotionEstimate) -> Magnification:
        size_wh = frame.buffer.size_wh
        if self._estimator:
            self._estimator.add_estimate(estimate)
            if estimate.is_keyframe and not estimate.is_measured:
                self._resume_after_reset(frame)
        else:
            self._estimator = MagnificationEstimator(size_wh)
            self._resume_after_reset(frame)
        if estimate.is_final:
            self._last_size_wh = size_wh
        return self._before_reset + self._estimator.magnification

    def _resume_after_reset(self, frame: Frame) -> None:
        """Assume that the range is unchanged, but only if it had stayed close to that of the first frame."""
        if not self._has_stated_scale:
            return
        if abs(self._approach) > _MAX_APPROACH_AT_RESET:
            self._invalidate_scale(frame, "the camera zoomed or changed its range, and then its motion was lost")
        elif self._survey.mm_per_px and _has_other_aspect_ratio(frame.buffer.size_wh, self._last_size_wh):
            self._invalidate_scale(frame, "the frame's aspect ratio changed")
        self._reset_uncertainty = max(self._reset_uncertainty, abs(self._approach))

    def _invalidate_scale(self, frame: Frame, cause: str) -> None:
        if self._is_valid:
            key = "mm_per_px" if self._survey.mm_per_px else "range_m"
            log.warning("%s: %s does not apply from frame %d, because %s", self._source, key, frame.index, cause)
        self._is_valid = False


def _has_other_aspect_ratio(size_wh: tuple[int, int], other_wh: tuple[int, int] | None) -> bool:
    if other_wh is None:
        return False
    return not math.isclose(
        max(size_wh) / min(size_wh), max(other_wh) / min(other_wh), rel_tol=_MAX_ASPECT_RATIO_CHANGE
    )
