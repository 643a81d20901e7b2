"""Which view a track keeps as evidence, and how often it reports."""

from datetime import datetime

import numpy as np
import pytest

from streamer.config import SurveyConfig
from streamer.sources.source import Frame, FrameBuffer
from streamer.synthetic.ground_truth import GroundTruthCrack, draw_cracks
from tests.inspection.inspector_harness import (
    SIZE_WH,
    InspectorHarness,
    generate_crack,
    generate_flight,
    generate_surface,
    render_frames,
)

LONG_CRACK = generate_crack(300 + 450j, 2100 + 450j)


def inspect_flight(cracks, *waypoints):
    return InspectorHarness(render_frames(generate_flight(cracks, *waypoints)))


@pytest.mark.parametrize("left_px", [320, 1200, 1980])
def test_evidence_shows_the_widest_stretch_of_a_crack_longer_than_the_frame(left_px):
    is_wide = (LONG_CRACK.points.real > left_px) & (LONG_CRACK.points.real < left_px + 110)
    cracks = [LONG_CRACK, GroundTruthCrack(LONG_CRACK.points[is_wide], 16)]
    flight = generate_flight(cracks, (0, 400 + 450j), (3, 2000 + 450j))
    harness = InspectorHarness(render_frames(flight), SurveyConfig(mm_per_px=0.1)).end_source()
    (event,) = harness.get_crack_events("end")
    assert (event.width_px, event.graded_width_px) == pytest.approx((5, 16), rel=0.1)
    assert event.severity.state == "CS3"
    (evidence,) = [evidence for _, evidence in harness.outputs if evidence and evidence.id == event.evidence_id]
    left, top, right, bottom = evidence.bbox_xyxy
    assert all(left <= x < right and top <= y < bottom for x, y in event.graded_stretch)
    frame_left_px = flight.poses[event.best_frame_index].centre.real - SIZE_WH[0] / 2
    assert all(left_px - 25 < frame_left_px + x < left_px + 135 for x, _ in event.graded_stretch)


def test_growing_crack_is_reported_each_second_without_new_evidence():
    harness = inspect_flight([LONG_CRACK], (0, 200 + 450j), (4.5, 1700 + 450j))
    events = [event for event, _ in harness.outputs]
    assert np.diff([*(event.last_pts_s for event in events), 4.5]).max() < 1.1
    assert len({event.evidence_id for event in events}) == 1
    (end_event,) = harness.end_source().get_crack_events("end")
    assert events[-1].length_px > end_event.length_px - 1.1 * 1500 / 4.5


def test_hover_causes_only_the_update_that_settles_the_grade():
    harness = inspect_flight([LONG_CRACK], (0, 900 + 450j), (4, 900 + 450j))
    assert [(event.state, event.is_settled) for event, _ in harness.outputs] == [("new", False), ("update", True)]


def test_crack_event_has_the_local_time_of_its_best_frame():
    image = draw_cracks(generate_surface(SIZE_WH), [generate_crack(100 + 100j, 500 + 250j)])
    frame = Frame(0, FrameBuffer(image), is_photo=True, local_time=datetime(2026, 5, 4, 13, 2, 1))
    (event,) = InspectorHarness([frame]).get_crack_events("new")
    assert event.captured_local == "2026-05-04T13:02:01"
