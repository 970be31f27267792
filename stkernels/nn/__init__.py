"""Modules: parameters, and a call to an op."""

from .agcrn import AdaptiveGraphConv, AGCRNCell, AGCRNEncoder
from .gat import GATConv
from .pyramid import PyramidGRU

__all__ = ["AGCRNCell", "AGCRNEncoder", "AdaptiveGraphConv", "GATConv", "PyramidGRU"]
