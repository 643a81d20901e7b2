import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from streamer.detection.detections import Candidates
from streamer.detection.models import OperatingPoint
from streamer.detection.windows import MAX_BLOCK_PX, MIN_BLOCK_PX, WindowGrid, compute_origins_xy

lengths = st.integers(1, 300) | st.integers(1900, 6500)


def list_all_windows(grid):
    width, height = grid.block_size_wh
    batch_shape = len(grid.block_origins_xy), height // 16 - 1, width // 16 - 1
    flat_indices, rows, columns = grid.select_owned_windows(0, np.arange(np.prod(batch_shape)))
    return np.unravel_index(flat_indices, batch_shape), rows, columns


def list_merged_windows(grid):
    """Return the `[x, y, score]` rows that are reported if every window of `grid` is part of a crack."""
    _, rows, columns = list_all_windows(grid)
    candidates = Candidates(
        size_wh=grid.size_wh,
        pixels_xy=np.empty((0, 2), np.int32),
        pixel_window_indices=np.empty(0, np.intp),
        window_rows=rows,
        window_columns=columns,
        window_scores=np.ones(len(rows)),
        window_size_px=32,
        window_stride_px=16,
        is_grid_padded=True,
        thresholds=OperatingPoint(),
    )
    return candidates.list_overlapping_windows(np.arange(len(rows)))


@given(lengths, lengths)
@example(2040, 2041)
def test_every_window_is_owned_by_one_block_at_its_grid_position(width, height):
    grid = WindowGrid((width, height))
    (block_indices, row_offsets, column_offsets), rows, columns = list_all_windows(grid)
    assert sorted(rows * grid.shape[1] + columns) == list(range(grid.shape[0] * grid.shape[1]))
    origins_xy = grid.block_origins_xy[block_indices] + 16 * np.column_stack([column_offsets, row_offsets])
    np.testing.assert_array_equal(origins_xy, compute_origins_xy(rows, columns))
    assert (origins_xy.max(axis=0) + 24 >= (width, height)).all(), "the cells cover the frame"
    assert all(MIN_BLOCK_PX <= size_px <= MAX_BLOCK_PX and size_px % 32 == 16 for size_px in grid.block_size_wh)


@given(st.integers(1, 400), st.integers(1, 400))
def test_merged_windows_start_inside_frame_and_cover_it_minimally(width, height):
    origins_xy = list_merged_windows(WindowGrid((width, height)))[:, :2]
    assert len(np.unique(origins_xy, axis=0)) == len(origins_xy)
    assert (origins_xy % 16 == 0).all()
    assert (origins_xy.min(axis=0) == 0).all()
    for last_origin, length in zip(origins_xy.max(axis=0), (width, height), strict=True):
        assert last_origin + 32 >= length
        assert last_origin == 0 or last_origin + 16 < length


def test_1080p_frame_is_one_block_of_7973_merged_windows():
    grid = WindowGrid((1920, 1080))
    assert len(grid.block_origins_xy) == 1
    assert len(list_merged_windows(grid)) == 119 * 67
