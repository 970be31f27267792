"""AGCRN's graph convolution: adaptive propagation, then each node's own weights."""

from torch import Tensor

from .._arguments import Arguments, merge_batch, split_batch
from .fused import AdaptiveGraphConv

_op = AdaptiveGraphConv("adaptive_graph_conv")


def adaptive_graph_conv(
    x: Tensor, embeddings: Tensor, weight_pool: Tensor, bias_pool: Tensor | None = None
) -> Tensor:
    """out[n] = Σₖ (Sₖ x)[n] @ W[n, k] + bias[n], with W and the bias drawn from the pools.

    Sₖ are the Chebyshev polynomials of softmax(ReLU(E Eᵀ)), and K = 1 means (x + A x) @ W.
    x: [..., N, C]; embeddings: [N, D]; weight_pool: [D, K, C, F]; bias_pool: [D, F].
    Returns [..., N, F].
    """
    arguments = Arguments("adaptive_graph_conv")
    arguments.check("x", x, "... N C")
    arguments.check("embeddings", embeddings, "N D")
    arguments.check("weight_pool", weight_pool, "D K C F")
    arguments.require(weight_pool.shape[1] > 0, "weight_pool must have K ≥ 1")
    bias = arguments.optional("bias_pool", bias_pool, "D F")
    (out,) = _op([merge_batch(x, 2), embeddings, weight_pool, *bias])
    return split_batch(out, x, 2)
