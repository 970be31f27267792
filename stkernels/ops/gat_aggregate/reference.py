import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from ...kernels.attention_dropout import Dropout
from ...kernels.reference import edge_softmax
from ...kernels.topology import Topology


def gat_aggregate(
    values: Tensor,
    receiver_scores: Tensor,
    sender_scores: Tensor,
    topology: Topology,
    slope: float,
    dropout: Dropout,
) -> Tensor:
    """values: [B, N, H, C]; scores: [B, N, H]."""
    if topology.mask is None:
        edge_index, weights = attention_weights(
            receiver_scores, sender_scores, topology, slope, dropout
        )
        senders, receivers = edge_index
        messages = weights[..., None] * values[:, senders]
        return torch.zeros_like(values, dtype=messages.dtype).index_add(1, receivers, messages)

    mask, nodes = topology.mask[..., None], values.shape[1]
    logits = leaky_relu(receiver_scores[:, :, None] + sender_scores[:, None], slope)
    is_isolated = ~mask.any(dim=2, keepdim=True)
    logits = logits.masked_fill(~mask, -torch.inf).masked_fill(is_isolated, 0)
    weights = logits.softmax(dim=2).masked_fill(is_isolated, 0)  # [B, receiver, sender, H]
    if dropout.rate:
        pairs = torch.arange(nodes * nodes, device=values.device)
        every_pair = torch.stack([pairs % nodes, pairs // nodes])
        weights = dropout.apply(weights.flatten(1, 2), every_pair, nodes).view(weights.shape)
    # 0 · NaN would carry a NaN to nodes that are not its neighbours.
    is_finite = values.isfinite()
    out = torch.einsum("bijh,bjhc->bihc", weights, values.where(is_finite, 0))
    spoiled = topology.mask.to(out.dtype) @ (~is_finite).flatten(2).to(out.dtype)
    return out.masked_fill(spoiled.view(out.shape) > 0, torch.nan)


def attention_weights(
    receiver_scores: Tensor,
    sender_scores: Tensor,
    topology: Topology,
    slope: float,
    dropout: Dropout,
) -> tuple[Tensor, Tensor]:
    """The edges [2, E] that any graph has, and their weights [B, E, H] after dropout."""
    edge_index, _, weights = edge_softmax(receiver_scores, sender_scores, topology, slope)
    if dropout.rate:
        weights = dropout.apply(weights, edge_index, receiver_scores.shape[1])
    return edge_index, weights
