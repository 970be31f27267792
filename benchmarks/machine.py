"""What a benchmark ran on, and what that device can do at best."""

import ctypes
import gc
import hashlib
import platform
import re
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

import stkernels
from stkernels.backends import default_device
from stkernels.diagnostics import versions

ROOT = Path(__file__).resolve().parent.parent
DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
SOURCES = {
    "ops": ["stkernels/ops"],
    "cpp": ["csrc/cpu", "csrc/attention", "csrc/information", "stkernels/kernels/cpp"],
    "triton": ["stkernels/kernels/triton", "csrc/launcher"],
    "cuda": ["csrc/cuda", "csrc/attention", "csrc/information"],
}
_PROC = Path("/proc/self")


def device_name() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name()
    from stkernels.kernels.cpp import CppKernels

    name, cpuinfo = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if cpuinfo.exists():
        # Virtual machines give several generations one name, but not one family and model.
        fields = dict(re.findall(r"^(.*?)\s*: (.*)$", cpuinfo.read_text(), re.MULTILINE))
        if "model name" in fields:
            name = f"{fields['model name']} {fields.get('cpu family')}-{fields.get('model')}"
    return f"{name}, {CppKernels.instruction_set}, {torch.get_num_threads()} threads"


def device_slug() -> str:
    return re.sub(r"[^a-z0-9]+", "-", device_name().lower()).strip("-")


def hash_sources(*directories: str) -> str:
    digest = hashlib.sha256()
    for directory in directories:
        for path in sorted((ROOT / directory).rglob("*")):
            if path.suffix in (".h", ".cpp", ".cu", ".py"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def describe() -> dict[str, str]:
    hashes = {f"{name}_sources": hash_sources(*paths) for name, paths in SOURCES.items()}
    return {"device": device_name(), **versions(), **hashes}


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def seconds(function: Callable[[], object]) -> float:
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


@cache
def peak_flops(precision: str) -> float:
    """On a CPU, multiply-adds on registers. On a GPU, cuBLAS at the precision now in force."""
    if ON_GPU:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        square = torch.randn(8192, 8192, device=DEVICE, dtype=dtype)
        return 2 * 8192**3 / min(seconds(lambda: square @ square) for _ in range(5))
    from stkernels.kernels.cpp import INSTRUCTION_SETS, CppKernels

    def saturate() -> float:
        return INSTRUCTION_SETS[CppKernels.instruction_set].saturate(10**7, torch.get_num_threads())

    return saturate() / min(seconds(saturate) for _ in range(20))


def _resident(field: str) -> int:
    return 1024 * int((_PROC / "status").read_text().partition(f"{field}:")[2].split()[0])


def watch_memory() -> Callable[[], int | None]:
    """Returns a function that gives the most bytes in use since now, above what is in use now.

    On a CPU that is resident memory, which counts every allocator and cache, and needs Linux.
    """
    gc.collect()
    stkernels.empty_cache()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - before
    if platform.libc_ver()[0] != "glibc" or not (_PROC / "clear_refs").exists():
        return lambda: None
    ctypes.CDLL(None).malloc_trim(0)
    (_PROC / "clear_refs").write_text("5")  # restarts the high-water mark
    before = _resident("VmRSS")
    return lambda: _resident("VmHWM") - before
