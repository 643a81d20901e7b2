"""Tunes the detection thresholds on validation images, using the exported models on the CPU back end."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from statistics import mean

import msgspec
from numpy.random import Generator

from streamer.arrays import Gray
from streamer.detection.detections import Candidates
from streamer.detection.detector import Detector
from streamer.detection.models import ModelRepository, OperatingPoint
from streamer.training.datasets import Example
from streamer.training.metrics import MatchCounts, count_centreline_matches
from streamer.training.patches import PatchSampler
from streamer.training.scenes import Scene, SceneGenerator
from streamer.training.training_images import TrainingImages

log = logging.getLogger(__name__)

_SEARCH_SPACE = {
    "crack_score": (0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.96, 0.98),
    "min_extent_px": (24, 32, 48, 64),
    "window_score": (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6),
}
"""Excludes `pixel_score`, because centreline F1 would favour a low value, which makes the outlines too wide."""
_MIN_GAIN = 0.002
"""With a few hundred scenes, a smaller gain is indistinguishable from sampling noise."""
_SCENE_PX = 384
_SCENES_PER_IMAGE, _MIN_SCENE_COUNT, _MAX_SCENE_COUNT = 4, 64, 600
"""A third of the scenes have no crack, and many have a faint one, so a few scenes may score 0 at any threshold."""
_MAX_NEGATIVES_PER_DATASET = 100
_FALSE_POSITIVE_COST = 0.08
"""The penalty, in units of centreline F1, for a false positive rate of 1 on crack-free images."""
_MAX_FALSE_POSITIVE_RATE = 0.1
"""For any single data set. Above it, false findings obscure the real ones, so the excess is penalised in full."""


def tune_operating_points(
    models: ModelRepository, datasets: list[list[Example]], rng: Generator, scratch_directory: Path
) -> ModelRepository:
    """Return `models` with tuned thresholds. F1 is measured on generated scenes: `datasets` have few faint cracks."""
    examples = [example for dataset in datasets for example in dataset]
    if not any(example.is_cracked for example in examples):
        log.info("no val/ directory contains a cracked image, so the thresholds are not tuned")
        return models
    images = TrainingImages.from_datasets(datasets, scratch_directory / "validation-images")
    generator = SceneGenerator(PatchSampler(images, _SCENE_PX))
    scene_count = min(max(_SCENES_PER_IMAGE * len(examples), _MIN_SCENE_COUNT), _MAX_SCENE_COUNT)
    scenes = [generator.generate_scene(rng) for _ in range(scene_count)]
    negative_sets = [
        [image.read_pixels() for image in negatives[:_MAX_NEGATIVES_PER_DATASET]] for negatives in images.negative_sets
    ]
    with Detector(models, "cpu") as detector:
        models = _replace_thresholds(models, _tune_stage(detector, scenes, negative_sets, fast=True), fast=True)
        if models.segmenter:
            models = _replace_thresholds(models, _tune_stage(detector, scenes, negative_sets, fast=False), fast=False)
    return models


def _tune_stage(
    detector: Detector, scenes: list[Scene], negative_sets: list[list[Gray]], *, fast: bool
) -> OperatingPoint:
    """Return the best thresholds of the CPD if `fast` is true, and otherwise those of the segmenter."""
    manifest = detector.models.cpd if fast else detector.models.segmenter
    assert manifest
    image_sets = [[scene.image for scene in scenes], *negative_sets]

    @lru_cache(maxsize=1)
    def find_candidates(window_score: float) -> list[list[Candidates]]:
        """The other thresholds only select among the candidates, so the networks need not run again for them."""
        point = msgspec.structs.replace(
            manifest.operating_point, window_score=window_score, crack_score=min(_SEARCH_SPACE["crack_score"])
        )
        tuned_detector = Detector(_replace_thresholds(detector.models, point, fast=fast), detector.backend)
        with ThreadPoolExecutor(detector.backend.thread_count) as executor:
            return [
                list(executor.map(partial(tuned_detector.find_candidates, fast=fast), images)) for images in image_sets
            ]

    def compute_objective(point: OperatingPoint) -> float:
        scene_detections, *negative_detections = (
            [
                detector.build_detections(replace(candidates, thresholds=point), image.view)
                for image, candidates in zip(*pair, strict=True)
            ]
            for pair in zip(image_sets, find_candidates(point.window_score), strict=True)
        )
        matches = MatchCounts()
        for scene, detections in zip(scenes, scene_detections, strict=True):
            matches += count_centreline_matches(
                detections.mask(), scene.target, scene.ignored is None or scene.ignored == 0
            )
        false_positive_rates = [mean(bool(result.cracks) for result in results) for results in negative_detections]
        mean_rate = mean(false_positive_rates or [0])
        excess_rate = max(max(false_positive_rates, default=0) - _MAX_FALSE_POSITIVE_RATE, 0)
        log.info("%s: centreline F1 %.3f, crack-free flagged %.0f%%", point, matches.f1, 100 * mean_rate)
        return matches.f1 - _FALSE_POSITIVE_COST * mean_rate - excess_rate

    # The segmenter's window score is the highest pixel score in the cell, so a separate threshold would add nothing.
    search_space = {name: values for name, values in _SEARCH_SPACE.items() if fast or name != "window_score"}
    return tune_settings(manifest.operating_point, search_space, compute_objective, min_gain=_MIN_GAIN)


def _replace_thresholds(models: ModelRepository, point: OperatingPoint, *, fast: bool) -> ModelRepository:
    if fast:
        return replace(models, cpd=msgspec.structs.replace(models.cpd, operating_point=point))
    assert models.segmenter
    return replace(models, segmenter=msgspec.structs.replace(models.segmenter, operating_point=point))


def tune_settings[Settings: msgspec.Struct](
    settings: Settings,
    search_space: Mapping[str, Sequence[float]],
    objective: Callable[[Settings], float],
    min_gain: float = 0,
) -> Settings:
    """Maximise `objective` by one pass of coordinate ascent. A field changes only for a gain above `min_gain`."""
    objective = cache(objective)
    for name, values in search_space.items():
        best = max((msgspec.structs.replace(settings, **{name: value}) for value in values), key=objective)
        if objective(best) > objective(settings) + min_gain:
            settings = best
    return settings
