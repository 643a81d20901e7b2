"""A model directory's manifests and file paths, and the tensor signature of each network."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from streamer.arrays import Array
from streamer.detection.windows import (
    CONTEXT_SIZE,
    MAX_BLOCK_PX,
    MIN_BLOCK_PX,
    SEGMENTER_BLOCK_LIMITS,
    STRIDE_PX,
    WINDOW_PX,
    WindowGrid,
)
from streamer.errors import ConfigError

InputKind = Literal["rgb", "gray", "homomorphic", "mlp", "otsu", "sobel"]
Network = Literal["cpd-windows", "cpd-outline", "cpd", "segmenter", "cti"]
Probability = Annotated[float, msgspec.Meta(gt=0, lt=1)]

DEFAULT_MODEL_DIRECTORY = Path(str(resources.files("streamer.engines")))
MAX_BATCH_SIZE = 16
"""The maximum number of images in one operation. The block CPD, the segmenter and the CTI accept that many."""
_ROI_SIZES_PX = {"blocks": 32, "cracknet": 32, "vgg16": 227, "sketch": 64, "alexnet": 227}
_MAX_CPD_BATCH_PIXELS = 2**18
"""The maximum total area of a batch of windows, for the CPDs that classify each window."""


class FilterSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Settings of the homomorphic filter, which scales illumination by `low_gain` and detail by `high_gain`."""

    # The optimised filters estimate illumination at 1/8 resolution, which is too coarse for a smaller σ.
    sigma_px: Annotated[float, msgspec.Meta(ge=24, le=128)] = 40.0
    low_gain: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.2
    high_gain: Annotated[float, msgspec.Meta(ge=1, le=2)] = 1.25
    level: Annotated[float, msgspec.Meta(ge=64, le=512)] = 128.0
    """The grey level that maps to itself, which sets the output scale. Above 255, uncracked surface clips to white."""
    smoothing_passes: Annotated[int, msgspec.Meta(ge=1, le=4)] = 1
    """The "mlp" input applies this many median passes, followed by this many Gaussian passes."""


class OperatingPoint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The thresholds that determine which cracks are reported."""

    window_score: Probability = 0.4
    """The minimum score of a window that is outlined."""
    pixel_score: Probability = 0.4
    """The minimum score of a pixel that belongs to a crack."""
    crack_score: Probability = 0.8
    """The minimum score of a reported crack, which is the mean of its highest window scores."""
    min_extent_px: Annotated[int, msgspec.Meta(ge=0)] = 32
    """The minimum diagonal of a reported crack's bounding box."""


class CpdManifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1] = 1
    architecture: Literal["blocks", "cracknet", "vgg16"] = "blocks"
    """"blocks" has a window network and an outline network. The others classify each window independently."""
    input: InputKind = "homomorphic"
    roi_size_px: int = 32
    stride_px: Annotated[int, msgspec.Meta(ge=8)] = 16
    filter: FilterSettings = FilterSettings()
    operating_point: OperatingPoint = OperatingPoint()

    def __post_init__(self) -> None:
        _validate_roi_size(self)
        if self.stride_px > self.roi_size_px:
            raise ValueError(
                f"stride_px={self.stride_px} must not exceed roi_size_px={self.roi_size_px}, "
                "or cracks between the windows are missed"
            )
        if self.architecture == "blocks" and (self.stride_px != 16 or self.input == "rgb"):
            raise ValueError(
                "architecture=blocks requires stride_px=16 and an input other than rgb, "
                f"not stride_px={self.stride_px} and input={self.input}"
            )


class SegmenterManifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The second stage, which reads the same preprocessed image as the CPD."""

    format: Literal[1] = 1
    operating_point: OperatingPoint = OperatingPoint(window_score=0.5, pixel_score=0.5, crack_score=0.82)
    """For still images, where its scores are combined with the CPD's. A crack that the CPD has tracked through a
    video must also reach `crack_score`."""


class CtiManifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1] = 1
    architecture: Literal["sketch", "alexnet"] = "sketch"
    input: Literal["centreline", InputKind] = "centreline"
    roi_size_px: int = 64
    filter: FilterSettings = FilterSettings()

    def __post_init__(self) -> None:
        _validate_roi_size(self)
        if (self.architecture == "sketch") != (self.input == "centreline"):
            raise ValueError(f"architecture={self.architecture} does not support input={self.input}")


type Manifest = CpdManifest | CtiManifest


def get_channel_count(manifest: Manifest) -> int:
    return 3 if manifest.input == "rgb" else 1


def _validate_roi_size(manifest: Manifest) -> None:
    if manifest.roi_size_px != (size_px := _ROI_SIZES_PX[manifest.architecture]):
        raise ValueError(
            f"architecture={manifest.architecture} requires roi_size_px={size_px}, not {manifest.roi_size_px}"
        )


@dataclass(frozen=True)
class ModelRepository:
    """One CPD model, one CTI model, and optionally a segmenter."""

    directory: Path
    cpd: CpdManifest
    cti: CtiManifest
    uses_default_cti: bool = False
    """True if the directory has only a window classifier, so that the bundled CTI is used."""
    segmenter: SegmenterManifest | None = None

    @classmethod
    def load(cls, location: Path | str | None = None) -> "ModelRepository":
        """Read the manifests in `location`: a path, the name of a bundled directory, or None for the defaults."""
        directory = Path(location) if location else None
        if directory is None or (not directory.exists() and (DEFAULT_MODEL_DIRECTORY / directory).is_dir()):
            directory = DEFAULT_MODEL_DIRECTORY / (directory or "")
        cpd = _read_manifest(directory / "cpd.json", CpdManifest)
        uses_default_cti = cpd.architecture != "blocks" and not any(directory.glob("cti.*"))
        cti_directory = DEFAULT_MODEL_DIRECTORY if uses_default_cti else directory
        cti, segmenter_path = _read_manifest(cti_directory / "cti.json", CtiManifest), directory / "segmenter.json"
        has_segmenter = cpd.architecture == "blocks" and segmenter_path.exists()
        segmenter = _read_manifest(segmenter_path, SegmenterManifest) if has_segmenter else None
        return cls(directory, cpd, cti, uses_default_cti, segmenter)

    @property
    def networks(self) -> tuple[Network, ...]:
        if self.cpd.architecture != "blocks":
            return "cpd", "cti"
        networks: tuple[Network, ...] = "cpd-windows", "cpd-outline", "cti"
        return (*networks, "segmenter") if self.segmenter else networks

    @property
    def reads_colour(self) -> bool:
        return "rgb" in (self.cpd.input, self.cti.input)

    def save_manifests(self) -> None:
        manifests: dict[str, msgspec.Struct] = {"cpd": self.cpd}
        if self.segmenter:
            manifests["segmenter"] = self.segmenter
        else:
            (self.directory / "segmenter.json").unlink(missing_ok=True)
        if not self.uses_default_cti:
            manifests["cti"] = self.cti
        for name, manifest in manifests.items():
            content = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
            (self.directory / f"{name}.json").write_bytes(content)

    def get_cpu_onnx_path(self, network: Network) -> Path:
        return self._get_file_path(network, "cpu.onnx")

    def get_fp16_onnx_path(self, network: Network) -> Path:
        return self._get_file_path(network, "fp16.onnx")

    def get_checkpoint_path(self, network: Network) -> Path:
        return self._get_file_path(network, "safetensors")

    def _get_file_path(self, network: Network, extension: str) -> Path:
        directory = DEFAULT_MODEL_DIRECTORY if network == "cti" and self.uses_default_cti else self.directory
        return directory / f"{network}.{extension}"


def _read_manifest[ManifestType: msgspec.Struct](path: Path, manifest_type: type[ManifestType]) -> ManifestType:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=manifest_type)
    except OSError as error:
        raise ConfigError(f"{path.parent} is not a model directory: {path.name}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path}: {error}") from None


class TensorSpec(NamedTuple):
    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    """The shape that TensorRT optimises for."""
    max_shape: tuple[int, ...]
    dtype: str = "uint8"


class ModelSignature(NamedTuple):
    inputs: dict[str, TensorSpec]
    outputs: tuple[str, ...] = ("logits",)

    @property
    def max_batch_size(self) -> int:
        return next(iter(self.inputs.values())).max_shape[0]

    def make_example_inputs(self) -> tuple[Array, ...]:
        return tuple(np.zeros(spec.min_shape, spec.dtype) for spec in self.inputs.values())


def _make_batch_spec(opt_batch_size: int, max_batch_size: int, *shape: int, dtype: str = "uint8") -> TensorSpec:
    return TensorSpec((1, *shape), (opt_batch_size, *shape), (max_batch_size, *shape), dtype)


def _make_roi_spec(manifest: Manifest, opt_batch_size: int, max_batch_size: int) -> TensorSpec:
    """Channels are interleaved along each row, so that a back end handles every image as one 2-D plane."""
    return _make_batch_spec(
        opt_batch_size, max_batch_size, manifest.roi_size_px, get_channel_count(manifest) * manifest.roi_size_px
    )


_BLOCKS_SPEC = TensorSpec(
    (1, MIN_BLOCK_PX, MIN_BLOCK_PX),
    (1, *WindowGrid((1920, 1080)).block_size_wh[::-1]),
    (MAX_BATCH_SIZE, MAX_BLOCK_PX, MAX_BLOCK_PX),
)
WINDOWS_SIGNATURE = ModelSignature({"blocks": _BLOCKS_SPEC}, ("logits", "context"))
OUTLINE_SIGNATURE = ModelSignature(
    {
        "windows": _make_batch_spec(256, 4096, WINDOW_PX, WINDOW_PX),
        "context": _make_batch_spec(256, 4096, CONTEXT_SIZE, dtype="float32"),
    }
)
_MAX_TILE_PX, _MIN_TILE_PX = (STRIDE_PX * window_count for window_count in SEGMENTER_BLOCK_LIMITS)
SEGMENTER_SIGNATURE = ModelSignature(
    {"tiles": TensorSpec((1, _MIN_TILE_PX, _MIN_TILE_PX), (1, 512, 512), (MAX_BATCH_SIZE, _MAX_TILE_PX, _MAX_TILE_PX))}
)


def get_signature(models: ModelRepository, network: Network) -> ModelSignature:
    if network == "cpd":
        batch_size = _MAX_CPD_BATCH_PIXELS // models.cpd.roi_size_px**2
        return ModelSignature({"windows": _make_roi_spec(models.cpd, batch_size, batch_size)})
    if network == "cti":
        input_name = "sketches" if models.cti.input == "centreline" else "pictures"
        return ModelSignature({input_name: _make_roi_spec(models.cti, 1, 64)})
    return {"cpd-windows": WINDOWS_SIGNATURE, "cpd-outline": OUTLINE_SIGNATURE, "segmenter": SEGMENTER_SIGNATURE}[
        network
    ]
