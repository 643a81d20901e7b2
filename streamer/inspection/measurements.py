"""Computes the sizes of a crack and of its segments, with their uncertainties, in pixels and millimetres."""

import math
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from streamer.arrays import Array, Floats, Ints
from streamer.inspection.mesh_spacing import RELATIVE_SPACING_ERROR, measure_spacings_px
from streamer.inspection.scale import PixelScale
from streamer.inspection.segments import Segment, split_into_segments
from streamer.inspection.sustained_width import StretchGraph, select_widest_nodes
from streamer.inspection.track_geometry import TrackGeometry
from streamer.inspection.width import MIN_WIDTH_PX, compute_base_error_px

MAX_WIDTH_QUANTILE = 0.95
_GROUP_TOLERANCE = 0.04
_JUNCTION_RADIUS_PX = 20
_RELATIVE_LENGTH_ERROR, _ENDPOINT_ERROR_PX = 0.12, 8


@dataclass(frozen=True)
class Measurement:
    value: float
    uncertainty: float
    is_upper_bound: bool = False

    @classmethod
    def from_interval(cls, low: float, high: float) -> "Measurement":
        return cls((low + high) / 2, (high - low) / 2)

    @property
    def interval(self) -> tuple[float, float]:
        if self.is_upper_bound:
            return 0, self.value
        return max(self.value - self.uncertainty, 0), self.value + self.uncertainty

    def convert_to_mm(self, mm_per_px: float, relative_uncertainty: float) -> "Measurement":
        """Include the uncertainty of the scale. An upper bound is increased by it, so that it remains a bound."""
        value, uncertainty = self.value * mm_per_px, self.uncertainty * mm_per_px
        scale_uncertainty = value * relative_uncertainty
        if self.is_upper_bound:
            return Measurement(value + scale_uncertainty, uncertainty + scale_uncertainty, is_upper_bound=True)
        return Measurement(value, math.hypot(uncertainty, scale_uncertainty))


class Size(NamedTuple):
    px: Measurement
    mm: Measurement | None


class CrackMeasurer:
    """Measures any subset of a track's nodes, given as `indices`. `geometry` is in the pixels of the best view."""

    def __init__(self, geometry: TrackGeometry, scale: PixelScale | None, size_wh: tuple[int, int]) -> None:
        self.geometry, self._scale = geometry, scale
        self.all_indices = np.arange(len(geometry.points))
        scaled_lengths = geometry.lengths_px * geometry.point_scales
        self.segments: list[Segment] = split_into_segments(geometry.points, scaled_lengths)
        self._spacings_px = measure_spacings_px(geometry.points, scaled_lengths, self.segments) / geometry.point_scales
        self._length_factors, self._width_factors = _compute_local_factors(geometry, scale, size_wh)
        graph = StretchGraph.from_geometry(geometry)
        self._bounds_px = self._bounds = graph.compute_bounds()
        """`_bounds` determine the grade, so they are in millimetres if there is a scale."""
        if scale:
            self._bounds = graph.compute_bounds(scale.mm_per_px * self._width_factors, scale.relative_uncertainty)
        self._is_in_widest_stretch = np.bincount(self.find_widest_stretch(), minlength=len(geometry.points)) > 0

    def measure_orientation_deg(self) -> float:
        offsets = self.geometry.points - self.geometry.points.mean()
        # Squaring maps opposite directions to the same angle. The sign is inverted because the y axis points down.
        return round(-math.degrees(np.angle(self.geometry.lengths_px @ offsets**2)) / 2, 1) % 180

    def measure_length(self, indices: Ints, width_px: float = 0) -> Size:
        lengths_px = self.geometry.lengths_px[indices]
        length_px = float(lengths_px.sum())
        uncertainty_px = math.hypot(_RELATIVE_LENGTH_ERROR * length_px, _ENDPOINT_ERROR_PX + width_px)
        factor = lengths_px @ self._length_factors[indices] / length_px if length_px else 1
        return self._build_size(Measurement(length_px, uncertainty_px), factor)

    def measure_width(self, indices: Ints, quantile: float = 0.5) -> Size | None:
        """Combine the systematic error, which does not average out, with the quantile's sampling error."""
        if not len(indices := self._select_profile_nodes(indices)):
            return None
        widths_px, errors_px = self.geometry.widths_px[indices], self.geometry.width_errors_px[indices]
        weights = self.geometry.lengths_px[indices]
        margin = 2 * math.sqrt(quantile * (1 - quantile) / len(indices))
        quantiles = np.array([quantile - margin, quantile, quantile + margin])
        low_px, width_px, high_px = _interpolate_quantiles(widths_px, weights, quantiles).tolist()
        error_px = median(errors_px[(widths_px >= low_px) & (widths_px <= high_px)].tolist() or [math.nan])
        # If too few samples lie above the quantile to bound it, the interval is mirrored from below.
        sampling_error_px = max((high_px - low_px) / 2, width_px - low_px if quantile + margin > 1 else 0)
        uncertainty = math.hypot(error_px if math.isfinite(error_px) else 0, sampling_error_px)
        factor = 1.0
        if self._scale:
            factor = _interpolate_quantiles(widths_px * self._width_factors[indices], weights, quantiles)[1] / width_px
        if width_px < max(MIN_WIDTH_PX, error_px):
            return self._build_size(Measurement(width_px + uncertainty, uncertainty, is_upper_bound=True), factor)
        return self._build_size(Measurement(width_px, uncertainty), factor)

    def measure_graded_width(self, indices: Ints) -> Size | None:
        """Return the widest sustained width, or None if the crack has no stretch, as a pore has none.

        Each bound is the maximum of that bound over the nodes, so that more nodes never decrease it.
        """
        if self._bounds_px is None or self._bounds is None:
            return None
        low_px, high_px, low, high = (float(values[indices].max()) for values in (*self._bounds_px, *self._bounds))
        if low_px:
            size_px, size_mm = Measurement.from_interval(low_px, high_px), Measurement.from_interval(low, high)
        else:
            size_px = Measurement(high_px, float(compute_base_error_px(high_px)), is_upper_bound=True)
            scale_ratio = self._scale.relative_uncertainty if self._scale else 0
            uncertainty = high * (size_px.uncertainty / high_px + scale_ratio) / (1 + scale_ratio)
            size_mm = Measurement(high, uncertainty, is_upper_bound=True)
        return Size(size_px, size_mm if self._scale else None)

    def measure_spacing(self, indices: Ints) -> Size | None:
        index = indices[self._spacings_px[indices].argmin()]
        if math.isinf(spacing_px := float(self._spacings_px[index])):
            return None
        factor = math.sqrt(self._length_factors[index] * self._width_factors[index])
        return self._build_size(Measurement(spacing_px, RELATIVE_SPACING_ERROR * spacing_px), factor)

    def measure_fraction_over_5_px(self) -> float | None:
        """Return the fraction of the length wider than 5 px. Parts with only an upper bound above 5 px are excluded."""
        indices = self._select_profile_nodes(self.all_indices)
        is_wide = self.geometry.widths_px[indices] > 5
        weights = self.geometry.lengths_px[indices] * (np.isfinite(self.geometry.width_errors_px[indices]) | ~is_wide)
        return round(float(weights @ is_wide / weights.sum()), 3) if weights.any() else None

    def select_graded_nodes(self, segment: Segment) -> Ints:
        """Return the nodes that give `segment` its graded width.

        A fine branch's first nodes lie inside the wide crack that it joins, so the nodes at each end are omitted,
        unless they are part of the widest stretch.
        """
        indices, points = segment.node_indices, self.geometry.points
        if self._bounds_px is None:
            return indices
        distances_px = np.abs(points[indices, None] - points[segment.path[[0, -1]]]).min(axis=1)
        is_selected = distances_px > _JUNCTION_RADIUS_PX + self._bounds_px.highs[indices] / 2
        is_selected |= self._is_in_widest_stretch[indices]
        return indices[is_selected] if is_selected.any() else indices

    def group_similar_nodes(self) -> list[Ints]:
        """Group the nodes that are alike in spacing and width bounds, to within `_GROUP_TOLERANCE`."""
        keys = [self._spacings_px * self._length_factors * self._width_factors, *(self._bounds or ())]
        bins = np.floor(np.log(np.clip(keys, 1e-3, 1e9)) / _GROUP_TOLERANCE)
        order = np.lexsort(bins)
        return np.split(order, np.flatnonzero(np.diff(bins[:, order]).any(axis=0)) + 1)

    def find_widest_stretch(self, is_visible: Array | bool = True) -> Ints:
        """Return the nodes along the widest sustained stretch. There are none if `is_visible` excludes all of it."""
        if self._bounds is None:
            return self.all_indices[:0]
        widths = self._bounds.lows if self._bounds.lows.any() else self._bounds.highs
        is_candidate = select_widest_nodes(widths) & is_visible
        runs = [
            run[is_candidate[run]]
            for segment in self.segments
            if is_candidate[segment.path].any()
            for run in _split_runs(segment.path, _close_gaps(is_candidate[segment.path]))
        ]
        runs = [run for run in runs if len(run) > 1]
        return max(runs, key=lambda run: (np.sort(widths[run])[-2], len(run)), default=self.all_indices[:0])

    def _select_profile_nodes(self, indices: Ints) -> Ints:
        """Return the measured nodes away from junctions. In a fine mesh there are none, so all measured nodes count."""
        indices = indices[~np.isnan(self.geometry.widths_px[indices])]
        return clear_indices if len(clear_indices := indices[~self.geometry.is_at_junction[indices]]) else indices

    def _build_size(self, measurement_px: Measurement, factor: float) -> Size:
        if not (scale := self._scale):
            return Size(measurement_px, None)
        return Size(
            measurement_px, measurement_px.convert_to_mm(float(factor) * scale.mm_per_px, scale.relative_uncertainty)
        )


def _compute_local_factors(
    geometry: TrackGeometry, scale: PixelScale | None, size_wh: tuple[int, int]
) -> tuple[Floats, Floats]:
    """Return the scale along and across the crack at each node, divided by `scale.mm_per_px`."""
    if not scale:
        return np.ones(len(geometry.points)), np.ones(len(geometry.points))
    # A lens model is valid only inside the frame.
    points = np.clip(geometry.points.real, 0, size_wh[0]) + 1j * np.clip(geometry.points.imag, 0, size_wh[1])
    tangents, normals = (
        (scale.project_to_surface_mm(points + step) - scale.project_to_surface_mm(points - step))
        / (2 * scale.mm_per_px)
        for step in (geometry.directions, 1j * geometry.directions)
    )
    # The width is perpendicular to the projected tangent, which the projected normal need not be.
    return np.abs(tangents), np.abs((normals * tangents.conj()).imag) / np.abs(tangents)


def _interpolate_quantiles(values: Floats, weights: Floats, quantiles: Floats) -> Floats:
    order = values.argsort()
    cumulative_weights = weights[order].cumsum()
    return np.asarray(
        np.interp(quantiles * cumulative_weights[-1], cumulative_weights - weights[order] / 2, values[order])
    )


def _split_runs(values: Ints, mask: Array) -> list[Ints]:
    """Return the runs of `values` in which `mask` is set."""
    bounds = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [values[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True)]


def _close_gaps(mask: Array) -> Array:
    """Return `mask` with each single False between two True values set."""
    closed_mask = mask.copy()
    closed_mask[1:-1] |= mask[:-2] & mask[2:]
    return closed_mask
