"""A crack is graded by its widest sustained stretch, and a mesh also by its spacing."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamer.config import GradeConfig, SurveyConfig
from streamer.inspection.measurements import CrackMeasurer
from streamer.inspection.scale import PixelScale
from streamer.inspection.size_fields import build_size_fields
from streamer.inspection.track_geometry import TrackGeometry
from streamer.synthetic.ground_truth import GroundTruthCrack, draw_cracks
from tests.inspection.inspector_harness import detect_by_threshold, generate_crack, generate_surface, inspect_photo

WALL = generate_surface((700, 560))
STATES = ["CS1", "CS2", "CS3"]


def inspect_cracks(cracks, mm_per_px=0.1, **survey_options):
    survey = SurveyConfig(mm_per_px=mm_per_px, **survey_options)
    return inspect_photo(draw_cracks(WALL, cracks), survey).get_crack_events("new")


def generate_straight_crack(start, end, width_px):
    return GroundTruthCrack(np.array([start, end]), width_px)


def generate_grid(spacing_px, line_count=5):
    offsets_px = 50 + spacing_px * np.arange(line_count)
    first, last = offsets_px[[0, -1]]
    return [
        generate_straight_crack(*endpoints, 4)
        for offset in offsets_px
        for endpoints in ((first + 1j * offset, last + 1j * offset), (offset + 1j * first, offset + 1j * last))
    ]


def build_geometry(points, widths_px, direction=1):
    ones = np.ones(len(points))
    return TrackGeometry(points, direction * (ones + 0j), 16 * ones, widths_px * ones, 0.3 * ones, 0 * ones, ones == 0)


def get_worst_state_indices(events):
    """Return the indices of the least and the most severe state that the worst of `events` may have."""
    return np.max([[STATES.index(event.severity.possible_states[end]) for end in (0, -1)] for event in events], axis=0)


@pytest.mark.parametrize(("width_px", "row_spacing_px"), [(16, 150), (16, 60), (45, 150)])
def test_fine_cracks_do_not_hide_the_wide_crack_that_they_cross(width_px, row_spacing_px):
    hairlines = [
        generate_straight_crack(30 + 1j * y, 670 + 1j * (y + 30), 4) for y in 260 + row_spacing_px * np.arange(-1, 2)
    ]
    (event,) = inspect_cracks([generate_crack(350 + 50j, 360 + 510j, width_px), *hairlines])
    assert event.width_px == pytest.approx(4, abs=0.4)
    assert event.graded_width_mm == pytest.approx(width_px / 10, abs=event.graded_width_uncertainty_mm)
    assert (event.severity.state, event.severity.criterion) == ("CS3", "width")
    assert all(abs(x - 355) < 60 for x, _ in event.graded_stretch)


def test_segments_have_their_own_length_width_and_state():
    trunk, branch = (
        generate_straight_crack(200 + 60j, 200 + 500j, 16),
        generate_straight_crack(200 + 200j, 600 + 200j, 5),
    )
    (event,) = inspect_cracks([trunk, branch])
    assert [segment.state for segment in event.segments] == ["CS2", "CS3", "CS3"]
    assert [segment.length_mm for segment in event.segments] == pytest.approx([40, 30, 14], abs=2)
    assert [segment.width_mm for segment in event.segments] == pytest.approx([0.5, 1.6, 1.6], abs=0.05)
    assert [segment.graded_width_mm for segment in event.segments] == pytest.approx([0.5, 1.6, 1.6], abs=0.07)
    assert sum(segment.length_px for segment in event.segments) == pytest.approx(event.length_px, abs=0.1)
    assert max(event.segments[0].centreline) == pytest.approx((600, 200), abs=17)
    assert event.length_by_state_mm == pytest.approx({"CS2": 40, "CS3": 44}, abs=3)


def test_short_wide_stretch_sets_the_grade_but_counts_only_its_own_length():
    (event,) = inspect_cracks(
        [generate_straight_crack(40 + 280j, 660 + 280j, 5), generate_straight_crack(500 + 280j, 590 + 280j, 16)]
    )
    assert event.severity.state == event.segments[0].state == "CS3"
    assert event.length_by_state_mm["CS3"] == pytest.approx(10, abs=2)
    assert sum(event.length_by_state_mm.values()) == pytest.approx(event.length_mm, abs=0.001)
    assert all(480 < x < 610 for x, _ in event.graded_stretch)


@pytest.mark.parametrize("radius_px", [6, 9, 12, 16, 20])
def test_pores_on_a_crack_are_not_its_graded_width(radius_px):
    image = draw_cracks(WALL, [generate_straight_crack(40 + 280j, 660 + 280j, 5)])
    for x in (150, 330, 520):
        cv2.circle(image, (x, 283), radius_px, 48, cv2.FILLED)
    (event,) = inspect_photo(image).get_crack_events("new")
    assert abs(event.graded_width_px - 5) <= event.graded_width_uncertainty_px < 1.5


def test_aggregate_beside_a_crack_is_not_its_width():
    crack = generate_crack(40 + 280j, 660 + 280j, 5)
    noise = cv2.GaussianBlur(np.random.default_rng(0).standard_normal(WALL.shape), (0, 0), 1.3)
    asphalt = np.clip(85 * np.exp(0.35 * noise / noise.std()), 0, 255).astype(np.uint8)
    detections = detect_by_threshold(draw_cracks(WALL, [crack]))
    image = draw_cracks(asphalt, [replace(crack, depth=0.45)])
    (event,) = inspect_photo(image, None, lambda luma: detections).get_crack_events("new")
    assert event.width_px == pytest.approx(5, abs=1.5)
    assert max(event.graded_width_px, event.max_width_px) < 10


@settings(max_examples=25, deadline=None)
@example(30, 100, [(0.5, 100, 12)])
@given(
    st.sampled_from([4.5, 8, 16, 30]),
    st.integers(100, 500),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 359), st.sampled_from([3, 4, 6, 12])), min_size=1, max_size=5),
)
def test_adding_branches_never_makes_a_grade_milder(width_px, length_px, branches):
    cracks = [trunk := generate_crack(350 - length_px / 2 + 280j, 350 + length_px / 2 + 280j, width_px)]
    trunk_state_indices = get_worst_state_indices(inspect_cracks(cracks))
    for seed, (position, angle_deg, branch_width_px) in enumerate(branches):
        root = trunk.points[round(position * (len(trunk.points) - 1))]
        cracks.append(generate_crack(root, root + 240 * np.exp(1j * np.radians(angle_deg)), branch_width_px, seed))
    assert (get_worst_state_indices(inspect_cracks(cracks)) >= trunk_state_indices).all()


@pytest.mark.parametrize(("length_px", "width_px"), [(40, 8), (44, 16), (54, 16), (70, 30), (90, 40)])
@pytest.mark.parametrize("angle_deg", [0, 20])
def test_short_wide_crack_keeps_its_grade_when_a_long_fine_crack_continues_it(length_px, width_px, angle_deg):
    trunk = generate_straight_crack(100 + 200j, tip := 100 + length_px + 200j, width_px)
    branch = generate_straight_crack(tip, tip + 480 * np.exp(1j * np.radians(angle_deg)), 4)
    for cracks in ([trunk], [trunk, branch]):
        (event,) = inspect_cracks(cracks, mm_per_px=0.2)
        assert event.graded_width_px == pytest.approx(width_px, rel=0.1)
        assert event.severity.state == "CS3"


def test_detection_that_is_as_wide_as_it_is_long_has_a_width_but_no_grade():
    measurer = CrackMeasurer(build_geometry(np.array([0j, 16]), 40), PixelScale(0.1, 0.02, "mm_per_px"), (100, 100))
    fields = build_size_fields(measurer, GradeConfig(), (0, 0, 100, 100))
    assert (fields["width_mm"], fields.get("graded_width_mm"), fields["severity"]) == (4, None, None)


def generate_random_nodes(rng, start, max_node_count):
    """Return the fields of a `TrackGeometry` for a chain that may be rough, sparse, unresolved or partly unmeasured."""
    count = rng.integers(1, max_node_count + 1)
    lengths_px = rng.choice([5, 16, 16, 40]) * rng.uniform(0.6, 1.4, count)
    directions = np.exp(1j * (rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.3, count)))
    roughness = rng.choice([0.01, 0.05, 0.5])
    widths_px = rng.choice([2, 3, 8, 16, 40]) * rng.lognormal(0, roughness, count)
    errors_px = np.where(rng.random(count) < 0.1, np.inf, rng.uniform(0.3, 1.5, count))
    spreads_px = roughness * widths_px * rng.random(count)
    widths_px[rng.random(count) < rng.choice([0, 0.4])] = np.nan
    points = start + np.cumsum(lengths_px * directions)
    return points, directions, lengths_px, widths_px, errors_px, spreads_px, rng.random(count) < 0.2


def measure_graded_bounds(nodes, scale):
    """Return the ends of the graded width's interval in pixels and in millimetres. They are 0 if there is none."""
    measurer = CrackMeasurer(TrackGeometry(*nodes), scale, (1000, 1000))
    size = measurer.measure_graded_width(measurer.all_indices)
    return np.array([size.px.interval, size.mm.interval]) if size else np.zeros((2, 2))


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from([0.02, 0.3]), st.sampled_from([None, ((0.7, 0), (0.2, 1 / 0.7))]))
def test_adding_nodes_never_decreases_either_end_of_the_graded_width(seed, scale_uncertainty, pixel_axes):
    rng = np.random.default_rng(seed)
    scale = PixelScale(0.1, scale_uncertainty, "mm_per_px", pixel_axes=pixel_axes)
    nodes = generate_random_nodes(rng, 500 + 500j, rng.choice([4, 12]))
    bounds = measure_graded_bounds(nodes, scale)
    for _ in range(3):
        branch = generate_random_nodes(rng, rng.choice(nodes[0]), 25)
        order = rng.permutation(len(nodes[0]) + len(branch[0]))
        nodes = [np.append(*values)[order] for values in zip(nodes, branch, strict=True)]
        previous_bounds, bounds = bounds, measure_graded_bounds(nodes, scale)
        assert (bounds >= previous_bounds - 1e-9).all()


@pytest.mark.parametrize("branch_node_count", [0, 300, 1000, 3000])
def test_mesh_keeps_its_spacing_when_a_long_branch_joins_it(branch_node_count):
    x, y = np.meshgrid(np.arange(0, 385, 16), np.arange(0, 385, 16))
    grid = (x + 1j * y)[(x % 96 == 0) | (y % 96 == 0)]
    branch = 384 + 384j + 16 * np.exp(0.7j) * np.arange(1, branch_node_count + 1)
    measurer = CrackMeasurer(build_geometry(np.append(grid, branch), 4), None, (100, 100))
    assert measurer.measure_spacing(measurer.all_indices).px.value == pytest.approx(96, rel=0.15)


@pytest.mark.parametrize("spacing_px", [60, 110])
def test_grid_has_its_spacing_and_one_segment_for_each_cell_edge(spacing_px):
    (event,) = inspect_cracks(generate_grid(spacing_px))
    assert event.mesh_spacing_px == pytest.approx(spacing_px, rel=0.15)
    assert len(event.segments) == pytest.approx(40 - 4, abs=2)  # The four corners are not junctions.


@pytest.mark.parametrize("line_count", [3, 5])
def test_dense_mesh_of_fine_cracks_is_graded_by_spacing(line_count):
    (event,) = inspect_cracks(generate_grid(100, line_count))
    assert event.graded_width_mm < 0.5
    assert event.mesh_spacing_mm == pytest.approx(10, rel=0.15)
    assert (event.severity.state, event.severity.criterion) == ("CS3", "spacing")
    assert event.length_by_state_mm["CS3"] > 0.9 * event.length_mm


def test_table_without_spacing_limits_grades_a_mesh_by_width():
    (event,) = inspect_cracks(generate_grid(100), grades=GradeConfig("custom", limits_mm=(1,), states=("fine", "wide")))
    assert (event.severity.state, event.severity.criterion) == ("fine", "width")


def test_branching_crack_has_no_mesh_spacing():
    rays = [
        generate_crack(350 + 280j, 350 + 280j + 250 * np.exp(2j * np.pi * index / 6), 5, index) for index in range(6)
    ]
    (event,) = inspect_cracks(rays)
    assert (event.mesh_spacing_px, event.severity.state) == (None, "CS2")


class StretchedScale(PixelScale):
    def project_to_surface_mm(self, points):
        """Double the horizontal scale to the right of x = 500."""
        return self.mm_per_px * (points + np.maximum(points.real - 500, 0))


@pytest.mark.parametrize(
    ("start", "direction", "expected_length_mm", "expected_width_mm"),
    [(100 + 100j, 1, 32, 0.8), (600 + 100j, 1, 64, 0.8), (600 + 100j, 1j, 32, 1.6)],
)
def test_millimetres_use_the_local_scale_along_and_across_the_crack(
    start, direction, expected_length_mm, expected_width_mm
):
    geometry = build_geometry(start + 16 * direction * np.arange(20) + 0j, 8, direction)
    measurer = CrackMeasurer(geometry, StretchedScale(0.1, 0.02, "mm_per_px"), (1000, 1000))
    assert measurer.measure_length(measurer.all_indices).mm.value == pytest.approx(expected_length_mm)
    for size in (measurer.measure_width(measurer.all_indices), measurer.measure_graded_width(measurer.all_indices)):
        assert (size.px.value, size.mm.value) == pytest.approx((8, expected_width_mm))
