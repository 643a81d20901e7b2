"""Builds TensorRT plans (serialised engines) from FP16 ONNX models.

TensorRT 10.3 to 11 are supported. The `trt` parameter is the TensorRT module, so that tests can pass `tensorrt_rtx`,
which builds plans without a GPU.
"""

import logging
import platform
from functools import cache
from typing import Any

from streamer.detection.backends.cuda.device import DeviceProperties, make_backend_error
from streamer.detection.backends.engine_cache import compute_engine_key
from streamer.detection.models import ModelSignature, Network

_WORKSPACE_BYTES = 2**30

log = logging.getLogger(__name__)


@cache
def get_shared_logger(trt: Any) -> Any:
    """TensorRT requires a single logger per process, which must outlive every object that is created with it."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.last_error = "no reason given"

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = message
            log.debug("TensorRT: %s", message)

    return Logger()


def build_plan(trt: Any, network: Network, signature: ModelSignature, onnx_bytes: bytes) -> bytes:
    logger = get_shared_logger(trt)
    builder = trt.Builder(logger)
    # A strongly typed network uses the precision of the ONNX model. The flag's value differs between versions.
    definition = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(definition, logger)
    if not parser.parse(onnx_bytes):
        cause = parser.get_error(0).desc() if parser.num_errors else logger.last_error
        raise make_backend_error(f"TensorRT cannot parse the {network} model", cause, "check the model directory")
    profile = builder.create_optimization_profile()
    for name, spec in signature.inputs.items():
        profile.set_shape(name, spec.min_shape, spec.opt_shape, spec.max_shape)
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    is_profile_valid = config.add_optimization_profile(profile) >= 0
    plan = builder.build_serialized_network(definition, config) if is_profile_valid else None
    if plan is None:
        remedy = "check the model directory and the GPU's free memory"
        raise make_backend_error(f"TensorRT cannot build the {network} engine", logger.last_error, remedy)
    return bytes(plan)


def compute_cache_key(trt: Any, gpu: DeviceProperties, signature: ModelSignature, onnx_bytes: bytes) -> str:
    """Hash everything that affects the result of `build_plan`."""
    settings = signature, _WORKSPACE_BYTES
    machine = gpu.name, gpu.compute_capability, gpu.multiprocessor_count, platform.system(), platform.machine()
    versions = trt.__name__, trt.__version__, gpu.cuda_version // 1000
    return compute_engine_key(onnx_bytes, settings, machine, versions)
