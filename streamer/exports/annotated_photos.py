"""Writes an upright copy of each analysed photo, with its findings outlined and numbered."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched

import cv2
import numpy as np

from streamer.arrays import Array
from streamer.config import Units
from streamer.cpu_count import get_cpu_count
from streamer.errors import InputError
from streamer.exports.analysed_frames import read_analysed_frames
from streamer.exports.annotations import UNCONFIRMED_BGR, get_grade_colour, list_label_parts
from streamer.exports.image_labels import Bgr, ImageLabel, draw_labels, fit_label_font
from streamer.exports.images import encode_jpeg, reduce_image
from streamer.exports.surface_plans import convert_to_line
from streamer.exports.surroundings import trace_surroundings
from streamer.files import write_atomically
from streamer.mapping.posed_image import compute_bounds
from streamer.plurals import format_count
from streamer.results.finding import CrackView
from streamer.results.layout import get_annotated_photo_path
from streamer.results.snapshot import Finding, InspectionSnapshot, SourcePass
from streamer.sources.source import Frame
from streamer.sources.tiled_buffer import TiledFrameBuffer
from streamer.store.reader import StoreReader

log = logging.getLogger(__name__)

_JPEG_QUALITY, _MAX_JPEG_SIDE_PX, _OVERVIEW_SIDE_PX = 90, 65_000, 4096
_FONTS_PER_SIDE, _MAX_FULL_LABEL_COUNT = 50, 30
_MAX_THREADS = 2
"""A photo of 150 megapixels takes 1 GB."""


@dataclass(frozen=True)
class _MarkedView:
    frame_index: int
    label: str
    short_label: str
    colour: Bgr
    centrelines_xy: list[Array]
    outline: list[Array]
    """Empty if the evidence was pruned. In an orthomosaic, it may cover only a part of the crack."""


def write_annotated_photos(snapshot: InspectionSnapshot, reader: StoreReader, units: Units) -> None:
    """A photo that is missing or has changed is logged. It is no error, since `--video` requires only the videos."""
    views_by_input: dict[str, list[tuple[Finding | None, CrackView]]] = defaultdict(list)
    for finding in snapshot.unrejected_findings:
        for view in finding.list_views():
            views_by_input[snapshot.passes[view.pass_id].input_id].append((finding, view))
    for view in snapshot.unconfirmed_views:
        views_by_input[snapshot.passes[view.pass_id].input_id].append((None, view))

    def mark_view(finding: Finding | None, view: CrackView) -> _MarkedView:
        stored = reader.read_evidence_outlines(view.crack.evidence_id)
        return _MarkedView(
            frame_index=view.crack.best_frame_index,
            label=f"#{finding.number} {', '.join(list_label_parts(finding, units))}".strip() if finding else "",
            short_label=str(finding.number) if finding else "",
            colour=get_grade_colour(finding, snapshot) if finding else UNCONFIRMED_BGR,
            centrelines_xy=[convert_to_line(line) for line in view.crack.centreline if line],
            outline=stored[1] if stored else [],
        )

    def write_photo(source_pass: SourcePass, views: list[_MarkedView]) -> str | None:
        try:
            for frame in read_analysed_frames(source_pass):
                image = _annotate_frame(frame, [view for view in views if view.frame_index == frame.index])
                path = get_annotated_photo_path(reader.path.parent, source_pass.export_name, frame.index)
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(encode_jpeg(image, _JPEG_QUALITY))
        except InputError as error:
            return str(error)
        return None

    passes = [
        source_pass for source_pass in snapshot.current_passes if source_pass.is_photo and source_pass.frame_count
    ]
    error_messages: list[str] = []
    with ThreadPoolExecutor(min(get_cpu_count(), _MAX_THREADS)) as executor:
        for batch in batched(passes, 4 * _MAX_THREADS):
            views = ([mark_view(*item) for item in views_by_input[source_pass.input_id]] for source_pass in batch)
            error_messages += filter(None, executor.map(write_photo, batch, views))
    if error_messages:
        log.warning("%s not annotated, such as %s", format_count(len(error_messages), "photo"), error_messages[0])


def _annotate_frame(frame: Frame, views: Sequence[_MarkedView]) -> Array:
    """An orthomosaic that is too large for memory is reduced."""
    buffer = frame.buffer
    if isinstance(buffer, TiledFrameBuffer):
        image = buffer.read_thumbnail(buffer.get_overview_size(_OVERVIEW_SIDE_PX))
    else:
        image = reduce_image(buffer.read_bgr(), _MAX_JPEG_SIDE_PX)
    height, width = image.shape[:2]
    scale, side_px = width / buffer.size_wh[0], math.sqrt(width * height)
    font_px = fit_label_font(round(side_px / _FONTS_PER_SIDE), (width, height), len(views))
    thickness_px, labels = max(round(font_px / 12), 1), dict[str, ImageLabel]()
    clearance_px = max(font_px / 4, 4)
    for view in views:
        lines_xy = [scale * line for line in view.centrelines_xy]
        rings = [scale * ring for ring in view.outline]
        if not (lines_xy or rings):
            continue
        # Tracing only the crack's own box keeps the cost independent of the size of the photo.
        bounds = compute_bounds(np.concatenate([*lines_xy, *rings])) + 2 * clearance_px * np.array([-1, -1, 1, 1])
        origin_xy, (box_width, box_height) = bounds[:2], (bounds[2:] - bounds[:2]).astype(int).tolist()
        # A centreline that is followed there and back is a polygon without area.
        shapes = [shape - origin_xy for shape in (*rings, *(np.concatenate([line, line[::-1]]) for line in lines_xy))]
        polygons = trace_surroundings(shapes, (box_width, box_height), clearance_px, is_filled=True)
        polygons = [np.rint(polygon + origin_xy).astype(np.int32) for polygon in polygons]
        cv2.polylines(image, polygons, True, view.colour, thickness_px, cv2.LINE_AA)
        text = view.label if len(views) <= _MAX_FULL_LABEL_COUNT else view.short_label
        labels.setdefault(text, ImageLabel(text, view.colour, [])).lines_xy.extend(lines_xy or rings)
    draw_labels(image, list(labels.values()), (0, 0, width, height), font_px)
    return image
