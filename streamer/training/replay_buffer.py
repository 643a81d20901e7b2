"""Forms training batches from recent scenes, with new geometric augmentation each time."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from streamer.arrays import Array, Floats, Gray, Ints
from streamer.detection.windows import CELL_INSET_PX, STRIDE_PX
from streamer.training.patches import NegativeCrop
from streamer.training.scene_stream import SceneStream

SCENE_PX = STRIDE_PX * (16 + 1)
"""The side of a block of 16×16 windows."""

_BUFFER_CAPACITY = 3000
_INITIAL_BATCH_COUNT = 4
_HARD_NEGATIVE_SCORE = 0.3


class SceneBatch(NamedTuple):
    slots: Ints
    images: Gray
    targets: Gray
    is_ignored: Array
    """For each pixel, whether its label is unknown."""
    is_fully_labelled: Array
    """For each scene."""


class SceneReplayBuffer:
    """A ring buffer of recent scenes, each of which is sampled several times, because generating one is costly.

    Each batch adds `new_scene_count` scenes. Scenes with false positives have a higher sampling priority.
    """

    def __init__(self, stream: SceneStream, rng: Generator, batch_size: int, new_scene_count: int) -> None:
        self._stream, self._rng, self._batch_size, self._new_scene_count = stream, rng, batch_size, new_scene_count
        self._planes = np.zeros((_BUFFER_CAPACITY, 3, SCENE_PX, SCENE_PX), np.uint8)
        """The preprocessed image, the target and the ignored pixels of each slot."""
        self._is_fully_labelled = np.zeros(_BUFFER_CAPACITY, bool)
        self._priorities = np.zeros(_BUFFER_CAPACITY)
        self._negative_crops: dict[int, NegativeCrop | None] = {}
        self._generated_count = 0
        self._add_scenes(_INITIAL_BATCH_COUNT * batch_size)

    def sample_batch(self) -> SceneBatch:
        self._add_scenes(self._new_scene_count)
        probabilities = self._priorities / self._priorities.sum()
        slots = self._rng.choice(_BUFFER_CAPACITY, self._batch_size, replace=False, p=probabilities)
        planes = np.stack([_augment_planes(self._rng, self._planes[slot]) for slot in slots])
        return SceneBatch(slots, planes[:, 0], planes[:, 1], planes[:, 2] > 0, self._is_fully_labelled[slots])

    def update_priorities(self, slots: Ints, max_background_scores: Floats) -> None:
        """Prioritise each slot by its highest score on a background window, and collect the hard negatives."""
        self._priorities[slots] = 0.6 + 2.5 * max_background_scores * self._is_fully_labelled[slots]
        for slot in slots[max_background_scores > _HARD_NEGATIVE_SCORE].tolist():
            if crop := self._negative_crops.pop(slot, None):
                self._stream.hard_negatives.append(crop)

    def _add_scenes(self, count: int) -> None:
        for _ in range(count):
            scene, image = self._stream.pop_scene()
            slot = self._generated_count % _BUFFER_CAPACITY
            self._planes[slot] = image, scene.target, np.zeros_like(image) if scene.ignored is None else scene.ignored
            self._is_fully_labelled[slot] = scene.is_fully_labelled
            self._priorities[slot] = 1.5
            self._negative_crops[slot] = scene.negative_crop
            self._generated_count += 1


def _augment_planes(rng: Generator, planes: Gray) -> Gray:
    """Apply the same random geometric transform to an image, its target and its ignored pixels."""
    if rng.random() < 0.17:
        return _rotate_and_flip(rng, _reflect_beside_line(rng, planes))
    return _reflect_borders(rng, _rotate_and_flip(rng, planes))


def _reflect_beside_line(rng: Generator, planes: Gray) -> Gray:
    """Simulate a frame border beside the straightest crack or darkest line: crop there, and pad by reflection."""
    image, target, _ = planes
    strength = target if target.any() else 255 - image
    row_sums, column_sums = strength.sum(axis=1), strength.sum(axis=0)
    oriented, sums = (planes, row_sums) if row_sums.max() > column_sums.max() else (planes.swapaxes(1, 2), column_sums)
    if sums.argmax() > SCENE_PX // 2:
        oriented, sums = oriented[:, ::-1], sums[::-1]
    start = max(int(sums.argmax() - rng.integers(14)), 0)
    padding_px = STRIDE_PX if rng.random() < 0.6 else int(rng.integers(CELL_INSET_PX, 3 * STRIDE_PX))
    return np.pad(oriented[:, start:], ((0, 0), (padding_px, start), (0, 0)), "symmetric")[:, :SCENE_PX]


def _rotate_and_flip(rng: Generator, planes: Gray) -> Gray:
    """Apply a random symmetry of the square to the last two axes."""
    rotated = np.rot90(planes, int(rng.integers(4)), (-2, -1))
    return rotated[..., ::-1] if rng.random() < 0.5 else rotated


def _reflect_borders(rng: Generator, planes: Gray) -> Gray:
    """Simulate the detector's reflection padding on random sides: one stride before a frame, and up to three after."""
    planes = planes.copy()
    for oriented in (planes, planes.swapaxes(1, 2)):
        if rng.random() < 0.4:
            oriented[:, :STRIDE_PX] = oriented[:, 2 * STRIDE_PX - 1 : STRIDE_PX - 1 : -1]
        if rng.random() < 0.4:
            padding_px = int(rng.integers(CELL_INSET_PX, 3 * STRIDE_PX))
            oriented[:, -padding_px:] = oriented[:, -padding_px - 1 : -2 * padding_px - 1 : -1]
    return planes
