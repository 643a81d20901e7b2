"""Matches nodes through the links that surface coordinates do not represent, as around a corner or on a cylinder."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from streamer.arrays import Array, Floats, Ints
from streamer.mapping.homography import PointMap, estimate_scales, is_inside_image, transform_points
from streamer.mapping.links import KeyframeLink, collect_relief_ids
from streamer.mapping.nodes import (
    MIN_DIRECTION_COSINE,
    compute_priorities,
    find_nearby,
    group_indices,
    join_xy,
    stack_xy,
)
from streamer.mapping.surface import Surface, SurfaceKeyframe, index_keyframes

_MAX_RADIUS_RATIO = 3
_FORESHORTENING_EXPONENT = 12
"""A relief's foreshortening is not corrected, so a view at 25° has half the priority of one that faces the surface."""


def match_across_seams(nodes: Array, surfaces: Sequence[Surface], seams: Sequence[KeyframeLink]) -> tuple[Ints, Floats]:
    """Return pairs of coinciding nodes, and each node's priority, which is lower where another view magnifies it."""
    posed_keyframes, all_pairs, zooms = index_keyframes(surfaces), [np.empty((0, 2), int)], np.ones(len(nodes))
    indices_by_surface, indices_by_keyframe = group_indices(nodes["surface"]), group_indices(nodes["keyframe_id"])
    relief_ids = collect_relief_ids(seams)

    def select_nodes(keyframe_id: int) -> Ints | None:
        """On a relief, only a photo's own nodes are at a known position in it. A video's are spread over keyframes."""
        surface_index, posed = posed_keyframes[keyframe_id]
        if keyframe_id in relief_ids and posed.keyframe.is_photo:
            return indices_by_keyframe.get(keyframe_id)
        return indices_by_surface.get(surface_index)

    for seam in seams:
        for own_id, other_id in ((seam.source_id, seam.target_id), (seam.target_id, seam.source_id)):
            indices, other_indices = select_nodes(own_id), select_nodes(other_id)
            if indices is not None and other_indices is not None:
                to_other = partial(seam.transform_points, is_inverse=own_id == seam.target_id)
                pairs, pair_zooms = _match_nodes(
                    nodes,
                    indices,
                    other_indices,
                    posed_keyframes[own_id][1],
                    posed_keyframes[other_id][1],
                    to_other,
                    0 if seam.relief_bytes else seam.error_px,
                )
                all_pairs.append(pairs)
                if own_id in relief_ids:
                    np.fmax.at(zooms, pairs[:, 0], pair_zooms)
    return np.concatenate(all_pairs), compute_priorities(nodes) / zooms**_FORESHORTENING_EXPONENT


def merge_owners(nodes: Array, owners: Ints, pairs: Ints, priorities: Floats) -> Ints:
    """Return `owners`, after each owner in `pairs` has yielded to the best owner that shows the same point."""
    order = np.argsort(-priorities, kind="stable")
    ranks = np.argsort(order)
    indices, others = pairs[owners[pairs[:, 0]] == pairs[:, 0]].T
    # Two keyframes may be linked only through a third. Following longer paths would move along the crack.
    best_ranks = ranks[owners]
    np.minimum.at(best_ranks, pairs[:, 0], ranks[owners[pairs[:, 1]]])
    rank_pairs = np.column_stack([np.tile(ranks[indices], 2), np.append(ranks[owners[others]], best_ranks[others])])
    replacements, observers = np.arange(len(nodes)), nodes["observer"]
    for index, better_index in order[np.unique(rank_pairs[rank_pairs[:, 1] < rank_pairs[:, 0]], axis=0)].tolist():
        # Two nodes of one view may be paired with the same node of a more distant view.
        if replacements[index] == index and observers[replacements[better_index]] != observers[index]:
            replacements[index] = replacements[better_index]
    return np.asarray(replacements[owners])


def _match_nodes(
    nodes: Array,
    indices: Ints,
    other_indices: Ints,
    own: SurfaceKeyframe,
    other: SurfaceKeyframe,
    to_other: PointMap,
    error_px: float,
) -> tuple[Ints, Floats]:
    """Return pairs of one of `indices` and its nearest of `other_indices`, and the zoom of `other` at each pair."""
    to_own, points = np.linalg.inv(own.matrix), nodes["point"][indices]
    own_xy = transform_points(to_own, stack_xy(points))
    is_shared = is_inside_image(own_xy, own.keyframe.size_wh)
    indices, own_xy = indices[is_shared], own_xy[is_shared]
    other_xy = to_other(own_xy)
    is_shared = is_inside_image(other_xy, other.keyframe.size_wh)
    if not len(indices := indices[is_shared]):
        return np.empty((0, 2), int), np.empty(0)
    own_xy, points = own_xy[is_shared], join_xy(transform_points(other.matrix, other_xy[is_shared]))
    candidates, zooms = nodes[other_indices], estimate_scales(to_other, own_xy)
    max_radius = _MAX_RADIUS_RATIO * candidates["radius"].max()
    nearest, is_near = find_nearby(candidates["point"], points, np.full(len(points), max_radius))
    candidates = candidates[nearest]
    # A foreshortened view is compressed in one direction, in which its errors are magnified by the ratio of the areas.
    radii = np.fmax(zooms**2, 1) * np.maximum(candidates["radius"], 2 * error_px * candidates["pixel_size"])
    is_near &= np.abs(candidates["point"] - points) <= radii
    tips_xy = transform_points(to_own, stack_xy((nodes["point"] + nodes["direction"] * nodes["radius"] / 4)[indices]))
    directions = np.exp(1j * np.angle(join_xy(transform_points(other.matrix, to_other(tips_xy))) - points))
    is_near &= ~(np.abs((directions * candidates["direction"].conj()).real) < MIN_DIRECTION_COSINE)
    return np.column_stack([indices, other_indices[nearest]])[is_near], zooms[is_near]
