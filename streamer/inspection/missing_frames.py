"""Distinguishes missing frames from outlying time stamps.

Missing frames offset all later time stamps. Outliers cause offsets that sum to zero once the time stamps return to the
timeline. Each offset is therefore held for `_LOOKAHEAD_FRAME_COUNT` frames before it counts as a gap.
"""

from dataclasses import dataclass, replace

from streamer.inspection.clock import FrameTiming

_MIN_OFFSET_INTERVALS = 0.75
"""The smallest offset, in frame intervals, that implies a missing frame. Time stamp jitter stays below it."""
_LOOKAHEAD_FRAME_COUNT = 30
_MAX_RESIDUAL_FRACTION = 0.25
"""Offsets cancel each other if their sum is at most this fraction of the largest."""
_MIN_SUPPORT_FRAME_COUNT = 6
"""A shorter run of frames beside a gap, or at either end of a source, may consist of outliers."""


@dataclass(frozen=True)
class TimestampOffset[T]:
    """An irregular time stamp step from the frame `start` to the frame `end`."""

    start: T
    end: T
    timing: FrameTiming
    preceding_frame_count: int
    offset_s: float
    is_contradicted: bool
    """True if the image has moved much less than the offset implies."""

    @property
    def missing_count(self) -> int:
        return round(self.offset_s / self.timing.frame_interval_s)


class MissingFrameDetector[T]:
    """`T` is the caller's reference to a frame."""

    def __init__(self) -> None:
        self._pending: list[TimestampOffset[T]] = []
        self._frame_count = 0
        self._jitter_s = 0.0
        """The previous frame's offset, if it was insignificant."""

    @property
    def oldest_pending_s(self) -> float | None:
        return self._pending[0].timing.time_s if self._pending else None

    def add_frame(
        self, previous: T, current: T, timing: FrameTiming, *, is_pts_contradicted: bool
    ) -> list[TimestampOffset[T]]:
        """Return the offsets that are now known to be gaps."""
        offset = TimestampOffset(previous, current, timing, self._frame_count, timing.pts_error_s, is_pts_contradicted)
        # Jitter in the time stamp at either end of a step adds to its offset, and the adjacent step subtracts it again.
        previous_jitter_s, self._jitter_s = self._jitter_s, 0 if _is_significant(offset) else offset.offset_s
        if _is_significant(offset):
            offset = self._cancel_offsets(replace(offset, offset_s=offset.offset_s + previous_jitter_s))
        elif self._pending and self._pending[-1].preceding_frame_count == self._frame_count - 1:
            previous_offset = self._pending.pop()
            offset = replace(previous_offset, offset_s=previous_offset.offset_s + offset.offset_s)
        if _is_significant(offset):
            self._pending.append(offset)
        self._frame_count += 1
        if self._pending and self._pending[0].preceding_frame_count < self._frame_count - _LOOKAHEAD_FRAME_COUNT:
            return self._select_gaps([self._pop_oldest_offset()])
        return []

    def flush_gaps(self) -> list[TimestampOffset[T]]:
        """Return the remaining gaps when a source ends or stalls."""
        gaps = []
        while self._pending:
            gaps += self._select_gaps([self._pop_oldest_offset()])
        self._frame_count = 0
        return gaps

    def _pop_oldest_offset(self) -> TimestampOffset[T]:
        """Outliers at the edge of a gap add to its offset, so the opposite offset on their other side is subtracted."""
        oldest = self._pending.pop(0)
        if not self._pending:
            return oldest
        following = self._pending[0]
        is_adjacent = following.preceding_frame_count - oldest.preceding_frame_count < _MIN_SUPPORT_FRAME_COUNT
        sum_s = oldest.offset_s + following.offset_s
        if is_adjacent and 0 < sum_s < max(oldest.offset_s, following.offset_s):
            return replace(self._pending.pop(0), start=oldest.start, offset_s=sum_s)
        return oldest

    def _cancel_offsets(self, offset: TimestampOffset[T]) -> TimestampOffset[T]:
        """Remove the latest pending offsets that `offset` cancels, and return their sum. If none, return `offset`."""
        sum_s, max_s = offset.offset_s, abs(offset.offset_s)
        residuals_s = {}
        for index, pending in reversed(list(enumerate(self._pending))):
            sum_s, max_s = sum_s + pending.offset_s, max(max_s, abs(pending.offset_s))
            if abs(sum_s) <= _MAX_RESIDUAL_FRACTION * max_s:
                residuals_s[index] = sum_s
        if not residuals_s:
            return offset
        # Sums within one frame interval are equivalent, so that an earlier gap is not merged with the outliers.
        index = min(residuals_s, key=lambda key: round(abs(residuals_s[key]) / offset.timing.frame_interval_s))
        start = self._pending[index].start
        del self._pending[index:]
        return replace(offset, start=start, offset_s=residuals_s[index])

    def _select_gaps(self, offsets: list[TimestampOffset[T]]) -> list[TimestampOffset[T]]:
        def is_boundary_outlier(offset: TimestampOffset[T]) -> bool:
            support_count = min(offset.preceding_frame_count, self._frame_count - offset.preceding_frame_count)
            return offset.is_contradicted and support_count < _MIN_SUPPORT_FRAME_COUNT

        return [offset for offset in offsets if offset.offset_s > 0 and not is_boundary_outlier(offset)]


def _is_significant[T](offset: TimestampOffset[T]) -> bool:
    return abs(offset.offset_s) >= _MIN_OFFSET_INTERVALS * offset.timing.frame_interval_s
