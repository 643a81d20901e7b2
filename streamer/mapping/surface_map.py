"""Turns linked keyframes into named surfaces."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
import numpy as np
from msgspec.structs import replace

from streamer.arrays import Array, Ints
from streamer.events import Polyline
from streamer.inspection.geometry import Points, SimilarityTransform
from streamer.mapping.homography import transform_points
from streamer.mapping.links import KeyframeLink, StoredKeyframe, collect_curved_ids
from streamer.mapping.nodes import join_xy
from streamer.mapping.planes import PlaneLayout, fit_planes, group_by_inspection
from streamer.mapping.surface import Surface, index_keyframes
from streamer.mapping.surface_builder import build_surface

type LayoutCache = Callable[[str, Callable[[], PlaneLayout]], PlaneLayout]
"""Returns the layout with a key, and calls the function only if it does not have that layout."""


@dataclass(frozen=True)
class SurfaceMap:
    surfaces: list[Surface] = field(default_factory=list)
    links: list[KeyframeLink] = field(default_factory=list)
    """Without those that contradict the others."""
    seams: list[KeyframeLink] = field(default_factory=list)
    """The links that the surfaces do not represent: those between two surfaces, and those with a relief."""
    unfoldings: list[SimilarityTransform] = field(default_factory=list)
    """For each surface, a transform that lays it beside its adjacent surfaces."""

    def get_unfoldings(self, surface_indices: Ints) -> tuple[Points, Points]:
        """Return the `scale_rotation` and the `translation` of the unfolding at each of `surface_indices`."""
        unique_indices, rows = np.unique(surface_indices, return_inverse=True)
        transforms = [self.unfoldings[index] for index in unique_indices]
        factors = np.array([item.scale_rotation for item in transforms], complex)
        offsets = np.array([item.translation for item in transforms], complex)
        return factors[rows], offsets[rows]

    def unfold_points(self, nodes: Array) -> Points:
        factors, offsets = self.get_unfoldings(nodes["surface"])
        return np.asarray(nodes["point"] * factors + offsets)


def build_surface_map(
    keyframes: Sequence[StoredKeyframe],
    links: Sequence[KeyframeLink],
    source_names: Mapping[int, str],
    get_layout: LayoutCache = lambda key, fit_layout: fit_layout(),
) -> SurfaceMap:
    """A surface is named after the source of its first keyframe. `source_names` has the name of each pass."""
    planes, seams = [], []
    for group in group_by_inspection(keyframes, links):
        if group[1]:
            key = hashlib.sha256(msgspec.msgpack.encode(group)).hexdigest()
            layout = get_layout(key, partial(fit_planes, *group))
        else:
            layout = fit_planes(*group)
        planes += layout.planes
        seams += layout.seams
    keyframes_by_id, surfaces = {stored.id: stored for stored in keyframes}, []
    name_counts: Counter[str] = Counter()
    for plane in sorted(planes, key=lambda plane: min(plane.poses)):
        source = source_names[keyframes_by_id[min(plane.poses)].pass_id]
        name_counts[source] += 1
        name = source if name_counts[source] == 1 else f"{source}+{name_counts[source]}"
        surfaces.append(build_surface(name, plane, keyframes_by_id))
    fitted_ids = {ids for plane in planes for ids in plane.link_ids}
    return _join_surfaces(surfaces, [link for link in links if link.ids in fitted_ids], seams)


def _join_surfaces(surfaces: list[Surface], links: list[KeyframeLink], seams: list[KeyframeLink]) -> SurfaceMap:
    """`links` are those that the surfaces' poses were fitted to."""
    posed_keyframes = index_keyframes(surfaces)
    # For each surface, the transform to it from each adjacent surface.
    transforms: defaultdict[int, dict[int, SimilarityTransform]] = defaultdict(dict)
    for seam in seams:
        (source_index, source), (target_index, target) = (
            posed_keyframes[seam.source_id],
            posed_keyframes[seam.target_id],
        )
        if source_index == target_index:
            continue
        sources, targets = (
            join_xy(transform_points(matrix, np.array(seam.source_points)))
            for matrix in (source.matrix, target.matrix @ seam.matrix)
        )
        factor, source_scale = np.polyfit(sources, targets, 1)[0], surfaces[source_index].mm_per_unit
        # At a corner, the points are off the plane of one surface, so the fitted zoom is only approximate.
        if source_scale and (target_scale := surfaces[target_index].mm_per_unit):
            factor *= source_scale / target_scale / abs(factor)
        offset = np.mean(targets - factor * sources)
        transforms[target_index].setdefault(source_index, SimilarityTransform(factor, offset))
        transforms[source_index].setdefault(target_index, SimilarityTransform(factor, offset).inverse)
    unfoldings: dict[int, SimilarityTransform] = {}
    for root in range(len(surfaces)):
        pending = [] if root in unfoldings else [(root, SimilarityTransform())]
        while pending:
            index, unfolding = pending.pop()
            if index not in unfoldings:
                unfoldings[index] = unfolding
                pending += [(other, unfolding @ transform) for other, transform in transforms[index].items()]
    outlines = _outline_planes(links, seams)
    return SurfaceMap(
        [
            replace(
                surface,
                adjacent_surfaces=[surfaces[other].name for other in sorted(transforms[index])],
                keyframes=[replace(posed, plane_outline=outlines.get(posed.id, [])) for posed in surface.keyframes],
            )
            for index, surface in enumerate(surfaces)
        ],
        links + seams,
        seams + [link for link in links if link.relief_bytes],
        [unfoldings[index] for index in range(len(surfaces))],
    )


def _outline_planes(links: list[KeyframeLink], seams: list[KeyframeLink]) -> dict[int, Polyline]:
    """For each keyframe at a corner, return points around the regions that were matched within its own surface."""
    corner_ids = {key for seam in seams for key in seam.ids} - collect_curved_ids(links + seams)
    outlines: defaultdict[int, Polyline] = defaultdict(list)
    for link in links:
        if link.source_id in corner_ids:
            outlines[link.source_id] += link.source_points
        if link.target_id in corner_ids:
            outlines[link.target_id] += map(tuple, transform_points(link.matrix, np.array(link.source_points)).tolist())
    return outlines
