"""Compiles what the launchers launch, for a GPU architecture that need not be present.

`python -m benchmarks.gpu_resources 80 float32` prints a table of each kernel in a training step at
the PEMS sizes: launches, FLOPs, bytes, registers, spills, shared memory and main-loop instructions.
It runs in a process of its own, because it replaces Triton's driver.
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

import stkernels
from stkernels import ops
from stkernels.graph import Graph
from stkernels.kernels.layout import Contraction
from stkernels.kernels.triton import TritonKernels, architecture
from stkernels.kernels.triton.launch import Launch
from stkernels.models import AGCRN
from stkernels.nn import GATConv, PyramidGRU

from .report import table

MMA_OPCODES = ("HMMA", "HGMMA")  # mma.sync and wgmma
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def run_agcrn(is_thorough: bool) -> Iterator[tuple[str, torch.Tensor]]:
    sizes = [(307, 64, 64)] + [(883, 16, 64), (170, 1, 64), (21, 7, 20)] * is_thorough
    for node_count, batch_size, hidden_dim in sizes:
        model = AGCRN(node_count, hidden_dim=hidden_dim)
        yield "AGCRN", model(torch.empty(batch_size, 12, node_count, 1))
    if is_thorough:
        x, embeddings = torch.empty(2, 2100, 32), torch.empty(2100, 10, requires_grad=True)
        yield "Ops", ops.adaptive_propagate(x.requires_grad_(), embeddings)
        weight = torch.empty(307, 64, 64, requires_grad=True)
        yield "Ops", ops.node_matmul(torch.empty(64, 307, 64, requires_grad=True), weight)


def run_gat(is_thorough: bool) -> Iterator[tuple[str, torch.Tensor]]:
    extra = [(21, 4, 8, 0), (320, 1, 128, 0), (883, 3, 20, 0.1)] * is_thorough
    for node_count, head_count, channel_count, dropout in [(307, 4, 16, 0.1), *extra]:
        layer = GATConv(64, channel_count, head_count, dropout=dropout)
        x = torch.empty(96, node_count, 64, requires_grad=True)
        yield "GAT, mask", layer(x, torch.ones(node_count, node_count))
        yield "GAT, CSR", layer(x, Graph([[0], [1]], node_count))


def run_pyramid(is_thorough: bool) -> Iterator[tuple[str, torch.Tensor]]:
    extra = [(7296, 32, 32), (170, 32, 32), (4000, 128, 128), (100, 5, 20), (4000, 100, 200)]
    for sequence_count, channel_count, hidden_size in [
        (3648, 64, 64),
        (500, 8, 8),
        *extra * is_thorough,
    ]:
        x = torch.empty(sequence_count, 24, channel_count, requires_grad=True)
        yield "Pyramid", PyramidGRU(channel_count, hidden_size, levels=2)(x)


# Launches depend only on shapes, so it does not matter that nothing is computed.
WORKLOADS = {"agcrn": run_agcrn, "gat": run_gat, "pyramid": run_pyramid}


def find_main_loop(sass: str) -> list[str]:
    """Return the opcodes of the innermost loop with the most MMA instructions."""
    instructions = [
        (int(address, 16), text)
        for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([^;]+);", sass)
    ]
    ranges = [
        (int(target[1], 16), address)
        for address, text in instructions
        if (target := re.match(r"BRA\b.*0x([0-9a-f]+)", text)) and int(target[1], 16) < address
    ]
    loops = [
        [text.split()[0] for address, text in instructions if start <= address <= end]
        for start, end in ranges
    ]
    return max(
        loops,
        key=lambda loop: (sum(op.startswith(MMA_OPCODES) for op in loop), -len(loop)),
        default=[],
    )


def measure_resources(kernel: Any, constants: dict[str, Any]) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [CUOBJDUMP, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    loop = find_main_loop(dump)
    resources = {
        "kernel": kernel.name,
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
        "registers": int(re.findall(r"REG:(\d+)", dump)[0]),
        "spilled": int(re.findall(r"STACK:(\d+)", dump)[0]),
        "mma": next((op.partition(".")[0] for op in loop if op.startswith(MMA_OPCODES)), None),
        "has_mma": any(opcode in dump for opcode in MMA_OPCODES),
        "loop_conversions": sum(op.startswith("F2F") for op in loop),
        "loop_loads": sorted({op for op in loop if re.match(r"LDG(STS)?\b", op)}),
        **{name: str(value) for name, value in constants.items()},
    }
    if resources["mma"] and "BLOCK_K" in constants:
        block_count = math.prod(constants[f"BLOCK_{axis}"] for axis in "MNK") / 64**3
        resources["instructions"] = round(len(loop) * constants["num_warps"] / block_count)
    return resources


def count_bytes(tensor: torch.Tensor) -> int:
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return math.prod(sizes) * tensor.element_size()


def collect_launches(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", arguments.capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    architecture.INTERPRETED_CAPABILITY = arguments.capability
    torch.backends.cuda.matmul.allow_tf32 = arguments.precision == "tf32"
    resources_by_hash: dict[str, dict[str, Any]] = {}
    launches: list[dict[str, Any]] = []
    run_contraction = TritonKernels.run

    def compile_launch(launch: Launch, device: torch.device) -> None:
        kernel = launch.compile(device)
        if kernel.hash not in resources_by_hash:
            resources_by_hash[kernel.hash] = measure_resources(kernel, launch.constants)
        tensors = [leaf for leaf in tree_leaves(launch.arguments) if isinstance(leaf, torch.Tensor)]
        byte_count = sum({tensor.data_ptr(): count_bytes(tensor) for tensor in tensors}.values())
        launches.append(resources_by_hash[kernel.hash] | {"bytes": byte_count})

    def count_flops(kernels: TritonKernels, problem: Contraction) -> None:
        first, layout = len(launches), problem.layout
        run_contraction(kernels, problem)
        result_size = layout.groups * math.prod(layout.rows + layout.cols)
        launches[first]["flops"] = 2 * result_size * sum(map(math.prod, layout.depths))
        operands = problem.tensors[: 2 * len(layout.depths)]
        launches[first]["is_planes"] = all(t.dtype is not torch.float32 for t in operands)

    Launch.run, TritonKernels.run = compile_launch, count_flops
    gat_conv = import_module("stkernels.ops.gat_conv")
    gat_conv.CPU_ROW_MULTIPLE = gat_conv.GPU_ROW_MULTIPLE
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=arguments.precision == "bf16")
    with stkernels.use_backend("triton"), autocast:
        for workload in arguments.workloads:
            for name, result in WORKLOADS[workload](arguments.thorough):
                result.sum().backward()
                yield from (launch | {"step": name} for launch in launches)
                launches.clear()


def format_summary(launches: list[dict[str, Any]]) -> str:
    groups = defaultdict(list)
    for launch in launches:
        name = launch["kernel"].removesuffix("_kernel")
        if launch.get("STAGE") == "reduce":
            name = "gemm, split-K reduction"
        elif name == "gemm":
            operands = "planes" if launch["is_planes"] else "float32 operand"
            name = (
                f"gemm, {operands}" + " {BLOCK_M}×{BLOCK_N}".format(**launch) * launch["is_planes"]
            )
        groups[launch["step"], name].append(launch)

    def format_row(step: str, name: str, group: list[dict[str, Any]]) -> dict[str, str]:
        totals = {key: sum(launch.get(key, 0) for launch in group) for key in ("bytes", "flops")}
        maxima = {
            key: max(launch.get(key, 0) for launch in group)
            for key in ("registers", "spilled", "shared", "instructions")
        }
        return {
            "Step": step,
            "Kernel": name,
            "Launches": str(len(group)),
            "GFLOP": f"{totals['flops'] / 1e9:.1f}" if totals["flops"] else "",
            "MB": f"{totals['bytes'] / 1e6:.0f}",
            "Registers": str(maxima["registers"]),
            "Spilled bytes": str(maxima["spilled"]),
            "Shared KiB": f"{maxima['shared'] / 1024:.0f}",
            "Instructions per 64³": str(maxima["instructions"]) if "planes" in name else "",
        }

    return table([format_row(*key, group) for key, group in sorted(groups.items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=architecture.ARCHITECTURES)
    parser.add_argument("precision", choices=["float32", "tf32", "bf16"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--thorough", action="store_true", help="add other sizes")
    parser.add_argument("--json", action="store_true", help="print a line for each launch")
    arguments = parser.parse_args()
    launches = list(collect_launches(arguments))
    print("\n".join(map(json.dumps, launches)) if arguments.json else format_summary(launches))


if __name__ == "__main__":
    main()
