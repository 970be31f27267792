"""Graph attention over edge lists, for a build without nvcc. It follows csrc/attention/rows.h.

A program walks one node's edges for a block of (graph, head) lanes.
"""

import triton
import triton.language as tl

from ..attention import Attention
from .attention_edge import (
    OPTIONS,
    RUNTIME_SIZES,
    common_arguments,
    finish_receiver,
    inverse_of,
    is_kept,
    leaky_relu,
    locate,
    stream_key,
    sweeps,
)
from .launch import Launch

TILE_FLOATS = 128  # a warp's worth of 16-byte loads


@triton.jit
def _row(field: tl.tuple, lanes: tl.tuple, node: tl.tensor) -> tl.tensor:
    stream, heads, channels, inside = lanes
    return tl.load(locate(field, stream, heads, node)[:, None] + channels, mask=inside, other=0.0)


@triton.jit(do_not_specialize=[*RUNTIME_SIZES, "nodes", "edge_count"])
def attention_lists_kernel(
    values: tl.tuple,
    receiver_scores: tl.tuple,
    sender_scores: tl.tuple,
    out: tl.tuple,
    bias: tl.tuple,
    grad: tl.tuple,
    grad_values: tl.tuple,
    grad_receiver: tl.tuple,
    grad_sender: tl.tuple,
    scalars: tl.tensor,  # [nodes, streams, 3]
    seed: tl.tensor,
    streams: tl.tensor,  # graphs · heads
    nodes: tl.tensor,
    heads: tl.tensor,
    slope: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    spans: tl.tensor,
    neighbours: tl.tensor,
    edge_count: tl.tensor,
    SWEEP: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    node = (tl.program_id(0) % nodes).to(tl.int64)
    lane_indices = (tl.program_id(0) // nodes).to(tl.int64) * LANES + tl.arange(0, LANES)
    stream = tl.minimum(
        lane_indices, streams - 1
    )  # lanes past the end read the last, and store nothing
    channels = tl.arange(0, WIDTH)[None, :]
    inside = (lane_indices < streams)[:, None] & (channels < CHANNELS)
    lanes, key = (stream, heads, channels, inside), stream_key(seed, stream)
    if SWEEP == "senders":
        spans += 2 * nodes.to(tl.int64)
        neighbours += edge_count
    begin, end = tl.load(spans + 2 * node), tl.load(spans + 2 * node + 1)
    zeros = tl.full((LANES,), 0.0, tl.float32)
    total = tl.full((LANES, WIDTH), 0.0, tl.float32)
    previous, repeat = tl.cast(-1, tl.int32), tl.cast(0, tl.int32)

    if SWEEP == "senders":
        own, own_row = (
            tl.load(locate(sender_scores, stream, heads, node)),
            _row(values, lanes, node),
        )
        gradient = zeros
        for edge in range(begin, end):
            receiver = tl.load(neighbours + edge)
            of_row = scalars + (receiver.to(tl.int64) * streams + stream) * 3
            score = tl.load(locate(receiver_scores, stream, heads, receiver)) + own
            weight = tl.exp(leaky_relu(score, slope) - tl.load(of_row)) * tl.load(of_row + 1)
            row = _row(grad, lanes, receiver)
            if seed is not None:
                repeat, previous = tl.where(receiver == previous, repeat + 1, 0), receiver
                row *= is_kept(key, receiver, node, repeat, nodes, drop_below)[:, None]
            share = weight * (tl.sum(row * own_row, 1) - tl.load(of_row + 2))
            gradient += tl.where(score > 0, share, share * slope)
            total += weight[:, None] * row
        target = locate(grad_values, stream, heads, node)[:, None] + channels
        tl.store(target, total * keep_scale, mask=inside)
        tl.store(
            locate(grad_sender, stream, heads, node), gradient * keep_scale, lane_indices < streams
        )
    else:
        own, largest = tl.load(locate(receiver_scores, stream, heads, node)), zeros - float("inf")
        for edge in range(begin, end):
            sender = tl.load(neighbours + edge)
            logit = leaky_relu(own + tl.load(locate(sender_scores, stream, heads, sender)), slope)
            largest = tl.where(logit > largest, logit, largest)

        if SWEEP == "receivers":
            own_row = _row(grad, lanes, node)
        above, below, dots_above, dots_below = zeros, zeros, zeros, zeros
        for edge in range(begin, end):
            sender = tl.load(neighbours + edge)
            score = own + tl.load(locate(sender_scores, stream, heads, sender))
            weight, row = tl.exp(leaky_relu(score, slope) - largest), _row(values, lanes, sender)
            if seed is not None:
                repeat, previous = tl.where(sender == previous, repeat + 1, 0), sender
                row *= is_kept(key, node, sender, repeat, nodes, drop_below)[:, None]
            if SWEEP == "forward":
                above += weight
                total += weight[:, None] * row
            else:
                weighted = weight * tl.sum(own_row * row, 1)
                above += tl.where(score > 0, weight, 0.0)
                below += tl.where(score > 0, 0.0, weight)
                dots_above += tl.where(score > 0, weighted, 0.0)
                dots_below += tl.where(score > 0, 0.0, weighted)

        if SWEEP == "receivers":
            of_row = scalars + (node * streams + stream) * 3
            sums = above, below, dots_above, dots_below
            gradient, inverse_sum, mean_dot = finish_receiver(sums, (1.0 - slope) * keep_scale)
            tl.store(locate(grad_receiver, stream, heads, node), gradient, lane_indices < streams)
            tl.store(of_row, largest, lane_indices < streams)
            tl.store(of_row + 1, inverse_sum, lane_indices < streams)
            tl.store(of_row + 2, mean_dot, lane_indices < streams)
        else:
            total *= (inverse_of(above) * keep_scale)[:, None]
            if bias is not None:
                total += _row(bias, lanes, node)
            tl.store(locate(out, stream, heads, node)[:, None] + channels, total, mask=inside)


def lists_launches(problem: Attention) -> list[Launch]:
    graphs, nodes, heads, channels = problem.fields.values.shape
    _, spans, neighbours, _ = problem.topology
    assert neighbours is not None
    width = triton.next_power_of_2(channels)
    lanes = max(1, TILE_FLOATS // width)
    arguments = (*common_arguments(problem, 3 * nodes), spans, neighbours, neighbours.shape[1])
    constants = {"CHANNELS": channels, "WIDTH": width, "LANES": lanes}
    options = {"num_warps": min(max(1, width // 512), 8), "num_stages": 1, **OPTIONS}
    grid = (nodes * -(-graphs * heads // lanes),)
    return [
        Launch(attention_lists_kernel, grid, arguments, {"SWEEP": sweep, **constants, **options})
        for sweep in sweeps(problem)
    ]
