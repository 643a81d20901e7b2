"""The results of mapping, as plain data: surfaces, and the geometry of cracks on them.

Surface coordinates have x to the right and y down, as in an image that faces the surface. One unit is about one pixel
of a typical keyframe.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from streamer.arrays import Array, Floats
from streamer.events import CrackSegment, Polyline
from streamer.inspection.keyframe import Homography, Keyframe

SAMPLE_DTYPE = np.dtype(
    [
        ("xy", "<f8", 2),
        ("length", "<f4"),  # The length of centreline that the sample represents.
        ("width", "<f4"),  # NaN if it was not measured.
        ("width_error", "<f4"),  # The systematic error. It is infinite if `width` is an upper bound.
        ("keyframe_id", "<i4"),  # A keyframe that shows the sample.
    ]
)
"""A point on a crack's centreline. Samples are about 16 px apart, and all sizes are in surface units."""


class SurfaceKeyframe(msgspec.Struct, frozen=True):
    id: int
    """The key of its image in the store."""
    pass_id: int
    keyframe: Keyframe
    to_surface: Homography
    """From keyframe pixels to surface coordinates."""
    error: float = 0
    """The typical distance, in surface units, between a point's position in this keyframe and in its neighbours."""
    plane_outline: Polyline = []
    """If the keyframe also shows another surface, points around the part of it that is known to lie on this one."""

    @property
    def matrix(self) -> Floats:
        return np.reshape(self.to_surface, (3, 3))


class Surface(msgspec.Struct, frozen=True, kw_only=True):
    """Keyframes of one inspection that are registered to each other on one plane."""

    name: str
    """Unique in its store, and valid as a file name."""
    keyframes: list[SurfaceKeyframe]
    """In order of `id`. A keyframe that was registered to no other is the only one of its surface."""
    mm_per_unit: float | None = None
    scale_uncertainty: float | None = None
    """As a fraction of `mm_per_unit`."""
    up: Literal["zenith", "north", "image"] = "image"
    """What the negative y axis points to: up a wall, north on a level surface, or the top of the images."""
    registration_error: float = 0
    """The root mean square distance between the positions that two keyframes give one point, in surface units."""
    adjacent_surfaces: list[str] = []
    """The surfaces that overlap this one but are not in its plane, such as the other faces of a pier."""


class SurfaceGeometry(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a finding that lies on one surface."""

    surface: str
    """The surface's name."""
    segments: list[CrackSegment]
    """Each `centreline` is in surface coordinates. The sizes are those of the finding's own segments."""
    sample_bytes: bytes

    @property
    def samples(self) -> Array:
        """A read-only array of `SAMPLE_DTYPE`, in no particular order."""
        return np.frombuffer(self.sample_bytes, SAMPLE_DTYPE)


def index_keyframes(surfaces: Sequence[Surface]) -> dict[int, tuple[int, SurfaceKeyframe]]:
    """Return each keyframe by its id, after the index of its surface."""
    return {posed.id: (index, posed) for index, surface in enumerate(surfaces) for posed in surface.keyframes}
