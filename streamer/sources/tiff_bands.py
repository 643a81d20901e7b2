"""Interprets the bands of a TIFF page, or of a window of it, and finds their no-data pixels.

Bands have the shape (height, width, band_count).
"""

import cv2
import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from streamer.arrays import Array
from streamer.sources.pages import convert_to_8_bits, find_transparent_pixels
from streamer.sources.telemetry.tags import parse_number

_PILLOW_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr"}


def is_decoded_as_rgb(page: TiffPage) -> bool:
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    return page.photometric == PHOTOMETRIC.RGB or (page.photometric == PHOTOMETRIC.YCBCR and is_jpeg)


def require_complete_data(page: TiffPage) -> None:
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
        raise ValueError("the file is truncated")


def split_invalid_pixels(page: TiffPage, bands: Array, page_mask: Array | None) -> tuple[Array, Array | None]:
    """Return `bands` without alpha, and a mask of the invalid pixels. `page_mask` is 0 where there is no data."""
    masks = [] if page_mask is None else [page_mask == 0]
    for index, kind in enumerate(page.extrasamples, bands.shape[2] - len(page.extrasamples)):
        if kind != EXTRASAMPLE.UNSPECIFIED:
            alpha = bands[..., index]
            masks.append(find_transparent_pixels(alpha))
            if (
                kind == EXTRASAMPLE.ASSOCALPHA
            ):  # It is multiplied into the colours, so any transparency darkens a pixel.
                masks.append(alpha < 0.9 * alpha.max())
            bands = bands[..., :index]
            break
    if (nodata := parse_number(page.tags.valueof("GDAL_NODATA"))) is not None:
        masks.append((bands == (int(nodata) if nodata.is_integer() and abs(nodata) < 2**32 else nodata)).all(axis=2))
    if bands.dtype.kind == "f":
        masks.append(~np.isfinite(bands).all(axis=2))
    return bands, np.logical_or.reduce(masks) if masks else None


def convert_bands(page: TiffPage, bands: Array, invalid_mask: Array | None, max_value: float | None = None) -> Array:
    """Return greyscale or RGB as uint8. For a window, `max_value` is the largest valid sample of the whole page."""

    def convert(samples: Array) -> Array:
        bit_depth = page.bitspersample if isinstance(page.bitspersample, int) else 8
        return convert_to_8_bits(_interleave_bands(samples), invalid_mask, bit_depth, max_value)

    if is_decoded_as_rgb(page):
        return convert(bands[..., :3])
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        palette: Array = convert_to_8_bits(np.ascontiguousarray(page.colormap.T), None)
        return np.take(palette, bands[..., 0], axis=0)
    if mode := _PILLOW_MODES.get(PHOTOMETRIC(page.photometric)):
        samples = convert(bands[..., : Image.getmodebands(mode)])
        return np.asarray(Image.frombytes(mode, bands.shape[1::-1], samples.tobytes()).convert("RGB"))
    if page.photometric == PHOTOMETRIC.MINISBLACK and bands.shape[2] >= 3:
        # The first three bands are usually visible light, but their order is unknown, so the result is grey.
        return (convert(bands[..., :3]).sum(axis=2, dtype=np.uint16) // 3).astype(np.uint8)
    luma = convert(bands[..., 0])  # In the L*a*b* colour spaces, this band is lightness.
    return 255 - luma if page.photometric == PHOTOMETRIC.MINISWHITE else luma


def _interleave_bands(samples: Array) -> Array:
    """Return a contiguous array. For 8-bit planes, OpenCV is ten times as fast as NumPy."""
    if samples.ndim == 3 and samples.dtype == np.uint8 and samples[..., 0].flags.c_contiguous:
        return np.asarray(cv2.merge(list(np.moveaxis(samples, 2, 0))))
    return np.ascontiguousarray(samples)
