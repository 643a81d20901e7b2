import pickle

import numpy as np
import pytest

from streamer import Detector
from streamer.detection.detections import Candidates
from streamer.detection.models import OperatingPoint
from tests.support.images import generate_wall


@pytest.mark.parametrize("model_directory", [None, "mlp-cnn"])
def test_candidates_survive_pickling(model_directory):
    image, _ = generate_wall((411, 301), ((205, 0), (205, 301)))
    with Detector(model_directory, "cpu") as detector:
        candidates = detector.find_candidates(image)
    restored = pickle.loads(pickle.dumps(candidates))
    np.testing.assert_equal(vars(restored), vars(candidates))
    window_indices = np.unique(candidates.pixel_window_indices)
    expected_windows = candidates.list_overlapping_windows(window_indices)
    assert len(expected_windows) > 0
    np.testing.assert_array_equal(restored.list_overlapping_windows(window_indices), expected_windows, strict=True)


@pytest.mark.parametrize(("size_px", "stride_px"), [(32, 8), (32, 16), (32, 32), (227, 100)])
@pytest.mark.parametrize("selected_indices", [[], [0], [40, 80]], ids=str)
def test_listed_windows_are_those_that_overlap_a_selected_window(size_px, stride_px, selected_indices):
    rows, columns = np.divmod(np.random.default_rng(0).permutation(81), 9)
    scores = np.linspace(0.1, 0.9, 81, dtype=np.float32)
    candidates = Candidates(
        size_wh=(8 * stride_px + size_px,) * 2,
        pixels_xy=np.empty((0, 2), np.int32),
        pixel_window_indices=np.empty(0, np.intp),
        window_rows=rows,
        window_columns=columns,
        window_scores=scores,
        window_size_px=size_px,
        window_stride_px=stride_px,
        is_grid_padded=False,
        thresholds=OperatingPoint(),
    )
    origins_xy = stride_px * np.column_stack([columns, rows])
    is_overlapping = (np.abs(origins_xy[:, None] - origins_xy[selected_indices]) < size_px).all(axis=2).any(axis=1)
    actual = candidates.list_overlapping_windows(np.array(selected_indices, np.intp))
    np.testing.assert_array_equal(actual, np.column_stack([origins_xy, scores])[is_overlapping], strict=True)
