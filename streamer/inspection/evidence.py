"""The evidence for a finding: an unannotated crop of its best view, and the outline to overlay on it."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import cv2
import numpy as np

from streamer.arrays import Ints, Mask
from streamer.detection.detections import Crack, trace_polygons
from streamer.events import Box, Outline
from streamer.inspection.geometry import Points, convert_to_points
from streamer.sources.source import MAX_PHOTO_PIXELS, Frame

_MARGIN_PX = 48
_JPEG_QUALITY = 92
_MAX_TILED_SIDE_PX = 2048


@dataclass(frozen=True)
class Evidence:
    id: str
    bbox_xyxy: Box
    """The crop's box, in frame pixels."""
    outline: Outline
    """In frame pixels."""
    jpeg: bytes
    neighbours: dict[str, Outline] = field(default_factory=dict)
    """The outlines of the other tracks in the crop, by id. `StoreReader.read_evidence_outlines` reads them."""

    @classmethod
    def from_frame(cls, frame: Frame, cracks: list[Crack], find_focus: Callable[[], Points]) -> "Evidence":
        """In a frame above `MAX_PHOTO_PIXELS`, the crop is limited, and centred on a point from `find_focus`."""
        width, height = frame.buffer.size_wh
        padded_box = np.add(compute_union_bbox(cracks), np.repeat([-_MARGIN_PX, _MARGIN_PX], 2))
        box = tuple(np.clip(padded_box, 0, (width, height) * 2).tolist())
        polygons = [polygon for crack in cracks for polygon in crack.outline]
        if width * height > MAX_PHOTO_PIXELS and max(box[2] - box[0], box[3] - box[1]) > _MAX_TILED_SIDE_PX:
            box = _select_crop(box, points if len(points := find_focus()) else convert_to_points(cracks[0].pixels_xy))
            polygons = trace_polygons(rasterise_outline(polygons, box), box[:2])
        _, jpeg = cv2.imencode(".jpg", frame.buffer.read_bgr(box), (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))
        return cls(str(uuid.uuid4()), box, [polygon.tolist() for polygon in polygons], jpeg.tobytes())

    def clip_box(self, box: Box) -> Box:
        """Return the part of `box` that is inside the crop."""
        left, top, right, bottom = np.clip(box, self.bbox_xyxy[:2] * 2, self.bbox_xyxy[2:] * 2).tolist()
        return left, top, right, bottom


def _select_crop(box: Box, points: Points) -> Box:
    """Return the largest allowed crop of `box` around the most central of `points`."""
    centre = points[np.abs(points - points.mean()).argmin()]
    start_xy, end_xy = np.reshape(box, (2, 2))
    size_wh = np.minimum(end_xy - start_xy, _MAX_TILED_SIDE_PX)
    start_xy = np.clip(np.array([centre.real, centre.imag], int) - size_wh // 2, start_xy, end_xy - size_wh)
    left, top, right, bottom = np.append(start_xy, start_xy + size_wh).tolist()
    return left, top, right, bottom


def compute_union_bbox(cracks: list[Crack]) -> Box:
    lefts, tops, rights, bottoms = zip(*(crack.bbox_xyxy for crack in cracks), strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def rasterise_outline(outline: Outline | list[Ints], box: Box) -> Mask:
    """Return the mask of the pixels inside `outline`, cropped to `box`. Both are in frame pixels."""
    left, top, right, bottom = box
    mask = np.zeros((bottom - top, right - left), np.uint8)
    return cv2.fillPoly(mask, [np.array(polygon, np.int32) for polygon in outline], (255,), offset=(-left, -top))
