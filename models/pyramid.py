"""The pyramid causal network. docs/pyramid.md has its source, and says which parts are ours."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stkernels.graph import Graph
from stkernels.graph.graph import is_graph_list
from stkernels.nn import PyramidGRU
from stkernels.nn._sizes import require_positive
from stkernels.nn.graph_supports import GraphSupports

from ._windows import as_windows


class PyramidBlock(nn.Module):
    """Keeps the shape [B, N, T, C]."""

    def __init__(
        self, pyramid: PyramidGRU, history: int, supports: int, own_term: bool, mean_term: bool
    ) -> None:
        super().__init__()
        hidden, terms = pyramid.hidden_size, own_term + mean_term + supports
        self.pyramid, self.own_term, self.mean_term = pyramid, own_term, mean_term
        self.merge = nn.Linear(pyramid.levels * hidden, hidden)
        self.graph_conv = nn.Linear(terms * hidden, hidden, bias=False)  # each term's Θ
        self.lift = nn.Linear(hidden, history * pyramid.channels)

    def forward(self, x: Tensor, graphs: nn.ModuleList) -> Tensor:
        merged = self.merge(self.pyramid(x).flatten(2))  # [B, N, H]
        terms = [merged] if self.own_term else []
        if self.mean_term:
            terms.append(merged.mean(dim=1, keepdim=True).expand_as(merged))
        terms += [term for supports in graphs for term in supports(merged)]
        lifted = self.lift(self.graph_conv(torch.cat(terms, dim=2)).flatten(0, 1))
        if lifted.dtype != x.dtype:  # under autocast
            return x + lifted.view_as(x)
        # In place, since filling a new tensor of this size costs more than the sum does.
        return lifted.add_(x.view_as(lifted)).view_as(x)


class PyramidCausalNet(nn.Module):
    """[..., history, N, input_dim] -> [..., horizon, N, output_dim].

    `graph` is a `Graph` or an adjacency matrix, or a list of two of them. The model keeps copies.
    """

    # Chosen on validation data; docs/pyramid.md has the measurements.
    forecast_defaults: ClassVar[dict[str, Any]] = {
        "graph": "causal",
        "epochs": 6,
        "batch_size": 16,
        "learning_rate": 0.02,
        "weight_decay": 0.0,
        "level_noise": 0.0,
    }
    max_graphs = 2

    def __init__(
        self,
        graph: Graph | Tensor | Sequence[Graph | Tensor],
        history: int,
        horizon: int,
        input_dim: int = 1,
        output_dim: int = 1,
        channels: int = 32,
        levels: int = 3,
        blocks: int = 2,
        hidden_size: int = 32,
        kernel_size: int = 2,
        stride: int = 2,
        node_embeddings: bool = True,
        own_term: bool = True,
        mean_term: bool = True,
    ) -> None:
        super().__init__()
        graphs = _as_graphs(graph)
        nodes = graphs[0].num_nodes
        require_positive(nodes=nodes, history=history, horizon=horizon, input_dim=input_dim)
        require_positive(output_dim=output_dim, channels=channels, blocks=blocks)
        self.input_shape = [history, nodes, input_dim]
        supports = [GraphSupports(graph) for graph in graphs]
        terms = sum(graph.count for graph in supports), own_term, mean_term
        self.supports = nn.ModuleList(supports)

        self.step_weights = nn.Sequential(
            nn.Linear(history, history), nn.ReLU(), nn.Linear(history, history), nn.Sigmoid()
        )
        self.lift = nn.Linear(input_dim, channels)
        self.along_time = nn.Linear(history, history)
        self.node_embeddings = (
            nn.Parameter(torch.zeros(nodes, channels)) if node_embeddings else None
        )
        self.blocks = nn.ModuleList(
            PyramidBlock(
                PyramidGRU(channels, hidden_size, levels, kernel_size, stride), history, *terms
            )
            for _ in range(blocks)
        )
        self.to_horizon = nn.Linear(history, horizon)
        self.to_output = nn.Linear(channels, output_dim)
        # The GRUs then begin by seeing the steps in their order.
        nn.init.eye_(self.along_time.weight)
        nn.init.zeros_(self.along_time.bias)

    def muon_parameters(self) -> list[Tensor]:
        return [weight for weight in self.blocks.parameters() if weight.dim() > 1]

    def forward(self, x: Tensor) -> Tensor:
        windows = as_windows(x, self.input_shape)  # [B, T, N, F]
        weights = self.step_weights(windows.mean(dim=(2, 3)))
        hidden = self._encode(windows * weights[:, :, None, None])
        for block in self.blocks:
            hidden = block(hidden, self.supports)
        out = self._decode(hidden).contiguous()
        return out.view(*x.shape[:-3], *out.shape[1:])

    def _encode(self, x: Tensor) -> Tensor:
        """along_time(lift(x)) as [B, N, T, C]. The maps commute, so time's goes first, on F."""
        mixed = torch.einsum("ut,btnf->bnuf", self.along_time.weight, x)
        bias = _both_biases(self.lift, self.along_time)  # [T, C]
        if self.node_embeddings is not None:
            bias = bias + self.node_embeddings[:, None]
        return (mixed.contiguous() @ self.lift.weight.T).add_(bias)

    def _decode(self, hidden: Tensor) -> Tensor:
        """to_output(to_horizon(hidden)) as [B, horizon, N, out], with the narrowing map first."""
        out = torch.einsum(
            "ht,bnto->bhno", self.to_horizon.weight, hidden @ self.to_output.weight.T
        )
        return out + _both_biases(self.to_horizon, self.to_output).T[:, None]


def _both_biases(first: nn.Linear, second: nn.Linear) -> Tensor:
    """What two maps along different axes make of zeros: [second's outputs, first's outputs]."""
    return second.weight.sum(dim=1, keepdim=True) * first.bias + second.bias[:, None]


def _as_graphs(graph: Any) -> list[Graph]:
    given = graph if is_graph_list(graph) else [graph]
    graphs = [entry if isinstance(entry, Graph) else Graph.from_dense(entry) for entry in given]
    if len(graphs) > PyramidCausalNet.max_graphs or graphs[0].num_nodes != graphs[-1].num_nodes:
        nodes = [entry.num_nodes for entry in graphs]
        raise ValueError(f"graph must be one graph, or two on the same nodes; these have {nodes}")
    return graphs
