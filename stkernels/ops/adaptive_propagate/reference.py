import torch
from torch import Tensor


def adaptive_adjacency(embeddings: Tensor, sender_embeddings: Tensor | None = None) -> Tensor:
    senders = embeddings if sender_embeddings is None else sender_embeddings
    return torch.softmax(torch.relu(embeddings @ senders.T), dim=1)


def adaptive_propagate(
    x: Tensor,
    embeddings: Tensor,
    sender_embeddings: Tensor | None = None,
    *,
    transpose: bool = False,
) -> Tensor:
    adjacency = adaptive_adjacency(embeddings, sender_embeddings)
    return torch.einsum("nm,...mc->...nc", adjacency.T if transpose else adjacency, x)
