"""Regions cover what they must, and searching them gives the cracks of the whole frame."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.detection.backends.base import ignore_stage
from streamer.detection.regions import CellRegion, RegionSearch, detect_in_regions, select_regions
from streamer.detection.windows import WindowGrid
from streamer.synthetic.flight import SyntheticFlight

FULL_HD_SHAPE = WindowGrid((1920, 1080)).shape


def mark_cores(regions, shape):
    is_searched = np.zeros(shape, bool)
    for region in regions:
        is_searched[region.get_core(shape)] = True
    return is_searched


@given(st.integers(1, 140), st.integers(1, 250), st.lists(st.tuples(st.floats(0, 0.999), st.floats(0, 0.999))))
def test_cores_cover_required_cells_and_regions_stay_inside_grid(row_count, column_count, positions):
    is_required = np.zeros((row_count, column_count), bool)
    for y, x in positions:
        is_required[int(y * row_count), int(x * column_count)] = True
    if (regions := select_regions(is_required, np.zeros(is_required.shape, np.float32), 2)) is not None:
        assert mark_cores(regions, is_required.shape)[is_required].all()
        for top, left, region_row_count, region_column_count in regions:
            assert 0 <= top <= row_count - region_row_count
            assert 0 <= left <= column_count - region_column_count


def test_entering_strip_is_one_narrow_region_and_most_of_the_frame_is_none():
    is_required, priorities = np.zeros(FULL_HD_SHAPE, bool), np.zeros(FULL_HD_SHAPE, np.float32)
    is_required[:, -8:] = True
    assert select_regions(is_required, priorities, 2) == [CellRegion(0, FULL_HD_SHAPE[1] - 12, FULL_HD_SHAPE[0], 12)]
    is_required[:, 30:] = True
    assert select_regions(is_required, priorities, 2) is None


def test_optional_tiles_are_limited_and_go_to_the_highest_priorities():
    priorities = np.zeros(FULL_HD_SHAPE, np.float32)
    priorities[30, [10, 50, 90]] = 2, 1, 3
    regions = select_regions(np.zeros(FULL_HD_SHAPE, bool), priorities, 2)
    assert mark_cores(regions, FULL_HD_SHAPE)[30, [10, 50, 90]].tolist() == [True, False, True]


@pytest.mark.parametrize("size_wh", [(640, 360), (650, 375)])
def test_overlapping_regions_and_reused_cells_give_the_mask_of_the_whole_frame(detector, size_wh):
    image = SyntheticFlight.generate(size_wh, 1, cracks_in_view=4, seed=2).render_frame(0)
    expected, (row_count, column_count) = detector.detect(image, fast=True), WindowGrid(size_wh).shape
    regions = [CellRegion(0, column_count - 18, row_count, 18), CellRegion(row_count - 12, 0, 12, column_count)]
    is_searched, cells = mark_cores(regions, (row_count, column_count)), expected.cpd_cells.native
    search = RegionSearch(regions, is_searched, cells.select(~is_searched[cells.rows, cells.columns]), False)
    actual = detect_in_regions(detector, image, search, (), ignore_stage)
    rows, columns, *_ = actual.cpd_cells.native
    assert len(set(zip(rows, columns, strict=True))) == len(rows)
    assert is_searched[rows, columns].sum() > 30
    assert np.count_nonzero(actual.mask() & expected.mask()) > 0.8 * np.count_nonzero(actual.mask() | expected.mask())
