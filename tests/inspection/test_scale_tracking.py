"""A stated scale, range or lens describes the first frame, and follows the camera from there."""

import cv2
import numpy as np
import pytest

from streamer.config import SurveyConfig
from streamer.inspection.features import FrameFeatures
from streamer.inspection.inspector import Inspector
from streamer.inspection.search_planner import SearchScope
from streamer.sources.source import Frame, FrameBuffer
from streamer.sources.telemetry.telemetry import Telemetry
from streamer.synthetic.flight import SyntheticFlight
from streamer.synthetic.ground_truth import draw_cracks
from streamer.synthetic.surfaces import generate_concrete
from streamer.synthetic.survey import Pier, SurveyCamera
from streamer.synthetic.trajectories import CameraPose
from tests.inspection.inspector_harness import (
    SIZE_WH,
    InspectorHarness,
    generate_crack,
    generate_surface,
    render_oblique_view,
)

WALL = draw_cracks(generate_surface(), [generate_crack(690 + 380j, 720 + 520j, 10)])
OTHER_VIEW = generate_surface(SIZE_WH, seed=5)
STATED_SCALE = SurveyConfig(mm_per_px=0.5)
STATED_RANGE = SurveyConfig(range_m=1, field_of_view_deg=np.degrees(2 * np.arctan(0.16)))
"""This also gives 0.5 mm per pixel."""
ZOOMS = [1] * 3 + np.geomspace(1, 2, 12).tolist() + [2] * 8


def render_zoom(zooms, step_px=0):
    poses = [CameraPose(index, 700 + step_px * index + 450j, zoom) for index, zoom in enumerate(zooms)]
    flight = SyntheticFlight(WALL, SIZE_WH, poses)
    return [flight.render_frame(pose.index) for pose in poses]


def make_frames(images, telemetries=None):
    return [
        Frame(index, FrameBuffer(image), index / 10, telemetry=telemetries and telemetries[index])
        for index, image in enumerate(images)
    ]


def track_scales(survey, images, telemetries=None):
    inspector = Inspector("wall", survey)
    features = map(FrameFeatures.from_frame, make_frames(images, telemetries))
    return [inspector.estimate_motion(frame_features, SearchScope.FRAME).scale for frame_features in features]


def make_zoom_telemetries(zooms, **fields):
    return [Telemetry(focal_length_35mm_mm=112.5 * zoom, **fields) for zoom in zooms]


@pytest.mark.parametrize("survey", [STATED_SCALE, STATED_RANGE])
@pytest.mark.parametrize("step_px", [0, 20])
@pytest.mark.parametrize("zooms", [ZOOMS, [1 / zoom for zoom in ZOOMS], [1] * 4 + [2] * 8], ids=["in", "out", "step"])
def test_scale_follows_tracked_zoom(survey, step_px, zooms):
    scales = track_scales(survey, render_zoom(zooms, step_px))
    assert scales[-1].mm_per_px == pytest.approx(0.5 / zooms[-1], rel=0.02)
    assert scales[-1].relative_uncertainty < scales[0].relative_uncertainty + 0.03
    assert scales[-1].range_m == (survey.range_m and pytest.approx(1 / zooms[-1], rel=0.02))


@pytest.mark.parametrize(("first_zoom", "second_zoom"), [(1, 3), (1, 4.5), (4, 1)])
def test_scale_follows_abrupt_zoom_without_telemetry(first_zoom, second_zoom):
    scale = track_scales(STATED_SCALE, render_zoom([first_zoom] * 4 + [second_zoom] * 4))[-1]
    assert scale.mm_per_px == pytest.approx(0.5 * first_zoom / second_zoom, rel=0.03)


def test_width_in_millimetres_is_unchanged_by_zoom():
    harness = InspectorHarness(make_frames(render_zoom(ZOOMS)), STATED_SCALE).end_source()
    (event,) = harness.get_crack_events("end")
    assert event.width_mm == pytest.approx(5, rel=0.06)
    assert harness.frame_results[-1].scale.mm_per_px == pytest.approx(0.25, rel=0.02)


@pytest.mark.parametrize("survey", [STATED_SCALE, STATED_RANGE, SurveyConfig(range_m=1)])
@pytest.mark.parametrize("delay_frames", [-2, 0, 5])
def test_zoom_in_both_image_and_telemetry_is_counted_once(survey, delay_frames):
    telemetries = make_zoom_telemetries([ZOOMS[np.clip(index - delay_frames, 0, 22)] for index in range(23)])
    scale = track_scales(survey, render_zoom(ZOOMS), telemetries)[-1]
    assert (scale.mm_per_px, scale.range_m) == (pytest.approx(0.25, rel=0.02), survey.range_m)


def test_calibrated_lens_follows_optical_zoom_with_laser_range():
    survey = SurveyConfig(field_of_view_deg=STATED_RANGE.field_of_view_deg)
    scales = track_scales(survey, [OTHER_VIEW] * 3, make_zoom_telemetries([0.9, 1.08, 1.8], laser_range_m=1))
    assert [scale.mm_per_px for scale in scales] == pytest.approx([0.5, 0.5 / 1.2, 0.25])


@pytest.mark.parametrize("field_name", ["focal_length_35mm_mm", "digital_zoom"])
def test_telemetry_zoom_rescales_across_cut(field_name):
    telemetries = [Telemetry(**{field_name: value}) for value in [24] * 4 + [168] * 6]
    scales = track_scales(STATED_SCALE, render_zoom([1] * 4) + [OTHER_VIEW] * 6, telemetries)
    assert scales[-1].mm_per_px == pytest.approx(0.5 / 7)


def test_cut_ends_validity_only_after_change_of_scale(caplog):
    assert track_scales(STATED_SCALE, render_zoom([1] * 4) + [OTHER_VIEW] * 6)[-1].mm_per_px == 0.5
    assert track_scales(STATED_SCALE, render_zoom(ZOOMS) + [OTHER_VIEW] * 6)[-1] is None
    (message,) = caplog.messages
    assert "mm_per_px does not apply from frame" in message


@pytest.mark.parametrize("yaw_deg", [0, 15, -25])
def test_pan_at_constant_range_keeps_stated_scale_even_if_oblique(yaw_deg):
    images = [render_oblique_view(WALL, x + 450j, (0, yaw_deg, 0)) for x in range(700, 1700, 25)]
    scale = track_scales(STATED_SCALE, images)[-1]
    assert scale.mm_per_px == 0.5
    assert scale.relative_uncertainty < 0.05


@pytest.mark.parametrize("face_count", [360, 4])
@pytest.mark.parametrize("final_zoom", [1, 1.4])
def test_orbit_around_a_pier_changes_the_scale_only_by_its_zoom(face_count, final_zoom):
    pier = Pier(generate_concrete(np.random.default_rng(1), (2400, 600), 0.35).astype(np.uint8), face_count)
    images = []
    for index, zoom in enumerate(np.geomspace(1, final_zoom, 45)):
        view = pier.render_view(SurveyCamera(SIZE_WH, 700), 2 * index, 300)
        images.append(cv2.warpAffine(view, cv2.getRotationMatrix2D(np.divide(SIZE_WH, 2), 0, zoom), SIZE_WH))
    scale = track_scales(STATED_SCALE, images)[-1]
    assert scale.mm_per_px == pytest.approx(0.5 / final_zoom, rel=0.08)
    assert scale.relative_uncertainty < 0.15


def test_slow_approach_during_pan_is_inside_interval():
    zooms = np.geomspace(1, 0.94, 36)
    scale = track_scales(STATED_SCALE, render_zoom(zooms, 36))[-1]
    assert 0.5 / zooms[-1] == pytest.approx(scale.mm_per_px, rel=scale.relative_uncertainty)


@pytest.mark.parametrize("survey", [STATED_SCALE, STATED_RANGE])
@pytest.mark.parametrize("size_wh", [(320, 180), (426, 240), (1280, 720)])
def test_change_of_resolution_keeps_track_and_width(survey, size_wh):
    images = render_zoom([1] * 16, step_px=4)
    images[8:] = [cv2.resize(image, size_wh, interpolation=cv2.INTER_LINEAR) for image in images[8:]]
    harness = InspectorHarness(make_frames(images), survey).end_source()
    (event,) = harness.get_crack_events("end")
    assert (event.frames_seen, event.width_mm) == (16, pytest.approx(5, rel=0.08))
    assert harness.frame_results[-1].scale.mm_per_px == pytest.approx(0.5 * 640 / size_wh[0], rel=0.001)


@pytest.mark.parametrize("yaw_deg", [0, 3, 8, -8, 15])
@pytest.mark.parametrize("survey", [STATED_SCALE, SurveyConfig()], ids=["scale", "no-scale"])
def test_long_crack_has_its_true_size_in_a_pan_at_an_angle(yaw_deg, survey):
    cracks = [generate_crack(700 + 430j, 6500 + 470j, 6), generate_crack(6500 + 470j, 6800 + 470j, 12)]
    wall = draw_cracks(generate_surface((7800, 900)), cracks)
    images = [render_oblique_view(wall, x + 450j, (0, yaw_deg, 0)) for x in range(500, 7200, 40)]
    (event,) = InspectorHarness(make_frames(images), survey).end_source().get_crack_events("end")
    length_px, cosine = sum(np.abs(np.diff(crack.points)).sum() for crack in cracks), np.cos(np.radians(yaw_deg))
    assert event.length_px == pytest.approx(length_px * cosine**2, rel=0.04)
    assert (event.width_px, event.graded_width_px) == pytest.approx((6 * cosine, 12 * cosine), rel=0.1)
    assert event.length_mm == (survey.mm_per_px and pytest.approx(0.5 * event.length_px))


@pytest.mark.parametrize(("stated_mm", "warning_count"), [(24, 0), (28, 0), (70, 1)])
def test_stated_lens_is_overridden_with_one_warning(caplog, stated_mm, warning_count):
    survey = SurveyConfig(range_m=1, focal_length_35mm_mm=stated_mm)
    track_scales(survey, [OTHER_VIEW] * 3, [Telemetry(focal_length_35mm_mm=24)] * 3)
    assert ["ignoring the stated lens" in message for message in caplog.messages] == [True] * warning_count
