"""Decides which samples of a crack are new or wider, beyond the uncertainty of the comparison."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from streamer.arrays import Array, Floats, Ints
from streamer.mapping.comparison.profiles import SAMPLE_SPACING_PX, Visibility
from streamer.mapping.comparison.sampling import ComparedSamples
from streamer.mapping.nodes import group_indices

MIN_ABSENT_LENGTH_PX = 48
_MIN_ABSENT_FRACTION = 0.4
"""Of a connected stretch in which the crack is nowhere present."""
_MAX_GAP_PX = 24
_WINDOW_SAMPLE_COUNTS = (40, 100, 360)
"""A longer window detects a smaller change of width."""
_REFERENCE_SAMPLE_COUNT, _RELATIVE_SAMPLE_COUNT, _REFERENCE_FRACTION = 50, 100, 0.2
_SHORT_WINDOW_FACTORS = (1.5, 1)
"""For the first two of `_WINDOW_SAMPLE_COUNTS`. A short window may lie on a single brick or stain."""
_MAX_WINDOW_SPREAD = 1.25
"""The largest radius of a window, in units of its length without gaps."""
_MIN_WINDOW_SAMPLE_COUNT = 20
_SAMPLES_PER_INDEPENDENT_SAMPLE = 3
_STANDARD_ERROR_FACTOR = 2
_MEDIAN_STANDARD_ERROR_PER_MAD = 1.253 * 1.483
_MIN_EDGE_CHANGE_PX, _MIN_RELATIVE_EDGE_CHANGE_PX = 0.4, 0.3
"""A crack that has only darkened is not wider, since darkness depends on the light."""
_MIN_ABSOLUTE_CHANGE_PX = 0.4


class Widening(NamedTuple):
    """Each array has one element for each sample."""

    is_widened: Array
    uncertainties_px: Floats
    """Of the change in width. NaN where too few samples were measured."""
    biases_px: Floats
    """The apparent change of the crack's unchanged part, where that part was the reference."""

    def mark_windows(self, windows: Ints, is_significant: Array, limits_px: Floats) -> None:
        # A median responds once half of its window has changed, so only the central half is certain.
        self.is_widened[windows[is_significant, : windows.shape[1] // 2]] = True
        np.fmin.at(self.uncertainties_px, windows, limits_px[:, None])


def find_absent_samples(samples: ComparedSamples) -> Array:
    """Return a mask of the stretches that the other inspection's images show without the crack."""
    visibility, sample_count = samples.profiles["visibility"], len(samples.points_xy)
    is_absent = np.zeros(sample_count, bool)
    candidates = np.flatnonzero(np.isin(visibility, (Visibility.ABSENT, Visibility.UNDETERMINED)))
    if not len(candidates):
        return is_absent
    pairs = KDTree(samples.points_xy[candidates]).query_pairs(_MAX_GAP_PX * samples.pixel_size, output_type="ndarray")
    labels = connected_components(coo_array((np.ones(len(pairs)), pairs.T), (len(candidates),) * 2), False)[1]
    absent_counts = np.bincount(labels, visibility[candidates] == Visibility.ABSENT)
    min_count = min(MIN_ABSENT_LENGTH_PX / SAMPLE_SPACING_PX, 0.75 * sample_count)
    is_absent[candidates] = (absent_counts >= np.maximum(min_count, _MIN_ABSENT_FRACTION * np.bincount(labels)))[labels]
    # A new crack looks present where it runs through a pore or across another crack.
    indices = np.flatnonzero(is_absent)
    is_short_gap = (np.diff(indices) <= _MAX_GAP_PX / SAMPLE_SPACING_PX) & (np.diff(indices) > 1)
    is_short_gap &= np.diff(samples.branch_indices[indices]) == 0
    for start, end in zip(indices[:-1][is_short_gap], indices[1:][is_short_gap], strict=True):
        is_absent[start:end] = True
    return is_absent


def find_widened_samples(samples: ComparedSamples) -> Widening:
    """Test the median change in windows of neighbouring samples, first by itself, and then against other windows."""
    profiles, points_px = samples.profiles, samples.points_xy / samples.pixel_size
    changes_px = profiles["source_width_px"] - profiles["target_width_px"]
    measured = np.flatnonzero(~np.isnan(changes_px))
    result = Widening(np.zeros(len(profiles), bool), np.full(len(profiles), np.nan), np.zeros(len(profiles)))
    if len(measured) < _MIN_WINDOW_SAMPLE_COUNT:
        return result
    for window_size in sorted({min(count, len(measured)) for count in _WINDOW_SAMPLE_COUNTS}):
        windows = _list_windows(points_px, measured, window_size)
        medians_px, random_errors_px = _estimate_medians(changes_px[windows])
        limits_px = np.hypot(random_errors_px, np.median(profiles["width_error_px"][windows], axis=1))
        limits_px *= np.interp(window_size, _WINDOW_SAMPLE_COUNTS[:2], _SHORT_WINDOW_FACTORS)
        have_edges_moved = np.median(profiles["edge_change_px"][windows], axis=1) > _MIN_EDGE_CHANGE_PX
        result.mark_windows(windows, (medians_px > limits_px) & have_edges_moved, limits_px)
    if not result.is_widened.any():
        for indices in group_indices(samples.label_image_pairs()[measured]).values():
            _compare_windows(profiles, points_px, measured[indices], result)
    # A long window reaches past the end of a widened stretch, whose median it would lower.
    if len(widened := np.flatnonzero(result.is_widened)):
        neighbours = KDTree(points_px[measured]).query(points_px[widened], _MIN_WINDOW_SAMPLE_COUNT)[1]
        local_changes_px = np.median(changes_px[measured[neighbours]], axis=1) - result.biases_px[widened]
        result.is_widened[widened] = local_changes_px >= np.percentile(local_changes_px, 75) / 2
    return result


def _compare_windows(profiles: Array, points_px: Floats, indices: Ints, result: Widening) -> None:
    """Mark the windows that have widened more than the rest of the crack in one pair of images.

    The errors of the blur and of the light are common to that pair, so they cancel.
    """
    if len(indices) < _REFERENCE_SAMPLE_COUNT + _RELATIVE_SAMPLE_COUNT:
        return
    changes_px = profiles["source_width_px"] - profiles["target_width_px"]
    references, windows = (
        _list_windows(points_px, indices, count) for count in (_REFERENCE_SAMPLE_COUNT, _RELATIVE_SAMPLE_COUNT)
    )
    if not len(references) or not len(windows):
        return
    reference_changes_px = np.median(changes_px[references], axis=1)
    reference = references[reference_changes_px <= np.quantile(reference_changes_px, _REFERENCE_FRACTION)]
    bias_px, edge_changes_px = float(np.median(changes_px[reference])), profiles["edge_change_px"]
    medians_px, random_errors_px = _estimate_medians(changes_px[windows])
    limits_px = np.hypot(random_errors_px, np.median(profiles["local_error_px"][windows], axis=1))
    relative_edge_changes_px = np.median(edge_changes_px[windows], axis=1) - np.median(edge_changes_px[reference])
    is_significant = (medians_px - bias_px > limits_px) & (relative_edge_changes_px > _MIN_RELATIVE_EDGE_CHANGE_PX)
    # Otherwise a part that was filled would make the rest grown.
    is_significant &= medians_px > _MIN_ABSOLUTE_CHANGE_PX
    if is_significant.any():
        result.mark_windows(windows[is_significant], is_significant[is_significant], limits_px[is_significant])
        result.biases_px[indices] = bias_px


def _list_windows(points_px: Floats, indices: Ints, window_size: int) -> Ints:
    """Return rows of neighbouring `indices`, each in order of distance from its first."""
    tree = KDTree(points_px[indices])
    distances_px, neighbours = tree.query(tree.data[:: window_size // 8], window_size)
    return np.asarray(indices[neighbours[distances_px[:, -1] <= _MAX_WINDOW_SPREAD * window_size * SAMPLE_SPACING_PX]])


def _estimate_medians(changes_px: Floats) -> tuple[Floats, Floats]:
    """Return the median of each row, and `_STANDARD_ERROR_FACTOR` times its standard error."""
    medians_px = np.median(changes_px, axis=1)
    deviations_px = np.median(np.abs(changes_px - medians_px[:, None]), axis=1)
    independent_count = changes_px.shape[1] / _SAMPLES_PER_INDEPENDENT_SAMPLE
    return medians_px, _STANDARD_ERROR_FACTOR * _MEDIAN_STANDARD_ERROR_PER_MAD * deviations_px / np.sqrt(
        independent_count
    )
