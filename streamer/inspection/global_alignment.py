"""Aligns two thumbnails without a reliable prior, as after a long step or an abrupt zoom.

Cross-correlation proposes translations, and ORB features propose a transform with any zoom and roll. Optical flow
refines each proposal, and the correlation over the whole overlap selects among them. For an oblique view, which no
similarity transform aligns, the ORB features also give a homography.
"""

import cv2
import numpy as np

from streamer.arrays import Floats, Gray, Mask
from streamer.inspection.alignment import (
    MID_GREY,
    Alignment,
    Thumbnail,
    align_by_optical_flow,
    warp_texture,
)
from streamer.inspection.geometry import Points, SimilarityTransform, compute_image_centre, convert_to_points
from streamer.sources.downscaling import halve_image

_MIN_THUMBNAIL_SIZE_PX = 48
_MIN_OVERLAP = 0.18
_MAX_CONTRAST = 8
"""Textures are clipped to this many grey levels, so that a plain overlap can outscore a high-contrast region."""
_PEAK_COUNT = 3
_PEAK_RADIUS_PX = 4
_MIN_PEAK_RATIO = 0.5
"""A peak below this fraction of the highest cannot replace a conclusive alignment, so it is not refined."""
_MIN_CORRELATION = 0.3
_MIN_COLLINEAR_CORRELATION = 0.7
"""This applies if all matches lie along one line, because two different cracks on a plain wall also correlate."""
_MIN_SPREAD = 0.07
"""Points are collinear if their standard deviation in some direction is below this fraction of the shorter side."""
_LOCAL_ALIGNMENT_BONUS = 0.03
"""Added to the correlation of the alignment near the prior, so that a repeat of a periodic texture does not win."""
_CONCLUSIVE_CORRELATION = 0.6
"""If a translation reaches this correlation, ORB features are not computed."""
_ORB_FEATURE_COUNT, _ORB_PATCH_SIZE_PX = 1000, 21
_MIN_ORB_MATCH_COUNT = 8
_ORB_INLIER_THRESHOLD_PX = 3
_MIN_HOMOGRAPHY_INLIER_COUNT = 15
_HOMOGRAPHY_PENALTY = 0.1
"""Subtracted from the correlation of a homography, which also fits noise with its additional parameters."""
_MAX_ZOOM = 5


def search_alignment(
    source: Thumbnail, target: Thumbnail, prior: SimilarityTransform, local_alignment: Alignment | None
) -> Alignment | None:
    """Return the best alignment at any offset, in frame pixels. `local_alignment` is the one near `prior`, if any."""
    if min(*source.size_wh, *target.size_wh) < _MIN_THUMBNAIL_SIZE_PX:
        return local_alignment
    best, best_score = local_alignment, _MIN_CORRELATION

    def convert_to_thumbnail(transform: SimilarityTransform) -> SimilarityTransform:
        return target.to_frame.inverse @ transform @ source.to_frame

    def is_supported(alignment: Alignment, score: float) -> bool:
        return score >= _MIN_COLLINEAR_CORRELATION or not _is_collinear(alignment.target_points, target)

    def evaluate_proposal(proposal: SimilarityTransform | None) -> None:
        nonlocal best, best_score
        if not proposal or not (alignment := _refine_proposal(source, target, proposal)):
            return
        score = _correlate_overlap(source, target, alignment.transform.homography)
        if score > best_score and is_supported(alignment, score):
            best, best_score = alignment.transform_points(source.to_frame, target.to_frame), score

    def is_duplicate_of_best(proposal: SimilarityTransform) -> bool:
        assert best
        centre = compute_image_centre(source.size_wh)
        return abs(proposal(centre) - convert_to_thumbnail(best.transform)(centre)) <= _PEAK_RADIUS_PX

    if local_alignment:
        local_score = _correlate_overlap(source, target, convert_to_thumbnail(local_alignment.transform).homography)
        best_score = max(best_score, local_score + _LOCAL_ALIGNMENT_BONUS)
    peaks = _propose_translations(source, target, convert_to_thumbnail(prior).scale_rotation)
    for peak_score, proposal in peaks:
        is_weak = peak_score < _MIN_PEAK_RATIO * peaks[0][0]
        if best_score < _CONCLUSIVE_CORRELATION or not (is_weak or is_duplicate_of_best(proposal)):
            evaluate_proposal(proposal)
    if best_score >= _CONCLUSIVE_CORRELATION or not (matches := _match_orb_features(source, target)):
        return best
    evaluate_proposal(_fit_similarity(*matches))
    oblique = _fit_homography(*matches)
    # A homography can map any line to any other, so collinear matches do not support it.
    if oblique and oblique.homography is not None and not _is_collinear(oblique.target_points, target):
        score = _correlate_overlap(source, target, oblique.homography) - _HOMOGRAPHY_PENALTY
        if score > best_score:
            return oblique.transform_points(source.to_frame, target.to_frame)
    return best


def _refine_proposal(source: Thumbnail, target: Thumbnail, proposal: SimilarityTransform) -> Alignment | None:
    """Use only the overlap, because the rest of each frame may have stronger corners and a different contrast."""
    source_mask = _compute_overlap_mask(target, source, proposal.inverse.homography)
    target_mask = _compute_overlap_mask(source, target, proposal.homography)
    source_contrast, target_contrast = (
        cv2.mean(np.abs(_subtract_mid_grey(thumbnail.texture)), mask)[0] + 0.1
        for thumbnail, mask in ((source, source_mask), (target, target_mask))
    )
    source = source.scale_contrast(target_contrast / source_contrast)
    return align_by_optical_flow(source, target, proposal, source.detect_corners(source_mask))


def _compute_overlap_mask(source: Thumbnail, target: Thumbnail, homography: Floats) -> Mask:
    """Return a mask that is 1 on the pixels of `target` that `source` covers."""
    return cv2.warpPerspective(np.ones_like(source.texture), homography, target.size_wh, flags=cv2.INTER_NEAREST)


def _is_collinear(points: Points, thumbnail: Thumbnail) -> bool:
    min_variance = np.linalg.eigvalsh(np.cov(points.real, points.imag)).min()
    return bool(min_variance < (_MIN_SPREAD * min(thumbnail.size_wh)) ** 2)


def _propose_translations(
    source: Thumbnail, target: Thumbnail, scale_rotation: complex
) -> list[tuple[float, SimilarityTransform]]:
    """Return the highest mean products over the overlap, at half resolution, each with its transform."""
    source_centre, target_centre = compute_image_centre(source.size_wh), compute_image_centre(target.size_wh)
    centring = SimilarityTransform(scale_rotation, target_centre - scale_rotation * source_centre)
    template, image = (
        np.clip(_subtract_mid_grey(halve_image(texture)), -_MAX_CONTRAST, _MAX_CONTRAST)
        for texture in (warp_texture(source, target, centring), target.texture)
    )
    height, width = image.shape
    max_dy, max_dx = (int((1 - _MIN_OVERLAP) * size_px) for size_px in image.shape)
    sums = cv2.matchTemplate(np.pad(image, ((max_dy, max_dy), (max_dx, max_dx))), template, cv2.TM_CCORR)
    areas_px = np.outer(height - np.abs(np.arange(-max_dy, max_dy + 1)), width - np.abs(np.arange(-max_dx, max_dx + 1)))
    scores = np.where(areas_px >= _MIN_OVERLAP * image.size, sums / areas_px, 0)
    proposals = []
    for _ in range(_PEAK_COUNT):
        _, score, _, (x, y) = cv2.minMaxLoc(scores)
        proposals.append((score, SimilarityTransform(1, 2 * complex(x - max_dx, y - max_dy)) @ centring))
        cv2.circle(scores, (x, y), _PEAK_RADIUS_PX, (0,), cv2.FILLED)
    return proposals


def _match_orb_features(source: Thumbnail, target: Thumbnail) -> tuple[Floats, Floats] | None:
    """Return the (x, y) of each match in `source` and in `target`, or None if there are too few."""
    orb = cv2.ORB.create(_ORB_FEATURE_COUNT, edgeThreshold=_ORB_PATCH_SIZE_PX // 2 + 1, patchSize=_ORB_PATCH_SIZE_PX)
    source_keypoints, source_descriptors = orb.detectAndCompute(source.texture, None)
    target_keypoints, target_descriptors = orb.detectAndCompute(target.texture, None)
    if not source_keypoints or not target_keypoints:
        return None
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(source_descriptors, target_descriptors)
    if len(matches) < _MIN_ORB_MATCH_COUNT:
        return None
    return (
        np.array([source_keypoints[match.queryIdx].pt for match in matches]),
        np.array([target_keypoints[match.trainIdx].pt for match in matches]),
    )


def _fit_similarity(source_xy: Floats, target_xy: Floats) -> SimilarityTransform | None:
    matrix, inlier_mask = cv2.estimateAffinePartial2D(
        source_xy, target_xy, ransacReprojThreshold=_ORB_INLIER_THRESHOLD_PX
    )
    if matrix is None or inlier_mask.sum() < _MIN_ORB_MATCH_COUNT:
        return None
    transform = SimilarityTransform.from_matrix(matrix)
    return transform if _has_plausible_zoom(transform) else None


def _fit_homography(source_xy: Floats, target_xy: Floats) -> Alignment | None:
    """The alignment's `transform` is the least-squares fit to the homography's inliers."""
    homography, inlier_mask = cv2.findHomography(source_xy, target_xy, cv2.USAC_DEFAULT, _ORB_INLIER_THRESHOLD_PX)
    if homography is None or inlier_mask.sum() < _MIN_HOMOGRAPHY_INLIER_COUNT:
        return None
    source_points, target_points = (convert_to_points(xy[inlier_mask.ravel() > 0]) for xy in (source_xy, target_xy))
    transform = SimilarityTransform(*np.polyfit(source_points, target_points, 1).tolist())
    if not _has_plausible_zoom(transform):
        return None
    return Alignment(transform, len(source_points), source_points, target_points, homography)


def _has_plausible_zoom(transform: SimilarityTransform) -> bool:
    return 1 / _MAX_ZOOM < abs(transform.scale_rotation) < _MAX_ZOOM


def _correlate_overlap(source: Thumbnail, target: Thumbnail, homography: Floats) -> float:
    """Return the normalised cross-correlation of the two textures where they overlap, or 0 if they hardly do."""
    mask = _compute_overlap_mask(source, target, homography)
    if cv2.countNonZero(mask) < mask.size / _MAX_ZOOM**2:
        return 0
    first = cv2.warpPerspective(_subtract_mid_grey(source.texture), homography, target.size_wh)
    second = _subtract_mid_grey(target.texture) * mask
    return float(cv2.sumElems(first * second)[0] / (cv2.norm(first) * cv2.norm(second) + 1))


def _subtract_mid_grey(texture: Gray) -> Floats:
    return texture.astype(np.float32) - MID_GREY
