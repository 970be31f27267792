"""The sequential part of a GRU. A program keeps the recurrent weights on chip, as planes, and
takes one tile of sequences through the steps.

`gates` is [T, S, slots, padded H], where H is padded to whole groups. Each stage overwrites it:

    slot              0        1        2            3
    input GEMM        W_ir x   W_iz x   W_in x
    recomputation     reset    keep     candidate    W_hn h + b_hn
    backward pass     the gradients of those, before their activations, as planes
"""

import triton
import triton.language as tl

from .epilogues import sigmoid, tanh
from .launch import wait_for_previous_kernel
from .planes import dot_planes, load_planes, load_values, split_planes, store_values


@triton.jit
def _load_recurrent_weights(
    weight: tl.tensor, rows: tl.tensor, columns: tl.tensor, H: tl.constexpr, PLANES: tl.constexpr
) -> tl.tuple:
    """Return each gate's planes of `weight` [3H, H]. `rows` and `columns` broadcast to a tile."""
    offsets, mask = rows * H + columns, (rows < H) & (columns < H)
    return (
        load_planes(weight, offsets, mask, PLANES),
        load_planes(weight + H * H, offsets, mask, PLANES),
        load_planes(weight + 2 * H * H, offsets, mask, PLANES),
    )


@triton.jit
def _load_gates(
    origin: tl.tensor, offsets: tl.tensor, mask: tl.tensor, H: tl.constexpr
) -> tl.tuple:
    return (
        load_values(origin, offsets, mask, True),
        load_values(origin + H, offsets, mask, True),
        load_values(origin + 2 * H, offsets, mask, True),
    )


@triton.jit(do_not_specialize=["sequence_count", "step_count", "steps_per_program"])
def gru_forward_kernel(
    gates: tl.tensor,
    weight: tl.tensor,
    input_bias: tl.tensor,
    state_bias: tl.tensor,
    checkpoints: tl.tensor,  # [segments − 1, S, H], or None
    checkpoint_stride: tl.tensor,
    last_state: tl.tensor,  # None in a recomputation, which starts from the checkpoints
    last_state_stride: tl.tensor,
    states: tl.tensor,  # [T, S, padded H], the state before each step; only in a recomputation
    sequence_count: tl.tensor,
    step_count: tl.tensor,
    steps_per_program: tl.tensor,  # whole segments
    H: tl.constexpr,
    PADDED_H: tl.constexpr,
    SEGMENT: tl.constexpr,
    PLANE_COUNT: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_H: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    ROW_STRIDE: tl.constexpr = (3 if states is None else 4) * PADDED_H
    tile_count = tl.cdiv(sequence_count, BLOCK_S)
    first_row = (tl.program_id(0) % tile_count).to(tl.int64) * BLOCK_S
    first_step = tl.program_id(0) // tile_count * steps_per_program
    end_step = tl.minimum(first_step + steps_per_program, step_count)
    rows, units = tl.arange(0, BLOCK_S)[:, None], tl.arange(0, BLOCK_H)[None, :]
    row_mask = first_row + rows < sequence_count
    mask, padded_mask = row_mask & (units < H), row_mask & (units < PADDED_H)
    offsets, step_stride = rows * ROW_STRIDE + units, sequence_count.to(tl.int64) * ROW_STRIDE
    gates += first_step * step_stride + first_row * ROW_STRIDE
    wait_for_previous_kernel(USE_PDL)

    weights = _load_recurrent_weights(weight, units, tl.arange(0, BLOCK_H)[:, None], H, PLANE_COUNT)
    input_biases = _load_gates(input_bias, units, units < H, H)
    state_biases = _load_gates(state_bias, units, units < H, H)
    reset_bias, keep_bias = input_biases[0] + state_biases[0], input_biases[1] + state_biases[1]
    zeros = tl.full((BLOCK_S, BLOCK_H), 0.0, tl.float32)
    state = zeros
    if checkpoints is not None:
        checkpoints += (first_row + rows) * H + units
    if states is not None:
        states += (first_step.to(tl.int64) * sequence_count + first_row) * PADDED_H
        index = (first_step // SEGMENT - 1).to(tl.int64)
        state = tl.load(checkpoints + index * checkpoint_stride, mask & (index >= 0), other=0.0)

    next_projections = _load_gates(gates, offsets, padded_mask, PADDED_H)
    for step in range(first_step, end_step):
        # The loads run one step ahead of the arithmetic.
        projections, next_mask = next_projections, padded_mask & (step + 1 < end_step)
        next_projections = _load_gates(gates + step_stride, offsets, next_mask, PADDED_H)
        planes = split_planes(state, PLANE_COUNT, False)
        reset = dot_planes(planes, weights[0], zeros, PLANE_COUNT) + projections[0]
        keep = dot_planes(planes, weights[1], zeros, PLANE_COUNT) + projections[1]
        recurrent = dot_planes(planes, weights[2], zeros, PLANE_COUNT) + state_biases[2]
        reset, keep = sigmoid(reset + reset_bias), sigmoid(keep + keep_bias)
        candidate = tanh(projections[2] + input_biases[2] + reset * recurrent)
        if states is not None:
            tl.debug_barrier()  # another thread may have loaded what this one overwrites
            store_values(gates, offsets, reset, padded_mask, True)
            store_values(gates + PADDED_H, offsets, keep, padded_mask, True)
            store_values(gates + 2 * PADDED_H, offsets, candidate, padded_mask, True)
            store_values(gates + 3 * PADDED_H, offsets, recurrent, padded_mask, True)
            store_values(states, rows * PADDED_H + units, state, padded_mask, True)
            states += sequence_count.to(tl.int64) * PADDED_H
        state = candidate + keep * (state - candidate)
        if H < PADDED_H:  # an infinite input times the padding's zero weights is NaN
            state = tl.where(units < H, state, 0.0)
        if states is None and checkpoints is not None:  # noqa: SIM102 (a compile-time condition)
            if ((step + 1) % SEGMENT == 0) & (step + 1 < step_count):
                index = tl.cast(step // SEGMENT, tl.int64)
                tl.store(checkpoints + index * checkpoint_stride, state, mask=mask)
        gates += step_stride
    if last_state is not None:
        tl.store(last_state + (first_row + rows) * last_state_stride + units, state, mask=mask)


@triton.jit
def _load_step(
    gates: tl.tensor, states: tl.tensor, tile: tl.tuple, mask: tl.tensor, PADDED_H: tl.constexpr
) -> tl.tuple:
    rows, units = tile
    offsets = rows * (4 * PADDED_H) + units
    reset, keep, candidate = _load_gates(gates, offsets, mask, PADDED_H)
    recurrent = load_values(gates + 3 * PADDED_H, offsets, mask, True)
    return (
        reset,
        keep,
        candidate,
        recurrent,
        load_values(states, rows * PADDED_H + units, mask, True),
    )


@triton.jit(do_not_specialize=["sequence_count", "step_count"])
def gru_backward_kernel(
    gates: tl.tensor,
    states: tl.tensor,
    weight: tl.tensor,
    grad_last_state: tl.tensor,
    grad_last_state_stride: tl.tensor,
    grad_biases: tl.tensor,  # [tiles, 6, H]: each tile's sum for b_ih and b_hh
    sequence_count: tl.tensor,
    step_count: tl.tensor,
    H: tl.constexpr,
    PADDED_H: tl.constexpr,
    PLANE_COUNT: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_H: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_S
    rows, units = tl.arange(0, BLOCK_S)[:, None], tl.arange(0, BLOCK_H)[None, :]
    row_mask = first_row + rows < sequence_count
    padded_mask, offsets = row_mask & (units < PADDED_H), rows * (4 * PADDED_H) + units
    step_stride = sequence_count.to(tl.int64) * PADDED_H
    origin = (step_count - 1) * step_stride + first_row * PADDED_H
    gates, states = gates + 4 * origin, states + origin
    wait_for_previous_kernel(USE_PDL)

    weights = _load_recurrent_weights(weight, tl.arange(0, BLOCK_H)[:, None], units, H, PLANE_COUNT)
    grad_last_state += (first_row + rows) * grad_last_state_stride + units
    carry = tl.load(grad_last_state, mask=row_mask & (units < H), other=0.0)
    zeros = tl.full((BLOCK_S, BLOCK_H), 0.0, tl.float32)
    reset_sum, keep_sum, candidate_sum, recurrent_sum = zeros, zeros, zeros, zeros
    next_values = _load_step(gates, states, (rows, units), padded_mask, PADDED_H)
    for index in range(step_count):
        reset, keep, candidate, recurrent, state = next_values
        states -= step_stride
        next_mask = padded_mask & (index + 1 < step_count)
        next_values = _load_step(
            gates - 4 * step_stride, states, (rows, units), next_mask, PADDED_H
        )
        grad_mixed = carry * (1 - keep)
        grad_candidate = grad_mixed * (1 - candidate * candidate)
        grad_recurrent = grad_candidate * reset
        grad_reset = grad_recurrent * recurrent * (1 - reset)
        grad_keep = grad_mixed * keep * (state - candidate)
        grad_state = dot_planes(
            split_planes(grad_reset, PLANE_COUNT), weights[0], zeros, PLANE_COUNT
        )
        planes = split_planes(grad_keep, PLANE_COUNT)
        grad_state = dot_planes(planes, weights[1], grad_state, PLANE_COUNT)
        planes = split_planes(grad_recurrent, PLANE_COUNT)
        grad_state = dot_planes(planes, weights[2], grad_state, PLANE_COUNT)
        carry = carry * keep + grad_state

        tl.debug_barrier()  # planes overwrite float32 gates that other threads have loaded
        grads = gates.to(states.dtype)
        store_values(grads, offsets, grad_reset, padded_mask, True)
        store_values(grads + PADDED_H, offsets, grad_keep, padded_mask, True)
        store_values(grads + 2 * PADDED_H, offsets, grad_candidate, padded_mask, True)
        store_values(grads + 3 * PADDED_H, offsets, grad_recurrent, padded_mask, True)
        reset_sum, keep_sum = reset_sum + grad_reset, keep_sum + grad_keep
        candidate_sum, recurrent_sum = (
            candidate_sum + grad_candidate,
            recurrent_sum + grad_recurrent,
        )
        gates -= 4 * step_stride

    grad_biases += tl.program_id(0).to(tl.int64) * (6 * H) + units
    sums = reset_sum, keep_sum, candidate_sum, reset_sum, keep_sum, recurrent_sum
    for slot in tl.static_range(6):
        tl.store(grad_biases + slot * H, tl.sum(sums[slot], 0)[None, :], mask=units < H)
