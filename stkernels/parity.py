"""Holds an op to the contract: results and gradients agree with the float64 reference."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import ops
from .backends import use_backend
from .graph import Graph

TOLERANCE = 2e-5  # relative L2 error, or twice PyTorch's own where that is larger


class Case(NamedTuple):
    function: Callable[..., Any]  # from tensors to a tensor or a tuple of them
    inputs: list[Tensor]


class Sizes(NamedTuple):
    batch: int = 3
    nodes: int = 19
    channels: int = 5
    features: int = 18
    embed: int = 4
    order: int = 2
    steps: int = 3
    layers: int = 2
    heads: int = 3


def _scan(x: Tensor, embeddings: Tensor, *rest: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    layers = [rest[i : i + 4] for i in range(0, len(rest) - 3, 4)]
    return ops.agcrn_scan(x, embeddings, layers, rest[-1] if len(rest) % 4 else None, **options)


def _pyramid(x: Tensor, *weights: Tensor, **options: Any) -> Tensor:
    # Each level's GRU, and then its convolution.
    grus = [weights[i : i + 4] for i in range(0, len(weights), 6)]
    convs = [weights[i : i + 2] for i in range(4, len(weights), 6)]
    return ops.pyramid_gru(x, grus, convs, **options)


def _on_graph(op: Callable[..., Any], graph: Any, x: Any, *inputs: Tensor, **options: Any) -> Any:
    if isinstance(x, Tensor) and graph.device != x.device:
        graph = graph.to(x.device)
    return op(x, *inputs[:3], graph, *inputs[3:], **options)


def make_case(
    op: str, sizes: Sizes, *, optional: bool = True, seed: int = 0, **options: Any
) -> Case:
    """Random float32 inputs for an op. `optional` adds its bias, senders or initial state.

    An attention op gets the `graph` in `options`, or else a dense mask if `optional`, and a sparse
    `Graph` if not.
    """
    generator = torch.Generator().manual_seed(seed)
    batch, nodes, channels, features, embed, order, steps, layers, heads = sizes

    def normal(*shape: int, fan_in: int = 1) -> Tensor:
        return torch.randn(shape, generator=generator) / math.sqrt(max(fan_in, 1))

    def embeddings() -> Tensor:
        # On a grid, so that scores are exact and every precision agrees on the ReLU's side.
        return (normal(nodes, embed) * 8 / max(embed, 1) ** 0.25).round() / 8

    def pools(width: int, out: int, *middle: int) -> list[Tensor]:
        fan_in = embed * width * math.prod(middle)
        return [normal(embed, *middle, width, out, fan_in=fan_in), normal(embed, out, fan_in=embed)]

    x = normal(batch, nodes, channels)
    if op.startswith("gat_"):
        draws = torch.rand(nodes, nodes, generator=torch.Generator().manual_seed(seed))
        mask = draws < (0.7 if optional else 2.5 / max(nodes, 1))
        graph = options.pop("graph", mask if optional else Graph.from_dense(mask))
        if op == "gat_aggregate":
            inputs = [normal(batch, nodes, heads, channels), *normal(2, batch, nodes, heads)]
        else:
            # On a grid, so that scores are exact and every precision agrees on their sign.
            weight = normal(heads, features, channels, fan_in=channels)
            vectors = normal(2 + optional, heads, features, fan_in=features)
            inputs = [(tensor * 16).round() / 16 for tensor in (x, weight, *vectors)]
        return Case(partial(_on_graph, getattr(ops, op), graph, **options), inputs)
    if op == "pyramid_gru":
        # The nodes stand for steps, the order for the kernel, and the layers for levels.
        inputs = [(x * 4).round() / 4]
        for _ in range(layers):
            inputs += [normal(3 * features, size, fan_in=size) for size in (channels, features)]
            inputs += normal(2, 3 * features, fan_in=4)
            # On a grid, so that sums are exact and every precision agrees on the ReLU's side.
            conv = normal(channels, channels, order, fan_in=channels * order), normal(channels)
            inputs += [(tensor * 8).round() / 8 for tensor in conv]
        return Case(partial(_pyramid, **options), inputs[:-2])
    if op == "node_matmul":
        inputs = [x, normal(nodes, channels, features), normal(nodes, features)]
    elif op == "node_adaptive_linear":
        inputs = [x, embeddings(), *pools(channels, features)]
    elif op == "adaptive_propagate":
        inputs = [x, embeddings(), embeddings()]
    elif op == "adaptive_graph_conv":
        inputs = [x, embeddings(), *pools(channels, features, order)]
    else:
        inputs = [normal(batch, steps, nodes, channels), embeddings()]
        for width in [channels + features] + [2 * features] * (layers - 1):
            inputs += pools(width, 2 * features, order) + pools(width, features, order)
        inputs.append(normal(layers, batch, nodes, features).tanh())
    function = _scan if op == "agcrn_scan" else getattr(ops, op)
    return Case(partial(function, **options), inputs if optional else inputs[:-1])


def differentiate(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The results, then the gradient of each input for fixed random gradients of the results."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = function(*leaves)
    results = [results] if isinstance(results, Tensor) else list(results)
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    return [result.detach() for result in results] + list(
        torch.autograd.grad(results, leaves, grads)
    )


def relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    difference = float((actual.to(expected) - expected).norm())
    return difference and difference / max(float(expected.norm()), 1e-300)


class Parity(NamedTuple):
    """Of the result or gradient that comes nearest to its limit."""

    error: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.error <= self.limit


def measure(case: Case, backend: str, device: torch.device) -> Parity:
    inputs = [tensor.to(device) for tensor in case.inputs]
    with use_backend("reference"):
        expected = differentiate(case.function, [tensor.double() for tensor in inputs])
        pytorch = differentiate(case.function, inputs)
    with use_backend(backend):
        actual = differentiate(case.function, inputs)
    parities = [
        Parity(relative_error(ours, exact), max(TOLERANCE, 2 * relative_error(theirs, exact)))
        for ours, theirs, exact in zip(actual, pytorch, expected, strict=True)
    ]
    return max(parities, key=lambda parity: (not parity.holds, parity.error / parity.limit))


def measure_information(backend: str, device: torch.device) -> Parity:
    # On a grid, so that distances are exact and every precision counts the same neighbours.
    values = torch.randn(500, 23, generator=torch.Generator().manual_seed(0))
    values = (values.cumsum(dim=1) * 4096).round().to(device) / 4096
    estimates = []
    for name, table in ("reference", values.double()), (backend, values):
        with use_backend(name):
            x, y, z = table[:, 3:], table[:, 2], table[:, :2]
            estimates.append(ops.conditional_mutual_information(x, y, z))
    return Parity(relative_error(estimates[1], estimates[0]), TOLERANCE)
