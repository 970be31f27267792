"""Maps a layer's arguments to its adapter's, and describes the calls that an example represents."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from .adapters.base import Adapter, ExampleSizes
from .guards import MISSING

_EMPTY = inspect.Parameter.empty


class ArgumentBinder:
    """Binds the arguments of `cls.forward`, by position, to the parameters of `adapter.run`."""

    def __init__(self, cls: Any, adapter: Adapter) -> None:
        targets = list(inspect.signature(adapter.run).parameters.values())[1:]
        parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
        named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][: len(targets)]
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            named += targets[len(named) :]
        self.indices = {parameter.name: index for index, parameter in enumerate(named)}
        # An omitted argument is MISSING, which fits no example, unless both defaults agree.
        self.defaults = tuple(
            target.default
            if target.default is not _EMPTY
            and (index >= len(named) or named[index].default is target.default)
            else MISSING
            for index, target in enumerate(targets)
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any] | None:
        """Return one value for each parameter of the adapter, or None if it lacks a parameter."""
        if len(args) > len(self.indices):
            return None
        values = [*args, *self.defaults[len(args) :]]
        for name, value in kwargs.items():
            if self.indices.get(name, -1) < len(args):
                return None
            values[self.indices[name]] = value
        return values


def get_argument_name(index: int) -> str:
    """Return the guard function's name for an argument."""
    return f"argument_{index}"


class CallPattern:
    """The guard conditions for the calls that one example, given at two sizes, represents.

    An axis whose extent differs between the two is variable: it accepts any positive extent, equal
    to that of the other axes with the same pair of extents.
    """

    def __init__(self, values: Sequence[Sequence[Any]], sizes: Sequence[ExampleSizes]) -> None:
        self._conditions: list[str] = []
        self._variable_axes: dict[tuple[int, ...], str] = {}
        self._tensor_names: list[str] = []
        for index, pair in enumerate(zip(*values, strict=True)):
            self._add_argument(get_argument_name(index), pair)
        self._node_axis = self._variable_axes[tuple(size.node_count for size in sizes)]
        self.key = tuple(self._conditions)

    def _add_argument(self, name: str, pair: Sequence[Any]) -> None:
        value = pair[0]
        if isinstance(value, Tensor):
            self._add_tensor(name, pair)
        elif type(value) in (list, tuple):
            self._conditions += [f"type({name}) is {type(value).__name__}"]
            self._conditions += [f"len({name}) == {len(value)}"]
            for index, items in enumerate(zip(*pair, strict=True)):
                self._add_argument(f"{name}[{index}]", items)
        else:  # None or a bool, tested first because that is cheapest
            self._conditions.insert(0, f"{name} is {value}")

    def _add_tensor(self, name: str, pair: Sequence[Tensor]) -> None:
        shape = f"shape_{len(self._tensor_names)}"
        self._tensor_names.append(name)
        self._conditions += [f"isinstance({name}, Tensor)", f"{name}.layout == strided"]
        self._conditions += [f"len({shape} := {name}.shape) == {pair[0].dim()}"]
        for axis, extents in enumerate(zip(*(tensor.shape for tensor in pair), strict=True)):
            extent = f"{shape}[{axis}]"
            if len(set(extents)) == 1:
                self._conditions.append(f"{extent} == {extents[0]}")
            elif extents in self._variable_axes:
                self._conditions.append(f"{extent} == {self._variable_axes[extents]}")
            else:
                self._variable_axes[extents] = extent
                self._conditions.append(f"{extent} > 0")

    def format_condition(
        self, is_feature: Sequence[bool], node_counts: Collection[int], supports_autocast: bool
    ) -> str:
        """`is_feature` tells which tensors are differentiable, and so need the weights' dtype."""
        conditions = [*self._conditions, *(f"{self._node_axis} == {n}" for n in node_counts)]
        for name, needs_dtype in zip(self._tensor_names, is_feature, strict=True):
            if needs_dtype:
                under_autocast = f"dtype is None and {name}.dtype in autocast_dtypes"
                conditions.append(f"({name}.dtype is dtype or {under_autocast})")
        return " and ".join(conditions if supports_autocast else ["dtype is not None", *conditions])
