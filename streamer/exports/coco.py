"""Writes the findings as a COCO instance segmentation data set, in the layout that CVAT and Datumaro import."""

from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path

import cv2
import msgspec
import numpy as np

from streamer.arrays import Array
from streamer.exports.dataset_directory import DatasetDirectory, replace_dataset
from streamer.exports.labelled_images import CLASS_NAMES, ImageSelector, get_class_index
from streamer.exports.labels import Label
from streamer.exports.polygons import build_polygons
from streamer.results.layout import COCO_DIRECTORY, replace_crack_images
from streamer.results.snapshot import InspectionSnapshot
from streamer.store.reader import StoreReader

_IMAGE_DIRECTORY, _ANNOTATION_FILE = "images/default", "annotations/instances_default.json"
_VERSION_1_ANNOTATION_FILE = "annotations.json"


def write_coco(snapshot: InspectionSnapshot, reader: StoreReader, output_directory: Path) -> None:
    directory = output_directory / COCO_DIRECTORY
    with replace_dataset(directory, _IMAGE_DIRECTORY, _ANNOTATION_FILE) as dataset:
        dataset.write_text(_ANNOTATION_FILE, _render_document(snapshot, reader, dataset))
    _remove_version_1_export(directory)


def _render_document(snapshot: InspectionSnapshot, reader: StoreReader, dataset: DatasetDirectory) -> Iterator[bytes]:
    """Yield the JSON in chunks, and write each image on the way. The annotations come first, and are never all held."""
    selector, images, annotation_ids = ImageSelector(snapshot, reader, dataset.find_photo), [], count(1)
    yield b'{"annotations":['
    for image_id, image in enumerate(selector.iter_images(), 1):
        dataset.write_image(f"{_IMAGE_DIRECTORY}/{image.name}", image.write_file, image.input_sha256)
        entry = {"id": image_id, "file_name": image.name, "width": image.size_wh[0], "height": image.size_wh[1]}
        images.append(entry | {"source_file": image.source_name, "frame_index": image.frame_index})
        for label, annotation_id in zip(image.labels, annotation_ids, strict=False):
            yield (b"," if annotation_id > 1 else b"") + _encode_annotation(label, annotation_id, image_id)
    omitted_count = selector.unlabelled_count + len(snapshot.omitted_findings)
    other_members = {
        "images": images,
        "categories": [{"id": id_, "name": name, "supercategory": ""} for id_, name in enumerate(CLASS_NAMES, 1)],
        "info": {"description": "Cracks outlined by crack-streamer's models", "omitted_findings": omitted_count},
        "licenses": [],
    }
    yield b"]," + msgspec.json.encode(other_members).removeprefix(b"{")


def _encode_annotation(label: Label, annotation_id: int, image_id: int) -> bytes:
    finding, (polygons, pixel_count) = label.finding, build_polygons(label.outline)
    x, y, width, height = bbox_xywh = cv2.boundingRect(np.concatenate(label.outline))
    numerals = _list_numerals((10 * max(x + width, y + height)).bit_length())
    texts = (
        numerals.take((10 * polygon + 0.5).astype(np.intp)).tobytes().translate(None, b"\0") for polygon in polygons
    )
    annotation = {
        "id": annotation_id,
        "image_id": image_id,
        "category_id": get_class_index(finding) + 1,
        "bbox": bbox_xywh,
        "area": pixel_count,
        "segmentation": [msgspec.Raw(b"[" + text[:-1] + b"]") for text in texts],
        "iscrowd": 0,
        "score": finding.crack.score,
        "crack_id": finding.crack.id,
        "decision": finding.decision,
    }
    return msgspec.json.encode(annotation)


@cache
def _list_numerals(bit_count: int) -> Array:
    """Return "0.0,", "0.1," and so on, padded with NUL. Looking coordinates up is faster than formatting them."""
    numerals = np.array([b"%d.%d," % divmod(tenths, 10) for tenths in range(1 << bit_count)])
    return numerals.astype("S8").view(np.uint64) if numerals.itemsize <= 8 else numerals  # Integers are copied faster.


def _remove_version_1_export(directory: Path) -> None:
    """Version 0.1 wrote annotations.json and images/<crack id>.jpg, and replaced them in each export."""
    if (path := directory / _VERSION_1_ANNOTATION_FILE).is_file():
        with replace_crack_images(directory):
            path.unlink()
