"""A score is linear in x, so one product gives the values and both scores of every head.

The attention kernels read its columns in place, and write their gradients into the same layout,
from which one product gives x's gradient and another those of all the weights.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from ...kernels import Kernels
from ...kernels.attention import Fields
from .._fused_op import FusedOp, Options, Shapes, Tensors
from ..gat_aggregate.attending import Attending
from . import reference


class GatConv(FusedOp):
    """Inputs: x [B, N, F], weight [H, C, F], the receiver's and the sender's vectors and the bias,
    each [H, C], then those of `Attending`. Options: what the projection's rows are a multiple of,
    then those of `Attending`."""

    has_cuda_kernel = True

    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        x, weight, receiver, sender, bias, *rest = inputs
        return [
            reference.gat_conv(
                x, weight, receiver, sender, bias, Attending.unpack(rest, options[1:])
            )
        ]

    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        return [(*inputs[0].shape[:2], *inputs[1].shape[:2])]

    def saved_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        x, (heads, channels, features) = inputs[0], inputs[1].shape
        multiple = options[0]
        width = (heads * (channels + 2) + multiple - 1) // multiple * multiple
        return [(*x.shape[:2], width), (width, features)]

    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        x, weight, receiver, sender, bias, *rest = inputs
        projected, matrix = saved or [
            kernels.scratch(*s) for s in self.saved_shapes(inputs, options)
        ]
        for_values, for_scores = _rows(matrix.zero_(), weight)
        for_values.copy_(weight)
        for vectors, rows in zip((receiver, sender), for_scores.unbind(1), strict=True):
            kernels.contract("hc,hcf->hf", [(vectors, weight)], rows)
        kernels.contract("bnf,wf->bnw", [(x, matrix)], projected)
        out, bias = results[0], bias.contiguous().expand_as(results[0])
        fields = Fields(*_columns(projected, weight), out, bias)
        kernels.attend(Attending.unpack(rest, options[1:]).over(fields))

    def backward(
        self,
        kernels: Kernels,
        inputs: Tensors,
        options: Options,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        (x, weight, receiver, sender, _, *rest), (projected, matrix), (grad,) = inputs, saved, grads
        grad_projected = kernels.scratch(*projected.shape)
        fields = Fields(
            *_columns(projected, weight), None, None, grad, *_columns(grad_projected, weight)
        )
        kernels.attend(Attending.unpack(rest, options[1:]).over(fields))
        used = weight.shape[0] * (weight.shape[1] + 2)
        if used % kernels.size_multiple:
            grad_projected[..., used:].zero_()
            used = projected.shape[2]
        grad_projected = grad_projected[..., :used]

        computed: list[Tensor | None] = [None] * 5
        if needed[0]:
            computed[0] = grad_x = kernels.empty(*x.shape)
            kernels.contract("bnw,wf->bnf", [(grad_projected, matrix[:used])], grad_x)
        if any(needed[1:4]):
            by_values, by_scores = _rows(_summed_over_nodes(kernels, grad_projected, x), weight)
            terms = list(zip((receiver, sender), by_scores.unbind(1), strict=True))
            computed[1] = grad_weight = kernels.empty(*weight.shape)
            kernels.contract("hc,hf->hcf", terms, grad_weight, addend=by_values)
            for index, (vectors, by_score) in enumerate(terms, start=2):
                computed[index] = grad_vectors = kernels.empty(*vectors.shape)
                kernels.contract("hf,hcf->hc", [(by_score, weight)], grad_vectors)
        if needed[4]:
            ones = x.new_ones(()).expand(*x.shape[:2], 1)
            computed[4] = _summed_over_nodes(kernels, ones, grad.flatten(2)).view(grad.shape[2:])
        return computed


def _summed_over_nodes(kernels: Kernels, left: Tensor, right: Tensor) -> Tensor:
    """[B, N, W] and [B, N, F] give [W, F].

    So small a result cannot be shared among threads, so a long sum is cut into parts, by shape.
    """
    rows = left.shape[0] * left.shape[1]
    parts = math.gcd(rows, 32) if rows >= 4096 and not kernels.has_split_k else 1
    left, right = (side.reshape(parts, rows // parts, side.shape[2]) for side in (left, right))
    sums = kernels.empty(parts, left.shape[2], right.shape[2])
    kernels.contract("prw,prf->pwf", [(left, right)], sums)
    return kernels.sum("pwf->wf", sums) if parts > 1 else sums[0]


def _rows(matrix: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the rows that give the values [H, C, F], and both scores [H, 2, F]."""
    heads, channels, features = weight.shape
    values, scores = matrix[: heads * channels], matrix[heads * channels : heads * (channels + 2)]
    return values.view(heads, channels, features), scores.view(heads, 2, features)


def _columns(product: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the values [B, N, H, C], and of the receivers' and senders' scores [B, N, H]."""
    (graphs, nodes, _), (heads, channels, _) = product.shape, weight.shape
    values = product[..., : heads * channels].view(graphs, nodes, heads, channels)
    scores = product[..., heads * channels : heads * (channels + 2)].view(graphs, nodes, heads, 2)
    return values, scores[..., 0], scores[..., 1]
