"""Measures a finding from the nodes of its views, or from the sizes of parts that share no surface."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec.structs import replace

from streamer.arrays import Array
from streamer.events import CrackEvent, CrackType
from streamer.mapping.matching import match_views
from streamer.mapping.surface import Surface, SurfaceGeometry
from streamer.mapping.surface_map import SurfaceMap
from streamer.mapping.union import CrackUnion, select_union
from streamer.results.finding import CrackView, Finding
from streamer.results.provenance import get_version
from streamer.results.ranking import get_severity_key
from streamer.results.source_pass import SourcePass

_TYPES_BY_SECTOR: tuple[CrackType, ...] = ("transverse", "right_oblique", "vertical", "left_oblique")


@dataclass(frozen=True)
class CrackShape:
    nodes: Array
    """All nodes of a finding's views. Their `view` is an index into `Finding.list_views()`."""
    union: Array
    """One node for each part of the crack."""


@dataclass(frozen=True)
class ShapeMeasurer:
    passes: Mapping[int, SourcePass]
    surface_map: SurfaceMap

    def measure_finding(self, views: list[CrackView], shape: CrackShape) -> Finding:
        """Measure a crack on one surface, or on adjacent surfaces. The finding has the id of the first view."""
        nodes, union = shape.nodes, CrackUnion(shape.nodes, shape.union, self.surface_map)
        best_index = union.select_best_view() if len(views) > 1 else 0
        best = views[best_index]
        surface = self.surface_map.surfaces[nodes["surface"][np.argmax(nodes["view"] == best_index)]]
        grade_table = self.passes[best.pass_id].provenance.survey.grade_table
        crack, view_points = union.measure_crack(best_index, best.crack, grade_table, surface)
        own_lengths = np.bincount(nodes["view"], nodes["length"] * ~nodes["is_borrowed"])
        longest = views[own_lengths.argmax()].crack
        crack = replace(crack, crack_type=longest.crack_type, crack_type_score=longest.crack_type_score)
        geometries = union.locate_segments(crack.segments, view_points)
        return Finding(_summarise_views(crack, views), best.pass_id, views=views, geometries=geometries)

    def hash_inputs(self, views: list[CrackView], shape: CrackShape) -> str:
        """Return a hash of all that `measure_finding` reads. It is the key under which that finding is cached."""
        surface_values = []
        for index in np.unique(shape.nodes["surface"]).tolist():
            surface, unfolding = self.surface_map.surfaces[index], self.surface_map.unfoldings[index]
            scale_source = next(filter(None, (posed.keyframe.scale_source for posed in surface.keyframes)), None)
            surface_values.append(
                (surface.name, surface.mm_per_unit, surface.scale_uncertainty, scale_source, repr(unfolding))
            )
        grade_tables = [self.passes[view.pass_id].provenance.survey.grade_table for view in views]
        content = get_version(), views, grade_tables, surface_values, shape.nodes.tobytes(), shape.union.tobytes()
        return hashlib.sha256(msgspec.msgpack.encode(content)).hexdigest()

    def measure_parts(
        self, views: list[CrackView], shape: CrackShape, duplicate_surfaces: Collection[str] = ()
    ) -> Finding:
        """Measure a crack whose parts may lie on unrelated surfaces."""
        parts, counted_parts, remaining_indices = [], [], set(shape.union["surface"].tolist())
        while remaining_indices:
            surface_indices = find_connected_surfaces(self.surface_map.surfaces, min(remaining_indices))
            remaining_indices -= set(surface_indices)
            is_node, is_union = (np.isin(array["surface"], surface_indices) for array in (shape.nodes, shape.union))
            view_indices, part_shape = select_nodes(shape, is_node, is_union)
            parts.append(self.measure_finding([views[index] for index in view_indices], part_shape))
            if self.collect_surface_names(part_shape).difference(duplicate_surfaces):
                counted_parts.append(parts[-1])
        counted_parts = counted_parts or [select_longest_finding(parts)]
        counted_names = {geometry.surface for part in counted_parts for geometry in part.geometries}
        duplicate_names = sorted(self.collect_surface_names(shape).intersection(duplicate_surfaces) - counted_names)
        return replace(add_findings(parts, counted_parts), views=views, duplicate_surfaces=duplicate_names)

    def collect_surface_names(self, shape: CrackShape) -> set[str]:
        return {self.surface_map.surfaces[index].name for index in np.unique(shape.union["surface"]).tolist()}

    def join_shapes(self, shapes: Sequence[CrackShape], view_counts: Sequence[int]) -> CrackShape:
        """Return the shape of the concatenated views. Where two shapes coincide, the better one counts."""
        offsets = np.cumsum([0, *view_counts[:-1]])
        nodes, union = np.concatenate([item.nodes for item in shapes]), np.concatenate([item.union for item in shapes])
        nodes["view"] += np.repeat(offsets, [len(item.nodes) for item in shapes])
        union["view"] = union["observer"] = np.repeat(np.arange(len(shapes)), [len(item.union) for item in shapes])
        _, owners = match_views(union, self.surface_map.surfaces, self.surface_map.seams)
        return CrackShape(nodes, select_union(union, owners, owners == np.arange(len(union))))


def select_nodes(shape: CrackShape, is_node: Array, is_union: Array) -> tuple[list[int], CrackShape]:
    """Return the indices of the views that have a selected node, and the shape with only those views."""
    nodes = shape.nodes[is_node & ~shape.nodes["is_borrowed"]]
    view_indices, nodes["view"] = np.unique(nodes["view"], return_inverse=True)
    return view_indices.tolist(), CrackShape(nodes, shape.union[is_union])


def select_longest_finding(findings: Sequence[Finding]) -> Finding:
    return max(findings, key=lambda finding: (finding.crack.length_mm or 0, finding.crack.length_px))


def add_findings(parts: Sequence[Finding], counted_parts: Sequence[Finding]) -> Finding:
    """Return a finding with the widths and grade of the worst of `parts`, and the total length of `counted_parts`."""
    if len(parts) == 1:
        return parts[0]
    worst = max(parts, key=lambda part: get_severity_key(Finding(part.crack, part.pass_id)))
    cracks = [part.crack for part in counted_parts]
    has_scale = all(crack.length_mm is not None for crack in cracks)
    mm_per_px = worst.crack.mm_per_px
    zooms = [crack.mm_per_px / mm_per_px if mm_per_px and crack.mm_per_px else 1 for crack in cracks]
    lengths_by_state_mm: Counter[str] = Counter()
    for crack in cracks:
        lengths_by_state_mm.update(crack.length_by_state_mm or {})
    has_states = has_scale and all(crack.length_by_state_mm for crack in cracks)
    crack = replace(
        worst.crack,
        length_px=round(float(np.dot(zooms, [crack.length_px for crack in cracks])), 2),
        length_uncertainty_px=round(float(np.dot(zooms, [crack.length_uncertainty_px for crack in cracks])), 2),
        length_mm=round(sum(crack.length_mm or 0 for crack in cracks), 4) if has_scale else None,
        length_uncertainty_mm=round(sum(item.length_uncertainty_mm or 0 for item in cracks), 4) if has_scale else None,
        length_by_state_mm=dict(lengths_by_state_mm) if has_states else None,
    )
    views = [view for part in parts for view in part.list_views()]
    return Finding(_summarise_views(crack, views), worst.pass_id, views=views, geometries=_join_geometries(parts))


def derive_crack_type(crack: CrackEvent) -> CrackEvent:
    """Set the type from the orientation, for a shape that the classifier has not seen."""
    crack_type = "mesh" if crack.mesh_spacing_px else _TYPES_BY_SECTOR[round(crack.orientation_deg / 45) % 4]
    return replace(crack, crack_type=crack_type, crack_type_score=None)


def _summarise_views(crack: CrackEvent, views: Sequence[CrackView]) -> CrackEvent:
    is_open = any(view.crack.state != "end" for view in views)
    return replace(
        crack,
        id=views[0].crack.id,
        state="update" if is_open else "end",
        end_reason=None if is_open else views[0].crack.end_reason,
        drawn_by=crack.drawn_by if all(view.crack.drawn_by for view in views) else None,
        frames_seen=sum(view.crack.frames_seen for view in views),
    )


def _join_geometries(parts: Sequence[Finding]) -> list[SurfaceGeometry]:
    joined: dict[str, SurfaceGeometry] = {}
    for geometry in (geometry for part in parts for geometry in part.geometries):
        other = joined.get(geometry.surface) or replace(geometry, segments=[], sample_bytes=b"")
        joined[geometry.surface] = replace(
            other, segments=other.segments + geometry.segments, sample_bytes=other.sample_bytes + geometry.sample_bytes
        )
    return sorted(joined.values(), key=lambda geometry: -geometry.samples["length"].sum())


def find_connected_surfaces(surfaces: Sequence[Surface], first_index: int) -> list[int]:
    """Return the indices of the surfaces that a chain of adjacent surfaces joins to one, which comes first."""
    indices = [first_index]
    for index in indices:
        if names := surfaces[index].adjacent_surfaces:
            indices += [other for other, item in enumerate(surfaces) if item.name in names and other not in indices]
    return indices
