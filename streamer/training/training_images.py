"""Decodes the training images once, into a memory-mapped file that all scene generating processes share."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import cv2
import numpy as np

from streamer.arrays import Array
from streamer.errors import InputError
from streamer.files import wrap_write_errors
from streamer.training.datasets import Example
from streamer.training.label_refinement import estimate_tile_mask, refine_label


class StoredImage(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    sampling_weight: float

    def read_pixels(self) -> Array:
        return _map_file(self.path)[self.offset : self.offset + math.prod(self.shape)].reshape(self.shape)


@dataclass(frozen=True)
class TrainingImages:
    """Each list has one entry for each data set that has images of that kind."""

    segmented_sets: list[list[StoredImage]] = field(default_factory=list)
    """The output of `refine_label` for each cracked image that has a mask."""
    weakly_labelled_sets: list[list[StoredImage]] = field(default_factory=list)
    """The same for images with only an image-level label, whose masks are estimated."""
    negative_sets: list[list[StoredImage]] = field(default_factory=list)
    """Crack-free images."""

    @classmethod
    def from_datasets(cls, datasets: Iterable[Iterable[Example]], path: Path) -> Self:
        """Write the pixels to `path`, which must be new and must outlive the result."""
        images = cls()
        with wrap_write_errors(path), path.open("xb") as file:
            for dataset in datasets:
                images._add_dataset(dataset, file)
        if not images.segmented_sets and not images.weakly_labelled_sets:
            raise InputError(
                "no usable cracked image: provide masks, or close-ups in crack/, each crossed by a single dark crack"
            )
        return images

    def _add_dataset(self, examples: Iterable[Example], file: BinaryIO) -> None:
        segmented, weakly_labelled, negatives = [], [], []
        for example in examples:
            image, mask = example.read()
            ignored = example.read_ignored_pixels(image)
            if mask is None:
                if (mask := estimate_tile_mask(image)) is not None:
                    weakly_labelled.append(_store_image(file, refine_label(image, mask, ignored), image.size))
            elif mask.any():
                segmented.append(_store_image(file, refine_label(image, mask, ignored), image.size))
            elif not ignored.any():
                # A uniform image is an uninformative negative, so the weight is its area times its contrast.
                negatives.append(_store_image(file, image, image.size * (1 + cv2.meanStdDev(image)[1].item())))
        all_sets = self.segmented_sets, self.weakly_labelled_sets, self.negative_sets
        for sets, stored_images in zip(all_sets, (segmented, weakly_labelled, negatives), strict=True):
            if stored_images:
                sets.append(stored_images)


def _store_image(file: BinaryIO, pixels: Array, sampling_weight: float) -> StoredImage:
    stored_image = StoredImage(Path(file.name), file.tell(), pixels.shape, sampling_weight)
    file.write(pixels.tobytes())
    return stored_image


@cache
def _map_file(path: Path) -> Array:
    return np.asarray(np.memmap(path, np.uint8, "r"))
