"""Finds the cracks that are too wide for a network at native resolution, by running it on a downscaled image."""

from collections.abc import Callable

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Gray
from streamer.detection.cells import Cells, split_into_cells
from streamer.detection.detections import compute_crack_score
from streamer.detection.windows import CELL_INSET_PX, STRIDE_PX, WindowGrid
from streamer.sources.downscaling import halve_image

_DOWNSCALE_FACTOR = 6
_MIN_IMAGE_PX = 80 * _DOWNSCALE_FACTOR
"""A smaller image has too little context to tell a wide crack from a dark band."""
_MIN_WIDTH_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
"""In downscaled pixels. Narrower cracks are outlined better at native resolution."""
_MAX_HOLE_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (21, 21))
_MAX_HOLE_LEVEL_RATIO = 1.25
_MIN_EXTENT_PX = 40
"""In downscaled pixels."""
_MIN_SCORE = 0.9


def find_wide_cells(image: Gray, find_cells: Callable[[Gray], Cells]) -> Cells | None:
    """Return each wide crack of `image` as a solid region, or None if it has none."""
    height, width = image.shape
    if min(height, width) < _MIN_IMAGE_PX:
        return None
    half_image = halve_image(image)
    small_size_wh = width // _DOWNSCALE_FACTOR, height // _DOWNSCALE_FACTOR
    cropped_image = half_image[: small_size_wh[1] * _DOWNSCALE_FACTOR // 2, : small_size_wh[0] * _DOWNSCALE_FACTOR // 2]
    small_image = cv2.resize(cropped_image, small_size_wh, interpolation=cv2.INTER_AREA)
    small_cells = find_cells(small_image)
    if not len(small_cells.scores):
        return None
    score_map = _find_wide_regions(small_cells, small_image)
    return _upscale_regions(score_map, (width, height)) if score_map.any() else None


def _find_wide_regions(cells: Cells, image: Gray) -> Floats:
    """Return an image with the score of each wide crack on its pixels, and 0 elsewhere."""
    size_wh = image.shape[1], image.shape[0]
    scores = np.zeros(np.multiply(WindowGrid(size_wh).shape, STRIDE_PX), np.float32)
    split_into_cells(scores)[cells.rows, cells.columns] = cells.masks * cells.scores[:, None, None]
    scores = scores[CELL_INSET_PX:, CELL_INSET_PX:][: size_wh[1], : size_wh[0]]
    mask: Array = cv2.morphologyEx(cv2.medianBlur((scores > 0).view(np.uint8), 3), cv2.MORPH_OPEN, _MIN_WIDTH_KERNEL)
    # The margin holds the pixels that closing can add.
    left, top, width, height = cv2.boundingRect(mask)
    score_map = np.zeros(mask.shape, np.float32)
    if np.hypot(width, height) < _MIN_EXTENT_PX:
        return score_map
    margin_px = len(_MAX_HOLE_KERNEL)
    crop = np.s_[
        max(top - margin_px, 0) : top + height + margin_px, max(left - margin_px, 0) : left + width + margin_px
    ]
    mask, image, scores = mask[crop], image[crop], scores[crop]
    # A network may mark only the edges of a very wide crack, so fill the gaps that are as dark.
    is_dark = image <= _MAX_HOLE_LEVEL_RATIO * np.median(image[mask > 0])
    mask = mask | cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _MAX_HOLE_KERNEL) & is_dark
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    region_scores = np.zeros(label_count, np.float32)
    for label, (left, top, width, height, _) in enumerate(stats[1:].tolist(), start=1):
        if np.hypot(width, height) >= _MIN_EXTENT_PX:
            box = slice(top, top + height), slice(left, left + width)
            # The pixels of one cell share a score.
            region_scores[label] = compute_crack_score(
                np.unique(scores[box][(labels[box] == label) & (scores[box] > 0)])
            )
    score_map[crop] = (region_scores * (region_scores >= _MIN_SCORE)).take(labels)
    return score_map


def _upscale_regions(score_map: Floats, size_wh: tuple[int, int]) -> Cells:
    row_count, column_count = WindowGrid(size_wh).shape
    offset_px = CELL_INSET_PX + (_DOWNSCALE_FACTOR - 1) / 2
    to_grid_pixels = np.array([[_DOWNSCALE_FACTOR, 0, offset_px], [0, _DOWNSCALE_FACTOR, offset_px]])

    scores = cv2.warpAffine(
        cv2.dilate(score_map, np.ones((9, 9), np.uint8)),
        to_grid_pixels / STRIDE_PX,
        (column_count, row_count),
        borderMode=cv2.BORDER_REPLICATE,
    )
    rows, columns = np.nonzero(scores > 0)
    left, top, width, height = cv2.boundingRect(np.column_stack([columns, rows]).astype(np.int32))
    to_grid_pixels[:, 2] -= STRIDE_PX * left, STRIDE_PX * top
    mask = cv2.blur(cv2.compare(score_map, np.array(0.0), cv2.CMP_GT), (3, 3))
    mask = cv2.warpAffine(
        mask, to_grid_pixels, (STRIDE_PX * width, STRIDE_PX * height), borderMode=cv2.BORDER_REPLICATE
    )
    masks = split_into_cells(mask)[rows - top, columns - left] > 127
    return Cells(rows, columns, scores[rows, columns], masks).select(masks.reshape(len(masks), -1).any(axis=1))
