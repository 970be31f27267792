from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels import Kernels
from ...kernels.planes import choose_operand_dtype
from .._fused_op import FusedOp, Options, Shapes, Tensors
from . import reference
from .adjacency import Adjacency, AdjacencyGradient


def _node_major(kernels: Kernels, x: Tensor) -> Tensor:
    """[B, N, C] as [N, B, C]. It is copied to make planes, or if C fills little of a tile."""
    view = x.transpose(0, 1)
    dtype = choose_operand_dtype(kernels.plane_dtype, x.shape[2])
    if dtype in (torch.float32, x.dtype):
        if kernels.fills_tiles(*x.shape[1:]) or view.is_contiguous():
            return view
        dtype = kernels.operand_dtype
    copy = kernels.scratch(*view.shape, dtype=dtype)
    kernels.add(copy, view, to_zero=True)
    return copy


def _multiply(adjacency: Adjacency, x: Tensor, out: Tensor, transpose: bool) -> None:
    """x: [N, B, C]; out: [B, N, C]."""
    out, kernels = out.transpose(0, 1), adjacency.kernels
    is_direct = kernels.fills_tiles(*x.shape[::2]) or out.is_contiguous()
    target = out if is_direct else kernels.scratch(*x.shape, dtype=out.dtype)
    (adjacency.propagate_transposed if transpose else adjacency.propagate)(x, target)
    if target is not out:
        kernels.add(out, target, to_zero=True)


class AdaptivePropagate(FusedOp):
    """Inputs: x [B, N, C], receivers [N, D] and senders [N, D]. Option: transpose."""

    only_contracts = True

    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        return [reference.adaptive_propagate(*inputs, transpose=bool(options[0]))]

    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        return [tuple(inputs[0].shape)]

    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        x, receivers, senders = inputs
        adjacency = Adjacency(kernels, receivers, senders, is_reused=False)
        _multiply(adjacency, _node_major(kernels, x), results[0], bool(options[0]))

    def backward(
        self,
        kernels: Kernels,
        inputs: Tensors,
        options: Options,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        (x, receivers, senders), (transpose,) = inputs, options
        adjacency = Adjacency(kernels, receivers, senders, is_reused=False)
        grad, grad_x = _node_major(kernels, grads[0]), None
        if needed[0]:
            grad_x = kernels.empty(*x.shape, dtype=x.dtype)
            _multiply(adjacency, grad, grad_x, not transpose)
        gradient = AdjacencyGradient(adjacency)
        if needed[1] or needed[2]:
            x = _node_major(kernels, x)
            gradient.add(x if transpose else grad, grad if transpose else x)
        return [grad_x, *gradient.finish()]
