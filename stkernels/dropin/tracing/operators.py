"""Python's operators and the allowlisted builtins, on the interpreter's values."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .modules import ModuleProxy
from .tensor_operations import TensorOperations
from .values import LoopIndex, Opaque, Size, Wrapper, unwrap

_SEQUENCES = (list, tuple)


def _is_count(value: Any) -> bool:
    return type(value) is Size or (type(value) is int and value >= 0)


class Operators:
    """A size may be added, multiplied, counted up to and compared with 0. Other uses pin it."""

    def __init__(self, tensors: TensorOperations) -> None:
        self.tensors, self.trace = tensors, tensors.trace
        self.builtins: dict[Any, Callable[..., Any]] = {
            len: lambda container: Size(len(container)),
            list: lambda items=(): list(self.iterate(items)),
            tuple: lambda items=(): tuple(self.iterate(items)),
            int: lambda value: value if type(value) is Size else self.call_scalar(int, value),
            float: lambda value: self.call_scalar(float, value),
            bool: self.is_true,
            min: lambda *args: self._select_extremum(min, *args),
            max: lambda *args: self._select_extremum(max, *args),
            isinstance: self._check_instance,
            range: self._create_range,
            enumerate: self._create_enumerate,
            zip: self._create_zip,
        }

    def call_scalar(self, function: Callable[..., Any], *args: Any) -> Any:
        """Pin the result too, because a counter in a loop over the steps is a size in disguise."""
        result = function(*map(self._concretize_scalar, args))
        self.trace.pin(result)
        return result

    def _concretize_scalar(self, value: Any) -> Any:
        if type(value) in _SEQUENCES:
            self.trace.pin(len(value))
            return type(value)(map(self._concretize_scalar, value))
        if isinstance(value, Tensor):
            self.trace.reject("its control flow depends on the values of a tensor")
        return self.trace.concretize(value)

    def apply_binary(self, name: str, lhs: Any, rhs: Any, is_in_place: bool) -> Any:
        function = getattr(operator, f"i{name}" if is_in_place else name)
        if isinstance(lhs, Tensor) or isinstance(rhs, Tensor):
            return self.tensors.call(name, function, (lhs, rhs), {})
        if type(lhs) in _SEQUENCES:
            return function(lhs, rhs if type(rhs) in _SEQUENCES else self._concretize_scalar(rhs))
        has_size = isinstance(lhs, Size) or isinstance(rhs, Size)
        if has_size and name in ("add", "mul") and _is_count(lhs) and _is_count(rhs):
            return Size(function(unwrap(lhs), unwrap(rhs)))
        return self.call_scalar(function, lhs, rhs)

    def compare(self, name: str, lhs: Any, rhs: Any) -> Any:
        function = getattr(operator, name)
        if isinstance(lhs, Tensor) or isinstance(rhs, Tensor):
            return self.tensors.call(name, function, (lhs, rhs), {})
        if isinstance(lhs, Size) and type(rhs) is int and rhs == 0:
            return function(lhs.value, 0)  # an empty input has a separate example
        if name in ("eq", "ne") and type(lhs) is type(rhs) is tuple and len(lhs) == len(rhs):
            equalities = [self.compare("eq", *pair) for pair in zip(lhs, rhs, strict=True)]
            return all(map(self.is_true, equalities)) == (name == "eq")
        if _is_count(lhs) and _is_count(rhs):
            self.trace.pin_relation(unwrap(lhs), unwrap(rhs))
            return function(unwrap(lhs), unwrap(rhs))
        return self.call_scalar(function, lhs, rhs)

    def is_true(self, value: Any) -> bool:
        if isinstance(value, Size):
            return bool(value.value)
        if isinstance(value, ModuleProxy):
            return not value.is_container or len(value) > 0
        return bool(value if type(value) in (*_SEQUENCES, dict) else self._concretize_scalar(value))

    def is_identical(self, lhs: Any, rhs: Any) -> bool:
        if lhs is None or rhs is None:
            return lhs is rhs
        if not any(isinstance(value, bool | type | ModuleProxy) for value in (lhs, rhs)):
            self.trace.reject("it depends on the identity of two values")
        return self.trace.concretize(lhs) is self.trace.concretize(rhs)

    def contains(self, container: Any, item: Any) -> bool:
        keys = list(container) if type(container) in (dict, frozenset) else container
        return self.call_scalar(operator.contains, keys, item)

    def iterate(self, iterable: Any) -> Iterator[Any]:
        return iter(iterable.unbind(0) if isinstance(iterable, Tensor) else iterable)

    def _convert_index(self, container: Any, index: Any) -> Any:
        if isinstance(container, Tensor):
            return self.tensors.convert_index(container, index)
        if isinstance(index, LoopIndex | slice):
            return self.tensors.convert_axis_index(index, len(container))
        return self._concretize_scalar(index)

    def get_item(self, container: Any, index: Any) -> Any:
        return container[self._convert_index(container, index)]

    def set_item(self, container: Any, index: Any, value: Any) -> None:
        if isinstance(container, Tensor):
            value = self.trace.concretize(value)
        elif type(index) is slice:
            value = list(self.iterate(value))
        container[self._convert_index(container, index)] = value

    def _select_extremum(self, function: Callable[..., Any], *args: Any) -> Any:
        if len(args) == 2 and type(args[0]) is type(args[1]) is Size:
            self.trace.pin_relation(args[0].value, args[1].value)
            return function(args, key=unwrap)
        return self.call_scalar(function, *args)

    def _check_instance(self, value: Any, classes: Any) -> bool:
        if type(classes) is tuple:
            return any(self._check_instance(value, cls) for cls in classes)
        is_tensor_subclass = issubclass(classes, Tensor) and classes is not Tensor
        if isinstance(value, Opaque) or (isinstance(value, Tensor) and is_tensor_subclass):
            self.trace.reject(f"it tests for {classes.__name__}, which may change between calls")
        return isinstance(unwrap(value), classes)

    def _create_range(self, *args: Any) -> tuple[Any, ...]:
        if len(args) == 2 and not isinstance(args[0], Wrapper) and args[0] == 0:
            args = args[1:]
        if len(args) == 1 and type(args[0]) is Size:
            return tuple(LoopIndex(index, args[0].value) for index in range(args[0].value))
        return tuple(self.call_scalar(range, *args))

    def _create_enumerate(self, iterable: Any) -> Iterator[Any]:
        if isinstance(iterable, Iterator):
            iterable = list(iterable)
        indices = self._create_range(Size(len(iterable)))
        return zip(indices, self.iterate(iterable), strict=False)

    def _create_zip(self, *iterables: Any, strict: bool = False) -> Iterator[Any]:
        for iterable in iterables[1:]:  # the shortest one truncates the others
            self.trace.pin_relation(len(iterables[0]), len(iterable))
        return zip(*map(self.iterate, iterables), strict=strict)
