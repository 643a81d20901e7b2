"""Trains the second stage's network, starting from an encoder that was pretrained on ImageNet."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from streamer.arrays import Gray
from streamer.detection.segmenter_network import SegmenterNetwork
from streamer.detection.windows import CELL_INSET_PX, STRIDE_PX
from streamer.training.losses import WindowLabels, compute_dice_loss, compute_window_loss
from streamer.training.pretrained import download_weights
from streamer.training.replay_buffer import SceneReplayBuffer
from streamer.training.scene_stream import SceneStream
from streamer.training.training_loop import (
    OptimiserConfig,
    create_autocast,
    create_muon_config,
    run_training_loop,
    select_device,
)

_HUB_MODEL = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
_BATCH_SIZE = 8
_NEW_SCENES_PER_BATCH = 5
_ENCODER_RATE_SCALE = 0.15
_BATCH_NORM_STEP_FRACTION = 0.6
"""In a batch this small, one high-contrast scene shifts the statistics, so the last steps use the running ones."""
_SECOND_CYCLE_FRACTION, _SECOND_CYCLE_RATE_SCALE = 0.35, 0.4
"""The learning rate decays to 0 twice. The mean of the two results has fewer false positives than the second."""
_INITIAL_LOGIT = -4.0
"""About the log odds of a crack pixel."""
_CELLS = slice(None), slice(CELL_INSET_PX, -CELL_INSET_PX), slice(CELL_INSET_PX, -CELL_INSET_PX)
"""The part of a batch of scenes that the windows' cells cover. Its sides are multiples of 32."""


def create_pretrained_segmenter() -> SegmenterNetwork:
    """Return a network with the pretrained encoder and a random decoder."""
    pretrained = load_file(download_weights(_HUB_MODEL, "--fine-tune and --segmenter-steps 0 need no download"))
    # A grey pixel has the same value in all three channels.
    pretrained["conv_stem.weight"] = pretrained["conv_stem.weight"].sum(dim=1, keepdim=True)
    state = {
        name.replace("conv_stem.", "stem.conv.").replace(".bn1.", ".bn.").replace("bn1.", "stem.bn."): tensor
        for name, tensor in pretrained.items()
    }
    network = SegmenterNetwork()
    for prefix, module in (("stem.", network.stem), ("blocks.", network.blocks)):
        module.load_state_dict({name: state[prefix + name] for name in module.state_dict()})
    nn.init.constant_(network.head.get_parameter("0.bias"), _INITIAL_LOGIT)
    return network


def train_segmenter(
    network: nn.Module,
    stream: SceneStream,
    rng: Generator,
    step_count: int,
    checkpoint_path: Path,
    learning_rate_scale: float = 1,
) -> None:
    device, replay_buffer = select_device(), SceneReplayBuffer(stream, rng, _BATCH_SIZE, _NEW_SCENES_PER_BATCH)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_batch_loss() -> Tensor:
        slots, *arrays = replay_buffer.sample_batch()
        images, targets, is_ignored, is_fully_labelled = (torch.from_numpy(array).to(device) for array in arrays)
        with create_autocast(device):
            logits = network(images[_CELLS].contiguous())
        logits = logits.float()
        # As in the detector, a window's logit is the highest in its cell.
        window_logits = functional.max_pool2d(logits, STRIDE_PX)
        labels = WindowLabels.from_pixels(targets, is_ignored, is_fully_labelled)
        replay_buffer.update_priorities(slots, labels.find_max_background_scores(window_logits).cpu().numpy())
        pixel_loss = _compute_pixel_loss(logits, targets[_CELLS] / 255, is_ignored[_CELLS], labels.is_fully_labelled)
        return pixel_loss + 0.4 * compute_window_loss(window_logits, labels)

    encoder, decoder = (
        nn.ModuleList(map(network.get_submodule, names)) for names in (("stem", "blocks"), ("decoder", "head"))
    )

    def create_config(cycle_step_count: int, rate_scale: float) -> OptimiserConfig:
        return create_muon_config({encoder: _ENCODER_RATE_SCALE * rate_scale, decoder: rate_scale}, cycle_step_count)

    second_step_count = int(_SECOND_CYCLE_FRACTION * step_count)
    config = create_config(step_count - second_step_count, learning_rate_scale)
    config = replace(config, batch_norm_step_count=math.ceil(_BATCH_NORM_STEP_FRACTION * config.step_count))
    run_training_loop(network, compute_batch_loss, config, checkpoint_path)
    if second_step_count:
        first_weights = [parameter.detach().clone() for parameter in network.parameters()]
        config = create_config(second_step_count, _SECOND_CYCLE_RATE_SCALE * learning_rate_scale)
        second_path = checkpoint_path.with_stem(f"{checkpoint_path.stem}-cycle-2")
        run_training_loop(network, compute_batch_loss, replace(config, batch_norm_step_count=0), second_path)
        for parameter, first_weight in zip(network.parameters(), first_weights, strict=True):
            parameter.detach().lerp_(first_weight, 0.5)
    network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def sample_calibration_inputs(stream: SceneStream) -> tuple[Gray]:
    return (np.stack([stream.pop_scene()[1] for _ in range(_BATCH_SIZE)])[_CELLS],)


def _compute_pixel_loss(logits: Tensor, targets: Tensor, is_ignored: Tensor, is_fully_labelled: Tensor) -> Tensor:
    # Down-weight cells that are over 30% crack, or the few wide cracks would dominate the hairlines.
    cell_weights = 0.3 / functional.avg_pool2d(targets, STRIDE_PX).clamp(min=0.3)
    weights = functional.interpolate(cell_weights[None], scale_factor=STRIDE_PX)[0] * (~is_ignored | (targets > 0))
    class_weights = torch.where(targets > 0, 1.5, torch.where(is_fully_labelled, 1.0, 0.6))
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, weights * class_weights)
    return 10 * cross_entropy + compute_dice_loss(logits.sigmoid() * weights, targets * weights)
