import av
import numpy as np
import pytest

from streamer.sources.downscaling import halve_image
from streamer.sources.orientation import ORIENTATIONS_BY_EXIF_VALUE
from streamer.sources.video_buffer import VideoFrameBuffer


@pytest.mark.parametrize("orientation", ORIENTATIONS_BY_EXIF_VALUE.values())
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "nv12", "yuv420p10le"])
@pytest.mark.parametrize("size_wh", [(64, 48), (66, 50)])
def test_halved_luma_equals_the_halved_full_luma(size_wh, pixel_format, orientation):
    pixels = np.random.default_rng(0).integers(256, size=size_wh[::-1], dtype=np.uint8)
    video_frame = av.VideoFrame.from_ndarray(np.dstack([pixels] * 3), format="rgb24").reformat(format=pixel_format)
    buffer = VideoFrameBuffer(video_frame, orientation)
    actual, luma = buffer.read_halved_luma(2), buffer.read_luma()
    assert luma.shape[::-1] == buffer.size_wh
    np.testing.assert_allclose(actual.astype(int), halve_image(luma, 2), atol=2)
