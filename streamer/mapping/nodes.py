"""Projects the stored nodes of all views onto their surfaces, as one table."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamer.arrays import Array, Floats, Ints
from streamer.inspection.geometry import Points, find_nearest
from streamer.inspection.keyframe import STORED_NODE_DTYPE, Keyframe
from streamer.inspection.undistortion import undistort_pixels
from streamer.mapping.homography import compute_jacobians, is_inside_image, measure_hull_margins, transform_points
from streamer.mapping.surface import Surface, SurfaceKeyframe, index_keyframes

_NODE_DTYPE = np.dtype(
    [
        ("view", int),  # An index into the views.
        ("surface", int),  # An index into the surfaces.
        ("keyframe_id", int),
        ("observer", int),  # Equal for the nodes of one photo, or of one track of a video.
        ("is_from_photo", bool),
        ("point", complex),  # This and all sizes are in surface units.
        ("direction", complex),
        ("length", float),
        ("width", float),
        ("width_error", float),
        ("width_spread", float),
        ("is_at_junction", bool),
        ("pixel_size", float),
        ("radius", float),  # Another view's node within this distance is the same part of the crack.
        ("quality", float),  # Higher for a sharper or a closer view.
        ("is_at_border", bool),  # Of a photo, or of the part of a keyframe that is known to lie on its surface.
        ("is_borrowed", bool),  # True if the node's view belongs to another crack. `view` is then invalid.
        ("view_point", complex),
    ]
)
MIN_DIRECTION_COSINE = np.cos(np.radians(35))
"""Between two nodes that show one crack, and not a crossing."""
_ALONG_RADIUS_PX, _MIN_ACROSS_RADIUS_PX = 11, 7
_MAX_REGISTRATION_RADIUS_PX = 40
_BORDER_PX, _BORDER_QUALITY_RATIO = 24, 0.25
_MAX_DEPTH_RATIO = 5


class StoredView(NamedTuple):
    """A crack in one photo, or one track of a video."""

    pass_id: int
    node_bytes: bytes

    @property
    def nodes(self) -> Array:
        return np.frombuffer(self.node_bytes, STORED_NODE_DTYPE)


def stack_xy(points: Points) -> Floats:
    return np.stack([points.real, points.imag], axis=-1).astype(float)


def join_xy(points_xy: Floats) -> Points:
    return np.asarray(points_xy[..., 0] + 1j * points_xy[..., 1])


def group_indices(keys: Ints) -> dict[int, Ints]:
    """Return the ascending indices of each distinct key."""
    order = np.argsort(keys, kind="stable")
    unique_keys, starts = np.unique(keys[order], return_index=True)
    groups = (order[start:end] for start, end in pairwise([*starts.tolist(), len(keys)]))
    return dict(zip(unique_keys.tolist(), groups, strict=True))


def find_nearby(points: Points, queries: Points, radii: Floats) -> tuple[Ints, Array]:
    """Return each query's nearest index in `points`, and whether that is within the query's radius."""
    margin, origin = radii.max(initial=0), queries[:1].sum()
    is_candidate = (points.real >= queries.real.min() - margin) & (points.real <= queries.real.max() + margin)
    is_candidate &= (points.imag >= queries.imag.min() - margin) & (points.imag <= queries.imag.max() + margin)
    candidates = np.flatnonzero(is_candidate)
    nearest, distances = find_nearest(points[candidates] - origin, queries - origin)
    return np.append(candidates, 0)[nearest], distances <= radii


def compute_priorities(nodes: Array) -> Floats:
    """Of several nodes that show one part of a crack, that with the highest priority represents it."""
    return np.asarray(nodes["quality"] * np.where(nodes["is_at_border"], _BORDER_QUALITY_RATIO, 1))


def convert_to_keyframe_pixels(keyframe: Keyframe, points: Points) -> Floats:
    """Points outside the frame, or outside the domain of the lens model, keep their distortion."""
    points_xy = stack_xy(points)
    if not keyframe.telemetry or not (lens := keyframe.telemetry.lens):
        return points_xy
    undistorted_xy = undistort_pixels(lens, points_xy)
    return np.where(np.isnan(undistorted_xy), points_xy, undistorted_xy)


def project_views(views: Sequence[StoredView], surfaces: Sequence[Surface]) -> Array:
    """Return the nodes in order of view. A view is omitted if one of its keyframes could not be stored."""
    keyframes = {
        (posed.pass_id, posed.keyframe.frame_index): (surface_index, posed)
        for surface_index, posed in index_keyframes(surfaces).values()
    }
    stored = np.frombuffer(b"".join(view.node_bytes for view in views), STORED_NODE_DTYPE)
    view_indices = np.repeat(np.arange(len(views)), [len(view.nodes) for view in views])
    stored = stored.take(np.lexsort((stored["frame_index"], view_indices)))
    pass_ids = np.array([view.pass_id for view in views], int)[view_indices]
    nodes, is_omitted = np.zeros(len(stored), _NODE_DTYPE), np.zeros(len(views), bool)
    for pass_id, pass_indices in group_indices(pass_ids).items():
        for frame_index, local_indices in group_indices(stored["frame_index"][pass_indices]).items():
            indices = pass_indices[local_indices]
            if (pass_id, frame_index) in keyframes:
                surface_index, posed = keyframes[pass_id, frame_index]
                nodes[indices] = _project_nodes(stored.take(indices), posed)
                nodes["surface"][indices] = surface_index
            else:
                is_omitted[view_indices[indices]] = True
    nodes["view"] = view_indices
    nodes["observer"] = np.where(nodes["is_from_photo"], nodes["keyframe_id"], -1 - view_indices)
    return nodes.compress(~is_omitted[view_indices])


def _limit_depth(posed: SurfaceKeyframe, points_xy: Floats) -> Floats:
    """Move points away from the horizon. A video's node can lie beyond it, outside a very oblique keyframe."""
    centre_xy, depth_row = np.divide(posed.keyframe.size_wh, 2), posed.matrix[2]
    fractions = (centre_xy - points_xy) @ depth_row[:2] / (centre_xy @ depth_row[:2] + depth_row[2])
    excesses = np.maximum(fractions / (1 - 1 / _MAX_DEPTH_RATIO), 1)
    return np.asarray(centre_xy + (points_xy - centre_xy) / excesses[:, None])


def _project_nodes(stored: Array, posed: SurfaceKeyframe) -> Array:
    keyframe, points, directions = posed.keyframe, stored["point"].astype(complex), stored["direction"]
    points_xy = convert_to_keyframe_pixels(keyframe, points)
    valid_xy = _limit_depth(posed, points_xy)
    jacobians = compute_jacobians(posed.matrix, valid_xy)
    tangents, normals = (
        join_xy((jacobians @ (convert_to_keyframe_pixels(keyframe, points + step) - points_xy)[..., None])[..., 0])
        for step in (directions, 1j * directions)
    )
    # The width is perpendicular to the projected tangent, which the projected normal need not be.
    length_factors = np.abs(tangents)
    width_factors = np.abs((normals * tangents.conj()).imag) / length_factors
    nodes = np.zeros(len(stored), _NODE_DTYPE)
    nodes["keyframe_id"], nodes["is_from_photo"] = posed.id, keyframe.is_photo
    nodes["point"], nodes["direction"] = join_xy(transform_points(posed.matrix, valid_xy)), tangents / length_factors
    nodes["length"] = length_factors * stored["length_px"]
    for name in ("width", "width_error", "width_spread"):
        nodes[name] = width_factors * stored[f"{name}_px"]
    nodes["is_at_junction"], nodes["view_point"] = stored["is_at_junction"], stored["view_point"]
    nodes["pixel_size"] = pixel_sizes = np.sqrt(length_factors * width_factors)
    nodes["quality"] = (keyframe.quality_score if keyframe.is_photo else stored["width_quality"]) / width_factors
    nodes["is_at_border"] = keyframe.is_photo and ~is_inside_image(stack_xy(points), keyframe.size_wh, _BORDER_PX)
    if posed.plane_outline:
        nodes["is_at_border"] |= measure_hull_margins(np.array(posed.plane_outline), points_xy) < 0
    across_radii = np.maximum(_MIN_ACROSS_RADIUS_PX * pixel_sizes, np.nan_to_num(nodes["width"]) / 2)
    across_radii = np.maximum(across_radii, np.minimum(2 * posed.error, _MAX_REGISTRATION_RADIUS_PX * pixel_sizes))
    nodes["radius"] = np.hypot(_ALONG_RADIUS_PX * length_factors, across_radii)
    return nodes
