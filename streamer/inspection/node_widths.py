"""Measures the widths of a `CrackMap`'s nodes. That is slow, so it is repeated only in a frame of higher quality."""

import numpy as np

from streamer.arrays import Array, Floats, Ints
from streamer.inspection.features import DetectedFrame
from streamer.inspection.geometry import Points, find_nearest, is_inside_box
from streamer.inspection.observations import Observation
from streamer.inspection.track_geometry import NODE_RADIUS_PX
from streamer.inspection.width import compute_profile_radius_px, measure_widths

_REMEASURE_QUALITY_RATIO = 1.25
_JUNCTION_CLEARANCE = 1.25
"""A node closer than this to a junction, in profile radii, is at that junction."""
_PROFILES_PER_NODE = 3
_MIN_BATCH_NODE_COUNT = 12
"""Nodes are measured in batches of this size, unless they have been waiting for `_MAX_UNMEASURED_HIT_COUNT` hits."""
_MAX_UNMEASURED_HIT_COUNT = 15


def update_node_widths(nodes: Array, detected_frame: DetectedFrame, node_indices: Ints, now_s: float) -> None:
    """Update `nodes` in place. `node_indices` has the node of each centreline sample in `detected_frame`."""
    observations, quality_score = detected_frame.observations, detected_frame.quality_score
    is_due = nodes["width_quality"][node_indices] * _REMEASURE_QUALITY_RATIO < quality_score
    batches = [
        batch
        for observation, indices, is_sample_due in zip(
            observations,
            *map(detected_frame.split_by_observation, (node_indices, is_due)),
            strict=True,
        )
        if is_sample_due.any()
        and (batch := _select_profiles(nodes, detected_frame, observation, indices, is_sample_due, now_s))
    ]
    if not batches:
        return
    points, directions, outline_widths_px, profile_nodes = map(np.concatenate, zip(*batches, strict=True))
    widths_px, errors_px = measure_widths(
        detected_frame.frame.buffer,
        points,
        directions,
        outline_widths_px,
        crack_indices=np.arange(len(batches)).repeat([len(batch[0]) for batch in batches]),
        is_blurred="blur" in detected_frame.quality.problems,
    )
    is_used = profile_nodes >= 0
    _store_median_widths(nodes, profile_nodes[is_used], widths_px[is_used], errors_px[is_used])


def _select_profiles(
    nodes: Array,
    detected_frame: DetectedFrame,
    observation: Observation,
    node_indices: Ints,
    is_due: Array,
    now_s: float,
) -> tuple[Points, Points, Floats, Ints] | None:
    """Mark the observation's due nodes as measured, if they fill a batch, and return their profiles.

    Each profile has a position, a direction, an outline width and a node index, which is -1 for padding.
    """
    radius_px = float(compute_profile_radius_px(observation.outline_width_px))
    is_inside = is_inside_box(observation.points, detected_frame.content_box, radius_px)
    if not (is_due := is_due & is_inside).any():
        return None
    due_nodes = np.unique(node_indices[is_due])
    is_overdue = (nodes["width_quality"][due_nodes] == 0) & (nodes["hit_count"][due_nodes] >= _MAX_UNMEASURED_HIT_COUNT)
    min_node_count = min(_MIN_BATCH_NODE_COUNT, observation.length_px / NODE_RADIUS_PX / 4)
    if len(due_nodes) < min_node_count and not is_overdue.any():
        return None
    # The blur estimate needs a full batch of profiles, so a small batch is padded with the nearest samples.
    sample_indices, min_sample_count = np.flatnonzero(is_due), _PROFILES_PER_NODE * _MIN_BATCH_NODE_COUNT
    if len(sample_indices) < min_sample_count:
        inside_indices = np.flatnonzero(is_inside)
        _, distances_px = find_nearest(observation.points[is_due], observation.points[inside_indices])
        sample_indices = np.sort(inside_indices[np.argsort(distances_px)[:min_sample_count]])
    nodes["width_quality"][due_nodes], nodes["last_change_s"][due_nodes] = detected_frame.quality_score, now_s
    _, distances_px = find_nearest(observation.find_junctions(radius_px), nodes["point"][due_nodes])
    nodes["is_at_junction"][due_nodes] = distances_px <= _JUNCTION_CLEARANCE * radius_px
    return (
        observation.points[sample_indices],
        observation.directions[sample_indices],
        observation.measure_outline_widths_px(sample_indices),
        np.where(is_due, node_indices, -1)[sample_indices],
    )


def _store_median_widths(nodes: Array, node_indices: Ints, widths_px: Floats, errors_px: Floats) -> None:
    """Give each node the median of its profiles, if at least half of them are valid."""
    order = np.lexsort((widths_px, node_indices))  # NaN sorts last within each node.
    widths_px, errors_px = widths_px[order], errors_px[order]
    indices, starts, profile_counts = np.unique(node_indices[order], return_index=True, return_counts=True)
    valid_counts = np.add.reduceat(~np.isnan(widths_px), starts)
    is_measured = 2 * valid_counts >= profile_counts
    indices, starts, valid_counts = indices[is_measured], starts[is_measured], valid_counts[is_measured]
    lower_middles, upper_middles = starts + (valid_counts - 1) // 2, starts + valid_counts // 2
    nodes["width_px"][indices] = (widths_px[lower_middles] + widths_px[upper_middles]) / 2
    nodes["width_error_px"][indices] = errors_px[lower_middles]
    nodes["width_spread_px"][indices] = (widths_px[starts + valid_counts - 1] - widths_px[starts]) / 2
