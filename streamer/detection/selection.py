"""Selects the back end. The CUDA back end is used only after it has passed a parity check against the CPU."""

import logging
from contextlib import ExitStack, closing
from typing import Any, Literal, get_args

from streamer.detection import parity
from streamer.detection.backends.base import Backend
from streamer.detection.backends.cpu import CpuBackend
from streamer.detection.backends.cuda.backend import DriverNotFoundError, open_cuda_backend
from streamer.detection.models import ModelRepository
from streamer.errors import BackendError, ConfigError, StreamerError

BackendName = Literal["auto", "cpu", "cuda"]

log = logging.getLogger(__name__)


def open_backend(name: BackendName, models: ModelRepository) -> Backend[Any]:
    """Open the back end `name`, and log the choice. Only "auto" falls back to the CPU."""
    if name not in get_args(BackendName):
        raise ConfigError(f"backend must be one of {', '.join(get_args(BackendName))}, not {name!r}")
    if name == "cpu":
        cpu_backend = CpuBackend(models)
        log.info("running on %s, as requested", cpu_backend.description)
        return cpu_backend
    try:
        cuda_backend = _open_verified_cuda_backend(models)
    # GPU libraries raise undocumented exception types, and "auto" must fall back on all of them.
    except Exception as error:
        if name == "cuda":
            raise
        return _fall_back_to_cpu(models, error)
    log.info("running on %s, because it agrees with the CPU on a test frame", cuda_backend.description)
    return cuda_backend


def _open_verified_cuda_backend(models: ModelRepository) -> Backend[Any]:
    with ExitStack() as cleanup_on_failure:
        cuda_backend = cleanup_on_failure.enter_context(closing(open_cuda_backend(models)))
        with closing(CpuBackend(models, quantised=False)) as cpu_backend:
            results = parity.compare_backends(cuda_backend, cpu_backend, models)
        for result in results:
            if not result.is_acceptable:
                raise BackendError(
                    f"{cuda_backend.description} disagrees with the CPU on a test frame ({result}); "
                    "update the driver and the CUDA packages, or use the cpu back end"
                )
        cleanup_on_failure.pop_all()
    return cuda_backend


def _fall_back_to_cpu(models: ModelRepository, cuda_error: Exception) -> CpuBackend:
    """A machine without a driver is normal. Any other `cuda_error` leaves a GPU unused, so it is a warning."""
    backend = CpuBackend(models)
    if isinstance(cuda_error, DriverNotFoundError):
        log.info("running on %s", backend.description)
    elif isinstance(cuda_error, StreamerError):
        log.warning("running on %s, because %s", backend.description, cuda_error)
    else:
        log.warning(
            "running on %s, because the CUDA back end raised %r", backend.description, cuda_error, exc_info=cuda_error
        )
    return backend
