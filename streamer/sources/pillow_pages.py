"""Reads the pages of a photo in any format except TIFF."""

import io
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageSequence
from PIL.JpegImagePlugin import JpegImageFile
from pillow_heif import register_heif_opener

from streamer.sources.jpeg import restore_end_marker
from streamer.sources.pages import Page, PagePixels, convert_to_8_bits, find_transparent_pixels
from streamer.sources.source import MAX_PHOTO_PIXELS
from streamer.sources.telemetry.tags import PhotoTags
from streamer.sources.telemetry.telemetry import TelemetryLogger

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "AVIF", "HEIF", "JPEG2000", "GIF", "PPM")
MAX_COLOUR_PIXELS = 6_000_000

register_heif_opener(depth_images=False, aux_images=False, thumbnails=False)


def open_image(file: BinaryIO) -> Image.Image:
    image = Image.open(file, formats=PILLOW_FORMATS)
    if image.width * image.height > MAX_PHOTO_PIXELS:
        raise Image.DecompressionBombError
    return image


def iterate_pillow_pages(file: BinaryIO, path: Path, warn: TelemetryLogger) -> Generator[Page]:
    with open_image(file) as image:
        # The further images of an MPO are previews.
        has_pages = image.format != "MPO" and getattr(image, "n_frames", 1) > 1
        for _ in ImageSequence.Iterator(image) if has_pages else [image]:
            if image.format == "PNG":  # PNG metadata may be stored after the pixel data.
                image.load()
            tags = PhotoTags.read(image.getexif, image.info.get("xmp"), warn)
            is_heif = image.format == "HEIF"  # libheif applies the orientation, and the plugin then resets the tag.
            yield Page(
                tags,
                image.size,
                image.info.get("original_orientation") if is_heif else _read_orientation(image),
                partial(_decode_image, image, file, in_colour=has_pages),
                None if has_pages or Image.getmodebase(image.mode) == "L" else partial(_decode_colour, path),
                is_decoded_upright=is_heif,
                has_radiometric_data=any(data.startswith(b"FLIR\0") for _, data in getattr(image, "applist", ())),
                gdal_driver="JP2OpenJPEG" if image.format == "JPEG2000" else None,
            )


def get_reduction_factor(size_wh: tuple[int, int]) -> int:
    """Return the divisor that reduces `size_wh` to at most `MAX_COLOUR_PIXELS`."""
    return next((factor for factor in (1, 2, 4) if size_wh[0] * size_wh[1] <= factor**2 * MAX_COLOUR_PIXELS), 8)


def _read_orientation(image: Image.Image) -> object:
    with suppress(Exception):  # `PhotoTags.read` logs corrupt tags.
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _decode_colour(path: Path) -> PagePixels:
    with path.open("rb") as file, open_image(file) as image:
        return _decode_image(image, file, in_colour=True)


def _decode_image(image: Image.Image, file: BinaryIO, *, in_colour: bool) -> PagePixels:
    if isinstance(image, JpegImageFile):
        if restored := restore_end_marker(image, file):
            image = open_image(io.BytesIO(restored))
        # The JPEG decoder can skip the chroma planes, or decode directly at 1/2, 1/4 or 1/8 scale.
        factor = get_reduction_factor(image.size) if in_colour else 1
        image.draft("RGB" if in_colour else "L", (max(image.width // factor, 1), max(image.height // factor, 1)))
    if image.mode.startswith(("I", "F")):  # Pillow's conversion clips these values at 255 instead of scaling them.
        samples = np.asarray(image, None if image.mode == "F" else np.uint16)
        invalid_mask = samples == image.info["transparency"] if "transparency" in image.info else None
        return PagePixels(convert_to_8_bits(samples, invalid_mask), invalid_mask)
    invalid_mask = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        invalid_mask = find_transparent_pixels(np.asarray(image.getchannel("A")))
    mode = "RGB" if in_colour else "L"
    return PagePixels(np.asarray(image if image.mode == mode else image.convert(mode)), invalid_mask)
