"""A replica of one daemon's snapshot. It applies the daemon's events, and writes each change to the view state."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from streamer.config import Units
from streamer.events import FINAL_STATES, CoverageEvent, CrackEvent, Event, FrameEvent, ReviewEvent, StatusEvent
from streamer.results.flight_path import FlightPathSampler
from streamer.results.replies import FindingsReply
from streamer.results.snapshot import Finding, InspectionSnapshot, SourcePass
from streamer.web.image_models import build_surface_model
from streamer.web.view_models import build_finding_model, build_gap_model
from streamer.web.view_state import ViewState

MAX_ENDED_SOURCES = 12
"""Each source on the page holds a preview image, and a run may have thousands of files."""
_MIN_RATE_INTERVAL_S = 0.5


class _FrameRateSample(NamedTuple):
    time_s: float
    frame_count: int
    frames_per_s: float | None
    """The rate since the previous sample."""


class SnapshotReplica:
    def __init__(self, daemon_index: int, view_state: ViewState) -> None:
        self._daemon_index, self._view_state = daemon_index, view_state
        self._snapshot = InspectionSnapshot("", None, {}, [], {})
        self._findings_by_id: dict[str, Finding] = {}
        self._passes_by_source: dict[str, SourcePass] = {}
        self._entry_keys: set[tuple[str, str]] = set()
        """The (kind, key) of each view state entry that was set since the last `load_snapshot` began."""
        self._ended_names: list[str] = []
        """The ended sources that are on the page, oldest first."""
        self._samplers_by_pass: defaultdict[int, FlightPathSampler] = defaultdict(FlightPathSampler)
        self._rate_samples_by_pass: dict[int, _FrameRateSample] = {}
        self.units: Units = "mm"
        self.is_stale = False
        """True if a crack has changed since the snapshot. Only the daemon can tell whether it is a duplicate."""
        self.review_seq = 0
        """The findings include the effect of every review up to this `seq`."""
        self._last_review_event_seq = 0
        self._shape_version = 0
        """Changes whenever a centreline may have changed, so that the page fetches the centrelines again."""

    @property
    def event_cursor(self) -> tuple[str, int]:
        return self._snapshot.store_id, self._snapshot.last_seq or 0

    @property
    def has_unapplied_reviews(self) -> bool:
        """True if a review event has arrived. Only the daemon can tell which findings it affects."""
        return self._last_review_event_seq > self.review_seq

    def get_finding(self, finding_id: str) -> Finding | None:
        return self._findings_by_id.get(finding_id)

    def get_snapshot(self) -> InspectionSnapshot:
        """Return a shallow copy with the current findings, unsorted. It may be called from any thread."""
        return replace(self._snapshot, findings=list(self._findings_by_id.values()))

    def load_snapshot(self, snapshot: InspectionSnapshot, units: Units) -> None:
        """Replace the replica's state, and remove the view state entries that `snapshot` does not contain."""
        finding_models = {finding.crack.id: _encode_finding(snapshot, finding, units) for finding in snapshot.findings}
        surface_models = [build_surface_model(snapshot, surface) for surface in snapshot.surfaces]
        previous_entry_keys, self._entry_keys = self._entry_keys, set()
        self._snapshot, self.units, self.is_stale = snapshot, units, False
        self._findings_by_id = {finding.crack.id: finding for finding in snapshot.findings}
        # Events belong to a source's latest pass, which stays superseded until it has replaced an earlier result.
        self._passes_by_source = {source_pass.status.source: source_pass for source_pass in snapshot.passes.values()}
        self._samplers_by_pass.clear()
        self._ended_names.clear()
        self._last_review_event_seq = 0
        self._shape_version += 1
        with self._view_state.batch_changes():
            for finding_id, finding_model in finding_models.items():
                self._update_entry("finding", finding_id, finding_model)
            for surface_model in surface_models:
                self._update_entry("surface", surface_model["name"], surface_model)
            for source_pass in snapshot.current_passes:
                for gap in source_pass.coverage:
                    self._update_entry("gap", str(gap.seq), build_gap_model(source_pass, gap, units))
            for source_pass in sorted(self._passes_by_source.values(), key=lambda item: item.id):
                if (file := source_pass.provenance.file) is None or file.command == "run":
                    self._set_source_entry(source_pass, source_pass.status, None)
            if any(point.position for source_pass in snapshot.current_passes for point in source_pass.waypoints):
                self._set_entry("flight_path", "", True)
            self._set_store_entry(snapshot.last_seq or 0)
            for kind, key in previous_entry_keys - self._entry_keys:
                self._view_state.set_entry(kind, f"{self._daemon_index}/{key}", None)

    def apply_reviews(self, reply: FindingsReply) -> bool:
        """Return False if the caller must load a new snapshot instead."""
        pass_ids = {view.pass_id for finding in reply.findings for view in finding.list_views()}
        if reply.is_stale or not pass_ids <= self._snapshot.passes.keys():
            return False
        finding_models = [_encode_finding(self._snapshot, finding, self.units) for finding in reply.findings]
        with self._view_state.batch_changes():
            for finding, finding_model in zip(reply.findings, finding_models, strict=True):
                previous = self._findings_by_id.get(finding.crack.id)
                self._shape_version += not previous or previous.geometries != finding.geometries
                self._findings_by_id[finding.crack.id] = finding
                self._update_entry("finding", finding.crack.id, finding_model)
            for finding_id in reply.removed_ids:
                self._shape_version += self._findings_by_id.pop(finding_id, None) is not None
                self._set_entry("finding", finding_id, None)
            self._snapshot.details = reply.details
            self._set_store_entry(reply.last_seq)
        return True

    def apply_event(self, event: Event) -> bool:
        """Return False if the event cannot be applied incrementally. The caller must then load a new snapshot."""
        store_id, last_seq = self.event_cursor
        if event.store_id != store_id:
            return False
        if event.seq and event.seq <= last_seq:
            return True
        source_pass = self._passes_by_source.get(event.source)
        is_pass_start = isinstance(event, StatusEvent) and event.state == "connecting"
        is_review = isinstance(event, ReviewEvent) or (isinstance(event, CrackEvent) and event.drawn_by)
        if event.seq and (event.seq > last_seq + 1 or is_pass_start or not (source_pass or is_review)):
            return False
        self._snapshot.last_seq = event.seq or last_seq
        if is_review:
            self._last_review_event_seq = self._snapshot.last_seq
            return True
        return source_pass is None or self._apply_to_pass(event, source_pass)

    def _apply_to_pass(self, event: Event, source_pass: SourcePass) -> bool:
        if source_pass.is_superseded:
            if not isinstance(event, StatusEvent):
                return True
            self._set_source_entry(source_pass, event, self._update_frame_rate(source_pass.id, event))
            return event.state not in FINAL_STATES  # Only a new snapshot tells whether the pass is now current.
        if isinstance(event, CrackEvent):
            self.is_stale = True
            if event.id in self._snapshot.mergers:
                return True
            finding = self._findings_by_id.setdefault(event.id, Finding(event, source_pass.id))
            if finding.views or finding.shape_changes:  # The event has the sizes of only one view or part.
                return True
            finding.crack = event
            if not event.merged_into:
                self._update_entry("finding", event.id, _encode_finding(self._snapshot, finding, self.units))
                return True
            self._set_entry("finding", event.id, None)
            # A merge combines the reviews of both cracks, which only a new snapshot resolves.
            part, target = self._findings_by_id.pop(event.id), self._findings_by_id.get(event.merged_into)
            return not (part.review or (target and target.review))
        waypoint = None
        if isinstance(event, CoverageEvent):
            source_pass.coverage.append(event)
            self._set_entry("gap", str(event.seq or event.time), build_gap_model(source_pass, event, self.units))
        elif isinstance(event, StatusEvent):
            self._set_source_entry(source_pass, event, self._update_frame_rate(source_pass.id, event))
            self.is_stale |= event.state in FINAL_STATES  # Keyframes have no events.
            if event.seq:
                waypoint = self._samplers_by_pass[source_pass.id].pop_pending_waypoint()
        elif isinstance(event, FrameEvent):
            waypoint = self._samplers_by_pass[source_pass.id].observe_frame(event)
        if waypoint:
            source_pass.waypoints.append(waypoint)
            if waypoint.position:
                self._set_entry("flight_path", "", True)  # Makes the page fetch the path again.
        return True

    def _update_frame_rate(self, pass_id: int, status: StatusEvent) -> float | None:
        """Return the analysed frames per second, or None until two statuses are `_MIN_RATE_INTERVAL_S` apart."""
        time_s, frame_count = status.time.timestamp(), status.frames_analysed
        sample = self._rate_samples_by_pass.setdefault(pass_id, _FrameRateSample(time_s, frame_count, None))
        if (interval_s := time_s - sample.time_s) >= _MIN_RATE_INTERVAL_S:
            frames_per_s = max(frame_count - sample.frame_count, 0) / interval_s
            sample = self._rate_samples_by_pass[pass_id] = _FrameRateSample(time_s, frame_count, frames_per_s)
        return sample.frames_per_s

    def _set_source_entry(self, source_pass: SourcePass, status: StatusEvent, frames_per_s: float | None) -> None:
        name = status.source
        if name in self._ended_names:
            self._ended_names.remove(name)
        if status.reason == "removed":
            self._remove_source_entries(name)
            return
        model = {"status": status, "frames_per_s": frames_per_s, "is_stream": source_pass.is_stream}
        self._set_entry("source", name, model)
        if status.state == "ended":
            self._ended_names.append(name)
            if len(self._ended_names) > MAX_ENDED_SOURCES:
                self._remove_source_entries(self._ended_names.pop(0))

    def _remove_source_entries(self, name: str) -> None:
        for kind in ("preview", "source"):
            self._view_state.update_entry(kind, f"{self._daemon_index}/{name}", None)

    def _set_store_entry(self, review_seq: int) -> None:
        self.review_seq = review_seq
        model = {
            "id": self._snapshot.store_id,
            "review_seq": review_seq,
            "shape_version": self._shape_version,
            "details": self._snapshot.details,
            "units": self.units,
        }
        self._update_entry("store", "", model)

    def _update_entry(self, kind: str, key: str, value: object) -> None:
        self._entry_keys.add((kind, key))
        self._view_state.update_entry(kind, f"{self._daemon_index}/{key}", value)

    def _set_entry(self, kind: str, key: str, value: object) -> None:
        self._entry_keys.add((kind, key))
        self._view_state.set_entry(kind, f"{self._daemon_index}/{key}", value)


def _encode_finding(snapshot: InspectionSnapshot, finding: Finding, units: Units) -> msgspec.Raw:
    """A browser that connects receives every finding, so each is encoded only once."""
    return msgspec.Raw(msgspec.json.encode(build_finding_model(snapshot, finding, units)))
