"""Deterministic image degradations, for evaluating robustness. Each is selected by a condition name."""

import zlib
from collections.abc import Callable
from fractions import Fraction

import av
import numpy as np

from streamer.arrays import Array, Gray, get_full_box
from streamer.detection.preprocessing import convert_to_gray
from streamer.sources.colour import reconstruct_colour
from streamer.sources.video_buffer import extract_upright_luma
from streamer.synthetic.camera import apply_motion_blur
from streamer.synthetic.noise import generate_fractal_noise, generate_noise_2d

_BITS_PER_PIXEL = 0.1
_FRAME_RATE = 30


def add_light_spot(image: Gray) -> Gray:
    """Add 0.4 of full scale at (width / 3, height / 2), falling linearly to 0 at a radius of width / 2."""
    height, width = image.shape
    y, x = np.ogrid[:height, :width]
    light = 0.4 * np.maximum(1 - np.hypot(x - width / 3, y - height / 2) / (width / 2), 0)
    return np.asarray(np.minimum(np.rint(image + 255 * light), 255), np.uint8)


def add_motion_blur(image: Gray) -> Gray:
    """Blur at 15° above the horizontal, over 20 px per 1,024 px of the longer side."""
    return apply_motion_blur(image, 20 * max(image.shape) / 1024, np.radians(-15))


def add_stains(image: Gray) -> Gray:
    """Add drips, grain, and blotches up to 40% darker over about a third of the area. The pixels seed the noise."""
    rng = np.random.default_rng(zlib.crc32(image.tobytes()))
    size_wh = image.shape[1], image.shape[0]
    blotches = np.clip(3 * (generate_fractal_noise(rng, size_wh, max(size_wh) / 5) - 0.35), 0, 1)
    drips = np.clip(generate_noise_2d(rng, size_wh, 8, aspect_ratio=25) - 0.8, 0, 1)
    gain = (1 - 0.4 * blotches) * (1 - 0.3 * drips) * (1 + 0.05 * generate_noise_2d(rng, size_wh, 2.5))
    return np.asarray(np.clip(np.rint(image * gain), 0, 255), np.uint8)


def add_h264_artefacts(image: Gray) -> Gray:
    """Encode a one-second pan that ends on `image` at 0.1 bits per pixel, and return its last decoded frame."""
    height, width = image.shape
    encoder = av.VideoCodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
    encoder.framerate, encoder.time_base = Fraction(_FRAME_RATE), Fraction(1, _FRAME_RATE)
    encoder.bit_rate = round(_BITS_PER_PIXEL * image.size * _FRAME_RATE)
    encoder.options, encoder.thread_count = {"preset": "veryfast", "tune": "zerolatency"}, 1
    padded = np.pad(image, ((0, height % 2), (2 * _FRAME_RATE, width % 2)), mode="symmetric")
    packets = []
    for index in range(_FRAME_RATE):
        left = 2 * (index + 1)
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(padded[:, left : left + encoder.width]), format="gray")
        frame.pts = index
        packets += encoder.encode(frame)
    decoder = av.VideoCodecContext.create("h264", "r")
    frames = [frame for packet in [*packets, *encoder.encode(), None] for frame in decoder.decode(packet)]
    return extract_upright_luma(frames[-1])[:height, :width]


_DEGRADATIONS: dict[str, Callable[[Gray], Gray]] = {
    "plain": lambda image: image,
    "light-spot": add_light_spot,
    "blur": add_motion_blur,
    "stains": add_stains,
    "h264": add_h264_artefacts,
}


def apply_degradation(condition: str, image: Array) -> Array:
    """Degrade a grey or BGR image. In BGR, `blur` affects every channel, and the other conditions only the luma."""
    degrade_image = _DEGRADATIONS[condition]
    if image.ndim == 2 or condition in ("plain", "blur"):
        return degrade_image(image)
    return reconstruct_colour(degrade_image(convert_to_gray(image)), image[..., ::-1].copy(), get_full_box(image))
