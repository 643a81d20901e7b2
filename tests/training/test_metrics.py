import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.training.crack_types import derive_type_label
from streamer.training.metrics import count_centreline_matches, count_pixel_matches, count_window_matches


def make_mask(*indices):
    """Return a 96×96 mask that is set at each NumPy index. An integer selects a whole row."""
    mask = np.zeros((96, 96), np.uint8)
    for index in indices:
        mask[index] = 255
    return mask


@pytest.mark.parametrize(("offset_px", "expected_f1"), [(0, 1), (4, 1), (5, 0)])
def test_centreline_matches_within_four_pixels(offset_px, expected_f1):
    assert count_centreline_matches(make_mask(40 + offset_px), make_mask(40)).f1 == expected_f1


def test_counts_are_pooled_not_averaged():
    pooled = count_centreline_matches(make_mask(10, 50), make_mask(10))
    pooled += count_centreline_matches(make_mask(), make_mask(10, 50))
    assert (pooled.precision, pooled.recall) == (1 / 2, 1 / 3)


def test_excess_width_lowers_pixel_f1_but_not_centreline_f1():
    predicted, label = make_mask(np.s_[38:43]), make_mask(40)
    assert count_centreline_matches(predicted, label).f1 == 1
    assert count_pixel_matches(predicted, label).f1 == pytest.approx(1 / 3)


def test_windows_with_marginal_overlap_are_excluded():
    # Row 33 is central in the windows at y = 16, and at the edge of those at y = 32.
    matches, labelled_count = count_window_matches(np.array([[0, 16, 1], [0, 32, 1], [0, 64, 1]]), make_mask(33))
    assert (matches.matched_prediction_count, matches.prediction_count, matches.label_count) == (1, 2, 5)
    assert labelled_count == 20


@given(st.floats(0, 180), st.sampled_from([(300, 300), (200, 700)]))
def test_dominant_orientation_determines_type(angle_deg, shape):
    offset_xy = 90 * np.array([np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))])
    endpoints = np.rint(100 + np.array([offset_xy, -offset_xy])).astype(np.int32)
    label = derive_type_label(cv2.polylines(np.zeros(shape, np.uint8), [endpoints], False, 255, 3))
    boundary_distance_deg = abs(angle_deg % 45 - 22.5)
    if boundary_distance_deg > 2:
        expected_type = ["transverse", "left_oblique", "vertical", "right_oblique"][round(angle_deg / 45) % 4]
        assert label.crack_type == expected_type
    if abs(boundary_distance_deg - 4) > 2:
        assert label.is_borderline == (boundary_distance_deg < 4)


def test_two_cells_are_a_mesh_but_branches_and_parallel_cracks_are_not():
    two_cells = make_mask(20, 45, *(np.s_[20:45, x] for x in (5, 48, 90)))
    assert derive_type_label(two_cells).crack_type == "mesh"
    branches = make_mask(48, np.s_[10:48, 25], np.s_[48:90, 70])
    assert derive_type_label(branches).crack_type == "transverse"
    assert derive_type_label(make_mask(np.s_[:, 5], np.s_[:, 90])).crack_type == "vertical"
