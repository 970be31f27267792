"""Builds the launches of the GRU kernels for one pass over a pyramid level."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..planes import ONE_PLANE
from ..pyramid import SEGMENT, Level
from .architecture import Architecture
from .gru import gru_backward_kernel, gru_forward_kernel
from .launch import Launch

LAYOUT_CONVERSION_BYTES = 24 << 10  # shared memory that the kernels need besides the weights


def can_hold_weights(
    hidden_size: int, plane_dtype: torch.dtype, architecture: Architecture
) -> bool:
    """Return whether the recurrent weights fit in shared memory, as planes."""
    weight_bytes = 3 * triton.next_power_of_2(hidden_size) ** 2 * plane_dtype.itemsize
    fits = weight_bytes + LAYOUT_CONVERSION_BYTES <= architecture.max_shared_bytes
    return fits and plane_dtype is not torch.float32


class GruTiling(NamedTuple):
    block_s: int
    warp_count: int
    steps_per_program: int  # of the recomputation


def choose_gru_tiling(level: Level, architecture: Architecture) -> GruTiling:
    (sequence_count, step_count, _), block_s = level.x.shape, 16
    # Checkpoints let the recomputation run several segments of a sequence in parallel.
    tile_count = -(-sequence_count // block_s)
    programs_per_tile = -(-4 * architecture.multiprocessor_count // tile_count)
    steps_per_program = -(-step_count // (SEGMENT * programs_per_tile)) * SEGMENT
    return GruTiling(block_s, max(triton.next_power_of_2(level.hidden) // 16, 1), steps_per_program)


def _get_constants(level: Level, gates: Tensor, tiling: GruTiling) -> dict[str, Any]:
    return {
        "H": level.hidden,
        "PADDED_H": gates.shape[3],
        "PLANE_COUNT": 1 if gates.dtype is ONE_PLANE else 2,
        "BLOCK_S": tiling.block_s,
        "BLOCK_H": triton.next_power_of_2(gates.shape[3]),
        "num_warps": tiling.warp_count,
        "num_stages": 1,
    }


def make_forward_launch(
    level: Level, gates: Tensor, states: Tensor | None, tiling: GruTiling
) -> Launch:
    """With `states`, it recomputes the gates for a backward pass."""
    (step_count, sequence_count), weights = gates.shape[:2], level.weights
    steps_per_program = step_count if states is None else tiling.steps_per_program
    arguments = (
        *(gates, weights.state, weights.input_bias, weights.state_bias),
        *(level.checkpoints, 0 if level.checkpoints is None else level.checkpoints.stride(0)),
        *(level.last, 0 if level.last is None else level.last_stride),
        *(states, sequence_count, step_count, steps_per_program),
    )
    grid = (-(-sequence_count // tiling.block_s) * -(-step_count // steps_per_program),)
    constants = _get_constants(level, gates, tiling) | {"SEGMENT": SEGMENT}
    return Launch(gru_forward_kernel, grid, arguments, constants)


def make_backward_launch(
    level: Level, gates: Tensor, states: Tensor, grad_biases: Tensor, tiling: GruTiling
) -> Launch:
    """`grad_biases` is [tiles, 6H]."""
    arguments = (
        *(gates, states, level.weights.state, level.grad_last, level.last_stride),
        *(grad_biases, gates.shape[1], gates.shape[0]),
    )
    constants = _get_constants(level, gates, tiling)
    return Launch(gru_backward_kernel, (len(grad_biases),), arguments, constants)
