"""Extracts the keypoints by which keyframes are registered, and keeps them in bounded memory."""

import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Gray
from streamer.cpu_count import get_cpu_count
from streamer.files import wrap_write_errors
from streamer.inspection.keyframe import Keyframe, get_stored_size
from streamer.inspection.scale import compute_georeferenced_scale

type JpegReader = Callable[[int], bytes | None]
"""Returns the image of the keyframe with an id, or None if it has been deleted."""

_PHOTO_PIXEL_COUNT, _VIDEO_PIXEL_COUNT = 480_000, 230_400
"""The area of the working image. A video has many keyframes, which overlap more and differ less in scale."""
_PHOTO_KEYPOINT_COUNT, _VIDEO_KEYPOINT_COUNT = 1300, 600
_PHOTO_SIFT_SCALE, _VIDEO_SIFT_SCALE = 0.7, 0.5
_MAX_PIXEL_STRETCH = 0.01
_MIN_SIDE_PX = 48
_NORMALISATION_WINDOW_PX = 61
_REDUCED_DECODE_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
_MAX_CACHED_IMAGE_COUNT = 48
_MAX_IN_MEMORY_BYTES = 32_000_000
_MAX_THREAD_COUNT = 8


@dataclass(frozen=True)
class Keypoints:
    points_xy: Floats
    """In pixels of the working image, most distinctive first."""
    angles_deg: Floats
    descriptors: Array
    """RootSIFT, as uint8. Each has a norm of about 512."""


def decode_working_image(jpeg: bytes | None, keyframe: Keyframe) -> Gray | None:
    """Return the reduced greyscale image that registration uses, or None if there is no usable image."""
    pixel_count = _PHOTO_PIXEL_COUNT if keyframe.is_photo else _VIDEO_PIXEL_COUNT
    reduction = max(math.sqrt(math.prod(keyframe.size_wh) / pixel_count), 1)
    width, height = (round(side / reduction) for side in keyframe.size_wh)
    georeference = keyframe.telemetry.georeference if keyframe.telemetry else None
    scale = compute_georeferenced_scale(georeference) if georeference else None
    if scale and scale.pixel_axes and not np.allclose(scale.pixel_axes, np.eye(2), atol=_MAX_PIXEL_STRETCH):
        return None  # No camera has a view with such pixels.
    if not jpeg or min(width, height) < _MIN_SIDE_PX:
        return None
    stored_reduction = reduction * min(get_stored_size(keyframe.size_wh)[0] / keyframe.size_wh[0], 1)
    flags = (flag for factor, flag in _REDUCED_DECODE_FLAGS.items() if factor <= stored_reduction)
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), next(flags, cv2.IMREAD_GRAYSCALE))
    return None if image is None else cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def normalise_contrast(image: Array, window_px: int, gain: float) -> Gray:
    """Give every window a mean of 128 and a mean absolute deviation of `gain`, whatever the lighting and texture."""
    detail = image.astype(np.float32)
    detail -= cv2.blur(detail, (window_px, window_px))
    deviation = cv2.blur(np.abs(detail), (window_px, window_px)) + 0.5
    return cv2.addWeighted(detail / deviation, gain, detail, 0, 128, dtype=cv2.CV_8U)


def detect_keypoints(image: Gray, *, is_photo: bool = True) -> Keypoints:
    scale = _PHOTO_SIFT_SCALE if is_photo else _VIDEO_SIFT_SCALE
    sift = cv2.SIFT.create(_PHOTO_KEYPOINT_COUNT if is_photo else _VIDEO_KEYPOINT_COUNT, enable_precise_upscale=True)
    normalised = normalise_contrast(image, _NORMALISATION_WINDOW_PX, 30)
    # SIFT doubles its input, and that octave would take most of the time and hold mostly noise.
    reduced = cv2.resize(normalised, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    keypoints, descriptors = sift.detectAndCompute(reduced, None)
    if not keypoints:
        return Keypoints(np.empty((0, 2), np.float32), np.empty(0, np.float32), np.empty((0, 128), np.uint8))
    table = np.array([(*point.pt, point.angle, point.response * point.size**0.5) for point in keypoints], np.float32)
    order = np.argsort(-table[:, 3], kind="stable")
    roots = 512 * np.sqrt(descriptors / np.maximum(descriptors.sum(axis=1, keepdims=True), 1))
    points_xy = (table[order, :2] + 0.5) / scale - 0.5
    return Keypoints(points_xy, table[order, 2], np.minimum(roots[order] + 0.5, 255).astype(np.uint8))


class FeatureCache:
    """Extracts each keyframe's keypoints once. Beyond `_MAX_IN_MEMORY_BYTES`, they are kept in a temporary file."""

    def __init__(self, get_keyframe: Callable[[int], Keyframe], read_jpeg: JpegReader) -> None:
        self._get_keyframe, self._read_jpeg = get_keyframe, read_jpeg
        self._file = SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115 - `close` closes it.
        self._offsets: dict[int, int] = {}
        self.get_image = lru_cache(_MAX_CACHED_IMAGE_COUNT)(self._decode_image)

    def get_keypoints(self, keyframe_id: int) -> Keypoints | None:
        if keyframe_id not in self._offsets:
            return next(self.extract_keypoints([keyframe_id]))[1]
        self._file.seek(self._offsets[keyframe_id])
        keypoints: Keypoints | None = pickle.load(self._file)
        return keypoints

    def extract_keypoints(self, keyframe_ids: Iterable[int]) -> Iterator[tuple[int, Keypoints | None]]:
        """Process the keyframes in parallel. A keyframe without a usable image has no keypoints."""
        thread_count = min(get_cpu_count(), _MAX_THREAD_COUNT)
        with ThreadPoolExecutor(thread_count, "keypoints") as executor:
            for batch in batched(keyframe_ids, 2 * thread_count):
                results = executor.map(self._detect_keypoints, batch, map(self.get_image, batch))
                for keyframe_id, keypoints in zip(batch, results, strict=True):
                    with wrap_write_errors(Path(gettempdir())):
                        self._offsets[keyframe_id] = self._file.seek(0, os.SEEK_END)
                        pickle.dump(keypoints, self._file)
                    yield keyframe_id, keypoints

    def close(self) -> None:
        self.get_image.cache_clear()
        self._file.close()

    def _detect_keypoints(self, keyframe_id: int, image: Gray | None) -> Keypoints | None:
        return None if image is None else detect_keypoints(image, is_photo=self._get_keyframe(keyframe_id).is_photo)

    def _decode_image(self, keyframe_id: int) -> Gray | None:
        return decode_working_image(self._read_jpeg(keyframe_id), self._get_keyframe(keyframe_id))
