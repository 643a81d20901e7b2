"""Converts a caller's image to the network input that a manifest specifies.

A plane is a 2-D uint8 array: a greyscale image, or an RGB image whose channels are interleaved along each row.
"""

import cv2
import numpy as np

from streamer.arrays import Array, Gray
from streamer.detection.backends.base import ImageFilters
from streamer.detection.models import Manifest, get_channel_count
from streamer.errors import InputError


def validate_image(image: Array) -> Array:
    """Return `image` as uint8 greyscale or BGR. Raise `InputError` if its type or shape is unsupported."""
    if not isinstance(image, np.ndarray):
        raise InputError(f"image must be a NumPy array, not {type(image).__name__}")
    if image.dtype not in (np.uint8, np.uint16):
        raise InputError(f"image must be uint8 or uint16, not {image.dtype}")
    if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)) or not image.size:
        raise InputError(f"image must be height × width with 1, 3 or 4 channels, not {image.shape}")
    if image.shape[2:] == (4,):
        image = cv2.cvtColor(image, cv2.COLOR_BGRA2BGR)
    image = image.reshape(image.shape[:2]) if image.shape[2:] == (1,) else image
    return image if image.dtype == np.uint8 else cv2.convertScaleAbs(image, alpha=1 / 257)


def convert_to_gray(image: Array) -> Gray:
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def convert_to_plane(image: Array, manifest: Manifest) -> Gray:
    """Return interleaved RGB if `manifest.input` is "rgb", and greyscale otherwise."""
    if manifest.input != "rgb":
        return convert_to_gray(image)
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB if image.ndim == 2 else cv2.COLOR_BGR2RGB).reshape(len(image), -1)


def preprocess_plane[Buffer](image_filters: ImageFilters[Buffer], plane: Buffer, manifest: Manifest) -> Buffer:
    if manifest.input in ("homomorphic", "mlp"):
        plane = image_filters.apply_homomorphic_filter(plane, manifest.filter)
    if manifest.input == "mlp":
        for apply_filter in (image_filters.apply_median_filter, image_filters.apply_gaussian_filter):
            for _ in range(manifest.filter.smoothing_passes):
                plane = apply_filter(plane)
    if manifest.input in ("mlp", "otsu"):
        plane = image_filters.apply_otsu_threshold(plane)
    return image_filters.apply_sobel_filter(plane) if manifest.input == "sobel" else plane


def letterbox_image(plane: Gray, manifest: Manifest) -> Gray:
    """Scale `plane` uniformly and pad it to the network's square input. Non-uniform scaling would change angles."""
    size_px = manifest.roi_size_px
    image = plane.reshape(len(plane), -1, get_channel_count(manifest))
    height, width = (max(round(length * size_px / max(image.shape[:2])), 1) for length in image.shape[:2])
    resized_image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    top, left = (size_px - height) // 2, (size_px - width) // 2
    paddings = top, size_px - height - top, left, size_px - width - left
    padded_image = cv2.copyMakeBorder(resized_image, *paddings, cv2.BORDER_CONSTANT, value=cv2.mean(resized_image))
    return padded_image.reshape(size_px, -1)
