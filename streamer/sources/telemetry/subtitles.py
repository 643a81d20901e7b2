"""Finds and opens a video's subtitle sidecar, and parses the cues of a sidecar or an embedded track."""

import os
from collections import defaultdict
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import av

from streamer.errors import InputError
from streamer.files import format_path, require_readable_file
from streamer.sources.decoder import open_container
from streamer.sources.telemetry.capture_time import find_timestamp
from streamer.sources.telemetry.cues import parse_cue
from streamer.sources.telemetry.telemetry import Telemetry, TelemetryLogger
from streamer.sources.telemetry.timed_track import TimedTrack

MAX_SIDECAR_BYTES = 100 * 10**6
"""FFmpeg loads the whole file. An hour of 400-byte cues at 60 fps is 86 MB."""

_MAX_OVERRUN_S = 3.0
_SIDECAR_SUFFIXES = (".srt", ".ass")
_MAX_CUE_BYTES = 8192


def parse_subtitle(payload: bytes) -> tuple[Telemetry | None, datetime | None]:
    text = payload[:_MAX_CUE_BYTES].decode(errors="replace")
    timestamp = find_timestamp(text)
    return parse_cue(text), timestamp and timestamp.replace(tzinfo=None)


def find_sidecar(video_path: Path) -> Path | None:
    """Return the subtitle file with the same stem as `video_path`, matched case-insensitively, or None."""
    for suffix in _SIDECAR_SUFFIXES:
        for spelling in (suffix.upper(), suffix):
            if os.path.lexists(path := video_path.parent / f"{video_path.stem}{spelling}"):
                return path
    try:
        status = video_path.parent.stat()
        names_by_stem = _list_sidecars(video_path.parent.absolute(), (status.st_ino, status.st_mtime_ns))
    except OSError:  # A directory's permissions may allow reading its files but not listing them.
        return None
    return min(
        (video_path.parent / name for name in names_by_stem.get(video_path.stem.casefold(), ())),
        key=lambda path: (path.stem != video_path.stem, _SIDECAR_SUFFIXES.index(path.suffix.lower()), path),
        default=None,
    )


@lru_cache(maxsize=16)
def _list_sidecars(directory: Path, version: object) -> dict[str, list[str]]:
    """Return the names by case-folded stem. `version` must change with the directory, to invalidate the cache."""
    names_by_stem = defaultdict(list)
    for path in directory.iterdir():
        if path.suffix.lower() in _SIDECAR_SUFFIXES:
            names_by_stem[path.stem.casefold()].append(path.name)
    return names_by_stem


def open_sidecar(path: Path, warn: TelemetryLogger) -> TimedTrack | None:
    name = format_path(Path(path.name))
    try:
        require_readable_file(path)
        if path.stat().st_size > MAX_SIDECAR_BYTES:
            raise InputError(f"{name} exceeds the limit of {MAX_SIDECAR_BYTES // 10**6} MB, so it is not read")
        container = open_container(str(path.absolute()), format=path.suffix[1:].lower())
        track = TimedTrack(container, 0, 0, parse_subtitle, warn)
    except InputError as error:
        warn(str(error))
    except (av.FFmpegError, OSError) as error:
        warn(f"{name} cannot be read: {error.strerror}")
    else:
        if track.first_start_s is not None:
            return track
        track.close()
        warn(f"{name} has no cue with a timing line, such as 00:00:01,000 --> 00:00:02,000")
    return None


def warn_if_no_positions(path: Path, track: TimedTrack, warn: TelemetryLogger) -> None:
    """Call this after the last frame, and only for a sidecar: an embedded track may contain ordinary captions."""
    name = format_path(Path(path.name))
    if not track.has_started:
        warn(f"{name} starts at {track.first_start_s:.1f} s, after the video has ended")
    elif not track.has_seen_fix:
        warn(f"no cue in {name} has a position: the drone had no fix, or uses an unsupported format")
    elif track.has_later_samples(_MAX_OVERRUN_S):
        warn(f"{name} is longer than the video; if the video's start was trimmed, every position is wrong")
