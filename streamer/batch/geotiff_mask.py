"""Encodes a crack mask of any size as a tiled GeoTIFF, which a GIS overlays on its orthomosaic."""

import io
from collections import defaultdict
from itertools import product

import cv2
import numpy as np

from streamer.events import Outline
from streamer.inspection.evidence import rasterise_outline
from streamer.sources.gdal import create_geotiff
from streamer.sources.telemetry.raster_georeference import RasterGeoreference

_BLOCK_PX = 512
_WINDOW_PX = 8 * _BLOCK_PX


def encode_geotiff_mask(outline: Outline, size_wh: tuple[int, int], georeference: RasterGeoreference | None) -> bytes:
    """Cracks are 255. The background is 0, which is marked as no data so that it is transparent."""
    polygons_by_window = defaultdict(list)
    for polygon in (np.array(polygon, np.int32) for polygon in outline):
        x, y, width, height = cv2.boundingRect(polygon)
        columns = range(x // _WINDOW_PX, (x + width - 1) // _WINDOW_PX + 1)
        for row_and_column in product(range(y // _WINDOW_PX, (y + height - 1) // _WINDOW_PX + 1), columns):
            polygons_by_window[row_and_column].append(polygon)
    width, height = size_wh
    with create_geotiff(encoded := io.BytesIO(), size_wh, georeference, _BLOCK_PX) as dataset:
        for (row, column), polygons in sorted(polygons_by_window.items()):
            left, top = column * _WINDOW_PX, row * _WINDOW_PX
            right, bottom = min(left + _WINDOW_PX, width), min(top + _WINDOW_PX, height)
            mask = rasterise_outline(polygons, (left, top, right, bottom))
            for y, x in product(range(0, bottom - top, _BLOCK_PX), range(0, right - left, _BLOCK_PX)):
                # GDAL fills the blocks that are never written, much faster than it compresses empty ones.
                if (block := mask[y : y + _BLOCK_PX, x : x + _BLOCK_PX]).any():
                    window = (top + y, top + y + block.shape[0]), (left + x, left + x + block.shape[1])
                    dataset.write(block, 1, window=window)
    return encoded.getvalue()
