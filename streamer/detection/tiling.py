"""Detects the cracks of an image that is too large for memory.

The networks run on overlapping tiles, and each tile contributes the windows of its core. Grouping, thresholds and
centrelines then apply once to the pixels of all tiles, so a crack that crosses tiles is one crack.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from streamer.detection.detections import Candidates, Detections
from streamer.detection.detector import Detector
from streamer.errors import StreamerError
from streamer.events import Box, Region
from streamer.sources.tiled_buffer import TiledFrameBuffer

log = logging.getLogger(__name__)

_MAX_CORE_PX, _MARGIN_PX = 3520, 192
"""A core with its margins is at most 2 × 2 blocks. The margin covers the filter's radius and a window's context."""
_ALIGNMENT_PX = 32
"""Tiles start at multiples of this, so that their windows and the network's downsampling share one grid."""
_MAX_THREAD_COUNT = 3
_MAX_CANDIDATE_PIXELS = 50_000_000
_PROGRESS_INTERVAL_S = 30


@dataclass(frozen=True)
class Tile:
    core_box: Box
    box: Box
    """The core with its margins, clipped to the image."""


def list_tiles(size_wh: tuple[int, int], stride_px: int) -> list[Tile]:
    """Return tiles of similar size, whose cores cover each pixel once. Every box starts on the grid of `stride_px`."""
    width, height = size_wh
    step_px = math.lcm(stride_px, _ALIGNMENT_PX)
    margin_px = step_px * math.ceil(_MARGIN_PX / step_px)

    def split_axis(length_px: int) -> list[tuple[int, int]]:
        core_px = step_px * math.ceil(length_px / math.ceil(length_px / _MAX_CORE_PX) / step_px)
        return list(pairwise([*range(0, length_px, core_px), length_px]))

    return [
        Tile(
            (left, top, right, bottom),
            (
                max(left - margin_px, 0),
                max(top - margin_px, 0),
                min(right + margin_px, width),
                min(bottom + margin_px, height),
            ),
        )
        for top, bottom in split_axis(height)
        for left, right in split_axis(width)
    ]


def detect_tiled(
    detector: Detector, buffer: TiledFrameBuffer, ignore: Sequence[Region], stage_done: Callable[[str], object]
) -> Detections:
    """The arguments are those of `Detector.detect`. Tiles without data are skipped."""
    tiles = list_tiles(buffer.size_wh, detector.models.cpd.stride_px)
    tiles = [tile for tile in tiles if buffer.measure_data_fraction(tile.core_box)]
    candidates = _merge_candidates(_find_candidates_by_tile(detector, buffer, tiles))
    stage_done("CPD windows")
    read_image = partial(buffer.read_thumbnail, buffer.get_overview_size(_MAX_CORE_PX))
    return detector.build_detections(candidates, read_image, ignore=ignore, stage_done=stage_done)


def _find_candidates_by_tile(detector: Detector, buffer: TiledFrameBuffer, tiles: list[Tile]) -> list[Candidates]:
    def find_candidates(tile: Tile) -> Candidates:
        buffer.raise_if_stopped()
        image = buffer.read_bgr(tile.box) if detector.models.reads_colour else buffer.read_luma(tile.box)
        return _select_core(detector.find_candidates(image), tile, buffer.size_wh)

    results, pixel_count, last_log_s = [], 0, time.monotonic()
    executor = ThreadPoolExecutor(min(detector.backend.thread_count, _MAX_THREAD_COUNT), "detect-tile")
    try:
        for candidates in executor.map(find_candidates, tiles):
            results.append(candidates)
            if (pixel_count := pixel_count + len(candidates.pixels_xy)) > _MAX_CANDIDATE_PIXELS:
                raise StreamerError(
                    f"its cracks exceed the limit of {_MAX_CANDIDATE_PIXELS // 10**6} megapixels; split the image"
                )
            if time.monotonic() > last_log_s + _PROGRESS_INTERVAL_S:
                last_log_s = time.monotonic()
                log.info("analysed %d of %d tiles of a %d × %d px image", len(results), len(tiles), *buffer.size_wh)
    finally:
        executor.shutdown(cancel_futures=True)
    return results


def _select_core(candidates: Candidates, tile: Tile, size_wh: tuple[int, int]) -> Candidates:
    """Return the pixels in the tile's core and the windows that they need, in the coordinates of the whole image."""
    stride_px, origin_xy = candidates.window_stride_px, np.array(tile.box[:2], np.int32)
    core_start_xy, core_end_xy = np.reshape(tile.core_box, (2, 2)) - origin_xy
    is_core_pixel = ((candidates.pixels_xy >= core_start_xy) & (candidates.pixels_xy < core_end_xy)).all(axis=1)
    window_indices = candidates.pixel_window_indices[is_core_pixel]
    windows_xy = stride_px * np.column_stack([candidates.window_columns, candidates.window_rows])
    is_kept = ((windows_xy >= core_start_xy) & (windows_xy < core_end_xy)).all(axis=1)
    is_kept[window_indices] = True
    return replace(
        candidates,
        size_wh=size_wh,
        pixels_xy=candidates.pixels_xy[is_core_pixel] + origin_xy,
        pixel_window_indices=(np.cumsum(is_kept, dtype=np.int32) - 1)[window_indices],
        window_rows=candidates.window_rows[is_kept] + origin_xy[1] // stride_px,
        window_columns=candidates.window_columns[is_kept] + origin_xy[0] // stride_px,
        window_scores=candidates.window_scores[is_kept],
    )


def _merge_candidates(parts: list[Candidates]) -> Candidates:
    """A window on the boundary of two cores is in both `parts`. It is kept once, with the first part's score."""
    rows, columns, scores = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("window_rows", "window_columns", "window_scores")
    )
    keys = rows.astype(np.int64) * (columns.max(initial=0) + 1) + columns
    _, first_indices, merged_indices = np.unique(keys, return_index=True, return_inverse=True)
    index_tables = np.split(merged_indices.astype(np.int32), np.cumsum([len(part.window_rows) for part in parts])[:-1])
    return replace(
        parts[0],
        pixels_xy=np.concatenate([part.pixels_xy for part in parts]),
        pixel_window_indices=np.concatenate(
            [table[part.pixel_window_indices] for part, table in zip(parts, index_tables, strict=True)]
        ),
        window_rows=rows[first_indices],
        window_columns=columns[first_indices],
        window_scores=scores[first_indices],
    )
