"""Binds Triton launches to csrc/launcher, which issues a list of them in one native call."""

import ctypes
import re
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from ... import _launcher
from ..recorder import Unrecordable
from .launch import BufferPointer, Launch

_DRIVER_FUNCTIONS = (
    "cuLaunchKernelEx",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuGetErrorString",
)
# Triton appends pointers to its global and profiling scratch memory, which no kernel here uses.
SCRATCH_PARAMETER_COUNT = 2


# Triton unloads a kernel when it is collected, and a launch list holds only its handle.
_bound_kernels: set[Any] = set()


@cache
def load_driver_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _flatten_parameters(types: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for triton_type, value in zip(types, values, strict=False):
        if isinstance(triton_type, tuple):
            yield from _flatten_parameters(triton_type, value)
        elif triton_type != "constexpr":
            yield triton_type, value


def _count_entry_parameters(ptx: str) -> int:
    start = ptx.index(".entry")
    return len(re.findall(r"\.param\b", ptx[start : ptx.index(")", start)]))


def _bind_launch(launch: Launch, device: torch.device) -> _launcher.KernelLaunch:
    kernel = launch.load(device)
    _bound_kernels.add(kernel)
    metadata, parameters, pointers = kernel.metadata, [], []
    types = list(kernel.src.signature.values())
    for index, (triton_type, value) in enumerate(_flatten_parameters(types, launch.arguments)):
        if isinstance(value, BufferPointer):
            pointers.append((index, value.buffer_index))
            value = value.byte_offset
        elif triton_type == "fp32":
            (value,) = struct.unpack("I", struct.pack("f", value))
        parameters.append(value % 2**64)
    parameters += [0] * SCRATCH_PARAMETER_COUNT
    uses_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if uses_scratch or len(parameters) != _count_entry_parameters(kernel.asm["ptx"]):
        raise Unrecordable(f"{kernel.name} has parameters that its signature does not list")
    return _launcher.KernelLaunch(
        function=kernel.function,
        grid=(*launch.grid, 1, 1)[:3],
        thread_count=32 * metadata.num_warps,
        shared_bytes=metadata.shared,
        uses_pdl=metadata.launch_pdl,
        parameters=parameters,
        pointers=pointers,
    )


def bind_launches(launches: Sequence[Launch], device: torch.device) -> _launcher.LaunchList:
    """The tensors in `launches` must have been replaced with `BufferPointer`s."""
    bound = [_bind_launch(launch, device) for launch in launches if all(launch.grid)]
    library, context = load_driver_library(), ctypes.c_void_p()
    with torch.cuda.device(device if device.type == "cuda" else -1):
        library.cuCtxGetCurrent(ctypes.byref(context))
    if not context.value:
        raise Unrecordable(f"the calling thread has no CUDA context for {device}")
    addresses = {
        name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
        for name in _DRIVER_FUNCTIONS
    }
    return _launcher.LaunchList(_launcher.Driver(**addresses), context.value, bound)
