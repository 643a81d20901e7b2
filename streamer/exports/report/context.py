"""What every section of the report reads, and the wording that several of them share."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from streamer.config import Units
from streamer.exports.flight_plot import FlightPlot
from streamer.exports.formatting import (
    ENTERED_MARK,
    MM_PER_UNIT,
    Unit,
    format_duration,
    format_exact_width,
    format_grade_name,
    format_measurement,
)
from streamer.exports.report.blocks import COLOURS, Paragraph, Span
from streamer.exports.report_settings import ReportSettings
from streamer.exports.surface_plans import SurfacePlan, list_surface_plans
from streamer.exports.timeline import Timeline, compute_elapsed_s
from streamer.files import format_path
from streamer.results.finding import CrackView
from streamer.results.graded_width import is_graded_by_median
from streamer.results.snapshot import Finding, InspectionSnapshot, SourcePass, UnanalysedFile
from streamer.store.reader import StoreReader

MAX_LIST_ROWS = 2000
"""For every table except that of the findings."""
_MAX_FINDINGS_WITH_ENTRIES, _SELECTED_ENTRY_COUNT = 2000, 100


@dataclass(frozen=True)
class ReportContext:
    snapshot: InspectionSnapshot
    reader: StoreReader
    settings: ReportSettings

    @property
    def units(self) -> Units:
        return self.settings.units

    @cached_property
    def title(self) -> str:
        return self.settings.config.structure or format_path(Path(self.reader.path.resolve().parent.name))

    @cached_property
    def findings(self) -> list[Finding]:
        """Most severe first, without rejected findings."""
        return self.snapshot.unrejected_findings

    @cached_property
    def entry_findings(self) -> list[Finding]:
        """The findings that get an entry with images. If there are too many to show all, only the most severe do."""
        is_complete = len(self.findings) <= _MAX_FINDINGS_WITH_ENTRIES
        return self.findings if is_complete else self.findings[:_SELECTED_ENTRY_COUNT]

    @cached_property
    def passes(self) -> list[SourcePass]:
        return self.snapshot.current_passes

    @cached_property
    def pending_files(self) -> list[UnanalysedFile]:
        return [file for file in self.snapshot.unanalysed_files if file.state == "pending"]

    @cached_property
    def plans(self) -> dict[str, SurfacePlan]:
        return {plan.surface.name: plan for plan in list_surface_plans(self.snapshot)}

    @cached_property
    def unregistered_plans(self) -> list[SurfacePlan]:
        """Empty if there is only one surface, since nothing can then be listed twice."""
        return [plan for plan in self.plans.values() if plan.is_unregistered and len(self.plans) > 1]

    @cached_property
    def flight_plot(self) -> FlightPlot | None:
        return FlightPlot.from_snapshot(self.snapshot)

    @cached_property
    def findings_by_pass(self) -> defaultdict[int, list[Finding]]:
        """Each finding has the time of its view in that pass."""
        findings_by_pass = defaultdict(list)
        for finding in self.findings:
            if not finding.views:
                findings_by_pass[finding.pass_id].append(finding)
            for pass_id, crack in {view.pass_id: view.crack for view in finding.views}.items():
                timed_crack = replace(finding.crack, best_pts_s=crack.best_pts_s, captured_at=crack.captured_at)
                findings_by_pass[pass_id].append(replace(finding, crack=timed_crack))
        return findings_by_pass

    @cached_property
    def timelines(self) -> list[Timeline]:
        videos = (source_pass for source_pass in self.passes if not source_pass.is_photo)
        return list(filter(None, (Timeline.from_pass(video, self.findings_by_pass[video.id]) for video in videos)))

    @cached_property
    def recording_dates(self) -> list[date]:
        """In order. The camera's own clock is preferred, because it gives the date on site."""
        dates = set()
        for source_pass in self.passes:
            timezone = source_pass.provenance.survey.camera_timezone or UTC
            for waypoint in source_pass.waypoints:
                if waypoint.captured_local:
                    dates.add(datetime.fromisoformat(waypoint.captured_local).date())
                elif waypoint.captured_at:
                    dates.add(waypoint.captured_at.astimezone(timezone).date())
        return sorted(dates)

    def is_pending(self, source_pass: SourcePass) -> bool:
        """True if the pass was interrupted, so that its file is among `pending_files`."""
        return not source_pass.is_finished and source_pass.status.location in self._pending_locations

    def link_finding(self, finding: Finding) -> Span:
        has_entry = finding.number in self._entry_numbers
        return Span(str(finding.number), "strong", get_anchor(finding) if has_entry else None)

    def get_colour(self, finding: Finding) -> str:
        return COLOURS[self.snapshot.get_severity_level(finding)]

    def build_grade_badge(self, finding: Finding) -> Span:
        """A grade that a person set, or that follows from a gauge reading, has `ENTERED_MARK`."""
        mark = f"\N{NO-BREAK SPACE}{ENTERED_MARK}" if finding.entered_severity else ""
        return Span(format_grade_name(finding.severity) + mark, colour=self.get_colour(finding))

    def format_width(self, finding: Finding) -> str:
        """Return the gauge reading with `ENTERED_MARK`, and otherwise the measured width."""
        if gauge_mm := finding.gauge_mm:
            return f"{format_exact_width(gauge_mm, self.units)}\N{NO-BREAK SPACE}{ENTERED_MARK}"
        text = format_measurement(finding.crack, "graded_width", self.units)
        return f"{text} (median)" if is_graded_by_median(finding.crack) else text

    def format_location(self, finding: Finding) -> str:
        return self.format_surface_position(finding) or self.format_crack_view(finding)

    def format_surface_position(self, finding: Finding) -> str | None:
        """Return where the middle of the crack is on its mosaic's rulers, or in % if the mosaic has no scale."""
        geometry = next((geometry for geometry in finding.geometries if geometry.segments), None)
        if geometry is None or (plan := self.plans[geometry.surface]).is_unregistered:
            return None
        vertices_xy = np.concatenate([segment.centreline for segment in geometry.segments])
        middle_xy = (vertices_xy.min(axis=0) + vertices_xy.max(axis=0)) / 2
        x, y = vertices_xy[np.square(vertices_xy - middle_xy).sum(axis=1).argmin()]
        offsets = np.maximum([x, plan.extent_wh[1] - y], 0)
        if mm_per_unit := plan.surface.mm_per_unit:
            unit: Unit = "ft" if self.units == "in" else "m"
            offsets *= mm_per_unit / MM_PER_UNIT[unit]
            right, up = (f"{offset:.{1 if unit == 'ft' else 2}f}\N{NO-BREAK SPACE}{unit}" for offset in offsets)
        else:
            right, up = (f"{fraction:.0%}" for fraction in offsets / plan.extent_wh)
        return f"{plan.surface.name}, {right} right, {up} up"

    def format_crack_view(self, view: Finding | CrackView) -> str:
        crack = view.crack
        return format_view(
            self.snapshot.passes[view.pass_id], crack.best_frame_index, crack.best_pts_s, crack.captured_at
        )

    @cached_property
    def _pending_locations(self) -> set[str]:
        return {file.location for file in self.pending_files}

    @cached_property
    def _entry_numbers(self) -> set[int]:
        return {finding.number for finding in self.entry_findings}


def get_anchor(finding: Finding) -> str:
    return f"crack-{finding.crack.id}"


def format_view(source_pass: SourcePass, frame_index: int, pts_s: float | None, captured_at: datetime | None) -> str:
    if source_pass.is_photo:
        has_pages = source_pass.status.frames_analysed > 1
        return f"{source_pass.name}, page {frame_index + 1}" if has_pages else source_pass.name
    if (elapsed_s := compute_elapsed_s(source_pass, pts_s, captured_at)) is None:
        return f"{source_pass.name}, frame {frame_index}"
    return f"{source_pass.name} at {format_duration(elapsed_s)}"


def list_overflow_notes(row_count: int, location: str, max_row_count: int = MAX_LIST_ROWS) -> list[Paragraph]:
    is_truncated = row_count > max_row_count
    return [Paragraph(f"{row_count - max_row_count:,} more are in {location}.", "muted")] if is_truncated else []
