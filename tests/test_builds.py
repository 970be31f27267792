"""What can be known of the native and GPU code without running it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stkernels import _cpu, diagnostics

from .conftest import require_triton


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_the_cuda_extension_was_built_and_loads_without_a_driver():
    from stkernels import _cuda

    assert _cuda.toolkit_version() >= 11000
    assert _cuda.obstacle(10**6)
    assert f"built with CUDA {_cuda.toolkit_version() // 1000}." in diagnostics.describe()


def test_info_reports_a_missing_cuda_extension(monkeypatch):
    monkeypatch.setitem(sys.modules, "stkernels._cuda", None)
    assert "The CUDA extension was not built" in diagnostics.describe()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_the_cuda_kernels_stay_in_registers():
    require_triton()
    from benchmarks.gpu_resources import CUOBJDUMP
    from stkernels import _cuda

    usage = subprocess.check_output([CUOBJDUMP, "-res-usage", _cuda.__file__], text=True)
    stacks = re.findall(r"attention_kernel\S*\s+REG:\d+ STACK:(\d+)", usage)
    assert len(stacks) >= 6
    assert set(stacks) == {"0"}
    stacks = re.findall(r"information_kernelILi(?:5|10)E\S*\s+REG:\d+ STACK:(\d+)", usage)
    assert set(stacks) == {"0"}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF symbols")
def test_instruction_sets_share_no_code(tmp_path):
    # Without inlining, every inline function that the kernels call becomes a weak symbol.
    source, built = Path(__file__).parent.parent / "csrc/cpu/kernels.cpp", tmp_path / "kernels.o"
    subprocess.run(
        ["c++", "-std=c++17", "-O0", "-DSTK_ISA=own", "-c", source, "-o", built], check=True
    )
    symbols = subprocess.check_output(["nm", "--defined-only", built], text=True).splitlines()
    weak = [symbol for symbol in symbols if symbol.split()[1] in "WVu"]
    assert weak
    assert [
        name for name in weak if "9stkernels3own" not in name and "personality" not in name
    ] == []
    assert list(_cpu.instruction_sets())[-1] == "baseline"


def test_cpu_kernels_use_only_builtins_of_gcc_8():
    """RHEL 8 ships GCC 8.5. Compile with it before adding a name to this set."""
    supported = {
        *("constant_p", "cpu_is", "cpu_supports", "ctz", "fabsf", "huge_valf", "isnan"),
        *("memcpy", "memset", "popcount", "prefetch", "shuffle", "trap"),
        "shufflevector",  # only under __clang__
    }
    sources = [p for p in (Path(__file__).parent.parent / "csrc").rglob("*") if p.is_file()]
    used = {name for p in sources for name in re.findall(r"__builtin_(\w+)", p.read_text("utf-8"))}
    assert used
    assert used <= supported
