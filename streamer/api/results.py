"""The results in an output directory, as Python objects."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from streamer.api.arguments import StrPath, build_size_filter, rename_flags_in_errors
from streamer.api.array_files import find_array_indices
from streamer.api.findings import CrackView, Finding, ViewOrigin
from streamer.config import Units
from streamer.errors import ConfigError, OutputError
from streamer.events import CoverageEvent, StatusEvent
from streamer.exports.directory import ExportOptions, write_exports
from streamer.exports.tables import build_rows
from streamer.inspection.evidence import Evidence
from streamer.plurals import format_count
from streamer.results import snapshot as stored
from streamer.results.layout import ARRAYS_DIRECTORY
from streamer.results.selection import select_findings
from streamer.store.reader import StoreReader


@dataclass(frozen=True)
class IncompleteInput:
    """An input that was not analysed to its end."""

    location: str
    state: Literal["failed", "skipped", "pending"]
    reason: str


class Results:
    """The findings of an analysis, and what it could not inspect. It holds no open file, and can be pickled."""

    directory: Path | None
    """The output directory. None if `analyze` was called without `out`."""
    findings: list[Finding]
    """Most severe first, as in the report. Excludes the next two lists."""
    rejected_findings: list[Finding]
    """The findings that a reviewer rejected."""
    omitted_findings: list[Finding]
    """The findings below a minimum length, width or score."""
    coverage_gaps: list[CoverageEvent]
    """The photos and the intervals of video that were blurred, badly exposed, damaged or missing."""
    statuses: list[StatusEvent]
    """The latest status of each input, with its frame counts."""
    incomplete_inputs: list[IncompleteInput]
    """Empty if every input was analysed to its end."""

    def __init__(
        self,
        snapshot: stored.InspectionSnapshot,
        reader: StoreReader,
        *,
        input_paths: Sequence[Path] = (),
        is_temporary: bool = False,
    ) -> None:
        """If the store `is_temporary`, the images are loaded now. Otherwise each is read when it is used.

        `input_paths` are those of the call to `analyze`. The store may also have the arrays of earlier calls.
        """
        self._snapshot, directory = snapshot, reader.path.absolute().parent
        self.directory = None if is_temporary else directory
        read_evidence: Callable[[str], Evidence | None] = partial(_read_stored_evidence, directory)
        if is_temporary:
            views = (view for finding in snapshot.findings + snapshot.omitted_findings for view in finding.list_views())
            read_evidence = {view.crack.evidence_id: reader.read_evidence(view.crack.evidence_id) for view in views}.get
        paths = [source_pass.local_path for source_pass in snapshot.passes.values()]
        origins, array_indices = {}, find_array_indices(paths, input_paths)
        for pass_id, source_pass in snapshot.passes.items():
            path = source_pass.local_path
            has_path = not (source_pass.is_stream or (is_temporary and path.parent == directory / ARRAYS_DIRECTORY))
            origins[pass_id] = ViewOrigin(read_evidence, path if has_path else None, array_indices.get(path))
        self.findings = [_build_finding(finding, origins) for finding in snapshot.unrejected_findings]
        self.rejected_findings = [_build_finding(finding, origins) for finding in snapshot.rejected_findings]
        self.omitted_findings = [_build_finding(finding, origins) for finding in snapshot.omitted_findings]
        self.coverage_gaps = [gap for source_pass in snapshot.current_passes for gap in source_pass.coverage]
        self.statuses = [source_pass.status for source_pass in snapshot.current_passes]
        self.incomplete_inputs = _list_incomplete_inputs(snapshot)

    def build_rows(self) -> list[dict[str, Any]]:
        """Return the rows of cracks.csv as dictionaries, which `pandas.DataFrame` accepts."""
        return build_rows(self._snapshot)

    def export(
        self,
        *,
        coco: bool = False,
        yolo: bool = False,
        video: bool = False,
        pdf: bool = False,
        units: Units | None = None,
        compare_with: StrPath | None = None,
    ) -> None:
        """Write the report and the tables again, with the latest reviews, as the `export` command does."""
        if self.directory is None:
            raise ConfigError("these results have no directory; pass `out` to analyze")
        options = ExportOptions(video, coco, yolo, pdf, units, Path(compare_with) if compare_with else None)
        with rename_flags_in_errors():
            options.validate(self.directory)
        with closing(StoreReader(self.directory)) as reader:
            snapshot = select_findings(reader.read_snapshot(), self._snapshot.size_filter)
            if problems := write_exports(snapshot, reader, options):
                raise OutputError("; ".join(problems))

    def __repr__(self) -> str:
        counts = [format_count(len(self.findings), "finding"), format_count(len(self.coverage_gaps), "coverage gap")]
        if self.incomplete_inputs:
            counts.append(format_count(len(self.incomplete_inputs), "incomplete input"))
        return f"<Results: {', '.join(counts)}>"


def open_results(
    directory: StrPath,
    *,
    min_length_mm: float | None = None,
    min_length_px: float | None = None,
    min_width_mm: float | None = None,
    min_width_px: float | None = None,
    min_score: float | None = None,
) -> Results:
    """Read the output directory of `analyze` or `run`, with its reviews. A daemon may still be writing to it.

    Findings below a minimum are in `omitted_findings` instead of `findings`.
    """
    size_filter = build_size_filter(
        min_length_mm=min_length_mm,
        min_length_px=min_length_px,
        min_width_mm=min_width_mm,
        min_width_px=min_width_px,
        min_score=min_score,
    )
    with rename_flags_in_errors(), closing(StoreReader(Path(directory))) as reader:
        return Results(select_findings(reader.read_snapshot(), size_filter), reader)


def _read_stored_evidence(directory: Path, evidence_id: str) -> Evidence | None:
    with closing(StoreReader(directory)) as reader:
        return reader.read_evidence(evidence_id)


def _build_finding(finding: stored.Finding, origins: dict[int, ViewOrigin]) -> Finding:
    return Finding.from_event(
        finding.effective_crack,
        origins[finding.pass_id],
        number=finding.number,
        measured=finding.crack,
        grade_source=finding.grade_source,
        shape_changes=finding.shape_changes,
        decision=finding.decision,
        review=finding.review,
        detected_type=finding.crack.crack_type,
        surface=finding.geometries[0].surface if finding.geometries else None,
        views=[CrackView.from_event(view.crack, origins[view.pass_id]) for view in finding.list_views()],
    )


def _list_incomplete_inputs(snapshot: stored.InspectionSnapshot) -> list[IncompleteInput]:
    return [
        IncompleteInput(source_pass.status.location, "failed", source_pass.failure_cause)
        for source_pass in snapshot.current_passes
        if source_pass.status.state == "failed"
    ] + [
        IncompleteInput(file.location, file.state, file.reason)
        for file in snapshot.unanalysed_files
        if file.state != "duplicate"
    ]
