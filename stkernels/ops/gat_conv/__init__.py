"""A whole graph attention layer: the projection, the scores, the aggregation and the bias."""

from typing import Any

import torch
from torch import Tensor

from ...graph.graph import Graph
from ...kernels.topology import Topology
from .._arguments import Arguments, merge_batch, split_batch
from ..gat_aggregate.attending import Attending
from .fused import GatConv

_op = GatConv("gat_conv")
# Rows start on a vector. Triton reads 16 bytes at once only if strides are multiples of 16.
CPU_ROW_MULTIPLE, GPU_ROW_MULTIPLE = 8, 16


def gat_conv(
    x: Tensor,
    weight: Tensor,
    receiver_vectors: Tensor,
    sender_vectors: Tensor,
    graph: Graph | Tensor | Topology,
    bias: Tensor | None = None,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    add_self_loops: bool = False,
    return_attention_weights: bool = False,
) -> Any:
    """`gat_aggregate` of values = weight · x, whose scores are their dots with the two vectors.

    x: [..., N, F]; weight: [heads, C, F]; the vectors and the bias: [heads, C]. The other arguments
    and the results are those of `gat_aggregate`.
    """
    arguments = Arguments("gat_conv")
    arguments.check("x", x, "... N F")
    arguments.check("weight", weight, "heads C F")
    arguments.check("receiver_vectors", receiver_vectors, "heads C")
    arguments.check("sender_vectors", sender_vectors, "heads C")
    inputs = [merge_batch(x, 2), weight, receiver_vectors, sender_vectors]
    inputs += arguments.optional("bias", bias, "heads C") or [weight.new_zeros(weight.shape[:2])]
    attending = Attending.check(
        arguments, graph, x.shape[:-2], add_self_loops, negative_slope, dropout
    )
    multiple = GPU_ROW_MULTIPLE if x.is_cuda else CPU_ROW_MULTIPLE
    (out,) = _op(inputs + attending.inputs(), [multiple, *attending.options()])
    out = split_batch(out, x, 2)
    if return_attention_weights:
        receiver_scores, sender_scores = (
            x @ torch.einsum("hc,hcf->fh", vectors, weight) for vectors in inputs[2:4]
        )
        return out, attending.weights(receiver_scores, sender_scores)
    return out
