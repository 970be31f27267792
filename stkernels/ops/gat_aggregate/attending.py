"""Checks the arguments that say how nodes attend, and makes them inputs of a custom op."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends import can_read_back, is_observed
from ...graph.graph import Graph
from ...kernels.attention import Attention, Fields
from ...kernels.attention_dropout import Dropout
from ...kernels.topology import Topology
from .._arguments import Arguments, merge_batch
from . import reference


class Attending(NamedTuple):
    topology: Topology
    slope: float
    dropout: Dropout

    @staticmethod
    def check(
        arguments: Arguments,
        graph: Graph | Tensor | Topology,
        batch: Sequence[int],
        self_loops: bool,
        slope: float,
        dropout: float,
    ) -> "Attending":
        """`arguments` has seen the first tensor, and knows N."""
        arguments.require(0 <= dropout <= 1, "dropout must be from 0 to 1")
        arguments.require(-math.inf < slope < math.inf, "negative_slope must be finite")
        if isinstance(graph, Graph):
            graph = graph.topology(self_loops)
        elif not isinstance(graph, Topology):
            graph = Topology.from_mask(_mask(arguments, graph, batch, self_loops))
        if graph.spans is not None and graph.spans.shape[2] != arguments.sizes["N"]:
            raise ValueError(
                f"{arguments.op}: graph has {graph.spans.shape[2]} nodes, "
                f"but {arguments.first_name} has {arguments.sizes['N']}"
            )
        device = graph.pack()[0].device
        arguments.check_device("graph", device)
        return Attending(graph, float(slope), Dropout.draw(dropout, device))

    def inputs(self) -> list[Tensor]:
        seed = self.dropout.seed
        return self.topology.pack() if seed is None else [*self.topology.pack(), seed]

    def options(self) -> list[float]:
        return [self.slope, self.dropout.rate]

    @staticmethod
    def unpack(inputs: Sequence[Tensor], options: Sequence[float]) -> "Attending":
        slope, rate = options
        graph, seed = (inputs[:-1], inputs[-1]) if rate else (inputs, None)
        return Attending(Topology.unpack(graph), slope, Dropout(rate, seed))

    def over(self, fields: Fields) -> Attention:
        return Attention(*self, fields)

    def weights(self, receiver_scores: Tensor, sender_scores: Tensor) -> tuple[Tensor, Tensor]:
        """The edges, and their weights [..., E, heads]."""
        dtype = torch.promote_types(receiver_scores.dtype, torch.float32)
        receivers, senders = (merge_batch(s, 2).to(dtype) for s in (receiver_scores, sender_scores))
        edge_index, weights = reference.attention_weights(receivers, senders, *self)
        weights = weights.reshape(*receiver_scores.shape[:-2], *weights.shape[1:])
        return edge_index.clone(), weights.to(receiver_scores.dtype)


def _mask(arguments: Arguments, mask: Tensor, batch: Sequence[int], self_loops: bool) -> Tensor:
    """As [1, N, N] or [B, N, N] of bool."""
    if not isinstance(mask, Tensor) or mask.layout != torch.strided:
        found = mask.layout if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{arguments.op}: graph must be a Graph or a dense mask, not {found}")
    nodes, leading = arguments.sizes["N"], mask.shape[:-2]
    broadcasts = len(leading) <= len(batch) and all(
        leading[-axis] in (1, batch[-axis]) for axis in range(1, len(leading) + 1)
    )
    if mask.shape[-2:] != (nodes, nodes) or not broadcasts:
        raise ValueError(
            f"{arguments.op}: graph must be a Graph, or a mask with shape [{nodes}, {nodes}] or "
            f"broadcasts to {[*batch, nodes, nodes]}, not {list(mask.shape)}"
        )
    can_check = mask.is_floating_point() and not is_observed() and can_read_back(mask)
    if can_check and not mask.isfinite().all():
        raise ValueError(
            f"{arguments.op}: graph holds NaN or infinity, but a mask is non-zero where there is "
            "an edge; for an additive mask, pass mask == 0"
        )
    mask = mask.bool()
    if self_loops:
        mask = mask | torch.eye(nodes, dtype=torch.bool, device=mask.device)
    return merge_batch(mask if math.prod(leading) == 1 else mask.expand(*batch, -1, -1), 2)
