"""Graph attention's workloads: a layer of 4 heads of 16 on 64 channels, and its rivals."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from stkernels import ops
from stkernels.graph import Graph
from stkernels.nn import GATConv

from .machine import DEVICE, ROOT
from .workloads import Workload

DATA = ROOT.parent / "shared" / "data"

# Nodes, graphs, and the percentage of pairs that are edges.
RANDOM = [
    (21, 3072, 100),
    (307, 192, 3),
    (307, 96, 40),
    (7, 3072, 30),
    (7, 3072, 100),
    (21, 3072, 30),
    (50, 768, 10),
    (50, 768, 60),
    (170, 192, 92),
    (307, 192, 1),
    (307, 96, 100),
    (883, 24, 1),
    (883, 24, 10),
    (883, 24, 100),
    (21, 32, 30),
]
ROADS = {
    "pems08": (170, 192, "pems08_distance.csv"),
    "los": (207, 192, "los_adj.csv"),
    "pems04": (307, 192, "pems04_edges.csv"),
    "pems03": (358, 192, "pems03_edges.csv"),
    "pems07": (883, 48, "pems07_edges.csv"),
}
LARGE = 100_000, 1, 15  # nodes, graphs and degree

# Beyond these a rival takes many gigabytes, and the other of PyG's layers is the faster one.
MAX_EDGES, MAX_PAIRS = 3_000_000, 40_000_000


def rivals(nodes: int, graphs: int, edges: float) -> list[str]:
    dense = ["DenseGATConv", "dense+compile"] * (graphs * nodes**2 <= MAX_PAIRS)
    return ["GATConv"] * (graphs * edges <= MAX_EDGES) + dense


def dense_aggregation(values: Tensor, receivers: Tensor, senders: Tensor, absent: Tensor) -> Tensor:
    """Heads first, so that the softmax and the product run over the last axis."""
    logits = leaky_relu(receivers.mT[..., None] + senders.mT[:, :, None], 0.2)
    weights = logits.masked_fill(absent, -torch.inf).softmax(dim=3)
    return (weights @ values.transpose(1, 2)).transpose(1, 2)


def sparse_aggregation(values: Tensor, receivers: Tensor, senders: Tensor, edges: Tensor) -> Tensor:
    """As PyG does it, but with one list of edges for all graphs."""
    from torch_geometric.utils import softmax

    sending, receiving = edges
    logits = leaky_relu(
        receivers.index_select(1, receiving) + senders.index_select(1, sending), 0.2
    )
    weights = softmax(logits, receiving, num_nodes=values.shape[1], dim=1)
    messages = values.index_select(1, sending) * weights[..., None]
    return torch.zeros_like(values, dtype=messages.dtype).index_add_(1, receiving, messages)


def _projections(layer: GATConv, x: Tensor) -> list[Tensor]:
    values = layer.lin(x).unflatten(2, (layer.heads, -1))
    return [values, *((values * vector).sum(3) for vector in (layer.att_dst, layer.att_src))]


def dense_pytorch(layer: GATConv, x: Tensor, absent: Tensor) -> Tensor:
    return dense_aggregation(*_projections(layer, x), absent).flatten(2) + layer.bias


def aggregations(graph: Graph, graphs: int, heads: int, channels: int) -> Workload:
    graph, nodes = graph.to(DEVICE), graph.num_nodes
    shapes = (graphs, nodes, heads, channels), *[(graphs, nodes, heads)] * 2
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    edges = graph.topology(self_loops=True).edge_index
    forwards = {
        "stkernels": partial(ops.gat_aggregate, *inputs, graph, add_self_loops=True),
        "sparse": partial(sparse_aggregation, *inputs, edges),
    }
    if _is_dense_enough(nodes, graphs, edges.shape[1]):
        forwards["dense"] = partial(dense_aggregation, *inputs, Graph(edges, nodes).to_dense() == 0)
    return Workload(forwards, inputs, graphs, 2 * graphs * heads * channels * edges.shape[1])


def _is_dense_enough(nodes: int, graphs: int, edges: int) -> bool:
    """Below this the dense forms are several times slower than the sparse ones."""
    return graphs * nodes**2 <= MAX_PAIRS and edges >= 0.005 * nodes**2


def layers(graph: Graph, graphs: int, heads: int, channels: int) -> Workload:
    is_dense = _is_dense_enough(graph.num_nodes, graphs, graph.num_edges + graph.num_nodes)
    whole = workload(graph, graphs, heads, channels, needs_sparse=not is_dense)
    kept = ("stkernels", "GATConv", *("DenseGATConv", "dense") * is_dense)
    return whole._replace(forwards={k: v for k, v in whole.forwards.items() if k in kept})


def workload(
    graph: Graph, graphs: int, heads: int = 4, channels: int = 16, needs_sparse: bool = False
) -> Workload:
    """Rivals get their graph ready-made, with its self loops, so that they do not add any."""
    pyg = pytest.importorskip("torch_geometric.nn")
    torch.manual_seed(0)
    graph, nodes, width = graph.to(DEVICE), graph.num_nodes, heads * channels
    layer = GATConv(width, channels, heads).to(DEVICE)
    x = torch.randn(graphs, nodes, width, device=DEVICE, requires_grad=True)
    edge_index = graph.topology(self_loops=True).edge_index
    names = rivals(nodes, graphs, edge_index.shape[1])

    def borrowing(rival: torch.nn.Module) -> torch.nn.Module:
        for name in ("att_src", "att_dst", "bias"):
            setattr(rival, name, getattr(layer, name))
        rival.lin.weight = layer.lin.weight
        return rival

    forwards = {"stkernels": partial(layer, x, graph)}
    if needs_sparse or "GATConv" in names:
        sparse = borrowing(pyg.GATConv(width, channels, heads, add_self_loops=False))
        copies = (
            edge_index[:, None] + nodes * torch.arange(graphs, device=DEVICE)[:, None]
        ).flatten(1)
        forwards["GATConv"] = lambda: sparse(x.flatten(0, 1), copies).view_as(x)
    if "DenseGATConv" in names:
        dense = borrowing(pyg.DenseGATConv(width, channels, heads))
        adjacency = Graph(edge_index, nodes).to_dense()
        forwards["DenseGATConv"] = partial(dense, x, adjacency, add_loop=False)
        forwards["dense"] = partial(dense_pytorch, layer, x, adjacency == 0)

    with torch.no_grad():
        inputs = _projections(layer, x)
    # The bias starts at 0, so the op's output is the layer's.
    forwards["op"] = lambda: ops.gat_aggregate(*inputs, graph, add_self_loops=True).flatten(2)
    flops = 2 * graphs * width * (nodes * width + edge_index.shape[1])
    own_leaves = {"op": [tensor.requires_grad_() for tensor in inputs]}
    return Workload(forwards, [x, *layer.parameters()], graphs, flops, own_leaves)


def random_graph(nodes: int, graphs: int, percent: int) -> Workload:
    draws = torch.rand(nodes, nodes, generator=torch.Generator().manual_seed(0))
    return workload(Graph.from_dense(draws < percent / 100), graphs)


def road_graph(nodes: int, graphs: int, file: str) -> Workload:
    if not DATA.is_dir():
        pytest.skip("the folder of shared data is absent")
    from stkernels.forecast import Series, read_graph

    ids = Path(DATA, file.replace("edges.csv", "ids.txt"))
    names = ids.read_text().split() if ids.suffix == ".txt" and ids.exists() else None
    return workload(read_graph(DATA / file, Series(np.zeros((1, nodes)), names)), graphs)


def large_graph(nodes: int, graphs: int, degree: int) -> Workload:
    edges = torch.randint(nodes, (2, degree * nodes), generator=torch.Generator().manual_seed(0))
    return workload(Graph(edges, nodes), graphs)


# By name: the builder, and the contenders beside stkernels.
SUITE = {
    **{
        f"gat-{n}x{b}x{percent}": (
            partial(random_graph, n, b, percent),
            ["op", *rivals(n, b, n + n * n * percent / 100)],
        )
        for n, b, percent in RANDOM
    },
    **{
        f"gat_{name}-{n}x{b}": (partial(road_graph, n, b, file), ["op", *rivals(n, b, 0)])
        for name, (n, b, file) in ROADS.items()
    },
    f"gat_large-{LARGE[0]}x{LARGE[1]}": (partial(large_graph, *LARGE), ["op", "GATConv"]),
}
