"""Downscales by powers of two, which OpenCV does much faster than by any other factor."""

import cv2

from streamer.arrays import Gray


def halve_image(image: Gray, halving_count: int = 1) -> Gray:
    """An odd last row or column is dropped. An image with a side of 1 px is not halved."""
    for _ in range(halving_count):
        height, width = image.shape
        if min(height, width) > 1:
            cropped = image[: height - height % 2, : width - width % 2]
            image = cv2.resize(cropped, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    return image
