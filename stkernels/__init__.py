"""Fused kernels for spatio-temporal forecasting in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import graph, nn, ops
    from .backends import empty_cache, use_backend
    from .dropin import accelerate, restore

__all__ = ["accelerate", "empty_cache", "graph", "nn", "ops", "restore", "use_backend"]


def __getattr__(name: str) -> Any:
    # Names load on first use, so that the command line can answer without importing torch.
    if name in ("graph", "nn", "ops", "models", "dropin"):
        return import_module(f".{name}", __name__)
    if name in ("empty_cache", "use_backend"):
        return getattr(import_module(".backends", __name__), name)
    if name in ("accelerate", "restore"):
        return getattr(import_module(".dropin", __name__), name)
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
