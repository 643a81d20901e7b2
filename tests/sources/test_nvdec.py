"""What can be checked of hardware decoding without a GPU."""

import os
import subprocess
import sys

import av
import numpy as np
import pytest

from streamer.sources.orientation import Orientation
from streamer.sources.video_buffer import VideoFrameBuffer
from tests.sources.samples import encode_test_video


@pytest.mark.parametrize(("software_format", "nvdec_format"), [("yuv420p", "nv12"), ("yuv420p10le", "p010le")])
def test_nvdec_pixel_formats_give_the_same_images(software_format, nvdec_format):
    y, x = np.indices((48, 70))
    frame = av.VideoFrame.from_ndarray(np.dstack([3 * x, 5 * y, x + y]).astype(np.uint8), format="bgr24")
    software_frame = frame.reformat(format=software_format)
    expected = VideoFrameBuffer(software_frame, Orientation())
    actual = VideoFrameBuffer(software_frame.reformat(format=nvdec_format), Orientation())
    np.testing.assert_array_equal(actual.read_luma(), expected.read_luma())
    box = 5, 7, 41, 30
    # FFmpeg interpolates the chroma of the two formats differently.
    assert np.abs(actual.read_bgr(box).astype(int) - expected.read_bgr(box)).mean() < 2


def test_hardware_decoding_without_a_gpu_fails_with_its_cause(tmp_path):
    video_path = encode_test_video(tmp_path / "flight.mp4")
    (tmp_path / "config.toml").write_text("hardware_decoding = true\n")
    options = ["--config", tmp_path / "config.toml", "--out", tmp_path / "out", "--publish", f"ipc://{tmp_path}/events"]
    process = subprocess.run(
        [sys.executable, "-m", "streamer", "run", video_path, "--backend", "cpu", *options],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode != 0
    assert "hardware_decoding requires an NVIDIA GPU" in process.stderr
    assert "Traceback" not in process.stderr
