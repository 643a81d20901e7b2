"""Reads a part of a keyframe's original frame, from the input file if possible, and otherwise from the store."""

from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from streamer.arrays import Array
from streamer.errors import InputError
from streamer.events import Box
from streamer.exports.images import decode_jpeg
from streamer.exports.video_seeking import read_frame
from streamer.mapping.nodes import convert_to_keyframe_pixels
from streamer.mapping.surface import SurfaceKeyframe
from streamer.results.source_pass import SourcePass
from streamer.store.reader import StoreReader


class FrameCrop(NamedTuple):
    bgr: Array
    """It has the frame's native pixels, with the distortion of its lens."""
    reduction: float
    """Above 1 if it was enlarged from a smaller image."""


def read_crop(reader: StoreReader, source_pass: SourcePass, posed: SurfaceKeyframe, box: Box) -> FrameCrop:
    keyframe = posed.keyframe
    with suppress(OSError, InputError):
        if (file := source_pass.provenance.file) and file.matches_file(source_pass.local_path):
            frame = read_frame(source_pass.local_path, keyframe.frame_index, keyframe.pts_s)
            if frame and frame.buffer.size_wh == keyframe.size_wh:
                return FrameCrop(frame.buffer.read_bgr(box), 1)
    if (jpeg := reader.read_keyframe_jpeg(posed.id)) is None:
        raise InputError(f"this image of {source_pass.name} was deleted to save disk space, so it cannot be measured")
    image = decode_jpeg(jpeg)
    reductions_xy = np.divide(keyframe.size_wh, (image.shape[1], image.shape[0]))
    grid = np.arange(box[0], box[2]) + 1j * np.arange(box[1], box[3])[:, None]
    map_xy = (convert_to_keyframe_pixels(keyframe, grid.ravel()).reshape(*grid.shape, 2) + 0.5) / reductions_xy - 0.5
    x, y = cv2.split(map_xy.astype(np.float32))
    return FrameCrop(cv2.remap(image, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE), reductions_xy.max())
