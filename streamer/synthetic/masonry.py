"""Generates brick and block walls, and the stepped cracks that follow their mortar joints."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import cv2
import numpy as np
from numpy.random import Generator

from streamer.arrays import Floats
from streamer.synthetic.cracks import CrackPath, generate_jagged_path
from streamer.synthetic.noise import compute_unit_vector, generate_fractal_noise, generate_noise_2d, sample_log_uniform

_GAIN_TABLE_SIZE = 16


@dataclass(frozen=True)
class MasonryWall:
    """A running bond. Wall coordinates (u, v) are in pixels, along and across the courses, from the image's centre."""

    size_wh: tuple[int, int]
    axes: Floats
    """The matrix that converts wall coordinates to image offsets."""
    origin_uv: Floats
    """The corner of the brick in course 0 and column 0."""
    course_px: float
    brick_length_px: float
    joint_px: float

    @classmethod
    def generate(cls, rng: Generator, size_wh: tuple[int, int]) -> Self:
        course_px = sample_log_uniform(rng, 20, 150)
        angle = rng.normal(0, 0.04 if rng.random() < 0.7 else 0.3)
        axes = np.column_stack([compute_unit_vector(angle), compute_unit_vector(np.pi / 2 + rng.normal(0, 0.05))])
        origin_uv = rng.uniform(-0.3, 0.3, 2) * size_wh
        joint_px = course_px * rng.uniform(0.07, 0.24)
        return cls(size_wh, axes, origin_uv, course_px, course_px * rng.uniform(1.8, 3.6), joint_px)

    def render_image(self, rng: Generator, brick_texture: Floats, mortar_texture: Floats) -> Floats:
        """Return the wall, from 0 to 255. Only the relative contrast of each texture is used."""
        courses, columns, edge_distances_px = self._locate_pixels()
        edge_noise = generate_fractal_noise(rng, self.size_wh, self.course_px * rng.uniform(0.1, 0.6), 0.6)
        edge_distances_px += self.joint_px * rng.uniform(0.02, 0.22) * edge_noise
        is_mortar = np.clip(self.joint_px / 2 - edge_distances_px + 0.5, 0, 1)
        is_painted = rng.random() < 0.3
        brick_level = rng.uniform(130, 225) if is_painted else rng.uniform(55, 175)
        mortar_level = brick_level * rng.uniform(0.7, 1) if is_painted else rng.uniform(0.55 * brick_level, 215)
        brick_gains = np.exp(rng.normal(0, rng.uniform(0, 0.05 if is_painted else 0.25), (_GAIN_TABLE_SIZE,) * 2))
        bricks = brick_level * brick_gains[courses % _GAIN_TABLE_SIZE, columns % _GAIN_TABLE_SIZE].astype(np.float32)
        image = (1 - is_mortar) * bricks * brick_texture / float(brick_texture.mean())
        image += is_mortar * mortar_level * mortar_texture / float(mortar_texture.mean())
        if rng.random() < 0.7:  # Each recessed joint has a shadow along one side, of uneven depth.
            shift_yx = np.rint(self.joint_px * rng.uniform((0.1, -0.3), (0.7, 0.3))).astype(int)
            shift_yx[0] += 1
            shadow = is_mortar * (1 - np.roll(is_mortar, shift_yx, (0, 1)))
            shadow *= np.clip(1 + rng.uniform(0, 0.8) * generate_noise_2d(rng, self.size_wh, self.course_px), 0, 1.6)
            soft_shadow = cv2.GaussianBlur(shadow, (0, 0), 0.4 + self.joint_px * rng.uniform(0, 0.15))
            image *= np.exp(-rng.uniform(0.1, 0.9) * soft_shadow)
        return np.asarray(np.minimum(image, 255), np.float32)

    def generate_stepped_crack(self, rng: Generator, width_px: float) -> list[CrackPath]:
        """Return a crack that crosses each course at a head joint or through a brick, and follows the bed joints."""
        course_count = int(max(self.size_wh) / self.course_px) + 1
        step_signs = rng.choice((-1, 1), 2 * course_count, p=rng.permutation((0.15, 0.85)))
        step_lengths = np.where(rng.random(2 * course_count) < 0.15, 3, 1)
        half_bricks = np.cumsum(step_signs * step_lengths)
        half_bricks -= half_bricks[course_count]
        if rng.random() < 0.2:  # A vertical crack, which passes through the brick in every second course.
            half_bricks[:] = 0
        courses = np.repeat(np.arange(-course_count, course_count + 1), 2)[1:-1]
        corners_uv = np.column_stack([np.repeat(half_bricks, 2) * self.brick_length_px / 2, courses * self.course_px])
        corners_uv += self.joint_px * rng.uniform(-0.45, 0.45, corners_uv.shape)
        corners_xy = (corners_uv + self.origin_uv) @ self.axes.T + np.divide(self.size_wh, 2)
        roughness, bed_joint_opening = sample_log_uniform(rng, 0.01, 0.12), sample_log_uniform(rng, 0.3, 1.2)
        paths = []
        for index, (start_xy, end_xy) in enumerate(pairwise(corners_xy)):
            is_in_image = (np.maximum(start_xy, end_xy) > 0) & (np.minimum(start_xy, end_xy) < self.size_wh)
            if is_in_image.all() and (length_px := float(np.linalg.norm(end_xy - start_xy))) > self.joint_px:
                segment_width_px = max(width_px * (bed_joint_opening if index % 2 else 1), 1)
                overlap_xy = (end_xy - start_xy) / length_px * 0.3 * width_px  # Closes the gap at each corner.
                ends_xy = start_xy - overlap_xy, end_xy + overlap_xy
                paths.append(generate_jagged_path(rng, *ends_xy, segment_width_px, roughness))
        return paths

    def _locate_pixels(self) -> tuple[Floats, Floats, Floats]:
        """Return each pixel's course, its column, and its distance from the centre of the nearest joint."""
        offsets_xy = np.indices(self.size_wh[::-1])[::-1] - np.divide(self.size_wh, 2)[:, None, None]
        u, v = (np.tensordot(np.linalg.inv(self.axes), offsets_xy, 1) - self.origin_uv[:, None, None]).astype(
            np.float32
        )
        courses = np.floor(v / self.course_px)
        u += courses % 2 * self.brick_length_px / 2
        columns = np.floor(u / self.brick_length_px)
        bed_distances = self.course_px / 2 - np.abs(v - (courses + 0.5) * self.course_px)
        head_distances = self.brick_length_px / 2 - np.abs(u - (columns + 0.5) * self.brick_length_px)
        return courses.astype(int), columns.astype(int), np.minimum(bed_distances, head_distances)
