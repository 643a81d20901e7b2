"""The cover: who inspected what and when, how much a person has reviewed, and the signatures."""

from datetime import UTC, datetime

from streamer.events import REVIEW_FIELDS
from streamer.exports.formatting import format_coordinates, format_timestamp
from streamer.exports.report.blocks import Cover, Field, Span
from streamer.exports.report.context import ReportContext
from streamer.plurals import format_count

_NOT_STATED = Span("Not stated", "muted")
_MAX_NAMED_REVIEWERS = 5


def build_cover(context: ReportContext) -> Cover:
    config, dates, plot = context.settings.config, context.recording_dates, context.flight_plot
    recorded = " to ".join(map(str, dict.fromkeys(dates[:1] + dates[-1:])))
    inspection_date = str(config.inspection_date) if config.inspection_date else recorded
    fields: list[Field] = [
        ("Client", config.client or _NOT_STATED),
        ("Structure", config.structure or _NOT_STATED),
        ("Element", config.element or _NOT_STATED),
        ("Location", format_coordinates(*plot.centre_lat_lon_deg) if plot else ""),
        ("Inspection date", inspection_date or _NOT_STATED),
        ("Images recorded", recorded if recorded != inspection_date else ""),
        ("Inspector", config.inspector or _NOT_STATED),
        ("Company", config.company or ""),
        ("Reference", config.reference or ""),
        ("Report made", format_timestamp(datetime.now(UTC))),
    ]
    return Cover(
        title=context.title,
        subtitle=config.element,
        fields=[field for field in fields if field[1]],
        statement=f"The cracks were found and measured by software. {_describe_review(context)}".strip(),
        signatures=[("Inspector", config.inspector or ""), ("Checked by", "")],
    )


def _describe_review(context: ReportContext) -> str:
    findings, rejected_count = context.findings, len(context.snapshot.rejected_findings)
    accepted_count = sum(finding.decision == "accepted" for finding in findings)
    sentences = []
    if findings and not accepted_count:
        sentences.append("No person has confirmed them yet.")
    elif findings:
        count = format_count(len(findings), "crack")
        sentences.append(f"This report lists {count}, and a person has confirmed {accepted_count:,}.")
    if drawn_count := sum(bool(finding.crack.drawn_by) for finding in findings):
        sentences.append(f"Reviewers added {drawn_count:,} that the software missed.")
    if rejected_count:
        sentences.append(f"Reviewers rejected {format_count(rejected_count, 'other finding')}.")
    reviews = [finding.review for finding in context.snapshot.findings if finding.review]
    authors = (review.get_author(field) for review in reviews for field in REVIEW_FIELDS)
    if names := sorted({author.reviewer for author in authors if author}):
        others = f" and {len(names) - _MAX_NAMED_REVIEWERS} more" if len(names) > _MAX_NAMED_REVIEWERS else ""
        sentences.append(f"Reviewed by {', '.join(names[:_MAX_NAMED_REVIEWERS])}{others}.")
    return " ".join(sentences)
