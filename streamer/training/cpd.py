"""Trains the crack detector (CPD).

Its window and outline networks are trained jointly, so that the context vector encodes the crack's position.
"""

from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from streamer.arrays import Floats, Gray
from streamer.detection.windows import CELL_INSET_PX, STRIDE_PX, WINDOW_PX
from streamer.training.losses import WindowLabels, compute_dice_loss, compute_window_loss
from streamer.training.replay_buffer import SceneReplayBuffer
from streamer.training.scene_stream import SceneStream
from streamer.training.training_loop import create_autocast, create_muon_config, run_training_loop, select_device

_BATCH_SIZE = 16
_NEW_SCENES_PER_BATCH = 5


def train_cpd(
    window_network: nn.Module,
    outline_network: nn.Module,
    stream: SceneStream,
    rng: Generator,
    step_count: int,
    checkpoint_path: Path,
    learning_rate_scale: float = 1,
) -> None:
    device, replay_buffer = select_device(), SceneReplayBuffer(stream, rng, _BATCH_SIZE, _NEW_SCENES_PER_BATCH)
    networks = nn.ModuleList([window_network, outline_network])
    networks.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_batch_loss() -> Tensor:
        slots, *arrays = replay_buffer.sample_batch()
        images, targets, is_ignored, is_fully_labelled = (torch.from_numpy(array).to(device) for array in arrays)
        with create_autocast(device):
            logits, context = window_network(images)
        logits = logits.float()
        cell_targets = _extract_patches(
            targets[:, CELL_INSET_PX:-CELL_INSET_PX, CELL_INSET_PX:-CELL_INSET_PX], STRIDE_PX
        )
        labels = WindowLabels.from_pixels(targets, is_ignored, is_fully_labelled)
        replay_buffer.update_priorities(slots, labels.find_max_background_scores(logits).cpu().numpy())
        # At inference, the outline network receives only the window network's positives, including false ones.
        is_selected = labels.is_crack | (
            labels.is_background & (logits.detach() > -1) & (torch.rand_like(logits) < 0.5)
        )
        is_selected[:, 0, 0] = True
        # No autocast here: bfloat16 convolutions are recompiled for each batch size.
        pixel_logits = outline_network(_extract_patches(images, WINDOW_PX)[is_selected], context[is_selected])
        return compute_window_loss(logits, labels) + _compute_outline_loss(
            pixel_logits, cell_targets[is_selected] / 255
        )

    config = create_muon_config({networks: learning_rate_scale}, step_count)
    run_training_loop(networks, compute_batch_loss, config, checkpoint_path)
    networks.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def sample_calibration_inputs(
    window_network: nn.Module, stream: SceneStream
) -> tuple[tuple[Gray], tuple[Gray, Floats]]:
    """Return a batch for the window network, and its top 15% of windows as a batch for the outline network."""
    images = torch.from_numpy(np.stack([stream.pop_scene()[1] for _ in range(_BATCH_SIZE)]))
    with torch.no_grad():
        logits, context = window_network.eval()(images)
    is_selected = logits >= logits.quantile(0.85)
    return (images.numpy(),), (_extract_patches(images, WINDOW_PX)[is_selected].numpy(), context[is_selected].numpy())


def _extract_patches(images: Tensor, size_px: int) -> Tensor:
    return images.unfold(1, size_px, STRIDE_PX).unfold(2, size_px, STRIDE_PX)


def _compute_outline_loss(logits: Tensor, targets: Tensor) -> Tensor:
    # Down-weight cells that are over 25% crack, or the few wide cracks would dominate the hairlines.
    weights = (0.25 / targets.mean((1, 2), keepdim=True).clamp(min=0.25)).expand_as(targets)
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, weights)
    return 2 * cross_entropy + compute_dice_loss(logits.sigmoid() * weights, targets * weights)
