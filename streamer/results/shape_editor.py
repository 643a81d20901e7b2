"""Applies the merges, splits and drawings of reviewers to the detected findings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamer.arrays import Array, Floats
from streamer.inspection.geometry import find_nearest
from streamer.inspection.keyframe import FrameKey
from streamer.mapping.homography import transform_points
from streamer.mapping.nodes import StoredView, join_xy, project_views
from streamer.mapping.posed_image import select_overlapping
from streamer.mapping.surface import SurfaceKeyframe
from streamer.results.crack_shape import (
    CrackShape,
    ShapeMeasurer,
    add_findings,
    derive_crack_type,
    select_longest_finding,
)
from streamer.results.finding import CrackView, Finding, ShapeChange
from streamer.results.shape_edits import Drawing, KeyframeAnchor, Merge, ShapeEdit, Split
from streamer.results.splitting import SplitRegion, select_part
from streamer.sources.orientation import Orientation

_MIN_SHARED_FRACTION = 0.5
"""A drawing and a detection are one crack if this fraction of either lies on the other."""


class ReviewTarget(NamedTuple):
    """A detected, drawn or split-off crack that has its own `review` events."""

    id: str
    number: int
    source: str
    length_px: float


@dataclass(frozen=True, eq=False)
class Piece:
    """A finding before its review is applied."""

    finding: Finding
    shape: CrackShape | None
    """None if one of its views is on no surface, as in a format 1 store."""
    targets: tuple[ReviewTarget, ...]
    """An edit of the finding is written to each, so it survives their separation."""
    merges: tuple[Merge, ...] = ()

    @classmethod
    def from_finding(cls, finding: Finding, shape: CrackShape | None) -> "Piece":
        crack = finding.crack
        return cls(finding, shape, (ReviewTarget(crack.id, finding.number, crack.source, crack.length_px),))

    def get_target(self, target_id: str) -> ReviewTarget:
        return next(target for target in self.targets if target.id == target_id)

    @cached_property
    def nodes_by_surface(self) -> dict[int, Array]:
        if not self.shape:
            return {}
        nodes = self.shape.union
        indices = set(nodes["surface"].tolist())
        return {index: nodes[nodes["surface"] == index] if len(indices) > 1 else nodes for index in indices}


class ShapeEditor:
    """Caches each measurement, so applying all edits again costs little more than the one that has changed."""

    def __init__(
        self, measurer: ShapeMeasurer, detected: Mapping[str, Piece], ids_by_number: Mapping[int, str]
    ) -> None:
        self.measurer, self._detected = measurer, detected
        self.ids_by_number = dict(ids_by_number)
        """The id of the review target that has each number, or has absorbed it."""
        self._pieces: dict[str, Piece] = {}
        self._results: dict[tuple[object, ...], list[Piece]] = {}
        self._is_same_crack = cache(_is_same_crack)
        self._find_detections = cache(self._search_detections)

    def apply_edits(self, edits: Iterable[ShapeEdit]) -> dict[str, Piece]:
        """Return the piece of each review target that an edit has changed or added."""
        self._pieces = {}
        for edit in edits:
            if isinstance(edit, Drawing):
                self.ids_by_number[edit.number] = edit.id
                self._apply_step(self._build_drawing, edit, [])
                if drawn := self._pieces.get(edit.id):
                    separate_pieces = self._find_pieces(edit.separate_numbers)
                    overlapping_pieces = [
                        piece for piece in self.find_overlapping(drawn) if piece not in separate_pieces
                    ]
                    self._apply_step(self._merge_pieces, edit, [drawn, *overlapping_pieces])
            elif isinstance(edit, Split):
                self.ids_by_number[edit.part_number] = edit.id
                self._apply_step(self._split_piece, edit, self._find_pieces(edit.numbers))
            else:
                self._apply_step(self._merge_pieces, edit, self._find_pieces(edit.numbers))
        return self._pieces

    def locate_anchor(self, anchor: KeyframeAnchor) -> tuple[int, SurfaceKeyframe] | None:
        """Return the index of the anchor's surface, and its keyframe. None if its input was removed."""
        if not (source_pass := self.measurer.passes.get(anchor.pass_id)):
            return None
        return self._keyframes.get((source_pass.input_id, anchor.frame_key))

    def locate_region(self, edit: Split) -> SplitRegion | None:
        if not (location := self.locate_anchor(edit.anchor)):
            return None
        return SplitRegion(location[0], join_xy(transform_points(location[1].matrix, np.array(edit.points))))

    def measure_drawing(self, edit: Drawing) -> Piece | None:
        """Return None if every input that it was drawn on has been removed."""
        views, tables = list[CrackView](), list[Array]()
        for drawn in edit.views:
            if location := self.locate_anchor(drawn.anchor):
                surface_index, posed = location
                surface = replace(self.measurer.surface_map.surfaces[surface_index], keyframes=[posed])
                tables.append(nodes := project_views([StoredView(posed.pass_id, drawn.node_bytes)], [surface]))
                nodes["view"], nodes["surface"] = len(views), surface_index
                input_id = self.measurer.passes[posed.pass_id].input_id
                pass_id = self._current_pass_ids.get((input_id, posed.keyframe.orientation), posed.pass_id)
                views.append(CrackView(drawn.crack, pass_id))
        if not views:
            return None
        shape = CrackShape(np.concatenate(tables), np.concatenate(tables))
        finding = self.measurer.measure_parts(views, shape)
        crack = derive_crack_type(replace(finding.crack, id=edit.id))
        changes = [ShapeChange("draw", edit.author)]
        return Piece.from_finding(replace(finding, crack=crack, number=edit.number, shape_changes=changes), shape)

    def find_overlapping(self, drawn: Piece) -> list[Piece]:
        """Return the findings, after the preceding edits, that are the same crack as `drawn`."""
        containing_pieces = (self._pieces.get(piece.targets[0].id, piece) for piece in self._find_detections(drawn))
        # After a split, a detection's finding is only a part of it, which `drawn` need not overlap.
        pieces = [
            piece for piece in containing_pieces if all(item.action != "split" for item in piece.finding.shape_changes)
        ]
        pieces += [piece for piece in self._pieces.values() if piece is not drawn and self._is_same_crack(drawn, piece)]
        return list(dict.fromkeys(pieces))

    def _search_detections(self, drawn: Piece) -> list[Piece]:
        candidates = []
        for surface_index, nodes in drawn.nodes_by_surface.items():
            pieces, bounds = self._detected_by_surface.get(surface_index, ([], np.empty((0, 4))))
            candidates += [pieces[index] for index in select_overlapping(bounds, _compute_bounds(nodes))]
        return [piece for piece in candidates if _is_same_crack(drawn, piece)]

    def _find_pieces(self, numbers: Iterable[int]) -> list[Piece]:
        ids = (self.ids_by_number.get(number, "") for number in numbers)
        return list(dict.fromkeys(filter(None, (self._pieces.get(key) or self._detected.get(key) for key in ids))))

    def _get_result[T: ShapeEdit](
        self, step: Callable[[T, list[Piece]], list[Piece]], edit: T, pieces: list[Piece]
    ) -> list[Piece]:
        if (key := (step.__name__, edit.id, *pieces)) not in self._results:
            self._results[key] = step(edit, pieces)
        return self._results[key]

    def _apply_step[T: ShapeEdit](
        self, step: Callable[[T, list[Piece]], list[Piece]], edit: T, pieces: list[Piece]
    ) -> None:
        for piece in self._get_result(step, edit, pieces):
            self._pieces |= {target.id: piece for target in piece.targets}

    def _build_drawing(self, edit: Drawing, _: list[Piece]) -> list[Piece]:
        return [piece] if (piece := self.measure_drawing(edit)) else []

    def _merge_pieces(self, edit: Merge | Drawing, pieces: list[Piece]) -> list[Piece]:
        if len(pieces) < 2:
            return []
        pieces = sorted(pieces, key=lambda piece: piece.finding.number)
        findings = [piece.finding for piece in pieces]
        changes = [change for finding in findings for change in finding.shape_changes]
        merges = tuple(merge for piece in pieces for merge in piece.merges)
        if isinstance(edit, Merge):
            changes.append(ShapeChange("merge", edit.author, [finding.number for finding in findings[1:]]))
            merges += (edit,)
        is_duplicate, shape = isinstance(edit, Merge) and edit.is_duplicate, None
        counted_findings = [select_longest_finding(findings)] if is_duplicate else findings
        if len(shapes := [piece.shape for piece in pieces if piece.shape]) == len(pieces):
            shape = self.measurer.join_shapes(shapes, [len(finding.list_views()) for finding in findings])
            views = [view for finding in findings for view in finding.list_views()]
            duplicate_surfaces = self.measurer.collect_surface_names(shape)
            for finding in counted_findings:
                duplicate_surfaces -= {item.surface for item in finding.geometries} - set(finding.duplicate_surfaces)
            if isinstance(edit, Drawing):  # A drawing on a duplicate is a duplicate too.
                duplicate_surfaces.update(*(finding.duplicate_surfaces for finding in findings))
            merged = self.measurer.measure_parts(views, shape, duplicate_surfaces)
        else:
            merged = add_findings(findings, counted_findings)
        longest = max(findings, key=lambda finding: finding.crack.length_px).crack
        crack = replace(
            merged.crack,
            id=findings[0].crack.id,
            crack_type=longest.crack_type,
            crack_type_score=longest.crack_type_score,
        )
        merged = replace(merged, crack=crack, number=findings[0].number, shape_changes=changes)
        return [Piece(merged, shape, tuple(target for piece in pieces for target in piece.targets), merges)]

    def _split_piece(self, edit: Split, pieces: list[Piece]) -> list[Piece]:
        """If the crack no longer lies on both sides, it stays whole, and has the reviews of both parts."""
        region = self.locate_region(edit)
        if not (piece := self._select_split_piece(edit, pieces, region)):
            return []
        original, surface_map, remainder, part = piece.finding, self.measurer.surface_map, None, None
        if piece.shape and region:
            remainder, part = (
                select_part(original.list_views(), piece.shape, region, surface_map, part_id)
                for part_id in (None, edit.id)
            )
        if not (remainder and part):
            target = ReviewTarget(edit.id, edit.part_number, original.crack.source, 0)
            return [replace_fields(piece, targets=(*piece.targets, target))]

        def measure_side(side: tuple[list[CrackView], CrackShape], crack_id: str, numbers: Sequence[int]) -> Finding:
            finding = self.measurer.measure_parts(*side, original.duplicate_surfaces)
            changes = [*original.shape_changes, ShapeChange("split", edit.author, list(numbers[1:]))]
            crack = derive_crack_type(replace(finding.crack, id=crack_id))
            return replace(finding, crack=crack, number=numbers[0], shape_changes=changes)

        numbers = original.number, edit.part_number
        return [
            Piece(measure_side(remainder, original.crack.id, numbers), remainder[1], piece.targets, piece.merges),
            Piece.from_finding(measure_side(part, edit.id, numbers[::-1]), part[1]),
        ]

    def _select_split_piece(self, edit: Split, pieces: list[Piece], region: SplitRegion | None) -> Piece | None:
        """Return the piece that has most of the new part. There are several if a merge before the split is undone."""

        def measure_part_length(piece: Piece) -> float:
            if not (piece.shape and region):
                return 0
            nodes = piece.shape.union
            return float(nodes["length"][region.contains_nodes(nodes, self.measurer.surface_map)].sum())

        piece = max(pieces, key=measure_part_length, default=None)
        # Otherwise the part may have been in a removed input, and its review must not move to another crack.
        has_all_members = all(self._find_pieces([number]) for number in edit.numbers)
        return piece if piece and (has_all_members or measure_part_length(piece)) else None

    @cached_property
    def _keyframes(self) -> dict[tuple[str, FrameKey], tuple[int, SurfaceKeyframe]]:
        passes = self.measurer.passes
        return {
            (passes[posed.pass_id].input_id, posed.keyframe.frame_key): (index, posed)
            for index, surface in enumerate(self.measurer.surface_map.surfaces)
            for posed in surface.keyframes
        }

    @cached_property
    def _current_pass_ids(self) -> dict[tuple[str, Orientation], int]:
        """By input and orientation, since a drawing's pixels do not apply to a frame that has since been rotated."""
        return {
            (input_id, posed.keyframe.orientation): posed.pass_id
            for (input_id, _), (_, posed) in self._keyframes.items()
            if not self.measurer.passes[posed.pass_id].is_superseded
        }

    @cached_property
    def _detected_by_surface(self) -> dict[int, tuple[list[Piece], Floats]]:
        """For each surface: the detected findings on it, and the bounds of each one's nodes there."""
        groups = defaultdict(list)
        for piece in self._detected.values():
            for index in piece.nodes_by_surface:
                groups[index].append(piece)
        return {
            index: (pieces, np.array([_compute_bounds(piece.nodes_by_surface[index]) for piece in pieces]))
            for index, pieces in groups.items()
        }


def _is_same_crack(first: Piece, second: Piece) -> bool:
    node_pairs = (
        (first.nodes_by_surface[index], second.nodes_by_surface[index])
        for index in first.nodes_by_surface.keys() & second.nodes_by_surface.keys()
    )
    return any(
        len(select_overlapping(_compute_bounds(nodes)[None], _compute_bounds(other_nodes)))
        and max(_measure_shared_fraction(nodes, other_nodes), _measure_shared_fraction(other_nodes, nodes))
        >= _MIN_SHARED_FRACTION
        for nodes, other_nodes in node_pairs
    )


def _compute_bounds(nodes: Array) -> Floats:
    x, y, margin = nodes["point"].real, nodes["point"].imag, nodes["radius"][0]
    return np.array([x.min() - margin, y.min() - margin, x.max() + margin, y.max() + margin])


def _measure_shared_fraction(nodes: Array, other_nodes: Array) -> float:
    _, distances = find_nearest(other_nodes["point"], nodes["point"])
    return float(nodes["length"] @ (distances <= nodes["radius"]) / max(nodes["length"].sum(), 1e-9))
