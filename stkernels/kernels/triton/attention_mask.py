"""Graph attention over a bit-packed mask. A program owns a tile of one head's nodes, and iterates
over the other nodes in blocks of 32, one word of the mask.

The backward pass runs once by receivers and once by senders, so it needs no atomics. Sums are
accumulated as tiles, and reduced across lanes only after the loop.
"""

import triton
import triton.language as tl

from .attention_edge import (
    RUNTIME_SIZES,
    finish_receiver,
    inverse_of,
    is_kept,
    leaky_relu,
    locate,
    stream_key,
)
from .epilogues import exp
from .launch import wait_for_previous_kernel
from .planes import dot_converted_planes, dot_float32, split_planes

WORD_BITS = tl.constexpr(32)


@triton.jit(do_not_specialize=["node_count", "mask_count"])
def pack_mask_kernel(
    mask: tl.tensor,  # [mask_count, N, N]
    words: tl.tensor,  # [2, mask_count, W, 32 W]: of the mask, then of its transpose
    node_count: tl.tensor,
    mask_count: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """Bit j of words[0, g, w, i] is mask[g, i, 32 w + j]."""
    word_count, bits = tl.cdiv(node_count, WORD_BITS), tl.arange(0, WORD_BITS)
    column_word = (tl.program_id(0) % word_count).to(tl.int64)
    row_word = (tl.program_id(0) // word_count % word_count).to(tl.int64)
    graph = (tl.program_id(0) // word_count // word_count).to(tl.int64)
    rows, columns = row_word * WORD_BITS + bits, column_word * WORD_BITS + bits
    mask += (graph * node_count + rows[:, None]) * node_count + columns[None, :]
    wait_for_previous_kernel(USE_PDL)
    edges = tl.load(mask, (rows < node_count)[:, None] & (columns < node_count)[None, :], other=0)
    edges, row_length = (edges != 0).to(tl.int32), word_count * WORD_BITS
    offsets = (graph * word_count + column_word) * row_length + rows
    tl.store(words + offsets, tl.sum(edges << bits[None, :], 1))
    offsets = ((mask_count + graph) * word_count + row_word) * row_length + columns
    tl.store(words + offsets, tl.sum(edges << bits[:, None], 0))


@triton.jit
def _load_edges(words: tl.tensor, start: tl.tensor, padded_count: tl.tensor) -> tl.tensor:
    word = tl.load(words + tl.cast(start // WORD_BITS, tl.int64) * padded_count)
    return (word[:, None] & (1 << tl.arange(0, WORD_BITS))[None, :]) != 0


@triton.jit
def _load_scores(
    field: tl.tuple, head: tl.tuple, start: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    stream, head_count, node_count, zero = head
    nodes = tl.arange(0, SIZE)
    pointers = locate(field, stream, head_count, start) + (nodes + zero) * field[2]
    return tl.load(pointers, mask=nodes < node_count - start, other=0.0)


@triton.jit
def _locate_rows(
    field: tl.tuple, head: tl.tuple, start: tl.tensor, channels: tl.tuple, SIZE: tl.constexpr
) -> tl.tuple:
    """`channels` is (indices, mask). Return the pointers and the mask of a tile."""
    stream, head_count, node_count, zero = head
    nodes = tl.arange(0, SIZE)[:, None]
    offsets = (nodes + zero) * field[2] + channels[0][None, :]
    mask = (nodes < node_count - start) & channels[1][None, :]
    return locate(field, stream, head_count, start) + offsets, mask


@triton.jit
def _load_rows(
    field: tl.tuple, head: tl.tuple, start: tl.tensor, channels: tl.tuple, SIZE: tl.constexpr
) -> tl.tensor:
    pointers, mask = _locate_rows(field, head, start, channels, SIZE)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _make_mma_zeros(BLOCK_M: tl.constexpr) -> tl.tensor:
    """Return [BLOCK_M] zeros. Triton gives whatever depends on them the layout of an MMA result.

    It would otherwise compute the weights in a second layout, or move them through shared memory.
    """
    lhs = tl.full((BLOCK_M, 16), 0.0, tl.float32).to(tl.bfloat16)
    return tl.sum(tl.dot(lhs, tl.full((16, WORD_BITS), 0.0, tl.float32).to(tl.bfloat16)), 1)


@triton.jit
def _aggregate(
    weights: tl.tensor,
    rows: tl.tensor,
    accumulator: tl.tensor,
    PRECISION: tl.constexpr,
    KEEPS_NAN: tl.constexpr,
) -> tl.tensor:
    """The forward pass needs no KEEPS_NAN, because a NaN weight also reaches its row sum."""
    if PRECISION == "bf16" or PRECISION == "bf16x2":
        PLANE_COUNT: tl.constexpr = 1 if PRECISION == "bf16" else 2
        lhs, rhs = split_planes(weights, PLANE_COUNT, KEEPS_NAN), split_planes(rows, PLANE_COUNT)
        accumulator = dot_converted_planes(lhs, rhs, accumulator, PLANE_COUNT)
    else:
        accumulator = dot_float32(weights, rows, accumulator, PRECISION)
    return accumulator


@triton.jit
def _compute_dots(
    own: tl.tuple,  # (field, first node, its first block of channels)
    other: tl.tuple,
    head: tl.tuple,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Return grad · values for each pair. Both passes get the same bits, so that the gradients of
    a saturated softmax cancel exactly. They are subtracted, so two planes would be too coarse."""
    BLOCK_M: tl.constexpr = own[2].shape[0]
    BLOCK_C: tl.constexpr = own[2].shape[1]
    dots = tl.full((BLOCK_M, WORD_BITS), 0.0, tl.float32)
    if CHANNELS <= BLOCK_C:
        dots = dot_float32(own[2], tl.trans(other[2]), dots, PRECISION, IS_TRANSPOSED)
    else:
        for start in range(0, CHANNELS, BLOCK_C):
            indices = start + tl.arange(0, BLOCK_C)
            lhs = _load_rows(own[0], head, own[1], (indices, indices < CHANNELS), BLOCK_M)
            rhs = _load_rows(other[0], head, other[1], (indices, indices < CHANNELS), WORD_BITS)
            dots = dot_float32(lhs, tl.trans(rhs), dots, PRECISION, IS_TRANSPOSED)
    return dots


@triton.jit
def _compute_row_max(
    receivers: tl.tensor,
    sender_scores: tl.tuple,
    head: tl.tuple,
    words: tl.tensor,
    padded_count: tl.tensor,
    slope: tl.tensor,
    HAS_NEGATIVE_SLOPE: tl.constexpr,
) -> tl.tensor:
    """LeakyReLU is monotonic or convex, so a row's maximum is at an extreme sender score."""
    max_score = tl.full((receivers.shape[0], WORD_BITS), float("-inf"), tl.float32)
    max_score += _make_mma_zeros(receivers.shape[0])[:, None]
    min_score = -max_score
    for start in range(0, head[2], WORD_BITS):
        edges = _load_edges(words, start, padded_count)
        senders = _load_scores(sender_scores, head, start, WORD_BITS)[None, :]
        max_score = tl.where(edges, tl.maximum(max_score, senders), max_score)
        if HAS_NEGATIVE_SLOPE:
            min_score = tl.where(edges, tl.minimum(min_score, senders), min_score)
    row_max = leaky_relu(receivers + tl.max(max_score, 1), slope)
    if HAS_NEGATIVE_SLOPE:
        row_max = tl.maximum(row_max, leaky_relu(receivers + tl.min(min_score, 1), slope))
    return row_max


@triton.jit(do_not_specialize=[*RUNTIME_SIZES, "nodes"])
def attention_mask_kernel(
    values: tl.tuple,
    receiver_scores: tl.tuple,
    sender_scores: tl.tuple,
    out: tl.tuple,
    bias: tl.tuple,
    grad: tl.tuple,
    grad_values: tl.tuple,
    grad_receiver: tl.tuple,
    grad_sender: tl.tuple,
    statistics: tl.tensor,  # [streams, 4, 32 W]: row maximum, 1 / row sum, Σ p · dot, score
    seed: tl.tensor,
    streams: tl.tensor,  # graphs · heads
    nodes: tl.tensor,
    heads: tl.tensor,
    slope: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    words: tl.tensor,  # [masks, W, 32 W], with the program's own nodes on the last axis
    SWEEP: tl.constexpr,
    PER_GRAPH: tl.constexpr,
    HAS_NEGATIVE_SLOPE: tl.constexpr,
    OFFSET_TYPE: tl.constexpr,  # within a tile
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,  # the channels that a program writes
    PRECISION: tl.constexpr,  # of the weighted sums
    DOT_PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    tile_count, word_count = tl.cdiv(nodes, BLOCK_M), tl.cdiv(nodes, WORD_BITS)
    padded_count = word_count * WORD_BITS
    stream = (tl.program_id(0) // tile_count).to(tl.int64)
    first = tl.program_id(0) % tile_count * BLOCK_M
    own = first + tl.arange(0, BLOCK_M)
    channel_indices = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    channels = channel_indices, channel_indices < CHANNELS
    head = stream, heads, nodes, tl.full((), 0, OFFSET_TYPE)
    if PER_GRAPH:
        words += stream // heads * word_count * padded_count
    words += tl.minimum(own, padded_count - 1)  # rows past the end store nothing
    if statistics is not None:
        statistics += stream * 4 * padded_count
    wait_for_previous_kernel(USE_PDL)
    key = stream_key(seed, stream)
    zeros = tl.full((BLOCK_M, WORD_BITS), 0.0, tl.float32)
    accumulator = tl.full((BLOCK_M, BLOCK_C), 0.0, tl.float32)

    if SWEEP == "senders":
        senders = _load_scores(sender_scores, head, first, BLOCK_M) + _make_mma_zeros(BLOCK_M)
        senders, grad_scores = senders[:, None], zeros
        own_rows = _load_rows(values, head, first, channels, BLOCK_M)
        for start in range(0, nodes, WORD_BITS):
            others = start + tl.arange(0, WORD_BITS)
            row_max = tl.load(statistics + others)[None, :]
            inverse_sum = tl.load(statistics + padded_count + others)[None, :]
            mean_dot = tl.load(statistics + 2 * padded_count + others)[None, :]
            scores = tl.load(statistics + 3 * padded_count + others)[None, :] + senders
            edges = _load_edges(words, start, padded_count)
            weights = exp(leaky_relu(scores, slope) - row_max) * inverse_sum
            rows = _load_rows(grad, head, start, channels, WORD_BITS)
            operands = (values, first, own_rows), (grad, start, rows)
            dots = _compute_dots(operands[0], operands[1], head, CHANNELS, DOT_PRECISION, True)
            kept = edges
            if seed is not None:
                kept &= is_kept(key, others[None, :], own[:, None], 0, nodes, drop_below)
                dots = tl.where(kept, dots, 0.0)
            factors = tl.where(scores > 0, weights, weights * slope)
            grad_scores = tl.where(
                edges, tl.fma(factors, dots - mean_dot, grad_scores), grad_scores
            )
            accumulator = _aggregate(
                tl.where(kept, weights, 0.0), rows, accumulator, PRECISION, True
            )
        pointers, mask = _locate_rows(grad_values, head, first, channels, BLOCK_M)
        tl.store(pointers, accumulator * keep_scale, mask=mask)
        pointers, mask = locate(grad_sender, stream, heads, own), own < nodes
        tl.store(pointers, tl.sum(grad_scores, 1) * keep_scale, mask & (tl.program_id(1) == 0))
    else:
        receivers = _load_scores(receiver_scores, head, first, BLOCK_M) + _make_mma_zeros(BLOCK_M)
        row_max = _compute_row_max(
            receivers, sender_scores, head, words, padded_count, slope, HAS_NEGATIVE_SLOPE
        )
        if SWEEP == "receivers":
            own_rows = _load_rows(grad, head, first, channels, BLOCK_M)
        # Sums of the weights and of weight · dot, on each side of LeakyReLU's kink.
        above, below, dots_above, dots_below = zeros, zeros, zeros, zeros
        for start in range(0, nodes, WORD_BITS):
            scores = (
                receivers[:, None] + _load_scores(sender_scores, head, start, WORD_BITS)[None, :]
            )
            edges = _load_edges(words, start, padded_count)
            weights = tl.where(edges, exp(leaky_relu(scores, slope) - row_max[:, None]), 0.0)
            rows = _load_rows(values, head, start, channels, WORD_BITS)
            kept = edges
            if seed is not None:
                others = start + tl.arange(0, WORD_BITS)
                kept &= is_kept(key, own[:, None], others[None, :], 0, nodes, drop_below)
            if SWEEP == "forward":
                above += weights
                if seed is not None:
                    weights = tl.where(kept, weights, 0.0)
                accumulator = _aggregate(weights, rows, accumulator, PRECISION, False)
            else:
                operands = (grad, first, own_rows), (values, start, rows)
                dots = _compute_dots(operands[0], operands[1], head, CHANNELS, DOT_PRECISION, False)
                dots, weights_above = tl.where(kept, dots, 0.0), tl.where(scores > 0, weights, 0.0)
                weights_below = weights - weights_above
                above, below = above + weights_above, below + weights_below
                dots_above = tl.fma(weights_above, dots, dots_above)
                dots_below = tl.fma(weights_below, dots, dots_below)

        if SWEEP == "receivers":
            sums = tl.sum(above, 1), tl.sum(below, 1), tl.sum(dots_above, 1), tl.sum(dots_below, 1)
            gradient, inverse_sum, mean_dot = finish_receiver(sums, (1.0 - slope) * keep_scale)
            tl.store(locate(grad_receiver, stream, heads, own), gradient, mask=own < nodes)
            row_statistics = row_max, inverse_sum, mean_dot, receivers
            for index in tl.static_range(4):
                pointers = statistics + index * padded_count + own
                tl.store(pointers, row_statistics[index], mask=own < padded_count)
        else:
            # In the MMA, 0 · NaN carries a NaN to nodes that are not its neighbors.
            if tl.max(tl.where(accumulator == accumulator, 0, 1)) > 0:
                accumulator = tl.full((BLOCK_M, BLOCK_C), 0.0, tl.float32)
                for sender in range(nodes):
                    score = receivers + _load_scores(sender_scores, head, sender, 1)
                    weight = exp(leaky_relu(score, slope) - row_max)
                    if seed is not None:
                        weight *= is_kept(key, own, tl.cast(sender, tl.int32), 0, nodes, drop_below)
                    word = tl.load(words + tl.cast(sender // WORD_BITS, tl.int64) * padded_count)
                    product = weight[:, None] * _load_rows(values, head, sender, channels, 1)
                    is_edge = (word >> (sender & 31)) & 1
                    accumulator += tl.where(is_edge[:, None] != 0, product, 0.0)
            accumulator *= (inverse_of(tl.sum(above, 1)) * keep_scale)[:, None]
            if bias is not None:
                accumulator += _load_rows(bias, head, first, channels, 1)
            pointers, mask = _locate_rows(out, head, first, channels, BLOCK_M)
            tl.store(pointers, accumulator, mask=mask)
