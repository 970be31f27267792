"""Attention dropout as a hash of the seed, graph, head and edge. Every backend draws alike."""

from typing import NamedTuple

import torch
from torch import Tensor

_BITS = 0xFFFFFFFF


def _scramble(x: Tensor) -> Tensor:
    """A bijection of 32-bit words. The multipliers are from Chris Wellons's hash prospector."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _BITS
    x = (x ^ (x >> 15)) * 0x735A2D97 & _BITS
    return x ^ (x >> 15)


class Dropout(NamedTuple):
    rate: float
    seed: Tensor | None  # one int64 on the device, so that replays of a CUDA graph differ

    @staticmethod
    def draw(rate: float, device: torch.device) -> "Dropout":
        if rate == 0:
            return Dropout(0.0, None)
        return Dropout(float(rate), torch.randint(2**31 - 1, (1,), device=device))

    @property
    def drop_below(self) -> int:
        return int(self.rate * 2**24)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0

    def apply(self, weights: Tensor, edge_index: Tensor, nodes: int) -> Tensor:
        """weights: [graphs, E, heads]."""
        assert self.seed is not None
        graphs, edges, heads = weights.shape
        senders, receivers = edge_index
        stride = nodes | 1  # odd, so that rows still differ once their numbers wrap
        pairs, order = (receivers * stride + senders).sort(stable=True)
        repeats = torch.arange(edges, device=pairs.device) - torch.searchsorted(pairs, pairs)
        numbers = (pairs + repeats * (stride * stride & _BITS) & _BITS)[order.argsort()]
        streams = torch.arange(graphs * heads, device=pairs.device).view(graphs, 1, heads)
        keys = _scramble(_scramble(streams & _BITS) ^ self.seed)
        draws = _scramble(keys ^ (numbers[:, None] * 0x61C88647 & _BITS))
        return weights * (draws >> 8 >= self.drop_below) * self.keep_scale
