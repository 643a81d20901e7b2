"""Writes a copy of each analysed video, with its original timing, and with cracks outlined and labelled."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby, repeat, zip_longest
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from msgspec.json import decode

from streamer.arrays import Array
from streamer.config import Units
from streamer.detection.drawing import draw_label
from streamer.errors import InputError
from streamer.events import FrameEvent
from streamer.exports.analysed_frames import read_analysed_frames
from streamer.exports.annotations import UNCONFIRMED_BGR, list_label_parts
from streamer.exports.surroundings import trace_surroundings
from streamer.exports.video_projection import FindingProjector
from streamer.files import write_atomically
from streamer.results.layout import ANNOTATED_DIRECTORY, EVENTS_FILE
from streamer.results.snapshot import Finding, InspectionSnapshot, SourcePass
from streamer.sinks.jsonl import read_event_lines
from streamer.sources.source import Frame

_TICKS_PER_S = 90_000
_DEFAULT_FRAME_TICKS = _TICKS_PER_S // 30
_CONFIRMED_BGR = 40, 40, 255


def write_videos(snapshot: InspectionSnapshot, output_directory: Path, units: Units) -> list[str]:
    """Return an error message for each video that could not be annotated."""
    pending_passes, error_messages = {}, []
    annotator = _Annotator(snapshot, units)

    def write_video(source_pass: SourcePass, events: Iterator[FrameEvent] | None) -> None:
        path = output_directory / ANNOTATED_DIRECTORY / f"{source_pass.status.source}.mp4"
        try:
            with write_atomically(path) as temporary_path:
                _encode_video(annotator.annotate_frames(source_pass, events), temporary_path)
        except InputError as error:
            error_messages.append(str(error))

    mapped_pass_ids = {posed.pass_id for surface in snapshot.surfaces for posed in surface.keyframes}
    for source_pass in snapshot.current_passes:
        if source_pass.is_photo or not source_pass.status.frames_analysed:
            continue
        if source_pass.is_stream:
            error_messages.append(f"{source_pass.name}: a stream is not recorded, so it has no video to annotate")
        elif (file := source_pass.provenance.file) and file.command == "analyze":
            pending_passes[source_pass.status.source] = source_pass
        elif source_pass.id in mapped_pass_ids:
            write_video(source_pass, None)
        else:
            error_messages.append(f"{source_pass.name}: its result from `run` has no keyframes; run `analyze` on it")
    pass_ids = {source_pass.id for source_pass in pending_passes.values()}
    frame_events = (
        decode(line, type=FrameEvent)
        for header, line in (read_event_lines(output_directory, pass_ids) if pass_ids else ())
        if header.type == "frame" and header.source in pending_passes
    )
    for source, source_events in groupby(frame_events, lambda event: event.source):
        write_video(pending_passes[source], source_events)
        del pending_passes[source]
    return error_messages + [
        f"{source}: {EVENTS_FILE} has no frame events for this source; run `analyze` again" for source in pending_passes
    ]


class _Annotator:
    def __init__(self, snapshot: InspectionSnapshot, units: Units) -> None:
        self._snapshot, findings = snapshot, snapshot.unrejected_findings
        self._labels = {finding.number: _format_label(finding, units) for finding in findings}
        self._reshaped_findings = [finding for finding in findings if _is_reshaped(finding)]
        numbers: dict[str, int | None] = {}
        for finding in (*snapshot.rejected_findings, *snapshot.omitted_findings, *findings):
            number = finding.number if finding.number in self._labels and not _is_reshaped(finding) else None
            numbers |= dict.fromkeys((finding.crack.id, *(view.crack.id for view in finding.views)), number)
        self._numbers = {part: numbers[root] for part, root in snapshot.mergers.items() if root in numbers} | numbers
        """By the id of each confirmed track. None if its outlines are not to be drawn."""

    def annotate_frames(
        self, source_pass: SourcePass, events: Iterator[FrameEvent] | None
    ) -> Iterator[tuple[float | None, Array]]:
        """Yield each frame's `pts_s` and image. Without `events`, every finding is projected from its surface."""
        findings = self._snapshot.unrejected_findings if events is None else self._reshaped_findings
        projector = FindingProjector(findings, self._snapshot.surfaces, source_pass.id)
        if projector.has_lines:
            projector.estimate_motion(read_analysed_frames(source_pass))
        frames = read_analysed_frames(source_pass)
        for frame, event in (
            _pair_frames_with_events(source_pass, frames, events) if events else zip(frames, repeat(None))
        ):
            image = frame.buffer.read_bgr()
            thickness_px = max(round(max(frame.buffer.size_wh) / 1200), 2)
            anchors_xy: dict[int, Sequence[float]] = {}
            for crack in event.cracks if event else ():
                is_confirmed, number = crack.id in self._numbers, self._numbers.get(crack.id or "")
                if number or not is_confirmed:
                    polygons = [np.array(polygon, np.int32) for polygon in crack.outline or ()]
                    cv2.polylines(image, polygons, True, _CONFIRMED_BGR if number else UNCONFIRMED_BGR, thickness_px)
                if number:
                    anchors_xy.setdefault(number, crack.label_xy)
            for finding, lines_xy in projector.project_findings(frame):
                clearance_px = 5 * thickness_px + (finding.crack.graded_width_px or 0) / 2
                loops = trace_surroundings(lines_xy, frame.buffer.size_wh, clearance_px)
                cv2.polylines(image, [loop.astype(np.int32) for loop in loops], True, _CONFIRMED_BGR, thickness_px)
                longest_xy = max(lines_xy, key=len)
                anchors_xy[finding.number] = longest_xy[len(longest_xy) // 2].tolist()
            for number, anchor_xy in anchors_xy.items():
                draw_label(image, self._labels[number], anchor_xy)
            yield frame.pts_s, image


def _is_reshaped(finding: Finding) -> bool:
    """True if a reviewer drew or split the finding, so that no track has its shape."""
    return bool(finding.geometries) and any(change.action != "merge" for change in finding.shape_changes)


def _format_label(finding: Finding, units: Units) -> str:
    name = f"#{finding.number} {finding.crack.id[:8]} {(finding.crack_type or '').replace('_', ' ')}"
    return ", ".join([name.strip(), *list_label_parts(finding, units)])


def _pair_frames_with_events(
    source_pass: SourcePass, frames: Iterator[Frame], events: Iterator[FrameEvent]
) -> Iterator[tuple[Frame, FrameEvent]]:
    """Yield each frame with the event that has its `frame_index`. Raises `InputError` if either is missing."""
    location = source_pass.status.location
    for frame, event in zip_longest(frames, events):
        if frame is None:
            raise InputError(f"{location}: the video ends before frame_index={event.frame_index}")
        if event is None or event.frame_index != frame.index:
            raise InputError(
                f"{location}: {EVENTS_FILE} has no frame event with frame_index={frame.index}. "
                f"Restore {EVENTS_FILE}, or delete it and run `analyze` again"
            )
        yield frame, event


def _encode_video(images: Iterator[tuple[float | None, Array]], path: Path) -> None:
    """Encode (pts_s, BGR image) pairs as H.264, offsetting the timestamps where necessary to keep them increasing."""
    with av.open(str(path.absolute()), "w", options={"movflags": "faststart"}) as container:
        # B-frames are disabled, because they give a variable-frame-rate video the wrong duration.
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "crf": "20", "bf": "0"})
        codec = stream.codec_context
        codec.time_base = stream.time_base = Fraction(1, _TICKS_PER_S)
        codec.colorspace = codec.color_primaries = codec.color_trc = 1  # BT.709
        codec.thread_type = "AUTO"
        reformatter = VideoReformatter()
        previous_ticks, offset_ticks, duration_ticks = None, 0, _DEFAULT_FRAME_TICKS
        for pts_s, image in images:
            # yuv420p requires an even width and height.
            padded_image: Array = cv2.copyMakeBorder(
                image, 0, image.shape[0] % 2, 0, image.shape[1] % 2, cv2.BORDER_REPLICATE
            )
            source_ticks = round((pts_s or 0) * _TICKS_PER_S)
            if previous_ticks is None:
                codec.height, codec.width = padded_image.shape[:2]
                offset_ticks = max(-source_ticks, 0)
            elif source_ticks + offset_ticks > previous_ticks:
                duration_ticks = source_ticks + offset_ticks - previous_ticks
            else:  # The source's timestamp went backwards, or is missing.
                offset_ticks = previous_ticks + duration_ticks - source_ticks
            frame = reformatter.reformat(
                av.VideoFrame.from_numpy_buffer(padded_image, format="bgr24"),
                codec.width,
                codec.height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
            )
            frame.pts = previous_ticks = source_ticks + offset_ticks
            frame.time_base, frame.duration = codec.time_base, duration_ticks
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
