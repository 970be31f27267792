"""Planes: the storage formats that tensor cores read without conversion.

One plane is a plain bfloat16 tensor. Two planes store a value v as high = bf16(v) and
low = bf16(v − high), which together have 17 significant bits and float32's exponent range.

A two-plane tensor has the dtype `TWO_PLANES`, and the shape and strides of the values that it
encodes. Each group of `GROUP_SIZE` consecutive elements of its storage holds their high parts and
then their low parts. Any view whose storage offset is a multiple of `GROUP_SIZE` is valid.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

ONE_PLANE, TWO_PLANES = torch.bfloat16, torch.int32
GROUP_SIZE = 16


def round_up(size: int, multiple: int = GROUP_SIZE) -> int:
    return -(-size // multiple) * multiple


def get_dot_precision() -> str:
    """Follows PyTorch's TF32 setting. "tf32x3" keeps float32's accuracy on tensor cores."""
    matmul = torch.backends.cuda.matmul
    # Reading the older setting raises once the newer one has been written.
    setting = getattr(matmul, "fp32_precision", None)
    return "tf32" if (matmul.allow_tf32 if setting is None else setting == "tf32") else "tf32x3"


def choose_operand_dtype(plane_dtype: torch.dtype, row_length: int) -> torch.dtype:
    """Planes need rows of whole groups, or their loads would not be vectorized."""
    return plane_dtype if row_length % GROUP_SIZE == 0 else torch.float32


def encode_values(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return contiguous `values`, whose last axis has whole groups, in the format `dtype`."""
    if dtype is not TWO_PLANES:
        return values.to(dtype)
    groups = values.reshape(-1, 1, GROUP_SIZE)
    high = groups.bfloat16()
    low = (groups - high).nan_to_num(0.0, 0.0, 0.0).bfloat16()  # ∞ − ∞ must not turn ∞ into NaN
    return torch.cat([high, low], dim=1).view(TWO_PLANES).view(values.shape)


def decode_values(stored: Tensor) -> Tensor:
    """Invert `encode_values`. The result is float32, unless `stored` is float64."""
    if stored.dtype is not TWO_PLANES:
        return stored.to(torch.promote_types(stored.dtype, torch.float32))
    parts = stored.view(torch.bfloat16).view(-1, 2, GROUP_SIZE)
    return parts.sum(1, dtype=torch.float32).view(stored.shape)


def count_spanned_elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


@contextmanager
def decode_views(views: Sequence[Tensor], output_count: int) -> Iterator[list[Tensor]]:
    """Yield float32 copies of the `views` that are planes, and the other views unchanged.

    Copies of views that share a storage alias each other. On exit, the storages of the last
    `output_count` views are encoded again.
    """
    indices_by_storage: dict[int, list[int]] = {}
    for index, view in enumerate(views):
        if view.dtype in (ONE_PLANE, TWO_PLANES) and view.numel():
            indices_by_storage.setdefault(view.untyped_storage().data_ptr(), []).append(index)
    decoded_views = [view if view.numel() else view.float() for view in views]
    outputs = []
    for indices in indices_by_storage.values():
        aliases = [views[index] for index in indices]
        start = min(int(view.storage_offset()) for view in aliases)
        end = max(
            int(view.storage_offset()) + count_spanned_elements(view.shape, view.stride())
            for view in aliases
        )
        size = round_up(end - start) if aliases[0].dtype is TWO_PLANES else end - start
        stored = aliases[0].as_strided((size,), (1,), start)
        values = decode_values(stored)
        for index, view in zip(indices, aliases, strict=True):
            offset = view.storage_offset() - start
            decoded_views[index] = values.as_strided(view.shape, view.stride(), offset)
        if indices[-1] >= len(views) - output_count:
            outputs.append((stored, values))
    yield decoded_views
    for stored, values in outputs:
        stored.copy_(encode_values(values, stored.dtype))
