"""A layer of each foreign family, with arguments to call it on: real if it is installed."""

import copy
import importlib.util
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock, patch

import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import stkernels

from . import stand_ins
from .machine import DEVICE
from .workloads import Workload


class Size(NamedTuple):
    batch: int = 64
    nodes: int = 307
    steps: int = 12
    width: int = 64  # a multiple of 4
    embed: int = 10
    degree: int = 9


@cache
def temporal() -> ModuleType:
    """Only the one file, since importing the package needs torch-sparse."""
    package = importlib.util.find_spec("torch_geometric_temporal")
    if not package or not package.origin:
        pytest.skip("torch-geometric-temporal is not installed")
    path = Path(package.origin).parent / "nn/recurrent/agcrn.py"
    spec = importlib.util.spec_from_file_location("temporal_agcrn", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def tsl() -> Any:
    """PyG's scatter serves in place of torch-scatter and torch-sparse, which have no wheels."""
    scatter = pytest.importorskip("torch_geometric.utils").scatter
    absent = {
        "torch_sparse": MagicMock(SparseTensor=sys.modules["torch_geometric.typing"].SparseTensor),
        "torch_scatter": MagicMock(
            scatter=lambda src, index, dim, **options: scatter(src, index, dim, **options)
        ),
        "torch_scatter.utils": SimpleNamespace(broadcast=lambda index, src, dim: index),
    }
    sys.modules.update(absent)
    try:
        with warnings.catch_warnings(), patch("torch.jit.script", lambda function: function):
            warnings.simplefilter("ignore")
            pytest.importorskip("tsl.nn.blocks.encoders")
    finally:
        for name in absent:
            del sys.modules[name]
    return sys.modules["tsl.nn"]


def pyg() -> Any:
    return pytest.importorskip("torch_geometric.nn")


def _embeddings(s: Size) -> Tensor:
    return torch.randn(s.nodes, s.embed) / s.embed**0.5


def _signal(s: Size) -> Tensor:
    return torch.randn(s.batch, s.nodes, s.width)


def _sequence(s: Size) -> Tensor:
    return torch.randn(s.batch, s.steps, s.nodes, 1)


def _edges(s: Size) -> Tensor:
    return torch.randint(s.nodes, (2, s.degree * s.nodes))


def _edges_of_batch(s: Size) -> Tensor:
    return (_edges(s)[:, None] + s.nodes * torch.arange(s.batch)[:, None]).flatten(1)


def _adjacency(s: Size) -> Tensor:
    return torch.eye(s.nodes).index_put_(tuple(_edges(s)), torch.tensor(1.0))


def _cell(s: Size) -> tuple[Tensor, ...]:
    return _signal(s), _signal(s).tanh(), _embeddings(s)


def _temporal_cell(s: Size) -> tuple[Tensor, ...]:
    return _signal(s), _embeddings(s), _signal(s).tanh()


Maker = Callable[[Size], tuple[nn.Module, tuple[Tensor, ...]]]
STAND_INS: dict[str, Maker] = {
    "agcrn_encoder": lambda s: (
        stand_ins.Encoder(1, s.width, 2, 2, s.embed),
        (_sequence(s), torch.zeros(2, s.batch, s.nodes, s.width), _embeddings(s)),
    ),
    "agcrn_cell": lambda s: (stand_ins.Cell(s.width, s.width, 2, s.embed), _cell(s)),
    "agcrn_convolution": lambda s: (
        stand_ins.Convolution(s.width, s.width, 2, s.embed),
        (_signal(s), _embeddings(s)),
    ),
    "temporal_cell": lambda s: (
        stand_ins.TemporalCell(s.width, s.width, 2, s.embed),
        _temporal_cell(s),
    ),
    "tsl_encoder": lambda s: (
        stand_ins.TslEncoder(1, s.width, 2, s.embed, s.nodes),
        (_sequence(s),),
    ),
    "tsl_cell": lambda s: (stand_ins.TslCell(s.width, s.width, s.embed, s.nodes), _cell(s)),
    "tsl_convolution": lambda s: (
        stand_ins.TslConvolution(s.width, s.width, s.embed, s.nodes),
        (_signal(s), _embeddings(s)),
    ),
    "tsl_gat": lambda s: (
        stand_ins.TslAttention(s.width, s.width // 4, 4),
        (_signal(s), _edges(s)),
    ),
    "pygat": lambda s: (
        stand_ins.DenseAttention(s.width, s.width // 4),
        (torch.randn(9 * s.nodes, s.width), _adjacency(s._replace(nodes=9 * s.nodes))),
    ),
}
REAL: dict[str, Maker] = {
    "temporal_cell": lambda s: (
        temporal().AGCRN(s.nodes, s.width, s.width, 2, s.embed),
        _temporal_cell(s),
    ),
    "tsl_encoder": lambda s: (
        tsl().blocks.encoders.AGCRN(1, s.embed, s.width, s.nodes, 2),
        (_sequence(s),),
    ),
    "tsl_cell": lambda s: (tsl().layers.AGCRNCell(s.width, s.embed, s.width, s.nodes), _cell(s)),
    "tsl_convolution": lambda s: (
        tsl().layers.AdaptiveGraphConv(s.width, s.embed, s.width, s.nodes),
        (_signal(s), _embeddings(s)),
    ),
    "tsl_gat": lambda s: (tsl().layers.GATConv(s.width, s.width, 4), (_signal(s), _edges(s))),
    "pyg_gat": lambda s: (
        pyg().GATConv(s.width, s.width // 4, 4),
        (_signal(s).flatten(0, 1), _edges_of_batch(s)),
    ),
    "pyg_dense_gat": lambda s: (
        pyg().DenseGATConv(s.width, s.width // 4, 4),
        (_signal(s), _adjacency(s)),
    ),
}


def workload(family: str, size: Size) -> Workload:
    torch.manual_seed(0)
    try:
        layer, arguments = (STAND_INS | REAL)[family](size)
    except pytest.skip.Exception:
        if family not in STAND_INS:
            raise
        layer, arguments = STAND_INS[family](size)
    layer, arguments = layer.to(DEVICE), tree_map_only(Tensor, lambda t: t.to(DEVICE), arguments)
    if "gat" not in family and family != "tsl_encoder":
        next(a for a in arguments if a.dim() == 2).requires_grad_()  # the embeddings
    # A copy that shares the parameters.
    shared = {id(weight): weight for weight in layer.parameters()}
    fast = stkernels.accelerate(copy.deepcopy(layer, shared), report=_require_all)
    forwards = {
        "stkernels": lambda: tree_leaves(fast(*arguments))[0],
        "before": lambda: tree_leaves(layer(*arguments))[0],
    }
    leaves = [*layer.parameters(), *(a for a in arguments if a.requires_grad)]
    return Workload(forwards, leaves, size.batch, flops=0)


def _require_all(report: Any) -> None:
    assert report.changed and not report.left, report  # noqa: PT018


SUITE = {
    f"dropin_{family}-{size.nodes}x{size.batch}": (partial(workload, family, size), ["before"])
    for size in (Size(), Size(batch=4, nodes=20, degree=3))
    for family in STAND_INS | REAL
}
