"""The backward pass over a pyramid level. kernels/reference_pyramid.py has the derivation.

A program takes its tiles one after another, and each a segment at a time. It makes the segment's
gates again on a tape of its own, and turns them into gradients on the way back. From the tape come
x's gradient and the program's own sums of the weights' gradients, so nothing is added atomically.
"""

import triton
import triton.language as tl

from .planes import dot_float32
from .pyramid_step import RUNTIME_SIZES, add_product, advance, read_rows, write_rows


@triton.jit
def _retreat(
    carry: tl.tensor,  # the state's gradient, if that is one block
    wide_carry: tl.tensor,  # pointers to its rows, if it is not
    before: tl.tensor,
    gates: tl.tensor,
    exists: tl.tensor,
    weight: tl.tensor,
    H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Replaces a step's gates with the gradients of their sums, and moves the carry before it."""
    BLOCK: tl.constexpr = carry.shape[1]
    for first in range(0, H, BLOCK):
        if H > BLOCK:
            carry = read_rows(wide_carry, exists, first, H, BLOCK)
        candidate = read_rows(gates, exists, first, H, BLOCK)
        reset = read_rows(gates + H, exists, first, H, BLOCK)
        keep = read_rows(gates + 2 * H, exists, first, H, BLOCK)
        replaced = carry * (1 - keep)
        grad_from_input = replaced * (1 - candidate * candidate)
        grad_from_state = grad_from_input * reset
        grad_reset = grad_from_state * (1 - reset)
        grad_reset *= read_rows(gates + 3 * H, exists, first, H, BLOCK)
        grad_keep = replaced * keep * (read_rows(before, exists, first, H, BLOCK) - candidate)
        carry *= keep
        tl.debug_barrier()  # a value may be read by other threads than the one that replaces it
        write_rows(gates, exists, first, H, grad_from_input)
        write_rows(gates + H, exists, first, H, grad_reset)
        write_rows(gates + 2 * H, exists, first, H, grad_keep)
        write_rows(gates + 3 * H, exists, first, H, grad_from_state)
        if H > BLOCK:
            write_rows(wide_carry, exists, first, H, carry)
        else:
            grads = (grad_reset, grad_keep, grad_from_state)
            for gate in tl.static_range(3):
                matrix = weight + gate * H * H
                carry = add_product(carry, grads[gate], matrix, (H, 1), (0, 0), H, H, PRECISION)
    if H > BLOCK:
        tl.debug_barrier()
        for first in range(0, H, BLOCK):
            carry = read_rows(wide_carry, exists, first, H, BLOCK)
            carry = _add_rows(carry, gates + H, exists, weight, first, 3 * H, H, BLOCK, PRECISION)
            write_rows(wide_carry, exists, first, H, carry)
        tl.debug_barrier()
    return carry


@triton.jit
def _add_rows(
    total: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    matrix: tl.tensor,
    first: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """total + rows · the columns from `first` of `matrix` [DEPTH, WIDTH]."""
    for k in range(0, DEPTH, BLOCK):
        left = read_rows(rows, exists, k, DEPTH, BLOCK)
        total = add_product(total, left, matrix, (WIDTH, 1), (k, first), DEPTH, WIDTH, PRECISION)
    return total


@triton.jit
def _read_grad(
    grads: tl.tensor,
    outputs: tl.tensor,  # of a ReLU that the gradients pass through, or None
    offsets: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    grad = read_rows(grads + offsets, exists, first, WIDTH, BLOCK)
    if outputs is not None:
        grad = tl.where(read_rows(outputs + offsets, exists, first, WIDTH, BLOCK) <= 0, 0.0, grad)
    return grad


@triton.jit
def _add_weight_grads(
    sums: tl.tuple,  # the weight [OUT, IN], its row stride, the bias, and whether to add to that
    grads: tl.tensor,
    outputs: tl.tensor,
    at: tl.tuple,  # the offsets of the gradients' rows, and how far they move each time
    inputs: tl.tuple,  # rows of step 0, their stride, the first step, and the steps between two
    count: tl.tensor,
    exists: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    for first_out in range(0, OUT, BLOCK_OUT):
        outs = first_out + tl.arange(0, BLOCK_OUT)
        for first_in in range(0, IN, BLOCK_IN):
            total = tl.full((BLOCK_OUT, BLOCK_IN), 0.0, tl.float32)
            for_bias = tl.full((exists.shape[0], BLOCK_OUT), 0.0, tl.float32)
            for index in range(count):
                offsets = at[0] + index * at[1]
                grad = _read_grad(grads, outputs, offsets, exists, first_out, OUT, BLOCK_OUT)
                step = inputs[2] + tl.cast(index, tl.int64) * inputs[3]
                rows = inputs[0] + step * inputs[1]
                right = read_rows(rows, exists & (step >= 0), first_in, IN, BLOCK_IN)
                total = dot_float32(tl.trans(grad), right, total, PRECISION)
                for_bias += grad
            rows, inside = sums[0] + outs[:, None] * sums[1], outs[:, None] < OUT
            total += read_rows(rows, inside, first_in, IN, BLOCK_IN)
            write_rows(rows, inside, first_in, IN, total)
            if (first_in == 0) & (sums[3] != 0):
                bias = tl.load(sums[2] + outs, mask=outs < OUT, other=0.0)
                tl.store(sums[2] + outs, bias + tl.sum(for_bias, axis=0), mask=outs < OUT)


@triton.jit
def _write_input_grads(
    out: tl.tensor,
    grads: tl.tensor,  # one step's on the tape
    exists: tl.tensor,
    weights: tl.tuple,
    grad_above: tl.tensor,
    above: tl.tensor,
    first_windows: tl.tensor,  # each sequence's first row in those two
    place: tl.tuple,  # steps since the first window began, the kernel, the stride and the windows
    C: tl.constexpr,
    H: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Gathers a step's gradient from its gates, and from every window that holds it."""
    since, kernel, stride, windows = place
    for first in range(0, C, BLOCK_C):
        total = tl.full((out.shape[0], BLOCK_C), 0.0, tl.float32)
        total = _add_rows(total, grads + H, exists, weights[0], first, 2 * H, C, BLOCK_H, PRECISION)
        candidates = weights[0] + 2 * H * C
        total = _add_rows(total, grads, exists, candidates, first, H, C, BLOCK_H, PRECISION)
        if above is not None:
            oldest = tl.cdiv(tl.maximum(since - kernel + 1, 0), stride)
            for window in range(oldest, tl.minimum((since + stride) // stride, windows)):
                tap, strides = weights[4] + (since - window * stride) * C, (kernel * C, 1)
                offsets = (first_windows + window) * C
                for k in range(0, C, BLOCK_C):
                    grad = _read_grad(grad_above, above, offsets, exists, k, C, BLOCK_C)
                    total = add_product(total, grad, tap, strides, (k, first), C, C, PRECISION)
        write_rows(out, exists, first, C, total)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def pyramid_backward_kernel(
    x: tl.tensor,
    weights: tl.tuple,
    above: tl.tensor,  # the next level, or None
    checkpoints: tl.tensor,
    grad_last: tl.tensor,
    grad_above: tl.tensor,
    grad_x: tl.tensor,  # or None
    partials: tl.tensor,  # [programs, all weights' elements], zeros at first
    workspace: tl.tensor,  # [programs, ROWS, 5 · SEGMENT + 2, H]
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
    program, size = tl.program_id(0).to(tl.int64), 3 * H * (C + H + 2)
    if above is not None:
        size += (kernel * C + 1) * C
    input_sums = partials + program * size
    state_sums, bias_sums = input_sums + 3 * H * C, input_sums + 3 * H * (C + H)
    # A sequence's tape has the state and then the gates of each step, the last state, and a carry.
    SLOT: tl.constexpr = 5 * H
    tape = workspace + program * (ROWS * (SEGMENT * SLOT + 2 * H))
    own = tl.arange(0, ROWS)[:, None] * (SEGMENT * SLOT + 2 * H)
    states, gates = tape + own, tape + own + H
    wide_carry = states + (SEGMENT * SLOT + H)

    for tile in tl.range(
        tl.program_id(0), tl.cdiv(sequences, ROWS), tl.num_programs(0), disable_licm=True
    ):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        exists, inputs = rows < sequences, x + rows * sequence_stride
        carry = tl.full((ROWS, BLOCK_H), 0.0, tl.float32)
        for first in range(0, H, BLOCK_H):
            carry = read_rows(grad_last + rows * last_stride, exists, first, H, BLOCK_H)
            if H > BLOCK_H:
                write_rows(wide_carry, exists, first, H, carry)
        segments = tl.cdiv(steps, SEGMENT)
        for done in tl.range(segments, disable_licm=True):
            index = segments - 1 - done
            begin = index * SEGMENT
            count = tl.minimum(steps - begin, SEGMENT)
            kept = checkpoints + (tl.cast(index - 1, tl.int64) * sequences + rows) * H
            state = tl.full((ROWS, BLOCK_H), 0.0, tl.float32)
            for first in range(0, H, BLOCK_H):
                state = read_rows(kept, exists & (index > 0), first, H, BLOCK_H)
                write_rows(states, exists, first, H, state)
            tl.debug_barrier()
            for slot in tl.range(count, disable_licm=True):
                now = inputs + tl.cast(begin + slot, tl.int64) * step_stride
                before = states + slot * SLOT
                state = advance(
                    state, now, before, before + SLOT, before + H, exists, weights,
                    C, H, BLOCK_C, PRECISION,
                )  # fmt: skip
            tl.debug_barrier()
            for slot in tl.range(count, disable_licm=True):
                before = states + (count - 1 - slot) * SLOT
                carry = _retreat(
                    carry, wide_carry, before, before + H, exists, weights[1], H, PRECISION
                )
            tl.debug_barrier()

            # The tape has the candidate first, and torch.nn.GRU's weights have it last.
            source = (inputs, step_stride, begin, 1)
            _add_weight_grads(
                (input_sums, C, bias_sums, 1), tape + 2 * H, None, (own, SLOT), source,
                count, exists, 2 * H, C, BLOCK_H, BLOCK_C, PRECISION,
            )  # fmt: skip
            _add_weight_grads(
                (input_sums + 2 * H * C, C, bias_sums + 2 * H, 1), tape + H, None, (own, SLOT),
                source, count, exists, H, C, BLOCK_H, BLOCK_C, PRECISION,
            )  # fmt: skip
            _add_weight_grads(
                (state_sums, H, bias_sums + 3 * H, 1), tape + 2 * H, None, (own, SLOT),
                (states, SLOT, 0, 1), count, exists, 3 * H, H, BLOCK_H, BLOCK_H, PRECISION,
            )  # fmt: skip
            if above is not None:
                # Here a window belongs to the segment in which it ends.
                ends = first_step + kernel - 1
                low = tl.cdiv(tl.maximum(begin - ends, 0), stride)
                high = tl.cdiv(tl.maximum(begin + count - ends, 0), stride)
                conv_sums = bias_sums + 6 * H
                for tap in range(kernel):
                    _add_weight_grads(
                        (conv_sums + tap * C, kernel * C, conv_sums + kernel * C * C, tap == 0),
                        grad_above, above, ((rows * windows + low) * C, C),
                        (inputs, step_stride, first_step + low * stride + tap, stride),
                        high - low, exists, C, C, BLOCK_C, BLOCK_C, PRECISION,
                    )  # fmt: skip

            if grad_x is not None:
                for slot in tl.range(count, disable_licm=True):
                    _write_input_grads(
                        grad_x + (rows * steps + begin + slot) * C, gates + slot * SLOT, exists,
                        weights, grad_above, above, rows * windows,
                        (begin + slot - first_step, kernel, stride, windows),
                        C, H, BLOCK_C, BLOCK_H, PRECISION,
                    )  # fmt: skip
            tl.debug_barrier()  # the next segment writes over this tape
