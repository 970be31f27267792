"""The copy kernel: fills, copies and scaled additions, between any strides and formats."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..layout import copy_axes
from ..planes import GROUP_SIZE
from .launch import Launch, wait_for_previous_kernel
from .planes import load_values, store_values

TILE_ELEMENT_COUNT = 2048


@triton.jit
def _locate_copy_tile(
    pointer: tl.tensor, strides: tl.tuple, indices: tl.tuple, rows: tl.tensor, columns: tl.tensor
) -> tl.tuple:
    for axis in tl.static_range(4):
        pointer += indices[axis] * strides[axis]
    return pointer, rows[:, None] * strides[4] + columns[None, :] * strides[5]


@triton.jit(do_not_specialize=["size1", "size2", "size3"])
def copy_kernel(
    destination: tl.tensor,
    destination_strides: tl.tuple,  # of six axes, like the sizes
    source: tl.tensor,  # or None, to fill with `scale`
    source_strides: tl.tuple,
    size1: tl.tensor,
    size2: tl.tensor,
    size3: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    scale: tl.tensor,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    n_tile_count = (tl.cast(column_count, tl.int64) + BLOCK_N - 1) // BLOCK_N
    m_tile_count = (tl.cast(row_count, tl.int64) + BLOCK_M - 1) // BLOCK_M
    index = tl.program_id(0)
    columns = (index % n_tile_count.to(tl.int32)).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    index //= n_tile_count.to(tl.int32)
    rows = (index % m_tile_count.to(tl.int32)).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    index //= m_tile_count.to(tl.int32)
    indices = (
        (index // size3 // size2 // size1).to(tl.int64),
        (index // size3 // size2 % size1).to(tl.int64),
        (index // size3 % size2).to(tl.int64),
        (index % size3).to(tl.int64),
    )
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    origin, offsets = _locate_copy_tile(destination, destination_strides, indices, rows, columns)
    wait_for_previous_kernel(USE_PDL)
    if source is None:
        values = tl.full((BLOCK_M, BLOCK_N), scale, tl.float32)
    else:
        source, source_offsets = _locate_copy_tile(source, source_strides, indices, rows, columns)
        values = load_values(source, source_offsets, mask)
        if ACCUMULATE:
            values = load_values(origin, offsets, mask) + scale * values
    store_values(origin, offsets, values, mask)


def make_copy_launch(
    destination: Tensor, source: Tensor | None, scale: float, accumulate: bool
) -> Launch:
    """As `Kernels.copy`, for a `destination` that is not empty."""
    geometry = None if source is None else (source.shape, source.stride())
    axes = copy_axes(destination.shape, destination.stride(), geometry)
    # The stride of an axis of size 1 is arbitrary, and 0 does not prevent vectorized accesses.
    sizes, strides, source_strides = zip(
        *(axis if axis[0] > 1 else (1, 0, 0) for axis in axes), strict=True
    )
    is_transposed = source_strides[4] == 1 and source_strides[5] != 1
    block_n = TILE_ELEMENT_COUNT
    if sizes[4] > 1 and (is_transposed or sizes[5] <= TILE_ELEMENT_COUNT // 2):
        block_n = 64 if sizes[5] > GROUP_SIZE else GROUP_SIZE
    return make_tiled_copy_launch(
        (destination, strides), (source, source_strides), sizes, scale, accumulate, block_n
    )


def make_tiled_copy_launch(
    destination: tuple[Tensor, tuple[int, ...]],
    source: tuple[Tensor | None, tuple[int, ...]],
    sizes: tuple[int, ...],
    scale: float,
    accumulate: bool,
    block_n: int,
) -> Launch:
    block_m = TILE_ELEMENT_COUNT // block_n
    grid = (math.prod(sizes[:4]) * -(-sizes[4] // block_m) * -(-sizes[5] // block_n),)
    arguments = (*destination, *source, *sizes[1:], float(scale))
    constants = {"ACCUMULATE": accumulate, "BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": 4}
    return Launch(copy_kernel, grid, arguments, constants)
