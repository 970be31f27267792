"""A graph that is copied, checked and prepared once."""

import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor, nn

from ..kernels.topology import Topology

MAX_NODES = 2**31 - 1
STATE_KEYS = ("edge_index", "node_count", "weights")  # in the order of Graph's arguments


def as_tensor(data: Any) -> Tensor:
    """From a tensor, or from whatever NumPy takes, a DataFrame included."""
    if isinstance(data, str):
        raise TypeError(f"expected a tensor or an array, not the text {data!r}")
    return (
        data.detach() if isinstance(data, Tensor) else torch.from_numpy(np.array(data, order="C"))
    )


def checked_edges(edge_index: Any, num_nodes: int) -> Tensor:
    """An int64 copy of `edge_index`, whose indices are all nodes."""
    if not 0 <= num_nodes <= MAX_NODES:
        raise ValueError(f"num_nodes must be from 0 to {MAX_NODES}, not {num_nodes}")
    edges = as_tensor(edge_index)
    if edges.dim() != 2 or len(edges) != 2:
        raise ValueError(f"edge_index must have shape [2, E], not {list(edges.shape)}")
    is_index = not (edges.is_floating_point() or edges.is_complex() or edges.dtype == torch.bool)
    if edges.numel() and not is_index:
        raise TypeError(f"edge_index must hold integers, not {edges.dtype}")
    # Copied into a plain tensor, since PyG's EdgeIndex is a subclass.
    edges = torch.empty(edges.shape, dtype=torch.int64, device=edges.device).copy_(edges)
    if (outside := (edges < 0) | (edges >= num_nodes)).any():
        edge = int(outside.any(0).nonzero()[0])
        sender, receiver = edges[:, edge].tolist()
        raise ValueError(
            f"edge_index is out of range: edge {edge} goes from node {sender} to node {receiver}, "
            f"but the {num_nodes} nodes are numbered from 0"
        )
    return edges


def with_self_loops(edge_index: Tensor, num_nodes: int) -> Tensor:
    """As in PyG: the edges that are no loops, then one loop for each node."""
    loops = torch.arange(num_nodes, device=edge_index.device).expand(2, -1)
    return torch.cat([edge_index[:, edge_index[0] != edge_index[1]], loops], dim=1)


class Graph(nn.Module):
    """Directed edges with optional weights. `edge_index[0]` sends, and duplicates count twice.

    It is a module, so as an attribute of a model it moves and is saved with that model. Its
    tensors are for reading: to change an edge, build another graph.
    """

    edge_index: Tensor  # [2, E]
    weights: Tensor  # [E]

    @torch.inference_mode(False)  # or no backward pass could save its tensors
    def __init__(self, edge_index: Any, num_nodes: SupportsIndex, weights: Any = None) -> None:
        super().__init__()
        self.num_nodes = operator.index(num_nodes)
        edges = checked_edges(edge_index, self.num_nodes)
        weights = torch.ones_like(edges[0]) if weights is None else as_tensor(weights)
        if weights.shape != edges.shape[1:]:
            raise ValueError(
                f"weights must have shape [{edges.shape[1]}], not {list(weights.shape)}"
            )
        weights = weights.to(edges.device, torch.float32, copy=True)
        if not weights.isfinite().all():
            raise ValueError("a weight is NaN or infinite; use 0 where there is no edge")
        self.edge_index, self.weights = edges.clone(), weights
        # Both are made now, because torch.compile could not make one later.
        self._plain = Topology.from_edges(edges, self.num_nodes)
        self._looped = Topology.from_edges(with_self_loops(edges, self.num_nodes), self.num_nodes)

    @classmethod
    def from_edge_index(cls, edge_index: Any, num_nodes: int, weights: Any = None) -> "Graph":
        """edge_index: [2, E], senders and then receivers, as in PyG."""
        return cls(edge_index, num_nodes, weights)

    @classmethod
    def from_dense(cls, adjacency: Any) -> "Graph":
        """A non-zero adjacency[i, j] is the weight of an edge from j to i."""
        if hasattr(adjacency, "tocoo"):
            return cls.from_scipy(adjacency)
        matrix = as_tensor(adjacency).to_dense()
        _require_square(matrix.shape)
        receivers, senders = matrix.nonzero().T
        return cls(torch.stack([senders, receivers]), len(matrix), matrix[receivers, senders])

    @classmethod
    def from_scipy(cls, matrix: Any) -> "Graph":
        """The graph of `matrix.toarray()`, which is never made."""
        _require_square(matrix.shape)
        entries = matrix.tocoo(copy=True)
        entries.sum_duplicates()
        entries.eliminate_zeros()
        return cls(np.stack([entries.col, entries.row]), matrix.shape[0], entries.data)

    @property
    def num_edges(self) -> int:
        return self.edge_index.shape[1]

    @property
    def density(self) -> float:
        """The share of ordered pairs of different nodes that have an edge."""
        senders, receivers = self._between_nodes()
        pairs = (receivers * self.num_nodes + senders).unique()
        return len(pairs) / max(1, self.num_nodes * (self.num_nodes - 1))

    @property
    def device(self) -> torch.device:
        return self.edge_index.device

    def isolated_nodes(self) -> list[int]:
        """The nodes that no other node sends to."""
        received = torch.bincount(self._between_nodes()[1], minlength=self.num_nodes)
        return (received == 0).nonzero()[:, 0].tolist()

    def to_dense(self) -> Tensor:
        """The weights as [N, N]. Those of duplicate edges add up."""
        senders, receivers = self.edge_index
        dense = self.weights.new_zeros(self.num_nodes, self.num_nodes)
        return dense.index_put_((receivers, senders), self.weights, accumulate=True)

    def topology(self, self_loops: bool) -> Topology:
        """What the kernels read."""
        return self._looped if self_loops else self._plain

    def extra_repr(self) -> str:
        return f"num_nodes={self.num_nodes}, num_edges={self.num_edges}"

    def _between_nodes(self) -> Tensor:
        return self.edge_index[:, self.edge_index[0] != self.edge_index[1]]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Graph":
        # Only the device follows. half() would round the weights, and to_empty() would hand the
        # kernels indices that nobody has checked.
        device = fn(self.edge_index.new_empty(0)).device
        self._plain, self._looped = self._plain.to(device), self._looped.to(device)
        self.edge_index, self.weights = self.edge_index.to(device), self.weights.to(device)
        return self

    # The tensors are no buffers: torch.export fails on those of a module that is named `graph`,
    # and DistributedDataParallel would send them at every step.
    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        saved = self.edge_index, torch.tensor(self.num_nodes, device=self.device), self.weights
        destination.update(zip((prefix + key for key in STATE_KEYS), saved, strict=True))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The saved graph replaces this one, whatever its number of edges."""
        keys, missing_keys = [prefix + key for key in STATE_KEYS], rest[2]
        missing_keys += (missing := [key for key in keys if key not in state])
        if not missing:
            edge_index, count, weights = (state[key] for key in keys)
            loaded = Graph(_indices(edge_index).to(self.device), _indices(count), weights)
            for name in ("edge_index", "num_nodes", "weights", "_plain", "_looped"):
                setattr(self, name, getattr(loaded, name))
        others = {key: value for key, value in state.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, *rest)


def is_graph_list(value: Any, other_kinds: Any = ()) -> bool:
    """Whether `value` lists graphs or matrices, and is not itself the rows of a matrix."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(v, (Graph, other_kinds)) or getattr(v, "ndim", 0) == 2 for v in value)


def _indices(saved: Tensor) -> Tensor:
    """Averaging checkpoints makes floats of a graph's integers."""
    if not saved.is_floating_point():
        return saved
    is_exact = (saved.abs() * torch.finfo(saved.dtype).eps < 1) & (
        (saved - saved.round()).abs() < 0.1
    )
    if not is_exact.all():
        raise ValueError(f"a saved graph's indices are {saved.dtype}, and may have been changed")
    return saved.round().long()


def _require_square(shape: Any) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"adjacency must have shape [N, N], not {list(shape)}")
