"""A crack gives one finding at any frame rate and camera speed, and a transient detection gives none."""

from dataclasses import replace
from datetime import datetime

import cv2
import numpy as np
import pytest

from streamer.config import SurveyConfig
from streamer.sources.source import Frame, FrameBuffer
from streamer.synthetic.flight import SyntheticFlight
from streamer.synthetic.ground_truth import draw_cracks
from streamer.synthetic.trajectories import CameraPose
from tests.inspection.inspector_harness import (
    SIZE_WH,
    InspectorHarness,
    detect_by_threshold,
    detect_with_high_confidence,
    generate_crack,
    generate_surface,
    render_oblique_view,
)

PLAIN_WALL = generate_surface((2600, 560))
CRACKS = [generate_crack(left + 160j, left + 30 + 400j, seed=left) for left in (760, 1400, 1850)]
WALL = draw_cracks(PLAIN_WALL, CRACKS)


def render_views(wall, centres_x, roll_step_deg=0, zoom_step=1):
    poses = [
        CameraPose(index, x + 280j, zoom_step ** (index % 2), roll_step_deg * (index % 2))
        for index, x in enumerate(centres_x)
    ]
    flight = SyntheticFlight(wall, SIZE_WH, poses)
    return [flight.render_frame(pose.index) for pose in poses]


def inspect_images(images, frame_rate, detect_cracks=detect_by_threshold):
    frames = (Frame(index, FrameBuffer(image), index / frame_rate) for index, image in enumerate(images))
    return InspectorHarness(frames, detect_cracks=detect_cracks).end_source()


def get_lengths_px(harness):
    return [event.length_px for event in harness.get_crack_events("end")]


@pytest.mark.parametrize("frame_rate", [0.2, 1, 30, 120])
@pytest.mark.parametrize("overlap", [0.5, 0.7, 0.9])
def test_each_crack_gives_one_finding(frame_rate, overlap):
    harness = inspect_images(render_views(WALL, range(320, 2281, round(640 * (1 - overlap)))), frame_rate)
    assert get_lengths_px(harness) == pytest.approx([crack.length_px for crack in CRACKS], rel=0.06)
    assert (harness.unconfirmed_track_count, harness.coverage_gaps) == (0, [])


@pytest.mark.parametrize("frame_rate", [0.2, 30])
def test_irregular_steps_with_roll_and_zoom_keep_tracks(frame_rate):
    centres_x = [320, 600, 620, 900, 1180, 1000, 1280, 1560, 1700, 1980, 2200]
    harness = inspect_images(render_views(WALL, centres_x, roll_step_deg=8, zoom_step=1.1), frame_rate)
    assert [event.end_reason for event in harness.get_crack_events("end")] == ["source_ended"] * 3


@pytest.mark.parametrize("frame_rate", [0.2, 30])
def test_long_crack_has_full_length_at_half_overlap(frame_rate):
    crack = generate_crack(100 + 280j, 2450 + 280j)
    harness = inspect_images(render_views(draw_cracks(PLAIN_WALL, [crack]), range(320, 2281, 320)), frame_rate)
    assert get_lengths_px(harness) == pytest.approx([crack.length_px], rel=0.06)


@pytest.mark.parametrize(
    ("detect_cracks", "expected_counts"), [(detect_with_high_confidence, (3, 0)), (detect_by_threshold, (1, 2))]
)
def test_crack_in_only_first_or_last_frame_needs_high_confidence(detect_cracks, expected_counts):
    harness = inspect_images(render_views(WALL, [900, 1180, 1460, 1750]), 1, detect_cracks)
    assert (len(harness.get_crack_events("end")), harness.unconfirmed_track_count) == expected_counts


@pytest.mark.parametrize("burst_length", [1, 2, 3, 4])
def test_crack_in_only_the_last_burst_of_an_overloaded_stream_is_confirmed(burst_length):
    indices = [30 * second + offset for second in range(3) for offset in range(burst_length)]
    images = render_views(draw_cracks(PLAIN_WALL, CRACKS[:1]), [220 + 5 * index for index in indices])
    frames = (Frame(index, FrameBuffer(image), index / 30) for index, image in zip(indices, images, strict=True))
    harness = InspectorHarness(frames, detect_cracks=detect_with_high_confidence).end_source()
    assert (len(harness.get_crack_events("end")), harness.unconfirmed_track_count) == (1, 0)


@pytest.mark.parametrize("frame_rate", [0.2, 1, 30, 120])
@pytest.mark.parametrize("step_px", [0, 300])
@pytest.mark.parametrize("transient_index", [2, 3])
def test_detection_that_another_view_contradicts_is_counted_as_unconfirmed(frame_rate, step_px, transient_index):
    centres_x = [1270 + step_px * offset for offset in range(-2, 3)]
    images = render_views(PLAIN_WALL, centres_x)
    images[transient_index] = render_views(draw_cracks(PLAIN_WALL, CRACKS[1:2]), centres_x)[transient_index]
    harness = inspect_images(images, frame_rate, detect_with_high_confidence)
    assert (harness.get_crack_events("end"), harness.unconfirmed_track_count) == ([], 1)


def test_detection_in_only_the_first_frame_is_not_confirmed_by_a_blurred_second_frame():
    images = render_views(WALL, [760]) + render_views(PLAIN_WALL, [760] * 13)
    images[1] = cv2.GaussianBlur(images[1], (0, 0), 6)
    assert inspect_images(images, 30, detect_with_high_confidence).get_crack_events("end") == []


@pytest.mark.parametrize("frame_rate", [30, 60, 120])
@pytest.mark.parametrize(("duration_s", "expected_count"), [(0.1, 0), (0.2, 1)])
def test_confirmation_time_is_equal_at_high_frame_rates(frame_rate, duration_s, expected_count):
    (plain,), (cracked,) = render_views(PLAIN_WALL, [760]), render_views(WALL, [760])
    images = [plain] * 3 + [cracked] * round(duration_s * frame_rate) + [plain] * 3
    assert len(inspect_images(images, frame_rate).get_crack_events("end")) == expected_count


@pytest.mark.parametrize(("frame_count", "expected_count"), [(1, 0), (2, 1), (4, 1)])
def test_short_hover_at_low_frame_rate_needs_two_detections(frame_count, expected_count):
    assert len(inspect_images(render_views(WALL, [760] * frame_count), 1).get_crack_events("end")) == expected_count


def test_blurred_frame_does_not_split_track_at_low_frame_rate():
    images = render_views(WALL, [760] * 7)
    images[3] = cv2.GaussianBlur(images[3], (0, 0), 30)
    assert [event.frames_seen for event in inspect_images(images, 0.2).get_crack_events("end")] == [6]


@pytest.mark.parametrize("frame_rate", [0.2, 30])
@pytest.mark.parametrize("angles_deg", [(0, 20, 0), (15, 0, 0)])
def test_oblique_view_at_half_overlap_gives_each_finding_once(frame_rate, angles_deg):
    images = [render_oblique_view(WALL, x + 280j, angles_deg) for x in range(600, 2300, 280)]
    harness = inspect_images(images, frame_rate)
    assert (len(harness.get_crack_events("end")), harness.unconfirmed_track_count) == (3, 0)


@pytest.mark.parametrize("frame_rate", [0.2, 30])
@pytest.mark.parametrize("step_px", [200, 320])
def test_cracks_on_textureless_wall_stay_separate(frame_rate, step_px):
    wall = draw_cracks(np.full_like(PLAIN_WALL, 160), CRACKS)
    harness = inspect_images(render_views(wall, range(320, 2281, step_px)), frame_rate, detect_with_high_confidence)
    assert get_lengths_px(harness) == pytest.approx([crack.length_px for crack in CRACKS], rel=0.06)


def test_detection_in_unaligned_frame_before_cut_is_counted_as_unconfirmed():
    images = render_views(PLAIN_WALL, [400] * 4) + render_views(WALL, [1400]) + render_views(PLAIN_WALL, [2200] * 9)
    harness = inspect_images(images, 30)
    assert (harness.get_crack_events("end"), harness.unconfirmed_track_count) == ([], 1)


def test_unrelated_frames_at_low_frame_rate_each_give_their_finding():
    images = render_views(WALL, [700, 2000, 1350])
    assert len(inspect_images(images, 0.5, detect_with_high_confidence).get_crack_events("end")) == 3


def test_pages_of_one_file_are_independent_photos():
    page = Frame(0, FrameBuffer(*render_views(WALL, [760])), is_photo=True, local_time=datetime(2024, 5, 6, 10))
    harness = InspectorHarness([page, replace(page, index=1)]).end_source()
    assert [event.best_frame_index for event in harness.get_crack_events("end")] == [0, 1]
    assert harness.frame_results[0].build_event("wall").captured_local == "2024-05-06T10:00:00"


@pytest.mark.parametrize(("bridged_frame_count", "expected_count"), [(1, 2), (4, 1)])
def test_one_frame_that_bridges_two_cracks_does_not_merge_them(bridged_frame_count, expected_count):
    def render_gap(gap_end_x):
        wall = PLAIN_WALL.copy()
        wall[278:283, 460:750] = wall[278:283, gap_end_x:1050] = 60
        return render_views(wall, [760])

    images = render_gap(900) * 8 + render_gap(750) * bridged_frame_count + render_gap(876) * 8
    frames = (Frame(index, FrameBuffer(image), index / 30) for index, image in enumerate(images))
    harness = InspectorHarness(frames, SurveyConfig(every_frame=True)).end_source()
    assert sum(not event.merged_into for event in harness.get_crack_events("end")) == expected_count
