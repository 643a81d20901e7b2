"""Inference and the plan cache, tested with the fake TensorRT."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from streamer.detection.backends.cuda.backend import open_cuda_backend
from streamer.detection.backends.engine_cache import read_engine, write_engine
from streamer.detection.models import ModelRepository, get_signature
from streamer.errors import BackendError, ConfigError, OutputError


def classify_random_sketches(backend, batch_size):
    sketches = np.random.default_rng(batch_size).integers(0, 256, (batch_size, 64, 64), np.uint8)
    with backend.open_frame_scope():
        return backend.download(*backend.infer("cti", backend.upload(sketches)))


@pytest.fixture
def count_builds(tensorrt, models):
    """A function that opens and uses the back end, and returns the number of new plans."""

    def count_builds(models=models):
        initial_build_count = tensorrt.build_count
        with closing(open_cuda_backend(models)) as backend:
            assert np.isfinite(classify_random_sketches(backend, 1)).all()
        return tensorrt.build_count - initial_build_count

    return count_builds


@pytest.fixture
def copied_models(models, tmp_path):
    return ModelRepository.load(shutil.copytree(models.directory, tmp_path / "models"))


def test_execution_context_is_reused_across_batch_sizes(cuda_backend, float_cpu_backend, models):
    for batch_size in (3, get_signature(models, "cti").max_batch_size, 1):
        expected = classify_random_sketches(float_cpu_backend, batch_size)
        np.testing.assert_allclose(
            classify_random_sketches(cuda_backend, batch_size), expected, atol=0.02 * np.abs(expected).max()
        )


def test_network_runs_twice_before_any_download(cuda_backend):
    with cuda_backend.open_frame_scope():
        outputs = [
            cuda_backend.infer("cti", cuda_backend.upload(np.zeros((batch_size, 64, 64), np.uint8)))
            for batch_size in (1, 2)
        ]
        single_logits, batch_logits = (cuda_backend.download(logits) for (logits,) in outputs)
    np.testing.assert_allclose(batch_logits, np.tile(single_logits, (2, 1)), atol=0.01)


def test_batch_larger_than_profile_raises_error(cuda_backend, models):
    with pytest.raises(BackendError, match="outside the profile"):
        classify_random_sketches(cuda_backend, get_signature(models, "cti").max_batch_size + 1)


@pytest.mark.parametrize(
    "method",
    [
        "Runtime",
        "build_serialized_network",
        "deserialize_cuda_engine",
        "create_execution_context",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_each_failure_raises_one_line_error_with_cause(tensorrt, count_builds, method):
    tensorrt.failing_method = method
    with pytest.raises(BackendError, match=rf"\ATensorRT cannot .*\({method} failed\); .*\Z"):
        count_builds()


def test_plans_are_built_once(count_builds, plan_cache_directory):
    assert (count_builds(), count_builds()) == (4, 0)
    assert [path.suffix for path in plan_cache_directory.iterdir()] == [".plan"] * 4


def test_only_modified_model_is_rebuilt(count_builds, copied_models):
    assert (count_builds(), count_builds(copied_models)) == (4, 0)
    with copied_models.get_fp16_onnx_path("cti").open("ab") as file:
        file.write(b"\x32\x03new")  # The model's doc_string, in protobuf.
    assert count_builds(copied_models) == 1


@pytest.mark.parametrize("change", [{"name": "Other"}, {"compute_capability": (8, 6)}, {"cuda_version": 12060}])
def test_plans_are_cached_per_gpu(count_builds, device, change):
    count_builds()
    original_properties = device.properties
    device.properties = replace(original_properties, **change)
    assert count_builds() == 4
    device.properties = original_properties
    assert count_builds() == 0


def test_plans_are_cached_per_tensorrt_version(count_builds, tensorrt):
    count_builds()
    original_version, tensorrt.__version__ = tensorrt.__version__, "11.4.0.107"
    assert count_builds() == 4
    tensorrt.__version__ = original_version
    assert count_builds() == 0


@pytest.mark.parametrize(
    "corrupt_content", [lambda _: b"", lambda plan: plan[:-100], lambda plan: plan[:999] + b"!" + plan[1000:]]
)
def test_corrupt_plan_is_rebuilt_without_being_deserialised(count_builds, plan_cache_directory, corrupt_content):
    count_builds()
    (path,) = plan_cache_directory.glob("cti-*")
    path.write_bytes(corrupt_content(path.read_bytes()))
    assert (count_builds(), count_builds()) == (1, 0)


def test_plan_with_valid_checksum_is_rebuilt_if_tensorrt_rejects_it(count_builds, plan_cache_directory):
    count_builds()
    (path,) = plan_cache_directory.glob("cti-*")
    write_engine(path, read_engine(path).replace(b"11.4.0.106", b"10.3.0"))
    assert (count_builds(), count_builds()) == (1, 0)


def test_unwritable_cache_logs_warning(count_builds, plan_cache_directory, caplog):
    plan_cache_directory.parent.mkdir(parents=True)
    plan_cache_directory.touch()  # A file at this path blocks writes, even for root.
    assert (count_builds(), count_builds()) == (4, 4)
    assert "the next run will rebuild this TensorRT engine" in caplog.text


def test_partial_write_preserves_old_plan(tmp_path, monkeypatch):
    path, original_write_bytes = tmp_path / "plans" / "cti.plan", Path.write_bytes
    write_engine(path, b"old")

    def write_until_disk_full(file, content):
        original_write_bytes(file, content[:10])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_full)
    with pytest.raises(OutputError):
        write_engine(path, b"new")
    assert read_engine(path) == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_missing_model_file_is_named_in_error(count_builds, copied_models):
    copied_models.get_fp16_onnx_path("cti").unlink()
    with pytest.raises(ConfigError, match=r"cti\.fp16\.onnx: No such file"):
        count_builds(copied_models)
