"""The primitives in plain PyTorch: the reference for a GPU kernel, and its fallback."""

import torch
from torch import Tensor

from . import reference_pyramid
from .attention import Attention
from .base import Kernels
from .information import Information
from .layout import Contraction
from .planes import decode_views
from .pyramid import Level
from .reference_information import neighbour_counts
from .topology import Topology


def _sum_into(nodes: Tensor, terms: Tensor, like: Tensor) -> Tensor:
    """Adds terms [B, E, ...] into their `nodes` [E] of a tensor [B, N, ...]."""
    return terms.new_zeros(like.shape).index_add(1, nodes, terms)


def edge_softmax(
    receiver_scores: Tensor, sender_scores: Tensor, topology: Topology, slope: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The edges [2, E] that any graph has, and their scores and weights [B, E, H]."""
    edge_index, mask = topology.edge_index, None
    if edge_index is None:
        mask = topology.mask
        assert mask is not None
        edge_index = mask.any(dim=0).nonzero().T.flip(0)
    senders, receivers = edge_index
    scores = receiver_scores[:, receivers] + sender_scores[:, senders]
    logits = torch.nn.functional.leaky_relu(scores, slope)
    if mask is not None:
        logits = logits.where(mask[:, receivers, senders, None], -torch.inf)
    largest = torch.full_like(receiver_scores, torch.finfo(logits.dtype).min, dtype=logits.dtype)
    largest = largest.scatter_reduce(
        1, receivers[:, None].expand_as(logits), logits.detach(), "amax"
    )
    weights = (logits - largest[:, receivers]).exp()
    totals = _sum_into(receivers, weights, largest)
    if mask is not None:  # a row without an edge gets 0, and one without a finite logit gets NaN
        totals = totals.where(mask.any(dim=2)[..., None], 1.0)
    return edge_index, scores, weights / totals[:, receivers]


class ReferenceKernels(Kernels):
    """Computes in the type of the tensors that it is given."""

    def run(self, problem: Contraction) -> None:
        layout = problem.layout
        strided = map(Tensor.as_strided, problem.tensors, layout.shapes(), layout.strides)
        with decode_views(list(strided), len(problem.epilogue._fields)) as views:
            products = [
                torch.einsum("gmnkl,gklpq->gmnpq", views.pop(0), views.pop(0))
                for _ in layout.depths
            ]
            value = problem.scale * sum(products[1:], products[0])
            if problem.has_addend:
                value += problem.addend_scale * views.pop(0)
            problem.epilogue(*views).apply(value)

    def copy(self, to: Tensor, x: Tensor | None, scale: float, accumulate: bool = False) -> None:
        with decode_views([to] if x is None else [x, to], 1) as (*source, destination):
            if not source:
                destination.fill_(scale)
            elif accumulate:
                destination.add_(source[0], alpha=scale)
            else:
                destination.copy_(source[0])

    def adjacency(
        self, receivers: Tensor, senders: Tensor, grad: Tensor | None, out: Tensor
    ) -> None:
        scores = receivers @ senders
        result = torch.softmax(torch.relu(scores), dim=1)
        if grad is not None:
            mean_grad = (result * grad).sum(dim=1, keepdim=True)
            result = result.masked_fill(scores <= 0, 0) * (grad - mean_grad)
        self.copy(out, torch.nn.functional.pad(result, (0, out.shape[1] - scores.shape[1])), 1.0)

    def run_level(self, level: Level) -> Tensor | None:
        if level.last is not None:
            reference_pyramid.forward(level)
            return None
        grads = level.x.new_zeros(level.weight_count)
        reference_pyramid.backward(level, level.split_grads(grads))
        return grads[None]

    def information(self, problem: Information) -> None:
        x = problem.x[:, : len(problem.sums)]
        yz, times = problem.yz[:, : len(x)], problem.times[: len(x)]
        counts = neighbour_counts(x, yz[0], yz[1:].T, times, problem.k, problem.theiler)
        in_xz, in_yz, in_z = problem.digamma[counts].sum(dim=1)
        problem.sums.add_(in_xz + in_yz - in_z * (len(yz) > 1))

    def run_attention(self, problem: Attention) -> None:
        fields, dropout = problem.fields, problem.dropout
        values, receiver_scores, sender_scores = fields[:3]
        edge_index, scores, weights = edge_softmax(
            receiver_scores, sender_scores, problem.topology, problem.slope
        )
        senders, receivers = edge_index
        kept = dropout.apply(weights, edge_index, values.shape[1]) if dropout.rate else weights
        if fields.grad is None:
            out = _sum_into(receivers, kept[..., None] * values[:, senders], values)
            results = {"out": out if fields.bias is None else out + fields.bias}
        else:
            grads = fields.grad[:, receivers]
            shares = kept * (grads * values[:, senders]).sum(dim=3)
            shares -= weights * _sum_into(receivers, shares, receiver_scores)[:, receivers]
            shares = shares.where(scores > 0, shares * problem.slope)
            results = {
                "grad_values": _sum_into(senders, kept[..., None] * grads, values),
                "grad_receiver": _sum_into(receivers, shares, receiver_scores),
                "grad_sender": _sum_into(senders, shares, sender_scores),
            }
        for name, result in results.items():
            getattr(fields, name).copy_(result)
