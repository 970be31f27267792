from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..adaptive_graph_conv.reference import adaptive_graph_conv


class AGCRNLayer(NamedTuple):
    """One layer's pools. C is the width of its input, which is H above the first layer."""

    gate_weight_pool: Tensor  # [D, K, C + H, 2H]: reset, then keep
    gate_bias_pool: Tensor  # [D, 2H]
    update_weight_pool: Tensor  # [D, K, C + H, H]
    update_bias_pool: Tensor  # [D, H]


def agcrn_cell(x: Tensor, state: Tensor, embeddings: Tensor, layer: AGCRNLayer) -> Tensor:
    gates = adaptive_graph_conv(torch.cat([x, state], dim=-1), embeddings, *layer[:2])
    reset, keep = torch.sigmoid(gates).chunk(2, dim=-1)
    update = adaptive_graph_conv(torch.cat([x, reset * state], dim=-1), embeddings, *layer[2:])
    return keep * state + (1 - keep) * torch.tanh(update)


def agcrn_scan(
    x: Tensor, embeddings: Tensor, layers: Sequence[AGCRNLayer], initial_state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if initial_state is None:
        hidden = layers[0].update_bias_pool.shape[1]
        initial_state = x.new_zeros(len(layers), *x.shape[:-3], x.shape[-2], hidden)
    steps, last_states = list(x.unbind(-3)), []
    for layer, state in zip(layers, initial_state.unbind(), strict=True):
        for t in range(len(steps)):
            steps[t] = state = agcrn_cell(steps[t], state, embeddings, layer)
        last_states.append(state)
    return torch.stack(steps, dim=-3), torch.stack(last_states)
