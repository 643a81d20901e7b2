"""The format-independent telemetry of one frame, and the logger for telemetry warnings."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from streamer.sources.orientation import Orientation
from streamer.sources.telemetry.lens import LensModel
from streamer.sources.telemetry.raster_georeference import RasterGeoreference

log = logging.getLogger(__name__)

_VALID_RANGES = {
    "latitude_deg": (-90, 90),
    "longitude_deg": (-180, 180),
    "relative_altitude_m": (-20_000, 20_000),
    "absolute_altitude_m": (-20_000, 40_000),
    "yaw_deg": (-360, 360),
    "pitch_deg": (-180, 180),
    "roll_deg": (-360, 360),
    "focal_length_35mm_mm": (1, 100_000),
    "digital_zoom": (0.1, 1000),
    "field_of_view_deg": (0.001, 179),
    "laser_range_m": (0.01, 100_000),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Telemetry:
    """Unknown values are None. Latitude and longitude are either both set or both None."""

    latitude_deg: float | None = None
    longitude_deg: float | None = None
    relative_altitude_m: float | None = None
    """The height above the take-off point. It does not give the distance to the inspected surface."""
    absolute_altitude_m: float | None = None
    yaw_deg: float | None = None
    """The camera's heading (not the aircraft's), clockwise from north."""
    pitch_deg: float | None = None
    """The angle above the horizon; -90 is straight down."""
    roll_deg: float | None = None
    """The roll of the upright image, clockwise as seen from behind the camera."""
    focal_length_35mm_mm: float | None = None
    """The 35 mm equivalent focal length, including optical and digital zoom."""
    digital_zoom: float | None = None
    field_of_view_deg: float | None = None
    """Measured along the image's longer side, including optical and digital zoom."""
    laser_range_m: float | None = None
    """The distance to the surface at the centre of the image."""
    lens: LensModel | None = None
    """The file's calibration, for this frame's pixels. It is more accurate than the focal length and field of view."""
    non_pinhole_projection: Literal["panorama", "fisheye"] | None = None
    """Set if the image is not a pinhole projection and `lens` is None, so that no focal length gives its scale."""
    is_cropped: bool = False
    """True if a photo was cropped after capture, so that no lens gives its field of view or its optical axis."""
    georeference: RasterGeoreference | None = None
    """Set for a rectified image, such as an orthomosaic. It has no camera, so every other value is then None."""

    @property
    def has_fix(self) -> bool:
        return self.latitude_deg is not None

    def drop_invalid_values(self) -> Self | None:
        """Return a copy without out-of-range values or the placeholder position (0, 0), or None if no value remains."""
        valid_values: dict[str, Any] = {
            name: value if (value := getattr(self, name)) is not None and low <= value <= high else None
            for name, (low, high) in _VALID_RANGES.items()
        }
        fix = valid_values["latitude_deg"], valid_values["longitude_deg"]
        if None in fix or fix == (0, 0):
            valid_values["latitude_deg"] = valid_values["longitude_deg"] = None
        telemetry = replace(self, **valid_values)
        return None if telemetry == Telemetry() else telemetry

    def drop_placeholder_angles(self) -> Self:
        """Drones that do not record their gimbal's angles write three zeros, wherever the camera points."""
        is_placeholder = self.yaw_deg == self.pitch_deg == self.roll_deg == 0
        return replace(self, yaw_deg=None, pitch_deg=None, roll_deg=None) if is_placeholder else self

    def apply_orientation(self, orientation: Orientation) -> Self:
        """Return the telemetry of the upright image, given that of the stored image."""
        if orientation == Orientation():
            return self
        lens = self.lens and self.lens.apply_orientation(orientation)
        if orientation.is_mirrored:  # No camera rotation produces a mirrored image.
            return replace(self, lens=lens, yaw_deg=None, pitch_deg=None, roll_deg=None)
        roll_deg = math.remainder((self.roll_deg or 0) + 90 * orientation.quarter_turns, 360)
        return replace(self, lens=lens, roll_deg=roll_deg)


def select_best_telemetry(readings: Iterable[Telemetry | None]) -> Telemetry | None:
    """Return the first reading that has a position fix, or else the first that is not None."""
    return max(filter(None, readings), key=lambda reading: reading.has_fix, default=None)


class TelemetryLogger:
    """Logs only a source's first telemetry warning: a fault usually repeats in every packet, or causes later faults."""

    def __init__(self, location: str | None) -> None:
        """With a `location` of None, nothing is logged."""
        self._location, self._has_logged = location, location is None

    def __call__(self, cause: str) -> None:
        if not self._has_logged:
            self._has_logged = True
            log.warning("%s: telemetry: %s", self._location, cause)
