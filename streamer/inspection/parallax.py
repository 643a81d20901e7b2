"""Measures the motion of a surface that a similarity transform does not describe, as in a flight around a pier.

Without this correction, the nodes of a track drift off their crack, which then gets new nodes and is measured twice.
"""

import numpy as np

from streamer.inspection.alignment import Alignment, Thumbnail, align_by_optical_flow
from streamer.inspection.geometry import Points, ResidualWarp, SimilarityTransform, find_neighbours, is_inside_box

_MIN_STEP_DISPLACEMENT = 0.02
"""As a fraction of the frame. The parallax of a shorter step is lost in the noise."""
_MIN_RELATIVE_RESIDUAL, _RESIDUAL_QUANTILE = 0.12, 0.85
"""A step has parallax if this quantile of the points deviates from its transform by this fraction of their motion."""
_MIN_POINT_COUNT, _NEIGHBOUR_COUNT = 20, 3


class ParallaxEstimator:
    def __init__(self, thumbnail: Thumbnail, size_wh: tuple[int, int]) -> None:
        self._reference, self._size_wh, self._from_reference = thumbnail, size_wh, SimilarityTransform()

    def add_frame(
        self, thumbnail: Thumbnail, transform: SimilarityTransform, alignment: Alignment | None
    ) -> ResidualWarp | None:
        """Return the correction to apply after `transform`. `alignment` is that of the frame to its keyframe."""
        reference, step = self._reference, transform @ self._from_reference
        self._from_reference = step
        if step.measure_displacement(self._size_wh) < _MIN_STEP_DISPLACEMENT:
            return None
        self._reference, self._from_reference = thumbnail, SimilarityTransform()
        if not alignment or alignment.has_few_outliers:
            return None
        return _measure_parallax(reference, thumbnail, step)


def _measure_parallax(source: Thumbnail, target: Thumbnail, step: SimilarityTransform) -> ResidualWarp | None:
    prior = target.to_frame.inverse @ step @ source.to_frame
    alignment = align_by_optical_flow(source, target, prior, source.corners)
    if not alignment or len(alignment.source_points) < _MIN_POINT_COUNT:
        return None
    origins = source.to_frame(alignment.source_points)
    predicted = step(origins)
    residuals = target.to_frame(alignment.target_points) - predicted

    def interpolate_residuals(points: Points) -> Points:
        neighbours = residuals[find_neighbours(predicted, points, _NEIGHBOUR_COUNT)[0]]
        return np.asarray(np.median(neighbours.real, axis=1) + 1j * np.median(neighbours.imag, axis=1))

    residual_px = np.quantile(np.abs(interpolate_residuals(predicted)), _RESIDUAL_QUANTILE)
    if residual_px < _MIN_RELATIVE_RESIDUAL * np.median(np.abs(predicted - origins)):
        return None

    def warp_points(points: Points) -> Points:
        points = points.copy()
        if (is_visible := is_inside_box(target.to_frame.inverse(points), (0, 0, *target.size_wh))).any():
            points[is_visible] += interpolate_residuals(points[is_visible])
        return points

    return ResidualWarp(warp_points=warp_points)
