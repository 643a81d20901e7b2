"""Where the camera was, and the photos and intervals of video that could not be inspected."""

from collections.abc import Iterator
from datetime import datetime

from streamer.config import Units
from streamer.events import CoverageEvent
from streamer.exports.flight_plot import FlightPlot
from streamer.exports.formatting import (
    MM_PER_UNIT,
    format_coordinates,
    format_duration,
    format_position,
    format_reason,
    round_scale_length,
)
from streamer.exports.report import svg
from streamer.exports.report.blocks import Block, Column, Drawing, Figure, Heading, Paragraph, Table, Text
from streamer.exports.report.context import MAX_LIST_ROWS, ReportContext, list_overflow_notes
from streamer.exports.report.limits import list_file_warnings
from streamer.exports.timeline import Timeline, compute_elapsed_s
from streamer.results.snapshot import SourcePass

_PATH_COLOUR, _GAP_COLOUR, _TRACK_COLOUR = "#174a7c", "#e9a400", "#c9d8e8"
_TEXT_COLOUR, _BACKGROUND_COLOUR = "#4d5966", "#f3f5f7"
_NUMBERED_MARKER_COUNT, _MAX_TIMELINES = 20, 200
_TIMELINE_WH, _TIMELINE_MARGIN = (900, 26), 6


def build_coverage(context: ReportContext) -> Iterator[Block]:
    gaps = [(source_pass, gap) for source_pass in context.passes for gap in source_pass.coverage]
    yield Heading("What could not be inspected", "coverage")
    yield from (file_warnings := list(list_file_warnings(context)))
    if gaps:
        yield Paragraph("A crack may have been missed in the photos and stretches of video that are listed here.")
        columns = [Column("File or stream", 2), Column("From", 0.8), Column("To", 0.8), Column("Reason", 1.4)]
        rows = [_build_gap_row(source_pass, gap, context.units) for source_pass, gap in gaps[:MAX_LIST_ROWS]]
        yield Table([*columns, Column("Camera at", 3)], rows)
        yield from list_overflow_notes(len(gaps), "the store")
    else:
        subject = "No other photo" if file_warnings else "No photo"
        yield Paragraph(f"{subject} or stretch of video was marked as blurred, badly exposed, damaged or missing.")
    if context.timelines:
        yield Heading("Timelines", "timelines", 2)
        yield Paragraph("Yellow could not be inspected. Each dot is a crack, in the colour of its grade.")
        for timeline in context.timelines[:_MAX_TIMELINES]:
            caption = f"{timeline.source_pass.name}, {format_duration(timeline.duration_s)}"
            yield Figure([_draw_timeline(timeline, context)], caption, "timeline")
        yield from list_overflow_notes(len(context.timelines), "the table of inputs", _MAX_TIMELINES)
    if plot := context.flight_plot:
        yield Heading("Flight path", "path", 2)
        caption = (
            "Blue is where the camera was, and yellow where it did not see well. Each dot is a crack, at its own "
            f"position if that is known and otherwise at the camera's. The worst {_NUMBERED_MARKER_COUNT} are numbered."
        )
        yield Figure([_draw_flight_plot(plot, context)], caption, "plot")


def _build_gap_row(source_pass: SourcePass, gap: CoverageEvent, units: Units) -> list[Text]:
    def format_boundary(pts_s: float | None, time: datetime | None, frame_index: int | None, default: str) -> str:
        if (elapsed_s := compute_elapsed_s(source_pass, pts_s, time)) is not None:
            return format_duration(elapsed_s)
        return default if frame_index is None else f"frame {frame_index}"

    start = format_boundary(gap.from_pts_s, gap.from_captured_at, gap.from_frame_index, "the start")
    end = format_boundary(gap.to_pts_s, gap.to_captured_at, gap.to_frame_index, "the end")
    position = format_position(gap.position, units) if gap.position else "Unknown"
    return [
        source_pass.name,
        *(("", "") if source_pass.is_photo else (start, end)),
        format_reason(gap.reason),
        position,
    ]


def _draw_timeline(timeline: Timeline, context: ReportContext) -> Drawing:
    length = _TIMELINE_WH[0] - 2 * _TIMELINE_MARGIN
    elements = [svg.build_rectangle((_TIMELINE_MARGIN, 13, length, 12), _TRACK_COLOUR)]
    for _, start, end in timeline.gaps:
        box_xywh = _TIMELINE_MARGIN + start * length, 13, max((end - start) * length, 2), 12
        elements.append(svg.build_rectangle(box_xywh, _GAP_COLOUR))
    # Of the markers at one position, only the most severe would be visible.
    findings = {_TIMELINE_MARGIN + round(fraction * length): finding for finding, fraction in timeline.markers}
    elements += [svg.build_marker((x, 7), 5, context.get_colour(finding)) for x, finding in findings.items()]
    return Drawing(_TIMELINE_WH, "Timeline", svg="".join(elements))


def _draw_flight_plot(plot: FlightPlot, context: ReportContext) -> Drawing:
    width, height = plot.size_wh
    elements = [
        svg.build_rectangle((0, 0, width, height), _BACKGROUND_COLOUR),
        svg.build_path(svg.format_path_data(plot.paths), _PATH_COLOUR, 3),
        svg.build_path(svg.format_path_data(path for path in plot.paths if len(path) == 1), _PATH_COLOUR, 7),
        svg.build_path(svg.format_path_data(plot.gap_paths), _GAP_COLOUR, 9, opacity=0.8),
    ]
    unnumbered_findings = {point_xy: finding for _, finding, point_xy in plot.markers[:-_NUMBERED_MARKER_COUNT]}
    elements += [svg.build_marker(xy, 4, context.get_colour(finding)) for xy, finding in unnumbered_findings.items()]
    for number, finding, (x, y) in plot.markers[-_NUMBERED_MARKER_COUNT:]:
        elements.append(svg.build_marker((x, y), max(11, 4 * len(str(number))), context.get_colour(finding)))
        elements.append(svg.build_label(str(number), (x, y + 4.5), 12, "#fff", "middle"))
    unit, unit_m = ("ft", MM_PER_UNIT["ft"] / 1000) if context.units == "in" else ("m", 1)
    if unit == "m" and plot.scale_bar_m >= 1000:
        unit, unit_m = "km", 1000
    bar_length = round_scale_length(plot.scale_bar_m / unit_m)
    bar_px = plot.scale_bar_px * bar_length * unit_m / plot.scale_bar_m
    centre = format_coordinates(*plot.centre_lat_lon_deg)
    elements += [
        svg.build_path(f"M20 {height - 20}v6h{bar_px:.1f}v-6M{width - 24} 54v-24m-5 8 5-8 5 8", _TEXT_COLOUR, 1.5),
        svg.build_label(f"{bar_length:,.10g} {unit}", (28 + bar_px, height - 12), 13, _TEXT_COLOUR),
        svg.build_label("N", (width - 24, 24), 13, _TEXT_COLOUR, "middle"),
        svg.build_label(f"Centre {centre}", (width - 12, height - 12), 13, _TEXT_COLOUR, "end"),
    ]
    return Drawing(plot.size_wh, "The flight path with its findings", svg="".join(elements))
