"""The appendix: the method, its limits, the settings, the hashes, and what the totals leave out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from streamer.config import SurveyConfig, Units
from streamer.exports.formatting import format_grade_table, format_label, format_measurement, format_reason
from streamer.exports.report.blocks import Block, Column, Field, Fields, Heading, Paragraph, Span, Table, Text
from streamer.exports.report.context import MAX_LIST_ROWS, ReportContext, format_view, list_overflow_notes
from streamer.exports.report.findings import format_author
from streamer.exports.report.summary import describe_states
from streamer.plurals import format_count
from streamer.results.provenance import Provenance
from streamer.results.snapshot import Finding, SourcePass

_METHOD = (
    "Neural networks marked the cracks in the images. Overlapping images were joined into flat surfaces, on which a "
    "crack is counted once, with the length of all its branches. Widths were measured across the centreline, in the "
    "best view of each part. The width that sets the grade is the largest that the crack sustains over a whole "
    "stretch. The typical width is the median, which can be larger if the edges are ragged. "
    "Under the AASHTO tables a mesh is also graded by its spacing: dense is under 1 ft (305 mm), "
    "and moderately dense up to 3 ft (914 mm). A gauge reading or a grade from a reviewer takes precedence."
)
_LIMITS = (
    "Only what the camera saw was inspected. Joints, stains, shadows and formwork marks can be mistaken for cracks, "
    "and faint or fine cracks can be missed. A crack under 3 pixels wide gets only an upper bound. Every size depends "
    "on the scale below. A crack's type describes its direction in the image. Depth and cause were not assessed."
)
_SCALE_SOURCE_TEXTS = {
    "mm_per_px": "the stated value",
    "stated_range": "the stated range",
    "laser_range": "the laser range",
    "georeference": "the georeferencing",
}
_MINIMUM_FORMATS = {
    "min_length_mm": "length {:g} mm",
    "min_length_px": "length {:g} px",
    "min_width_mm": "graded width {:g} mm",
    "min_width_px": "graded width {:g} px",
    "min_score": "score {:g}",
}


def build_appendix(context: ReportContext) -> Iterator[Block]:
    yield Heading("Appendix", "appendix", starts_page=True)
    yield Heading("Method and limits", "method", 2)
    yield from map(Paragraph, (_METHOD, _LIMITS))
    yield Heading("Settings", "settings", 2)
    passes_by_settings = defaultdict(list)
    for source_pass in context.passes:
        passes_by_settings[replace(source_pass.provenance, file=None, has_masks=False)].append(source_pass)
    for provenance, group in passes_by_settings.items():
        scope: list[Field] = [("Used for", format_count(len(group), "input"))] if len(passes_by_settings) > 1 else []
        stated_scale: Field = "Stated scale", _describe_scale(provenance.survey)
        yield Fields(
            [*scope, stated_scale, *_list_applied_scales(group, context), *_list_settings(provenance, context.units)]
        )
    if minimums := context.snapshot.size_filter.get_minimums():
        text = ", ".join(_MINIMUM_FORMATS[name].format(minimum) for name, minimum in minimums.items())
        yield Paragraph(f"Cracks that no person has accepted are listed only from these minimums: {text}.")
    yield Heading("Inputs", "inputs", 2)
    columns = [Column("Input, and its SHA-256", 5), Column("Frames", 0.7, True), Column("Cracks", 0.7, True)]
    passes = sorted(context.passes, key=lambda source_pass: source_pass.is_complete)
    yield Table([*columns, Column("Result", 2)], [_build_input_row(source_pass, context) for source_pass in passes])
    if files := context.snapshot.unanalysed_files:
        yield Heading("Files not analysed", "unanalysed", 2)
        rows: list[list[Text]] = [[file.path, f"{format_label(file.state)}: {file.reason}"] for file in files]
        yield Table([Column("File"), Column("Reason", 1.5)], rows)
    yield from _list_unregistered_images(context)
    yield from _list_uncounted_cracks(context)


def _list_settings(provenance: Provenance, units: Units) -> Iterator[Field]:
    survey, grade_table = provenance.survey, provenance.survey.grade_table
    states = "; ".join(f"{state}: {text.lower()}" for state, text in describe_states(grade_table, units).items())
    yield "Grades", f"By {format_grade_table(grade_table.table, grade_table.exposure)}. {states}"
    if survey.ignore:
        yield "Ignored", f"{', '.join(map(str, survey.ignore))}: left, top, right and bottom, as fractions of the frame"
    if survey.every_frame:
        yield "Video", "Every frame was searched"
    yield "Software", f"crack-streamer {provenance.version} on {provenance.backend}"
    yield "Models, SHA-256", Span(provenance.models_sha256, "code")
    for label, point in (("Thresholds", provenance.thresholds), ("For photos", provenance.photo_thresholds)):
        if point:
            scores = f"Window {point.window_score}, pixel {point.pixel_score}, crack {point.crack_score}"
            yield label, f"{scores}, extent {point.min_extent_px} px"


def _describe_scale(survey: SurveyConfig) -> str:
    if survey.mm_per_px:
        text = f"{survey.mm_per_px:g} mm per pixel in the first frame"
    elif survey.range_m:
        text = f"{survey.range_m:g} m to the surface"
    else:
        text = "None stated; a file's georeferencing or laser range is used where it has one"
    if survey.relative_uncertainty is not None and (survey.mm_per_px or survey.range_m):
        text += f", ± {survey.relative_uncertainty:.1%}"
    if survey.focal_length_35mm_mm:
        text += f", with a {survey.focal_length_35mm_mm:g} mm lens (35 mm equivalent)"
    if survey.field_of_view_deg:
        text += f", with a calibrated field of view of {survey.field_of_view_deg:g}°"
    if survey.focal_length_35mm_mm or survey.field_of_view_deg:
        text += ". A file's own lens data takes precedence if it shows another lens."
    return text


def _list_applied_scales(passes: Sequence[SourcePass], context: ReportContext) -> Iterator[Field]:
    """Yield the range of the keyframes' scales for each source of a scale. A format 1 store has no keyframes."""
    pass_ids, keyframes_by_source = {source_pass.id for source_pass in passes}, defaultdict(list)
    for surface in context.snapshot.surfaces:
        for posed in surface.keyframes:
            if posed.pass_id in pass_ids:
                telemetry, source = posed.keyframe.telemetry, posed.keyframe.scale_source
                has_own_scale = (
                    source and telemetry and telemetry.georeference and not passes[0].provenance.survey.mm_per_px
                )
                keyframes_by_source["georeference" if has_own_scale else source].append(posed)
    for source_name, keyframes in keyframes_by_source.items():
        text = "None"
        if source_name:
            scales = sorted(posed.keyframe.mm_per_px or 0 for posed in keyframes)
            scale_range = " to ".join(dict.fromkeys(f"{scale:.3g}" for scale in (scales[0], scales[-1])))
            uncertainty = max(posed.keyframe.scale_uncertainty or 0 for posed in keyframes)
            text = f"{scale_range} mm per pixel, ± {uncertainty:.0%} at most, from {_SCALE_SOURCE_TEXTS[source_name]}"
        yield "Applied scale", f"{text}, in {format_count(len({posed.pass_id for posed in keyframes}), 'input')}"


def _build_input_row(source_pass: SourcePass, context: ReportContext) -> list[Text]:
    status, file = source_pass.status, source_pass.provenance.file
    name: list[str | Span] = [source_pass.name]
    if file and file.sha256:
        name += ["\n", Span(file.sha256, "code")]
        if file.sidecar_sha256:
            sidecar = "georeferencing" if file.is_photo else "subtitles"
            name += ["\n", Span(file.sidecar_sha256, "code"), Span(f" ({sidecar})", "muted")]
    if source_pass.is_complete or source_pass.is_skipped:
        result = "Complete" if source_pass.is_complete else "Skipped"
    elif status.state == "failed":
        result = f"Failed: {source_pass.failure_cause}"
    else:
        result = "Stopped" if status.state == "ended" else "Not ended"
    for count, problem in ((status.frames_damaged, "damaged"), (status.frames_dropped, "dropped")):
        result += f"; {format_count(count, 'frame')} {problem}" if count else ""
    return [name, f"{status.frames_analysed:,}", f"{len(context.findings_by_pass[source_pass.id]):,}", result]


def _list_unregistered_images(context: ReportContext) -> Iterator[Block]:
    if not (plans := context.unregistered_plans):
        return
    yield Heading("Images that were joined to no other", "unregistered", 2)
    yield Paragraph(
        "Each overlaps no other image, or too little to be matched with certainty. A crack that it shares with another "
        "image is listed twice."
    )
    rows: list[list[Text]] = []
    for plan in plans[:MAX_LIST_ROWS]:
        keyframe = plan.surface.keyframes[0].keyframe
        view = format_view(plan.passes[0], keyframe.frame_index, keyframe.pts_s, keyframe.captured_at)
        quality = ", ".join(map(format_reason, keyframe.quality.problems)) or "Good"
        rows.append([view, plan.surface.name, quality, f"{len(plan.cracks):,}"])
    yield Table(
        [Column("Image", 3), Column("Surface", 2), Column("Image quality", 1.5), Column("Cracks", 0.7, True)], rows
    )
    yield from list_overflow_notes(len(plans), "the directory surfaces")


def _list_uncounted_cracks(context: ReportContext) -> Iterator[Block]:
    if findings := sorted(context.snapshot.rejected_findings, key=lambda finding: finding.number):
        yield Heading("Rejected in review", "rejected", 2)
        columns = [Column("No.", 0.5), Column("Seen in", 2), Column("Rejected by", 2.5), Column("Notes", 3)]
        yield Table(columns, [_build_rejected_row(finding, context) for finding in findings[:MAX_LIST_ROWS]])
        yield from list_overflow_notes(len(findings), "cracks.csv")
    if views := context.snapshot.unconfirmed_views:
        yield Heading("Not confirmed by other photos", "unconfirmed", 2)
        columns = [
            Column("Seen in", 2),
            Column("Left, top, right and bottom (px)", 2),
            Column("Length"),
            Column("Width"),
        ]
        rows: list[list[Text]] = [
            [
                context.format_crack_view(view),
                ", ".join(map(str, view.crack.bbox_xyxy)),
                format_measurement(view.crack, "length", context.units),
                format_measurement(view.crack, "graded_width", context.units),
            ]
            for view in views[:MAX_LIST_ROWS]
        ]
        yield Table(columns, rows)
        yield from list_overflow_notes(len(views), "events.jsonl")


def _build_rejected_row(finding: Finding, context: ReportContext) -> list[Text]:
    assert finding.review is not None
    author = finding.review.get_author("decision")
    notes = "\n".join(f"{note.text} ({note.reviewer})" for note in finding.review.list_notes())
    return [str(finding.number), context.format_crack_view(finding), format_author(author) if author else "", notes]
