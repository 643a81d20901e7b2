"""Reproduces the VGG16 study, which measures the effect of preprocessing on classifying tiles as cracked or clear.

The ImageNet backbone is frozen, so its features are computed once per augmented copy, and only the head is trained.
"""

import copy
import logging
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from safetensors import SafetensorError, safe_open
from sklearn.metrics import auc, roc_curve

from streamer.arrays import Array, Floats, Gray
from streamer.detection.backends import filters
from streamer.detection.detector import Detector
from streamer.detection.models import CpdManifest, InputKind
from streamer.detection.paper_networks import Classifier, build_vgg16
from streamer.detection.preprocessing import convert_to_plane, preprocess_plane
from streamer.errors import ConfigError, InputError
from streamer.files import compute_sha256, write_atomically
from streamer.papers import plots
from streamer.papers.classifier_training import compute_binary_metrics, run_inference, train_classifier
from streamer.papers.experiment import ARGMAX_OPERATING_POINT, ExperimentRun, Preset, Row
from streamer.sources.photo import read_photo_bgr
from streamer.training.datasets import Example
from streamer.training.pretrained import download_weights
from streamer.training.training_loop import OptimiserConfig

log = logging.getLogger(__name__)

_HUB_MODEL = "timm/vgg16.tv_in1k"
_TILE_PX = 227
_BATCH_SIZE = 32
_EPOCH_COUNTS = 10, 20
_MAX_ROTATION_DEG = 0.2 * 360
_BGR_TO_LUMINANCE = np.array([[0.0721, 0.7154, 0.2125]])
_INPUT_KINDS: dict[str, InputKind] = {"RGB": "rgb", "luminance": "gray", "Sobel": "sobel", "Otsu": "otsu"}
_PUBLISHED_METRICS = {
    "RGB": {10: (0.99433, 0.99432), 20: (0.99533, 0.99533)},
    "luminance": {10: (0.99333, 0.99331), 20: (0.99550, 0.99549)},
    "Sobel": {10: (0.99067, 0.99062), 20: (0.99133, 0.99130)},
    "Otsu": {10: (0.98850, 0.98844), 20: (0.98817, 0.98809)},
}
"""Accuracy and F1 by input and epoch count, from the paper's Tables 4 and 5."""


@dataclass(frozen=True)
class _Hyperparameters:
    """The field names are stored with a run's checkpoints, and must not change. A tile count of None means all."""

    train_tiles: int | None
    copies: int
    """The number of augmented copies of the training set. One per epoch is equivalent to online augmentation."""
    test_tiles: int | None


_PRESETS: dict[Preset, _Hyperparameters] = {
    "full": _Hyperparameters(train_tiles=None, copies=max(_EPOCH_COUNTS), test_tiles=None),
    "standard": _Hyperparameters(train_tiles=1200, copies=2, test_tiles=None),
    "quick": _Hyperparameters(train_tiles=32, copies=1, test_tiles=24),
}


def run_experiments(run: ExperimentRun, weights_path: Path | None) -> None:
    hyperparameters = _PRESETS[run.preset]
    weights_sha256 = compute_sha256(weights_path) if weights_path else None
    run.start_run("vgg16", "classification/metu", asdict(hyperparameters) | {"weights": weights_sha256})
    train_examples = run.sample_examples("train", hyperparameters.train_tiles)
    test_examples = run.sample_examples("test", hyperparameters.test_tiles)
    train_labels = np.array([example.is_cracked for example in train_examples], int)
    test_labels = np.array([example.is_cracked for example in test_examples], int)
    if not all(0 < labels.mean() < 1 for labels in (train_labels, test_labels)):
        raise InputError(f"{run.data_directory}: train/ and test/ must each have images in both crack/ and clear/")
    torch.manual_seed(run.seed)
    backbone = _load_pretrained_network(weights_path)
    steps_per_epoch = math.ceil(len(train_examples) / _BATCH_SIZE)
    manifests = {name: _create_manifest(input_kind) for name, input_kind in _INPUT_KINDS.items()}
    _plot_inputs(run, manifests, next(example for example in test_examples if example.is_cracked))
    rows: list[Row] = []
    for name, manifest in manifests.items():
        train_features = np.stack(
            [
                _extract_features(run, backbone, manifest, train_examples, copy_name=f"copy-{index}")
                for index in range(hyperparameters.copies)
            ]
        )
        test_features = _extract_features(run, backbone, manifest, test_examples, copy_name=None)
        for epoch_count in _EPOCH_COUNTS:
            torch.manual_seed(run.seed)
            network = copy.deepcopy(backbone)
            optimiser = torch.optim.Adam(network.head.parameters(), 0.001)
            config = OptimiserConfig([optimiser], epoch_count * steps_per_epoch)
            checkpoint_path = run.get_checkpoint_path(f"{manifest.input}-{epoch_count}")
            train_classifier(
                network.head, train_features, train_labels, config, steps_per_epoch, checkpoint_path, run.seed
            )
            logits = run_inference(network.head, test_features)[:, 0]
            false_positive_rates, true_positive_rates, _ = roc_curve(test_labels, logits)
            accuracy, f1 = _PUBLISHED_METRICS[name][epoch_count]
            rows.append(
                {"input": name, "epochs": epoch_count}
                | compute_binary_metrics(test_labels, logits >= 0)
                | {"AUC": float(auc(false_positive_rates, true_positive_rates))}
                | {"published ACC": accuracy, "published F1": f1}
                | {"roc": [false_positive_rates.tolist(), true_positive_rates.tolist()]}
            )
        run.save_models(manifest.input, (manifest, network))
    _write_results(run, rows, test_examples)


def _create_manifest(input_kind: InputKind) -> CpdManifest:
    return CpdManifest(
        architecture="vgg16",
        input=input_kind,
        roi_size_px=_TILE_PX,
        stride_px=_TILE_PX,
        operating_point=ARGMAX_OPERATING_POINT,
    )


def _plot_inputs(run: ExperimentRun, manifests: dict[str, CpdManifest], example: Example) -> None:
    tile = _read_tile(example)
    panels = {
        name: tile if manifest.input == "rgb" else _preprocess_tile(tile, manifest)
        for name, manifest in manifests.items()
    }
    run.write_plot("inputs", plots.plot_images(panels, len(panels)))


def _write_results(run: ExperimentRun, rows: list[Row], test_examples: list[Example]) -> None:
    """Write the table and plots of `rows`, and evaluate the default models on the same tiles."""
    rows.sort(key=lambda row: row["epochs"])
    run.write_table("vgg16", f"VGG16 with a frozen backbone, on {len(test_examples)} test tiles (Tables 4 and 5)", rows)
    matrices = {f"{row['input']}, {row['epochs']} epochs": row["confusion"] for row in rows}
    run.write_plot("confusion", plots.plot_confusion_matrices(matrices, ("clear", "crack"), len(_INPUT_KINDS)))
    panels = {
        f"{epoch_count} epochs": {row["input"]: row["roc"] for row in rows if row["epochs"] == epoch_count}
        for epoch_count in _EPOCH_COUNTS
    }
    limits = {"xlim": (-0.002, 0.2), "ylim": (0.8, 1.002)}
    run.write_plot(
        "roc", plots.plot_curves(panels, xlabel="False positive rate", ylabel="True positive rate", **limits)
    )
    with Detector(backend="cpu") as detector:
        predictions = np.array([bool(detector.detect(example.read()[0]).cracks) for example in test_examples])
    metrics = compute_binary_metrics(np.array([example.is_cracked for example in test_examples]), predictions)
    run.write_table("default", "The default models on the same tiles", [metrics])


def _load_pretrained_network(weights_path: Path | None) -> Classifier:
    network = build_vgg16()
    path = weights_path or download_weights(_HUB_MODEL, "pass the path of its model.safetensors as --weights")
    try:
        with safe_open(path, "pt") as file:
            names = network.features.state_dict()
            network.features.load_state_dict({name: file.get_tensor(f"features.{name}") for name in names})
    except (OSError, SafetensorError, RuntimeError):
        raise ConfigError(f"{path}: the file is missing, or is not a safetensors file of VGG16 weights") from None
    return network


def _extract_features(
    run: ExperimentRun, backbone: Classifier, manifest: CpdManifest, examples: list[Example], copy_name: str | None
) -> Floats:
    """Return the backbone's features, cached on disk. `copy_name` seeds the augmentation, and None disables it."""
    cache_path = run.checkpoint_directory / f"{manifest.input}-{copy_name or 'test'}.npy"
    if not cache_path.exists():
        log.info("%s: extracting VGG16 features from %d tiles", cache_path.stem, len(examples))
        tiles = (_preprocess_tile(_read_tile(example), manifest) for example in examples)
        if copy_name:
            rng = run.create_rng(copy_name)
            tiles = (_augment_tile(rng, tile) for tile in tiles)
        features = run_inference(backbone, np.stack(list(tiles)), backbone.extract_features)
        with write_atomically(cache_path) as temporary_path:
            np.save(temporary_path, features)
    return np.asarray(np.load(cache_path))


def _read_tile(example: Example) -> Array:
    return cv2.resize(read_photo_bgr(example.path), (_TILE_PX, _TILE_PX), interpolation=cv2.INTER_AREA)


def _preprocess_tile(bgr: Array, manifest: CpdManifest) -> Gray:
    image = bgr if manifest.input == "rgb" else cv2.transform(bgr, _BGR_TO_LUMINANCE)
    return preprocess_plane(filters, convert_to_plane(image, manifest), manifest)


def _augment_tile(rng: Generator, plane: Gray) -> Gray:
    """Randomly flip each axis, and rotate by up to `_MAX_ROTATION_DEG`."""
    row_step, column_step = rng.choice((-1, 1), 2)
    tile = plane.reshape(_TILE_PX, _TILE_PX, -1)[::row_step, ::column_step].copy()
    centre = (_TILE_PX - 1) / 2
    transform = cv2.getRotationMatrix2D((centre, centre), rng.uniform(-_MAX_ROTATION_DEG, _MAX_ROTATION_DEG), 1)
    return cv2.warpAffine(tile, transform, (_TILE_PX, _TILE_PX), borderMode=cv2.BORDER_REFLECT).reshape(plane.shape)
