import ast
import inspect
import logging
import subprocess
import sys

import numpy as np
import pytest

import streamer
from streamer.detection.detections import Crack, Detections
from streamer.library_logs import discard_library_logs


def test_dir_and_static_imports_list_the_api():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(streamer))) if isinstance(node, ast.ImportFrom)]
    static_names = [alias.name for node in imports if node.module.startswith("streamer.") for alias in node.names]
    assert sorted(static_names) == [name for name in dir(streamer) if name[0] != "_"] == sorted(streamer.__all__)
    assert all(hasattr(streamer, name) for name in streamer.__all__)


def test_import_and_dir_load_no_dependency():
    script = "import sys, streamer; dir(streamer); print({'cv2', 'numpy', 'zmq', 'msgspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_plot_draws_the_outline_on_a_copy():
    pixels_xy = np.array([(x, y) for x in range(10, 15) for y in range(5, 95)], np.int32)
    detections = Detections((200, 100), np.empty((0, 3)), [Crack((10, 5, 15, 95), 0.9, [], pixels_xy)], None, None)
    image = np.full((100, 200, 3), 128, np.uint8)
    assert detections.plot(image)[20, 9:13].tolist() == [[128] * 3, [40, 40, 255], [128] * 3, [128] * 3]
    assert (image == 128).all()
    assert detections.plot()[20, 12].tolist() == [255] * 3
    with pytest.raises(streamer.InputError, match=r"\(200, 50\)"):
        detections.plot(image[:50])


def test_library_logs_are_discarded_only_for_the_named_caller(caplog):
    loggers = [logging.getLogger(name) for name in ("library_a.pool", "library_b.pool")]
    discard_library_logs("library_a", __name__)
    discard_library_logs("library_b", "another_module")
    for logger in loggers:
        logger.warning("message")
    assert [record.name for record in caplog.records] == ["library_b.pool"]
