"""Runs one ONNX network with OpenVINO, from any number of threads."""

import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from queue import LifoQueue
from typing import Any

import cv2
import numpy as np

from streamer.arrays import Array
from streamer.detection.backends.engine_cache import compute_engine_key, get_engine_path, read_engine, write_engine
from streamer.errors import ConfigError, OutputError

type _InputShapes = tuple[tuple[int, ...], ...]

_DYNAMIC_SHAPES: _InputShapes = ()
_REPEAT_COUNT_TO_SPECIALISE = 200
"""Compiling for static shapes takes 0.2 s and saves 10% of each later run, which benefits video but not photos."""
_MAX_STATIC_SHAPE_COUNT = 3
_COMPILE_SETTINGS = {
    # With one stream, a network runs on the calling thread. With more, each call waits for two context switches.
    "NUM_STREAMS": 1,
    "INFERENCE_NUM_THREADS": 1,
    "ENABLE_CPU_PINNING": False,
    # The default is bfloat16 or float16 on CPUs that support them, so results would differ between machines.
    "INFERENCE_PRECISION_HINT": "f32",
}


class OpenVinoEngine:
    """Up to `thread_count` threads can run it concurrently.

    If `fixed_batch_size` is not None, inputs are split and padded into batches of that size.
    """

    def __init__(
        self, path: Path, example_inputs: Sequence[Array], thread_count: int, fixed_batch_size: int | None
    ) -> None:
        self._fixed_batch_size = fixed_batch_size
        self._static_shapes: set[_InputShapes] = set()
        self._previous_shapes = _DYNAMIC_SHAPES
        self._repeat_count = 0
        self._lock = threading.Lock()
        # Each running thread borrows its own cache of inference requests, which are compiled on first use.
        self._idle_request_caches: LifoQueue[dict[_InputShapes, Any]] = LifoQueue()
        for _ in range(thread_count):
            self._idle_request_caches.put({})
        try:
            self._onnx_bytes = path.read_bytes()
            self._model = _get_core().read_model(self._onnx_bytes)
            for port, array in zip(self._model.inputs, example_inputs, strict=True):
                if not port.partial_shape.compatible(type(port.partial_shape)(array.shape)):
                    raise ValueError
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
        except (RuntimeError, ValueError):
            raise _build_model_error(path) from None
        self._warm_up = _get_warm_up_executor().submit(self._run_example, path, example_inputs)

    def infer(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        self._warm_up.result()
        return self._run_network(inputs)

    def _run_example(self, path: Path, example_inputs: Sequence[Array]) -> None:
        try:
            self._run_network(example_inputs)
        except (RuntimeError, ValueError):
            raise _build_model_error(path) from None

    def _run_network(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        if self._fixed_batch_size is None:
            with self._borrow_request(self._select_compiled_shapes(tuple(array.shape for array in inputs))) as request:
                return tuple(request.infer(list(inputs), share_inputs=True).to_tuple())
        with self._borrow_request(tuple((self._fixed_batch_size, *array.shape[1:]) for array in inputs)) as request:
            return _infer_in_batches(request, inputs, self._fixed_batch_size)

    def _select_compiled_shapes(self, shapes: _InputShapes) -> _InputShapes:
        """Return `shapes` once enough consecutive calls have used them, and `_DYNAMIC_SHAPES` until then."""
        with self._lock:
            self._repeat_count = self._repeat_count + 1 if shapes == self._previous_shapes else 1
            self._previous_shapes = shapes
            if self._repeat_count == _REPEAT_COUNT_TO_SPECIALISE and len(self._static_shapes) < _MAX_STATIC_SHAPE_COUNT:
                self._static_shapes.add(shapes)
        return shapes if shapes in self._static_shapes else _DYNAMIC_SHAPES

    @contextmanager
    def _borrow_request(self, shapes: _InputShapes) -> Iterator[Any]:
        request_cache = self._idle_request_caches.get()
        try:
            if shapes not in request_cache:
                request_cache[shapes] = self._load_compiled_model(shapes).create_infer_request()
            yield request_cache[shapes]
        finally:
            self._idle_request_caches.put(request_cache)

    def _load_compiled_model(self, shapes: _InputShapes) -> Any:
        """Importing a model from the engine cache takes a fifth of the time of compiling it."""
        core = _get_core()
        file_name = f"{compute_engine_key(self._onnx_bytes, shapes, _COMPILE_SETTINGS, _describe_runtime())}.blob"
        with suppress(RuntimeError):
            if blob := read_engine(get_engine_path("openvino", file_name)):
                return core.import_model(blob, "CPU", _COMPILE_SETTINGS)
        model = self._model.clone()
        if shapes != _DYNAMIC_SHAPES:
            model.reshape({port: list(shape) for port, shape in zip(model.inputs, shapes, strict=True)})
        compiled_model = core.compile_model(model, "CPU", _COMPILE_SETTINGS)
        with suppress(OutputError, RuntimeError):  # A read-only or missing home directory only makes start-up slower.
            write_engine(get_engine_path("openvino", file_name), compiled_model.export_model().getvalue())
        return compiled_model


def _build_model_error(path: Path) -> ConfigError:
    return ConfigError(f"{path}: corrupt, or its inputs do not match the expected network")


def _describe_runtime() -> tuple[object, ...]:
    """A compiled model depends on the OpenVINO build and on the CPU's instruction sets."""
    core = _get_core()
    properties = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    return core.get_versions("CPU")["CPU"].build_number, properties, cv2.getCPUFeaturesLine()


@cache
def _get_warm_up_executor() -> ThreadPoolExecutor:
    """Compiling overlaps with the rest of start-up, and a video's first frames do not wait for the segmenter.

    It has one thread, because OpenVINO's bindings can deadlock if two threads make the process's first call.
    """
    return ThreadPoolExecutor(1, "compile")


def _infer_in_batches(request: Any, inputs: Sequence[Array], batch_size: int) -> tuple[Array, ...]:
    """Copy through the request's own buffers, because binding new buffers takes as long as running a small batch."""
    input_buffers = [tensor.data for tensor in request.input_tensors]
    output_buffers = [tensor.data for tensor in request.output_tensors]
    total_count = len(inputs[0])
    outputs = tuple(np.empty((total_count, *buffer.shape[1:]), buffer.dtype) for buffer in output_buffers)
    for start in range(0, total_count, batch_size):
        count = min(batch_size, total_count - start)
        for buffer, array in zip(input_buffers, inputs, strict=True):
            buffer[:count] = array[start : start + count]
            buffer[count:] = 0
        request.infer(share_outputs=True)
        for output, buffer in zip(outputs, output_buffers, strict=True):
            output[start : start + count] = buffer[:count]
    return outputs


@cache
def _get_core() -> Any:
    """Import OpenVINO without its model converter, which sends usage data to Intel when it is imported."""
    converter_module_name = "openvino.tools.ovc"
    sys.modules.setdefault(converter_module_name, None)  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if sys.modules[converter_module_name] is None:
            del sys.modules[converter_module_name]
    return openvino.Core()
