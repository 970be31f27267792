"""Choosing a backend, and saying so when the kernels are missing."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stkernels
from stkernels import backends, ops

from .conftest import require_triton

X, WEIGHT = torch.ones(2, 3, 4), torch.ones(3, 4, 5)


def test_a_forced_backend_raises_rather_than_stepping_aside():
    with pytest.raises(ValueError, match="must be one of"), stkernels.use_backend("fast"):
        pass
    with pytest.raises(RuntimeError, match="float64"), stkernels.use_backend("cpp"):
        ops.node_matmul(X.double(), WEIGHT.double())
    assert backends.choose("op", X.device, torch.float32) == "cpp"
    assert backends.choose("op", X.device, torch.float64) == "reference"


def test_forced_cuda_backend_rejects_op_without_cuda_kernel(monkeypatch):
    monkeypatch.setattr(backends, "obstacle", lambda backend, device: None)  # as on a GPU
    with stkernels.use_backend("cuda"):
        assert backends.choose("op", X.device, torch.float32, has_cuda_kernel=True) == "cuda"
        with pytest.raises(RuntimeError, match=r"node_matmul .* has no CUDA C\+\+ kernel"):
            ops.node_matmul(X, WEIGHT)


def test_forcing_cuda_backend_without_gpu_raises_on_entry(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        stkernels.use_backend("cuda").__enter__()
    assert not backends.is_forced()


def test_overlapping_use_backend_blocks_may_exit_in_any_order():
    first, second = stkernels.use_backend("reference"), stkernels.use_backend("cpp")
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        is_forced_between_exits = backends.is_forced()
        other_thread.submit(second.__exit__, None, None, None).result()
    assert is_forced_between_exits
    assert not backends.is_forced()


def test_reference_override_applies_only_to_calling_thread():
    def get_selection():
        return backends.choose("op", X.device, torch.float32), backends.is_usual_on_cpu(X)

    with ThreadPoolExecutor(1) as other_thread, backends.use_reference_in_thread():
        assert get_selection() == ("reference", False)
        assert other_thread.submit(get_selection).result() == ("cpp", True)
    assert get_selection() == ("cpp", True)


def test_missing_cpu_kernels_are_reported(monkeypatch):
    monkeypatch.setattr(backends, "_CPP_FAILURE", backends._load_failure("._absent", "a compiler"))
    with pytest.warns(UserWarning, match="not built; install a compiler"):
        assert (ops.node_matmul(X, WEIGHT) == 4).all()
    with pytest.raises(RuntimeError, match="not built"), stkernels.use_backend("cpp"):
        pass


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import stkernels.forecast.cli", {"torch", "pandas"}),
        (
            "import torch; from stkernels.models import AGCRN;"
            "AGCRN(3)(torch.ones(1, 2, 3, 1)).sum().backward()",
            {"triton", "pandas", "rich", "typer", "safetensors"},
        ),
    ],
)
def test_imports_only_what_it_needs(code, unwanted):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert not unwanted & set(subprocess.check_output(command, text=True).split())


@pytest.mark.parametrize(
    "setting",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_every_way_to_ask_for_tf32_is_heard(setting):
    require_triton()
    code = (
        "import torch; from stkernels.kernels.planes import get_dot_precision as read;"
        f"print(read()); {setting}; print(read())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"tf32x3", b"tf32"]
