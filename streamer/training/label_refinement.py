"""Derives pixel-accurate training targets from weak labels: coarse brush strokes, or an image-level label."""

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Gray, Mask

_UNCERTAIN_TARGET = 100
"""The soft target, out of 255, for pixels that are labelled as crack but are not dark."""


def refine_label(image: Gray, label: Mask, ignored: Mask) -> Array:
    """Return four uint8 channels: `image`, the target, the crack's darkness relative to the surface, and `ignored`."""
    search_region = cv2.dilate(label, _create_disc_kernel(5))
    smoothed = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.6)
    # Estimate the surface under the crack by normalised convolution of the pixels around it.
    weights = (search_region == 0).astype(np.float32)
    weighted_mean = cv2.blur(smoothed * weights, (41, 41)) + 1e-3 * float(np.median(image))
    surface = weighted_mean / (cv2.blur(weights, (41, 41)) + 1e-3)
    darkness = np.clip(1 - smoothed / np.maximum(surface, 1), 0, 1) * (search_region > 0)
    threshold = np.maximum(0.4 * cv2.dilate(darkness, _create_disc_kernel(11)), 0.02)
    dark_mask = (darkness > threshold).astype(np.uint8) * 255
    dark_mask = cv2.morphologyEx(dark_mask, cv2.MORPH_CLOSE, _create_disc_kernel(3))
    core_mask = cv2.erode(label, _create_disc_kernel(7)) | (cv2.dilate(dark_mask, _create_disc_kernel(3)) & label)
    # Smooth the boundary: ragged targets produce ragged predictions, whose skeletons have spurious branches.
    is_crack = cv2.GaussianBlur(dark_mask | core_mask, (0, 0), 1.2) > 110
    target = np.where(is_crack, 255, np.where(label, _UNCERTAIN_TARGET, 0)).astype(np.uint8)
    alpha = cv2.GaussianBlur((target > 0).astype(np.float32), (0, 0), 0.8)
    return np.dstack([image, target, (255 * darkness * alpha).astype(np.uint8), ignored])


def estimate_tile_mask(image: Gray) -> Mask | None:
    """Segment a tile that is labelled as cracked. Returns None unless a single, distinct dark band crosses it."""
    smoothed = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1.2)
    darkness: Floats = 1 - smoothed / max(float(np.percentile(smoothed, 65)), 1)
    peak_darkness = float(np.percentile(darkness, 99.5))
    _, component_ids, stats, _ = cv2.connectedComponentsWithStats((darkness > 0.38 * peak_darkness).astype(np.uint8))
    relative_extents = np.hypot(stats[:, cv2.CC_STAT_WIDTH], stats[:, cv2.CC_STAT_HEIGHT]) / max(image.shape)
    relative_extents[0] = 0  # The background.
    mask = np.where(relative_extents[component_ids] > 0.2, 255, 0).astype(np.uint8)
    is_single_band = stats[relative_extents.argmax(), cv2.CC_STAT_AREA] >= 0.9 * np.count_nonzero(mask)
    if peak_darkness < 0.25 or relative_extents.max() < 0.95 or mask.mean() > 0.3 * 255 or not is_single_band:
        return None
    return cv2.medianBlur(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _create_disc_kernel(9)), 3)


def _create_disc_kernel(diameter_px: int) -> Gray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter_px, diameter_px))
