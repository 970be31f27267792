"""The GEMM kernel: one program accumulates one tile of a contraction, and runs its epilogue.

A term is (lhs, lhs strides, rhs, rhs strides, inner K), with the five strides of
kernels/layout.py. Each operand is float32 or planes. Planes are copied to shared memory and
multiplied as they are. float32 is converted in the main loop, which suits only an operand that is
small or read once.
"""

import triton
import triton.language as tl

from .epilogues import apply_epilogue, load_tile, store_tile
from .launch import wait_for_previous_kernel
from .planes import dot_converted_planes, dot_float32, dot_planes, load_planes


@triton.jit
def _ceil_div(size: tl.tensor, block: tl.constexpr) -> tl.tensor:
    return size // block + (size % block + block - 1) // block  # tl.cdiv overflows near 2³¹


@triton.jit
def _get_operand_origins(term: tl.tuple, tile: tl.tuple) -> tl.tuple:
    lhs, lhs_strides, rhs, rhs_strides, _ = term
    group, rows, columns, _mask = tile
    lhs += group * lhs_strides[0] + rows[0] * lhs_strides[1] + rows[1] * lhs_strides[2]
    rhs += group * rhs_strides[0] + columns[0] * rhs_strides[3] + columns[1] * rhs_strides[4]
    return lhs, rhs


@triton.jit
def _accumulate_block(
    accumulator: tl.tensor,
    lhs: tl.tuple,  # (origin, offsets, mask)
    rhs: tl.tuple,
    PRECISION: tl.constexpr,
    PROMOTE: tl.constexpr,
) -> tl.tensor:
    if (lhs[0].dtype.element_ty == tl.float32) and (rhs[0].dtype.element_ty == tl.float32):
        lhs_values = tl.load(lhs[0] + lhs[1], mask=lhs[2], other=0.0)
        rhs_values = tl.load(rhs[0] + rhs[1], mask=rhs[2], other=0.0)
        accumulator = dot_float32(lhs_values, rhs_values, accumulator, PRECISION)
    else:
        PLANE_COUNT: tl.constexpr = 1 if PRECISION == "bf16" else 2
        lhs_planes = load_planes(lhs[0], lhs[1], lhs[2], PLANE_COUNT)
        rhs_planes = load_planes(rhs[0], rhs[1], rhs[2], PLANE_COUNT)
        if lhs[0].dtype != rhs[0].dtype and PLANE_COUNT == 2:
            accumulator = dot_converted_planes(lhs_planes, rhs_planes, accumulator, PLANE_COUNT)
        elif PROMOTE:
            # Tensor cores truncate their accumulator, so a long sum stays outside them.
            zeros = tl.full(accumulator.shape, 0.0, tl.float32)
            accumulator += dot_planes(lhs_planes, rhs_planes, zeros, PLANE_COUNT)
        else:
            accumulator = dot_planes(lhs_planes, rhs_planes, accumulator, PLANE_COUNT)
    return accumulator


@triton.jit
def _get_split_range(block_count: tl.tensor, split_count: tl.tensor) -> tl.tuple:
    blocks_per_split = (block_count + split_count - 1) // split_count
    first = tl.program_id(1) * blocks_per_split
    return first, tl.minimum(first + blocks_per_split, block_count)


@triton.jit
def _accumulate_flat_term(
    accumulator: tl.tensor,
    term: tl.tuple,
    outer_k: tl.tensor,
    tile: tl.tuple,
    masks: tl.tuple,
    split_count: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """For an inner K under 16: both K axes are gathered into blocks of 16."""
    _, lhs_strides, _rhs, rhs_strides, inner_k = term
    lhs, rhs = _get_operand_origins(term, tile)
    row_offsets, column_offsets = tile[1][2] * lhs_strides[2], tile[2][2] * rhs_strides[4]
    first, end = _get_split_range(_ceil_div(outer_k * inner_k, 16), split_count)
    for block in tl.range(first, end, num_stages=1):
        ks = block * 16 + tl.arange(0, 16)
        outer, inner = (ks // inner_k).to(tl.int64), (ks % inner_k).to(tl.int64)
        k_mask = outer < outer_k
        lhs_offsets = row_offsets[:, None] + (outer * lhs_strides[3] + inner * lhs_strides[4])
        rhs_offsets = (outer * rhs_strides[1] + inner * rhs_strides[2])[:, None] + column_offsets
        accumulator = _accumulate_block(
            accumulator,
            (lhs, lhs_offsets, masks[0][:, None] & k_mask[None, :]),
            (rhs, rhs_offsets, k_mask[:, None] & masks[1][None, :]),
            PRECISION,
            True,
        )
    return accumulator


@triton.jit
def _accumulate_terms(
    accumulator: tl.tensor,
    terms: tl.tuple,  # one, or two that differ only in their origins and outer K
    outer_ks: tl.tuple,
    tile: tl.tuple,
    masks: tl.tuple,
    split_count: tl.tensor,
    LHS_PADDING: tl.constexpr,
    PRECISION: tl.constexpr,
    PROMOTE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Two terms share one loop, so that the software pipeline fills only once."""
    _, lhs_strides, _rhs, rhs_strides, inner_k = terms[0]
    IS_CHAINED: tl.constexpr = len(terms) == 2
    ks = tl.arange(0, BLOCK_K).to(tile[1][2].dtype)
    lhs_offsets = tile[1][2][:, None] * lhs_strides[2] + ks[None, :] * lhs_strides[4]
    rhs_offsets = ks[:, None] * rhs_strides[2] + tile[2][2][None, :] * rhs_strides[4]
    lhs_k = inner_k
    if LHS_PADDING == "k":
        lhs_k = _ceil_div(inner_k, 16) * 16

    inner_block_count = _ceil_div(inner_k, BLOCK_K)
    first_term_block_count = outer_ks[0] * inner_block_count
    first, end = _get_split_range(first_term_block_count, split_count)
    if IS_CHAINED:  # which is never split
        first, end = 0, first_term_block_count + outer_ks[1] * inner_block_count
        second_lhs, second_rhs = _get_operand_origins(terms[1], tile)
    divisor = tl.maximum(inner_block_count, 1)  # K can be 0
    outer, start = tl.cast(first // divisor, tl.int64), first % divisor * BLOCK_K
    lhs, rhs = _get_operand_origins(terms[0], tile)
    lhs_k_stride = tl.cast(lhs_strides[4], tl.int64)
    rhs_k_stride = tl.cast(rhs_strides[2], tl.int64)
    lhs += outer * lhs_strides[3] + start * lhs_k_stride
    rhs += outer * rhs_strides[1] + start * rhs_k_stride
    # From the last inner block to the first of the next outer index.
    last_start = (inner_block_count - 1) * BLOCK_K
    lhs_wrap = lhs_strides[3] - last_start * lhs_k_stride
    rhs_wrap = rhs_strides[1] - last_start * rhs_k_stride
    if IS_CHAINED:
        second_lhs_wrap = terms[1][1][3] - last_start * lhs_k_stride
        second_rhs_wrap = terms[1][3][1] - last_start * rhs_k_stride

    for block in range(first, end):
        lhs_tile = lhs, lhs_offsets, masks[0][:, None] & (ks < lhs_k - start)[None, :]
        rhs_tile = rhs, rhs_offsets, (ks < inner_k - start)[:, None] & masks[1][None, :]
        accumulator = _accumulate_block(accumulator, lhs_tile, rhs_tile, PRECISION, PROMOTE)
        wraps = start == last_start
        start = tl.where(wraps, 0, start + BLOCK_K)
        lhs += tl.where(wraps, lhs_wrap, BLOCK_K * lhs_k_stride)
        rhs += tl.where(wraps, rhs_wrap, BLOCK_K * rhs_k_stride)
        if IS_CHAINED:
            switches = block + 1 == first_term_block_count
            lhs, rhs = tl.where(switches, second_lhs, lhs), tl.where(switches, second_rhs, rhs)
            lhs_wrap = tl.where(switches, second_lhs_wrap, lhs_wrap)
            rhs_wrap = tl.where(switches, second_rhs_wrap, rhs_wrap)
    return accumulator


@triton.jit
def _finish_tile(
    values: tl.tensor,
    tile: tl.tuple,
    operands: tl.tuple,
    addend: tl.tuple,
    scale: tl.tensor,
    addend_scale: tl.tensor,
    EPILOGUE: tl.constexpr,
    HAS_ADDEND: tl.constexpr,
) -> None:
    # The reshape hides the MMA layout from Triton, which then converts the accumulator once to the
    # layout of the loads and stores, and not each of those to the accumulator's.
    values = (values.reshape(values.numel) * scale).reshape(values.shape)
    if HAS_ADDEND:
        values += addend_scale * load_tile(addend, tile, EPILOGUE != "store")
    apply_epilogue(EPILOGUE, values, operands, tile)


@triton.jit(do_not_specialize=["outer_m", "outer_n", "outer_k0", "outer_k1", "split_count"])
def gemm_kernel(
    terms: tl.tuple,
    operands: tl.tuple,  # of the epilogue, each (pointer, strides)
    addend: tl.tuple,  # likewise, or None
    partials: tl.tuple,  # for split-K: (pointer, strides, stride between splits)
    inner_m: tl.tensor,
    inner_n: tl.tensor,
    outer_m: tl.tensor,
    outer_n: tl.tensor,
    outer_k0: tl.tensor,
    outer_k1: tl.tensor,
    split_count: tl.tensor,
    scale: tl.tensor,
    addend_scale: tl.tensor,
    STAGE: tl.constexpr,  # "single_pass", or "split_k" and then "reduce"
    LOOPS: tl.constexpr,  # "separate", "chained", or "flat" for the first term
    EPILOGUE: tl.constexpr,
    HAS_ADDEND: tl.constexpr,  # Triton 3.5 cannot compare a tuple with None
    LHS_PADDING: tl.constexpr,  # "m" or "k" if lhs is zero-padded to a multiple of 16 there
    PRECISION: tl.constexpr,
    PROMOTE: tl.constexpr,
    SPLITS_EPILOGUE: tl.constexpr,
    OFFSET_TYPE: tl.constexpr,  # of offsets within a tile; its origin always has 64 bits
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    m_tile_count, n_tile_count = _ceil_div(inner_m, BLOCK_M), _ceil_div(inner_n, BLOCK_N)
    # Consecutive programs share their rhs tile, so that it is read from DRAM once.
    m_tile = tl.program_id(0) % (outer_m * m_tile_count)
    quotient = tl.program_id(0) // (outer_m * m_tile_count)
    n_tile, group = quotient % (outer_n * n_tile_count), quotient // (outer_n * n_tile_count)
    first_row = (m_tile % m_tile_count).to(tl.int64) * BLOCK_M
    first_column = (n_tile % n_tile_count).to(tl.int64) * BLOCK_N
    rows, columns = tl.arange(0, BLOCK_M).to(OFFSET_TYPE), tl.arange(0, BLOCK_N).to(OFFSET_TYPE)
    row_mask, column_mask = first_row + rows < inner_m, first_column + columns < inner_n
    tile = (
        group.to(tl.int64),
        ((m_tile // m_tile_count).to(tl.int64), first_row, rows),
        ((n_tile // n_tile_count).to(tl.int64), first_column, columns),
        row_mask[:, None] & column_mask[None, :],
    )
    if LHS_PADDING == "m":
        row_mask = first_row + rows < _ceil_div(inner_m, 16) * 16
    masks = row_mask, column_mask
    wait_for_previous_kernel(USE_PDL)

    accumulator = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    if STAGE == "reduce":
        for split in tl.range(split_count, loop_unroll_factor=4):
            pointer = partials[0] + tl.cast(split, tl.int64) * partials[2]
            accumulator += load_tile((pointer, partials[1]), tile)
    elif LOOPS == "chained":
        accumulator = _accumulate_terms(
            accumulator, terms, (outer_k0, outer_k1), tile, masks, split_count,
            LHS_PADDING, PRECISION, PROMOTE, BLOCK_K,
        )  # fmt: skip
    else:
        for index in tl.static_range(len(terms)):
            outer_k = outer_k1 if index else outer_k0
            if LOOPS == "flat" and index == 0:
                accumulator = _accumulate_flat_term(
                    accumulator, terms[index], outer_k, tile, masks, split_count, PRECISION
                )
            else:
                accumulator = _accumulate_terms(
                    accumulator, (terms[index],), (outer_k,), tile, masks, split_count,
                    LHS_PADDING, PRECISION, PROMOTE, BLOCK_K,
                )  # fmt: skip

    if STAGE == "split_k":
        pointer = partials[0] + tl.program_id(1).to(tl.int64) * partials[2]
        store_tile((pointer, partials[1]), tile, accumulator)
    elif SPLITS_EPILOGUE:
        # Two passes over half of the columns each halve the epilogue's registers.
        HALF: tl.constexpr = BLOCK_N // 2
        subtiles = accumulator.reshape(BLOCK_M, 2, HALF).permute(0, 2, 1).split()
        columns = tl.arange(0, HALF).to(OFFSET_TYPE)
        for index in tl.static_range(2):
            start = first_column + index * HALF
            mask = (first_row + rows < inner_m)[:, None] & (start + columns < inner_n)[None, :]
            subtile = tile[0], tile[1], (tile[2][0], start, columns), mask
            _finish_tile(
                subtiles[index],
                subtile,
                operands,
                addend,
                scale,
                addend_scale,
                EPILOGUE,
                HAS_ADDEND,
            )
    else:
        _finish_tile(accumulator, tile, operands, addend, scale, addend_scale, EPILOGUE, HAS_ADDEND)
