"""A pass that recurs is replayed, with the bits of the plain one."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stkernels import ops
from stkernels.graph import Graph
from stkernels.kernels import replay
from stkernels.kernels.cpp.recorder import CppRecorder
from stkernels.parity import Sizes, differentiate, make_case

from .test_attention import seeded
from .test_kernels import strided
from .test_ops import any_sizes, every_op
from .test_stress import CPU, relaid


@pytest.fixture
def replays(monkeypatch):
    """Counts them."""
    runs, run = [], replay.Replay.run
    monkeypatch.setattr(replay.Replay, "run", lambda *call: runs.append(1) or run(*call))
    return runs


def warm(function, *arguments):
    for _ in range(replay.PLAIN_CALLS + 1):
        function(*arguments)


@every_op
@settings(max_examples=25)
@given(any_sizes, st.booleans(), st.integers(0, 999), st.sampled_from([3, 9]), st.booleans())
def test_other_values_give_the_plain_bits(cpp, replays, op, sizes, optional, seed, steps, in_bf16):
    case = make_case(op, sizes._replace(steps=steps), optional=optional)
    function = torch.autocast("cpu", torch.bfloat16, enabled=in_bf16)(case.function)
    first, other = (
        [relaid(tensor * scale, seed + index) for index, tensor in enumerate(case.inputs)]
        for scale in (1, -0.5)
    )
    replay.forget()
    expected = differentiate(function, other)
    warm(differentiate, function, first)
    replays.clear()
    torch.testing.assert_close(differentiate(function, other), expected, rtol=0, atol=0)
    assert len(replays) == 2


def assert_replays_the_plain_bits(backend, replays, case):
    # The second of these is not aligned, so it needs other builds of the kernels.
    for skipped in (0, 1) if backend.device.type == "cuda" else (1,):
        first, other = (
            [
                torch.cat([t.new_zeros(skipped), scale * t.flatten()])
                .to(backend.device)[skipped:]
                .view(t.shape)
                for t in case.inputs
            ]
            for scale in (1, -0.5)
        )
        replays.clear()
        expected = differentiate(case.function, other)
        assert not replays
        for _ in range(replay.PLAIN_CALLS):
            differentiate(case.function, first)
        torch.testing.assert_close(differentiate(case.function, other), expected, rtol=0, atol=0)
        assert len(replays) == 4


@every_op
def test_launches_are_replayed(triton, replays, monkeypatch, op):
    monkeypatch.setattr(replay, "PLAIN_CALLS", 1)
    case = make_case(op, Sizes(2, 4, 3, 4, steps=2, heads=1))
    assert_replays_the_plain_bits(triton, replays, case)


@pytest.mark.parametrize("attention", ["triton-lists", "cuda-lists"], indirect=True)
def test_lists_are_replayed(attention, replays):
    case = make_case("gat_conv", Sizes(2, 4, 3, 4, heads=1), optional=False, dropout=0.3)
    assert_replays_the_plain_bits(attention, replays, seeded(case))


@every_op
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_results_belong_to_the_caller(cpp, replays, op, mode):
    case = make_case(op, Sizes(), optional=False)
    with mode():
        expected = case.function(*case.inputs)
        warm(case.function, *case.inputs)
        kept = case.function(*case.inputs)
        case.function(*(-tensor for tensor in case.inputs))
    assert replays
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)


def test_a_tensor_given_twice_is_not_taken_for_one(cpp, replays):
    x, receivers, senders = make_case("adaptive_propagate", Sizes()).inputs
    expected = ops.adaptive_propagate(x, receivers, senders)
    warm(ops.adaptive_propagate, x, receivers)
    assert torch.equal(ops.adaptive_propagate(x, receivers, senders), expected)
    assert replays


@pytest.mark.parametrize("form", [Graph.from_dense, torch.clone])
def test_other_edges_and_other_dropout(cpp, replays, form):
    inputs, mask = make_case("gat_aggregate", Sizes()).inputs, torch.rand(19, 19) < 0.1

    def attend(mask, seed):
        torch.manual_seed(seed)
        return ops.gat_aggregate(*inputs, form(mask), dropout=0.3)

    expected = attend(mask.T, 1)
    warm(attend, mask, 0)
    assert torch.equal(attend(mask.T, 1), expected)
    assert replays


@pytest.mark.parametrize("work", [torch.exp, lambda x: x.clone().fill_(x.sum().item())])
def test_a_pass_that_computes_in_torch_stays_plain(cpp, replays, work):
    def run(kernels, tensors):
        return [work(tensors[0])]

    for x in torch.randn(5, 3):
        assert torch.equal(replay.run(cpp.kernels, run, [x])[0], work(x))
    assert not replays


def test_a_long_pass_stays_plain(cpp, replays):
    def count(kernels, tensors):
        total = tensors[0].clone()
        for _ in range(CppRecorder.most_steps):
            kernels.add(total, tensors[0])
        return [total]

    for _ in range(4):
        assert replay.run(cpp.kernels, count, [torch.ones(1)])[0] == CppRecorder.most_steps + 1
    assert not replays


@settings(max_examples=150)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 5, 17, 40]), max_size=4), st.booleans())
def test_copy_of_any_shape_and_strides(every_cpp, data, shape, accumulate):
    orders = st.permutations(range(len(shape))), st.integers(0, 1)
    source = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
    to, x = (strided(s, *map(data.draw, orders), CPU) for s in (shape, source))
    expected, whole = to - x if accumulate else x.expand_as(to), to._base
    gaps = whole.isnan()
    every_cpp.kernels.copy(to, x, -1.0, accumulate)
    assert torch.equal(to, expected)
    assert torch.equal(whole.isnan(), gaps)


def test_recording_imports_no_compiler():
    program = """
import sys, torch, stkernels.models
model = stkernels.models.AGCRN(5, hidden_dim=8)
for _ in range(4):
    model(torch.randn(2, 9, 5, 1)).sum().backward()
assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_call_that_failed_does_not_count(cpp, replays, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError

    inputs = make_case("node_matmul", Sizes()).inputs
    replay.forget()
    with monkeypatch.context() as patched:
        patched.setattr(type(cpp.kernels), "run", run_out)
        for _ in range(replay.PLAIN_CALLS):
            with pytest.raises(torch.OutOfMemoryError):
                ops.node_matmul(*inputs)
    warm(ops.node_matmul, *inputs)
    assert len(replays) == 1
