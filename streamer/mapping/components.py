"""Labels the connected components of a graph."""

from collections.abc import Iterable, Sequence

import numpy as np

from streamer.arrays import Ints
from streamer.inspection.segments import DisjointSets


def label_components(vertex_count: int, edges: Iterable[Sequence[int]]) -> Ints:
    """Return for each vertex the index of one vertex of its component. Each edge is a pair of vertex indices."""
    sets = DisjointSets(vertex_count)
    for first, second in edges:
        sets.parents[sets.find_root(first)] = sets.find_root(second)
    return np.array([sets.find_root(index) for index in range(vertex_count)], int)
