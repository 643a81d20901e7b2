"""Splits linked keyframes into groups that each lie on one plane, and discards links that contradict the others."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from datetime import datetime

import msgspec
import numpy as np

from streamer.arrays import Array, Floats
from streamer.inspection.keyframe import Homography
from streamer.inspection.segments import DisjointSets
from streamer.mapping.camera import CameraPoses, build_intrinsics, build_rectifiers, estimate_slope_prior
from streamer.mapping.components import label_components
from streamer.mapping.links import (
    MAX_INSPECTION_DURATION,
    KeyframeLink,
    StoredKeyframe,
    collect_curved_ids,
    get_capture_time,
)
from streamer.mapping.pose_graph import PoseGraph

_MAX_RIGIDITY_ERROR = 0.07
_MAX_ANISOTROPY = 0.2
_MAX_DEPTH_RATIO = 6
"""Between the farthest and the nearest corner of a keyframe."""
# Reprojection errors, as fractions of the frame's longer side.
_MAX_CHAIN_ERROR, _MAX_CHAIN_ERROR_PER_LINK, _MAX_REFINED_ERROR = 0.1, 0.05, 0.03
_MIN_RING_LENGTH = 6
"""A shorter cycle that does not close has a false link. A longer one may lead around a pier."""

type _Group = tuple[list[StoredKeyframe], list[KeyframeLink]]


class Plane(msgspec.Struct, frozen=True):
    poses: dict[int, Homography]
    """For each keyframe's id, the homography from its normalised coordinates to the plane."""
    errors_px: dict[int, float]
    """For each keyframe's id, the median error of its links."""
    link_ids: list[tuple[int, int]]
    """The source and target of each link that agrees with the poses."""


class PlaneLayout(msgspec.Struct, frozen=True):
    planes: list[Plane]
    seams: list[KeyframeLink]
    """The links between keyframes on different planes, and the others that the poses do not represent."""


def group_by_inspection(keyframes: Sequence[StoredKeyframe], links: Sequence[KeyframeLink]) -> list[_Group]:
    """Return the connected components. None spans over `MAX_INSPECTION_DURATION`, even through undated keyframes."""
    indices = {stored.id: index for index, stored in enumerate(keyframes)}
    sets = DisjointSets(len(keyframes))
    times: list[list[datetime]] = [[time] if (time := get_capture_time(item.keyframe)) else [] for item in keyframes]
    kept_links = []
    for link in sorted(links, key=_rank_link):
        first, second = sets.find_root(indices[link.source_id]), sets.find_root(indices[link.target_id])
        joint_times = sorted(times[first] + times[second])
        if not joint_times or joint_times[-1] - joint_times[0] <= MAX_INSPECTION_DURATION or link.is_consecutive:
            sets.parents[first], times[second] = second, joint_times[:1] + joint_times[-1:]
            kept_links.append(link)
    return _split_components(keyframes, kept_links)


def fit_planes(keyframes: Sequence[StoredKeyframe], links: Sequence[KeyframeLink]) -> PlaneLayout:
    """`links` must connect `keyframes`."""
    links = sorted(links, key=_rank_link)
    is_tangent = _find_tangent_links(keyframes, links)
    planes, seams, pending = (
        [],
        _select_links(links, is_tangent),
        [(list(keyframes), _select_links(links, ~is_tangent))],
    )
    with np.errstate(all="ignore"):
        while pending:
            group_keyframes, group_links = pending.pop()
            result = _fit_plane(group_keyframes, group_links)
            if isinstance(result, Plane):
                planes.append(result)
            else:
                kept_links, new_seams = result
                pending += _split_components(group_keyframes, kept_links)
                seams += new_seams
    return PlaneLayout(sorted(planes, key=lambda plane: min(plane.poses)), seams)


def _find_tangent_links(keyframes: Sequence[StoredKeyframe], links: Sequence[KeyframeLink]) -> Array:
    """Return a mask of the homographies between views of a curved surface, except those that alone connect them.

    Such a homography describes a tangent plane, and so contradicts the links of the unrolled surface.
    """
    curved_ids, indices = collect_curved_ids(links), {stored.id: index for index, stored in enumerate(keyframes)}
    is_tangent = np.array(
        [link.kind == "matched" and not link.is_consecutive and curved_ids.issuperset(link.ids) for link in links], bool
    )
    sets = DisjointSets(len(keyframes))
    for index in np.argsort(is_tangent, kind="stable").tolist():
        source_root, target_root = (sets.find_root(indices[key]) for key in links[index].ids)
        is_tangent[index] &= source_root == target_root
        sets.parents[source_root] = target_root
    return is_tangent


def _rank_link(link: KeyframeLink) -> tuple[bool, bool, int]:
    """The most trustworthy link is first. Tracked motion cannot confuse two repeats of a texture."""
    return link.kind == "predicted", not link.is_consecutive, -link.patch_count


def _split_components(keyframes: Sequence[StoredKeyframe], links: Sequence[KeyframeLink]) -> list[_Group]:
    indices = {stored.id: index for index, stored in enumerate(keyframes)}
    labels = label_components(len(keyframes), ([indices[key] for key in link.ids] for link in links)).tolist()
    groups: defaultdict[int, _Group] = defaultdict(lambda: ([], []))
    for index, stored in enumerate(keyframes):
        groups[labels[index]][0].append(stored)
    for link in links:
        groups[labels[indices[link.source_id]]][1].append(link)
    return list(groups.values())


class _SpanningTree:
    """The tree of the earliest links of a graph, rooted at keyframe index 0."""

    def __init__(self, graph: PoseGraph, keyframe_count: int) -> None:
        sets, adjacency = DisjointSets(keyframe_count), defaultdict(list)
        for link_index, (source, target) in enumerate(zip(graph.source_indices, graph.target_indices, strict=True)):
            if (source_root := sets.find_root(source)) != (target_root := sets.find_root(target)):
                sets.parents[source_root] = target_root
                adjacency[source].append((target, link_index))
                adjacency[target].append((source, link_index))
        self.steps: list[tuple[int, int]] = []
        """Each keyframe except the root, after its parent, with the link to that parent."""
        self._parents, self._depths, queue = {0: 0}, {0: 0}, deque([0])
        while queue:
            for index, link_index in adjacency[parent := queue.popleft()]:
                if index not in self._parents:
                    self._parents[index], self._depths[index] = parent, self._depths[parent] + 1
                    self.steps.append((index, link_index))
                    queue.append(index)

    def iter_path(self, first: int, second: int) -> Iterator[int]:
        """Yield the child keyframe of each link on the path between two keyframes."""
        while first != second:
            first, second = sorted((first, second), key=self._depths.__getitem__)
            yield second
            second = self._parents[second]

    def select_half(self, cut_candidates: Sequence[int]) -> set[int]:
        """Return the subtree, below one of `cut_candidates`, whose size is nearest to half of the tree."""
        sizes = dict.fromkeys(self._parents, 1)
        for index, _ in reversed(self.steps):
            sizes[self._parents[index]] += sizes[index]
        members = {min(cut_candidates, key=lambda index: abs(2 * sizes[index] - len(sizes)))}
        for index, _ in self.steps:
            if self._parents[index] in members:
                members.add(index)
        return members


def _fit_plane(
    keyframes: list[StoredKeyframe], links: list[KeyframeLink]
) -> Plane | tuple[list[KeyframeLink], list[KeyframeLink]]:
    """Return the plane, or else fewer links to try again with, and the seams among the others."""
    if not links:
        pose = build_rectifiers(np.array([estimate_slope_prior(keyframes[0].keyframe).slope_xy], float))
        pose = pose if _are_corners_in_front(pose, keyframes).all() else np.eye(3)
        return Plane({keyframes[0].id: tuple(pose.ravel().tolist())}, {keyframes[0].id: 0}, [])
    graph = PoseGraph(keyframes, links)
    rectifiers, tree = graph.estimate_rectifiers(), _SpanningTree(graph, len(keyframes))

    def cut_links(members: set[int]) -> tuple[list[KeyframeLink], list[KeyframeLink]]:
        is_seam = np.isin(graph.source_indices, list(members)) != np.isin(graph.target_indices, list(members))
        return _select_links(links, ~is_seam), _select_links(links, is_seam)

    is_rigid = graph.measure_rigidity_errors(rectifiers) <= _MAX_RIGIDITY_ERROR
    if len(groups := _split_components(keyframes, _select_links(links, is_rigid))) > 1:
        return cut_links(_get_largest_group(keyframes, groups))
    poses = graph.chain_poses(rectifiers, tree.steps)
    sides_px = np.array([max(keyframes[index].keyframe.size_wh) for index in graph.target_indices])
    errors = np.nan_to_num(graph.measure_link_errors_px(poses) / sides_px, nan=np.inf)
    is_consistent, ring = np.ones(len(links), bool), None
    for index in np.flatnonzero(errors > _MAX_CHAIN_ERROR).tolist():
        path = list(tree.iter_path(graph.source_indices[index], graph.target_indices[index]))
        if len(path) > 1 and errors[index] > _MAX_CHAIN_ERROR + _MAX_CHAIN_ERROR_PER_LINK * len(path):
            if len(path) >= _MIN_RING_LENGTH and links[index].shares_crack:
                ring = path
            else:
                is_consistent[index] = False
    if not is_consistent.all():
        return _select_links(links, is_consistent), []
    if ring:
        return cut_links(tree.select_half(ring))
    poses = graph.refine_poses(poses)
    anisotropies = np.linalg.norm(CameraPoses.from_homographies(poses).anisotropies, axis=1)
    if not ((anisotropies <= _MAX_ANISOTROPY) & _are_corners_in_front(poses, keyframes)).all():
        return cut_links(tree.select_half([index for index, _ in tree.steps]))
    errors_px = graph.measure_link_errors_px(poses)
    is_fitted = errors_px <= _MAX_REFINED_ERROR * sides_px
    errors_by_index = defaultdict(list)
    for index, link in enumerate(links):
        for keyframe_index in (graph.source_indices[index], graph.target_indices[index]):
            errors_by_index[keyframe_index].append(float(np.hypot(link.error_px, errors_px[index])))
    if len(groups := _split_components(keyframes, _select_links(links, is_fitted))) > 1:
        return cut_links(_get_largest_group(keyframes, groups))
    return Plane(
        {stored.id: tuple(pose.ravel().tolist()) for stored, pose in zip(keyframes, poses, strict=True)},
        {stored.id: float(np.median(errors_by_index[index])) for index, stored in enumerate(keyframes)},
        [link.ids for link in _select_links(links, is_fitted)],
    )


def _get_largest_group(keyframes: Sequence[StoredKeyframe], groups: Sequence[_Group]) -> set[int]:
    """Return its indices in `keyframes`."""
    member_ids = {stored.id for stored in max(groups, key=lambda group: len(group[0]))[0]}
    return {index for index, stored in enumerate(keyframes) if stored.id in member_ids}


def _select_links(links: Sequence[KeyframeLink], is_selected: Floats) -> list[KeyframeLink]:
    return [links[index] for index in np.flatnonzero(is_selected).tolist()]


def _are_corners_in_front(poses: Floats, keyframes: Sequence[StoredKeyframe]) -> Floats:
    """Return a mask of the keyframes whose image lies well below the plane's horizon."""
    half_extents = [np.divide(item.keyframe.size_wh, 2 * build_intrinsics(item.keyframe)[0, 0]) for item in keyframes]
    variation = np.sum(np.abs(poses[:, 2, :2] / poses[:, 2, 2:]) * half_extents, axis=1)
    return np.asarray(1 + variation <= _MAX_DEPTH_RATIO * (1 - variation))
