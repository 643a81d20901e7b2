"""Samples a crack's centreline, and compares each sample with the other inspection's image of the same point."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from streamer.arrays import Array, Floats, Ints
from streamer.inspection.geometry import convert_to_points
from streamer.mapping.comparison.patches import (
    correlate_textures,
    estimate_alignment,
    extract_texture,
    measure_contrast,
)
from streamer.mapping.comparison.profiles import (
    SAMPLE_SPACING_PX,
    WINDOW_RADIUS,
    CentrelineSamples,
    Visibility,
    compare_profiles,
    create_profiles,
)
from streamer.mapping.homography import compute_scales, transform_points
from streamer.mapping.nodes import group_indices
from streamer.mapping.posed_image import PosedImage, build_viewport, compute_bounds, select_overlapping

_TILE_PX, _MIN_PATCH_PX, _PATCH_MARGIN_PX = 288, 320, 48
_MIN_IMAGE_MARGIN_PX, _PREFERRED_IMAGE_MARGIN_PX = 10, 150
_MAX_WIDTH_PX = 40
"""A wider crack is compared at a lower resolution."""
_MAX_IMAGE_PAIRS_PER_TILE = 4
_LOCAL_MATCH_COUNT = 7
_MIN_CORRELATION = 0.2
_MAX_PLAIN_CONTRAST = 0.015
"""The root mean square of the texture, in log intensity, of a surface that is too plain to align."""


@dataclass(frozen=True, eq=False)
class ImageSet:
    """The images of one surface."""

    surface: str
    images: Sequence[PosedImage]

    @cached_property
    def _bounds_xyxy(self) -> Floats:
        return np.array([image.bounds_xyxy for image in self.images]).reshape(-1, 4)

    def list_overlapping(self, points_xy: Floats) -> list[PosedImage]:
        return [self.images[index] for index in select_overlapping(self._bounds_xyxy, compute_bounds(points_xy))]

    def select_image(self, points_xy: Floats) -> PosedImage | None:
        """Return the image that shows the points best, or None if no image overlaps them."""
        return max(self.list_overlapping(points_xy), key=lambda image: _rate_image(image, points_xy), default=None)


@dataclass(frozen=True, eq=False)
class RegisteredSurface:
    """A surface of the other inspection that overlaps a source surface."""

    image_set: ImageSet
    matrix: Floats
    """From the source surface to this one."""
    source_xy: Floats
    target_xy: Floats
    """The matched points, which correct `matrix` where either surface is distorted."""

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.source_xy)

    def get_local_matrix(self, point_xy: Floats) -> Floats:
        indices = np.atleast_1d(self._tree.query(point_xy, min(_LOCAL_MATCH_COUNT, len(self.source_xy)))[1])
        errors_xy = transform_points(self.matrix, self.source_xy[indices]) - self.target_xy[indices]
        return np.asarray(build_viewport(np.median(errors_xy, axis=0), 1) @ self.matrix)


@dataclass(frozen=True, eq=False)
class Branch:
    """A segment of a crack. All sizes are in the units of its surface."""

    centreline_xy: Floats
    length: float
    width: float


@dataclass(frozen=True, eq=False)
class ImagePair:
    source: PosedImage
    target: PosedImage
    """Posed on the source surface."""
    target_surface: str
    to_target_surface: Floats


@dataclass(frozen=True, eq=False)
class ComparedSamples:
    """The samples of one crack on one surface. Each array has one element for each sample."""

    surface: str
    pixel_size: float
    """The size of the pixels of `profiles`, in surface units."""
    points_xy: Floats
    lengths: Floats
    branch_indices: Ints
    profiles: Array
    """Of `PROFILE_DTYPE`."""
    pair_indices: Ints
    """Indices into `image_pairs`, or -1 where no pair of images shows the sample."""
    image_pairs: list[ImagePair]

    def label_image_pairs(self) -> Ints:
        """Return a label for each sample, which is equal for those that were compared in the same two images."""
        labels: dict[object, int] = {}
        keys = [(pair.source.read_pixels, pair.target.read_pixels) for pair in self.image_pairs]
        return np.asarray(np.array([*(labels.setdefault(key, len(labels)) for key in keys), -1])[self.pair_indices])

    def swap_images(self) -> "ComparedSamples":
        """Return a copy in which the widths of the source and the target are exchanged."""
        profiles = self.profiles.copy()
        profiles[["source_width_px", "target_width_px"]] = self.profiles[["target_width_px", "source_width_px"]]
        profiles["edge_change_px"] *= -1
        return replace(self, profiles=profiles)


def compare_branches(
    branches: Sequence[Branch], image_set: ImageSet, targets: Sequence[RegisteredSurface]
) -> ComparedSamples:
    """Compare the branches tile by tile, at the resolution of the coarser inspection."""
    pixel_size = _choose_pixel_size(branches, image_set, targets)
    points_xy, directions, branch_indices = resample_branches(branches, SAMPLE_SPACING_PX * pixel_size)
    widths_px = np.array([branch.width for branch in branches])[branch_indices] / pixel_size
    lengths = (np.array([branch.length for branch in branches]) / np.bincount(branch_indices))[branch_indices]
    profiles, pair_indices = create_profiles(len(points_xy)), np.full(len(points_xy), -1)
    image_pairs: list[ImagePair] = []
    for indices in _group_by_tile(points_xy, _TILE_PX * pixel_size):
        for _ in range(_MAX_IMAGE_PAIRS_PER_TILE):
            if not len(indices) or (pair := _choose_image_pair(points_xy[indices], image_set, targets)) is None:
                break
            is_shown = _is_shown(pair, points_xy[indices])
            shown_indices, indices = indices[is_shown], indices[~is_shown]
            # The neighbours on the same branches complete the windows at the edge of the tile.
            neighbours = np.add.outer(shown_indices, np.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1))
            neighbours = neighbours.clip(0, len(points_xy) - 1)
            context = np.unique(neighbours[branch_indices[neighbours] == branch_indices[shown_indices, None]])
            context = context[_is_shown(pair, points_xy[context])]
            run_ids = np.cumsum(np.diff(context + branch_indices[context], prepend=context[:1]) > 1)
            samples = CentrelineSamples(
                convert_to_points(points_xy[context]) / pixel_size, directions[context], widths_px[context], run_ids
            )
            if result := _compare_tile(pair, samples, pixel_size):
                profiles[shown_indices] = result[0][np.searchsorted(context, shown_indices)]
                pair_indices[shown_indices] = len(image_pairs)
                image_pairs.append(result[1])
    return ComparedSamples(
        image_set.surface, pixel_size, points_xy, lengths, branch_indices, profiles, pair_indices, image_pairs
    )


def resample_branches(branches: Sequence[Branch], spacing: float) -> tuple[Floats, Array, Ints]:
    """Return the position, the complex unit direction and the branch index of points about `spacing` apart."""
    points, directions = [], []
    for branch in branches:
        vertices = convert_to_points(branch.centreline_xy)
        distances = np.append(0, np.cumsum(np.abs(np.diff(vertices))))
        sample_count = max(round(distances[-1] / spacing), 1)
        positions = (np.arange(sample_count) + 0.5) * distances[-1] / sample_count
        reach = max(4 * spacing, branch.width)
        previous, current, following = np.interp(np.add.outer([-reach, 0, reach], positions), distances, vertices)
        points.append(current)
        directions.append(np.exp(1j * np.angle(following - previous)))
    branch_indices = np.repeat(np.arange(len(branches)), list(map(len, points)))
    return np.concatenate(points).view(np.float64).reshape(-1, 2), np.concatenate(directions), branch_indices


def _group_by_tile(points_xy: Floats, max_tile_size: float) -> Iterator[Ints]:
    extent = np.ptp(points_xy, axis=0) + 1e-6
    tiles = ((points_xy - points_xy.min(axis=0)) / extent * np.ceil(extent / max_tile_size)).astype(int)
    yield from group_indices(np.unique(tiles, axis=0, return_inverse=True)[1].ravel()).values()


def _choose_pixel_size(branches: Sequence[Branch], image_set: ImageSet, targets: Sequence[RegisteredSurface]) -> float:
    vertices_xy = np.concatenate([branch.centreline_xy for branch in branches])
    pixel_sizes = [
        max(_measure_pixel_size(image, point_xy) for image in (pair.source, pair.target))
        for point_xy in vertices_xy[:: len(vertices_xy) // 16 + 1]
        if (pair := _choose_image_pair(point_xy[None], image_set, targets))
    ]
    return max(float(np.median(pixel_sizes or [1])), max(branch.width for branch in branches) / _MAX_WIDTH_PX)


def _measure_pixel_size(image: PosedImage, point_xy: Floats) -> float:
    return 1 / float(compute_scales(image.inverse_matrix, point_xy))


def _rate_image(image: PosedImage, points_xy: Floats) -> float:
    """Return 0 if the image shows none of the points, and otherwise more for a sharper, closer and fuller view."""
    margins_px = image.measure_margins_px(points_xy)
    coverage = np.where(
        margins_px > _MIN_IMAGE_MARGIN_PX, 1 + np.minimum(margins_px / _PREFERRED_IMAGE_MARGIN_PX, 1), 0
    )
    quality = (0.5 + image.quality_score) * (0.2 if image.has_problems else 1)
    return float(coverage.mean() * quality / _measure_pixel_size(image, points_xy[0]))


def _choose_image_pair(
    points_xy: Floats, image_set: ImageSet, targets: Sequence[RegisteredSurface]
) -> ImagePair | None:
    candidates = []
    for target in targets:
        matrix = target.get_local_matrix(points_xy.mean(axis=0))
        to_source_surface = np.linalg.inv(matrix)
        for image in target.image_set.list_overlapping(transform_points(matrix, points_xy)):
            candidates.append((replace(image, matrix=to_source_surface @ image.matrix), target, matrix))
    if not candidates:
        return None
    image, target, matrix = max(candidates, key=lambda candidate: _rate_image(candidate[0], points_xy))
    points_xy = points_xy[image.measure_margins_px(points_xy) > _MIN_IMAGE_MARGIN_PX]
    if not len(points_xy) or not (source := image_set.select_image(points_xy)):
        return None
    pair = ImagePair(source, image, target.image_set.surface, matrix)
    return pair if _is_shown(pair, points_xy).any() else None


def _is_shown(pair: ImagePair, points_xy: Floats) -> Array:
    margins_px = np.minimum(pair.source.measure_margins_px(points_xy), pair.target.measure_margins_px(points_xy))
    return np.asarray(margins_px > _MIN_IMAGE_MARGIN_PX)


def _compare_tile(pair: ImagePair, samples: CentrelineSamples, pixel_size: float) -> tuple[Array, ImagePair] | None:
    """Return the profiles and the pair with its refined alignment, or None if either image has been deleted."""
    source_pixels, target_pixels = pair.source.read_pixels(1), pair.target.read_pixels(1)
    if source_pixels is None or target_pixels is None:
        return None
    bounds = compute_bounds(samples.points.view(np.float64).reshape(-1, 2))
    margin_px = _PATCH_MARGIN_PX + 2 * samples.widths_px.max()
    half_size = np.maximum((bounds[2:] - bounds[:2]) / 2 + margin_px, _MIN_PATCH_PX / 2).astype(int)
    origin_xy, size_wh = np.rint((bounds[:2] + bounds[2:]) / 2) - half_size, tuple((2 * half_size).tolist())
    viewport = build_viewport(origin_xy * pixel_size, pixel_size)
    samples = replace(samples, points=samples.points - complex(*origin_xy))

    def warp_patch(image: PosedImage, pixels: Array) -> tuple[Floats, Array]:
        patch, mask = image.warp_pixels(pixels, viewport, size_wh)
        return patch.astype(np.float32), mask

    source, source_mask = warp_patch(pair.source, source_pixels)
    target, target_mask = warp_patch(pair.target, target_pixels)
    source_texture = extract_texture(source, source_mask)
    is_aligned = False
    if (alignment := estimate_alignment(source_texture, extract_texture(target, target_mask))) is not None:
        correction = np.linalg.inv(viewport) @ alignment @ viewport
        refined_image = replace(pair.target, matrix=np.linalg.inv(correction) @ pair.target.matrix)
        refined, refined_mask = warp_patch(refined_image, target_pixels)
        shared_mask = source_mask & refined_mask
        correlation = correlate_textures(extract_texture(source, shared_mask), extract_texture(refined, shared_mask))
        if is_aligned := correlation > _MIN_CORRELATION:
            target, target_mask = refined, refined_mask
            pair = replace(pair, target=refined_image, to_target_surface=pair.to_target_surface @ correction)
    valid_mask = source_mask & target_mask
    profiles = compare_profiles(source, target, valid_mask, samples, is_aligned=is_aligned)
    # A textured target that does not match shows something else, such as vegetation, or is badly registered.
    if not is_aligned and (
        pair.target.has_problems > pair.source.has_problems
        or measure_contrast(extract_texture(target, valid_mask)) > _MAX_PLAIN_CONTRAST
    ):
        profiles["visibility"][profiles["visibility"] == Visibility.ABSENT] = Visibility.UNDETERMINED
    return profiles, pair
