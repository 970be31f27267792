"""The interpreter's wrappers for values that vary between calls, and the record of one run."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ..errors import VerificationError


class Wrapper:
    """Raises if native code inspects it, so that an unhandled use fails verification."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _reject(self, *_: Any) -> NoReturn:
        raise VerificationError("it passes a size or a variable setting to an unsupported function")

    __bool__ = __eq__ = __hash__ = _reject


class Size(Wrapper):
    """An integer that may depend on the input sizes: a sum of products of extents."""


class LoopIndex(Size):
    """The counter of a loop with `stop` iterations."""

    def __init__(self, value: int, stop: int) -> None:
        super().__init__(value)
        self.stop = stop


class Opaque(Wrapper):
    """A value that may change at any call, so it can only be forwarded to particular operations."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(value)
        self.name = name


class Location(NamedTuple):
    filename: str
    line: int
    offset: int

    def __str__(self) -> str:
        return f"{Path(self.filename).name}:{self.line}"


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the leaves of nested tuples, lists, dicts and slices."""
    if type(value) in (tuple, list):
        return type(value)(map_nested(function, item) for item in value)
    if type(value) is dict:
        return {key: map_nested(function, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_nested(function, (value.start, value.stop, value.step)))
    return function(value)


def unwrap(value: Any) -> Any:
    return value.value if isinstance(value, Wrapper) else value


@dataclass
class Trace:
    """What one run did.

    To *pin* a value is to record that the run relied on it. Verification runs each example at two
    sizes and requires equal pins, which rejects every pinned value that depends on a size.
    """

    location: Location | None = None
    pins: set[tuple[Location | None, Hashable]] = field(default_factory=set)
    call_counts: Counter[str] = field(default_factory=Counter)
    element_counts: Counter[str] = field(default_factory=Counter)
    softmax_output: Tensor | None = None
    dropout_count: int = 0
    reads_training: bool = False

    def reject(self, reason: str) -> NoReturn:
        raise VerificationError(f"{reason} ({self.location})" if self.location else reason)

    def pin(self, value: Hashable) -> None:
        self.pins.add((self.location, value))

    def pin_relation(self, lhs: Any, rhs: Any) -> None:
        """Require that the operands are equal at every size, or that both are constant."""
        self.pin("equal" if lhs == rhs else (lhs, rhs))

    def concretize(self, value: Any) -> Any:
        """Return `value` without wrappers, and pin each size in it."""
        return map_nested(self._concretize_leaf, value)

    def _concretize_leaf(self, value: Any) -> Any:
        if isinstance(value, Opaque):
            self.reject(f"it computes with {value.name}, which may change between calls")
        if isinstance(value, Size):
            self.pin(value.value)
        return unwrap(value)
