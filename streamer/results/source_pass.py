"""A pass over a source, and the rule that selects which pass over an input is its current result."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from pathlib import Path

import msgspec
from msgspec.structs import replace

from streamer.config import SurveyConfig, merge_surveys
from streamer.events import FINAL_STATES, CoverageEvent, StatusEvent
from streamer.results.flight_path import Waypoint
from streamer.results.provenance import Provenance

SKIPPED_PREFIX = "skipped: "


class SourcePass(msgspec.Struct):
    """One run over one source, starting with its `connecting` status."""

    id: int
    provenance: Provenance
    status: StatusEvent
    """The latest status event. If the file has moved since, `location` is its new path."""
    is_superseded: bool
    """True if another pass, earlier or later, is the current result of this pass's input."""
    waypoints: list[Waypoint] = []
    coverage: list[CoverageEvent] = []
    last_frame: Waypoint | None = None
    """The last analysed frame. Until the pass has ended, it is up to one second old."""
    unique_name: str | None = None
    """Set if another input has the same relative path."""
    unicode_slug: str | None = None
    """Set if the file's path has letters or digits that the source's name, which is ASCII, omits."""
    is_format_1: bool = False
    """True if version 0.1.0 wrote the pass."""

    @property
    def name(self) -> str:
        """What every output calls the input. No two files have the same name."""
        return self.unique_name or (self.provenance.file.path if self.provenance.file else self.status.source)

    @property
    def export_name(self) -> str:
        """The name of the pass's first surface and of its annotated photo. It is a valid file name."""
        return self.unicode_slug or self.status.source

    @property
    def input_id(self) -> str:
        """Equal for all passes over the same media content. A pass over a stream shares it with no other pass."""
        return (self.provenance.file and self.provenance.file.input_id) or f"pass:{self.id}"

    @property
    def local_path(self) -> Path:
        """The file's last known path. Unlike `status.location`, it preserves bytes that are not UTF-8."""
        return (self.provenance.file and self.provenance.file.local_path) or Path(self.status.location)

    @property
    def is_photo(self) -> bool:
        return self.provenance.is_photo

    @property
    def is_stream(self) -> bool:
        return self.status.is_stream

    @property
    def is_unhashed(self) -> bool:
        """True for a file that `run` wrote to a format 1 store. Its `file` is that of a later pass, or None."""
        file = self.provenance.file
        return self.is_format_1 and not self.is_stream and (file is None or file.command == "run")

    @property
    def is_complete(self) -> bool:
        return (self.status.state, self.status.reason) == ("ended", None)

    @property
    def is_skipped(self) -> bool:
        return self.status.state == "ended" and (self.status.reason or "").startswith(SKIPPED_PREFIX)

    @property
    def is_incomplete_file(self) -> bool:
        """True if the file failed, or was not yet read to its end."""
        return not (self.is_complete or self.is_stream or self.is_skipped)

    @property
    def failure_cause(self) -> str:
        """The reason of a `failed` status, without the location that precedes it."""
        return (self.status.reason or "").removeprefix(f"{self.status.location}: ")

    @property
    def is_finished(self) -> bool:
        """False if the pass is in progress, or was stopped or killed."""
        return is_finishing_status(self.status)

    @property
    def is_unopened_file(self) -> bool:
        """True if `run` stopped while the file was queued. The file is then listed as pending."""
        return not (self.provenance.file or self.is_stream or self.frame_count) and self.status.reason == "stopped"

    @property
    def frame_count(self) -> int:
        """For a file, the number of analysed frames. A killed pass has no status event that states it."""
        return max(self.status.frames_analysed, self.last_frame.frame_index + 1 if self.last_frame else 0)


def is_finishing_status(status: StatusEvent) -> bool:
    """True if the source was read to its end, has failed or was skipped."""
    if status.state == "ended":
        return status.reason is None or status.reason.startswith(SKIPPED_PREFIX)
    return status.state == "failed"


def group_by_input(passes: Iterable[SourcePass]) -> dict[str, list[SourcePass]]:
    groups = defaultdict(list)
    for source_pass in passes:
        groups[source_pass.input_id].append(source_pass)
    return dict(groups)


def select_current_pass(passes: Iterable[SourcePass]) -> SourcePass | None:
    """Return the current result among passes over one input, in order of `id`. None if all are superseded."""
    candidates = [source_pass for source_pass in passes if not source_pass.is_superseded]
    return reduce(lambda old, new: new if _replaces_pass(new, old) else old, candidates) if candidates else None


def inherit_survey(earlier: SurveyConfig, requested: SurveyConfig) -> SurveyConfig:
    """Return `earlier`, overridden by each key that `requested` sets."""
    if earlier.mm_per_px and (requested.focal_length_35mm_mm or requested.field_of_view_deg):
        earlier = replace(earlier, mm_per_px=None, relative_uncertainty=None)  # A lens implies a range.
    return merge_surveys(earlier, requested)


def loses_settings(survey: SurveyConfig, earlier: SurveyConfig) -> bool:
    """True if `survey` neither has nor overrides a key of `earlier`."""
    return inherit_survey(earlier, survey) != survey


def _loses_telemetry(new: SourcePass, old: SourcePass) -> bool:
    """True if `new` lacks the sidecar of `old`, or is a copy that was stripped of its position or time."""
    new_file, old_file = new.provenance.file, old.provenance.file
    if old_file and new_file and old_file.sidecar_sha256 and not new_file.sidecar_sha256:
        return True
    if new.status.location == old.status.location or new.provenance.settings != old.provenance.settings:
        return False
    return _has_position_or_time(old) and not _has_position_or_time(new)


def _has_position_or_time(source_pass: SourcePass) -> bool:
    frame = source_pass.last_frame
    return bool(frame and (frame.position or frame.captured_at or frame.captured_local))


def _replaces_pass(new: SourcePass, old: SourcePass) -> bool:
    """A result is replaced only by one that covers at least as much of the input, or by a deliberate skip."""
    new_file, old_file = new.provenance.file, old.provenance.file
    assert new_file
    assert old_file
    if new.is_skipped:
        return True
    if old.is_format_1 and old.is_complete and loses_settings(new.provenance.survey, old.provenance.survey):
        return False  # `new` did not inherit the survey, because it started before the passes were known as one input.
    if new.is_complete:  # The contents differ if one file is a truncated copy of the other.
        has_same_content = new_file.sha256 == old_file.sha256 or new_file.content_sha256 == old_file.content_sha256
        if has_same_content:
            return not (old.is_complete and _loses_telemetry(new, old))
        return new.frame_count >= old.frame_count
    if new.frame_count != old.frame_count:
        return new.frame_count > old.frame_count
    if old.is_complete or new.status.state not in FINAL_STATES:
        return False
    # A failed file is retried on every run. An identical failure replaces nothing, so nothing has to be rewritten.
    return (new.status.reason, new_file.sha256, new.provenance.settings) != (
        old.status.reason,
        old_file.sha256,
        old.provenance.settings,
    )
