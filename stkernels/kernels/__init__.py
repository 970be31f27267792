"""The fused primitives that the ops are written in, once per backend."""

from .base import Kernels

__all__ = ["Kernels"]
