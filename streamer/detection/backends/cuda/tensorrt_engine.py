"""Runs the networks with TensorRT. Streams share each network's engine, and have their own execution contexts."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamer.detection.backends.cuda.device import CHECK_GPU_REMEDY, DeviceArray, DeviceProperties, make_backend_error
from streamer.detection.backends.cuda.stream_context import StreamContext
from streamer.detection.backends.cuda.tensorrt_builder import (
    build_plan,
    compute_cache_key,
    get_shared_logger,
)
from streamer.detection.backends.engine_cache import get_engine_path, read_engine, write_engine
from streamer.detection.models import ModelRepository, Network, get_signature
from streamer.errors import ConfigError, OutputError

log = logging.getLogger(__name__)


class TensorRtEngine:
    def __init__(self, trt: Any, gpu: DeviceProperties, models: ModelRepository) -> None:
        self.description = f"TensorRT {trt.__version__}, FP16"
        self._logger = get_shared_logger(trt)
        self._execution_contexts: dict[tuple[StreamContext, Network], Any] = {}
        self._signatures = {network: get_signature(models, network) for network in models.networks}
        try:
            self._runtime = trt.Runtime(self._logger)
            self._engines = {network: self._load_engine(trt, gpu, models, network) for network in models.networks}
        except TypeError as error:  # The bindings raise this if they cannot create a Runtime or a Builder.
            remedy = "install a TensorRT version that supports this driver and GPU"
            raise make_backend_error(f"TensorRT cannot start: {error}", self._logger.last_error, remedy) from None

    def infer(
        self, stream_context: StreamContext, network: Network, inputs: Sequence[DeviceArray]
    ) -> tuple[DeviceArray, ...]:
        signature = self._signatures[network]
        execution_context = self._get_execution_context(stream_context, network)
        tensors = dict(zip(signature.inputs, inputs, strict=True))
        for name, tensor in tensors.items():
            is_shape_set = execution_context.set_input_shape(name, tensor.shape)
            self._require_success(is_shape_set, f"set input {name} of {network} to shape {tensor.shape}")
        for name in signature.outputs:
            shape = tuple(execution_context.get_tensor_shape(name))
            tensors[name] = stream_context.memory.allocate_array(shape, np.float32)
        for name, tensor in tensors.items():
            is_bound = execution_context.set_tensor_address(name, tensor.address)
            self._require_success(is_bound, f"bind tensor {name} of {network}")
        self._require_success(execution_context.execute_async_v3(stream_context.stream.handle), f"run {network}")
        # Input shapes must not change while an execution context runs. The detector waits for the outputs anyway.
        stream_context.synchronise()
        return tuple(tensors[name] for name in signature.outputs)

    def close(self) -> None:
        # Each object must be destroyed before the object that created it.
        self._execution_contexts.clear()
        self._engines.clear()
        self._runtime = None

    def _get_execution_context(self, stream_context: StreamContext, network: Network) -> Any:
        if (stream_context, network) not in self._execution_contexts:
            execution_context = self._engines[network].create_execution_context()
            self._require_success(execution_context is not None, f"create an execution context for {network}")
            self._execution_contexts[stream_context, network] = execution_context
        return self._execution_contexts[stream_context, network]

    def _load_engine(self, trt: Any, gpu: DeviceProperties, models: ModelRepository, network: Network) -> Any:
        """Deserialise the cached plan. If there is none, or TensorRT rejects it, build and cache a new plan."""
        try:
            onnx_bytes = models.get_fp16_onnx_path(network).read_bytes()
        except OSError as error:
            raise ConfigError(f"{error.filename}: {error.strerror}") from None
        cache_key = compute_cache_key(trt, gpu, self._signatures[network], onnx_bytes)
        plan_path = get_engine_path("tensorrt", f"{network}-{cache_key}.plan")
        plan = read_engine(plan_path)
        engine = self._runtime.deserialize_cuda_engine(plan) if plan else None
        if engine is None:
            log.info("building the TensorRT engine for %s; it will be cached for this model and GPU", network)
            plan = build_plan(trt, network, self._signatures[network], onnx_bytes)
            engine = self._runtime.deserialize_cuda_engine(plan)
            self._require_success(engine is not None, f"load the {network} engine that it built")
            try:
                write_engine(plan_path, plan)
            except OutputError as error:
                log.warning("%s; the next run will rebuild this TensorRT engine", error)
        return engine

    def _require_success(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise make_backend_error(f"TensorRT cannot {action}", self._logger.last_error, CHECK_GPU_REMEDY)
