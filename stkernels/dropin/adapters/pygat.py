"""The dense layer of Diego999/pyGAT."""

from typing import Any

import torch
from torch import Tensor

from ... import backends, ops
from . import pyg
from .base import Adapter, Example, ExampleSizes, Randn, has_weight, require

# The largest N for which the layer's own code runs, because the fused op is slower.
MAX_UNFUSED_CPU_NODE_COUNT = 499
MAX_UNFUSED_CUDA_NODE_COUNT = 4096


class AttentionAdapter(Adapter):
    name = "pyGAT's dense layer"
    nonlinear_operations = frozenset({"leaky_relu", "gt", "where", "softmax", "elu"})
    variable_settings = ("dropout",)

    def matches(self, layer: Any) -> bool:
        has_slope = isinstance(getattr(layer, "leakyrelu", None), torch.nn.LeakyReLU)
        return has_weight(layer, "W") and has_weight(layer, "a") and has_slope

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        x = randn(sizes.node_count, len(layer.W))
        adjacency = pyg.create_example_adjacency(sizes, randn)
        graphs = adjacency + torch.eye(sizes.node_count), adjacency, torch.zeros_like(adjacency)
        return [Example(x, graph) for graph in graphs]

    def is_slower_on_cpu(self, x: Tensor) -> bool:
        return x.shape[0] <= MAX_UNFUSED_CPU_NODE_COUNT

    def is_slower_on_cuda(self, x: Tensor) -> bool:
        return x.shape[0] <= MAX_UNFUSED_CUDA_NODE_COUNT

    def run(self, layer: Any, x: Tensor, adj: Tensor) -> Tensor:
        edges, dropout = adj > 0, layer.dropout if layer.training else 0.0
        # Bytes have a vectorised maximum, and `any` has none.
        is_isolated = edges.to(torch.uint8).amax(dim=1, keepdim=True) == 0
        if dropout:  # such a node attends to all, and each of those weights may be dropped
            require(not backends.is_observed() and backends.can_read_back(adj))
            require(not is_isolated.any())
        values = x @ layer.W
        receivers, senders = (values @ layer.a.view(2, -1).T).split(1, dim=1)
        slope = layer.leakyrelu.negative_slope
        out = ops.gat_aggregate(
            values[:, None], receivers, senders, edges, negative_slope=slope, dropout=dropout
        )
        out = torch.where(is_isolated, values.mean(dim=0), out[:, 0])
        return torch.nn.functional.elu(out) if layer.concat else out
