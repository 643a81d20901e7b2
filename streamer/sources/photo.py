"""Reads each page of a photo file as one upright frame."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import cv2
from PIL import Image, UnidentifiedImageError

from streamer.arrays import Array, Gray
from streamer.errors import InputError, StreamerError
from streamer.events import Box, SkippedPage
from streamer.files import format_path, require_readable_file
from streamer.sources.colour import reconstruct_colour
from streamer.sources.nodata import fill_invalid_pixels
from streamer.sources.orientation import ORIENTATIONS_BY_EXIF_VALUE, Orientation
from streamer.sources.pages import NO_DATA_SKIP_REASON, Page, PagePixels, UnsupportedImageError
from streamer.sources.pillow_pages import PILLOW_FORMATS, get_reduction_factor, iterate_pillow_pages, open_image
from streamer.sources.source import MAX_PHOTO_PIXELS, Frame, FrameBuffer, SkippedInput
from streamer.sources.telemetry.capture_time import read_photo_time
from streamer.sources.telemetry.exif import read_photo_telemetry
from streamer.sources.telemetry.geotiff import read_georeference
from streamer.sources.telemetry.raster_georeference import RasterGeoreference
from streamer.sources.telemetry.telemetry import Telemetry, TelemetryLogger
from streamer.sources.thermal import THERMAL_SKIP_REASON, is_thermal_photo

log = logging.getLogger(__name__)

PHOTO_SUFFIXES = frozenset(
    {".avif", ".bmp", ".heic", ".heif", ".hif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pgm"}
    | {".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)

MAX_UNTILED_ORTHOMOSAIC_PIXELS = 40_000_000

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class PhotoFile:
    path: Path
    live = False

    @property
    def location(self) -> str:
        return format_path(self.path.absolute())

    @cached_property
    def _warn(self) -> TelemetryLogger:
        return TelemetryLogger(self.location)

    def read(self, stop_event: threading.Event) -> Iterator[Frame | SkippedPage]:
        """If every page is skipped, raise `SkippedInput` instead of yielding them."""
        skipped_pages, has_frame = [], False
        with _open_pages(self.path, self._warn) as pages:
            for index, page in enumerate(pages):
                try:
                    frame = self._read_frame(index, page, stop_event)
                except UnsupportedImageError as error:
                    skipped_pages.append(SkippedPage(frame_index=index, reason=str(error)))
                    continue
                has_frame = True
                yield frame
        if skipped_pages and not has_frame:
            raise SkippedInput(self.location, skipped_pages[-1].reason)
        if skipped_pages:
            message = "%s: skipped %d of %d pages: %s"
            log.warning(message, self.location, len(skipped_pages), index + 1, skipped_pages[-1].reason)
        yield from skipped_pages

    def require_readable(self) -> None:
        """Raise `InputError` unless the file has a photo's header. This decodes no pixels and logs nothing."""
        require_readable_file(self.path)
        with _convert_errors(self.path), self.path.open("rb") as file:
            if not _is_tiff(file):
                open_image(file)

    def compute_tiled_sha256(self) -> str | None:
        """Return a hash of the compressed pixels if the file is decoded tile by tile, and otherwise None."""
        digest, warn = hashlib.sha256(), TelemetryLogger(None)
        with _open_pages(self.path, warn) as pages:
            first_page = next(pages)
            georeference = read_georeference(self.path, first_page.size_wh, first_page.gdal_driver, warn)
            if not _is_tiled(first_page, is_georeferenced=georeference is not None):
                return None
            for page in chain([first_page], pages):
                for data in page.read_encoded_data() if page.read_encoded_data else ():
                    digest.update(data)
        return digest.hexdigest()

    def read_georeference(self) -> RasterGeoreference | None:
        """Return the georeference of the first page. This decodes no pixels and logs nothing."""
        with _open_pages(self.path, warn := TelemetryLogger(None)) as pages:
            page = next(pages)
            return read_georeference(self.path, page.size_wh, page.gdal_driver, warn)

    def _read_frame(self, index: int, page: Page, stop_event: threading.Event) -> Frame:
        if page.has_radiometric_data or is_thermal_photo(self.path, page.tags, page.size_wh):
            raise UnsupportedImageError(THERMAL_SKIP_REASON)
        georeference = None if index else read_georeference(self.path, page.size_wh, page.gdal_driver, self._warn)
        # A georeference describes the pixels as they are stored.
        orientation = Orientation() if georeference else _parse_orientation(page, self.path)
        if page.decode_tiled and _is_tiled(page, is_georeferenced=georeference is not None):
            buffer = page.decode_tiled(stop_event)
        else:
            buffer = _decode_page(page, orientation, self.path)
        telemetry: Telemetry | None = Telemetry(georeference=georeference)
        if not georeference:
            telemetry = read_photo_telemetry(page.tags, orientation.transform_size(buffer.size_wh), self._warn)
        capture_time = read_photo_time(page.tags)
        return Frame(
            index,
            buffer,
            captured_at=capture_time.utc,
            telemetry=telemetry and telemetry.apply_orientation(orientation),
            is_photo=True,
            local_time=capture_time.local,
            orientation=orientation,
        )


class PhotoFrameBuffer(FrameBuffer):
    """The pixels of a photo. `read_reduced_rgb` is called once, when colour is first needed."""

    def __init__(self, luma: Gray, read_reduced_rgb: Callable[[], Array | None]) -> None:
        super().__init__(luma)
        self._read_reduced_rgb = read_reduced_rgb

    @cached_property
    def _reduced_rgb(self) -> Array | None:
        try:
            return self._read_reduced_rgb()
        except InputError as error:  # The message starts with the path.
            log.warning("%s; cannot read the photo again in colour, so using greyscale", error)
            return None

    def read_thumbnail(self, size_wh: tuple[int, int]) -> Array:
        return reconstruct_colour(super().read_thumbnail(size_wh), self._reduced_rgb, (0, 0, *size_wh))

    def _convert_to_bgr(self, box: Box) -> Array:
        return reconstruct_colour(self._luma, self._reduced_rgb, box)


def is_photo_content(path: Path) -> bool:
    """Return whether the file starts like a photo. An animated GIF is a video."""
    with suppress(InputError), _convert_errors(path), path.open("rb") as file:
        if _is_tiff(file):
            return True
        try:
            image = open_image(file)
        except Image.DecompressionBombError:
            return True
        return not (image.format == "GIF" and getattr(image, "is_animated", False))
    return False


def read_photo_luma(path: Path) -> Gray:
    return _read_first_page(path).read_luma()


def read_photo_bgr(path: Path) -> Array:
    return _read_first_page(path).read_bgr()


def _read_first_page(path: Path) -> FrameBuffer:
    with _open_pages(path, TelemetryLogger(None)) as pages:
        page = next(pages)
        is_georeferenced = read_georeference(path, page.size_wh, page.gdal_driver, TelemetryLogger(None))
        return _decode_page(page, Orientation() if is_georeferenced else _parse_orientation(page, path), path)


@contextmanager
def _open_pages(path: Path, warn: TelemetryLogger) -> Iterator[Iterator[Page]]:
    require_readable_file(path)
    with _convert_errors(path), path.open("rb") as file:
        if _is_tiff(file):
            # Imported here so that other sources start without loading tifffile and its codecs.
            from streamer.sources.tiff import iterate_tiff_pages

            pages = iterate_tiff_pages(file, path, warn)
        else:
            pages = iterate_pillow_pages(file, path, warn)
        with closing(pages):
            yield pages


def _is_tiff(file: BinaryIO) -> bool:
    signature = file.read(4)
    file.seek(0)
    return signature in _TIFF_SIGNATURES


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    """Convert all but memory errors to `InputError`, since image libraries raise arbitrary types on corrupt files."""
    try:
        yield
        return
    except (StreamerError, MemoryError):
        raise
    except UnsupportedImageError as error:
        raise SkippedInput(format_path(path.absolute()), str(error)) from None
    except Image.DecompressionBombError:
        cause = f"the photo exceeds the limit of {MAX_PHOTO_PIXELS // 10**6} megapixels; save it as an RGB TIFF"
    except UnidentifiedImageError:
        cause = f"not a photo in a supported format ({', '.join(sorted([*PILLOW_FORMATS, 'TIFF']))})"
    except Exception as error:
        if isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem:
            raise
        cause = getattr(error, "strerror", None) or f"the photo is damaged: {' '.join(str(error).split())}"
    raise InputError(f"{format_path(path)}: {cause}")


def _is_tiled(page: Page, *, is_georeferenced: bool) -> bool:
    """Return whether to decode `page` tile by tile. That cannot turn a photo upright."""
    width, height = page.size_wh
    if is_georeferenced:
        return bool(page.decode_tiled) and width * height > MAX_UNTILED_ORTHOMOSAIC_PIXELS
    return bool(page.decode_tiled) and width * height > MAX_PHOTO_PIXELS and page.exif_orientation in (None, 1)


def _parse_orientation(page: Page, path: Path) -> Orientation:
    value = 1 if page.exif_orientation is None else page.exif_orientation
    if isinstance(value, int) and value in ORIENTATIONS_BY_EXIF_VALUE:
        return ORIENTATIONS_BY_EXIF_VALUE[value]
    message = "%s: invalid EXIF orientation (expected 1 to 8, got %.40r); assuming that the photo is upright"
    log.warning(message, format_path(path), value)
    return Orientation()


def _decode_page(page: Page, orientation: Orientation, path: Path) -> PhotoFrameBuffer:
    if page.size_wh[0] * page.size_wh[1] > MAX_PHOTO_PIXELS:
        raise Image.DecompressionBombError
    if page.is_decoded_upright:
        orientation = Orientation()
    pixels = page.decode()
    luma = pixels.image if pixels.image.ndim == 2 else cv2.cvtColor(pixels.image, cv2.COLOR_RGB2GRAY)
    if pixels.invalid_mask is not None:
        if pixels.invalid_mask.all():
            raise UnsupportedImageError(NO_DATA_SKIP_REASON)
        luma = fill_invalid_pixels(luma, pixels.invalid_mask)
    luma = orientation.transform_image(luma)
    if page.decode_colour:
        return PhotoFrameBuffer(luma, partial(_read_colour_again, page.decode_colour, orientation, path))
    reduced_rgb = _reduce_colour(pixels, orientation)
    return PhotoFrameBuffer(luma, lambda: reduced_rgb)


def _read_colour_again(decode_colour: Callable[[], PagePixels], orientation: Orientation, path: Path) -> Array | None:
    require_readable_file(path)
    with _convert_errors(path):
        return _reduce_colour(decode_colour(), orientation)


def _reduce_colour(pixels: PagePixels, orientation: Orientation) -> Array | None:
    """Return upright RGB at a reduced resolution, or None if `pixels` is greyscale."""
    if pixels.image.ndim == 2:
        return None
    rgb, (height, width) = pixels.image, pixels.image.shape[:2]
    if (factor := get_reduction_factor((width, height))) > 1:
        rgb = cv2.resize(rgb, (max(width // factor, 1), max(height // factor, 1)), interpolation=cv2.INTER_AREA)
    if pixels.invalid_mask is not None:
        coverage = cv2.resize(pixels.invalid_mask.view("u1") * 255, rgb.shape[1::-1], interpolation=cv2.INTER_AREA)
        rgb = fill_invalid_pixels(rgb, coverage > 0)
    return orientation.transform_image(rgb)
