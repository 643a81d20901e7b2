"""The default networks as torch modules, for training and for the torch CUDA engine.

Each takes uint8 pixels and returns logits. Importing this module requires torch, which the rest of detection does not.

Do not rename the attributes that hold submodules (`fine`, `wide`, `look`, `hint`, `draw`, `decide` and the others).
They are the safetensors keys in users' model directories, and the prefixes of the ONNX nodes that are quantised.
"""

from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from streamer.detection import paper_networks
from streamer.detection.models import ModelRepository, Network
from streamer.detection.segmenter_network import SegmenterNetwork
from streamer.detection.windows import CONTEXT_SIZE, STRIDE_PX
from streamer.events import CRACK_TYPES

PIXEL_CENTRE, PIXEL_SCALE = 128, 1 / 64


def _build_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int | tuple[int, int],
    stride: int | tuple[int, int] = 1,
    padding: int = 0,
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class Stem(nn.Module):
    """An 8×8 convolution at stride 4.

    Each 4 horizontally adjacent pixels are viewed as 4 channels. That copies nothing, and fills the 4-byte dot
    products of an INT8 runtime, which makes it three times as fast as the same filter on one channel.
    """

    def __init__(self, out_channels: int) -> None:
        super().__init__()
        self.conv = _build_conv_block(4, out_channels, (8, 2), (4, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        # TensorRT accepts uint8 only as the input of a cast.
        pixels = pixels.to(next(self.parameters()).dtype)
        batch_size, height, _ = pixels.shape
        packed = pixels.reshape(batch_size, height, -1, 4).permute(0, 3, 1, 2)
        features: Tensor = self.conv((packed - PIXEL_CENTRE) * PIXEL_SCALE)
        return features


class WindowNetwork(nn.Module):
    """Scores all windows of a block in one pass, with a receptive field of about 300 px.

    A block of rows × columns windows, both even, is 16 (rows + 1) × 16 (columns + 1) px. Returns the logits
    (count, rows, columns) and the context vectors (count, rows, columns, 32).
    """

    def __init__(self) -> None:
        super().__init__()
        # The encoder down to stride 16.
        self.fine = nn.Sequential(
            Stem(16),
            _build_conv_block(16, 32, 3, 2),
            _build_conv_block(32, 32, 3, padding=1),
            _build_conv_block(32, 48, 3, 2),
            _build_conv_block(48, 48, 3, padding=1),
        )
        # The branch at stride 32, which enlarges the receptive field.
        self.wide = nn.Sequential(
            _build_conv_block(48, 80, 3, 2, padding=1),
            _build_conv_block(80, 80, 3, padding=1),
            _build_conv_block(80, 80, 3, padding=1),
            _build_conv_block(80, 32, 1),
        )
        self.merge = nn.Sequential(_build_conv_block(80, 48, 1), _build_conv_block(48, 48, 3, padding=1))
        self.score = nn.Conv2d(48, 1, 1)
        self.context = nn.Conv2d(48, CONTEXT_SIZE, 1)

    def forward(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        fine_features = self.fine(blocks)
        coarse_features = functional.interpolate(self.wide(fine_features), scale_factor=2.0)
        features = self.merge(torch.cat([fine_features, coarse_features], dim=1))
        return self.score(features).squeeze(1), self.context(features).permute(0, 2, 3, 1)


class OutlineNetwork(nn.Module):
    """Maps windows (count, 32, 32) and their context vectors to a logit for each of the central 16×16 px."""

    def __init__(self) -> None:
        super().__init__()
        # The pixel encoder, the projection of the context vector, and the decoder.
        self.look = nn.Sequential(Stem(16), _build_conv_block(16, 24, 3))
        self.hint = nn.Linear(CONTEXT_SIZE, 8 * 5 * 5)
        self.draw = nn.Sequential(
            _build_conv_block(32, 32, 2), _build_conv_block(32, 32, 1), nn.Conv2d(32, 16, 1), nn.PixelShuffle(4)
        )

    def forward(self, windows: Tensor, context: Tensor) -> Tensor:
        context_features = self.hint(context.to(self.hint.weight.dtype)).reshape(-1, 8, 5, 5)
        logits: Tensor = self.draw(torch.cat([self.look(windows), context_features], dim=1))
        return logits.reshape(-1, STRIDE_PX, STRIDE_PX)


class TypeNetwork(nn.Module):
    """Maps sketches, which are rasterised centrelines (count, 64, 64), to a logit for each crack type."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _build_conv_block(1, 16, 5, 2, padding=2),
            _build_conv_block(16, 32, 3, 2, padding=1),
            _build_conv_block(32, 32, 3, padding=1),
            _build_conv_block(32, 48, 3, 2, padding=1),
            _build_conv_block(48, 48, 3, padding=1),
            _build_conv_block(48, 64, 3, 2, padding=1),
        )
        # The classification head.
        self.decide = nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Linear(64, len(CRACK_TYPES)))

    def forward(self, sketches: Tensor) -> Tensor:
        normalised = sketches.to(next(self.parameters()).dtype).unsqueeze(1) * (1 / 255)
        logits: Tensor = self.decide(self.features(normalised).mean(dim=(2, 3)))
        return logits


def load_network(models: ModelRepository, network: Network) -> nn.Module:
    """Return `network` in evaluation mode, with the weights of its checkpoint as float32."""
    builders: dict[str, Callable[[], nn.Module]] = {
        "blocks": WindowNetwork if network == "cpd-windows" else OutlineNetwork,
        "cracknet": paper_networks.build_cracknet,
        "vgg16": paper_networks.build_vgg16,
        "sketch": TypeNetwork,
        "alexnet": lambda: paper_networks.build_alexnet(len(CRACK_TYPES)),
    }
    manifest = models.cti if network == "cti" else models.cpd
    module = SegmenterNetwork() if network == "segmenter" else builders[manifest.architecture]()
    module.load_state_dict(load_file(models.get_checkpoint_path(network)))
    return module.eval()
