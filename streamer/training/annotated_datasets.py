"""Recognises a COCO or YOLO data set, and selects the images of its splits."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from streamer.errors import InputError
from streamer.plurals import format_count
from streamer.training.annotations import ImageAnnotation, parse_split
from streamer.training.coco_reader import find_coco_files, read_coco_file
from streamer.training.yolo_reader import (
    find_yolo_description,
    has_yolo_labels,
    read_yolo_description,
    read_yolo_directory,
)

log = logging.getLogger(__name__)

_NATIVE_DIRECTORIES = ("masks", "crack", "clear")


def read_annotations(path: Path, splits: tuple[str, ...]) -> list[ImageAnnotation] | None:
    """`path` is a directory, a COCO file or a data.yaml. Return None for a directory in another layout.

    A data set that has no `val` or `test` split serves as both `train` and `test`.
    """
    if (annotations := _read_dataset(path)) is None:
        return None
    annotations = _remove_duplicates(annotations)
    if any(not shape.is_box for annotation in annotations for shape in annotation.shapes):
        annotations = _remove_ambiguous_images(annotations, path)
    if all(annotation.split in (None, "train") for annotation in annotations):
        return [] if splits == ("val",) else annotations
    selected = (annotation for annotation in annotations if (annotation.split or "train") in splits)
    return list({annotation.image_path: annotation for annotation in selected}.values())


def _read_dataset(path: Path) -> list[ImageAnnotation] | None:
    if path.is_file():
        if path.suffix.lower() == ".json":
            return read_coco_file(path)
        if path.suffix.lower() in (".yaml", ".yml"):
            return read_yolo_description(path)
        raise InputError(
            f"{path}: expected a directory, a COCO .json file or a YOLO .yaml file; unpack an archive first"
        )
    splits_by_directory = {child: split for child in sorted(path.glob("*/")) if (split := parse_split(child.name))}
    if any((directory / name).is_dir() for directory in (path, *splits_by_directory) for name in _NATIVE_DIRECTORIES):
        return None
    if coco_paths := find_coco_files(path):
        return [annotation for coco_path in coco_paths for annotation in read_coco_file(coco_path)]
    if description_path := find_yolo_description(path):
        return read_yolo_description(description_path)
    if has_yolo_labels(path):
        return read_yolo_directory(path)
    datasets = {directory: _read_dataset(directory) for directory in splits_by_directory}
    if all(dataset is None for dataset in datasets.values()):
        return None
    for directory, dataset in datasets.items():
        if dataset is None and any(directory.iterdir()):
            raise InputError(f"{directory}: no COCO or YOLO labels, although the other splits have them")
    return [
        replace(annotation, split=split)
        for directory, split in splits_by_directory.items()
        for annotation in datasets[directory] or ()
    ]


def _remove_duplicates(annotations: list[ImageAnnotation]) -> list[ImageAnnotation]:
    """An image that is listed for training is in no other split."""
    first_annotations: dict[str, ImageAnnotation] = {}
    unique_annotations = []
    for annotation in sorted(annotations, key=lambda annotation: annotation.split not in (None, "train")):
        first = first_annotations.setdefault(os.path.abspath(annotation.image_path), annotation)  # noqa: PTH100
        if first is annotation or first.split not in (None, "train", annotation.split):
            unique_annotations.append(annotation)
        elif first.split == annotation.split and first.annotation_path != annotation.annotation_path:
            raise InputError(
                f"{annotation.image_path} is labelled in both {first.annotation_path} and "
                f"{annotation.annotation_path}; pass the file to use"
            )
    return unique_annotations


def _remove_ambiguous_images(annotations: list[ImageAnnotation], path: Path) -> list[ImageAnnotation]:
    """Label Studio adds a box to each imported polygon. A box without one is either a leftover or a new crack."""
    if ambiguous := [annotation for annotation in annotations if annotation.has_only_boxes]:
        message = "%s: left out %s with boxes but no polygon, such as %s; outline the cracks, or delete the boxes"
        log.warning(message, path, format_count(len(ambiguous), "image"), ambiguous[0].image_path.name)
    return [annotation for annotation in annotations if not annotation.has_only_boxes]
