"""Reads telemetry from a photo's EXIF and XMP tags."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from geographiclib.geodesic import Geodesic
from PIL import ExifTags

from streamer.sources.telemetry.attitude import compute_angles_deg, compute_rotation_matrix
from streamer.sources.telemetry.optics import read_optics
from streamer.sources.telemetry.tags import PhotoTags, parse_number
from streamer.sources.telemetry.telemetry import Telemetry, TelemetryLogger

_GPS = ExifTags.GPS
_AXES = ("Yaw", "Pitch", "Roll")
_ANGLE_NAMES = ("Gimbal{}Degree", "Camera{}Degree", "CameraOrientationNED.{}")
"""The XMP tag names of DJI and Autel, of Parrot, and of Skydio. All use the angle conventions of `Telemetry`."""
_PIX4D_MOUNT_ANGLES_DEG = (0.0, -90.0, 0.0)
"""Pix4D's angles are those of a platform whose camera points down, with the top of the image forward."""
_POSITION_TOLERANCE_M = 30.0


def read_photo_telemetry(tags: PhotoTags, stored_wh: tuple[int, int], warn: TelemetryLogger) -> Telemetry | None:
    """Return the telemetry of the image as stored, before rotation."""
    xmp_fix = _read_xmp_fix(tags)
    fix = _read_exif_fix(tags.gps, warn) or xmp_fix
    if fix and xmp_fix and (distance_m := _compute_distance_m(fix, xmp_fix)) > _POSITION_TOLERANCE_M:
        warn(f"the EXIF and XMP positions are {distance_m:.0f} m apart; using the EXIF position")
    optics, (original_width, original_height) = read_optics(tags, stored_wh, warn), tags.original_wh or stored_wh
    # After a crop or an editor's rotation, the angles no longer give the direction of a pixel.
    is_rotated = (original_width - original_height) * (stored_wh[0] - stored_wh[1]) < 0
    yaw, pitch, roll = (None, None, None) if is_rotated or optics.is_cropped else _read_angles_deg(tags)
    absolute_altitude_m = tags.get_xmp_number("AbsoluteAltitude")
    return replace(
        optics,
        latitude_deg=fix and fix[0],
        longitude_deg=fix and fix[1],
        relative_altitude_m=tags.get_xmp_number("RelativeAltitude"),
        absolute_altitude_m=_read_exif_altitude_m(tags.gps) if absolute_altitude_m is None else absolute_altitude_m,
        yaw_deg=yaw,
        pitch_deg=pitch,
        roll_deg=roll,
        laser_range_m=_read_laser_range_m(tags, xmp_fix or fix, warn),
    ).drop_invalid_values()


def _read_angles_deg(tags: PhotoTags) -> tuple[float | None, float | None, float | None]:
    """Return the camera's (yaw, pitch, roll)."""

    def read_rotation(name: str) -> list[float]:
        """Return three angles, or none unless yaw and pitch are valid."""
        yaw, pitch, roll = (tags.get_xmp_number(name.format(axis)) for axis in _AXES)
        return [] if yaw is None or pitch is None else [yaw, pitch, roll or 0]

    yaw, pitch, roll = (tags.get_xmp_number(*(name.format(axis) for name in _ANGLE_NAMES)) for axis in _AXES)
    if yaw is not None or pitch is not None:
        gimbal = Telemetry(yaw_deg=yaw, pitch_deg=pitch, roll_deg=roll).drop_placeholder_angles()
        return gimbal.yaw_deg, gimbal.pitch_deg, gimbal.roll_deg
    # Teal writes the camera's angles relative to the platform.
    if (platform := read_rotation("Platform{}")) and (mount := read_rotation("Camera{}")) and any(platform + mount):
        return compute_angles_deg(compute_rotation_matrix(*platform) @ compute_rotation_matrix(*mount))
    if any(platform := read_rotation("Camera:{}")):
        return compute_angles_deg(
            compute_rotation_matrix(*platform) @ compute_rotation_matrix(*_PIX4D_MOUNT_ANGLES_DEG)
        )
    return None, None, None


def _validate_fix(latitude: float | None, longitude: float | None) -> tuple[float, float] | None:
    if (
        latitude is None
        or longitude is None
        or not Telemetry(latitude_deg=latitude, longitude_deg=longitude).drop_invalid_values()
    ):
        return None
    return latitude, longitude


def _parse_degrees(parts: Any, hemisphere: Any, hemisphere_letters: str) -> float | None:
    """Convert degrees, minutes and seconds to signed degrees. `hemisphere_letters` is "NS" or "EW", positive first."""
    numbers = [parse_number(part) for part in (parts if isinstance(parts, tuple | list) else [parts])]
    letter = str(hemisphere).strip("\x00 ")[:1].upper()
    if (
        not isinstance(hemisphere, str)
        or not letter
        or letter not in hemisphere_letters
        or not numbers
        or numbers[0] is None
    ):
        return None
    # Some writers put the fraction in the minutes, and 0/0 in the seconds.
    degrees = sum(abs(number or 0) / 60.0**index for index, number in enumerate(numbers[:3]))
    return degrees if letter == hemisphere_letters[0] else -degrees


def _read_exif_fix(gps: Mapping[int, Any], warn: TelemetryLogger) -> tuple[float, float] | None:
    if str(gps.get(_GPS.GPSStatus)).startswith("V"):  # Void: the receiver had no fix, so the coordinates are stale.
        return None
    latitude = _parse_degrees(gps.get(_GPS.GPSLatitude), gps.get(_GPS.GPSLatitudeRef), "NS")
    longitude = _parse_degrees(gps.get(_GPS.GPSLongitude), gps.get(_GPS.GPSLongitudeRef), "EW")
    fix = _validate_fix(latitude, longitude)
    if not fix and any(_parse_degrees(gps.get(tag), "N", "NS") for tag in (_GPS.GPSLatitude, _GPS.GPSLongitude)):
        warn("the EXIF position is out of range, or lacks a coordinate or a hemisphere")
    return fix


def _read_exif_altitude_m(gps: Mapping[int, Any]) -> float | None:
    altitude_m = parse_number(gps.get(_GPS.GPSAltitude))
    return -abs(altitude_m) if altitude_m and gps.get(_GPS.GPSAltitudeRef) in (1, b"\x01") else altitude_m


def _read_xmp_fix(tags: PhotoTags) -> tuple[float, float] | None:
    def read_coordinate(hemisphere_letters: str, *names: str) -> float | None:
        # The standard XMP format is 46,50.566N. Drones write a signed decimal.
        if match := re.fullmatch(r"([\d.,]+)([NSEW])", tags.xmp.get(names[0], "")):
            return _parse_degrees(match[1].split(","), match[2], hemisphere_letters)
        return tags.get_xmp_number(*names)

    if tags.xmp.get("gpsstatus", "").lower() in ("invalid", "v"):
        return None
    return _validate_fix(
        read_coordinate("NS", "gpslatitude", "latitude"),
        read_coordinate("EW", "gpslongitude", "gpslongtitude", "longitude"),
    )


def _compute_distance_m(first_fix: tuple[float, float], second_fix: tuple[float, float]) -> float:
    return float(Geodesic.WGS84.Inverse(*first_fix, *second_fix)["s12"])


def _read_laser_range_m(tags: PhotoTags, fix: tuple[float, float] | None, warn: TelemetryLogger) -> float | None:
    range_m = tags.get_xmp_number("LRFTargetDistance")
    if not range_m or tags.xmp.get("lrfstatus", "normal").lower() != "normal":
        return None
    target = _validate_fix(tags.get_xmp_number("LRFTargetLat"), tags.get_xmp_number("LRFTargetLon"))
    if fix and target and (target_distance_m := _compute_distance_m(fix, target)) > range_m + _POSITION_TOLERANCE_M:
        warn(f"ignoring the laser range of {range_m} m, because the laser's target is {target_distance_m:.0f} m away")
        return None
    return range_m
