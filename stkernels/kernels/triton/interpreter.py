"""Runs one launch in Triton's interpreter, with correct bf16 arithmetic.

TRITON_INTERPRET=1 acts only if it is set before Triton is imported, which torch may have done, and
then prevents compiling. This module works whatever that variable says.
"""

import threading
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

_lock = threading.Lock()  # the interpreter works by patching triton.language
_builder = interpreter.interpreter_builder
_cast = _builder.cast_impl


@cache
def _get_interpreted(function: Any) -> Any:
    # The interpreter patches, and afterwards restores, the modules that a kernel can see.
    # Triton's own library functions go through this one.
    function.__globals__.setdefault("core", tl.core)
    return interpreter.InterpretedFunction(function)


def _call_helper(helper: Any, *arguments: Any, **keywords: Any) -> Any:
    return _get_interpreted(helper.fn).rewrite()(*arguments, **keywords)


def _cast_with_bf16(source: Any, target_type: Any) -> Any:
    """The interpreter holds bf16 as uint16, and its own conversion does not round to nearest."""
    types = source.dtype.scalar, target_type.scalar
    if types == (tl.bfloat16, tl.float32):
        data = (source.data.astype(np.uint32) << 16).view(np.float32)
    elif types == (tl.float32, tl.bfloat16):
        rounded = torch.tensor(source.data, device="cpu").bfloat16()
        data = rounded.view(torch.int16).numpy().view(np.uint16)
    else:
        return _cast(source, target_type)
    return interpreter.TensorHandle(data, target_type.scalar)


def _dot_with_bf16(lhs: Any, rhs: Any, accumulator: Any, *options: Any) -> Any:
    """Sum in float64, so that a transposed product has the same bits, as on tensor cores."""
    if lhs.dtype.scalar == tl.bfloat16:
        lhs, rhs = _cast_with_bf16(lhs, tl.float32), _cast_with_bf16(rhs, tl.float32)
    result = np.matmul(lhs.data, rhs.data, dtype=np.float64) + accumulator.data
    return interpreter.TensorHandle(result.astype(np.float32), tl.float32)


def interpret_kernel(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    # Overflow checks take half of the interpreter's time, and report nothing outside debug mode.
    options = replace(_builder.options, sanitize_overflow=False)
    with (
        _lock,
        patch.object(triton.JITFunction, "__call__", _call_helper),
        patch.multiple(
            _builder, options=options, cast_impl=_cast_with_bf16, create_dot=_dot_with_bf16
        ),
        np.errstate(all="ignore"),
    ):
        _get_interpreted(kernel.fn)[grid](*arguments, **constants)
