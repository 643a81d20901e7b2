"""Samples randomly warped square patches from the training images, and surfaces to draw cracks on."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from streamer.arrays import Array, Floats, Mask
from streamer.synthetic.noise import compute_unit_vector, sample_log_uniform
from streamer.synthetic.surfaces import generate_aggregate, generate_concrete, generate_porous_surface
from streamer.training.training_images import StoredImage, TrainingImages


@dataclass(frozen=True)
class NegativeCrop:
    """A position and magnification in a crack-free image."""

    image: StoredImage
    centre_xy: Floats
    scale: float


class _ImageSampler:
    def __init__(self, image_sets: list[list[StoredImage]]) -> None:
        self._image_sets = image_sets
        # The cube root oversamples small sets, but not enough to overfit them.
        weights = np.cbrt([sum(image.sampling_weight for image in images) for images in image_sets])
        self._set_probabilities = weights / weights.sum()

    def __bool__(self) -> bool:
        return bool(self._image_sets)

    def sample_image(self, rng: Generator) -> StoredImage:
        images = self._image_sets[rng.choice(len(self._image_sets), p=self._set_probabilities)]
        return images[rng.integers(len(images))]


class PatchSampler:
    def __init__(self, images: TrainingImages, size_px: int) -> None:
        self.size_px, self.size_wh = size_px, (size_px, size_px)
        self._segmented = _ImageSampler(images.segmented_sets)
        self._weakly_labelled = _ImageSampler(images.weakly_labelled_sets)
        self._negatives = _ImageSampler(images.negative_sets)

    def sample_cracked_patch(self, rng: Generator) -> Array:
        """Return a patch near a real crack, with the four channels of `refine_label`."""
        if not self._segmented or (self._weakly_labelled and rng.random() < 0.2):
            image, scale_range = self._weakly_labelled.sample_image(rng).read_pixels(), (0.4, 2.5)
        else:
            image, scale_range = self._segmented.sample_image(rng).read_pixels(), (0.5, 2.0)
        crack_points_xy = np.argwhere(image[::4, ::4, 1])[:, ::-1] * 4
        scale = sample_log_uniform(rng, *scale_range)
        anchor_xy = crack_points_xy[rng.integers(len(crack_points_xy))] if len(crack_points_xy) else np.zeros(2)
        centre_xy = anchor_xy + rng.uniform(-0.42, 0.42, 2) * self.size_px / scale
        return self._extract_warped_patch(rng, image, centre_xy, scale, max_aspect_ratio=1.6)

    def sample_real_mask(self, rng: Generator) -> Mask:
        """Return the target of a whole real crack, randomly rotated and scaled to the patch size."""
        image = (self._segmented or self._weakly_labelled).sample_image(rng).read_pixels()
        target = np.ascontiguousarray(image[..., 1])
        height, width = target.shape
        scale = self.size_px / max(height, width)
        transform = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(0, 360), scale)
        transform[:, 2] += (self.size_px - width) / 2, (self.size_px - height) / 2
        return cv2.warpAffine(target, transform, self.size_wh)

    def sample_negative_crop(self, rng: Generator) -> NegativeCrop | None:
        """Return None if there is no crack-free image."""
        if not self._negatives:
            return None
        image = self._negatives.sample_image(rng)
        return NegativeCrop(image, rng.uniform(0.05, 0.95, 2) * image.shape[::-1], sample_log_uniform(rng, 0.5, 2))

    def extract_negative_patch(self, rng: Generator, crop: NegativeCrop) -> Floats:
        """Return the pixels near `crop`. Each call shifts, scales and rotates them differently."""
        centre_xy = crop.centre_xy + rng.uniform(-0.15, 0.15, 2) * self.size_px / crop.scale
        scale = crop.scale * sample_log_uniform(rng, 0.8, 1.25)
        patch = self._extract_warped_patch(rng, crop.image.read_pixels(), centre_xy, scale, max_aspect_ratio=1.25)
        return patch.astype(np.float32)

    def sample_negative_patch(self, rng: Generator) -> Floats:
        if crop := self.sample_negative_crop(rng):
            return self.extract_negative_patch(rng, crop)
        return generate_concrete(rng, self.size_wh, rng.random())

    def sample_surface(self, rng: Generator) -> Floats:
        """Return a plausible wall or road surface: mostly uniform at a coarse scale, with any fine texture."""
        if rng.random() < 0.2:
            generate_texture = generate_aggregate if rng.random() < 0.6 else generate_porous_surface
            return generate_texture(rng, self.size_wh)
        max_relative_deviation = 0.14 if rng.random() < 0.75 else 0.3
        attempt_count = 4 if rng.random() < 0.8 else 0
        for _ in range(attempt_count):
            patch = self.sample_negative_patch(rng)
            thumbnail = cv2.resize(patch, (16, 16), interpolation=cv2.INTER_AREA)
            if thumbnail.mean() > 45 and thumbnail.std() < max_relative_deviation * thumbnail.mean():
                return patch
        return generate_concrete(rng, self.size_wh, rng.random())

    def _extract_warped_patch(
        self, rng: Generator, image: Array, centre_xy: Floats, scale: float, max_aspect_ratio: float
    ) -> Array:
        """Return a square around `centre_xy`, magnified by `scale`, with a random rotation and aspect ratio."""
        angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.6 else 0.0
        aspect_ratio = sample_log_uniform(rng, 1 / max_aspect_ratio, max_aspect_ratio)
        x_axis = compute_unit_vector(angle) / np.sqrt(aspect_ratio)
        y_axis = compute_unit_vector(angle + np.pi / 2) * np.sqrt(aspect_ratio)
        axes = np.column_stack([x_axis, y_axis]) / scale
        patch_to_image = np.column_stack([axes, centre_xy - axes.sum(axis=1) * self.size_px / 2])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, patch_to_image, self.size_wh, flags=flags, borderMode=cv2.BORDER_REFLECT)
