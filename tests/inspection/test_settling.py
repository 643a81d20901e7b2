from streamer.config import SurveyConfig
from streamer.inspection.settling import GradeSettling
from tests.inspection.inspector_harness import InspectorHarness, generate_crack, generate_flight, render_frames
from tests.support.events import make_crack


def find_settled_times(grades_by_second, growth_end_s=0):
    """Measure a grade each second, and return the times at which it is settled."""
    settling, times_s = GradeSettling(), []
    for time_s, grade in enumerate(grades_by_second):
        if time_s < growth_end_s:
            settling.record_size_change(time_s)
        settling.record_grade(make_crack(grades=[grade] if grade else []).severity, time_s)
        if settling.is_settled:
            times_s.append(time_s)
    return times_s


def test_constant_or_missing_grade_settles_after_three_seconds():
    assert find_settled_times(["CS3"] * 5) == find_settled_times([None] * 5) == [3, 4]


def test_grade_that_is_downgraded_while_the_crack_grows_never_settles():
    assert find_settled_times(["CS3"] * 5 + ["CS1"] * 4, growth_end_s=5) == [8]


def test_growing_crack_settles_after_ten_seconds():
    assert find_settled_times(["CS3"] * 12, growth_end_s=12) == [10, 11]


def test_new_grade_must_settle_again():
    assert find_settled_times(["CS2"] * 4 + ["CS3"] * 4) == [3, 7]


def test_alternating_grade_settles_every_thirty_seconds():
    assert find_settled_times(["CS2", "CS3"] * 32) == [30, 61]


def inspect_crack(*waypoints):
    flight = generate_flight([generate_crack(500 + 320j, 520 + 580j, width_px=8)], *waypoints)
    harness = InspectorHarness(render_frames(flight), SurveyConfig(mm_per_px=0.25))
    return harness.get_crack_events("new") + harness.get_crack_events("update")


def test_hover_gives_one_settled_update_before_the_crack_ends():
    events = inspect_crack((0, 500 + 450j), (6, 500 + 450j))
    [settled] = [event for event in events if event.is_settled]
    assert (settled.state, settled.severity.state) == ("update", "CS3")
    assert 3 <= settled.last_pts_s <= 4.5


def test_crack_settles_after_it_has_left_the_view():
    *earlier_events, last_event = inspect_crack((0, 500 + 450j), (1.5, 1000 + 450j), (5.5, 1000 + 450j))
    assert last_event.is_settled
    assert last_event.last_pts_s < 1.5
    assert not any(event.is_settled for event in earlier_events)
