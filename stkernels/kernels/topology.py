"""A graph's edges, in the forms that the attention kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Lists are faster below this density, and above it a mask is smaller than they are.
MASK_DENSITY = 1 / 8


class Topology(NamedTuple):
    """Edge lists, a mask, or both. There is one topology for all graphs, or G = one for each."""

    edge_index: Tensor | None  # [2, E], int64: senders, then receivers
    spans: Tensor | None  # [2, G, N, 2], int64: where a node's senders, or receivers, begin and end
    neighbours: Tensor | None  # [2, E], int32; sorted within a node, so duplicates are adjacent
    mask: Tensor | None  # [G, N, N], bool; the row receives

    @staticmethod
    def from_edges(edge_index: Tensor, nodes: int) -> "Topology":
        """The indices must be in range: the kernels trust them."""
        senders, receivers = edge_index
        mask = None
        if len(senders) >= MASK_DENSITY * nodes * nodes:
            mask = torch.zeros(1, nodes, nodes, dtype=torch.bool, device=edge_index.device)
            mask[0, receivers, senders] = True
            if mask.count_nonzero() < len(senders):
                mask = None  # it cannot count an edge twice
        keys = _sorted(receivers * nodes + senders), _sorted(senders * nodes + receivers)
        return Topology(edge_index, *_lists(keys, 1, nodes), mask)

    @staticmethod
    def from_mask(mask: Tensor) -> "Topology":
        return Topology(None, None, None, mask.contiguous())

    def pack(self) -> list[Tensor]:
        """As inputs of a custom op."""
        return [tensor for tensor in self if tensor is not None]

    @staticmethod
    def unpack(tensors: Sequence[Tensor]) -> "Topology":
        if len(tensors) == 1:
            return Topology.from_mask(tensors[0])
        edge_index, spans, neighbours, *mask = (tensor.contiguous() for tensor in tensors)
        return Topology(edge_index, spans, neighbours, mask[0] if mask else None)

    def to(self, device: torch.device) -> "Topology":
        return Topology.unpack([tensor.to(device) for tensor in self.pack()])

    def as_lists(self, both_ways: bool) -> "Topology":
        """Without the mask. Forward needs only the senders. On a GPU, this reads a mask back."""
        if self.mask is None or self.spans is not None:
            return self._replace(mask=None)
        count, nodes, _ = self.mask.shape
        keys = self.mask.flatten().nonzero()[:, 0]
        directions = [keys]
        if both_ways:
            rows = keys // nodes
            directions.append(_sorted(keys + (keys - rows * nodes - rows % nodes) * (nodes - 1)))
        return Topology(None, *_lists(directions, count, nodes), None)


def _sorted(keys: Tensor) -> Tensor:
    # NumPy sorts with SIMD, and returns no indices.
    if keys.is_cpu and not torch._C._are_functorch_transforms_active():
        return torch.from_numpy(np.sort(keys.numpy()))
    return keys.sort().values


def _lists(keys: Sequence[Tensor], count: int, nodes: int) -> tuple[Tensor, Tensor]:
    """Spans and neighbours, from each direction's sorted (topology · N + node) · N + neighbour."""
    stacked = torch.stack(list(keys))
    owners = stacked // max(nodes, 1)
    degrees = torch.stack([torch.bincount(way, minlength=count * nodes) for way in owners])
    ends = degrees.cumsum(dim=1)
    spans = torch.stack([ends - degrees, ends], dim=2).view(len(keys), count, nodes, 2)
    return spans, (stacked - owners * nodes).int()
