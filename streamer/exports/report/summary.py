"""The first page, for a client: the totals by grade, the worst findings, and what could not be inspected."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from streamer.config import GradeConfig, Units
from streamer.events import Severity
from streamer.exports.formatting import (
    ENTERED_MARK,
    format_exact_width,
    format_grade_name,
    format_grade_table,
    format_interval,
    format_measurement,
    select_unit,
)
from streamer.exports.report.blocks import Block, Column, Figure, Heading, Paragraph, Span, Statistics, Table, Text
from streamer.exports.report.context import ReportContext
from streamer.exports.report.finding_figures import iter_finding_figures
from streamer.exports.report.limits import build_limits, list_uninspected_shares
from streamer.inspection.grades import get_grade_limits, list_grades
from streamer.results.snapshot import Finding

_WORST_FINDING_COUNT, _MAX_FIGURE_BYTES = 5, 200_000
_ENTERED_MEANINGS = {"CS4": "Set by a reviewer: a structural review is needed"}


def build_summary(context: ReportContext, change_summary: Iterable[Block]) -> Iterator[Block]:
    findings, uninspected_shares = context.findings, list_uninspected_shares(context)
    statistics = [(f"{len(findings):,}", "crack" if len(findings) == 1 else "cracks")]
    if findings:
        statistics.append((_format_total_length(findings, context.units), "total length"))
        statistics.append((context.format_width(findings[0]), "width of the worst crack"))
    statistics += [(share.text, f"of the {share.noun} could not be inspected") for share in uninspected_shares]
    yield Heading("Summary", "summary", starts_page=True)
    yield Statistics(statistics)
    if findings:
        yield Heading("Cracks by grade", "grades", 2)
        yield _build_grade_table(context)
        if any(len(finding.effective_crack.length_by_state_mm or {}) > 1 for finding in findings):
            yield Paragraph("A crack's whole length is counted under the grade of its worst part.", "muted")
        yield Heading("The worst cracks", "worst", 2)
        yield _build_worst_table(context)
        if any(finding.entered_severity or finding.gauge_mm for finding in findings[:_WORST_FINDING_COUNT]):
            yield Paragraph(f"{ENTERED_MARK} Entered by a person, or graded from their gauge reading.", "muted")
        (figures,) = iter_finding_figures(findings[:1], context, _MAX_FIGURE_BYTES)
        if drawings := [drawing for figure in figures for drawing in figure.drawings if drawing.image]:
            yield Figure(drawings, f"The worst crack, no. {findings[0].number}", is_row=True)
    else:
        yield Paragraph(Span(_explain_absence(context), "strong"))
    yield from change_summary
    yield from build_limits(context, uninspected_shares)


def _explain_absence(context: ReportContext) -> str:
    snapshot = context.snapshot
    if snapshot.omitted_findings:
        return "No finding reaches the minimums that were chosen for this report."
    if snapshot.rejected_findings:
        return "Every finding was rejected."
    if not any(source_pass.frame_count for source_pass in context.passes):
        return "No image was analysed."
    has_unconfirmed = snapshot.unconfirmed_views or any(item.status.unconfirmed_tracks for item in context.passes)
    return "No crack was confirmed." if has_unconfirmed else "No crack was found."


def _format_total_length(findings: Sequence[Finding], units: Units) -> str:
    """The findings without a scale are summed separately. The uncertainties add up, since they share the scale's."""
    totals, cracks = [], [finding.crack for finding in findings]
    if length_mm := sum(crack.length_mm or 0 for crack in cracks):
        uncertainty_mm = sum(crack.length_uncertainty_mm or 0 for crack in cracks)
        totals.append(format_interval(length_mm, uncertainty_mm, select_unit(length_mm, units)))
    if cracks := [crack for crack in cracks if crack.length_mm is None]:
        uncertainty_px = sum(crack.length_uncertainty_px for crack in cracks)
        totals.append(format_interval(sum(crack.length_px for crack in cracks), uncertainty_px, "px"))
    return " and ".join(totals) or "–"


def _build_grade_table(context: ReportContext) -> Table:
    """Every grade that a width can give has a row, also if no crack has it."""
    groups: dict[tuple[GradeConfig | None, tuple[str, ...]], list[Finding]] = defaultdict(list)
    severities: dict[GradeConfig, Severity] = {}
    for finding in context.findings:
        if severity := finding.severity:
            grade_table = context.snapshot.passes[finding.pass_id].provenance.survey.grade_table
            groups[grade_table, tuple(severity.possible_states)].append(finding)
            severities[grade_table] = severity
        else:
            groups[None, ()].append(finding)
    rows: list[list[Text]] = []

    def add_row(name: str, meaning: str, findings: list[Finding]) -> None:
        grade = Span(name, colour=context.get_colour(findings[0])) if findings else Span(name, "muted")
        rows.append([grade, meaning, f"{len(findings):,}", _format_total_length(findings, context.units)])

    for grade_table, example in severities.items():
        ranks = {state: rank for rank, state in enumerate(list_grades(grade_table))}
        meanings = describe_states(grade_table, context.units)
        all_states = {states for table, states in groups if table == grade_table} | {(state,) for state in meanings}
        suffix = f" ({format_grade_table(grade_table.table, grade_table.exposure)})" if len(severities) > 1 else ""
        for states in sorted(all_states, key=lambda item: (-ranks.get(item[-1], 0), -ranks.get(item[0], 0))):
            if len(states) > 1:
                meaning = "The images do not give the width closely enough to decide"
            else:
                meaning = meanings.get(states[0], _ENTERED_MEANINGS.get(states[0], "Set by a reviewer"))
            findings = groups.get((grade_table, states), [])
            severity = findings[0].severity if findings else replace(example, possible_states=list(states))
            add_row(format_grade_name(severity), meaning + suffix, findings)
    if ungraded_findings := groups.get((None, ())):
        add_row(format_grade_name(None), "The scale or the width is not known", ungraded_findings)
    columns = [
        Column("Grade", 1.8),
        Column("Meaning", 3.4),
        Column("Cracks", 0.6, True),
        Column("Total length", 1.1, True),
    ]
    total: list[Text] = ["All", "", f"{len(context.findings):,}", _format_total_length(context.findings, context.units)]
    return Table(columns, rows, footer=total)


def describe_states(grade_table: GradeConfig, units: Units) -> dict[str, str]:
    """Return the range of widths of each state, least severe first."""
    states, limits_mm = zip(*get_grade_limits(grade_table), strict=True)
    limits = [format_exact_width(limit_mm, units) for limit_mm in limits_mm[:-1]]
    if not grade_table.table.startswith("aashto"):
        ranges = [f"Over {lower} and up to {upper} wide" for lower, upper in pairwise(limits)]
        return dict(zip(states, [f"Up to {limits[0]} wide", *ranges, f"Over {limits[-1]} wide"], strict=True))
    meanings = (
        f"Under {limits[0]} wide",
        f"{limits[0]} to {limits[1]} wide, or a moderately dense mesh",
        f"Over {limits[1]} wide, or a dense mesh",
    )
    return dict(zip(states, meanings, strict=True))


def _build_worst_table(context: ReportContext) -> Table:
    columns = [
        Column("No.", 0.45),
        Column("Grade", 2.2),
        Column("Width", 1.3),
        Column("Length", 1.3),
        Column("Where", 2.6),
    ]
    rows: list[list[Text]] = [
        [
            context.link_finding(finding),
            context.build_grade_badge(finding),
            context.format_width(finding),
            format_measurement(finding.crack, "length", context.units),
            context.format_location(finding),
        ]
        for finding in context.findings[:_WORST_FINDING_COUNT]
    ]
    return Table(columns, rows, shows_pages=True)
