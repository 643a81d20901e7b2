"""The nodes of one crack as plain arrays, from which its sizes are measured."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamer.arrays import Array, Floats
from streamer.inspection.geometry import Points, SimilarityTransform
from streamer.inspection.keyframe import STORED_NODE_DTYPE

NODE_RADIUS_PX = 16
"""The maximum distance from a centreline sample to the node that it is assigned to."""
SIZE_FIELDS = ("length_px", "width_px", "width_error_px", "width_spread_px")
"""The fields of a node that scale with the image."""


@dataclass(frozen=True)
class TrackGeometry:
    """The stable nodes of one track: those that were observed consistently across frames."""

    points: Points
    directions: Points
    lengths_px: Floats
    widths_px: Floats
    """NaN where no width was measured."""
    width_errors_px: Floats
    """The systematic error. It is infinite where the width is an upper bound."""
    width_spreads_px: Floats
    is_at_junction: Array
    point_scales: Floats | float = 1
    """The distance between `points` that stands for 1 px of the sizes, at each node.

    In a pan at an angle, each patch grows or shrinks as it crosses the frame. The points continue that outside it.
    """
    last_change_s: float = 0
    """The last time at which a width was measured or a measured node became stable."""
    map_nodes: Array | None = None
    """The nodes as `CrackMap` holds them. `transform_nodes` does not change these."""

    @property
    def revision(self) -> tuple[int, int] | None:
        """Changes whenever the track is observed, or gains or loses nodes. None if the nodes are not from a map."""
        return None if self.map_nodes is None else (len(self.map_nodes), int(self.map_nodes["hit_count"].sum()))

    def encode_nodes(self) -> bytes:
        """Return the nodes relative to their keyframes, as `STORED_NODE_DTYPE`. `points` must be in the best view."""
        if (nodes := self.map_nodes) is None:
            return b""
        stored, zooms = np.zeros(len(nodes), STORED_NODE_DTYPE), np.abs(nodes["keyframe_scale_rotation"])
        stored["frame_index"], stored["point"] = nodes["keyframe_index"], nodes["keyframe_point"]
        stored["direction"] = nodes["direction"] * zooms / nodes["keyframe_scale_rotation"]
        for field_name in SIZE_FIELDS:
            stored[field_name] = nodes[field_name] / zooms
        stored["width_quality"], stored["is_at_junction"] = nodes["width_quality"] * zooms, nodes["is_at_junction"]
        stored["view_point"] = self.points
        return stored.tobytes()

    def select_nodes(self, mask: Array) -> "TrackGeometry":
        arrays: dict[str, Any] = {
            name: value.compress(mask) for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    def transform_nodes(self, transform: SimilarityTransform, zoom: float) -> "TrackGeometry":
        """Apply `transform` to the positions, and multiply the sizes by `zoom`."""
        return replace(
            self,
            points=transform(self.points),
            directions=self.directions * transform.scale_rotation / abs(transform.scale_rotation),
            point_scales=self.point_scales * abs(transform.scale_rotation) / zoom,
            lengths_px=zoom * self.lengths_px,
            widths_px=zoom * self.widths_px,
            width_errors_px=zoom * self.width_errors_px,
            width_spreads_px=zoom * self.width_spreads_px,
        )
