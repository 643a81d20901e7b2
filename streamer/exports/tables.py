"""Renders cracks.csv and cracks.geojson, which have one row for each finding and the same columns, and summary.csv."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from streamer.events import CrackEvent, ReviewEvent, ReviewField
from streamer.results.finding import ShapeChange
from streamer.results.graded_width import get_graded_width
from streamer.results.snapshot import Finding, InspectionSnapshot

_MEASUREMENTS = ("length", "width", "max_width")
# `_CRACK_FIELDS` and `_POSITION_FIELDS` are both column names and attribute names of `CrackEvent` and `Position`.
_CRACK_FIELDS = (
    *(f"{name}{suffix}_{unit}" for unit in ("mm", "px") for name in _MEASUREMENTS for suffix in ("", "_uncertainty")),
    *("width_is_upper_bound", "max_width_is_upper_bound", "orientation_deg", "scale_source", "mm_per_px", "score"),
    *("area_px", "share_up_to_5_px", "share_over_5_px"),
    *("best_frame_index", "best_pts_s", "first_frame_index", "last_frame_index", "first_pts_s", "last_pts_s"),
)
_GRADED_WIDTH_FIELDS = (
    *(f"graded_width{suffix}_{unit}" for unit in ("mm", "px") for suffix in ("", "_uncertainty")),
    *("graded_width_is_upper_bound", "mesh_spacing_mm"),
)
_POSITION_FIELDS = ("latitude_deg", "longitude_deg", "relative_altitude_m", "absolute_altitude_m")
_BBOX_COLUMNS = ("left_px", "top_px", "right_px", "bottom_px")
_AUTHOR_COLUMN_PREFIXES: dict[ReviewField, str] = {"crack_type": "type", "gauge_mm": "gauge", "grade": "grade"}
COLUMNS = (
    *("number", "id", "source", "file", "crack_type", "grade", "possible_grades", "grade_table"),
    *("decision", "reviewer", "reviewed_at", "gauge_mm", "note", "detected_type"),
    *_CRACK_FIELDS,
    *_BBOX_COLUMNS,
    *("captured_at", *_POSITION_FIELDS, "position_of"),
    *_GRADED_WIDTH_FIELDS,
    *("grade_criterion", "captured_local"),
    *("surface", "view_count", "view_files"),
    *("effective_width_mm", "width_source", "grade_source", "measured_grade", "shape_changes"),
    *(f"{prefix}_{suffix}" for prefix in _AUTHOR_COLUMN_PREFIXES.values() for suffix in ("by", "at")),
)
_SUMMARY_COLUMNS = ("surface", "grade", "count", "length_mm", "length_px")
_FORMULA_PATTERN = re.compile(
    r"""
    ^(?=[\s"]{0,99}[=+@-])
    # In locales where Excel splits on semicolons, a cell also starts after a separator within a value. There, a sign
    # is ordinary text ("; -5 °C", a bullet) unless a function call, a DDE link or a sheet reference follows it.
    | (?<=[;\t\r\n])(?=[\s"]{0,99}(?:[=@]|[+-][^;\t\r\n]*?(?:\w\(|\||!\S)))
    """,
    re.VERBOSE,
)
_MAX_CELL_LENGTH = 32_000
"""Excel's limit is 32,767 characters."""
# Without a byte order mark, Excel decodes the file with the system code page.
_BYTE_ORDER_MARK = "\ufeff"


def build_rows(snapshot: InspectionSnapshot) -> list[dict[str, Any]]:
    """Rows are in the order of the report, most severe first. Rejected findings come last, with `number=None`."""
    return [build_row(snapshot, finding) for finding in snapshot.unrejected_findings + snapshot.rejected_findings]


def build_row(snapshot: InspectionSnapshot, finding: Finding) -> dict[str, Any]:
    crack, source_pass = finding.crack, snapshot.passes[finding.pass_id]
    row: dict[str, Any] = dict.fromkeys(COLUMNS)
    row |= {name: getattr(crack, name) for name in ("id", "source", "captured_at", "captured_local")}
    row |= {name: getattr(crack, name) for name in (*_CRACK_FIELDS, *_GRADED_WIDTH_FIELDS)}
    row |= zip(_BBOX_COLUMNS, crack.bbox_xyxy, strict=True)
    row["number"] = None if finding.decision == "rejected" else finding.number
    row |= {"file": source_pass.name if source_pass.provenance.file else None, "decision": finding.decision}
    row |= {"crack_type": finding.crack_type, "detected_type": crack.crack_type}
    views = finding.list_distinct_views()
    row |= {"surface": _get_surface_name(finding), "view_count": len(views)}
    row["view_files"] = _join_names([snapshot.passes[view.pass_id].name for view in views])
    if (width_mm := finding.width_mm) is not None:
        image_source = "upper_bound" if get_graded_width(crack).is_upper_bound else "measured"
        row |= {"effective_width_mm": width_mm, "width_source": "gauge" if finding.gauge_mm else image_source}
    if severity := finding.severity:
        row |= {"grade": severity.state, "grade_table": severity.table, "grade_source": finding.grade_source}
        row["grade_criterion"] = None if finding.grade_source == "reviewer" else severity.criterion
        row["possible_grades"] = " or ".join(severity.possible_states)
    row["measured_grade"] = crack.severity.state if crack.severity else None
    row["shape_changes"] = _join_names(list(map(_describe_shape_change, finding.shape_changes))) or None
    if review := finding.review:
        row |= _build_review_columns(review)
    if position := crack.position:
        row |= {name: getattr(position, name) for name in _POSITION_FIELDS}
        row["position_of"] = position.of
    return row


def _build_review_columns(review: ReviewEvent) -> dict[str, Any]:
    """`reviewer` is who decided, and otherwise who made the last change. Another person's note starts with a name."""
    decider = (review.decision and review.get_author("decision")) or review
    columns: dict[str, Any] = {"reviewer": decider.reviewer, "reviewed_at": decider.time, "gauge_mm": review.gauge_mm}
    notes = review.list_notes()
    has_other_author = any(note.reviewer != decider.reviewer for note in notes)
    text = "\n".join(f"{note.reviewer}: {note.text}" if has_other_author else note.text for note in notes)
    columns["note"] = text[:_MAX_CELL_LENGTH] + "…" * (len(text) > _MAX_CELL_LENGTH) or None
    for field, prefix in _AUTHOR_COLUMN_PREFIXES.items():
        if getattr(review, field) and (author := review.get_author(field)):
            columns |= {f"{prefix}_by": author.reviewer, f"{prefix}_at": author.time}
    return columns


def _describe_shape_change(change: ShapeChange) -> str:
    verb = {"merge": "merged with", "split": "split from", "draw": "drawn"}[change.action]
    numbers = ", ".join(map(str, change.numbers))
    return " ".join(filter(None, [verb, numbers, "by", change.author.reviewer, "at", _format_time(change.author.time)]))


def render_csv(snapshot: InspectionSnapshot) -> str:
    return format_csv(COLUMNS, (row.values() for row in build_rows(snapshot)))


def render_summary(snapshot: InspectionSnapshot) -> str:
    """A finding counts once, on the surface that has most of it. `length_px` sums the findings that have no scale."""
    groups: dict[str | None, dict[str | None, list[CrackEvent]]] = defaultdict(lambda: defaultdict(list))
    for finding in snapshot.unrejected_findings:
        severity = finding.severity
        groups[_get_surface_name(finding)][severity.state if severity else None].append(finding.crack)
    rows = []
    for surface, cracks_by_grade in groups.items():
        for grade, cracks in cracks_by_grade.items():
            lengths_mm = [crack.length_mm for crack in cracks if crack.length_mm is not None]
            lengths_px = [crack.length_px for crack in cracks if crack.length_mm is None]
            totals = (round(sum(lengths), 1) if lengths else None for lengths in (lengths_mm, lengths_px))
            rows.append((surface, grade, len(cracks), *totals))
    return format_csv(_SUMMARY_COLUMNS, rows)


def format_csv(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    buffer.write(_BYTE_ORDER_MARK)
    writer = csv.writer(buffer)
    writer.writerow(columns)
    writer.writerows(map(format_csv_cell, row) for row in rows)
    return buffer.getvalue()


def render_geojson(snapshot: InspectionSnapshot) -> str:
    """Altitudes are properties, not coordinates: RFC 7946 requires ellipsoidal heights, and a drone's are not."""
    features = []
    for row in build_rows(snapshot):
        point = {"type": "Point", "coordinates": [row["longitude_deg"], row["latitude_deg"]]}
        features.append({"type": "Feature", "geometry": point if row["position_of"] else None, "properties": row})
    return msgspec.json.encode({"type": "FeatureCollection", "features": features}).decode()


def format_csv_cell(value: object) -> object:
    """Format times as ISO 8601, and insert an apostrophe before text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, datetime):
        return _format_time(value)
    if isinstance(value, str):
        return _FORMULA_PATTERN.sub("'", value)
    return value


def _format_time(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _get_surface_name(finding: Finding) -> str | None:
    return finding.geometries[0].surface if finding.geometries else None


def _join_names(names: list[str]) -> str:
    text = " | ".join(dict.fromkeys(names))
    return text if len(text) <= _MAX_CELL_LENGTH else text[:_MAX_CELL_LENGTH].rpartition(" | ")[0] + " | …"
