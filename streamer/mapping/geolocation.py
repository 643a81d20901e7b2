"""Gives the points of a surface a longitude, a latitude and a height, from its keyframes' telemetry."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from geographiclib.geodesic import Geodesic

from streamer.arrays import Floats
from streamer.mapping.homography import transform_points
from streamer.mapping.surface import Surface, SurfaceKeyframe
from streamer.sources.telemetry.attitude import compute_rotation_matrix
from streamer.sources.telemetry.raster_georeference import RasterGeoreference
from streamer.sources.telemetry.telemetry import Telemetry

type HeightReference = Literal["absolute_altitude", "relative_altitude"]

_AXIS_WEIGHT_M2 = 400
"""The squared ratio of a position's error to an angle's: about 1 m to 0.05 rad. Within about 20 m, the
gimbal gives the surface's direction better than GPS does."""


@dataclass(frozen=True)
class SurfaceLocator:
    locate_points: Callable[[Floats], Floats]
    """Maps surface coordinates to rows of longitude, latitude and, with a `height_reference`, height in metres."""
    height_reference: HeightReference | None = None


def find_raster_keyframe(surface: Surface) -> tuple[SurfaceKeyframe, RasterGeoreference] | None:
    """Return the first keyframe that is a georeferenced image, such as an orthomosaic."""
    for keyframe in surface.keyframes:
        if (telemetry := keyframe.keyframe.telemetry) and telemetry.georeference:
            return keyframe, telemetry.georeference
    return None


def build_locator(surface: Surface) -> SurfaceLocator | None:
    """Return None unless a keyframe is georeferenced, or has a position, a yaw, a pitch and a range."""
    if (raster := find_raster_keyframe(surface)) and raster[1].has_geographic_position:
        to_pixels, georeference = np.linalg.inv(raster[0].matrix), raster[1]
        return SurfaceLocator(lambda xy: np.asarray(georeference.locate_points(transform_points(to_pixels, xy))))
    views = [view for keyframe in surface.keyframes if (view := _LocatedView.from_keyframe(keyframe))]
    if not views:
        return None
    height_reference: HeightReference | None = None
    for reference in ("absolute_altitude", "relative_altitude"):
        if with_height := [view for view in views if getattr(view.telemetry, f"{reference}_m") is not None]:
            views, height_reference = with_height, reference
            break
    origin_deg = views[0].telemetry.latitude_deg, views[0].telemetry.longitude_deg
    positions_ned_m = np.array([view.locate_centre(origin_deg, height_reference) for view in views])
    centres_xy = np.array([view.centre_xy for view in views])
    axes_ned_m = _fit_axes(centres_xy, positions_ned_m, np.array([view.axes_ned_m for view in views]))

    def locate_points(points_xy: Floats) -> Floats:
        rows = []
        for north_m, east_m, down_m in (points_xy - centres_xy.mean(axis=0)) @ axes_ned_m + positions_ned_m.mean(
            axis=0
        ):
            bearing_deg = math.degrees(math.atan2(east_m, north_m))
            destination = Geodesic.WGS84.Direct(*origin_deg, bearing_deg, math.hypot(north_m, east_m))
            rows.append((destination["lon2"], destination["lat2"], -down_m))
        return np.array(rows)[:, : 3 if height_reference else 2]

    return SurfaceLocator(locate_points, height_reference)


@dataclass(frozen=True)
class _LocatedView:
    telemetry: Telemetry
    centre_xy: Floats
    """The image's centre, on the surface."""
    offset_ned_m: Floats
    """From the camera to that point."""
    axes_ned_m: Floats
    """The displacements for one surface unit in x and in y, as rows."""

    @classmethod
    def from_keyframe(cls, posed: SurfaceKeyframe) -> "_LocatedView | None":
        keyframe, telemetry = posed.keyframe, posed.keyframe.telemetry
        if not (telemetry and telemetry.has_fix and keyframe.range_m and keyframe.mm_per_px):
            return None
        if telemetry.yaw_deg is None or telemetry.pitch_deg is None:
            return None
        centre_px = (np.array(keyframe.size_wh) - 1) / 2
        focal_length_px = 1000 * keyframe.range_m / keyframe.mm_per_px
        # From homogeneous pixels to rays, with axes forward, right and down.
        to_ray = np.array([[0, 0, focal_length_px], [1, 0, -centre_px[0]], [0, 1, -centre_px[1]]])
        rotation = compute_rotation_matrix(telemetry.yaw_deg, telemetry.pitch_deg, telemetry.roll_deg or 0)
        centre_xy = transform_points(posed.matrix, centre_px)
        to_camera = to_ray @ np.linalg.inv(posed.matrix)
        to_ned = rotation @ to_camera * keyframe.range_m / (to_camera[0] @ (*centre_xy, 1))
        return cls(telemetry, centre_xy, to_ned @ (*centre_xy, 1), to_ned[:, :2].T)

    def locate_centre(self, origin_deg: tuple[float | None, float | None], reference: HeightReference | None) -> Floats:
        geodesic = Geodesic.WGS84.Inverse(*origin_deg, self.telemetry.latitude_deg, self.telemetry.longitude_deg)
        bearing, height_m = math.radians(geodesic["azi1"]), getattr(self.telemetry, f"{reference}_m", 0)
        camera_ned_m = geodesic["s12"] * math.cos(bearing), geodesic["s12"] * math.sin(bearing), -height_m
        return np.asarray(self.offset_ned_m + camera_ned_m)


def _fit_axes(centres_xy: Floats, positions_ned_m: Floats, view_axes_ned_m: Floats) -> Floats:
    """Fit one similarity transform to all views, so that GPS noise moves the surface without distorting its cracks."""
    m_per_unit = np.median(np.linalg.norm(view_axes_ned_m, axis=2))
    offsets_m = m_per_unit * (centres_xy - centres_xy.mean(axis=0))
    covariance = offsets_m.T @ (positions_ned_m - positions_ned_m.mean(axis=0)) / len(centres_xy)
    covariance += _AXIS_WEIGHT_M2 / len(centres_xy) * view_axes_ned_m.mean(axis=0) / m_per_unit
    left, singular_values, right = np.linalg.svd(covariance, full_matrices=False)
    scale = singular_values.sum() * len(centres_xy) / ((offsets_m**2).sum() + 2 * _AXIS_WEIGHT_M2)
    return np.asarray(m_per_unit * scale * left @ right)
