import torch
from torch import Tensor


def node_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = torch.einsum("...nc,ncf->...nf", x, weight)
    return out if bias is None else out + bias
