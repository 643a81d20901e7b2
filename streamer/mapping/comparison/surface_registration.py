"""Registers the surfaces of one inspection to those of another."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import cv2
import numpy as np

from streamer.arrays import Floats
from streamer.mapping.features import JpegReader
from streamer.mapping.homography import compute_scales, transform_points
from streamer.mapping.keyframe_matcher import KeyframeMatcher
from streamer.mapping.links import KeyframeLink
from streamer.mapping.retrieval import find_similar_keyframes
from streamer.mapping.surface import Surface, SurfaceKeyframe

_MAX_ATTEMPT_COUNT, _MAX_LINK_COUNT = 6, 3
"""For each target keyframe."""
_MAX_DISAGREEMENT = 0.05
"""As a fraction of a keyframe's longer side. A link that is farther from the others is false."""


@dataclass(frozen=True)
class SurfaceLink:
    source: str
    target: str
    """The surfaces' names."""
    matrix: Floats
    """From the source surface to the target surface."""
    source_xy: Floats
    target_xy: Floats
    """With `source_xy`, the matched points in surface coordinates."""


def register_surfaces(
    sources: Sequence[Surface], read_source_jpeg: JpegReader, targets: Sequence[Surface], read_target_jpeg: JpegReader
) -> list[SurfaceLink]:
    """Return a link for each pair of surfaces that overlap. Dates and positions are ignored, and cracks may differ."""
    entries = [(surface.name, posed) for surface in (*sources, *targets) for posed in surface.keyframes]
    source_count = sum(len(surface.keyframes) for surface in sources)

    def read_jpeg(index: int) -> bytes | None:
        return (read_source_jpeg if index < source_count else read_target_jpeg)(entries[index][1].id)

    matches = defaultdict(list)
    keyframes = {index: posed.keyframe for index, (_, posed) in enumerate(entries)}
    with closing(KeyframeMatcher(keyframes, read_jpeg, {})) as matcher:
        signatures, target_indices = matcher.compute_signatures(keyframes), range(source_count, len(entries))
        similar_indices = find_similar_keyframes(signatures, target_indices, indexed_ids=range(source_count))
        fallback_indices = range(source_count if source_count <= _MAX_ATTEMPT_COUNT else 0)
        for target_index in target_indices:
            link_count = 0
            for source_index in [*dict.fromkeys([*similar_indices[target_index], *fallback_indices])][
                :_MAX_ATTEMPT_COUNT
            ]:
                if link_count < _MAX_LINK_COUNT and (
                    link := matcher.match_keyframes(source_index, target_index, is_revisit=True)
                ):
                    (source_name, source), (target_name, target) = entries[source_index], entries[target_index]
                    matches[source_name, target_name].append((link, source, target))
                    link_count += 1
    surface_links = (_fit_surface_link(*names, pair_matches) for names, pair_matches in matches.items())
    return [link for link in surface_links if link]


def _fit_surface_link(
    source_name: str, target_name: str, matches: list[tuple[KeyframeLink, SurfaceKeyframe, SurfaceKeyframe]]
) -> SurfaceLink | None:
    points_xy = np.array([link.source_points for link, _, _ in matches])
    to_targets = np.array([target.matrix @ link.matrix for link, _, target in matches])[:, None]
    source_xy = transform_points(np.array([source.matrix for _, source, _ in matches])[:, None], points_xy)
    target_xy = transform_points(to_targets, points_xy)
    side_px = np.median([max(source.keyframe.size_wh) for _, source, _ in matches])
    threshold = float(_MAX_DISAGREEMENT * side_px * np.median(compute_scales(to_targets, points_xy)))
    matrix = matches[0][2].matrix @ matches[0][0].matrix @ np.linalg.inv(matches[0][1].matrix)
    if len(matches) > 1:
        matrix = cv2.findHomography(source_xy.reshape(-1, 2), target_xy.reshape(-1, 2), cv2.RANSAC, threshold)[0]
        if matrix is None:
            return None
    errors = np.linalg.norm(transform_points(matrix, source_xy) - target_xy, axis=2)
    if not (indices := np.flatnonzero(np.median(errors, axis=1) <= threshold).tolist()):
        return None
    return SurfaceLink(
        source_name, target_name, matrix, source_xy[indices].reshape(-1, 2), target_xy[indices].reshape(-1, 2)
    )
