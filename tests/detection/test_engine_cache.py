"""The CPU back end's compiled networks give the same result whatever the state of their cache."""

import shutil

import numpy as np
import pytest

from streamer.detection.backends.engine_cache import write_engine
from streamer.detection.backends.openvino_engine import OpenVinoEngine
from streamer.detection.models import ModelRepository

MODELS = ModelRepository.load(None)
SIDES_PX = {"cpd-windows": 272, "segmenter": 256}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "crack-streamer" / "openvino"


def run_network(network, path=None):
    images = np.random.default_rng(0).integers(90, 160, (1, SIDES_PX[network], SIDES_PX[network]), np.uint8)
    return OpenVinoEngine(path or MODELS.get_cpu_onnx_path(network), [images], 1, None).infer([images])[0].tobytes()


@pytest.mark.parametrize("network", SIDES_PX)
def test_cached_engine_gives_the_same_result_and_is_not_rewritten(cache_directory, network):
    expected = run_network(network)
    (path,) = cache_directory.iterdir()
    inode = path.stat().st_ino
    assert run_network(network) == expected
    assert path.stat().st_ino == inode


@pytest.mark.parametrize("fault", ["corrupt", "invalid_blob", "unwritable"])
def test_faulty_cache_changes_no_result(cache_directory, fault):
    expected = run_network("cpd-windows")
    (path,) = cache_directory.iterdir()
    if fault == "corrupt":
        content = path.read_bytes()
        path.write_bytes(content[:50_000] + bytes(5000) + content[55_000:])
    elif fault == "invalid_blob":
        write_engine(path, bytes(1000))
    else:
        shutil.rmtree(cache_directory)
        cache_directory.touch()
    assert run_network("cpd-windows") == expected


def test_user_without_a_home_directory_needs_no_cache(monkeypatch):
    expected = run_network("cpd-windows")
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert run_network("cpd-windows") == expected


def test_replaced_model_file_is_compiled_again(cache_directory, tmp_path):
    results = set()
    for source_path in (MODELS.get_cpu_onnx_path("cpd-windows"), MODELS.get_fp16_onnx_path("cpd-windows")):
        results.add(run_network("cpd-windows", shutil.copy(source_path, tmp_path / "model.onnx")))
    assert len(results) == len(list(cache_directory.iterdir())) == 2
