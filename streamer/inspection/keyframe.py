"""A keyframe: a frame whose image is stored, so that it can be registered to other frames, passes and photos."""

import math
from datetime import datetime

import msgspec
import numpy as np

from streamer.events import Quality, ScaleSource
from streamer.sources.orientation import Orientation
from streamer.sources.telemetry.telemetry import Telemetry

type Homography = tuple[float, ...]
"""The nine elements of a 3 × 3 matrix, in row-major order."""
type FrameKey = tuple[int, tuple[int, int], Orientation]
"""A frame's index, size and orientation. Two passes over one input have the same pixels where these are equal."""

_MAX_IMAGE_SIDE_PX = 2560

STORED_NODE_DTYPE = np.dtype(
    [
        ("frame_index", "<i8"),  # The keyframe in whose distorted pixels the other fields are given.
        ("point", "<c8"),
        ("direction", "<c8"),
        ("length_px", "<f4"),
        ("width_px", "<f4"),
        ("width_error_px", "<f4"),
        ("width_spread_px", "<f4"),
        ("width_quality", "<f4"),
        ("is_at_junction", "?"),
        ("view_point", "<c8"),  # The position in the best view, as in the `segments` of the crack's event.
    ]
)
"""A node of a track, as the store keeps it. The fields have the same meaning as in `CrackMap`."""


class Keyframe(msgspec.Struct, frozen=True, kw_only=True):
    """Keyframe pixels are the frame's native pixels, without the distortion of a calibrated lens."""

    frame_index: int
    size_wh: tuple[int, int]
    """In keyframe pixels. The stored image covers the same area, and may be smaller."""
    is_photo: bool
    quality: Quality
    quality_score: float
    """The frame's weight among frames of the same surface, from 0 to 1."""
    pts_s: float | None = None
    captured_at: datetime | None = None
    captured_local: str | None = None
    telemetry: Telemetry | None = None
    mm_per_px: float | None = None
    """At the centre of the image, for a surface perpendicular to the optical axis."""
    scale_uncertainty: float | None = None
    """As a fraction of `mm_per_px`."""
    scale_source: ScaleSource | None = None
    range_m: float | None = None
    focal_length_px: float | None = None
    previous_frame_index: int | None = None
    """The pass's previous keyframe. None for a photo, and after a cut or a reconnect."""
    from_previous: Homography | None = None
    """Odometry's estimate of the motion from that keyframe."""
    is_motion_measured: bool = False
    """False if part of that motion is a prediction, as over a blank wall."""
    orientation: Orientation = Orientation()

    @property
    def frame_key(self) -> FrameKey:
        return self.frame_index, self.size_wh, self.orientation


class KeyframeImage(msgspec.Struct, frozen=True):
    keyframe: Keyframe
    jpeg: bytes


def get_stored_size(size_wh: tuple[int, int]) -> tuple[int, int]:
    """Return the size of a keyframe's image. An integer reduction makes resampling several times faster."""
    reduction = math.ceil(max(size_wh) / _MAX_IMAGE_SIDE_PX)
    return max(round(size_wh[0] / reduction), 1), max(round(size_wh[1] / reduction), 1)
