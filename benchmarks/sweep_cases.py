"""What the sweep times: each feature through each interface, at sizes drawn from a seed."""

import math
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stkernels.graph import Graph
from stkernels.models import AGCRN

from . import foreign, gat, pyramid, rivals, workloads
from .machine import DEVICE
from .workloads import Workload

RANGES = {"batch": (1, 512), "nodes": (7, 8600), "width": (8, 256), "steps": (3, 720)}
RANGES |= {"degree": (2, 300)}
# Draws above this are drawn again, so that the rivals fit in memory and a sweep takes minutes.
MOST_MULTIPLY_ADDS = 1.2e10


class Feature(NamedTuple):
    build: Callable[..., Workload]  # from the mode and the sizes
    axes: tuple[str, ...]
    cost: Callable[..., float]  # about the rival's multiply-adds, with 100 for a value it moves
    step: Callable[[Any], Any] | None = None  # for forwards that are whole steps already


def _convolution_cost(batch: int, nodes: int, width: int) -> float:
    return nodes * (
        (batch + 60) * 2 * width**2 + nodes * (batch * width + 300) + 400 * batch * width
    )


def _scan_cost(batch: int, nodes: int, width: int, steps: int) -> float:
    return 4 * steps * (_convolution_cost(batch, nodes, width) + 5e6)


def _attention_cost(batch: int, nodes: int, width: int, degree: int) -> float:
    return batch * nodes * width * (width + 150 * min(degree, nodes))


def _op(name: str, mode: str, batch: int, nodes: int, width: int) -> Workload:
    return workloads.op(name, nodes, batch, width)


def _agcrn(mode: str, batch: int, nodes: int, width: int, steps: int) -> Workload:
    return workloads.agcrn(nodes, batch, steps, width)


def _attention(own: str, mode: str, batch: int, nodes: int, width: int, degree: int) -> Workload:
    """The op gets its values and scores ready-made, and so do its rivals."""
    heads = 4 if width >= 16 else 1
    graph = Graph.from_dense(torch.rand(nodes, nodes) < degree / nodes)
    return (gat.layers if own == "module" else gat.aggregations)(
        graph, batch, heads, width // heads
    )


def _pyramid(mode: str, batch: int, nodes: int, width: int, steps: int) -> Workload:
    return pyramid.workload(batch * nodes, steps, width)


def _dropin(family: str, mode: str, width: int, **sizes: int) -> Workload:
    return foreign.workload(
        family, foreign.Size(width=width // 4 * 4 if "gat" in family else width, **sizes)
    )


class _Hoisted(AGCRN):
    def forward(self, x: Tensor) -> Tensor:
        return rivals.hoisted(self, x)


def _forecaster(mode: str, batch: int, nodes: int, width: int, steps: int) -> Workload:
    """What `train` and `predict` run: an epoch of 4 steps with its validation, or one forecast."""
    from stkernels.forecast import Forecaster

    rows = [count + steps + 11 for count in (4 * batch, batch, 1)]
    data = np.random.default_rng(0).normal(size=(sum(rows), nodes))

    def prepare(model: type[nn.Module]) -> Callable[[], Tensor]:
        options = {"epochs": 1, "batch_size": batch, "split": rows, "learning_rate": 1e-5}
        forecaster = Forecaster(
            model,
            steps,
            12,
            model_options={"hidden_dim": width},
            period="none",
            device=DEVICE,
            **options,
        )
        if mode == "train":
            return lambda: torch.tensor(forecaster.fit(data).fitted.state.best_loss)
        forecaster.fit(data)
        return lambda: torch.tensor(forecaster.predict(data).to_numpy())

    return Workload({"stkernels": prepare(AGCRN), "hoisted": prepare(_Hoisted)}, [], batch, 0)


_LAYER, _SCAN = ("batch", "nodes", "width"), ("batch", "nodes", "width", "steps")
_GRAPHS = (*_LAYER, "degree")
FEATURES = {
    "op node_matmul": Feature(
        partial(_op, "node_matmul"),
        _LAYER,
        lambda batch, nodes, width: nodes * width * ((batch + 60) * width + 400 * batch),
    ),
    **{
        f"op {name}": Feature(partial(_op, name), _LAYER, _convolution_cost)
        for name in ("node_adaptive_linear", "adaptive_propagate", "adaptive_graph_conv")
    },
    "op gat_aggregate": Feature(partial(_attention, "op"), _GRAPHS, _attention_cost),
    "module AGCRN": Feature(_agcrn, _SCAN, _scan_cost),
    "module GATConv": Feature(partial(_attention, "module"), _GRAPHS, _attention_cost),
    "module PyramidGRU": Feature(
        _pyramid,
        _SCAN,
        lambda batch, nodes, width, steps: (
            steps * (batch * nodes * 12 * width * (width + 100) + 5e6)
        ),
    ),
    "drop-in AGCRN": Feature(partial(_dropin, "agcrn_encoder"), _SCAN, _scan_cost),
    "drop-in tsl's AGCRN": Feature(partial(_dropin, "tsl_encoder"), _SCAN, _scan_cost),
    "drop-in PyG's GATConv": Feature(partial(_dropin, "pyg_gat"), _GRAPHS, _attention_cost),
    "drop-in DenseGATConv": Feature(
        partial(_dropin, "pyg_dense_gat"),
        _GRAPHS,
        lambda batch, nodes, width, degree: batch * nodes * (nodes * (width + 2000) + width**2),
    ),
    "train and predict": Feature(
        _forecaster,
        _SCAN,
        lambda **sizes: 4 * _scan_cost(**sizes),
        lambda forward: lambda: (forward(),),
    ),
}


def draw(name: str, seed: int, count: int) -> Iterator[dict[str, int]]:
    """Each size is log-uniform over its range. Most such draws are small, so half must be large."""
    feature, random = FEATURES[name], np.random.default_rng([seed, zlib.crc32(name.encode())])
    while count:
        sizes = {
            axis: round(math.exp(random.uniform(*np.log(RANGES[axis])))) for axis in feature.axes
        }
        least = MOST_MULTIPLY_ADDS / 10 if count % 4 in (1, 2) else 0
        if least <= feature.cost(**sizes) <= MOST_MULTIPLY_ADDS:
            torch.manual_seed(seed)
            count -= 1
            yield sizes
