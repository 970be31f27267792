"""What both passes over a pyramid level do to one tile of sequences.

Every tensor is cut into blocks of at most 64 columns, so any width is right. A state of one block
stays in registers. A wider one goes through the program's own memory, which stays in cache, with a
barrier between steps.
"""

import triton
import triton.language as tl

from .epilogues import tanh
from .planes import dot_float32

RUNTIME_SIZES = ["sequences", "steps", "kernel", "windows", "first_step", "stride"]


@triton.jit
def read_rows(
    rows: tl.tensor, exists: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Columns from `first` of the rows that begin at the pointers `rows` [ROWS, 1]."""
    cols = first + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + cols, mask=exists & (cols < WIDTH), other=0.0)


@triton.jit
def write_rows(
    rows: tl.tensor, exists: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, block: tl.tensor
) -> None:
    cols = first + tl.arange(0, block.shape[1])[None, :]
    tl.store(rows + cols, block, mask=exists & (cols < WIDTH))


@triton.jit
def read_bias(bias: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, like: tl.tensor) -> tl.tensor:
    cols = first + tl.arange(0, like.shape[1])
    return tl.broadcast_to(tl.load(bias + cols, mask=cols < WIDTH, other=0.0)[None, :], like.shape)


@triton.jit
def add_product(
    total: tl.tensor,
    left: tl.tensor,
    matrix: tl.tensor,
    strides: tl.tuple,
    corner: tl.tuple,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """total + left · the block at `corner` of `matrix` [DEPTH, WIDTH]."""
    ks = corner[0] + tl.arange(0, left.shape[1])[:, None]
    cols = corner[1] + tl.arange(0, total.shape[1])[None, :]
    inside = (ks < DEPTH) & (cols < WIDTH)
    right = tl.load(matrix + ks * strides[0] + cols * strides[1], mask=inside, other=0.0)
    return dot_float32(left, right, total, PRECISION)


@triton.jit
def _add_gates(
    sums: tl.tuple,
    left: tl.tensor,
    weight: tl.tensor,
    corner: tl.tuple,
    DEPTH: tl.constexpr,
    H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """`weight` is torch.nn.GRU's [3H, DEPTH]."""
    gate: tl.constexpr = H * DEPTH
    return (
        add_product(sums[0], left, weight, (1, DEPTH), corner, DEPTH, H, PRECISION),
        add_product(sums[1], left, weight + gate, (1, DEPTH), corner, DEPTH, H, PRECISION),
        add_product(sums[2], left, weight + 2 * gate, (1, DEPTH), corner, DEPTH, H, PRECISION),
    )


@triton.jit
def advance(
    state: tl.tensor,  # [ROWS, a block of H]; the whole state, or else only its shape matters
    x: tl.tensor,  # pointers to this step's rows, as are the next three
    before: tl.tensor,
    after: tl.tensor,
    gates: tl.tensor,  # [ROWS, 4, H]: the candidate, reset, keep and the state's term; or None
    exists: tl.tensor,
    weights: tl.tuple,
    C: tl.constexpr,
    H: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """One step of the GRU. It writes the new state to `after` unless nothing would read it."""
    BLOCK: tl.constexpr = state.shape[1]
    input_weight, state_weight = weights[0], weights[1]
    input_bias, state_bias = weights[2], weights[3]
    for first in range(0, H, BLOCK):
        reset = read_bias(input_bias, first, H, state) + read_bias(state_bias, first, H, state)
        keep = read_bias(input_bias + H, first, H, state)
        keep += read_bias(state_bias + H, first, H, state)
        from_input = read_bias(input_bias + 2 * H, first, H, state)
        from_state = read_bias(state_bias + 2 * H, first, H, state)
        for k in range(0, C, BLOCK_C):
            inputs = read_rows(x, exists, k, C, BLOCK_C)
            reset, keep, from_input = _add_gates(
                (reset, keep, from_input), inputs, input_weight, (k, first), C, H, PRECISION
            )
        for k in range(0, H, BLOCK):
            if H > BLOCK:
                state = read_rows(before, exists, k, H, BLOCK)
            reset, keep, from_state = _add_gates(
                (reset, keep, from_state), state, state_weight, (k, first), H, H, PRECISION
            )
        if H > BLOCK:
            state = read_rows(before, exists, first, H, BLOCK)
        reset, keep = 1 / (1 + tl.exp(-reset)), 1 / (1 + tl.exp(-keep))
        candidate = tanh(from_input + reset * from_state)
        state = candidate + keep * (state - candidate)
        # An infinite input times the padding's zero weights is NaN.
        state = tl.where(tl.arange(0, BLOCK)[None, :] < H - first, state, 0.0)
        if H > BLOCK or gates is not None:
            write_rows(after, exists, first, H, state)
        if gates is not None:
            write_rows(gates, exists, first, H, candidate)
            write_rows(gates + H, exists, first, H, reset)
            write_rows(gates + 2 * H, exists, first, H, keep)
            write_rows(gates + 3 * H, exists, first, H, from_state)
    if H > BLOCK:
        tl.debug_barrier()
    return state
