"""Recognises a hairline that motion blur has smeared into a faint band.

Such a band has sharp edges, and is as wide as the blur is long, so its own profile cannot be told from a wider crack's.
The texture beside it can: the blur removes detail of the band's width along the motion, and keeps it across the motion.
"""

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Gray
from streamer.inspection.geometry import Points

MAX_SMEARED_DEPTH = 0.6
"""Smearing dilutes a line's darkness, so a darker profile has about the true width."""
_AXES = np.array([1j, 1, 1 + 1j, -1 + 1j], np.complex64)
"""Relative to the crack's direction: across it, along it, and the two diagonals."""
_LATERAL_OFFSETS = np.array([-3.4, -2.2, 2.2, 3.4], np.float32)
_TAP_OFFSETS = np.linspace(-1, 1, 9, dtype=np.float32)
_PERIOD = 0.85
"""These three are in apparent widths."""
_LATERAL_MARGIN_PX = 3
_MAX_SMEARED_RATIO = 0.67
"""The amplitude along the motion, divided by that across it. About 5% of sharp, real surfaces are below this."""


def _build_band_pass_taps() -> Array:
    """Return a Gabor filter that has no response to a constant."""
    window = np.hanning(len(_TAP_OFFSETS) + 2)[1:-1]
    taps = window * np.exp(2j * np.pi * _TAP_OFFSETS / _PERIOD)
    return np.asarray(taps - window * taps.sum() / window.sum(), np.complex64)


_TAPS = _build_band_pass_taps()


def measure_texture_amplitudes(luma: Gray, points: Points, directions: Points, apparent_px: Floats) -> Floats:
    """Return the amplitude of the detail beside each point, along four axes. The shape is (points, 4)."""
    tangents, widths_px = directions[:, None], apparent_px[:, None]
    lateral_px = widths_px * _LATERAL_OFFSETS + np.sign(_LATERAL_OFFSETS) * _LATERAL_MARGIN_PX
    centres = points[:, None] + 1j * tangents * lateral_px
    offsets = tangents * widths_px * np.outer(_AXES, _TAP_OFFSETS).ravel()
    positions = (centres[:, :, None] + offsets[:, None]).reshape(len(points), -1)
    x, y = positions.real.astype(np.float32), positions.imag.astype(np.float32)
    samples = cv2.remap(luma, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    # A matrix product would start BLAS threads, which busy-wait on the other cores.
    responses = np.einsum("ij,j->i", samples.reshape(-1, len(_TAPS)), _TAPS)
    return np.asarray(np.abs(responses).reshape(len(points), -1, len(_AXES)).sum(axis=1))


def is_smeared(amplitudes: Floats) -> Array:
    """Return whether each row of `amplitudes`, summed over a part of a crack, shows motion blur across that crack."""
    across, along, first_diagonal, second_diagonal = amplitudes.T
    weaker_diagonal, stronger_diagonal = np.sort([first_diagonal, second_diagonal], axis=0)
    return np.asarray(
        (across < _MAX_SMEARED_RATIO * along) | (weaker_diagonal < _MAX_SMEARED_RATIO * stronger_diagonal)
    )
