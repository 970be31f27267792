"""What only a GPU can show. `make gpu-check` runs these, and the other tests' Triton half."""

import pytest
import torch

from benchmarks.cases import capture_graph
from benchmarks.workloads import make_step
from stkernels import ops
from stkernels.graph import Graph
from stkernels.nn import GATConv
from stkernels.parity import TOLERANCE, Sizes, differentiate, make_case, measure, relative_error

from .test_ops import assert_parity, every_op

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
PEMS = Sizes(batch=64, nodes=307, channels=1, features=64, embed=10)


def on_gpu(case, device="cuda"):
    return [tensor.to(device) for tensor in case.inputs]


@every_op
def test_parity_at_pems_sizes(triton, op):
    sizes = PEMS if op == "agcrn_scan" else PEMS._replace(channels=64)
    assert_parity(make_case(op, sizes, optional=False), triton)


@every_op
def test_parity_of_two_planes_at_pems_sizes(triton, planes, op):
    test_parity_at_pems_sizes(triton, op)


def test_parity_on_large_graphs(triton):
    assert_parity(make_case("agcrn_scan", PEMS._replace(nodes=883), optional=False), triton)
    assert_parity(make_case("adaptive_propagate", Sizes(2, 5000, 64)), triton)


def test_tf32_is_as_accurate_as_pytorchs(triton, tf32):
    parity = measure(make_case("agcrn_scan", PEMS, optional=False), *triton)
    assert parity.holds, parity


@every_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_as_accurate_as_pytorchs(triton, op, dtype):
    case = make_case(op, PEMS if op == "agcrn_scan" else PEMS._replace(channels=64), optional=False)
    assert_parity(case._replace(function=torch.autocast("cuda", dtype)(case.function)), triton)


def test_repeatable_on_any_stream(triton):
    case = make_case("agcrn_scan", PEMS, optional=False)
    inputs = on_gpu(case)
    expected = differentiate(case.function, inputs)
    for _ in range(5):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert all(map(torch.equal, differentiate(case.function, inputs), expected))


def test_graph_capture(triton):
    case = make_case("agcrn_scan", PEMS, optional=False)
    leaves = [tensor.requires_grad_() for tensor in on_gpu(case)]
    step = make_step(lambda: case.function(*leaves)[0], leaves, "train")
    replay = capture_graph(step)
    with torch.no_grad():
        for leaf in leaves:
            leaf.mul_(0.5)
    assert all(map(torch.equal, replay(), step()))


def test_more_than_65535_programs(triton):
    x, weight = torch.randn(3, 70_000, 4, device="cuda"), torch.randn(70_000, 4, 5, device="cuda")
    expected = torch.einsum("bnc,ncf->bnf", x.double(), weight.double())
    assert relative_error(ops.node_matmul(x, weight), expected) <= TOLERANCE


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is one GPU")
def test_the_tensors_own_device(triton):
    case = make_case("adaptive_graph_conv", Sizes())
    first, second = (case.function(*on_gpu(case, f"cuda:{index}")) for index in range(2))
    assert torch.equal(first.cpu(), second.cpu())


@pytest.mark.parametrize(("nodes", "batch", "density"), [(21, 3072, 0.5), (307, 24, 0.03)])
def test_attention_on_many_graphs(attention, nodes, batch, density):
    graph = Graph.from_dense(torch.rand(nodes, nodes) < density)
    case = make_case("gat_conv", Sizes(batch, nodes, 64, 16, heads=4), graph=graph)
    assert_parity(case, attention)
    inputs = on_gpu(case, attention.device)
    assert all(map(torch.equal, *(differentiate(case.function, inputs) for _ in range(2))))


@pytest.mark.filterwarnings("error:stkernels")
@pytest.mark.parametrize("density", [0.05, 0.9])
def test_a_replay_draws_new_dropout(density):
    graph = Graph.from_dense(torch.rand(100, 100) < density).cuda()
    layer, x = GATConv(8, 16, 4, dropout=0.5).cuda(), torch.randn(6, 100, 8, device="cuda")
    replay = capture_graph(make_step(lambda: layer(x, graph), list(layer.parameters()), "train"))
    assert not torch.equal(replay()[0].clone(), replay()[0])


@pytest.mark.parametrize("sizes", [(9001, 20, 32, 32), (3648, 17, 64, 64), (700, 9, 40, 128)])
def test_pyramid_on_many_sequences(triton, sizes):
    case = make_case("pyramid_gru", Sizes(*sizes))
    assert_parity(case, triton)
    assert all(map(torch.equal, *(differentiate(case.function, on_gpu(case)) for _ in range(2))))


@pytest.mark.parametrize("model", ["agcrn", "gat-transformer", "pyramid"])
def test_a_replayed_training_step_follows_the_schedule(model):
    forecast = pytest.importorskip("stkernels.forecast")
    from stkernels.forecast.synthetic import synthetic_traffic

    series, scores = synthetic_traffic(sensors=40, days=3), []
    options = {"gat-transformer": {"dropout": 0.0}}.get(model)
    for cuda_graph in False, True:
        forecaster = forecast.Forecaster(
            model, 6, 3, model_options=options, epochs=2, cuda_graph=cuda_graph
        )
        scores.append(forecaster.fit(series).evaluate(series)["test"])
    assert scores[1] == pytest.approx(scores[0], rel=1e-2)
