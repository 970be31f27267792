"""What is timed: a forward function for stkernels and for each rival, on the same tensors."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from stkernels import ops
from stkernels.models import AGCRN
from stkernels.parity import Sizes, make_case

from . import rivals
from .machine import DEVICE


class Workload(NamedTuple):
    forwards: dict[str, Callable[[], Tensor]]  # "stkernels" first, then the yardstick for parity
    leaves: list[Tensor]
    samples: int
    flops: int  # of the matrix products that a forward pass cannot avoid; training takes 3 times
    own_leaves: Mapping[str, list[Tensor]] = {}  # of contenders that do only a part of the work


def make_step(
    forward: Callable[[], Tensor], leaves: list[Tensor], mode: str
) -> Callable[[], tuple[Tensor, ...]]:
    def train() -> tuple[Tensor, ...]:
        out = forward()
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    return train if mode == "train" else torch.no_grad()(lambda: (forward(),))


def agcrn(nodes: int, batch: int, steps: int = 12, hidden: int = 64) -> Workload:
    torch.manual_seed(0)
    model = AGCRN(nodes, hidden_dim=hidden).to(DEVICE)
    x = torch.randn(batch, steps, nodes, 1, device=DEVICE)
    forwards = {
        "stkernels": partial(model, x),
        "hoisted": partial(rivals.hoisted, model, x),
        "per-step": partial(rivals.per_step, model, x),
    }
    # Multiply-adds per node and sample. The zero state spares each layer's first recurrent step.
    propagation = (4 * (steps - 1) + 1) * nodes * hidden + steps * nodes
    contraction = 6 * hidden * (steps * (1 + hidden) + 2 * (steps - 1) * hidden)
    flops = 2 * batch * nodes * (propagation + contraction)
    return Workload(forwards, list(model.parameters()), batch, flops)


def op(name: str, nodes: int, batch: int, width: int) -> Workload:
    case = make_case(name, Sizes(batch, nodes, width, width, embed=10))
    leaves = [tensor.to(DEVICE).requires_grad_() for tensor in case.inputs]
    reference = getattr(import_module(f"stkernels.ops.{name}.reference"), name)
    forwards = {
        "stkernels": partial(getattr(ops, name), *leaves),
        "pytorch": partial(reference, *leaves),
    }
    per_column = {"adaptive_propagate": nodes, "adaptive_graph_conv": nodes + 2 * width}
    return Workload(
        forwards, leaves, batch, 2 * batch * nodes * width * per_column.get(name, width)
    )
