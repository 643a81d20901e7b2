"""The unit of data that leaves the pipeline."""

from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from streamer.events import FINAL_STATES, CoverageEvent, CrackEvent, EndReason, Event, StatusEvent
from streamer.inspection.evidence import Evidence
from streamer.inspection.keyframe import KeyframeImage
from streamer.results.provenance import Provenance
from streamer.results.source_pass import SKIPPED_PREFIX


class PipelineOutput(msgspec.Struct, frozen=True, omit_defaults=True):
    """One event and its attachments. It is plain data, so it can be sent to another process."""

    event: Event
    durable: bool = False
    """True if the event must be stored before it is published."""
    evidence: Evidence | None = None
    """Set on the first crack event that has its `evidence_id`."""
    provenance: Provenance | None = None
    """Set on the `connecting` status that starts a pass."""
    preview_jpeg: bytes | None = None
    """Set on a preview event."""
    stage_durations_s: dict[str, float] = {}
    """Set on a frame event."""
    is_crack_verified: list[bool] = []
    """Set on a frame event of a source with masks: whether the segmenter accepts each of its cracks."""
    nodes: bytes | None = None
    """Set on a crack event: the crack's geometry relative to the keyframes."""
    keyframes: list[KeyframeImage] = []
    """The keyframes since the source's previous frame or status event."""
    open_gaps: list[CoverageEvent] = []
    """Set on a frame event: the coverage gaps that have no event yet, and that a crash would otherwise lose."""
    encoded_event: bytes | None = None
    """Set on a frame event from a worker of `run`: its JSON. `event` then lacks its windows, and a stream's cracks."""

    @property
    def is_final(self) -> bool:
        """True for the last output of a source."""
        return isinstance(self.event, StatusEvent) and self.event.state in FINAL_STATES

    @property
    def is_skipped(self) -> bool:
        """True for the last output of a file that is deliberately not analysed."""
        event = self.event
        return (
            isinstance(event, StatusEvent) and event.state == "ended" and str(event.reason).startswith(SKIPPED_PREFIX)
        )


def build_crack_end(crack: CrackEvent, reason: EndReason) -> PipelineOutput:
    """Return the `end` event of a crack whose inspector is lost. It repeats the last reported size."""
    event = replace(crack, state="end", end_reason=reason, time=datetime.now(UTC), seq=None)
    return PipelineOutput(event, durable=True)
