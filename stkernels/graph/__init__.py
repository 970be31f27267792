"""Graphs, given or estimated from data. In every adjacency matrix the row receives."""

from .causal import CausalGraph, causal_graph
from .correlation import correlation_graph
from .graph import Graph
from .information import causation_entropy, mutual_information, transfer_entropy

__all__ = [
    "CausalGraph",
    "Graph",
    "causal_graph",
    "causation_entropy",
    "correlation_graph",
    "mutual_information",
    "transfer_entropy",
]
