"""Matches the samples of a subtitle or metadata track to video frames by time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

import av
import av.container
from av.stream import Discard

from streamer.sources.telemetry.capture_time import CaptureTime
from streamer.sources.telemetry.telemetry import Telemetry, TelemetryLogger

type SampleParser = Callable[[bytes], tuple[Telemetry | None, datetime | None]]
"""Returns the telemetry and the wall clock time in one packet."""

_START_TOLERANCE_S = 0.005
"""Sample times are rounded, so a sample may appear to start just after its frame."""
_END_TOLERANCE_S = 0.25
"""A sample stays valid for this long after its end, to cover short gaps between samples."""


@dataclass(frozen=True)
class _Sample:
    start_s: float
    end_s: float
    telemetry: Telemetry | None = None
    local_time: datetime | None = None


class TimedTrack:
    """Reads samples in step with the video, with a separate demuxer, since one may be stored long after its frame."""

    def __init__(
        self,
        container: av.container.InputContainer,
        stream_index: int,
        start_s: float,
        parse_sample: SampleParser,
        warn: TelemetryLogger,
    ) -> None:
        self._container, self._warn = container, warn
        self._description = "subtitles" if container.streams[stream_index].type == "subtitle" else "metadata samples"
        self._samples = self._read_samples(stream_index, start_s, parse_sample)
        self._current, self._next = _Sample(-math.inf, -math.inf), next(self._samples, None)
        self._clock_sample = self._next
        self.first_start_s = self._next.start_s if self._next else None
        """None if the track is empty."""
        self.has_seen_fix = False
        self._last_pts_s = 0.0

    @property
    def has_started(self) -> bool:
        return self._current.start_s > -math.inf

    def get_telemetry(self, pts_s: float) -> Telemetry | None:
        """Advance to `pts_s`, and return the telemetry that is valid then."""
        self._last_pts_s = pts_s
        while self._next and self._next.start_s <= pts_s + _START_TOLERANCE_S:
            self._current, self._next = self._next, next(self._samples, None)
            self.has_seen_fix |= self._current.telemetry is not None and self._current.telemetry.has_fix
            if self._current.local_time:
                self._clock_sample = self._current
        sample = self._current
        if sample.start_s - _START_TOLERANCE_S <= pts_s <= sample.end_s + _END_TOLERANCE_S:
            return sample.telemetry
        if self.has_seen_fix and self._next is None and pts_s > sample.end_s + 1:
            self._warn(f"the {self._description} end at {sample.end_s:.1f} s, so later frames have no position")
        return None

    def has_later_samples(self, margin_s: float) -> bool:
        """Return whether a sample starts over `margin_s` after the last frame. This consumes the remaining samples."""
        return any(sample.start_s > self._last_pts_s + margin_s for sample in self._samples)

    def get_local_time(self, pts_s: float) -> datetime | None:
        """Extrapolate the wall clock from the latest sample that has one. Call `get_telemetry` first."""
        sample = self._clock_sample
        return CaptureTime(local=sample.local_time).add_seconds(pts_s - sample.start_s).local if sample else None

    def close(self) -> None:
        self._container.close()

    def _read_samples(self, stream_index: int, start_s: float, parse_sample: SampleParser) -> Iterator[_Sample]:
        for stream in self._container.streams:
            if stream.index != stream_index:
                stream.discard = Discard.all
        has_length_prefix = self._container.streams[stream_index].name == "mov_text"
        try:
            for packet in self._container.demux(stream_index):
                data = bytes(packet)
                payload = data[2 : 2 + int.from_bytes(data[:2])] if has_length_prefix else data
                if payload and packet.pts is not None:
                    time_s = float(packet.pts * packet.time_base) - start_s
                    yield _Sample(
                        time_s, time_s + float((packet.duration or 0) * packet.time_base), *parse_sample(payload)
                    )
        except av.FFmpegError as error:
            self._warn(f"the {self._description} cannot be read completely: {error.strerror}")
