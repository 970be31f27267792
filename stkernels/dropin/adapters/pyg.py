"""PyG's GATConv and DenseGATConv."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from ... import backends
from ...nn.gat import EdgeCache, attend
from ..errors import VerificationError
from .base import Adapter, Example, ExampleSizes, Randn, has_weight, require

# On a CPU, DenseGATConv's own code is faster below this value of batch size × N².
MIN_DENSE_CPU_PAIR_COUNT = 500


def get_projection(layer: Any) -> Any:
    """Return the Linear that senders and receivers share, or None. tsl gives it two names."""
    linear = getattr(layer, "lin", None)
    if linear is None and getattr(layer, "lin_src", None) is getattr(layer, "lin_dst", None):
        linear = getattr(layer, "lin_src", None)
    return linear


def has_shared_projection(layer: Any) -> bool:
    is_attention = has_weight(layer, "att_src") and has_weight(layer, "att_dst")
    return is_attention and has_weight(get_projection(layer), "weight")


def create_example_edges(edge_count: int) -> Tensor:
    """Return 11 to 13 edges with duplicates, loops and a source node. Nodes from 6 are isolated."""
    senders = [0, 0, 1, 2, 2, 3, 4, 4, 5, 5, 1, 3, 3]
    receivers = [1, 1, 2, 2, 0, 0, 0, 3, 3, 4, 4, 1, 2]
    return torch.tensor([senders[:edge_count], receivers[:edge_count]])


def create_example_adjacency(sizes: ExampleSizes, randn: Randn) -> Tensor:
    """Return a matrix with weights of either sign, some of them tiny."""
    senders, receivers = create_example_edges(sizes.edge_count)
    adjacency = torch.zeros(sizes.node_count, sizes.node_count)
    adjacency[receivers, senders] = randn(len(senders)).abs() * 10.0 ** -(3 * senders)
    adjacency[0, 5] = -1
    return adjacency


def run_on_edges(layer: Any, x: Tensor, edge_index: Tensor) -> Tensor:
    require(edge_index.dtype in (torch.int64, torch.int32) and backends.can_read_back(edge_index))
    cache, node_count = vars(layer).setdefault("_stkernels_edges", EdgeCache()), x.shape[-2]
    try:
        graph = cache.prepare(edge_index, node_count, layer.add_self_loops)
    except ValueError:
        # The layer's own code decides what an index out of range means.
        require(((edge_index >= 0) & (edge_index < node_count)).all())
        raise
    weight = get_projection(layer).weight
    # Under autocast, the layer's messages have the dtype of the parameters.
    return attend(layer, x, weight, graph, add_self_loops=False).to(weight.dtype)


class EdgeListAdapter(Adapter):
    nonlinear_operations = frozenset(
        {"leaky_relu", "softmax", "remove_self_loops", "add_self_loops", "scatter"}
        | {"ne", "arange", "scatter_reduce", "exp", "div"}  # the same in plain PyTorch
    )
    variable_settings = ("dropout", "negative_slope")
    supports_compile = False  # it reads the edge index on the host

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        if not has_shared_projection(layer):
            raise VerificationError("it is bipartite, or has no single projection")
        width, edges = get_projection(layer).weight.shape[1], create_example_edges(sizes.edge_count)
        # The last two have no edges, after and before the removal of self loops.
        graphs = [edges, edges[0].repeat(2, 1), edges[:, :0]]
        return [
            Example(randn(*batch_shape, sizes.node_count, width), graph)
            for graph, batch_shape in product(graphs, self.get_batch_shapes(sizes))
        ]

    def get_batch_shapes(self, sizes: ExampleSizes) -> list[tuple[int, ...]]:
        return [()]


class GATConvAdapter(EdgeListAdapter):
    name = "PyG's GATConv"

    def matches(self, layer: Any) -> bool:
        return has_weight(layer, "att_src") and hasattr(layer, "add_self_loops")

    def run(
        self,
        layer: Any,
        x: Tensor,
        edge_index: Tensor,
        edge_attr: None = None,
        size: None = None,
        return_attention_weights: None = None,
    ) -> Tensor:
        return run_on_edges(layer, x, edge_index)


class DenseGATConvAdapter(Adapter):
    name = "PyG's DenseGATConv"
    nonlinear_operations = frozenset({"leaky_relu", "softmax", "arange", "eq", "masked_fill"})
    variable_settings = ("dropout", "negative_slope")

    def matches(self, layer: Any) -> bool:
        return has_shared_projection(layer)

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        batch_size, node_count = sizes.batch_size, sizes.node_count
        x = randn(batch_size, node_count, layer.lin.weight.shape[1])
        adjacency, mask = create_example_adjacency(sizes, randn), randn(batch_size, node_count) > 0
        connected = adjacency + torch.eye(node_count).roll(1, 0)  # every node has an edge
        per_sample = torch.stack([connected.roll(shift, 1) for shift in range(batch_size)])
        inputs = [(x, connected), (x, per_sample), (x, connected[None])]
        inputs += [(x[0], connected), (x[0], connected[None])]
        return [Example(x, adjacency), Example(x, torch.zeros_like(adjacency))] + [
            Example(features, graph, node_mask, add_loop)
            for add_loop, (features, graph) in product((True, False), inputs)
            for node_mask in (None, mask if features is x else mask[:1], mask[0])
        ]

    def is_slower_on_cpu(self, x: Tensor) -> bool:
        return x.numel() * x.shape[-2] < MIN_DENSE_CPU_PAIR_COUNT * x.shape[-1]

    def run(
        self, layer: Any, x: Tensor, adj: Tensor, mask: Tensor | None = None, add_loop: bool = True
    ) -> Tensor:
        x, edges = x if x.dim() == 3 else x[None], adj != 0
        if not add_loop:  # a node without an edge gives NaN, in its gradients too
            require(not backends.is_observed() and backends.can_read_back(adj))
            require(edges.any(dim=-1).all())
        weight = layer.lin.weight
        out = attend(layer, x, weight, edges, add_self_loops=add_loop)
        out = out if layer.bias is None else out.to(weight.dtype)  # as under autocast
        return out if mask is None else out * mask.view(-1, x.shape[1], 1).to(out.dtype)
