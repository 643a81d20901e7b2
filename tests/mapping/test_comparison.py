"""Compares images whose homography and centrelines are known, without the detector."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from streamer.mapping.comparison import MappedCrack, MappedInspection, compare_inspections
from streamer.mapping.comparison.growth import find_widened_samples
from streamer.mapping.comparison.patches import estimate_blur_difference
from streamer.mapping.comparison.profiles import PROFILE_DTYPE
from streamer.mapping.comparison.sampling import Branch, ComparedSamples, ImageSet, RegisteredSurface
from streamer.mapping.homography import get_corners, transform_points
from streamer.mapping.posed_image import PosedImage
from streamer.synthetic.cracks import generate_jagged_path, rasterise_cracks
from streamer.synthetic.surfaces import generate_concrete
from streamer.synthetic.visits import Visit, generate_visits

REGISTRATION_ERROR_XY = (5, -4)


def generate_texture(seed):
    return generate_concrete(np.random.default_rng(seed), (640, 400), 0.5).astype(np.uint8)


def generate_pair(*histories, seed=1):
    return generate_visits(np.random.default_rng(seed), generate_texture(seed), histories)


def trace_path(path, visit):
    line_xy = transform_points(visit.matrix, path.points_xy[::8])
    length = float(np.linalg.norm(np.diff(line_xy, axis=0), axis=1).sum())
    return Branch(line_xy, length, float(np.median(path.widths_px)))


def compare_visits(before, after, before_paths, after_paths, scales=(0.25, 0.25)):
    """The paths map each finding's id to its `CrackPath`. Returns the changes by their pair of ids."""
    image_sets = [
        ImageSet("wall", [PosedImage(np.eye(3), visit.luma.shape[::-1], lambda _, luma=visit.luma: luma)])
        for visit in (before, after)
    ]
    inspections = []
    for index, (visit, other, paths) in enumerate([(before, after, before_paths), (after, before, after_paths)]):
        matrix, corners_xy = other.matrix @ np.linalg.inv(visit.matrix), get_corners((640, 400))
        matches_xy = transform_points(matrix, corners_xy) + REGISTRATION_ERROR_XY
        inspections.append(
            MappedInspection(
                [MappedCrack(name, {"wall": [trace_path(path, visit)]}) for name, path in paths.items()],
                {"wall": image_sets[index]},
                {"wall": scales[index]},
                {"wall": [RegisteredSurface(image_sets[1 - index], matrix, corners_xy, matches_xy)]},
            )
        )
    return {(change.before_id, change.after_id): change for change in compare_inspections(*inspections)}


def list_outcomes(changes):
    return {ids: (change.change, change.reason) for ids, change in changes.items()}


def slice_path(path, start_fraction, end_fraction):
    part = slice(int(start_fraction * len(path.points_xy)), int(end_fraction * len(path.points_xy)))
    return replace(path, points_xy=path.points_xy[part], widths_px=path.widths_px[part])


@pytest.mark.parametrize("seed", range(6))
def test_another_viewpoint_light_and_blur_is_no_growth(seed):
    before, after, (crack,) = generate_pair("unchanged", seed=seed)
    (change,) = compare_visits(before, after, {"a": crack.before}, {"b": crack.after}).values()
    assert (change.change, change.sizes.length_change, change.sizes.widened_length) == ("unchanged", 0, 0)


@pytest.mark.parametrize("seed", range(3))
def test_widening_and_extension_are_measured(seed):
    before, after, (wider, longer) = generate_pair("wider", "longer", seed=seed)
    changes = compare_visits(
        before, after, {"w": wider.before, "l": longer.before}, {"w": wider.after, "l": longer.after}
    )
    mm_per_px = 0.25 * after.luma.shape[1] / 640
    assert list_outcomes(changes) == {("w", "w"): ("grown", None), ("l", "l"): ("grown", None)}
    assert changes["w", "w"].sizes.width_change == pytest.approx(mm_per_px * wider.widening_px, abs=0.2)
    assert changes["l", "l"].sizes.length_change == pytest.approx(mm_per_px * longer.extension_px, rel=0.1, abs=4)
    assert (changes["w", "w"].sizes.length_change, changes["l", "l"].sizes.widened_length) == (0, 0)


@pytest.mark.parametrize(
    ("part_change_px", "part_edge_change_px", "rest_change_px", "expected_change_px"),
    [(0.5, 0.3, -0.4, 0.9), (2, -0.4, -0.4, None), (0, 0, -1.5, None)],
    ids=["wider", "only_darker", "rest_is_filled"],
)
def test_small_widening_is_measured_against_the_rest_of_the_crack(
    part_change_px, part_edge_change_px, rest_change_px, expected_change_px
):
    profiles, is_part = np.zeros(400, PROFILE_DTYPE), np.arange(400) < 200
    profiles["target_width_px"], profiles["width_error_px"], profiles["local_error_px"] = 3, 1, 0.5
    profiles["source_width_px"] = 3 + np.where(is_part, part_change_px, rest_change_px)
    profiles["edge_change_px"] = np.where(is_part, part_edge_change_px, rest_change_px)
    indices = np.zeros(400, int)
    samples = ComparedSamples(
        "wall", 1, np.outer(np.arange(400), (2, 0)), indices + 2, indices, profiles, indices - 1, []
    )
    is_widened, _, biases_px = find_widened_samples(samples)
    if expected_change_px is None:
        assert not is_widened.any()
    else:
        assert np.mean(is_widened == is_part) > 0.9
        assert part_change_px - biases_px[0] == pytest.approx(expected_change_px)


def test_a_crack_is_new_or_not_found_only_if_the_other_image_lacks_it():
    before, after, (new, repaired, old) = generate_pair("new", "repaired", "unchanged")
    assert list_outcomes(compare_visits(before, after, {"r": repaired.before}, {"n": new.after, "o": old.after})) == {
        (None, "n"): ("new", "absent"),
        ("r", None): ("not_found", "absent"),
        (None, "o"): ("unchanged", "undetected"),
    }
    assert list_outcomes(compare_visits(before, after, {"o": old.before}, {})) == {
        ("o", None): ("unchanged", "undetected")
    }


def test_a_part_that_was_missed_earlier_is_no_growth():
    before, after, (crack,) = generate_pair("unchanged")
    changes = compare_visits(before, after, {"a": slice_path(crack.before, 0, 0.4)}, {"b": crack.after})
    assert list_outcomes(changes) == {("a", "b"): ("unchanged", None)}


@pytest.mark.parametrize("seed", range(3))
def test_an_extension_that_was_missed_later_is_traced(seed):
    before, after, (crack,) = generate_pair("longer", seed=seed)
    traced, detected = (
        compare_visits(before, after, {"a": crack.before}, {"b": path})["a", "b"]
        for path in (slice_path(crack.before, 0, 0.7), crack.after)
    )
    assert traced.change == "grown"
    assert traced.sizes.length_change == pytest.approx(detected.sizes.length_change, rel=0.1)


def test_a_traced_part_that_is_not_new_is_left_out():
    before, after, (crack,) = generate_pair("unchanged")
    part = slice_path(crack.after, 0.3, 0.6)
    (change,) = compare_visits(before, after, {"a": crack.before}, {"b": part}).values()
    assert (change.change, change.sizes.length) == ("unchanged", pytest.approx(0.25 * trace_path(part, after).length))


def test_a_gap_that_two_findings_face_is_traced_once():
    before, after, (crack,) = generate_pair("new")
    parts = {"left": slice_path(crack.after, 0, 0.3), "right": slice_path(crack.after, 0.7, 1)}
    total_mm = sum(change.sizes.length_change for change in compare_visits(before, after, {}, parts).values())
    assert total_mm == pytest.approx(0.25 * trace_path(crack.after, after).length, rel=0.1)


@pytest.mark.parametrize("width_px", [2, 3, 8])
def test_a_crack_that_is_only_darker_is_unchanged(width_px):
    texture = generate_texture(0).astype(np.float32)
    path = generate_jagged_path(np.random.default_rng(0), np.array([90, 190]), np.array([550, 210]), width_px, 0.1)
    coverage = rasterise_cracks([path], (640, 400))[0]
    before, after = (
        Visit(cv2.GaussianBlur(texture * (1 - darkness * coverage), (0, 0), 1).astype(np.uint8), np.eye(3))
        for darkness in (0.5, 0.85)
    )
    assert list_outcomes(compare_visits(before, after, {"a": path}, {"b": path})) == {("a", "b"): ("unchanged", None)}


def test_growth_of_a_joined_crack_is_counted_once():
    before, after, (crack,) = generate_pair("longer")
    parts = {"left": slice_path(crack.before, 0, 0.45), "right": slice_path(crack.before, 0.55, 1)}
    changes = compare_visits(before, after, parts, {"b": crack.after})
    assert list_outcomes(changes) == {("left", "b"): ("unchanged", None), ("right", "b"): ("grown", None)}


def test_a_crack_outside_the_other_images_is_not_covered():
    before, after, (_, crack) = generate_pair("unchanged", "unchanged")
    cropped_before, cropped_after = (replace(visit, luma=visit.luma[:150]) for visit in (before, after))
    changes = compare_visits(cropped_before, after, {}, {"b": crack.after})
    changes |= compare_visits(before, cropped_after, {"a": crack.before}, {})
    assert list_outcomes(changes) == dict.fromkeys([(None, "b"), ("a", None)], ("not_covered", "outside_images"))
    assert [change.sizes for change in changes.values()] == [None, None]


@pytest.mark.parametrize(
    "degrade_image",
    [
        lambda luma: cv2.GaussianBlur(luma, (0, 0), 9),
        lambda luma: np.full_like(luma, 255),
        lambda luma: cv2.resize(generate_texture(7), luma.shape[::-1]),
    ],
    ids=["blurred", "overexposed", "obstructed"],
)
def test_a_crack_that_a_poor_earlier_image_hides_is_not_new_or_grown(degrade_image):
    before, after, (crack,) = generate_pair("unchanged")
    (change,) = compare_visits(replace(before, luma=degrade_image(before.luma)), after, {}, {"b": crack.after}).values()
    assert change.change in ("not_covered", "unchanged")


def test_a_crack_under_a_new_surface_is_not_found():
    before, after, (crack,) = generate_pair("unchanged")
    repainted = replace(after, luma=np.full_like(after.luma, 180))
    changes = compare_visits(before, repainted, {"a": crack.before}, {})
    assert list_outcomes(changes) == {("a", None): ("not_found", "surface_differs")}


@pytest.mark.parametrize(("scales", "expected_unit"), [((0.25, None), "mm"), ((None, None), "px")])
def test_either_inspection_supplies_the_scale(scales, expected_unit):
    before, after, (crack,) = generate_pair("longer")
    (change,) = compare_visits(before, after, {"a": crack.before}, {"b": crack.after}, scales).values()
    unit_size = 0.25 * before.luma.shape[1] / 640 if scales[0] else after.luma.shape[1] / 640
    assert (change.unit, change.sizes.length_change) == (
        expected_unit,
        pytest.approx(unit_size * crack.extension_px, rel=0.2),
    )


def test_blur_difference_has_a_sign_in_each_direction():
    texture = generate_texture(0).astype(np.float32)
    first, second = cv2.GaussianBlur(texture, (1, 13), 1.2), 0.6 * cv2.GaussianBlur(texture, (13, 1), 1.5)
    difference = estimate_blur_difference(first, second, np.full(texture.shape, 255, np.uint8))
    assert difference.covariance_px2 == pytest.approx(np.diag([1.5**2, -(1.2**2)]), abs=0.25)
