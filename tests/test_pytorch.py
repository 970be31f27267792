"""The ops among PyTorch's other features."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import stkernels
from stkernels.models import AGCRN
from stkernels.parity import Sizes, differentiate, make_case, relative_error

from .test_ops import TINY, every_op, first_result


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "stkernels":
            self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


@every_op
@pytest.mark.parametrize("optional", [False, True])
def test_opcheck(cpp, op, optional):
    case = make_case(op, TINY, optional=optional)
    with Recorder() as recorder:
        differentiate(case.function, case.inputs)
    for function, (inputs, *rest) in recorder.calls[0], recorder.calls[-1]:
        is_forward = "backward" not in function.name()
        inputs = [
            tensor.detach().requires_grad_(is_forward and tensor.is_floating_point())
            for tensor in inputs
        ]
        assert set(torch.library.opcheck(function, (inputs, *rest)).values()) == {"SUCCESS"}


@every_op
def test_compiles_as_one_graph(op):
    torch.compiler.reset()
    compiled = torch.compile(make_case(op, TINY).function, fullgraph=True, backend="aot_eager")
    for batch in (2, 3, 5):
        case = make_case(op, TINY._replace(batch=batch))
        expected = differentiate(case.function, case.inputs)
        assert all(map(torch.equal, differentiate(compiled, case.inputs), expected))


@every_op
def test_equal_calls_compile_once(op):
    torch.compiler.reset()
    case, graphs = make_case(op, TINY), []
    compiled = torch.compile(
        case.function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for _ in range(4):
        compiled(*case.inputs)
    assert len(graphs) == 1


def test_model_through_inductor():
    model = AGCRN(5, hidden_dim=8)
    compiled = torch.compile(model, fullgraph=True)
    for batch in (2, 3):
        x = [torch.randn(batch, 4, 5, 1)]
        torch.testing.assert_close(differentiate(compiled, x), differentiate(model, x))


@every_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(cpp, op, dtype):
    case = make_case(op, Sizes())
    inputs = [case.inputs[0].to(dtype), *case.inputs[1:]]
    expected = differentiate(case.function, case.inputs)
    with torch.autocast("cpu", dtype=dtype):
        actual = differentiate(case.function, inputs)
    assert (actual[0].dtype, actual[-1].dtype) == (dtype, torch.float32)
    assert max(map(relative_error, actual, expected)) < 2 * torch.finfo(dtype).eps


@every_op
def test_a_second_derivative_is_an_error_that_names_the_remedy(op):
    case = make_case(op, TINY)
    x, *rest = (tensor.requires_grad_() for tensor in case.inputs)

    def penalise():
        loss = first_result(case, [x, *rest]).square().sum()
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()

    with pytest.raises(RuntimeError, match="no fused second derivative"):
        penalise()
    with stkernels.use_backend("reference"):
        penalise()
    assert x.grad.abs().sum() > 0


@every_op
def test_forward_mode_and_torch_func_are_right(op):
    case = make_case(op, TINY)
    x, *rest = case.inputs

    def loss(x):
        return first_result(case, [x, *rest]).square().sum()

    (expected,) = torch.autograd.grad(loss(leaf := x.clone().requires_grad_()), leaf)
    torch.testing.assert_close(torch.func.grad(loss)(x), expected)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, expected)
        tangent = forward_ad.unpack_dual(loss(dual)).tangent
        with stkernels.use_backend("cpp"), pytest.raises(RuntimeError, match="forward-mode"):
            loss(dual)
    torch.testing.assert_close(tangent, expected.square().sum())


def test_checkpointing_and_inference_mode(cpp):
    model, x = AGCRN(40), [torch.randn(16, 6, 40, 1)]
    expected = differentiate(model, x)
    actual = differentiate(lambda x: checkpoint(model, x, use_reentrant=False), x)
    assert all(map(torch.equal, actual, expected))
    with torch.inference_mode():
        assert torch.equal(model(*x), expected[0])


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_the_reference(strict):
    if strict and torch.__version__ < "2.7":
        pytest.skip("a strict export cannot be told from a compilation")
    model, x = AGCRN(5, hidden_dim=8), torch.randn(2, 3, 5, 1)
    program = torch.export.export(model, (x,), strict=strict)
    assert not any("stkernels" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x), model(x))


def test_the_default_dtype_does_not_matter(cpp):
    case = make_case("agcrn_scan", TINY)
    expected = case.function(*case.inputs)
    torch.set_default_dtype(torch.float64)
    try:
        assert all(map(torch.equal, case.function(*case.inputs), expected))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_gradient_whose_memory_is_not_its_value(cpp):
    case = make_case("node_matmul", TINY)
    leaves = [tensor.requires_grad_() for tensor in case.inputs]
    out = case.function(*leaves)
    grad = torch.randn_like(out)
    expected = torch.autograd.grad(out, leaves, -grad, retain_graph=True)
    actual = torch.autograd.grad(out, leaves, torch._neg_view(grad))
    assert all(map(torch.equal, actual, expected))
