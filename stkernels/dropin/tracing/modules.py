"""Read-only proxies of a layer's modules, which add a guard for each attribute that is read."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from types import FunctionType, MappingProxyType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..adapters.base import Adapter
from ..guards import MISSING, GuardBuilder, is_guardable
from .libraries import is_message_passing
from .values import Opaque, Size, unwrap

if TYPE_CHECKING:
    from .tracer import Tracer

ROOT = "layer"  # the guard function's name for the patched layer
_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NODE_COUNT_NAMES = ("node_num", "num_nodes", "number_of_nodes", "n_nodes")
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_ATTRIBUTE_PROTOCOL = ("__getattribute__", "__getattr__", "__setattr__")
_NUMBERS = (int, float, np.number)


def get_original_class(module: nn.Module) -> type[nn.Module]:
    """Return the class without the subclasses that a parametrization or `accelerate` adds."""
    cls = type(module)
    if "parametrizations" in module._modules:
        cls = cls.__bases__[0]
    return cls.__bases__[0] if getattr(cls, "_stkernels_class", None) is cls else cls


def _is_tensor_compatible(
    module: Any, name: str, shape: Any, dtype: Any, may_be_parametrized: bool
) -> bool:
    """The guard of a tensor that is not in `_parameters`. It evaluates no parametrization."""
    if "parametrizations" in module._modules and name in module.parametrizations:
        return may_be_parametrized
    tensor = getattr(module, name, None)
    return isinstance(tensor, Tensor) and tensor.shape == shape and dtype in (None, tensor.dtype)


class ProbeSettings(NamedTuple):
    """The values that one run substitutes for the layer's own."""

    node_count: int
    training: bool = False
    dropout: float = 0.5
    negative_slope: float = 0.37


class LayerState:
    """The guards and the random weights that all runs of one layer share.

    A module is identified by its *variable*, which is its name in the guard function. That function
    also has the parameter `dtype`, which every weight must have; it is None under autocast.
    """

    def __init__(self, layer: nn.Module, adapter: Adapter, randn: Callable[..., Tensor]) -> None:
        self.layer, self.adapter, self.randn = layer, adapter, randn
        self.guards = GuardBuilder()
        self.variables = {id(layer): ROOT}
        # Functions that return a global or a cell, by the id of the namespace and the name.
        self.readers: dict[tuple[int, str], Callable[[], Any]] = {}
        self.node_counts: set[int] = set()  # the values of N that the layer's attributes require
        self._weights: dict[tuple[str, str, tuple[int, ...]], Tensor] = {}
        self._shapes: dict[tuple[str, str], tuple[int, ...]] = {}
        self._max_read_counts: Counter[tuple[str, str]] = Counter()

    def get_weight(self, proxy: "ModuleProxy", name: str, node_count: int) -> Tensor:
        """Return a random float32 replacement of a tensor, scaled so that nothing saturates."""
        key = proxy.variable, name
        if key not in self._shapes:
            if nn.utils.parametrize.is_parametrized(proxy.module, name):
                chains: Any = proxy.module.parametrizations
                tensor = copy.deepcopy(chains[name]).eval()()
            else:
                tensor = getattr(proxy.module, name)
            self._shapes[key] = tuple(tensor.shape)
        shape = self._shapes[key]
        if name in self.adapter.per_node_weights:
            self.node_counts.add(shape[0])
            shape = (node_count, *shape[1:])
        if (*key, shape) not in self._weights:
            # A pool [D, K, C, F] sums over all but its last axis, and a matrix over either.
            fan_in = max(math.prod(shape[:3]) if len(shape) == 4 else 1, *shape[-2:], 1)
            self._weights[(*key, shape)] = (self.randn(*shape) / fan_in**0.5).requires_grad_()
        return self._weights[(*key, shape)]

    def record_reads(self, read_counts: Counter[tuple[str, str]]) -> None:
        self._max_read_counts |= read_counts

    def add_weight_guards(self) -> None:
        """Call this after the last run."""
        guards = self.guards
        for (variable, name), shape in self._shapes.items():
            # The fused op evaluates a parametrization once, and it may be stateful or random.
            is_read_once = self._max_read_counts[variable, name] <= 1
            may_be_parametrized = is_read_once and not self.adapter.is_recurrent
            weight = guards.add_variable(f"{variable}._parameters.get({name!r})")
            guards.require(
                f"{weight}.shape == {shape} and ({weight}.dtype is dtype or dtype is None) "
                f"if {weight} is not None else {guards.add_constant(_is_tensor_compatible)}"
                f"({variable}, {name!r}, {shape}, dtype, {may_be_parametrized})"
            )


class ModuleProxy:
    """Replaces one module during one run.

    Interpreted code reads it through `load_attribute`. Adapters and PyG's message passing run
    natively, and read it through `__getattr__`.
    """

    def __init__(self, tracer: "Tracer", module: nn.Module, variable: str) -> None:
        self.tracer, self.module, self.variable = tracer, module, variable
        self.guards, self.cls = tracer.state.guards, get_original_class(module)
        self.is_container = self.cls in (nn.ModuleList, nn.Sequential)
        self.assignments: dict[str, Any] = {}
        for name in _ATTRIBUTE_PROTOCOL:
            if getattr(self.cls, name) is not getattr(nn.Module, name):
                tracer.trace.reject(f"{self.cls.__name__} overrides {name}")
        if not self.is_container and any(hasattr(self.cls, n) for n in ("__len__", "__bool__")):
            tracer.trace.reject(f"it uses the unsupported container {self.cls.__name__}")
        get_class = self.guards.add_constant(get_original_class)
        self.guards.require_value(f"{get_class}({variable})", self.cls)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.cls

    def __getattr__(self, name: str) -> Any:
        if name == "parametrizations":  # a proxy's weights are plain tensors
            raise AttributeError(name)
        value = vars(self.module).get(name)
        if name.endswith("_hooks") and isinstance(value, dict):
            self.guards.require(f"not {self.variable}.{name}")
            return MappingProxyType({})
        if name in ("inspector", "_user_args", "_fused_user_args", "_edge_user_args"):
            return value  # PyG's description of the signatures of methods that are guarded
        value = self.load_attribute(name)
        return self.tracer.create_callback(value) if type(value) is MethodType else unwrap(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_callback(self)(*args, **kwargs)

    def __iter__(self) -> Iterator["ModuleProxy"]:
        return map(self.load_attribute, self._get_child_names())

    def __len__(self) -> int:
        return len(self._get_child_names())

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def _get_child_names(self) -> list[str]:
        if not self.is_container:
            raise TypeError(f"{self.cls.__name__} is not a ModuleList or a Sequential")
        names = list(self.module._modules)
        self.guards.require(f"list({self.variable}._modules) == {names}")
        return names

    def load_forward(self) -> Any:
        """Return the method that calling this submodule runs, and guard the absence of hooks."""
        call = self.cls.__call__
        is_standard = call is nn.Module.__call__ or is_message_passing(call)
        if not is_standard or self.cls._call_impl is not nn.Module._call_impl:
            self.tracer.trace.reject(f"{self.cls.__name__} overrides __call__")
        hook_registry = self.guards.add_constant(torch_module)
        for prefix in f"{hook_registry}._global", f"{self.variable}.":
            self.guards.require(f"not ({' or '.join(prefix + name for name in _CALL_HOOKS)})")
        self.guards.require_value(f"{self.guards.add_constant(self.cls)}.__call__", call)
        return self.load_attribute("forward")

    def load_attribute(self, name: str) -> Any:
        if name in self.assignments:
            return self.assignments[name]
        module, variable = self.module, self.variable
        if name == "training":
            self.tracer.trace.reads_training = True
            self.guards.require(f"{variable}.training == {ROOT}.training")
            return self.tracer.settings.training
        member = inspect.getattr_static(self.cls, name, MISSING)
        if isinstance(member, property) or (member is not MISSING and name not in vars(module)):
            return self._load_class_member(name, member)
        if nn.utils.parametrize.is_parametrized(module, name):
            return self._load_weight(name)
        namespaces = [vars(module), *(getattr(module, registry) for registry in _REGISTRIES)]
        value = next((namespace[name] for namespace in namespaces if name in namespace), MISSING)
        if value is MISSING:
            self._guard_absence(name)
            raise AttributeError(f"{self.cls.__name__} has no attribute {name!r}")
        if name in module._modules and value is not None:
            return self._load_child(name, value)
        if isinstance(value, Tensor) and value.is_floating_point():
            return self._load_weight(name)
        if value is None and name in module._parameters:
            self.guards.require(f"{variable}._parameters.get({name!r}, MISSING) is None")
            return None
        return self._load_setting(name, value)

    def _guard_absence(self, name: str) -> None:
        # `hasattr` costs a microsecond on a module, but torch.compile does not guard `__dict__`.
        variable = self.variable
        lookups = [f"{name!r} not in {variable}.{n}" for n in ("__dict__", *_REGISTRIES)]
        self.guards.require(
            f"not hasattr({variable}, {name!r}) if is_compiling() else "
            f"{' and '.join(lookups)} and not hasattr(type({variable}), {name!r})"
        )

    def _load_class_member(self, name: str, member: Any) -> Any:
        if not isinstance(member, FunctionType | staticmethod | property):
            return self._load_setting(name, member)
        function: Any = member.__func__ if isinstance(member, staticmethod) else member
        current_class = self.guards.add_variable(f"type({self.variable})")
        expression, expected = f"{current_class}.{name}", self.guards.add_constant(function)
        if name == "forward":  # a patched class delegates to the original's
            self.guards.require(
                f"{expression} is getattr({current_class}, '_stkernels_forward', {expected})"
            )
            expression = f"{self.guards.add_constant(self.cls)}.forward"
        self.guards.require(f"{expression} is {expected}")
        self.guards.require_not_shadowed(self.variable, name)
        if isinstance(member, property):
            return self.tracer.call(member.fget, [self], {})
        return function if isinstance(member, staticmethod) else MethodType(function, self)

    def _load_child(self, name: str, child: nn.Module) -> "ModuleProxy":
        variable = self.guards.add_variable(f"{self.variable}._modules.get({name!r})")
        first_variable = self.tracer.state.variables.setdefault(id(child), variable)
        is_alias = variable != first_variable
        self.guards.require(f"{variable} is {first_variable if is_alias else 'not None'}")
        return self.tracer.get_proxy(child)

    def _load_weight(self, name: str) -> Tensor:
        weight = self.tracer.state.get_weight(self, name, self.tracer.settings.node_count)
        self.tracer.weights[self.variable, name] = weight
        self.tracer.weight_read_counts[self.variable, name] += 1
        return weight

    def _load_setting(self, name: str, value: Any) -> Any:
        state, settings = self.tracer.state, self.tracer.settings
        expression = f"getattr({self.variable}, {name!r}, MISSING)"
        is_variable = self.variable == ROOT and name in state.adapter.variable_settings
        if is_variable and isinstance(value, _NUMBERS):
            self.guards.require(f"isinstance({expression}, {self.guards.add_constant(_NUMBERS)})")
            return Opaque(name, getattr(settings, name))
        if type(value) is MethodType:
            if value.__self__ is not self.module or not is_message_passing(value.__func__):
                self.tracer.trace.reject(f"its {name} has been replaced")
            self.guards.require_value(f"getattr({expression}, '__func__', None)", value.__func__)
            return MethodType(value.__func__, self)
        value = self.tracer.admit_value(expression, value, f"{self.cls.__name__}.{name}")
        if name in _NODE_COUNT_NAMES and type(value) is int:
            state.node_counts.add(value)
            return Size(settings.node_count)
        return value

    def store_attribute(self, name: str, value: Any) -> None:
        """Record a temporary assignment. tsl's GATConv makes one, and reverts it."""
        initial = vars(self.module).get(name, MISSING)
        if initial is MISSING or not is_guardable(initial):
            self.tracer.trace.reject(f"it assigns {self.cls.__name__}.{name}")
        self.assignments.pop(name, None)
        initial = self.load_attribute(name)
        is_scalar = type(value) is type(initial) and type(value) in (int, float, str)
        if name == "training" or not (value is initial or (is_scalar and value == initial)):
            self.assignments[name] = value
