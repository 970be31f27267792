"""The normalised adjacency matrices of a first-order graph convolution."""

from typing import Any

import torch
from torch import Tensor, nn

from ..graph import Graph

# A matrix product is faster than gathering edges until fewer than this share of pairs are edges.
DENSE_SHARE = 1 / 200


def _merged(edges: Tensor, weights: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """Sorted by receiver and then sender, with the weights of duplicates added up."""
    pairs, which = (edges[1] * nodes + edges[0]).unique(return_inverse=True)
    totals = weights.new_zeros(len(pairs)).index_add_(0, which, weights)
    return torch.stack([pairs % nodes, pairs // nodes]), totals


def normalized_edges(graph: Graph) -> list[tuple[Tensor, Tensor]]:
    """The edges and weights of each support. A is the graph without loops, scaled to at most 1.

    A symmetric A gives D^-½ (A + I) D^-½. Any other gives A + I and Aᵀ + I, whose rows sum to 1.
    """
    nodes, edges, weights = graph.num_nodes, graph.edge_index.cpu(), graph.weights.cpu().double()
    if (weights < 0).any():
        raise ValueError("graph has a negative weight, which a graph convolution cannot normalise")
    kept = (edges[0] != edges[1]) & (weights > 0)
    edges, weights = _merged(edges[:, kept], weights[kept], nodes)
    scaled = weights / weights.max() if len(weights) else weights
    edges = torch.cat([edges, torch.arange(nodes, device="cpu").expand(2, -1)], dim=1)
    weights = torch.cat([scaled, scaled.new_ones(nodes)])
    forward, backward = (_merged(way, weights, nodes) for way in (edges, edges.flip(0)))

    def degrees(edges: Tensor, weights: Tensor) -> Tensor:
        return weights.new_zeros(nodes).index_add_(0, edges[1], weights)

    # Equal but for rounding, as the two halves of a computed correlation matrix are.
    if torch.equal(forward[0], backward[0]) and torch.allclose(forward[1], backward[1]):
        return [(forward[0], forward[1] * degrees(*forward).rsqrt()[forward[0]].prod(0))]
    return [(way[0], way[1] / degrees(*way)[way[0][1]]) for way in (forward, backward)]


class GraphSupports(nn.Module):
    """x [..., N, C] gives a list of Â x: one for a symmetric graph, and two for a directed one.

    It keeps a copy of the graph, and follows the one in a `state_dict` that it loads.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = Graph(graph.edge_index, graph.num_nodes, graph.weights)
        self.register_buffer("weights_0", torch.empty(0, device=graph.device), persistent=False)
        self._prepare()
        self.register_load_state_dict_post_hook(GraphSupports._prepare)

    @torch.inference_mode(False)
    def _prepare(self, *_: Any) -> None:
        nodes, dtype = self.graph.num_nodes, self.get_buffer("weights_0").dtype
        supports = normalized_edges(self.graph)
        self.count = len(supports)
        for index, (edges, weights) in enumerate(supports):
            if len(weights) >= DENSE_SHARE * nodes * nodes:
                weights = weights.new_zeros(nodes, nodes).index_put_((edges[1], edges[0]), weights)
                edges = edges[:, :0].clone()
            for name, tensor in ("edges", edges), ("weights", weights.to(dtype)):
                self.register_buffer(f"{name}_{index}", tensor.to(self.graph.device), False)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [
            _propagate(x, getattr(self, f"edges_{index}"), getattr(self, f"weights_{index}"))
            for index in range(self.count)
        ]


def _propagate(x: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
    if weights.dim() == 2:
        return weights @ x
    # Nodes first, so that an edge moves one long row.
    rows = x.movedim(-2, 0).flatten(1)
    messages = rows.index_select(0, edges[0]) * weights[:, None].to(x.dtype)
    sums = torch.zeros_like(rows).index_add(0, edges[1], messages)
    return sums.view(x.shape[-2], *x.shape[:-2], x.shape[-1]).movedim(0, -2)
