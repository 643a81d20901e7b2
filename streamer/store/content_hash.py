"""Hashes the media content of a file, which stays the same when its name or its metadata changes."""

import hashlib
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamer.arrays import Gray
from streamer.sources.decoder import Decoder
from streamer.sources.photo import PhotoFile
from streamer.sources.source import Frame
from streamer.sources.video import VideoFile

_JPEG_START = b"\xff\xd8\xff"
_JPEG_MARKER_PATTERN = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
"""Excludes stuffed bytes, fill bytes, and the markers without a length other than EOI (ITU-T T.81, B.1.1)."""
_JPEG_END_MARKER, _JPEG_SCAN_MARKER = 0xD9, 0xDA
_JPEG_METADATA_MARKERS = frozenset({*range(0xE0, 0xF0), 0xFE})
"""APP0 to APP15, and COM."""
_MAX_JPEG_BYTES = 1_000_000_000
_ORIENTATION_SAMPLES_PER_SIDE = 64


def compute_content_sha256(source: PhotoFile | VideoFile) -> str | None:
    """Return None if the content cannot be read. The source's reader then reports the cause."""
    # Parsers raise arbitrary exception types on corrupt files, and one file must not stop the others.
    with suppress(Exception), _suppress_thread_logs():
        if isinstance(source, VideoFile):
            return _hash_video_packets(source)
        if _is_jpeg(source.path):
            return _hash_jpeg_segments(source.path)
        return source.compute_tiled_sha256() or _hash_photo_pixels(source.path)
    return None


@contextmanager
def _suppress_thread_logs() -> Iterator[None]:
    """The readers log the same warnings again when the file is analysed."""
    thread_id, handlers = threading.get_ident(), list(logging.getLogger("streamer").handlers)

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    for handler in handlers:
        handler.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_from_other_thread)


def _hash_video_packets(video: VideoFile) -> str | None:
    digest, byte_count = hashlib.sha256(), 0
    with video.open_container() as container:
        for packet in container.demux(Decoder(container, video.location).stream):
            if packet.size:
                digest.update(packet)
                byte_count += packet.size
    return digest.hexdigest() if byte_count else None


def _is_jpeg(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_JPEG_START)) == _JPEG_START


def _hash_jpeg_segments(path: Path) -> str | None:
    """Hash the tables and scans of the first image. This is many times faster than decoding it."""
    if path.stat().st_size > _MAX_JPEG_BYTES:
        return None
    data, digest, has_scan = path.read_bytes(), hashlib.sha256(), False
    match = _JPEG_MARKER_PATTERN.search(data)
    while match and (marker := match[0][1]) != _JPEG_END_MARKER:
        start = match.start()
        end = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        match = _JPEG_MARKER_PATTERN.search(data, end)
        if marker == _JPEG_SCAN_MARKER:  # The entropy-coded data extends to the next marker.
            end, has_scan = match.start() if match else len(data), True
        if marker not in _JPEG_METADATA_MARKERS:
            digest.update(memoryview(data)[start:end])
    return digest.hexdigest() if has_scan else None


def _hash_photo_pixels(path: Path) -> str:
    digest = hashlib.sha256()
    for frame in PhotoFile(path).read(threading.Event()):
        if not isinstance(frame, Frame):
            continue
        luma = _normalise_orientation(frame.buffer.read_luma())
        digest.update(repr(luma.shape).encode())
        digest.update(luma.copy(order="C"))
    return digest.hexdigest()


def _normalise_orientation(luma: Gray) -> Gray:
    """Return the same view for all eight rotations and reflections of an image, since the orientation is metadata."""
    step = max(min(luma.shape) // _ORIENTATION_SAMPLES_PER_SIDE, 1)
    views = [image[::y_step, ::x_step] for image in (luma, luma.T) for y_step in (1, -1) for x_step in (1, -1)]
    return min(views, key=lambda view: (view.shape, view[::step, ::step].tobytes()))
