"""The pyramid's op and module, against Conv1d and nn.GRU."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.pyramid import with_pytorch
from stkernels import ops, use_backend
from stkernels.kernels.reference import ReferenceKernels
from stkernels.nn import PyramidGRU
from stkernels.parity import TOLERANCE, Sizes, make_case, relative_error

from .test_ops import assert_parity


def on_grid(tensor):
    """So that sums are exact, and every precision agrees on the ReLU's side."""
    return (tensor * 8).round() / 8


def make_layer(*sizes):
    layer = PyramidGRU(*sizes)
    for weight in layer.convs.parameters():
        weight.data = on_grid(2 * weight.data)
    return layer


def results(function, layer, x):
    out = function(x := x.detach().requires_grad_())
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], grad)]


def assert_like_pytorch(backend, sequences, steps, *sizes):
    layer = make_layer(*sizes)
    x, exact = on_grid(torch.randn(sequences, steps, layer.channels)), copy.deepcopy(layer).double()
    expected = results(lambda x: with_pytorch(exact, x), exact, x.double())
    actual = results(layer.to(backend.device), layer, x.to(backend.device))
    assert max(map(relative_error, actual, expected)) <= TOLERANCE
    with torch.no_grad():
        assert torch.equal(layer(x.to(backend.device)), actual[0])
    with use_backend("reference"):
        assert max(map(relative_error, results(exact, exact, x.double()), expected)) < 1e-12


# Sequences, steps, channels, hidden size, levels, kernel and stride.
CASES = {
    "default": (19, 12, 8, 8, 3, 2, 2),
    "odd lengths": (3, 11, 5, 18, 3, 2, 2),
    "below the kernel": (3, 2, 3, 4, 3, 5, 2),
    "one step": (3, 1, 3, 4, 2, 2, 2),
    "overlapping windows": (2, 18, 3, 4, 2, 4, 1),
    "gaps between windows": (2, 18, 3, 4, 2, 2, 5),
    "kernel beyond a segment": (2, 19, 2, 3, 2, 11, 3),
    "huge stride": (2, 3, 3, 4, 2, 1, 2**30),
    "wide": (2, 9, 35, 70, 2, 2, 4),
    "planes": (19, 12, 16, 16, 2, 2, 2),
    "planes, below the kernel": (3, 2, 16, 16, 2, 5, 2),
    "planes, overlapping windows": (2, 9, 16, 20, 2, 3, 2),
    "planes, huge stride": (2, 3, 16, 16, 2, 1, 2**30),
}


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_conv1d_and_gru(every_build, request, case):
    if case.startswith("planes"):
        request.getfixturevalue("planes")
    assert_like_pytorch(every_build, *CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_stand_in_agrees_too(cpp, monkeypatch, case):
    monkeypatch.setattr(type(cpp.kernels), "run_level", ReferenceKernels.run_level)
    assert_like_pytorch(cpp, *CASES[case])


@pytest.mark.parametrize("hidden", [32, 128, 200])
def test_720_steps(cpp, hidden):
    assert_like_pytorch(cpp, 13, 720, 16, hidden, 3)


def test_a_gradient_that_lasts_720_steps(cpp):
    layer = make_layer(4, 8, 1)
    layer.grus[0].bias_ih_l0.data[8:16] = 6  # keeps 99.75% of the state at each step
    x, exact = torch.randn(5, 720, 4), copy.deepcopy(layer).double()
    expected = results(lambda x: with_pytorch(exact, x), exact, x.double())
    own = results(lambda x: with_pytorch(layer, x), layer, x)
    assert expected[1][:, 0].norm() > 0.01 * expected[1][:, -1].norm()
    for ours, theirs, truth in zip(results(layer, layer, x), own, expected, strict=True):
        assert relative_error(ours, truth) <= max(TOLERANCE, 2 * relative_error(theirs, truth))


@settings(max_examples=60)
@given(
    st.tuples(
        *(st.integers(*span) for span in [(2, 40), (1, 40), (2, 40), (3, 40), (1, 4), (1, 10)]),
        st.integers(1, 10),
    )
)
def test_any_sizes(cpp, sizes):
    torch.manual_seed(0)
    assert_like_pytorch(cpp, *sizes)


def test_a_program_takes_several_tiles(triton, monkeypatch):
    monkeypatch.setattr("stkernels.kernels.triton.pyramid.MAX_PARTIAL_FLOATS", 1)
    assert_parity(make_case("pyramid_gru", Sizes(35, 3, 2, 3)), triton)


def test_sequences_are_processed_in_chunks(triton, planes, monkeypatch):
    monkeypatch.setattr("stkernels.kernels.triton.pyramid_planes.MAX_CHUNK_BYTES", 1)
    assert_parity(make_case("pyramid_gru", Sizes(19, 10, 16, 16)), triton)


@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (3, 2), (2, 3), (1, 4), (5, 1)])
def test_the_newest_step_reaches_every_level_at_every_length(cpp, kernel, stride):
    layer = PyramidGRU(2, 3, 4, kernel, stride)
    for weight in layer.convs.parameters():
        weight.data.abs_()  # with positive inputs, no ReLU then hides a step
    for steps in range(1, 70):
        x = torch.rand(steps, 2)
        changed = torch.cat([x[:-1], x[-1:] + 1])
        assert (layer(x) != layer(changed)).any(dim=1).all(), steps


def test_a_level_has_only_whole_windows_that_end_on_the_newest_step(cpp):
    layer, x = PyramidGRU(2, 3, 3), torch.randn(4, 7, 2)
    assert torch.equal(layer(x)[:, 1], layer(x[:, 1:])[:, 1])
    assert torch.equal(layer(x)[:, 2], layer(x[:, 3:])[:, 2])
    padded = torch.cat([torch.zeros(4, 1, 2), x[:, -1:]], dim=1)
    assert torch.equal(layer(x[:, -1:])[:, 1], layer(padded)[:, 1])


def test_steps_and_sequences_may_lie_in_any_order(backend):
    layer, x = make_layer(3, 4, 2).to(backend.device), torch.randn(5, 2, 7).to(backend.device)
    for view in x.transpose(0, 1)[..., 2:5], x[:1, :, :3].expand(3, -1, -1):
        expected = results(layer, layer, view.contiguous())
        assert all(map(torch.equal, results(layer, layer, view), expected))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize(("channel_count", "hidden_size"), [(3, 5), (16, 20)])
def test_non_finite_value_stays_in_its_sequence(backend, planes, value, channel_count, hidden_size):
    layer, x = make_layer(channel_count, hidden_size, 1), torch.randn(4, 3, channel_count)
    x[2, 1, 0] = value
    actual = copy.deepcopy(layer).to(backend.device)(x.to(backend.device))
    torch.testing.assert_close(actual.cpu(), with_pytorch(layer, x), equal_nan=True)


def test_it_saves_about_as_much_as_its_input(cpp):
    layer, x, saved = PyramidGRU(32, 32, 3), torch.randn(500, 48, 32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    assert x.numel() < sum(tensor.numel() for tensor in saved) < 2 * x.numel()


def test_a_compiled_layer_follows_its_parameters():
    torch.compiler.reset()
    layer, x = copy.deepcopy(PyramidGRU(3, 4, 2)), torch.randn(2, 5, 3)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for change in (
        lambda: None,
        lambda: layer.load_state_dict(PyramidGRU(3, 4, 2).state_dict(), assign=True),
        lambda: layer.grus.__setitem__(1, torch.nn.GRU(3, 4)),
    ):
        change()
        assert all(map(torch.equal, results(compiled, layer, x), results(layer, layer, x)))


def test_its_parameters_are_those_of_conv1d_and_gru():
    keys = list(PyramidGRU(3, 4, 2).state_dict())
    gru = list(torch.nn.GRU(3, 4).state_dict())
    assert keys == ["convs.0.weight", "convs.0.bias"] + [f"grus.{i}.{k}" for i in "01" for k in gru]


def test_bad_arguments_are_named():
    layer, x = PyramidGRU(3, 4, 2), torch.ones(2, 5, 3)
    grus, convs = [gru.all_weights[0] for gru in layer.grus], [list(layer.convs[0].parameters())]
    for call, message in [
        (lambda: layer(x[..., :2]), r"x must have shape \[..., T, 3\]"),
        (lambda: layer(x[:, :0]), "at least one step"),
        (lambda: PyramidGRU(3, 4, 0), "levels must be at least 1"),
        (lambda: ops.pyramid_gru(x, []), "at least one level"),
        (lambda: ops.pyramid_gru(x, grus), "one entry fewer"),
        (lambda: ops.pyramid_gru(x, [grus[0][:2]]), r"grus\[0\] must be \(weight_ih"),
        (lambda: ops.pyramid_gru(x, [[t[:9] for t in grus[0]]]), r"\[3H, H\]"),
        (lambda: ops.pyramid_gru(x, grus, convs, stride=0), "stride must be at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
