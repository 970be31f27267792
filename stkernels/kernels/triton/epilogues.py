"""The epilogues of kernels/epilogues.py, on one tile.

An operand is (pointer, five strides). A tile is (group, rows, columns, mask), where rows and
columns are each (outer index, first inner index, offsets from that index).
"""

import triton
import triton.language as tl

from .planes import load_values, store_values


@triton.jit
def _locate_tile(operand: tl.tuple, tile: tl.tuple) -> tl.tuple:
    pointer, strides = operand
    group, rows, columns, _ = tile
    pointer += group * strides[0] + rows[0] * strides[1] + rows[1] * strides[2]
    pointer += columns[0] * strides[3] + columns[1]
    return pointer, rows[2][:, None] * strides[2] + columns[2][None, :]


@triton.jit
def load_tile(operand: tl.tuple, tile: tl.tuple, IS_NARROW: tl.constexpr = True) -> tl.tensor:
    origin, offsets = _locate_tile(operand, tile)
    return load_values(origin, offsets, tile[3], IS_NARROW)


@triton.jit
def store_tile(
    operand: tl.tuple, tile: tl.tuple, values: tl.tensor, IS_NARROW: tl.constexpr = True
) -> None:
    origin, offsets = _locate_tile(operand, tile)
    store_values(origin, offsets, values, tile[3], IS_NARROW)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # tl.exp takes three more instructions, for denormals


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # 1 − 2 / (e²ˣ + 1) cancels near 0, where the Taylor series has a remainder under 1e-8.
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    return tl.where(square < 0.0625, x + x * square * series, 1 - 2 / (exp(2 * x) + 1))


@triton.jit
def apply_epilogue(
    EPILOGUE: tl.constexpr, values: tl.tensor, operands: tl.tuple, tile: tl.tuple
) -> None:
    """Each branch loads before it stores, so that its loads are in flight together."""
    if EPILOGUE == "store":
        store_tile(operands[0], tile, values, False)
    elif EPILOGUE == "relu":
        store_tile(operands[0], tile, tl.where(values < 0, 0.0, values))  # keeps a NaN
    elif EPILOGUE == "relu_backward":
        activation, out = operands
        store_tile(out, tile, tl.where(load_tile(activation, tile) <= 0, 0.0, values))
    elif EPILOGUE == "gates":
        state, gates, gated_state = operands
        is_reset_gate = tile[2][0] == 0
        reset_tile = (tile[0], tile[1], tile[2], tile[3] & is_reset_gate)
        state_values, gate = load_tile(state, reset_tile), sigmoid(values)
        store_tile(gates, tile, gate)
        if is_reset_gate:
            store_tile(gated_state, tile, gate * state_values)
    elif EPILOGUE == "update" or EPILOGUE == "update_in_place":
        state, keep, candidate, new_state = operands
        state_values, keep, values = load_tile(state, tile), load_tile(keep, tile), tanh(values)
        store_tile(candidate, tile, values)
        state_values = keep * state_values + (1 - keep) * values
        store_tile(new_state, tile, state_values)
        if EPILOGUE == "update_in_place":
            store_tile(state, tile, state_values)
    elif EPILOGUE == "update_backward":
        state, keep, candidate, carry, grad_keep, grad_candidate = operands
        grad, keep = values + load_tile(carry, tile), load_tile(keep, tile)
        state, candidate = load_tile(state, tile), load_tile(candidate, tile)
        grad_mixed = grad * (1 - keep)
        store_tile(carry, tile, grad * keep)
        store_tile(grad_keep, tile, grad_mixed * keep * (state - candidate))
        store_tile(grad_candidate, tile, grad_mixed * (1 - candidate * candidate))
    else:
        tl.static_assert(EPILOGUE == "reset_backward")
        state, reset, carry, grad_reset = operands
        state, reset = load_tile(state, tile), load_tile(reset, tile)
        grad_state = values * reset
        store_tile(carry, tile, load_tile(carry, tile) + grad_state)
        store_tile(grad_reset, tile, grad_state * state * (1 - reset))
