"""The pyramid's workloads, of 3 levels, and its rival: Conv1d with nn.GRU."""

from functools import partial

import torch
from torch import Tensor

from stkernels.nn import PyramidGRU

from .machine import DEVICE
from .workloads import Workload

# Sequences, steps and width.
SIZES = [
    (7296, 48, 32),
    (3648, 96, 64),
    (19648, 12, 64),
    (5440, 12, 32),
    (10007, 30, 48),
    (4500, 61, 40),
    (2000, 24, 128),
    (224, 720, 32),
    (170, 48, 32),
]


def with_pytorch(layer: PyramidGRU, x: Tensor) -> Tensor:
    """Calls the layer's own Conv1d and GRU modules on x [S, T, C]."""
    levels = [x.mT]
    for conv in layer.convs:
        spare = levels[-1].shape[2] - layer.kernel_size
        cut = spare % layer.stride if spare >= 0 else spare
        levels.append(conv(torch.nn.functional.pad(levels[-1], (-cut, 0)) if cut else levels[-1]))
        levels[-1].relu_()
    last = [gru(level.mT)[1][0] for gru, level in zip(layer.grus, levels, strict=True)]
    return torch.stack(last, dim=1)


def workload(sequences: int, steps: int, width: int) -> Workload:
    torch.manual_seed(0)
    layer = PyramidGRU(width, width, levels=3).to(DEVICE)
    x = torch.randn(sequences, steps, width, device=DEVICE, requires_grad=True)
    forwards = {"stkernels": partial(layer, x), "Conv1d,GRU": partial(with_pytorch, layer, x)}
    # In products of width × width. The zero state spares each level's first recurrent step.
    above = steps // 2 + steps // 4
    products = 6 * (steps + above) - 3 * layer.levels + 2 * above
    flops = 2 * sequences * products * width**2
    return Workload(forwards, [x, *layer.parameters()], sequences, flops)


SUITE = {f"pyramid-{s}x{t}x{w}": (partial(workload, s, t, w), ["Conv1d,GRU"]) for s, t, w in SIZES}
