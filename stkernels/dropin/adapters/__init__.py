"""One adapter for each family of third-party layers."""

from torch import nn

from . import agcrn, pyg, pygat, tsl
from .base import Adapter

__all__ = ["ADAPTERS", "Adapter", "find_adapter"]

# In order of priority. Pickled models refer to these names.
ADAPTERS = {
    adapter.name: adapter
    for adapter in (
        agcrn.EncoderAdapter(),
        agcrn.CellAdapter(),
        agcrn.TemporalCellAdapter(),
        agcrn.ConvolutionAdapter(),
        tsl.EncoderAdapter(),
        tsl.CellAdapter(),
        tsl.ConvolutionAdapter(),
        tsl.GATConvAdapter(),
        pyg.GATConvAdapter(),
        pyg.DenseGATConvAdapter(),
        pygat.AttentionAdapter(),
    )
}


def find_adapter(module: nn.Module) -> Adapter | None:
    if any(cls.__module__.startswith("stkernels.nn") for cls in type(module).__mro__):
        return None
    return next((adapter for adapter in ADAPTERS.values() if adapter.matches(module)), None)
