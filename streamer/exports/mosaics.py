"""Writes surfaces/<name>.jpg, and supplies the same images to the report.

A mosaic's JPEG comment holds a hash of all that it shows, so an unchanged surface is not drawn again.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
from PIL import Image

from streamer.config import Units
from streamer.exports.annotations import get_grade_colour, is_drawn
from streamer.exports.formatting import ENTERED_MARK, format_grade_name
from streamer.exports.images import encode_jpeg
from streamer.exports.keyframe_images import list_posed_images
from streamer.exports.mosaic_drawing import DrawnCrack, SheetLayout, draw_sheet
from streamer.exports.surface_plans import SurfacePlan, list_surface_plans
from streamer.files import wrap_write_errors, write_atomically
from streamer.results.layout import SURFACES_DIRECTORY
from streamer.results.provenance import get_version
from streamer.results.snapshot import InspectionSnapshot
from streamer.store.reader import StoreReader

_COMMENT_PREFIX = b"crack-streamer mosaic "
_JPEG_QUALITY = 85


def write_mosaics(snapshot: InspectionSnapshot, reader: StoreReader, units: Units = "mm") -> None:
    """Also deletes the mosaics of surfaces that no longer exist. Other files in the directory are kept."""
    current_paths = set()
    for plan in list_surface_plans(snapshot):
        sheet = MosaicSheet(plan, snapshot, reader, units)
        current_paths.add(sheet.path)
        if not sheet.is_file_current():
            jpeg = sheet.render_jpeg()
            with write_atomically(sheet.path) as path:
                path.write_bytes(jpeg)
    with wrap_write_errors(directory := reader.path.parent / SURFACES_DIRECTORY):
        for path in set(directory.glob("*.jpg")) - current_paths:
            # A copy under another name is the user's.
            if _read_comment(path).startswith(_format_comment_prefix(path)):
                path.unlink(missing_ok=True)


class MosaicSheet:
    def __init__(self, plan: SurfacePlan, snapshot: InspectionSnapshot, reader: StoreReader, units: Units) -> None:
        surface = plan.surface
        self.path = reader.path.parent / SURFACES_DIRECTORY / f"{surface.name}.jpg"
        self._images = list_posed_images(surface, snapshot, reader)
        self._cracks = list(_list_drawn_cracks(plan, snapshot))
        self._layout = SheetLayout.from_plan(plan, units)
        if any(ENTERED_MARK in crack.label for crack in self._cracks):
            caption = f"{self._layout.caption} {ENTERED_MARK} Graded, gauged or drawn by a person."
            self._layout = replace(self._layout, caption=caption)
        content = snapshot.store_id, get_version(), surface, self._layout, self._cracks
        digest = hashlib.sha256(msgspec.msgpack.encode(content, enc_hook=lambda array: array.tobytes()))
        self._comment = _format_comment_prefix(self.path) + digest.hexdigest().encode()

    def is_file_current(self) -> bool:
        return _read_comment(self.path) == self._comment

    def load_jpeg(self) -> bytes:
        """Read the file if it is current, and otherwise draw the mosaic without writing it."""
        with suppress(OSError):
            if self.is_file_current():
                return self.path.read_bytes()
        return self.render_jpeg()

    def render_jpeg(self) -> bytes:
        jpeg = encode_jpeg(draw_sheet(self._layout, self._images, self._cracks), _JPEG_QUALITY)
        # The COM segment follows the JFIF header. Pillow would write it, but copies the image to do so.
        offset = 4 + int.from_bytes(jpeg[4:6])
        segment = b"\xff\xfe" + (len(self._comment) + 2).to_bytes(2) + self._comment
        return jpeg[:offset] + segment + jpeg[offset:]


def _list_drawn_cracks(plan: SurfacePlan, snapshot: InspectionSnapshot) -> Iterator[DrawnCrack]:
    for crack in plan.cracks:
        finding = crack.finding
        is_undetermined = snapshot.get_severity_level(finding) == "undetermined"
        legend = "Undetermined" if is_undetermined else format_grade_name(finding.severity)
        label = str(finding.number) + (ENTERED_MARK if finding.entered_severity or is_drawn(finding) else "")
        yield DrawnCrack(label, legend, get_grade_colour(finding, snapshot), crack.centrelines_xy)


def _format_comment_prefix(path: Path) -> bytes:
    return _COMMENT_PREFIX + os.fsencode(path.name) + b" "


def _read_comment(path: Path) -> bytes:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["JPEG"]) as image:
        return bytes(image.info.get("comment", b""))
    return b""
