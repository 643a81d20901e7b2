"""Thins a binary grid to a skeleton, and traces the skeleton's branches.

Cracks cover a small fraction of a frame, so these functions process a list of the set points instead of the whole
grid. A point is a flat index into a grid whose border is empty. A neighbourhood code is a byte with one bit for each
of a point's eight neighbours.
"""

import numpy as np

from streamer.arrays import Array, Ints

_CLOCKWISE_OFFSETS_YX = np.array([(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)])
_NEIGHBOUR_BITS = (128 >> np.arange(8)[:, None]).astype(np.uint8)
_NEIGHBOURS_BY_CODE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(bool)


def _build_thinning_tables() -> tuple[Array, Array]:
    """Return a table for each of the two passes of Guo-Hall thinning. It is True for the codes of removable points."""
    n, ne, e, se, s, sw, w, nw = _NEIGHBOURS_BY_CODE.T
    crossing_counts = np.sum([~n & (ne | e), ~e & (se | s), ~s & (sw | w), ~w & (nw | n)], axis=0)
    pair_counts = np.minimum(
        np.sum([nw | n, ne | e, se | s, sw | w], axis=0), np.sum([n | ne, e | se, s | sw, w | nw], axis=0)
    )
    is_redundant = (crossing_counts == 1) & (pair_counts >= 2) & (pair_counts <= 3)
    return is_redundant & ~((s | sw | ~nw) & w), is_redundant & ~((n | ne | ~se) & e)


def _build_edge_table() -> Array:
    """Return each code's graph edges: its neighbours, except diagonal ones that two orthogonal edges also reach."""
    is_redundant = np.roll(_NEIGHBOURS_BY_CODE, 1, axis=1) | np.roll(_NEIGHBOURS_BY_CODE, -1, axis=1)
    is_redundant[:, ::2] = False
    return np.asarray(_NEIGHBOURS_BY_CODE & ~is_redundant)


_THINNING_TABLES = _build_thinning_tables()
_EDGES_BY_CODE = _build_edge_table()


def get_neighbour_offsets(grid: Array) -> Ints:
    """Return the flat index offsets of the eight neighbours, clockwise from the top."""
    return np.asarray(_CLOCKWISE_OFFSETS_YX @ (grid.shape[1], 1))


def thin_mask(grid: Array, points: Ints) -> Ints:
    """Thin the boolean `grid` in place until its lines are one point wide, and return the remaining `points`."""
    while True:
        previous_count = len(points)
        for table in _THINNING_TABLES:
            is_removed = table.take(_compute_neighbourhood_codes(grid, points))
            grid.put(points.compress(is_removed), False)
            points = points.compress(~is_removed)
        if len(points) == previous_count:
            return points


def trace_branches(grid: Array, points: Ints, radii: Ints, max_spur_length: int) -> tuple[Ints, Ints]:
    """Split the thinned `grid` into paths between end points and junctions. `points` must be sorted.

    Return the concatenated points of all paths, and the length of each path. A loop ends at its first point.
    `radii` has each point's distance to the edge before thinning. A path from a junction to an end point is
    pruned as a spur, which comes from a bump in the outline, if it has at most `max_spur_length` points plus twice
    the decrease in radius. A branch that keeps its width is therefore not pruned.
    """
    # A node is an index into `points`. Each pair of adjacent nodes has a directed edge in both directions.
    sources, directions = np.nonzero(_EDGES_BY_CODE[_compute_neighbourhood_codes(grid, points)])
    targets = np.searchsorted(points, points[sources] + get_neighbour_offsets(grid)[directions])
    degrees = np.bincount(sources, minlength=len(points))
    path_nodes, path_lengths = _trace_paths(sources, targets, degrees)
    if len(spur_nodes := _find_spur_nodes(path_nodes, path_lengths, degrees, radii, max_spur_length)):
        is_node_kept = np.bincount(spur_nodes, minlength=len(points)) == 0
        is_edge_kept = is_node_kept[sources] & is_node_kept[targets]
        sources, targets = sources[is_edge_kept], targets[is_edge_kept]
        path_nodes, path_lengths = _trace_paths(sources, targets, np.bincount(sources, minlength=len(points)))
    # An isolated node becomes a path of two equal points.
    isolated_nodes = np.flatnonzero(degrees == 0)
    path_nodes = np.concatenate([path_nodes, isolated_nodes.repeat(2)])
    return points[path_nodes], np.concatenate([path_lengths, np.full(len(isolated_nodes), 2)])


def _compute_neighbourhood_codes(grid: Array, points: Ints) -> Ints:
    neighbours = grid.ravel().view(np.uint8).take(points + get_neighbour_offsets(grid)[:, None])
    return np.asarray(np.bitwise_or.reduce(neighbours * _NEIGHBOUR_BITS))


def _find_spur_nodes(path_nodes: Ints, path_lengths: Ints, degrees: Ints, radii: Ints, max_spur_length: int) -> Ints:
    """Return the nodes of all spurs, excluding their junctions."""
    path_ends = np.cumsum(path_lengths)
    first_nodes, last_nodes = path_nodes[path_ends - path_lengths], path_nodes[path_ends - 1]
    junctions = np.where(degrees[first_nodes] == 1, last_nodes, first_nodes)
    has_end_point = np.minimum(degrees[first_nodes], degrees[last_nodes]) == 1
    radius_decreases = np.maximum(radii[junctions] - radii[first_nodes + last_nodes - junctions], 0)
    short_paths = np.flatnonzero(has_end_point & (path_lengths <= max_spur_length + 2 * radius_decreases))
    short_paths = short_paths[np.lexsort((path_lengths[short_paths], junctions[short_paths]))]
    short_path_junctions = junctions[short_paths]
    length_ranks = np.arange(len(short_paths)) - np.searchsorted(short_path_junctions, short_path_junctions)
    # Each junction keeps at least two paths, so that a line with a forked end is not shortened.
    spur_paths = short_paths[length_ranks < degrees[short_path_junctions] - 2]
    is_spur = np.bincount(spur_paths, minlength=len(path_lengths)) > 0
    spur_nodes = path_nodes[is_spur.repeat(path_lengths)]
    return np.asarray(spur_nodes[degrees[spur_nodes] <= 2])


def _trace_paths(sources: Ints, targets: Ints, degrees: Ints) -> tuple[Ints, Ints]:
    """Chain the edges through every node of degree 2. `sources` must be sorted.

    Return the concatenated nodes of all paths, and the length of each path.
    """
    if not len(sources):
        return sources, sources
    edges = np.arange(len(sources))
    # An edge's successor is the first edge out of its target, or the second if the first is the reverse edge.
    successors = (np.cumsum(degrees) - degrees)[targets]
    successors += targets[successors] == sources
    has_successor = degrees[targets] == 2
    terminal_edges, distances, min_nodes = _rank_edges(np.where(has_successor, successors, edges), targets)
    if (is_in_loop := has_successor[terminal_edges]).any():  # A loop has no end, so cut it at its lowest node.
        is_cut = is_in_loop & (targets == min_nodes)
        terminal_edges, distances, _ = _rank_edges(np.where(has_successor & ~is_cut, successors, edges), targets)
    ordered_edges = np.argsort(terminal_edges * len(edges) - distances)
    end_indices = np.flatnonzero(distances[ordered_edges] == 0)
    edge_counts = np.diff(end_indices, prepend=-1)
    first_edges, last_edges = ordered_edges[end_indices - edge_counts + 1], ordered_edges[end_indices]
    # Each path was traced in both directions. Keep only one of them.
    start_nodes, end_nodes = sources[first_edges], targets[last_edges]
    is_forward = (start_nodes < end_nodes) | ((start_nodes == end_nodes) & (targets[first_edges] < sources[last_edges]))
    path_nodes = targets[ordered_edges[is_forward.repeat(edge_counts)]]
    edge_counts = edge_counts[is_forward]
    return np.insert(path_nodes, np.cumsum(edge_counts) - edge_counts, start_nodes[is_forward]), edge_counts + 1


def _rank_edges(successors: Ints, targets: Ints) -> tuple[Ints, Ints, Ints]:
    """For each edge, return the terminal edge of its path, the distance to that edge, and the lowest node between.

    A terminal edge is its own successor. This is list ranking by pointer jumping: each iteration doubles the distance
    that is covered, so no Python loop iterates over the points.
    """
    distances = (successors != np.arange(len(successors))).astype(np.intp)
    min_nodes = targets
    for _ in range(len(successors).bit_length()):
        if not (successor_distances := distances.take(successors)).any():
            break
        distances = distances + successor_distances
        min_nodes = np.minimum(min_nodes, min_nodes.take(successors))
        successors = successors.take(successors)
    return successors, distances, min_nodes
