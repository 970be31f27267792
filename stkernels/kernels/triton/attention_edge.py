"""What the two attention kernels share. csrc/attention/edge.h explains the arithmetic."""

from typing import Any

import triton
import triton.language as tl

from ..attention import Attention

RUNTIME_SIZES = ["streams", "heads", "drop_below"]
# Fused into an FMA, a row's largest logit less itself would not be exactly 0. Dropout's hash wraps.
OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False}


@triton.jit
def locate(field: tl.tuple, stream: tl.tensor, heads: tl.tensor, node: tl.tensor) -> tl.tensor:
    """A field is (pointer, graph stride, node stride, head stride). `stream` has 64 bits."""
    start = field[0] + (stream // heads * field[1] + stream % heads * field[3])
    return start + tl.cast(node, tl.int64) * field[2]


@triton.jit
def leaky_relu(scores: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(scores > 0, scores, scores * slope)


@triton.jit
def inverse_of(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1.0 / total)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def stream_key(seed: tl.tensor, stream: tl.tensor) -> tl.tensor:
    key = stream.to(tl.uint32)
    if seed is not None:
        key = _scramble(_scramble(key) ^ tl.load(seed).to(tl.uint32))
    return key


@triton.jit
def is_kept(
    key: tl.tensor,
    receiver: tl.tensor,
    sender: tl.tensor,
    repeat: tl.tensor,
    nodes: tl.tensor,
    drop_below: tl.tensor,
) -> tl.tensor:
    stride = tl.cast(nodes | 1, tl.uint32)
    edge = (tl.cast(repeat, tl.uint32) * stride + receiver.to(tl.uint32)) * stride
    edge += sender.to(tl.uint32)
    return (_scramble(key ^ (edge * 0x61C88647)) >> 8).to(tl.int32) >= drop_below


@triton.jit
def finish_receiver(sums: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """Return a receiver's gradient, 1 / its row sum, and its Σ p · dot."""
    above, below, dots_above, dots_below = sums
    inverse_sum = inverse_of(above + below)
    gradient = (dots_above * below - dots_below * above) * inverse_sum * inverse_sum * factor
    return gradient, inverse_sum, (dots_above + dots_below) * inverse_sum


def sweeps(problem: Attention) -> tuple[str, ...]:
    return ("receivers", "senders") if problem.fields.out is None else ("forward",)


def common_arguments(problem: Attention, statistic_count: int) -> tuple[Any, ...]:
    """`statistic_count` is the number of row statistics for each graph and head."""
    graphs, nodes, heads, _ = problem.fields.values.shape
    dropout, row_statistics = problem.dropout, None
    if problem.fields.out is None:  # the receivers' pass writes them for the senders' pass
        row_statistics = problem.fields.values.new_empty(graphs * heads * statistic_count)
    return (
        *(None if f is None else (f, *f.stride()[:3]) for f in problem.fields),
        row_statistics,
        dropout.seed if dropout.drop_below else None,
        graphs * heads,
        nodes,
        heads,
        problem.slope,
        dropout.drop_below,
        dropout.keep_scale,
    )
