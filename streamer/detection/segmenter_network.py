"""The second stage's network as a torch module: a U-Net whose encoder is MobileNetV4-Conv-Small.

The encoder's attribute names are those of the pretrained checkpoint that training starts from.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

_PIXEL_CENTRE, _PIXEL_SCALE = 128, 1 / 32
_OUTPUT_STRIDE = 4


def _build_conv_layer(
    in_channels: int, out_channels: int, kernel_size: int, *, stride: int = 1, groups: int = 1, has_relu: bool = True
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    batch_norm = nn.BatchNorm2d(out_channels, momentum=0.02)
    activation = nn.ReLU(inplace=True) if has_relu else nn.Identity()
    return nn.Sequential(OrderedDict(conv=convolution, bn=batch_norm, activation=activation))


class InvertedBottleneck(nn.Module):
    """Pointwise expansion and projection, with optional depthwise convolutions before and between them."""

    def __init__(
        self, in_channels: int, out_channels: int, expansion: int, start_kernel: int, mid_kernel: int, stride: int = 1
    ) -> None:
        """A kernel size of 0 omits that depthwise convolution."""
        super().__init__()
        mid_channels = expansion * in_channels
        self._is_residual = stride == 1
        self.dw_start: nn.Module = nn.Identity()
        self.dw_mid: nn.Module = nn.Identity()
        if start_kernel:
            self.dw_start = _build_conv_layer(
                in_channels, in_channels, start_kernel, groups=in_channels, has_relu=False
            )
        if mid_kernel:
            self.dw_mid = _build_conv_layer(mid_channels, mid_channels, mid_kernel, stride=stride, groups=mid_channels)
        self.pw_exp = _build_conv_layer(in_channels, mid_channels, 1)
        self.pw_proj = _build_conv_layer(mid_channels, out_channels, 1, has_relu=False)

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.pw_proj(self.dw_mid(self.pw_exp(self.dw_start(features))))
        return features + output if self._is_residual else output


class DecoderBlock(nn.Module):
    """Doubles the resolution of coarse features, and adds the encoder's features of that resolution."""

    def __init__(self, coarse_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.coarse = _build_conv_layer(coarse_channels, out_channels, 1, has_relu=False)
        self.skip = _build_conv_layer(skip_channels, out_channels, 3, has_relu=False)
        self.merge = _build_conv_layer(out_channels, out_channels, 3)

    def forward(self, coarse_features: Tensor, skip_features: Tensor) -> Tensor:
        upsampled = functional.interpolate(self.coarse(coarse_features), scale_factor=2.0)
        features: Tensor = self.merge(torch.relu(upsampled + self.skip(skip_features)))
        return features


class SegmenterNetwork(nn.Module):
    """Maps uint8 tiles (count, height, width), whose sides are multiples of 32, to a logit for each pixel."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _build_conv_layer(1, 32, 3, stride=2)
        # The stages end at strides 4, 8, 16 and 32.
        self.blocks = nn.ModuleList(
            [
                nn.Sequential(_build_conv_layer(32, 32, 3, stride=2), _build_conv_layer(32, 32, 1)),
                nn.Sequential(_build_conv_layer(32, 96, 3, stride=2), _build_conv_layer(96, 64, 1)),
                nn.Sequential(
                    InvertedBottleneck(64, 96, 3, 5, 5, stride=2),
                    *(InvertedBottleneck(96, 96, 2, 0, 3) for _ in range(4)),
                    InvertedBottleneck(96, 96, 4, 3, 0),
                ),
                nn.Sequential(
                    InvertedBottleneck(96, 128, 6, 3, 3, stride=2),
                    InvertedBottleneck(128, 128, 4, 5, 5),
                    InvertedBottleneck(128, 128, 4, 0, 5),
                    InvertedBottleneck(128, 128, 3, 0, 5),
                    *(InvertedBottleneck(128, 128, 4, 0, 3) for _ in range(2)),
                ),
            ]
        )
        self.decoder = nn.ModuleList([DecoderBlock(128, 96, 64), DecoderBlock(64, 64, 48), DecoderBlock(48, 32, 24)])
        self.head = nn.Sequential(nn.Conv2d(24, _OUTPUT_STRIDE**2, 3, padding=1), nn.PixelShuffle(_OUTPUT_STRIDE))

    def forward(self, tiles: Tensor) -> Tensor:
        pixels = (tiles.to(next(self.parameters()).dtype) - _PIXEL_CENTRE) * _PIXEL_SCALE
        # These strides mark the single channel as channels-last, which is much faster to train on a CPU.
        features = self.stem(pixels.unsqueeze(3).permute(0, 3, 1, 2))
        skip_features = []
        for stage in self.blocks:
            features = stage(features)
            skip_features.append(features)
        for block, skip in zip(self.decoder, skip_features[-2::-1], strict=True):
            features = block(features, skip)
        logits: Tensor = self.head(features)
        return logits.squeeze(1)
