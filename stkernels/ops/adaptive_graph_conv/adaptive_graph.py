"""What one matrix of embeddings defines: Chebyshev supports and per-node weights.

Supports are held as [max(K, 2), N, B, C]. Slot 0 is the signal itself, and the last K slots
meet the weights: for K = 1 the slots are x and x + A x.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...kernels import Kernels
from ...kernels.epilogues import Epilogue
from ..adaptive_propagate.adjacency import Adjacency, AdjacencyGradient
from ..node_adaptive_linear.pools import Pool


def support_slots(order: int) -> int:
    return max(order, 2)


class AdaptiveGraph:
    def __init__(self, kernels: Kernels, embeddings: Tensor, order: int) -> None:
        self.kernels, self.embeddings, self.order = kernels, embeddings, order
        self.adjacency = Adjacency(kernels, embeddings, embeddings)

    def pool(self, values: Tensor) -> Pool:
        return Pool(self.kernels, self.embeddings, values)

    def weighted(self, supports: Tensor) -> Tensor:
        """The slots that meet the weights."""
        return supports[1:] if self.order == 1 else supports

    def repeat(self, step: Callable[[int], None], times: range) -> None:
        """`Kernels.repeat`, unless each step makes the bands of A again."""
        repeat = (
            self.kernels.repeat
            if self.adjacency.is_whole
            else partial(Kernels.repeat, self.kernels)
        )
        repeat(step, times)

    def expand(self, supports: Tensor) -> None:
        """Fills the later slots from slot 0."""
        propagate, slots = self.adjacency.propagate, supports.unbind()
        propagate(slots[0], slots[1], addend=slots[0] if self.order == 1 else None)
        for k in range(2, self.order):
            propagate(slots[k - 1], slots[k], scale=2, addend=slots[k - 2], addend_scale=-1)


class AdaptiveGraphGradient:
    """The backward passes of an AdaptiveGraph. It sums the embeddings' gradient over them."""

    def __init__(self, graph: AdaptiveGraph) -> None:
        self.graph = graph
        self._adjacency = AdjacencyGradient(graph.adjacency)
        self.through_weights = torch.zeros_like(graph.adjacency.receivers)

    def fold(self, supports: Tensor | None, grads: Tensor, into: Tensor | Epilogue) -> None:
        """Hands the signal's gradient to `into`, and uses up `grads` [K, N, B, C] on the way.

        Without `supports`, the caller owes a call of `through_adjacency`.
        """
        propagate, order = self.graph.adjacency.propagate_transposed, self.graph.order
        for k in range(order - 1, 1, -1):
            propagate(grads[k], grads[k - 1], scale=2, addend=grads[k - 1])
            self.graph.kernels.add(grads[k - 2], grads[k], -1)
        if supports is not None:
            self.through_adjacency(supports, grads)
        propagate(grads[min(1, order - 1)], into, addend=grads[0])

    def through_adjacency(self, supports: Tensor, grads: Tensor) -> None:
        """Adds to A's gradient, from the `grads` that `fold` has left. Above K = 1, their slot 0
        plays no part."""
        for k in range(self.graph.order - 1, 1, -1):
            self._adjacency.add(grads[k], supports[k - 1], scale=2)
        self._adjacency.add(grads[min(1, self.graph.order - 1)], supports[0])

    def embeddings(self) -> Tensor:
        for part in self._adjacency.finish():
            self.graph.kernels.add(self.through_weights, part)
        return self.through_weights
