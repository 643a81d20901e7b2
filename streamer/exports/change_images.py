"""Renders the images of changes.html: each crack before and after on one grid, and a map of each surface."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from streamer.arrays import Array, Floats
from streamer.config import Units
from streamer.exports.compared_stores import StoreComparison
from streamer.exports.images import PageImage, encode_jpeg, split_into_strips
from streamer.exports.mosaic_drawing import MAX_STRIP_ASPECT_RATIO, Bgr, DrawnCrack, SheetLayout, draw_sheet
from streamer.exports.surface_plans import list_surface_plans
from streamer.mapping.comparison import ChangeType, ComparedPart, CrackChange
from streamer.mapping.comparison.sampling import ImagePair
from streamer.mapping.homography import get_corners, transform_points
from streamer.mapping.mosaic import compose_mosaic
from streamer.mapping.posed_image import PosedImage, build_viewport, compute_bounds

CHANGE_LABELS: dict[ChangeType, str] = {
    "grown": "Grown",
    "new": "New",
    "not_found": "Not found",
    "not_covered": "Not covered",
    "unchanged": "Unchanged",
}
_CHANGE_COLOURS: dict[ChangeType, Bgr] = {
    "grown": (30, 30, 215),
    "new": (0, 115, 225),
    "not_found": (185, 70, 125),
    "not_covered": (102, 89, 77),
    "unchanged": (66, 140, 30),
}
_OVERVIEW_WIDTH_PX, _MIN_OVERVIEW_HEIGHT_PX, _MAX_OVERVIEW_HEIGHT_PX = 800, 240, 600
_DETAIL_WH = 480, 240
_MAX_MAP_COUNT, _MAP_SIDE_PX = 20, 1800
_NO_IMAGE_LEVEL = 235


@dataclass(frozen=True)
class ChangeImages:
    """Each pair is (before, after). The SVG paths are in pixels of `overviews`."""

    overviews: tuple[PageImage, PageImage]
    details: tuple[PageImage, PageImage]
    detail_width: float
    """In the unit of the change."""
    detail_path: str
    absent_path: str
    widened_path: str
    other_path: str
    segment_positions: dict[int, list[float]]
    """The (x, y) of the middle of each segment that the overviews show, by its index."""


def render_change_images(change: CrackChange, comparison: StoreComparison) -> ChangeImages | None:
    """Return None if the two inspections share no image of the crack."""
    if not (parts := [part for part in change.parts if part.samples.image_pairs]):
        return None
    part = max(parts, key=lambda part: (part.is_absent.sum() + part.is_widened.sum(), len(part.is_absent)))
    samples, focus_index = part.samples, _find_focus_index(part)
    pair = samples.image_pairs[samples.pair_indices[focus_index]]
    detail_origin_xy = samples.points_xy[focus_index] - np.divide(_DETAIL_WH, 2) * samples.pixel_size
    detail_viewport = build_viewport(detail_origin_xy, samples.pixel_size)
    details = [_render_detail(image, detail_viewport) for image in (pair.source, pair.target)]
    detail_corners_xy = transform_points(np.linalg.inv(detail_viewport), get_corners(_DETAIL_WH))

    viewport, size_wh = _fit_viewport(np.concatenate([samples.points_xy, detail_corners_xy]))
    corners_xy = transform_points(np.linalg.inv(viewport), get_corners(size_wh))
    source, target = (comparison.after, comparison.before) if change.after_id else (comparison.before, comparison.after)
    source_images = source.colour_image_sets[samples.surface].list_overlapping(corners_xy)
    target_images = [
        replace(image, matrix=np.linalg.inv(pair.to_target_surface) @ image.matrix)
        for image in target.colour_image_sets[pair.target_surface].list_overlapping(
            transform_points(pair.to_target_surface, corners_xy)
        )
    ]
    overviews = [
        PageImage.from_pixels(compose_mosaic(images, viewport, size_wh).bgr)
        for images in (source_images, target_images)
    ]
    before_index = int(bool(change.after_id))
    is_absent = part.is_absent & (change.change in ("grown", "new"))
    is_widened = part.is_widened & (change.change == "grown")

    def build_path(is_selected: Array) -> str:
        return "".join(_format_path(transform_points(viewport, line)) for line in _split_lines(part, is_selected))

    return ChangeImages(
        overviews=(overviews[before_index], overviews[1 - before_index]),
        details=(details[before_index], details[1 - before_index]),
        detail_width=_DETAIL_WH[0] * samples.pixel_size * ((change.unit == "mm" and part.mm_per_unit) or 1),
        detail_path=_format_path(transform_points(viewport, detail_corners_xy)) + "z",
        absent_path=build_path(is_absent),
        widened_path=build_path(is_widened),
        other_path=build_path(~is_absent & ~is_widened),
        segment_positions=dict(_locate_segments(change, part, viewport)),
    )


def render_change_maps(
    comparison: StoreComparison, changes: Sequence[CrackChange], units: Units = "mm"
) -> Iterator[list[PageImage]]:
    """Yield the mosaic of each later surface, with its cracks coloured by change. The first is drawn on top."""
    cracks_by_surface: dict[str, dict[str, DrawnCrack]] = defaultdict(dict)
    for change in changes:
        label = format_change_label(change, comparison)
        for part in change.parts:
            for surface, lines_xy in _project_to_later_surfaces(change, part):
                crack = DrawnCrack(label, CHANGE_LABELS[change.change], _CHANGE_COLOURS[change.change], lines_xy)
                cracks_by_surface[surface].setdefault(label, crack)
    plans = {plan.surface.name: plan for plan in list_surface_plans(comparison.after.snapshot)}
    linked_names = {link.target for link in comparison.links}
    for name in [name for name in cracks_by_surface if name in linked_names][:_MAX_MAP_COUNT]:
        plan, images = plans[name], comparison.after.colour_image_sets[name].images
        layout = SheetLayout.from_plan(plan, units)
        sheet = draw_sheet(layout, images, list(cracks_by_surface[name].values()))
        yield split_into_strips(encode_jpeg(sheet, 92), MAX_STRIP_ASPECT_RATIO, _MAP_SIDE_PX)


def format_change_label(change: CrackChange, comparison: StoreComparison) -> str:
    """Return the finding's number in the later report, or `B` and its number in the earlier one."""
    if change.after_id:
        return str(comparison.after.numbers[change.after_id])
    return f"B{comparison.before.numbers[change.before_id or '']}"


def _project_to_later_surfaces(change: CrackChange, part: ComparedPart) -> Iterator[tuple[str, list[Floats]]]:
    samples = part.samples
    if change.after_id:
        yield samples.surface, _split_lines(part, np.ones(len(samples.points_xy), bool))
        return
    pairs: dict[str, ImagePair] = {pair.target_surface: pair for pair in samples.image_pairs}
    for surface, pair in pairs.items():
        indices = [index for index, other in enumerate(samples.image_pairs) if other.target_surface == surface]
        if lines_xy := _split_lines(part, np.isin(samples.pair_indices, indices)):
            yield surface, [transform_points(pair.to_target_surface, line_xy) for line_xy in lines_xy]


def _locate_segments(change: CrackChange, part: ComparedPart, viewport: Floats) -> Iterator[tuple[int, list[float]]]:
    earlier_parts = change.parts[: change.parts.index(part)]
    first_index = sum(int(earlier.samples.branch_indices[-1]) + 1 for earlier in earlier_parts)
    counts = np.bincount(part.samples.branch_indices)
    middles_xy = transform_points(viewport, part.samples.points_xy[np.cumsum(counts) - counts // 2 - 1])
    return enumerate(middles_xy.round(1).tolist(), first_index)


def _split_lines(part: ComparedPart, is_selected: Array) -> list[Floats]:
    """Return the unbroken runs of the selected samples."""
    indices = np.flatnonzero(is_selected)
    runs = np.split(indices, np.flatnonzero(np.diff(indices + part.samples.branch_indices[indices]) > 1) + 1)
    return [part.samples.points_xy[[*run[:-1:4], run[-1]]] for run in runs if len(run) > 1]


def _find_focus_index(part: ComparedPart) -> int:
    """Return the central sample of the change, or of the crack if it has none."""
    is_compared = part.samples.pair_indices >= 0
    is_changed = (part.is_widened if part.is_widened.sum() > part.is_absent.sum() else part.is_absent) & is_compared
    indices = np.flatnonzero(is_changed if is_changed.any() else is_compared)
    points_xy = part.samples.points_xy[indices]
    return int(indices[np.linalg.norm(points_xy - np.median(points_xy, axis=0), axis=1).argmin()])


def _fit_viewport(points_xy: Floats) -> tuple[Floats, tuple[int, int]]:
    bounds = compute_bounds(points_xy)
    extent_wh = 1.1 * (bounds[2:] - bounds[:2])
    pixel_size = float(max(extent_wh / (_OVERVIEW_WIDTH_PX, _MAX_OVERVIEW_HEIGHT_PX)))
    size_wh = _OVERVIEW_WIDTH_PX, max(round(extent_wh[1] / pixel_size), _MIN_OVERVIEW_HEIGHT_PX)
    return build_viewport((bounds[:2] + bounds[2:] - np.multiply(size_wh, pixel_size)) / 2, pixel_size), size_wh


def _render_detail(image: PosedImage, viewport: Floats) -> PageImage:
    detail = np.full(_DETAIL_WH[::-1], _NO_IMAGE_LEVEL, np.uint8)
    if (pixels := image.read_pixels(1)) is not None:
        cv2.copyTo(*image.warp_pixels(pixels, viewport, _DETAIL_WH), detail)
    return PageImage.from_pixels(detail, quality=90)


def _format_path(line_xy: Floats) -> str:
    return "M" + " ".join(f"{value:.1f}" for value in line_xy.ravel())
