import torch
from torch import Tensor

from ..adaptive_propagate.reference import adaptive_propagate
from ..node_adaptive_linear.reference import node_adaptive_linear


def adaptive_graph_conv(
    x: Tensor, embeddings: Tensor, weight_pool: Tensor, bias_pool: Tensor | None = None
) -> Tensor:
    order = weight_pool.shape[1]
    supports = [x, adaptive_propagate(x, embeddings)]
    while len(supports) < order:
        supports.append(2 * adaptive_propagate(supports[-1], embeddings) - supports[-2])
    features = supports[0] + supports[1] if order == 1 else torch.cat(supports, dim=-1)
    return node_adaptive_linear(features, embeddings, weight_pool.flatten(1, 2), bias_pool)
