"""Finds the earlier crack that each sample of a later crack belongs to."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from streamer.arrays import Floats, Ints
from streamer.mapping.comparison.changes import ComparedPart
from streamer.mapping.comparison.inspections import MappedCrack
from streamer.mapping.comparison.profiles import SAMPLE_SPACING_PX
from streamer.mapping.comparison.sampling import ComparedSamples, resample_branches
from streamer.mapping.homography import compute_scales, transform_points

_MATCH_DISTANCE_PX, _MIN_MATCH_LENGTH_PX, _MIN_MATCH_FRACTION = 10, 64, 0.4
_INDEX_SPACING = 4.0


class CrackIndex:
    """Finds the crack that is nearest to a point of a surface."""

    def __init__(self, cracks: Sequence[MappedCrack]) -> None:
        self.cracks = cracks
        points_xy, crack_indices = defaultdict(list), defaultdict(list)
        for crack_index, crack in enumerate(cracks):
            for surface, branches in crack.branches_by_surface.items():
                points_xy[surface].append(resample_branches(branches, _INDEX_SPACING)[0])
                crack_indices[surface].append(np.full(len(points_xy[surface][-1]), crack_index))
        self._trees = {surface: KDTree(np.concatenate(arrays)) for surface, arrays in points_xy.items()}
        self._crack_indices = {surface: np.concatenate(arrays) for surface, arrays in crack_indices.items()}

    def match_samples(self, samples: ComparedSamples) -> tuple[Ints, Floats]:
        """Return the index of the crack on each sample, or -1, and the fraction of that crack's length that it is."""
        matches, fractions = np.full(len(samples.points_xy), -1), np.zeros(len(samples.points_xy))
        for pair_index, pair in enumerate(samples.image_pairs):
            if (tree := self._trees.get(pair.target_surface)) is None:
                continue
            indices = np.flatnonzero(samples.pair_indices == pair_index)
            points_xy = samples.points_xy[indices]
            pixel_size = samples.pixel_size * float(compute_scales(pair.to_target_surface, points_xy[0]))
            distances, nearest = tree.query(transform_points(pair.to_target_surface, points_xy))
            widths_px = np.nan_to_num(samples.profiles["source_width_px"][indices])
            is_near = distances < (_MATCH_DISTANCE_PX + widths_px / 2) * pixel_size
            indices, crack_indices = indices[is_near], self._crack_indices[pair.target_surface][nearest[is_near]]
            matches[indices] = crack_indices
            fractions[indices] = SAMPLE_SPACING_PX * pixel_size / self._lengths[crack_indices]
        return matches, fractions

    @cached_property
    def _lengths(self) -> Floats:
        return _INDEX_SPACING * np.bincount(np.concatenate(list(self._crack_indices.values())))


def assign_samples(parts: Sequence[ComparedPart], before_index: CrackIndex) -> Ints | None:
    """Return the index of the earlier crack that each sample belongs to, or None if none overlaps this crack.

    A sample that lies on no earlier crack belongs to the nearest one, so that growth is counted once.
    """
    if not parts:
        return None
    matches, fractions = np.concatenate([before_index.match_samples(part.samples) for part in parts], axis=1)
    matches = np.where(np.concatenate([part.is_absent for part in parts]), -1, matches.astype(int))
    crack_indices, inverse, counts = np.unique(matches, return_inverse=True, return_counts=True)
    is_paired = counts >= min(_MIN_MATCH_LENGTH_PX / SAMPLE_SPACING_PX, _MIN_MATCH_FRACTION * len(matches))
    is_paired |= np.bincount(inverse, fractions) >= _MIN_MATCH_FRACTION
    is_matched = (is_paired & (crack_indices >= 0))[inverse]
    if not is_matched.any():
        return None
    # The third coordinate keeps the parts on different surfaces apart.
    points = np.concatenate(
        [np.insert(part.samples.points_xy, 2, 1e9 * index, axis=1) for index, part in enumerate(parts)]
    )
    return np.asarray(matches[is_matched][KDTree(points[is_matched]).query(points)[1]])
