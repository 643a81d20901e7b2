"""One image of a photo file, and the conversion of its samples to 8 bits."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from streamer.arrays import Array
from streamer.sources.source import FrameBuffer
from streamer.sources.telemetry.tags import PhotoTags

RAW_SKIP_REASON = "a raw photo; export it as JPEG or TIFF"
NO_DATA_SKIP_REASON = "every pixel is transparent or marked as no data"

_MAX_NORMALISED_VALUE = 1.5
"""Floating-point images have white at 1, which highlights may exceed."""


class UnsupportedImageError(Exception):
    """The file is valid, but its samples are not an image of the surface. The message is the reason."""


@dataclass(frozen=True)
class PagePixels:
    image: Array
    """Greyscale or RGB, uint8."""
    invalid_mask: Array | None = None
    """True for each transparent or no-data pixel."""


@dataclass(frozen=True)
class Page:
    tags: PhotoTags
    size_wh: tuple[int, int]
    """The size of the decoded pixels."""
    exif_orientation: object
    """The tag's value, which may be invalid, or None."""
    decode: Callable[[], PagePixels]
    decode_colour: Callable[[], PagePixels] | None = None
    """If set, `decode` skips colour. This may be called after the file is closed, and may reduce the resolution."""
    is_decoded_upright: bool = False
    has_radiometric_data: bool = False
    gdal_driver: str | None = None
    """Set if the file may hold a georeference, which this driver reads."""
    decode_tiled: Callable[[threading.Event], FrameBuffer] | None = None
    """If set, this decodes a page of any size in bounded memory, without applying its orientation."""
    read_encoded_data: Callable[[], Iterator[bytes]] | None = None
    """If set, this yields the compressed pixels, without metadata."""


def find_max_sample(samples: Array, invalid_mask: Array | None) -> float:
    is_valid = True if invalid_mask is None else ~invalid_mask.reshape(samples.shape[:2] + (1,) * (samples.ndim - 2))
    return float(samples.max(where=is_valid, initial=0))


def convert_to_8_bits(
    samples: Array, invalid_mask: Array | None, bit_depth: int = 16, max_value: float | None = None
) -> Array:
    """Scale greyscale or RGB `samples` to uint8. `bit_depth` applies to unsigned integers of up to 16 bits.

    `max_value` determines the white level, and defaults to the largest valid sample.
    """
    if samples.dtype == np.uint8 and bit_depth >= 8:
        return samples
    if max_value is None:
        max_value = find_max_sample(samples, invalid_mask)
    if samples.dtype.kind in "bu" and samples.itemsize <= 2:
        # Sensors of 10 to 14 bits store their values unscaled in 16 bits.
        white_level = 2.0 ** (bit_depth if bit_depth < 16 else max(int(max_value).bit_length(), 8)) - 1
        return cv2.convertScaleAbs(samples.astype(np.uint16, copy=False), alpha=255 / white_level)
    is_normalised = samples.dtype.kind == "f" and max_value <= _MAX_NORMALISED_VALUE
    if samples.ndim == 2 and not (is_normalised and max_value > 0):
        raise UnsupportedImageError(
            f"one band of {samples.dtype.name} values, such as heights or temperatures; save a photo with 8 or 16 bits"
        )
    levels = np.nan_to_num(samples.astype(np.float32), copy=False).clip(0, max_value)
    return cv2.convertScaleAbs(levels, alpha=255 / (1 if is_normalised else max(max_value, 1)))


def find_transparent_pixels(alpha: Array) -> Array:
    """Return True where a pixel is mostly transparent.

    Some writers label a fourth colour band as alpha. If few values are extreme, only 0 counts as transparent.
    """
    max_alpha = alpha.max()
    is_mask = 2 * (np.count_nonzero(alpha == max_alpha) + np.count_nonzero(alpha == 0)) >= alpha.size
    is_transparent: Array = alpha <= (max_alpha / 2 if is_mask else 0)
    return is_transparent
