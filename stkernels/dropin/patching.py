"""Gives a layer a subclass whose `forward` runs the fused op when the guards hold.

Unlike a `forward` on the instance, a subclass stays bound to the right object through `copy` and
`DataParallel`, and `torch.compile` traces it like any method.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from .adapters import ADAPTERS, Adapter
from .errors import UnsupportedCall, VerificationError
from .signatures import ArgumentBinder
from .tracing import get_original_class
from .verification import verify_layer

_GUARDS_ATTRIBUTE = "_stkernels_checked"  # pickled models contain this name


class _Guards:
    """Valid for a copy of the layer too, but not for an unpickled one, whose source may differ."""

    def __init__(self, check: Callable[..., bool]) -> None:
        self.check = check

    def __deepcopy__(self, memo: Any) -> "_Guards":
        return self

    def __reduce__(self) -> Any:
        return list, ()


def patch_layer(layer: nn.Module, adapter: Adapter) -> str | None:
    """Return None if `layer` was patched, and otherwise the reason."""
    unpatch_layer(layer)
    try:
        check_guards = verify_layer(layer, adapter)
    except VerificationError as error:
        return str(error)
    cls: Any = get_original_class(layer)
    _set_class(layer, _create_subclass(cls, adapter.name))
    vars(layer)[_GUARDS_ATTRIBUTE] = _Guards(check_guards)
    return None


def unpatch_layer(layer: nn.Module) -> None:
    if hasattr(type(layer), "_stkernels_class"):
        _set_class(layer, get_original_class(layer))
    for name in [name for name in vars(layer) if name.startswith("_stkernels")]:
        del vars(layer)[name]


def _set_class(layer: nn.Module, cls: type) -> None:
    if nn.utils.parametrize.is_parametrized(layer):  # that class must stay outermost
        cls = type(type(layer).__name__, (cls,), dict(vars(type(layer))))
    layer.__class__ = cls


def _should_fuse(layer: nn.Module, adapter: Adapter, values: Sequence[Any]) -> bool:
    x = values[0]
    if not isinstance(x, Tensor) or x.dim() < 2:
        return False
    is_slower = adapter.is_slower_on_cuda(x) if x.is_cuda else adapter.is_slower_on_cpu(x)
    if is_slower and not backends.is_forced():
        return False
    if backends.is_usual_on_cpu(x):
        dtype: torch.dtype | None = torch.float32
    elif torch.compiler.is_compiling() and not adapter.supports_compile:
        return False
    elif backends.choose("accelerate", x.device, x.dtype, True) == "reference":
        return False  # the op would run as plain PyTorch, as in float64 or an export
    else:
        dtype = None if torch.is_autocast_enabled(x.device.type) else x.dtype
    guards = getattr(layer, _GUARDS_ATTRIBUTE, None)  # a new instance of the subclass has none
    return isinstance(guards, _Guards) and guards.check(layer, dtype, *values)


def _remove_view_tracking(result: Any) -> Any:
    """A view does not support `detach_`. No op saves its result, so tracking is unnecessary."""
    if isinstance(result, (list, tuple)):
        return type(result)([_remove_view_tracking(item) for item in result])
    if result is None or torch.compiler.is_compiling() or result._base is None:
        return result
    return torch.ops.aten._unsafe_view.default(result, result.shape)


@functools.cache
def _create_subclass(cls: Any, adapter_name: str) -> type:
    adapter = ADAPTERS[adapter_name]
    binder = ArgumentBinder(cls, adapter)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        values = binder.bind(args, kwargs)
        if values is not None and _should_fuse(self, adapter, values):
            try:
                return _remove_view_tracking(adapter.run(self, *values))
            except UnsupportedCall:
                pass
        return cls.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: Any) -> Any:
        return create_patched_instance, (cls, adapter_name), *cls.__reduce_ex__(self, 2)[2:]

    def set_state(self: Any, state: Any) -> None:
        cls.__setstate__(self, state)
        if isinstance(state.get(_GUARDS_ATTRIBUTE), list):
            patch_layer(self, adapter)

    forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]
    forward.__doc__ = cls.forward.__doc__
    members = {"forward": forward, "__reduce_ex__": reduce, "__setstate__": set_state}
    metadata = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    subclass = type(cls)(cls.__name__, (cls,), members | metadata)
    subclass._stkernels_class, subclass._stkernels_forward = subclass, forward
    return subclass


def create_patched_instance(cls: Any, adapter_name: str) -> nn.Module:
    """Return an uninitialized patched layer. Pickled models refer to this function by name."""
    return cls.__new__(_create_subclass(cls, adapter_name))
