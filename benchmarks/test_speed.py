"""Times stkernels and its baselines side by side. Nothing here asserts a speed."""

import math
from functools import lru_cache

import pytest
import torch

from . import cases, foreign, gat, machine
from .machine import ON_GPU

CASES = [
    (name, precision, mode, implementation + suffix)
    for name, (_, baselines) in cases.SUITE.items()
    for precision in cases.PRECISIONS
    for mode in ("train", "infer")
    for implementation in ("stkernels", *baselines)
    for suffix in ["", "+graph"][: 1 + cases.can_capture(name, implementation)]
]


@lru_cache(maxsize=1)
def prepare_workload(name, precision, mode):
    torch.compiler.reset()  # so that a baseline is compiled for these sizes and this precision
    workload = cases.SUITE[name][0]()
    return workload, cases.compute_expected(workload, mode)


@pytest.mark.parametrize(("name", "precision", "mode", "contender"), CASES)
def test_speed(benchmark, record, name, precision, mode, contender):
    result = {"workload": name, "mode": mode, "precision": precision, "contender": contender}
    workload, expected = prepare_workload(name, precision, mode)
    with cases.use_precision(precision):
        step = cases.build_step(workload, contender, precision, mode)
        result["error"] = cases.check_step(step, expected, result, workload)
        get_peak_bytes = machine.watch_memory()
        for _ in range(3 * ON_GPU):  # a pass that recurs is recorded
            step()
        if "graph" in contender:
            step = cases.capture_graph(step)
            result["error"] = cases.check_step(step, expected, result, workload)

        def run_and_wait():
            step()
            machine.synchronize()

        budget = 0.1 if ON_GPU else 1 if name in gat.SUITE | foreign.SUITE else 3
        round_count = 1
        if benchmark.enabled:
            round_count = min(
                max(5 if ON_GPU else 3, math.ceil(budget / machine.seconds(step))), 100
            )
        benchmark.group = f"{name} {mode} {precision}"
        benchmark.pedantic(run_and_wait, rounds=round_count)
        if benchmark.enabled:
            result["peak_bytes"] = get_peak_bytes()
            result |= cases.describe_throughput(workload, result, benchmark.stats.stats.median)
            benchmark.extra_info.update(result)
            record(result)
