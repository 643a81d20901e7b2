"""Moves what reviewers have entered off the inputs that are about to be removed, to the images that remain."""

import logging
from collections.abc import Collection, Iterator

import numpy as np
from msgspec.structs import replace

from streamer.errors import InputError
from streamer.inspection.evidence import Evidence
from streamer.mapping.homography import transform_points
from streamer.mapping.nodes import convert_to_keyframe_pixels, join_xy
from streamer.results.inspection_state import InspectionState
from streamer.results.shape_edits import Drawing, DrawnView, Split
from streamer.review.drawing import CrackTracer
from streamer.review.review_edits import ReviewPatch
from streamer.review.shape_actions import anchor_region
from streamer.store.reader import StoreReader
from streamer.store.review_records import ShapeEditRecord
from streamer.store.store import EventRecord, StoreRecord

log = logging.getLogger(__name__)


def build_transfer_records(reader: StoreReader, removed_pass_ids: Collection[int]) -> list[StoreRecord]:
    """Store the result before the passes are removed."""
    if not reader.reviews.has_reviews():
        return []
    state = reader.read_inspection()
    passes = state.detections.passes
    input_ids = {passes[pass_id].input_id for pass_id in removed_pass_ids if pass_id in passes}
    pass_ids = {source_pass.id for source_pass in passes.values() if source_pass.input_id in input_ids}
    records: list[StoreRecord] = list(_copy_reviews(state, pass_ids))
    for edit in state.shape_edits:
        if isinstance(edit, Split) and edit.anchor.pass_id in pass_ids:
            records += _move_split(state, edit, pass_ids)
        elif isinstance(edit, Drawing) and any(view.anchor.pass_id in pass_ids for view in edit.views):
            records += _move_drawing(reader, state, edit, pass_ids)
    return records


def _copy_reviews(state: InspectionState, removed_pass_ids: set[int]) -> Iterator[EventRecord]:
    """Copy each review to the oldest remaining view of its crack, if a removed view may have carried that review."""
    for finding in state.detections.findings:
        kept_cracks = [view.crack for view in finding.views if view.pass_id not in removed_pass_ids]
        if finding.review and 0 < len(kept_cracks) < len(finding.views):
            review = replace(ReviewPatch().apply_to(finding.review), seq=None, base_seq=state.detections.last_seq)
            review.view_ids = state.list_view_ids(finding.crack.id)
            yield EventRecord(replace(review, source=kept_cracks[0].source, crack_id=kept_cracks[0].id))


def _move_split(state: InspectionState, split: Split, removed_pass_ids: set[int]) -> Iterator[ShapeEditRecord]:
    region, piece = state.editor.locate_region(split), state.find_piece(split.id)
    if region and piece and piece.shape:
        surface = state.detections.surfaces[region.surface_index]
        if anchoring := anchor_region(surface, region, piece.shape.union, removed_pass_ids):
            yield ShapeEditRecord(replace(split, anchor=anchoring[0], points=anchoring[1]))


def _move_drawing(
    reader: StoreReader, state: InspectionState, drawing: Drawing, removed_pass_ids: set[int]
) -> Iterator[ShapeEditRecord]:
    """Measure the line again in the remaining images. If none shows any of it, it is removed with its input."""
    tracer = CrackTracer(reader, state.detections.passes, drawing.author)
    views: list[DrawnView] = [view for view in drawing.views if view.anchor.pass_id not in removed_pass_ids]
    traced: list[tuple[DrawnView, Evidence]] = []
    for view in drawing.views:
        if view.anchor.pass_id in removed_pass_ids and (location := state.editor.locate_anchor(view.anchor)):
            surface_index, posed = location
            branches_xy = (
                convert_to_keyframe_pixels(posed.keyframe, join_xy(np.array(branch)))
                for branch in view.crack.centreline
            )
            branches = [join_xy(transform_points(posed.matrix, branch_xy)) for branch_xy in branches_xy]
            try:
                traced += tracer.trace_crack(state.detections.surfaces[surface_index], branches, removed_pass_ids)
            except InputError as error:
                log.warning("drawn finding %d cannot be moved to the remaining images: %s", drawing.number, error)
    if traced:
        views += [view for view, _ in traced]
        yield ShapeEditRecord(replace(drawing, views=views), tuple(evidence for _, evidence in traced))
