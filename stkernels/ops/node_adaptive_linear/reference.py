import torch
from torch import Tensor

from ..node_matmul.reference import node_matmul


def node_adaptive_linear(
    x: Tensor, embeddings: Tensor, weight_pool: Tensor, bias_pool: Tensor | None = None
) -> Tensor:
    weight = torch.einsum("nd,dcf->ncf", embeddings, weight_pool)
    return node_matmul(x, weight, None if bias_pool is None else embeddings @ bias_pool)
