"""Opens and creates images with GDAL, through rasterio. Importing this module takes 0.3 s."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import rasterio
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError

from streamer.sources.telemetry.raster_georeference import RasterGeoreference

_VIRTUAL_NAME = "image"
_BLOCK_CACHE_BYTES = 64_000_000
"""GDAL's default is 5% of the machine's memory."""

_lock = threading.Lock()
_saved_cache_sizes: list[int] = []
"""A stack with one entry for each open dataset. The first is the size that the calling program had."""


class GdalError(Exception):
    """GDAL cannot read the file. The message is the cause."""


@contextmanager
def open_dataset(path: Path, driver: str) -> Iterator[Any]:
    """Yield a rasterio dataset, and convert its errors to `GdalError`.

    GDAL sees only this file, under a fixed name. It would otherwise interpret some file names as URLs, reject names
    that are not UTF-8, and open sidecars that can refer to other files and hosts.
    """

    def open_file(name: str, mode: str = "rb") -> BinaryIO:
        if name != _VIRTUAL_NAME:
            raise FileNotFoundError(name)
        return path.open("rb")

    try:
        with (
            rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", GDAL_PAM_ENABLED=False),
            _open_with_small_cache(_VIRTUAL_NAME, driver=driver, opener=open_file) as dataset,
        ):
            yield dataset
    except (RasterioError, CRSError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise GdalError(" ".join(str(cause).split())) from None


def create_geotiff(
    file: BinaryIO, size_wh: tuple[int, int], georeference: RasterGeoreference | None, block_px: int
) -> AbstractContextManager[Any]:
    """Return a tiled dataset of one uint8 band, with 0 as no data. It is written to `file` when the context exits."""
    return _open_with_small_cache(
        file,
        mode="w",
        driver="GTiff",
        width=size_wh[0],
        height=size_wh[1],
        count=1,
        dtype="uint8",
        nodata=0,
        crs=georeference and georeference.crs_wkt,
        transform=georeference and rasterio.Affine(*georeference.transform),
        tiled=True,
        blockxsize=block_px,
        blockysize=block_px,
        compress="deflate",
    )


@contextmanager
def _open_with_small_cache(file: str | BinaryIO, **options: Any) -> Iterator[Any]:
    """The cache belongs to the whole process, so its size is restored when the last thread closes its dataset."""
    with ExitStack() as stack:
        with _lock, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
            _saved_cache_sizes.append(get_gdal_config("GDAL_CACHEMAX"))
            stack.callback(_restore_cache_size)
            set_gdal_config("GDAL_CACHEMAX", _BLOCK_CACHE_BYTES)
            dataset = stack.enter_context(rasterio.open(file, **options))
        yield dataset


def _restore_cache_size() -> None:
    with _lock:
        set_gdal_config("GDAL_CACHEMAX", _saved_cache_sizes.pop())
