"""Identifies the library functions that run natively and are not interpreted."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

_TORCH_MODULES = ("torch.nn.functional", "torch.functional")
# Graph primitives, whose implementation varies with the device and the installed extensions.
_GRAPH_FUNCTIONS = {
    "torch_geometric.utils": ("remove_self_loops", "add_self_loops", "softmax", "scatter"),
    "tsl.nn.functional": ("sparse_softmax",),
}
_MESSAGE_PASSING_MODULES = ("torch_geometric.nn.conv.message_passing", "torch_geometric.nn.aggr.")


def _get_defining_module(function: FunctionType) -> str:
    """Unlike `__module__`, this is not copied by `functools.wraps`."""
    return function.__globals__.get("__name__", "")


def get_operation_name(function: Any) -> str | None:
    """Return the name of a torch operation or a graph primitive, or None for other callables."""
    if isinstance(function, BuiltinFunctionType):
        name = function.__name__
        namespaces = torch._C._VariableFunctions, torch._C._nn
        return name if any(getattr(n, name, None) is function for n in namespaces) else None
    if isinstance(function, FunctionType):
        module, name = _get_defining_module(function), function.__code__.co_name
    elif isinstance(function, torch.ScriptFunction):
        qualified_name = function.qualified_name.removeprefix("__torch__.")
        module, _, name = qualified_name.rpartition(".")
    else:
        return None
    is_graph_function = any(
        module.startswith(prefix) and name in names for prefix, names in _GRAPH_FUNCTIONS.items()
    )
    return name if module in _TORCH_MODULES or is_graph_function else None


def is_message_passing(function: Any) -> bool:
    """Return whether `function` belongs to PyG's `MessagePassing` or to an aggregation.

    These depend on a layer only through its attributes, which its proxy guards, and through its
    callbacks such as `message`, which are interpreted.
    """
    if not isinstance(function, FunctionType):
        return False
    module = _get_defining_module(function)
    if module == "torch_geometric.experimental":  # a decorator that validates arguments
        return is_message_passing(getattr(function, "__wrapped__", None))
    # PyG generates these modules from templates, for each subclass.
    is_generated = module.endswith(("_propagate", "_edge_updater"))
    is_generated = is_generated and "CollectArgs" in function.__globals__
    return is_generated or module.startswith(_MESSAGE_PASSING_MODULES)
