"""Makes two greyscale patches of one surface comparable: refines their alignment and equalises their blur."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from streamer.arrays import Floats, Mask

_MAX_SHIFT_PX = 40
"""The largest error of the initial registration that `estimate_alignment` corrects."""
_LOG_OFFSET = 8
"""Added to intensities before the logarithm, so that noise in black pixels stays small."""
_MAX_LINEAR_DISTORTION = 0.08
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-3)
_BLOCK_PX, _BLOCK_STRIDE_PX = 48, 36
_MIN_BLOCK_COUNT = 6
_MIN_FREQUENCY, _MAX_FREQUENCY = 0.03, 0.22
"""In cycles per pixel."""
_MIN_COHERENCE, _MAX_COHERENCE = 0.15, 0.9
_MIN_COHERENT_BIN_COUNT = 12
_MAX_VARIANCE_PX2 = 25.0


@dataclass(frozen=True)
class BlurDifference:
    covariance_px2: Floats
    """The covariance of the second patch's blur minus that of the first. Its eigenvalues may have either sign."""
    log_contrast_ratio: float = 0
    """Of the first patch's texture to the second's, apart from the blur."""

    def equalise_patches(self, first: Floats, second: Floats) -> tuple[Floats, Floats]:
        """Blur each patch in the directions in which it is the sharper one."""
        variances, axes = np.linalg.eigh(self.covariance_px2)
        return (
            _apply_gaussian(first, (axes * np.maximum(variances, 0)) @ axes.T),
            _apply_gaussian(second, (axes * np.maximum(-variances, 0)) @ axes.T),
        )

    def compute_variances_px2(self, directions: Floats) -> Floats:
        """Return the signed difference along `directions`, which are complex unit vectors."""
        (xx, xy), (_, yy) = self.covariance_px2
        x, y = directions.real, directions.imag
        return np.asarray(xx * x * x + 2 * xy * x * y + yy * y * y)


def convert_to_log(patch: Floats) -> Floats:
    """In the logarithm, a change of illumination is an offset."""
    return np.asarray(np.log(np.maximum(patch, 0) + _LOG_OFFSET), np.float32)


def extract_texture(patch: Floats, valid_mask: Mask) -> Floats:
    """Return the band of the log intensity that survives blur and shading, at half size. Invalid pixels are 0."""
    size_wh = patch.shape[1] // 2, patch.shape[0] // 2
    log_patch = cv2.resize(convert_to_log(patch), size_wh, interpolation=cv2.INTER_AREA)
    band = cv2.GaussianBlur(log_patch, (0, 0), 1) - cv2.GaussianBlur(log_patch, (0, 0), 4)
    return np.asarray(band * (cv2.resize(valid_mask, size_wh, interpolation=cv2.INTER_AREA) == 255), np.float32)


def measure_contrast(texture: Floats) -> float:
    """Return the root mean square of the valid pixels."""
    return float(np.sqrt(np.vdot(texture, texture) / max(int(np.count_nonzero(texture)), 1)))


def correlate_textures(first: Floats, second: Floats) -> float:
    """Return the normalised correlation. Outliers are clipped, so that a crack or a stain cannot dominate it."""
    first, second = _clip_outliers(first), _clip_outliers(second)
    return float(np.vdot(first, second)) / (float(np.linalg.norm(first) * np.linalg.norm(second)) + 1e-9)


def estimate_alignment(first_texture: Floats, second_texture: Floats) -> Floats | None:
    """Return the 3 × 3 affine transform from pixels of the first patch to the second, or None if they do not match."""
    first, second = _clip_outliers(first_texture), _clip_outliers(second_texture)
    radius = _MAX_SHIFT_PX // 2
    padded = cv2.copyMakeBorder(second, radius, radius, radius, radius, cv2.BORDER_CONSTANT)
    scores = cv2.matchTemplate(padded, first, cv2.TM_CCORR)
    # On a repetitive surface, the peak that is nearest to the initial registration is preferred.
    offsets = np.arange(-radius, radius + 1) / radius
    shift_x, shift_y = cv2.minMaxLoc(scores * (1 - 0.15 * np.hypot(offsets, offsets[:, None])))[3]
    initial = np.array([[1, 0, shift_x - radius], [0, 1, shift_y - radius]], np.float32)
    try:
        _, affine = cv2.findTransformECC(first, second, initial, cv2.MOTION_AFFINE, _ECC_CRITERIA, None, 1)  # type: ignore[call-overload]
    except cv2.error as error:
        if error.code != cv2.Error.StsNoConv:
            raise
        return None
    if not np.abs(affine[:, :2] - np.eye(2)).max() < _MAX_LINEAR_DISTORTION:
        return None
    from_half_size = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]])
    return np.asarray(from_half_size @ np.vstack([affine, (0, 0, 1)]) @ np.linalg.inv(from_half_size))


def estimate_blur_difference(first: Floats, second: Floats, texture_mask: Mask) -> BlurDifference | None:
    """Fit a Gaussian to the ratio of the patches' power spectra, at the frequencies where they are coherent.

    `texture_mask` must exclude the cracks, since a wider crack resembles a blurred one. Returns None if the surface
    has too little texture.
    """
    weights = cv2.blur(cv2.erode(texture_mask, np.ones((7, 7), np.uint8)).astype(np.float32) / 255, (7, 7))
    is_usable = _split_blocks(weights).mean(axis=(1, 2)) > 0.6
    if is_usable.sum() < _MIN_BLOCK_COUNT:
        return None
    first_spectra, second_spectra = (_compute_block_spectra(patch, weights, is_usable) for patch in (first, second))
    fy, fx = np.meshgrid(fft.fftfreq(_BLOCK_PX), fft.rfftfreq(_BLOCK_PX), indexing="ij")
    # Relief, and the opening of a crack, shift each block slightly.
    cross_spectra = second_spectra * first_spectra.conj()
    shifts_y, shifts_x = _find_correlation_peaks(fft.irfft2(cross_spectra))
    cross_spectra *= np.exp(2j * np.pi * (np.multiply.outer(shifts_y, fy) + np.multiply.outer(shifts_x, fx)))
    first_power, second_power = (
        (np.abs(spectra) ** 2).mean(axis=0) + 1e-12 for spectra in (first_spectra, second_spectra)
    )
    coherence = np.abs(cross_spectra.mean(axis=0)) ** 2 / (first_power * second_power)
    frequencies = np.hypot(fx, fy)
    is_selected = (frequencies > _MIN_FREQUENCY) & (frequencies < _MAX_FREQUENCY)
    is_selected &= coherence > _MIN_COHERENCE + 3 / is_usable.sum()
    if is_selected.sum() < _MIN_COHERENT_BIN_COUNT:
        return None
    fx, fy, coherence = fx[is_selected], fy[is_selected], np.minimum(coherence[is_selected], _MAX_COHERENCE)
    design = np.column_stack([*(4 * np.pi**2 * np.array([fx * fx, 2 * fx * fy, fy * fy])), np.ones(len(fx))])
    # A Gaussian describes motion blur only while the attenuation is moderate.
    log_ratios = np.log(first_power / second_power)[is_selected]
    row_weights = np.sqrt(coherence / (1 - coherence)) / (1 + (log_ratios - np.median(log_ratios)) ** 2 / 4)
    xx, xy, yy, log_power_ratio = np.linalg.lstsq(design * row_weights[:, None], log_ratios * row_weights)[0]
    covariance = np.array([[xx, xy], [xy, yy]])
    return BlurDifference(covariance, log_power_ratio / 2) if np.abs(covariance).max() < _MAX_VARIANCE_PX2 else None


def _clip_outliers(texture: Floats) -> Floats:
    limit = 2 * measure_contrast(texture)
    return np.clip(texture, -limit, limit)


def _split_blocks(image: Floats) -> Floats:
    blocks = sliding_window_view(image, (_BLOCK_PX, _BLOCK_PX))[::_BLOCK_STRIDE_PX, ::_BLOCK_STRIDE_PX]
    return blocks.reshape(-1, _BLOCK_PX, _BLOCK_PX)


def _compute_block_spectra(patch: Floats, weights: Floats, is_usable: Floats) -> Floats:
    log_patch = convert_to_log(patch)
    background = cv2.blur(log_patch * weights, (17, 17)) / (cv2.blur(weights, (17, 17)) + 1e-6)
    window = cv2.createHanningWindow((_BLOCK_PX, _BLOCK_PX), cv2.CV_32F)
    return np.asarray(fft.rfft2(_split_blocks((log_patch - background) * weights)[is_usable] * window))


def _find_correlation_peaks(correlations: Floats, radius_px: int = 5) -> tuple[Floats, Floats]:
    """Return the sub-pixel (y, x) of the maximum near the origin of each circular correlation."""
    size = 2 * radius_px + 3
    centres = np.roll(correlations, (radius_px + 1, radius_px + 1), (1, 2))[:, :size, :size]
    indices = np.arange(len(centres))
    y, x = np.add(np.divmod(centres[:, 1:-1, 1:-1].reshape(len(centres), -1).argmax(axis=1), size - 2), 1)

    def interpolate_peak(previous: Floats, following: Floats) -> Floats:
        curvature = np.maximum(2 * centres[indices, y, x] - previous - following, 1e-12)
        return np.asarray(np.clip((following - previous) / (2 * curvature), -1, 1))

    return (
        y - radius_px - 1 + interpolate_peak(centres[indices, y - 1, x], centres[indices, y + 1, x]),
        x - radius_px - 1 + interpolate_peak(centres[indices, y, x - 1], centres[indices, y, x + 1]),
    )


def _apply_gaussian(patch: Floats, covariance_px2: Floats) -> Floats:
    """The kernel is built in the frequency domain, where it is exact for variances below a pixel too."""
    size = 2 * int(3.5 * np.sqrt(np.trace(covariance_px2))) + 5
    fy, fx = np.meshgrid(fft.fftfreq(size), fft.fftfreq(size), indexing="ij")
    (xx, xy), (_, yy) = covariance_px2
    transfer = np.exp(-2 * np.pi**2 * (xx * fx * fx + 2 * xy * fx * fy + yy * fy * fy))
    return cv2.filter2D(patch, -1, fft.fftshift(fft.ifft2(transfer).real).astype(np.float32))
