"""Turns an einsum equation into a group of strided matrix products, without moving any data.

An axis that both operands and the result share is the group. The others are rows (left and
result), columns (right and result) or depth (left and right). Each of those three is a pair of
axes, outer and inner, so every tensor becomes five strides.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from torch import Tensor

from .epilogues import Epilogue

Pair = tuple[int, int]
Geometry = tuple[Sequence[int], Sequence[int]]  # a tensor's shape and strides


class Layout(NamedTuple):
    groups: int
    rows: Pair
    cols: Pair
    depths: tuple[Pair, ...]  # one per term
    strides: tuple[tuple[int, ...], ...]  # per tensor: group, then its two pairs
    packed: bytes = b""  # all of these as int64, with the number of terms before the depths

    def shapes(self) -> list[tuple[int, ...]]:
        """The five sizes of each tensor."""
        shapes: list[tuple[int, ...]] = []
        for depth in self.depths:
            shapes += [(self.groups, *self.rows, *depth), (self.groups, *depth, *self.cols)]
        return shapes + [(self.groups, *self.rows, *self.cols)] * (len(self.strides) - len(shapes))


class Contraction(NamedTuple):
    layout: Layout
    tensors: Sequence[Tensor]  # each term's left and right, the addend if any, the epilogue's
    epilogue: type[Epilogue]
    has_addend: bool
    scale: float
    addend_scale: float
    is_lhs_padded: bool = False


def _pair(letters: str, sizes: dict[str, int], tensors: list[dict[str, int]]) -> tuple[Pair, str]:
    """The sizes and letters of an outer and an inner axis, merged if all `tensors` allow it.

    "_" stands for an axis of size 1.
    """
    outer, inner = list(letters.rjust(2, "_"))
    if all(strides[outer] == strides[inner] * sizes[inner] for strides in tensors):
        return (1, sizes[outer] * sizes[inner]), "_" + inner
    return (sizes[outer], sizes[inner]), outer + inner


@lru_cache(maxsize=4096)
def plan(equation: str, terms: int, geometry: tuple[Geometry, ...]) -> Layout | None:
    """The layout of a contraction, or None if its result is empty.

    Kernels trust it for their addresses, so sizes that disagree raise here.
    """
    left, right, result = equation.replace("->", ",").split(",")
    group = "".join(axis for axis in result if axis in left and axis in right)
    rows = "".join(axis for axis in result if axis not in right)
    cols = "".join(axis for axis in result if axis not in left)
    depth = "".join(axis for axis in left if axis not in result)

    term_sizes = [
        dict(zip(left + right + "_", (*geometry[i][0], *geometry[i + 1][0], 1), strict=True))
        for i in range(0, 2 * terms, 2)
    ]
    sizes = term_sizes[0]
    tensors = []
    for index, (shape, strides) in enumerate(geometry):
        is_term = index < 2 * terms
        letters = (left, right)[index % 2] if is_term else result[len(result) - len(shape) :]
        by_axis = dict.fromkeys(left + right + "_", 0)
        for axis, size, stride in zip(letters, shape, strides, strict=True):
            expected = term_sizes[index // 2][axis] if axis in depth else sizes[axis]
            if size != expected and (is_term or size != 1):
                raise ValueError(f"{equation}: tensor {index} has {axis} = {size}, not {expected}")
            by_axis[axis] = stride if size > 1 else 0
        if sizes[cols[-1]] == 1:
            by_axis[cols[-1]] = 1
        tensors.append(by_axis)
    if any(sizes[axis] == 0 for axis in result):
        return None
    lefts, rights, results = (
        tensors[: 2 * terms : 2],
        tensors[1 : 2 * terms : 2],
        tensors[2 * terms :],
    )
    if any(strides[cols[-1]] != 1 for strides in results):
        raise ValueError(f"{equation}: the result must be contiguous along {cols[-1]}")

    def longer_than_one(letters: str, sizes: dict[str, int]) -> str:
        return "".join(axis for axis in letters if sizes[axis] != 1)

    group = group or "_"
    row_sizes, rows = _pair(longer_than_one(rows, sizes), sizes, lefts + results)
    col_sizes, cols = _pair(cols, sizes, rights + results)
    depths, orders = [], []
    for own_sizes, *operands in zip(term_sizes, lefts, rights, strict=True):
        depth_sizes, own_depth = _pair(longer_than_one(depth, own_sizes), own_sizes, operands)
        depths.append(depth_sizes)
        orders += [group + rows + own_depth, group + own_depth + cols]
    orders += [group + rows + cols] * len(results)
    all_strides = tuple(
        tuple(strides[axis] for axis in order)
        for strides, order in zip(tensors, orders, strict=True)
    )
    numbers = [sizes[group], *row_sizes, *col_sizes, terms, *chain(*depths, *all_strides)]
    packed = array("q", numbers).tobytes()
    return Layout(sizes[group], row_sizes, col_sizes, tuple(depths), all_strides, packed)


@lru_cache(maxsize=1024)
def copy_axes(
    shape: Sequence[int], strides: Sequence[int], source: Geometry | None
) -> tuple[tuple[int, int, int], ...]:
    """Six axes, each a size, a stride and the source's stride, which may broadcast.

    They are in the order of the destination's memory, and merged where both tensors allow it. The
    last but one is where the source is adjacent, so that a transposition goes by whole lines.
    """
    from_strides = [0] * len(shape)
    for axis, (size, stride) in enumerate(zip(*(map(reversed, source or ((), ()))), strict=True)):
        if size not in (1, shape[~axis]):
            raise ValueError(f"a tensor of {source} does not broadcast to {shape}")
        from_strides[~axis] = stride if size > 1 else 0
    axes: list[tuple[int, int, int]] = []
    for size, to, origin in sorted(
        zip(shape, strides, from_strides, strict=True), key=itemgetter(1)
    ):
        if axes and (to, origin) == (axes[0][0] * axes[0][1], axes[0][0] * axes[0][2]):
            axes[0] = (size * axes[0][0], *axes[0][1:])
        elif size > 1:
            axes.insert(0, (size, to, origin))
    axes[:-1] = sorted(axes[:-1], key=lambda axis: axis[2] == 1)
    return (*[(1, 1, 1)] * (6 - len(axes)), *axes)
