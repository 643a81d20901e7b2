"""The `FrameBuffer` contract, for the base class and for its video and photo subclasses."""

import av
import cv2
import numpy as np
import pytest

from streamer.sources.source import FrameBuffer
from tests.sources.samples import read_frames

IMAGE = np.full((192, 256, 3), (200, 90, 40), np.uint8)
IMAGE[:96, :128] = (60, 180, 230)
LUMA = cv2.cvtColor(IMAGE, cv2.COLOR_BGR2GRAY)


@pytest.fixture(scope="module", params=["greyscale", "photo", "video", "rotated-video"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def buffer(kind, tmp_path_factory):
    """A buffer whose upright content is `IMAGE`."""
    if kind == "greyscale":
        return FrameBuffer(LUMA.copy())
    directory = tmp_path_factory.mktemp(kind)
    if kind == "photo":
        cv2.imwrite(str(path := directory / "a.png"), IMAGE)
    else:
        rotation_deg = 90 if kind == "rotated-video" else 0
        stored = np.rot90(IMAGE, -rotation_deg // 90).copy()
        with av.open(str(path := directory / "a.mp4"), "w") as container:
            stream = container.add_stream("libx264", 30, {"crf": "1"}, width=stored.shape[1], height=stored.shape[0])
            stream.set_display_rotation(rotation_deg)
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(stored, "bgr24")), *stream.encode()])
    return read_frames(path)[0].buffer


def assert_images_match(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, np.uint8)
    assert np.abs(actual.astype(int) - expected).mean() < 4


def test_read_luma_without_box_returns_whole_frame(buffer):
    assert buffer.size_wh == (256, 192)
    assert_images_match(buffer.read_luma(), LUMA)


@pytest.mark.parametrize(
    ("box", "expected_region"),
    [
        ((20, 10, 41, 33), np.s_[10:33, 20:41]),
        ((-5, -5, 40, 30), np.s_[:30, :40]),
        ((30, 20, 300, 300), np.s_[20:, 30:]),
        ((260, 200, 270, 210), np.s_[:0, :0]),
    ],
    ids=["inside", "past-top-left", "past-bottom-right", "outside"],
)
def test_box_is_clipped_to_frame(buffer, box, expected_region):
    expected = buffer.read_luma()[expected_region]
    assert np.array_equal(buffer.read_luma(box), expected)
    assert buffer.read_bgr(box).shape == (*expected.shape, 3)


def test_read_bgr_returns_new_array(buffer, kind):
    buffer.read_bgr()[:] = 0
    assert_images_match(buffer.read_bgr(), np.dstack([LUMA] * 3) if kind == "greyscale" else IMAGE)


def test_thumbnail_is_upright_and_in_colour(buffer, kind):
    expected = cv2.resize(LUMA if kind == "greyscale" else IMAGE, (128, 96), interpolation=cv2.INTER_AREA)
    assert_images_match(buffer.read_thumbnail((128, 96)), expected)
