"""Draws cracks and their labels on BGR images."""

from collections.abc import Sequence

import cv2
import numpy as np

from streamer.arrays import Array, Ints

_OUTLINE_BGR, _TEXT_BGR, _BACKGROUND_BGR = (40, 40, 255), (255, 255, 255), (30, 30, 30)
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_outline(image: Array, outline: Sequence[Ints]) -> None:
    thickness_px = max(max(image.shape) // 1500, 1)
    cv2.polylines(image, [polygon.astype(np.int32) for polygon in outline], True, _OUTLINE_BGR, thickness_px)


def draw_label(image: Array, label: str, anchor_xy: Sequence[float] | None = None) -> None:
    """Draw below and to the right of `anchor_xy`, or else in the top left corner, moved and wrapped to fit `image`."""
    font_scale = max(max(image.shape) / 2000, 0.4)
    (width, height), _ = cv2.getTextSize(label, _FONT, font_scale, 1)
    margin = height // 3 + 1
    lines = [label] if width + 2 * margin <= image.shape[1] else label.split(", ")
    width = max(cv2.getTextSize(line, _FONT, font_scale, 1)[0][0] for line in lines)
    box_wh = np.array([width + 2 * margin, len(lines) * (height + margin) + margin])
    corner_xy = (0, 0) if anchor_xy is None else np.add(anchor_xy, 2 * height)
    x, y = np.minimum(corner_xy, image.shape[1::-1] - box_wh).clip(0).astype(int).tolist()
    cv2.rectangle(image, (x, y, *box_wh.tolist()), _BACKGROUND_BGR, cv2.FILLED)
    for number, line in enumerate(lines, 1):
        baseline_xy = x + margin, y + number * (height + margin)
        cv2.putText(image, line, baseline_xy, _FONT, font_scale, _TEXT_BGR, 1, cv2.LINE_AA)
