"""Serves regions of whole frames, which are read again from the input files."""

import threading
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import cv2

from streamer.errors import InputError
from streamer.events import encode
from streamer.exports.images import encode_jpeg
from streamer.exports.video_seeking import read_frame
from streamer.files import require_readable_file
from streamer.messaging.requests import FrameRequest
from streamer.sources.source import FrameBuffer
from streamer.store.reader import StoreReader

_CACHED_FRAME_COUNT = 2
_MAX_READ_PIXELS = 70_000_000
"""A larger region of an orthomosaic is cut from its overview."""
_OVERVIEW_SIDE_PX = 4096
_JPEG_QUALITY = 97


class FrameService:
    """Use it from one thread."""

    def __init__(self, directory: Path, stop_event: threading.Event) -> None:
        self._directory, self._stop_event = directory, stop_event
        self._get_buffer = lru_cache(_CACHED_FRAME_COUNT)(self._read_buffer)

    def build_reply(self, request: FrameRequest) -> list[bytes]:
        buffer = self._get_buffer(request.pass_id, request.frame_index, request.pts_s)
        width, height = buffer.size_wh
        left, top, right, bottom = box = request.bbox_xyxy
        if not (0 <= left < right <= width and 0 <= top < bottom <= height):
            raise InputError(f"bbox_xyxy={list(box)} is not inside the frame of {width} × {height} px")
        if (right - left) * (bottom - top) <= _MAX_READ_PIXELS:
            bgr = buffer.read_bgr(box)
        else:
            scale = _OVERVIEW_SIDE_PX / max(width, height)
            overview = buffer.read_thumbnail((max(round(width * scale), 1), max(round(height * scale), 1)))
            left, top, right, bottom = (round(scale * value) for value in box)
            bgr = overview[top : max(bottom, top + 1), left : max(right, left + 1)]
        size_wh = tuple(max(round(side / request.reduction), 1) for side in (box[2] - box[0], box[3] - box[1]))
        jpeg = encode_jpeg(cv2.resize(bgr, size_wh, interpolation=cv2.INTER_AREA), _JPEG_QUALITY)
        return [encode({"size_wh": size_wh}), jpeg]

    def _read_buffer(self, pass_id: int, frame_index: int, pts_s: float | None) -> FrameBuffer:
        with closing(StoreReader(self._directory)) as reader:
            source_pass = reader.read_passes().get(pass_id)
        if source_pass is None or (file := source_pass.provenance.file) is None:
            raise InputError(f"pass_id={pass_id} is not a pass over a file")
        require_readable_file(source_pass.local_path)
        if not file.matches_file(source_pass.local_path):
            raise InputError(f"{source_pass.status.location} has changed since it was analysed")
        if (frame := read_frame(source_pass.local_path, frame_index, pts_s, self._stop_event)) is None:
            raise InputError(f"{source_pass.name} has no frame with frame_index={frame_index}")
        return frame.buffer
