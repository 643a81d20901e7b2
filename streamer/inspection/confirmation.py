"""Decides when a tentative track is confirmed or deleted, at any frame rate and camera speed.

A track has a hit score. Each frame changes it by a weight that grows with the time and the displacement since the
previous detected frame, so a few widely spaced frames count as much as many similar ones. The segmenter must
also accept the track.
"""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from streamer.arrays import Floats
from streamer.events import Box
from streamer.inspection.features import DetectedFrame
from streamer.inspection.geometry import Points, SimilarityTransform, is_inside_box
from streamer.inspection.observations import Observation
from streamer.inspection.verification import Verification

_CONFIRMATION_HIT_SCORE, _DELETION_HIT_SCORE = 5, -2
_VERIFICATION_HIT_SCORE = 3
"""A track is verified shortly before it can be confirmed. Most false tracks never get this far."""
_MISS_PENALTY = 0.5
"""A hit adds the frame's weight to the hit score, and a miss subtracts this fraction of it."""
_HIGH_CONFIDENCE_SCORE = 0.97
"""A crack with at least this detector score is detected consistently from frame to frame."""
_MEDIUM_CONFIDENCE_SCORE = 0.9
_MAX_WEIGHT_PER_S = 32
"""Frames at a higher rate than this are too similar to have a weight of 1 each."""
_CONFIRMATION_DISPLACEMENT = 0.3
"""Hits in consecutive frames confirm a track once the view has moved by this fraction of the frame."""
_MAX_WEIGHT, _MAX_HIGH_CONFIDENCE_WEIGHT = 4, 6
# A step of this duration or this fraction of the frame is sparse: a crack may appear in only one frame.
SPARSE_DURATION_S, _SPARSE_DISPLACEMENT = 0.9, 0.15
_BORDER_PX = 16
MIN_HIT_SAMPLE_COUNT = 10
"""A detection is a hit only if this many of its samples, or half of them, are not reused from an earlier frame."""
_MAX_FIRST_HIT_SCORE = 4
_UNREPEATABLE_DURATION_S = 0.25
"""If searches are this far apart, a crack near the frame's edge can leave the view between two of them."""
# The detector is expected to find a crack if this fraction or this length of it is inside the frame.
_MIN_VISIBLE_FRACTION, _MIN_VISIBLE_LENGTH_PX = 0.75, 300


@dataclass(frozen=True)
class FrameStep:
    """The interval between two consecutive detected frames."""

    duration_s: float
    displacement: float
    """As a fraction of the frame's width or height."""
    propagated_count: int = 0
    """The number of frames between the two."""

    @property
    def weight(self) -> float:
        time_weight = min(_MAX_WEIGHT_PER_S * self.duration_s, 1)
        return max(time_weight, _MAX_WEIGHT * min(self.displacement / _CONFIRMATION_DISPLACEMENT, 1))

    @property
    def high_confidence_weight(self) -> float:
        """Between two high-confidence detections, all the time counts as hits, whether or not it has frames."""
        return max(self.weight, min(_MAX_WEIGHT_PER_S * self.duration_s, _MAX_HIGH_CONFIDENCE_WEIGHT))

    @property
    def observation_count(self) -> int:
        """The number of ordinary frames that one frame replaces in the map and in merge votes."""
        return _MAX_WEIGHT if self.is_sparse else math.ceil(self.weight)

    @property
    def is_sparse(self) -> bool:
        return self.duration_s >= SPARSE_DURATION_S or self.displacement >= _SPARSE_DISPLACEMENT

    @property
    def may_be_last(self) -> bool:
        """Whether a crack could leave the view during such a step, although every frame would have confirmed it."""
        return self.is_sparse or (self.propagated_count > 0 and self.duration_s >= _UNREPEATABLE_DURATION_S)


FIRST_STEP = FrameStep(math.inf, math.inf)
"""The step to a frame that has no registered predecessor."""


@dataclass(eq=False)
class ConfirmationState:
    """The evidence for one tentative track."""

    points: Points
    """The centreline at the last hit, in the current frame's pixels."""
    lengths_px: Floats
    max_score: float
    has_sparse_step: bool
    """True if `may_be_last` has held for a step, and only hits followed, as in an overloaded stream's bursts."""
    is_contradicted: bool = False
    """True if a frame that shows the track's position has missed it."""
    hit_score: float = 1
    verification: Verification = field(default_factory=Verification)

    @classmethod
    def from_first_hit(cls, observations: list[Observation], step: FrameStep) -> Self:
        state = cls(*_concatenate_samples(observations), _get_max_score(observations), step.may_be_last)
        if step.propagated_count and has_high_confidence(observations):
            # On average, half of the frames that were not searched have shown the crack.
            skipped_weight = min(_MAX_WEIGHT_PER_S * step.duration_s / (step.propagated_count + 1), 1)
            state.hit_score = min(1 + skipped_weight * step.propagated_count / 2, _MAX_FIRST_HIT_SCORE)
        return state

    @property
    def is_confirmable(self) -> bool:
        return self.verification.is_accepted and self.hit_score >= _CONFIRMATION_HIT_SCORE

    @property
    def is_confirmable_on_exit(self) -> bool:
        """Whether to confirm the track if no later frame can show it. It is then as reliable as a crack in a photo."""
        min_score = _MEDIUM_CONFIDENCE_SCORE if self.hit_score > 1 else _HIGH_CONFIDENCE_SCORE
        is_reliable = self.verification.is_accepted and not self.is_contradicted and self.max_score >= min_score
        return self.is_confirmable or (is_reliable and self.has_sparse_step)

    def is_nearly_confirmable(self, step: FrameStep) -> bool:
        """Whether the track may need its verification by the next frame, if that follows after a similar `step`."""
        return self.max_score >= _HIGH_CONFIDENCE_SCORE or self.hit_score >= min(
            _VERIFICATION_HIT_SCORE, _CONFIRMATION_HIT_SCORE - step.weight
        )

    @property
    def is_expired(self) -> bool:
        return self.hit_score <= _DELETION_HIT_SCORE

    def apply_motion(self, transform: SimilarityTransform) -> None:
        self.points = transform(self.points)

    def add_step(self, step: FrameStep, *, is_hit: bool) -> None:
        self.has_sparse_step = step.may_be_last or (self.has_sparse_step and is_hit)

    def add_hit(self, observations: list[Observation], step: FrameStep) -> None:
        score = _get_max_score(observations)
        is_high_confidence_pair = min(score, self.max_score) >= _HIGH_CONFIDENCE_SCORE
        self.hit_score += step.high_confidence_weight if is_high_confidence_pair else step.weight
        if self.verification.is_rejected:  # Otherwise it would take long to expire after it has left the view.
            self.hit_score = min(self.hit_score, _CONFIRMATION_HIT_SCORE)
        self.max_score = max(self.max_score, score)
        self.points, self.lengths_px = _concatenate_samples(observations)

    def add_miss(self, step: FrameStep) -> None:
        self.hit_score -= _MISS_PENALTY * step.weight
        self.is_contradicted = True

    def is_visible_in(self, content_box: Box, from_current_frame: SimilarityTransform | None = None) -> bool:
        """Return whether enough of the track is inside a frame's `content_box` for the detector to find it."""
        points = from_current_frame(self.points) if from_current_frame else self.points
        visible_length_px = self.lengths_px @ is_inside_box(points, content_box, _BORDER_PX)
        return bool(visible_length_px >= min(_MIN_VISIBLE_FRACTION * self.lengths_px.sum(), _MIN_VISIBLE_LENGTH_PX))


def is_detected_again(observations: list[Observation], detected_frame: DetectedFrame) -> bool:
    is_searched = detected_frame.select_searched_points(_concatenate_samples(observations)[0])
    return bool(np.count_nonzero(is_searched) >= min(MIN_HIT_SAMPLE_COUNT, len(is_searched) / 2))


def has_high_confidence(observations: list[Observation]) -> bool:
    return _get_max_score(observations) >= _HIGH_CONFIDENCE_SCORE


def _get_max_score(observations: list[Observation]) -> float:
    return max((crack.score for observation in observations for crack in observation.cracks), default=0)


def _concatenate_samples(observations: list[Observation]) -> tuple[Points, Floats]:
    return (
        np.concatenate([observation.points for observation in observations]),
        np.concatenate([observation.lengths_px for observation in observations]),
    )
