"""Generates training scenes: real cracks, real cracks composited onto other surfaces, synthetic cracks, and negatives.

A negative is a crack-free image. A crack's `coverage` is its opacity at each pixel, from 0 to 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from streamer.arrays import Floats, Gray, Mask
from streamer.synthetic.camera import apply_motion_blur, simulate_camera
from streamer.synthetic.cracks import generate_branching_crack, generate_mesh_cracks, rasterise_cracks
from streamer.synthetic.distractors import draw_grime, draw_grooves, draw_random_distractor, draw_sealant
from streamer.synthetic.ground_truth import GroundTruthCrack, draw_cracks
from streamer.synthetic.masonry import MasonryWall
from streamer.synthetic.noise import compute_unit_vector, sample_building_angle, sample_log_uniform
from streamer.synthetic.surfaces import composite_crack, generate_aggregate, generate_concrete
from streamer.training.patches import NegativeCrop, PatchSampler

_GRIME_PROBABILITY = 0.35
_HARSH_LIGHT_PROBABILITY = 0.2
_LIGHT_CRACK_PROBABILITY = 0.09


@dataclass(frozen=True)
class Scene:
    image: Gray
    target: Gray
    """The probability that each pixel is crack, scaled to 255."""
    is_fully_labelled: bool
    """Whether `target` contains every crack. The labels of real images often omit faint cracks."""
    ignored: Mask | None = None
    """The pixels whose label is unknown."""
    negative_crop: NegativeCrop | None = None
    """The source of the scene, if it is a newly sampled crop of a crack-free image."""


class SceneGenerator:
    def __init__(self, patches: PatchSampler) -> None:
        self._patches, self._size_px, self._size_wh = patches, patches.size_px, patches.size_wh

    def generate_scene(self, rng: Generator, hard_negative: NegativeCrop | None = None) -> Scene:
        """If the scene is a crop of a crack-free image, it shows `hard_negative` where that is given."""
        probabilities: dict[Callable[[Generator], Scene], float] = {
            self._generate_real_scene: 0.23,
            self._generate_composited_scene: 0.12,
            self._generate_synthetic_scene: 0.10,
            self._generate_constant_width_scene: 0.05,
            self._generate_grooved_scene: 0.05,
            self._generate_coarse_scene: 0.09,
            self._generate_masonry_scene: 0.06,
            self._generate_distractor_scene: 0.13,
            lambda rng: self._generate_negative_scene(rng, hard_negative): 0.17,
        }
        scene = list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))](rng)
        return _simulate_pan(rng, scene) if rng.random() < 0.08 else scene

    def _generate_real_scene(self, rng: Generator) -> Scene:
        crop, target, _, ignored = cv2.split(self._patches.sample_cracked_patch(rng))
        image = crop.astype(np.float32)
        if rng.random() < 0.2:
            image *= np.maximum(draw_random_distractor(rng, self._size_wh), 0.45)
        return Scene(self._photograph_surface(rng, image, 16), target, is_fully_labelled=False, ignored=ignored)

    def _generate_composited_scene(self, rng: Generator) -> Scene:
        """Composite a real crack onto another surface."""
        _, target, darkness, _ = cv2.split(self._patches.sample_cracked_patch(rng))
        if not target.any():
            return self._generate_distractor_scene(rng)
        coverage = np.minimum(darkness / np.float32(np.percentile(darkness[target > 0], 90) + 1), 1)
        width_px = 2 * float(cv2.distanceTransform(target, cv2.DIST_L2, 3)[target > 0].mean())
        return self._render_crack_scene(rng, self._patches.sample_surface(rng), coverage, target, width_px)

    def _generate_synthetic_scene(self, rng: Generator) -> Scene:
        size_px = self._size_px
        width_px = sample_log_uniform(rng, 0.8, 7) if rng.random() < 0.82 else sample_log_uniform(rng, 7, 70)
        if width_px < 7 and rng.random() < 0.25:
            bounds = -size_px // 2, -size_px // 2, 3 * size_px // 2, 3 * size_px // 2
            paths = generate_mesh_cracks(rng, bounds, rng.uniform(55, 150), width_px)
        else:
            paths = []
            for _ in range(2 if rng.random() < 0.25 else 1):
                # Cracks have the same angle distribution as joints, so the network cannot separate them by angle.
                endpoints_xy = self._sample_endpoints(rng, sample_building_angle(rng) + rng.normal(0, 0.1), width_px)
                paths += generate_branching_crack(rng, *endpoints_xy, width_px, (0.04 if width_px < 4 else 0.06, 0.3))
        coverage, target = rasterise_cracks(paths, self._size_wh)
        coverage = cv2.GaussianBlur(coverage, (0, 0), rng.uniform(0.3, 0.7 + min(width_px, 8) / 10))
        return self._render_crack_scene(rng, self._patches.sample_surface(rng), coverage, target, width_px)

    def _generate_constant_width_scene(self, rng: Generator) -> Scene:
        """Generate a crack with parallel edges, which differs from a cable only by its sharp bends."""
        width_px = sample_log_uniform(rng, 3, 60)
        centre = complex(*rng.uniform(0.1, 0.9, 2)) * self._size_px
        backward, forward = rng.uniform(0.3, 1.3, 2) * self._size_px * np.exp(1j * rng.uniform(0, np.pi))
        crack = GroundTruthCrack.from_endpoints(rng, centre - backward, centre + forward, width_px, depth=1)
        darkness = 255 - draw_cracks(np.full(self._size_wh, 255, np.uint8), [crack])
        coverage, target = darkness / np.float32(255), cv2.compare(darkness, np.array(127.0), cv2.CMP_GT)
        # Include brick and stone, or the network would learn that a heavily textured surface implies no crack.
        sample_surface = self._patches.sample_negative_patch if rng.random() < 0.4 else self._patches.sample_surface
        surface = sample_surface(rng)
        image = self._photograph_surface(rng, surface * (1 - rng.uniform(0.4, 0.9) * coverage), min(2 * width_px, 30))
        if rng.random() < 0.5 and _is_crack_visible(image, coverage, width_px):
            return Scene(image, target, is_fully_labelled=True)
        return self._render_crack_scene(rng, surface, coverage, target, width_px)

    def _generate_grooved_scene(self, rng: Generator) -> Scene:
        """Generate a grooved deck. Its crack often runs along the grooves, and is then only slightly less straight."""
        groove_angle = sample_building_angle(rng)
        surface = self._patches.sample_surface(rng)
        surface *= draw_grooves(rng, self._size_wh, groove_angle) ** rng.uniform(0.3, 0.8)
        if rng.random() < 0.25:
            return self._create_negative_scene(rng, surface)
        width_px = sample_log_uniform(rng, 1.2, 6)
        angle = groove_angle + rng.normal(0, 0.06 if rng.random() < 0.6 else 1.5)
        paths = generate_branching_crack(rng, *self._sample_endpoints(rng, angle, width_px), width_px, (0.04, 0.15))
        coverage, target = rasterise_cracks(paths[:1], self._size_wh)
        coverage = cv2.GaussianBlur(coverage, (0, 0), rng.uniform(0.5, 1.4))
        return self._render_crack_scene(rng, surface, coverage, target, width_px, distractor_probability=0.1)

    def _generate_coarse_scene(self, rng: Generator) -> Scene:
        """Generate exposed aggregate or asphalt in direct sun, where the gaps between stones are as dark as a crack."""
        surface = generate_concrete(rng, self._size_wh, 1) if rng.random() < 0.4 else self._patches.sample_surface(rng)
        if rng.random() < 0.4:
            surface *= generate_aggregate(rng, self._size_wh) / 130
        surface = _raise_contrast(surface, min(rng.uniform(0.18, 0.45) / _measure_texture_contrast(surface), 5))
        if rng.random() < 0.3:
            surface *= np.maximum(draw_sealant(rng, self._size_wh), 0.15)
        if rng.random() < 0.2:
            return Scene(simulate_camera(rng, surface, 3), np.zeros(self._size_wh, np.uint8), is_fully_labelled=True)
        width_px = sample_log_uniform(rng, 2.5, 12)
        paths = generate_branching_crack(
            rng, *self._sample_endpoints(rng, rng.uniform(0, np.pi), 0), width_px, (0.1, 0.3)
        )
        coverage, target = rasterise_cracks([path for path in paths if path.widths_px.mean() > 2], self._size_wh)
        coverage = cv2.GaussianBlur(coverage, (0, 0), rng.uniform(0.4, 1))
        image = simulate_camera(rng, composite_crack(rng, surface, coverage, rng.uniform(0.55, 0.97)), 3)
        if not _is_crack_visible(image, coverage, width_px):
            return self._generate_coarse_scene(rng)
        return Scene(image, target, is_fully_labelled=True)

    def _generate_masonry_scene(self, rng: Generator) -> Scene:
        wall = MasonryWall.generate(rng, self._size_wh)
        surface = wall.render_image(rng, self._patches.sample_surface(rng), self._patches.sample_surface(rng))
        if rng.random() < 0.3:
            return self._create_negative_scene(rng, surface)
        width_px = max(wall.joint_px * sample_log_uniform(rng, 0.15, 1.8), 1.5)
        if rng.random() < 0.75:
            paths = wall.generate_stepped_crack(rng, width_px)
        else:
            paths = generate_branching_crack(rng, *self._sample_endpoints(rng, rng.uniform(0, np.pi), 0), width_px)
        coverage, target = rasterise_cracks(paths, self._size_wh)
        coverage = cv2.GaussianBlur(coverage, (0, 0), rng.uniform(0.4, 1))
        image = simulate_camera(rng, composite_crack(rng, surface, coverage, rng.uniform(0.65, 0.98)), 3 + width_px / 2)
        return Scene(image, target, is_fully_labelled=True)

    def _generate_distractor_scene(self, rng: Generator) -> Scene:
        sample_surface = self._patches.sample_surface if rng.random() < 0.8 else self._patches.sample_negative_patch
        surface = sample_surface(rng)
        for _ in range(rng.choice(3, p=(0.05, 0.6, 0.35))):
            surface *= draw_random_distractor(rng, self._size_wh)
        return self._create_negative_scene(rng, surface)

    def _generate_negative_scene(self, rng: Generator, hard_negative: NegativeCrop | None) -> Scene:
        if not (crop := hard_negative or self._patches.sample_negative_crop(rng)):
            return self._generate_distractor_scene(rng)
        scene = self._create_negative_scene(rng, self._patches.extract_negative_patch(rng, crop))
        # A hard negative is never collected again, or unlabelled real cracks would come to dominate them.
        return scene if hard_negative else replace(scene, negative_crop=crop)

    def _create_negative_scene(self, rng: Generator, surface: Floats) -> Scene:
        image = self._photograph_surface(rng, surface, 20)
        return Scene(image, np.zeros(self._size_wh, np.uint8), is_fully_labelled=True)

    def _render_crack_scene(
        self,
        rng: Generator,
        surface: Floats,
        coverage: Floats,
        target: Gray,
        width_px: float,
        distractor_probability: float = 0.4,
    ) -> Scene:
        # The minimum depth grows with the surface's texture contrast and with the crack's width.
        texture_contrast = _measure_texture_contrast(surface)
        if rng.random() < distractor_probability:
            # Clamped, because a crack is invisible on black.
            surface *= np.maximum(draw_random_distractor(rng, self._size_wh), 0.35)
        min_depth = min(max((0.045 + 2.1 * texture_contrast) / min(width_px / 2.5, 1) ** 0.7, width_px / 40), 0.8)
        depth = sample_log_uniform(rng, min_depth, 0.95)
        max_blur_px = float(np.clip(2.5 * width_px * depth / min_depth, 2.5, 30))
        # Efflorescence fills a crack, and makes it lighter than its surface.
        is_light = width_px < 20 and rng.random() < _LIGHT_CRACK_PROBABILITY
        cracked_surface = composite_crack(rng, surface, coverage, -max(depth, 0.3) if is_light else depth)
        image = self._photograph_surface(rng, cracked_surface, max_blur_px)
        if not _is_crack_visible(~image if is_light else image, coverage, width_px):
            return self.generate_scene(rng)  # A target on an invisible crack would be label noise.
        return Scene(image, target, is_fully_labelled=True)

    def _photograph_surface(self, rng: Generator, surface: Floats, max_blur_px: float) -> Gray:
        if rng.random() < _GRIME_PROBABILITY:
            surface = surface * draw_grime(rng, self._size_wh)
        if rng.random() < _HARSH_LIGHT_PROBABILITY:
            surface = _raise_contrast(surface, rng.uniform(1.3, 2.6))
        return simulate_camera(rng, surface, max_blur_px)

    def _sample_endpoints(self, rng: Generator, angle: float, width_px: float) -> tuple[Floats, Floats]:
        centre_xy, direction = rng.uniform(0.05, 0.95, 2) * self._size_px, compute_unit_vector(angle)
        backward_px, forward_px = rng.uniform(0.2, 1.3, 2) * self._size_px + 4 * width_px
        return centre_xy - backward_px * direction, centre_xy + forward_px * direction


def _simulate_pan(rng: Generator, scene: Scene) -> Scene:
    """Add motion blur along the crack or the dominant lines, which straightens them as a fast pan does.

    Returns `scene` unchanged if the blur would erase its crack.
    """
    lines = cv2.GaussianBlur((scene.target if scene.target.any() else scene.image).astype(np.float32), (0, 0), 3)
    gradient_angle = np.angle(np.square(cv2.Sobel(lines, -1, 1, 0) + 1j * cv2.Sobel(lines, -1, 0, 1)).sum()) / 2
    length_px = sample_log_uniform(rng, 14, 70)
    angle = float(gradient_angle) + np.pi / 2 + rng.normal(0, 0.12)
    target = cv2.compare(apply_motion_blur(scene.target, length_px, angle), np.array(70.0), cv2.CMP_GT)
    noise = sample_log_uniform(rng, 0.2, 2) * rng.standard_normal(target.shape, np.float32)
    image = cv2.convertScaleAbs(apply_motion_blur(scene.image.astype(np.float32), length_px, angle) + noise)
    if not scene.target.any():
        return Scene(image, target, scene.is_fully_labelled, scene.ignored)
    is_target_retained = np.count_nonzero(target) > 0.6 * np.count_nonzero(scene.target)
    if is_target_retained and _is_crack_visible(image, target / 255, 12):
        return Scene(image, target, is_fully_labelled=False, ignored=scene.ignored)
    return scene


def _measure_texture_contrast(surface: Floats) -> float:
    """A crack may be fainter than the joints and grooves that it crosses, so this is a median, which ignores them."""
    band_pass = cv2.blur(surface, (2, 2)) - cv2.blur(surface, (13, 13))
    return max(float(1.6 * np.median(np.abs(band_pass[::3, ::3])) / (surface.mean() + 1)), 1e-3)


def _raise_contrast(surface: Floats, exponent: float) -> Floats:
    """Raise each pixel's ratio to the local mean to the power of `exponent`."""
    local_mean = cv2.blur(surface, (45, 45)).clip(min=0) + 1
    return np.asarray(np.minimum(local_mean * (surface.clip(min=0) / local_mean) ** exponent, 300))


def _is_crack_visible(image: Gray, coverage: Floats, width_px: float) -> bool:
    """Whether the crack's mean local contrast is at least the mean absolute local contrast of the whole image."""
    kernel_px = 13 + 2 * round(1.5 * width_px)
    contrast = cv2.boxFilter(image, cv2.CV_32F, (kernel_px, kernel_px)) - cv2.boxFilter(image, cv2.CV_32F, (2, 2))
    return float((contrast * coverage).sum()) >= float(np.abs(contrast).mean() * coverage.sum())
