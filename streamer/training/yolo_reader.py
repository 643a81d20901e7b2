"""Reads YOLO segmentation labels, as `export --yolo`, CVAT, Label Studio, Roboflow and Ultralytics write them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from streamer.errors import InputError
from streamer.training.annotations import ImageAnnotation, Shape, parse_split, select_crack_shapes
from streamer.training.image_lookup import ImageLookup, list_images_recursively

_CLASS_FILES = ("classes.txt", "obj.names", "labels/classes.txt")
_MIN_POLYGON_VALUE_COUNT = 6
_MAX_OVERSHOOT = 0.5
"""A polygon may extend beyond the image by this fraction. Larger coordinates must be pixels."""
_UNNAMED_CLASS = "crack"


class _Description(msgspec.Struct):
    names: list[str | int] | dict[int, str | int]
    path: str | None = None


def find_yolo_description(directory: Path) -> Path | None:
    paths = [directory / "data.yaml", *sorted(directory.glob("[!.]*.yaml")), *sorted(directory.glob("[!.]*.yml"))]
    return next((path for path in paths if path.is_file() and (path == paths[0] or "names" in _read_text(path))), None)


def has_yolo_labels(directory: Path) -> bool:
    return any((directory / name).is_file() for name in _CLASS_FILES) or any(directory.glob("labels/**/*.txt"))


def read_yolo_description(path: Path) -> list[ImageAnnotation]:
    """Read the data set that a data.yaml describes."""
    try:
        document = msgspec.yaml.decode(_read_text(path), type=dict[str, Any])
        description = msgspec.convert(document, _Description, strict=False)
        # CVAT uses each subset's own name as the key, with a text file as the value.
        entries_by_subset = {
            key: msgspec.convert([value] if isinstance(value, str) else value, list[str])
            for key, value in document.items()
            if value and (parse_split(key) or str(value).endswith(".txt"))
        }
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: not a valid YOLO data set description: {' '.join(str(error).split())}") from None
    names = description.names
    class_names = {index: str(name) for index, name in (enumerate(names) if isinstance(names, list) else names.items())}
    images = [
        (image_path, parse_split(subset))
        for subset, entries in entries_by_subset.items()
        for entry in entries
        for image_path in _iter_entry_images(path, description, entry, subset)
    ]
    return _read_labels(images or _list_directory_images(path.parent), class_names, path)


def read_yolo_directory(directory: Path) -> list[ImageAnnotation]:
    """Read a data set that has no data.yaml. If it lists no class names either, every class is a crack."""
    class_path = next((directory / name for name in _CLASS_FILES if (directory / name).is_file()), None)
    class_names = dict(enumerate(map(str.strip, _read_text(class_path).splitlines()))) if class_path else {}
    return _read_labels(_list_directory_images(directory), class_names, directory)


def _iter_entry_images(description_path: Path, description: _Description, entry: str, subset: str) -> Iterator[Path]:
    """`entry` is a directory, or a text file that lists images. Roboflow prefixes it with a wrong "../"."""
    root, entry = description_path.parent, entry.replace("\\", "/")
    candidates = root / entry.removeprefix("../"), root / (description.path or "") / entry
    if (path := next(filter(os.path.exists, candidates), None)) is None:
        if subset not in ("val", "test"):  # Roboflow lists these even if they are empty.
            raise InputError(f"{description_path}: {subset} is {entry!r}, which does not exist")
    elif path.is_dir():
        yield from list_images_recursively(path)
    else:
        lookup = ImageLookup(root)
        for name in filter(None, map(str.strip, _read_text(path).splitlines())):
            # CVAT prefixes each name with "data/".
            image_path = lookup.find_image(name.removeprefix("data/"), [path.parent, path.parent / "data", root])
            if image_path is None:
                raise InputError(f"{path}: cannot find the image {name!r}; export with images")
            yield image_path


def _list_directory_images(directory: Path) -> list[tuple[Path, str | None]]:
    paths = list_images_recursively(directory / "images" if (directory / "images").is_dir() else directory)
    return [
        (path, next(filter(None, map(parse_split, path.relative_to(directory).parent.parts)), None)) for path in paths
    ]


def _read_labels(
    images: list[tuple[Path, str | None]], class_names: dict[int, str], location: Path
) -> list[ImageAnnotation]:
    """An image without a label file has no cracks."""
    if not images:
        raise InputError(f"{location}: the data set has no images; export with images, or copy them to images/")
    annotations, has_label_file = [], False
    for image_path, split in images:
        label_path = _get_label_path(image_path)
        has_label_file |= (is_labelled := label_path.is_file())
        shapes = list(_parse_label_file(label_path, class_names)) if is_labelled else []
        annotations.append(ImageAnnotation(image_path, label_path, split, shapes))
    if not has_label_file:
        raise InputError(f"{location}: no image has a label file, such as {annotations[0].annotation_path}")
    return select_crack_shapes(annotations, class_names.values() or [_UNNAMED_CLASS], location)


def _get_label_path(image_path: Path) -> Path:
    """The label is beside the image, or else at the same path with the last `images` directory replaced by `labels`."""
    sibling_path = image_path.with_suffix(".txt")
    image_directory = next((parent for parent in image_path.parents if parent.name == "images"), None)
    if image_directory is None or sibling_path.is_file():
        return sibling_path
    return image_directory.with_name("labels") / sibling_path.relative_to(image_directory)


def _parse_label_file(path: Path, class_names: dict[int, str]) -> Iterator[Shape]:
    """A line is a class index, and then a box or a polygon. A score or a track id may follow."""
    for line_number, line in enumerate(_read_text(path).splitlines(), 1):
        if not (words := line.split()):
            continue
        location = f"{path}, line {line_number}"
        try:
            class_index, *values = map(float, words)
        except ValueError:
            raise InputError(f"{location}: expected a class index and coordinates, not {line[:40]!r}") from None
        if class_names and class_index not in class_names:
            raise InputError(f"{location}: class {words[0]} is not among the {len(class_names)} class names")
        if len(values) < 4:
            raise InputError(f"{location}: expected at least 4 coordinates, not {len(values)}")
        points = np.reshape(values[: len(values) // 2 * 2], (-1, 2))
        if not (np.abs(points - 0.5) <= 0.5 + _MAX_OVERSHOOT).all():
            raise InputError(f"{location}: coordinates must be fractions of the image's size, from 0 to 1")
        class_name = class_names[int(class_index)] if class_names else _UNNAMED_CLASS
        yield Shape(class_name, [points] if points.size >= _MIN_POLYGON_VALUE_COUNT else [])


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
