"""The cracks of a frame, which are detected in it, or propagated: warped from an earlier frame without a search."""

import time
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import cv2
import numpy as np
from msgspec.structs import replace

from streamer.arrays import Floats, Ints
from streamer.detection.detections import Crack, trace_polygons
from streamer.detection.windows import count_windows
from streamer.events import Box, FrameCrack, FrameEvent, Outline, Polyline, Region
from streamer.inspection.evidence import rasterise_outline
from streamer.inspection.features import DetectedFrame, FrameFeatures
from streamer.inspection.geometry import (
    SimilarityTransform,
    clip_polylines,
    convert_to_points,
    convert_to_polylines,
    is_inside_box,
    split_polylines,
)
from streamer.inspection.georeference import get_camera_position
from streamer.inspection.scale import PixelScale

_MAX_CLAMP_PX = 2
"""The box of a warped crack comes from a sample of its pixels, so its outline may exceed the box by this much."""


@dataclass(frozen=True, eq=False)
class FrameResult:
    """The cracks of `current_frame`, either detected in it or propagated from an earlier frame."""

    current_frame: FrameFeatures
    detected_frame: DetectedFrame
    """The frame in which the cracks were detected."""
    crack_ids: dict[Crack, str]
    """The id of each crack that belongs to a confirmed track."""
    to_current_frame: SimilarityTransform
    scale: PixelScale | None = None
    """The scale of `current_frame`."""

    @property
    def is_propagated(self) -> bool:
        return self.current_frame is not self.detected_frame

    @cached_property
    def cracks(self) -> dict[Crack, FrameCrack]:
        """The detected cracks that are still inside the current frame, in its coordinates."""
        cracks, frame_cracks = self.detected_frame.detections.cracks, {}
        if self.is_propagated:
            shapes = self._warp_shapes() if cracks else []
        else:
            shapes = [(item.bbox_xyxy, len(item.pixels_xy), convert_to_polylines(item.centreline)) for item in cracks]
        for crack, (box, area_px, centreline) in zip(cracks, shapes, strict=True):
            if area_px and centreline:
                frame_cracks[crack] = FrameCrack(
                    id=self.crack_ids.get(crack),
                    bbox_xyxy=box,
                    area_px=area_px,
                    score=round(crack.score, 3),
                    centreline=centreline,
                )
        return frame_cracks

    def build_event(self, source: str) -> FrameEvent:
        frame, detections, cracks = self.current_frame.frame, self.detected_frame.detections, list(self.cracks.values())
        windows = self._warp_windows() if self.is_propagated else detections.windows
        corners = windows[:, :2].T.astype(int).tolist()
        type_score = detections.crack_type_score if cracks else None
        return FrameEvent(
            source=source,
            frame_index=frame.index,
            reused_frame_index=self.detected_frame.frame.index if self.is_propagated else None,
            pts_s=frame.pts_s,
            captured_at=frame.captured_at,
            captured_local=frame.local_time.isoformat() if frame.local_time else None,
            size_wh=detections.size_wh,
            windows=list(zip(*corners, (np.rint(windows[:, 2] * 1000.0) / 1000).tolist(), strict=True)),
            window_size_px=detections.window_size_px,
            cracks=cracks,
            crack_type=detections.crack_type if cracks else None,
            crack_type_score=None if type_score is None else round(type_score, 3),
            position=get_camera_position(frame.telemetry),
            quality=self.current_frame.quality,
            latency_ms=round(1000 * (time.monotonic() - frame.decoded_at), 1),
        )

    def build_outlined_cracks(self) -> list[FrameCrack]:
        return [
            replace(frame_crack, outline=self._build_outline(crack, frame_crack.bbox_xyxy))
            for crack, frame_crack in self.cracks.items()
        ]

    def has_crack_in_region(self, region: Region) -> bool:
        if not self.cracks:
            return False
        points = self.to_current_frame(convert_to_points(self.detected_frame.packed_cracks.samples_xy))
        left, top, right, bottom = np.ceil(np.multiply(region, self.current_frame.size_wh * 2)).astype(int).tolist()
        return bool(is_inside_box(points + (0.5 + 0.5j), (left, top, right, bottom)).any())

    def _build_outline(self, crack: Crack, box: Box) -> Outline:
        polygons = self._warp_outline(crack, box) if self.is_propagated else crack.outline
        return [polygon.tolist() for polygon in polygons]

    def _warp_outline(self, crack: Crack, box: Box) -> list[Ints]:
        """Warp the polygons, since warping the pixels would leave holes, and clip them to `box`."""
        vertices_xy = self._warp_vertices(crack.simplified_outline)
        clamped_xy = vertices_xy.clip(box[:2], np.subtract(box[2:], 1, dtype=np.int32))
        if np.abs(vertices_xy - clamped_xy).max() <= _MAX_CLAMP_PX:
            return _split_vertices(clamped_xy, crack.simplified_outline)
        # Clamping a polygon that leaves the frame would draw a line along the border.
        mask = rasterise_outline(_split_vertices(self._warp_vertices(crack.outline), crack.outline), box)
        return trace_polygons(mask, box[:2])

    def _warp_vertices(self, polygons: list[Ints]) -> Ints:
        return np.asarray(cv2.transform(np.concatenate(polygons)[None], self.to_current_frame.matrix)[0])

    def _warp_shapes(self) -> list[tuple[Box, int, list[Polyline]]]:
        """Return the box, area and centreline of each crack's visible part."""
        packed, matrix = self.detected_frame.packed_cracks, self.to_current_frame.matrix
        left, top, right, bottom = content_box = self.current_frame.content_box
        samples_xy = cv2.transform(packed.samples_xy[None], matrix)
        is_visible = cv2.inRange(samples_xy, (left, top), (right - 1, bottom - 1))[0] > 0
        # Boolean indexing is several times faster with each int32 pair viewed as one int64.
        visible_xy = samples_xy.view(np.int64).ravel()[is_visible].view(np.int32).reshape(-1, 2)
        visible_counts = np.add.reduceat(is_visible, packed.sample_offsets, dtype=np.int32)
        areas_px = visible_counts * packed.sample_areas_px * abs(self.to_current_frame.scale_rotation) ** 2
        ranges = pairwise(accumulate(visible_counts.tolist(), initial=0))
        rects = (cv2.boundingRect(visible_xy[start:end]) for start, end in ranges)
        boxes = [(x, y, x + width, y + height) for x, y, width, height in rects]
        vertices_xy = cv2.transform(packed.vertices_xy[None], matrix)[0]
        vertices_xy, offsets, line_indices = clip_polylines(vertices_xy, packed.vertex_line_indices, content_box)
        centrelines: list[list[Polyline]] = [[] for _ in boxes]
        polylines = split_polylines(vertices_xy, offsets.tolist())
        for crack_index, polyline in zip(packed.line_crack_indices[line_indices].tolist(), polylines, strict=True):
            centrelines[crack_index].append(polyline)
        return list(zip(boxes, np.rint(areas_px).astype(int).tolist(), centrelines, strict=True))

    def _warp_windows(self) -> Floats:
        """Snap each warped window to the window grid. Omit it if it, or its crack, has left the frame."""
        if not self.cracks:
            return np.empty((0, 3))
        detections = self.detected_frame.detections
        size, stride = detections.window_size_px, detections.window_stride_px
        column_count, row_count = (count_windows(length, size, stride) for length in detections.size_wh)
        centres = self.to_current_frame((detections.windows[:, :2] + size / 2) @ (1, 1j))
        columns, rows = (np.rint((values - size / 2) / stride).astype(int) for values in (centres.real, centres.imag))
        is_kept = (columns >= 0) & (columns < column_count) & (rows >= 0) & (rows < row_count)
        is_near_crack = np.zeros((row_count, column_count), bool)
        for left, top, right, bottom in (crack.bbox_xyxy for crack in self.cracks.values()):
            first_row, first_column = (max(value - size, 0) // stride for value in (top, left))
            is_near_crack[first_row : bottom // stride + 1, first_column : right // stride + 1] = True
        is_kept &= is_near_crack.take(rows * column_count + columns, mode="clip")
        scores = np.zeros(row_count * column_count)
        scores[(rows * column_count + columns)[is_kept]] = detections.windows[:, 2][is_kept]
        rows, columns = np.divmod(indices := np.flatnonzero(scores > 0), column_count)
        return np.array([stride * columns, stride * rows, scores[indices]]).T


def _split_vertices(vertices_xy: Ints, polygons: list[Ints]) -> list[Ints]:
    """Split `vertices_xy` into parts with the lengths of `polygons`."""
    return [vertices_xy[start:end] for start, end in pairwise(accumulate(map(len, polygons), initial=0))]
