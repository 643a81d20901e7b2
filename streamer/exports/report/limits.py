"""The limits of an inspection, for the summary: the share that was not inspected, and what the totals leave out."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import NamedTuple

from streamer.events import CoverageReason
from streamer.exports.formatting import format_duration_in_words, format_percentage, format_reason
from streamer.exports.report.blocks import Block, Heading, Paragraph, Span, Text
from streamer.exports.report.context import ReportContext
from streamer.plurals import format_count
from streamer.results.graded_width import get_graded_width, is_graded_by_median
from streamer.sources.photo import PHOTO_SUFFIXES

_PHOTO_REASONS = {"damaged": "damaged", "failed": "unreadable", "dropped": "not analysed"}


class UninspectedShare(NamedTuple):
    text: str
    """Such as "12%"."""
    noun: str
    sentence: str


def build_limits(context: ReportContext, shares: list[UninspectedShare]) -> Iterator[Block]:
    yield Heading("Limits of this inspection", "limits", 2)
    if shares:
        yield Paragraph(" ".join(share.sentence for share in shares))
    yield from list_file_warnings(context)
    yield from _list_image_warnings(context)
    yield from _list_finding_warnings(context)
    text = "A grade that no person has entered is a suggestion. A surface without a finding is not proven sound."
    yield Paragraph(text, "muted")


def list_uninspected_shares(context: ReportContext) -> list[UninspectedShare]:
    pending_files = context.pending_files
    photo_count = sum(PurePath(file.path).suffix.lower() in PHOTO_SUFFIXES for file in pending_files)
    video_share = _compute_video_share(context, has_pending_video=photo_count < len(pending_files))
    return list(filter(None, [video_share, _compute_photo_share(context, photo_count)]))


def _compute_video_share(context: ReportContext, *, has_pending_video: bool) -> UninspectedShare | None:
    """The duration of what was never read is unknown, so the share is then only a lower bound."""
    if not (timelines := context.timelines):
        return None
    total_s, gap_s = sum(item.duration_s for item in timelines), sum(item.gap_duration_s for item in timelines)
    fraction, total = min(gap_s / total_s, 1), f"{format_duration_in_words(total_s)} of video"
    text = percentage = format_percentage(fraction)
    if has_pending_video or any(item.is_incomplete_file and not item.is_photo for item in context.passes):
        total += " that could be read"
        if fraction <= 0.99:
            text = f"over {math.floor(100 * fraction)}%" if fraction >= 0.01 else "part"
    gaps = (gap for timeline in timelines for gap, _, _ in timeline.gaps if gap.reason != "failed")
    if reasons := _format_reasons((gap.reason for gap in gaps), {}):
        sentence = f"Of {total}, {format_duration_in_words(gap_s)} ({percentage}) could not be inspected: {reasons}."
    else:
        sentence = f"No part of the {total} was blurred, badly exposed, damaged or missing."
    return UninspectedShare(text, "video", sentence)


def _compute_photo_share(context: ReportContext, pending_count: int) -> UninspectedShare | None:
    photos = [item for item in context.passes if item.is_photo and not (item.is_skipped or context.is_pending(item))]
    failed_count = sum(item.status.state == "failed" for item in photos)
    if not (total_count := sum(item.frame_count for item in photos) + failed_count + pending_count):
        return None
    gaps = [(item.id, gap) for item in photos for gap in item.coverage if gap.reason != "failed"]
    uninspected_count = len({(pass_id, gap.from_frame_index) for pass_id, gap in gaps}) + failed_count + pending_count
    text, total = format_percentage(uninspected_count / total_count), format_count(total_count, "photo")
    if not uninspected_count:
        return UninspectedShare(text, "photos", f"Of {total}, none was blurred, badly exposed or damaged.")
    all_reasons = [gap.reason for _, gap in gaps] + ["failed"] * failed_count + ["dropped"] * pending_count
    reasons = _format_reasons(all_reasons, _PHOTO_REASONS)
    return UninspectedShare(
        text, "photos", f"Of {total}, {uninspected_count:,} ({text}) could not be inspected: {reasons}."
    )


def _format_reasons(reasons: Iterable[CoverageReason], labels: Mapping[str, str]) -> str:
    return ", ".join(labels.get(reason) or format_reason(reason).lower() for reason in dict.fromkeys(reasons))


def _link_list(sentence: str, anchor: str) -> Text:
    return [f"{sentence} See ", Span("the list", anchor=anchor), "."]


def list_file_warnings(context: ReportContext) -> Iterator[Paragraph]:
    """Count the files that failed, were interrupted, are pending or were skipped."""
    passes, files = context.passes, context.snapshot.unanalysed_files
    if count := sum(item.is_incomplete_file and not context.is_pending(item) for item in passes):
        yield Paragraph(
            _link_list(f"{format_count(count, 'file')} could not be analysed to the end.", "inputs"), "warning"
        )
    if count := len(context.pending_files):
        sentence = f"{format_count(count, 'file')} had not been analysed when this report was made."
        yield Paragraph(_link_list(sentence, "unanalysed"), "warning")
    if count := sum(file.state == "skipped" for file in files):
        sentence = f"{format_count(count, 'file')} {'was' if count == 1 else 'were'} skipped, wholly or in part."
        yield Paragraph(_link_list(sentence, "unanalysed"), "warning")


def _list_image_warnings(context: ReportContext) -> Iterator[Paragraph]:
    passes = context.passes
    if any(item.provenance.survey.ignore for item in passes):
        sentence = "A part of the image was left out of the inspection on purpose. See "
        yield Paragraph([sentence, Span("the settings", anchor="settings"), "."], "warning")
    timed_ids = {timeline.source_pass.id for timeline in context.timelines}
    if count := sum(bool(item.coverage) for item in passes if not item.is_photo and item.id not in timed_ids):
        sentence = f"Parts of {format_count(count, 'video')} of unknown duration could not be inspected."
        yield Paragraph(_link_list(sentence, "coverage"), "warning")
    if any(plan.cracks for plan in context.unregistered_plans):
        images = format_count(len(context.unregistered_plans), "image")
        sentence = f"{images} could not be joined to any other, so a crack may be listed twice."
        yield Paragraph(_link_list(sentence, "unregistered"), "warning")


def list_median_width_warnings(context: ReportContext) -> Iterator[Paragraph]:
    if count := sum(is_graded_by_median(finding.crack) and not finding.gauge_mm for finding in context.findings):
        yield Paragraph(
            f"Version 0.1.0 measured {format_count(count, 'crack')} by the median width, and not at the widest "
            "stretch. Such a grade may be too mild, until the file is analysed again.",
            "warning",
        )


def _list_finding_warnings(context: ReportContext) -> Iterator[Paragraph]:
    snapshot, findings = context.snapshot, context.findings
    if count := sum(not finding.crack.scale_source for finding in findings):
        sentence = f"No scale was known for {format_count(count, 'crack')}"
        yield Paragraph(f"{sentence}, so the measured sizes are in pixels (px) and give no grade.", "warning")
    if count := sum(get_graded_width(finding.crack).is_upper_bound and not finding.gauge_mm for finding in findings):
        sentence = f"The images are too coarse to give the width of {format_count(count, 'crack')}."
        yield Paragraph(f"{sentence} An upper bound is stated instead.", "warning")
    yield from list_median_width_warnings(context)
    if count := len(snapshot.omitted_findings):
        sentence = f"{format_count(count, 'finding')} left out of this report and its tables for being below "
        yield Paragraph([sentence, Span("the chosen minimums", anchor="settings"), "."], "warning")
    if count := sum(item.status.unconfirmed_tracks for item in context.passes):
        sentence = (
            f"{format_count(count, 'possible crack')} that the video showed too briefly or too faintly to confirm"
        )
        yield Paragraph(f"Not counted: {sentence}.", "plain" if findings else "warning")
    if count := len(snapshot.unconfirmed_views):
        sentence = f"Not counted: {format_count(count, 'possible crack')} that most other photos of the same area lack."
        yield Paragraph(_link_list(sentence, "unconfirmed"), "plain" if findings else "warning")
