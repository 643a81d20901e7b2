import subprocess
import sys

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamer import Detector
from streamer.detection.backends.cpu import CpuBackend
from streamer.training.metrics import count_pixel_matches
from tests.support.images import generate_wall

sizes = st.tuples(st.integers(1, 70), st.integers(1, 70))


@given(sizes, sizes, st.lists(st.tuples(st.integers(-90, 90), st.integers(-90, 90)), min_size=1, max_size=6))
def test_rois_equal_slices_of_mirrored_image(detector, shape, size_wh, origins_xy):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    padded_image = np.pad(image, 200, mode="symmetric")
    expected = [padded_image[200 + y :, 200 + x :][: size_wh[1], : size_wh[0]] for x, y in origins_xy]
    np.testing.assert_array_equal(
        detector.backend.gather_rois(image, np.array(origins_xy, np.int32), size_wh), expected
    )


def test_int8_mask_matches_float_mask(detector):
    image, _ = generate_wall((800, 600), ((0, 100), (800, 500)), ((300, 0), (200, 600)))
    float_detections = Detector(backend=CpuBackend(detector.models, quantised=False)).detect(image)
    assert count_pixel_matches(detector.detect(image).mask(), float_detections.mask()).f1 > 0.97


def test_detect_imports_neither_torch_nor_usage_telemetry():
    script = (
        "import sys, numpy, streamer; streamer.Detector(backend='cpu').detect(numpy.zeros((9, 9), 'uint8'));"
        "print([name for name in sys.modules if name == 'torch' or 'telemetry' in name"
        " and not name.startswith('streamer.sources.')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_results_are_unchanged_after_static_shape_compilation():
    image, _ = generate_wall((800, 600), ((0, 100), (800, 500)))
    with Detector(backend="cpu") as new_detector:
        first_detections, *_, last_detections = (new_detector.detect(image) for _ in range(20))
    np.testing.assert_array_equal(last_detections.mask(), first_detections.mask())
    np.testing.assert_allclose(last_detections.windows, first_detections.windows, atol=1e-5)


def test_concurrent_first_calls_do_not_deadlock():
    """The race is in OpenVINO's bindings. It can occur only once per process, and does so in about a third of them."""
    script = """
import sys, threading, numpy, streamer
backend, start_barrier = streamer.Detector(backend="cpu").backend, threading.Barrier(8)
sys.setswitchinterval(1e-6)
def run_inference():
    start_barrier.wait()
    print(backend.infer("cpd-windows", numpy.zeros((1, 144, 144), "uint8"))[0].size)
for _ in range(8):
    threading.Thread(target=run_inference).start()
"""
    for _ in range(8):
        assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=30).count("64") == 8
