"""Tiled detection gives the cracks of the whole image. A threshold replaces the CPD, so that they are exactly equal."""

import copy
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamer.detection import detections, postprocessing, tiling
from streamer.detection.detections import Candidates, Crack
from streamer.detection.models import ModelRepository
from streamer.detection.tiling import detect_tiled, list_tiles
from streamer.errors import StreamerError
from streamer.inspection.evidence import rasterise_outline
from streamer.sources.pages import PagePixels
from streamer.sources.source import ReadCancelled
from streamer.sources.tiled_buffer import TiledFrameBuffer
from streamer.synthetic.ground_truth import GroundTruthCrack, draw_cracks

SIZE_WH = 700, 500
SURFACE = np.full(SIZE_WH[::-1], 200, np.uint8)
# Multiples of 16 px put cracks exactly along the boundaries of cores.
POINTS = st.builds(lambda x, y: 16 * complex(x, y), st.integers(0, 43), st.integers(0, 31))
CRACKS = st.builds(
    GroundTruthCrack,
    st.lists(POINTS, min_size=2, max_size=3, unique=True).map(np.array),
    st.sampled_from([3, 9]),
    st.sampled_from([0.55, 0.99]),
)


def find_dark_candidates(image, **options):
    """A window's score is the darkness of its cell, so a crack of depth 0.55 is reported only if it joins another."""
    pixels_xy = np.argwhere(image < 130)[:, ::-1].astype(np.int32, order="C")
    cells_xy, window_indices = np.unique((pixels_xy + 8) // 16, axis=0, return_inverse=True)
    scores = np.zeros(len(cells_xy), np.float32)
    np.maximum.at(scores, window_indices, 1 - image[pixels_xy[:, 1], pixels_xy[:, 0]] / 200)
    thresholds = ModelRepository.load().cpd.operating_point
    return Candidates(image.shape[::-1], pixels_xy, window_indices, *cells_xy.T[::-1], scores, 32, 16, True, thresholds)


@pytest.fixture(scope="module")
def threshold_detector(detector):
    detector = copy.copy(detector)
    detector.find_candidates = find_dark_candidates
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "_MAX_CORE_PX", 200)
        patch.setattr(tiling, "_MARGIN_PX", 32)
        yield detector


def build_buffer(image, stop_event=None, invalid_mask=None):
    buffer = TiledFrameBuffer(image.shape[::-1], stop_event or threading.Event())
    buffer.write_pixels((0, 0), PagePixels(image, invalid_mask))
    return buffer


def describe_cracks(result):
    return sorted(
        (crack.bbox_xyxy, crack.score, [line.tolist() for line in crack.centreline]) for crack in result.cracks
    )


@given(st.integers(1, 100_000), st.integers(1, 20_000), st.sampled_from([16, 24, 224]))
def test_cores_cover_each_pixel_once_and_boxes_start_on_the_grid(width, height, stride_px):
    tiles = list_tiles((width, height), stride_px)
    cores, boxes = np.array([tile.core_box for tile in tiles]), np.array([tile.box for tile in tiles])
    for axis, length_px in enumerate((width, height)):
        assert [*np.unique(cores[:, axis]), length_px] == [0, *np.unique(cores[:, axis + 2])]
    assert (cores[:, 2:] - cores[:, :2]).prod(axis=1).sum() == width * height
    assert not (boxes[:, :2] % stride_px).any()


@settings(max_examples=25)
@given(st.lists(CRACKS, max_size=4), st.sampled_from([[], [(0.2, 0.1, 0.5, 0.6)]]))
def test_tiled_detection_equals_whole_detection(threshold_detector, cracks, ignore):
    image = draw_cracks(SURFACE, cracks).clip(1)  # A tiled buffer stores black as 1.
    actual = detect_tiled(threshold_detector, build_buffer(image), ignore, lambda stage: None)
    expected = threshold_detector.detect(image, ignore=ignore)
    assert describe_cracks(actual) == describe_cracks(expected)
    assert np.array_equal(actual.mask(), expected.mask())
    assert np.array_equal(actual.windows, expected.windows)


def test_faint_continuation_in_another_tile_is_kept(threshold_detector):
    faint, dark = (
        GroundTruthCrack(np.array([20 + 90j, end + 90j]), 5, depth) for end, depth in ((680, 0.55), (150, 0.99))
    )
    buffer = build_buffer(draw_cracks(SURFACE, [faint, dark]))
    (crack,) = detect_tiled(threshold_detector, buffer, (), lambda stage: None).cracks
    assert crack.bbox_xyxy[2] > 675


def test_tiles_without_data_are_not_analysed(threshold_detector, monkeypatch):
    images = []
    monkeypatch.setattr(
        threshold_detector, "find_candidates", lambda image: find_dark_candidates(images.append(image) or image)
    )
    invalid_mask = np.pad(np.zeros((100, 100), bool), ((0, 400), (0, 600)), constant_values=True)
    detect_tiled(threshold_detector, build_buffer(SURFACE, None, invalid_mask), (), lambda stage: None)
    assert len(images) == 1


def test_stop_event_cancels_detection(threshold_detector):
    (stop_event := threading.Event()).set()
    with pytest.raises(ReadCancelled):
        detect_tiled(threshold_detector, build_buffer(SURFACE, stop_event), (), lambda stage: None)


def test_too_many_crack_pixels_are_rejected(threshold_detector, monkeypatch):
    monkeypatch.setattr(tiling, "_MAX_CANDIDATE_PIXELS", 1000)
    with pytest.raises(StreamerError, match="split the image"):
        detect_tiled(threshold_detector, build_buffer(SURFACE // 2), (), lambda stage: None)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 199)), min_size=1, max_size=150), st.integers(1, 300))
def test_grouping_in_bands_equals_grouping_at_once(points, band_bin_count):
    pixels_xy = np.array(points, np.int32)
    expected = postprocessing.group_pixels(pixels_xy)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(postprocessing, "_MAX_BAND_BINS", band_bin_count)
        actual = postprocessing.group_pixels(pixels_xy)
    assert sorted(map(list, actual)) == sorted(map(list, expected))


@settings(max_examples=15)
@given(st.lists(CRACKS, min_size=1, max_size=3))
def test_outline_that_is_traced_in_cells_covers_the_same_pixels(cracks):
    mask = draw_cracks(SURFACE, cracks) < 130
    crack = Crack((0, 0, *SIZE_WH), 1, [], np.argwhere(mask)[:, ::-1].astype(np.int32, order="C"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detections, "MAX_PHOTO_PIXELS", 0)
        patch.setattr(detections, "_OUTLINE_CELL_PX", 64)
        assert np.array_equal(rasterise_outline(crack.outline, crack.bbox_xyxy) > 0, mask)
