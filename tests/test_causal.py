"""Causal discovery, from Python and from the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from stkernels.forecast import Forecaster, read_graph, read_series
from stkernels.graph import causal_graph
from stkernels.graph.seasons import period_of_times, period_of_values
from stkernels.graph.trends import remove_trends

from .networks import autoregress, edges_of, precision_recall_f1, seasonal_counts, simulate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (["linear"], {}),
        (["non-monotone", "square"], {}),
        (["linear"], {"estimator": "gaussian", "lags": 3}),
        (["linear", "square"], {"lags": 2}),
    ],
)
def test_finds_chains_and_common_drivers_with_their_lags(kinds, options):
    series, edges = simulate(16, 3000, kinds, lags=options.get("lags", 1))
    graph = causal_graph(series, **options)
    assert precision_recall_f1(edges_of(graph), edges)[2] >= 0.9
    assert (graph.period, graph.notes) == (None, [])


@pytest.mark.parametrize(("estimator", "within"), [("knn", 0.03), ("gaussian", 0.02)])
def test_an_edge_weighs_its_causation_entropy(estimator, within):
    chain = []
    for own in np.random.default_rng(0).normal(size=(3, 4000)):
        chain.append(autoregress(own + 0.6 * np.roll(chain[-1], 1) if chain else own, 0.5))
    dense = causal_graph(np.stack(chain, 1), estimator=estimator, alpha=1e-4).to_dense()
    expected = torch.tensor([[0, 0, 0], [0.181395, 0, 0], [0, 0.262695, 0]])
    assert torch.equal(dense > 0, expected > 0)
    torch.testing.assert_close(dense, expected, atol=within, rtol=0)


def test_a_proxy_that_is_found_first_is_removed():
    a, b, first, second = np.random.default_rng(0).normal(size=(4, 3000))
    series = np.stack([a, b, a + b + 0.7 * first, np.roll(a + b, 1) + 0.5 * second], axis=1)
    with pytest.warns(UserWarning, match="1 series reached the cap of 1 parents"):
        assert edges_of(causal_graph(series, max_parents=1)) == {(2, 3, 1)}
    assert edges_of(causal_graph(series)) == {(0, 3, 1), (1, 3, 1)}


@pytest.mark.parametrize("estimator", ["knn", "gaussian"])
@pytest.mark.parametrize("level", [0.5, 20])
def test_false_parents_stay_at_their_level_on_seasonal_counts(estimator, level):
    counts = seasonal_counts(60, 1000, 24, level=level)
    graph = causal_graph(counts, alpha=0.1, estimator=estimator)
    assert graph.period == 24
    assert len(graph.edge_index[1].unique()) <= 12  # 6 are expected, with a deviation of 2.3


def hourly(values):
    return pd.DataFrame(values, pd.date_range("2024-01-01", periods=len(values), freq="h"))


STEPS = np.arange(2000)[:, None]
WEEKS = (100 + 60 * np.sin(2 * np.pi * STEPS / 24)) * (1 - 0.4 * (STEPS // 24 % 7 >= 5))
SHARED = {
    "weekends": lambda random: hourly(random.poisson(WEEKS, (2000, 12))),
    "weekends without times": lambda random: random.poisson(WEEKS, (2000, 12)),
    "a year": lambda random: hourly(random.normal(2 * np.sin(STEPS / 58), size=(2000, 12))),
    "a trend": lambda random: random.normal(STEPS / 500, size=(2000, 12)),
    "few cycles": lambda random: random.poisson(30 + 20 * np.sin(STEPS[:800] / 46), (800, 12)),
    "outages": lambda random: random.normal(9, size=(2000, 12)) * (STEPS**2 // 9000 % 9 > 0),
}


@pytest.mark.filterwarnings("ignore:causal_graph")
@pytest.mark.parametrize("estimator", ["knn", "gaussian"])
@pytest.mark.parametrize("shared", SHARED)
def test_what_series_share_in_time_is_no_cause(shared, estimator):
    series = SHARED[shared](np.random.default_rng(1))
    assert causal_graph(series, estimator=estimator).num_edges <= 1


TIME = np.linspace(0, 1, 200)[:, None]
# From a generator and white noise [200, 8] to independent series with one trend.
TRENDS = {
    "line": lambda random, noise: noise + 10 * TIME,
    "steep line": lambda random, noise: noise + 1000 * TIME,
    "line and autocorrelated noise": lambda random, noise: autoregress(noise, 0.9) + 50 * TIME,
    "line and season": lambda random, noise: (
        noise + 200 * TIME + 3 * np.sin(STEPS[:200] * np.pi / 6)
    ),
    "line, gaps and an outlier": lambda random, noise: np.where(
        random.random(noise.shape) < 0.15, np.nan, noise + 100 * TIME + 1e9 * (STEPS[:200] == 70)
    ),
    "parabola": lambda random, noise: noise + 20 * TIME**2,
    "growth in level and scale": lambda random, noise: np.exp(3 * TIME + 0.1 * noise),
    "level shift": lambda random, noise: noise + 10 * (TIME > 0.4),
}


@pytest.mark.parametrize("estimator", ["knn", "gaussian"])
@pytest.mark.parametrize("trend", TRENDS)
def test_shared_trend_gives_false_parents_at_rate_alpha(trend, estimator):
    false_target_count = 0
    for seed in range(10):
        random = np.random.default_rng(seed)
        series = TRENDS[trend](random, random.normal(size=(200, 8)))
        graph = causal_graph(series, estimator=estimator, alpha=0.01)
        false_target_count += len(graph.edge_index[1].unique())
    assert false_target_count <= 3  # of 80; P(Binomial(80, 0.01) > 3) < 0.01


@pytest.mark.parametrize("estimator", ["knn", "gaussian"])
def test_edges_are_found_under_a_steep_trend(estimator):
    series, edges = simulate(6, 1000, ["linear"])
    trend = 500 * np.linspace(0, 1, 1000)[:, None] ** 2
    assert edges_of(causal_graph(series + trend, estimator=estimator, alpha=1e-3)) == edges


def test_season_of_few_cycles_is_found_under_a_trend_and_is_not_part_of_it():
    season = 5 * np.sin(2 * np.pi * STEPS / 400)
    noise = np.random.default_rng(0).normal(size=(2000, 4))
    line, wave = 0.5 * STEPS, 2 * np.sin(STEPS / 170)
    assert causal_graph(noise + season + line, estimator="gaussian").period == pytest.approx(
        400, abs=4
    )
    residuals = remove_trends(noise + season + line + wave, 400) - season
    assert residuals.std(axis=0).max() < 2  # that of noise + wave is 1.7


def test_series_that_equals_its_trend_is_left_out():
    series = np.c_[TIME, 5 - 3 * TIME, np.random.default_rng(0).normal(10 * TIME, size=(200, 2))]
    with pytest.warns(UserWarning, match="2 series are constant"):
        assert causal_graph(series).num_edges == 0


@pytest.mark.parametrize("memory", [0.95, 1])
def test_a_child_does_not_seem_to_drive_a_parent_with_a_long_memory(memory):
    noise = np.random.default_rng(0).normal(size=(2, 1600, 30))
    parents = autoregress(noise[0], memory)
    children = autoregress(noise[1] + 0.5 * np.roll(parents, 1, axis=0), 0.9)
    graph = causal_graph(np.c_[parents, children][50:], estimator="gaussian")
    true = {(node, node + 30, 1) for node in range(30)}
    assert precision_recall_f1(edges_of(graph), true)[2] > 0.95


def test_a_machine_at_rest_is_still_a_cause():
    random = np.random.default_rng(0)
    pump = np.repeat(random.random(100) < 0.6, 20) * random.normal(10, 0.1, 2000)
    with pytest.warns(UserWarning, match="readings are stuck"):
        graph = causal_graph(np.c_[pump, np.roll(pump, 1) + random.normal(size=2000)])
    assert edges_of(graph) == {(0, 1, 1)}


def test_a_cause_with_many_gaps_keeps_its_edge_and_weight():
    series = np.random.default_rng(0).normal(size=(4000, 4))
    series[1:, 1] += 2 * series[:-1, 0]
    series[:3200, 0] = np.nan
    graph = causal_graph(series, alpha=1e-3)
    assert edges_of(graph) == {(0, 1, 1)}
    assert graph.weights.item() == pytest.approx(0.5 * np.log(5), abs=0.15)


def test_times_must_be_in_order_and_in_the_index():
    table = hourly(np.random.default_rng(0).normal(size=(100, 2)))
    with pytest.raises(ValueError, match="must increase"):
        causal_graph(table[::-1])
    with pytest.raises(TypeError, match="go in its index"):
        causal_graph(table.reset_index())
    with pytest.warns(UserWarning, match="not evenly spaced"):
        causal_graph(table.drop(table.index[5]))


def test_slow_series_have_no_period():
    for seed in range(20):
        assert not period_of_values(
            autoregress(np.random.default_rng(seed).normal(size=(2000, 3)), 0.98)
        )


def test_a_link_shows_through_a_strong_season():
    series, edges = simulate(6, 2000, ["linear"])
    phase = np.arange(2000)[:, None] % 48
    graph = causal_graph(series * (1 + (phase < 20)) + 30 * (phase < 20), alpha=1e-3)
    assert (graph.period, edges_of(graph)) == (48, edges)


def test_gaps_outages_and_constants_give_no_edges_and_hide_none():
    random = np.random.default_rng(0)
    linked, edges = simulate(3, 3000, ["linear"])
    series = np.hstack([linked, 50 + random.normal(size=(3000, 7))])
    series[random.random(series.shape) < 0.1] = np.nan
    series[500:900, 3:6] = series[2000:2040, 3:6] = 0  # stuck together
    series[1000:1500, 4:7] = np.nan
    series[:, 7], series[:, 8], series[20:, 9] = 0.1, np.nan, np.nan
    series[77, 0] = 1e30
    given = series.copy()
    with pytest.warns(UserWarning, match="causal_graph"):
        graph = causal_graph(series)
    assert edges_of(graph) == edges
    assert "3 series are constant or have too few readings to test" in graph.notes
    np.testing.assert_array_equal(series, given)


@pytest.mark.filterwarnings("ignore:causal_graph")
@pytest.mark.parametrize("estimator", ["knn", "gaussian"])
def test_nothing_to_find(estimator):
    walk = np.random.default_rng(0).normal(size=(500, 4)).cumsum(0)
    for series in walk, walk[:, :1], walk[:, [0, 0]], np.ones((99, 3)), np.full((99, 3), np.nan):
        graph = causal_graph(series, estimator=estimator)
        assert (graph.num_nodes, graph.num_edges) == (series.shape[1], 0)


def test_it_is_seeded_reports_progress_and_ignores_units():
    series, stages, state = simulate(5, 900, ["linear"])[0], [], torch.get_rng_state()
    with pytest.warns(UserWarning, match="used 800 of the 900 steps"):
        first, second, other = [
            causal_graph(data, max_samples=800, seed=seed, progress=lambda *a: stages.append(a))
            for data, seed in [(series, 0), (torch.tensor(series * 1024), 0), (series, 1)]
        ]
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.weights, other.weights)
    assert (stages[0], stages[-1]) == (("Finding parent 1", 1, 5), ("Checking parents", 5, 5))
    assert torch.equal(torch.get_rng_state(), state)
    empty = causal_graph(series[:, :1])
    empty.load_state_dict(first.state_dict())
    assert edges_of(empty) == edges_of(first)


@pytest.mark.parametrize(
    ("step", "period"),
    [
        ("5min", 288),
        ("h", 24),
        ("D", 7),
        ("W", 52),
        ("MS", 12),
        ("QS", 4),
        ("7min", 1440),
        ("s", None),
    ],
)
def test_the_period_of_times(step, period):
    steps = 500 if step in ("MS", "QS") else 6000
    assert (
        period_of_times(pd.date_range("2000-01-01", periods=steps, freq=step, tz="CET")) == period
    )


@pytest.mark.parametrize("period", [3, 7, 24, 96, 288])
def test_the_period_of_values(period):
    trend = np.linspace(0, 30, 4000)[:, None]
    assert period_of_values(seasonal_counts(5, 4000, period) + trend) == period


def test_pems08_has_a_daily_period(shared):
    assert period_of_values(read_series(shared / "data/pems08.npz").values[:, :, 0]) == 288


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lags": 0}, "lags must be"),
        ({"lags": 10**6}, "at most 20,000"),
        ({"lags": 60}, "needs 50 steps"),
        ({"period": 34}, "from 2 to 33"),
        ({"period": "daily"}, "period must be"),
        ({"alpha": 5}, "alpha must be"),
        ({"estimator": "ksg"}, "knn or gaussian"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        causal_graph(np.random.default_rng(0).normal(size=(100, 2)), **options)


NAMES = ["=1+1", "Zürich, $x^$", "NA"]


@pytest.fixture
def chain(command):
    times = pd.date_range("2024-01-01", periods=1500, freq="h")
    pd.DataFrame(simulate(3, 1500, ["linear"])[0], times, NAMES).to_csv("chain.csv")
    return command


def test_the_graph_command(chain):
    code, output = chain("graph chain.csv --alpha 0.0001")
    assert code == 0
    assert "period of 24 steps" in output
    table = pd.read_csv("chain_graph.csv", dtype=str, na_filter=False)
    assert table.drop(columns="weight").to_dict("list") == {
        "from": ["'=1+1", NAMES[1]],
        "to": NAMES[1:],
        "lag": ["1", "1"],
    }
    assert Path("chain_graph.png").read_bytes().startswith(b"\x89PNG")
    assert read_graph("chain_graph.csv", read_series("chain.csv")).edge_index.tolist() == [
        [0, 1],
        [1, 2],
    ]
    assert "pass --overwrite" in chain("graph chain.csv")[0]
    assert "the data itself" in chain("graph chain.csv --out chain.csv --overwrite")[0]
    assert "period must be" in chain("graph chain.csv --overwrite --period day")[0]
    assert "no period" in chain("graph chain.csv --overwrite --period none")[1]


def test_a_graph_without_edges_can_be_read_back(chain):
    np.savez("noise.npz", np.random.default_rng(0).normal(size=(200, 3)))
    assert chain("graph noise.npz --out out/edges.csv")[0] == 0
    assert read_graph("out/edges.csv", read_series("noise.npz")).num_edges == 0


def test_the_pyramid_trains_on_the_training_spans_causal_graph(chain):
    code, output = chain(
        "train chain.csv --model pyramid --out run --epochs 1 --period 12 --model-option channels=4"
    )
    assert code == 0
    assert "The graph (causal) has 2 edges" in output
    assert "period of 12 steps" in output
    expected = causal_graph(read_series("chain.csv").values[:900], period=12)
    (stored,) = Forecaster.load("run").fitted.graphs
    torch.testing.assert_close(stored.state_dict(), expected.state_dict())
    assert stored.period == 12
    error, _ = chain("train chain.csv --model pyramid --out other --graph identity --lags 2")
    assert "--lags is for the causal graph" in error
