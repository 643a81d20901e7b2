"""Computes the WGS 84 positions of the camera and of cracks in its image."""

import math

import numpy as np
from geographiclib.geodesic import Geodesic

from streamer.events import Position
from streamer.inspection.geometry import compute_image_centre
from streamer.inspection.scale import PixelScale
from streamer.sources.telemetry.attitude import compute_rotation_matrix
from streamer.sources.telemetry.raster_georeference import RasterGeoreference
from streamer.sources.telemetry.telemetry import Telemetry


def get_camera_position(telemetry: Telemetry | None) -> Position | None:
    if telemetry is None or telemetry.latitude_deg is None or telemetry.longitude_deg is None:
        return None
    return Position(
        latitude_deg=round(telemetry.latitude_deg, 8),
        longitude_deg=round(telemetry.longitude_deg, 8),
        relative_altitude_m=_offset_altitude(telemetry.relative_altitude_m, 0),
        absolute_altitude_m=_offset_altitude(telemetry.absolute_altitude_m, 0),
        of="camera",
    )


def compute_crack_position(
    telemetry: Telemetry | None, scale: PixelScale | None, point_xy: tuple[float, float], size_wh: tuple[int, int]
) -> Position | None:
    """Return the position of `point_xy` on a surface perpendicular to the optical axis.

    If the range, yaw or pitch is unknown, return the camera's position instead.
    """
    if telemetry and telemetry.georeference:
        return _locate_in_raster(telemetry.georeference, point_xy)
    camera = get_camera_position(telemetry)
    if telemetry is None or camera is None or scale is None or scale.range_m is None:
        return camera
    if telemetry.yaw_deg is None or telemetry.pitch_deg is None:
        return camera
    optical_centre = complex(*scale.lens.principal_point_xy) if scale.lens else compute_image_centre(size_wh)
    offset_m = np.diff(scale.project_to_surface_mm(np.array([optical_centre, complex(*point_xy)]))).item() / 1000
    rotation = compute_rotation_matrix(telemetry.yaw_deg, telemetry.pitch_deg, telemetry.roll_deg or 0)
    north_m, east_m, down_m = (rotation @ (scale.range_m, offset_m.real, offset_m.imag)).tolist()
    bearing_deg, distance_m = math.degrees(math.atan2(east_m, north_m)), math.hypot(north_m, east_m)
    destination = Geodesic.WGS84.Direct(camera.latitude_deg, camera.longitude_deg, bearing_deg, distance_m)
    return Position(
        latitude_deg=round(destination["lat2"], 8),
        longitude_deg=round(destination["lon2"], 8),
        relative_altitude_m=_offset_altitude(camera.relative_altitude_m, down_m),
        absolute_altitude_m=_offset_altitude(camera.absolute_altitude_m, down_m),
        of="crack",
    )


def _locate_in_raster(georeference: RasterGeoreference, point_xy: tuple[float, float]) -> Position | None:
    if (coordinates_deg := georeference.locate_points(np.array([point_xy]))) is None:
        return None
    longitude_deg, latitude_deg = coordinates_deg[0].round(8).tolist()
    return Position(
        latitude_deg=latitude_deg,
        longitude_deg=longitude_deg,
        relative_altitude_m=None,
        absolute_altitude_m=None,
        of="crack",
    )


def _offset_altitude(altitude_m: float | None, down_m: float) -> float | None:
    return None if altitude_m is None else round(altitude_m - down_m, 3)
