"""The forward pass over a pyramid level: a program takes a tile of sequences through all steps."""

import triton
import triton.language as tl

from .pyramid_step import RUNTIME_SIZES, add_product, advance, read_bias, read_rows, write_rows


@triton.jit
def _convolve(
    x: tl.tensor,  # pointers to the rows of the window's first step, `begin`
    step_stride: tl.tensor,
    begin: tl.tensor,
    kernel: tl.tensor,
    conv: tl.tuple,
    out: tl.tensor,
    exists: tl.tensor,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    zeros = tl.full((x.shape[0], BLOCK), 0.0, tl.float32)
    for first in range(0, C, BLOCK):
        total = read_bias(conv[1], first, C, zeros)
        for tap in range(kernel):
            rows = x + tl.cast(tap, tl.int64) * step_stride
            for k in range(0, C, BLOCK):
                inputs = read_rows(rows, exists & (begin + tap >= 0), k, C, BLOCK)
                matrix, strides = conv[0] + tap * C, (1, kernel * C)
                total = add_product(total, inputs, matrix, strides, (k, first), C, C, PRECISION)
        write_rows(out, exists, first, C, tl.where(total < 0, 0.0, total))  # keeps a NaN


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def pyramid_forward_kernel(
    x: tl.tensor,
    weights: tl.tuple,
    above: tl.tensor,  # the next level, or None
    checkpoints: tl.tensor,  # or None
    last: tl.tensor,
    workspace: tl.tensor,  # [tiles, ROWS, 2, H], for a state wider than a block
    sequence_stride: tl.tensor,
    step_stride: tl.tensor,
    last_stride: tl.tensor,
    sequences: tl.tensor,
    steps: tl.tensor,
    kernel: tl.tensor,
    windows: tl.tensor,
    first_step: tl.tensor,
    stride: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = rows < sequences
    x += rows * sequence_stride
    states = workspace + rows * (2 * H)
    state = tl.full((ROWS, BLOCK_H), 0.0, tl.float32)
    if H > BLOCK_H:
        for first in range(0, H, BLOCK_H):
            write_rows(states, exists, first, H, state)
        tl.debug_barrier()

    # Hoisted out of the loop, the weights would spill.
    for step in tl.range(steps, disable_licm=True):
        before, after = states + step % 2 * H, states + (1 - step % 2) * H
        inputs = x + tl.cast(step, tl.int64) * step_stride
        state = advance(
            state, inputs, before, after, None, exists, weights, C, H, BLOCK_C, PRECISION
        )
        if checkpoints is not None:  # noqa: SIM102 (this test is made when compiling)
            if ((step + 1) % SEGMENT == 0) & (step + 1 < steps):
                kept = checkpoints + (tl.cast(step // SEGMENT, tl.int64) * sequences + rows) * H
                _put_state(kept, exists, state, after, H)
        if above is not None:
            begin = step + 1 - kernel  # of the window that would end here
            if (begin >= first_step) & ((begin - first_step) % stride == 0):
                out = above + (rows * windows + (begin - first_step) // stride) * C
                taps, conv = x + tl.cast(begin, tl.int64) * step_stride, (weights[4], weights[5])
                _convolve(
                    taps, step_stride, begin, kernel, conv, out, exists, C, BLOCK_C, PRECISION
                )
    _put_state(last + rows * last_stride, exists, state, states + steps % 2 * H, H)


@triton.jit
def _put_state(
    to: tl.tensor, exists: tl.tensor, state: tl.tensor, wide_state: tl.tensor, H: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = state.shape[1]
    for first in range(0, H, BLOCK):
        if H > BLOCK:
            state = read_rows(wide_state, exists, first, H, BLOCK)
        write_rows(to, exists, first, H, state)
