"""The pyramid causal network, its graph convolution, and training it."""

import copy
from pathlib import Path

import pandas as pd
import pytest
import torch

from benchmarks.pyramid import with_pytorch
from stkernels.forecast import Forecaster
from stkernels.forecast.synthetic import synthetic_traffic
from stkernels.graph import Graph
from stkernels.models import PyramidCausalNet
from stkernels.nn import graph_supports
from stkernels.nn.graph_supports import GraphSupports
from stkernels.parity import differentiate

DIRECTED = torch.tensor([[9.0, 2, 0, 0], [0, 0, 4, 0], [1, 3, 0, 0], [0, 0, 0, 0]])
SYMMETRIC = DIRECTED + DIRECTED.T
SMALL = {"channels": 6, "hidden_size": 5}


def supports_of(adjacency):
    a = adjacency.double().clone().fill_diagonal_(0)
    a = a / a.max().clamp(min=1e-30) + torch.eye(len(a))
    if torch.equal(a, a.T):
        return [a / (a.sum(1, keepdim=True) * a.sum(1)).sqrt()]
    return [a / a.sum(1, keepdim=True), a.T / a.T.sum(1, keepdim=True)]


@pytest.mark.parametrize("dense_share", [0, 2])
@pytest.mark.parametrize("adjacency", [DIRECTED, SYMMETRIC, 1e-20 * SYMMETRIC, torch.eye(4)])
def test_supports(monkeypatch, adjacency, dense_share):
    monkeypatch.setattr(graph_supports, "DENSE_SHARE", dense_share)
    x = torch.randn(2, 4, 3)
    expected = [support.float() @ x for support in supports_of(adjacency)]
    torch.testing.assert_close(GraphSupports(Graph.from_dense(adjacency))(x), expected)


def test_duplicate_edges_add_up():
    graph, x = Graph([[0, 0, 1, 2], [1, 1, 0, 0]], 3, [1, 2, 3, 1]), torch.randn(3, 2)
    expected = GraphSupports(Graph.from_dense(graph.to_dense()))(x)
    torch.testing.assert_close(GraphSupports(graph)(x), expected)


def test_a_large_sparse_graph_is_never_dense():
    nodes = torch.arange(100_000)
    supports = GraphSupports(Graph(torch.stack([nodes, nodes.roll(1)]), len(nodes)))
    torch.testing.assert_close(supports(torch.ones(100_000, 1)), [torch.ones(100_000, 1)] * 2)


def network(graph=SYMMETRIC, **options):
    model = PyramidCausalNet(graph, 7, 3, 2, 3, **SMALL, **options)
    for weight in model.parameters():
        weight.data.normal_(std=0.4)
    return model


def as_specified(model, x, matrices):
    """Each step in its stated order, on [B, T, N, C], with PyTorch's own layers."""
    x = model.step_weights(x.mean(dim=(2, 3)))[..., None, None] * x
    x = model.along_time(model.lift(x).movedim(1, 3)).movedim(3, 1)
    x = x if model.node_embeddings is None else x + model.node_embeddings
    batch, steps, nodes, channels = x.shape
    supports = [torch.eye(nodes).double()] * model.blocks[0].own_term
    supports += [torch.ones(nodes, nodes).double() / nodes] * model.blocks[0].mean_term
    supports += [support for matrix in matrices for support in supports_of(matrix)]
    for block in model.blocks:
        states = with_pytorch(block.pyramid, x.transpose(1, 2).flatten(0, 1))
        merged = block.merge(states.view(batch, nodes, -1))
        thetas = block.graph_conv.weight.chunk(len(supports), dim=1)
        mixed = sum(a @ merged @ theta.T for a, theta in zip(supports, thetas, strict=True))
        x = x + block.lift(mixed).view(batch, nodes, steps, channels).transpose(1, 2)
    return model.to_output(model.to_horizon(x.movedim(1, 3)).movedim(3, 1))


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("matrices", [[SYMMETRIC], [DIRECTED], [DIRECTED, SYMMETRIC]])
def test_follows_the_specification(matrices, ours):
    model = network(matrices, node_embeddings=ours, own_term=ours, mean_term=ours)
    exact, x = copy.deepcopy(model).double(), torch.randn(2, 7, 4, 2)
    out, expected = model(x), as_specified(exact, x.double(), matrices)
    assert out.shape == (2, 3, 4, 3)
    for result in out, expected:
        result.square().sum().backward()
    torch.testing.assert_close(
        [out, *(weight.grad for weight in model.parameters())],
        [expected, *(weight.grad for weight in exact.parameters())],
        check_dtype=False,
        rtol=1e-3,
        atol=1e-4,
    )


def test_leading_axes_and_an_empty_batch():
    model, x = network(), torch.randn(2, 3, 7, 4, 2)
    torch.testing.assert_close(model(x)[1, 2], model(x[1, 2]))
    assert model(x[:0]).shape == (0, 3, 3, 4, 3)


def test_a_checkpoint_brings_its_graph():
    saved, other, x = network(DIRECTED), network(DIRECTED.T.flip(0)), torch.randn(2, 7, 4, 2)
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other(x), saved(x))


@pytest.mark.parametrize("dense_share", [0, 2])
def test_compiles_exports_and_autocasts(monkeypatch, dense_share):
    monkeypatch.setattr(graph_supports, "DENSE_SHARE", dense_share)
    torch.compiler.reset()
    model = network([DIRECTED, SYMMETRIC], blocks=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for x in torch.randn(5, 7, 4, 2).split(3):
        torch.testing.assert_close(differentiate(compiled, [x]), differentiate(model, [x]))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x)
    torch.testing.assert_close(rough.float(), model(x), rtol=0.1, atol=0.1)


def test_bad_arguments_are_named():
    for graph, message in [
        (-SYMMETRIC, "negative weight"),
        ([SYMMETRIC, torch.eye(3)], "on the same nodes"),
        ([SYMMETRIC] * 3, "one graph, or two"),
    ]:
        with pytest.raises(ValueError, match=message):
            network(graph)
    with pytest.raises(ValueError, match=r"x must have shape \[..., 7, 4, 2\]"):
        network()(torch.ones(2, 6, 4, 2))


def test_training_beats_the_last_value():
    series = synthetic_traffic(sensors=6, days=5)
    forecaster = Forecaster("pyramid", model_options=SMALL, epochs=4, graph="correlation")
    scores = forecaster.fit(series).evaluate(series)
    assert scores["test"]["mae"] < 0.8 * scores["test_last_value"]["mae"]


def test_the_command_line_with_two_graphs(command):
    pd.DataFrame({"from": ["b", "c"], "to": ["c", "d"], "weight": [1, 3]}).to_csv("roads.csv")
    code, output = command(
        "train data.csv --model pyramid --out run --epochs 1 --graph correlation "
        "--graph roads.csv --directed --model-option channels=4"
    )
    assert code == 0
    assert "The graph (correlation)" in output
    assert "The graph (roads.csv) has 2 edges" in output
    Path("roads.csv").unlink()
    code, evaluated = command("evaluate run")
    assert code == 0
    assert evaluated in output
