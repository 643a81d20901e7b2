"""Removes a calibrated lens's distortion, keeping the scale at the principal point and the size of the image."""

from functools import lru_cache

import cv2
import numpy as np

from streamer.arrays import Array, Floats
from streamer.sources.telemetry.lens import LensModel

_GRID_SIZE = 96
_NEWTON_ITERATIONS = 12


def undistort_pixels(lens: LensModel, points_xy: Floats) -> Floats:
    """The result is NaN where the lens model has no inverse."""
    return np.asarray(lens.undistort_points(points_xy) * lens.focal_length_px + lens.principal_point_xy)


def undistort_image(image: Array, lens: LensModel) -> Array:
    """`image` is the whole frame at any resolution."""
    height, width = image.shape[:2]
    map_xy = cv2.resize(_compute_displacement_grid(lens.resize((width, height))), (width, height))
    map_xy[..., 0] += np.arange(width)
    map_xy[..., 1] += np.arange(height)[:, None]
    return cv2.remap(image, map_xy[..., 0], map_xy[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@lru_cache(8)
def _compute_displacement_grid(lens: LensModel) -> Floats:
    """Return the offset from each undistorted grid point to its distorted position, by a damped Newton iteration."""
    axes = [(np.arange(_GRID_SIZE) + 0.5) * side / _GRID_SIZE - 0.5 for side in lens.size_wh]
    target_xy = np.stack(np.meshgrid(*axes), axis=-1)
    points_xy = (target_xy + lens.principal_point_xy) / 2
    for _ in range(_NEWTON_ITERATIONS):
        current_xy = undistort_pixels(lens, points_xy)
        slopes = np.linalg.norm(undistort_pixels(lens, points_xy + 0.5**0.5) - current_xy, axis=-1, keepdims=True)
        next_xy = points_xy + (target_xy - current_xy) / np.maximum(slopes, 1)
        points_xy = np.where(np.isnan(undistort_pixels(lens, next_xy)), points_xy, next_xy)
    return np.asarray(points_xy - target_xy, np.float32)
