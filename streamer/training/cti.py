"""Trains the crack type classifier (CTI) to predict the type of a whole crack from an incomplete, noisy centreline."""

from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from streamer.arrays import Gray, Ints, Mask
from streamer.detection import postprocessing
from streamer.detection.models import CtiManifest
from streamer.events import CRACK_TYPES
from streamer.synthetic.cracks import (
    generate_branching_crack,
    generate_jagged_path,
    generate_mesh_cracks,
    rasterise_cracks,
)
from streamer.synthetic.noise import compute_unit_vector, generate_noise_2d, sample_log_uniform
from streamer.training.crack_types import derive_type_label
from streamer.training.patches import PatchSampler
from streamer.training.training_loop import create_muon_config, run_training_loop

_BATCH_SIZE = 64
_NEW_SKETCHES_PER_STEP = 4
_LABEL_AFTER_FLIP = np.array(
    [CRACK_TYPES.index(name) for name in ("transverse", "vertical", "right_oblique", "left_oblique", "mesh")]
)
_LABEL_AFTER_TRANSPOSE = np.array(
    [CRACK_TYPES.index(name) for name in ("vertical", "transverse", "left_oblique", "right_oblique", "mesh")]
)


def train_cti(
    network: nn.Module, patches: PatchSampler, rng: Generator, step_count: int, checkpoint_path: Path
) -> None:
    sketches: list[Gray] = []
    labels: list[int] = []

    def add_sketches(count: int) -> None:
        target_count = len(sketches) + count
        while len(sketches) < target_count:
            mask = patches.sample_real_mask(rng) if rng.random() < 0.4 else _generate_synthetic_mask(rng)
            if (sketch := _simulate_detected_sketch(rng, mask)) is not None:
                sketches.append(sketch)
                labels.append(CRACK_TYPES.index(derive_type_label(mask).crack_type))

    def compute_batch_loss() -> Tensor:
        add_sketches(_NEW_SKETCHES_PER_STEP if sketches else _BATCH_SIZE)
        indices = rng.integers(len(sketches), size=_BATCH_SIZE)
        batch_sketches = np.stack([sketches[index] for index in indices])
        batch_labels = np.array([labels[index] for index in indices])
        _augment_in_place(rng, batch_sketches, batch_labels)
        logits = network(torch.from_numpy(batch_sketches))
        return functional.cross_entropy(logits, torch.from_numpy(batch_labels))

    run_training_loop(network, compute_batch_loss, create_muon_config({network: 1}, step_count), checkpoint_path)


def _generate_synthetic_mask(rng: Generator) -> Mask:
    size_wh = np.rint(rng.uniform(160, 320, 2))
    width, height = int(size_wh[0]), int(size_wh[1])
    if rng.random() < 0.2:
        paths = generate_mesh_cracks(rng, (-width, -height, 2 * width, 2 * height), rng.uniform(40, 130), 2)
    else:
        paths = []
        dominant_angle = rng.uniform(0, np.pi)
        for _ in range(rng.choice((1, 1, 1, 2, 2, 3, 4))):
            centre_xy = rng.uniform(0.1, 0.9, 2) * size_wh
            extent_xy = compute_unit_vector(dominant_angle + rng.normal(0, rng.choice((0.15, 1)))) * size_wh.max()
            start_xy = centre_xy - rng.uniform(0.1, 1) * extent_xy
            end_xy = centre_xy + rng.uniform(0.1, 1) * extent_xy
            paths += generate_branching_crack(rng, start_xy, end_xy, 2)
    return rasterise_cracks(paths, (width, height))[1]


def _simulate_detected_sketch(rng: Generator, mask: Mask) -> Gray | None:
    """Return the sketch of `mask` with random gaps and an occasional false segment, or None if under 200 px remain."""
    size_wh = mask.shape[1], mask.shape[0]
    is_detected = (mask > 0) & (generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 10, 60)) < rng.uniform(0.8, 3))
    if np.count_nonzero(is_detected) < 200:
        return None
    if rng.random() < 0.2:
        start_xy = rng.uniform((0, 0), size_wh)
        end_xy = start_xy + compute_unit_vector(rng.uniform(0, 2 * np.pi)) * rng.uniform(15, 40)
        false_segment = generate_jagged_path(rng, start_xy, end_xy, 2, 0.15)
        is_detected |= rasterise_cracks([false_segment], size_wh)[1] > 0
    (centreline,) = postprocessing.extract_centrelines([cv2.findNonZero(is_detected.astype(np.uint8)).reshape(-1, 2)])
    return postprocessing.draw_sketch(centreline, CtiManifest().roi_size_px)


def _augment_in_place(rng: Generator, sketches: Gray, labels: Ints) -> None:
    """Randomly flip and transpose each sketch, and update its label to match."""
    for transform, label_map in (
        (np.fliplr, _LABEL_AFTER_FLIP),
        (np.flipud, _LABEL_AFTER_FLIP),
        (np.transpose, _LABEL_AFTER_TRANSPOSE),
    ):
        for index in np.flatnonzero(rng.random(len(labels)) < 0.5):
            sketches[index] = transform(sketches[index]).copy()
            labels[index] = label_map[labels[index]]
