from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels import Kernels
from ...kernels.planes import choose_operand_dtype
from .._fused_op import FusedOp, Options, Shapes, Tensors
from ..node_adaptive_linear.product import PooledProduct
from . import reference
from .adaptive_graph import AdaptiveGraph, AdaptiveGraphGradient, support_slots


class AdaptiveGraphConv(FusedOp):
    """Inputs: x [B, N, C], embeddings, weight_pool [D, K, C, F], perhaps bias_pool [D, F]."""

    only_contracts = True

    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        return [reference.adaptive_graph_conv(*inputs)]

    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        return [(*inputs[0].shape[:2], inputs[2].shape[3])]

    def saved_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        batch, nodes, channels = inputs[0].shape
        return [(support_slots(inputs[2].shape[1]), nodes, batch, channels)]

    def get_saved_dtypes(
        self, inputs: Tensors, options: Options, plane_dtype: torch.dtype
    ) -> list[torch.dtype]:
        return [choose_operand_dtype(plane_dtype, inputs[0].shape[2])]

    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        x, embeddings, weight_pool, *bias_pool = inputs
        graph = AdaptiveGraph(kernels, embeddings, weight_pool.shape[1])
        (supports,) = saved or self.allocate_saved(kernels, inputs, options)
        kernels.add(supports[0], x.transpose(0, 1), to_zero=True)
        graph.expand(supports)
        signals = graph.weighted(supports)
        PooledProduct(kernels, embeddings, signals, weight_pool, bias_pool).forward(results[0])

    def backward(
        self,
        kernels: Kernels,
        inputs: Tensors,
        options: Options,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        (x, embeddings, weight_pool, *bias_pool), (supports,), (grad,) = inputs, saved, grads
        graph = AdaptiveGraph(kernels, embeddings, weight_pool.shape[1])
        gradient = AdaptiveGraphGradient(graph)
        signals = graph.weighted(supports)
        product = PooledProduct(kernels, embeddings, signals, weight_pool, bias_pool)

        # Node-major, unless the channels fill the tiles of a batch-major result.
        grad_x = kernels.empty(*supports.shape[1:], dtype=x.dtype)
        if kernels.fills_tiles(*x.shape[1:]):
            grad_x = grad_x.view(x.shape).transpose(0, 1)
        grad_signals = kernels.scratch(*signals.shape, dtype=signals.dtype)
        product.to_signals(grad, grad_signals)
        gradient.fold(supports, grad_signals, grad_x)
        grad_pools = product.to_pools(grad, gradient.through_weights)
        return [grad_x.transpose(0, 1), gradient.embeddings(), *grad_pools]
