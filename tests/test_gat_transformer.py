"""The GAT-Transformer, alone and through training."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from stkernels.forecast import Forecaster, ForecastError
from stkernels.forecast.synthetic import synthetic_traffic
from stkernels.graph import Graph
from stkernels.models import GATTransformer
from stkernels.parity import Case, differentiate

from .test_forecast import TRAFFIC
from .test_ops import assert_parity

RING = Graph([[0, 1, 2, 3], [1, 2, 3, 0]], 4)
SMALL = {"width": 8, "heads": 2, "encoder_layers": 1}


def network(graph=RING, **options):
    """With every weight away from 0, where the heads start."""
    model = GATTransformer(graph, 6, 3, **SMALL | options)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_node": True, "gat_layers": 2},
        {"norm_first": False, "normalize_windows": False, "linear_path": False},
        {"input_dim": 3, "output_dim": 2},
        {"input_dim": 1, "output_dim": 2, "per_node": True},
    ],
    ids=str,
)
def test_shapes_parity_and_a_gradient_for_every_parameter(cpp, options):
    model, x = network(**options), torch.randn(2, 5, 6, 4, options.get("input_dim", 1))
    out = model(x)
    assert out.shape == (2, 5, 3, 4, options.get("output_dim", 1))
    torch.testing.assert_close(model(x[1, 2]), out[1, 2])
    out.square().sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    assert_parity(Case(lambda x: model.to(x.dtype)(x), [x]), cpp)


def test_information_follows_the_edges():
    model, x = network(per_node=True), torch.randn(1, 6, 4, 1, requires_grad=True)
    (gradient,) = torch.autograd.grad(model(x)[:, :, 2].sum(), x)
    assert gradient.abs().sum(dim=(0, 1, 3)).nonzero().flatten().tolist() == [1, 2]


def test_normalised_windows_follow_a_shift():
    model, x, shift = network(linear_path=False), torch.randn(2, 6, 4, 1), torch.randn(2, 1, 4, 1)
    torch.testing.assert_close(model(x + shift), model(x) + shift)


def test_isolated_nodes_are_reported_and_attention_sums_to_one():
    with pytest.warns(UserWarning, match="2 of 4 nodes are isolated.*: 0, 3"):
        model = network(Graph([[0, 0, 1], [1, 2, 2]], 4), gat_layers=2)
    assert model.isolated_nodes == [0, 3]
    for layer in (0, 1):
        attended = model.attention(torch.randn(3, 6, 4, 1), layer).to_dense()
        torch.testing.assert_close(attended.sum(dim=1), torch.ones(4))
        assert torch.equal(attended > 0, (model.graph.to_dense() + torch.eye(4)) > 0)


def test_a_checkpoint_brings_its_graph():
    model, other, x = network(), network(torch.ones(4, 4)), torch.randn(2, 6, 4, 1)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), model(x))
    assert model.to("meta").graph is not RING
    assert RING.device.type == "cpu"


def test_common_recipes_for_checkpoints():
    model, x = network(), torch.randn(2, 6, 4, 1)
    state = model.state_dict()
    with torch.device("meta"):
        empty = GATTransformer(RING, 6, 3, **SMALL)
    empty.to_empty(device="cpu").load_state_dict({k: (v + v) / 2 for k, v in state.items()})
    assert torch.equal(empty.eval()(x), model(x))
    torch.testing.assert_close(torch.func.functional_call(model, state, (x,)), model(x))


def test_attention_under_autocast_sums_to_one():
    with torch.autocast("cpu"):
        attended = network().attention(torch.randn(400, 6, 4, 1)).to_dense()
    torch.testing.assert_close(attended.sum(dim=1), torch.ones(4), rtol=0, atol=0.01)


def test_compile_and_export():
    model, x = network(), torch.randn(2, 6, 4, 1)
    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(
        differentiate(compiled, [x]), differentiate(model, [x]), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"x must have shape \[..., 6, 4, 1\]"):
        network()(torch.ones(2, 7, 4, 1))


def fit(data, **options):
    return Forecaster("gat-transformer", 6, 3, model_options=SMALL, epochs=1, **options).fit(data)


def test_training_beats_the_last_value():
    series = synthetic_traffic(sensors=6, days=5)
    forecaster = Forecaster("gat-transformer", 24, 12, model_options=SMALL, epochs=8)
    scores = forecaster.fit(series).evaluate(series)
    assert scores["test"]["mae"] < 0.9 * scores["test_last_value"]["mae"]


@pytest.mark.filterwarnings("ignore:.*isolated")
def test_the_graph_comes_from_the_training_span_alone():
    noise = np.random.default_rng(0).normal(size=(200, 3))
    changed = noise.copy()
    changed[160:] += 1000
    first, second = (fit(data, reach_back=True).fitted for data in (noise, changed))
    assert second.graphs[0].num_edges == 0
    torch.testing.assert_close(
        first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0
    )


def test_a_split_by_rows_that_reaches_back():
    values = np.arange(100.0)[:, None] ** 2
    forecaster = fit(values, split=(50, 20, 10), reach_back=True, loss="mse")
    # Every row from 70 to 79 is a label, of the 8 windows whose last inputs are 69 to 76.
    errors = np.array(
        [(last + step) ** 2 - last**2 for last in range(69, 77) for step in (1, 2, 3)]
    )
    expected = (errors**2).mean() / values[:50].var()
    assert forecaster.evaluate(values)["test_last_value"]["standardized_mse"] == pytest.approx(
        expected
    )
    with pytest.raises(ForecastError, match="takes 80 rows, but the data has 79"):
        forecaster.evaluate(values[:79])


@pytest.mark.parametrize("graph", [RING, RING.to_dense().numpy()])
def test_a_run_keeps_the_users_graph(tmp_path, graph):
    forecaster = fit(TRAFFIC, graph=graph, split=(150, 60, 60))
    forecaster.save(tmp_path)
    loaded = Forecaster.load(tmp_path)
    assert loaded.evaluate(TRAFFIC) == forecaster.evaluate(TRAFFIC)
    assert torch.equal(loaded.fit(TRAFFIC).fitted.graphs[0].to_dense(), RING.to_dense())
    with pytest.raises(ForecastError, match="4 nodes, but the data 3 series"):
        fit(TRAFFIC[:, :3], graph=graph)


def test_a_graph_with_names_follows_the_columns(tmp_path):
    table = pd.DataFrame(TRAFFIC, columns=list("abcd"))
    ring = pd.DataFrame(RING.to_dense(), list("abcd"), list("abcd")).loc[list("cadb"), list("dbca")]
    forecaster = fit(table, graph=ring)
    assert torch.equal(forecaster.fitted.graphs[0].to_dense(), RING.to_dense())
    forecaster.save(tmp_path)
    refitted = Forecaster.load(tmp_path).fit(table[list("dcba")]).fitted
    assert torch.equal(refitted.graphs[0].to_dense(), RING.to_dense().flip(0, 1))


TRAIN = "train data.csv --model gat-transformer --out run --epochs 1 --history 6 --horizon 2 "


@pytest.mark.filterwarnings("error:.*isolated")
def test_the_command_line(command):
    pd.DataFrame({"from": ["b", "c"], "to": ["c", "d"], "cost": [9, 9]}).to_csv("roads.csv")
    code, output = command(TRAIN + "--graph roads.csv --model-option width=8 --split 150,60,60")
    assert code == 0
    assert "has 4 edges; its density is 33.3%" in output
    assert "isolated, with no edge from another: [red]a\n" in output
    Path("roads.csv").unlink()
    code, evaluated = command("evaluate run")
    assert code == 0
    assert evaluated in output
    assert Forecaster.load("run").fitted.arguments["width"] == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--graph absent.csv", "absent.csv: No such file"),
        ("--graph corelation", "correlation, identity"),
        ("--graph data.csv", "the data has 4 series"),
        ("--graph identity --threshold 0.5", "for the correlation graph"),
        ("--threshold 60", "--threshold must be less than or equal to 1"),
        ("--directed", "for a graph's file"),
        ("--model agcrn --graph identity", "takes no graph"),
        ("--graph identity --graph correlation", "at most 1 graph"),
        ("--model-option width=7", "multiple of heads"),
        ("--model-option per_node=1", "must be true or false"),
        ("--model-option width=8.0", "must be a whole number"),
        ("--model-option depth=2", "depth"),
        ("--model-option width", "as in width=64"),
        ("--split 60,20,20", "as shares"),
        ("--split 200,100,100", "takes 400 rows"),
        ("--loss huber", "'mae' or 'mse'"),
    ],
)
def test_bad_input_gets_one_line(command, options, message):
    error, _ = command(TRAIN + options)
    assert message in error
    assert "\n" not in error
    assert not Path("run").exists()
