"""Combines the findings of single photos and tracks into one finding for each physical crack."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamer.arrays import Array, Ints
from streamer.mapping.connectivity import split_crack
from streamer.mapping.consensus import find_unconfirmed_nodes
from streamer.mapping.matching import match_views
from streamer.mapping.nodes import StoredView, group_indices, project_views
from streamer.mapping.segment_projection import project_segments
from streamer.mapping.union import find_oblique_keyframes, select_union
from streamer.results.crack_shape import CrackShape, ShapeMeasurer
from streamer.results.finding import CrackView, Finding
from streamer.results.source_pass import group_by_input
from streamer.results.view_reviews import ReviewedView, combine_view_reviews

_MIN_CONFIRMED_LENGTH_PX = 48
"""If less remains of a crack whose other parts are unconfirmed, all of it is."""

type FindingCache = Callable[[str, Callable[[], Finding]], Finding]
"""Returns the finding with a key, and calls the function only if it does not have that finding."""


class StoredGeometry(NamedTuple):
    first_seq: int
    """The `seq` of the crack's first event."""
    node_bytes: bytes


@dataclass
class MappedFindings:
    findings: list[Finding] = field(default_factory=list)
    mergers: dict[str, str] = field(default_factory=dict)
    """For each view that does not give its finding the id, that id."""
    unconfirmed_views: list[CrackView] = field(default_factory=list)
    shapes: dict[str, CrackShape] = field(default_factory=dict)
    """By finding id, for the findings that lie on a surface."""


class FindingMapper:
    def __init__(
        self, measurer: ShapeMeasurer, geometries: Mapping[str, StoredGeometry], get_finding: FindingCache
    ) -> None:
        passes, surface_map = measurer.passes, measurer.surface_map
        self._measurer, self._passes, self._geometries, self._map = measurer, passes, geometries, surface_map
        self._oblique_ids = find_oblique_keyframes(surface_map)
        self._first_pass_ids = {key: group[0].id for key, group in group_by_input(passes.values()).items()}
        self._get_finding, self._result = get_finding, MappedFindings()

    def map_findings(self, findings: Sequence[Finding]) -> MappedFindings:
        """A finding without stored geometry or keyframes, as in a format 1 store, is returned as it is."""
        self._result.findings += [finding for finding in findings if finding.crack.id not in self._geometries]
        views = [finding for finding in findings if finding.crack.id in self._geometries]
        views.sort(key=lambda view: (self._get_first_seq(view), self._geometries[view.crack.id].first_seq))
        self._map_views(views)
        return self._result

    def _get_first_seq(self, view: Finding) -> int:
        """A file's views sort by its first pass, so analysing it again does not change a finding's oldest view."""
        source_pass = self._passes[view.pass_id]
        if source_pass.provenance.file:
            return self._first_pass_ids[source_pass.input_id]
        return self._geometries[view.crack.id].first_seq

    def _get_replacement_seq(self, view: Finding) -> int:
        source_pass = self._passes[view.pass_id]
        return 0 if self._first_pass_ids[source_pass.input_id] == view.pass_id else source_pass.status.seq or 0

    def _map_views(self, views: Sequence[Finding], *, may_discard: bool = True) -> None:
        surfaces = self._map.surfaces
        stored_views = [StoredView(view.pass_id, self._geometries[view.crack.id].node_bytes) for view in views]
        nodes = project_views(stored_views, surfaces)
        self._result.findings += [views[index] for index in np.setdiff1d(np.arange(len(views)), nodes["view"])]
        if not len(nodes):
            return
        cracks, owners = match_views(nodes, surfaces, self._map.seams)
        is_unconfirmed = np.zeros(len(nodes), bool)
        if may_discard:
            pass_ids = {key for key, source_pass in self._passes.items() if source_pass.provenance.survey.ignore}
            scores = np.array([view.crack.score for view in views])
            is_unconfirmed = find_unconfirmed_nodes(nodes, owners, scores, surfaces, self._map.links, pass_ids)
        self._add_cracks(views, nodes, cracks, owners, is_unconfirmed)

    def _add_cracks(
        self, views: Sequence[Finding], nodes: Array, cracks: list[Ints], owners: Ints, is_unconfirmed: Array
    ) -> None:
        """A crack keeps the sizes of its event if it is all of a single view, and its surface gives no better scale.

        All such cracks are projected in one call. The others are measured individually.
        """
        crack_indices, first_views = np.empty(len(nodes), int), np.empty(len(nodes), int)
        for crack_index, indices in enumerate(cracks):
            crack_indices[indices], first_views[indices] = crack_index, nodes["view"][indices[0]]
        is_selected, is_discarded = _select_confirmed_nodes(views, nodes, crack_indices, owners, is_unconfirmed)
        changes_sizes = (nodes["view"] != first_views) | ~is_selected | self._has_better_scale(views, nodes)
        keeps_sizes = np.bincount(crack_indices, changes_sizes) == 0
        located_views = self._locate_views(views, nodes.compress(keeps_sizes[crack_indices]))
        for crack_index, indices in enumerate(cracks):
            if keeps_sizes[crack_index]:
                self._add_finding(*located_views[first_views[indices[0]]])
                continue
            crack_nodes = nodes[indices]
            view_indices, crack_nodes["view"] = np.unique(crack_nodes["view"], return_inverse=True)
            crack_views = [views[index] for index in view_indices]
            if is_discarded[crack_index]:
                self._result.unconfirmed_views += [CrackView(view.crack, view.pass_id) for view in crack_views]
            else:
                crack_owners = np.searchsorted(indices, owners[indices])
                self._add_parts(crack_views, crack_nodes, crack_owners, is_selected[indices])

    def _locate_views(self, views: Sequence[Finding], nodes: Array) -> dict[int, tuple[Finding, CrackShape]]:
        """Return each view that has `nodes` as a finding with geometries, and its shape, by its index in `views`."""
        segment_lists = [view.crack.segments for view in views]
        geometries = project_segments(segment_lists, nodes, nodes["view"], nodes["view_point"], self._map)
        located = {}
        for view_index, indices in group_indices(nodes["view"]).items():
            view_nodes = nodes.take(indices)
            view_nodes["view"] = 0
            finding = replace(views[view_index], geometries=geometries[view_index])
            located[view_index] = finding, CrackShape(view_nodes, view_nodes)
        return located

    def _add_parts(self, views: list[Finding], nodes: Array, owners: Ints, is_selected: Array) -> None:
        labels, view_labels = split_crack(nodes, owners, is_selected)
        for label, view_indices in group_indices(view_labels).items():
            indices = np.flatnonzero(labels == label)
            part_nodes, part_owners = nodes[indices], np.searchsorted(indices, owners[indices])
            part_nodes["is_borrowed"] = is_borrowed = view_labels[part_nodes["view"]] != label
            part_nodes["view"] = np.where(is_borrowed, 0, np.searchsorted(view_indices, part_nodes["view"]))
            part_views = [views[index] for index in view_indices]
            self._add_crack(part_views, part_nodes, part_owners, is_selected[indices])

    def _add_crack(self, views: list[Finding], nodes: Array, owners: Ints, is_selected: Array) -> None:
        review, separate_indices = combine_view_reviews(
            [ReviewedView(view, self._get_first_seq(view), self._get_replacement_seq(view)) for view in views],
            nodes["view"],
            owners,
            nodes["length"] * is_selected,
        )
        if separate_indices:
            self._map_views([views[index] for index in sorted(separate_indices)], may_discard=False)
            self._map_views(
                [view for index, view in enumerate(views) if index not in separate_indices], may_discard=False
            )
            return
        shape = CrackShape(nodes, select_union(nodes, owners, is_selected))
        crack_views = [CrackView(view.crack, view.pass_id) for view in views]
        finding = self._get_finding(
            self._measurer.hash_inputs(crack_views, shape),
            lambda: replace(self._measurer.measure_finding(crack_views, shape), views=[]),
        )
        self._add_finding(replace(finding, review=review, views=crack_views), shape)
        self._result.mergers |= {view.crack.id: finding.crack.id for view in views[1:]}

    def _add_finding(self, finding: Finding, shape: CrackShape) -> None:
        self._result.findings.append(finding)
        self._result.shapes[finding.crack.id] = shape

    def _has_better_scale(self, views: Sequence[Finding], nodes: Array) -> Array:
        """True for a node whose keyframe is oblique, or whose view has no scale although its first surface has one."""
        has_view_scale = np.array([bool(view.crack.mm_per_px) for view in views])[nodes["view"]]
        has_surface_scale = np.array([bool(surface.mm_per_unit) for surface in self._map.surfaces])[nodes["surface"]]
        is_first_node = np.diff(nodes["view"], prepend=-1) != 0
        is_oblique = np.isin(nodes["keyframe_id"], list(self._oblique_ids))
        return np.asarray(is_oblique | (is_first_node & has_surface_scale & ~has_view_scale))


def _select_confirmed_nodes(
    views: Sequence[Finding], nodes: Array, crack_indices: Ints, owners: Ints, is_unconfirmed: Array
) -> tuple[Array, Array]:
    """Return a mask of the nodes in the cracks' unions, and a mask of the cracks to discard as unconfirmed.

    An unconfirmed crack with a review is kept whole.
    """
    is_owner = owners == np.arange(len(nodes))
    is_selected = is_owner & ~is_unconfirmed
    confirmed_lengths_px = np.bincount(crack_indices, np.where(is_selected, nodes["length"] / nodes["pixel_size"], 0))
    has_unconfirmed = np.bincount(crack_indices, is_unconfirmed) > 0
    is_unconfirmed_crack = has_unconfirmed & (confirmed_lengths_px < _MIN_CONFIRMED_LENGTH_PX)
    has_review = np.bincount(crack_indices, np.array([bool(view.review) for view in views])[nodes["view"]]) > 0
    is_selected |= is_owner & (is_unconfirmed_crack & has_review)[crack_indices]
    return is_selected, is_unconfirmed_crack & ~has_review
