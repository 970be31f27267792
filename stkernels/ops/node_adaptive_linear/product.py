"""out[b, n] = Σₖ signals[k, n, b] @ W[n, k] + bias[n], with W and the bias drawn from pools."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...kernels import Kernels
from .pools import Pool


class PooledProduct(NamedTuple):
    kernels: Kernels
    embeddings: Tensor
    signals: Tensor  # [K, N, B, C]
    weight_pool: Tensor  # [D, K, C, F]
    bias_pools: Sequence[Tensor]  # one [D, F], or none

    def _pool(self, values: Tensor) -> Pool:
        return Pool(self.kernels, self.embeddings, values)

    def forward(self, out: Tensor) -> None:
        biases = [self._pool(values).draw() for values in self.bias_pools]

        def multiply(nodes: slice, weights: Tensor) -> None:
            terms, bias = [(self.signals[:, nodes], weights)], biases[0][nodes] if biases else None
            self.kernels.contract("knbc,nkcf->bnf", terms, out[:, nodes], addend=bias)

        self._pool(self.weight_pool).draw_in_chunks(multiply)

    def to_signals(self, grad: Tensor, grad_signals: Tensor) -> None:
        def multiply(nodes: slice, weights: Tensor) -> None:
            terms = [(grad[:, nodes], weights)]
            self.kernels.contract("bnf,nfkc->knbc", terms, grad_signals[:, nodes])

        self._pool(self.weight_pool.movedim(3, 1)).draw_in_chunks(multiply)

    def to_pools(self, grad: Tensor, grad_embeddings: Tensor) -> list[Tensor]:
        """The pools' gradients. It adds to that of the embeddings."""

        def fill(nodes: slice, out: Tensor) -> None:
            self.kernels.contract("knbc,bnf->nkcf", [(self.signals[:, nodes], grad[:, nodes])], out)

        return [
            self._pool(self.weight_pool).gradient_in_chunks(fill, grad_embeddings),
            *(
                self._pool(values).gradient(self.kernels.sum("bnf->nf", grad), grad_embeddings)
                for values in self.bias_pools
            ),
        ]
