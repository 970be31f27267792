"""Propagation over the graph that node embeddings define."""

from torch import Tensor

from .._arguments import Arguments, merge_batch, split_batch
from .fused import AdaptivePropagate

_op = AdaptivePropagate("adaptive_propagate")


def adaptive_propagate(
    x: Tensor,
    embeddings: Tensor,
    sender_embeddings: Tensor | None = None,
    *,
    transpose: bool = False,
) -> Tensor:
    """A @ x, or Aᵀ @ x, with A = softmax(ReLU(embeddings @ sender_embeddingsᵀ)) over each row.

    x: [..., N, C]; both embeddings: [N, D], and the senders' default to the receivers'.
    Returns [..., N, C]. Above 2,048 nodes A is never stored, and memory is linear in N.
    """
    arguments = Arguments("adaptive_propagate")
    arguments.check("x", x, "... N C")
    arguments.check("embeddings", embeddings, "N D")
    senders = arguments.optional("sender_embeddings", sender_embeddings, "N D") or [embeddings]
    (out,) = _op([merge_batch(x, 2), embeddings, *senders], [int(transpose)])
    return split_batch(out, x, 2)
