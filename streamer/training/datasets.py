"""Finds labelled images in a directory, inferring the kind of label from the directory layout."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from streamer.arrays import Gray, Mask
from streamer.errors import InputError
from streamer.events import CrackType
from streamer.sources.photo import PHOTO_SUFFIXES, read_photo_luma
from streamer.training.annotated_datasets import read_annotations
from streamer.training.annotations import ImageAnnotation
from streamer.training.listed_types import read_listed_types

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Example:
    path: Path
    is_cracked: bool
    """The image-level label that the directory layout implies. A mask takes precedence over it."""
    mask_path: Path | None = None
    listed_type: CrackType | None = None
    """The crack type in the data set's `types.csv`, or else the class that all of the image's shapes have."""
    annotation: ImageAnnotation | None = None
    """The shapes from a COCO or YOLO data set. `mask_path` is then the annotation file."""

    def read(self) -> tuple[Gray, Mask | None]:
        """Return the image and its mask. The mask is None for a cracked image with only an image-level label."""
        image = read_photo_luma(self.path)
        if self.mask_path is None:
            return image, None if self.is_cracked else np.zeros_like(image)
        if self.annotation:
            return image, self.annotation.draw_mask((image.shape[1], image.shape[0]))
        return image, _read_mask(self.mask_path, image)

    def read_ignored_pixels(self, image: Gray) -> Mask:
        """Return 255 on the pixels of `image` whose label is unknown, from the optional `ignore/` directory."""
        path = self.mask_path and self.mask_path.parent.parent / "ignore" / self.mask_path.name
        return _read_mask(path, image) if path and path.is_file() else np.zeros_like(image)


def find_examples(directory: Path, splits: tuple[str, ...]) -> list[Example]:
    """Return the examples in `splits`. A directory without split subdirectories serves as both `train` and `test`."""
    if not directory.exists():
        raise InputError(f"{directory}: no such directory")
    if (annotations := read_annotations(directory, splits)) is not None:
        examples = [_convert_annotation(annotation) for annotation in annotations]
    elif any((directory / split).is_dir() for split in SPLITS):
        examples = [example for split in splits for example in _find_split_examples(directory / split)]
    else:
        examples = [] if splits == ("val",) else _find_split_examples(directory)
    csv_path = directory / "types.csv"
    listed_types = read_listed_types(csv_path) if csv_path.is_file() else {}
    return [replace(example, listed_type=listed_types.get(example.path, example.listed_type)) for example in examples]


def describe_examples(examples: list[Example]) -> str:
    """Summarise the example count by kind of label, so that the user notices a wrong directory layout."""
    counts = Counter(_get_label_kind(example) for example in examples)
    return ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "no images"


def _read_mask(path: Path, image: Gray) -> Mask:
    mask = read_photo_luma(path)
    if mask.shape != image.shape:
        raise InputError(f"{path}: the mask is {_format_size(mask)} but its image is {_format_size(image)}")
    # Labelling tools write set pixels as 1 or as 255.
    return np.where(mask > mask.max() // 2, 255, 0).astype(np.uint8)


def _convert_annotation(annotation: ImageAnnotation) -> Example:
    """A box only tells that the image is cracked."""
    mask_path = None if annotation.has_only_boxes else annotation.annotation_path
    return Example(annotation.image_path, bool(annotation.shapes), mask_path, annotation.crack_type, annotation)


def _get_label_kind(example: Example) -> str:
    if example.mask_path:
        return "with masks"
    return "cracked" if example.is_cracked else "crack-free"


def _find_split_examples(directory: Path) -> list[Example]:
    if (directory / "images").is_dir():
        mask_paths = {path.stem: path for path in _list_images(directory / "masks")}
        image_paths = _list_images(directory / "images")
        for path in image_paths:
            if path.stem not in mask_paths:
                raise InputError(f"{path}: no mask named {path.stem}.png in {directory / 'masks'}")
        return [Example(path, is_cracked=True, mask_path=mask_paths[path.stem]) for path in image_paths]
    if (directory / "crack").is_dir() or (directory / "clear").is_dir():
        return [
            Example(path, is_cracked=name == "crack")
            for name in ("crack", "clear")
            for path in _list_images(directory / name)
        ]
    if (name := directory.resolve().name) in ("crack", "images", "masks"):
        raise InputError(f"{directory}: its images would be labelled crack-free; pass the parent directory of {name}/")
    if (parent := directory.resolve().parent).name == "images" and any(
        (parent.parent / name).is_dir() for name in ("annotations", "labels")
    ):
        raise InputError(f"{directory}: its images would be labelled crack-free; pass {parent.parent}")
    return [Example(path, is_cracked=False) for path in _list_images(directory)]


def _list_images(directory: Path) -> list[Path]:
    return sorted(
        path for path in directory.glob("*") if path.suffix.lower() in PHOTO_SUFFIXES and not path.name.startswith(".")
    )


def _format_size(image: Gray) -> str:
    return f"{image.shape[1]}×{image.shape[0]}"
