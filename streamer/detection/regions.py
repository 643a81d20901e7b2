"""Runs the CPD on regions of a video frame, and combines the result with cells that are reused from earlier frames.

Regions have only a few sizes, because an inference engine prepares for each new size, and batches only equal sizes.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Gray
from streamer.detection import block_cpd
from streamer.detection.backends.base import ignore_stage
from streamer.detection.cells import Cells, CpdCells
from streamer.detection.detections import Detections
from streamer.detection.detector import Detector
from streamer.detection.wide_cracks import find_wide_cells
from streamer.detection.windows import CELL_INSET_PX, STRIDE_PX
from streamer.events import Region
from streamer.subtask import Subtask

CONTEXT_CELLS = 3
"""The cells within this distance of a region's border only give context, unless that border is also the frame's."""
_FULL_LENGTH = 1 << 20
_SHAPES = (
    (12, 12),
    (20, 20),
    *((_FULL_LENGTH, column_count) for column_count in (8, 12, 18, 26)),
    *((row_count, _FULL_LENGTH) for row_count in (8, 12, 18)),
)
"""Two tiles, and strips across the frame, as (row count, column count) of cells."""
_CALL_COST_CELLS = 120
"""The fixed cost of running the CPD, as the number of cells that take as long."""
_MAX_COST_FRACTION = 0.7
"""Regions that cost more than this fraction of the whole frame are not used."""


class CellRegion(NamedTuple):
    """A rectangle of a `WindowGrid`."""

    top: int
    left: int
    row_count: int
    column_count: int

    @property
    def cost(self) -> int:
        return self.row_count * self.column_count + _CALL_COST_CELLS

    def get_core(self, grid_shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Return the rows and columns whose results are used."""
        rows, columns = (
            slice(start + CONTEXT_CELLS * (start > 0), start + length - CONTEXT_CELLS * (start + length < limit))
            for start, length, limit in zip(self[:2], self[2:], grid_shape, strict=True)
        )
        return rows, columns

    def crop_image(self, image: Gray) -> Gray:
        """Return the crop whose own `WindowGrid` is this region."""
        x, y = STRIDE_PX * self.left, STRIDE_PX * self.top
        width, height = (STRIDE_PX * length - CELL_INSET_PX for length in (self.column_count, self.row_count))
        return image[y : y + height, x : x + width]


@dataclass(frozen=True, eq=False)
class RegionSearch:
    """The work for one frame."""

    regions: list[CellRegion]
    is_searched: Array
    """For each cell of the frame, whether it is in the core of a region."""
    reused_cells: Cells
    """They lie outside the cores."""
    includes_wide_cracks: bool
    """Whether to also search the downscaled frame."""


def select_regions(is_required: Array, priorities: Floats, max_optional_count: int) -> list[CellRegion] | None:
    """Return regions whose cores cover `is_required`, or None if searching the whole frame is about as fast.

    Up to `max_optional_count` small tiles are added, where they cover the largest sum of `priorities`.
    """
    regions: list[CellRegion] = []
    weights, priorities = is_required.astype(np.float32), priorities.copy()
    while weights.any():
        _, region = max(_place_region(weights, shape) for shape in _SHAPES)
        regions.append(region)
        if sum(region.cost for region in regions) > _MAX_COST_FRACTION * is_required.size:
            return None
        core = region.get_core(weights.shape)
        weights[core] = priorities[core] = 0
    for _ in range(max_optional_count):
        if priorities.any():
            regions.append(region := _place_region(priorities, _SHAPES[0])[1])
            priorities[region.get_core(priorities.shape)] = 0
    return regions


def detect_in_regions(
    detector: Detector,
    image: Gray,
    search: RegionSearch,
    ignore: Sequence[Region],
    stage_done: Callable[[str], object],
    executor: Executor | None = None,
) -> Detections:
    """Return the cracks of the whole of `image`. The result's `cpd_cells` include the reused cells.

    The idle threads of `executor` share the regions. The CPD's stages are then timed as one.
    """
    end_stage = ignore_stage if executor else stage_done
    find_cells = partial(block_cpd.find_cells, detector.backend, detector.models, end_stage=end_stage)
    # A weak window may be connected to a strong one outside its region.
    operation = block_cpd.FindCells(detector.models.cpd, keep_weak_windows=True)
    subtasks = [
        Subtask(executor, partial(detector.backend.run_operation, operation, region.crop_image(image), end_stage))
        for region in search.regions
    ]
    wide_cells = find_wide_cells(image, find_cells) if search.includes_wide_cracks else None
    # The pool runs subtasks in submission order, so the last ones are the least likely to have started.
    results = [subtask.get_result() for subtask in reversed(subtasks)]
    stage_done("CPD windows")
    parts, is_pending = [search.reused_cells], search.is_searched.copy()
    for region, cells in zip(search.regions, reversed(results), strict=True):
        cells = cells._replace(rows=cells.rows + region.top, columns=cells.columns + region.left)
        core, is_owned = region.get_core(is_pending.shape), np.zeros_like(is_pending)
        is_owned[core], is_pending[core] = is_pending[core], False
        parts.append(cells.select(is_owned[cells.rows, cells.columns]))
    cpd_cells = CpdCells(Cells.concatenate(parts), wide_cells)
    candidates = cpd_cells.build_candidates((image.shape[1], image.shape[0]), detector.models.cpd.operating_point)
    return detector.build_detections(candidates, lambda: image, ignore=ignore, stage_done=stage_done)


def _place_region(weights: Floats, shape: tuple[int, int]) -> tuple[float, CellRegion]:
    """Return the region of `shape` whose core has the largest sum of `weights`, and that sum for each unit of cost."""
    sums = cv2.integral(weights, sdepth=cv2.CV_32F)
    lengths = [min(length, limit) for length, limit in zip(shape, weights.shape, strict=True)]
    for axis, (length, limit) in enumerate(zip(lengths, weights.shape, strict=True)):
        starts = np.arange(limit - length + 1) + CONTEXT_CELLS
        ends = starts + length - 2 * CONTEXT_CELLS
        starts[0], ends[-1] = 0, limit
        sums = sums.take(ends, axis) - sums.take(starts, axis)
    top, left = divmod(int(sums.argmax()), sums.shape[1])
    region = CellRegion(top, left, *lengths)
    return float(sums[top, left]) / region.cost, region
