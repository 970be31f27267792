"""The fused ops. Each takes any leading batch axes."""

from .adaptive_graph_conv import adaptive_graph_conv
from .adaptive_propagate import adaptive_propagate
from .agcrn_scan import AGCRNLayer, agcrn_scan
from .conditional_mutual_information import conditional_mutual_information
from .gat_aggregate import gat_aggregate
from .gat_conv import gat_conv
from .node_adaptive_linear import node_adaptive_linear
from .node_matmul import node_matmul
from .pyramid_gru import pyramid_gru

__all__ = [
    "AGCRNLayer",
    "adaptive_graph_conv",
    "adaptive_propagate",
    "agcrn_scan",
    "conditional_mutual_information",
    "gat_aggregate",
    "gat_conv",
    "node_adaptive_linear",
    "node_matmul",
    "pyramid_gru",
]
