"""The graph attention layer (Veličković et al., ICLR 2018), with PyG's arguments and keys."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends, ops
from ..graph.graph import Graph, checked_edges, with_self_loops
from ..kernels.topology import Topology
from ._sizes import require_positive

# Arguments of PyG's MessagePassing, with the values that ask for nothing more than is here.
_PYG_DEFAULTS = {"aggr": ("add", "sum"), "flow": ("source_to_target",), "decomposed_layers": (1,)}


class EdgeCache:
    """Reuses the last call's work if the edges are equal, so no edit can leave it stale."""

    def __init__(self) -> None:
        self.prepared: tuple[tuple[Any, ...], Tensor, Topology] | None = None

    def __reduce__(self) -> Any:
        return EdgeCache, ()

    def prepare(self, edge_index: Any, nodes: int, self_loops: bool) -> Topology:
        if not backends.can_read_back(edge_index):
            raise RuntimeError(
                "GATConv must read an edge index; to export the layer or capture it, pass a Graph"
            )
        # Tensors made in inference mode cannot be saved for a later backward pass.
        key = nodes, self_loops, edge_index.device, torch.is_inference_mode_enabled()
        may_cache = not backends.is_observed()
        prepared = self.prepared if may_cache else None
        if prepared is None or prepared[0] != key or not torch.equal(prepared[1], edge_index):
            edges = checked_edges(edge_index, nodes)
            used = with_self_loops(edges, nodes) if self_loops else edges
            prepared = key, edges, Topology.from_edges(used, nodes)
            if may_cache:
                self.prepared = prepared
        return prepared[2]


def attend(
    layer: Any,
    x: Tensor,
    weight: Tensor,
    graph: Graph | Tensor | Topology,
    add_self_loops: bool,
    return_attention_weights: bool = False,
) -> Any:
    """The forward pass of any layer that has the attributes of PyG's GATConv."""
    shape, bias = (layer.heads, len(weight) // layer.heads), layer.bias
    result = ops.gat_conv(
        x,
        weight.unflatten(0, shape),
        layer.att_dst.view(shape),
        layer.att_src.view(shape),
        graph,
        bias.view(shape) if layer.concat and bias is not None else None,
        negative_slope=layer.negative_slope,
        dropout=layer.dropout if layer.training else 0.0,
        add_self_loops=add_self_loops,
        return_attention_weights=return_attention_weights,
    )
    out = result[0] if return_attention_weights else result
    if layer.concat:
        out = out.flatten(-2)
    else:
        out = out.mean(dim=-2) if bias is None else out.mean(dim=-2) + bias.to(out.dtype)
    if (residual := getattr(layer, "res", None)) is not None:
        out = out + residual(x)
    return (out, result[1]) if return_attention_weights else out


class GATConv(nn.Module):
    """x [..., N, in_channels] gives [..., N, heads · out_channels], or the mean of the heads.

    The graph is a `Graph`, an edge index [2, E] of integers, or a mask [N, N] or [..., N, N].
    `fill_value` is for edge features, so as in PyG it has no effect without them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: None = None,
        fill_value: str = "mean",
        bias: bool = True,
        residual: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(in_channels, tuple | list) or in_channels == -1:
            raise NotImplementedError(
                f"GATConv does not support bipartite or lazy in_channels={in_channels}"
            )
        allowed = _PYG_DEFAULTS | {"edge_dim": (None,), "fill_value": ("mean",)}
        for name, value in (options | {"edge_dim": edge_dim, "fill_value": fill_value}).items():
            if name not in allowed:
                raise TypeError(f"GATConv has no argument {name!r}")
            if isinstance(value, Tensor) or value not in allowed[name]:
                raise NotImplementedError(f"GATConv does not support {name}={value!r}")
        require_positive(in_channels=in_channels, out_channels=out_channels, heads=heads)
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, not {dropout}")
        self.in_channels, self.out_channels, self.heads = in_channels, out_channels, heads
        self.concat, self.negative_slope, self.dropout = concat, negative_slope, dropout
        self.add_self_loops, self.residual = add_self_loops, residual

        width = out_channels * (heads if concat else 1)
        self.att_src = nn.Parameter(torch.empty(1, heads, out_channels))
        self.att_dst = nn.Parameter(torch.empty(1, heads, out_channels))
        self.bias = nn.Parameter(torch.empty(width)) if bias else None
        self.lin = nn.Linear(in_channels, heads * out_channels, bias=False)
        self.res = nn.Linear(in_channels, width, bias=False) if residual else None
        self._edges = EdgeCache()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        residual = [] if self.res is None else [self.res.weight]
        for weight in (self.lin.weight, *residual, self.att_src, self.att_dst):
            bound = math.sqrt(6 / sum(weight.shape[-2:]))  # Glorot's, over the last two axes
            nn.init.uniform_(weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor,
        edge_index: Graph | Tensor,
        edge_attr: None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if isinstance(x, (tuple, list)) or edge_attr is not None:
            raise NotImplementedError("GATConv supports neither bipartite x nor edge_attr")
        if not isinstance(x, Tensor) or x.dim() < 2 or x.shape[-1] != self.in_channels:
            found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                f"GATConv: x must have shape [..., N, {self.in_channels}], not {found}"
            )
        nodes = x.shape[-2]
        if size is not None and tuple(size) != (nodes, nodes):
            raise NotImplementedError(f"GATConv does not support size={size} on {nodes} nodes")
        graph: Graph | Tensor | Topology = edge_index
        if _is_edge_index(edge_index, nodes):
            prepare = self._edges.prepare
            graph = (torch.compiler.disable(prepare) if torch.compiler.is_compiling() else prepare)(
                edge_index, nodes, self.add_self_loops
            )
        wants_weights = bool(return_attention_weights)
        return attend(self, x, self.lin.weight, graph, self.add_self_loops, wants_weights)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"


def _is_edge_index(graph: Any, nodes: int) -> bool:
    """On two nodes, a [2, 2] tensor of int32 or int64 is an edge index, as it is in PyG."""
    if not isinstance(graph, Tensor) or graph.dtype not in (torch.int32, torch.int64):
        return False
    is_mask = graph.shape[-2:] == (nodes, nodes) and graph.shape != (2, 2)
    return graph.layout == torch.strided and not is_mask
