"""Groups crack pixels into separate cracks, and extracts their centrelines.

Grouping and thinning run on a grid of 4×4 px bins, which is a sixteenth of the work. Centreline points are centroids
of the original pixels, so they are not quantised to the bins.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise

import cv2
import numpy as np

from streamer.arrays import Floats, Gray, Ints
from streamer.detection import skeleton

_BIN_PX = 4
_MAX_BAND_BINS = 16_000_000
"""A larger grid, which only an orthomosaic has, is labelled in bands of rows, since a label takes 4 bytes a bin."""
_MAX_TABLE_BINS = 1_000_000
"""Up to this size, a lookup table of all bins is faster than a binary search."""
_MAX_GAP_BINS = 3
_MAX_SPUR_BINS, _JUNCTION_BINS = 4, 3
_SIMPLIFICATION_TOLERANCE_PX = 0.8
_MAX_UNSMOOTHED_FILL = 0.8
_FRACTIONAL_BITS = 4
"""The precision of the fixed-point coordinates with which a sketch is drawn."""


def group_pixels(pixels_xy: Ints) -> list[Ints]:
    """Return the pixel indices of each connected crack. Gaps of up to about 10 px do not split a crack."""
    if not len(pixels_xy):
        return []
    grid, pixel_bins = _build_occupancy_grid(pixels_xy)
    if grid.size <= _MAX_BAND_BINS:
        label_count, labels = _label_grid(grid)
        pixel_labels = labels.take(pixel_bins)
    else:
        label_count, pixel_labels = _label_in_bands(grid, pixel_bins)
    # NumPy sorts small integer types in linear time.
    pixel_labels = pixel_labels.astype(np.min_scalar_type(label_count))
    order = np.argsort(pixel_labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(pixel_labels[order])) + 1)


def extract_centrelines(cracks_xy: list[Ints]) -> list[list[Floats]]:
    """Return one (x, y) polyline per branch of each crack. `cracks_xy` holds the pixels of `group_pixels` groups."""
    if not cracks_xy:
        return []
    pixels_xy = np.concatenate(cracks_xy)
    grid, pixel_bins = _build_occupancy_grid(pixels_xy)
    mask = grid.view(bool)
    occupied_bins = np.flatnonzero(mask)

    get_bin_ids = _build_bin_lookup(occupied_bins, grid.size)
    pixel_bin_ids = get_bin_ids(pixel_bins)
    crack_index_by_id = np.zeros(len(occupied_bins) + 1, np.int32)
    crack_index_by_id[pixel_bin_ids] = np.repeat(np.arange(len(cracks_xy)), [len(crack_xy) for crack_xy in cracks_xy])
    edge_distances = cv2.distanceTransform(grid, cv2.DIST_L1, 3, dstType=cv2.CV_8U).take(occupied_bins)
    skeleton_bins = skeleton.thin_mask(mask, occupied_bins)
    radii = edge_distances[get_bin_ids(skeleton_bins) - 1].astype(np.intp)
    path_bins, path_lengths = skeleton.trace_branches(mask, skeleton_bins, radii, _MAX_SPUR_BINS)

    # Each path point is the centroid of the pixels in its 3×3 bins.
    # The columns are the sum of x, the sum of y and the pixel count.
    bin_sums = np.column_stack([np.bincount(pixel_bin_ids, weights) for weights in (*pixels_xy.T, None)])
    neighbourhood_ids = get_bin_ids(path_bins + np.append(skeleton.get_neighbour_offsets(grid), 0)[:, None])
    neighbourhood_sums = bin_sums.take(neighbourhood_ids, axis=0).sum(axis=0)
    centroids_xy = (neighbourhood_sums[:, :2] / neighbourhood_sums[:, 2:]).astype(np.float32)

    centrelines: list[list[Floats]] = [[] for _ in cracks_xy]
    path_starts = np.cumsum(path_lengths) - path_lengths
    # Inside a wide crack the centroid is just the bin's centre, and those steps would add up to 8% to the length.
    # A junction fills its bins too, so the points near the ends of a path are not smoothed.
    path_offsets = np.arange(len(path_bins)) - path_starts.repeat(path_lengths)
    is_interior = np.minimum(path_offsets, path_lengths.repeat(path_lengths) - 1 - path_offsets) >= _JUNCTION_BINS
    indices = np.flatnonzero(is_interior & (neighbourhood_sums[:, 2] > _MAX_UNSMOOTHED_FILL * (3 * _BIN_PX) ** 2))
    centroids_xy[indices] = (centroids_xy[indices - 1] + centroids_xy[indices] + centroids_xy[indices + 1]) / 3
    is_path_closed = (centroids_xy[path_starts] == centroids_xy[path_starts + path_lengths - 1]).all(axis=1)
    crack_indices = crack_index_by_id[get_bin_ids(path_bins[path_starts])]
    paths = np.column_stack([crack_indices, path_starts, path_lengths, is_path_closed])
    for crack_index, start, length, is_closed in paths.tolist():
        path_xy = centroids_xy[start : start + length]
        polyline = cv2.approxPolyDP(path_xy, _SIMPLIFICATION_TOLERANCE_PX, closed=False).reshape(-1, 2)
        # OpenCV treats a path with equal end points as a polygon, and drops its last point.
        if is_closed or len(polyline) == 1:
            polyline = np.concatenate([polyline, polyline[:1]])
        centrelines[crack_index].append(polyline)
    return centrelines


def draw_sketch(polylines: list[Floats], size_px: int) -> Gray:
    """Draw `polylines` in white on a black square. They are scaled uniformly to fit, which preserves their angles."""
    points_xy = np.concatenate(polylines)
    min_xy, max_xy = points_xy.min(axis=0), points_xy.max(axis=0)
    scale = (size_px - 4) / max(float((max_xy - min_xy).max()), 1)
    centre_xy = (min_xy + max_xy) / 2
    fixed_point_xy = np.rint(2**_FRACTIONAL_BITS * ((points_xy - centre_xy) * scale + (size_px - 1) / 2)).astype(
        np.int32
    )
    boundaries = accumulate(map(len, polylines), initial=0)
    scaled_polylines = [fixed_point_xy[start:end] for start, end in pairwise(boundaries)]
    sketch = np.zeros((size_px, size_px), np.uint8)
    return cv2.polylines(sketch, scaled_polylines, False, (255,), 1, cv2.LINE_AA, shift=_FRACTIONAL_BITS)


def _build_bin_lookup(occupied_bins: Ints, bin_count: int) -> Callable[[Ints], Ints]:
    """Return a function that gives each bin's index in `occupied_bins` plus 1, or 0 for an empty bin."""

    def search_bin_ids(bins: Ints) -> Ints:
        indices = np.searchsorted(occupied_bins, bins)
        return np.asarray((indices + 1) * (occupied_bins.take(indices, mode="clip") == bins))

    if bin_count > _MAX_TABLE_BINS:
        return search_bin_ids
    bin_ids = np.zeros(bin_count, np.intp)
    bin_ids[occupied_bins] = np.arange(1, len(occupied_bins) + 1)
    return bin_ids.take


def _label_grid(grid: Gray) -> tuple[int, Ints]:
    """Bins that are up to `_MAX_GAP_BINS` apart get the same label."""
    return cv2.connectedComponents(cv2.dilate(grid, np.ones((_MAX_GAP_BINS, _MAX_GAP_BINS), np.uint8)))


def _label_in_bands(grid: Gray, pixel_bins: Ints) -> tuple[int, Ints]:
    """Return the number of labels and each pixel's label. The bands overlap, so that shared bins link their labels."""
    from scipy.sparse import coo_array, csgraph  # It takes 0.2 s to import.

    height, width = grid.shape
    occupied_bins, band_height = np.flatnonzero(grid.view(bool)), max(_MAX_BAND_BINS // width, 1)
    bin_labels, label_count, links = np.zeros(len(occupied_bins), np.int32), 1, []
    for top in range(0, height, band_height):
        band = grid[top : top + band_height + _MAX_GAP_BINS]
        start, end = np.searchsorted(occupied_bins, (top * width, top * width + band.size))
        band_label_count, labels = _label_grid(band)
        band_labels, earlier_labels = (
            labels.take(occupied_bins[start:end] - top * width) + label_count,
            bin_labels[start:end],
        )
        links.append(np.stack([earlier_labels, band_labels])[:, earlier_labels > 0])
        bin_labels[start:end], label_count = band_labels, label_count + band_label_count
    first_labels, second_labels = np.concatenate(links, axis=1)
    graph = coo_array((np.ones(len(first_labels)), (first_labels, second_labels)), (label_count, label_count))
    label_count, merged_labels = csgraph.connected_components(graph, directed=False)
    return label_count, merged_labels[bin_labels][np.searchsorted(occupied_bins, pixel_bins)]


def _build_occupancy_grid(pixels_xy: Ints) -> tuple[Gray, Ints]:
    """Return a grid that is 1 on bins with a pixel and has an empty border, and each pixel's flat index in it."""
    bins_xy = pixels_xy // _BIN_PX
    left, top, width, height = cv2.boundingRect(bins_xy)
    grid_width = width + 2
    grid = np.zeros((height + 2, grid_width), np.uint8)
    origin_offset = (top - 1) * grid_width + left - 1
    pixel_bins = bins_xy[:, 1].astype(np.intp) * grid_width + bins_xy[:, 0] - origin_offset
    grid.ravel()[pixel_bins] = 1
    return grid, pixel_bins
