"""The shapes that a labelling tool has drawn on an image, and their conversion to a crack mask."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from streamer.arrays import Floats, Ints, Mask
from streamer.errors import InputError
from streamer.events import CrackType
from streamer.plurals import format_count
from streamer.training.listed_types import parse_crack_type

log = logging.getLogger(__name__)

_CRACK_NAME_PATTERN = re.compile(r"crack|^untyped$", re.IGNORECASE)
_NEGATION_PATTERN = re.compile(
    r"(?<![a-z])(no|non|not|un|without)[\W_]*(a[\W_]+)?crack|crack[\W_]*(free|less)", re.IGNORECASE
)
_SPLIT_PATTERN = re.compile(r"(train|val|test)(ing|id|idation)?\d*", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Shape:
    """It has polygons, or run lengths, or neither if it is only a bounding box."""

    class_name: str
    polygons: Sequence[Floats] = ()
    """Each is (x, y) in fractions of the image's width and height."""
    run_lengths: Ints | None = None
    """Of background and crack alternately, in column-major order."""

    @property
    def is_box(self) -> bool:
        return not self.polygons and self.run_lengths is None


@dataclass(frozen=True, eq=False)
class ImageAnnotation:
    image_path: Path
    annotation_path: Path
    split: str | None
    shapes: Sequence[Shape]
    size_wh: tuple[int, int] | None = None
    """The size that the image must have. None if the coordinates apply at any size."""

    @property
    def has_only_boxes(self) -> bool:
        return bool(self.shapes) and all(shape.is_box for shape in self.shapes)

    @property
    def crack_type(self) -> CrackType | None:
        """The type that all shapes have, if any."""
        shapes = [shape for shape in self.shapes if not shape.is_box] or self.shapes
        crack_types = {parse_crack_type(shape.class_name) for shape in shapes}
        return crack_types.pop() if len(crack_types) == 1 else None

    def draw_mask(self, size_wh: tuple[int, int]) -> Mask:
        if self.shapes and self.size_wh not in (None, size_wh):
            raise InputError(
                f"{self.annotation_path}: {self.image_path.name} was labelled with width and height {self.size_wh}, "
                f"but it has {size_wh} when upright"
            )
        mask = np.zeros(size_wh[::-1], np.uint8)
        for shape in self.shapes:
            for polygon in shape.polygons:
                fill_polygon(mask, polygon * size_wh)
            if (run_lengths := shape.run_lengths) is not None:
                mask[(np.arange(len(run_lengths)) % 2 > 0).repeat(run_lengths).reshape(size_wh).T] = 255
        return mask


def fill_polygon(mask: Mask, polygon: Floats) -> None:
    """Set the pixels whose centres are inside `polygon`, by the even-odd rule.

    `cv2.fillPoly` also sets every pixel that an edge touches, which would widen a hairline by half.
    """
    left, top = np.ceil(polygon.min(axis=0) - 0.5).clip(0, mask.shape[::-1]).astype(int)
    right, bottom = np.ceil(polygon.max(axis=0) - 0.5).clip(0, mask.shape[::-1]).astype(int)
    starts, ends = polygon, np.roll(polygon, -1, axis=0)
    # Each edge is directed downwards, so that the two sides of a cut of zero width cancel exactly.
    is_upward = starts[:, 1:] > ends[:, 1:]
    starts, ends = np.where(is_upward, ends, starts), np.where(is_upward, starts, ends)
    first_rows, end_rows = np.ceil(np.stack([starts[:, 1], ends[:, 1]]) - 0.5).clip(top, bottom).astype(int)
    row_counts = end_rows - first_rows
    rows = np.arange(row_counts.sum()) + (end_rows - row_counts.cumsum()).repeat(row_counts)
    (start_x, start_y), (end_x, end_y) = starts.repeat(row_counts, axis=0).T, ends.repeat(row_counts, axis=0).T
    crossings_x = start_x + (rows + 0.5 - start_y) * (end_x - start_x) / (end_y - start_y)
    toggles = np.zeros((bottom - top, right - left + 1), np.uint8)
    np.bitwise_xor.at(toggles, (rows - top, np.ceil(crossings_x - 0.5).clip(left, right).astype(int) - left), 255)
    mask[top:bottom, left:right] |= np.bitwise_xor.accumulate(toggles, axis=1)[:, :-1]


def parse_split(name: str) -> str | None:
    """Return "train", "val" or "test" for a subset name such as "Train", "valid" or "val2017"."""
    return match[1].lower() if (match := _SPLIT_PATTERN.fullmatch(name)) else None


def select_crack_shapes(
    annotations: list[ImageAnnotation], class_names: Collection[str], location: Path
) -> list[ImageAnnotation]:
    """Drop the shapes of other classes, such as spalling or joints, which then count as background.

    A class is a crack if it is named after a crack type or has "crack" in its name, or if it is the only class.
    """
    counts = Counter(shape.class_name for annotation in annotations for shape in annotation.shapes)
    candidates = {name for name in class_names if not _NEGATION_PATTERN.search(name)}
    crack_names = {name for name in candidates if parse_crack_type(name) or _CRACK_NAME_PATTERN.search(name)}
    if not crack_names and len(counts) > 1:
        names = ", ".join(map(repr, sorted(counts)[:10]))
        raise InputError(f'{location}: cannot tell which classes are cracks among {names}; put "crack" in their names')
    crack_names = crack_names or candidates
    for name in sorted(counts.keys() - crack_names):
        log.warning("%s: %s of class %r count as background", location, format_count(counts[name], "shape"), name)
    return [
        replace(annotation, shapes=[shape for shape in annotation.shapes if shape.class_name in crack_names])
        for annotation in annotations
    ]
