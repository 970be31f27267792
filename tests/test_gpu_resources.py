"""Compiles the Triton kernels for each architecture, and checks their machine code."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from .conftest import require_triton

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227}
PRECISIONS = {80: "float32", 89: "bf16", 90: "tf32"}
# Warp instructions in the main loop for each 64 × 64 × 64 block.
# For two planes it is half of what a loop takes that converts float32 operands to 3xTF32.
MAX_INSTRUCTIONS_PER_PLANE = 920


@cache
def compile_launches(capability):
    require_triton()
    arguments = [str(capability), PRECISIONS[capability], "--json"]
    command = [sys.executable, "-m", "benchmarks.gpu_resources", *arguments]
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_kernels_compile_and_fit(capability):
    launches, uses_planes = compile_launches(capability), PRECISIONS[capability] != "float32"
    assert (
        len({launch["EPILOGUE"] for launch in launches if launch.get("EPILOGUE")})
        == 5 + 2 * uses_planes
    )
    assert len({(k["kernel"], k["SWEEP"]) for k in launches if "SWEEP" in k}) == 6
    assert {launch["kernel"] for launch in launches} >= {
        f"{name}_{direction}_kernel"
        for name in ("pyramid", "gru")[: 1 + uses_planes]
        for direction in ("forward", "backward")
    }
    for launch in launches:
        name = launch["kernel"]
        assert launch["shared"] <= SHARED_MEMORY_KIB[capability] * 1024, launch
        # The recurrent backward kernels keep some addresses on the stack.
        assert launch["spilled"] <= (320 if name.endswith("backward_kernel") else 16), launch
        is_fused = name.startswith(("attention_mask", "pyramid", "gru"))
        multiplies = is_fused or launch.get("STAGE") in ("single_pass", "split_k")
        assert launch["has_mma"] == multiplies, launch


@pytest.mark.parametrize("capability", [89, 90])
def test_planes_gemm_only_copies_and_multiplies(capability):
    launches = [launch for launch in compile_launches(capability) if launch.get("is_planes")]
    assert len(launches) > 150
    plane_count = 1 if PRECISIONS[capability] == "bf16" else 2
    for launch in launches:
        assert launch["loop_conversions"] == 0, launch
        assert launch["loop_loads"], launch
        assert all(load.startswith("LDGSTS") and ".128" in load for load in launch["loop_loads"])
        assert launch["mma"] == ("HGMMA" if capability == 90 else "HMMA"), launch
        assert launch["instructions"] <= MAX_INSTRUCTIONS_PER_PLANE * plane_count, launch
