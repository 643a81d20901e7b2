"""Compares the intensity profiles across a centreline in two aligned patches.

The centreline was detected in the source patch. The target patch is from the other inspection.
"""

from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Ints, Mask
from streamer.inspection.geometry import Points, convert_to_xy
from streamer.inspection.width import measure_apparent_widths
from streamer.mapping.comparison.patches import BlurDifference, convert_to_log, estimate_blur_difference
from streamer.mapping.comparison.viterbi import find_best_path
from streamer.mapping.comparison.widths import WIDTH_FIELDS, compare_widths

SAMPLE_SPACING_PX = 2.0
WINDOW_RADIUS = 8
"""Ridge strengths are averaged over this many samples on each side."""
STEPS_PER_WIDTH = 3.5
"""A profile is sampled in steps that give every crack this width, but that are never below a pixel."""
_TRACE_RADIUS_STEPS, _TRACE_STEP_PENALTY, _TRACE_OFFSET_PENALTY = 6, 0.12, 0.004
_STRIP_RADIUS_STEPS, _MIN_BACKGROUND_OFFSET_STEPS = 20, 7
_RIDGE_KERNEL = np.array([[1, 1, 1, 0, -2, -2, -2, 0, 1, 1, 1]], np.float32) / 6
"""The log intensity of the flanks minus that of the centre."""
_ALIGNED_TOLERANCE_STEPS, _UNALIGNED_TOLERANCE_STEPS = 1, 6
_MIN_NOISE = 0.002
_PRESENT_RATIO, _FAINT_RATIO = 0.55, 0.2
_FAINT_SIGNAL_TO_NOISE, _ABSENT_SIGNAL_TO_NOISE = 4.0, 3.0
_MIN_ABSENT_DIFFERENCE = 0.035
"""In log intensity. Compression and noise reduction erase a fainter hairline."""
_ASSUMED_BLUR_DIFFERENCE = BlurDifference(-2.25 * np.eye(2))
_MIN_DETAIL_RATIO = 0.35
"""A target with less of the source's fine texture is too blurred to show that a crack is absent."""
_MIN_INTENSITY, _MAX_INTENSITY = 12, 250


class Visibility(IntEnum):
    """What the target shows where the source shows a crack."""

    NOT_COVERED = 0
    UNDETERMINED = 1
    PRESENT = 2
    ABSENT = 3


PROFILE_DTYPE = np.dtype([("visibility", "u1"), *((name, "f4") for name in WIDTH_FIELDS)])


@dataclass(frozen=True)
class CentrelineSamples:
    """Points about `SAMPLE_SPACING_PX` apart, in order along each run. A run is an unbroken part of one branch."""

    points: Points
    directions: Points
    widths_px: Floats
    run_ids: Ints


def create_profiles(sample_count: int) -> Array:
    """Return profiles that are not covered. All `WIDTH_FIELDS` stay NaN unless both patches give a width."""
    return np.full(sample_count, np.array((Visibility.NOT_COVERED, *[np.nan] * len(WIDTH_FIELDS)), PROFILE_DTYPE))


def compare_profiles(
    source: Floats, target: Floats, valid_mask: Mask, samples: CentrelineSamples, *, is_aligned: bool
) -> Array:
    """Return an array of `PROFILE_DTYPE` with one element for each sample."""
    blur = estimate_blur_difference(source, target, valid_mask & ~_draw_crack_mask(samples, source.shape))
    if blur:
        source, target = blur.equalise_patches(source, target)
    variances_px2 = blur.compute_variances_px2(1j * samples.directions) if blur else np.zeros(len(samples.points))
    blur_px = np.sqrt(np.abs(variances_px2))
    steps_px = np.maximum(np.hypot(samples.widths_px, 2 * blur_px) / STEPS_PER_WIDTH, 1)
    points = _trace_ridge(convert_to_log(source), samples, steps_px)
    # If the blur cannot be estimated, a crack is absent only if it would also have survived some blur.
    ridge_source = source if blur else _ASSUMED_BLUR_DIFFERENCE.equalise_patches(target, source)[1]
    source_strips, target_strips = (
        _sample_strips(patch, points, samples.directions, steps_px, _STRIP_RADIUS_STEPS)
        for patch in (ridge_source, target)
    )
    profiles = create_profiles(len(points))
    profiles["visibility"] = _classify_visibility(source_strips, target_strips, samples.run_ids, is_aligned)
    measurements = np.stack(
        [
            measure_apparent_widths(patch, points, samples.directions, np.hypot(samples.widths_px + 2, 2 * blur_px))
            for patch in (source, target)
        ],
        axis=1,
    )
    is_measured = ~np.isnan(measurements[0]).any(axis=0) & (profiles["visibility"] == Visibility.PRESENT)
    if is_measured.any():
        log_contrast_ratio = blur.log_contrast_ratio if blur else None
        rows = compare_widths(measurements[..., is_measured], variances_px2[is_measured], log_contrast_ratio)
        for name, values in zip(WIDTH_FIELDS, rows, strict=True):
            profiles[name][is_measured] = values
    return profiles


def _draw_crack_mask(samples: CentrelineSamples, shape: tuple[int, ...]) -> Mask:
    mask = np.zeros(shape, np.uint8)
    centres_xy, radii_px = np.rint(convert_to_xy(samples.points)).astype(int), 7 + samples.widths_px.astype(int)
    for centre_xy, radius_px in zip(centres_xy[::3].tolist(), radii_px[::3].tolist(), strict=True):
        cv2.circle(mask, centre_xy, radius_px, (255,), cv2.FILLED)
    return mask


def _average_along_runs(values: Floats, run_ids: Ints, radius: int) -> tuple[Floats, Ints]:
    """Return the mean of the rows within `radius` of each row in its run, and their count. `run_ids` is sorted."""
    indices = np.arange(len(values))
    starts = np.maximum(indices - radius, np.searchsorted(run_ids, run_ids, "left"))
    ends = np.minimum(indices + radius + 1, np.searchsorted(run_ids, run_ids, "right"))
    sums = np.cumsum(np.insert(values, 0, 0, axis=0), axis=0)
    return ((sums[ends] - sums[starts]).T / (ends - starts)).T, ends - starts


def _sample_strips(patch: Floats, points: Points, directions: Points, steps_px: Floats, radius_steps: int) -> Floats:
    """Return one profile for each point. It is longer than `radius_steps` by the radius of `_RIDGE_KERNEL`."""
    radius_steps += _RIDGE_KERNEL.size // 2
    positions = points[:, None] + np.outer(1j * directions * steps_px, np.arange(-radius_steps, radius_steps + 1))
    x, y = positions.real.astype(np.float32), positions.imag.astype(np.float32)
    return cv2.remap(patch, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _filter_ridges(log_strips: Floats) -> Floats:
    margin = _RIDGE_KERNEL.size // 2
    return cv2.filter2D(log_strips, -1, _RIDGE_KERNEL)[:, margin:-margin]


def _trace_ridge(log_patch: Floats, samples: CentrelineSamples, steps_px: Floats) -> Points:
    """Move the points onto the darkest smooth path near them, since a stored centreline omits small zigzags."""
    strengths = _filter_ridges(
        _sample_strips(log_patch, samples.points, samples.directions, steps_px, _TRACE_RADIUS_STEPS)
    )
    offsets = np.arange(-_TRACE_RADIUS_STEPS, _TRACE_RADIUS_STEPS + 1)
    typical_strengths = _average_along_runs(strengths.max(axis=1), samples.run_ids, 2 * WINDOW_RADIUS)[0]
    scores = strengths / np.maximum(typical_strengths, _MIN_NOISE)[:, None] - _TRACE_OFFSET_PENALTY * offsets**2
    penalties = _TRACE_STEP_PENALTY * np.abs(offsets - offsets[:, None]) ** 1.5
    path = find_best_path(scores, penalties, np.diff(samples.run_ids) == 0)
    return np.asarray(samples.points + 1j * samples.directions * steps_px * offsets[path])


def _classify_visibility(source_strips: Floats, target_strips: Floats, run_ids: Ints, is_aligned: bool) -> Ints:
    """Return each sample's `Visibility`.

    The noise is the ridge strength along parallel paths, which are beside the crack.
    """
    (source_ridges, counts), (target_ridges, _) = (
        _average_along_runs(_filter_ridges(convert_to_log(strips)), run_ids, WINDOW_RADIUS)
        for strips in (source_strips, target_strips)
    )
    distances = np.abs(np.arange(-_STRIP_RADIUS_STEPS, _STRIP_RADIUS_STEPS + 1))

    def estimate_noise(ridges: Floats) -> Floats:
        background = ridges[:, distances >= _MIN_BACKGROUND_OFFSET_STEPS] * np.sqrt(counts)[:, None]
        return np.asarray(np.maximum(1.48 * np.median(np.abs(background)) / np.sqrt(counts), _MIN_NOISE))

    tolerance_steps = _ALIGNED_TOLERANCE_STEPS if is_aligned else _UNALIGNED_TOLERANCE_STEPS
    source_strengths = np.maximum(source_ridges[:, _STRIP_RADIUS_STEPS], _MIN_NOISE)
    target_strengths = target_ridges[:, distances <= tolerance_steps].max(axis=1)
    ratios = target_strengths / source_strengths
    is_faint = (ratios > _FAINT_RATIO) & (target_strengths > _FAINT_SIGNAL_TO_NOISE * estimate_noise(target_ridges))
    is_different = source_strengths - target_strengths > np.maximum(
        _ABSENT_SIGNAL_TO_NOISE * estimate_noise(source_ridges - target_ridges), _MIN_ABSENT_DIFFERENCE
    )
    brightness = np.median(target_strips, axis=1)
    is_exposed = (brightness > _MIN_INTENSITY) & (brightness < _MAX_INTENSITY)
    has_detail = estimate_noise(target_ridges) > _MIN_DETAIL_RATIO * estimate_noise(source_ridges)
    return np.select(
        [(ratios > _PRESENT_RATIO) | is_faint, is_different & is_exposed & has_detail],
        [Visibility.PRESENT, Visibility.ABSENT],
        Visibility.UNDETERMINED,
    )
