"""Generates surface textures, and composites cracks onto any surface. Images are float32, from 0 to 255."""

import cv2
import numpy as np
from numpy.random import Generator

from streamer.arrays import Floats
from streamer.synthetic.noise import generate_fractal_noise, generate_noise_2d, sample_log_uniform


def generate_concrete(rng: Generator, size_wh: tuple[int, int], roughness: float) -> Floats:
    """Return concrete that ranges from a smooth wall at `roughness` 0 to coarse exposed aggregate at 1."""
    grain_px = sample_log_uniform(rng, 1.5, 3 + 6 * roughness)
    grain = generate_fractal_noise(rng, size_wh, grain_px, rng.uniform(0.3, 0.9))
    log_gain = (0.015 + 0.22 * roughness**2) * grain + rng.uniform(0.01, 0.07) * generate_fractal_noise(
        rng, size_wh, 120
    )
    for sign in (1, -1):  # Bright stones, then dark pores.
        spots = generate_noise_2d(rng, size_wh, grain_px * rng.uniform(1, 2)) - rng.uniform(1.9, 2.8) + 1.6 * roughness
        log_gain += sign * rng.uniform(0, 0.25 + 0.6 * roughness) * np.clip(2.5 * spots, 0, 1)
    if rng.random() < 0.5:  # Shading of the relief by grazing light.
        log_gain += 0.25 * roughness * (grain - np.roll(grain, rng.integers(-2, 3, 2), (0, 1)))
    return np.asarray(np.minimum(rng.uniform(90, 190) * np.exp(log_gain), 255), np.float32)


def generate_aggregate(rng: Generator, size_wh: tuple[int, int]) -> Floats:
    """Return packed stones of random brightness, with dark gaps between them."""
    stone_px = sample_log_uniform(rng, 3, 12)
    # Each pixel belongs to the stone whose seed is nearest.
    seeds = (rng.random(size_wh[::-1], np.float32) > stone_px**-2).astype(np.uint8)
    seed_distances, stone_labels = cv2.distanceTransformWithLabels(
        seeds, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    log_gain = (
        rng.uniform(0.1, 0.35)
        * rng.standard_normal(int(stone_labels.max()) + 1, np.float32)[stone_labels.astype(np.intp)]
    )
    log_gain -= rng.uniform(0.3, 2.5) * np.minimum(seed_distances / stone_px, 0.9) ** 2
    log_gain += rng.uniform(0, 0.7) * (log_gain - np.roll(log_gain, rng.integers(-2, 3, 2), (0, 1)))
    image = cv2.GaussianBlur(np.exp(log_gain), (0, 0), rng.uniform(0.5, 1))
    return np.asarray(np.minimum(image * (rng.uniform(90, 170) / image.mean()), 255), np.float32)


def generate_porous_surface(rng: Generator, size_wh: tuple[int, int]) -> Floats:
    """Return weathered cement paste with dense pores that are as dark as cracks."""
    pore_px = sample_log_uniform(rng, 1.8, 4.5)
    pits = generate_noise_2d(rng, size_wh, pore_px, aspect_ratio=rng.uniform(1, 1.6)) - rng.uniform(0.2, 1.2)
    pits += rng.uniform(0, 0.4) * generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 8, 100))
    return generate_concrete(rng, size_wh, rng.uniform(0, 0.4)) * np.exp(
        -rng.uniform(0.2, 0.7) * np.clip(1.5 * pits, 0, 1)
    )


def composite_crack(rng: Generator, surface: Floats, coverage: Floats, depth: float) -> Floats:
    """Darken `surface` in proportion to `coverage`, by up to `depth`, and add weathering at the edges.

    `depth` is at most 1. A negative value lightens the surface.
    """
    size_wh = surface.shape[1], surface.shape[0]
    # Dust fills a crack unevenly, so its contrast varies along its length.
    fill_noise = generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 3, 12)) + generate_noise_2d(rng, size_wh, 50)
    if rng.random() < 0.35:  # The crack passes around bright stones, so it is visible only between them.
        relief = cv2.blur(surface, (2, 2)) / (cv2.blur(surface, (15, 15)) + 1) - 1
        coverage = coverage * np.clip(1 - rng.uniform(1.5, 5) * relief, 0.1, 1.2)
    darkness = np.minimum(depth * coverage * np.exp(rng.uniform(0.03, 0.3) * fill_noise), 0.97)
    gain = 1 - darkness
    if rng.random() < 0.4:  # A highlight on one edge.
        lit_edge = np.maximum(np.roll(coverage, rng.integers(-3, 4, 2), (0, 1)) - coverage, 0)
        gain += rng.uniform(0.1, 0.5) * depth * lit_edge * np.maximum(1 + fill_noise, 0)
    if rng.random() < 0.4:  # A halo of dirt or efflorescence.
        halo = cv2.GaussianBlur(coverage, (0, 0), rng.uniform(2, 6))
        gain *= 1 + rng.uniform(-0.3, 0.15) * depth * halo / max(float(halo.max()), 0.05)
    smoothing_weights = coverage * np.float32(rng.uniform(0.3, 0.9))
    smoothed = surface + smoothing_weights * (cv2.blur(surface, (9, 9)) - surface)
    return np.asarray(smoothed * gain, np.float32)
