"""Determines a frame's field of view, and its uncertainty, from the survey and the telemetry."""

import math
from dataclasses import dataclass, replace
from typing import Self

from streamer.config import SurveyConfig
from streamer.sources.telemetry.telemetry import Telemetry

_FILM_WIDTH_MM = 36.0
_FILM_DIAGONAL_MM = math.hypot(36, 24)

_CALIBRATED_UNCERTAINTY = 0.02
_NOMINAL_UNCERTAINTY = 0.05
"""Manufacturers round equivalent focal lengths, and a 16:9 image may span 34.6 to 37.7 mm of the equivalent film."""
_VIDEO_CROP_UNCERTAINTY = 1 / 3
"""A focal length describes the whole sensor. Video modes crop it by an unrecorded factor of up to about 1.5."""

# Outside these ratios of the stated extent to the telemetry's, a stated value describes another lens or optical zoom.
_FOCAL_LENGTH_RATIO_RANGE = 1 / 1.6, 1.1
_PHOTO_FIELD_OF_VIEW_RATIO_RANGE, _VIDEO_FIELD_OF_VIEW_RATIO_RANGE = (1 / 1.6, 1.5), (0.0, 1.5)
_MIN_EQUIVALENT_FOCAL_LENGTH_MM = 12
"""A shorter focal length in the telemetry may be a physical one, so it never overrides a stated value."""


@dataclass(frozen=True)
class FieldOfView:
    extent_per_range: float
    """The metres that the image's longer side covers at a range of 1 m."""
    relative_uncertainty: float
    overrides_survey: bool = False
    """True if it is the telemetry's, although the survey states a lens."""

    @classmethod
    def from_angle(cls, angle_deg: float, relative_uncertainty: float, zoom: float = 1) -> Self:
        return cls(2 * math.tan(math.radians(angle_deg) / 2) / zoom, relative_uncertainty)

    @classmethod
    def from_focal_length(cls, focal_length_35mm_mm: float, size_wh: tuple[int, int], *, is_photo: bool) -> Self:
        """Equivalence is defined by the diagonal. An image wider than 3:2 is a full-width crop of a squarer sensor."""
        film_extent_mm = min(_FILM_DIAGONAL_MM * max(size_wh) / math.hypot(*size_wh), _FILM_WIDTH_MM)
        return cls(film_extent_mm / focal_length_35mm_mm, _NOMINAL_UNCERTAINTY if is_photo else _VIDEO_CROP_UNCERTAINTY)

    @property
    def angle_deg(self) -> float:
        return math.degrees(2 * math.atan(self.extent_per_range / 2))


def estimate_field_of_view(
    survey: SurveyConfig, telemetry: Telemetry, size_wh: tuple[int, int], *, is_photo: bool
) -> FieldOfView | None:
    """Return the stated field of view, unless there is none or the telemetry shows another lens or optical zoom."""
    if telemetry.is_cropped:
        return None
    recorded = read_recorded_field_of_view(telemetry, size_wh, is_photo=is_photo)
    digital_zoom = telemetry.digital_zoom or 1
    if survey.field_of_view_deg is not None:
        stated = FieldOfView.from_angle(survey.field_of_view_deg, _CALIBRATED_UNCERTAINTY, digital_zoom)
        min_ratio, max_ratio = _PHOTO_FIELD_OF_VIEW_RATIO_RANGE if is_photo else _VIDEO_FIELD_OF_VIEW_RATIO_RANGE
    elif survey.focal_length_35mm_mm is not None:
        stated = FieldOfView.from_focal_length(survey.focal_length_35mm_mm * digital_zoom, size_wh, is_photo=is_photo)
        min_ratio, max_ratio = _FOCAL_LENGTH_RATIO_RANGE
    else:
        return recorded
    if recorded is None or recorded.extent_per_range * digital_zoom > _FILM_WIDTH_MM / _MIN_EQUIVALENT_FOCAL_LENGTH_MM:
        return stated
    is_same_lens = min_ratio <= stated.extent_per_range / recorded.extent_per_range <= max_ratio
    return stated if is_same_lens else replace(recorded, overrides_survey=True)


def read_recorded_field_of_view(
    telemetry: Telemetry, size_wh: tuple[int, int], *, is_photo: bool
) -> FieldOfView | None:
    if lens := telemetry.lens:
        return FieldOfView(max(lens.size_wh) / lens.focal_length_px, _CALIBRATED_UNCERTAINTY)
    if telemetry.field_of_view_deg is not None:
        return FieldOfView.from_angle(telemetry.field_of_view_deg, _NOMINAL_UNCERTAINTY)
    if telemetry.focal_length_35mm_mm is not None:
        return FieldOfView.from_focal_length(telemetry.focal_length_35mm_mm, size_wh, is_photo=is_photo)
    return None
