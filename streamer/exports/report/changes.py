"""The changes since an earlier inspection. changes.html has the same comparison segment by segment."""

from collections import Counter
from collections.abc import Iterator

from streamer.config import Units
from streamer.exports.change_images import (
    CHANGE_LABELS,
    ChangeImages,
    format_change_label,
    render_change_images,
    render_change_maps,
)
from streamer.exports.change_text import SizeFormatter, format_change_note
from streamer.exports.changes import list_warnings, sort_changes
from streamer.exports.compared_stores import StoreComparison
from streamer.exports.formatting import format_grade_name
from streamer.exports.images import PageImage, decode_jpeg
from streamer.exports.report import svg
from streamer.exports.report.blocks import (
    COLOURS,
    Block,
    Column,
    Drawing,
    Entry,
    Field,
    Figure,
    Heading,
    Paragraph,
    Span,
    Statistics,
    Table,
    Text,
)
from streamer.exports.report.context import MAX_LIST_ROWS, ReportContext, list_overflow_notes
from streamer.exports.report.surfaces import build_mosaic_figure
from streamer.exports.report_settings import load_report_settings
from streamer.mapping.comparison import CrackChange

_CHANGE_LEVELS = {
    "grown": "worst",
    "new": "middle",
    "not_found": "undetermined",
    "not_covered": "ungraded",
    "unchanged": "mildest",
}
_MAX_ENTRIES, _MAX_ENTRY_IMAGE_BYTES, _MAX_MAP_BYTES = 50, 4_000_000, 2_000_000
_COLUMNS = [
    Column("No.", 0.55),
    Column("Change", 1.1),
    Column("Earlier report", 1.7),
    Column("Grade now", 1.4),
    Column("Added length", 1.4),
    Column("Change in width", 1.75),
    Column("Note", 2.4),
]


def list_reported_changes(comparison: StoreComparison, context: ReportContext) -> list[CrackChange]:
    """Omit the changes of findings that are below the report's minimums."""
    listed_ids = {finding.crack.id for finding in context.findings} | {None}
    return [change for change in sort_changes(comparison) if change.after_id in listed_ids]


def summarise_changes(comparison: StoreComparison, context: ReportContext) -> Iterator[Block]:
    counts = Counter(change.change for change in list_reported_changes(comparison, context))
    totals = ", ".join(f"{counts[change]:,} {label.lower()}" for change, label in CHANGE_LABELS.items())
    yield Heading("Since the earlier inspection", "change-summary", 2)
    yield Paragraph(
        [f"Compared with {_format_earlier(comparison)}: {totals}. See ", Span("the changes", anchor="changes"), "."]
    )


def build_changes(comparison: StoreComparison, context: ReportContext) -> Iterator[Block]:
    changes = list_reported_changes(comparison, context)
    counts = Counter(change.change for change in changes)
    yield Heading("Changes since the earlier inspection", "changes", starts_page=True)
    yield Statistics([(f"{counts[change]:,}", label.lower()) for change, label in CHANGE_LABELS.items()])
    yield Paragraph(
        f"The earlier inspection is {_format_earlier(comparison)}. Growth is reported only where it exceeds the stated "
        "uncertainty. A crack that was not found is not proven repaired, and one that was not covered could not be "
        "compared. A crack that only the earlier report lists has B and its number there."
    )
    yield from (Paragraph(f"{warning}.", "warning") for warning in list_warnings(comparison))
    if changes:
        yield Table(_COLUMNS, [_build_row(change, comparison, context.units) for change in changes[:MAX_LIST_ROWS]])
        yield from list_overflow_notes(len(changes), "changes.csv")
    for strips in (maps := list(render_change_maps(comparison, changes, context.units))):
        strips = [_limit_size(strip, _MAX_MAP_BYTES / sum(map(len, maps))) for strip in strips]
        yield build_mosaic_figure(strips, "The cracks coloured by change", "This inspection, coloured by change")
    shown_changes = [change for change in changes if change.change in ("grown", "new", "not_found")][:_MAX_ENTRIES]
    # The images are read in the order of the comparison, which keeps the frames of one crack cached for the next.
    images = {
        change: render_change_images(change, comparison) for change in comparison.changes if change in shown_changes
    }
    if any(images.values()):
        yield Heading("Before and after", "before-and-after", 2)
        yield Paragraph("Both images show the same area. Orange is new, red is wider, and blue has no measured change.")
    for index, change in enumerate(shown_changes, 1):
        if change_images := images[change]:
            sizes = _list_size_fields(change, context.units)
            yield Entry(
                anchor=f"change-{index}",
                title=[f"Crack {format_change_label(change, comparison)}\N{EN SPACE}", _build_badge(change)],
                identifier=(change.after_id or change.before_id or "")[:8],
                figures=list(_list_figures(change, change_images, _MAX_ENTRY_IMAGE_BYTES / len(shown_changes) / 2)),
                field_columns=[[field] for field in sizes if field[1]],
                remarks=[("Note", note)] if (note := format_change_note(change)) else [],
            )


def _format_earlier(comparison: StoreComparison) -> str:
    before = comparison.before
    inspection_date = load_report_settings(before.snapshot, before.reader).config.inspection_date or (
        before.capture_range and before.capture_range[0].date()
    )
    return f"“{before.name}” of {inspection_date}" if inspection_date else f"“{before.name}”"


def _build_badge(change: CrackChange) -> Span:
    return Span(CHANGE_LABELS[change.change], colour=COLOURS[_CHANGE_LEVELS[change.change]])


def _build_row(change: CrackChange, comparison: StoreComparison, units: Units) -> list[Text]:
    earlier = ""
    if change.before_id:
        grade = format_grade_name(comparison.before.findings[change.before_id].severity)
        earlier = f"No. {comparison.before.numbers[change.before_id]}, {grade}"
    sizes = [text for _, text in _list_size_fields(change, units)]
    return [
        Span(format_change_label(change, comparison), "strong"),
        _build_badge(change),
        earlier,
        format_grade_name(comparison.after.findings[change.after_id].severity) if change.after_id else "",
        *sizes,
        format_change_note(change),
    ]


def _list_size_fields(change: CrackChange, units: Units) -> list[Field]:
    formatter = SizeFormatter(change, units)
    return [
        ("Added length", formatter.format_added_length(change.sizes)),
        ("Width change", formatter.format_width_change(change.sizes)),
    ]


def _list_figures(change: CrackChange, images: ChangeImages, max_bytes: float) -> Iterator[Figure]:
    """The centreline is drawn on the image of the inspection that found it."""
    for name, overview in zip(("Before", "After"), images.overviews, strict=True):
        unit, lines = svg.compute_panel_unit(overview.size_wh), ""
        if (name == "After") == bool(change.after_id):
            lines = svg.build_path(images.other_path, "#00b7ff", 1.2 * unit)
            lines += svg.build_path(images.widened_path, "#ff1f1f", 2.5 * unit)
            lines += svg.build_path(images.absent_path, "#ff8a00", 2.5 * unit)
        lines += svg.build_path(images.detail_path, "#fff", unit)
        yield Figure(
            [Drawing(overview.size_wh, f"The crack {name.lower()}", _limit_size(overview, max_bytes / 2), lines)],
            name,
            "wide-photo",
        )
    for name, detail in zip(("Before", "After"), images.details, strict=True):
        drawing = Drawing(detail.size_wh, f"Close-up {name.lower()}", _limit_size(detail, max_bytes / 2))
        yield Figure([drawing], f"{name}, close-up of the white box", "wide-photo")


def _limit_size(image: PageImage, max_bytes: float) -> PageImage:
    if len(image.jpeg) <= max_bytes:
        return image
    return PageImage.from_pixels(decode_jpeg(image.jpeg), is_column=image.is_column, max_bytes=max_bytes)
