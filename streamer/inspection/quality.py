"""Assesses a frame's blur and exposure, which determine whether an absence of detections is reliable."""

import math
from itertools import product

import cv2
import numpy as np

from streamer.arrays import Gray
from streamer.events import Box, Problem, Quality
from streamer.sources.downscaling import halve_image
from streamer.sources.source import FrameBuffer

_BLACK_LEVEL = 6
_MIN_CONTENT_FRACTION = 0.3
"""A row or column is content if it has at least this fraction of the highest count of non-black pixels."""
_DARK_LEVEL, _SATURATED_LEVEL = 40, 250
_MAX_BLUR = 0.72
_COARSE_STEP_PX = 4
_DIRECTIONS_YX = ((0, 1), (1, 0), (1, 1), (1, -1))
_NOISE_LEVEL = 1.0
"""The noise, in grey levels, that a sensor and a codec add to a uniform image."""
_MAX_SAMPLED_ROW_COUNT = 70
_CROP_SIZE_PX, _CROP_GRID_SIZE = 128, 5


def find_content_box(image: Gray) -> Box:
    """Return the box of `image` that excludes its black bars, even if text is overlaid on them."""
    edges = image[0], image[-1], image[:, 0], image[:, -1]
    if all(np.count_nonzero(edge > _BLACK_LEVEL) >= _MIN_CONTENT_FRACTION * len(edge) for edge in edges):
        return 0, 0, image.shape[1], image.shape[0]
    non_black = cv2.threshold(image, _BLACK_LEVEL, 1, cv2.THRESH_BINARY)[1]
    column_counts, row_counts = (
        cv2.reduce(non_black, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel() for axis in (0, 1)
    )
    columns, rows = (
        np.flatnonzero(counts >= _MIN_CONTENT_FRACTION * counts.max()).tolist()
        for counts in (column_counts, row_counts)
    )
    return columns[0], rows[0], columns[-1] + 1, rows[-1] + 1


def assess_quality(image: Gray, *, damaged: bool) -> Quality:
    """Assess `image`: a frame's content box at quarter resolution, where noise is not mistaken for detail."""
    samples = image[::4, ::4]
    is_dark = np.count_nonzero(samples < _DARK_LEVEL) > 0.9 * samples.size
    is_overexposed = np.count_nonzero(samples >= _SATURATED_LEVEL) > 0.5 * samples.size
    blur = _measure_blur(image)
    problem_flags: dict[Problem, bool] = {
        # Bad exposure also removes detail, so only the exposure is reported as the cause.
        "blur": blur is not None and blur > _MAX_BLUR and not (is_dark or is_overexposed),
        "dark": bool(is_dark),
        "overexposed": bool(is_overexposed),
        "damaged": damaged,
    }
    problems = [problem for problem, is_present in problem_flags.items() if is_present]
    return Quality(blur=blur, exposure=round(float(samples.mean()) / 255, 3), damaged=damaged, problems=problems)


def measure_fine_sharpness(buffer: FrameBuffer) -> float | None:
    """Return the median sharpness of a grid of crops at half resolution, from 0 to 1, or None if they are too small.

    Unlike `Quality.blur`, it shows a blur of one or two pixels, and a crack or a joint in the frame does not change it.
    """
    corners = (
        np.linspace(0, max(side - _CROP_SIZE_PX, 0), _CROP_GRID_SIZE, dtype=int).tolist() for side in buffer.size_wh
    )
    crops = (buffer.read_luma((x, y, x + _CROP_SIZE_PX, y + _CROP_SIZE_PX)) for x, y in product(*corners))
    blurs = [blur for crop in crops if (blur := _measure_blur(halve_image(crop))) is not None]
    return 1 - float(np.median(blurs)) if blurs else None


def _measure_blur(image: Gray) -> float | None:
    """Return the blur in the least sharp direction, from 0 to 1, or None if `image` is too small.

    Sharpness is the ratio of the mean squared second difference at a 1 px step to that at `_COARSE_STEP_PX`.
    The ratio does not depend on contrast or on linear shading.
    """
    height, width = image.shape
    margin, row_stride = _COARSE_STEP_PX, height // _MAX_SAMPLED_ROW_COUNT + 1
    if min(height, width) < 4 * margin:
        return None

    def shift_image(dy: int, dx: int) -> Gray:
        return image[margin + dy : height - margin + dy : row_stride, margin + dx : width - margin + dx]

    doubled_centre = cv2.add(shift_image(0, 0), shift_image(0, 0), dtype=cv2.CV_16S)

    def measure_energy(dy: int, dx: int) -> float:
        neighbour_sum = cv2.add(shift_image(dy, dx), shift_image(-dy, -dx), dtype=cv2.CV_16S)
        return cv2.norm(neighbour_sum, doubled_centre, cv2.NORM_L2SQR) / doubled_centre.size

    sharpness = min(
        max(measure_energy(dy, dx) - _NOISE_LEVEL**2, 0)
        / max(measure_energy(_COARSE_STEP_PX * dy, _COARSE_STEP_PX * dx), _NOISE_LEVEL**2)
        for dy, dx in _DIRECTIONS_YX
    )
    return round(1 - math.sqrt(min(sharpness, 1)), 3)
