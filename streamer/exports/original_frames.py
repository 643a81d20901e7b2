"""Supplies a surface's keyframes at the highest resolution that is still available.

The store reduces large frames. Those are read again from the original file if it is unchanged. Otherwise the stored
image is used, together with the evidence crops, which have the native resolution.
"""

import logging
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from streamer.arrays import Gray
from streamer.errors import InputError
from streamer.events import Box
from streamer.exports.images import decode_jpeg, encode_jpeg, read_jpeg_size
from streamer.exports.keyframe_images import list_posed_images
from streamer.files import wrap_write_errors
from streamer.inspection.undistortion import undistort_image
from streamer.mapping.homography import build_resize_matrix
from streamer.mapping.posed_image import PosedImage, build_viewport
from streamer.mapping.surface import Surface, SurfaceKeyframe
from streamer.results.snapshot import InspectionSnapshot, SourcePass
from streamer.sources.discovery import create_file_source
from streamer.sources.source import Frame, FrameBuffer
from streamer.sources.tiled_regions import open_lazy_buffer
from streamer.store.reader import StoreReader

log = logging.getLogger(__name__)

_MAX_CACHED_PIXELS = 160_000_000
_MAX_UNTILED_PIXELS, _TILE_PX, _TILE_STRIDE_PX = 64_000_000, 3072, 2048
_EXTRACTED_JPEG_QUALITY = 95


class OriginalFrames:
    def __init__(self, snapshot: InspectionSnapshot, reader: StoreReader, temporary_directory: Path) -> None:
        """`temporary_directory` receives the keyframes of videos, which can be decoded only in order."""
        self.missing_files: dict[str, None] = {}
        """The names of the inputs whose reduced images are used, as an ordered set."""
        self._snapshot, self._reader, self._temporary_directory = snapshot, reader, temporary_directory
        self._buffers: OrderedDict[Hashable, FrameBuffer] = OrderedDict()
        self._availability: dict[int, bool] = {}
        self._unextracted_indices: dict[int, set[int]] = defaultdict(set)
        self._evidence_ids: dict[tuple[int, int], list[str]] = defaultdict(list)
        for view in (view for finding in snapshot.findings for view in finding.list_views()):
            self._evidence_ids[view.pass_id, view.crack.best_frame_index].append(view.crack.evidence_id)

    def list_images(self, surface: Surface) -> Iterator[PosedImage]:
        """Yield greyscale images whose `size_wh` is their true resolution."""
        stored_images = list_posed_images(surface, self._snapshot, self._reader)
        for posed, image in zip(surface.keyframes, stored_images, strict=True):
            jpeg, source_pass = self._reader.read_keyframe_jpeg(posed.id), self._snapshot.passes[posed.pass_id]
            stored_wh = read_jpeg_size(jpeg) if jpeg else None
            if stored_wh != image.size_wh and self._is_file_available(source_pass):
                self._unextracted_indices[posed.pass_id].add(posed.keyframe.frame_index)
                yield from self._list_original_tiles(posed, image)
                continue
            if stored_wh != image.size_wh:
                self.missing_files[source_pass.name] = None
                yield from self._list_evidence_crops(posed, image)
            if stored_wh:
                yield replace(
                    image,
                    matrix=image.matrix @ build_resize_matrix(stored_wh, image.size_wh),
                    size_wh=stored_wh,
                    read_pixels=self._bind_jpeg(posed.id, partial(self._reader.read_keyframe_jpeg, posed.id)),
                )

    def _is_file_available(self, source_pass: SourcePass) -> bool:
        if source_pass.id not in self._availability:
            file = source_pass.provenance.file
            self._availability[source_pass.id] = bool(file and file.matches_file(source_pass.local_path))
        return self._availability[source_pass.id]

    def _list_original_tiles(self, posed: SurfaceKeyframe, image: PosedImage) -> Iterator[PosedImage]:
        def read_box(box: Box | None, _max_reduction: float) -> Gray | None:
            try:
                buffer = self._get_buffer(posed.id, partial(self._read_original, posed))
                return buffer.read_luma(box) if buffer else None
            except InputError as error:
                _log_read_error(error)
                return None

        width, height = image.size_wh
        if width * height <= _MAX_UNTILED_PIXELS:
            yield replace(image, read_pixels=partial(read_box, None))
            return
        for top, left in product(range(0, height, _TILE_STRIDE_PX), range(0, width, _TILE_STRIDE_PX)):
            box = left, top, min(left + _TILE_PX, width), min(top + _TILE_PX, height)
            yield _crop_image(image, box, partial(read_box, box))

    def _list_evidence_crops(self, posed: SurfaceKeyframe, image: PosedImage) -> Iterator[PosedImage]:
        def read_jpeg(evidence_id: str) -> bytes | None:
            return evidence.jpeg if (evidence := self._reader.read_evidence(evidence_id)) else None

        if posed.keyframe.telemetry and posed.keyframe.telemetry.lens:  # A crop still has the lens's distortion.
            return
        for evidence_id in self._evidence_ids[posed.pass_id, posed.keyframe.frame_index]:
            if evidence := self._reader.read_evidence(evidence_id):
                read_pixels = self._bind_jpeg(evidence_id, partial(read_jpeg, evidence_id))
                yield _crop_image(image, evidence.bbox_xyxy, read_pixels)

    def _bind_jpeg(self, key: Hashable, read_jpeg: Callable[[], bytes | None]) -> Callable[[float], Gray | None]:
        def read_pixels(_max_reduction: float) -> Gray | None:
            buffer = self._get_buffer(key, lambda: _decode_luma(jpeg) if (jpeg := read_jpeg()) else None)
            return buffer.read_luma() if buffer else None

        return read_pixels

    def _get_buffer(self, key: Hashable, read_buffer: Callable[[], FrameBuffer | None]) -> FrameBuffer | None:
        """A cache of the most recently used frames, which always keeps the latest."""
        if (buffer := self._buffers.pop(key, None) or read_buffer()) is None:
            return None
        self._buffers[key] = buffer
        pixel_count = sum(cached.size_wh[0] * cached.size_wh[1] for cached in self._buffers.values())
        while pixel_count > _MAX_CACHED_PIXELS and len(self._buffers) > 1:
            width, height = self._buffers.popitem(last=False)[1].size_wh
            pixel_count -= width * height
        return buffer

    def _read_original(self, posed: SurfaceKeyframe) -> FrameBuffer | None:
        source_pass, keyframe = self._snapshot.passes[posed.pass_id], posed.keyframe
        if keyframe.is_photo:
            buffer = open_lazy_buffer(source_pass.local_path, keyframe.frame_index, threading.Event())
            buffer = buffer or next((frame.buffer for frame in _read_frames(source_pass, {keyframe.frame_index})), None)
        else:
            with wrap_write_errors(self._temporary_directory):
                for frame in _read_frames(source_pass, self._unextracted_indices.pop(source_pass.id, set())):
                    jpeg = encode_jpeg(frame.buffer.read_luma(), _EXTRACTED_JPEG_QUALITY)
                    (self._temporary_directory / f"{source_pass.id}-{frame.index}.jpg").write_bytes(jpeg)
            path = self._temporary_directory / f"{source_pass.id}-{keyframe.frame_index}.jpg"
            buffer = _decode_luma(path.read_bytes()) if path.exists() else None
        if buffer and keyframe.telemetry and keyframe.telemetry.lens:
            return FrameBuffer(undistort_image(buffer.read_luma(), keyframe.telemetry.lens))
        return buffer


def _read_frames(source_pass: SourcePass, frame_indices: set[int]) -> Iterator[Frame]:
    if not frame_indices:
        return
    last_index = max(frame_indices)
    try:
        for item in create_file_source(source_pass.local_path).read(threading.Event()):
            if isinstance(item, Frame) and item.index in frame_indices:
                yield item
            if isinstance(item, Frame) and item.index >= last_index:
                return
    except InputError as error:
        _log_read_error(error)


def _log_read_error(error: InputError) -> None:
    log.warning("%s; the cracks that only this file shows are not compared", error)


def _decode_luma(jpeg: bytes) -> FrameBuffer:
    return FrameBuffer(cv2.cvtColor(decode_jpeg(jpeg), cv2.COLOR_BGR2GRAY))


def _crop_image(image: PosedImage, box: Box, read_pixels: Callable[[float], Gray | None]) -> PosedImage:
    origin_xy, size_wh = np.array(box[:2]), (box[2] - box[0], box[3] - box[1])
    regions = (np.reshape(image.ignored_regions, (-1, 2, 2)) * image.size_wh - origin_xy) / size_wh
    return replace(
        image,
        matrix=image.matrix @ build_viewport(-origin_xy, 1),
        size_wh=size_wh,
        read_pixels=read_pixels,
        ignored_regions=tuple(map(tuple, regions.reshape(-1, 4).tolist())),
    )
