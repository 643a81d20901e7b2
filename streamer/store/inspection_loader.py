"""Turns the contents of a store into findings: it maps the views, numbers the findings and applies the shape edits."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from streamer.events import ReviewEvent
from streamer.mapping.features import JpegReader
from streamer.mapping.links import StoredKeyframe
from streamer.mapping.nodes import StoredView
from streamer.results.crack_shape import CrackShape, ShapeMeasurer
from streamer.results.inspection_state import InspectionState
from streamer.results.mapped_findings import FindingMapper, StoredGeometry
from streamer.results.matching import SightingReader
from streamer.results.numbering import Claim, Numbering, assign_numbers, inherit_claims
from streamer.results.shape_edits import ShapeEdit
from streamer.results.snapshot import Finding, InspectionSnapshot
from streamer.store.number_table import NumberTable
from streamer.store.registration_cache import RegistrationCache
from streamer.store.surface_loader import SurfaceLoader, select_keyframes


class KeyframeRow(NamedTuple):
    stored: StoredKeyframe
    checksum: int
    has_image: bool
    is_pinned: bool


class MappedDetections(NamedTuple):
    snapshot: InspectionSnapshot
    """It has one finding for each physical crack, without numbers or shape edits."""
    measurer: ShapeMeasurer
    shapes: dict[str, CrackShape]


@dataclass(frozen=True, kw_only=True)
class InspectionLoader:
    """Holds what one transaction has read."""

    directory: Path
    read_jpeg: JpegReader
    read_sightings: SightingReader
    views: InspectionSnapshot
    """It has one finding for each view."""
    cracks: list[Finding]
    """Every stored crack, including those of replaced passes."""
    geometries: dict[str, StoredGeometry]
    keyframe_rows: list[KeyframeRow]
    claims: list[Claim]
    added_reviews: list[ReviewEvent]
    shape_edits: list[ShapeEdit]

    def load_state(self, number_table: NumberTable, is_cancelled: Callable[[], bool]) -> InspectionState:
        detections, measurer, shapes = self.load_detections(is_cancelled)
        inherited_claims = list(
            inherit_claims(self.views.findings, self.cracks, detections.passes, self.claims, self.read_sightings)
        )

        def number_findings(claims: list[Claim]) -> Numbering:
            return assign_numbers(detections.findings, detections.mergers, claims, inherited_claims)

        if is_cancelled():
            numbering = number_findings(self.claims)
        else:
            numbering = number_table.update_claims(self.claims, number_findings)
        state = InspectionState(detections, measurer, shapes, numbering, self.added_reviews)
        state.set_shape_edits(self.shape_edits)
        return state

    def load_detections(
        self, is_cancelled: Callable[[], bool], max_new_keyframe_count: int | None = None
    ) -> MappedDetections:
        passes, geometries = self.views.passes, self.geometries
        rows = {row.stored.id: row for row in self.keyframe_rows}
        pinned_ids = {key for key, row in rows.items() if row.is_pinned}
        keyframes = select_keyframes([row.stored for row in rows.values()], passes, pinned_ids)
        checksums = {stored.id: rows[stored.id].checksum for stored in keyframes}
        pruned_ids = {stored.id for stored in keyframes if not rows[stored.id].has_image}
        stored_views = (
            StoredView(finding.pass_id, geometries[finding.crack.id].node_bytes)
            for finding in self.views.findings
            if finding.crack.id in geometries
        )
        source_names = {source_pass.id: source_pass.export_name for source_pass in passes.values()}
        with closing(RegistrationCache(self.directory, checksums, pruned_ids)) as cache:
            loader = SurfaceLoader(cache, keyframes, self.read_jpeg, is_cancelled, max_new_keyframe_count)
            measurer = ShapeMeasurer(passes, loader.load_surface_map(stored_views, source_names))
            mapper = FindingMapper(measurer, geometries, partial(cache.get_result, Finding))
            mapped = mapper.map_findings(self.views.findings)
            cache.remove_unused_entries()
        return MappedDetections(self.views.merge_views(mapped, measurer.surface_map.surfaces), measurer, mapped.shapes)
