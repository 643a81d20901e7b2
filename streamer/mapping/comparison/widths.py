"""Estimates how much wider a crack is in the source patch than in the target patch, after their blur is equalised.

When a crack that is narrower than the blur opens, its profile becomes deeper rather than wider. So the estimate
combines the movement of the edges with the change in depth. The coefficients were fitted to generated pairs of visits.
"""

import numpy as np

from streamer.arrays import Array, Floats
from streamer.inspection.width import estimate_blur, remove_blur

WIDTH_FIELDS = (
    "source_width_px",
    "target_width_px",
    "edge_change_px",  # The part of their difference by which the edges have moved.
    "width_error_px",  # The systematic error of their difference.
    "local_error_px",  # The same, relative to another part of the crack in the same two images.
)
_MAX_LENS_BLUR_PX = 1.5
_UNRESOLVED_WIDTH_SIGMAS, _RESOLVED_WIDTH_SIGMAS = 2.6, 5
"""Apparent widths, in standard deviations of the blur."""
_WIDTH_PX_PER_LOG_DEPTH = 3.5
_DEPTH_PER_TEXTURE_CONTRAST = 0.75
"""Between their logarithms. A steeper tone curve deepens the texture and the crack alike."""
_SOFTNESS_BIAS, _BLUR_BIAS_PER_PX = 0.33, -0.1
"""The apparent widening for a pixel of difference in edge blur, and for a square pixel of equalised variance."""
_RESOLVED_ERROR_PX, _UNRESOLVED_ERROR_PX, _RELATIVE_ERROR = 0.6, 1.0, 0.05
_BLUR_ERROR, _SOFTNESS_ERROR = 0.35, 1.2
_LOCAL_ERROR_PX, _LOCAL_BLUR_ERROR, _LOCAL_SOFTNESS_ERROR = 0.4, 0.2, 2.5
"""Errors of blur and of softness are in pixels of width for each pixel of standard deviation."""


def compare_widths(measurements: Floats, blur_variances_px2: Floats, log_contrast_ratio: float | None) -> Array:
    """Return one row for each of `WIDTH_FIELDS`, with one column for each sample.

    `measurements` has the results of `measure_apparent_widths` in the source and the target, along axis 1.
    `blur_variances_px2` is the target's blur minus the source's across each sample, before it was equalised.
    `log_contrast_ratio` compares the source's texture with the target's, and is None on a plain surface.
    """
    apparent_px, softness, depths = measurements
    source_blur_px, target_blur_px = edge_blurs_px = np.median(estimate_blur(apparent_px, softness), axis=1)
    softness_change_px, equalised_px = source_blur_px - target_blur_px, np.sqrt(np.abs(blur_variances_px2))
    edge_changes_px = apparent_px[0] - apparent_px[1]
    edge_changes_px -= _SOFTNESS_BIAS * softness_change_px + _BLUR_BIAS_PER_PX * blur_variances_px2
    width_sigmas = np.median(apparent_px, axis=1).min() / edge_blurs_px.min()
    depth_weight = np.interp(width_sigmas, (_UNRESOLVED_WIDTH_SIGMAS, _RESOLVED_WIDTH_SIGMAS), (1, 0))
    log_depth_ratios = np.log(depths[0] / depths[1]) - _DEPTH_PER_TEXTURE_CONTRAST * (log_contrast_ratio or 0)
    changes_px = edge_changes_px + depth_weight * _WIDTH_PX_PER_LOG_DEPTH * log_depth_ratios
    target_px = remove_blur(apparent_px[1], np.minimum(edge_blurs_px.min(), np.hypot(_MAX_LENS_BLUR_PX, equalised_px)))
    base_error_px = np.interp(depth_weight, (0, 1), (_RESOLVED_ERROR_PX, _UNRESOLVED_ERROR_PX))
    # Without texture, neither the blur nor the tone curve is known.
    base_error_px *= 1 if log_contrast_ratio is not None else 1 + depth_weight
    errors_px = np.sqrt(
        base_error_px**2
        + (_RELATIVE_ERROR * target_px) ** 2
        + (_BLUR_ERROR * equalised_px) ** 2
        + (_SOFTNESS_ERROR * softness_change_px) ** 2
    )
    local_errors_px = np.sqrt(
        _LOCAL_ERROR_PX**2
        + (_RELATIVE_ERROR * target_px) ** 2
        + (_LOCAL_BLUR_ERROR * equalised_px) ** 2
        + (_LOCAL_SOFTNESS_ERROR * softness_change_px) ** 2
    )
    return np.array([np.maximum(target_px + changes_px, 0), target_px, edge_changes_px, errors_px, local_errors_px])
