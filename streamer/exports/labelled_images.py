"""Selects the images of a COCO or YOLO data set: each photo whole, and the evidence crops of other inputs."""

import filecmp
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
from PIL import ExifTags

from streamer.events import CRACK_TYPES
from streamer.exports.labels import FrameLabels, Label, OutlinedView, iter_frame_labels
from streamer.plurals import format_count
from streamer.results.snapshot import Finding, InspectionSnapshot, SourcePass
from streamer.sources.photo import read_photo_bgr
from streamer.sources.pillow_pages import open_image
from streamer.sources.source import MAX_PHOTO_PIXELS
from streamer.store.reader import StoreReader

log = logging.getLogger(__name__)

CLASS_NAMES = (*CRACK_TYPES, "untyped")

_COPIED_FORMATS = {".jpg": ("JPEG", "MPO"), ".jpeg": ("JPEG", "MPO"), ".png": ("PNG",)}
_JPEG_QUALITY, _MAX_JPEG_SIDE_PX = 95, 65_500
_PNG_BIT_DEPTH_OFFSET = 24
_MAX_STEM_CHARACTERS = 50
"""At four bytes for each character, a name with its suffixes still fits the usual limit of 255 bytes."""


@dataclass(frozen=True)
class LabelledImage:
    name: str
    """A file name, whose stem is unique in the data set in any letter case."""
    size_wh: tuple[int, int]
    labels: list[Label]
    source_name: str
    frame_index: int
    write_file: Callable[[Path], object]
    input_sha256: str | None = None
    """Set for a whole photo."""


def get_class_index(finding: Finding) -> int:
    return CLASS_NAMES.index(finding.crack_type or "untyped")


class ImageSelector:
    def __init__(
        self, snapshot: InspectionSnapshot, reader: StoreReader, find_photo: Callable[[str], Path | None]
    ) -> None:
        """`find_photo` returns the image of an earlier export by its input's SHA-256. That image keeps its name."""
        self._snapshot, self._reader = snapshot, reader
        self._exported_paths = {
            source_pass.id: path
            for source_pass in snapshot.current_passes
            if (file := source_pass.provenance.file) and file.sha256 and (path := find_photo(file.sha256))
        }
        self._stem_counts = {path.stem.casefold(): 1 for path in self._exported_paths.values()}
        self._unlabelled_ids = {finding.crack.id for finding in snapshot.unrejected_findings}
        self._unavailable_photos: list[str] = []

    @property
    def unlabelled_count(self) -> int:
        """After `iter_images`, the number of findings whose evidence was pruned, so that no image labels them."""
        return len(self._unlabelled_ids)

    def iter_images(self) -> Iterator[LabelledImage]:
        """A photo without a finding is included, as an example without cracks."""
        passes = {source_pass.input_id: source_pass for source_pass in self._snapshot.current_passes}
        unvisited_passes, findings = dict(passes), self._snapshot.unrejected_findings
        for finding in self._snapshot.omitted_findings:  # Its photos are not examples without cracks.
            for view in finding.list_views():
                unvisited_passes.pop(self._snapshot.passes[view.pass_id].input_id, None)
        for frame in iter_frame_labels(self._snapshot, self._reader, findings, findings):
            source_pass = passes[frame.key[0]]
            unvisited_passes.pop(source_pass.input_id, None)
            photo = None if frame.has_pruned_label else self._select_photo(source_pass, frame.label_frame)
            for image in [photo] if photo else self._iter_crops(source_pass, frame):
                self._unlabelled_ids.difference_update(label.finding.crack.id for label in image.labels)
                yield image
        yield from filter(None, (self._select_photo(source_pass, list) for source_pass in unvisited_passes.values()))
        if photos := self._unavailable_photos:
            message = (
                "%s changed or missing since the analysis, such as %s; only the crops of their cracks are exported"
            )
            log.warning(message, format_count(len(photos), "photo"), photos[0])
        if self._unlabelled_ids:
            message = "the data set omits %s whose evidence was removed by disk_budget_mb"
            log.warning(message, format_count(self.unlabelled_count, "finding"))

    def _select_photo(self, source_pass: SourcePass, get_labels: Callable[[], list[Label]]) -> LabelledImage | None:
        """Return None unless the input is a single photo that labelling tools can open, and a copy of it exists."""
        file, frame, path = source_pass.provenance.file, source_pass.last_frame, source_pass.local_path
        if not (file and frame and file.is_photo and source_pass.is_complete and frame.frame_index == 0):
            return None
        if frame.size_wh[0] * frame.size_wh[1] > MAX_PHOTO_PIXELS or max(frame.size_wh) > _MAX_JPEG_SIDE_PX:
            return None
        exported_path = self._exported_paths.get(source_pass.id)
        if file.matches_file(path):
            stem = exported_path.stem if exported_path else self._reserve_stem(_get_stem(source_pass))
            is_copied = _is_portable_photo(path)
            name = stem + (path.suffix.lower() if is_copied else ".jpg")
            write_file = partial(_copy_photo if is_copied else _convert_photo, path)
        elif exported_path:  # The memory card may have been erased, so this may be the only copy.
            name, write_file = exported_path.name, partial(_copy_photo, exported_path)
        else:
            self._unavailable_photos.append(source_pass.status.location)
            return None
        return LabelledImage(name, frame.size_wh, get_labels(), source_pass.name, 0, write_file, file.sha256)

    def _iter_crops(self, source_pass: SourcePass, frame: FrameLabels) -> Iterator[LabelledImage]:
        frame_index = frame.key[1]
        for view in _select_outermost_crops(frame.list_labelled_views()):
            if jpeg := self._reader.read_evidence_jpeg(view.crack.evidence_id):
                left, top, right, bottom = view.crop_box
                stem = self._reserve_stem(f"{_get_stem(source_pass)}-{frame_index:06d}-{view.crack.id[:8]}")
                size_wh, write_file = (right - left, bottom - top), partial(Path.write_bytes, data=jpeg)
                yield LabelledImage(
                    f"{stem}.jpg", size_wh, frame.label_crop(view), source_pass.name, frame_index, write_file
                )

    def _reserve_stem(self, stem: str) -> str:
        unique_stem = stem
        while unique_stem.casefold() in self._stem_counts:
            self._stem_counts[stem.casefold()] += 1
            unique_stem = f"{stem}-{self._stem_counts[stem.casefold()]}"
        self._stem_counts[unique_stem.casefold()] = 1
        return unique_stem


def _select_outermost_crops(views: list[OutlinedView]) -> list[OutlinedView]:
    """Omit each crop that lies within another, which labels its crack already."""
    views = list({view.crop_box: view for view in views}.values())
    if len(views) < 2:
        return views
    signed_boxes = np.array([view.crop_box for view in views]) * (-1, -1, 1, 1)
    return [view for view, box in zip(views, signed_boxes, strict=True) if (signed_boxes >= box).all(axis=1).sum() == 1]


def _get_stem(source_pass: SourcePass) -> str:
    """Return the input's relative path, without its suffix and the characters that need escaping in a URL."""
    name = source_pass.name.removesuffix(PurePosixPath(source_pass.name).suffix)
    return re.sub(r"[^\w-]+", "_", name)[-_MAX_STEM_CHARACTERS:]


def _is_portable_photo(path: Path) -> bool:
    """Tools differ in their formats, and in whether they apply an EXIF orientation, transparency and 16 bits."""
    if not (formats := _COPIED_FORMATS.get(path.suffix.lower())):
        return False
    with suppress(OSError, SyntaxError, ValueError), path.open("rb") as file:
        if path.suffix.lower() == ".png" and file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1:] == bytes([16]):
            return False  # Pillow reports its mode as RGB.
        file.seek(0)
        image = open_image(file)
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        return image.format in formats and image.mode in ("L", "RGB") and is_upright
    return False


def _copy_photo(source_path: Path, path: Path) -> None:
    if not (path.exists() and filecmp.cmp(source_path, path)):
        shutil.copyfile(source_path, path)


def _convert_photo(source_path: Path, path: Path) -> None:
    _, jpeg = cv2.imencode(".jpg", read_photo_bgr(source_path), (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))
    path.write_bytes(jpeg.data)
