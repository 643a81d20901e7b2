"""Turns a drawn centreline into views of a crack: one for each keyframe that is needed to show it."""

import uuid
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from streamer.arrays import Array, Mask
from streamer.detection.detections import trace_polygons
from streamer.errors import InputError
from streamer.events import Author, Box, CrackEvent
from streamer.exports.images import encode_jpeg
from streamer.inspection.evidence import Evidence
from streamer.inspection.geometry import Points, convert_to_points, convert_to_polylines, convert_to_xy, find_nearest
from streamer.inspection.georeference import compute_crack_position
from streamer.inspection.scale import PixelScale
from streamer.mapping.surface import Surface, SurfaceKeyframe
from streamer.results.shape_edits import DrawnView
from streamer.results.source_pass import SourcePass
from streamer.results.splitting import resample_polyline
from streamer.review.coordinates import build_anchor, convert_to_keyframe, distort_points, select_keyframes
from streamer.review.frame_crops import read_crop
from streamer.review.tracing import MAX_OFFSET_PX, TracedLine, trace_line
from streamer.store.reader import StoreReader

_SAMPLE_SPACING = 4
"""In surface units."""
_MIN_LENGTH, _MAX_LENGTH, _MAX_BRANCH_LENGTH = 8, 200_000, 30_000
_CROP_MARGIN_PX = 2 * MAX_OFFSET_PX + 64
_EVIDENCE_MARGIN_PX = 48
_MAX_CROP_PIXELS, _MAX_CROP_SIDE_PX = 150_000_000, 32_000
_JPEG_QUALITY = 92
_MIN_OUTLINE_WIDTH_PX = 3
_JUNCTION_RADIUS_PX = 20


@dataclass(frozen=True)
class CrackTracer:
    reader: StoreReader
    passes: Mapping[int, SourcePass]
    author: Author

    def trace_crack(
        self, surface: Surface, branches: Sequence[Points], excluded_pass_ids: Container[int] = ()
    ) -> Iterator[tuple[DrawnView, Evidence]]:
        """`branches` are in surface coordinates. The parts that no keyframe shows are omitted."""
        lengths = [np.abs(np.diff(branch)).sum() for branch in branches]
        if sum(lengths) > _MAX_LENGTH or max(lengths) > _MAX_BRANCH_LENGTH:
            raise InputError(f"a drawn line may be {_MAX_BRANCH_LENGTH:,} px long, and all together {_MAX_LENGTH:,} px")
        samples = [resample_polyline(branch, _SAMPLE_SPACING) for branch in branches]
        points, branch_indices = np.concatenate(samples), np.repeat(np.arange(len(samples)), list(map(len, samples)))
        keyframes, indices = select_keyframes(surface, points, excluded_pass_ids)
        is_run_end = (np.diff(indices) != 0) | (np.diff(branch_indices) != 0)
        runs = np.split(np.arange(len(points)), np.flatnonzero(is_run_end) + 1)
        runs = [run for run in runs if np.abs(np.diff(points[run])).sum() >= _MIN_LENGTH]
        for index, posed in enumerate(keyframes):
            own_runs = [points[run] for run in runs if indices[run[0]] == index]
            if lines := [distort_points(posed.keyframe, convert_to_keyframe(run, posed)) for run in own_runs]:
                yield self._trace_view(posed, lines)

    def _trace_view(self, posed: SurfaceKeyframe, lines: list[Points]) -> tuple[DrawnView, Evidence]:
        keyframe, source_pass = posed.keyframe, self.passes[posed.pass_id]
        left, top, right, bottom = box = _compute_box(np.concatenate(lines), _CROP_MARGIN_PX, keyframe.size_wh)
        if (right - left) * (bottom - top) > _MAX_CROP_PIXELS or max(right - left, bottom - top) > _MAX_CROP_SIDE_PX:
            raise InputError("the drawn crack spans too much of the image; draw it in parts, and merge those")
        crop, origin = read_crop(self.reader, source_pass, posed, box), complex(left, top)
        luma, is_blurred = cv2.cvtColor(crop.bgr, cv2.COLOR_BGR2GRAY), "blur" in keyframe.quality.problems
        traced_lines = [
            trace_line(luma, line - origin, max(keyframe.size_wh), reduction=crop.reduction, is_blurred=is_blurred)
            for line in lines
        ]
        mask, nodes = _draw_mask(traced_lines, luma.shape), np.concatenate([line.nodes for line in traced_lines])
        nodes["is_at_junction"] = _find_junctions(traced_lines)
        nodes["point"] = nodes["view_point"] = nodes["point"] + origin
        nodes["frame_index"], nodes["width_quality"] = keyframe.frame_index, keyframe.quality_score
        x, y, width, height = cv2.boundingRect(mask)
        corners = origin + np.array([complex(x, y), complex(x + width - 1, y + height - 1)])
        evidence_box = _compute_box(corners, _EVIDENCE_MARGIN_PX, keyframe.size_wh)
        x_start, y_start, x_end, y_end = np.subtract(evidence_box, (left, top) * 2).clip(0).tolist()
        jpeg = encode_jpeg(crop.bgr[y_start:y_end, x_start:x_end], _JPEG_QUALITY)
        outline = [polygon.tolist() for polygon in trace_polygons(mask, (left, top))]
        evidence = Evidence(str(uuid.uuid4()), evidence_box, outline, jpeg)
        centre, scale = complex(nodes["point"][len(nodes) // 2]), _get_scale(posed)
        crack = CrackEvent(
            source=source_pass.status.source,
            time=self.author.time,
            id=str(uuid.uuid4()),
            state="end",
            first_frame_index=keyframe.frame_index,
            last_frame_index=keyframe.frame_index,
            best_frame_index=keyframe.frame_index,
            first_pts_s=keyframe.pts_s,
            last_pts_s=keyframe.pts_s,
            best_pts_s=keyframe.pts_s,
            frames_seen=1,
            captured_at=keyframe.captured_at,
            captured_local=keyframe.captured_local,
            size_wh=keyframe.size_wh,
            bbox_xyxy=_compute_box(corners, 0, keyframe.size_wh),
            area_px=int(np.count_nonzero(mask)),
            centreline=convert_to_polylines([line.centreline_xy + np.array([left, top]) for line in traced_lines]),
            quality=keyframe.quality,
            evidence_id=evidence.id,
            score=1,
            crack_type=None,
            crack_type_score=None,
            position=compute_crack_position(keyframe.telemetry, scale, (centre.real, centre.imag), keyframe.size_wh),
            orientation_deg=0,
            length_px=round(float(nodes["length_px"].sum()), 2),
            length_uncertainty_px=0,
            drawn_by=self.author,
        )
        return DrawnView(build_anchor(posed), crack, nodes.tobytes()), evidence


def _compute_box(points: Points, margin_px: int, size_wh: tuple[int, int]) -> Box:
    x, y, width, height = cv2.boundingRect(convert_to_xy(points))
    box = x - margin_px, y - margin_px, x + width + margin_px, y + height + margin_px
    left, top, right, bottom = np.clip(box, 0, size_wh * 2).tolist()
    return left, top, right, bottom


def _draw_mask(lines: list[TracedLine], shape: tuple[int, ...]) -> Mask:
    """Draw each straight part of the lines with the width of the nearest node."""
    mask: Mask = np.zeros(shape, np.uint8)
    for line in lines:
        points = resample_polyline(convert_to_points(line.centreline_xy), _SAMPLE_SPACING)
        widths_px = np.fmax(line.nodes["width_px"], _MIN_OUTLINE_WIDTH_PX)[find_nearest(line.nodes["point"], points)[0]]
        points_xy = np.rint(convert_to_xy(points)).astype(int).tolist()
        for start_xy, end_xy, width_px in zip(points_xy, points_xy[1:], widths_px.tolist(), strict=False):
            cv2.line(mask, start_xy, end_xy, (255,), round(width_px) - 1)
    return mask


def _find_junctions(lines: list[TracedLine]) -> Array:
    """Return a mask of the nodes that are near another line, where a profile may cross both."""
    points = np.concatenate([line.nodes["point"] for line in lines])
    line_indices = np.repeat(np.arange(len(lines)), [len(line.nodes) for line in lines])
    distances_px = [
        find_nearest(points[line_indices != index], line.nodes["point"])[1] for index, line in enumerate(lines)
    ]
    return np.asarray(np.concatenate(distances_px) <= _JUNCTION_RADIUS_PX)


def _get_scale(posed: SurfaceKeyframe) -> PixelScale | None:
    keyframe = posed.keyframe
    if not (keyframe.mm_per_px and keyframe.scale_source):
        return None
    lens = keyframe.telemetry.lens if keyframe.telemetry else None
    return PixelScale(
        keyframe.mm_per_px, keyframe.scale_uncertainty or 0, keyframe.scale_source, keyframe.range_m, lens
    )
