"""Writes the findings as a segmentation data set in the YOLO format of Ultralytics."""

from pathlib import Path, PurePosixPath

import numpy as np

from streamer.exports.dataset_directory import replace_dataset
from streamer.exports.labelled_images import CLASS_NAMES, ImageSelector, get_class_index
from streamer.exports.labels import Label
from streamer.exports.polygons import build_polygons, join_polygons
from streamer.results.layout import YOLO_DIRECTORY
from streamer.results.snapshot import InspectionSnapshot
from streamer.store.reader import StoreReader

_IMAGE_DIRECTORY, _LABEL_DIRECTORY = "images/train", "labels/train"
_DESCRIPTION = f"""\
# Cracks outlined by crack-streamer's models. Each label file has one line for each crack.
train: {_IMAGE_DIRECTORY}
# Ultralytics requires a validation split. Replace this with images of another site before you rely on its scores.
val: {_IMAGE_DIRECTORY}
names:
""" + "".join(f"  {index}: {name}\n" for index, name in enumerate(CLASS_NAMES))


def write_yolo(snapshot: InspectionSnapshot, reader: StoreReader, output_directory: Path) -> None:
    with replace_dataset(
        output_directory / YOLO_DIRECTORY, _IMAGE_DIRECTORY, f"{_LABEL_DIRECTORY}/[!.]*.txt"
    ) as dataset:
        for image in ImageSelector(snapshot, reader, dataset.find_photo).iter_images():
            dataset.write_image(f"{_IMAGE_DIRECTORY}/{image.name}", image.write_file, image.input_sha256)
            text = "".join(_format_label(label, image.size_wh) for label in image.labels)
            dataset.write_text(f"{_LABEL_DIRECTORY}/{PurePosixPath(image.name).stem}.txt", [text.encode()])
        dataset.write_text("data.yaml", [_DESCRIPTION.encode()])


def _format_label(label: Label, size_wh: tuple[int, int]) -> str:
    """A line holds one polygon, in fractions of the image's size, so the parts of a crack are joined."""
    fractions = np.clip(join_polygons(build_polygons(label.outline)[0]) / size_wh, 0, 1)
    return f"{get_class_index(label.finding)}{' %.6f' * fractions.size}\n" % tuple(fractions.ravel().tolist())
