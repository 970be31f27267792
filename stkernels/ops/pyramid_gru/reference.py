from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from ...kernels.pyramid import LevelWeights
from ...kernels.reference_pyramid import gru_step


def next_level(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """[S, T, C] to [S, fewer steps, C]. The oldest steps are left out, or padded with zeros."""
    spare = x.shape[1] - weight.shape[2]
    aligned = x[:, spare % stride :] if spare >= 0 else pad(x, (0, 0, -spare, 0))
    return conv1d(aligned.mT, weight, bias, stride).relu().mT


def pyramid_gru(
    x: Tensor, grus: Sequence[Sequence[Tensor]], convs: Sequence[Sequence[Tensor]], stride: int
) -> Tensor:
    levels, last_states = [x], []
    for weight, bias in convs:
        levels.append(next_level(levels[-1], weight, bias, stride))
    for level, gru in zip(levels, grus, strict=True):
        weights = LevelWeights(*gru)
        state = x.new_zeros(x.shape[0], weights.state.shape[1])
        for step in level.unbind(1):
            state = gru_step(step, state, weights)[0]
        last_states.append(state)
    return torch.stack(last_states, dim=1)
