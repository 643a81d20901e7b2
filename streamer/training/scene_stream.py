"""Generates scenes ahead of the training loop, in a process for each core."""

import signal
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import cv2
import numpy as np
from numpy.random import Generator

from streamer.arrays import Gray
from streamer.cpu_count import get_cpu_count
from streamer.detection.backends import filters
from streamer.detection.models import CpdManifest
from streamer.detection.preprocessing import preprocess_plane
from streamer.training.patches import NegativeCrop
from streamer.training.scenes import Scene, SceneGenerator

_SCENES_PER_TASK = 8
_PENDING_TASK_COUNT = 32
"""It does not depend on the number of cores, so neither do the scenes of a seed."""
_MAX_HARD_NEGATIVES = 2000

_worker_state: tuple[SceneGenerator, CpdManifest]


class SceneStream:
    """An endless sequence of scenes, whose images are preprocessed as the manifest specifies."""

    def __init__(self, executor: ProcessPoolExecutor, rng: Generator) -> None:
        self._executor, self._rng = executor, rng
        self.hard_negatives: deque[NegativeCrop] = deque(maxlen=_MAX_HARD_NEGATIVES)
        """Crops that caused a false positive. They are resampled with new augmentation."""
        self._tasks = deque(self._submit_task() for _ in range(_PENDING_TASK_COUNT))
        self._scenes: list[tuple[Scene, Gray]] = []

    def pop_scene(self) -> tuple[Scene, Gray]:
        """Return the next scene and its preprocessed image."""
        if not self._scenes:
            self._tasks.append(self._submit_task())
            self._scenes = self._tasks.popleft().result()
        return self._scenes.pop()

    def _submit_task(self) -> Future[list[tuple[Scene, Gray]]]:
        rng, crops = self._rng, self.hard_negatives
        hard_negatives = [
            crops[rng.integers(len(crops))] if rng.random() < min(len(crops) / 200, 0.5) else None
            for _ in range(_SCENES_PER_TASK)
        ]
        return self._executor.submit(_generate_scenes, int(rng.integers(2**63)), hard_negatives)


@contextmanager
def open_scene_stream(generator: SceneGenerator, manifest: CpdManifest, rng: Generator) -> Iterator[SceneStream]:
    worker_count = min(get_cpu_count(), _PENDING_TASK_COUNT)
    executor = ProcessPoolExecutor(worker_count, get_context("spawn"), _start_worker, (generator, manifest))
    try:
        yield SceneStream(executor, rng)
    finally:
        executor.shutdown(cancel_futures=True)


def _start_worker(generator: SceneGenerator, manifest: CpdManifest) -> None:
    global _worker_state
    _worker_state = generator, manifest
    cv2.setNumThreads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and shuts the pool down.


def _generate_scenes(seed: int, hard_negatives: list[NegativeCrop | None]) -> list[tuple[Scene, Gray]]:
    (generator, manifest), rng = _worker_state, np.random.default_rng(seed)
    scenes = [generator.generate_scene(rng, hard_negative) for hard_negative in hard_negatives]
    return [(scene, preprocess_plane(filters, scene.image, manifest)) for scene in scenes]
