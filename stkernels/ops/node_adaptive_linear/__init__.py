"""A linear layer whose weights each node draws from a shared pool."""

from torch import Tensor

from .._arguments import Arguments, merge_batch, split_batch
from .fused import NodeAdaptiveLinear

_op = NodeAdaptiveLinear("node_adaptive_linear")


def node_adaptive_linear(
    x: Tensor, embeddings: Tensor, weight_pool: Tensor, bias_pool: Tensor | None = None
) -> Tensor:
    """`node_matmul` with weight[n] = Σ_d embeddings[n, d] · weight_pool[d], and the bias alike.

    x: [..., N, C]; embeddings: [N, D]; weight_pool: [D, C, F]; bias_pool: [D, F].
    Returns [..., N, F].
    """
    arguments = Arguments("node_adaptive_linear")
    arguments.check("x", x, "... N C")
    arguments.check("embeddings", embeddings, "N D")
    arguments.check("weight_pool", weight_pool, "D C F")
    shared = [weight_pool, *arguments.optional("bias_pool", bias_pool, "D F")]
    (out,) = _op([merge_batch(x, 2), embeddings, *shared])
    return split_batch(out, x, 2)
