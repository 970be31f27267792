"""Graph attention's score, mask, softmax and weighted sum, with nothing stored per edge."""

from typing import Any

from torch import Tensor

from ...graph.graph import Graph
from .._arguments import Arguments, merge_batch, split_batch
from .attending import Attending
from .fused import GatAggregate

_op = GatAggregate("gat_aggregate")


def gat_aggregate(
    values: Tensor,
    receiver_scores: Tensor,
    sender_scores: Tensor,
    graph: Graph | Tensor,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    add_self_loops: bool = False,
    return_attention_weights: bool = False,
) -> Any:
    """out[i] = Σⱼ softmaxⱼ(LeakyReLU(receiver_scores[i] + sender_scores[j])) · values[j].

    j runs over the nodes that send to i, and a node without any gets 0.
    values: [..., N, heads, C]; scores: [..., N, heads]. `graph` is a `Graph`, or a mask [N, N] or
    [..., N, N] whose row receives. Returns [..., N, heads, C] or, with the attention weights,
    `(out, (edge_index [2, E], weights [..., E, heads]))`.
    """
    arguments = Arguments("gat_aggregate")
    arguments.check("values", values, "... N heads C")
    shape = values.shape[:-1]
    for name, scores in ("receiver_scores", receiver_scores), ("sender_scores", sender_scores):
        arguments.check(name, scores, "... N heads")
        if scores.shape != shape:
            raise ValueError(
                f"gat_aggregate: {name} must have shape {list(shape)}, not {list(scores.shape)}"
            )
    attending = Attending.check(
        arguments, graph, shape[:-2], add_self_loops, negative_slope, dropout
    )
    inputs = [
        merge_batch(values, 3),
        merge_batch(receiver_scores, 2),
        merge_batch(sender_scores, 2),
    ]
    out = split_batch(_op(inputs + attending.inputs(), attending.options())[0], values, 3)
    if return_attention_weights:
        return out, attending.weights(receiver_scores, sender_scores)
    return out
