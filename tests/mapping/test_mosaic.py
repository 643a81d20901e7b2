import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.mapping.homography import transform_points
from streamer.mapping.mosaic import GUIDE_REDUCTION, Coverage, compose_mosaic
from streamer.mapping.posed_image import PosedImage, build_viewport
from tests.support.images import generate_wall

WALL = np.dstack([generate_wall((640, 240), ((0, 60), (640, 180)))[0]] * 3)


def crop_wall(left, right, gain=1.0, **fields):
    pixels = cv2.convertScaleAbs(WALL[:, left:right], alpha=gain)
    return PosedImage(build_viewport(np.array([-left, 0]), 1), (right - left, 240), lambda _: pixels, **fields)


def get_coverage(mosaic, x):
    return mosaic.coverage[120 // GUIDE_REDUCTION, x // GUIDE_REDUCTION]


def test_overlapping_images_reproduce_the_surface():
    mosaic = compose_mosaic([crop_wall(0, 301), crop_wall(203, 500), crop_wall(390, 640)], np.eye(3), (640, 240))
    assert mosaic.is_seen.all()
    assert np.abs(mosaic.bgr.astype(int) - WALL).mean() < 1


def test_exposure_has_no_step_at_a_seam():
    mosaic = compose_mosaic([crop_wall(0, 420, 0.7), crop_wall(220, 640)], np.eye(3), (640, 240))
    gains = mosaic.bgr.mean(axis=(0, 2)) / WALL.mean(axis=(0, 2))
    assert (gains[0], gains[-1]) == pytest.approx((0.7, 1), abs=0.02)
    assert np.abs(np.diff(gains)).max() < 0.03


def test_coverage_distinguishes_poor_deleted_and_missing_views():
    deleted = PosedImage(build_viewport(np.array([-400, 0]), 1), (100, 240), lambda _: None)
    images = [
        crop_wall(100, 400, 0.5, has_problems=True),
        crop_wall(0, 300, ignored_regions=((0, 0, 0.2, 1),)),
        deleted,
    ]
    mosaic = compose_mosaic(images, np.eye(3), (640, 240))
    assert [get_coverage(mosaic, x) for x in (20, 250, 350, 450, 600)] == [
        Coverage.SEEN_BADLY,
        Coverage.SEEN,
        Coverage.SEEN_BADLY,
        Coverage.IMAGE_DELETED,
        Coverage.NOT_SEEN,
    ]
    assert mosaic.bgr[:, 150:250].mean() == pytest.approx(WALL[:, 150:250].mean(), rel=0.02)


@pytest.mark.parametrize(
    ("level", "is_black_missing", "expected"),
    [(255, False, Coverage.SEEN_BADLY), (0, False, Coverage.SEEN_BADLY), (0, True, Coverage.NOT_SEEN)],
)
def test_a_white_or_black_area_is_not_seen_well(level, is_black_missing, expected):
    pixels = WALL.copy()
    pixels[:, 400:] = level
    image = PosedImage(np.eye(3), (640, 240), lambda _: pixels, is_black_missing=is_black_missing)
    mosaic = compose_mosaic([image], np.eye(3), (640, 240))
    assert (get_coverage(mosaic, 200), get_coverage(mosaic, 500)) == (Coverage.SEEN, expected)


@given(st.floats(-3.1, 3.1), st.floats(0.3, 2), st.sampled_from([1, 2, 4]))
def test_warping_moves_a_spot_to_its_transformed_position(angle, scale, reduction):
    spot_xy, grid_xy = np.array([150.0, 90.0]), np.dstack(np.meshgrid(np.arange(320), np.arange(240)))
    frame = np.exp(-((grid_xy - spot_xy) ** 2).sum(axis=2) / 72).astype(np.float32)
    pixels = cv2.resize(frame, None, fx=1 / reduction, fy=1 / reduction, interpolation=cv2.INTER_AREA)
    matrix = np.vstack([cv2.getRotationMatrix2D((0, 0), np.degrees(angle), scale), (0, 0, 1)])
    viewport = build_viewport(transform_points(matrix, spot_xy) - 50, 1)
    moments = cv2.moments(PosedImage(matrix, (320, 240), lambda _: pixels).warp_pixels(pixels, viewport, (100, 100))[0])
    assert (moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]) == pytest.approx((50, 50), abs=0.15)
