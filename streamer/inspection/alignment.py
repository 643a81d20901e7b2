"""Estimates the similarity transform between the thumbnails of two frames, with sparse optical flow and RANSAC."""

import copy
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Gray, Mask
from streamer.inspection.geometry import Points, SimilarityTransform, convert_to_points, convert_to_xy, is_inside_box
from streamer.sources.downscaling import halve_image

MID_GREY = 128
_TARGET_CONTRAST = 20
"""The mean absolute deviation of a texture from `MID_GREY`, in grey levels."""
_MAX_GAIN = 16
_NEW_DETAIL_THRESHOLD = 2 * _TARGET_CONTRAST
_MIN_NEW_DETAIL_PX, _NEW_DETAIL_WINDOW_PX = 8, 31
"""The length of the shortest reported crack, and the square in which new pixels are counted, in thumbnail pixels."""
_MAX_CORNER_COUNT = 70
_PATCH_SIZE_PX = 16
_MEAN_WEIGHTS = np.full((_PATCH_SIZE_PX**2, 1), 1 / _PATCH_SIZE_PX**2, np.float32)
_MAX_UNWARPED_DISTORTION = 0.005
_MIN_CORRELATION = 0.6
_INLIER_THRESHOLD_PX = 1.0
_MIN_INLIER_COUNT = 6
_MIN_QUICK_INLIER_RATIO = 0.85
_FLOW_TERMINATION_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03)


class Thumbnail:
    """A downscaled, band-pass filtered frame.

    Its contrast is normalised and clipped, so that plain concrete has as much weight as overlaid text.
    """

    def __init__(self, image: Gray, to_frame: SimilarityTransform) -> None:
        detail = cv2.subtract(cv2.GaussianBlur(image, (3, 3), 0), cv2.blur(image, (15, 15)), dtype=cv2.CV_16S)
        gain = _TARGET_CONTRAST / max(cv2.norm(detail, cv2.NORM_L1) / detail.size, _TARGET_CONTRAST / _MAX_GAIN)
        self.texture: Gray = cv2.addWeighted(detail, gain, detail, 0, MID_GREY, dtype=cv2.CV_8U)
        self.image, self.to_frame = image, to_frame
        self.size_wh = image.shape[1], image.shape[0]

    def transform_frame(self, transform: SimilarityTransform) -> "Thumbnail":
        """Return the same texture, for frame coordinates that are mapped by `transform`."""
        thumbnail = copy.copy(self)
        thumbnail.to_frame = transform @ self.to_frame
        return thumbnail

    def scale_contrast(self, gain: float) -> "Thumbnail":
        """Return a copy for optical flow. Cached properties keep the values of the original contrast."""
        thumbnail = copy.copy(self)
        thumbnail.texture = cv2.addWeighted(self.texture, gain, self.texture, 0, MID_GREY * (1 - gain))
        return thumbnail

    @cached_property
    def local_minimum(self) -> Gray:
        """The minimum of `texture` in each pixel's 3 × 3 neighbourhood."""
        return cv2.erode(self.texture, np.ones((3, 3), np.uint8))

    @cached_property
    def corners(self) -> Points:
        return self.detect_corners()

    def detect_corners(self, mask: Mask | None = None) -> Points:
        spacing_px = np.sqrt((self.texture.size if mask is None else cv2.countNonZero(mask)) / _MAX_CORNER_COUNT) / 2
        corners_xy = cv2.goodFeaturesToTrack(self.texture, _MAX_CORNER_COUNT, 0.005, spacing_px, mask=mask, blockSize=7)
        return convert_to_points(np.empty((0, 2)) if corners_xy is None else corners_xy)


@dataclass(frozen=True)
class Alignment:
    transform: SimilarityTransform
    """From source pixels to target pixels."""
    inlier_count: int
    source_points: Points
    target_points: Points
    """With `source_points`, the matches to which `transform` was fitted, including the outliers."""
    homography: Floats | None = None
    """Set if the view is too oblique for `transform` to align the whole overlap."""

    @property
    def has_few_outliers(self) -> bool:
        return self.inlier_count >= _MIN_QUICK_INLIER_RATIO * len(self.source_points)

    def transform_points(self, source_map: SimilarityTransform, target_map: SimilarityTransform) -> "Alignment":
        """Return this alignment in other source and target coordinates."""
        transform = target_map @ self.transform @ source_map.inverse
        source_points, target_points = source_map(self.source_points), target_map(self.target_points)
        homography = self.homography
        if homography is not None:
            homography = target_map.homography @ homography @ source_map.inverse.homography
        return Alignment(transform, self.inlier_count, source_points, target_points, homography)

    def correct_perspective(self, points: Points) -> Points:
        """Move `points` from where `transform` has mapped them to where `homography` maps them.

        The homography is unreliable outside the matched region, so the correction at its border is used there.
        """
        if self.homography is None or not len(points):
            return points
        matched_xy = convert_to_xy(self.target_points)
        clamped = convert_to_points(np.clip(convert_to_xy(points), matched_xy.min(axis=0), matched_xy.max(axis=0)))
        source_xy = convert_to_xy(self.transform.inverse(clamped))
        return np.asarray(
            points + convert_to_points(cv2.perspectiveTransform(source_xy[None], self.homography)) - clamped
        )


def align_thumbnails(
    source: Thumbnail,
    target: Thumbnail,
    prior: SimilarityTransform,
    search_radius_px: float,
    *,
    is_prior_accurate: bool = False,
) -> Alignment | None:
    """Return the alignment of the two frames, in frame pixels, or None if they have no texture in common.

    Optical flow starts from `prior`. If it gives few inliers, it restarts from the translation within
    `search_radius_px` of `prior` that has the highest correlation. With `is_prior_accurate`, it first tries
    without an image pyramid, which takes half as long.
    """
    thumbnail_prior = target.to_frame.inverse @ prior @ source.to_frame
    if is_prior_accurate:
        best = align_by_optical_flow(source, target, thumbnail_prior, source.corners, pyramid_depth=0)
        visible_count = np.count_nonzero(
            is_inside_box(thumbnail_prior(source.corners), (0, 0, *target.size_wh), _PATCH_SIZE_PX / 2)
        )
        if best and best.inlier_count >= _MIN_QUICK_INLIER_RATIO * visible_count:
            return best.transform_points(source.to_frame, target.to_frame)
    best = align_by_optical_flow(source, target, thumbnail_prior, source.corners)
    if best is None or best.inlier_count < len(source.corners) / 4:  # A few corners can agree by chance.
        thumbnail_radius_px = search_radius_px / abs(target.to_frame.scale_rotation)
        translation = _find_best_translation(source, target, thumbnail_prior, thumbnail_radius_px)
        candidate = align_by_optical_flow(source, target, translation @ thumbnail_prior, source.corners)
        if candidate and (best is None or candidate.inlier_count > best.inlier_count):
            best = candidate
    return best and best.transform_points(source.to_frame, target.to_frame)


def find_new_detail(source: Thumbnail, target: Thumbnail, transform: SimilarityTransform) -> Points:
    """Return the clustered points of `target`, in frame pixels, that are darker than their neighbourhood in `source`.

    A point must be darker both with and without `transform`, so that static overlays do not count.
    """
    matrix, minimum = (target.to_frame.inverse @ transform @ source.to_frame).matrix, source.local_minimum
    warped_minimum = cv2.warpAffine(minimum, matrix, target.size_wh, flags=cv2.INTER_NEAREST)
    if source.size_wh == target.size_wh:
        warped_minimum = cv2.min(warped_minimum, minimum)
    is_darker = cv2.subtract(warped_minimum, target.texture) > _NEW_DETAIL_THRESHOLD
    if np.count_nonzero(is_darker) < _MIN_NEW_DETAIL_PX:
        return np.empty(0, complex)
    counts = cv2.boxFilter(is_darker.view(np.uint8), -1, (_NEW_DETAIL_WINDOW_PX,) * 2, normalize=False)
    y, x = np.divmod(np.flatnonzero(is_darker & (counts >= _MIN_NEW_DETAIL_PX)), target.size_wh[0])
    return np.asarray(target.to_frame(x + 1j * y))


def align_by_optical_flow(
    source: Thumbnail, target: Thumbnail, prior: SimilarityTransform, corners: Points, pyramid_depth: int = 2
) -> Alignment | None:
    """Track `corners` from `source` into `target`. `prior` and the result are in thumbnail pixels."""
    box, margin_px = (0, 0, *target.size_wh), _PATCH_SIZE_PX / 2
    corners = corners[is_inside_box(prior(corners), box, margin_px)]
    if len(corners) < _MIN_INLIER_COUNT:
        return None
    # Resampling the source is needless if the zoom and roll move no pixel of a patch noticeably.
    predicted, is_translation = prior(corners), abs(prior.scale_rotation - 1) <= _MAX_UNWARPED_DISTORTION
    is_translation &= source.size_wh == target.size_wh
    warped, origins = (source.texture, corners) if is_translation else (warp_texture(source, target, prior), predicted)
    tracked_xy, *_ = cv2.calcOpticalFlowPyrLK(
        warped,
        target.texture,
        convert_to_xy(origins),
        convert_to_xy(predicted),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        winSize=(_PATCH_SIZE_PX, _PATCH_SIZE_PX),
        maxLevel=pyramid_depth,
        criteria=_FLOW_TERMINATION_CRITERIA,
    )
    tracked = convert_to_points(tracked_xy)
    # Optical flow returns a position even where there is no texture, so each match is verified by correlation.
    is_valid = is_inside_box(tracked, box, margin_px) & is_inside_box(origins, box, margin_px)
    correlations = _correlate_patches(
        _extract_patches(warped, origins[is_valid]), _extract_patches(target.texture, tracked[is_valid])
    )
    is_valid[is_valid] = correlations > _MIN_CORRELATION
    corners, tracked = corners[is_valid], tracked[is_valid]
    # On-screen text and the drone's landing gear are static, and may have more corners than a plain wall.
    displacements_px = np.abs(target.to_frame(tracked) - source.to_frame(corners))
    has_moved = displacements_px > _INLIER_THRESHOLD_PX * abs(target.to_frame.scale_rotation)
    alignment = _fit_transform(corners[has_moved], tracked[has_moved])
    if alignment is None or 2 * alignment.inlier_count < np.count_nonzero(~has_moved):
        return _fit_transform(corners, tracked)
    return alignment


def _fit_transform(source_points: Points, target_points: Points) -> Alignment | None:
    if len(source_points) < _MIN_INLIER_COUNT:
        return None
    matrix, inlier_mask = cv2.estimateAffinePartial2D(
        convert_to_xy(source_points),
        convert_to_xy(target_points),
        ransacReprojThreshold=_INLIER_THRESHOLD_PX,
        maxIters=200,
        refineIters=3,
    )
    inlier_count = 0 if matrix is None else int(inlier_mask.sum())
    if inlier_count < _MIN_INLIER_COUNT:
        return None
    return Alignment(SimilarityTransform.from_matrix(matrix), inlier_count, source_points, target_points)


def _find_best_translation(
    source: Thumbnail, target: Thumbnail, prior: SimilarityTransform, search_radius_px: float
) -> SimilarityTransform:
    """Return the translation, applied after `prior`, that maximises cross-correlation at half resolution.

    The correlation is not normalised, so it favours a large overlap and thus the nearest repeat of a periodic texture.
    """
    template, image = (
        halve_image(texture).astype(np.float32) - MID_GREY
        for texture in (warp_texture(source, target, prior), target.texture)
    )
    padding_yx = np.minimum(int(search_radius_px / 2), image.shape)
    scores = cv2.matchTemplate(np.pad(image, np.column_stack([padding_yx, padding_yx])), template, cv2.TM_CCORR)
    return SimilarityTransform(1, 2 * (complex(*cv2.minMaxLoc(scores)[3]) - complex(*padding_yx[::-1])))


def warp_texture(source: Thumbnail, target: Thumbnail, transform: SimilarityTransform) -> Gray:
    return cv2.warpAffine(source.texture, transform.matrix, target.size_wh, borderValue=(MID_GREY,))


def _extract_patches(texture: Gray, centres: Points) -> Floats:
    """Return a flattened, zero-mean patch for each of `centres`."""
    x, y = np.rint(convert_to_xy(centres) - _PATCH_SIZE_PX / 2).astype(int).T
    indices = (y[:, None] + np.arange(_PATCH_SIZE_PX)) * texture.shape[1] + x[:, None]
    # One element of this view is a row of a patch. Gathering rows is several times faster than gathering pixels.
    rows = np.ndarray(texture.size - _PATCH_SIZE_PX + 1, f"V{_PATCH_SIZE_PX}", texture, strides=(1,))
    patches = rows[indices].view(np.uint8).astype(np.float32)
    return np.asarray(patches - patches @ _MEAN_WEIGHTS)


def _correlate_patches(first: Floats, second: Floats) -> Array:
    """Return the normalised cross-correlation of each pair of rows."""
    return np.asarray(np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second) + 1))
