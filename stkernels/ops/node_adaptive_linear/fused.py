from collections.abc import Sequence

from torch import Tensor

from ...kernels import Kernels
from .._fused_op import FusedOp, Options, Shapes, Tensors
from . import reference
from .product import PooledProduct


def _as_signals(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _product(kernels: Kernels, inputs: Tensors) -> PooledProduct:
    x, embeddings, weight_pool, *bias_pool = inputs
    return PooledProduct(kernels, embeddings, _as_signals(x), weight_pool[:, None], bias_pool)


class NodeAdaptiveLinear(FusedOp):
    """Inputs: x [B, N, C], embeddings [N, D], weight_pool [D, C, F], perhaps bias_pool [D, F]."""

    only_contracts = True

    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        return [reference.node_adaptive_linear(*inputs)]

    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        return [(*inputs[0].shape[:2], inputs[2].shape[2])]

    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        _product(kernels, inputs).forward(results[0])

    def backward(
        self,
        kernels: Kernels,
        inputs: Tensors,
        options: Options,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        product, grad_x = _product(kernels, inputs), None
        if needed[0]:
            grad_x = kernels.empty(*inputs[0].shape, dtype=inputs[0].dtype)
            product.to_signals(grads[0], _as_signals(grad_x))
        grad_embeddings = inputs[1].new_zeros(inputs[1].shape)
        grad_pool, *grad_bias = product.to_pools(grads[0], grad_embeddings)
        return [grad_x, grad_embeddings, grad_pool[:, 0], *grad_bias]
