"""Reads one frame of an input file, without decoding a video from its start or the whole of an orthomosaic."""

import threading
from contextlib import suppress
from pathlib import Path

import av
import av.format

from streamer.sources.decoder import Decoder
from streamer.sources.discovery import create_file_source
from streamer.sources.source import DecodeFailure, Frame
from streamer.sources.telemetry.capture_time import CaptureTime
from streamer.sources.tiled_regions import open_lazy_buffer
from streamer.sources.video import VideoFile

_PTS_TOLERANCE_S = 1e-4
_SEEK_MARGINS_S = 0, 3, 15
"""In a container without an index, a seek may end after the keyframe that the frame depends on."""
_MAX_RATE_DEVIATION_S = 1


def read_frame(
    path: Path, frame_index: int, pts_s: float | None, stop_event: threading.Event | None = None
) -> Frame | None:
    """Return None if the file has no such frame. The frame may lack its telemetry. Raises `InputError`."""
    source, stop_event = create_file_source(path), stop_event or threading.Event()
    if buffer := open_lazy_buffer(path, frame_index, stop_event):
        return Frame(frame_index, buffer, is_photo=True)
    if isinstance(source, VideoFile) and pts_s is not None:
        for margin_s in _SEEK_MARGINS_S:
            with suppress(av.FFmpegError):
                if frame := _seek_frame(source, frame_index, pts_s, margin_s):
                    return frame
    for item in source.read(stop_event):
        if isinstance(item, Frame) and item.index == frame_index:
            return item
        if stop_event.is_set():
            break
    return None


def _seek_frame(video: VideoFile, frame_index: int, pts_s: float, margin_s: float) -> Frame | None:
    with video.open_container() as container:
        decoder, start_s = Decoder(container, video.location), (container.start_time or 0) / av.time_base
        stream = decoder.stream
        # After a discontinuity, another frame may have the same timestamp.
        is_ambiguous = (
            container.format.flags & av.format.Flags.ts_discont.value
            and abs(frame_index / float(stream.guessed_rate or 1) - pts_s) > _MAX_RATE_DEVIATION_S
        )
        if is_ambiguous or not stream.time_base:
            return None
        container.seek(round((start_s + max(pts_s - margin_s, 0)) / stream.time_base), stream=stream)
        has_keyframe = False
        for packet in container.demux(stream):
            for item in decoder.decode_packet(packet if packet.size else None):
                if isinstance(item, DecodeFailure):
                    continue
                has_keyframe |= bool(item.video_frame.key_frame)
                if item.time_s is None or item.time_s - start_s > pts_s + _PTS_TOLERANCE_S:
                    return None
                if has_keyframe and item.time_s - start_s >= pts_s - _PTS_TOLERANCE_S:
                    return item.build_frame(frame_index, pts_s, CaptureTime(), None)
    return None
