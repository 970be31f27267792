"""Graph attention across the variables at each step, then a Transformer along time."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stkernels.graph import Graph
from stkernels.nn import GATConv
from stkernels.nn._sizes import require_positive

from ._windows import as_windows


class GATTransformer(nn.Module):
    """[..., history, N, input_dim] -> [..., horizon, N, output_dim].

    `graph` is a `Graph` or an adjacency matrix. The model keeps a copy, and adds self loops.
    With `normalize_windows` or `linear_path`, output k is taken to be the future of input k.
    """

    # Chosen on validation data; docs/accuracy.md has the measurements.
    forecast_defaults: ClassVar[dict[str, Any]] = {
        "history": 96,
        "horizon": 24,
        "epochs": 4,
        "learning_rate": 0.004,
        "weight_decay": 0.0,
        "level_noise": 0.0,
    }

    positions: Tensor

    def __init__(
        self,
        graph: Graph | Tensor,
        history: int,
        horizon: int,
        input_dim: int = 1,
        output_dim: int = 1,
        width: int = 32,
        heads: int = 4,
        gat_layers: int = 1,
        encoder_layers: int = 2,
        dropout: float = 0.2,
        norm_first: bool = True,
        per_node: bool = False,
        normalize_windows: bool = True,
        linear_path: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(graph, Graph):
            graph = Graph.from_dense(graph)
        nodes = graph.num_nodes
        require_positive(nodes=nodes, history=history, horizon=horizon, input_dim=input_dim)
        require_positive(output_dim=output_dim, width=width, heads=heads)
        require_positive(gat_layers=gat_layers, encoder_layers=encoder_layers)
        if width % heads:
            raise ValueError(f"width must be a multiple of heads, not {width} with {heads}")
        self.history, self.horizon, self.per_node = history, horizon, per_node
        self.input_dim, self.output_dim = input_dim, output_dim
        self.normalize_windows = normalize_windows

        self.graph = Graph(graph.edge_index, nodes, graph.weights)
        if nodes > 1 and (isolated := self.isolated_nodes):
            warnings.warn(
                f"{len(isolated)} of {nodes} nodes are isolated, and attend only to themselves: "
                f"{', '.join(map(str, isolated[:10]))}{', ...' * (len(isolated) > 10)}",
                stacklevel=2,
            )
        self.lift = nn.Linear(input_dim, width, bias=False)
        self.node_embeddings = nn.Parameter(0.1 * torch.randn(nodes, width))
        self.gats = nn.ModuleList(GATConv(width, width // heads, heads) for _ in range(gat_layers))
        together = 1 if per_node else nodes
        self.to_token = nn.Linear(together * width, width)
        self.register_buffer("positions", _sinusoids(history, width))
        self.encoder = nn.Sequential(
            *(_encoder_layer(width, heads, dropout, norm_first) for _ in range(encoder_layers)),
            nn.LayerNorm(width) if norm_first else nn.Identity(),
        )
        self.head = nn.Linear(width, horizon * together * output_dim)
        self.linear_path = nn.Linear(history, horizon) if linear_path else None
        # The first forecast is then each window's mean, and not noise that must be unlearned.
        for output in filter(None, (self.head, self.linear_path)):
            nn.init.zeros_(output.weight)
            nn.init.zeros_(output.bias)

    @property
    def isolated_nodes(self) -> list[int]:
        """The nodes that attend only to themselves."""
        return self.graph.isolated_nodes()

    def forward(self, x: Tensor) -> Tensor:
        windows = self._windows(x)
        batch, _, nodes, _ = windows.shape
        mixed = self._mix(windows, len(self.gats))  # [B, T, N, width]
        sequences = mixed.transpose(1, 2).flatten(0, 1) if self.per_node else mixed.flatten(2)
        newest = self.encoder(self.to_token(sequences) + self.positions)[:, -1]
        out = self.head(newest).view(batch, nodes, self.output_dim, self.horizon)

        # [B, N, output_dim, T], with zeros for outputs that have no input.
        own_past = nn.functional.pad(windows, (0, self.output_dim - self.input_dim)).movedim(1, 3)
        if self.normalize_windows:
            out = out + own_past.mean(dim=3, keepdim=True)
        if self.linear_path is not None:
            out = out + self.linear_path(own_past)  # it sees the level, and can return to the mean
        out = out.movedim(3, 1).contiguous()
        return out.view(*x.shape[:-3], *out.shape[1:])

    @torch.no_grad()
    def attention(self, x: Tensor, layer: int = 0) -> Graph:
        """Which variables each variable attends to, as the mean over windows, steps and heads.

        Row i of the result's `to_dense()` is what variable i attends to, and sums to 1.
        """
        windows, total = self._windows(x), 0
        for window in windows.split(1):  # one at a time, since the weights are per edge
            mixed = self._mix(window, layer)
            _, (edges, weights) = self.gats[layer](mixed, self.graph, return_attention_weights=True)
            total += weights.mean(dim=(0, 1, 3), dtype=torch.float64)
        return Graph(edges, self.graph.num_nodes, total / len(windows))

    def _windows(self, x: Tensor) -> Tensor:
        return as_windows(x, [self.history, self.graph.num_nodes, self.input_dim])

    def _mix(self, windows: Tensor, layers: int) -> Tensor:
        if self.normalize_windows:
            windows = windows - windows.mean(dim=1, keepdim=True)
        mixed = self.lift(windows) + self.node_embeddings
        for gat in list(self.gats)[:layers]:
            mixed = mixed + nn.functional.elu(gat(mixed, self.graph))
        return mixed


def _sinusoids(steps: int, width: int) -> Tensor:
    channels = torch.arange(width)
    angles = torch.arange(steps)[:, None] * 10_000 ** (-2 * (channels // 2) / width)
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos())


def _encoder_layer(width: int, heads: int, dropout: float, norm_first: bool) -> nn.Module:
    layer = nn.TransformerEncoderLayer(
        width, heads, 2 * width, dropout, "gelu", batch_first=True, norm_first=norm_first
    )
    layer.self_attn.dropout = 0.0  # with it, PyTorch has no fused attention on a CPU
    return layer
