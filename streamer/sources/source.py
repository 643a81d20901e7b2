"""The `Source` protocol, and the frames and status items that a source yields."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

import cv2
import numpy as np

from streamer.arrays import Array, Gray
from streamer.errors import InputError
from streamer.events import Box, SkippedPage
from streamer.sources.downscaling import halve_image
from streamer.sources.orientation import Orientation
from streamer.sources.telemetry.telemetry import Telemetry

MAX_PHOTO_PIXELS = 150_000_000
"""Survey cameras have up to 100 million pixels."""
MAX_TILED_PIXELS, MAX_TILED_SIDE_PX = 10**10, 1_000_000
"""The limits for a TIFF that is read tile by tile. Up to this side, float32 coordinates resolve 0.1 px."""
MAX_VIDEO_PIXELS = 40_000_000
"""The limit for one frame. An 8K frame has 35 million pixels."""


class SkippedInput(InputError):  # noqa: N818 - Skipping is an expected outcome.
    """A valid file is deliberately not analysed. The message is the file's location and then `reason`."""

    def __init__(self, location: str, reason: str) -> None:
        super().__init__(location, reason)
        self.location, self.reason = location, reason

    def __str__(self) -> str:
        return f"{self.location}: {self.reason}"


class ReadCancelled(InputError):  # noqa: N818 - Stopping is an expected outcome.
    """The source was stopped part of the way through a frame."""


class FrameBuffer:
    """The pixels of one frame: upright and at native resolution, with transparent and no-data pixels filled.

    Pixels are square unless the frame's georeference says otherwise. This class holds a greyscale frame. Subclasses add
    colour, which is converted only for the regions that are read.
    """

    def __init__(self, luma: Gray) -> None:
        self._luma = luma
        self.size_wh: tuple[int, int] = luma.shape[1], luma.shape[0]

    def read_luma(self, box: Box | None = None) -> Gray:
        """Return the luma of the part of `box` that is inside the frame, or of the whole frame. Do not modify it."""
        if box is None:
            return self._luma
        left, top, right, bottom = self._clip_box(box)
        return self._luma[top:bottom, left:right]

    def read_halved_luma(self, halving_count: int) -> Gray:
        return halve_image(self._luma, halving_count)

    def read_bgr(self, box: Box | None = None) -> Array:
        """Return the part of `box` that is inside the frame, or the whole frame, as a new uint8 BGR array."""
        box = self._clip_box(box or (0, 0, *self.size_wh))
        luma = self.read_luma(box)
        bgr = self._convert_to_bgr(box) if luma.size else None
        return np.dstack([luma] * 3) if bgr is None else bgr

    def read_thumbnail(self, size_wh: tuple[int, int]) -> Array:
        """Return the frame resized to `size_wh`: BGR if the conversion is cheap, and otherwise greyscale."""
        return cv2.resize(self._luma, size_wh, interpolation=cv2.INTER_AREA)

    def _convert_to_bgr(self, box: Box) -> Array | None:
        """Return the colour pixels of a non-empty `box` inside the frame, or None if the frame has no colour."""
        return None

    def _clip_box(self, box: Box) -> Box:
        left, top, right, bottom = np.clip(box, 0, self.size_wh * 2).tolist()
        return left, top, right, bottom


@dataclass(frozen=True, eq=False)
class Frame:
    index: int
    buffer: FrameBuffer
    pts_s: float | None = None
    captured_at: datetime | None = None
    decoded_at: float = field(default_factory=time.monotonic)
    telemetry: Telemetry | None = None
    damaged: bool = False
    """True if the decoder flagged this frame, or a corrupt frame that it is predicted from."""
    is_photo: bool = False
    """True for a still image. Each page of a multi-page file is an independent photo, with its own `index`."""
    local_time: datetime | None = None
    """The camera's wall clock, without a time zone."""
    max_wait_s: float = 0
    """How long the reader of a live source should wait for this frame's analysis, before it reads the next frame."""
    orientation: Orientation = field(default_factory=Orientation)
    """What has been applied to the stored pixels to make `buffer` upright."""


@dataclass(frozen=True)
class DecodeFailure:
    """Reports a frame that could not be decoded, or was decoded only partially."""


@dataclass(frozen=True)
class StreamStall:
    """Reports that a live source is receiving no frames. The source keeps retrying."""

    reason: str


class Source(Protocol):
    @property
    def location(self) -> str:
        """The file's path, or the stream's scheme and server. It never contains credentials."""

    @property
    def live(self) -> bool:
        """True if frames arrive in real time, whether or not they are consumed."""

    def read(self, stop_event: threading.Event) -> Iterator[Frame | DecodeFailure | StreamStall | SkippedPage]:
        """Yield every readable frame, then raise `InputError` if the remaining input is unreadable.

        Raise `SkippedInput`, before any frame, for a valid file that is not analysed.
        """
