"""Traces the other cracks that an evidence crop shows, so that a data set does not label them as background."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamer.arrays import Ints
from streamer.detection.detections import Crack, trace_pixels
from streamer.events import Box, Outline
from streamer.inspection.features import DetectedFrame
from streamer.sources.tiled_buffer import TiledFrameBuffer


@dataclass(frozen=True)
class TrackedCracks:
    """The cracks of one frame."""

    entries: list[tuple[Crack, str]]
    """Each crack, with the id that its track has or will have if it is confirmed."""

    @classmethod
    def from_frame(cls, detected_frame: DetectedFrame, track_ids: list[str]) -> "TrackedCracks | None":
        """`track_ids` has one id for each observation. Return None if each crack's own evidence outlines all of it."""
        if detected_frame.frame.is_photo and not isinstance(detected_frame.frame.buffer, TiledFrameBuffer):
            return None
        pairs = zip(detected_frame.observations, track_ids, strict=True)
        return cls([(crack, track_id) for observation, track_id in pairs for crack in observation.cracks])

    def trace_neighbours(self, box: Box, own_cracks: Container[Crack]) -> dict[str, Outline]:
        """Return the outline inside `box` of each crack except `own_cracks`, by id."""
        outlines: dict[str, Outline] = defaultdict(list)
        for index in find_overlapping_boxes(self._boxes_xyxy, box):
            crack, crack_id = self.entries[index]
            if crack not in own_cracks:
                is_inside = ((crack.pixels_xy >= box[:2]) & (crack.pixels_xy < box[2:])).all(axis=1)
                if is_inside.any():
                    outlines[crack_id] += (polygon.tolist() for polygon in trace_pixels(crack.pixels_xy[is_inside]))
        return dict(outlines)

    @cached_property
    def _boxes_xyxy(self) -> Ints:
        return np.array([crack.bbox_xyxy for crack, _ in self.entries], int).reshape(-1, 4)


def find_overlapping_boxes(boxes_xyxy: Ints, box: Box) -> Ints:
    return np.flatnonzero(((boxes_xyxy[:, :2] < box[2:]) & (boxes_xyxy[:, 2:] > box[:2])).all(axis=1))
