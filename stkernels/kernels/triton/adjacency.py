"""Rows of softmax(ReLU(receivers @ senders)), or the gradient of their scores.

Scores are never stored. One pass finds each row's maximum and sum, and a second writes the row.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch, wait_for_previous_kernel
from .planes import store_values

# Few rows to a program, so that a band of some hundred rows still fills a GPU.
BLOCK_M, BLOCK_N = 4, 256


@triton.jit
def _scores(
    receivers: tl.tensor,
    senders: tl.tensor,
    cols: tl.tensor,
    nodes: tl.tensor,
    depth: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    # Plain float32, whatever the TF32 setting: exp turns a score's error into a relative one.
    scores = tl.full((BLOCK_M, cols.shape[0]), 0.0, tl.float32)
    for d in range(depth):
        sender = tl.load(senders + cols, mask=cols < nodes, other=0.0)
        scores += tl.load(receivers + d)[:, None] * sender[None, :]
        senders += nodes
    return scores


@triton.jit
def _logits(scores: tl.tensor, cols: tl.tensor, nodes: tl.tensor) -> tl.tensor:
    # Unlike tl.maximum, this ReLU keeps a NaN. Padding drops out after it.
    return tl.where(cols[None, :] < nodes, tl.where(scores < 0, 0.0, scores), float("-inf"))


@triton.jit(do_not_specialize=["row_count", "depth"])
def adjacency_kernel(
    receivers: tl.tensor,
    senders: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    nodes: tl.tensor,
    out_width: tl.tensor,  # the columns from `nodes` to this get zeros
    depth: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row_indices = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tl.minimum(row_indices, row_count - 1)  # rows past the end store nothing
    receivers += rows * depth
    row_starts = rows[:, None] * nodes
    wait_for_previous_kernel(USE_PDL)

    largest = tl.full((BLOCK_M,), 0.0, tl.float32)
    total = tl.full((BLOCK_M,), 0.0, tl.float32)
    weighted_grad = tl.full((BLOCK_M,), 0.0, tl.float32)
    for start in range(0, nodes, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        logits = _logits(_scores(receivers, senders, cols, nodes, depth, BLOCK_M), cols, nodes)
        new_largest = tl.maximum(largest, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_largest[:, None]), tl.exp(largest - new_largest)
        largest, total = new_largest, total * decay + tl.sum(weights, 1)
        if grad is not None:
            grads = tl.load(
                grad + row_starts + cols[None, :], mask=cols[None, :] < nodes, other=0.0
            )
            weighted_grad = weighted_grad * decay + tl.sum(weights * grads, 1)

    for start in range(0, nodes, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        scores = _scores(receivers, senders, cols, nodes, depth, BLOCK_M)
        result = tl.exp(_logits(scores, cols, nodes) - largest[:, None]) / total[:, None]
        inside = (row_indices[:, None] < row_count) & (cols[None, :] < nodes)
        if grad is not None:
            grads = tl.load(grad + row_starts + cols[None, :], mask=inside, other=0.0)
            result = tl.where(scores <= 0, 0.0, result * (grads - (weighted_grad / total)[:, None]))
        offsets = row_indices[:, None] * out_width + cols[None, :]
        out_mask = (row_indices[:, None] < row_count) & (cols[None, :] < out_width)
        store_values(out, offsets, tl.where(inside, result, 0.0), out_mask)


def make_adjacency_launch(
    receivers: Tensor, senders: Tensor, grad: Tensor | None, out: Tensor
) -> Launch:
    arguments = (
        receivers,
        senders,
        grad,
        out,
        len(out),
        senders.shape[1],
        out.shape[1],
        len(senders),
    )
    constants = {"BLOCK_M": BLOCK_M, "BLOCK_N": BLOCK_N, "num_warps": 4, "num_stages": 1}
    return Launch(adjacency_kernel, (-(-len(out) // BLOCK_M),), arguments, constants)
