"""The second stage: a larger network that scores every pixel. It searches still images, and verifies tracked cracks."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from streamer.arrays import Floats, Gray, Ints
from streamer.detection.backends.base import OperationRunner
from streamer.detection.block_cpd import FindCells
from streamer.detection.cells import Cells, split_into_cells
from streamer.detection.detections import compute_crack_score, compute_logit, compute_sigmoid
from streamer.detection.models import ModelRepository
from streamer.detection.operations import PreprocessPlane, RunNetwork
from streamer.detection.windows import CELL_INSET_PX, SEGMENTER_BLOCK_LIMITS, STRIDE_PX, WindowGrid
from streamer.sources.source import FrameBuffer

_CPD_PIXEL_WEIGHT = 0.5
_ABSENT_CPD_SCORE, _MAX_CPD_SCORE = 0.27, 0.9975
"""These bound the CPD's logit to about -1 and 6, so that a confident segmenter can override it either way."""
_VERIFICATION_TILE_PX = 256
_MAX_VERIFIED_WIDTH_PX = 20
"""A wider crack is downscaled for verification, so that the tile shows enough of its length."""


def find_cells(
    runner: OperationRunner, models: ModelRepository, image: Gray, end_stage: Callable[[str], object]
) -> Cells:
    """Segment the whole of `image`, and combine the result with the CPD's. Together they are more accurate than either.

    A pixel's score is the segmenter's, plus half of its window's CPD score if the CPD marks it. A window's logit is
    the mean of the CPD's logit and the segmenter's highest logit in its cell.
    """
    assert models.segmenter
    thresholds = models.segmenter.operating_point
    grid = WindowGrid((image.shape[1], image.shape[0]), SEGMENTER_BLOCK_LIMITS)
    plane = runner.run_operation(PreprocessPlane(models.cpd), image)
    cpd_cells = runner.run_operation(
        FindCells(models.cpd, is_preprocessed=True, keep_weak_windows=True), plane, end_stage
    )
    # The index of each window in `cpd_cells`. Other windows have -1, which selects the entry that is appended.
    cpd_indices = np.full(grid.shape, -1)
    cpd_indices[cpd_cells.rows, cpd_cells.columns] = np.arange(len(cpd_cells.rows))
    cpd_scores = np.append(cpd_cells.scores, _ABSENT_CPD_SCORE).clip(max=_MAX_CPD_SCORE)
    cpd_masks = np.concatenate([cpd_cells.masks, np.zeros((1, STRIDE_PX, STRIDE_PX), bool)])
    # A tile is the part of a block that its cells cover.
    width, height = (length_px - 2 * CELL_INSET_PX for length_px in grid.block_size_wh)

    def segment_tile(block_index: int) -> Cells:
        x, y = (grid.block_origins_xy[block_index] + CELL_INSET_PX).tolist()
        cell_logits = split_into_cells(_infer_tile(runner, plane, (x, y), (width, height)))
        max_logits = cell_logits.max(axis=2).max(axis=2)
        flat_indices, rows, columns = grid.select_owned_windows(block_index, np.arange(max_logits.size))
        is_selected = cpd_indices[rows, columns] >= 0
        is_selected |= max_logits.take(flat_indices) >= compute_logit(thresholds.window_score)
        flat_indices, rows, columns = flat_indices[is_selected], rows[is_selected], columns[is_selected]
        scores, masks = cpd_scores[cpd_indices[rows, columns]], cpd_masks[cpd_indices[rows, columns]]
        pixel_scores = compute_sigmoid(cell_logits[np.unravel_index(flat_indices, max_logits.shape)])
        pixel_scores += _CPD_PIXEL_WEIGHT * scores[:, None, None] * masks
        window_logits = (max_logits.take(flat_indices) + np.log(scores / (1 - scores))) / 2
        return Cells(rows, columns, compute_sigmoid(window_logits), pixel_scores >= thresholds.pixel_score)

    # Blocks have equal lengths, so the last ones along a very long side can lie wholly outside the image.
    block_indices = np.flatnonzero((grid.block_origins_xy + CELL_INSET_PX < grid.size_wh).all(axis=1)).tolist()
    with ThreadPoolExecutor(runner.thread_count, "segment") as executor:
        cells = Cells.concatenate(executor.map(segment_tile, block_indices))
    end_stage("segmenter")
    return cells


def score_crack(
    runner: OperationRunner,
    models: ModelRepository,
    buffer: FrameBuffer,
    pixels_xy: Ints,
    centre_xy: tuple[float, float],
    width_px: float,
    tile_px: int = _VERIFICATION_TILE_PX,
) -> float:
    """Return the segmenter's score for those of a crack's `pixels_xy` that lie in one tile around `centre_xy`."""
    factor = int(np.ceil(max(width_px, 1) / _MAX_VERIFIED_WIDTH_PX))
    size_wh = np.minimum(factor * tile_px, buffer.size_wh)
    origin_xy = np.clip(np.subtract(centre_xy, size_wh / 2).astype(int), 0, buffer.size_wh - size_wh)
    left, top, right, bottom = np.append(origin_xy, origin_xy + size_wh).tolist()
    crop = cv2.resize(
        buffer.read_luma((left, top, right, bottom)), (-(-size_wh // factor)).tolist(), interpolation=cv2.INTER_AREA
    )
    plane = runner.run_operation(PreprocessPlane(models.cpd), crop)
    logits = _infer_tile(runner, plane, (0, 0), (tile_px, tile_px))
    offsets_xy = pixels_xy - origin_xy
    x, y = offsets_xy[((offsets_xy >= 0) & (offsets_xy < size_wh)).all(axis=1)].T // factor
    cell_logits = np.full((tile_px // STRIDE_PX,) * 2, -np.inf, np.float32)
    np.maximum.at(cell_logits, (y // STRIDE_PX, x // STRIDE_PX), logits[y, x])
    return compute_crack_score(compute_sigmoid(cell_logits[np.isfinite(cell_logits)])) if len(x) else 0


def _infer_tile(runner: OperationRunner, plane: Gray, origin_xy: tuple[int, int], size_wh: tuple[int, int]) -> Floats:
    """The tile must overlap `plane`, which is mirrored where the tile extends beyond it."""
    (x, y), (width, height) = origin_xy, size_wh
    overlap = plane[max(y, 0) : y + height, max(x, 0) : x + width]
    top, left = max(-y, 0), max(-x, 0)
    paddings = top, height - top - overlap.shape[0], left, width - left - overlap.shape[1]
    return runner.run_operation(RunNetwork("segmenter"), cv2.copyMakeBorder(overlap, *paddings, cv2.BORDER_REFLECT))
