"""Builds a model directory from labelled images: trains the networks, exports them, and tunes the thresholds."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import msgspec
import numpy as np
import torch
from numpy.random import Generator

from streamer.detection.models import CpdManifest, CtiManifest, InputKind, ModelRepository, SegmenterManifest
from streamer.detection.networks import OutlineNetwork, TypeNetwork, WindowNetwork, load_network
from streamer.errors import ConfigError
from streamer.files import format_path
from streamer.training import cpd, segmenter
from streamer.training.cti import train_cti
from streamer.training.datasets import describe_examples, find_examples
from streamer.training.export import export_network
from streamer.training.operating_point import tune_operating_points
from streamer.training.patches import PatchSampler
from streamer.training.replay_buffer import SCENE_PX
from streamer.training.scene_stream import SceneStream, open_scene_stream
from streamer.training.scenes import SceneGenerator
from streamer.training.training_images import TrainingImages
from streamer.training.training_loop import claim_checkpoint_directory, read_completed_steps

log = logging.getLogger(__name__)

_SEGMENTER_STEP_FRACTION = 0.15
_MIN_NEW_SEGMENTER_STEPS = 1000
"""An undertrained segmenter rejects the cracks that the CPD finds."""
_CPD_STEPS_PER_CTI_STEP = 6
_MAX_CTI_STEPS = 4000
_CALIBRATION_BATCH_COUNT = 32
_FINE_TUNING_RATE_SCALE = 0.2
_RANDOM_STREAMS = ("cpd", "cti", "calibration", "validation", "segmenter")


def select_segmenter_step_count(requested_count: int | None, cpd_step_count: int, *, fine_tune: bool) -> int:
    """Return 0, for no segmenter, if the default count is too low to train a new one."""
    step_count = math.ceil(_SEGMENTER_STEP_FRACTION * cpd_step_count) if requested_count is None else requested_count
    if fine_tune or not 0 < step_count < _MIN_NEW_SEGMENTER_STEPS:
        return step_count
    if requested_count:
        raise ConfigError(
            f"--segmenter-steps must be 0 or at least {_MIN_NEW_SEGMENTER_STEPS} without --fine-tune, not {step_count}"
        )
    return 0


def train_models(
    data_directories: list[Path],
    output_directory: Path,
    *,
    step_count: int,
    segmenter_step_count: int,
    pretrained: ModelRepository | None,
    input_kind: InputKind,
    seed: int,
) -> None:
    """Train on the `train` splits, and tune the thresholds on the `val` splits.

    With `pretrained`, fine-tune its CPD and its segmenter, and keep its CTI. If `segmenter_step_count` is 0, the models
    have no segmenter.
    """
    training_sets = [find_examples(directory, ("train",)) for directory in data_directories]
    validation_sets = [find_examples(directory, ("val",)) for directory in data_directories]
    checkpoint_directory = output_directory / "progress"
    settings = {
        "data": [format_path(directory.resolve()) for directory in data_directories],
        "steps": step_count,
        "segmenter-steps": segmenter_step_count,
        "fine-tune": pretrained is not None,
        "input": input_kind,
        "seed": seed,
    }
    claim_checkpoint_directory(checkpoint_directory, settings)
    cv2.setNumThreads(1)
    torch.set_flush_denormal(True)
    cpd_manifest = msgspec.structs.replace(pretrained.cpd if pretrained else CpdManifest(), input=input_kind)
    segmenter_manifest = (pretrained and pretrained.segmenter) or SegmenterManifest()
    models = ModelRepository(
        output_directory, cpd_manifest, CtiManifest(), segmenter=segmenter_manifest if segmenter_step_count else None
    )
    for directory, examples in zip(data_directories, training_sets, strict=True):
        log.info("%s: %s", directory, describe_examples(examples))
    with TemporaryDirectory(dir=checkpoint_directory) as scratch_directory:
        images = TrainingImages.from_datasets(training_sets, Path(scratch_directory, "training-images"))
        run = TrainingRun(models, pretrained, PatchSampler(images, SCENE_PX), checkpoint_directory, seed)
        if segmenter_step_count:  # It is first, so that a failed download ends the command at once.
            run.build_segmenter(segmenter_step_count)
        run.build_cpd(step_count)
        run.build_cti(min(step_count // _CPD_STEPS_PER_CTI_STEP + 1, _MAX_CTI_STEPS))
        tuned_models = tune_operating_points(
            models, validation_sets, run.create_rng("validation"), Path(scratch_directory)
        )
    tuned_models.save_manifests()
    log.info("done; use the models with --models %s", output_directory)


@dataclass(frozen=True)
class TrainingRun:
    """Each `build_` method trains one model, or resumes its training, and exports it. They are independent."""

    models: ModelRepository
    pretrained: ModelRepository | None
    patches: PatchSampler
    checkpoint_directory: Path
    seed: int

    def build_segmenter(self, step_count: int) -> None:
        torch.manual_seed(self.seed)
        network = (
            load_network(self.pretrained, "segmenter") if self.pretrained else segmenter.create_pretrained_segmenter()
        )
        with self._open_scenes("segmenter") as (stream, rng):
            checkpoint_path = self._get_checkpoint_path("segmenter")
            segmenter.train_segmenter(network, stream, rng, step_count, checkpoint_path, self._learning_rate_scale)
        with self._open_scenes("calibration") as (stream, _):
            batches = [segmenter.sample_calibration_inputs(stream) for _ in range(_CALIBRATION_BATCH_COUNT)]
        export_network(self.models, "segmenter", network, batches)

    def build_cpd(self, step_count: int) -> None:
        torch.manual_seed(self.seed)
        window_network = load_network(self.pretrained, "cpd-windows") if self.pretrained else WindowNetwork()
        outline_network = load_network(self.pretrained, "cpd-outline") if self.pretrained else OutlineNetwork()
        with self._open_scenes("cpd") as (stream, rng):
            checkpoint_path, rate_scale = self._get_checkpoint_path("cpd"), self._learning_rate_scale
            cpd.train_cpd(window_network, outline_network, stream, rng, step_count, checkpoint_path, rate_scale)
        with self._open_scenes("calibration") as (stream, _):
            batches = [cpd.sample_calibration_inputs(window_network, stream) for _ in range(_CALIBRATION_BATCH_COUNT)]
        window_batches, outline_batches = zip(*batches, strict=True)
        export_network(self.models, "cpd-windows", window_network, window_batches)
        export_network(self.models, "cpd-outline", outline_network, outline_batches)

    def build_cti(self, step_count: int) -> None:
        torch.manual_seed(self.seed)
        network = load_network(self.pretrained, "cti") if self.pretrained else TypeNetwork()
        if not self.pretrained:
            train_cti(network, self.patches, self.create_rng("cti"), step_count, self._get_checkpoint_path("cti"))
        export_network(self.models, "cti", network)

    def create_rng(self, name: str) -> Generator:
        """The completed steps are part of the seed, so that a resumed run does not repeat its first scenes."""
        entropy = self.seed, read_completed_steps(self._get_checkpoint_path(name))
        return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(_RANDOM_STREAMS.index(name),)))

    @property
    def _learning_rate_scale(self) -> float:
        return _FINE_TUNING_RATE_SCALE if self.pretrained else 1

    def _get_checkpoint_path(self, name: str) -> Path:
        return self.checkpoint_directory / f"{name}.pt"

    @contextmanager
    def _open_scenes(self, name: str) -> Iterator[tuple[SceneStream, Generator]]:
        rng = self.create_rng(name)
        with open_scene_stream(SceneGenerator(self.patches), self.models.cpd, rng) as stream:
            yield stream, rng
