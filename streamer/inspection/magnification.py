"""Accumulates the change in image scale that odometry measures, while rejecting drift.

Magnifications are natural logarithms, so they add. A positive value means that the surface appears larger.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from streamer.inspection.alignment import Alignment
from streamer.inspection.geometry import compute_image_centre, convert_to_xy
from streamer.inspection.odometry import MotionEstimate

_MIN_MAGNIFICATION = 0.003
_DRIFT_PER_FRAME_LENGTH = 0.03
"""The magnification that lens distortion and parallax can imitate while the view moves by the frame's longer side."""
_RELATIVE_SIGMA = 0.015
"""The standard error of a similarity transform's magnification, as a fraction of it."""
_SIGNIFICANCE_SIGMAS = 3
_MIN_AFFINE_TRAVEL, _MIN_AFFINE_POINT_COUNT = 0.03, 6
_MAX_OBLIQUE_MAGNIFICATION_RATIO = 4
"""An oblique view cannot explain more magnification than this for each frame length of travel."""
_AFFINE_THRESHOLD = 0.004
"""The RANSAC inlier threshold, as a fraction of the frame's longer side."""
_MIN_ORBIT_FALLOFF = 0.5
"""In an orbit, the flow at x frame lengths from the centre is slower by at least this times x², as a fraction."""
_MIN_ORBIT_POINT_COUNT, _REWEIGHTING_COUNT = 15, 4


@dataclass(frozen=True)
class Magnification:
    value: float = 0
    variance: float = 0
    rejected: float = 0
    """The sum of the changes that are too small to be distinguished from drift, and so are not in `value`."""
    oblique: float = 0
    """The growth of the patches that cross a frame which views the surface at an angle. It is not in `value`."""

    def __add__(self, other: "Magnification") -> "Magnification":
        return Magnification(
            self.value + other.value,
            self.variance + other.variance,
            self.rejected + other.rejected,
            self.oblique + other.oblique,
        )

    @property
    def uncertainty(self) -> float:
        """The half-width of the scale's interval, as a fraction of the scale."""
        return math.expm1(min(math.hypot(2 * math.sqrt(self.variance), self.rejected), 1))


class MagnificationEstimator:
    """Sums one measurement for each keyframe, so the error grows with the distance flown and not with time."""

    def __init__(self, size_wh: tuple[int, int]) -> None:
        """`size_wh` is the resolution of the odometry's first frame."""
        self._size_wh = size_wh
        self._at_keyframe = self._since_keyframe = Magnification()
        self._last_zoom = 1.0
        """The zoom of the alignment from which `_since_keyframe` was measured."""

    @property
    def magnification(self) -> Magnification:
        return self._at_keyframe + self._since_keyframe

    def add_estimate(self, estimate: MotionEstimate) -> None:
        if alignment := estimate.keyframe_alignment:
            zoom = abs(alignment.transform.scale_rotation)
            if estimate.is_keyframe or abs(zoom - self._last_zoom) > _MIN_MAGNIFICATION:
                self._since_keyframe, self._last_zoom = _measure_magnification(alignment, self._size_wh), zoom
        if estimate.is_keyframe:
            self._at_keyframe, self._since_keyframe, self._last_zoom = self.magnification, Magnification(), 1


def _measure_magnification(alignment: Alignment, size_wh: tuple[int, int]) -> Magnification:
    centre, frame_length_px = compute_image_centre(size_wh), max(size_wh)
    displacement = alignment.transform(centre) - centre
    travel = abs(displacement) / frame_length_px
    value = math.log(abs(alignment.transform.scale_rotation))
    variance, oblique = (_RELATIVE_SIGMA * value) ** 2, 0.0
    if travel >= _MIN_AFFINE_TRAVEL and abs(value) < _MAX_OBLIQUE_MAGNIFICATION_RATIO * travel:
        direction = displacement / abs(displacement)
        fit = _fit_orbit(alignment, centre, direction * frame_length_px)
        if not (fit := fit or _fit_range_change(alignment, direction, frame_length_px)):
            return Magnification(rejected=value)
        fitted_value, variance = fit
        value, oblique = fitted_value, value - fitted_value
    if abs(value) > _MIN_MAGNIFICATION + _DRIFT_PER_FRAME_LENGTH * travel + _SIGNIFICANCE_SIGMAS * math.sqrt(variance):
        return Magnification(value, variance, oblique=oblique)
    return Magnification(rejected=value, oblique=oblique)


def _fit_orbit(alignment: Alignment, centre: complex, axis: complex) -> tuple[float, float] | None:
    """Return the magnification and its variance if the camera orbits the surface, as around a pier, or else None.

    In an orbit, the image moves fastest at its centre. Foreshortening changes the stretch along the motion, so only the
    stretch across it measures the range. `axis` has the direction of the motion and the length of the frame.
    """
    if len(alignment.source_points) < _MIN_ORBIT_POINT_COUNT:
        return None
    source, target = ((points - centre) / axis for points in (alignment.source_points, alignment.target_points))
    midpoints, flow = (source + target) / 2, target - source
    x, y = midpoints.real, midpoints.imag
    terms, weights = np.column_stack([np.ones(len(x)), x * x, y, x, x * y, x * x * y]), np.ones(len(x))
    for _ in range(_REWEIGHTING_COUNT):  # Iteratively reweighted least squares, since some matches are outliers.
        covariance = np.linalg.pinv(terms.T * weights @ terms)
        coefficients = covariance @ (terms.T * weights @ flow)
        squared_residuals = np.abs(terms @ coefficients - flow) ** 2
        weights = 1 / (1 + squared_residuals / _AFFINE_THRESHOLD**2)
    variances = covariance.diagonal() * np.average(squared_residuals, weights=weights) / 2
    central_flow, falloff, stretch = coefficients[0].real, -coefficients[1].real, coefficients[2].imag
    if falloff < _MIN_ORBIT_FALLOFF * abs(central_flow) + _SIGNIFICANCE_SIGMAS * math.sqrt(variances[1]):
        return None
    return float(stretch), float(variances[2])


def _fit_range_change(alignment: Alignment, direction: complex, frame_length_px: int) -> tuple[float, float] | None:
    """Return the magnification that is not due to an oblique view, and its variance, or None if the fit fails.

    As a camera passes a surface at an angle, each patch grows by some factor s across `direction` and by s² along it,
    although the scale of the frame is constant. Dividing the square of one stretch by the other cancels s.
    """
    source_xy = convert_to_xy((alignment.source_points - alignment.source_points.mean()) / direction)
    target_xy = convert_to_xy(alignment.target_points)
    matrix, inlier_mask = cv2.estimateAffine2D(
        source_xy, target_xy, ransacReprojThreshold=_AFFINE_THRESHOLD * frame_length_px, maxIters=100, refineIters=3
    )
    if matrix is None or inlier_mask.sum() < _MIN_AFFINE_POINT_COUNT or (area := np.linalg.det(matrix[:, :2])) <= 0:
        return None
    source_xy, target_xy = (points_xy[inlier_mask.ravel() > 0] for points_xy in (source_xy, target_xy))
    along = math.hypot(*matrix[:, 0])
    across = area / along
    residuals_px = source_xy @ matrix[:, :2].T + matrix[:, 2] - target_xy
    residual_variance = np.square(residuals_px).sum() / (2 * len(source_xy) - matrix.size)
    offsets_xy = source_xy - source_xy.mean(axis=0)
    along_variance, across_variance = (
        residual_variance * np.linalg.inv(offsets_xy.T @ offsets_xy + np.eye(2)).diagonal()
    )
    return math.log(across**2 / along), float(4 * across_variance / across**2 + along_variance / along**2)
