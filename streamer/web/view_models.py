"""Builds the JSON objects that static/*.js renders. Values are formatted as in the report."""

from datetime import datetime
from typing import Any

from streamer.config import Units
from streamer.events import REVIEW_FIELDS, CoverageEvent, Position, PreviewEvent
from streamer.exports import formatting
from streamer.exports.flight_plot import get_gap_positions
from streamer.exports.images import build_data_url, build_svg_path
from streamer.inspection.width import MIN_WIDTH_PX
from streamer.results.graded_width import get_graded_width
from streamer.results.snapshot import Finding, InspectionSnapshot, SourcePass, get_severity_key


def build_finding_model(snapshot: InspectionSnapshot, finding: Finding, units: Units) -> dict[str, Any]:
    """Return what the list, the filters and the review form need. It is sent for every finding, so it stays small."""
    crack, source_pass, review = finding.crack, snapshot.passes[finding.pass_id], finding.review
    captured_at_s = crack.captured_at.timestamp() if crack.captured_at else 0
    view_names = (snapshot.passes[view.pass_id].name for view in finding.views)
    model = {
        "id": crack.id,
        "number": finding.number,
        "sources": list(dict.fromkeys([source_pass.name, *view_names])),
        "surfaces": [geometry.surface for geometry in finding.geometries],
        "evidence_id": crack.evidence_id,
        "detected_type": crack.crack_type,
        "measured_width": formatting.format_measurement(crack, "graded_width", units),
        "measured_length": formatting.format_measurement(crack, "length", units),
        "measured_grade": formatting.format_grade_name(crack.severity),
        "grade": formatting.format_grade(finding.severity),
        "state": finding.severity.state if finding.severity else None,
        "grade_choices": snapshot.list_grades(finding),
        "severity_level": snapshot.get_severity_level(finding),
        "width_mm": finding.width_mm,
        "width_px": get_graded_width(crack).px,
        "length_mm": crack.length_mm,
        "length_px": crack.length_px,
        "score": crack.score,
        "time": format_time(source_pass, crack.best_pts_s, crack.captured_at),
        "position": crack.position and (crack.position.latitude_deg, crack.position.longitude_deg),
        "severity_key": get_severity_key(finding),
        "time_key": (captured_at_s, source_pass.id, crack.first_frame_index),
    }
    if finding.shape_changes:
        model["shape_changes"] = finding.shape_changes
    if review:
        model |= {
            "entered_grade": finding.entered_severity and formatting.format_grade_name(finding.entered_severity),
            "grade_source": finding.grade_source,
            "is_gauge_partial": finding.is_gauge_overridden,
            "review": {field: getattr(review, field) for field in REVIEW_FIELDS},
            "authors": {field: review.get_author(field) for field in REVIEW_FIELDS},
            "notes": review.list_notes(),
        }
    return model


def list_detail_fields(finding: Finding, units: Units) -> list[tuple[str, str]]:
    """Return the labels and texts that only the selected finding shows."""
    crack = finding.crack
    fields = {
        "Median width": formatting.format_measurement(crack, "width", units),
        "95th percentile": formatting.format_measurement(crack, "max_width", units),
        "Score": f"{crack.score:.2f}" if not crack.drawn_by else None,
        "Surface": ", ".join(geometry.surface for geometry in finding.geometries),
        "Position": crack.position and _format_crack_position(crack.position, units),
        "Id": crack.id[:8],
    }
    return [(label, text) for label, text in fields.items() if isinstance(text, str) and text]


def build_flight_path_model(snapshot: InspectionSnapshot) -> dict[str, list[list[tuple[float, float]]]]:
    """Return polylines of (latitude, longitude)."""
    passes = snapshot.current_passes
    paths = {
        "paths": [[point.position for point in source.waypoints if point.position] for source in passes],
        "gap_paths": [get_gap_positions(gap, source.waypoints) for source in passes for gap in source.coverage],
    }
    return {
        name: [[(position.latitude_deg, position.longitude_deg) for position in path] for path in group if path]
        for name, group in paths.items()
    }


def build_gap_model(source_pass: SourcePass, gap: CoverageEvent, units: Units) -> dict[str, Any]:
    start = format_time(source_pass, gap.from_pts_s, gap.from_captured_at) or "start"
    end = format_time(source_pass, gap.to_pts_s, gap.to_captured_at) or "end"
    return {
        "source": source_pass.name,
        "reason": formatting.format_reason(gap.reason),
        "time_range": "" if source_pass.is_photo else f"{start} to {end}",
        "position": formatting.format_position(gap.position, units) if gap.position else None,
    }


def build_preview_model(preview: PreviewEvent, jpeg: bytes) -> dict[str, Any]:
    downscale_factor = preview.frame_size_wh[0] / preview.size_wh[0]
    return {
        "image_url": build_data_url(jpeg),
        "size_wh": preview.frame_size_wh,
        "problems": preview.quality.problems,
        "min_measurable_width_mm": round(MIN_WIDTH_PX * preview.mm_per_px, 6) if preview.mm_per_px else None,
        "cracks": [
            {
                "id": crack.id,
                "svg_path": build_svg_path(crack.outline or [], (0, 0), downscale_factor),
                "label_xy": crack.label_xy,
            }
            for crack in preview.cracks
        ],
    }


def _format_crack_position(position: Position, units: Units) -> str:
    text = formatting.format_position(position, units)
    return f"{text} (camera)" if position.of == "camera" else text


def format_time(source_pass: SourcePass, pts_s: float | None, captured_at: datetime | None) -> str | None:
    """Use the capture time for a stream or a photo, and the playback time for a video file."""
    if captured_at and (source_pass.is_stream or source_pass.is_photo):
        return formatting.format_timestamp(captured_at)
    return None if pts_s is None else formatting.format_duration(pts_s)
