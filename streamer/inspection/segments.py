"""Splits a track's nodes into segments: the branches between its junctions and tips."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streamer.arrays import Floats, Ints
from streamer.inspection.geometry import Points, find_nearest, find_neighbours

_NEIGHBOUR_COUNT = 7
_MAX_GAP_SPACINGS = 6
"""The longest edge within a segment, in node spacings. It spans the gaps that an observation bridges."""
_MAX_LOOP_EDGE_SPACINGS = 2
_MIN_LOOP_EDGE_COUNT = 6
"""A shorter cycle is an artefact of the node positions around a junction."""


@dataclass(frozen=True)
class Segment:
    path: Ints
    """The node indices in order along the centreline, including the junctions at its ends."""
    node_indices: Ints
    """The nodes whose length counts towards this segment. Every node belongs to exactly one segment."""


class DisjointSets:
    """Union-find over the integers below `size`."""

    def __init__(self, size: int) -> None:
        self.parents = list(range(size))

    def find_root(self, index: int) -> int:
        parents = self.parents
        while (parent := parents[index]) != index:
            parents[index] = parents[parent]
            index = parent
        return index


def _find_edges(points: Points, lengths_px: Floats) -> tuple[Ints, Floats]:
    """Return the index pairs of neighbouring nodes, and their distances in units of the local node spacing."""
    neighbours, distances_px = find_neighbours(points, points, _NEIGHBOUR_COUNT)
    indices = np.broadcast_to(np.arange(len(points))[:, None], neighbours.shape)
    spacings_px = np.maximum(lengths_px, max(np.median(lengths_px), 1))
    distances = distances_px / np.maximum(spacings_px[indices], spacings_px[neighbours])
    is_edge = (distances <= _MAX_GAP_SPACINGS) & (indices != neighbours)
    pairs = np.sort(np.column_stack([indices[is_edge], neighbours[is_edge]]), axis=1)
    _, unique_indices = np.unique(pairs[:, 0] * len(points) + pairs[:, 1], return_index=True)
    return pairs[unique_indices], distances[is_edge][unique_indices]


def split_into_segments(points: Points, lengths_px: Floats) -> list[Segment]:
    """Return at least one segment, longest first."""
    adjacency = _link_nodes(points, lengths_px)
    for index, neighbours in enumerate(adjacency):  # A branch of one node is a bump in the outline.
        if len(neighbours) == 1 and len(adjacency[neighbours[0]]) > 2:
            adjacency[neighbours.pop()].remove(index)
    paths: list[Ints] = []
    labels = np.full(len(points), -1)
    for path in _trace_paths(adjacency):
        if own_indices := [index for index in path if len(adjacency[index]) <= 2]:
            labels[own_indices] = len(paths)
            paths.append(np.array(path))
    if not paths:
        return [Segment(np.arange(len(points)), np.arange(len(points)))]
    is_labelled = labels >= 0
    labels[~is_labelled] = labels[is_labelled][find_nearest(points[is_labelled], points[~is_labelled])[0]]
    groups = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    return sorted(map(Segment, paths, groups), key=lambda segment: -lengths_px[segment.node_indices].sum())


def _link_nodes(points: Points, lengths_px: Floats) -> list[list[int]]:
    """Return the adjacency lists of the minimum spanning forest, plus the edges from tips that close a mesh's cells."""
    edges, distances = _find_edges(points, lengths_px)
    order = np.argsort(np.abs(points[edges[:, 0]] - points[edges[:, 1]]))
    components = DisjointSets(len(points))
    adjacency: list[list[int]] = [[] for _ in points]
    for (first, second), distance in zip(edges[order].tolist(), distances[order].tolist(), strict=True):
        first_root, second_root = components.find_root(first), components.find_root(second)
        if first_root != second_root or (
            distance <= _MAX_LOOP_EDGE_SPACINGS
            and min(len(adjacency[first]), len(adjacency[second])) == 1
            and not _is_reachable(adjacency, first, second, _MIN_LOOP_EDGE_COUNT - 2)
        ):
            components.parents[first_root] = second_root
            adjacency[first].append(second)
            adjacency[second].append(first)
    return adjacency


def _is_reachable(adjacency: list[list[int]], start: int, end: int, max_edge_count: int) -> bool:
    reached = {start}
    for _ in range(max_edge_count):
        reached.update([neighbour for index in reached for neighbour in adjacency[index]])
    return end in reached


def _trace_paths(adjacency: list[list[int]]) -> Iterator[list[int]]:
    """Yield each path between nodes whose degree is not 2, and then each cycle that has no such node."""
    unvisited = [list(neighbours) for neighbours in adjacency]
    for start in sorted(range(len(adjacency)), key=lambda index: len(adjacency[index]) == 2):
        while unvisited[start]:
            path = [start]
            while unvisited[path[-1]] and (len(path) == 1 or len(adjacency[path[-1]]) == 2):
                path.append(unvisited[path[-1]].pop())
                unvisited[path[-1]].remove(path[-2])
            yield path
