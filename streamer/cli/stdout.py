"""Formats events and prints them to standard output."""

import os
import sys

from streamer.errors import OutputError
from streamer.events import CoverageEvent, CrackEvent, Event, PreviewEvent, ReviewEvent, StatusEvent
from streamer.plurals import format_count
from streamer.results.graded_width import select_width_field


def print_line(line: bytes) -> bool:
    """Return False if the reading process has closed the pipe, as `head` does."""
    try:
        sys.stdout.buffer.write(line + b"\n")
        sys.stdout.buffer.flush()
    except OSError as error:
        # Redirect stdout to the null device, or Python raises the same error when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return False
        raise OutputError(f"cannot write to standard output: {error.strerror}") from None
    return True


def format_event(event: Event) -> str:
    if isinstance(event, CrackEvent):
        return f"{event.source}  crack {event.id[:8]} {event.state}: {_describe_crack(event)}"
    if isinstance(event, CoverageEvent):
        first = "the start" if event.from_frame_index is None else f"frame {event.from_frame_index}"
        last = "the end" if event.to_frame_index is None else f"frame {event.to_frame_index}"
        return f"{event.source}  coverage gap from {first} to {last}: {event.reason}"
    if isinstance(event, PreviewEvent):
        return f"{event.source}  preview of frame {event.frame_index}"
    if isinstance(event, ReviewEvent):
        return f"{event.source}  crack {event.crack_id[:8]} {event.decision or 'reviewed'} by {event.reviewer!r}"
    if isinstance(event, StatusEvent):
        counts = f"{event.frames_analysed} analysed, {event.frames_dropped} dropped, {event.frames_damaged} damaged"
        return f"{event.source}  {event.state}: {counts}" + (f" ({event.reason})" if event.reason else "")
    timestamp = "" if event.pts_s is None else f" at {event.pts_s:6.2f} s"
    summary = "no crack"
    if event.cracks:
        count = format_count(len(event.cracks), "crack")
        summary = f"{count}, {event.crack_type}, best {event.cracks[0].score:.2f} in {list(event.cracks[0].bbox_xyxy)}"
    return f"{event.source}  frame {event.frame_index:4d}{timestamp}: {summary}"


def _describe_crack(crack: CrackEvent) -> str:
    if crack.merged_into and not crack.same_as:
        return f"part of {crack.merged_into[:8]}"
    unit = "px" if crack.length_mm is None else "mm"
    name = select_width_field(crack)
    length, width = getattr(crack, f"length_{unit}"), getattr(crack, f"{name}_{unit}")
    uncertainty, is_upper_bound = getattr(crack, f"{name}_uncertainty_{unit}"), getattr(crack, f"{name}_is_upper_bound")
    parts: list[str | None] = [crack.crack_type, f"{length:.0f} {unit} long"]
    if width is not None:
        width_text = f"at most {width:.2f}" if is_upper_bound else f"{width:.2f} ± {uncertainty:.2f}"
        parts.append(f"{width_text} {unit} wide")
    parts.append(" or ".join(crack.severity.possible_states) if crack.severity else None)
    parts.append(crack.same_as and f"seen before as {crack.same_as[:8]}")
    return ", ".join(filter(None, parts))
