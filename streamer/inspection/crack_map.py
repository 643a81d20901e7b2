"""Stores the geometry of every track as a chain of nodes, in the pixel coordinates of the current frame.

Each centreline sample is assigned to its nearest node. Overlapping frames therefore count each part of a crack once,
and a crack's length is the sum of the lengths of its nodes.
"""

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Ints
from streamer.inspection.features import DetectedFrame, FrameFeatures
from streamer.inspection.geometry import (
    Points,
    ResidualWarp,
    SimilarityTransform,
    compute_image_centre,
    convert_to_xy,
    find_nearest,
    is_inside_box,
)
from streamer.inspection.node_widths import update_node_widths
from streamer.inspection.odometry import RETENTION_S, LoopClosure
from streamer.inspection.track_geometry import NODE_RADIUS_PX, SIZE_FIELDS, TrackGeometry

_NODE_DTYPE = np.dtype(
    [
        ("point", complex),
        ("direction", complex),  # The unit tangent.
        ("track_number", int),
        ("hit_count", int),
        ("last_hit_s", float),
        ("hit_weight", float),  # The summed quality score of the frames in which the node was observed.
        ("visible_weight", float),  # The same, for frames that contained the node and observed its track.
        ("length_px", float),  # A weighted mean over frames.
        ("length_weight", float),  # The sum of the weights in that mean.
        ("width_px", float),
        ("width_error_px", float),
        ("width_spread_px", float),  # Half the range of the widths of the node's profiles.
        ("is_at_junction", bool),
        ("last_change_s", float),  # When the width was last measured, or the measured node became stable.
        ("width_quality", float),  # The quality score of the frame in which the width was last measured.
        ("keyframe_index", int),  # The `frame_index` of the stored keyframe that shows the node nearest its centre.
        ("keyframe_point", complex),
        ("keyframe_scale_rotation", complex),  # The zoom and roll from that keyframe to the current frame.
        ("centre_distance_px", float),  # The smallest so far, from the centre of a detected frame.
        ("oblique_zoom", float),  # The part of the zoom since that frame that is due to an oblique view.
    ],
    align=True,
)
_OPAQUE_NODE_DTYPE = np.dtype((np.void, _NODE_DTYPE.itemsize))
"""NumPy copies a structured array field by field, which is several times slower than copying it as this type."""
_STABLE_HIT_COUNT = 3
_STABLE_HIT_RATIO = 0.25
"""The minimum `hit_weight / visible_weight` of a stable node."""
_REUSED_WEIGHT = 0.1
"""The weight of a frame at a node whose detection it reuses, since that is no independent view."""
_MISSED_BORDER_PX, _MAX_NEIGHBOUR_DISTANCE_PX, _MAX_MISSED_VIEW_COUNT = 48, 96, 4
_MAX_STALE_NODE_COUNT = 2000
_MAX_ANCHORING_AGE_S = 1.0
"""A node that has not been observed for longer may have drifted, so it keeps its keyframe."""


class CrackMap:
    def __init__(self) -> None:
        self._nodes = np.zeros(0, _NODE_DTYPE)
        self._keyframe_index, self._from_keyframe = -1, SimilarityTransform()
        self._from_observed_frame: SimilarityTransform | None = None
        self._sample_node_indices: Ints | None = None
        """The result of `find_overlapping_tracks`, which `add_observations` reuses unless nodes are deleted."""

    def __len__(self) -> int:
        return len(self._nodes)

    def apply_motion(self, transform: SimilarityTransform, loop_closure: LoopClosure | None) -> None:
        nodes, zoom = self._nodes, abs(transform.scale_rotation)
        nodes["point"] = transform(nodes["point"])
        nodes["direction"] *= transform.scale_rotation / zoom
        nodes["keyframe_scale_rotation"] *= transform.scale_rotation
        if not isinstance(transform, ResidualWarp):
            self._from_keyframe = transform @ self._from_keyframe
            self._from_observed_frame = self._from_observed_frame and transform @ self._from_observed_frame
        for field_name in SIZE_FIELDS:
            nodes[field_name] *= zoom
        for field_name in ("length_weight", "width_quality"):  # More distant frames had a lower resolution.
            nodes[field_name] /= zoom
        if loop_closure:
            has_drifted = nodes["last_hit_s"] < loop_closure.cutoff_s
            nodes["point"][has_drifted] = loop_closure.correction(nodes["point"][has_drifted])

    def add_oblique_zoom(self, oblique_zoom: float) -> None:
        """Record a part of the applied zoom that does not change the frame's scale. `get_geometry` undoes it."""
        self._nodes["oblique_zoom"] *= oblique_zoom

    def anchor_nodes(self, keyframe: FrameFeatures, now_s: float) -> None:
        """Make the current frame the keyframe of new nodes, and of the nodes that it shows nearer to its centre."""
        self._keyframe_index, self._from_keyframe = keyframe.frame.index, SimilarityTransform()
        nodes, centre = self._nodes, compute_image_centre(keyframe.size_wh)
        is_nearer = np.abs(nodes["point"] - centre) < np.abs(nodes["keyframe_point"] - centre)
        is_anchored = is_nearer & (nodes["last_hit_s"] >= now_s - _MAX_ANCHORING_AGE_S)
        nodes["keyframe_index"][is_anchored], nodes["keyframe_scale_rotation"][is_anchored] = self._keyframe_index, 1
        nodes["keyframe_point"][is_anchored] = nodes["point"][is_anchored]

    def find_overlapping_tracks(self, detected_frame: DetectedFrame) -> list[Ints]:
        """Return, for each observation, the track number at each of its samples that has a node."""
        if not detected_frame.observations:
            return []
        points = np.concatenate([observation.points for observation in detected_frame.observations])
        self._sample_node_indices = self._find_node_indices(detected_frame, points)
        index_groups = detected_frame.split_by_observation(self._sample_node_indices)
        return [self._nodes["track_number"][indices[indices >= 0]] for indices in index_groups]

    def add_observations(
        self, detected_frame: DetectedFrame, track_numbers: list[int], now_s: float, hit_count: int
    ) -> None:
        """Add each observation to its track in `track_numbers`. Observed nodes gain `hit_count` hits."""
        if not detected_frame.observations:
            return
        points = np.concatenate([observation.points for observation in detected_frame.observations])
        directions = np.concatenate([observation.directions for observation in detected_frame.observations])
        lengths_px = np.concatenate([observation.lengths_px for observation in detected_frame.observations])
        node_indices, self._sample_node_indices = self._sample_node_indices, None
        if node_indices is None:
            node_indices = self._find_node_indices(detected_frame, points)
        if (is_unassigned := node_indices < 0).any():
            sample_tracks = np.repeat(
                track_numbers, [len(observation.points) for observation in detected_frame.observations]
            )
            is_affected = self._insert_nodes(detected_frame, points[is_unassigned], sample_tracks[is_unassigned])
            is_unassigned |= is_affected[node_indices]
            node_indices[is_unassigned] = self._find_node_indices(detected_frame, points[is_unassigned])
        nodes, quality_score = self._nodes, detected_frame.quality_score
        hit_indices, sample_bins, sample_counts = np.unique(node_indices, return_inverse=True, return_counts=True)
        # Move each node halfway to the centreline, along its normal, to absorb parallax and odometry errors.
        normal_offsets = 1j * directions * ((points - nodes["point"][node_indices]) / directions).imag
        offset_sums = np.bincount(sample_bins, normal_offsets.real) + 1j * np.bincount(sample_bins, normal_offsets.imag)
        nodes["point"][hit_indices] += offset_sums / sample_counts / 2
        # Squaring maps opposite directions to the same angle.
        squared_sums = np.zeros(len(hit_indices), complex)
        np.add.at(squared_sums, sample_bins, directions**2)
        nodes["direction"][hit_indices] = np.exp(0.5j * np.angle(squared_sums))
        hit_counts = nodes["hit_count"][hit_indices]
        becomes_stable = (hit_counts < _STABLE_HIT_COUNT) & (hit_counts + hit_count >= _STABLE_HIT_COUNT)
        nodes["last_change_s"][hit_indices[becomes_stable & ~np.isnan(nodes["width_px"][hit_indices])]] = now_s
        nodes["hit_count"][hit_indices] += hit_count
        nodes["last_hit_s"][hit_indices] = now_s
        is_searched = detected_frame.select_searched_points(nodes["point"])
        view_weights = quality_score * np.where(is_searched, 1, _REUSED_WEIGHT)
        nodes["hit_weight"][hit_indices] += view_weights[hit_indices]
        is_visible = np.isin(nodes["track_number"], track_numbers) & is_inside_box(
            nodes["point"], detected_frame.content_box
        )
        nodes["visible_weight"][is_visible] += view_weights[is_visible]
        # Near the border, part of a node's centreline may lie outside the frame.
        is_interior = is_inside_box(nodes["point"][hit_indices], detected_frame.content_box, NODE_RADIUS_PX)
        weights = view_weights[hit_indices] * np.where(is_interior, 1, 0.01)
        nodes["length_weight"][hit_indices] += weights
        residuals_px = np.bincount(sample_bins, lengths_px) - nodes["length_px"][hit_indices]
        nodes["length_px"][hit_indices] += residuals_px * weights / nodes["length_weight"][hit_indices]
        # In an oblique view, the frame's scale is correct only at its centre.
        centre_distances_px = np.abs(nodes["point"] - compute_image_centre(detected_frame.size_wh))
        is_nearer = is_visible & (centre_distances_px < nodes["centre_distance_px"])
        nodes["centre_distance_px"][is_nearer], nodes["oblique_zoom"][is_nearer] = centre_distances_px[is_nearer], 1
        update_node_widths(nodes, detected_frame, node_indices, now_s)
        self._from_observed_frame = SimilarityTransform()

    def get_geometry(self, track_number: int) -> TrackGeometry:
        nodes = self._nodes.compress(self._nodes["track_number"] == track_number)
        # Both thresholds are relative to the track's best node, so the result is empty only if it has no nodes.
        nodes = nodes.compress(nodes["hit_count"] >= min(_STABLE_HIT_COUNT, nodes["hit_count"].max(initial=0)))
        hit_ratios = nodes["hit_weight"] / np.maximum(nodes["visible_weight"], nodes["hit_weight"])
        nodes = nodes.compress(hit_ratios >= _STABLE_HIT_RATIO * hit_ratios.max(initial=0))
        return TrackGeometry(
            points=nodes["point"],
            directions=nodes["direction"],
            lengths_px=nodes["length_px"] / nodes["oblique_zoom"],
            widths_px=nodes["width_px"] / nodes["oblique_zoom"],
            width_errors_px=nodes["width_error_px"] / nodes["oblique_zoom"],
            width_spreads_px=nodes["width_spread_px"] / nodes["oblique_zoom"],
            is_at_junction=nodes["is_at_junction"],
            point_scales=nodes["oblique_zoom"],
            last_change_s=float(nodes["last_change_s"].max(initial=-np.inf)),
            map_nodes=nodes,
        )

    def measure_changed_widths(self, now_s: float) -> dict[int, float]:
        """Return the largest width among the nodes that changed at `now_s`, for each track that has such nodes."""
        nodes = self._nodes.compress(self._nodes["last_change_s"] >= now_s)
        order = np.argsort(widths_px := np.nan_to_num(nodes["width_px"]))
        return dict(zip(nodes["track_number"][order].tolist(), widths_px[order].tolist(), strict=True))

    def measure_distance_px(self, track_number: int, other_numbers: list[int]) -> float:
        """Return the distance from a track to the nearest of the other tracks, or infinity if there are none."""
        numbers, points = self._nodes["track_number"], self._nodes["point"]
        _, distances_px = find_nearest(points[np.isin(numbers, other_numbers)], points[numbers == track_number])
        return float(distances_px.min(initial=np.inf))

    def find_gap(self, first_number: int, second_number: int) -> Points:
        """Return points along the shortest line between two tracks."""
        first, second = (
            self._nodes["point"][self._nodes["track_number"] == number] for number in (first_number, second_number)
        )
        if not len(first) or not len(second):
            return np.empty(0, complex)
        indices, distances_px = find_nearest(first, second)
        index = distances_px.argmin()
        point_count = 2 + int(distances_px[index] / NODE_RADIUS_PX)
        return np.asarray(np.linspace(first[indices[index]], second[index], point_count))

    def merge_tracks(self, source_number: int, target_number: int) -> None:
        """Reassign the source track's nodes to the target track, and delete those that duplicate its nodes."""
        numbers, points = self._nodes["track_number"], self._nodes["point"]
        source_indices = np.flatnonzero(numbers == source_number)
        _, distances_px = find_nearest(points[numbers == target_number], points[source_indices])
        numbers[source_indices] = target_number
        duplicate_indices = source_indices[distances_px < 0.75 * NODE_RADIUS_PX]
        self._nodes = self._nodes.take(np.delete(np.arange(len(numbers)), duplicate_indices))
        self._sample_node_indices = None

    def prune_nodes(self, active_numbers: list[int], now_s: float) -> None:
        """Delete the nodes of tracks not in `active_numbers`, and nodes whose only hit is at least 1 s old.

        Stale nodes, last hit more than `RETENTION_S` ago, are decimated to bound the memory of a very long crack.
        """
        nodes = self._nodes
        is_supported = (nodes["hit_count"] > 1) | (nodes["last_hit_s"] > now_s - 1)
        nodes = nodes.compress(np.isin(nodes["track_number"], active_numbers) & is_supported)
        is_stale = nodes["last_hit_s"] < now_s - RETENTION_S
        if np.count_nonzero(is_stale) > _MAX_STALE_NODE_COUNT:
            largest_number = np.bincount(nodes["track_number"][is_stale]).argmax()
            is_stable = nodes["hit_weight"] >= _STABLE_HIT_RATIO * nodes["visible_weight"]
            indices = np.flatnonzero(is_stale & (nodes["track_number"] == largest_number) & is_stable)
            # Merge the shorter half of the nodes in pairs, so that the remaining nodes are spaced evenly.
            sorted_indices = indices[np.argsort(nodes["length_px"][indices], kind="stable")]
            pairs = sorted_indices[: len(indices) // 4 * 2].reshape(-1, 2)
            nodes["length_px"][pairs[:, 0]] += nodes["length_px"][pairs[:, 1]]
            nodes = np.delete(nodes, pairs[:, 1])
        self._nodes = nodes

    def _find_node_indices(self, detected_frame: DetectedFrame, points: Points) -> Ints:
        """Return the index of the nearest node to each of `points`, or -1 if none is within `NODE_RADIUS_PX`."""
        candidates = np.flatnonzero(
            is_inside_box(self._nodes["point"], detected_frame.content_box, -2 * NODE_RADIUS_PX)
        )
        nearest, distances_px = find_nearest(self._nodes["point"][candidates], points)
        return np.where(distances_px <= NODE_RADIUS_PX, np.append(candidates, -1)[nearest], -1)

    def _insert_nodes(self, detected_frame: DetectedFrame, points: Points, track_numbers: Ints) -> Array:
        """Create nodes along `points`, about `NODE_RADIUS_PX` apart. Return a mask of the nodes near them."""
        indices: list[int] = []
        previous_point = complex(np.inf)
        for index, point in enumerate(points.tolist()):
            if abs(point - previous_point) > 0.95 * NODE_RADIUS_PX:
                indices.append(index)
                previous_point = point
        new_nodes = np.zeros(len(indices), _NODE_DTYPE)
        new_nodes["point"], new_nodes["track_number"] = points[indices], track_numbers[indices]
        new_nodes["direction"], new_nodes["keyframe_index"] = 1, self._keyframe_index
        new_nodes["keyframe_point"] = self._from_keyframe.inverse(new_nodes["point"])
        new_nodes["keyframe_scale_rotation"] = self._from_keyframe.scale_rotation
        new_nodes["width_px"] = new_nodes["width_error_px"] = np.nan
        new_nodes["centre_distance_px"], new_nodes["oblique_zoom"] = np.inf, 1
        new_nodes["visible_weight"] = self._estimate_missed_weights(detected_frame, new_nodes["point"])
        # Neighbouring nodes lose samples to the new nodes, which invalidates their mean lengths.
        self._nodes = nodes = np.concatenate(
            [self._nodes.view(_OPAQUE_NODE_DTYPE), new_nodes.view(_OPAQUE_NODE_DTYPE)]
        ).view(_NODE_DTYPE)
        x, y, width, height = cv2.boundingRect(convert_to_xy(points))
        is_near = is_inside_box(nodes["point"], (x, y, x + width, y + height), -2 * NODE_RADIUS_PX)
        is_near[is_near] = find_nearest(new_nodes["point"], nodes["point"][is_near])[1] < 2 * NODE_RADIUS_PX
        nodes["length_weight"][is_near] *= 0.01
        return is_near

    def _estimate_missed_weights(self, detected_frame: DetectedFrame, points: Points) -> Floats:
        """Return the weight of the earlier frames that showed `points` and had no detection there.

        Without it, a branch that is detected only in one of the last views would have a high hit ratio.
        """
        nodes, box, weights = self._nodes, detected_frame.content_box, np.zeros(len(points))
        if self._from_observed_frame:
            was_visible = is_inside_box(self._from_observed_frame.inverse(points), box, _MISSED_BORDER_PX)
            candidates = np.flatnonzero(is_inside_box(nodes["point"], box))
            if len(candidates) and was_visible.any():
                nearest, distances_px = find_nearest(nodes["point"][candidates], points)
                is_missed = was_visible & (distances_px <= _MAX_NEIGHBOUR_DISTANCE_PX)
                weights = is_missed * nodes["hit_weight"][candidates[nearest]]
        return np.asarray(np.minimum(weights, _MAX_MISSED_VIEW_COUNT * detected_frame.quality_score))
