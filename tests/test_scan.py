"""What is particular to agcrn_scan: carried state, and what it saves."""

import pytest
import torch

import stkernels
from stkernels import ops
from stkernels.kernels import Kernels
from stkernels.ops.agcrn_scan import forward
from stkernels.parity import Case, Sizes, differentiate, make_case, measure

from .test_ops import TINY, assert_parity


def saved_bytes(function, inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(*(tensor.requires_grad_() for tensor in inputs))
    return sum(tensor.nbytes for tensor in saved) - sum(tensor.nbytes for tensor in inputs)


def test_carried_state_continues_the_sequence(cpp):
    case = make_case("agcrn_scan", Sizes(steps=12), optional=False)
    x, *parameters = case.inputs
    sequence, last = case.function(x, *parameters)
    early, middle = case.function(x[:, :6], *parameters)
    late, carried = case.function(x[:, 6:], *parameters, middle)
    torch.testing.assert_close(torch.cat([early, late], dim=1), sequence)
    torch.testing.assert_close(carried, last)
    assert torch.equal(sequence[:, -1], last[-1])


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_inference_equals_training(backend, optional, steps):
    case = make_case("agcrn_scan", TINY._replace(steps=steps, nodes=2), optional=optional)
    inputs = [tensor.to(backend.device) for tensor in case.inputs]
    inference = case.function(*inputs)
    assert all(map(torch.equal, inference, case.function(*(t.requires_grad_() for t in inputs))))


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize("limit", [0, 150_000])
def test_recomputing_saves_nothing_and_gives_the_same_gradients(cpp, optional, limit):
    case = make_case("agcrn_scan", Sizes(batch=7), optional=optional, max_saved_bytes=limit)
    assert_parity(case, cpp)
    assert saved_bytes(*case) == 0
    assert saved_bytes(*make_case("agcrn_scan", Sizes(batch=7), optional=optional)) > 150_000


def test_last_states_alone(cpp):
    case = make_case("agcrn_scan", Sizes(), return_sequence=False)
    assert case.function(*case.inputs)[0].shape == (3, 0, 19, 18)
    assert_parity(Case(lambda *inputs: case.function(*inputs)[1], case.inputs), cpp)


def test_memory_without_gradients_does_not_grow_with_the_steps(cpp, monkeypatch):
    def allocated(steps):
        sizes = []
        scratch = lambda self, *shape, **_: sizes.append(shape) or torch.empty(shape)  # noqa: E731
        monkeypatch.setattr(type(cpp.kernels), "scratch", scratch)
        case = make_case("agcrn_scan", Sizes(steps=steps), return_sequence=False)
        with torch.no_grad():
            case.function(*(tensor.requires_grad_() for tensor in case.inputs))
        return sizes[1:]  # the first holds the supports of x

    assert allocated(2) == allocated(50)


def test_a_long_sequence(cpp):
    parity = measure(make_case("agcrn_scan", TINY._replace(steps=300)), *cpp)
    assert parity.holds, parity


def test_errors():
    x, embeddings, *pools, state = make_case("agcrn_scan", TINY._replace(layers=1)).inputs
    for arguments, message in [
        ((x[:, :0], embeddings, [pools]), "at least one step"),
        ((x, embeddings, []), "layers must not be empty"),
        ((x, embeddings, [pools[:3]]), "four pools"),
        ((x, embeddings, [pools, pools]), r"layers\[1\].update_weight_pool must have shape"),
        ((x, embeddings, [pools], state[0]), r"initial_state must have shape \[1, 2, 3, 3\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.agcrn_scan(*arguments)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
def test_the_native_loop_gives_the_bits_of_the_plain_one(cpp, monkeypatch, order, optional, batch):
    monkeypatch.setattr(forward, "CACHED_WEIGHTS", 0)
    case = make_case("agcrn_scan", Sizes(batch, order=order, steps=9), optional=optional)
    assert_parity(case, cpp)
    native = differentiate(*case)
    with torch.no_grad():
        assert all(map(torch.equal, case.function(*case.inputs), native))
    monkeypatch.setattr(type(cpp.kernels), "repeat", Kernels.repeat)
    stkernels.empty_cache()
    assert all(map(torch.equal, differentiate(*case), native))


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize("steps", [1, 7])
def test_one_layer_at_a_time_gives_the_same_bits(cpp, monkeypatch, optional, steps):
    case = make_case("agcrn_scan", Sizes(steps=steps, layers=3), optional=optional)
    together = differentiate(*case)
    monkeypatch.setattr(forward, "_runs_by_layer", lambda problem: True)
    for _ in range(4):
        assert all(map(torch.equal, differentiate(*case), together))
        assert all(map(torch.equal, case.function(*case.inputs), together))


def test_the_native_loop_refuses_a_step_that_is_not_linear(cpp):
    kernels, rows = cpp.kernels, torch.zeros(30, 1, 1, 2)
    with pytest.raises(RuntimeError, match="not linear"):
        kernels.repeat(lambda t: kernels.add(rows[t * t], rows[0]), range(5))


def test_one_sample_times_the_whole_pool(triton, monkeypatch):
    monkeypatch.setattr(forward, "CACHED_WEIGHTS", 0)
    assert_parity(make_case("agcrn_scan", TINY._replace(batch=1, nodes=7, layers=1)), triton)
