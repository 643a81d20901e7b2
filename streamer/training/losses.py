"""The losses that both stages share. They compare a logit for each window with a scene's pixel labels."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from streamer.detection.windows import STRIDE_PX, WINDOW_PX


@dataclass(frozen=True)
class WindowLabels:
    """A window with a marginal overlap with a crack, or with ignored pixels, is neither crack nor background."""

    is_crack: Tensor
    is_background: Tensor
    is_fully_labelled: Tensor
    """For each scene, with the shape (count, 1, 1)."""

    @classmethod
    def from_pixels(cls, targets: Tensor, is_ignored: Tensor, is_fully_labelled: Tensor) -> Self:
        crack_counts, ignored_counts = (_count_per_block(mask) for mask in (targets > 0, is_ignored))
        central_counts = _count_central_pixels(crack_counts, 24)
        is_crack = (central_counts >= 16) | (_count_central_pixels(crack_counts, STRIDE_PX) > 0)
        is_background = (central_counts == 0) & (_count_central_pixels(ignored_counts, 24) == 0)
        return cls(is_crack, is_background, is_fully_labelled[:, None, None])

    def find_max_background_scores(self, logits: Tensor) -> Tensor:
        return (logits.detach().sigmoid() * self.is_background).amax((1, 2))


def compute_window_loss(logits: Tensor, labels: WindowLabels) -> Tensor:
    is_crack, is_background = labels.is_crack, labels.is_background
    weights = 1.5 * is_crack + torch.where(labels.is_fully_labelled, 1.0, 0.5) * is_background
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, is_crack.float(), weights)
    dice_loss = compute_dice_loss(logits.sigmoid() * (is_crack | is_background), is_crack.float())
    return (
        3 * cross_entropy + dice_loss + _compute_top_k_loss(logits, is_crack, is_background & labels.is_fully_labelled)
    )


def compute_dice_loss(scores: Tensor, targets: Tensor) -> Tensor:
    return 1 - (2 * (scores * targets).sum() + 1) / (scores.square().sum() + targets.square().sum() + 1)


def _compute_top_k_loss(logits: Tensor, is_crack: Tensor, is_negative: Tensor) -> Tensor:
    """The loss on each scene's 4 highest crack logits and 4 highest negative logits.

    The detector scores a crack by its highest-scoring windows, so these decide what is reported.
    """
    is_near_crack = functional.max_pool2d(is_crack.float(), 3, 1, 1) > 0
    top_negative_logits = logits.masked_fill(~is_negative | is_near_crack, -30).flatten(1).topk(4).values
    top_crack_logits = logits.masked_fill(~is_crack, -30).flatten(1).topk(4).values
    miss_losses = functional.softplus(-top_crack_logits) * (is_crack.sum((1, 2)) >= 12)[:, None]
    return 0.7 * functional.softplus(top_negative_logits).mean() + 0.5 * miss_losses.mean()


def _count_per_block(mask: Tensor) -> Tensor:
    """Return the number of set pixels in each block of 4×4 px."""
    return functional.avg_pool2d(mask.float(), 4, divisor_override=1)


def _count_central_pixels(block_counts: Tensor, size_px: int) -> Tensor:
    inset = (WINDOW_PX - size_px) // 8
    inner_counts = block_counts[:, inset:-inset, inset:-inset]
    return functional.avg_pool2d(inner_counts, size_px // 4, STRIDE_PX // 4, divisor_override=1)
