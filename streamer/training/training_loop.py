"""The training loop for all networks: optimisers, learning rate schedule, checkpoints and resumption."""

import io
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import msgspec
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from streamer.errors import ConfigError, InputError
from streamer.files import write_atomically

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 100


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates, which trains small networks in fewer steps than Adam.

    `torch.optim.Muon` rejects convolution weights, and computes in bfloat16, which most CPUs emulate.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.05)
                update = _orthogonalise_matrix(weight.grad.lerp(momentum, 0.95).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update.reshape(weight.shape), alpha=-group["lr"])


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Apply five Newton-Schulz iterations, which bring every singular value close to 1."""
    if len(matrix) > matrix.shape[1]:  # The transpose has a smaller Gram matrix, and gives the same result.
        return _orthogonalise_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


@dataclass(frozen=True)
class OptimiserConfig:
    optimisers: list[torch.optim.Optimizer]
    step_count: int
    schedule: Callable[[int], float] = lambda completed_steps: 1
    """Maps the number of completed steps to a factor on each optimiser's base learning rate."""
    checkpoint_interval_steps: int = 500
    batch_norm_step_count: float = math.inf
    """After this many steps, batch normalisation keeps its running statistics, as it does at inference."""


def create_muon_config(rate_scales: Mapping[nn.Module, float], step_count: int) -> OptimiserConfig:
    """The optimisers of the default networks: Muon for weight matrices, and AdamW for vectors and depthwise filters.

    `rate_scales` has a factor on the learning rates of each module.
    """
    optimisers: list[torch.optim.Optimizer] = []
    for module, rate_scale in rate_scales.items():
        matrices = [parameter for parameter in module.parameters() if _is_matrix(parameter)]
        others = [parameter for parameter in module.parameters() if not _is_matrix(parameter)]
        optimisers.append(Muon(matrices, lr=0.01 * rate_scale, weight_decay=0.03))
        optimisers.append(torch.optim.AdamW(others, lr=0.003 * rate_scale, weight_decay=0, fused=True))

    def compute_rate_factor(completed_steps: int) -> float:
        """A linear warm-up, and a linear decay to 0 over the last 80% of the steps."""
        return min((completed_steps + 1) / _WARM_UP_STEPS, 1, (1 - completed_steps / step_count) / 0.8)

    return OptimiserConfig(optimisers, step_count, compute_rate_factor)


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.shape[:2]) > 1


def select_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def create_autocast(device: str) -> torch.autocast:
    """Enable bfloat16 only on a CPU with native support, since emulation is slower than float32."""
    has_native_bfloat16 = device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device, torch.bfloat16, enabled=has_native_bfloat16)


def claim_checkpoint_directory(directory: Path, settings: Mapping[str, object]) -> None:
    """Record `settings` in `directory`. Raises `ConfigError` if it has checkpoints from a run with other settings."""
    settings_path = directory / "settings.json"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not settings_path.exists() or not any(path.suffix in (".pt", ".npy") for path in directory.iterdir()):
            settings_path.write_bytes(msgspec.json.encode(settings))
        stored_settings = msgspec.json.decode(settings_path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot write to {directory.parent}: {error.strerror}") from None
    if changed_names := ", ".join(name for name, value in settings.items() if stored_settings.get(name) != value):
        raise ConfigError(
            f"{directory.parent} contains a run with different settings ({changed_names}); use another --out"
        )


def read_completed_steps(checkpoint_path: Path) -> int:
    return int(_load_checkpoint(checkpoint_path)["done"]) if checkpoint_path.exists() else 0


def run_training_loop(
    module: nn.Module, compute_batch_loss: Callable[[], Tensor], config: OptimiserConfig, checkpoint_path: Path
) -> None:
    """Minimise `compute_batch_loss`, which is called once per step. Resumes from `checkpoint_path` if it exists."""
    base_rates = [optimiser.param_groups[0]["lr"] for optimiser in config.optimisers]
    components: list[nn.Module | torch.optim.Optimizer] = [module, *config.optimisers]
    completed_steps = 0
    if checkpoint_path.exists():
        checkpoint = _load_checkpoint(checkpoint_path)
        for component, state in zip(components, checkpoint["states"], strict=True):
            component.load_state_dict(state)
        completed_steps = checkpoint["done"]
    losses = []
    name, console = checkpoint_path.stem, Console(stderr=True)
    remaining_steps = range(completed_steps + 1, config.step_count + 1)
    for step in track(remaining_steps, name, console=console, transient=True, disable=not console.is_terminal):
        module.train(step <= config.batch_norm_step_count)
        loss = compute_batch_loss()
        module.zero_grad()
        loss.backward()
        for optimiser, base_rate in zip(config.optimisers, base_rates, strict=True):
            optimiser.param_groups[0]["lr"] = config.schedule(step - 1) * base_rate
            optimiser.step()
        losses.append(loss.item())
        if step % config.checkpoint_interval_steps == 0 or step == config.step_count:
            log.info("%s: step %d of %d, loss %.4f", name, step, config.step_count, sum(losses) / len(losses))
            losses.clear()
            _save_checkpoint(checkpoint_path, step, [component.state_dict() for component in components])
    module.eval()


def _load_checkpoint(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", mmap=True)
    except (OSError, RuntimeError, UnpicklingError):
        raise InputError(f"{path}: the checkpoint is corrupt; delete it to retrain that network") from None


def _save_checkpoint(path: Path, completed_steps: int, states: list[dict[str, Any]]) -> None:
    # Serialise in memory: given a path, torch reports a full disk as a RuntimeError that omits the cause.
    buffer = io.BytesIO()
    torch.save({"done": completed_steps, "states": states}, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
