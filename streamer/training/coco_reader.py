"""Reads COCO instance annotations, as `export --coco`, CVAT, Datumaro, Label Studio and Roboflow write them."""

import codecs
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from streamer.arrays import Ints
from streamer.errors import InputError
from streamer.training.annotations import ImageAnnotation, Shape, parse_split, select_crack_shapes
from streamer.training.image_lookup import ImageLookup

_Id = int | str
_Coordinate = Annotated[float, msgspec.Meta(ge=-1e7, le=1e7)]
_Length = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class _RunLengths(msgspec.Struct):
    size: tuple[_Length, _Length]
    """The height and the width."""
    counts: list[_Length] | str


class _Annotation(msgspec.Struct):
    image_id: _Id
    category_id: _Id
    segmentation: list[list[_Coordinate] | _Coordinate] | _RunLengths | None = None


class _Image(msgspec.Struct):
    id: _Id
    file_name: str
    width: _Length | None = None
    height: _Length | None = None


class _Category(msgspec.Struct):
    id: _Id
    name: str
    supercategory: str | None = None


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]
    info: Any = None


def find_coco_files(directory: Path) -> list[Path]:
    """Datumaro writes the same images to a file for each task, of which only `instances` is used."""
    if instance_paths := sorted(directory.glob("annotations/instances_*.json")):
        paths = list(directory.glob("*.json"))
    else:
        paths = [*directory.glob("*.json"), *directory.glob("annotations/*.json")]
    return instance_paths + [
        path
        for path in sorted(paths)
        if path.is_file()
        and not path.name.startswith(".")
        and any(key in _read_bytes(path) for key in (b'"file_name"', b'"annotations"'))
    ]


def read_coco_file(path: Path) -> list[ImageAnnotation]:
    try:
        document = msgspec.json.decode(_read_bytes(path), type=_Document, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not a valid COCO file ({error}); export the labels as COCO or YOLO") from None
    class_names = {str(category.id): category.name for category in document.categories}
    # Roboflow lists the project's name as a parent category, which has no shapes.
    parent_names = {
        category.supercategory for category in document.categories if category.supercategory != category.name
    }
    used_ids = {str(annotation.category_id) for annotation in document.annotations}
    class_names = {key: name for key, name in class_names.items() if key in used_ids or name not in parent_names}
    images = {str(image.id): image for image in document.images}
    if len(images) < len(document.images):
        raise InputError(f"{path}: two images have the same id")
    shapes_by_image_id = defaultdict(list)
    for index, annotation in enumerate(document.annotations):
        try:
            image, class_name = images[str(annotation.image_id)], class_names[str(annotation.category_id)]
            shapes_by_image_id[image.id].append(_convert_annotation(annotation, image, class_name))
        except KeyError as error:
            raise InputError(f"{path}: annotations[{index}] refers to the unknown image or category {error}") from None
        except ValueError as error:
            raise InputError(f"{path}: annotations[{index}] {error}") from None
    root = path.parent.parent if path.parent.name == "annotations" else path.parent
    subset = path.stem.removeprefix("instances_")
    base_directories = [root / "images" / subset, root / subset, root / "images", root]
    lookup, annotations = ImageLookup(root), []
    split = parse_split(subset) or parse_split(subset.rpartition("_")[2])
    # Label Studio displays a photo upright, but scales its coordinates by the size in which it is stored.
    is_size_reliable = not (isinstance(document.info, dict) and document.info.get("contributor") == "Label Studio")
    for image in document.images:
        if (image_path := lookup.find_image(image.file_name, base_directories)) is None:
            raise InputError(
                f"{path}: cannot find the image {image.file_name!r}; "
                f"export with images, or copy them to {root / 'images'}"
            )
        size_wh = (image.width or 0, image.height or 0) if is_size_reliable else None
        annotations.append(ImageAnnotation(image_path, path, split, shapes_by_image_id[image.id], size_wh))
    return select_crack_shapes(annotations, class_names.values(), path)


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _convert_annotation(annotation: _Annotation, image: _Image, class_name: str) -> Shape:
    segmentation = annotation.segmentation or []
    if not (image.width and image.height):
        raise ValueError(f"is on {image.file_name!r}, which has no width or height")
    if isinstance(segmentation, _RunLengths):
        counts = segmentation.counts
        run_lengths = _decompress_run_lengths(counts) if isinstance(counts, str) else np.array(counts, np.int64)
        has_image_size = segmentation.size == (image.height, image.width)
        if not has_image_size or (run_lengths < 0).any() or run_lengths.sum() != image.width * image.height:
            raise ValueError(f"has run lengths that do not fit its image of {image.width}×{image.height}")
        return Shape(class_name, run_lengths=run_lengths)
    # Some tools write a single polygon as a flat list.
    rings: list[Any] = [ring for ring in segmentation if isinstance(ring, list)] or [segmentation]
    if any(len(ring) % 2 for ring in rings):
        raise ValueError("has a polygon with an odd number of coordinates")
    polygons = (np.array(ring, float).reshape(-1, 2) / (image.width, image.height) for ring in rings)
    return Shape(class_name, [polygon for polygon in polygons if len(polygon) >= 3])


def _decompress_run_lengths(text: str) -> Ints:
    """A character holds five bits and a continuation flag. From index 3, value i is relative to run i - 2."""
    run_lengths: list[int] = []
    value = shift = 0
    for character in text:
        if not 0 <= (code := ord(character) - ord("0")) < 64 or shift > 35:
            raise ValueError("has invalid compressed run lengths")
        value, shift = value | (code & 0x1F) << shift, shift + 5
        if not code & 0x20:
            value -= (1 << shift) if code & 0x10 else 0
            run_lengths.append(value + (run_lengths[-2] if len(run_lengths) > 2 else 0))
            value = shift = 0
    return np.array(run_lengths, np.int64)
