"""Builds the random tensors of a self-test, and compares them afterwards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...planes import count_spanned_elements, decode_values, encode_values, round_up
from ...reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
# By precision: the maximum error of any element, relative to the maximum magnitude.
TOLERANCES = {"tf32x3": 2e-5, "bf16x2": 5e-5, "tf32": 4e-3, "bf16": 2e-2}
GUARD_ELEMENT_COUNT = 64


def choose_test_size(size: int, block: int) -> int:
    """Return a size that is specialized like `size`, and spans two blocks and a partial one.

    It does not otherwise depend on `size`, so a tiny first call cannot leave a loop untested.
    """
    return size if size <= 1 else 2 * block + (16 if size % 16 == 0 else 5)


def choose_test_strides(shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """Return dense strides for `shape`, with the order and the specialization of `like`."""
    strides, span = list(like), 1
    for axis in sorted(range(len(shape)), key=like.__getitem__):
        if like[axis] > 1:
            strides[axis] = round_up(span) + like[axis] % 16
        span += max(shape[axis] - 1, 0) * strides[axis]
    return tuple(strides)


class TestBuffers:
    """The same random values in the kernel's format on its device, and in float64 on the CPU."""

    __test__ = False  # for pytest

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.storages: list[tuple[Tensor, Tensor]] = []
        self.actual: list[Tensor] = []
        self.expected: list[Tensor] = []

    def add_tensor(
        self,
        like: Tensor,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        std: float = 1.0,
        grid: int | None = None,
    ) -> None:
        """Append a view with the dtype and alignment of `like`. It is contiguous by default.

        With `grid`, its values are multiples of 1 / grid, so that short sums are exact.
        """
        strides = torch.empty(shape, device="meta").stride() if strides is None else strides
        size = round_up(count_spanned_elements(shape, strides)) + GUARD_ELEMENT_COUNT
        values = torch.randn(size, generator=self.generator, dtype=torch.float32, device="cpu")
        values = std * values if grid is None else (std * grid * values).round() / grid
        stored = encode_values(values, like.dtype)
        offset = like.data_ptr() % 16 // like.itemsize
        actual = torch.empty(offset + size, dtype=like.dtype, device=self.device)[offset:]
        self.storages.append((actual.copy_(stored), decode_values(stored).double()))
        for views, storage in zip((self.actual, self.expected), self.storages[-1], strict=True):
            views.append(storage.as_strided(shape, strides))

    def assert_close(self, precision: str) -> None:
        """Compare whole storages, so that a write outside a view is also an error."""
        for actual, expected in self.storages:
            error = (decode_values(actual.cpu()) - expected).abs().max() / expected.abs().max()
            if not error <= TOLERANCES[precision]:
                raise ArithmeticError(f"its relative error is {error:.1e}")
