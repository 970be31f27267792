"""Builds the launches of one pass of graph attention over a mask."""

import torch
import triton
import triton.language as tl

from ..attention import Attention
from ..planes import round_up
from .attention_edge import OPTIONS, common_arguments, sweeps
from .attention_mask import WORD_BITS, attention_mask_kernel, pack_mask_kernel
from .launch import Launch

BLOCK_N = WORD_BITS.value


def choose_mask_tile(block_c: int) -> tuple[int, int, int]:
    """Return the rows of a program, its warps and its pipeline stages.

    Within one warp, all MMAs share a layout, so the weights never pass through shared memory.
    """
    return 16, max(block_c // 32, 1), 1


def make_mask_launches(problem: Attention, precision: str, dot_precision: str) -> list[Launch]:
    graph_count, node_count, head_count, channel_count = problem.fields.values.shape
    mask, padded_count = problem.topology.mask, round_up(node_count, BLOCK_N)
    assert mask is not None
    word_count = padded_count // BLOCK_N
    words = mask.new_empty(2, len(mask), word_count, padded_count, dtype=torch.int32)
    grid: tuple[int, ...] = (len(mask) * word_count**2,)
    launches = [
        Launch(pack_mask_kernel, grid, (mask, words, node_count, len(mask)), {"num_warps": 2})
    ]

    block_c = min(max(16, triton.next_power_of_2(channel_count)), 64)
    block_m, warp_count, stage_count = choose_mask_tile(block_c)
    max_node_stride = max(field.stride(1) for field in problem.fields if field is not None)
    constants = {
        "PER_GRAPH": len(mask) > 1,
        "HAS_NEGATIVE_SLOPE": problem.slope < 0,
        "OFFSET_TYPE": tl.int64 if max_node_stride >= 2**24 else tl.int32,
        "CHANNELS": channel_count,
        "BLOCK_M": block_m,
        "BLOCK_C": block_c,
        "PRECISION": precision,
        "DOT_PRECISION": dot_precision,
        "num_warps": warp_count,
        "num_stages": stage_count,
        **OPTIONS,
    }
    shared_arguments = common_arguments(problem, statistic_count=4 * padded_count)
    program_count = graph_count * head_count * -(-node_count // block_m)
    for sweep in sweeps(problem):
        grid = program_count, 1 if sweep == "receivers" else -(-channel_count // block_c)
        arguments = (*shared_arguments, words[int(sweep == "senders")])
        launches.append(
            Launch(attention_mask_kernel, grid, arguments, {"SWEEP": sweep, **constants})
        )
    return launches
