from itertools import pairwise

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.measure import euler_number

from streamer.detection import postprocessing, skeleton


def draw_segments(*segments, thickness=3):
    canvas = np.zeros((400, 400), np.uint8)
    for start, end in segments:
        cv2.line(canvas, start, end, 255, thickness)
    return canvas


def list_pixels(canvas):
    return cv2.findNonZero(canvas).reshape(-1, 2)


def extract_centreline(canvas):
    (polylines,) = postprocessing.extract_centrelines([list_pixels(canvas)])
    return polylines


def test_short_arm_of_wide_crack_is_not_pruned():
    canvas = draw_segments(((150, 100), (250, 100)), thickness=30) | draw_segments(
        ((200, 100), (200, 300)), thickness=12
    )
    x_values = np.concatenate(extract_centreline(canvas))[:, 0]
    assert x_values.min() < 165
    assert x_values.max() > 235


@example(1.90625, 19)
@given(st.floats(0, np.pi), st.integers(1, 40))
def test_straight_band_has_one_polyline_along_its_axis(angle, thickness):
    direction = np.array([np.cos(angle), np.sin(angle)])
    start, end = (tuple(np.rint(200 + sign * 150 * direction).astype(int).tolist()) for sign in (-1, 1))
    (polyline,) = extract_centreline(draw_segments((start, end), thickness=thickness))
    axis_distances = np.abs((polyline - 200) @ (-direction[1], direction[0]))
    assert axis_distances.max() <= (1.5 if thickness <= 3 else 4 + thickness / 4)
    assert cv2.arcLength(polyline, False) == pytest.approx(300, abs=10 + thickness)


def test_junction_has_three_branches_and_spur_is_pruned():
    main_segment = (20, 200), (380, 200)
    assert len(extract_centreline(draw_segments(main_segment, ((200, 200), (260, 60))))) == 3
    assert len(extract_centreline(draw_segments(main_segment, ((200, 200), (200, 192))))) == 1


def test_ring_has_one_closed_polyline():
    (polyline,) = extract_centreline(cv2.circle(draw_segments(), (200, 200), 100, 255, 3))
    assert (polyline[0] == polyline[-1]).all()
    assert cv2.arcLength(polyline, False) == pytest.approx(2 * np.pi * 100, rel=0.02)


def test_grouping_joins_small_gaps_but_not_large_gaps():
    assert (
        len(postprocessing.group_pixels(list_pixels(draw_segments(((20, 50), (200, 50)), ((210, 50), (380, 50)))))) == 1
    )
    assert (
        len(postprocessing.group_pixels(list_pixels(draw_segments(((20, 50), (200, 50)), ((225, 50), (380, 50)))))) == 2
    )


@given(arrays(bool, (14, 14), fill=st.nothing()))
def test_thinning_preserves_topology_and_branches_cover_every_point(unpadded_grid):
    grid = np.pad(unpadded_grid, 1)
    original_topology = cv2.connectedComponents(grid.astype(np.uint8))[0], euler_number(grid)
    points = skeleton.thin_mask(grid, np.flatnonzero(grid))
    assert (cv2.connectedComponents(grid.astype(np.uint8))[0], euler_number(grid)) == original_topology
    path_points, path_lengths = skeleton.trace_branches(grid, points, np.zeros_like(points), 0)
    assert set(path_points.tolist()) == set(points.tolist())
    edges = [
        sorted(edge) for path in np.split(path_points, np.cumsum(path_lengths)) for edge in pairwise(path.tolist())
    ]
    assert len({tuple(edge) for edge in edges}) == len(edges)
    assert {target - source for source, target in edges} <= {0, *skeleton.get_neighbour_offsets(grid).tolist()}


@given(st.integers(0, 10_000), st.floats(0.001, 0.2))
def test_centrelines_of_random_pixels_stay_inside_bounding_boxes(seed, density):
    pixels_xy = np.argwhere(np.random.default_rng(seed).random((120, 120)) < density).astype(np.int32)
    cracks = [pixels_xy[pixel_indices] for pixel_indices in postprocessing.group_pixels(pixels_xy)]
    for crack, polylines in zip(cracks, postprocessing.extract_centrelines(cracks), strict=True):
        assert min(map(len, polylines)) >= 2
        points = np.concatenate(polylines)
        assert (points >= crack.min(axis=0) - 1e-3).all()
        assert (points <= crack.max(axis=0) + 1e-3).all()


def test_sketch_preserves_line_angle_in_wide_frame():
    _, _, width, height = cv2.boundingRect(
        (postprocessing.draw_sketch([np.array([[0, 0], [1800, 600]])], 64) > 127).view(np.uint8)
    )
    assert height / width == pytest.approx(1 / 3, abs=0.04)
