"""Loads, stores and MMA for float32, one-plane and two-plane tensors (see kernels/planes.py).

A tile is addressed by a scalar `origin` pointer and `offsets` in elements. For two planes,
`origin` must be at the start of a group.
"""

import triton
import triton.language as tl

from .. import planes

GROUP_SIZE = tl.constexpr(planes.GROUP_SIZE)


@triton.jit
def _get_pointers(origin: tl.tensor, offsets: tl.tensor, IS_NARROW: tl.constexpr) -> tl.tensor:
    """For two planes, these point to the high parts.

    IS_NARROW limits accesses to two planes to 4 elements, so that their tiles get the same layout
    as float32 stores. The last axis must then be contiguous.
    """
    if origin.dtype.element_ty == tl.int32:
        offsets = offsets // GROUP_SIZE * (2 * GROUP_SIZE) + offsets % GROUP_SIZE
        origin = origin.to(tl.pointer_type(tl.bfloat16))
        if IS_NARROW:
            offsets = tl.max_contiguous(offsets, [1, 4])
    return origin + offsets


@triton.jit
def split_planes(
    values: tl.tensor, PLANE_COUNT: tl.constexpr, KEEPS_NAN: tl.constexpr = True
) -> tl.tuple:
    """Return (high, low) in bf16. With one plane, low must not be used.

    Without KEEPS_NAN, a NaN may survive only in low, which `dot_converted_planes` would drop.
    """
    high = values
    if PLANE_COUNT == 2:
        # Integer rounding is faster than a conversion and its inverse.
        bits = (values.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
        high = bits.to(tl.float32, bitcast=True)
        if KEEPS_NAN:
            high = tl.where(values == values, high, values)
    return high.to(tl.bfloat16), (values - high).to(tl.bfloat16)


@triton.jit
def load_planes(
    origin: tl.tensor, offsets: tl.tensor, mask: tl.tensor, PLANE_COUNT: tl.constexpr
) -> tl.tuple:
    """Return (high, low) in bf16. Only a float32 tensor needs a conversion."""
    if origin.dtype.element_ty == tl.int32:
        pointers = _get_pointers(origin, offsets, False)
        high = tl.load(pointers, mask=mask, other=0.0)
        low = tl.load(pointers + GROUP_SIZE, mask=mask, other=0.0)
    elif origin.dtype.element_ty == tl.bfloat16:
        high = tl.load(origin + offsets, mask=mask, other=0.0)
        low = tl.full(high.shape, 0.0, tl.float32).to(tl.bfloat16)
    else:
        high, low = split_planes(tl.load(origin + offsets, mask=mask, other=0.0), PLANE_COUNT)
    return high, low


@triton.jit
def load_values(
    origin: tl.tensor, offsets: tl.tensor, mask: tl.tensor, IS_NARROW: tl.constexpr = False
) -> tl.tensor:
    pointers = _get_pointers(origin, offsets, IS_NARROW)
    values = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    if origin.dtype.element_ty == tl.int32:
        values += tl.load(pointers + GROUP_SIZE, mask=mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def store_values(
    origin: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    IS_NARROW: tl.constexpr = False,
) -> None:
    pointers = _get_pointers(origin, offsets, IS_NARROW)
    if origin.dtype.element_ty == tl.int32:
        high, low = split_planes(values, 2)
        tl.store(pointers, high, mask=mask)
        tl.store(pointers + GROUP_SIZE, low, mask=mask)
    else:
        tl.store(pointers, values.to(origin.dtype.element_ty), mask=mask)


@triton.jit
def dot_planes(
    lhs: tl.tuple, rhs: tl.tuple, accumulator: tl.tensor, PLANE_COUNT: tl.constexpr
) -> tl.tensor:
    """Return accumulator + lhs @ rhs, for (high, low) pairs. low @ low is below the precision."""
    if PLANE_COUNT == 2:
        accumulator = tl.dot(lhs[1], rhs[0], accumulator)
        accumulator = tl.dot(lhs[0], rhs[1], accumulator)
    return tl.dot(lhs[0], rhs[0], accumulator)


@triton.jit
def dot_converted_planes(
    lhs: tl.tuple, rhs: tl.tuple, accumulator: tl.tensor, PLANE_COUNT: tl.constexpr
) -> tl.tensor:
    """As `dot_planes`, for an operand that was split from float32 values, which may be infinite.

    The result is then infinite, and not NaN. The accumulator is updated outside the tensor cores.
    """
    product = tl.full(accumulator.shape, 0.0, tl.float32)
    if PLANE_COUNT == 2:
        product = tl.dot(lhs[0], rhs[1], tl.dot(lhs[1], rhs[0]))
        product = tl.where(product == product, product, 0.0)  # ∞ − ∞
    return accumulator + tl.dot(lhs[0], rhs[0], product)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    # Tensor cores truncate, at three times the error. The carry would corrupt a NaN.
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def _truncate_to_tf32(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def dot_float32(
    lhs: tl.tensor,
    rhs: tl.tensor,
    accumulator: tl.tensor,
    PRECISION: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """Return accumulator + lhs @ rhs, for float32 tiles. PRECISION is "tf32" or "tf32x3".

    IS_TRANSPOSED sums in the order of rhs.T @ lhs.T, so that it gives the same bits as that.
    """
    if PRECISION == "tf32":
        accumulator = tl.dot(
            _round_to_tf32(lhs), _round_to_tf32(rhs), accumulator, input_precision="tf32"
        )
    else:
        # Triton's own "tf32x3" rounds where this truncates, and is 6 to 10% slower.
        lhs_high, rhs_high = _truncate_to_tf32(lhs), _truncate_to_tf32(rhs)
        first, second = (lhs - lhs_high, rhs_high), (lhs_high, rhs - rhs_high)
        if IS_TRANSPOSED:
            first, second = second, first
        correction = tl.dot(first[0], first[1], input_precision="tf32")
        correction = tl.dot(second[0], second[1], correction, input_precision="tf32")
        correction = tl.where(correction == correction, correction, 0.0)  # ∞ − ∞
        # Tensor cores truncate their accumulator, so the sum over K blocks stays outside them.
        accumulator += tl.dot(lhs_high, rhs_high, correction, input_precision="tf32")
    return accumulator
