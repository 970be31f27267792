"""The self-test of the pyramid kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...pyramid import SEGMENT, Level, LevelWeights, checkpoint_count, next_steps
from ..pyramid import LevelTiling, level_launch
from .buffers import REFERENCE, TestBuffers, choose_test_strides


def check_level(real: Level, block_s: int, precision: str, device: torch.device) -> None:
    # Three tiles on two programs, two segments, and windows that overlap.
    sequence_count, step_count, kernel_size, stride = 2 * block_s + 5, SEGMENT + 2, 3, 2
    channel_count, hidden_size = real.x.shape[2], real.hidden
    next_shape = (sequence_count, next_steps(step_count, kernel_size, stride), channel_count)
    shapes: dict[str, Sequence[int]] = {
        **dict.fromkeys(("x", "grad_x"), (sequence_count, step_count, channel_count)),
        **dict.fromkeys(("next", "grad_next"), next_shape),
        **dict.fromkeys(("last", "grad_last"), (sequence_count, hidden_size)),
        "checkpoints": (checkpoint_count(step_count), sequence_count, hidden_size),
        "conv": (channel_count, kernel_size, channel_count),
    }
    buffers, names = TestBuffers(device), []
    for name, like in (real.weights._asdict() | real._asdict()).items():
        if isinstance(like, Tensor):
            shape, strides = shapes.get(name, like.shape), None
            if name in ("x", "last", "grad_last"):
                strides = choose_test_strides(shape, like.stride())
            std = math.prod(shape[1:]) ** -0.5 if name in ("input", "state", "conv") else 1.0
            buffers.add_tensor(like, shape, strides, std)
            names.append(name)

    def make_level(tensors: list[Tensor]) -> Level:
        views = dict(zip(names, tensors, strict=True))
        weights = LevelWeights(**{k: views.pop(k) for k in LevelWeights._fields if k in views})
        return real._replace(weights=weights, stride=stride, **views)

    tiling = LevelTiling(block_s, 2 if real.last is None else 3)
    launch, partials = level_launch(make_level(buffers.actual), tiling, precision)
    launch.run(device)
    expected = REFERENCE.run_level(make_level(buffers.expected))
    if partials is not None and expected is not None:
        # As one vector, because a narrow bias's few sums can cancel to nearly 0.
        buffers.storages.append((partials.sum(0), expected.sum(0)))
    buffers.assert_close(precision)
