"""Precision, recall and F1, kept as counts so that they can be pooled over a data set."""

from dataclasses import astuple, dataclass

import cv2
import numpy as np
from skimage.morphology import skeletonize

from streamer.arrays import Array, Floats, Mask
from streamer.detection.windows import STRIDE_PX, WINDOW_PX

_TOLERANCE_PX = 4


@dataclass(frozen=True)
class MatchCounts:
    """Matches are counted on each side, because the two counts differ when matching has a distance tolerance."""

    matched_prediction_count: int = 0
    prediction_count: int = 0
    matched_label_count: int = 0
    label_count: int = 0

    def __add__(self, other: "MatchCounts") -> "MatchCounts":
        return MatchCounts(*(left + right for left, right in zip(astuple(self), astuple(other), strict=True)))

    @property
    def error_count(self) -> int:
        """False positives plus false negatives."""
        return (self.prediction_count - self.matched_prediction_count) + (self.label_count - self.matched_label_count)

    @property
    def precision(self) -> float:
        return self.matched_prediction_count / max(self.prediction_count, 1)

    @property
    def recall(self) -> float:
        return self.matched_label_count / max(self.label_count, 1)

    @property
    def f1(self) -> float:
        total = self.precision + self.recall
        return 2 * self.precision * self.recall / total if total else 0.0


def count_centreline_matches(predicted: Mask, label: Mask, is_scored: Array | bool = True) -> MatchCounts:
    """A skeleton pixel of either mask matches if it is within 4 px of the other mask. Only `is_scored` pixels count."""
    predicted_skeleton, label_skeleton = skeletonize(predicted > 0) & is_scored, skeletonize(label > 0) & is_scored
    return _count_masks(
        predicted_skeleton & _dilate_by_tolerance(label),
        predicted_skeleton,
        label_skeleton & _dilate_by_tolerance(predicted),
        label_skeleton,
    )


def count_pixel_matches(predicted: Mask, label: Mask) -> MatchCounts:
    intersection = (predicted > 0) & (label > 0)
    return _count_masks(intersection, predicted, intersection, label)


def label_windows(label: Mask) -> tuple[Array, Array]:
    """Return `is_crack` and `is_labelled`, by row and column, for the windows that lie wholly inside the image.

    A crack window has at least 16 crack pixels in its central 24×24 px. A background window has no crack pixel.
    Every other window is unlabelled.
    """
    if min(label.shape) < WINDOW_PX:
        return np.zeros((0, 0), bool), np.zeros((0, 0), bool)
    windows = _view_windows(label > 0)
    is_crack = windows[..., 4:-4, 4:-4].sum(axis=(2, 3)) >= 16
    return is_crack, is_crack | ~windows.any(axis=(2, 3))


def count_window_matches(windows: Floats, label: Mask, is_scored: Array | None = None) -> tuple[MatchCounts, int]:
    """Return the matches of the predicted `windows` with the crack windows, and the number of labelled windows."""
    is_crack, is_labelled = label_windows(label)
    if not is_crack.size:
        return MatchCounts(), 0
    if is_scored is not None:
        is_labelled &= _view_windows(is_scored).all(axis=(2, 3))
        is_crack &= is_labelled
    # The extra row and column hold the predicted windows that extend past the image.
    predicted_grid = np.zeros(np.add(is_crack.shape, 1), bool)
    columns, rows = (windows[:, :2] // STRIDE_PX).astype(int).T
    predicted_grid[rows, columns] = True
    is_predicted = predicted_grid[:-1, :-1] & is_labelled
    is_match = is_predicted & is_crack
    return _count_masks(is_match, is_predicted, is_match, is_crack), int(is_labelled.sum())


def _view_windows(mask: Array) -> Array:
    return np.lib.stride_tricks.sliding_window_view(mask, (WINDOW_PX, WINDOW_PX))[::STRIDE_PX, ::STRIDE_PX]


def _dilate_by_tolerance(mask: Mask) -> Array:
    y, x = np.ogrid[-_TOLERANCE_PX : _TOLERANCE_PX + 1, -_TOLERANCE_PX : _TOLERANCE_PX + 1]
    return cv2.dilate(mask, (np.hypot(x, y) <= _TOLERANCE_PX).astype(np.uint8)) > 0


def _count_masks(*masks: Array) -> MatchCounts:
    """`masks` are in the order of the fields of `MatchCounts`."""
    return MatchCounts(*(int(np.count_nonzero(mask)) for mask in masks))
