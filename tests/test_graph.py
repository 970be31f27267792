"""Graph, and the correlation graph."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from stkernels import ops
from stkernels.graph import Graph, correlation, correlation_graph

MATRIX = torch.tensor([[0, 2.5, 0, 0], [0, 1, 0, 0], [-3, 1, 0, 0], [0, 0, 0, 0]])


def attend(graph):
    values = torch.arange(graph.num_nodes).float().view(-1, 1, 1)
    return ops.gat_aggregate(values, values[:, 0], values[:, 0], graph)


def test_every_source_gives_the_same_graph():
    repeated = scipy.sparse.coo_array(
        ([2, 0.5, 1, -3, 1, 0], ([0, 0, 1, 2, 2, 3], [1, 1, 1, 0, 1, 3]))
    )
    graphs = [
        *map(Graph.from_dense, (MATRIX, MATRIX.numpy(), MATRIX.tolist(), pd.DataFrame(MATRIX))),
        Graph.from_dense(MATRIX.to_sparse()),
        Graph.from_scipy(scipy.sparse.csr_matrix(MATRIX.numpy())),
        Graph.from_scipy(repeated),
        Graph.from_edge_index([[1, 1, 0, 1], [0, 1, 2, 2]], 4, [2.5, 1, -3, 1]),
    ]
    for graph in graphs:
        assert torch.equal(graph.to_dense(), MATRIX)
        assert (graph.num_edges, graph.density, graph.isolated_nodes()) == (4, 3 / 12, [1, 3])
    assert repeated.nnz == 6


@given(nodes=st.integers(1, 30), edges=st.integers(0, 200), loops=st.booleans())
def test_both_directions_hold_every_edge(nodes, edges, loops):
    edge_index, spans, neighbours, mask = Graph(torch.randint(nodes, (2, edges)), nodes).topology(
        loops
    )
    for way in (0, 1):
        listed = [
            (node, other)
            for node, (begin, end) in enumerate(spans[way, 0].tolist())
            for other in neighbours[way, begin:end].tolist()
        ]
        assert listed == sorted(
            zip(edge_index[1 - way].tolist(), edge_index[way].tolist(), strict=True)
        )
    assert mask is None or mask[0].T.nonzero().tolist() == sorted(edge_index.T.tolist())


def test_it_keeps_its_own_copy():
    edges, weights = np.array([[0, 1], [1, 2]]), torch.ones(2)
    graph = Graph(edges, 3, weights)
    dense, attended = graph.to_dense(), attend(graph)
    edges += 100
    weights += 1
    assert torch.equal(graph.to_dense(), dense)
    graph.edge_index += 100  # not even this can reach a kernel
    assert torch.equal(attend(graph), attended)


def test_it_moves_and_is_saved_with_a_model():
    model = torch.nn.ModuleDict({"graph": Graph.from_dense(MATRIX / 7)})
    expected, file = attend(model.graph), io.BytesIO()
    moved = copy.deepcopy(model).to("meta").graph
    assert all(tensor.is_meta for tensor in (moved.weights, *moved.topology(True).pack()))

    torch.save(model.half().to_empty(device="cpu").state_dict(), file)
    file.seek(0)
    other = torch.nn.ModuleDict({"graph": Graph([[0], [1]], 4)})
    other.load_state_dict(state := torch.load(file, weights_only=True))
    assert torch.equal(other.graph.to_dense(), MATRIX / 7)
    assert torch.equal(attend(other.graph), expected)
    state["graph.edge_index"][0, 0] = 9
    with pytest.raises(ValueError, match="out of range"):
        other.load_state_dict(state)


def test_one_built_in_inference_mode_still_trains():
    with torch.inference_mode():
        graph = Graph.from_dense(MATRIX)
    values = torch.ones(4, 1, 1, requires_grad=True)
    ops.gat_aggregate(values, values[:, 0], values[:, 0], graph).sum().backward()
    assert values.grad.sum() == pytest.approx(3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Graph([[0, 4], [1, 2]], 4), "edge 1 goes from node 4 to node 2"),
        (lambda: Graph([[0], [-1]], 4), "out of range"),
        (lambda: Graph([[0], [2**32]], 4), "out of range"),
        (lambda: Graph([[0, 1, 2]], 4), r"shape \[2, E\]"),
        (lambda: Graph([[0.5], [1]], 4), "must hold integers"),
        (lambda: Graph([[0], [1]], -1), "num_nodes must be"),
        (lambda: Graph([[0], [1]], 2, [1, 2]), r"weights must have shape \[1\]"),
        (lambda: Graph.from_dense([[0, np.nan], [1, 0]]), "NaN"),
        (lambda: Graph.from_dense(MATRIX[1:]), r"shape \[N, N\]"),
        (lambda: correlation_graph(np.ones(9)), r"must be \[T, N\]"),
        (lambda: correlation_graph(np.ones((9, 2)), 60), "threshold must be"),
        (lambda: correlation_graph(np.full((9, 2), np.inf)), "infinite"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("missing", [0, 0.4])
def test_correlations_are_those_of_pandas(monkeypatch, missing):
    monkeypatch.setattr(correlation, "BAND_PAIRS", 50)
    random = np.random.default_rng(0)
    series = random.normal(size=(80, 3)) @ random.normal(size=(3, 12)) + random.normal(
        size=(80, 12)
    )
    series[random.random(series.shape) < missing] = np.nan
    expected = pd.DataFrame(series).corr(min_periods=20).abs().fillna(0).to_numpy() * (
        1 - np.eye(12)
    )
    expected[expected <= 0.5] = 0
    assert 0.1 < (expected > 0).mean() < 0.9
    for scaled in series, 1e9 + series, 1e-200 * series, pd.DataFrame(series):
        np.testing.assert_allclose(correlation_graph(scaled, 0.5).to_dense(), expected, atol=1e-6)


def test_constant_and_missing_series_get_no_edges():
    series = np.tile(np.sin(np.arange(100.0))[:, None], 7)
    series[:, 2:4], series[:, 4], series[5:, 5] = 0.1, np.nan, np.nan
    series[:50, 6], series[50:, :2] = 0.3, np.nan  # constant wherever the first two are present
    graph = correlation_graph(series, threshold=0)
    assert graph.edge_index.tolist() == [[0, 1], [1, 0]]
    assert graph.isolated_nodes() == [2, 3, 4, 5, 6]
