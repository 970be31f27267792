"""Launches a pass over a pyramid level as one float32 kernel, which takes any hidden size."""

from typing import NamedTuple

import triton
from torch import Tensor

from ..pyramid import SEGMENT, Level
from .architecture import Architecture
from .launch import Launch
from .pyramid_backward import pyramid_backward_kernel
from .pyramid_forward import pyramid_forward_kernel

MAX_PARTIAL_FLOATS = 1 << 26


class LevelTiling(NamedTuple):
    rows: int  # sequences in a tile
    programs: int


def choose_level_tiling(level: Level, architecture: Architecture) -> LevelTiling:
    """By shape alone. Many short tiles hide their waits best, unless the state is narrow."""
    multiprocessor_count = architecture.multiprocessor_count
    is_tall = (
        level.last is None and level.hidden <= 32 and len(level.x) >= 32 * multiprocessor_count
    )
    rows = 32 if is_tall else 16
    tiles = -(-len(level.x) // rows)
    if level.last is not None:
        return LevelTiling(rows, tiles)
    # Each program has its own tape and its own sums, and takes an equal number of tiles.
    most = max(1, min(4 * multiprocessor_count, MAX_PARTIAL_FLOATS // level.weight_count))
    return LevelTiling(rows, -(-tiles // -(-tiles // most)))


def _block(width: int, most: int) -> int:
    return min(max(16, triton.next_power_of_2(width)), most)


def level_launch(level: Level, tiling: LevelTiling, precision: str) -> tuple[Launch, Tensor | None]:
    """Also returns the partial sums that a backward launch will fill."""
    x, (sequences, steps, channels), hidden = level.x, level.x.shape, level.hidden
    slots = 2 if level.last is not None else 5 * SEGMENT + 2
    workspace = x.new_empty(tiling.programs, tiling.rows, slots, hidden)
    weights = tuple(weight for weight in level.weights if weight is not None)
    partials = None
    tensors: list[Tensor | None]
    if level.last is not None:
        kernel, tensors = pyramid_forward_kernel, [level.last]
    else:
        partials = x.new_zeros(tiling.programs, level.weight_count)
        kernel = pyramid_backward_kernel
        tensors = [level.grad_last, level.grad_next, level.grad_x, partials]
    arguments = (x, weights, level.next, level.checkpoints, *tensors, workspace)
    sizes = (*x.stride()[:2], level.last_stride, sequences, steps, *level.windows, level.stride)
    # With inputs in blocks of 64 as well, the loop over steps would spill registers.
    block_c, block_h = _block(channels, 32), _block(hidden, 64)
    constants = {
        "C": channels,
        "H": hidden,
        "SEGMENT": SEGMENT,
        "ROWS": tiling.rows,
        "BLOCK_C": block_c,
        "BLOCK_H": block_h,
        "PRECISION": precision,
        "num_warps": 4,
        "num_stages": 1,  # a pipeline would read the tape ahead of the barriers
    }
    return Launch(kernel, (tiling.programs,), arguments + sizes, constants), partials
