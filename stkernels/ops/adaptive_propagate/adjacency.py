"""A = softmax(ReLU(E₁ E₂ᵀ)) as an operator on node-major [N, B, C] tensors, and its gradient.

A is made a band of whole rows at a time, and each band serves all B·C columns. A kernel that
kept A in registers would have to make it again for every tile of columns, of which AGCRN has
dozens. A small graph is a single band, which is made once and kept.
"""

from functools import cached_property

import torch
from torch import Tensor

from ...kernels import Kernels
from ...kernels.epilogues import Epilogue
from ...kernels.planes import round_up

WHOLE_NODES = 2048  # A then takes at most 16 MiB
BAND_ROWS = 480


class Adjacency:
    def __init__(
        self, kernels: Kernels, receivers: Tensor, senders: Tensor, is_reused: bool = True
    ) -> None:
        self.kernels, self.is_reused = kernels, is_reused
        self.receivers = receivers.contiguous()  # [N, D]
        self.senders = senders.T.contiguous()  # [D, N]
        self.nodes = nodes = len(receivers)
        count = min(nodes, 1) if nodes <= WHOLE_NODES else -(-nodes // BAND_ROWS)
        self.bands = [slice(nodes * i // count, nodes * (i + 1) // count) for i in range(count)]
        self.is_whole = len(self.bands) == 1
        self.is_planes = kernels.plane_dtype is not torch.float32

    def part(self, tensor: Tensor, band: slice) -> Tensor:
        return tensor if self.is_whole else tensor[band]

    def empty_band(self, band: slice) -> Tensor:
        return self.kernels.scratch(band.stop - band.start, self.nodes)

    def rows(self, band: slice, grad: Tensor | None = None) -> Tensor:
        """A band of A or, given that band's gradient, the gradient of its scores."""
        if self.is_planes and grad is None:
            shape = band.stop - band.start, round_up(self.nodes)
            out = self.kernels.scratch(*shape, dtype=self.kernels.plane_dtype)
        else:
            out = self.empty_band(band)
        self.kernels.adjacency(self.part(self.receivers, band), self.senders, grad, out)
        return out[:, : self.nodes]

    @cached_property
    def _whole(self) -> Tensor:
        return self.rows(self.bands[0])

    @cached_property
    def _whole_transposed(self) -> Tensor:
        # A float32 lhs is read fastest along K. MMA transposes planes at no cost.
        return self._whole.T if self.is_planes else self._whole.T.contiguous()

    def propagate(
        self,
        x: Tensor,
        out: Tensor,
        *,
        scale: float = 1.0,
        addend: Tensor | None = None,
        addend_scale: float = 1.0,
    ) -> None:
        """out = scale · A x + addend_scale · addend."""
        for band in self.bands:
            self.kernels.contract(
                "nm,mbc->nbc",
                [(self._whole if self.is_whole else self.rows(band), x)],
                self.part(out, band),
                scale=scale,
                addend=None if addend is None else self.part(addend, band),
                addend_scale=addend_scale,
                is_lhs_padded=self.is_planes,
            )

    def propagate_transposed(
        self,
        x: Tensor,
        into: Tensor | Epilogue,
        *,
        scale: float = 1.0,
        addend: Tensor | None = None,
    ) -> None:
        """Hands scale · Aᵀ x + addend to `into`."""
        # Every band adds to every row, so only the last one may run the epilogue.
        can_sum = isinstance(into, Tensor) and into.dtype is torch.float32
        partial = into if self.is_whole or can_sum else self.kernels.scratch(*x.shape)
        for band in self.bands:
            is_worth_a_copy = self.is_whole and (self.is_reused or x.numel() > 384 * self.nodes)
            transposed = self._whole_transposed if is_worth_a_copy else self.rows(band).T
            self.kernels.contract(
                "nm,mbc->nbc",
                [(transposed, self.part(x, band))],
                into if band.stop == self.nodes else partial,
                scale=scale,
                addend=addend,
                is_lhs_padded=self.is_planes,
            )
            addend = partial if isinstance(partial, Tensor) else None


class AdjacencyGradient:
    """Sums the gradient of A over many uses, and carries it to the embeddings."""

    def __init__(self, adjacency: Adjacency) -> None:
        self.adjacency = adjacency
        self._grad_receivers = torch.zeros_like(adjacency.receivers)
        self._grad_senders = torch.zeros_like(adjacency.senders)
        self._whole: Tensor | None = None

    def add(self, receiving: Tensor, sending: Tensor, scale: float = 1.0) -> None:
        """Adds scale · receiving · sendingᵀ. For y = A x, those are the gradient of y, and x."""
        adjacency = self.adjacency
        for band in adjacency.bands:
            grad = adjacency.empty_band(band) if self._whole is None else self._whole
            adjacency.kernels.contract(
                "nbc,mbc->nm",
                [(adjacency.part(receiving, band), sending)],
                grad,
                scale=scale,
                addend=self._whole,
            )
            if adjacency.is_whole:
                self._whole = grad
            else:
                self._carry_to_embeddings(band, grad)

    def finish(self) -> tuple[Tensor, Tensor]:
        """The gradients of the receivers' and the senders' embeddings."""
        if self._whole is not None:
            self._carry_to_embeddings(self.adjacency.bands[0], self._whole)
        return self._grad_receivers, self._grad_senders.T

    def _carry_to_embeddings(self, band: slice, grad: Tensor) -> None:
        adjacency, contract = self.adjacency, self.adjacency.kernels.contract
        grad_scores = adjacency.rows(band, grad)
        receivers, senders = self._grad_receivers[band], self._grad_senders
        contract("nm,dm->nd", [(grad_scores, adjacency.senders)], receivers, addend=receivers)
        contract("nd,nm->dm", [(adjacency.receivers[band], grad_scores)], senders, addend=senders)
