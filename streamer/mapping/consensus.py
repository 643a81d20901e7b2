"""Finds the parts of cracks that most equally good photos of the same spot do not show.

Without this, every false detection in any photo would add to the union, which would then grow with the overlap.
"""

from collections.abc import Collection, Sequence

import numpy as np

from streamer.arrays import Array, Floats, Ints
from streamer.mapping.homography import compute_scales, get_corners, is_inside_image, transform_points
from streamer.mapping.links import KeyframeLink, collect_relief_ids
from streamer.mapping.nodes import find_nearby, group_indices, join_xy, stack_xy
from streamer.mapping.surface import Surface, SurfaceKeyframe, index_keyframes

_NEUTRAL_SCORE = 0.9
"""A detection with this score cancels one photo without it. Other scores are weighted by their log odds."""
_MIN_HIT_WEIGHT, _MAX_HIT_WEIGHT = 0.5, 2
_MARGIN_PX = 32
"""Nearer to a photo's border, too little of a crack may be in view to be detected."""
_MAX_PIXEL_SIZE_RATIO, _MIN_QUALITY_RATIO = 1.25, 0.6
"""A more distant or more blurred photo cannot contradict a detection."""
_HIT_RADIUS_RATIO = 1.3


def find_unconfirmed_nodes(
    nodes: Array,
    owners: Ints,
    view_scores: Floats,
    surfaces: Sequence[Surface],
    links: Sequence[KeyframeLink],
    partly_ignored_pass_ids: Collection[int],
) -> Array:
    """Return a mask of the union's unconfirmed nodes. A video's nodes are already confirmed across its frames."""
    is_unconfirmed = np.zeros(len(nodes), bool)
    scores = np.clip(view_scores, 0.5, 0.999)
    view_weights = np.log(scores / (1 - scores)) / np.log(_NEUTRAL_SCORE / (1 - _NEUTRAL_SCORE))
    view_weights = np.clip(view_weights, _MIN_HIT_WEIGHT, _MAX_HIT_WEIGHT)
    is_candidate = owners == np.arange(len(nodes))
    is_candidate[owners[~nodes["is_from_photo"]]] = False
    # Where the surface is not flat, its coordinates do not tell what another photo shows.
    relief_ids = collect_relief_ids(links)
    is_candidate &= ~np.isin(nodes["keyframe_id"], list(relief_ids))
    indices_by_keyframe, changed_points = group_indices(nodes["keyframe_id"]), _collect_changed_points(surfaces, links)
    for surface_index, local_indices in group_indices(nodes["surface"][is_candidate]).items():
        surface, indices = surfaces[surface_index], np.flatnonzero(is_candidate)[local_indices]
        photos = [posed for posed in surface.keyframes if posed.keyframe.is_photo]
        if len(photos) < 2:
            continue
        candidates, points = nodes[indices], nodes["point"][indices]
        quality_scores = {posed.id: posed.keyframe.quality_score for posed in photos}
        min_scores = _MIN_QUALITY_RATIO * np.array([quality_scores[key] for key in candidates["keyframe_id"].tolist()])
        hit_weights, miss_counts = np.zeros((2, len(indices)))
        for photo in photos:
            if not len(visible := _select_visible_points(photo, points)):
                continue
            own_nodes = nodes[indices_by_keyframe.get(photo.id, [])]
            nearest, is_hit = find_nearby(
                own_nodes["point"], points[visible], _HIT_RADIUS_RATIO * candidates["radius"][visible]
            )
            hit_weights[visible[is_hit]] += view_weights[own_nodes["view"][nearest[is_hit]]]
            if photo.keyframe.quality.problems or photo.pass_id in partly_ignored_pass_ids or photo.id in relief_ids:
                continue
            photo_xy = transform_points(np.linalg.inv(photo.matrix), stack_xy(points[visible]))
            miss_counts[visible] += (
                ~is_hit
                & is_inside_image(photo_xy, photo.keyframe.size_wh, _MARGIN_PX)
                & (compute_scales(photo.matrix, photo_xy) <= _MAX_PIXEL_SIZE_RATIO * candidates["pixel_size"][visible])
                & (photo.keyframe.quality_score >= min_scores[visible])
            )
        # Where the images themselves differ, a crack may have opened or been covered between the photos.
        _, is_changed = find_nearby(np.array(changed_points[surface_index], complex), points, 3 * candidates["radius"])
        is_unconfirmed[indices] = (miss_counts > hit_weights) & ~is_changed
    return is_unconfirmed


def _select_visible_points(photo: SurfaceKeyframe, points: Array) -> Ints:
    corners_xy = transform_points(photo.matrix, get_corners(photo.keyframe.size_wh))
    (left, top), (right, bottom) = corners_xy.min(axis=0), corners_xy.max(axis=0)
    return np.flatnonzero((points.real > left) & (points.real < right) & (points.imag > top) & (points.imag < bottom))


def _collect_changed_points(surfaces: Sequence[Surface], links: Sequence[KeyframeLink]) -> list[list[complex]]:
    posed_keyframes = index_keyframes(surfaces)
    points: list[list[complex]] = [[] for _ in surfaces]
    for link in links:
        for keyframe_id, points_xy in (
            (link.source_id, link.changed_source_points),
            (link.target_id, link.changed_target_points),
        ):
            if points_xy:
                index, posed = posed_keyframes[keyframe_id]
                points[index] += join_xy(transform_points(posed.matrix, np.array(points_xy))).tolist()
    return points
