"""Reads the pages of a TIFF, with any number of bands."""

import threading
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from tifffile import PHOTOMETRIC, TiffFile, TiffPage

from streamer.arrays import Array
from streamer.library_logs import discard_library_logs
from streamer.sources.pages import RAW_SKIP_REASON, Page, PagePixels, UnsupportedImageError
from streamer.sources.source import FrameBuffer
from streamer.sources.telemetry.tags import PhotoTags
from streamer.sources.telemetry.telemetry import TelemetryLogger
from streamer.sources.tiff_bands import convert_bands, is_decoded_as_rgb, require_complete_data, split_invalid_pixels

_MAX_PAGE_BYTES = 2 * 10**9
_READ_BYTES = 1 << 24
_GEOTIFF_TAGS = ("ModelTiepointTag", "ModelTransformationTag", "GeoKeyDirectoryTag")
_SINGLE_BAND_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)

# Its messages do not name the file. Those that matter are raised as errors here.
discard_library_logs("tifffile", __name__, "streamer.sources.tiff_bands", "streamer.sources.tiled_tiff")


def iterate_tiff_pages(file: BinaryIO, path: Path, warn: TelemetryLogger) -> Generator[Page]:
    """Yield the full-resolution pages, without overviews and masks."""
    with TiffFile(file) as tiff:
        if not tiff.pages:
            raise ValueError("the file is truncated before its first page")
        directories = [page for frame in tiff.pages if not (page := frame.aspage()).is_reduced]
        if tiff.pages.first.is_dng or not directories:
            raise UnsupportedImageError(RAW_SKIP_REASON)
        for page, following in zip(directories, [*directories[1:], None], strict=True):
            if page.is_mask:
                continue
            tags = PhotoTags.read(partial(_load_exif, file, page), page.tags.valueof(ExifTags.Base.XMLPacket), warn)
            mask_page = following if following is not None and following.is_mask else None
            yield Page(
                tags,
                (page.imagewidth, page.imagelength),
                tags.exif.get(ExifTags.Base.Orientation),
                partial(_decode_page, page, mask_page),
                gdal_driver="GTiff" if any(tag in page.tags for tag in _GEOTIFF_TAGS) else None,
                decode_tiled=partial(_decode_tiled_page, path, page) if _can_decode_tiled(page) else None,
                read_encoded_data=partial(_read_encoded_data, file, page),
            )
        file.seek(tiff.pages.next_page_offset or 0)
        if int.from_bytes(file.read(tiff.tiff.offsetsize), "little" if tiff.byteorder == "<" else "big"):
            raise ValueError(f"the file is truncated or corrupt after {len(tiff.pages)} pages")


def _load_exif(file: BinaryIO, page: TiffPage) -> Image.Exif:
    exif = Image.Exif()
    exif.endian, exif.bigtiff = page.parent.byteorder, page.parent.is_bigtiff
    exif.load_from_fp(file, page.offset)
    return exif


def _decode_page(page: TiffPage, mask_page: TiffPage | None) -> PagePixels:
    if page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW):
        raise UnsupportedImageError(RAW_SKIP_REASON)
    page_mask = None if mask_page is None else _read_bands(mask_page)[..., 0]
    bands, invalid_mask = split_invalid_pixels(page, _read_bands(page), page_mask)
    return PagePixels(convert_bands(page, bands, invalid_mask), invalid_mask)


def _read_bands(page: TiffPage) -> Array:
    """Return the samples with the shape (height, width, band_count)."""
    if page.nbytes > _MAX_PAGE_BYTES:
        raise UnsupportedImageError(f"its bands exceed the limit of {_MAX_PAGE_BYTES // 10**9} GB; export three bands")
    if page.imagedepth > 1:
        raise UnsupportedImageError("a volume, not a photo")
    require_complete_data(page)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)


def _can_decode_tiled(page: TiffPage) -> bool:
    """GDAL opens the first page. It converts the samples of other colour spaces, which `convert_bands` expects raw."""
    has_plain_samples = is_decoded_as_rgb(page) or page.photometric in _SINGLE_BAND_PHOTOMETRICS
    return page.offset == page.parent.pages.first.offset and has_plain_samples and page.imagedepth == 1


def _decode_tiled_page(path: Path, page: TiffPage, stop_event: threading.Event) -> FrameBuffer:
    from streamer.sources.tiled_tiff import decode_tiled_page  # It loads GDAL, which other TIFFs do not need.

    return decode_tiled_page(path, page, stop_event)


def _read_encoded_data(file: BinaryIO, page: TiffPage) -> Iterator[bytes]:
    require_complete_data(page)
    yield repr((page.shape, page.chunks, [bool(count) for count in page.databytecounts])).encode()
    for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=True):
        file.seek(offset)
        for start in range(0, byte_count, _READ_BYTES):
            yield file.read(min(byte_count - start, _READ_BYTES))
