"""Separates cracks that only a minority of the photos joins.

One photo that bridges the gap between two cracks would otherwise make them one finding, whatever the others show.
"""

import numpy as np

from streamer.arrays import Array, Ints
from streamer.inspection.geometry import find_nearest, find_neighbours
from streamer.mapping.components import label_components
from streamer.mapping.nodes import find_nearby, group_indices

_NEIGHBOUR_COUNT = 12
_MAX_GAP_PX = 96
"""The gap that an observation bridges, plus two node spacings."""
_MIN_PART_LENGTH_PX = 64


def split_crack(nodes: Array, owners: Ints, is_selected: Array) -> tuple[Ints, Ints]:
    """Return the label of the part that each node belongs to, and that each view belongs to. Every part has a view.

    `nodes` are those of one crack, with views numbered from 0. `is_selected` marks its union.
    """
    view_count, union = int(nodes["view"].max()) + 1, nodes[is_selected]
    has_fragments = len(np.unique(nodes["observer"])) < view_count
    if not has_fragments or not nodes["is_from_photo"].all() or len(np.unique(nodes["surface"])) > 1:
        return np.zeros(len(nodes), int), np.zeros(view_count, int)
    union_labels = _label_parts(nodes, union)
    labels = union_labels[find_nearest(union["point"], nodes["point"][owners])[0]]
    is_long = np.bincount(union_labels, union["length"] / union["pixel_size"]) >= _MIN_PART_LENGTH_PX
    weights = nodes["length"] * np.where(is_long[labels], 1, 1e-6)
    view_labels = np.array(
        [np.bincount(labels[indices], weights[indices]).argmax() for indices in group_indices(nodes["view"]).values()]
    )
    for label, indices in group_indices(labels).items():
        if label not in view_labels:
            labels[indices] = view_labels[np.bincount(nodes["view"][indices]).argmax()]
    return labels, view_labels


def _label_parts(nodes: Array, union: Array) -> Ints:
    """Each photo votes on each pair of neighbouring nodes that it has detected: as one crack, or as two."""
    neighbours, distances = find_neighbours(union["point"], union["point"], _NEIGHBOUR_COUNT)
    firsts, columns = np.nonzero(distances <= _MAX_GAP_PX * union["pixel_size"][:, None])
    seconds, votes = neighbours[firsts, columns], np.zeros(len(firsts))
    points, radii = union["point"].copy(), 1.3 * union["radius"]
    for indices in group_indices(nodes["observer"]).values():
        photo_nodes, views = nodes[indices], np.full(len(union), -1)
        centre = photo_nodes["point"].mean()
        if len(near := np.flatnonzero(np.abs(points - centre) <= np.abs(photo_nodes["point"] - centre).max() + radii)):
            nearest, is_hit = find_nearby(photo_nodes["point"], points[near], radii[near])
            views[near[is_hit]] = photo_nodes["view"][nearest[is_hit]]
            edges = np.flatnonzero((views[firsts] >= 0) & (views[seconds] >= 0))
            votes[edges] += photo_nodes["quality"].mean() * np.where(
                views[firsts[edges]] == views[seconds[edges]], 1, -1
            )
    return label_components(len(union), np.column_stack([firsts, seconds])[votes >= 0].tolist())
