"""Outlying time stamps neither split tracks nor count as missing video."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from streamer.inspection.clock import MediaClock
from streamer.inspection.coverage import CoverageTracker
from streamer.sources.source import Frame, FrameBuffer
from streamer.synthetic.ground_truth import draw_cracks
from tests.inspection.inspector_harness import InspectorHarness, generate_crack, generate_surface

WALL = draw_cracks(generate_surface((900, 360)), [generate_crack(450 + 60j, 470 + 300j)])
EMPTY_BUFFER = FrameBuffer(np.zeros((1, 1), np.uint8))
ERRORS_S = [-95_000, -70, -3, -0.4, 0.4, 3, 70, 37_600]


def find_missing_frames(timestamps_s):
    clock, coverage, events = MediaClock(), CoverageTracker("wall"), []
    for index, pts_s in enumerate(timestamps_s):
        frame = Frame(index, EMPTY_BUFFER, pts_s)
        events += coverage.add_frame(frame, [], clock.advance_to_frame(frame), is_pts_contradicted=False)
    events += coverage.handle_end(failed=False)
    return [(event.from_frame_index, event.to_frame_index, event.frames) for event in events]


@pytest.mark.parametrize("error_s", [-37_600, -2, 0.6, 2, 37_600])
@pytest.mark.parametrize("outlier_indices", [[0], [1], [0, 1, 2], [12], [12, 13, 14], [9, 12, 15], [22, 23]])
def test_outliers_keep_track_and_report_no_gap(error_s, outlier_indices):
    frames = [
        Frame(index, FrameBuffer(WALL[:, 8 * index :][:, :640]), index / 25 + error_s * (index in outlier_indices))
        for index in range(24)
    ]
    harness = InspectorHarness(frames).end_source()
    assert [event.end_reason for event in harness.get_crack_events("end")] == ["source_ended"]
    assert harness.coverage_gaps == []


@example({35: -3, 36: 3}, 0.2)
@given(st.dictionaries(st.integers(10, 80), st.sampled_from(ERRORS_S), max_size=6), st.sampled_from([0.2, 1, 25, 120]))
def test_any_few_outliers_report_no_gap(errors_s, frame_rate):
    assert find_missing_frames([index / frame_rate + errors_s.get(index, 0) for index in range(100)]) == []


@pytest.mark.parametrize("missing_count", [5, 250, 90_000])
@pytest.mark.parametrize("error_s", ERRORS_S)
def test_gap_is_reported_beside_an_outlier(error_s, missing_count):
    for outlier_index in range(10, 81):
        timestamps_s = [
            (index + missing_count * (index >= 40)) / 25 + error_s * (index == outlier_index) for index in range(100)
        ]
        gaps = find_missing_frames(timestamps_s)
        assert sum(frame_count for _, _, frame_count in gaps) == missing_count, outlier_index
        if outlier_index not in (39, 40):
            assert gaps == [(39, 40, missing_count)], outlier_index


def test_gap_is_reported_after_time_stamps_restart():
    timestamps_s = [index / 25 for index in [*range(500, 520), *range(10), *range(30, 50)]]
    assert find_missing_frames(timestamps_s) == [(29, 30, 20)]


def test_gap_before_last_frame_is_reported_if_view_has_moved():
    frames = [Frame(index, FrameBuffer(WALL[:, :640]), index / 25) for index in range(10)]
    frames.append(Frame(10, FrameBuffer(WALL[:, 200:840]), 20))
    harness = InspectorHarness(frames).end_source()
    assert (harness.coverage_gaps, len(harness.get_crack_events("end"))) == ([("missing", 9, 10)], 1)
