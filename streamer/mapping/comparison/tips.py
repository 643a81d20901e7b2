"""Follows a later crack beyond the tips of its finding, because the detector often misses a new extension."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import cv2
import numpy as np

from streamer.arrays import Floats, Ints
from streamer.inspection.geometry import SimilarityTransform, convert_to_points
from streamer.mapping.comparison.growth import MIN_ABSENT_LENGTH_PX, find_absent_samples
from streamer.mapping.comparison.inspections import MappedCrack, MappedInspection
from streamer.mapping.comparison.patches import convert_to_log
from streamer.mapping.comparison.profiles import STEPS_PER_WIDTH
from streamer.mapping.comparison.sampling import Branch, ImageSet, compare_branches, resample_branches
from streamer.mapping.comparison.viterbi import find_best_path
from streamer.mapping.nodes import stack_xy

_CELL_SIZE = 6.0
"""In surface units. A trace ends at a grid cell that contains another centreline, or is adjacent to one."""
_CLEARANCE = 4 * _CELL_SIZE
# A strip is an image whose rows cross the crack. Its unit is a step, which makes the crack `STEPS_PER_WIDTH` wide.
_ROW_SPACING_STEPS, _STRIP_RADIUS_STEPS, _FLANK_OFFSET_STEPS = 2, 36, 4
_REFERENCE_ROW_COUNT, _SEARCH_ROW_COUNT, _MIN_ADVANCE_ROW_COUNT = 20, 32, 4
_REFERENCE_RADIUS_STEPS, _START_RADIUS_STEPS = 5, 2
_DIRECTION_LENGTH_STEPS, _ROWS_PER_VERTEX = 32, 2
_MAX_STRIP_COUNT = 24
_MIN_RELATIVE_STRENGTH, _MIN_SIGNAL_TO_NOISE = 0.45, 1.5
"""A trace gains only where its ridge exceeds this fraction of the finding's, and this multiple of the texture's."""
_SHIFT_PENALTY = 0.06
"""For a shift of one step between two rows, as a fraction of the finding's ridge strength."""


class TipTracer:
    """No two traces cover the same part of a surface, and none covers a finding, so growth is counted once."""

    def __init__(self, inspection: MappedInspection) -> None:
        self._inspection = inspection
        self._occupied_cells: defaultdict[str, set[tuple[int, ...]]] = defaultdict(set)
        for crack in inspection.cracks:
            for surface, branches in crack.branches_by_surface.items():
                if inspection.registered_surfaces.get(surface):
                    self._occupy_cells(surface, branches)

    def extend_crack(self, crack: MappedCrack) -> MappedCrack:
        """Add the dark lines that continue the crack, as far as the other inspection's images show them absent."""
        branches_by_surface = {
            surface: [self._extend_branch(surface, branch) for branch in branches]
            for surface, branches in crack.branches_by_surface.items()
            if self._inspection.registered_surfaces.get(surface)
        }
        return replace(crack, branches_by_surface={**crack.branches_by_surface, **branches_by_surface})

    def _extend_branch(self, surface: str, branch: Branch) -> Branch:
        for _ in range(2):  # Each reversal exposes the other tip.
            branch = replace(branch, centreline_xy=branch.centreline_xy[::-1])
            if extension := self._find_extension(surface, branch):
                self._occupy_cells(surface, [extension])
                centreline_xy = np.concatenate([branch.centreline_xy, extension.centreline_xy])
                branch = Branch(centreline_xy, branch.length + extension.length, branch.width)
        return branch

    def _find_extension(self, surface: str, branch: Branch) -> Branch | None:
        image_set, line_xy = self._inspection.image_sets[surface], branch.centreline_xy[-1:]
        for points_xy in _iter_trace(branch, image_set):
            is_blocked = np.linalg.norm(points_xy - line_xy[0], axis=1) > _CLEARANCE
            is_blocked &= [self._is_occupied(surface, point_xy) for point_xy in points_xy]
            line_xy = np.concatenate([line_xy, points_xy[np.cumsum(is_blocked) == 0]])
            if is_blocked.any():
                break
        length = float(np.linalg.norm(np.diff(line_xy, axis=0), axis=1).sum())
        if length <= max(_CLEARANCE + _CELL_SIZE, MIN_ABSENT_LENGTH_PX / 2):
            return None
        trace = Branch(line_xy, length, branch.width)
        samples = compare_branches([trace], image_set, self._inspection.registered_surfaces[surface])
        if not len(absent_indices := np.flatnonzero(find_absent_samples(samples))):
            return None
        count = absent_indices[-1] + 1
        return Branch(samples.points_xy[:count], float(samples.lengths[:count].sum()), branch.width)

    def _occupy_cells(self, surface: str, branches: Sequence[Branch]) -> None:
        cells = (resample_branches(branches, _CELL_SIZE)[0] // _CELL_SIZE).astype(int)
        self._occupied_cells[surface].update(map(tuple, cells.tolist()))

    def _is_occupied(self, surface: str, point_xy: Floats) -> bool:
        x, y = (point_xy // _CELL_SIZE).astype(int).tolist()
        return not self._occupied_cells[surface].isdisjoint(product(range(x - 1, x + 2), range(y - 1, y + 2)))


def _iter_trace(branch: Branch, image_set: ImageSet) -> Iterator[Floats]:
    """Yield the vertices of the dark line that continues the end of `branch`, one strip at a time."""
    if not (image := image_set.select_image(branch.centreline_xy[-1:])):
        return
    step = max(branch.width / STEPS_PER_WIDTH, image.pixel_size)
    points, reference = convert_to_points(branch.centreline_xy), None
    for _ in range(_MAX_STRIP_COUNT):
        distances = np.append(0, np.cumsum(np.abs(np.diff(points))))
        chord = points[-1] - np.interp(distances[-1] - _DIRECTION_LENGTH_STEPS * step, distances, points)
        # In a strip, the trace runs along the y axis from the end of the reference rows.
        factor = -1j * step * np.exp(1j * np.angle(chord))
        tip = complex(_STRIP_RADIUS_STEPS, _ROW_SPACING_STEPS * _REFERENCE_ROW_COUNT)
        from_strip = SimilarityTransform(factor, points[-1] - factor * tip)
        if (strengths := _measure_ridges(image_set, from_strip, stack_xy(points[-1:]))) is None:
            return
        if reference is None:
            centre = slice(
                _STRIP_RADIUS_STEPS - _REFERENCE_RADIUS_STEPS, _STRIP_RADIUS_STEPS + _REFERENCE_RADIUS_STEPS + 1
            )
            reference = float(np.median(strengths[:_REFERENCE_ROW_COUNT, centre].max(axis=1)))
        if (
            reference <= 0
            or len(columns := _find_path(strengths[_REFERENCE_ROW_COUNT:], reference)) < _MIN_ADVANCE_ROW_COUNT
        ):
            return
        path = columns + 1j * (tip.imag + _ROW_SPACING_STEPS * np.arange(len(columns)))
        vertices = from_strip(path[::-_ROWS_PER_VERTEX][::-1])
        points = np.append(points, vertices)
        yield stack_xy(vertices)


def _measure_ridges(image_set: ImageSet, from_strip: SimilarityTransform, tip_xy: Floats) -> Floats | None:
    """Return how much darker each point of a strip is than its darker flank, so that an edge has no strength."""
    if not (image := image_set.select_image(tip_xy)) or (pixels := image.read_pixels(1)) is None:
        return None
    size_wh = 2 * _STRIP_RADIUS_STEPS + 1, _ROW_SPACING_STEPS * (_REFERENCE_ROW_COUNT + _SEARCH_ROW_COUNT)
    strip, valid_mask = image.warp_pixels(pixels, from_strip.inverse.homography, size_wh)
    log_strip = cv2.blur(convert_to_log(strip.astype(np.float32)), (3, 3))[::_ROW_SPACING_STEPS]
    padded = np.pad(log_strip, ((0, 0), (_FLANK_OFFSET_STEPS,) * 2), "edge")
    flanks = np.minimum(padded[:, : -2 * _FLANK_OFFSET_STEPS], padded[:, 2 * _FLANK_OFFSET_STEPS :])
    return np.where(valid_mask[::_ROW_SPACING_STEPS], flanks - log_strip, 0)


def _find_path(strengths: Floats, reference: float) -> Ints:
    """Return the column in each row of the best path from the middle of row 0. It ends where it stops gaining."""
    noise = 1.48 * np.median(np.abs(strengths - np.median(strengths)))
    threshold = max(_MIN_RELATIVE_STRENGTH * reference, _MIN_SIGNAL_TO_NOISE * noise)
    scores = (strengths.clip(0, reference) - threshold) / reference
    offsets = np.arange(-_STRIP_RADIUS_STEPS, _STRIP_RADIUS_STEPS + 1)
    scores[0, np.abs(offsets) > _START_RADIUS_STEPS] = -np.inf
    penalties = _SHIFT_PENALTY * (offsets - offsets[:, None]) ** 2
    return find_best_path(scores, penalties, np.ones(len(scores) - 1, bool), has_free_end=True)
