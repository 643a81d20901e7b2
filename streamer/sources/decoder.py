"""Decodes the video packets of a file or stream into upright frames, and flags the frames affected by corruption."""

import io
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import av
import av.container
from av.codec.context import Flags
from av.stream import Disposition
from av.video.frame import PictureType
from PIL.JpegImagePlugin import JpegImageFile

from streamer.cpu_count import get_cpu_count
from streamer.errors import InputError
from streamer.sources.bitstream import (
    FrameNumGapDetector,
    ends_with_zero_run,
    get_nal_length_size,
    has_zero_run_in_slice,
)
from streamer.sources.corruption import PACKET_HISTORY_LENGTH, CorruptionTracker
from streamer.sources.decoder_options import DecoderOptions
from streamer.sources.display import (
    compute_square_size,
    read_non_pinhole_projection,
    read_orientation,
    resample_progressive,
)
from streamer.sources.skipped_frames import SkippedFrameCounter
from streamer.sources.source import MAX_VIDEO_PIXELS, DecodeFailure, Frame
from streamer.sources.telemetry.capture_time import CaptureTime
from streamer.sources.telemetry.telemetry import Telemetry
from streamer.sources.video_buffer import VideoFrameBuffer

_TEXT_CODECS = ("ansi", "bintext", "idf", "xbin")
"""FFmpeg uses these codecs to render text files as video."""
_MAX_B_FRAMES = 16
_MAX_LIVE_THREADS, _MAX_FILE_THREADS = 4, 12
_MAX_THREADED_PIXELS = 150_000_000
"""Each thread holds a frame, so the largest frames get fewer threads."""
_DEFAULT_OPTIONS = DecoderOptions()
_SIZE_LIMIT_OPTIONS = {"max_pixels": str(MAX_VIDEO_PIXELS)}


def open_container(target: str, options: dict[str, str] | None = None, **arguments: Any) -> av.container.InputContainer:
    # FFmpeg decodes a few frames while opening the container, so the size limit must already apply here.
    container = av.open(target, "r", options=_SIZE_LIMIT_OPTIONS | (options or {}), **arguments)
    return cast(av.container.InputContainer, container)


def open_codec_context(stream: av.VideoStream, options: DecoderOptions, *, live: bool) -> av.VideoCodecContext:
    """Return the context that decodes `stream`."""
    codec = stream.codec_context
    codec.options = dict(_SIZE_LIMIT_OPTIONS)  # A stream may change its frame size at any keyframe.
    codec.thread_type = "AUTO"
    # Decoding is over half of the CPU time, but each additional thread adds one frame of latency.
    cpu_count = options.cpu_count or get_cpu_count()
    thread_count = min(cpu_count / 2, _MAX_LIVE_THREADS) if live else min(cpu_count, _MAX_FILE_THREADS)
    codec.thread_count = max(int(min(thread_count, _MAX_THREADED_PIXELS / max(codec.width * codec.height, 1))), 1)
    if codec.is_hwaccel:  # Each thread would hold further frames in GPU memory, and add no speed.
        codec.thread_count = 1
    if codec.name == "hevc":
        # Output frames with a missing reference, flagged as corrupt. By default they are silently discarded.
        codec.flags |= Flags.output_corrupt
    return codec


@dataclass(frozen=True)
class DecodedFrame:
    video_frame: av.VideoFrame
    time_s: float | None
    """The presentation time on the container's clock, which need not start at 0."""
    damaged: bool
    sample_aspect_ratio: float = 1.0
    non_pinhole_projection: Literal["panorama", "fisheye"] | None = None
    skipped_count: int = 0
    """The number of frames immediately before this one that were deliberately not decoded."""

    @property
    def stored_wh(self) -> tuple[int, int]:
        """The size with square pixels, before rotation."""
        return compute_square_size((self.video_frame.width, self.video_frame.height), self.sample_aspect_ratio)

    def build_frame(
        self,
        index: int,
        pts_s: float | None,
        capture_time: CaptureTime,
        telemetry: Telemetry | None,
        max_wait_s: float = 0,
    ) -> Frame:
        orientation = read_orientation(self.video_frame)
        if self.non_pinhole_projection:
            telemetry = replace(
                telemetry or Telemetry(),
                non_pinhole_projection=self.non_pinhole_projection,
                focal_length_35mm_mm=None,
                field_of_view_deg=None,
            )
        return Frame(
            index,
            VideoFrameBuffer(resample_progressive(self.video_frame, self.stored_wh), orientation),
            pts_s,
            capture_time.utc,
            telemetry=telemetry and telemetry.apply_orientation(orientation),
            damaged=self.damaged,
            local_time=capture_time.local,
            max_wait_s=max_wait_s,
            orientation=orientation,
        )


class Decoder:
    """Decodes the main video stream of a container, and continues after corrupt packets."""

    def __init__(
        self,
        container: av.container.InputContainer,
        location: str,
        options: DecoderOptions = _DEFAULT_OPTIONS,
        *,
        live: bool = False,
    ) -> None:
        self.stream = cast(av.VideoStream, container.streams.best("video"))
        if not self.stream or self.stream.disposition & Disposition.attached_pic:
            raise InputError(f"{location}: the input has no video stream")
        codec = self.stream.codec_context
        if codec is None or codec.name in _TEXT_CODECS:
            raise InputError(f"{location}: not a video in a supported codec")
        self._location = location
        self._require_size_within_limit(codec.width * codec.height)
        # The container's ratio overrides the codec's, which may change at any keyframe.
        stream_ratio = self.stream.sample_aspect_ratio
        self._container_aspect_ratio = stream_ratio if stream_ratio != codec.sample_aspect_ratio else None
        self._non_pinhole_projection = read_non_pinhole_projection(self.stream)
        self._has_output_frame = False
        self.codec = codec = open_codec_context(self.stream, options, live=live)
        self._gap_detector = FrameNumGapDetector(codec.extradata) if codec.name == "h264" else None
        self._length_size = get_nal_length_size(codec.name, codec.extradata)
        self._corruption = CorruptionTracker()
        self._packet_index = -1
        self._pts_by_index: dict[int, int | None] = {}
        self._undecoded_indices: set[int] = set()
        self._buffered_frames: list[tuple[av.VideoFrame, int, bool]] = []
        """Each entry is (frame, packet_index, references_previous_gop)."""
        self._after_corrupt_packet = False
        self._deferred_packet: av.Packet[Any] | None = None
        self.skipped_frames = SkippedFrameCounter()
        self._skips_non_reference = self._is_resuming = self._is_drained = self._has_skipped = False
        self._max_pts = -math.inf

    def skip_non_reference_frames(self, should_skip: bool) -> None:
        """No other frame is predicted from those, so this may change before any packet."""
        if should_skip != self._skips_non_reference:
            self._skips_non_reference = should_skip
            self.codec.skip_frame = "NONREF" if should_skip else "DEFAULT"

    def drain_frames(self) -> Iterator[DecodedFrame | DecodeFailure]:
        """Yield the delayed frames, and reset the codec. The next packet to be decoded must be a keyframe."""
        self._has_skipped = False
        if not self._is_drained:
            yield from self.decode_packet(None)
            self.codec.flush_buffers()
            self._is_drained = self._is_resuming = True
            self._undecoded_indices.clear()
            self._max_pts = -math.inf
            if self._gap_detector:
                self._gap_detector.forget_frame_num()

    def skip_packets(self, pts: int | None, count: int = 1) -> Iterator[DecodedFrame | DecodeFailure]:
        """Count packets that are not decoded, and yield the delayed frames once all frames before them are counted."""
        self.skipped_frames.add_packets(self._packet_index, pts, count, is_sent_to_codec=False)
        self._has_skipped = True
        if pts is None or pts > self._max_pts:
            yield from self.drain_frames()

    def decode_packet(self, packet: "av.Packet[Any] | None") -> Iterator[DecodedFrame | DecodeFailure]:
        """Yield the frames that `packet` completes. Pass None at the end of the stream to flush the decoder."""
        if self._has_skipped:
            yield from self.drain_frames()
        # Trailing zeros are valid padding unless they continue into the next packet, so such a packet is deferred.
        if deferred_packet := self._deferred_packet:
            self._deferred_packet = None
            if packet and packet.size and not any(memoryview(packet)[: self._length_size]):
                deferred_packet.is_corrupt = True
            yield from self._decode_packet(deferred_packet)
        if packet and packet.size and self._length_size and ends_with_zero_run(memoryview(packet)):
            self._deferred_packet = packet
        else:
            yield from self._decode_packet(packet)

    def _decode_packet(self, packet: "av.Packet[Any] | None") -> Iterator[DecodedFrame | DecodeFailure]:
        packet_index = self._packet_index = self._packet_index + 1
        found_corruption = packet is not None and self._register_packet(packet, packet_index)
        codec = self.codec
        if packet is not None and not self._has_output_frame and codec.name == "mjpeg":
            self._require_size_within_limit(_read_jpeg_pixel_count(packet))  # FFmpeg reports no size above the limit.
        try:
            frames = codec.decode(packet)
        except av.FFmpegError:
            # Each additional thread can delay an error by one packet.
            for suspect_index in range(packet_index - max(codec.thread_count, 1) + 1, packet_index + 1):
                self._corruption.mark_corrupt(suspect_index)
            frames, found_corruption = [], True
        if found_corruption or any(frame.is_corrupt for frame in frames):
            yield DecodeFailure()
        for frame in frames:
            if not self._buffer_frame(frame, packet_index if frame.pts is None else frame.pts):
                yield from self._flush_frames()
        if packet is None or not packet.size:
            yield from self._flush_frames()

    def _require_size_within_limit(self, pixel_count: int) -> None:
        if pixel_count > MAX_VIDEO_PIXELS:
            raise InputError(
                f"{self._location}: the frame size exceeds the limit of {MAX_VIDEO_PIXELS // 10**6} megapixels"
            )

    def _register_packet(self, packet: "av.Packet[Any]", packet_index: int) -> bool:
        """Record `packet` before it is decoded, and return whether it is corrupt or follows lost packets."""
        # The decoder copies a packet's PTS to its frame, so an index in that field identifies each frame's packet.
        self._pts_by_index[packet_index], packet.pts = packet.pts, packet_index
        self._pts_by_index.pop(packet_index - PACKET_HISTORY_LENGTH, None)
        self._undecoded_indices.discard(packet_index - PACKET_HISTORY_LENGTH)
        if not packet.size:
            return False
        self._undecoded_indices.add(packet_index)
        # After a reset, the codec discards the frames that are predicted from before the keyframe.
        self._is_drained, pts = False, self._pts_by_index[packet_index]
        if self._is_resuming or self._skips_non_reference:
            self.skipped_frames.add_packets(packet_index, pts, is_sent_to_codec=True)
        self._max_pts = max(self._max_pts, -math.inf if pts is None else pts)
        has_gap = self._gap_detector is not None and self._gap_detector.detect_gap(
            memoryview(packet), packet.is_keyframe
        )
        if has_gap:  # Mark this before adding a keyframe, so that the gap belongs to the previous GOP.
            self._corruption.mark_corrupt(packet_index)
        if packet.is_keyframe:
            self._corruption.add_keyframe(packet_index)
        has_corrupt_data = packet.is_corrupt or has_zero_run_in_slice(
            memoryview(packet), self.codec.name, self._length_size
        )
        # In MPEG-TS, FFmpeg flags the packet before the one that lost bytes.
        if has_corrupt_data or self._after_corrupt_packet:
            self._corruption.mark_corrupt(packet_index)
        self._after_corrupt_packet = packet.is_corrupt
        return has_gap or has_corrupt_data

    def _buffer_frame(self, frame: av.VideoFrame, packet_index: int) -> bool:
        """Buffer `frame`, and return whether the buffer must wait for more frames before it is flushed.

        A B-frame is output before some of its reference frames, so their corruption flags are not yet known.
        """
        if frame.is_corrupt:
            self._corruption.mark_corrupt(packet_index)
        is_intra = frame.key_frame or frame.pict_type == PictureType.I
        self._buffered_frames.append((frame, packet_index, self._corruption.add_frame(packet_index, is_intra)))
        self._undecoded_indices.discard(packet_index)
        if frame.pict_type != PictureType.B or len(self._buffered_frames) > _MAX_B_FRAMES:
            self._undecoded_indices = {index for index in self._undecoded_indices if index > packet_index}
        return any(index < packet_index for index in self._undecoded_indices)

    def _flush_frames(self) -> Iterator[DecodedFrame]:
        buffered_frames, self._buffered_frames = self._buffered_frames, []
        for frame, packet_index, references_previous_gop in buffered_frames:
            pts, time_base = self._pts_by_index.get(packet_index), self.stream.time_base
            time_s = None if pts is None or time_base is None else float(pts * time_base)
            damaged = self._corruption.is_frame_affected(packet_index, references_previous_gop)
            aspect_ratio = self._container_aspect_ratio or self.codec.sample_aspect_ratio or 1
            self._has_output_frame = True
            self._is_resuming &= frame.key_frame
            skipped_count = self.skipped_frames.pop_skipped_count(packet_index, pts, is_keyframe=frame.key_frame)
            yield DecodedFrame(frame, time_s, damaged, float(aspect_ratio), self._non_pinhole_projection, skipped_count)


def _read_jpeg_pixel_count(packet: "av.Packet[Any]") -> int:
    with suppress(Exception):  # Pillow raises arbitrary exception types on a corrupt header.
        return math.prod(JpegImageFile(io.BytesIO(bytes(packet))).size)
    return 0
