import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings

import stkernels
from stkernels import backends
from stkernels.kernels import Kernels

SHARED = Path(__file__).resolve().parents[2] / "shared"
CPU = torch.device("cpu")
INSTRUCTION_SETS = ("avx512", "avx2", "baseline")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    # So that `-k triton` also finds the tests that ask for that fixture.
    item.extra_keyword_matches.update({"triton"} & set(item.fixturenames))


class Backend(NamedTuple):
    name: str
    device: torch.device

    @property
    def kernels(self):
        return backends.load_kernels(self.name, self.device)


def require_triton():
    if reason := backends._TRITON_FAILURE:
        pytest.skip(reason, allow_module_level=True)


def _poisoned(allocate):
    def allocate_nan(self, *shape, **options):
        tensor = allocate(self, *shape, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else -1)  # two NaN planes

    return allocate_nan


def _force(name):
    """Forces a backend, and fills what it allocates with NaN, so that an unwritten value shows."""
    with ExitStack() as stack:
        if name in ("triton", "cuda"):
            require_triton()
            backend, kernels = Backend(name, backends.default_device()), Kernels
        else:
            from stkernels.kernels import cpp

            backend, kernels = Backend("cpp", CPU), cpp.CppKernels
            if name != "cpp":
                if name not in cpp.INSTRUCTION_SETS:
                    pytest.skip(f"this processor has no {name}")
                stack.enter_context(patch.object(kernels, "instruction_set", name))
        for method in ("empty", "scratch"):
            stack.enter_context(patch.object(kernels, method, _poisoned(getattr(kernels, method))))
        stack.enter_context(stkernels.use_backend(backend.name))
        yield backend


@pytest.fixture(params=["cpp", "triton"])
def backend(request):
    """Triton runs on the GPU if there is one, and otherwise in its interpreter."""
    yield from _force(request.param)


@pytest.fixture(params=[*INSTRUCTION_SETS, "triton"])
def every_build(request):
    yield from _force(request.param)


@pytest.fixture(params=INSTRUCTION_SETS)
def every_cpp(request):
    yield from _force(request.param)


@pytest.fixture
def cpp():
    yield from _force("cpp")


@pytest.fixture
def triton():
    yield from _force("triton")


@pytest.fixture(scope="session")
def host_cuda_extension(tmp_path_factory):
    from . import fake_cuda

    extension = fake_cuda.build(tmp_path_factory.mktemp("cuda"))
    extension.__spec__.loader.exec_module(extension)
    return extension


def _force_any(name, request, monkeypatch):
    """Without a GPU, the CUDA source runs on the host."""
    if name == "cuda":
        require_triton()
    if name == "cuda" and torch.cuda.is_available():
        if reason := backends.obstacle("cuda", backends.default_device()):
            pytest.skip(reason)
    elif name == "cuda":
        extension = request.getfixturevalue("host_cuda_extension")
        monkeypatch.setitem(
            sys.modules, "stkernels._cuda", sys.modules.get("stkernels._cuda", extension)
        )
        monkeypatch.setattr("stkernels.kernels.cuda._cuda", extension)
        monkeypatch.setattr(backends, "obstacle", lambda *arguments: None)
    yield from _force(name)


@pytest.fixture(params=[*INSTRUCTION_SETS, "cuda"])
def information(request, monkeypatch):
    yield from _force_any(request.param, request, monkeypatch)


def _attention_kernel(request, monkeypatch):
    """Forces a backend and a form of the graph."""
    name, form = request.param.split("-")
    for backend in _force_any(name, request, monkeypatch):

        def prefers_mask(self, problem):
            # Triton's lists are always one topology for all graphs.
            mask = problem.topology.mask
            return mask is not None and (form == "mask" or len(mask) > 1)

        kernels = type(backend.kernels)
        if name == "triton":
            monkeypatch.setattr(kernels, "prefers_mask", prefers_mask)
        elif name != "cuda":
            degree = 1e9 if form == "lists" else -1
            monkeypatch.setattr(kernels, "most_listed_degree", lambda *_, most=degree: most)
            monkeypatch.setattr(kernels, "prefers_bands", lambda *_: form == "bands")
        yield backend


CPU_ATTENTION = [
    f"{name}-{form}" for name in INSTRUCTION_SETS for form in ("mask", "bands", "lists")
]


@pytest.fixture(params=[*CPU_ATTENTION, "triton-mask", "triton-lists", "cuda-lists"])
def attention(request, monkeypatch):
    yield from _attention_kernel(request, monkeypatch)


@pytest.fixture(params=CPU_ATTENTION)
def cpu_attention(request, monkeypatch):
    yield from _attention_kernel(request, monkeypatch)


@pytest.fixture
def tf32():
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    yield
    torch.backends.cuda.matmul.allow_tf32 = before


@pytest.fixture
def planes(monkeypatch):
    """Use two planes with TF32 off, so that they are held to float32's tolerance."""
    monkeypatch.setattr(backends, "PLANES_SETTING", "1")


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the folder of shared data is absent")
    return SHARED


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line beside data.csv, and returns its exit code or message, and its output."""
    import pandas as pd

    from stkernels.__main__ import main
    from stkernels.forecast.synthetic import synthetic_traffic

    monkeypatch.chdir(tmp_path)
    values = synthetic_traffic(sensors=4, days=1).values
    pd.DataFrame(values, columns=["[red]a", "b", "c", "d"]).to_csv("data.csv", index=False)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["stkernels", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run


@pytest.fixture(autouse=True)
def _afresh():
    torch.manual_seed(0)
    stkernels.empty_cache()  # or a pass recorded under one test's patches would serve another
