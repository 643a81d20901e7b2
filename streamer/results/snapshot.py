"""The current state of a store: the passes over each source, and each finding once, with its review.

The fields of these structs are the format of inspection.json.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from streamer.config import Config, resolve_survey
from streamer.inspection.grades import get_grade_limits, list_grades
from streamer.mapping.surface import Surface
from streamer.results.details import ReportDetails
from streamer.results.finding import CrackView, Finding
from streamer.results.mapped_findings import MappedFindings
from streamer.results.matching import SightingReader
from streamer.results.ranking import get_severity_key
from streamer.results.reviews import resolve_findings
from streamer.results.source_pass import SKIPPED_PREFIX, SourcePass, group_by_input, select_current_pass
from streamer.size_filter import SizeFilter

__all__ = ["Finding", "InspectionSnapshot", "SourcePass", "UnanalysedFile", "get_severity_key"]


class UnanalysedFile(msgspec.Struct, frozen=True, kw_only=True):
    """A file that was among the inputs, and has no complete result of its own."""

    path: str
    """Relative to the directory that was passed to `analyze`."""
    location: str
    """The absolute path."""
    state: Literal["pending", "skipped", "duplicate"]
    """`pending` if the command ended before this file did. `duplicate` if another file has the same content."""
    reason: str


class InspectionSnapshot(msgspec.Struct):
    store_id: str
    last_seq: int | None
    passes: dict[int, SourcePass]
    findings: list[Finding]
    """In descending order of severity, including rejected findings."""
    mergers: dict[str, str]
    """Maps the id of each merged crack, which `findings` omits, to the id of the crack that finally contains it."""
    unanalysed_files: list[UnanalysedFile] = []
    """Excludes failed files, which have a pass with the status `failed`."""
    surfaces: list[Surface] = []
    unconfirmed_views: list[CrackView] = []
    """The detections in photos that most other photos of the same region do not confirm. They are not findings."""
    size_filter: SizeFilter = SizeFilter()
    omitted_findings: list[Finding] = []
    """The findings that `size_filter` excludes from `findings`."""
    details: ReportDetails = ReportDetails()

    @classmethod
    def from_findings(
        cls,
        store_id: str,
        last_seq: int | None,
        passes: dict[int, SourcePass],
        findings: list[Finding],
        unanalysed_files: Iterable[UnanalysedFile] = (),
        read_sightings: SightingReader = lambda crack_id: (),
    ) -> "InspectionSnapshot":
        """The arguments hold everything that is stored, including merged cracks and removed inputs."""
        unanalysed_files = list(unanalysed_files)
        passes = {pass_id: source_pass for pass_id, source_pass in passes.items() if not source_pass.is_unopened_file}
        for input_passes in group_by_input(passes.values()).values():
            current_pass = select_current_pass(input_passes)
            if current_pass:
                unanalysed_files += _list_unanalysed_files(current_pass, input_passes)
            for source_pass in input_passes:
                source_pass.is_superseded = source_pass is not current_pass
                if current_pass is None:  # The input was removed.
                    del passes[source_pass.id]
        findings, mergers = resolve_findings(findings, passes, read_sightings)
        findings.sort(key=get_severity_key, reverse=True)
        unanalysed_files.sort(key=lambda file: file.location)
        return cls(store_id, last_seq, passes, findings, mergers, unanalysed_files)

    def merge_views(self, mapped: MappedFindings, surfaces: list[Surface]) -> "InspectionSnapshot":
        """Return the snapshot with one finding for each physical crack."""
        return replace(
            self,
            findings=sorted(mapped.findings, key=get_severity_key, reverse=True),
            mergers={part: mapped.mergers.get(root, root) for part, root in self.mergers.items()} | mapped.mergers,
            surfaces=surfaces,
            unconfirmed_views=mapped.unconfirmed_views,
        )

    def get_severity_level(self, finding: Finding) -> Literal["worst", "middle", "mildest", "undetermined", "ungraded"]:
        """Return the rank of the finding's grade within its grade table. The HTML pages use it as a CSS class."""
        if (severity := finding.severity) is None:
            return "ungraded"
        if len(severity.possible_states) > 1:
            return "undetermined"
        grade_table = self.passes[finding.pass_id].provenance.survey.grade_table
        (mildest_state, _), *_, (worst_state, _) = get_grade_limits(grade_table)
        if severity.state == mildest_state:
            return "mildest"
        return "worst" if severity.state in (worst_state, list_grades(grade_table)[-1]) else "middle"

    def list_grades(self, finding: Finding) -> list[str]:
        """Return the grades that a reviewer can give to the finding, least severe first."""
        return list_grades(self.passes[finding.pass_id].provenance.survey.grade_table)

    def list_unapplied_survey_keys(self, config: Config) -> list[str]:
        """Return the survey keys for which `config` has another value than a current pass."""
        keys: dict[str, None] = {}
        for source_pass in self.current_passes:
            survey = source_pass.provenance.survey
            used_values = asdict(survey) | {"grades": survey.grade_table}
            for key, value in asdict(resolve_survey(config, source_pass.status.source)).items():
                if value and value != used_values[key]:
                    keys[f"survey.{key}"] = None
        return list(keys)

    @property
    def current_passes(self) -> list[SourcePass]:
        return [source_pass for source_pass in self.passes.values() if not source_pass.is_superseded]

    @property
    def unrejected_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.decision != "rejected"]

    @property
    def rejected_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.decision == "rejected"]


def _list_unanalysed_files(current_pass: SourcePass, passes: list[SourcePass]) -> Iterator[UnanalysedFile]:
    """Yield what is not analysed of one input: a skipped file, its skipped pages, and copies under other names."""
    status = current_pass.status
    if current_pass.is_skipped:
        reason = (status.reason or "").removeprefix(SKIPPED_PREFIX)
        yield UnanalysedFile(path=current_pass.name, location=status.location, state="skipped", reason=reason)
    page_numbers_by_reason = defaultdict(list)
    for page in status.skipped_pages:
        page_numbers_by_reason[page.reason].append(str(page.frame_index + 1))
    for reason, numbers in page_numbers_by_reason.items():
        reason = f"{'page' if len(numbers) == 1 else 'pages'} {', '.join(numbers)}: {reason}"
        yield UnanalysedFile(path=current_pass.name, location=status.location, state="skipped", reason=reason)
    latest_passes = {source_pass.status.source: source_pass for source_pass in passes if not source_pass.is_superseded}
    copies = {copy.status.location: copy for source, copy in latest_passes.items() if source != status.source}
    for location, copy in copies.items():
        if location != status.location:
            reason = f"the same content as {current_pass.name}, whose findings are listed"
            yield UnanalysedFile(path=copy.name, location=location, state="duplicate", reason=reason)
