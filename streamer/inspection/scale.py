"""Estimates the ground sample distance: the millimetres of surface that one pixel covers."""

import math
from dataclasses import dataclass

import numpy as np

from streamer.config import SurveyConfig
from streamer.events import ScaleSource
from streamer.inspection.field_of_view import estimate_field_of_view
from streamer.inspection.geometry import Points, convert_to_points
from streamer.sources.telemetry.lens import LensModel
from streamer.sources.telemetry.raster_georeference import RasterGeoreference
from streamer.sources.telemetry.telemetry import Telemetry

_CONFIGURED_SCALE_UNCERTAINTY = 0.02
_GEOREFERENCE_UNCERTAINTY = 0.02
"""A file does not state its accuracy. This covers a survey without control points, and a surface that slopes by 11°."""
_MAX_SQUARE_PIXEL_ERROR = 1e-4
_CONFIGURED_RANGE_UNCERTAINTY = 0.10
_LASER_UNCERTAINTY_M, _LASER_RELATIVE_UNCERTAINTY = 0.2, 0.0015
_LENS_MARGIN_RATIO = 1.01
"""Enlarges a point's radius before it is tested against the lens model's limit, at which the scale diverges."""


@dataclass(frozen=True)
class PixelScale:
    """The scale of a flat surface perpendicular to the optical axis."""

    mm_per_px: float
    """With a `lens`, this applies only at the principal point."""
    relative_uncertainty: float
    """The half-width of the interval that should contain the true scale, as a fraction of `mm_per_px`."""
    source: ScaleSource
    range_m: float | None = None
    lens: LensModel | None = None
    pixel_axes: tuple[tuple[float, float], tuple[float, float]] | None = None
    """For pixels that are not square, their x and y sides in units of `mm_per_px`. They span an area of 1."""

    def project_to_surface_mm(self, points: Points) -> Points:
        """Map pixel coordinates of the frame to millimetres on the surface.

        The origin is the optical axis if there is a `lens`, and otherwise pixel (0, 0). Points for which `is_valid_at`
        is false may be left distorted.
        """
        if self.pixel_axes:
            x_axis, y_axis = (complex(*axis) for axis in self.pixel_axes)
            return np.asarray((points.real * x_axis + points.imag * y_axis) * self.mm_per_px)
        if not (lens := self.lens):
            return points * self.mm_per_px
        undistorted_px = _undistort_points(lens, points) * lens.focal_length_px
        distorted_px = points - complex(*lens.principal_point_xy)
        return np.where(np.isnan(undistorted_px), distorted_px, undistorted_px) * self.mm_per_px

    def is_valid_at(self, points: Points) -> bool:
        """Return False if any of `points` is outside the region in which the lens model has an inverse."""
        if not (lens := self.lens):
            return True
        centre = complex(*lens.principal_point_xy)
        return not np.isnan(_undistort_points(lens, centre + _LENS_MARGIN_RATIO * (points - centre))).any()


def estimate_scale(
    survey: SurveyConfig, telemetry: Telemetry | None, size_wh: tuple[int, int], *, is_photo: bool = False
) -> PixelScale | None:
    """Return the scale of a photo or of a video's first frame, or None if unknown. Altitude is never a range."""
    telemetry = telemetry or Telemetry()
    if telemetry.non_pinhole_projection:
        return None
    configured_uncertainty = survey.relative_uncertainty
    uncertainty = _CONFIGURED_SCALE_UNCERTAINTY if configured_uncertainty is None else configured_uncertainty
    if georeference := telemetry.georeference:  # A rectified image has no range or lens.
        scale = compute_georeferenced_scale(georeference)
        if survey.mm_per_px is None:
            return scale
        return PixelScale(survey.mm_per_px, uncertainty, "mm_per_px", pixel_axes=scale.pixel_axes if scale else None)
    if survey.mm_per_px is not None:
        return PixelScale(survey.mm_per_px, uncertainty, "mm_per_px", telemetry.laser_range_m, telemetry.lens)
    source: ScaleSource
    if (range_m := survey.range_m) is not None:
        source = "stated_range"
        uncertainty = _CONFIGURED_RANGE_UNCERTAINTY if configured_uncertainty is None else configured_uncertainty
    elif (range_m := telemetry.laser_range_m) is not None:
        source, uncertainty = "laser_range", _LASER_UNCERTAINTY_M / range_m + _LASER_RELATIVE_UNCERTAINTY
    else:
        return None
    if not (field_of_view := estimate_field_of_view(survey, telemetry, size_wh, is_photo=is_photo)):
        return None
    mm_per_px = 1000 * range_m * field_of_view.extent_per_range / max(size_wh)
    uncertainty = math.hypot(uncertainty, field_of_view.relative_uncertainty)
    return PixelScale(mm_per_px, uncertainty, source, range_m, telemetry.lens)


def compute_georeferenced_scale(georeference: RasterGeoreference) -> PixelScale | None:
    """Return None if the units are unknown. For pixels that are not square, `mm_per_px` is the geometric mean."""
    if not georeference.pixel_axes_mm:
        return None
    x_axis_mm, y_axis_mm = (complex(*axis) for axis in georeference.pixel_axes_mm)
    # The axes are rotated and mirrored to match the image's, which changes no length.
    x_side_mm, y_side_mm = abs(x_axis_mm), y_axis_mm / x_axis_mm * abs(x_axis_mm)
    mm_per_px = math.sqrt(x_side_mm * abs(y_side_mm.imag))
    axes = (x_side_mm / mm_per_px, 0.0), (y_side_mm.real / mm_per_px, abs(y_side_mm.imag) / mm_per_px)
    is_square = np.allclose(axes, np.eye(2), atol=_MAX_SQUARE_PIXEL_ERROR)
    return PixelScale(mm_per_px, _GEOREFERENCE_UNCERTAINTY, "mm_per_px", pixel_axes=None if is_square else axes)


def _undistort_points(lens: LensModel, points: Points) -> Points:
    points_xy = np.stack([points.real, points.imag], axis=-1)
    return convert_to_points(lens.undistort_points(points_xy)).reshape(points.shape)
