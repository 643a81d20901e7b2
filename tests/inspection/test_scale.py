import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.config import SurveyConfig
from streamer.inspection.scale import estimate_scale
from streamer.sources.telemetry.lens import LensModel
from streamer.sources.telemetry.telemetry import Telemetry

UHD = (3840, 2160)
WIDE_LENS = Telemetry(focal_length_35mm_mm=24)


@pytest.mark.parametrize(
    ("survey_options", "telemetry", "mm_per_px", "source", "range_m"),
    [
        ({"mm_per_px": 0.5}, None, 0.5, "mm_per_px", None),
        ({"mm_per_px": 0.5}, Telemetry(focal_length_35mm_mm=24, laser_range_m=9), 0.5, "mm_per_px", 9),
        ({"range_m": 1, "focal_length_35mm_mm": 24}, None, 0.39, "stated_range", 1),
        ({"range_m": 3}, WIDE_LENS, 1.17, "stated_range", 3),
        ({"range_m": 3}, Telemetry(focal_length_35mm_mm=72, digital_zoom=3), 0.39, "stated_range", 3),
        (
            {"range_m": 3, "focal_length_35mm_mm": 24},
            Telemetry(focal_length_35mm_mm=60, digital_zoom=3, laser_range_m=9),
            0.39,
            "stated_range",
            3,
        ),
        ({}, Telemetry(field_of_view_deg=90, laser_range_m=3.84), 2, "laser_range", 3.84),
        ({"focal_length_35mm_mm": 24}, Telemetry(laser_range_m=3), 1.17, "laser_range", 3),
        ({"range_m": 3.84, "field_of_view_deg": 90}, WIDE_LENS, 2, "stated_range", 3.84),
        ({"range_m": 3.84, "field_of_view_deg": 90}, Telemetry(digital_zoom=2), 1, "stated_range", 3.84),
    ],
)
def test_scale_has_expected_value_source_and_range(survey_options, telemetry, mm_per_px, source, range_m):
    scale = estimate_scale(SurveyConfig(**survey_options), telemetry, UHD)
    assert (scale.mm_per_px, scale.source, scale.range_m) == (pytest.approx(mm_per_px, abs=0.005), source, range_m)


@pytest.mark.parametrize(
    ("survey_options", "telemetry"),
    [
        ({}, None),
        ({"range_m": 3}, None),
        ({"focal_length_35mm_mm": 24}, None),
        ({}, Telemetry(laser_range_m=3)),
        ({}, Telemetry(focal_length_35mm_mm=24, relative_altitude_m=5, absolute_altitude_m=5, pitch_deg=-90)),
    ],
)
def test_scale_is_none_without_both_range_and_lens(survey_options, telemetry):
    assert estimate_scale(SurveyConfig(**survey_options), telemetry, UHD) is None


@pytest.mark.parametrize(
    ("sensor_mm", "focal_length_mm", "size_wh"),
    [
        ((17.3, 13.0), 12.29, (5280, 3956)),
        ((17.3, 13.0), 12.29, (3840, 2160)),
        ((13.2, 8.8), 8.8, (5472, 3648)),
        ((13.2, 8.8), 8.8, (4096, 2160)),
        ((7.68, 6.144), 13.5, (640, 512)),
    ],
)
def test_interval_contains_scale_of_real_sensor_at_full_width(sensor_mm, focal_length_mm, size_wh):
    equivalent_mm = round(focal_length_mm * math.hypot(36, 24) / math.hypot(*sensor_mm))
    survey = SurveyConfig(range_m=2, focal_length_35mm_mm=equivalent_mm, relative_uncertainty=0)
    scale = estimate_scale(survey, None, size_wh, is_photo=True)
    true_mm_per_px = 2000 * sensor_mm[0] / focal_length_mm / size_wh[0]
    assert true_mm_per_px == pytest.approx(scale.mm_per_px, rel=scale.relative_uncertainty)


@given(st.integers(16, 9000), st.integers(16, 9000), st.floats(0.5, 50))
def test_scale_is_invariant_to_rotation_and_inverse_to_resolution(width, height, range_m):
    def estimate_mm_per_px(*size_wh):
        return estimate_scale(SurveyConfig(range_m=range_m), WIDE_LENS, size_wh).mm_per_px

    assert estimate_mm_per_px(width, height) == pytest.approx(estimate_mm_per_px(height, width))
    assert estimate_mm_per_px(width, height) == pytest.approx(2 * estimate_mm_per_px(2 * width, 2 * height))


def test_uncertainty_depends_on_scale_source():
    def get_uncertainty(laser_range_m=None, **survey_options):
        telemetry = Telemetry(focal_length_35mm_mm=24, laser_range_m=laser_range_m)
        return estimate_scale(SurveyConfig(**survey_options), telemetry, UHD, is_photo=True).relative_uncertainty

    assert get_uncertainty(mm_per_px=1, relative_uncertainty=0) == 0
    assert 0 < get_uncertainty(mm_per_px=1) < get_uncertainty(30) < get_uncertainty(3) < get_uncertainty(range_m=3)
    assert get_uncertainty(range_m=3, relative_uncertainty=0.12) == pytest.approx(0.13)


@pytest.mark.parametrize("calibrated_focal_length_mm", [22.4, 25.4, 28.3, 31.6, 33.2, 35.9])
def test_video_interval_contains_scale_of_cropped_sensor(calibrated_focal_length_mm):
    scale = estimate_scale(SurveyConfig(range_m=3, relative_uncertainty=0), WIDE_LENS, UHD)
    true_mm_per_px = 3000 * 36 / calibrated_focal_length_mm / UHD[0]
    assert true_mm_per_px == pytest.approx(scale.mm_per_px, rel=scale.relative_uncertainty)


def test_calibrated_field_of_view_has_narrow_interval_in_video():
    survey = SurveyConfig(range_m=3, field_of_view_deg=65, relative_uncertainty=0)
    assert estimate_scale(survey, WIDE_LENS, UHD).relative_uncertainty == 0.02


@pytest.mark.parametrize(
    ("stated_mm", "recorded_mm", "digital_zoom", "expected_mm"),
    [
        pytest.param(24, 643.3, 4, 643.3, id="telephoto camera with digital zoom"),
        pytest.param(24, 48, 1, 48, id="optical zoom"),
        pytest.param(70, 24, 1, 24, id="wide camera"),
        pytest.param(28.3, 24, 1, 28.3, id="stated sensor crop"),
        pytest.param(24, 4.5, 1, 24, id="physical focal length in the telemetry"),
    ],
)
def test_telemetry_overrides_focal_length_of_another_lens(stated_mm, recorded_mm, digital_zoom, expected_mm):
    telemetry = Telemetry(focal_length_35mm_mm=recorded_mm, digital_zoom=digital_zoom)
    scale = estimate_scale(SurveyConfig(range_m=2, focal_length_35mm_mm=stated_mm), telemetry, UHD)
    assert scale.mm_per_px == pytest.approx(2000 * 36 / expected_mm / UHD[0])


@pytest.mark.parametrize(("stated_deg", "expected_deg"), [(28, 71.6), (60, 60), (120, 71.6)])
def test_photo_tags_override_field_of_view_of_another_lens(stated_deg, expected_deg):
    survey, telemetry = SurveyConfig(range_m=2, field_of_view_deg=stated_deg), Telemetry(focal_length_35mm_mm=24)
    scale = estimate_scale(survey, telemetry, (4000, 3000), is_photo=True)
    assert scale.mm_per_px == pytest.approx(np.tan(np.radians(expected_deg / 2)), rel=0.01)


def test_cropped_photo_gets_no_scale_from_a_stated_lens():
    survey, telemetry = SurveyConfig(range_m=2, focal_length_35mm_mm=24), Telemetry(is_cropped=True)
    assert estimate_scale(survey, telemetry, UHD, is_photo=True) is None
    assert estimate_scale(SurveyConfig(mm_per_px=0.5), telemetry, UHD, is_photo=True).mm_per_px == 0.5


@pytest.mark.parametrize("projection", ["panorama", "fisheye"])
@pytest.mark.parametrize("survey_options", [{}, {"mm_per_px": 1}, {"range_m": 2, "field_of_view_deg": 80}])
def test_non_pinhole_projection_has_no_scale(projection, survey_options):
    telemetry = Telemetry(focal_length_35mm_mm=24, laser_range_m=3, non_pinhole_projection=projection)
    assert estimate_scale(SurveyConfig(**survey_options), telemetry, UHD) is None


def estimate_barrel_scale(survey):
    lens = LensModel(
        size_wh=(1400, 900), affine_px=(900, 0, 0, 900), principal_point_xy=(690, 455), radial_coefficients=(-0.25,)
    )
    return estimate_scale(survey, Telemetry(lens=lens, laser_range_m=2.7), lens.size_wh, is_photo=True)


@given(st.complex_numbers(max_magnitude=2400), st.sampled_from([SurveyConfig(), SurveyConfig(mm_per_px=3)]))
def test_projection_inverts_barrel_distortion(surface_mm, survey):
    ray = surface_mm / 2700
    points = np.array([690 + 455j + 900 * ray * (1 - 0.25 * abs(ray) ** 2)])
    scale = estimate_barrel_scale(survey)
    assert scale.is_valid_at(points)
    assert scale.project_to_surface_mm(points) == pytest.approx([surface_mm], abs=0.1)


def test_scale_is_invalid_but_finite_beyond_limit_of_lens_model():
    scale, corner = estimate_barrel_scale(SurveyConfig()), np.array([0j])
    assert not scale.is_valid_at(corner)
    assert np.isfinite(scale.project_to_surface_mm(corner)).all()
