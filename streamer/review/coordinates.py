"""Converts between the coordinates of a request, of a surface, of a keyframe and of its original frame."""

from collections.abc import Container

import numpy as np

from streamer.arrays import Floats, Ints
from streamer.errors import InputError
from streamer.events import Polyline
from streamer.inspection.geometry import Points
from streamer.inspection.keyframe import Keyframe
from streamer.mapping.homography import compute_scales, transform_points
from streamer.mapping.nodes import convert_to_keyframe_pixels, join_xy, stack_xy
from streamer.mapping.surface import Surface, SurfaceKeyframe
from streamer.results.shape_edits import KeyframeAnchor

_MAX_COORDINATE = 1e7
_NEWTON_ITERATIONS = 8
_MARGIN_PX = 32
"""Nearer to the border of a frame, a width profile may not fit."""


def find_surface(
    surfaces: list[Surface], name: str | None, keyframe_id: int | None
) -> tuple[int, SurfaceKeyframe | None] | None:
    """Return the index of the surface that has `name` or the keyframe, and that keyframe."""
    for index, surface in enumerate(surfaces):
        keyframe = next((posed for posed in surface.keyframes if posed.id == keyframe_id), None)
        if keyframe or surface.name == name:
            return index, keyframe
    return None


def convert_to_surface(polyline: Polyline, keyframe: SurfaceKeyframe | None) -> Points:
    """`polyline` is in the pixels of `keyframe`, or in surface coordinates already if that is None."""
    points_xy = np.array(polyline, float)
    if np.abs(points_xy).max() > _MAX_COORDINATE:
        raise InputError("a point lies far outside the image")
    return join_xy(transform_points(keyframe.matrix, points_xy) if keyframe else points_xy)


def convert_to_keyframe(points: Points, posed: SurfaceKeyframe) -> Floats:
    return transform_points(np.linalg.inv(posed.matrix), stack_xy(points))


def distort_points(keyframe: Keyframe, points_xy: Floats) -> Points:
    """Return the pixels of the original frame that `convert_to_keyframe_pixels` maps to `points_xy`."""
    targets = points = join_xy(points_xy)
    if keyframe.telemetry and keyframe.telemetry.lens:
        for _ in range(_NEWTON_ITERATIONS):
            current_xy, *shifted_xy = (convert_to_keyframe_pixels(keyframe, points + step) for step in (0, 1, 1j))
            jacobians = np.stack([item - current_xy for item in shifted_xy], axis=-1)
            points = points + join_xy((np.linalg.pinv(jacobians) @ (stack_xy(targets) - current_xy)[..., None])[..., 0])
    return points


def select_keyframes(
    surface: Surface, points: Points, excluded_pass_ids: Container[int] = ()
) -> tuple[list[SurfaceKeyframe], Ints]:
    """Return a few keyframes that show `points`, and for each point the index of its keyframe, or -1 if it has none."""
    candidates, visibilities, weights = [], [], []
    for posed in surface.keyframes:
        pixels_xy = convert_to_keyframe(points, posed)
        margins_px = np.minimum(pixels_xy + 0.5, np.subtract(posed.keyframe.size_wh, 0.5) - pixels_xy).min(axis=1)
        if posed.pass_id not in excluded_pass_ids and (is_visible := margins_px >= 0).any():
            pixel_size = float(np.median(compute_scales(posed.matrix, pixels_xy[is_visible])))
            candidates.append(posed)
            visibilities.append(is_visible * np.where(margins_px >= _MARGIN_PX, 1, 0.5))
            weights.append((0.25 + posed.keyframe.quality_score) / pixel_size)
    selected, indices = list[SurfaceKeyframe](), np.full(len(points), -1)
    while candidates and (scores := np.array(visibilities) @ (indices < 0) * weights).any():
        indices[(indices < 0) & (visibilities[scores.argmax()] > 0)] = len(selected)
        selected.append(candidates[scores.argmax()])
    return selected, indices


def build_anchor(posed: SurfaceKeyframe) -> KeyframeAnchor:
    return KeyframeAnchor(posed.id, posed.pass_id, posed.keyframe.frame_key)
