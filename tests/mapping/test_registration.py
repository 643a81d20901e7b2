from contextlib import closing

import cv2
import numpy as np
import pytest

from streamer.inspection.undistortion import undistort_image, undistort_pixels
from streamer.mapping.comparison.surface_registration import register_surfaces
from streamer.mapping.features import detect_keypoints
from streamer.mapping.homography import transform_points
from streamer.mapping.registration import match_patches, register_images
from streamer.mapping.retrieval import compute_signature, find_similar_keyframes
from streamer.sources.telemetry.lens import LensModel
from streamer.store.reader import StoreReader
from streamer.synthetic.noise import generate_fractal_noise
from streamer.synthetic.survey import SurveyCamera, add_cracks, generate_brickwork
from tests.inspection.inspector_harness import generate_crack
from tests.mapping.survey_store import PHOTO_WH, crop_photo, generate_wall, store_photos

CAMERA = SurveyCamera(PHOTO_WH, 450)


def register_pair(source, target):
    return register_images(source, detect_keypoints(source), target, detect_keypoints(target))


@pytest.mark.parametrize("seed", range(4))
def test_homography_is_recovered_despite_perspective_roll_blur_and_exposure(seed):
    rng, wall = np.random.default_rng(seed), generate_wall([], (900, 800), seed)
    homographies = [
        CAMERA.compute_homography(np.array([x, 400]), rng.uniform(-1, 1, 3) * (15, 15, 90), rng.uniform(0.85, 1.2))
        for x in (400, 500)
    ]
    match = register_pair(*(CAMERA.render_photo(rng, wall, homography, 3) for homography in homographies))
    expected_xy = transform_points(homographies[1] @ np.linalg.inv(homographies[0]), match.source_xy)
    assert transform_points(match.matrix, match.source_xy) == pytest.approx(expected_xy, abs=1)


@pytest.mark.parametrize("zoom", [1, 0.5, 0.25])
def test_brickwork_matches_only_the_same_bricks(zoom):
    rng, size_wh = np.random.default_rng(1), (round(460 / zoom), round(300 / zoom))
    wall, other_wall = (
        cv2.resize(generate_brickwork(rng, size_wh), (460, 300), interpolation=cv2.INTER_AREA).astype(np.uint8)
        for _ in range(2)
    )
    source, shift = crop_photo(wall, 0), np.array([[1, 0, -60], [0, 1, 0], [0, 0, 1.0]])
    match = register_pair(source, crop_photo(wall, 60))
    assert transform_points(match.matrix, np.array([200, 150])) == pytest.approx((140, 150), abs=0.5)
    assert register_pair(source, crop_photo(other_wall, 60)) is None
    aligned_joints = match_patches(source, crop_photo(other_wall, 60), shift)
    assert not (aligned_joints and aligned_joints.is_verified)


@pytest.mark.parametrize("seed", range(3))
def test_wall_with_less_texture_than_noise_matches_only_itself(seed):
    rng, homography = np.random.default_rng(seed), np.eye(3)
    wall, other_wall = (
        add_cracks(np.random.default_rng(seed), 170 + generate_fractal_noise(rng, (460, 300), 12, 0.8), (2, 1))
        for _ in range(2)
    )
    source, target, other = (
        CAMERA.render_photo(rng, crop_photo(image, left), homography)
        for image, left in ((wall, 0), (wall, 60), (other_wall, 60))
    )
    match = register_pair(source, target)
    assert transform_points(match.matrix, np.array([200, 150])) == pytest.approx((140, 150), abs=1)
    assert register_pair(source, other) is None


def test_shared_overlay_does_not_register_different_walls():
    images = [crop_photo(generate_wall([], seed=seed), 0) for seed in range(2)]
    for image in images:
        for row, text in enumerate(("ALT 12.3 m ISO 100", "2026-05-04 10:11:12")):
            cv2.putText(image, text, (10, 30 + 250 * row), cv2.FONT_HERSHEY_SIMPLEX, 1, (255,), 2)
    assert register_pair(*images) is None


def test_uniform_images_do_not_register():
    image = np.full(PHOTO_WH[::-1], 200, np.uint8)
    assert register_pair(image, image) is None
    assert match_patches(image, image, np.eye(3)) is None


def test_retrieval_ranks_the_overlapping_keyframe_first():
    walls = [generate_wall([], seed=seed) for seed in range(5)]
    images = [crop_photo(wall, left) for left in (0, 260) for wall in walls]
    signatures = {index: compute_signature(detect_keypoints(image)) for index, image in enumerate(images)}
    similar_ids = find_similar_keyframes(signatures, range(5, 10))
    assert [similar_ids[index][0] for index in range(5, 10)] == [0, 1, 2, 3, 4]


def test_surfaces_of_two_stores_register_although_a_crack_is_new(tmp_path):
    before, after = generate_wall([]), generate_wall([generate_crack(250 + 30j, 400 + 270j)])
    store_photos(tmp_path / "before", {"a": crop_photo(before, 0), "b": crop_photo(before, 200)})
    store_photos(tmp_path / "after", {"c": crop_photo(after, 120), "d": crop_photo(generate_wall([], seed=1), 0)})
    with closing(StoreReader(tmp_path / "before")) as old, closing(StoreReader(tmp_path / "after")) as new:
        (link,) = register_surfaces(
            old.read_snapshot().surfaces, old.read_keyframe_jpeg, new.read_snapshot().surfaces, new.read_keyframe_jpeg
        )
    assert (link.source, link.target) == ("a", "c")
    assert transform_points(link.matrix, np.array([300, 150])) == pytest.approx((180, 150), abs=1)


def test_undistorted_image_agrees_with_undistorted_points():
    lens = LensModel(
        size_wh=(800, 600), affine_px=(600, 0, 0, 600), principal_point_xy=(405, 295), radial_coefficients=(-0.25, 0.08)
    )
    image = cv2.circle(np.zeros((300, 400), np.uint8), (340, 250), 3, (255,), -1)
    moments = cv2.moments(undistort_image(image, lens))
    actual_xy = 2 * np.divide((moments["m10"], moments["m01"]), moments["m00"]) + 0.5
    assert actual_xy == pytest.approx(undistort_pixels(lens, np.array([680.5, 500.5])), abs=1)
