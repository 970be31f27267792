"""`stkernels info` and `stkernels check`."""

import platform
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import distributions
from itertools import product

import torch

from . import backends, ops
from .kernels.planes import get_dot_precision
from .parity import Sizes, make_case, measure, measure_information

INFORMATION = "conditional_mutual_information"
OPS = [name for name in ops.__all__ if name.islower() and name != INFORMATION]  # with gradients
ATTENTION_OPS = [name for name in OPS if name.startswith("gat_")]


def devices() -> list[torch.device]:
    return [
        torch.device("cpu"),
        *(torch.device("cuda", i) for i in range(torch.cuda.device_count())),
    ]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return found | {
        name: d.version for name in ("triton", "stkernels") for d in distributions(name=name)
    }


def _details(backend: str, device: torch.device) -> str:
    if backend == "cpp":
        from . import _cpu
        from .kernels.cpp import CppKernels

        threads = f"{torch.get_num_threads()} threads" if _cpu.threaded else "1 thread (no OpenMP)"
        return f"{CppKernels.instruction_set}, {threads}"
    if backend == "triton":
        return "in the interpreter, for checks" if device.type == "cpu" else get_dot_precision()
    return "for sparse attention and information"


def _describe_cuda_extension() -> str:
    """Needs no GPU, so that a build can be verified on a cluster's login node."""
    try:
        version = import_module("._cuda", __package__).toolkit_version()
    except ModuleNotFoundError:
        return "The CUDA extension was not built; set CUDA_HOME to a CUDA toolkit and reinstall."
    except ImportError as error:
        return f"The CUDA extension fails to load: {error}"
    return f"The CUDA extension was built with CUDA {version // 1000}.{version % 1000 // 10}."


def describe() -> str:
    lines = [", ".join(f"{name} {version}" for name, version in versions().items())]
    for device in devices():
        is_cpu = device.type == "cpu"
        lines += [
            "",
            f"{device}: {platform.machine() if is_cpu else torch.cuda.get_device_name(device)}",
        ]
        for backend in ("cpp", "triton") if is_cpu else ("triton", "cuda"):
            obstacle = backends.obstacle(backend, device)
            status = (
                f"cannot run: {obstacle}" if obstacle else f"can run ({_details(backend, device)})"
            )
            lines.append(f"  {backend} {status}")
        chosen, reason = backends.explain(device, torch.float32)
        has_cuda = chosen == "triton" and not backends.obstacle("cuda", device)
        for op in OPS:
            sparse = ", with cuda for sparse graphs" if has_cuda and op in ATTENTION_OPS else ""
            lines.append(f"  {op:<32}{chosen:<11}{reason}{sparse}")
        if chosen == "triton":
            chosen, reason = ("cuda", reason) if has_cuda else ("reference", "it needs cuda")
        lines.append(f"  {INFORMATION:<32}{chosen:<11}{reason}")
    lines += ["", _describe_cuda_extension()]
    if len(devices()) == 1:
        lines.append("torch sees no GPU.")
    return "\n".join([*lines, "Float64 runs on the reference."])


def run_checks(backend: str | None, show: Callable[[str], None]) -> bool:
    """Checks `backend`, or else each device's kernels. True if all ran, and all held."""
    if backend not in (None, "cpp", "triton", "cuda"):
        show(f"the backend must be cpp, triton or cuda, not {backend!r}")
        return False
    targets = [("cpp" if device.type == "cpu" else "triton", device) for device in devices()]
    targets += [
        ("cuda", gpu) for gpu in devices()[1:] if backend or not backends.obstacle("cuda", gpu)
    ]
    if backend:
        targets = [target for target in targets if target[0] == backend] or [
            (backend, devices()[0])
        ]
    passed = True
    for name, device in targets:
        if obstacle := backends.obstacle(name, device):
            show(f"{name} on {device}: FAILED, because {obstacle}")
            passed = False
            continue
        is_interpreted = name == "triton" and device.type == "cpu"
        all_sizes = (
            [Sizes(nodes=5, steps=2)] if is_interpreted else [Sizes(), Sizes(64, 70, 64, 64, 10)]
        )
        results = []
        for op in ATTENTION_OPS if name == "cuda" else OPS:
            # Attention has one kernel for a dense mask, and another for a sparse graph.
            forms = {"dense": True, "sparse": False} if op in ATTENTION_OPS else {"": True}
            for sizes, (form, optional) in product(all_sizes, forms.items()):
                parity = measure(make_case(op, sizes, optional=optional), name, device)
                results.append((f"{f'{op} {form}':<22}{sizes.nodes:>3} nodes", parity))
        if name != "triton":
            results.append((f"{INFORMATION:<31}", measure_information(name, device)))
        for title, parity in results:
            passed &= parity.holds
            show(
                f"{name} on {device}: {title}  error {parity.error:.1e}, "
                f"limit {parity.limit:.1e}  {'ok' if parity.holds else 'FAILED'}"
            )
    return passed
