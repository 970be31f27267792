from collections.abc import Sequence

from torch import Tensor

from ...kernels import Kernels
from .._fused_op import FusedOp, Options, Shapes, Tensors
from . import reference


class NodeMatmul(FusedOp):
    """Inputs: x [B, N, C], weight [N, C, F] and perhaps bias [N, F]."""

    only_contracts = True

    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        return [reference.node_matmul(*inputs)]

    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        return [(*inputs[0].shape[:2], inputs[1].shape[2])]

    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        x, weight, *bias = inputs
        addend = bias[0].contiguous() if bias else None
        kernels.contract("bnc,ncf->bnf", [(x, weight)], results[0], addend=addend)

    def backward(
        self,
        kernels: Kernels,
        inputs: Tensors,
        options: Options,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        (x, weight, *bias), (grad,) = inputs, grads
        grad_x = grad_weight = None
        if needed[0]:
            grad_x = kernels.empty(*x.shape, dtype=x.dtype)
            kernels.contract("bnf,ncf->bnc", [(grad, weight)], grad_x)
        if needed[1]:
            grad_weight = kernels.empty(*weight.shape)
            kernels.contract("bnc,bnf->ncf", [(x, grad)], grad_weight)
        return [grad_x, grad_weight, *(kernels.sum("bnf->nf", grad) for _ in bias)]
