"""Generates two photos of one cracked surface, from different viewpoints and in different light, with known changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator

from streamer.arrays import Floats, Gray
from streamer.synthetic.camera import apply_motion_blur
from streamer.synthetic.cracks import CrackPath, generate_jagged_path, rasterise_cracks
from streamer.synthetic.noise import generate_noise_2d, sample_log_uniform

type CrackHistory = Literal["unchanged", "wider", "longer", "new", "repaired"]

_WIDTH_RANGE_PX, _WIDENING_RANGE_PX, _EXTENSION_RANGE_PX = (2, 10), (1, 4), (80, 300)
_MAX_ROTATION_DEG, _MAX_CORNER_OFFSET = 15, 0.06
_MAX_DEFOCUS_PX, _MAX_MOTION_BLUR_PX = 1.8, 6


@dataclass(frozen=True)
class ChangedCrack:
    history: CrackHistory
    before: CrackPath | None
    after: CrackPath | None
    widening_px: float = 0
    extension_px: float = 0


@dataclass(frozen=True)
class Visit:
    luma: Gray
    matrix: Floats
    """The homography from the surface to `luma`."""


def generate_visits(
    rng: Generator, texture: Gray, histories: Sequence[CrackHistory]
) -> tuple[Visit, Visit, list[ChangedCrack]]:
    """Draw one crack for each of `histories` on `texture`, in parallel rows, and photograph it before and after."""
    height, width = texture.shape
    cracks = [
        _generate_crack(rng, history, width, height * (0.12 + 0.76 * (index + 0.5) / len(histories)))
        for index, history in enumerate(histories)
    ]
    darkness = rng.uniform(0.55, 0.8) * np.exp(0.12 * generate_noise_2d(rng, (width, height), 20))
    before, after = (
        photograph_surface(rng, texture, rasterise_cracks(paths, (width, height))[0] * darkness)
        for paths in (
            [crack.before for crack in cracks if crack.before],
            [crack.after for crack in cracks if crack.after],
        )
    )
    return before, after, cracks


def photograph_surface(rng: Generator, texture: Gray, crack_darkness: Floats | float = 0) -> Visit:
    """Apply a random light direction, shading, viewpoint, blur, tone curve, noise and JPEG compression."""
    height, width = texture.shape
    scene = texture.astype(np.float32)
    scene *= rng.uniform(100, 160) / scene.mean()
    relief = cv2.GaussianBlur(np.log(scene + 8), (0, 0), 1.2)
    slope_x, slope_y = rng.uniform(-0.5, 0.5, 2).tolist()
    scene *= np.exp(slope_x * np.gradient(relief, axis=1) + slope_y * np.gradient(relief, axis=0))
    scene *= 1 - np.minimum(crack_darkness * rng.uniform(0.8, 1.2), 0.95)
    scene *= np.exp(rng.uniform(0.03, 0.2) * generate_noise_2d(rng, (width, height), 300))

    scale = sample_log_uniform(rng, 0.85, 1.2)
    size_wh = round(scale * width), round(scale * height)
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
    moved_corners = (corners + rng.uniform(-_MAX_CORNER_OFFSET, _MAX_CORNER_OFFSET, (4, 2))) * size_wh
    perspective = cv2.getPerspectiveTransform(
        (corners * (width, height)).astype(np.float32), moved_corners.astype(np.float32)
    )
    angle_deg = rng.uniform(-_MAX_ROTATION_DEG, _MAX_ROTATION_DEG)
    rotation = cv2.getRotationMatrix2D((size_wh[0] / 2, size_wh[1] / 2), angle_deg, 1)
    matrix = np.vstack([rotation, (0, 0, 1)]) @ perspective
    image = cv2.warpPerspective(scene, matrix, size_wh, flags=cv2.INTER_CUBIC, borderValue=(float(scene.mean()),))

    image = cv2.GaussianBlur(image, (0, 0), sample_log_uniform(rng, 0.5, _MAX_DEFOCUS_PX))
    if rng.random() < 0.3:
        image = apply_motion_blur(image, rng.uniform(2, _MAX_MOTION_BLUR_PX), rng.uniform(0, np.pi))
    image = 255 * np.clip(image / 255, 0, 1) ** sample_log_uniform(rng, 0.8, 1.25)
    image += rng.uniform(0.5, 3) * rng.standard_normal(image.shape, np.float32)
    quality = int(rng.integers(75, 96))
    _, jpeg = cv2.imencode(".jpg", np.clip(image, 0, 255).astype(np.uint8), (cv2.IMWRITE_JPEG_QUALITY, quality))
    return Visit(np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)), matrix)


def _generate_crack(rng: Generator, history: CrackHistory, surface_width_px: int, y: float) -> ChangedCrack:
    start_xy, end_xy = np.array([[0.15, 0.85], [0, 0]]).T * surface_width_px + (0, y) + rng.uniform(-25, 25, (2, 2))
    path = generate_jagged_path(
        rng, start_xy, end_xy, sample_log_uniform(rng, *_WIDTH_RANGE_PX), sample_log_uniform(rng, 0.06, 0.16)
    )
    point_count = len(path.points_xy)
    if history == "wider":
        widening_px, is_widened = rng.uniform(*_WIDENING_RANGE_PX), np.arange(point_count) / point_count
        widths_px = path.widths_px + widening_px * (is_widened < rng.uniform(0.3, 1))
        return ChangedCrack(history, path, CrackPath(path.points_xy, widths_px, path.normal), widening_px=widening_px)
    if history == "longer":
        # The length is measured along chords of about 6 px, since the finest zigzags are narrower than the crack.
        distances_px = np.cumsum(np.linalg.norm(np.diff(path.points_xy[::-4], axis=0), axis=1))
        chord_index = min(int(np.searchsorted(distances_px, rng.uniform(*_EXTENSION_RANGE_PX))), len(distances_px) // 2)
        end = point_count - 4 * (chord_index + 1)
        before = CrackPath(path.points_xy[:end], path.widths_px[:end], path.normal)
        return ChangedCrack(history, before, path, extension_px=float(distances_px[chord_index]))
    return ChangedCrack(history, None if history == "new" else path, None if history == "repaired" else path)
