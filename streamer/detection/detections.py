"""The detector's result types: `Candidates` from a CPD, and `Detections` after postprocessing."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Ints, Mask
from streamer.detection.drawing import draw_label, draw_outline
from streamer.detection.models import OperatingPoint
from streamer.detection.preprocessing import validate_image
from streamer.detection.windows import STRIDE_PX, WINDOW_PX, merge_padding_windows
from streamer.errors import InputError
from streamer.events import CrackType
from streamer.sources.source import MAX_PHOTO_PIXELS

if TYPE_CHECKING:
    from streamer.detection.cells import CpdCells

_OUTLINE_CELL_PX = 4096
_OUTLINE_TOLERANCE_PX = 0.75
_TOP_WINDOW_COUNT = 5


@dataclass(frozen=True, eq=False)
class Crack:
    """One connected crack. Coordinates are pixels of the upright image."""

    bbox_xyxy: tuple[int, int, int, int]
    """The right and bottom edges are exclusive, as in a slice."""
    score: float
    centreline: list[Floats]
    """One polyline of (x, y) points for each branch."""
    pixels_xy: Ints
    """The (x, y) of every pixel that belongs to the crack."""

    @cached_property
    def outline(self) -> list[Ints]:
        """If the box is larger than any photo, the outline is traced in cells, whose polygons abut."""
        left, top, right, bottom = self.bbox_xyxy
        if (right - left) * (bottom - top) <= MAX_PHOTO_PIXELS:
            return trace_pixels(self.pixels_xy)
        cell_keys = self.pixels_xy // _OUTLINE_CELL_PX @ (1, right // _OUTLINE_CELL_PX + 1)
        order = np.argsort(cell_keys)
        cells = np.split(self.pixels_xy[order], np.flatnonzero(np.diff(cell_keys[order])) + 1)
        return [polygon for cell_xy in cells for polygon in trace_pixels(cell_xy)]

    @cached_property
    def simplified_outline(self) -> list[Ints]:
        """`outline` without its single-pixel steps, which are two thirds of its vertices."""
        return [cv2.approxPolyDP(polygon, _OUTLINE_TOLERANCE_PX, closed=True)[:, 0] for polygon in self.outline]


@dataclass(frozen=True, eq=False)
class Detections:
    """The cracks in one image."""

    size_wh: tuple[int, int]
    windows: Floats
    """`[x, y, score]` of each crack window along the reported cracks. (x, y) is the window's top left corner."""
    cracks: list[Crack]
    """Sorted by descending score."""
    crack_type: CrackType | None
    crack_type_score: float | None
    window_size_px: int = WINDOW_PX
    window_stride_px: int = STRIDE_PX
    cpd_cells: "CpdCells | None" = field(default=None, repr=False)
    """For reuse in later frames of a video. Only the default architecture has them, and only with `fast`."""

    def mask(self) -> Mask:
        """Return an image that is 255 on the pixels of the reported cracks, and 0 elsewhere."""
        mask = np.zeros(self.size_wh[::-1], np.uint8)
        for crack in self.cracks:
            mask[crack.pixels_xy[:, 1], crack.pixels_xy[:, 0]] = 255
        return mask

    def plot(self, image: Array | None = None) -> Array:
        """Return a BGR copy of `image` with each crack's outline and score. Without `image`, draw on the mask."""
        image = self.mask() if image is None else validate_image(image)
        if image.shape[1::-1] != self.size_wh:
            raise InputError(f"image has width and height {image.shape[1::-1]}, but the detections have {self.size_wh}")
        canvas = np.dstack([image] * 3) if image.ndim == 2 else image.copy()
        for crack in self.cracks:
            draw_outline(canvas, crack.outline)
        for crack in self.cracks:
            draw_label(canvas, f"{crack.score:.2f}", crack.pixels_xy[len(crack.pixels_xy) // 2].tolist())
        return canvas


@dataclass(frozen=True, eq=False)
class Candidates:
    """The output of a CPD or the segmenter: the windows that reach `window_score`, and the crack pixels in them.

    It is plain data, so it can be sent to another process.
    """

    size_wh: tuple[int, int]
    pixels_xy: Ints
    pixel_window_indices: Ints
    """For each pixel, the index of its window in `window_rows`, `window_columns` and `window_scores`."""
    window_rows: Ints
    window_columns: Ints
    window_scores: Floats
    window_size_px: int
    window_stride_px: int
    is_grid_padded: bool
    """True for a `WindowGrid`, which starts one stride outside the image. False if window (0, 0) is at pixel (0, 0)."""
    thresholds: OperatingPoint
    """Those of the network that found the candidates."""
    cpd_cells: "CpdCells | None" = None

    def list_overlapping_windows(self, window_indices: Ints) -> Floats:
        """Return `[x, y, score]` of the windows at `window_indices`, and of the windows that overlap them."""
        rows, columns = self.window_rows, self.window_columns
        selection_mask = np.zeros((rows.max(initial=0) + 1, columns.max(initial=0) + 1), np.uint8)
        selection_mask[rows[window_indices], columns[window_indices]] = 1
        overlap_radius = (self.window_size_px - 1) // self.window_stride_px
        kernel = np.ones((2 * overlap_radius + 1, 2 * overlap_radius + 1), np.uint8)
        is_overlapping = cv2.dilate(selection_mask, kernel)[rows, columns] > 0
        rows, columns, scores = rows[is_overlapping], columns[is_overlapping], self.window_scores[is_overlapping]
        if self.is_grid_padded:
            rows, columns, scores = merge_padding_windows(rows, columns, scores, self.size_wh)
        return np.column_stack([self.window_stride_px * columns, self.window_stride_px * rows, scores])


def trace_pixels(pixels_xy: Ints) -> list[Ints]:
    """Return the `trace_polygons` of the mask that is set at `pixels_xy`."""
    left, top, width, height = cv2.boundingRect(pixels_xy)
    mask = np.zeros((height, width), np.uint8)
    mask[pixels_xy[:, 1] - top, pixels_xy[:, 0] - left] = 255
    return trace_polygons(mask, (left, top))


def trace_polygons(mask: Mask, offset_xy: tuple[int, int]) -> list[Ints]:
    """Return closed polygons through the boundary pixels of `mask` and of its holes, translated by `offset_xy`."""
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=offset_xy)
    return [contour[:, 0] for contour in contours]


def compute_crack_score(window_scores: Floats) -> float:
    """Return the mean of the highest scores of a crack's windows."""
    return float(np.sort(window_scores)[-_TOP_WINDOW_COUNT:].mean())


def compute_logit(score: float) -> float:
    return float(np.log(score / (1 - score)))


def compute_sigmoid(logits: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-np.maximum(logits, -80))))
