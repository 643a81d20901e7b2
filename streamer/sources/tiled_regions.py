"""Opens a large TIFF that has been analysed, so that reading a region does not decode the whole file."""

import math
import threading
from contextlib import closing, suppress
from pathlib import Path

from streamer.sources import photo
from streamer.sources.source import FrameBuffer
from streamer.sources.telemetry.telemetry import TelemetryLogger

_TIFF_BYTE_ORDERS = b"II", b"MM"


def open_lazy_buffer(path: Path, frame_index: int, stop_event: threading.Event) -> FrameBuffer | None:
    """Return a buffer that decodes each region when it is first read. Its reads may raise `InputError`.

    Return None if the frame is small, must be decoded whole, or has an unreadable header. The caller then reads the
    file as a source, which also reports any error.
    """
    # Image libraries raise arbitrary types on corrupt files.
    with suppress(Exception):
        if frame_index == 0 and _is_large_upright_tiff(path):
            from streamer.sources.tiled_tiff import LazyTiledFrameBuffer  # It loads GDAL.

            return LazyTiledFrameBuffer(path, stop_event)
    return None


def _is_large_upright_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(2) not in _TIFF_BYTE_ORDERS:
            return False
        from streamer.sources.tiff import iterate_tiff_pages  # It loads tifffile and its codecs.

        file.seek(0)
        with closing(iterate_tiff_pages(file, path, TelemetryLogger(None))) as pages:
            page = next(pages)
    if not page.decode_tiled or math.prod(page.size_wh) <= photo.MAX_UNTILED_ORTHOMOSAIC_PIXELS:
        return False
    # A georeference describes the pixels as they are stored, whatever the orientation.
    return page.exif_orientation in (None, 1) or photo.PhotoFile(path).read_georeference() is not None
