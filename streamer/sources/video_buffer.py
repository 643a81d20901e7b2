"""Reads the luma and colour of a frame that FFmpeg decoded."""

from functools import cached_property

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange

from streamer.arrays import Array, Gray
from streamer.events import Box
from streamer.sources.colour import crop_video_frame, resize_video_frame
from streamer.sources.downscaling import halve_image
from streamer.sources.nodata import fill_invalid_pixels
from streamer.sources.orientation import Orientation
from streamer.sources.pages import find_transparent_pixels
from streamer.sources.source import FrameBuffer

_PLANAR_8_BIT_FORMATS = frozenset({"nv12", "yuv420p", "yuv422p", "yuv444p", "yuvj420p", "yuvj422p", "yuvj444p"})


class VideoFrameBuffer(FrameBuffer):
    """The pixels of a frame that FFmpeg decoded into host memory.

    Most frames are only tracked, at a quarter of their resolution, so the full luma is converted on first use.
    """

    def __init__(self, video_frame: av.VideoFrame, orientation: Orientation) -> None:
        self._video_frame, self._orientation = video_frame, orientation
        self.size_wh = orientation.transform_size((video_frame.width, video_frame.height))

    @cached_property
    def _luma(self) -> Gray:  # type: ignore[override]
        return extract_upright_luma(self._video_frame, self._orientation)

    def read_halved_luma(self, halving_count: int) -> Gray:
        width, height = self.size_wh
        # Halving drops the last rows and columns, which must be those of the upright frame.
        if self._video_frame.format.name not in _PLANAR_8_BIT_FORMATS or (width | height) % 2**halving_count:
            return super().read_halved_luma(halving_count)
        return self._orientation.transform_image(_read_luma_plane(self._video_frame, halving_count))

    def read_thumbnail(self, size_wh: tuple[int, int]) -> Array:
        return resize_video_frame(self._video_frame, self._orientation, size_wh)

    def _convert_to_bgr(self, box: Box) -> Array:
        return crop_video_frame(self._video_frame, self._orientation, box)


def extract_upright_luma(frame: av.VideoFrame, orientation: Orientation | None = None) -> Gray:
    """Return the frame's luma, rotated upright and scaled to the full range of 0 to 255."""
    if frame.format.name in _PLANAR_8_BIT_FORMATS:
        luma = _read_luma_plane(frame)
    else:
        luma = frame.to_ndarray(format="gray")
        if any(component.is_alpha for component in frame.format.components):
            luma = fill_invalid_pixels(luma, find_transparent_pixels(frame.to_ndarray(format="rgba")[..., 3]))
    return orientation.transform_image(luma) if orientation else luma


def _read_luma_plane(frame: av.VideoFrame, halving_count: int = 0) -> Gray:
    """The first plane is already 8-bit luma, so this skips FFmpeg's slower general conversion."""
    plane = frame.planes[0]
    samples = halve_image(np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width], halving_count)
    if frame.color_range == ColorRange.JPEG or "j" in frame.format.name:
        return samples.copy()
    return cv2.addWeighted(samples, 255 / 219, samples, 0, -16 * 255 / 219)
