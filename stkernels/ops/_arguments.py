"""Checks an op's tensors before any kernel sees them, and names the one that is wrong."""

import math

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def result_dtype(x: Tensor) -> torch.dtype:
    """The type that a matrix product of `x` would have."""
    kind = x.device.type
    if kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def merge_batch(x: Tensor, kept: int) -> Tensor:
    """Makes one batch axis of all but the last `kept` axes."""
    if x.dim() == kept + 1:
        return x
    return x.reshape(math.prod(x.shape[:-kept]), *x.shape[-kept:])


def split_batch(out: Tensor, x: Tensor, kept: int, axis: int = 0) -> Tensor:
    """Undoes `merge_batch(x, kept)` on an axis of `out`."""
    if x.dim() == kept + 1:
        return out
    return out.reshape(*out.shape[:axis], *x.shape[:-kept], *out.shape[axis + 1 :])


class Arguments:
    """Axes with the same name must have the same size, and all tensors must go with the first."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.sizes: dict[str, int] = {}
        self.first: Tensor | None = None
        self.first_name = ""

    def check(self, name: str, tensor: Tensor, axes: str) -> None:
        """`axes` is as in "... N C", where the dots stand for any leading axes."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.op}: {name} must be a tensor, not {type(tensor).__name__}")
        dtype, first = tensor.dtype, self.first
        if dtype not in _FLOATS or tensor.layout is not torch.strided:
            raise TypeError(
                f"{self.op}: {name} must be a dense floating-point tensor, "
                f"not {dtype} with layout {tensor.layout}"
            )
        if first is None:
            self.first, self.first_name = tensor, name
        elif not (tensor.is_cpu and first.is_cpu and dtype is first.dtype):
            self.check_device(name, tensor.device)
            if dtype != first.dtype and result_dtype(tensor) != result_dtype(first):
                raise TypeError(
                    f"{self.op}: {name} is {dtype}, but {self.first_name} is {first.dtype}"
                )

        labels, shape, sizes = axes.split(), tensor.shape, self.sizes
        has_batch = labels[0] == "..."
        named, axis = labels[has_batch:], len(shape) - len(labels) + has_batch
        fits, known = axis >= 0 if has_batch else axis == 0, len(sizes)
        for label in named if fits else ():
            if sizes.setdefault(label, shape[axis]) != shape[axis]:
                fits = False
            axis += 1
        if not fits:
            before = list(sizes)[:known]
            wanted = [f"{key}={sizes[key]}" if key in before else key for key in labels]
            raise ValueError(
                f"{self.op}: {name} must have shape [{', '.join(wanted)}], not {list(shape)}"
            )

    def check_device(self, name: str, device: torch.device) -> None:
        if self.first is not None and device != self.first.device:
            raise ValueError(
                f"{self.op}: {name} is on {device}, but {self.first_name} is on {self.first.device}"
            )

    def optional(self, name: str, tensor: Tensor | None, axes: str) -> list[Tensor]:
        """Checks the tensor if there is one, and returns it as a list of inputs."""
        if tensor is None:
            return []
        self.check(name, tensor, axes)
        return [tensor]

    def require(self, condition: bool, message: str) -> None:
        if not condition:
            raise ValueError(f"{self.op}: {message}")
