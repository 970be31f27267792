"""Decides what interpreted code may read, write and call."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from ..guards import MISSING, is_guardable
from .bytecode import Frame
from .libraries import get_operation_name, is_message_passing
from .modules import LayerState, ModuleProxy, ProbeSettings
from .operators import Operators
from .tensor_operations import TensorOperations
from .values import Opaque, Size, Trace, map_nested

Local = TypeVar("Local", CellType, FunctionType)
# The methods of PyG that interpreted code may call natively. They have no side effects.
_MESSAGE_PASSING_ENTRY_POINTS = ("propagate", "edge_updater", "aggregate", "forward", "reduce")


class _Super(NamedTuple):
    cls: type
    proxy: ModuleProxy


class _Intrinsic(NamedTuple):
    """A method of a tensor or a container, implemented for the interpreter's values."""

    function: Callable[..., Any]


def _get_size(tensor: Tensor, dim: int | None = None) -> Any:
    sizes = tuple(map(Size, tensor.shape))
    return sizes if dim is None else sizes[dim]


def _create_cell_reader(cell: CellType) -> FunctionType:
    template: Any = lambda: cell  # noqa: E731
    return FunctionType(template.__code__, globals(), None, None, (cell,))


class Tracer:
    """One run on the proxies of a layer. It never modifies an object that it did not create."""

    def __init__(self, state: LayerState, settings: ProbeSettings) -> None:
        self.state, self.settings, self.trace = state, settings, Trace()
        self.tensors = TensorOperations(self.trace, state.adapter.nonlinear_operations)
        self.operators = Operators(self.tensors)
        # Both are keyed by a module's variable and an attribute name.
        self.weights: dict[tuple[str, str], Tensor] = {}
        self.weight_read_counts: Counter[tuple[str, str]] = Counter()
        self._proxies: dict[int, ModuleProxy] = {}
        self._locals: dict[int, Any] = {}
        self.root = self.get_proxy(state.layer)

    def run_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Interpret the layer's own `forward`."""
        result = self.call(self.root.load_attribute("forward"), args, kwargs)
        for proxy in self._proxies.values():
            for name in proxy.assignments:
                self.trace.reject(f"it assigns {proxy.cls.__name__}.{name}")
        self.state.record_reads(self.weight_read_counts)
        return self.trace.concretize(result)

    def get_proxy(self, module: nn.Module) -> ModuleProxy:
        if id(module) not in self._proxies:
            self._proxies[id(module)] = ModuleProxy(self, module, self.state.variables[id(module)])
        return self._proxies[id(module)]

    def register_local(self, value: Local) -> Local:
        """Mark a cell or a function as created by this run, so that it needs no guard."""
        self._locals[id(value)] = value
        return value

    def admit_value(self, expression: str, value: Any, description: str) -> Any:
        """Guard an external value, which the guard function reads as `expression`."""
        if not is_guardable(value):
            self.trace.reject(f"it reads {description}, a mutable {type(value).__name__}")
        self.state.guards.require_value(expression, value)
        return value.item() if isinstance(value, np.generic) else value

    def _admit_variable(
        self, key: tuple[int, str], create_reader: Callable[[], Callable[[], Any]]
    ) -> Any:
        """Guard a global or a cell through a function, which `torch.compile` can trace."""
        if key not in self.state.readers:
            self.state.readers[key] = create_reader()
        reader = self.state.readers[key]
        return self.admit_value(f"{self.state.guards.add_constant(reader)}()", reader(), key[1])

    def load_global(self, function: FunctionType, name: str) -> Any:
        namespace = function.__globals__
        return self._admit_variable(
            (id(namespace), name), lambda: eval(f"lambda: {name}", namespace)
        )

    def load_cell(self, cell: CellType, name: str) -> Any:
        if id(cell) in self._locals or name == "__class__":
            return cell.cell_contents
        return self._admit_variable((id(cell), name), lambda: _create_cell_reader(cell))

    def store_cell(self, cell: CellType, name: str, value: Any) -> None:
        if id(cell) not in self._locals:
            self.trace.reject(f"it assigns the nonlocal variable {name}")
        cell.cell_contents = value

    def load_attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is ModuleProxy:
            return owner.load_attribute(name)
        if isinstance(owner, Tensor):
            return self._load_tensor_attribute(owner, name)
        if isinstance(owner, _Super):
            return self._load_inherited_method(owner, name)
        if isinstance(owner, ModuleType | type):
            return self._load_static_attribute(owner, name)
        if (type(owner), name) in ((list, "append"), (dict, "get"), (dict, "pop")):
            return _Intrinsic(getattr(owner, name))
        self.trace.reject(f"it uses {type(self.trace.concretize(owner)).__name__}.{name}")

    def store_attribute(self, owner: Any, name: str, value: Any) -> None:
        if type(owner) is not ModuleProxy:
            self.trace.reject(f"it assigns {getattr(owner, '__name__', 'the attribute')}.{name}")
        owner.store_attribute(name, value)

    def _load_static_attribute(self, owner: Any, name: str, is_optional: bool = False) -> Any:
        constant = self.state.guards.add_constant(owner)
        if is_optional:
            expression, value = (
                f"getattr({constant}, {name!r}, MISSING)",
                getattr(owner, name, MISSING),
            )
        else:
            expression, value = f"{constant}.{name}", getattr(owner, name)
        return self.admit_value(expression, value, f"{owner.__name__}.{name}")

    def _load_inherited_method(self, owner: _Super, name: str) -> Any:
        classes = owner.proxy.cls.__mro__
        for cls in classes[classes.index(owner.cls) + 1 :]:
            function = self._load_static_attribute(cls, name, is_optional=True)
            if name in vars(cls):
                is_method = isinstance(vars(cls)[name], FunctionType)
                return MethodType(function, owner.proxy) if is_method else function
        raise AttributeError(f"no base class of {owner.cls.__name__} has the attribute {name!r}")

    def _load_tensor_attribute(self, tensor: Tensor, name: str) -> Any:
        if name == "shape":
            return _get_size(tensor)
        if name in ("device", "dtype"):
            return Opaque(f"a {name}", getattr(tensor, name))
        if name in ("T", "mT", "ndim"):
            return getattr(tensor, name)
        if name == "size":
            return _Intrinsic(lambda dim=None: _get_size(tensor, self.trace.concretize(dim)))
        if name == "numel":
            return _Intrinsic(lambda: Size(tensor.numel()))
        if name == "dim":
            return _Intrinsic(tensor.dim)
        method = inspect.getattr_static(Tensor, name, None)
        if not callable(method):
            self.trace.reject(f"it reads Tensor.{name}, which may change between calls")
        return _Intrinsic(
            lambda *args, **kwargs: self.tensors.call(name, method, (tensor, *args), kwargs)
        )

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(function) is ModuleProxy:
            return self.call(function.load_forward(), args, kwargs)
        if type(function) is MethodType:
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if isinstance(function, _Intrinsic):
            return function.function(*args, **kwargs)
        if name := get_operation_name(function):
            return self.tensors.call(name, function, tuple(args), kwargs)
        if is_message_passing(function) and function.__name__ in _MESSAGE_PASSING_ENTRY_POINTS:
            args, kwargs = map_nested(self._convert_to_native, (args, kwargs))
            return function(*args, **kwargs)
        if isinstance(function, FunctionType):
            if id(function) not in self._locals:
                self._guard_function(function)
            return Frame(self, function, args, kwargs).run()
        return self._call_builtin(function, args, kwargs)

    def _call_builtin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is super:
            return _Super(*args)
        if function in (getattr, hasattr) and type(args[0]) is ModuleProxy:
            return self._probe_attribute(function, *args)
        if isinstance(function, BuiltinFunctionType) and function.__self__ is math:
            return self.operators.call_scalar(partial(function, **kwargs), *args)
        if function not in self.operators.builtins:
            self.trace.reject(f"it calls {getattr(function, '__name__', type(function).__name__)}")
        return self.operators.builtins[function](*args, **kwargs)

    def _probe_attribute(self, function: Any, proxy: ModuleProxy, name: str, *default: Any) -> Any:
        """Implement `getattr` and `hasattr`."""
        if function is getattr and not default:
            return proxy.load_attribute(name)
        try:
            value = proxy.load_attribute(name)
        except AttributeError:
            return False if function is hasattr else default[0]
        return True if function is hasattr else value

    def _guard_function(self, function: FunctionType) -> None:
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        if not is_guardable(defaults):
            self.trace.reject(f"a default of {function.__name__} is mutable")
        self.state.guards.require_unmodified(function)

    def _convert_to_native(self, value: Any) -> Any:
        """Sizes are not pinned, because `create_callback` wraps them again."""
        return value.value if type(value) is Size else self.trace.concretize(value)

    def create_callback(self, function: Any) -> Callable[..., Any]:
        """Return a native callable that interprets `function`. Its integer arguments are sizes."""
        if type(function) is MethodType and is_message_passing(function.__func__):
            return function

        def call_interpreted(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_nested(
                lambda v: Size(v) if type(v) is int and v > 0 else v, (args, kwargs)
            )
            return self.trace.concretize(self.call(function, args, kwargs))

        return call_interpreted
