"""Runs a Triton kernel on a GPU, or on CPU tensors in Triton's interpreter."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .architecture import get_architecture
from .interpreter import interpret_kernel

MIN_PDL_CAPABILITY = 90


@triton.jit
def wait_for_previous_kernel(USE_PDL: tl.constexpr) -> None:
    """A kernel with a USE_PDL parameter must call this before it accesses global memory.

    With programmatic dependent launch (PDL), it starts while the previous kernel still runs.
    """
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


class BufferPointer:
    """A recorded tensor's location in one of the buffers that each replay supplies.

    Triton compiles for any argument that has a `dtype` and a `data_ptr`.
    """

    def __init__(self, like: Tensor, buffer_index: int, byte_offset: int) -> None:
        self.dtype, self.shape, self.strides = like.dtype, like.shape, like.stride()
        self.buffer_index, self.byte_offset = buffer_index, byte_offset
        self.data_ptr = like.data_ptr  # of a meta tensor that has the real alignment

    def make_view(self, buffers: Sequence[Tensor]) -> Tensor:
        """`buffers` starts at index 1, because index 0 stands for an empty tensor."""
        view = buffers[0].new_empty(self.shape, dtype=self.dtype)
        if not self.buffer_index:
            return view
        buffer = buffers[self.buffer_index - 1]
        start = (buffer.storage_offset() * buffer.itemsize + self.byte_offset) // view.itemsize
        return view.set_(buffer.untyped_storage(), start, self.shape, self.strides)


def classify_integer(value: int) -> int:
    """Return what Triton specializes on: 1, a multiple of 16 (16), or neither (-1)."""
    return 1 if value == 1 else 16 if value % 16 == 0 else -1


def _classify_argument(value: Any) -> Hashable:
    if type(value) is int:
        return classify_integer(value)
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, tuple):
        return tuple(map(_classify_argument, value))
    return value is None


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def get_specialization(self) -> Hashable:
        """Launches with equal results run the same compiled code, up to the width of integers."""
        arguments = [
            None if parameter.do_not_specialize else _classify_argument(argument)
            for parameter, argument in zip(self.kernel.params, self.arguments, strict=False)
        ]
        return self.kernel.fn, *arguments, *self.constants.values()

    def run(self, device: torch.device) -> None:
        if device.type == "cpu":
            constants = self._get_constants(uses_pdl=False)
            interpret_kernel(self.kernel, self.grid, self.arguments, constants)
        else:
            uses_pdl = get_architecture(device).capability >= MIN_PDL_CAPABILITY
            with torch.cuda.device(device):  # Triton launches on the current device and stream
                self.kernel[self.grid](*self.arguments, **self._get_constants(uses_pdl))

    def compile(self, device: torch.device) -> Any:
        """Return Triton's CompiledKernel for these arguments."""
        constants = self._get_constants(get_architecture(device).capability >= MIN_PDL_CAPABILITY)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return self.kernel.warmup(*self.arguments, grid=self.grid, **constants)

    def load(self, device: torch.device) -> Any:
        """As `compile`, and also load the kernel onto `device`."""
        kernel = self.compile(device)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            kernel[1, 1, 1]  # loads it without a launch
        return kernel

    def _get_constants(self, uses_pdl: bool) -> dict[str, Any]:
        if "USE_PDL" not in self.kernel.arg_names:
            return self.constants
        return {**self.constants, "USE_PDL": uses_pdl, "launch_pdl": uses_pdl}
