"""Muon for the matrices that a model names in `muon_parameters()`, and AdamW for the rest."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .options import Options

WARMUP_SHARE = 0.1
MOMENTUM = 0.9


def _product(left: Tensor, right: Tensor) -> Tensor:
    """On AMD processors our tile is twice as fast as torch's, but for small matrices."""
    if not left.is_cpu or left.shape[1] < 48:
        return left @ right
    return ops.node_matmul(left.transpose(0, 1), right).transpose(0, 1)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Moves each matrix's singular values near 1, by Muon's Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = nn.functional.normalize(matrices, dim=(1, 2))  # type: ignore[arg-type]
    for _ in range(5):
        gram = _product(x, x.mT)
        polynomial = _product(gram, gram).mul_(2.0315).add_(gram, alpha=-4.775)
        polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
        x = _product(polynomial, x)
    return x


def rate_at(step: int, steps: int, options: Options) -> float:
    """Unless it is constant, a linear rise and then a fall to 0."""
    if options.schedule == "constant":
        return options.learning_rate
    left = min((1 - step / steps) / (1 - WARMUP_SHARE), 1)
    fall = left if options.schedule == "linear" else (1 - math.cos(math.pi * left)) / 2
    return options.learning_rate * min((step + 1) / (WARMUP_SHARE * steps), fall)


class Optimizer(torch.optim.AdamW):
    """The rate is a tensor on the model's device, so a step in a CUDA graph follows the schedule.

    For Muon, a pool [D, K, C, F] is D matrices [K·C, F], and any other weight is one, of its first
    axis. torch.optim.Muon takes only single matrices, and works in bf16, which most CPUs emulate.
    """

    def __init__(self, model: nn.Module, options: Options, device: torch.device) -> None:
        named: list[Tensor] = (
            getattr(model, "muon_parameters", list)() if options.optimizer == "muon" else []
        )
        others = [p for p in model.parameters() if all(p is not weight for weight in named)]
        decay = options.weight_decay
        # Where nothing uses Muon, the weight decay is on all matrices.
        groups: list[dict[str, Any]] = [
            {"params": named, "weight_decay": decay},
            {"params": [p for p in others if p.dim() < 2], "weight_decay": 0},
            {"params": [p for p in others if p.dim() >= 2], "weight_decay": 0 if named else decay},
        ]
        rate = torch.tensor(options.learning_rate, dtype=torch.float32, device=device)
        on_gpu = device.type == "cuda"
        super().__init__(groups, rate, capturable=on_gpu, foreach=on_gpu)

    def set_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"].fill_(rate)

    def step(self, closure: Any = None) -> Any:
        with torch.no_grad():
            self._muon_step(self.param_groups[0])
        return super().step(closure)

    def _muon_step(self, group: dict[str, Any]) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            ahead = torch.stack([self._look_ahead(weight) for weight in weights])
            matrices = ahead.flatten(0, 1).flatten(1, 2) if ahead.dim() == 5 else ahead.flatten(2)
            size = 0.2 * max(matrices.shape[1:]) ** 0.5  # makes a step about as large as Adam's
            updates = orthogonalize(matrices).reshape_as(ahead) * (group["lr"] * size)
            kept = 1 - group["lr"] * group["weight_decay"]
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(kept).sub_(update)
                weight.grad = None  # so that AdamW passes it by

    def _look_ahead(self, weight: Tensor) -> Tensor:
        grad, state = weight.grad, self.state[weight]
        assert grad is not None
        if not state:
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))  # AdamW wants one
        return grad.lerp(state["momentum"].lerp_(grad, 1 - MOMENTUM), MOMENTUM)

    def tensors(self) -> dict[str, Tensor]:
        state = self.state_dict()["state"]
        return {f"{index}.{key}": value for index in state for key, value in state[index].items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, value in tensors.items():
            index, key = name.split(".")
            state[int(index)][key] = value.clone()
        self.load_state_dict(self.state_dict() | {"state": state})
