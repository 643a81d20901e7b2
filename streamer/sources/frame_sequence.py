"""Reads arrays in memory as the frames of one video."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2

from streamer.arrays import Array
from streamer.events import Box
from streamer.sources.source import Frame, FrameBuffer


@dataclass(frozen=True)
class FrameSequence:
    images: Iterable[Array]
    """uint8, and greyscale or BGR."""
    fps: float
    location = "frames"
    live = False

    def read(self, stop_event: threading.Event) -> Iterator[Frame]:
        for index, image in enumerate(self.images):
            buffer = FrameBuffer(image) if image.ndim == 2 else _BgrFrameBuffer(image)
            yield Frame(index, buffer, pts_s=round(index / self.fps, 6))


class _BgrFrameBuffer(FrameBuffer):
    def __init__(self, bgr: Array) -> None:
        super().__init__(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY))
        self._bgr = bgr

    def _convert_to_bgr(self, box: Box) -> Array:
        left, top, right, bottom = box
        return self._bgr[top:bottom, left:right].copy()
