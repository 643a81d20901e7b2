"""Aligns two thumbnails across an abrupt zoom that is too large for their features to match."""

from typing import NamedTuple

import cv2
import numpy as np

from streamer.inspection.alignment import Alignment, Thumbnail, align_by_optical_flow
from streamer.inspection.geometry import SimilarityTransform

_ZOOMS = np.geomspace(2.2, 6, 21).tolist()
_MAX_OFFSET = 0.1
"""The largest distance between the centres of the two views, as a fraction of the wider view."""
_MIN_TEMPLATE_SIZE_PX = 24
_MIN_CORRELATION = 0.7


class _TemplateMatch(NamedTuple):
    correlation: float
    template: Thumbnail
    offset: complex
    """The position of the template's top left pixel in the wide thumbnail."""


def align_across_zoom(source: Thumbnail, target: Thumbnail) -> Alignment | None:
    """Return the alignment in frame pixels, if either thumbnail shows the centre of the other."""
    if zoom_in := _align_wide_to_narrow(source, target):
        return zoom_in
    if inverse := _align_wide_to_narrow(target, source):
        return Alignment(inverse.transform.inverse, inverse.inlier_count, inverse.target_points, inverse.source_points)
    return None


def _align_wide_to_narrow(wide: Thumbnail, narrow: Thumbnail) -> Alignment | None:
    matches = filter(None, (_match_template(narrow, wide, zoom) for zoom in _ZOOMS))
    best = max(matches, key=lambda match: match.correlation, default=None)
    if not best or best.correlation < _MIN_CORRELATION:
        return None
    template, offset = best.template, best.offset
    alignment = align_by_optical_flow(wide, template, SimilarityTransform(1, -offset), template.corners + offset)
    return alignment and alignment.transform_points(wide.to_frame, template.to_frame)


def _match_template(narrow: Thumbnail, wide: Thumbnail, zoom: float) -> _TemplateMatch | None:
    """Shrink `narrow` by `zoom` before it is filtered, so that both textures hold the same band of surface detail."""
    if min(narrow.size_wh) < zoom * _MIN_TEMPLATE_SIZE_PX:
        return None
    image = cv2.resize(narrow.image, None, fx=1 / zoom, fy=1 / zoom, interpolation=cv2.INTER_AREA)
    template = Thumbnail(image, narrow.to_frame @ SimilarityTransform(zoom, (zoom - 1) / 2 * (1 + 1j)))
    spare_wh = np.subtract(wide.size_wh, template.size_wh)
    if spare_wh.min() < 0:
        return None
    left, top = np.maximum(spare_wh / 2 - _MAX_OFFSET * np.array(wide.size_wh), 0).astype(int).tolist()
    centre_region = wide.texture[top : wide.size_wh[1] - top, left : wide.size_wh[0] - left]
    _, correlation, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(centre_region, template.texture, cv2.TM_CCOEFF_NORMED))
    return _TemplateMatch(correlation, template, complex(left + x, top + y))
