import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamer.detection.cells import smooth_cell_masks

TAPS = np.array([1.0, 2, 3, 2, 1])


def split_into_cells(mask):
    """Return the masks, rows and columns of the non-empty cell_masks of a 64×80 `mask`."""
    cell_masks = mask.reshape(4, 16, 5, 16).swapaxes(1, 2)
    rows, columns = np.nonzero(cell_masks.any(axis=(2, 3)))
    return cell_masks[rows, columns], rows, columns


@given(st.integers(0, 999))
def test_smoothing_per_cell_equals_smoothing_whole_mask(seed):
    rng = np.random.default_rng(seed)
    mask = (rng.random((64, 80)) < 0.4) & np.kron(rng.random((4, 5)) < 0.6, np.ones((16, 16), bool))
    cell_masks, rows, columns = split_into_cells(mask)
    smoothed_mask = cv2.sepFilter2D(mask.view(np.uint8), -1, TAPS, TAPS, borderType=cv2.BORDER_CONSTANT) > 0.35 * 81
    expected = smoothed_mask.reshape(4, 16, 5, 16).swapaxes(1, 2)[rows, columns]
    np.testing.assert_array_equal(smooth_cell_masks(cell_masks, rows, columns), expected)


def test_smoothing_keeps_thin_line_and_removes_isolated_pixels_and_holes():
    clean_mask = np.zeros((64, 80), bool)
    clean_mask[15:17], clean_mask[36:46] = True, True
    noisy_mask = clean_mask.copy()
    noisy_mask[26, 30], noisy_mask[40:42, 31:33] = True, False
    cell_masks, rows, columns = split_into_cells(noisy_mask)
    is_interior = (columns > 0) & (columns < 4)
    actual, expected = (
        smooth_cell_masks(cell_masks, rows, columns)[is_interior],
        split_into_cells(clean_mask)[0][is_interior],
    )
    assert (actual >= expected).all()
    assert np.count_nonzero(actual) <= np.count_nonzero(expected) + 4 * 48
    assert not smooth_cell_masks(cell_masks, rows, columns)[(rows == 1) & (columns == 1), 10, 14]
