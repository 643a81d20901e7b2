"""Decides how much of each video frame the detector searches: all of it, some regions, or nothing.

`DetectionScheduler` sets the minimum from the time stamps. `SearchPlanner` adds what the frame's content requires.
"""

import cmath
import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from streamer.arrays import Array
from streamer.detection.regions import RegionSearch, select_regions
from streamer.events import Box, Region
from streamer.inspection.alignment import find_new_detail
from streamer.inspection.cell_cache import CellCache, clear_boxes
from streamer.inspection.cell_grid import add_border, dilate_grid, find_bordered_indices, rasterise_points
from streamer.inspection.confirmation import MIN_HIT_SAMPLE_COUNT, SPARSE_DURATION_S, FrameStep
from streamer.inspection.doubts import Doubts
from streamer.inspection.features import FrameFeatures
from streamer.inspection.geometry import Points, is_inside_box
from streamer.inspection.odometry import MotionEstimate
from streamer.inspection.propagation import FrameResult
from streamer.inspection.scale import PixelScale
from streamer.sources.source import Frame

_REGION_INTERVAL_S, _FRAME_INTERVAL_S = 0.15, 2.1
_REGION_INTERVAL_FRAMES, _FRAME_INTERVAL_FRAMES = 4, 56
"""Used if time stamps are absent or do not advance."""
_DENSE_WINDOW_COUNT = 600
"""With this many crack windows, a frame is dense: extracting and tracking its cracks takes longer than a search."""
_DENSE_REGION_INTERVAL_S, _SPARSE_FRAME_INTERVAL_S = 0.35, 1.0
_MAX_DISPLACEMENT, _MAX_DENSE_DISPLACEMENT = 0.08, 0.13
"""As a fraction of the frame's longer side. A border of this width may show surface that was not yet searched."""
_MAX_PARALLAX_PX, _PARALLAX_QUANTILE, _PARALLAX_SAMPLE_STEP = 2, 0.8, 8
_MAX_STEP_DISPLACEMENT = 0.15
"""If consecutive frames are further apart, as a fraction of the frame, each of them is searched whole."""
_MAX_QUALITY_GAIN, _MAX_EARLY_QUALITY_GAIN, _EARLY_S = 1.25, 1.8, 0.5
"""The score also varies with the texture, so the larger gain is needed within `_EARLY_S` of a whole search, and
in a dense frame."""
_MAX_ZOOM_AND_ROLL = 0.1
"""The magnitude of the complex logarithm of `scale_rotation`, since the last search of a whole frame."""
_MIN_CONTEXT_GAIN = 2
"""A cell is searched again once it is this many cells further from the frame's edge."""
_MAX_OPTIONAL_TILE_COUNT, _MAX_DENSE_TILE_COUNT = 2, 1
"""The tiles that each search spends on `Doubts.weighted_points`."""
_TOKENS_PER_S, _MAX_TOKEN_COUNT = 3, 12
"""The token bucket for unscheduled searches of new detail and uncertain tracks. Each takes one token."""
_DENSE_TOKEN_COUNT = 6
_WIDE_CRACK_INTERVAL_S = 0.28
_MIN_BAR_PX = 4
_MIN_WINDOW_SCORE = 0.2
"""The score of a reused cell that has crack pixels only because of resampling."""


class SearchScope(IntEnum):
    NONE, REGIONS, FRAME = range(3)


class DetectionScheduler:
    """Selects the frames that are searched whatever their content.

    It reads only indices and time stamps, so it can run ahead of the inspector.
    """

    def __init__(self, *, every_frame: bool) -> None:
        self._every_frame = every_frame
        self._previous_time_s = math.inf
        self._region_timer = _IntervalTimer(_REGION_INTERVAL_S, _REGION_INTERVAL_FRAMES)
        self._frame_timer = _IntervalTimer(_FRAME_INTERVAL_S, _FRAME_INTERVAL_FRAMES)

    def select_scope(self, frame: Frame) -> SearchScope:
        is_region_due, is_frame_due = self._region_timer.is_due(frame), self._frame_timer.is_due(frame)
        is_long_step = (frame.pts_s or 0) >= self._previous_time_s + SPARSE_DURATION_S
        self._previous_time_s = frame.pts_s or 0
        if self._every_frame or is_frame_due or is_long_step:
            return SearchScope.FRAME
        return SearchScope.REGIONS if is_region_due else SearchScope.NONE


class _IntervalTimer:
    def __init__(self, interval_s: float, interval_frames: int) -> None:
        self._interval_s, self._interval_frames = interval_s, interval_frames
        self._last_time_s, self._last_index = math.nan, 0

    def is_due(self, frame: Frame) -> bool:
        time_s = frame.pts_s or 0
        is_due = time_s // self._interval_s != self._last_time_s // self._interval_s
        is_due |= time_s <= self._last_time_s and frame.index >= self._last_index + self._interval_frames
        if is_due:
            self._last_time_s, self._last_index = time_s, frame.index
        return is_due


class SearchPlanner:
    """For each frame, call `plan_frame`, and then `record_result`."""

    def __init__(self, ignored_regions: Sequence[Region]) -> None:
        self._ignored_regions, self._cache = ignored_regions, CellCache(ignored_regions)
        self._previous: tuple[FrameResult, Doubts, FrameFeatures] | None = None
        """The previous frame's result, the doubts of its detected frame, and the last frame that was searched whole."""
        self._min_quality_score = 0.0
        """Among the searches since that of the whole frame."""
        self._token_count: float = _MAX_TOKEN_COUNT
        self._now_s = self._wide_search_s = self._region_search_s = 0.0

    def plan_frame(
        self,
        features: FrameFeatures,
        estimate: MotionEstimate,
        scale: PixelScale | None,
        scope: SearchScope,
        now_s: float,
    ) -> FrameResult | RegionSearch | None:
        """Return the propagated result, or the regions to search, or None to search the whole frame."""
        step_s = max(now_s - self._now_s, 0)
        self._token_count = min(self._token_count + _TOKENS_PER_S * step_s, _MAX_TOKEN_COUNT)
        self._now_s = now_s
        if scope is SearchScope.FRAME or not self._previous:
            return None
        if estimate.perspective_correction and not estimate.has_parallax:
            return None
        previous, doubts, whole_frame = self._previous
        self._cache.apply_motion(estimate.transform)
        if not estimate.is_measured:  # As over a blank wall. Only an empty result is valid without the motion.
            if previous.detected_frame.detections.cracks or len(doubts.uncertain_points):
                return None
            self._cache.layers = []
        transform = estimate.transform @ previous.to_current_frame
        result = FrameResult(features, previous.detected_frame, previous.crack_ids, transform, scale)
        is_long_step = estimate.transform.measure_displacement(features.size_wh) >= _MAX_STEP_DISPLACEMENT
        if is_long_step or self._has_view_changed(result, whole_frame) or _has_crack_parallax(result, estimate):
            return None
        new_points = find_new_detail(previous.detected_frame.thumbnail, features.thumbnail, transform)
        is_dense = _is_dense(result)
        is_due = now_s >= self._region_search_s + _DENSE_REGION_INTERVAL_S if is_dense else scope is SearchScope.REGIONS
        is_due |= _measure_corner_displacement(result) > (_MAX_DENSE_DISPLACEMENT if is_dense else _MAX_DISPLACEMENT)
        has_ignored_crack = any(map(result.has_crack_in_region, self._ignored_regions))
        if not (is_due or has_ignored_crack):
            is_useful = len(new_points) or (len(doubts.uncertain_points) and not is_dense)
            token_count: float = _DENSE_TOKEN_COUNT if is_dense else 1
            if len(doubts.uncertain_points):  # At a high frame rate, a track needs proportionally more hits.
                token_count *= FrameStep(step_s, 0).weight
            if not is_useful or self._token_count < token_count:
                return result
            self._token_count -= token_count
        layers = self._cache.layers
        if not layers or (not is_dense and now_s >= layers[0].time_s + _SPARSE_FRAME_INTERVAL_S):
            return None
        if is_due:
            self._region_search_s = now_s
        search = self._plan_regions(result, doubts, whole_frame, new_points, is_due=is_due)
        return result if search and not search.regions and not has_ignored_crack else search

    def record_result(self, result: FrameResult, doubts: Doubts | None) -> None:
        """`doubts` is None if the result must not be reused."""
        detected_frame = result.detected_frame
        if not doubts or detected_frame.frame.is_photo:
            self.reset_motion()
            return
        whole_frame = self._previous[2] if self._previous else detected_frame
        if not result.is_propagated:
            self._min_quality_score = min(self._min_quality_score, detected_frame.quality_score)
            if detected_frame.is_searched is None:
                whole_frame, self._min_quality_score = detected_frame, detected_frame.quality_score
                self._wide_search_s = self._region_search_s = self._now_s
            if cpd_cells := detected_frame.detections.cpd_cells:
                self._cache.add_layer(detected_frame, cpd_cells.native, detected_frame.is_searched, self._now_s)
        self._previous = result, doubts, whole_frame

    def reset_motion(self) -> None:
        """Record that the next frame is not registered to the earlier ones."""
        self._previous, self._cache.layers = None, []

    def _has_view_changed(self, result: FrameResult, whole_frame: FrameFeatures) -> bool:
        """Return whether the detector could find something else in the surface that it has already searched."""
        current, layers = result.current_frame, self._cache.layers
        from_whole_frame = layers[0].to_current_frame if layers else result.to_current_frame
        is_early = bool(layers) and self._now_s < layers[0].time_s + _EARLY_S
        max_quality_gain = _MAX_EARLY_QUALITY_GAIN if is_early or _is_dense(result) else _MAX_QUALITY_GAIN
        return (
            current.size_wh != whole_frame.size_wh
            or current.frame.damaged
            or current.quality.problems != whole_frame.quality.problems
            or current.quality_score >= max_quality_gain * self._min_quality_score
            or abs(cmath.log(from_whole_frame.scale_rotation)) > _MAX_ZOOM_AND_ROLL
        )

    def _plan_regions(
        self, result: FrameResult, doubts: Doubts, whole_frame: FrameFeatures, new_points: Points, *, is_due: bool
    ) -> RegionSearch | None:
        """Without `is_due`, only tentative tracks and `new_points` are searched."""
        features, transform = result.current_frame, result.to_current_frame
        contexts = self._cache.measure_contexts(features)
        shape, sources = contexts.shape, self._cache.locate_sources(contexts.shape)
        required = rasterise_points(np.append(transform(doubts.uncertain_points), new_points), shape)
        priorities = np.zeros(shape, np.float32)
        if is_due:
            # Parallax, and change that is too slow to show between two searches, accumulate.
            old_points = find_new_detail(whole_frame.thumbnail, features.thumbnail, sources.layers[0].to_current_frame)
            required = required + rasterise_points(old_points, shape) * (sources.layer_indices == 0)
            points, weights = doubts.weighted_points
            priorities[:] = rasterise_points(transform(points), shape, weights) * (self._now_s - sources.times_s)
        is_required = dilate_grid(required, 1) > 0
        if is_due:
            is_required |= contexts >= sources.contexts + _MIN_CONTEXT_GAIN
        for points in map(transform, doubts.confident_tracks):
            _require_part_of_track(is_required, points[is_inside_box(points, features.content_box)])
        has_surface = contexts > 0
        tile_count = _MAX_DENSE_TILE_COUNT if _is_dense(result) else _MAX_OPTIONAL_TILE_COUNT
        regions = select_regions(is_required & has_surface, priorities * has_surface, tile_count)
        if regions is None:
            return None
        is_searched = np.zeros(shape, bool)
        for region in regions:
            is_searched[region.get_core(shape)] = True
        cpd_cells = result.detected_frame.detections.cpd_cells
        includes_wide_cracks = bool(cpd_cells and cpd_cells.wide) or (
            bool(regions) and self._now_s >= self._wide_search_s + _WIDE_CRACK_INTERVAL_S
        )
        if includes_wide_cracks:
            self._wide_search_s = self._now_s
        reused_cells = sources.warp_cells(has_surface & ~is_searched, _MIN_WINDOW_SCORE)
        return RegionSearch(regions, is_searched, clear_boxes(reused_cells, _list_bars(features)), includes_wide_cracks)


def _require_part_of_track(is_required: Array, points: Points) -> None:
    """Add cells to `is_required`, unless it already covers enough of `points` for a hit."""
    sample_count = 3 * MIN_HIT_SAMPLE_COUNT // 2
    covered_count = np.count_nonzero(add_border(is_required).take(find_bordered_indices(points, is_required.shape)))
    if covered_count < min(sample_count, len(points)):
        nearest_indices = np.abs(points - points[len(points) // 2]).argsort()[:sample_count]
        is_required |= rasterise_points(points[nearest_indices], is_required.shape) > 0


def _has_crack_parallax(result: FrameResult, estimate: MotionEstimate) -> bool:
    """Return whether the cracks have moved otherwise than the frame. A distant background alone does not count."""
    if not (correct_points := estimate.perspective_correction) or not (
        observations := result.detected_frame.observations
    ):
        return False
    points = result.to_current_frame(np.concatenate([item.points[::_PARALLAX_SAMPLE_STEP] for item in observations]))
    return bool(np.quantile(np.abs(correct_points(points) - points), _PARALLAX_QUANTILE) > _MAX_PARALLAX_PX)


def _is_dense(result: FrameResult) -> bool:
    return len(result.detected_frame.detections.windows) >= _DENSE_WINDOW_COUNT


def _measure_corner_displacement(result: FrameResult) -> float:
    width, height = result.current_frame.size_wh
    corners = (complex(x, y) for x in (0, width) for y in (0, height))
    return max(abs(result.to_current_frame(corner) - corner) for corner in corners) / max(width, height)


def _list_bars(features: FrameFeatures) -> list[Box]:
    (left, top, right, bottom), (width, height) = features.content_box, features.size_wh
    bars = (0, 0, left, height), (right, 0, width, height), (0, 0, width, top), (0, bottom, width, height)
    return [bar for bar in bars if min(bar[2] - bar[0], bar[3] - bar[1]) >= _MIN_BAR_PX]
