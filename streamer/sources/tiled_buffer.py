"""The pixels of a photo that is too large for memory, such as an orthomosaic."""

import math
import threading

import cv2
import numpy as np

from streamer.arrays import Array, Gray
from streamer.events import Box
from streamer.sources.colour import reconstruct_colour
from streamer.sources.nodata import fill_invalid_pixels
from streamer.sources.pages import PagePixels
from streamer.sources.scratch_image import ScratchImage
from streamer.sources.source import MAX_PHOTO_PIXELS, FrameBuffer, ReadCancelled

_COLOUR_FACTOR = 4
_MAX_OVERVIEW_PIXELS = 24_000_000
_NO_DATA = 0
"""The stored luma of a transparent or no-data pixel. Black is stored as 1."""


class TiledFrameBuffer(FrameBuffer):
    """Keeps luma and reduced colour in temporary files, and an overview in memory. Read it one box at a time.

    Cracks are measured and cropped in no particular order. Reading those regions from the original file would decode
    a striped file's full-width rows again for each crack.
    """

    def __init__(self, size_wh: tuple[int, int], stop_event: threading.Event) -> None:
        self.size_wh, self._stop_event = size_wh, stop_event
        width, height = size_wh
        self._overview_factor = 1
        while width * height > _MAX_OVERVIEW_PIXELS * self._overview_factor**2:
            self._overview_factor *= 2
        self.alignment_px = max(self._overview_factor, _COLOUR_FACTOR)
        """The coordinates of each origin that is passed to `write_pixels` must be multiples of this."""
        overview_shape = math.ceil(height / self._overview_factor), math.ceil(width / self._overview_factor)
        self._overview_rgb = np.zeros((*overview_shape, 3), np.uint8)
        self._overview_has_data = np.zeros(overview_shape, bool)
        self._luma_image = ScratchImage(width, 1)
        self._colour_image: ScratchImage | None = None

    def write_pixels(self, origin_xy: tuple[int, int], pixels: PagePixels) -> None:
        """Store one region. A region that is never written has no data."""
        image, (x, y) = pixels.image, origin_xy
        luma = np.maximum(image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), _NO_DATA + 1)
        valid_mask = np.full(luma.shape, 255, np.uint8)
        if pixels.invalid_mask is not None and pixels.invalid_mask.any():
            valid_mask *= ~pixels.invalid_mask
            luma, image = luma & valid_mask, cv2.copyTo(image, valid_mask)
        self._luma_image.write_region(origin_xy, luma)
        if image.ndim == 3:
            self._colour_image = self._colour_image or ScratchImage(math.ceil(self.size_wh[0] / _COLOUR_FACTOR), 3)
            origin_xy = x // _COLOUR_FACTOR, y // _COLOUR_FACTOR
            self._colour_image.write_region(origin_xy, _reduce_image(image, _COLOUR_FACTOR))
        overview = np.atleast_3d(_reduce_image(image, factor := self._overview_factor))
        region = np.s_[y // factor : y // factor + overview.shape[0], x // factor : x // factor + overview.shape[1]]
        self._overview_rgb[region], self._overview_has_data[region] = overview, _reduce_image(valid_mask, factor) > 0

    def measure_data_fraction(self, box: Box) -> float:
        """Return the approximate fraction of `box` that is inside the image, and not transparent or no-data."""
        left, top, right, bottom = np.divide(self._clip_box(box), self._overview_factor).tolist()
        has_data = self._overview_has_data[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
        return np.count_nonzero(has_data) * self._overview_factor**2 / ((box[2] - box[0]) * (box[3] - box[1]))

    def get_overview_size(self, max_side_px: int) -> tuple[int, int]:
        """Return a size for `read_thumbnail`, which has the image's aspect ratio."""
        width, height = (math.ceil(side * min(max_side_px / max(self.size_wh), 1)) for side in self.size_wh)
        return width, height

    def raise_if_stopped(self) -> None:
        """Raise `ReadCancelled` if the source was stopped. Call it between tiles, since all of them take minutes."""
        if self._stop_event.is_set():
            raise ReadCancelled

    def read_luma(self, box: Box | None = None) -> Gray:
        left, top, right, bottom = box = self._clip_box(box or (0, 0, *self.size_wh))
        if (right - left) * (bottom - top) > MAX_PHOTO_PIXELS:
            raise ValueError(f"box={box} exceeds MAX_PHOTO_PIXELS={MAX_PHOTO_PIXELS}; read it in parts")
        luma = self._luma_image.read_region(box)[..., 0]
        return fill_invalid_pixels(luma, luma == _NO_DATA)

    def read_bgr(self, box: Box | None = None) -> Array:
        left, top, right, bottom = self._clip_box(box or (0, 0, *self.size_wh))
        x, y = left - left % _COLOUR_FACTOR, top - top % _COLOUR_FACTOR
        luma = self.read_luma((x, y, right + -right % _COLOUR_FACTOR, bottom + -bottom % _COLOUR_FACTOR))
        reduced_rgb = None
        if self._colour_image and left < right and top < bottom:
            end_x, end_y = math.ceil(right / _COLOUR_FACTOR), math.ceil(bottom / _COLOUR_FACTOR)
            reduced_rgb = self._colour_image.read_region((x // _COLOUR_FACTOR, y // _COLOUR_FACTOR, end_x, end_y))
        return reconstruct_colour(luma, reduced_rgb, (left - x, top - y, right - x, bottom - y))

    def read_thumbnail(self, size_wh: tuple[int, int]) -> Array:
        """Return BGR, with black where there is no data."""
        return cv2.cvtColor(cv2.resize(self._overview_rgb, size_wh, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR)


def _reduce_image(image: Array, factor: int) -> Array:
    """Average blocks of `factor` × `factor` pixels. The last row and column of blocks may be partial."""
    height, width = image.shape[:2]
    if height % factor or width % factor:
        image = cv2.copyMakeBorder(image, 0, -height % factor, 0, -width % factor, cv2.BORDER_REPLICATE)
    while factor > 1:  # OpenCV is several times faster with a factor of 2 than with any other.
        image, factor = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), factor // 2
    return image
