"""Finds the width that a crack sustains over a stretch, as opposed to its width at a pore, a chip or a junction.

A stretch is a connected set of nodes that is long enough for its width. A node's sustained width is the largest width
that every node of some stretch through it has (an attribute opening). Whether a set is a stretch depends only on its
own nodes, so added nodes can only add stretches, and no sustained width decreases. No statistic of the whole crack,
such as its median width or node spacing, may enter this module.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from streamer.arrays import Array, Floats, Ints
from streamer.inspection.geometry import Points, find_nearest, find_neighbours
from streamer.inspection.segments import DisjointSets
from streamer.inspection.track_geometry import TrackGeometry
from streamer.inspection.width import MIN_WIDTH_PX, compute_base_error_px


class _StretchRule(NamedTuple):
    min_length_px: float
    min_aspect_ratio: float
    """The minimum length, divided by the smallest width."""
    min_measured_length_px: float


_LONG_STRETCH = _StretchRule(56, 2.5, 52)
"""Longer than a pore or a stone, whatever the shape of its edges."""
_PARALLEL_STRETCH = _StretchRule(24, 1.2, 24)
"""A shorter stretch needs parallel edges, which a pore lacks."""
_PARALLEL_TOLERANCE_PX, _RELATIVE_PARALLEL_TOLERANCE = 0.35, 0.05
_PARALLEL_LOW_FACTOR = 0.9
"""Scales the lower bound of such a stretch. Its two nodes may both lie in a bend, where a profile is too wide."""
_MAX_SHARP_ERROR_RATIO = 1.3
"""The error of a node with sharp edges, divided by the smallest possible error."""
_MIN_NODE_SPACING_PX = 16
_MAX_ADJACENT_SPACINGS, _MAX_EDGE_SPACINGS = 1.5, 2.5
"""A long stretch may skip one node, since a stone or a crossing branch often invalidates a profile."""
_INITIAL_NEIGHBOUR_COUNT = 8
_SPREAD_WEIGHTS = np.array([[1.0], [0.7]])
"""The fractions of a node's width spread that count as uncertainty below and above its width.

They differ because a pore or a branch can only widen a profile. They are calibrated with benchmarks/widths.py.
"""
_MAX_RELATIVE_SPREAD_ERROR = 0.28
"""A larger error means that one of the node's profiles crosses a pore, which does not affect their median."""
_WIDEST_FRACTION = 0.9
"""Nodes with at least this fraction of the largest sustained width represent the widest stretch equally well."""
_MIN_EXPECTED_FRACTION = 0.98
_CANDIDATE_WIDTH_FRACTION = _WIDEST_FRACTION * _MIN_EXPECTED_FRACTION


class WidthBounds(NamedTuple):
    """The interval of each node's sustained width. `lows` is 0 where only an upper bound is known."""

    lows: Floats
    highs: Floats


@dataclass(frozen=True)
class StretchGraph:
    """Links the nodes of a crack that may be neighbours in a stretch."""

    geometry: TrackGeometry
    edges: Ints
    parallel_edges: Ints
    """Adjacent nodes of nearly the same width. The first is uniform, and the second may contain a branch's profiles."""

    @classmethod
    def from_geometry(cls, geometry: TrackGeometry) -> "StretchGraph":
        points = geometry.points
        spacings_px = np.maximum(geometry.lengths_px, _MIN_NODE_SPACING_PX) * geometry.point_scales
        edges = _find_pairs(points, _MAX_EDGE_SPACINGS * spacings_px)
        is_adjacent = np.abs(np.subtract(*points[edges.T])) <= _MAX_ADJACENT_SPACINGS * spacings_px[edges].max(axis=1)
        is_linked = np.isnan(geometry.widths_px[edges]).sum(axis=1) <= is_adjacent  # One may be unmeasured if adjacent.
        pairs = np.concatenate([edges[is_adjacent], edges[is_adjacent, ::-1]])
        return cls(geometry, edges[is_linked], pairs[_is_parallel(geometry, *pairs.T)])

    def compute_bounds(self, factors: Floats | float = 1, relative_uncertainty: float = 0) -> WidthBounds | None:
        """Return the bounds in pixels multiplied by `factors`, which have `relative_uncertainty`.

        A node that is in no stretch gets the bounds of the nearest node that is. Return None if there is no stretch.
        """
        lows_px, highs_px = _compute_node_bounds(self.geometry, relative_uncertainty)
        lows = self.compute_sustained_values(lows_px * factors, _PARALLEL_LOW_FACTOR)
        highs = self.compute_sustained_values(highs_px * factors)
        if not (is_known := ~np.isnan(highs)).any():
            return None
        nearest = np.arange(len(highs))
        points = self.geometry.points
        nearest[~is_known] = np.flatnonzero(is_known)[find_nearest(points[is_known], points[~is_known])[0]]
        return WidthBounds(np.nan_to_num(lows)[nearest], highs[nearest])

    def compute_sustained_values(
        self, values: Floats, parallel_factor: float = 1, *, widest_only: bool = False
    ) -> Floats:
        """Return the sustained value of `values` at each node, or NaN if the node is in no stretch.

        `parallel_factor` scales the values of the short stretches that have parallel edges.
        With `widest_only`, the search stops below the values that `select_widest_nodes` selects.
        """
        return np.fmax(
            self._open_edges(self.edges, values[self.edges].min(axis=1), _LONG_STRETCH, widest_only),
            self._open_edges(
                self.parallel_edges, parallel_factor * values[self.parallel_edges[:, 0]], _PARALLEL_STRETCH, widest_only
            ),
        )

    def _open_edges(self, edges: Ints, levels: Floats, rule: _StretchRule, widest_only: bool) -> Floats:
        """Add `edges` by descending level, and give each node the level at which its component satisfies `rule`."""
        order = np.argsort(-levels)[: np.count_nonzero(~np.isnan(levels))]
        geometry = self.geometry
        is_measured, sets = ~np.isnan(geometry.widths_px), DisjointSets(len(geometry.points))
        points, lengths_px = geometry.points.tolist(), geometry.lengths_px.tolist()
        point_scales = np.broadcast_to(geometry.point_scales, len(points)).tolist()
        # These three are for each root.
        total_lengths_px, measured_lengths_px = lengths_px.copy(), (geometry.lengths_px * is_measured).tolist()
        min_widths_px = np.where(is_measured, geometry.widths_px, np.inf).tolist()
        members = [[index] for index in range(len(points))]  # For each root. Empty once its component is a stretch.
        sustained, min_level = [np.nan] * len(points), -np.inf

        def is_stretch(root: int) -> bool:
            """The distance from end to end must suffice too, since branches at a junction do not extend each other."""
            min_length_px = max(rule.min_length_px, rule.min_aspect_ratio * min_widths_px[root])
            if total_lengths_px[root] < min_length_px or measured_lengths_px[root] < rule.min_measured_length_px:
                return False
            return any(
                abs(points[first] - points[second]) / point_scales[first] + (lengths_px[first] + lengths_px[second]) / 2
                >= min_length_px
                for first, second in combinations_with_replacement(members[root], 2)
            )

        for (first, second), level in zip(edges[order].tolist(), levels[order].tolist(), strict=True):
            if level < min_level:
                break
            if (first := sets.find_root(first)) == (second := sets.find_root(second)):
                continue
            sets.parents[first] = second
            joins_stretch = not (members[first] and members[second])
            members[second] += members[first]
            total_lengths_px[second] += total_lengths_px[first]
            measured_lengths_px[second] += measured_lengths_px[first]
            min_widths_px[second] = min(min_widths_px[first], min_widths_px[second])
            if joins_stretch or is_stretch(second):
                for index in members[second]:
                    sustained[index] = level
                members[second] = []
                if widest_only:
                    min_level = max(min_level, _WIDEST_FRACTION * level)
        return np.array(sustained)


def find_widest_nodes(geometry: TrackGeometry, expected_px: float = 0) -> tuple[float, Points]:
    """Return the largest lower bound of a sustained width in pixels, and the nodes of the stretches that have it.

    If no sustained width is resolved, the bound is 0 and there are no nodes. `expected_px` is an estimate of the
    bound. It changes only the speed.
    """
    if expected_px:
        is_candidate = geometry.widths_px >= _CANDIDATE_WIDTH_FRACTION * expected_px
        widest_px, points = find_widest_nodes(geometry.select_nodes(is_candidate))
        if widest_px >= _MIN_EXPECTED_FRACTION * expected_px:
            return widest_px, points
    lows_px, _ = _compute_node_bounds(geometry, 0)
    graph = StretchGraph.from_geometry(geometry)
    lows_px = np.where(lows_px > 0, lows_px, np.nan)
    lows_px = np.nan_to_num(graph.compute_sustained_values(lows_px, _PARALLEL_LOW_FACTOR, widest_only=True))
    return float(lows_px.max(initial=0)), geometry.points[select_widest_nodes(lows_px) & (lows_px > 0)]


def select_widest_nodes(sustained_widths: Floats) -> Array:
    return np.asarray(sustained_widths >= _WIDEST_FRACTION * sustained_widths.max(initial=0))


def _is_parallel(geometry: TrackGeometry, first_indices: Ints, second_indices: Ints) -> Array:
    """Return whether each first node has sharp, parallel edges, which continue through the second."""
    widths_px = geometry.widths_px
    tolerances_px = np.maximum(_PARALLEL_TOLERANCE_PX, _RELATIVE_PARALLEL_TOLERANCE * widths_px)
    is_sharp = geometry.width_errors_px <= _MAX_SHARP_ERROR_RATIO * compute_base_error_px(widths_px)
    is_uniform = (geometry.width_spreads_px <= tolerances_px) & (is_sharp | (widths_px < MIN_WIDTH_PX))
    differences_px = np.abs(widths_px[first_indices] - widths_px[second_indices])
    return np.asarray(is_uniform[first_indices] & (differences_px <= tolerances_px[first_indices]))


def _find_pairs(points: Points, radii_px: Floats) -> Ints:
    """Return every index pair of which one point lies within the other's radius, however many neighbours it has."""
    keys, indices, neighbour_count = [np.empty(0, np.intp)], np.arange(len(points)), _INITIAL_NEIGHBOUR_COUNT
    while len(indices):
        neighbours, _ = find_neighbours(points, points[indices], neighbour_count)
        is_near = np.abs(points[neighbours] - points[indices, None]) <= radii_px[indices, None]
        rows, columns = np.nonzero(is_near & (neighbours != indices[:, None]))
        pairs = np.sort([indices[rows], neighbours[rows, columns]], axis=0)
        keys.append(pairs[0] * len(points) + pairs[1])
        indices, neighbour_count = indices[is_near[:, -1] & (neighbour_count < len(points))], 4 * neighbour_count
    return np.column_stack(np.divmod(np.unique(np.concatenate(keys)), max(len(points), 1)))


def _compute_node_bounds(geometry: TrackGeometry, relative_uncertainty: float) -> tuple[Floats, Floats]:
    """Return the bounds of each node's own width in pixels.

    An unmeasured node may be as wide as its neighbours. Its upper bound is therefore infinite, and its lower is NaN.
    """
    widths_px, has_error = geometry.widths_px, np.isfinite(geometry.width_errors_px)
    systematic_errors_px = np.where(has_error, geometry.width_errors_px, compute_base_error_px(widths_px))
    spread_errors_px = np.minimum(_SPREAD_WEIGHTS * geometry.width_spreads_px, _MAX_RELATIVE_SPREAD_ERROR * widths_px)
    image_errors_px = np.hypot(systematic_errors_px, spread_errors_px)
    low_errors_px, high_errors_px = np.hypot(image_errors_px, relative_uncertainty * widths_px)
    is_resolved = has_error & (widths_px >= MIN_WIDTH_PX)
    # An upper bound must remain one at the largest possible scale.
    upper_bounds_px = (widths_px + image_errors_px[1]) * (1 + relative_uncertainty)
    highs_px = np.where(is_resolved, widths_px + high_errors_px, upper_bounds_px)
    return np.maximum(widths_px - low_errors_px, 0) * is_resolved, np.where(np.isnan(highs_px), np.inf, highs_px)
