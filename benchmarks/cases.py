"""The benchmark suite, and how one of its cases is prepared and checked."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from stkernels.parity import relative_error

from . import foreign, gat, machine, pyramid, workloads
from .report import Result
from .workloads import Workload, make_step

Step = Callable[[], tuple[Tensor, ...]]

# The PEMS graphs, two sizes between them, and a service's single sample.
AGCRN_SIZES = [(307, 64), (170, 64), (883, 64), (358, 64), (243, 64), (561, 64), (307, 1)]
OP_SIZES = {
    "node_matmul": [(307, 64, 64)],
    "node_adaptive_linear": [(307, 64, 64)],
    "adaptive_propagate": [(307, 64, 64), (8600, 1, 32)],
    "adaptive_graph_conv": [(307, 64, 64)],
}
# By name: the workload's builder, and its baselines.
SUITE = {
    f"agcrn-{n}x{b}": (partial(workloads.agcrn, n, b), ["hoisted", "per-step", "hoisted+compile"])
    for n, b in AGCRN_SIZES
}
SUITE |= {
    f"{name}-{n}x{b}x{width}": (
        partial(workloads.op, name, n, b, width),
        ["pytorch", "pytorch+compile"],
    )
    for name, sizes in OP_SIZES.items()
    for n, b, width in sizes
}
SUITE |= gat.SUITE | pyramid.SUITE | foreign.SUITE

# Wider than the tests' limits, because a score near 0 can land on either side of a ReLU.
ERROR_LIMITS = {"float32": 3e-3, "tf32": 3e-2, "bf16": 2e-1}
PRECISIONS = list(ERROR_LIMITS) if machine.ON_GPU else ["float32"]


def can_capture(name: str, implementation: str) -> bool:
    # Given an edge index, these two read it back. Temporal's cell copies from the host.
    if name.startswith(("dropin_tsl_gat", "dropin_pyg_gat")):
        return False
    return machine.ON_GPU and not (
        name.startswith("dropin_temporal") and implementation == "before"
    )


@contextmanager
def use_precision(precision: str) -> Iterator[None]:
    """Ops choose their backend as they do for users, and a fallback is an error."""
    allows_tf32, previous = precision != "float32", torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allows_tf32
    try:
        with torch.backends.cudnn.flags(True, allow_tf32=allows_tf32), warnings.catch_warnings():
            warnings.filterwarnings("error", "stkernels")
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous


def capture_graph(step: Step) -> Step:
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        step()
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()

    def replay_graph() -> tuple[Tensor, ...]:
        graph.replay()
        return outputs

    return replay_graph


def compute_expected(workload: Workload, mode: str) -> tuple[Tensor, ...]:
    """Return the first baseline's results in float32."""
    with use_precision("float32"):
        return make_step(list(workload.forwards.values())[1], workload.leaves, mode)()


def build_step(workload: Workload, implementation: str, precision: str, mode: str) -> Step:
    """Call it under `use_precision`."""
    name = implementation.partition("+")[0]
    forward = workload.forwards[name]
    if "+compile" in implementation:
        # The compiler leaves nn.GRU to cuDNN, with a graph break.
        forward = torch.compile(forward, fullgraph="GRU" not in name, dynamic=False)
    if precision == "bf16":
        forward = torch.autocast(machine.DEVICE.type, torch.bfloat16)(forward)
    return make_step(forward, workload.own_leaves.get(name, workload.leaves), mode)


def check_step(
    step: Step, expected: tuple[Tensor, ...], result: Result, workload: Workload
) -> float:
    """Return the largest relative error, which must be within the limit of the precision."""
    is_partial = result["contender"].partition("+")[0] in workload.own_leaves
    error = max(map(relative_error, step(), expected[:1] if is_partial else expected))
    if not error < ERROR_LIMITS[result["precision"]]:
        raise ArithmeticError(f"{result} has a relative error of {error:.1e}")
    return error


def describe_throughput(workload: Workload, result: Result, seconds: float) -> Result:
    flops = workload.flops * (3 if result["mode"] == "train" else 1)
    ceiling = machine.peak_flops(result["precision"])
    return {
        "seconds": seconds,
        "samples_per_second": workload.samples / seconds,
        "ceiling_flops": ceiling,
        "share_of_ceiling": flops / seconds / ceiling,
    }
