"""Finds the views that show one physical crack, and selects each part of that crack from its best view."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from streamer.arrays import Array, Ints
from streamer.mapping.components import label_components
from streamer.mapping.continuations import find_continuations
from streamer.mapping.links import KeyframeLink
from streamer.mapping.nodes import MIN_DIRECTION_COSINE, compute_priorities, find_nearby, group_indices
from streamer.mapping.seams import match_across_seams, merge_owners
from streamer.mapping.surface import Surface

_MIN_SHARED_LENGTH_PX, _MIN_SHARED_FRACTION = 40, 0.5
"""Two views show one crack if their centrelines coincide over this length, or over this fraction of the shorter."""


def match_views(nodes: Array, surfaces: Sequence[Surface], seams: Sequence[KeyframeLink]) -> tuple[list[Ints], Ints]:
    """Return the node indices of each physical crack, and for each node the index of the node that represents it.

    The nodes that represent themselves are the union of a crack's views.
    """
    seam_pairs, priorities = match_across_seams(nodes, surfaces, seams)
    seam_ids = defaultdict(list)
    for seam in seams:
        seam_ids[seam.source_id].append(seam.target_id)
        seam_ids[seam.target_id].append(seam.source_id)
    owners, continued_views = np.arange(len(nodes)), []
    for indices in group_indices(nodes["surface"]).values():
        owners[indices] = indices[_find_owners(nodes[indices], seam_ids)]
        continued_views += find_continuations(nodes[indices]).tolist()
    covered = np.flatnonzero(owners != np.arange(len(nodes)))
    is_parallel = np.abs((nodes["direction"][covered] / nodes["direction"][owners[covered]]).real)
    covered = covered[is_parallel >= MIN_DIRECTION_COSINE]
    pairs = np.concatenate([np.column_stack([covered, owners[covered]]), seam_pairs])
    labels = _label_views(nodes, pairs, continued_views)[nodes["view"]]
    cracks = list(group_indices(labels).values())
    # Where two different cracks cross or touch, each keeps its own nodes.
    for crack_indices in cracks:
        if (labels[owners[crack_indices]] != labels[crack_indices]).any():
            for local_indices in group_indices(nodes["surface"][crack_indices]).values():
                indices = crack_indices[local_indices]
                owners[indices] = indices[_find_owners(nodes[indices], seam_ids)]
    seam_pairs = seam_pairs[labels[seam_pairs[:, 0]] == labels[seam_pairs[:, 1]]]
    return cracks, merge_owners(nodes, owners, seam_pairs, priorities)


def _find_owners(nodes: Array, seam_ids: Mapping[int, list[int]]) -> Ints:
    """Take the nodes of one surface in descending order of quality, skipping those that a better view has covered.

    `seam_ids` has, for a keyframe, those whose nodes may be displaced from its own on the surface.
    """
    owners = np.arange(len(nodes))
    if (nodes["observer"] == nodes["observer"][0]).all():
        return owners
    keys = np.column_stack([nodes["observer"], nodes["keyframe_id"], nodes["is_at_border"]])
    priorities = compute_priorities(nodes)
    chunks = group_indices(np.unique(keys, axis=0, return_inverse=True)[1].ravel()).values()
    points, observers, kept = nodes["point"].copy(), nodes["observer"].copy(), np.empty(0, int)
    for chunk in sorted(chunks, key=lambda chunk: -priorities[chunk].mean()):
        others = kept[observers[kept] != observers[chunk[0]]]
        if displaced_ids := seam_ids.get(nodes["keyframe_id"][chunk[0]]):
            others = others[~np.isin(nodes["keyframe_id"][others], displaced_ids)]
        is_covered = np.zeros(len(chunk), bool)
        if len(others):
            nearest, _ = find_nearby(
                points[others], points[chunk], np.full(len(chunk), 3 * nodes["radius"][chunk].max())
            )
            nearest = others[nearest]
            radii = np.maximum(nodes["radius"][chunk], nodes["radius"][nearest])
            is_covered = np.abs(points[chunk] - points[nearest]) <= radii
            owners[chunk[is_covered]] = nearest[is_covered]
        kept = np.append(kept, chunk[~is_covered])
    return owners


def _label_views(nodes: Array, pairs: Ints, continued_views: list[list[int]]) -> Ints:
    """Return one label for each view, given pairs of coinciding nodes, and pairs of views that continue each other."""
    views, lengths_px = nodes["view"], nodes["length"] / nodes["pixel_size"]
    view_lengths_px = np.bincount(views, lengths_px)
    shared_lengths_px: Counter[tuple[int, int]] = Counter()
    for index, other_view in np.unique(np.column_stack([pairs[:, 0], views[pairs[:, 1]]]), axis=0).tolist():
        shared_lengths_px[views[index], other_view] += lengths_px[index]
    coinciding_views = [
        pair
        for pair, length_px in shared_lengths_px.items()
        if length_px >= min(_MIN_SHARED_LENGTH_PX, _MIN_SHARED_FRACTION * view_lengths_px[list(pair)].min())
    ]
    return label_components(len(view_lengths_px), [*continued_views, *coinciding_views])
