"""Measures a physical crack from the nodes of its views, and gives its geometry in surface coordinates."""

from typing import Any

import numpy as np
from msgspec import NODEFAULT
from msgspec.structs import fields, replace

from streamer.arrays import Array, Ints
from streamer.config import GradeConfig
from streamer.events import CrackEvent, CrackSegment
from streamer.inspection.geometry import Points, SimilarityTransform, convert_to_points, find_nearest, is_inside_box
from streamer.inspection.measurements import CrackMeasurer
from streamer.inspection.scale import PixelScale
from streamer.inspection.size_fields import build_size_fields
from streamer.inspection.sustained_width import find_widest_nodes
from streamer.inspection.track_geometry import TrackGeometry
from streamer.mapping.camera import CameraPoses, build_intrinsics
from streamer.mapping.nodes import stack_xy
from streamer.mapping.segment_projection import project_segments
from streamer.mapping.surface import Surface, SurfaceGeometry
from streamer.mapping.surface_map import SurfaceMap

_MIN_CORRECTED_TILT_SECANT = 1.02
"""This is a tilt of 11°. A crack with a single, more direct view keeps the sizes of its event."""
_MIN_STRETCH_NODE_COUNT = 4
_FIRST_SIZE_FIELD = "orientation_deg"


class CrackUnion:
    """`nodes` are all nodes of a crack's views. `union` has one node for each part of the crack."""

    def __init__(self, nodes: Array, union: Array, surface_map: SurfaceMap) -> None:
        self._nodes, self._union, self._map = nodes[~nodes["is_borrowed"]], union, surface_map

    def select_best_view(self) -> int:
        """Prefer a view of the widest stretch, since the evidence must support the grade, then length and quality."""
        geometry, views = self._build_geometry(self._map.unfold_points(self._union), self._union), self._nodes["view"]
        _, widest_points = find_widest_nodes(geometry)
        _, distances = find_nearest(widest_points, self._map.unfold_points(self._nodes))
        stretch_counts = np.bincount(views, distances <= self._nodes["radius"])
        scores = np.bincount(views, self._nodes["length"] * self._nodes["quality"]) + np.bincount(views) * 1e-9
        return int(np.lexsort((scores, np.minimum(stretch_counts, _MIN_STRETCH_NODE_COUNT)))[-1])

    def measure_crack(
        self, view: int, event: CrackEvent, grade_table: GradeConfig, surface: Surface
    ) -> tuple[CrackEvent, Points]:
        """Return the event of `view` with the union's sizes, and the union's points in the pixels of that event.

        Those are the pixels of its best frame, as if that frame faced the surface.
        """
        own_nodes = self._nodes[self._nodes["view"] == view]
        own_points, unfolding = self._map.unfold_points(own_nodes), self._map.unfoldings[own_nodes["surface"][0]]
        is_fitted = _select_visible_nodes(own_nodes, event.size_wh)
        to_view = _fit_similarity(own_points[is_fitted], own_nodes[is_fitted], abs(unfolding.scale_rotation))
        geometry = self._build_geometry(self._map.unfold_points(self._union), self._union)
        geometry = geometry.transform_nodes(to_view, abs(to_view.scale_rotation))
        scale, view_fields = None, {}
        if surface.mm_per_unit:
            mm_per_px = float(f"{surface.mm_per_unit / abs((to_view @ unfolding).scale_rotation):.6g}")
            source = event.scale_source or next(
                filter(None, (item.keyframe.scale_source for item in surface.keyframes))
            )
            assert source
            scale = PixelScale(mm_per_px, surface.scale_uncertainty or 0, source)
            view_fields = {"mm_per_px": mm_per_px, "scale_source": source}
        size_fields = build_size_fields(CrackMeasurer(geometry, scale, event.size_wh), grade_table, event.bbox_xyxy)
        if stretch := size_fields.get("graded_stretch"):  # It is drawn on the evidence, which is not rectified.
            points = convert_to_points(np.array(stretch))
            offsets = own_nodes["view_point"] - to_view(own_points)
            points = points + offsets[find_nearest(to_view(own_points), points)[0]]
            size_fields["graded_stretch"] = [(x, y) for x, y in stack_xy(points).round(1).tolist()]
        return replace(event, **(_get_default_sizes() | view_fields | size_fields)), geometry.points

    def locate_segments(self, segments: list[CrackSegment], view_points: Points) -> list[SurfaceGeometry]:
        """Return the geometry on each surface. `view_points` are the union's points in the pixels of `segments`."""
        return project_segments([segments], self._union, np.zeros(len(self._union), int), view_points, self._map)[0]

    def _build_geometry(self, points: Points, nodes: Array) -> TrackGeometry:
        factors, _ = self._map.get_unfoldings(nodes["surface"])
        zooms = np.abs(factors)
        return TrackGeometry(
            points=points,
            directions=nodes["direction"] * factors / zooms,
            lengths_px=zooms * nodes["length"],
            widths_px=zooms * nodes["width"],
            width_errors_px=zooms * nodes["width_error"],
            width_spreads_px=zooms * nodes["width_spread"],
            is_at_junction=nodes["is_at_junction"],
        )


def select_union(nodes: Array, owners: Ints, is_selected: Array) -> Array:
    """Return the selected nodes. One without a width gets it from the best node that it represents."""
    union = nodes.copy()
    donors = np.flatnonzero(np.isnan(nodes["width"][owners]) & ~np.isnan(nodes["width"]))
    donors = donors[np.argsort(nodes["quality"][donors])]
    for name in ("width", "width_error", "width_spread", "is_at_junction"):
        union[name][owners[donors]] = nodes[name][donors]
    return union[is_selected]


def find_oblique_keyframes(surface_map: SurfaceMap) -> set[int]:
    return {
        posed.id
        for surface in surface_map.surfaces
        for posed, secant in zip(surface.keyframes, _compute_tilt_secants(surface), strict=True)
        if secant >= _MIN_CORRECTED_TILT_SECANT
    }


def _compute_tilt_secants(surface: Surface) -> Array:
    poses = np.array([posed.matrix @ build_intrinsics(posed.keyframe) for posed in surface.keyframes])
    return CameraPoses.from_homographies(poses).tilt_secants


def _select_visible_nodes(nodes: Array, size_wh: tuple[int, int]) -> Array:
    """Return a mask of the nodes in the best frame, or of all if too few are. The others' `view_point` has drifted."""
    is_visible = is_inside_box(nodes["view_point"], (0, 0, *size_wh))
    return np.asarray(is_visible | (is_visible.sum() < _MIN_STRETCH_NODE_COUNT))


def _fit_similarity(points: Points, nodes: Array, zoom: float) -> SimilarityTransform:
    """Return the transform from `points` to the `view_point` of `nodes`. A few nodes determine no scale."""
    view_points = nodes["view_point"]
    factor = np.vdot(points - points.mean(), view_points - view_points.mean())
    if len(points) < _MIN_STRETCH_NODE_COUNT or nodes["is_from_photo"][0]:
        factor = np.exp(1j * np.angle(factor)) / (zoom * np.median(nodes["pixel_size"]))
    else:
        factor /= np.sum(np.abs(points - points.mean()) ** 2)
    return SimilarityTransform(complex(factor), complex(view_points.mean() - factor * points.mean()))


def _get_default_sizes() -> dict[str, Any]:
    """Return the defaults of the size fields, which `build_size_fields` omits if it has no value for them."""
    event_fields = fields(CrackEvent)
    start = [field.name for field in event_fields].index(_FIRST_SIZE_FIELD)
    return {field.name: field.default for field in event_fields[start:] if field.default is not NODEFAULT}
