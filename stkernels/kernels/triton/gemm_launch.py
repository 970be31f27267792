"""Chooses the GEMM kernel's tiling for a contraction, and builds its launches."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..epilogues import GPU_NAMES
from ..layout import Contraction, Layout
from ..planes import ONE_PLANE, TWO_PLANES, round_up
from .architecture import Architecture
from .gemm import gemm_kernel
from .launch import Launch

# With two planes, this K is 96 MMAs, each of which truncates the sum.
MAX_UNPROMOTED_K = 512
MIN_K_PER_SPLIT = 256


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warp_count: int
    stage_count: int
    split_count: int = 1
    precision: str = "tf32x3"
    loops: str = "separate"
    promotes: bool = False
    has_wide_offsets: bool = False
    max_registers: int | None = None

    def count_tiles(self, layout: Layout) -> int:
        (outer_m, m), (outer_n, n) = layout.rows, layout.cols
        return layout.groups * outer_m * outer_n * -(-m // self.block_m) * -(-n // self.block_n)


def _fit_block(size: int, max_block: int) -> int:
    return min(max(16, triton.next_power_of_2(size)), max_block)


def _choose_loops(layout: Layout, operand_dtypes: tuple[torch.dtype, ...]) -> str:
    (outer_k, inner_k), strides = layout.depths[0], layout.strides
    has_two_terms = len(layout.depths) == 2
    if 0 < inner_k < 16 and (outer_k > 1 or has_two_terms):
        return "flat"
    if not has_two_terms or inner_k != layout.depths[1][1]:
        return "separate"
    has_equal_tiles = outer_k > 0 and all(strides[i][2::2] == strides[i + 2][2::2] for i in (0, 1))
    return "chained" if has_equal_tiles and operand_dtypes[:2] == operand_dtypes[2:] else "separate"


def _choose_converting_tile(layout: Layout, architecture: Architecture) -> Tiling:
    """For a main loop that converts a float32 operand."""
    m, n, k = layout.rows[1], layout.cols[1], max(inner for _, inner in layout.depths)
    # From 64 rows Triton uses wgmma on Hopper. That reads rhs from shared memory, where each
    # converted block must then be stored again, which is a fifth slower than mma.sync.
    block_n = _fit_block(n, 64 if 128 < n <= 192 else 128)
    tiling = Tiling(_fit_block(m, 32), block_n, _fit_block(k, 32), 4 if block_n > 32 else 2, 3)
    max_split_count = max(sum(map(math.prod, layout.depths)) // MIN_K_PER_SPLIT, 1)
    if tiling.count_tiles(layout) * max_split_count < architecture.multiprocessor_count:
        # Latency-bound, so it takes more programs and fewer iterations.
        return Tiling(16, min(block_n, 32), 64 if k > 64 else tiling.block_k, 2, 3)
    return tiling


def _choose_planes_tile(layout: Layout, plane_count: int, architecture: Architecture) -> Tiling:
    m, n, k = layout.rows[1], layout.cols[1], layout.depths[-1][1]
    tiling = Tiling(_fit_block(m, 64), _fit_block(n, 64), _fit_block(k, 64 // plane_count), 4, 3)
    if plane_count == 1 and architecture.capability < 90:
        return tiling._replace(max_registers=168)  # ptxas would stop at 128, and spill
    return tiling


@lru_cache(maxsize=4096)
def choose_tiling(
    layout: Layout,
    operand_dtypes: tuple[torch.dtype, ...],
    precision: str,
    architecture: Architecture,
) -> Tiling:
    """Choose by shape and architecture alone, so that results never depend on timing.

    `operand_dtypes` has each term's lhs and rhs. `precision` applies if all are float32.
    """
    total_k = sum(map(math.prod, layout.depths))
    loops = _choose_loops(layout, operand_dtypes)
    if TWO_PLANES in operand_dtypes:
        precision = "bf16x2"
    elif ONE_PLANE in operand_dtypes:
        precision = "bf16"
    elif min(layout.rows[1], layout.cols[1], max(inner for _, inner in layout.depths)) <= 16:
        precision = "tf32x3"  # memory-bound, so rounding would cost accuracy and gain no time

    pipelined_dtypes = operand_dtypes[2 * (loops == "flat") :]
    if pipelined_dtypes and torch.float32 not in pipelined_dtypes:
        tiling = _choose_planes_tile(layout, 1 + (precision == "bf16x2"), architecture)
    else:
        tiling = _choose_converting_tile(layout, architecture)
    # A small result with a large K, such as the adjacency's gradient, needs split-K to fill a GPU.
    program_count = 6 * architecture.multiprocessor_count
    split_count = min(program_count // tiling.count_tiles(layout), total_k // MIN_K_PER_SPLIT)
    if tiling.count_tiles(layout) >= 2 * architecture.multiprocessor_count:
        split_count = 1
    split_count = max(split_count, 1)
    if split_count > 1 and loops == "chained":
        loops = "separate"
    return tiling._replace(
        split_count=split_count,
        precision=precision,
        loops=loops,
        promotes=precision == "bf16x2" and total_k > MAX_UNPROMOTED_K * split_count,
        has_wide_offsets=max(max(strides[2::2]) for strides in layout.strides) >= 2**22,
    )


def make_gemm_launches(problem: Contraction, tiling: Tiling) -> list[Launch]:
    layout, term_count = problem.layout, len(problem.layout.depths)
    strided = list(zip(problem.tensors, layout.strides, strict=True))
    terms = tuple(
        (*strided[2 * index], *strided[2 * index + 1], layout.depths[index][1])
        for index in range(term_count)
    )
    operands = strided[2 * term_count :]
    addend = operands.pop(0) if problem.has_addend else None
    lhs_padding = ""
    if problem.is_lhs_padded:
        lhs_padding = {(True, False): "m", (False, True): "k"}.get(
            (layout.strides[0][2] == 1, layout.strides[0][4] == 1), ""
        )

    def make_launch(stage: str, tiling: Tiling, partials: tuple | None) -> Launch:
        # A stage gets only the arguments and constants that it uses, so that it compiles once.
        has_loop, has_epilogue = stage != "reduce", stage != "split_k"
        splits_epilogue = tiling.block_n >= 64 and len(operands) > 2
        arguments = (
            terms if has_loop else None,
            tuple(operands) if has_epilogue else None,
            addend if has_epilogue else None,
            partials,
            layout.rows[1],
            layout.cols[1],
            layout.rows[0],
            layout.cols[0],
            layout.depths[0][0],
            layout.depths[-1][0],
            tiling.split_count,
            float(problem.scale),
            float(problem.addend_scale),
        )
        constants = {
            "STAGE": stage,
            "LOOPS": tiling.loops,
            "EPILOGUE": GPU_NAMES[problem.epilogue] if has_epilogue else "",
            "HAS_ADDEND": problem.has_addend and has_epilogue,
            "LHS_PADDING": lhs_padding if has_loop else "",
            "PRECISION": tiling.precision,
            "PROMOTE": tiling.promotes,
            "SPLITS_EPILOGUE": splits_epilogue and has_epilogue,
            "OFFSET_TYPE": tl.int64 if tiling.has_wide_offsets else tl.int32,
            "BLOCK_M": tiling.block_m,
            "BLOCK_N": tiling.block_n,
            "BLOCK_K": tiling.block_k,
            "num_warps": tiling.warp_count,
            "num_stages": tiling.stage_count,
            "maxnreg": tiling.max_registers,
        }
        grid = tiling.count_tiles(layout), tiling.split_count if has_loop else 1
        return Launch(gemm_kernel, grid, arguments, constants)

    if tiling.split_count == 1:
        return [make_launch("single_pass", tiling, None)]
    shape = tiling.split_count, layout.groups, *layout.rows, layout.cols[0]
    buffer = operands[0][0].new_empty(*shape, round_up(layout.cols[1]), dtype=torch.float32)
    partials = buffer, buffer.stride()[1:], buffer.stride(0)
    # Small tiles, so that the reduction also fills the GPU.
    reduction = Tiling(8, 32, 16, 2, 1, tiling.split_count)._replace(
        has_wide_offsets=tiling.has_wide_offsets
    )
    return [make_launch("split_k", tiling, partials), make_launch("reduce", reduction, partials)]
