"""Runs a third-party layer in a restricted bytecode interpreter that denies by default.

A run that completes can have depended only on the state that `LayerState` guards, the training
mode, the ranks of its arguments and the sizes in `Trace.pins`.
"""

from .modules import ROOT, LayerState, ProbeSettings, get_original_class
from .tracer import Tracer
from .values import Trace

__all__ = ["ROOT", "LayerState", "ProbeSettings", "Trace", "Tracer", "get_original_class"]
