"""Per-node weights as mixtures of a pool, by the nodes' embeddings [N, D]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels import Kernels
from ...kernels.planes import choose_operand_dtype

CHUNK_MULTIPLE = 24  # nodes

# Gets some nodes, and their weights or room for the gradient of those. After the first
# chunk it is a step of `Kernels.repeat`, and keeps to its rules.
OnChunk = Callable[[slice, Tensor], None]


class Pool:
    """`values` are [D, ...], and give contiguous weights [N, ...], so a transposed pool gives
    transposed weights."""

    def __init__(self, kernels: Kernels, embeddings: Tensor, values: Tensor) -> None:
        self.kernels, self.embeddings = kernels, embeddings
        self.shape, self.flat = values.shape[1:], values.flatten(1)

    def draw(self, *, operand_row_length: int | None = None) -> Tensor:
        """Weights that will be GEMM operands, in rows of that length, get the fastest format."""
        dtype = torch.float32
        if operand_row_length is not None:
            dtype = self._choose_operand_dtype(operand_row_length)
        out = self.kernels.scratch(len(self.embeddings), *self.shape, dtype=dtype)
        return self._draw(self.embeddings, out)

    def draw_in_chunks(self, use: OnChunk) -> None:
        self._for_each_chunk(
            lambda nodes, room: use(nodes, self._draw(self.embeddings[nodes], room)),
            self._choose_operand_dtype(self.shape[-1]),
        )

    def gradient(self, grad_weights: Tensor, total: Tensor) -> Tensor:
        """The pool's gradient, from that of its weights. It adds the embeddings' to `total`."""
        grad = self.kernels.empty(*self.flat.shape)
        self._carry(slice(None), grad_weights, grad, None, total)
        return grad.unflatten(1, self.shape)

    def gradient_in_chunks(self, fill: OnChunk, total: Tensor) -> Tensor:
        grad = self.kernels.empty(*self.flat.shape)

        def carry(nodes: slice, room: Tensor) -> None:
            fill(nodes, room)
            self._carry(nodes, room, grad, grad if nodes.start else None, total)

        self._for_each_chunk(carry)
        return grad.unflatten(1, self.shape)

    def _choose_operand_dtype(self, row_length: int) -> torch.dtype:
        if self.kernels.plane_dtype is not torch.float32:
            return choose_operand_dtype(self.kernels.plane_dtype, row_length)
        # Weights that would not stay in L2 take as few bytes as `contract` allows.
        is_large = 4 * len(self.embeddings) * math.prod(self.shape) > self.kernels.cached_floats
        return self.kernels.operand_dtype if is_large else torch.float32

    def _draw(self, embeddings: Tensor, out: Tensor) -> Tensor:
        self.kernels.contract("nd,dq->nq", [(embeddings, self.flat)], out.flatten(1))
        return out

    def _carry(
        self, nodes: slice, grad_weights: Tensor, grad: Tensor, so_far: Tensor | None, total: Tensor
    ) -> None:
        contract, flat, own = self.kernels.contract, grad_weights.flatten(1), total[nodes]
        contract("nd,nq->dq", [(self.embeddings[nodes], flat)], grad, addend=so_far)
        contract("nq,dq->nd", [(flat, self.flat)], own, addend=own)

    def _for_each_chunk(self, body: OnChunk, dtype: torch.dtype = torch.float32) -> None:
        """Weights that serve one product need not leave the cache, if few are made at a time.

        The chunks depend on shapes alone, so a sum over them has the same bits on any threads.
        """
        nodes, per_chunk = len(self.embeddings), CHUNK_MULTIPLE * max(math.prod(self.shape), 1)
        size = max(self.kernels.cached_floats // per_chunk, 1) * CHUNK_MULTIPLE
        size = min(size, nodes)
        room, (whole, rest) = (
            self.kernels.scratch(size, *self.shape, dtype=dtype),
            divmod(nodes, max(size, 1)),
        )
        body(slice(0, size), room)
        self.kernels.repeat(lambda i: body(slice(i * size, (i + 1) * size), room), range(1, whole))
        if rest:
            body(slice(nodes - rest, nodes), room[:rest])
