"""Graph attention on every kernel, against the float64 reference and against its definition."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stkernels import ops, use_backend
from stkernels.graph import Graph
from stkernels.parity import Case, Sizes, differentiate, make_case

from .test_ops import assert_parity

SMALL = Sizes(batch=2, nodes=9, channels=5, heads=2)


def topologies(nodes):
    generator = torch.Generator().manual_seed(0)
    directed = torch.rand(nodes, nodes, generator=generator) < 0.4
    isolated, hub = directed.clone(), torch.eye(nodes, dtype=torch.bool)
    isolated[::2], isolated[:, 1] = False, False
    hub[0], hub[:, -1] = True, True
    return {"directed": directed, "isolated": isolated, "hub": hub, "none": directed & False}


def seeded(case):
    def function(*inputs):
        torch.manual_seed(5)
        return case.function(*inputs)

    return Case(function, case.inputs)


def aggregate(sizes, **options):
    return seeded(make_case("gat_aggregate", sizes, **options))


def on(backend, case):
    return [tensor.to(backend.device) for tensor in case.inputs]


def test_the_reference_is_the_definition():
    mask = topologies(5)["isolated"]
    values, receivers, senders = (t.double() for t in aggregate(SMALL._replace(nodes=5)).inputs)
    expected = torch.zeros_like(values)
    for i, row in enumerate(mask):
        logits = torch.nn.functional.leaky_relu(receivers[:, i, None] + senders[:, row], 0.3)
        expected[:, i] = (logits.softmax(dim=1)[..., None] * values[:, row]).sum(dim=1)
    twice = Graph.from_dense(mask).edge_index.repeat(1, 2)  # equal shares again, from the lists
    for graph in mask, mask.float(), Graph.from_dense(mask), Graph(twice, 5):
        actual = ops.gat_aggregate(values, receivers, senders, graph, negative_slope=0.3)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", topologies(2))
def test_topologies(attention, name):
    graph = Graph.from_dense(topologies(SMALL.nodes)[name])
    assert_parity(aggregate(SMALL, graph=graph), attention)


@pytest.mark.parametrize("has_loop", [False, True])
def test_one_node(attention, has_loop):
    graph = Graph.from_dense([[int(has_loop)]])
    assert_parity(aggregate(SMALL._replace(nodes=1), graph=graph), attention)


@pytest.mark.parametrize("channels", [1, 16, 70, 132])
def test_several_tiles_and_chunks(attention, channels):
    graph = Graph.from_dense(topologies(37)["hub"])
    sizes = Sizes(batch=1, nodes=37, channels=channels, heads=2)
    assert_parity(aggregate(sizes, graph=graph, dropout=0.3), attention)


def test_large_scores(attention):
    case = aggregate(SMALL, graph=Graph.from_dense(topologies(SMALL.nodes)["directed"]))
    values, receivers, senders = case.inputs
    for scores in (
        [receivers * 3, senders * 3],
        [receivers * 8, senders * 8],
        [receivers.sign() * 1e4, senders.sign() * 1e4 + senders],
        [receivers + 1e4, senders - 1e4],
    ):
        assert_parity(Case(case.function, [values, *scores]), attention)


def test_a_saturated_softmax_cancels_exactly(attention):
    case = aggregate(SMALL, graph=Graph.from_dense(topologies(SMALL.nodes)["directed"]))
    values, receivers, senders = on(attention, case)
    ranks = senders.argsort(dim=1) - 4.5
    out, _, *score_grads = differentiate(case.function, [values, receivers * 1e4, ranks * 1e4])
    assert out.isfinite().all()
    assert not any(grad.any() for grad in score_grads)


@pytest.mark.parametrize("slope", [0.0, 1.0, 3.0, -0.5])
def test_any_slope(attention, slope):
    graph = Graph.from_dense(topologies(SMALL.nodes)["directed"])
    case = aggregate(SMALL, graph=graph, negative_slope=slope)
    values, receivers, senders = case.inputs
    # At slope 1 a receiver's score has no gradient, so there is nothing to be relative to.
    function = lambda v, s: case.function(v, receivers.to(v), s)  # noqa: E731
    assert_parity(Case(function, [values, senders]) if slope == 1 else case, attention)


def test_duplicate_edges_count_twice_and_drop_apart(attention):
    graph = Graph(torch.randint(SMALL.nodes, (2, 100)), SMALL.nodes)
    assert_parity(aggregate(SMALL, graph=graph, dropout=0.4), attention)


def test_a_mask_for_each_graph(attention):
    masks = torch.rand(3, SMALL.nodes, SMALL.nodes) < 0.3
    case = aggregate(SMALL._replace(batch=3), graph=masks, dropout=0.2, add_self_loops=True)
    assert_parity(case, attention)


@pytest.mark.parametrize("shape", [(2, 3), (3,), (2, 1), (1, 1)])
def test_masks_broadcast_over_the_batch(cpp, shape):
    masks = torch.rand(*shape, SMALL.nodes, SMALL.nodes) < 0.5
    inputs = [t.unflatten(0, (2, 3)) for t in aggregate(SMALL._replace(batch=6)).inputs]
    out = ops.gat_aggregate(*inputs, masks)
    for index in (0, 2), (1, 1):
        alone = ops.gat_aggregate(*(t[index] for t in inputs), masks.expand(2, 3, -1, -1)[index])
        torch.testing.assert_close(out[index], alone)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_whole_layer(attention, dropout):
    graph = Graph.from_dense(topologies(SMALL.nodes)["isolated"])
    case = make_case("gat_conv", SMALL._replace(features=8), graph=graph, dropout=dropout)
    assert_parity(seeded(case), attention)


def test_nan_reaches_only_the_neighbours(attention):
    mask = topologies(SMALL.nodes)["directed"]
    case = aggregate(SMALL, graph=Graph.from_dense(mask))
    for index in (0, 2):
        inputs = on(attention, case)
        inputs[index] = inputs[index].index_fill(
            1, torch.tensor([3]).to(attention.device), torch.nan
        )
        out = case.function(*inputs).cpu()
        assert torch.equal(out.isnan(), mask[:, 3, None, None].expand_as(out))
        torch.testing.assert_close(
            out[:, ~mask[:, 3]], case.function(*on(attention, case)).cpu()[:, ~mask[:, 3]]
        )


# The score of receivers 3 and 4, and of the senders of 3. Node 4 has no edges.
NON_FINITE_LOGITS = {
    "receiver -inf": (-torch.inf, None),
    "receiver +inf": (torch.inf, None),
    "senders -inf": (None, -torch.inf),
    "sum overflows": (-3e38, -3e38),
}


@pytest.mark.parametrize("scores", NON_FINITE_LOGITS)
def test_row_without_finite_max_logit_is_nan_unless_isolated(attention, scores):
    mask = topologies(SMALL.nodes)["isolated"]
    assert mask[3].any()
    assert not mask[4].any()
    case = aggregate(SMALL, graph=Graph.from_dense(mask))
    values, receivers, senders = case.inputs
    receiver_score, sender_score = NON_FINITE_LOGITS[scores]
    if receiver_score is not None:
        receivers[:, 3:5] = receiver_score
    if sender_score is not None:
        senders[:, mask[3]] = sender_score
    expected = torch.zeros_like(values)
    for i, row in enumerate(mask):
        logits = torch.nn.functional.leaky_relu(receivers[:, i, None] + senders[:, row], 0.2)
        expected[:, i] = (logits.softmax(dim=1)[..., None] * values[:, row]).sum(dim=1)
    assert expected[:, 3].isnan().all()

    results = differentiate(case.function, on(attention, case))
    out, grad_values, grad_receivers, grad_senders = (result.cpu() for result in results)
    torch.testing.assert_close(out, expected, equal_nan=True)
    assert grad_receivers[:, 3].isnan().all()
    assert not grad_receivers[:, 4].any()
    assert grad_values[:, mask[3]].isnan().all()
    assert grad_senders[:, mask[3]].isnan().all()


@settings(max_examples=60)
@given(
    sizes=st.builds(
        Sizes,
        batch=st.integers(2, 9),
        nodes=st.integers(4, 70),
        channels=st.integers(1, 70),
        heads=st.integers(1, 9),
    ),
    density=st.sampled_from([0.1, 0.5, 1.0]),
    per_graph=st.booleans(),
    dropout=st.sampled_from([0.0, 0.5]),
)
def test_any_size_on_the_cpu(cpu_attention, sizes, density, per_graph, dropout):
    mask = torch.rand(*[sizes.batch] * per_graph, sizes.nodes, sizes.nodes) < density
    mask[..., 0, :] = True
    assert_parity(aggregate(sizes, graph=mask, dropout=dropout), cpu_attention)


def test_one_large_graph_has_the_same_bits_on_any_number_of_threads(cpp):
    nodes, threads, runs = 3000, torch.get_num_threads(), []
    case = aggregate(Sizes(1, nodes, 16), graph=Graph(torch.randint(nodes, (2, 20_000)), nodes))
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            runs.append(differentiate(*case))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*runs, strict=True))
    assert_parity(case, cpp)


def test_nothing_is_stored_per_edge(cpp):
    nodes, sizes = 8600, Sizes(batch=2, nodes=8600, channels=2)
    with torch.profiler.profile(profile_memory=True) as profile:
        graph = Graph(torch.randint(nodes, (2, 100 * nodes)), nodes)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < nodes * nodes / 2
    case = make_case("gat_aggregate", sizes, graph=graph, dropout=0.1)
    with torch.profiler.profile(profile_memory=True) as profile:
        differentiate(*case)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * graph.num_edges


def test_dropout_is_fair_and_independent(cpp):
    # With equal scores and one-hot values, the output is the table of kept edges.
    nodes, rate = 32, 0.3
    values = torch.eye(nodes)[None, :, None].expand(50, -1, 4, -1)
    scores, full = torch.zeros(50, nodes, 4), torch.ones(nodes, nodes)
    first, second = (
        ops.gat_aggregate(values, scores, scores, full, dropout=rate) for _ in range(2)
    )
    torch.testing.assert_close(first.unique(), torch.tensor([0, 1 / nodes / (1 - rate)]))
    kept = (first > 0).double()
    assert kept.mean() == pytest.approx(1 - rate, abs=0.005)
    others = [(second > 0).double(), kept.transpose(1, 3), *(kept.roll(1, a) for a in range(4))]
    for other in others:
        assert torch.corrcoef(torch.stack([kept.flatten(), other.flatten()]))[0, 1].abs() < 0.04
    assert not ops.gat_aggregate(values, scores, scores, full, dropout=1).any()


def test_no_dropout_draws_no_number(cpp):
    case = make_case("gat_aggregate", SMALL)
    state = torch.get_rng_state()
    differentiate(*case)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("form", ["graph", "masks"])
def test_the_weights_line_up_with_their_edges(cpp, form, dropout):
    values, *scores = aggregate(SMALL).inputs
    edges = torch.randint(SMALL.nodes, (2, 30))
    graph = Graph(edges, SMALL.nodes) if form == "graph" else torch.rand(2, 9, 9) < 0.3
    out, ((senders, receivers), weights) = ops.gat_aggregate(
        values, *scores, graph, dropout=dropout, add_self_loops=True, return_attention_weights=True
    )
    messages = weights[..., None] * values[:, senders]
    torch.testing.assert_close(torch.zeros_like(out).index_add(1, receivers, messages), out)
    if not dropout:
        totals = torch.zeros_like(scores[0]).index_add(1, receivers, weights)
        torch.testing.assert_close(totals, torch.ones_like(totals))


def test_dropout_compiles_and_draws_anew():
    torch.compiler.reset()
    case = make_case("gat_conv", SMALL, optional=False, dropout=0.5)
    compiled = torch.compile(case.function, fullgraph=True, backend="aot_eager")
    assert not torch.equal(compiled(*case.inputs), compiled(*case.inputs))
    actual, expected = (differentiate(*seeded(c)) for c in (Case(compiled, case.inputs), case))
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"graph": Graph([[0], [1]], 8)}, ValueError, "graph has 8 nodes, but values has 9"),
        ({"graph": torch.ones(9, 8)}, ValueError, r"shape \[9, 9\]"),
        ({"graph": torch.ones(3, 9, 9)}, ValueError, r"broadcasts to \[2, 9, 9\]"),
        ({"graph": torch.ones(9, 9).to_sparse()}, TypeError, "a Graph or a dense mask"),
        ({"graph": torch.ones(9, 9, device="meta")}, ValueError, "graph is on meta"),
        ({"graph": torch.full((9, 9), -torch.inf).triu(1)}, ValueError, "additive mask"),
        ({"graph": None}, TypeError, "a Graph or a dense mask"),
        ({"dropout": 1.5}, ValueError, "dropout must be"),
        ({"negative_slope": torch.nan}, ValueError, "negative_slope must be"),
    ],
)
def test_a_wrong_option_is_named(options, error, message):
    with use_backend("cpp"), pytest.raises(error, match=message):
        ops.gat_aggregate(*aggregate(SMALL).inputs, **{"graph": torch.ones(9, 9)} | options)
