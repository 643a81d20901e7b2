"""Decides when the segmenter examines a tentative track, and which part of it.

The inspector calls no detector. It returns requests, and its caller answers them, possibly on another thread.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from streamer.arrays import Ints
from streamer.inspection.features import DetectedFrame
from streamer.inspection.observations import Observation
from streamer.sources.source import FrameBuffer

_MIN_VIEW_IMPROVEMENT = 1.4
"""A rejected track is examined again once its length times the frame's quality has grown by this factor."""
_FIRST_RETRY_INTERVAL_S = 0.25
"""It is also examined again after this time, which doubles with each attempt."""
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False)
class CrackSample:
    """The arguments of `Detector.verify_crack`."""

    buffer: FrameBuffer
    pixels_xy: Ints
    centre_xy: tuple[float, float]
    width_px: float
    is_retry: bool

    @classmethod
    def from_observations(cls, buffer: FrameBuffer, observations: list[Observation], attempt_index: int = 0) -> Self:
        """The first attempt samples the middle of the centreline. Later ones spread evenly along it."""
        points = np.concatenate([observation.points for observation in observations])
        centre = points[int((0.5 + attempt_index * _GOLDEN_RATIO) % 1 * len(points))]
        pixels_xy = np.concatenate([crack.pixels_xy for observation in observations for crack in observation.cracks])
        width_px = max(observation.outline_width_px for observation in observations)
        return cls(buffer, pixels_xy, (float(centre.real), float(centre.imag)), width_px, attempt_index > 0)


@dataclass(eq=False)
class Verification:
    """The segmenter's verdict on one tentative track."""

    get_verdict: Callable[[], bool] = lambda: True
    """Whether the latest attempt accepted the track. It may block. The caller that answers a request sets it."""
    _attempt_count: int = 0
    _view_score: float = 0
    _retry_time_s: float = 0

    @property
    def is_rejected(self) -> bool:
        return not self.get_verdict()

    @property
    def is_accepted(self) -> bool:
        return self._attempt_count > 0 and not self.is_rejected

    def request_attempt(
        self, frame: DetectedFrame, observations: list[Observation], now_s: float
    ) -> CrackSample | None:
        """Return the sample to examine, or None if no attempt is due."""
        view_score = frame.quality_score * sum(observation.length_px for observation in observations)
        is_due = view_score >= _MIN_VIEW_IMPROVEMENT * self._view_score or now_s >= self._retry_time_s
        if self.is_accepted or not is_due:
            return None
        sample = CrackSample.from_observations(frame.frame.buffer, observations, self._attempt_count)
        self._view_score = max(self._view_score, view_score)
        self._retry_time_s = now_s + _FIRST_RETRY_INTERVAL_S * 2**self._attempt_count
        self._attempt_count += 1
        return sample


type VerificationRequest = tuple[Verification, CrackSample]
