"""Derives a crack type label from a segmentation mask, by a geometric rule."""

from dataclasses import dataclass

import cv2
import numpy as np
from skimage.morphology import skeletonize

from streamer.arrays import Mask
from streamer.events import CrackType

_MIN_CELL_AREA_PX = 200
_MIN_MESH_CELL_COUNT = 2
_BORDERLINE_MARGIN_DEG = 4
_TYPES_BY_SECTOR: tuple[CrackType, ...] = ("transverse", "left_oblique", "vertical", "right_oblique")
"""For sectors of 45°, the first of which is centred on the x axis."""


@dataclass(frozen=True)
class TypeLabel:
    crack_type: CrackType
    is_borderline: bool
    """Whether the orientation is within 4° of a sector boundary."""


def derive_type_label(mask: Mask) -> TypeLabel:
    """The type is `mesh` if the skeleton encloses two cells, and otherwise follows its dominant orientation."""
    skeleton = np.pad(skeletonize(mask > 0), 1)
    _, _, region_stats, _ = cv2.connectedComponentsWithStats((~skeleton).astype(np.uint8), connectivity=4)
    # Region 0 is the skeleton, and region 1 is the exterior.
    cell_count = np.count_nonzero(region_stats[2:, cv2.CC_STAT_AREA] >= _MIN_CELL_AREA_PX)
    if cell_count >= _MIN_MESH_CELL_COUNT:
        return TypeLabel("mesh", is_borderline=False)
    # The blur keeps small zigzags from contributing to the orientation.
    ridge = cv2.GaussianBlur(skeleton.astype(np.float32), (0, 0), max(mask.shape) / 64)
    gradient_x, gradient_y = cv2.Sobel(ridge, -1, 1, 0).ravel(), cv2.Sobel(ridge, -1, 0, 1).ravel()
    xx, yy, xy = float(gradient_x @ gradient_x), float(gradient_y @ gradient_y), float(gradient_x @ gradient_y)
    # Clockwise from the x axis, since y points down.
    angle_deg = float(np.degrees(np.arctan2(-2 * xy, yy - xx)) / 2 % 180)
    is_borderline = abs(angle_deg % 45 - 22.5) < _BORDERLINE_MARGIN_DEG
    return TypeLabel(_TYPES_BY_SECTOR[round(angle_deg / 45) % 4], is_borderline)
