from contextlib import closing

import av
import cv2
import numpy as np
import pytest
import rasterio

import streamer
from streamer.exports import original_frames
from streamer.exports.original_frames import OriginalFrames
from streamer.mapping.posed_image import build_viewport
from streamer.sources import photo, tiled_tiff
from streamer.store.reader import StoreReader
from tests.support.geotiffs import write_geotiff
from tests.support.images import generate_wall

FRAME_WIDTH_PX = 2600
"""Wide enough that the store reduces the frame."""
WALL, _ = generate_wall((FRAME_WIDTH_PX, 256), ((2000, 60), (2500, 200)), width_px=6)
PATCH_BOX = np.s_[64:192, 2100:2400]


def measure_patch_errors(path, tmp_path, *, delete_original=False):
    """Return the mean error of each of the keyframe's images that shows `PATCH_BOX`, and the missing files."""
    streamer.analyze(path, out=tmp_path / "output")
    if delete_original:
        path.unlink()
    with closing(StoreReader(tmp_path / "output")) as reader:
        snapshot = reader.read_snapshot()
        frames, (surface,) = OriginalFrames(snapshot, reader, tmp_path), snapshot.surfaces
        viewport = build_viewport(np.array([2100, 64]), 1) @ np.linalg.inv(surface.keyframes[0].matrix)
        patches = [
            image.warp_pixels(image.read_pixels(1), viewport, (300, 128)) for image in frames.list_images(surface)
        ]
    errors = [cv2.absdiff(patch, WALL[PATCH_BOX]).mean() for patch, mask in patches if mask.all()]
    return errors, list(frames.missing_files)


def test_a_video_frame_is_decoded_again_at_native_resolution(tmp_path):
    with av.open(path := tmp_path / "hover.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=10, width=FRAME_WIDTH_PX, height=256, pix_fmt="gray")
        for frame in [av.VideoFrame.from_ndarray(WALL, format="gray") for _ in range(3)] + [None]:
            container.mux(stream.encode(frame))
    assert measure_patch_errors(path, tmp_path) == ([pytest.approx(0, abs=1.5)], [])


def test_an_orthomosaic_is_read_in_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr(photo, "MAX_UNTILED_ORTHOMOSAIC_PIXELS", 1)
    monkeypatch.setattr(original_frames, "_MAX_UNTILED_PIXELS", 1)
    transform = rasterio.Affine(0.002, 0, 500_000, 0, -0.002, 5_200_000)
    with rasterio.open(
        path := tmp_path / "deck.tif", "w", "GTiff", FRAME_WIDTH_PX, 256, 1, "EPSG:32632", transform, "uint8"
    ) as raster:
        raster.write(WALL, 1)
    assert measure_patch_errors(path, tmp_path) == ([0, 0], [])


def test_an_orthomosaic_is_not_decoded_whole_and_may_disappear_between_tiles(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(photo, "MAX_UNTILED_ORTHOMOSAIC_PIXELS", 1)
    monkeypatch.setattr(original_frames, "_MAX_UNTILED_PIXELS", 1)
    monkeypatch.setattr(tiled_tiff, "_WINDOW_BYTES", 256 * 256)
    streamer.analyze(path := write_geotiff(tmp_path / "deck.tif", WALL, tiled=True), out=tmp_path / "output")
    with closing(StoreReader(tmp_path / "output")) as reader:
        snapshot = reader.read_snapshot()
        first_tile, last_tile = OriginalFrames(snapshot, reader, tmp_path).list_images(snapshot.surfaces[0])
        assert np.array_equal(last_tile.read_pixels(1), WALL[:, 2048:])
        path.unlink()
        assert first_tile.read_pixels(1) is None
    assert "deck.tif: No such file or directory; the cracks that only this file shows" in caplog.text


def test_without_the_original_the_evidence_is_sharper_than_the_keyframe(tmp_path):
    cv2.imwrite(str(path := tmp_path / "wall.png"), WALL)
    (evidence_error, keyframe_error), missing_files = measure_patch_errors(path, tmp_path, delete_original=True)
    assert (evidence_error < 0.7 * keyframe_error, missing_files) == (True, ["wall.png"])
