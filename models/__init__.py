"""Forecasting networks: [B, T, N, C] -> [B, horizon, N, out]."""

from .agcrn import AGCRN
from .gat_transformer import GATTransformer
from .pyramid import PyramidCausalNet

__all__ = ["AGCRN", "GATTransformer", "PyramidCausalNet"]
