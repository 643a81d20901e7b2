"""The actions that change which findings exist: merging, separating, splitting and drawing."""

import uuid
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from streamer.arrays import Array
from streamer.errors import InputError
from streamer.events import Polyline, ReviewField
from streamer.inspection.geometry import Points
from streamer.mapping.surface import Surface, SurfaceKeyframe
from streamer.messaging.requests import ActionRequest, DrawRequest, MergeRequest, SplitRequest
from streamer.results.finding import Finding
from streamer.results.shape_editor import Piece
from streamer.results.shape_edits import Drawing, KeyframeAnchor, Merge, ShapeEdit, Split
from streamer.results.splitting import SplitRegion, select_part
from streamer.review.coordinates import build_anchor, convert_to_keyframe, convert_to_surface, select_keyframes
from streamer.review.drawing import CrackTracer
from streamer.review.review_edits import ReviewPatch, get_field_state
from streamer.review.transaction import Transaction
from streamer.store.reader import StoreReader
from streamer.store.review_records import Action, FieldState, ShapeEditRecord, ShapeEditStateRecord, TargetChange
from streamer.store.store import EventRecord

_ANCHORED_NODE_COUNT = 16

type SurfaceLocation = tuple[int, SurfaceKeyframe | None]
"""The index of a surface, and the keyframe in whose pixels a request gives its points."""


@dataclass(frozen=True)
class ShapeActions:
    transaction: Transaction
    reader: StoreReader

    def merge_findings(self, request: MergeRequest, pieces: Sequence[Piece]) -> Action:
        if len(pieces) < 2:
            raise InputError("these findings are already one finding")
        numbers = [piece.finding.number for piece in pieces]
        surface_indices = [index for piece in pieces for index in piece.nodes_by_surface]
        if request.is_duplicate and len(set(surface_indices)) < len(surface_indices):
            raise InputError(
                "findings on one surface cannot be merged as duplicates; merge them as parts, which counts a shared "
                "stretch once, or reject one"
            )
        _reject_parts_on_duplicate_surfaces([piece.finding for piece in pieces])
        edit_id, author = self._derive_id(request), self.transaction.author
        self._add_edit(
            ShapeEditRecord(Merge(id=edit_id, author=author, numbers=numbers, is_duplicate=request.is_duplicate))
        )
        return self._finish_action(
            request, {edit_id: True}, [target.id for piece in pieces for target in piece.targets]
        )

    def separate_finding(self, request: SplitRequest, piece: Piece) -> Action:
        if not (edit_states := {merge.id: False for merge in piece.merges}):
            raise InputError(f"finding {piece.finding.number} was not merged by a reviewer; draw a line to split it")
        self.transaction.set_shape_edits(self.reader.reviews.read_shape_edits(edit_states))
        self.transaction.records += [ShapeEditStateRecord(*item) for item in edit_states.items()]
        return self._finish_action(request, edit_states, [target.id for target in piece.targets])

    def split_finding(self, request: SplitRequest, piece: Piece, location: SurfaceLocation) -> Action:
        """The new part is the one inside a polygon, or the shorter one. It starts with the decision of the whole."""
        transaction, finding, edit_id = self.transaction, piece.finding, self._derive_id(request)
        shape = piece.shape
        assert shape
        surface_map = transaction.state.editor.measurer.surface_map
        region = SplitRegion(location[0], convert_to_surface(request.points, location[1]))
        is_inside = region.contains_nodes(shape.union, surface_map)
        if len(region.points) == 2 and np.average(is_inside, weights=shape.union["length"] + 1e-9) > 0.5:
            region = SplitRegion(region.surface_index, region.points[::-1])
        if not all(select_part(finding.list_views(), shape, region, surface_map, key) for key in (None, edit_id)):
            raise InputError(f"the line does not divide finding {finding.number}; draw it across the crack")
        anchoring = anchor_region(surface_map.surfaces[region.surface_index], region, shape.union)
        assert anchoring
        review = transaction.state.build_finding(piece).review
        split = Split(
            id=edit_id,
            author=transaction.author,
            numbers=[target.number for target in piece.targets],
            part_number=self.reader.numbers.reserve_number(edit_id),
            anchor=anchoring[0],
            points=anchoring[1],
        )
        part = self._add_edit(ShapeEditRecord(split))
        assert part
        fields: dict[ReviewField, FieldState] = {"decision": get_field_state(review, "decision")} if review else {}
        transaction.patch_target(part, part.get_target(edit_id), ReviewPatch(fields))
        return self._finish_action(request, {edit_id: True}, [edit_id, *(target.id for target in piece.targets)])

    def draw_crack(self, request: DrawRequest, location: SurfaceLocation) -> Action:
        """The crack is accepted. Subscribers see its removal by an undo as a rejection."""
        transaction, state, edit_id = self.transaction, self.transaction.state, self._derive_id(request)
        surface, keyframe = state.detections.surfaces[location[0]], location[1]
        branches = [convert_to_surface(branch, keyframe) for branch in request.centreline]
        tracer = CrackTracer(self.reader, state.detections.passes, transaction.author)
        traced = list(tracer.trace_crack(replace(surface, keyframes=[keyframe]) if keyframe else surface, branches))
        if not traced:
            raise InputError("the drawn line is too short, or lies outside the images")
        views = [view for view, _ in traced]
        views[0].crack.id = edit_id
        drawing = Drawing(id=edit_id, author=transaction.author, number=0, views=views)
        drawn = state.editor.measure_drawing(drawing)
        assert drawn
        overlapping = map(state.build_finding, state.editor.find_overlapping(drawn))
        drawing = replace(
            drawing,
            number=self.reader.numbers.reserve_number(edit_id),
            separate_numbers=[finding.number for finding in overlapping if finding.decision == "rejected"],
        )
        crack = replace(drawn.finding.crack, is_settled=True)
        transaction.records += [EventRecord(replace(crack, state="new")), EventRecord(crack)]
        piece = self._add_edit(ShapeEditRecord(drawing, tuple(evidence for _, evidence in traced)))
        assert piece
        values: dict[ReviewField, object] = {"decision": "accepted"}
        transaction.patch_target(piece, piece.get_target(edit_id), ReviewPatch.from_values(values, transaction.author))
        previous_state = FieldState("rejected", transaction.author)
        change = TargetChange(id=edit_id, number=drawing.number, previous_fields={"decision": previous_state})
        return replace(self._finish_action(request, {edit_id: True}, []), values=values, changes=[change])

    def _derive_id(self, request: ActionRequest) -> str:
        """A retry after a failed commit gets the same id, and so the same number."""
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self.reader.id}/{request.request_id}"))

    def _add_edit(self, record: ShapeEditRecord) -> Piece | None:
        """Return the piece of the crack that the edit adds, if any."""
        edits: list[ShapeEdit] = [*self.transaction.state.shape_edits, record.edit]
        self.transaction.set_shape_edits(edits)
        self.transaction.records.append(record)
        return self.transaction.state.find_piece(record.edit.id)

    def _finish_action(self, request: ActionRequest, edit_states: dict[str, bool], target_ids: list[str]) -> Action:
        state = self.transaction.state
        self.transaction.announce_changes(target_ids)
        targets = [piece.get_target(key) for key in target_ids if (piece := state.find_piece(key))]
        return Action(
            request_id=request.request_id,
            type=request.type,
            author=self.transaction.author,
            changes=[TargetChange(id=target.id, number=target.number) for target in targets],
            edit_states=edit_states,
        )


def anchor_region(
    surface: Surface, region: SplitRegion, nodes: Array, excluded_pass_ids: Container[int] = ()
) -> tuple[KeyframeAnchor, Polyline] | None:
    """Return a keyframe that shows the crack's `nodes` near the region, and the region in its pixels."""
    points: Points = nodes["point"][nodes["surface"] == region.surface_index]
    points = points[np.argsort(np.abs(points - region.points.mean()))[:_ANCHORED_NODE_COUNT]]
    keyframes = select_keyframes(surface, points, excluded_pass_ids)[0] if len(points) else []
    keyframes += [posed for posed in surface.keyframes if posed.pass_id not in excluded_pass_ids]
    if not keyframes:
        return None
    return build_anchor(keyframes[0]), [(x, y) for x, y in convert_to_keyframe(region.points, keyframes[0]).tolist()]


def _reject_parts_on_duplicate_surfaces(findings: Sequence[Finding]) -> None:
    """A surface adds either all of its centrelines to a finding's length, or none of them."""
    numbers_by_surface = {name: finding.number for finding in findings for name in finding.duplicate_surfaces}
    for finding in findings:
        for name in (geometry.surface for geometry in finding.geometries):
            if name in numbers_by_surface and name not in finding.duplicate_surfaces:
                number = numbers_by_surface[name]
                raise InputError(
                    f"finding {finding.number} is on {name}, where finding {number} has a duplicate; separate "
                    f"finding {number}, merge the parts on each surface, and then merge those as duplicates"
                )
