import threading

import numpy as np
import pytest

from streamer.exports.video_seeking import read_frame
from streamer.sources import photo, tiled_tiff
from streamer.sources.video import VideoFile
from tests.support.commands import run_ffmpeg
from tests.support.geotiffs import write_geotiff


@pytest.mark.parametrize("suffix", ["mp4", "ts", "mkv", "h264"])
def test_seeking_returns_the_same_pixels_as_reading_in_order(flight_video, tmp_path, suffix):
    path = tmp_path / f"clip.{suffix}"
    run_ffmpeg("-i", flight_video, "-vf", "scale=160:90", "-g", 12, "-bf", 2, path)
    frames = list(VideoFile(path).read(threading.Event()))
    for expected in (frames[0], frames[11], frames[12], frames[37], frames[-1]):
        frame = read_frame(path, expected.index, expected.pts_s)
        assert np.array_equal(frame.buffer.read_bgr(), expected.buffer.read_bgr())
    assert read_frame(path, 999, 33.3) is None


def test_region_of_an_orthomosaic_is_read_without_decoding_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(photo, "MAX_UNTILED_ORTHOMOSAIC_PIXELS", 0)
    monkeypatch.setattr(tiled_tiff, "decode_tiled_page", lambda *_: pytest.fail("the whole file was decoded"))
    image = np.random.default_rng(0).integers(1, 256, (200, 300), np.uint8)
    frame = read_frame(write_geotiff(tmp_path / "deck.tif", image), 0, None)
    assert np.array_equal(frame.buffer.read_luma((10, 20, 90, 70)), image[20:70, 10:90])
