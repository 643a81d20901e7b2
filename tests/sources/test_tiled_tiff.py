"""Decoding a TIFF tile by tile gives the same pixels as decoding it whole. The size threshold is lowered to 0."""

import os
import threading

import cv2
import numpy as np
import pytest
import rasterio
import tifffile

from streamer.errors import InputError, OutputError
from streamer.sources import photo, tiled_tiff
from streamer.sources.photo import PhotoFile, read_photo_bgr
from streamer.sources.source import ReadCancelled, SkippedInput
from streamer.sources.tiled_buffer import TiledFrameBuffer
from streamer.sources.tiled_regions import open_lazy_buffer
from streamer.store.content_hash import compute_content_sha256
from tests.inspection.inspector_harness import generate_surface
from tests.sources.samples import read_frames
from tests.support.geotiffs import UTM_TAGS, write_geotiff

GRAY = generate_surface((301, 203))
RGB = np.dstack([GRAY, GRAY - 20, GRAY - 50])
IS_VALID = np.hypot(*(np.indices(GRAY.shape) - 90)) > 40
ALPHA = IS_VALID * np.uint8(255)
TILES = {"tiled": True, "blockxsize": 32, "blockysize": 48}


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(photo, "MAX_UNTILED_ORTHOMOSAIC_PIXELS", 0)
    monkeypatch.setattr(tiled_tiff, "_WINDOW_BYTES", 20_000)


def read_buffer(path):
    (frame,) = read_frames(path)
    assert isinstance(frame.buffer, TiledFrameBuffer)
    return frame.buffer


def open_lazily(path):
    return open_lazy_buffer(path, 0, threading.Event())


@pytest.mark.parametrize(
    ("image", "options"),
    [
        *((RGB, TILES | {"compress": name}) for name in ("none", "lzw", "deflate", "zstd", "packbits", "lzma", "lerc")),
        (RGB, TILES | {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 95}),
        (RGB, TILES | {"compress": "webp", "webp_lossless": True}),
        (RGB, TILES | {"bigtiff": True, "endianness": "big", "interleave": "band", "overviews": [2, 4]}),
        (RGB, {"driver": "COG", "blocksize": 128}),
        *((RGB, {"blockysize": row_count, "compress": "lzw", "predictor": 2}) for row_count in (1, 7, 203)),
        (RGB * np.uint16(257), TILES | {"photometric": "rgb"}),
        (RGB / np.float32(255), {"photometric": "rgb"}),
        (np.dstack([RGB, GRAY, GRAY]), {"photometric": "minisblack"}),
        (GRAY, {}),
        (255 - GRAY, {"photometric": "miniswhite"}),
        (GRAY * np.uint16(16), {"nbits": 12}),
        # The windows on the left are dark enough to be mistaken for data with fewer bits.
        ((GRAY * np.linspace(20, 257, GRAY.shape[1])).astype(np.uint16), TILES),
    ],
)
def test_layout_gives_the_same_pixels_as_the_whole_image(tmp_path, image, options):
    path = write_geotiff(tmp_path / "a.tif", image, **options)
    buffer, expected_bgr = read_buffer(path), read_photo_bgr(path)
    assert cv2.absdiff(buffer.read_bgr(), expected_bgr).mean() < 1
    assert cv2.absdiff(buffer.read_bgr((37, 51, 999, 150)), expected_bgr[51:150, 37:]).mean() < 1
    expected_thumbnail = cv2.resize(expected_bgr, (60, 40), interpolation=cv2.INTER_AREA)
    assert cv2.absdiff(buffer.read_thumbnail((60, 40)), expected_thumbnail).mean() < 1
    lazy_buffer = open_lazily(path)
    for box in ((237, 51, 999, 150), (37, 151, 250, 160), None):
        assert np.array_equal(lazy_buffer.read_bgr(box), buffer.read_bgr(box))
    assert np.array_equal(open_lazily(path).read_thumbnail((60, 40)), buffer.read_thumbnail((60, 40)))


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (np.dstack([RGB * IS_VALID[..., None], ALPHA]), TILES | {"photometric": "rgb", "alpha": "yes"}),
        (np.dstack([GRAY * IS_VALID, ALPHA]), {"alpha": "yes"}),
        (RGB * IS_VALID[..., None], TILES | {"nodata": 0, "sparse_ok": True}),
        (RGB | ~ALPHA[..., None], {"nodata": 255}),
        (RGB * IS_VALID[..., None], TILES | {"mask": ALPHA}),
        (np.where(IS_VALID, GRAY / 255, np.nan), {}),
        (np.where(IS_VALID, GRAY / 255, -9999).astype(np.float32), {"nodata": -9999}),
    ],
)
def test_invalid_pixels_are_filled_from_surroundings(tmp_path, image, options):
    path = write_geotiff(tmp_path / "a.tif", image, **options)
    for buffer in (read_buffer(path), open_lazily(path)):
        assert [buffer.measure_data_fraction(box) for box in ((70, 70, 110, 110), (200, 0, 300, 200))] == [0, 1]
        assert np.abs(buffer.read_luma()[~IS_VALID] - np.median(buffer.read_luma())).max() < 15


@pytest.mark.parametrize(
    ("image", "options", "expected_reason"),
    [(0 * GRAY, {"nodata": 0}, "no data"), (GRAY + np.float32(400), {}, "such as heights")],
)
def test_raster_without_imagery_is_skipped(tmp_path, image, options, expected_reason):
    with pytest.raises(SkippedInput, match=expected_reason):
        read_frames(write_geotiff(tmp_path / "a.tif", image, **options))


@pytest.mark.parametrize("is_truncated", [False, True])
def test_damaged_file_is_rejected(tmp_path, is_truncated):
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, tile=(32, 32), compression="zlib", extratags=UTM_TAGS)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(0 if is_truncated else len(data), b"\xff"))
    with pytest.raises(InputError, match=r"a\.tif: the photo is damaged: .*(truncated|[Dd]ecod)"):
        read_frames(path)


@pytest.mark.parametrize(
    ("size_wh", "block_px", "expected_cause"),
    [((101_000, 100_000), 4096, "10 gigapixels"), ((1_000_001, 16), 16, "a side"), ((30_000,) * 2, 24_000, "400 MB")],
)
def test_raster_above_a_limit_is_rejected_before_decoding(tmp_path, size_wh, block_px, expected_cause):
    options = {"tiled": True, "blockxsize": block_px, "blockysize": block_px, "sparse_ok": True, "compress": "lzw"}
    options |= {"count": 1, "dtype": "uint8", "crs": "EPSG:32632", "transform": rasterio.Affine.scale(0.001)}
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", *size_wh, **options).close()
    with pytest.raises(InputError, match=expected_cause):
        read_frames(tmp_path / "a.tif")


def test_stop_event_cancels_decoding(tmp_path):
    (stop_event := threading.Event()).set()
    with pytest.raises(ReadCancelled):
        next(PhotoFile(write_geotiff(tmp_path / "a.tif", RGB)).read(stop_event))


def test_full_temporary_directory_is_reported(tmp_path, monkeypatch):
    path = write_geotiff(tmp_path / "a.tif", RGB)
    monkeypatch.setattr(
        "tempfile.TemporaryFile", lambda **options: os.fdopen(os.open("/dev/full", os.O_RDWR), "r+b", 0)
    )
    with pytest.raises(OutputError, match="No space left on device; set TMPDIR"):
        read_frames(path)


def test_content_hash_ignores_overviews_and_georeferencing_but_not_pixels(tmp_path):
    variants = [(RGB, {}), (RGB, {"overviews": [2], "crs": "EPSG:32633"}), (RGB[::-1], {})]
    original, edited, different = (
        compute_content_sha256(PhotoFile(write_geotiff(tmp_path / "a.tif", image, **TILES, **options)))
        for image, options in variants
    )
    assert original == edited != different


def test_gdal_cache_size_of_the_calling_program_is_restored(tmp_path):
    with rasterio.Env(GDAL_CACHEMAX=123_000_000):
        read_buffer(write_geotiff(tmp_path / "a.tif", RGB))
        assert rasterio.env.get_gdal_config("GDAL_CACHEMAX") == 123_000_000


@pytest.mark.parametrize("options", [TILES, {"blockysize": 1}])
def test_lazy_buffer_decodes_only_the_windows_that_are_read_and_each_once(tmp_path, monkeypatch, options):
    pixel_counts, convert_bands = [], tiled_tiff.convert_bands

    def count_pixels(page, bands, *arguments):
        pixel_counts.append(bands[..., 0].size)
        return convert_bands(page, bands, *arguments)

    monkeypatch.setattr(tiled_tiff, "convert_bands", count_pixels)
    buffer = open_lazily(write_geotiff(tmp_path / "a.tif", RGB, **options))
    buffer.read_bgr((140, 100, 160, 110))
    assert 0 < sum(pixel_counts) < GRAY.size / 5
    buffer.read_bgr()
    assert sum(pixel_counts) == GRAY.size


def test_lazy_buffer_raises_its_white_level_instead_of_clipping(tmp_path):
    image = GRAY * np.uint16(4)
    image[:20, :20] *= 4
    buffer = open_lazily(path := write_geotiff(tmp_path / "a.tif", image, **TILES))
    assert cv2.absdiff(buffer.read_luma((200, 100, 300, 200)), GRAY[100:200, 200:300]).max() <= 1
    assert np.array_equal(buffer.read_luma(), read_buffer(path).read_luma())


def test_lazy_buffer_rejects_a_file_that_has_changed_or_is_gone(tmp_path):
    buffer = open_lazily(path := write_geotiff(tmp_path / "a.tif", RGB))
    write_geotiff(path, GRAY)
    with pytest.raises(InputError, match=r"a\.tif has changed"):
        buffer.read_luma()
    path.unlink()
    with pytest.raises(InputError, match=r"a\.tif: No such file"):
        buffer.read_luma()


def test_frame_that_must_be_decoded_whole_has_no_lazy_buffer(tmp_path, monkeypatch):
    cv2.imwrite(str(tmp_path / "a.png"), GRAY)
    tifffile.imwrite(tmp_path / "rotated.tif", GRAY, extratags=[(274, "H", 1, 6)])
    (tmp_path / "truncated.tif").write_bytes(b"II*\0")
    assert [open_lazily(tmp_path / name) for name in ("a.png", "rotated.tif", "truncated.tif", "gone.tif")] == [
        None
    ] * 4
    assert open_lazy_buffer(path := write_geotiff(tmp_path / "a.tif", RGB), 1, threading.Event()) is None
    monkeypatch.setattr(photo, "MAX_UNTILED_ORTHOMOSAIC_PIXELS", GRAY.size)
    assert open_lazily(path) is None
