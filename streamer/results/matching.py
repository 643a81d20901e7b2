"""Matches the cracks of two passes over one file, by comparing their centrelines in the same frames."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from streamer.arrays import Array
from streamer.events import Box, CrackEvent, Polyline
from streamer.results.sightings import Sighting

_CELL_PX = 3
"""Centrelines are rasterised at this cell size."""
_MIN_TOLERANCE_PX = 7
_MAX_COMPARED_FRAMES = 5
_MIN_OVERLAP = 0.5
"""Two cracks match if this fraction of either centreline lies on the other."""
_MIN_SHIFTED_OVERLAP = 0.8
"""Without a common frame, this fraction of both centrelines must coincide after a translation."""
_MAX_FRAME_GAP = 16
_MAX_SHIFT_PER_FRAME = 0.03
"""As a fraction of the frame's longer side."""
_MIN_BOX_IOU = 0.7

type SightingReader = Callable[[str], Iterable[Sighting]]


class Orientation(NamedTuple):
    transposes: bool = False
    flips_x: bool = False
    flips_y: bool = False


class CrackMatch(NamedTuple):
    old_index: int
    new_index: int
    covered_fraction: float
    """The fraction of the new crack that the old crack covers."""


class BoxedCrack(Protocol):
    best_frame_index: int
    bbox_xyxy: Box


class _Centreline:
    def __init__(self, branches_xy: list[Array]) -> None:
        self.branches_xy = branches_xy
        points_xy = np.concatenate(branches_xy)
        (self.left, self.top), (self.right, self.bottom) = points_xy.min(0).tolist(), points_xy.max(0).tolist()

    def measure_overlap(self, other: "_Centreline", tolerance_px: float, max_shift_px: float) -> float:
        """Return the largest fraction of this centreline that a translation puts within `tolerance_px` of `other`."""
        gap_px = max(self.left - other.right, other.left - self.right, self.top - other.bottom, other.top - self.bottom)
        if gap_px > tolerance_px + max_shift_px:
            return 0
        template = self._rasterise(self, 0, 1)
        margin_cells = math.ceil(max_shift_px / _CELL_PX)
        image = self._rasterise(other, margin_cells, round(2 * tolerance_px / _CELL_PX))
        counts = cv2.matchTemplate(image, template, cv2.TM_CCORR).max() if margin_cells else (image & template).sum()
        return float(counts) / max(int(template.sum()), 1)

    def _rasterise(self, centreline: "_Centreline", margin_cells: int, thickness_cells: int) -> Array:
        """Draw `centreline` within this centreline's bounding box, extended by `margin_cells`."""
        extent_cells = (round(extent / _CELL_PX) for extent in (self.bottom - self.top, self.right - self.left))
        image = np.zeros([extent + 1 + 2 * margin_cells for extent in extent_cells], np.uint8)
        branches = [
            np.rint((branch_xy - (self.left, self.top)) / _CELL_PX + margin_cells).astype(np.int32)
            for branch_xy in centreline.branches_xy
        ]
        return cv2.polylines(image, branches, False, (1,), thickness_cells)


@dataclass
class CrackGeometry:
    """A crack's centreline in its best frame and in each sampled frame. The samples are read on first use."""

    crack: CrackEvent
    read_sightings: SightingReader
    orientation: Orientation = Orientation()  # noqa: RUF009 - A named tuple is immutable.
    stretched_size_wh: tuple[int, int] | None = None
    """The size to which the oriented frame is stretched."""

    @cached_property
    def centrelines(self) -> dict[int, _Centreline]:
        branches_by_frame: defaultdict[int, list[Polyline]] = defaultdict(list)
        for sighting in self.read_sightings(self.crack.id):
            branches_by_frame[sighting.frame_index] += sighting.centreline
        branches_by_frame[self.crack.best_frame_index] = self.crack.centreline
        return {
            frame_index: _Centreline([self._orient_points(branch) for branch in branches if branch])
            for frame_index, branches in branches_by_frame.items()
            if any(branches)
        }

    @property
    def size_wh(self) -> tuple[int, int]:
        width, height = self.crack.size_wh
        return (height, width) if self.orientation.transposes else (width, height)

    @property
    def bounds(self) -> tuple[float, ...]:
        """The minimum and then the maximum of frame index, x and y. A crack in several frames may be anywhere."""
        crack = self.crack
        corners_xy = np.array([[-np.inf, -np.inf], [np.inf, np.inf]])
        if crack.first_frame_index == crack.last_frame_index:
            corners_xy = self._orient_points([crack.bbox_xyxy[:2], crack.bbox_xyxy[2:]])
        return crack.first_frame_index, *corners_xy.min(0), crack.last_frame_index, *corners_xy.max(0)

    def _orient_points(self, points: Polyline) -> Array:
        points_xy = np.array(points, float)[:, :: -1 if self.orientation.transposes else 1]
        points_xy = np.where(self.orientation[1:], np.subtract(self.size_wh, 1) - points_xy, points_xy)
        return np.asarray(points_xy * np.divide(self.stretched_size_wh or self.size_wh, self.size_wh))


def match_cracks(
    old_cracks: Sequence[CrackGeometry], new_cracks: Sequence[CrackGeometry], *, may_be_transformed: bool
) -> list[CrackMatch]:
    """Return every matching pair. One crack matches several if it was split or joined.

    `may_be_transformed` means that the frames may have been rotated, mirrored or stretched between the passes.
    """
    if not old_cracks or not new_cracks:
        return []
    if not may_be_transformed:
        return _find_matches(old_cracks, new_cracks)
    matches_by_orientation = []
    for orientation in map(Orientation._make, product((False, True), repeat=3)):
        new_size_wh = new_cracks[0].size_wh
        oriented_cracks = [CrackGeometry(old.crack, old.read_sightings, orientation, new_size_wh) for old in old_cracks]
        # Making pixels square changes only one side.
        if np.equal(oriented_cracks[0].size_wh, new_size_wh).any():
            matches_by_orientation.append(_find_matches(oriented_cracks, new_cracks))
    return max(matches_by_orientation, key=lambda matches: sum(match.covered_fraction for match in matches), default=[])


def has_same_box(crack: BoxedCrack, other: BoxedCrack) -> bool:
    """The test by which version 0.1.0 moved a review to the next pass over a file."""
    boxes = crack.bbox_xyxy, other.bbox_xyxy
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    intersection: int = max(min(rights) - max(lefts), 0) * max(min(bottoms) - max(tops), 0)
    union = sum((right - left) * (bottom - top) for left, top, right, bottom in boxes) - intersection
    return crack.best_frame_index == other.best_frame_index and intersection >= _MIN_BOX_IOU * union


def _find_matches(old_cracks: Sequence[CrackGeometry], new_cracks: Sequence[CrackGeometry]) -> list[CrackMatch]:
    matches = []
    new_bounds = np.array([new.bounds for new in new_cracks])
    for old_index, old in enumerate(old_cracks):
        old_bounds = old.bounds
        is_candidate = ((new_bounds[:, :3] <= old_bounds[3:]) & (new_bounds[:, 3:] >= old_bounds[:3])).all(1)
        exact_matches, shifted_matches = [], []
        for new_index in np.flatnonzero(is_candidate).tolist():
            new = new_cracks[new_index]
            length_ratio = min(old.crack.length_px / max(new.crack.length_px, 1), 1)
            if common_frames := sorted(old.centrelines.keys() & new.centrelines.keys()):
                sampled_frames = common_frames[:: math.ceil(len(common_frames) / _MAX_COMPARED_FRAMES)]
                overlaps = np.mean([_measure_overlaps(old, index, new, index) for index in sampled_frames], 0)
                if overlaps.max() >= _MIN_OVERLAP:
                    exact_matches.append(CrackMatch(old_index, new_index, min(float(overlaps[1]), length_ratio)))
            elif _matches_after_shift(old, new):
                shifted_matches.append(CrackMatch(old_index, new_index, length_ratio))
        # Similar parallel cracks all match after some translation, and a review must not move to the wrong one.
        matches += exact_matches or (shifted_matches if len(shifted_matches) == 1 else [])
    return matches


def _matches_after_shift(old: CrackGeometry, new: CrackGeometry) -> bool:
    """Compare the two nearest frames. A pass from a format 1 store has only the best frame of each crack."""
    frame_pairs = product(old.centrelines, new.centrelines)
    nearest_pair = min(frame_pairs, key=lambda pair: abs(pair[0] - pair[1]), default=None)
    if nearest_pair is None or abs(nearest_pair[0] - nearest_pair[1]) > _MAX_FRAME_GAP:
        return False
    return min(_measure_overlaps(old, nearest_pair[0], new, nearest_pair[1])) >= _MIN_SHIFTED_OVERLAP


def _measure_overlaps(old: CrackGeometry, old_frame: int, new: CrackGeometry, new_frame: int) -> tuple[float, float]:
    """Return the fraction of `old` that lies on `new`, and the fraction of `new` that lies on `old`."""
    tolerance_px = max(_MIN_TOLERANCE_PX, min(old.crack.width_px or 0, new.crack.width_px or 0) / 2)
    max_shift_px = abs(old_frame - new_frame) * _MAX_SHIFT_PER_FRAME * max(new.size_wh)
    old_centreline, new_centreline = old.centrelines[old_frame], new.centrelines[new_frame]
    return (
        old_centreline.measure_overlap(new_centreline, tolerance_px, max_shift_px),
        new_centreline.measure_overlap(old_centreline, tolerance_px, max_shift_px),
    )
