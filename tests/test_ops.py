"""The contract of every op: parity, edge cases and errors."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stkernels import ops, use_backend
from stkernels.diagnostics import OPS
from stkernels.ops.adaptive_propagate import adjacency
from stkernels.parity import (
    TOLERANCE,
    Case,
    Sizes,
    differentiate,
    make_case,
    measure,
    relative_error,
)

TINY = Sizes(batch=2, nodes=3, channels=2, features=3, embed=3, steps=2)
every_op = pytest.mark.parametrize("op", OPS)
any_sizes = st.builds(
    Sizes,
    batch=st.integers(1, 20),
    nodes=st.integers(2, 40),
    channels=st.integers(1, 35),
    features=st.integers(3, 35),
    embed=st.integers(2, 12),
    order=st.integers(1, 4),
    steps=st.integers(1, 7),
    layers=st.integers(1, 3),
    heads=st.integers(1, 5),
)


def assert_parity(case, backend):
    parity = measure(case, *backend)
    assert parity.holds, parity


def first_result(case, inputs):
    results = case.function(*inputs)
    return results if isinstance(results, torch.Tensor) else results[0]


@every_op
@pytest.mark.parametrize("optional", [False, True])
def test_parity(backend, op, optional):
    assert_parity(make_case(op, TINY, optional=optional), backend)


@every_op
def test_parity_at_real_widths(every_cpp, op):
    assert_parity(make_case(op, Sizes(33, 70, 64, 64, embed=10)), every_cpp)


@every_op
@settings(max_examples=30)
@given(sizes=any_sizes, optional=st.booleans())
def test_parity_at_any_size(cpp, op, sizes, optional):
    assert_parity(make_case(op, sizes, optional=optional), cpp)


# One axis at a time: with all at 1, a gradient is a single sum, which can cancel to nearly 0.
@every_op
@pytest.mark.parametrize("axis", Sizes._fields)
def test_an_axis_of_one(cpp, op, axis):
    assert_parity(make_case(op, Sizes(**{axis: 1})), cpp)


@pytest.mark.parametrize("order", [1, 4])
def test_chebyshev_order(backend, order):
    assert_parity(make_case("adaptive_graph_conv", TINY._replace(order=order)), backend)


@pytest.fixture
def narrow_bands(monkeypatch):
    monkeypatch.setattr(adjacency, "WHOLE_NODES", 0)
    monkeypatch.setattr(adjacency, "BAND_ROWS", 4)


@pytest.mark.parametrize("channels", [3, 32, 49])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("banded", [False, True])
def test_propagation(backend, request, channels, transpose, banded):
    if banded:
        request.getfixturevalue("narrow_bands")
    sizes = TINY._replace(nodes=9, channels=channels)
    assert_parity(make_case("adaptive_propagate", sizes, transpose=transpose), backend)


@pytest.mark.parametrize("op", ["adaptive_graph_conv", "agcrn_scan"])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_banded_graph(cpp, narrow_bands, op, order):
    assert_parity(make_case(op, Sizes(order=order)), cpp)


def test_a_large_graph_is_never_stored(cpp):
    nodes = 3000
    case = make_case("adaptive_propagate", Sizes(batch=1, nodes=nodes))
    with torch.profiler.profile(profile_memory=True) as profile:
        differentiate(case.function, case.inputs)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < nodes * nodes
    assert_parity(case, cpp)


@every_op
def test_leading_axes(cpp, op):
    case = make_case(op, Sizes(batch=6), optional=False)
    count = 3 if op == "gat_aggregate" else 1
    batched, rest = case.inputs[:count], case.inputs[count:]
    flat = first_result(case, case.inputs)
    assert flat.is_contiguous()
    assert torch.equal(
        first_result(case, [x.unflatten(0, (2, 3)) for x in batched] + rest),
        flat.unflatten(0, (2, 3)),
    )
    torch.testing.assert_close(first_result(case, [x[0] for x in batched] + rest), flat[0])


@every_op
def test_any_strides(cpp, op):
    case = make_case(op, Sizes(channels=32))

    def scattered(*inputs):
        views = [torch.stack([t.transpose(0, -1)] * 2, -1)[..., 0].transpose(0, -1) for t in inputs]
        return first_result(case, views).sum(0)  # hands back a gradient of stride 0

    assert_parity(Case(scattered, case.inputs), cpp)


@every_op
@pytest.mark.parametrize("axis", ["batch", "nodes", "channels", "features", "embed", "heads"])
def test_empty_axis(cpp, op, axis):
    case = make_case(op, TINY._replace(**{axis: 0}))
    if op == "pyramid_gru" and axis in ("nodes", "channels", "features"):
        with pytest.raises(ValueError, match="at least one"):  # as nn.GRU does
            case.function(*case.inputs)
    else:
        assert_parity(case, cpp)


def test_empty_batch(triton):
    assert_parity(make_case("agcrn_scan", TINY._replace(batch=0, layers=1)), triton)


@every_op
def test_nan_reaches_the_same_outputs_as_in_pytorch(cpp, op):
    case = make_case(op, TINY)
    for index in range(len(case.inputs)):
        inputs = [tensor.clone() for tensor in case.inputs]
        inputs[index].view(-1)[1] = torch.nan
        with use_backend("reference"):
            expected = first_result(case, inputs).isnan()
        assert expected.any()
        assert torch.equal(first_result(case, inputs).isnan(), expected)


@every_op
def test_same_bits_on_any_number_of_threads(cpp, op):
    case, threads, runs = make_case(op, Sizes(40, 50, 20, 33)), torch.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            runs.append(differentiate(case.function, case.inputs))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*runs, strict=True))


@every_op
def test_inputs_and_gradients_are_left_alone(cpp, op):
    case = make_case(op, Sizes(batch=1))
    leaves = [tensor.clone().requires_grad_() for tensor in case.inputs]
    results = case.function(*leaves)
    results = [results] if isinstance(results, torch.Tensor) else results
    grads = [torch.ones_like(result) for result in results]
    first = torch.autograd.grad(results, leaves, grads, retain_graph=True)
    second = torch.autograd.grad(results, leaves, grads)
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, leaves, case.inputs))
    assert all((grad == 1).all() for grad in grads)


@every_op
def test_gradient_of_one_input_alone(cpp, op):
    case = make_case(op, TINY)
    for index, leaf in enumerate(case.inputs):
        before, after = case.inputs[:index], case.inputs[index + 1 :]
        assert_parity(Case(lambda t, b=before, a=after: with_types_of(t, case, b, a), [leaf]), cpp)


def with_types_of(tensor, case, before, after):
    return case.function(*(t.to(tensor) for t in (*before, tensor, *after)))


@every_op
def test_a_wrong_argument_is_named(op):
    case = make_case(op, Sizes())
    names = {
        "node_matmul": "x weight bias",
        "adaptive_propagate": "x embeddings sender_embeddings",
        "gat_aggregate": "values receiver_scores sender_scores",
        "gat_conv": "x weight receiver_vectors sender_vectors bias",
        "pyramid_gru": "x grus[0].weight_ih grus[0].weight_hh grus[0].bias_ih grus[0].bias_hh",
        "agcrn_scan": "x embeddings layers[0].gate_weight_pool layers[0].gate_bias_pool",
    }.get(op, "x embeddings weight_pool bias_pool")
    for index, name in enumerate(names.split()):
        good = case.inputs[index]
        faults = [
            (good.long(), TypeError),
            (good.tolist(), TypeError),
            (good.flatten() if good.dim() > 1 else good[None], ValueError),
        ]
        if index:
            faults += [
                (
                    good[..., 1:] if op == "gat_conv" or "weight_ih" in name else good[1:],
                    ValueError,
                ),
                (good.double(), TypeError),
                (good.to("meta"), ValueError),
            ]
        for bad, error in faults:
            with pytest.raises(error, match=f"{op}: {re.escape(name)} "):
                case.function(*case.inputs[:index], bad, *case.inputs[index + 1 :])


def test_denormals_are_flushed_only_inside_a_kernel(cpp):
    tiny = torch.full((1, 1, 1), 1e-20)
    assert ops.node_matmul(tiny, tiny) == 0
    assert tiny * tiny > 0


@every_op
def test_batch_size_affects_only_grid_axis_0(triton, op, monkeypatch):
    """CUDA limits grid axes 1 and 2 to 65,535 blocks, which the interpreter does not enforce."""
    grids = []
    kernels = type(triton.kernels)
    monkeypatch.setattr(kernels, "launch", lambda self, launch: grids.append(launch.grid))
    monkeypatch.setattr(kernels, "checked_devices", ())  # self-tests need real launches

    def get_max_extent(batch_size, is_dense):
        grids.clear()
        case = make_case(op, TINY._replace(batch=batch_size), optional=is_dense)
        differentiate(case.function, [tensor.to(triton.device) for tensor in case.inputs])
        assert grids
        return max(max(grid[1:], default=1) for grid in grids)

    # A tiled batch axis stays under the limit at these sizes, so the extent must not grow either.
    # Both sizes reach the maximum split-K count.
    for is_dense in (False, True):
        assert get_max_extent(2**19, is_dense) <= get_max_extent(2**18, is_dense) <= 65_535


def test_node_matmul_with_70000_samples(cpp):
    x, weight = torch.randn(70_000, 2, 3), torch.randn(2, 3, 2)
    expected = torch.einsum("bnc,ncf->bnf", x.double(), weight.double())
    assert relative_error(ops.node_matmul(x, weight), expected) <= TOLERANCE
