"""Saves the arrays that are passed to `analyze` as lossless files, so that they are analysed like any other input.

A file's name includes a hash of its pixels, so a later call with other arrays never overwrites it.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import cv2
import numpy as np

from streamer.arrays import Array
from streamer.detection.preprocessing import validate_image
from streamer.errors import ConfigError, InputError
from streamer.files import wrap_write_errors, write_atomically
from streamer.results.layout import ARRAYS_DIRECTORY

_HASH_BYTES = 6
_PHOTO_NAME_PATTERN = re.compile(rf"array-(?P<index>\d+)-(?P<digest>[0-9a-f]{{{2 * _HASH_BYTES}}})\.png")
_MIN_FPS, _MAX_FPS = 0.01, 1000


def save_photo(image: Array, index: int, output_directory: Path) -> Path:
    """`index` is the image's position among the inputs."""
    _validate_input(image, index)
    digest = hashlib.blake2b(f"{image.shape}{image.dtype}".encode(), digest_size=_HASH_BYTES)
    digest.update(np.ascontiguousarray(image).data)
    path = output_directory / ARRAYS_DIRECTORY / f"array-{index:06d}-{digest.hexdigest()}.png"
    if not path.exists():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(cv2.imencode(".png", image)[1].data)
    return path


def find_array_indices(paths: Iterable[Path], input_paths: Iterable[Path]) -> dict[Path, int]:
    """Return the index of each of `paths` whose array `save_photo` has saved as one of `input_paths`."""
    inputs = filter(None, map(_match_photo_name, input_paths))
    indices_by_digest = {match["digest"]: int(match["index"]) for match in reversed(list(inputs))}
    return {
        path: indices_by_digest[match["digest"]]
        for path in paths
        if (match := _match_photo_name(path)) and match["digest"] in indices_by_digest
    }


def _match_photo_name(path: Path) -> re.Match[str] | None:
    return _PHOTO_NAME_PATTERN.fullmatch(path.name) if path.parent.name == ARRAYS_DIRECTORY else None


def save_video(frames: Iterable[Array], fps: float, output_directory: Path) -> Path:
    digest = hashlib.blake2b(str(fps).encode(), digest_size=_HASH_BYTES)
    images = validate_frames(frames, fps)
    if (first_image := next(images, None)) is None:
        raise InputError("there are no frames to analyse")
    unnamed_path = output_directory / ARRAYS_DIRECTORY / "frames.mp4"
    with write_atomically(unnamed_path) as temporary_path, av.open(str(temporary_path.absolute()), "w") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264rgb", rate, {"qp": "0", "preset": "ultrafast"})
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.pix_fmt, (codec.height, codec.width) = "bgr24", first_image.shape[:2]
        for image in chain([first_image], images):
            bgr = np.dstack([image] * 3) if image.ndim == 2 else image
            digest.update(bgr.data)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(bgr, format="bgr24")))
        container.mux(stream.encode())
    with wrap_write_errors(unnamed_path):
        return unnamed_path.replace(unnamed_path.with_stem(f"frames-{digest.hexdigest()}"))


def validate_frames(frames: Iterable[Array], fps: float) -> Iterator[Array]:
    """Return uint8 greyscale or BGR copies of `frames`, lazily. They are copies because cameras reuse their buffers."""
    if not _MIN_FPS <= fps <= _MAX_FPS:
        raise ConfigError(f"fps must be from {_MIN_FPS} to {_MAX_FPS}, not {fps}")
    if isinstance(frames, np.ndarray) and (frames.ndim < 3 or (frames.ndim == 3 and frames.shape[2] <= 4)):
        raise InputError(f"fps requires a sequence of frames, not one image of shape {frames.shape}")
    return _copy_frames(frames)


def _copy_frames(frames: Iterable[Array]) -> Iterator[Array]:
    first_size_hw = None
    for index, frame in enumerate(frames):
        image = _validate_input(frame, index)
        first_size_hw = first_size_hw or image.shape[:2]
        if image.shape[:2] != first_size_hw:
            raise InputError(f"frame {index} has height and width {image.shape[:2]}, but frame 0 has {first_size_hw}")
        yield image.copy()


def _validate_input(image: Array, index: int) -> Array:
    try:
        return validate_image(image)
    except InputError as error:
        raise InputError(f"input {index}: {error}") from None
