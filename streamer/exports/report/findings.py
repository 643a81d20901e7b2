"""The table of all findings, and the entry of each. Both tell what was measured from what a person entered."""

from collections.abc import Iterator

from streamer.events import Author, ReviewEvent, ReviewField
from streamer.exports.annotations import is_drawn
from streamer.exports.formatting import (
    ENTERED_MARK,
    format_exact_width,
    format_grade_name,
    format_label,
    format_length_mm,
    format_local_time,
    format_measurement,
    format_position,
    format_reason,
    format_timestamp,
)
from streamer.exports.report.blocks import Block, Column, Entry, Field, Figure, Heading, Paragraph, Span, Table, Text
from streamer.exports.report.context import ReportContext, get_anchor, list_overflow_notes
from streamer.exports.report.finding_figures import iter_finding_figures
from streamer.exports.report.limits import list_median_width_warnings
from streamer.results.finding import ShapeChange
from streamer.results.graded_width import get_graded_width, is_graded_by_median
from streamer.results.snapshot import Finding

_MAX_TABLE_ROWS, _MAX_NAMED_VIEWS = 20_000, 8
_DECISION_LABELS = {"accepted": "Accepted", "rejected": "Rejected", "unreviewed": "Pending"}
_COLUMNS = [
    Column("No.", 0.55),
    Column("Grade", 2.55),
    Column("Width", 1.45),
    Column("Length", 1.35),
    Column("Type", 1.25),
    Column("Where", 2.3),
    Column("Review", 0.9),
]


def build_finding_table(context: ReportContext) -> Iterator[Block]:
    yield Heading("All cracks", "table", starts_page=True)
    yield Paragraph(
        "In order of number. The width is that of the widest sustained stretch. The true value should lie within the "
        f"± range nine times in ten for a width, and eight for a length. {ENTERED_MARK} marks what a person entered or "
        "drew, or a grade from their gauge reading. Everything else was measured from the images."
    )
    yield from list_median_width_warnings(context)
    findings = sorted(context.findings[:_MAX_TABLE_ROWS], key=lambda finding: finding.number)
    yield Table(_COLUMNS, [_build_row(finding, context) for finding in findings], shows_pages=True)
    yield from list_overflow_notes(len(context.findings), "cracks.csv, and are less severe", _MAX_TABLE_ROWS)


def build_finding_entries(context: ReportContext, max_entry_bytes: float) -> Iterator[Block]:
    yield Heading("Each crack", "findings", starts_page=True)
    yield Paragraph(
        "Worst first. On the left the crack is drawn in red, and a white box marks the close-up. On the right a red "
        "line runs around the crack, and a blue one around the part whose width was graded."
    )
    if len(context.entry_findings) < len(context.findings):
        yield Paragraph(
            f"There are too many cracks to show all, so these are the worst {len(context.entry_findings):,}.", "warning"
        )
    findings = context.entry_findings
    for finding, figures in zip(findings, iter_finding_figures(findings, context, max_entry_bytes), strict=True):
        yield _build_entry(finding, figures, context)


def format_author(author: Author) -> str:
    return f"{author.reviewer}, {format_timestamp(author.time)}"


def _build_row(finding: Finding, context: ReportContext) -> list[Text]:
    is_type_entered, mark = finding.review and finding.review.crack_type, f"\N{NO-BREAK SPACE}{ENTERED_MARK}"
    return [
        context.link_finding(finding),
        context.build_grade_badge(finding),
        context.format_width(finding),
        format_measurement(finding.crack, "length", context.units) + (mark if is_drawn(finding) else ""),
        format_label(finding.crack_type) + (mark if is_type_entered else ""),
        context.format_location(finding),
        _DECISION_LABELS[finding.decision],
    ]


def _build_entry(finding: Finding, figures: list[Figure], context: ReportContext) -> Entry:
    name = f"{format_label(finding.crack_type)} crack" if finding.crack_type else "Crack"
    return Entry(
        anchor=get_anchor(finding),
        title=[f"{finding.number}. {name}\N{EN SPACE}", context.build_grade_badge(finding)],
        identifier=finding.crack.id[:8],
        figures=figures,
        field_columns=[list(_list_size_fields(finding, context)), list(_list_location_fields(finding, context))],
        remarks=[*_list_review_fields(finding, context), *_list_caveats(finding, context)],
    )


def _list_size_fields(finding: Finding, context: ReportContext) -> Iterator[Field]:
    crack, units = finding.crack, context.units
    yield "Width", Span(context.format_width(finding), "strong")
    if finding.gauge_mm:
        yield "From the images", format_measurement(crack, "graded_width", units)
    width = get_graded_width(crack)
    if is_graded_by_median(crack):
        yield "Widest 5%", format_measurement(crack, "max_width", units)
    # The median cannot exceed an upper bound on the widest part, so a larger value would only contradict it.
    elif not (width.is_upper_bound and (crack.width_px or 0) >= (width.px or 0)):
        yield "Typical width", format_measurement(crack, "width", units)
    yield "Length", format_measurement(crack, "length", units)
    if len(lengths_mm := finding.effective_crack.length_by_state_mm or {}) > 1:
        yield "By grade", ", ".join(f"{format_length_mm(mm, units, 2)} {state}" for state, mm in lengths_mm.items())
    if crack.mesh_spacing_mm:
        sets_grade = finding.severity and finding.severity.criterion == "spacing"
        yield (
            "Mesh spacing",
            format_length_mm(crack.mesh_spacing_mm, units, 2) + (", which sets the grade" if sets_grade else ""),
        )


def _list_location_fields(finding: Finding, context: ReportContext) -> Iterator[Field]:
    crack, view = finding.crack, context.format_crack_view(finding)
    if location := context.format_surface_position(finding):
        yield "Where", location
    if len(finding.geometries) > 1:
        yield "Continues on", ", ".join(geometry.surface for geometry in finding.geometries[1:])
    if crack.position:
        yield (
            "Position" if crack.position.of == "crack" else "Camera at",
            format_position(crack.position, context.units),
        )
    yield "Seen in", view
    if crack.captured_at:
        yield "Recorded", format_timestamp(crack.captured_at)
    elif crack.captured_local:
        yield "Recorded", format_local_time(crack.captured_local)


def _list_review_fields(finding: Finding, context: ReportContext) -> Iterator[Field]:
    crack, review = finding.crack, finding.review
    for change in finding.shape_changes:
        yield "Shape", [_describe_shape_change(change), Span(f" ({format_author(change.author)})", "muted")]
    if not review or not review.decision:
        yield "Review", "Not yet accepted or rejected"
    if not review:
        return
    if review.decision:
        yield "Review", _credit_value(_DECISION_LABELS[review.decision], review, "decision")
    if review.gauge_mm:
        text = format_exact_width(review.gauge_mm, context.units)
        text += "" if finding.gauge_mm else ", on a part that may not be the widest"
        yield "Gauge reading", _credit_value(text, review, "gauge_mm")
    measured_grade = f"The images gave: {format_grade_name(crack.severity)}"
    if finding.grade_source == "reviewer":
        yield "Grade", _credit_value(f"Set to {review.grade}. {measured_grade}", review, "grade")
    elif finding.grade_source == "gauge":
        yield "Grade", f"From the gauge reading. {measured_grade}"
    if review.grade and finding.grade_source != "reviewer":
        yield (
            "Entered grade",
            _credit_value(f"{review.grade}, which does not apply to the whole crack", review, "grade"),
        )
    if review.crack_type:
        is_corrected = review.crack_type != crack.crack_type
        text = f"Corrected from {format_label(crack.crack_type).lower()}" if is_corrected else "Confirmed"
        yield "Type", _credit_value(text, review, "crack_type")
    for note in review.list_notes():
        yield "Note", [note.text, Span(f" ({format_author(Author(note.reviewer, note.time))})", "muted")]


def _credit_value(text: str, review: ReviewEvent, field: ReviewField) -> Text:
    author = review.get_author(field)
    return [text, Span(f" ({format_author(author)})", "muted")] if author else text


def _describe_shape_change(change: ShapeChange) -> str:
    numbers = ", ".join(f"no. {number}" for number in change.numbers)
    if change.action == "draw":
        return "Drawn by a person, and then measured from the image"
    if change.action == "merge":
        return f"Merged with {numbers or 'another crack'}"
    return f"Split from {numbers or 'another crack'}"


def _list_caveats(finding: Finding, context: ReportContext) -> Iterator[Field]:
    crack = finding.crack
    if crack.quality.problems:
        yield "Image quality", ", ".join(map(format_reason, crack.quality.problems))
    if crack.end_reason in ("interrupted", "stopped", "failed"):
        yield "Extent", "The analysis was interrupted, so the crack may be longer"
    if context.snapshot.passes[finding.pass_id].is_superseded:
        yield "Origin", "An earlier analysis, kept for its review"
    names = dict.fromkeys(map(context.format_crack_view, finding.list_distinct_views()))
    names.pop(context.format_crack_view(finding), None)
    if names:
        others = f" and {len(names) - _MAX_NAMED_VIEWS:,} more" if len(names) > _MAX_NAMED_VIEWS else ""
        yield "Also seen in", "; ".join(list(names)[:_MAX_NAMED_VIEWS]) + others
