"""Decodes a TIFF page of any size into a `TiledFrameBuffer`, either whole or as its regions are read."""

import math
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.enums import MaskFlags
from tifffile import TiffFile, TiffPage

from streamer.arrays import Array, Gray
from streamer.errors import InputError
from streamer.events import Box
from streamer.files import format_path
from streamer.sources.gdal import GdalError, open_dataset
from streamer.sources.pages import NO_DATA_SKIP_REASON, PagePixels, UnsupportedImageError, find_max_sample
from streamer.sources.source import MAX_TILED_PIXELS, MAX_TILED_SIDE_PX
from streamer.sources.tiff_bands import convert_bands, require_complete_data, split_invalid_pixels
from streamer.sources.tiled_buffer import TiledFrameBuffer

_WINDOW_BYTES = 16_000_000
_MAX_BLOCK_BYTES = 400_000_000
"""A block is a tile or a strip, which is decoded whole."""
_SAMPLED_WINDOW_COUNT = 8


def decode_tiled_page(path: Path, page: TiffPage, stop_event: threading.Event) -> TiledFrameBuffer:
    """`page` is the first page of `path`. Raises `ReadCancelled` once `stop_event` is set."""
    width, height = size_wh = page.imagewidth, page.imagelength
    if width * height > MAX_TILED_PIXELS or max(size_wh) > MAX_TILED_SIDE_PX:
        raise InputError(
            f"{format_path(path)}: {width:,} × {height:,} px exceeds the limit of {MAX_TILED_PIXELS // 10**9} "
            f"gigapixels and {MAX_TILED_SIDE_PX:,} px a side; split the image"
        )
    require_complete_data(page)
    buffer = TiledFrameBuffer(size_wh, stop_event)
    with open_dataset(path, "GTiff") as dataset:
        if math.prod(dataset.block_shapes[0]) * _count_pixel_bytes(dataset) > _MAX_BLOCK_BYTES:
            raise InputError(
                f"{format_path(path)}: a strip or tile exceeds the limit of {_MAX_BLOCK_BYTES // 10**6} MB; "
                "save it with smaller tiles, as `gdal_translate -co TILED=YES` does"
            )
        windows = _list_windows(dataset, buffer.alignment_px)
        _decode_windows(dataset, page, buffer, windows, _find_max_value(dataset, page, buffer, windows))
    if not buffer.measure_data_fraction((0, 0, width, height)):
        raise UnsupportedImageError(NO_DATA_SKIP_REASON)
    return buffer


class LazyTiledFrameBuffer(TiledFrameBuffer):
    """The first page of a TIFF, of which each window is decoded when it is first read. Use it from one thread.

    If the samples have over 8 bits, the white level comes from a few windows and from those that have been read. The
    pixels may therefore be brighter than those of `decode_tiled_page`, but they are not clipped.
    """

    def __init__(self, path: Path, stop_event: threading.Event) -> None:
        self._path, self._file_version = path, _read_file_version(path)
        with open_dataset(path, "GTiff") as dataset:
            super().__init__((dataset.width, dataset.height), stop_event)
            self._windows = _list_windows(dataset, self.alignment_px)
        self._decoded_windows: set[Box] = set()
        self._max_value: float | None = None

    def measure_data_fraction(self, box: Box) -> float:
        self._decode_region(box)
        return super().measure_data_fraction(box)

    def read_luma(self, box: Box | None = None) -> Gray:
        self._decode_region(box or (0, 0, *self.size_wh))
        return super().read_luma(box)

    def read_thumbnail(self, size_wh: tuple[int, int]) -> Array:
        self._decode_region((0, 0, *self.size_wh))
        return super().read_thumbnail(size_wh)

    def _decode_region(self, box: Box) -> None:
        windows = [window for window in self._windows if _has_overlap(window, box)]
        if self._decoded_windows.issuperset(windows):
            return
        try:
            if _read_file_version(self._path) != self._file_version:
                raise InputError(f"{format_path(self._path)} has changed since it was opened")
            with self._path.open("rb") as file, TiffFile(file) as tiff, open_dataset(self._path, "GTiff") as dataset:
                max_value = self._update_max_value(dataset, tiff.pages.first, self._omit_decoded(windows))
                _decode_windows(dataset, tiff.pages.first, self, self._omit_decoded(windows), max_value)
        except (OSError, GdalError, UnsupportedImageError) as error:
            raise InputError(f"{format_path(self._path)}: {getattr(error, 'strerror', None) or error}") from None
        self._decoded_windows.update(windows)

    def _update_max_value(self, dataset: Any, page: TiffPage, windows: list[Box]) -> float:
        if self._max_value is None:
            indices = np.linspace(0, len(self._windows) - 1, _SAMPLED_WINDOW_COUNT + 2)[1:-1].round().astype(int)
            self._max_value = _find_max_value(dataset, page, self, {self._windows[index] for index in indices})
        if (max_value := _find_max_value(dataset, page, self, windows)) > self._max_value:
            self._max_value = max_value
            self._decoded_windows.clear()  # A seam between two white levels could be measured as an edge.
        return self._max_value

    def _omit_decoded(self, windows: list[Box]) -> list[Box]:
        return [window for window in windows if window not in self._decoded_windows]


def _read_file_version(path: Path) -> tuple[int, int]:
    file_stat = path.stat()
    return file_stat.st_size, file_stat.st_mtime_ns


def _has_overlap(first: Box, second: Box) -> bool:
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]


def _find_max_value(dataset: Any, page: TiffPage, buffer: TiledFrameBuffer, windows: Iterable[Box]) -> float:
    """Return the sample that determines the white level, which must be the same in every window."""
    if dataset.dtypes[0] == "uint8":
        return 255
    samples = _read_windows(dataset, page, buffer, windows)
    return max((find_max_sample(bands[..., :3], invalid_mask) for _, bands, invalid_mask in samples), default=0)


def _decode_windows(
    dataset: Any, page: TiffPage, buffer: TiledFrameBuffer, windows: Iterable[Box], max_value: float
) -> None:
    for origin_xy, bands, invalid_mask in _read_windows(dataset, page, buffer, windows):
        buffer.write_pixels(origin_xy, PagePixels(convert_bands(page, bands, invalid_mask, max_value), invalid_mask))


def _read_windows(
    dataset: Any, page: TiffPage, buffer: TiledFrameBuffer, windows: Iterable[Box]
) -> Iterator[tuple[tuple[int, int], Array, Array | None]]:
    """Yield the origin, the bands without alpha, and the invalid pixels of each window that has a valid pixel."""
    has_mask_page = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
    for left, top, right, bottom in windows:
        buffer.raise_if_stopped()
        window = (top, bottom), (left, right)
        page_mask = dataset.read_masks(1, window=window) if has_mask_page else None
        if page_mask is not None and not page_mask.any():
            continue
        bands, invalid_mask = split_invalid_pixels(page, np.moveaxis(dataset.read(window=window), 0, 2), page_mask)
        if invalid_mask is None or not invalid_mask.all():
            yield (left, top), bands, invalid_mask


def _list_windows(dataset: Any, alignment_px: int) -> list[Box]:
    """Return boxes that cover the page, in the order in which the file stores them."""
    window_width, window_height = _select_window_size(dataset, alignment_px)
    return [
        (x, y, min(x + window_width, dataset.width), min(y + window_height, dataset.height))
        for y in range(0, dataset.height, window_height)
        for x in range(0, dataset.width, window_width)
    ]


def _select_window_size(dataset: Any, alignment_px: int) -> tuple[int, int]:
    """Return a size of whole blocks where possible, so that no block is decoded twice."""
    block_height, block_width = dataset.block_shapes[0]
    pixel_count = _WINDOW_BYTES // _count_pixel_bytes(dataset)
    column_step = math.lcm(block_width, alignment_px)
    width = column_step * max(math.isqrt(pixel_count) // column_step, 1)
    max_height = pixel_count // min(width, dataset.width)
    row_step = math.lcm(block_height, alignment_px)
    if row_step > 4 * max_height:
        row_step = alignment_px
    return width, row_step * max(max_height // row_step, 1)


def _count_pixel_bytes(dataset: Any) -> int:
    return int(dataset.count * np.dtype(dataset.dtypes[0]).itemsize)
