"""The allowlist of tensor operations, and the sizes that each one pins."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from .values import LoopIndex, Opaque, Size, Trace, map_nested, unwrap

_FACTORIES = {"zeros", "ones", "eye", "arange", "new_zeros", "new_ones", "zeros_like", "ones_like"}
# The operations whose integer arguments describe a shape, and so need not be constant.
_ACCEPT_SIZES = _FACTORIES | {"view", "reshape", "unflatten", "expand", "repeat"}
_ACCEPT_SIZES |= {"repeat_interleave", "add_self_loops", "scatter", "softmax"}
# Polynomials, which a comparison at random points verifies. Every adapter allows them.
_POLYNOMIAL = _ACCEPT_SIZES - {"arange", "add_self_loops", "scatter", "softmax"}
_POLYNOMIAL |= {"permute", "transpose", "t", "movedim", "unsqueeze", "squeeze", "flatten"}
_POLYNOMIAL |= {"view_as", "expand_as", "contiguous", "clone", "detach", "to", "type_as"}
_POLYNOMIAL |= {"cat", "concat", "stack", "chunk", "split", "unbind", "index_select"}
_POLYNOMIAL |= {"add", "sub", "mul", "neg", "sum", "mean", "matmul", "mm", "bmm", "einsum"}
_POLYNOMIAL |= {"linear", "scatter_add", "full_like"}
_ALIASES = {"truediv": "div", "sparse_softmax": "softmax"}
# The operations to which each `Opaque` value may be passed.
_OPAQUE_CONSUMERS = {
    "a device": _FACTORIES | {"to"},
    "a dtype": _FACTORIES | {"to"},
    "negative_slope": {"leaky_relu"},
}
# The position of the argument `dim`, where the result's structure depends on that axis's extent.
_DIM_POSITIONS = {"chunk": 2, "split": 2, "squeeze": 1}
# The position and the keyword of the value that replaces a masked score.
_FILL_ARGUMENTS = {"where": (2, "other"), "masked_fill": (2, "value")}
MAX_MASKED_SCORE = -1e9


class TensorOperations:
    """Runs the tensor operations of one trace. `nonlinear_operations` extends the allowlist."""

    def __init__(self, trace: Trace, nonlinear_operations: Collection[str]) -> None:
        self.trace, self.nonlinear_operations = trace, nonlinear_operations

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = name.rstrip("_")
        name = _ALIASES.get(name, name)
        if name == "dropout":
            return self._apply_dropout(*args, **kwargs)
        if name == "div" and len(args) == 2 and not kwargs and not isinstance(args[1], Tensor):
            name = "mul"
        if name not in _POLYNOMIAL and name not in self.nonlinear_operations:
            self.trace.reject(f"it uses {name}, which its family does not")
        self._check_wrapped_arguments(name, args, kwargs)
        args, kwargs = map_nested(lambda value: self._unwrap_for(name, value), (args, kwargs))
        self._check_thresholds(name, args, kwargs)
        result = function(*args, **kwargs)
        if name not in _POLYNOMIAL:
            self.trace.call_counts[name] += 1
            self.trace.element_counts[name] += result.numel() if isinstance(result, Tensor) else 0
        if name in ("softmax", "div"):
            self.trace.softmax_output = result
        return result

    def _unwrap_for(self, name: str, value: Any) -> Any:
        is_shape = type(value) is Size and name in _ACCEPT_SIZES
        is_forwarded = isinstance(value, Opaque) and name in _OPAQUE_CONSUMERS.get(value.name, ())
        return value.value if is_shape or is_forwarded else self.trace.concretize(value)

    def _check_wrapped_arguments(self, name: str, args: Any, kwargs: Any) -> None:
        values = [*args, *kwargs.values()]
        if name == "to" and not all(isinstance(value, Tensor | Opaque) for value in values):
            self.trace.reject("it converts a tensor to a fixed dtype or device")
        if not isinstance(kwargs.get("device"), Opaque | None):
            self.trace.reject("it creates a tensor on a fixed device")
        if name in ("arange", "eye"):  # a start, a step or a column count can clamp the extent
            bounds = [*args, *(kwargs[key] for key in kwargs.keys() - {"dtype", "device"})]
            if len(bounds) > 1 and not (len(bounds) == 2 and unwrap(bounds[0]) == 0):
                self.trace.concretize(bounds)
        if name in _DIM_POSITIONS:
            position = _DIM_POSITIONS[name]
            dim = args[position] if len(args) > position else kwargs.get("dim")
            is_every_axis = dim is None and name == "squeeze"
            self.trace.pin(args[0].shape if is_every_axis else args[0].shape[unwrap(dim or 0)])

    def _check_thresholds(self, name: str, args: Any, kwargs: Any) -> None:
        """Reject constants whose effect the probe's values are unlikely to reach."""
        if name in ("gt", "eq") and (isinstance(args[1], Tensor) or args[1] != 0):
            self.trace.reject(f"it uses {name} with a threshold other than 0")
        if name in _FILL_ARGUMENTS:
            position, keyword = _FILL_ARGUMENTS[name]
            fill = torch.as_tensor(args[position] if len(args) > position else kwargs[keyword])
            if fill.requires_grad or not (fill <= MAX_MASKED_SCORE).all():
                self.trace.reject(f"it masks scores with a value above {MAX_MASKED_SCORE:g}")

    def _apply_dropout(
        self, input: Tensor, p: Any = 0.5, training: Any = True, inplace: Any = False
    ) -> Tensor:
        """Scale as `F.dropout` does, but keep every element unless `p` is 1."""
        is_layer_rate = isinstance(p, Opaque) and p.name == "dropout"
        rate = p.value if is_layer_rate else self.trace.concretize(p)
        if not self.trace.concretize(training) or (rate == 0 and not is_layer_rate):
            return input
        if not is_layer_rate or inplace or input is not self.trace.softmax_output:
            self.trace.reject("its dropout is not the usual one, on the attention weights alone")
        self.trace.dropout_count += 1
        return input * (0.0 if rate == 1 else 1 / (1 - rate))

    def convert_index(self, tensor: Tensor, index: Any) -> tuple[Any, ...]:
        """Return the native form of `tensor[index]`'s index, and pin each axis that it limits."""
        items = index if type(index) is tuple else (index,)
        axis_counts = [_count_indexed_axes(item) for item in items]
        axis, converted = 0, []
        for item, axis_count in zip(items, axis_counts, strict=True):
            if item is Ellipsis:
                axis_count = tensor.dim() - sum(axis_counts)
            elif axis_count and not isinstance(item, Tensor):
                item = self.convert_axis_index(item, tensor.shape[axis])
            axis += axis_count
            converted.append(item)
        return tuple(converted)

    def convert_axis_index(self, index: Any, extent: int) -> Any:
        """A constant index or slice bound on a variable axis selects a size-dependent subset."""
        if isinstance(index, LoopIndex):
            self.trace.pin_relation(index.stop, extent)
            return index.value
        index = self.trace.concretize(index)
        if index != slice(None):
            self.trace.pin(extent)
        return index


def _count_indexed_axes(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.dim()
    return 0 if item is None or item is Ellipsis else 1
