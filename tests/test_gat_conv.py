"""nn.GATConv against PyG's own layers."""

import copy
import pickle

import pytest
import torch

from stkernels.graph import Graph
from stkernels.nn import GATConv
from stkernels.parity import TOLERANCE, differentiate, relative_error

from .test_attention import topologies

pyg = pytest.importorskip("torch_geometric.nn")

NODES = 11
EDGES = {name: mask.nonzero().T.flip(0) for name, mask in topologies(NODES).items()}
EDGES["loops and duplicates"] = torch.randint(
    NODES, (2, 60), generator=torch.Generator().manual_seed(0)
)


def layers(**options):
    theirs = pyg.GATConv(6, 5, heads=3, **options).double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    ours = GATConv(6, 5, heads=3, **options)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    return ours, theirs.float().double()


def run(layer, x, *arguments):
    """The output, then the gradients of x and of every parameter."""
    names, parameters = zip(*sorted(layer.named_parameters()), strict=True)

    def function(x, *values):
        return torch.func.functional_call(
            layer, dict(zip(names, values, strict=True)), (x, *arguments)
        )

    return differentiate(function, [x.to(parameters[0]), *parameters])


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        # PyG adds 1e-16 to the softmax's sum, so its zero gradients are only nearly 0.
        if theirs.norm() < 1e-12:
            assert ours.norm() < 1e-12
        else:
            assert relative_error(ours.reshape(theirs.shape), theirs) <= TOLERANCE


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_self_loops": False, "negative_slope": 0.05},
        {"concat": False, "residual": True},
        {"bias": False, "residual": True},
        {"bias": False, "concat": False},
    ],
    ids=str,
)
def test_against_gatconv(cpp, name, options):
    (ours, theirs), x = layers(**options), torch.randn(NODES, 6)
    expected = run(theirs, x, EDGES[name])
    for graph in EDGES[name], EDGES[name].int(), Graph.from_edge_index(EDGES[name], NODES):
        assert_same(run(ours, x, graph), expected)


def test_triton_against_gatconv(triton):
    (ours, theirs), x, edges = layers(), torch.randn(NODES, 6), EDGES["loops and duplicates"]
    assert_same(run(ours.to(triton.device), x, edges.to(triton.device)), run(theirs, x, edges))


def test_one_node_against_gatconv(cpp):
    (ours, theirs), x, edges = layers(), torch.randn(1, 6), torch.zeros(2, 0, dtype=torch.long)
    assert_same(run(ours, x, edges), run(theirs, x, edges))


def test_scores_of_ten_thousand_against_gatconv(cpp):
    (ours, theirs), x, edges = layers(), 1e4 * torch.randn(NODES, 6), EDGES["directed"]
    actual, expected = run(ours, x, edges), run(theirs, x, edges)
    assert all(tensor.isfinite().all() for tensor in actual)
    assert_same(actual[:2], expected[:2])


@pytest.mark.parametrize("name", ["directed", "isolated", "hub", "per graph"])
@pytest.mark.parametrize("concat", [False, True])
def test_against_densegatconv(cpp, name, concat):
    ours, sparse = layers(concat=concat)
    theirs = pyg.DenseGATConv(6, 5, heads=3, concat=concat).double()
    theirs.load_state_dict(
        {k: v[None] if "att" in k else v for k, v in sparse.state_dict().items()}
    )
    mask = (topologies(NODES) | {"per graph": torch.rand(4, NODES, NODES) < 0.3})[name]
    x = torch.randn(4, NODES, 6)
    assert_same(run(ours, x, mask), run(theirs, x, mask.double()))


def test_leading_axes_equal_a_loop(cpp):
    (ours, theirs), x, edges = layers(), torch.randn(2, 3, NODES, 6), EDGES["directed"]
    expected = torch.stack([theirs(step, edges) for step in x.double().flatten(0, 1)])
    assert_same([ours(x, edges).detach()], [expected.detach()])


@pytest.mark.parametrize("add_self_loops", [False, True])
def test_attention_weights_are_pygs(cpp, add_self_loops):
    edges, x, results = EDGES["loops and duplicates"], torch.randn(NODES, 6), []
    for layer in layers(add_self_loops=add_self_loops):
        _, (used, weights) = layer(x.to(layer.bias), edges, return_attention_weights=True)
        (gradient,) = torch.autograd.grad(weights.square().sum(), layer.att_src)
        results.append((used, weights.detach(), gradient))
    assert torch.equal(results[0][0], results[1][0])
    assert_same(results[0][1:], results[1][1:])


def test_keys_and_initial_values_are_pygs():
    ours, theirs = (kind(40, 30, 20, residual=True) for kind in (GATConv, pyg.GATConv))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(own.std(), other.std(), rtol=0.1, atol=0)


def test_dropout_acts_only_in_training(cpp):
    layer, x, edges = GATConv(6, 5, dropout=0.5), torch.randn(NODES, 6), EDGES["hub"]
    assert not torch.equal(layer(x, edges), layer(x, edges))
    assert torch.equal(layer.eval()(x, edges), layer(x, edges))


def test_an_edited_edge_index_is_never_stale(cpp):
    layer, x, edges = GATConv(6, 5), torch.randn(NODES, 6), EDGES["directed"].clone()
    with torch.inference_mode():
        before = layer(x, edges)
    layer(x, edges).sum().backward()
    edges.numpy()[0, :5] = 7
    assert torch.equal(layer(x, edges), layer(x, Graph(edges, NODES)))
    assert not torch.equal(layer(x, edges), before)
    for twin in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert twin._edges.prepared is None
    edges.numpy()[1, 2] = NODES
    with pytest.raises(ValueError, match="edge 2 goes from node 7 to node 11"):
        layer(x, edges)


def test_an_edge_index_under_compile():
    torch.compiler.reset()
    layer, x = GATConv(6, 5), torch.randn(NODES, 6)
    compiled = torch.compile(layer, backend="aot_eager")
    for edges in EDGES["directed"], EDGES["hub"]:
        assert torch.equal(compiled(x, edges), layer(x, edges))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_an_edge_index_under_tracing_transforms_and_export():
    layer, x, edges = GATConv(6, 5), torch.randn(NODES, 6), EDGES["hub"]
    (expected,) = torch.autograd.grad(layer(leaf := x.clone().requires_grad_(), edges).sum(), leaf)
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x, edges).sum())(x), expected)
    torch.testing.assert_close(
        torch.jit.trace(layer, (x, edges))(x, edges.flip(0)), layer(x, edges.flip(0))
    )
    with pytest.raises(RuntimeError, match="pass a Graph"):
        torch.export.export(layer, (x, edges), strict=False)


@pytest.mark.parametrize(
    "options",
    [
        {"edge_dim": 3},
        {"fill_value": 1.0},
        {"aggr": "max"},
        {"flow": "target_to_source"},
        {"in_channels": (6, 6)},
        {"in_channels": -1},
        {"share_weights": True},
    ],
    ids=str,
)
def test_an_option_that_is_not_supported_raises(options):
    with pytest.raises((NotImplementedError, TypeError), match=next(iter(options))):
        GATConv(**{"in_channels": 6, "out_channels": 5} | options)


def test_a_call_that_is_not_supported_raises():
    layer, x, edges = GATConv(6, 5), torch.randn(NODES, 6), EDGES["hub"]
    for arguments in ((x, x), edges), (x, edges, torch.ones(3)), (x, edges, None, (NODES, 4)):
        with pytest.raises(NotImplementedError):
            layer(*arguments)
    with pytest.raises(ValueError, match=r"x must have shape \[..., N, 6\]"):
        layer(x[:, 1:], edges)
    with pytest.raises(ValueError, match=r"edge_index must have shape \[2, E\]"):
        layer(x, edges.T)
