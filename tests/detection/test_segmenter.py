"""The second stage on still images, and as the verifier of tracked cracks."""

import shutil
from itertools import product

import cv2
import numpy as np
import pytest

from streamer import Detector
from streamer.detection.models import DEFAULT_MODEL_DIRECTORY
from streamer.sources.source import FrameBuffer
from streamer.synthetic.cracks import rasterise_cracks
from streamer.synthetic.ground_truth import GroundTruthCrack, draw_cracks
from streamer.synthetic.masonry import MasonryWall
from streamer.synthetic.surfaces import generate_concrete
from streamer.training.metrics import count_centreline_matches


def generate_surface(size_wh, seed=0):
    surface = generate_concrete(np.random.default_rng(seed), size_wh, 0.25)
    return (surface * (150 / surface.mean())).clip(0, 255).astype(np.uint8)


def measure_length_px(crack):
    return sum(cv2.arcLength(line, closed=False) for line in crack.centreline)


@pytest.mark.parametrize(("width_px", "fast"), [*product((3, 12, 30, 50, 100), (False, True)), (200, False)])
def test_crack_of_any_width_is_one_line_of_the_right_length(detector, width_px, fast):
    crack = GroundTruthCrack.from_endpoints(np.random.default_rng(width_px), -150 + 350j, 1750 + 650j, width_px)
    image = draw_cracks(generate_surface((1600, 1000)), [crack])
    (found,) = detector.detect(image, fast=fast).cracks
    points = np.concatenate(
        [np.linspace(start, end, 50) for start, end in zip(crack.points, crack.points[1:], strict=False)]
    )
    expected_length_px = np.abs(np.diff(points[(points.real >= 0) & (points.real < 1600)])).sum()
    assert measure_length_px(found) == pytest.approx(expected_length_px, rel=0.1)


def test_crack_that_is_lighter_than_its_surface_is_found(detector):
    crack = GroundTruthCrack.from_endpoints(np.random.default_rng(1), 60 + 100j, 560 + 300j, 5, depth=-0.45)
    (found,) = detector.detect(draw_cracks(generate_surface((640, 400)), [crack])).cracks
    assert measure_length_px(found) == pytest.approx(crack.length_px, rel=0.1)


def test_stepped_crack_is_found_and_mortar_joints_are_not(detector):
    rng, size_wh = np.random.default_rng(3), (600, 500)
    wall = MasonryWall(size_wh, np.eye(2), np.zeros(2), course_px=60, brick_length_px=170, joint_px=9)
    image = wall.render_image(rng, *(generate_concrete(rng, size_wh, 0.3) for _ in range(2)))
    coverage, label = rasterise_cracks(wall.generate_stepped_crack(rng, 7), size_wh)
    assert not detector.detect(image.astype(np.uint8)).cracks
    detections = detector.detect((image * (1 - 0.85 * coverage)).astype(np.uint8))
    assert count_centreline_matches(detections.mask(), label).f1 > 0.9


def test_crack_across_tiles_is_one_crack(detector):
    crack = GroundTruthCrack.from_endpoints(np.random.default_rng(4), 40 + 60j, 2260 + 840j, 4)
    (found,) = detector.detect(draw_cracks(generate_surface((2300, 900)), [crack])).cracks
    assert measure_length_px(found) == pytest.approx(crack.length_px, rel=0.05)


def test_image_whose_last_tile_lies_outside_it_is_searched_to_its_end(detector):
    crack = GroundTruthCrack.from_endpoints(np.random.default_rng(5), 21000 + 30j, 21170 + 34j, 4)
    (found,) = detector.detect(draw_cracks(generate_surface((21184, 64)), [crack])).cracks
    assert found.bbox_xyxy[2] > 21160


@pytest.mark.parametrize("width_px", [4, 90])
def test_verification_accepts_a_crack_only_where_it_is(detector, width_px):
    crack = GroundTruthCrack.from_endpoints(np.random.default_rng(6), 0 + 300j, 1280 + 420j, width_px)
    surface = generate_surface((1280, 720))
    image = draw_cracks(surface, [crack])
    pixels_xy = np.argwhere(image < 0.5 * surface)[:, ::-1]
    centre_xy = tuple(pixels_xy[len(pixels_xy) // 2])
    assert detector.verify_crack(FrameBuffer(image), pixels_xy, centre_xy, width_px)
    assert not detector.verify_crack(FrameBuffer(surface), pixels_xy, centre_xy, width_px)
    assert not detector.verify_crack(FrameBuffer(image), pixels_xy - (0, 200), centre_xy, width_px)


@pytest.mark.parametrize(("score", "expected"), [(0.8, [False, False]), (0.85, [True, False]), (0.9, [True, True])])
def test_retry_of_a_verification_needs_a_higher_score(detector, monkeypatch, score, expected):
    monkeypatch.setattr("streamer.detection.segmenter.score_crack", lambda *_: score)
    sample = FrameBuffer(generate_surface((64, 64))), np.array([[9, 9]]), (9, 9), 4
    assert [detector.verify_crack(*sample, is_retry=is_retry) for is_retry in (False, True)] == expected


def test_models_without_a_segmenter_use_the_cpd_and_accept_every_crack(detector, tmp_path):
    directory = shutil.copytree(
        DEFAULT_MODEL_DIRECTORY, tmp_path / "models", ignore=shutil.ignore_patterns("segmenter.*")
    )
    crack = GroundTruthCrack.from_endpoints(np.random.default_rng(7), 20 + 50j, 380 + 250j, 4)
    image = draw_cracks(surface := generate_surface((400, 300)), [crack])
    with Detector(directory, "cpu") as cpd_detector:
        np.testing.assert_array_equal(cpd_detector.detect(image).mask(), detector.detect(image, fast=True).mask())
        assert cpd_detector.verify_crack(FrameBuffer(surface), np.array([[9, 9]]), (9, 9), 4)


def test_segmenter_files_are_under_10_mb():
    sizes = [path.stat().st_size for path in DEFAULT_MODEL_DIRECTORY.glob("segmenter.*")]
    assert len(sizes) == 4
    assert sum(sizes) < 10**7
