"""Each kernel's self-test, and the fallback after a failure. Without a GPU, self-tests are enabled
for the interpreter."""

import pytest
import torch

from stkernels import backends, use_backend
from stkernels.kernels import replay
from stkernels.parity import TOLERANCE, Sizes, differentiate, make_case, relative_error

from .conftest import require_triton
from .test_attention import seeded
from .test_ops import assert_parity

require_triton()
module = pytest.importorskip("stkernels.kernels.triton")
validation, Launch = module.validation, module.launch.Launch


@pytest.fixture(autouse=True)
def _enable_self_tests(monkeypatch, planes):
    monkeypatch.setattr(module.TritonKernels, "checked_devices", ("cpu", "cuda"))
    monkeypatch.setattr(validation, "errors", {})
    monkeypatch.setattr(validation, "_run_unless_cached", lambda self_test, _: self_test.run())


@pytest.fixture
def allow_fallback(monkeypatch):
    monkeypatch.setattr(backends, "choose", lambda *arguments: backends._BEST_ON_GPU)


@pytest.fixture
def skip_linear_self_tests(monkeypatch):
    for name in "check_gemm", "check_copy":
        monkeypatch.setattr(module, name, lambda *arguments: None)


def multiply_ones(kernels, row_count=3):
    lhs, out = torch.ones(row_count, 5, device=kernels.device), kernels.empty(row_count, 7)
    kernels.contract("mk,kn->mn", [(lhs, lhs.new_ones(5, 7))], out)
    return out


def corrupt_kernel(monkeypatch, kernel_name, get_output):
    run = Launch.run

    def run_and_corrupt(launch, device):
        run(launch, device)
        if kernel_name in launch.kernel.__name__:
            output = get_output(launch.arguments)
            output[(0,) * output.dim()] += 1 if output.is_floating_point() else 0x100

    monkeypatch.setattr(Launch, "run", run_and_corrupt)


def break_compiler(monkeypatch):
    def fail(launch, device):
        raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(Launch, "run", fail)


def get_gemm_output(arguments):
    return arguments[1][0][0]


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("adaptive_propagate", Sizes(batch=1, nodes=3, channels=2)),
        ("adaptive_propagate", Sizes(batch=2, nodes=3, channels=16)),
        ("pyramid_gru", Sizes(2, 3, 2, 3, layers=1)),
    ],
)
def test_self_test_runs_the_same_specialization_and_keeps_rng_state(triton, monkeypatch, op, sizes):
    specializations, run, run_self_test = [], Launch.run, validation.run_self_test

    def assert_covers_launches(self_test, device):
        specializations.clear()
        assert run_self_test(self_test, device) is None
        assert {launch.get_specialization() for launch in self_test.launches} <= set(
            specializations
        )

    monkeypatch.setattr(
        Launch,
        "run",
        lambda self, d: specializations.append(self.get_specialization()) or run(self, d),
    )
    monkeypatch.setattr(validation, "run_self_test", assert_covers_launches)
    case, rng_state = make_case(op, sizes), torch.get_rng_state()
    assert_parity(case, triton)
    assert validation.errors
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_self_test_runs_once_and_on_several_tiles(triton, monkeypatch):
    grids, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda self, d: grids.append(self.grid[0]) or run(self, d))
    multiply_ones(triton.kernels)
    multiply_ones(triton.kernels, row_count=4)
    assert grids == [9, 1, 1]


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda patch: corrupt_kernel(patch, "gemm", get_gemm_output), "relative error"),
        (break_compiler, "shared memory"),
    ],
)
def test_invalid_kernel_falls_back_unless_forced(triton, monkeypatch, inject_fault, message):
    inject_fault(monkeypatch)
    with pytest.warns(UserWarning, match=message):
        out = multiply_ones(backends.load_kernels(backends._BEST_ON_GPU, triton.device))
    assert (out == 5).all()
    with pytest.raises(RuntimeError, match=message):
        multiply_ones(triton.kernels)


def test_invalid_kernel_prevents_replay_only_of_its_own_passes(triton, monkeypatch):
    def multiply(kernels, tensors):
        out = kernels.empty(3, 3)
        kernels.contract("mk,kn->mn", [(tensors[0], tensors[0])], out)
        return [out]

    corrupt_kernel(monkeypatch, "gemm", get_gemm_output)
    kernels = backends.load_kernels(backends._BEST_ON_GPU, triton.device)
    tensors = [torch.ones(3, 3, device=triton.device)]
    with pytest.warns(UserWarning, match="relative error"), pytest.raises(replay.Unrecordable):
        replay.record(kernels, multiply, tensors)
    copying = replay.record(kernels, lambda kernels, tensors: [tensors[0].clone()], tensors)
    assert torch.equal(copying.run(kernels, tensors)[0], tensors[0])


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("hidden_size", [16, 18])
def test_pytorch_can_replace_every_scan_kernel(triton, monkeypatch, has_state, hidden_size):
    monkeypatch.setattr(module.TritonKernels, "validate_kernel", lambda *arguments: False)
    sizes = Sizes(features=hidden_size, order=3)
    assert_parity(make_case("agcrn_scan", sizes, optional=has_state), triton)


@pytest.mark.usefixtures("skip_linear_self_tests")
@pytest.mark.parametrize("attention", ["triton-mask", "triton-lists", "cuda-lists"], indirect=True)
def test_attention_passes_self_tests_and_pytorch_can_replace_it(attention, monkeypatch):
    masks = torch.rand(2, 3, 3) < 0.8
    for options in {"dropout": 0.5}, {"graph": masks}:
        case = seeded(make_case("gat_conv", Sizes(2, 3, 2, 4, heads=1), **options))
        with monkeypatch.context() as patch:
            assert_parity(case, attention)
            patch.setattr(module.TritonKernels, "validate_kernel", lambda *arguments: False)
            assert_parity(case, attention)
    assert set(validation.errors.values()) == {None}


def test_corrupt_attention_kernel_is_detected(triton, monkeypatch):
    corrupt_kernel(monkeypatch, "attention", lambda arguments: arguments[3][0])
    case = make_case("gat_aggregate", Sizes(nodes=3))
    with pytest.raises(RuntimeError, match="relative error"):
        case.function(*(tensor.to(triton.device) for tensor in case.inputs))


@pytest.mark.usefixtures("skip_linear_self_tests")
@pytest.mark.parametrize("is_bf16", [False, True])
def test_gru_kernels_pass_self_tests(triton, is_bf16):
    case = make_case("pyramid_gru", Sizes(2, 10, 16, 20, layers=1))
    function = torch.autocast(triton.device.type, torch.bfloat16, is_bf16)(case.function)
    assert_parity(case._replace(function=function), triton)
    assert sum("gru_" in str(key) for key in validation.errors) == 3


@pytest.mark.usefixtures("allow_fallback", "skip_linear_self_tests")
@pytest.mark.parametrize(
    ("kernel_name", "output_index", "hidden_size"),
    [
        ("pyramid_forward", 4, 3),
        ("pyramid_backward", 7, 3),
        ("gru_forward", 0, 16),
        ("gru_backward", 5, 16),
    ],
)
def test_corrupt_pyramid_kernel_falls_back(
    triton, monkeypatch, kernel_name, output_index, hidden_size
):
    corrupt_kernel(monkeypatch, kernel_name, lambda arguments: arguments[output_index])
    if hidden_size == 16:
        monkeypatch.setattr(module, "check_level", lambda *arguments: None)
    case = make_case("pyramid_gru", Sizes(2, 3, 2, hidden_size, layers=1))
    inputs = [tensor.to(triton.device) for tensor in case.inputs]
    with pytest.warns(UserWarning, match="relative error"):
        actual = differentiate(case.function, inputs)
    monkeypatch.undo()
    with use_backend("reference"):
        expected = differentiate(case.function, [tensor.double() for tensor in inputs])
    assert max(map(relative_error, actual, expected)) <= TOLERANCE


@pytest.mark.parametrize("op", ["agcrn_scan", "gat_conv", "pyramid_gru"])
def test_each_pass_compiles_all_of_its_kernels_at_once(triton, monkeypatch, op):
    batches, launched, initialize = [], set(), module.TritonKernels.__init__

    def initialize_as_gpu(kernels, *arguments):
        initialize(kernels, *arguments)
        kernels.is_interpreted = False

    def record_batch(launches, device):
        batches.append({launch.get_specialization() for launch in launches})

    monkeypatch.setattr(module.TritonKernels, "__init__", initialize_as_gpu)
    monkeypatch.setattr(validation, "compile_in_parallel", record_batch)
    monkeypatch.setattr(validation, "run_self_test", lambda *arguments: None)
    monkeypatch.setattr(Launch, "run", lambda self, _: launched.add(self.get_specialization()))
    case = make_case(op, Sizes(channels=16, features=16))
    differentiate(case.function, [tensor.to(triton.device) for tensor in case.inputs])
    assert len(batches) == 2  # forward and backward
    assert launched <= batches[0] | batches[1]
