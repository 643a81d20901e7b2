"""The pinhole camera of a keyframe, and what its telemetry says about the surface's orientation.

Normalised coordinates are (X / Z, Y / Z) in the camera's frame, with X right, Y down and Z along the optical axis.
A normal points from the camera into the surface, and a slope is a normal's (X / Z, Y / Z).
"""

import math
from typing import NamedTuple

import numpy as np

from streamer.arrays import Floats
from streamer.inspection.keyframe import Keyframe
from streamer.sources.telemetry.attitude import compute_rotation_matrix

_ASSUMED_FOCAL_LENGTH = 0.85
"""As a fraction of the longer side. It is a 30 mm lens, between those of drones and of hand-held cameras."""
_MAX_ALTITUDE_MISMATCH = 0.1
_MAX_LEVEL_TILT_DEG = 70
_MEASURED_SLOPE_ERROR, _ASSUMED_SLOPE_ERROR = 0.05, 0.4


class SlopePrior(NamedTuple):
    slope_xy: tuple[float, float]
    error: float

    @property
    def is_measured(self) -> bool:
        return self.error <= _MEASURED_SLOPE_ERROR


def build_intrinsics(keyframe: Keyframe) -> Floats:
    """Return the matrix from normalised coordinates to keyframe pixels."""
    focal_length_px = keyframe.focal_length_px or _ASSUMED_FOCAL_LENGTH * max(keyframe.size_wh)
    lens = keyframe.telemetry.lens if keyframe.telemetry else None
    x, y = lens.principal_point_xy if lens else np.subtract(keyframe.size_wh, 1) / 2
    return np.array([[focal_length_px, 0, x], [0, focal_length_px, y], [0, 0, 1]])


def compute_attitude(keyframe: Keyframe) -> Floats | None:
    """Return the rotation from the camera's frame to north, east and down. An unknown yaw counts as north."""
    if not (telemetry := keyframe.telemetry) or telemetry.pitch_deg is None:
        return None
    rotation = compute_rotation_matrix(telemetry.yaw_deg or 0, telemetry.pitch_deg, telemetry.roll_deg or 0)
    return rotation[:, [1, 2, 0]]


def estimate_slope_prior(keyframe: Keyframe) -> SlopePrior:
    """Assume a level surface or a wall, whichever the gimbal faces more directly, and else a surface that faces it.

    The surface is known to be level if the range puts it at the height of the take-off point.
    """
    attitude, telemetry = compute_attitude(keyframe), keyframe.telemetry
    if attitude is None or not telemetry or not keyframe.focal_length_px:
        return SlopePrior((0, 0), _ASSUMED_SLOPE_ERROR)
    down, altitude_m = attitude[2], telemetry.relative_altitude_m
    is_level = bool(
        altitude_m
        and keyframe.range_m
        and down[2] > math.cos(math.radians(_MAX_LEVEL_TILT_DEG))
        and math.isclose(keyframe.range_m * down[2], altitude_m, rel_tol=_MAX_ALTITUDE_MISMATCH)
    )
    normal = down if is_level or abs(down[2]) > 0.707 else np.array([0, 0, 1]) - down[2] * down
    x, y = (normal[:2] / normal[2]).tolist()
    return SlopePrior((x, y), _MEASURED_SLOPE_ERROR if is_level else _ASSUMED_SLOPE_ERROR)


def build_rectifiers(slopes_xy: Floats) -> Floats:
    """Return, for each slope, the smallest rotation that turns the camera to face the surface."""
    x, y, z = np.column_stack([slopes_xy, np.ones(len(slopes_xy))]).T / np.sqrt(1 + np.sum(slopes_xy**2, axis=1))
    rows = [[1 - x * x / (1 + z), -x * y / (1 + z), -x], [-x * y / (1 + z), 1 - y * y / (1 + z), -y], [x, y, z]]
    return np.moveaxis(np.array(rows), 2, 0)


class CameraPoses(NamedTuple):
    """The decomposition of a stack of homographies from normalised coordinates to a surface."""

    slopes_xy: Floats
    linear_maps: Floats
    """From the coordinates of the rectified camera to the surface. For an exact pinhole, each is a similarity."""

    @classmethod
    def from_homographies(cls, matrices: Floats) -> "CameraPoses":
        slopes_xy = matrices[:, 2, :2] / matrices[:, 2, 2:]
        affine_maps = matrices @ build_rectifiers(slopes_xy).mT
        return cls(slopes_xy, affine_maps[:, :2, :2] / affine_maps[:, 2:, 2:])

    @property
    def tilt_secants(self) -> Floats:
        return np.asarray(np.sqrt(1 + np.sum(self.slopes_xy**2, axis=1)))

    @property
    def ranges(self) -> Floats:
        """The distance along the optical axis, in surface units."""
        return np.asarray(np.sqrt(np.abs(np.linalg.det(self.linear_maps))) * self.tilt_secants)

    @property
    def anisotropies(self) -> Floats:
        """Two components for each camera. Their norm is the relative stretch that no camera pose explains."""
        (xx, xy), (yx, yy) = self.linear_maps.transpose(1, 2, 0)
        return np.asarray(2 * np.column_stack([xx - yy, xy + yx]) / np.hypot(xx + yy, xy - yx)[:, None])
