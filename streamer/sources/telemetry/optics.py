"""Reads a photo's focal length, lens calibration and projection from its tags."""

import math
import re
from dataclasses import replace

from PIL import ExifTags

from streamer.sources.telemetry.lens import LensModel
from streamer.sources.telemetry.tags import PhotoTags
from streamer.sources.telemetry.telemetry import Telemetry, TelemetryLogger

_BASE = ExifTags.Base
_FOCAL_PLANE_UNITS_MM = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_FILM_DIAGONAL_MM = math.hypot(36, 24)
_ASPECT_RATIO_TOLERANCE = 0.02
_CALIBRATION_TOLERANCE = 0.06
"""How far a calibrated focal length or principal point may be from its nominal value, as a fraction of that value."""
_MAX_SENSOR_ASPECT_RATIO = 2.5
_MAX_SIDE_PX = 10**6
_APPLE_PANORAMA = 6
"""A value of the EXIF tag `CustomRendered`."""
_EDITOR_PATTERN = re.compile(r"(?i)photo|lightroom|gimp|paint|view|darktable|capture one|acdsee|picasa|faststone")
"""Editors update the EXIF image size when they resize, but not the focal plane's resolution."""
_FISHEYE_MANUFACTURERS = ("GOPRO", "INSTA360", "ARASHI VISION")


def read_optics(tags: PhotoTags, size_wh: tuple[int, int], warn: TelemetryLogger) -> Telemetry:
    """Return the optical fields of `Telemetry` for the image as stored, which has the size `size_wh`."""
    if _is_panorama(tags, size_wh):
        return Telemetry(non_pinhole_projection="panorama")
    zoom = max(tags.get_exif_number(_BASE.DigitalZoomRatio), 1)
    is_cropped = not _have_same_aspect_ratio(tags.original_wh or size_wh, size_wh)
    is_cropped |= tags.get_xmp_text("HasCrop").lower() == "true"
    lens = _read_lens_model(tags, tags.original_wh or size_wh, warn) if zoom <= 1.01 else None
    if lens:
        is_cropped |= not _have_same_aspect_ratio(lens.size_wh, size_wh)
        lens = None if is_cropped else _fit_lens_to_image(lens, size_wh)
    if not lens and _is_fisheye(tags):
        return Telemetry(non_pinhole_projection="fisheye")
    if not (tags.get_exif_number(_BASE.FocalLengthIn35mmFilm) or tags.get_exif_number(_BASE.FocalLength)):
        return Telemetry(lens=lens, is_cropped=is_cropped)
    if is_cropped:
        warn("ignoring the focal length, because the photo was cropped after capture")
        return Telemetry(is_cropped=True)
    return replace(_read_focal_length(tags, zoom, warn), lens=lens)


def _is_panorama(tags: PhotoTags, size_wh: tuple[int, int]) -> bool:
    if projection := tags.get_xmp_text("ProjectionType").lower():
        return projection not in ("rectilinear", "perspective", "flat")
    return tags.get_exif_number(_BASE.CustomRendered) == _APPLE_PANORAMA or (
        bool(tags.manufacturer) and _compute_aspect_ratio(tags.original_wh or size_wh) > _MAX_SENSOR_ASPECT_RATIO
    )


def _is_fisheye(tags: PhotoTags) -> bool:
    descriptions = tags.get_xmp_text("Camera:ModelType"), tags.get_exif_text(_BASE.LensModel), tags.get_xmp_text("Lens")
    return "fisheye" in " ".join(descriptions).lower().replace("-", "") or tags.manufacturer.startswith(
        _FISHEYE_MANUFACTURERS
    )


def _compute_aspect_ratio(size_wh: tuple[int, int]) -> float:
    return max(size_wh) / min(size_wh)


def _have_same_aspect_ratio(first_wh: tuple[int, int], second_wh: tuple[int, int]) -> bool:
    return abs(_compute_aspect_ratio(first_wh) / _compute_aspect_ratio(second_wh) - 1) <= _ASPECT_RATIO_TOLERANCE


def _read_pixels_per_mm(tags: PhotoTags) -> float | None:
    unit_mm = _FOCAL_PLANE_UNITS_MM.get(round(tags.get_exif_number(_BASE.FocalPlaneResolutionUnit)) or 2)
    return (unit_mm and tags.get_exif_number(_BASE.FocalPlaneXResolution) / unit_mm) or None


def _read_focal_length(tags: PhotoTags, zoom: float, warn: TelemetryLogger) -> Telemetry:
    if zoom > 1.01 and not tags.manufacturer.startswith(("DJI", "HASSELBLAD", "AUTEL")):
        warn(f"ignoring the focal length: manufacturers differ on whether it includes the {zoom:.2f}× digital zoom")
        return Telemetry(digital_zoom=zoom)
    if equivalent_mm := tags.get_exif_number(_BASE.FocalLengthIn35mmFilm):
        return Telemetry(focal_length_35mm_mm=equivalent_mm * zoom, digital_zoom=zoom)
    if not (tags.original_wh and (pixels_per_mm := _read_pixels_per_mm(tags))):
        return Telemetry(digital_zoom=zoom)
    if _EDITOR_PATTERN.search(tags.get_exif_text(_BASE.Software) + tags.get_xmp_text("CreatorTool")):
        warn("ignoring the focal length: it has no 35 mm equivalent, and an editor may have resized the photo")
        return Telemetry(digital_zoom=zoom)
    half_extent = max(tags.original_wh) / pixels_per_mm / (2 * tags.get_exif_number(_BASE.FocalLength) * zoom)
    return Telemetry(field_of_view_deg=2 * math.degrees(math.atan(half_extent)), digital_zoom=zoom)


def _read_lens_model(tags: PhotoTags, original_wh: tuple[int, int], warn: TelemetryLogger) -> LensModel | None:
    """Return the calibration, with the size of the image that it was made for."""
    if tags.get_xmp_number("DewarpFlag"):  # The camera has already removed the distortion.
        return None
    lens = (
        _read_dji_model(tags, original_wh)
        or _read_skydio_model(tags, original_wh)
        or _read_pix4d_model(tags, original_wh)
    )
    if lens and lens.is_invertible:
        return lens
    if lens or tags.get_xmp_text("DewarpData"):
        warn("ignoring the lens calibration, because its values are incomplete or invalid")
    return None


def _read_dji_model(tags: PhotoTags, original_wh: tuple[int, int]) -> LensModel | None:
    """`DewarpData` is `date;fx,fy,cx,cy,k1,k2,p1,p2,k3`, where cx and cy are relative to the image's centre."""
    values = tags.get_xmp_numbers("DewarpData")
    if len(values) != 9 or not 1 < values[0] < 1e7:
        return None
    fx, fy, cx, cy, k1, k2, p1, p2, k3 = values
    width, height = (_compute_side_px(tags.get_xmp_number(f"CalibratedOpticalCenter{axis}") or 0) for axis in "XY")
    equivalent_mm = tags.get_exif_number(_BASE.FocalLengthIn35mmFilm)
    # A camera's other aspect ratios are central crops that keep one side of the sensor.
    if width == original_wh[0] or height == original_wh[1]:
        width, height = original_wh
    elif min(width, height) < 1:
        nominal_px = equivalent_mm * math.hypot(*original_wh) / _FILM_DIAGONAL_MM
        width, height = _infer_calibrated_size(original_wh, fx / nominal_px if nominal_px > 1 else 1)
    return LensModel(
        size_wh=(width, height),
        affine_px=(fx, 0, 0, fy),
        principal_point_xy=((width - 1) / 2 + cx, (height - 1) / 2 + cy),
        radial_coefficients=(k1, k2, k3),
        tangential_coefficients=(p1, p2),
    )


def _read_skydio_model(tags: PhotoTags, original_wh: tuple[int, int]) -> LensModel | None:
    """`DewarpData` is `k1,k2,k3`. The focal length and the optical centre are structures, in pixels."""
    fx, fy, cx, cy = (
        tags.get_xmp_number(f"Calibrated{name}.{axis}", f"Calibrated{name}{axis}")
        for name in ("FocalLength", "OpticalCenter")
        for axis in "XY"
    )
    coefficients = tags.get_xmp_numbers("DewarpData")
    if not (fx and fy and cx and cy) or (tags.get_xmp_text("DewarpData") and len(coefficients) != 3):
        return None
    return LensModel(
        size_wh=_infer_size_from_principal_point(original_wh, (cx + 0.5, cy + 0.5)),
        affine_px=(fx, 0, 0, fy),
        principal_point_xy=(cx, cy),
        radial_coefficients=coefficients,
    )


def _read_pix4d_model(tags: PhotoTags, original_wh: tuple[int, int]) -> LensModel | None:
    """The principal point and the focal length are in millimetres, and the fisheye's affine matrix is in pixels."""
    principal_point_mm, pixels_per_mm = tags.get_xmp_numbers("Camera:PrincipalPoint"), _read_pixels_per_mm(tags)
    if len(principal_point_mm) != 2 or not pixels_per_mm:
        return None
    cx, cy = (pixels_per_mm * coordinate for coordinate in principal_point_mm)
    size_wh = _infer_size_from_principal_point(original_wh, (cx, cy))
    if tags.get_xmp_text("Camera:ModelType").lower() == "fisheye":
        affine = tags.get_xmp_numbers("Camera:FisheyeAffineMatrix")
        polynomial = tags.get_xmp_numbers("Camera:FisheyePolynomial")
        if len(affine) != 4 or not 2 <= len(polynomial) <= 16:
            return None
        return LensModel(
            kind="fisheye",
            size_wh=size_wh,
            affine_px=affine,
            principal_point_xy=(cx - 0.5, cy - 0.5),
            radial_coefficients=polynomial,
        )
    focal_length = tags.get_xmp_number("Camera:PerspectiveFocalLength")
    has_distortion = bool(tags.get_xmp_text("Camera:PerspectiveDistortion"))
    coefficients = tags.get_xmp_numbers("Camera:PerspectiveDistortion") if has_distortion else (0.0,) * 5
    if not focal_length or len(coefficients) != 5:
        return None
    # Early MicaSense firmware writes pixels without a unit tag. No lens is longer than its sensor's size in pixels.
    is_in_mm = tags.get_xmp_text("Camera:PerspectiveFocalLengthUnits").lower() == "mm" or focal_length < min(cx, cy)
    focal_length_px = focal_length * pixels_per_mm if is_in_mm else focal_length
    return LensModel(
        size_wh=size_wh,
        affine_px=(focal_length_px, 0, 0, focal_length_px),
        principal_point_xy=(cx - 0.5, cy - 0.5),
        radial_coefficients=coefficients[:3],
        tangential_coefficients=coefficients[3:],
    )


def _compute_side_px(centre_px: float) -> int:
    return round(min(max(2 * centre_px, 0), _MAX_SIDE_PX))


def _infer_size_from_principal_point(original_wh: tuple[int, int], point_xy: tuple[float, float]) -> tuple[int, int]:
    """Return the calibrated image's size, given that the principal point is near its centre."""
    width, height = (max(_compute_side_px(coordinate), 1) for coordinate in point_xy)
    if (
        abs(_compute_aspect_ratio((width, height)) / _compute_aspect_ratio(original_wh) - 1)
        > 2 * _CALIBRATION_TOLERANCE
    ):
        return width, height  # The photo was cropped.
    long_px, short_px = sorted(_infer_calibrated_size(original_wh, (width + height) / sum(original_wh)), reverse=True)
    return (long_px, short_px) if width >= height else (short_px, long_px)


def _infer_calibrated_size(original_wh: tuple[int, int], scale: float) -> tuple[int, int]:
    """Return the landscape size. A `scale` far from 1 shows that an editor resized the photo and updated its tags."""
    scale = 1 if abs(scale - 1) <= _CALIBRATION_TOLERANCE else scale
    return max(round(scale * max(original_wh)), 1), max(round(scale * min(original_wh)), 1)


def _fit_lens_to_image(lens: LensModel, size_wh: tuple[int, int]) -> LensModel:
    width, height = lens.size_wh
    if (width - height) * (size_wh[0] - size_wh[1]) < 0:
        # An editor rotated the pixels in an unknown direction, so keep only the rotationally symmetric parameters.
        lens = replace(
            lens,
            size_wh=(height, width),
            affine_px=(lens.affine_px[3], 0, 0, lens.affine_px[0]),
            principal_point_xy=((height - 1) / 2, (width - 1) / 2),
            tangential_coefficients=(0, 0),
        )
    return lens.resize(size_wh)
