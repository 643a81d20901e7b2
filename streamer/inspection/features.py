"""Per-frame features. They do not depend on other frames, so the detection threads compute them in parallel."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import cv2
import numpy as np

from streamer.arrays import Array
from streamer.detection.detections import Detections
from streamer.events import Box, Quality
from streamer.inspection.alignment import Thumbnail
from streamer.inspection.cell_grid import add_border, find_bordered_indices
from streamer.inspection.geometry import Points, SimilarityTransform
from streamer.inspection.observations import Observation, build_observations
from streamer.inspection.packed_cracks import PackedCracks
from streamer.inspection.quality import assess_quality, find_content_box
from streamer.sources.downscaling import halve_image
from streamer.sources.source import Frame
from streamer.sources.tiled_buffer import TiledFrameBuffer

_MAX_THUMBNAIL_SIZE_PX = 560
_MIN_SHARPNESS = 0.05
_QUALITY_SAMPLE_PX, _QUALITY_SAMPLE_COUNT = 1024, 15


@dataclass(frozen=True, eq=False)
class FrameFeatures:
    """The features that do not require the detector."""

    frame: Frame
    quality: Quality
    content_box: Box
    """The frame's area without black bars."""
    thumbnail: Thumbnail

    @staticmethod
    def from_frame(frame: Frame) -> "FrameFeatures":
        if isinstance(frame.buffer, TiledFrameBuffer):
            return _build_tiled_features(frame, frame.buffer)
        quarter_image = frame.buffer.read_halved_luma(2)
        left, top, right, bottom = find_content_box(quarter_image)
        image, downscale_factor = quarter_image[top:bottom, left:right], 4
        quality = assess_quality(image, damaged=frame.damaged)
        if max(frame.buffer.size_wh) // 2 <= _MAX_THUMBNAIL_SIZE_PX:
            image, downscale_factor = frame.buffer.read_halved_luma(1)[2 * top : 2 * bottom, 2 * left : 2 * right], 2
        while max(image.shape) > _MAX_THUMBNAIL_SIZE_PX and min(image.shape) > 1:
            image, downscale_factor = halve_image(image), 2 * downscale_factor
        to_frame = SimilarityTransform(downscale_factor, 4 * complex(left, top) + (downscale_factor - 1) / 2 * (1 + 1j))
        content_box = 4 * left, 4 * top, 4 * right, 4 * bottom
        return FrameFeatures(frame, quality, content_box, Thumbnail(image, to_frame))

    def attach_detections(self, detections: Detections, is_searched: Array | None = None) -> "DetectedFrame":
        observations = [] if self.frame.damaged else build_observations(detections.cracks)
        return DetectedFrame(
            self.frame, self.quality, self.content_box, self.thumbnail, detections, observations, is_searched
        )

    @property
    def size_wh(self) -> tuple[int, int]:
        return self.frame.buffer.size_wh

    @property
    def quality_score(self) -> float:
        """This frame's weight among frames of the same surface, from 0 to 1. It falls steeply with blur."""
        sharpness = max(1 - (self.quality.blur or 0), _MIN_SHARPNESS)
        is_badly_exposed = not {"dark", "overexposed"}.isdisjoint(self.quality.problems)
        return sharpness**3 * (0.1 if is_badly_exposed else 1)


@dataclass(frozen=True, eq=False)
class DetectedFrame(FrameFeatures):
    detections: Detections
    observations: list[Observation]
    """Empty if the frame is damaged, because decoding artefacts resemble cracks."""
    is_searched: Array | None
    """For each cell, whether it was searched in this frame and not reused. None if the whole frame was searched."""

    @cached_property
    def packed_cracks(self) -> PackedCracks:
        return PackedCracks.from_cracks(self.detections.cracks)

    def split_by_observation(self, sample_values: Array) -> list[Array]:
        """Split an array that has one value for each centreline sample of all `observations`."""
        sample_counts = [len(observation.points) for observation in self.observations]
        return [sample_values[start:end] for start, end in pairwise(accumulate(sample_counts, initial=0))]

    def select_searched_points(self, points: Points) -> Array:
        """Return a mask of the `points` whose result is not reused. That includes those outside the frame."""
        if self.is_searched is None:
            return np.ones(len(points), bool)
        return add_border(self.is_searched, 1).take(find_bordered_indices(points, self.is_searched.shape))


def _build_tiled_features(frame: Frame, buffer: TiledFrameBuffer) -> FrameFeatures:
    """An overview hides blur, so the quality is the median of native-resolution samples that have data."""
    width, height = buffer.size_wh
    side_px = _QUALITY_SAMPLE_PX
    boxes = [(x, y, x + side_px, y + side_px) for y in range(0, height, side_px) for x in range(0, width, side_px)]
    fractions = [buffer.measure_data_fraction(box) for box in boxes]
    min_fraction = 0.9 * max(fractions)
    boxes = [box for box, fraction in zip(boxes, fractions, strict=True) if fraction >= min_fraction]
    samples = (buffer.read_luma(box) for box in boxes[:: math.ceil(len(boxes) / _QUALITY_SAMPLE_COUNT)])
    qualities = [assess_quality(halve_image(sample, 2), damaged=False) for sample in samples]
    qualities.sort(key=lambda quality: (bool(quality.problems), quality.blur or 0))
    image = cv2.cvtColor(buffer.read_thumbnail(buffer.get_overview_size(_MAX_THUMBNAIL_SIZE_PX)), cv2.COLOR_BGR2GRAY)
    thumbnail = Thumbnail(image, SimilarityTransform.from_resize((image.shape[1], image.shape[0]), buffer.size_wh))
    return FrameFeatures(frame, qualities[len(qualities) // 2], (0, 0, width, height), thumbnail)
