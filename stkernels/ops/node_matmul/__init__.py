"""A matrix product in which every node has its own weights."""

from torch import Tensor

from .._arguments import Arguments, merge_batch, split_batch
from .fused import NodeMatmul

_op = NodeMatmul("node_matmul")


def node_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """out[..., n, :] = x[..., n, :] @ weight[n] + bias[n].

    x: [..., N, C]; weight: [N, C, F]; bias: [N, F]. Returns [..., N, F].
    """
    arguments = Arguments("node_matmul")
    arguments.check("x", x, "... N C")
    arguments.check("weight", weight, "N C F")
    (out,) = _op([merge_batch(x, 2), weight, *arguments.optional("bias", bias, "N F")])
    return split_batch(out, x, 2)
